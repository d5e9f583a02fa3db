"""The chat page in headless Chromium: `make test-browser`."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from forerun import LLM, SamplingParams

from support import tiny
from support.releases import PAGE_CHATS, PAGE_REPLY, RELEASES
from support.servers import Gate, in_process, in_thread, wait_until

MARKUP = "<img src=x onerror=alert(1)>"
CODE = 'print("<b>", 1)  # ' + "long " * 40 + "\n"
MARKDOWN = f"Some **bold** words, then {MARKUP} ![a](http://a.test/a.png) [b](javascript:alert(1))\n\n"
MARKDOWN += f"```python\n{CODE}```\n\n|a|b|\n|-:|-|\n|1|2|"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or shutil.which("google-chrome"))


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.faults, page.urls = [], []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and page.faults.append(message.text))
        page.on("request", lambda request: page.urls.append(request.url))
        expect.set_options(timeout=30_000)
        yield page
        assert page.faults == []


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Its replies have 60 tokens."""
    lengths = {"max_new_tokens": 60, "min_new_tokens": 60}
    return tiny.save(tmp_path_factory.mktemp("wordy"), tiny.model(max_position_embeddings=4096), generation=lengths)


@contextmanager
def saying(page, llm, text):
    """Opens the page of a server whose every reply is this text, or of a free one."""
    if text:
        page.route(
            "**/v1/chat/completions",
            lambda route: route.continue_(post_data=route.request.post_data_json | {"choice": [text], "min_tokens": 0}),
        )
    with in_thread(llm) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("tiny")
        yield server
        assert all(url.startswith(server.url) for url in page.urls)


def say(page, text, waits=True):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    if waits:
        expect(button(page, "Send")).to_be_enabled()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_conversation_streams_in_colour_and_survives_a_reload(page, wordy):
    llm, plain = LLM(wordy, f"model:{wordy}", "rows:5"), LLM(wordy, "none")
    gate, asked = Gate(llm), []
    page.on("request", lambda request: request.post_data and asked.append(request.post_data_json["messages"]))
    with saying(page, llm, None):
        say(page, MARKUP, waits=False)
        gate.allow(3)
        expect(page.locator("#tree .guess")).to_have_count(4)
        expect(page.locator(".figures")).to_contain_text("a pass")
        expect(page.locator("#legend")).to_contain_text("model is a small model that writes ahead")
        gate.open()
        expect(button(page, "Send")).to_be_enabled()
        guess = page.locator("#log .guess").first
        expect(guess).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
        page.get_by_label("Colour tokens by drafter").uncheck()
        page.get_by_label("Message").fill("half a thou")
        shown = page.locator("#log").inner_html()

        page.reload()
        expect(guess).to_have_css("background-color", "rgba(0, 0, 0, 0)")
        expect(page.get_by_label("Message")).to_have_value("half a thou")
        assert page.locator("#log").inner_html().replace(' open=""', "") == shown.replace(' open=""', "")
        say(page, "More")
        expect(page.locator(".figures", has_text="60 tokens")).to_have_count(2)
        assert [one["content"] for one in asked[1]] == [MARKUP, plain.chat(asked[0], SamplingParams())[0].text, "More"]
        assert page.locator("img").count() == 0

        button(page, "New chat").click()
        expect(page.locator("#log")).to_be_empty()
        page.get_by_label("Chats").select_option(label=MARKUP)
        expect(page.locator(".user")).to_have_text([MARKUP, "More"])
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Delete").click()
        page.reload()
        expect(page.get_by_label("Chats").locator("option")).to_have_text(["A new chat"])


@pytest.mark.parametrize("width", [320, 1280])
def test_markdown_is_shown_and_html_stays_text(page, roomy, width):
    page.set_viewport_size({"width": width, "height": 700})
    with saying(page, LLM(roomy[0], "suffix", "rows:8"), MARKDOWN):
        say(page, "a" * 200)
        expect(page.locator(".content strong")).to_have_text("bold")
        expect(page.locator(".content p")).to_contain_text(MARKUP)
        expect(page.locator(".content td")).to_have_text(["1", "2"])
        assert page.locator("img, #log b, a[href^=javascript]").count() == 0
        assert page.locator("pre .guess").count() > 0
        button(page, "Copy").focus()
        page.keyboard.press("Enter")
        expect(button(page, "Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        button(page, "Run again without speculation").click()
        expect(page.locator(".verdict")).to_contain_text("The text is the same")
        left, right = (one.bounding_box() for one in page.locator(".assistant").all())
        assert (left["y"] == right["y"]) == (width > 320)
        assert page.evaluate("[document.documentElement, log].map(one => one.scrollWidth - one.clientWidth)") == [0, 0]


def test_a_selection_outlasts_the_reply(page, roomy):
    gate = Gate(llm := LLM(roomy[0], "none"))
    with saying(page, llm, MARKDOWN):
        say(page, "Go", waits=False)
        wait_until(lambda: page.wait_for_timeout(10) or gate.arrivals)  # a route's handler runs only in such a call
        gate.allow(20)
        page.locator(".content strong").dblclick()
        gate.open()
        expect(button(page, "Send")).to_be_enabled()
        assert page.evaluate("getSelection().toString()").strip() == "bold"
        expect(page.locator(".figures")).to_contain_text("This server has no drafter")


def test_a_sampled_reply_runs_again_and_a_repeated_one_says_so(page, wordy):
    with saying(page, LLM(wordy, "suffix", "rows:12"), None):
        for is_repeated in (False, True):
            button(page, "New chat").click()
            say(page, "Why?")
            assert ("drafted from an earlier reply" in page.locator(".figures").inner_text()) == is_repeated
        page.get_by_label("Temperature").fill("1.5")
        say(page, "How?")
        button(page, "Run again without speculation").last.click()
        expect(page.locator(".verdict").last).to_contain_text("The text is the same")
        expect(page.locator(".figures").last).to_contain_text("Speculation was off")


def test_a_double_click_does_nothing_more_than_a_click(page, wordy):
    gate = Gate(llm := LLM(wordy, "none"))
    with saying(page, llm, None):
        page.get_by_label("Message").fill("hello")
        button(page, "Send").dblclick()
        gate.allow(6)
        expect(page.locator(".assistant.waiting .content")).not_to_be_empty()
        page.get_by_label("Message").fill("half")
        button(page, "Stop").dblclick()
        expect(page.locator(".figures")).to_contain_text("stopped before its end")
        expect(page.locator(".user")).to_have_count(1)
        expect(page.get_by_label("Message")).to_have_value("half")
        gate.open()


@pytest.mark.parametrize(
    "path", [one for folder in RELEASES for one in folder.glob("local_storage.json")], ids=lambda path: path.parent.name
)
def test_the_chats_that_a_release_stored_open_whole_and_go_on(page, wordy, path):
    stored, asked = json.loads(path.read_text()), []
    page.on("request", lambda request: request.post_data and asked.append(request.post_data_json))
    with saying(page, LLM(wordy), None):
        page.evaluate("entries => Object.assign(localStorage, entries)", stored)
        page.reload()
        expect(page.get_by_label("Temperature")).to_have_value("0.5")
        for texts, replies in zip(PAGE_CHATS, (1, 3), strict=True):
            page.get_by_label("Chats").select_option(label=texts[0])
            expect(page.locator(".user")).to_have_text(texts)
            expect(page.locator(".assistant .content")).to_have_text([PAGE_REPLY.replace("*", "")] * replies)
        expect(page.locator(".verdict").last).to_contain_text("The text is the same")
        expect(page.locator("#log .guess").first).to_be_visible()
        say(page, "Three")
        assert [one["content"] for one in asked[-1]["messages"]] == ["One", PAGE_REPLY, "Two", PAGE_REPLY, "Three"]
        assert asked[-1]["cache_salt"].startswith(json.loads(stored["forerun.salt"])["value"])


def test_errors_say_what_to_do(page, target):
    with in_process(target, "--drafter", "none", "--api-key", "secret") as server:
        page.goto(server.url)
        for key in ("wrong", "sécret", "secret"):
            page.get_by_label("API key").fill(key)
            button(page, "Use key").click()
            if key != "secret":
                expect(page.get_by_role("alert")).to_contain_text("That key is not this server's")
        expect(page.locator("#model")).to_have_text("tiny")
        page.reload()
        say(page, "a" * 600)
        expect(page.get_by_role("alert")).to_contain_text("Shorten your message, or start a new chat")
        expect(page.get_by_label("Message")).to_have_value("a" * 600)
    say(page, "hello")
    expect(page.get_by_role("alert")).to_contain_text("Check that forerun serve is still running")
    expect(page.get_by_label("Message")).to_have_value("hello")
    expect(page.locator("#log")).to_be_empty()
