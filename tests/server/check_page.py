"""The chat page in headless Chromium: `make test-browser`."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from forerun import LLM, SamplingParams

from support import tiny
from support.servers import Gate, in_thread

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))
        page = browser.new_page()
        page.faults, page.urls = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and page.faults.append(message.text))
        page.on("request", lambda request: page.urls.append(request.url))
        yield page
        assert page.faults == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_streams_in_colour_and_stays_text(page, tmp_path):
    words = tiny.tokenizer(extra=["<end>", *(MARKUP.replace(" ", "Ġ") + str(n) for n in range(4))])
    weights = tiny.model(max_position_embeddings=4096)
    weights.lm_head.weight[257:] *= 4  # so that it writes the markup often
    folder = tiny.save(tmp_path, weights, words=words, generation={"max_new_tokens": 40, "min_new_tokens": 40})
    llm, plain = LLM(folder, f"model:{folder}", "rows:5"), LLM(folder, "none")
    gate = Gate(llm)
    with in_thread(llm) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("tiny")
        say(page, MARKUP)
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        gate.allow(3)
        expect(page.locator("#tree .guess")).to_have_count(4)
        expect(page.locator("#speed")).not_to_have_text("\u2013")
        gate.open()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        say(page, "More")
        expect(page.locator(".assistant:not(.waiting)")).to_have_count(2)

        first, second = page.locator(".content").all_text_contents()
        turns = [("user", MARKUP), ("assistant", first), ("user", "More")]
        messages = [{"role": role, "content": text} for role, text in turns]
        assert [one.text for one in plain.chat([messages[:1], messages], SamplingParams())] == [first, second]
        assert MARKUP in first + second
        assert page.locator("img").count() == 0
        guess = page.locator("#log .guess").first
        expect(guess).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
        page.get_by_label("Colour tokens by drafter").uncheck()
        expect(guess).to_have_css("background-color", "rgba(0, 0, 0, 0)")
        assert all(url.startswith(server.url) for url in page.urls)


def test_the_key_an_error_and_stopping(page, target):
    llm = LLM(target, "none")
    gate = Gate(llm)
    with in_thread(llm, key="secret") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#model")).to_have_text("tiny")
        say(page, "a" * 600)
        expect(page.get_by_role("alert")).to_contain_text("leaves no room")
        expect(page.get_by_label("Message")).to_have_value("a" * 600)
        say(page, "hello")
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        gate.allow(4)
        expect(page.locator(".content")).not_to_be_empty()
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant.cut")).to_have_count(1)
        gate.open()
        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#log")).to_be_empty()
