"""The chat page in headless Chromium: `make test-browser`."""

import json
import os
import shutil
from contextlib import contextmanager
from hashlib import sha256

import pytest
from playwright.sync_api import expect, sync_playwright

from forerun import LLM, SamplingParams
from forerun.loader import Preset

from support import tiny, vision
from support.releases import PAGE_CHATS, PAGE_REPLY, RELEASES
from support.servers import Gate, alone, in_process, in_thread, wait_until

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
        assert all(url.removeprefix("blob:").startswith(server.url) for url in page.urls)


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
        expect(page.get_by_role("alert")).to_contain_text("have 618 tokens, and the model can read 512")
        assert (
            page.get_by_label("Message").evaluate("box => box.clientHeight >= box.scrollHeight && box.clientHeight")
            > 80
        )
        expect(page.get_by_label("Message")).to_have_value("a" * 600)
    say(page, "hello")
    expect(page.get_by_role("alert")).to_contain_text("Check that forerun serve is still running")
    expect(page.get_by_label("Message")).to_have_value("hello")
    expect(page.locator("#log")).to_be_empty()


def asked_by(page):
    asked = []
    page.on("request", lambda request: request.post_data and asked.append(request.post_data_json))
    return asked


def confirming(page):
    page.once("dialog", lambda dialog: dialog.accept())


def focused(page):
    return page.evaluate("document.activeElement.id")


def test_the_true_text_can_be_seen_and_copied(page, roomy):
    text = "So 2*3*4 = 2**3*3, in __init__, and *this* is **bold**."
    with saying(page, LLM(roomy[0]), text):
        say(page, "Go")
        expect(page.locator(".content")).to_have_text("So 2*3*4 = 2**3*3, in __init__, and this is bold.")
        button(page, "Show raw").click()
        expect(page.locator(".content")).to_have_text(text)
        button(page, "Show formatted").click()
        button(page, "Copy reply").click()
        expect(button(page, "Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == text


def test_reasoning_has_a_block_and_a_draft_model_has_its_colour(page, tmp_path):
    words = tiny.tokenizer(["<end>"])
    words.add_tokens(["<think>", "</think>"], special_tokens=True)
    words.chat_template += "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    folder = tiny.save(tmp_path, words=words, generation={"max_new_tokens": 60, "min_new_tokens": 60})
    llm, asked = LLM(folder, f"model:{folder}", "rows:5"), asked_by(page)
    letters = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100)}
    llm.session.defaults.apply(Preset(sampling={"thinking_token_budget": 20}))
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | letters))
    with saying(page, llm, None):
        say(page, "Why?")
        [reply] = llm.chat(asked[0]["messages"], SamplingParams(**letters))
        expect(page.locator(".reasoning")).to_have_text(reply.reasoning)
        expect(page.locator(".content")).to_have_text(reply.content)
        colour = page.locator("#legend .guess", has_text="model").evaluate(
            "one => getComputedStyle(one).backgroundColor"
        )
        for part in (".reasoning", ".content"):
            expect(page.locator(f"{part} .guess[title='Guessed by model']").first).to_have_css(
                "background-color", colour
            )
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_label("Let the model think").uncheck()
        say(page, "How?")
        expect(page.locator("details").last).to_be_hidden()
        assert asked[1]["messages"][1]["content"] == reply.content


def test_a_message_is_saved_when_it_is_sent_and_a_reply_as_it_grows(page, wordy, monkeypatch):
    monkeypatch.setattr("forerun.server.answer._HEARTBEAT_SECONDS", 0.01)
    gate = Gate(llm := LLM(wordy, "none"))
    with saying(page, llm, None) as server:
        (other := page.context.new_page()).goto(server.url)
        say(other, "A long text", waits=False)
        wait_until(lambda: gate.arrivals)
        other.close()
        page.reload()
        page.get_by_label("Chats").select_option(label="A long text")
        expect(page.locator(".verdict")).to_have_text("There is no reply yet.")
        button(page, "Retry").click()
        gate.allow(12)
        (other := page.context.new_page()).goto(server.url)
        expect(other.locator(".figures")).to_contain_text("Another tab is receiving it")
        gate.open()
        expect(other.locator(".figures")).to_contain_text("60 tokens")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_two_tabs_follow_each_other(page, wordy):
    with saying(page, LLM(wordy), None) as server:
        say(page, "One")
        (other := page.context.new_page()).goto(server.url)
        other.get_by_label("Speculate").uncheck()
        other.get_by_label("System prompt").fill("Be brief.")
        say(other, "Two")
        expect(page.locator(".figures", has_text="60 tokens")).to_have_count(2)
        page.get_by_label("Let the model think").uncheck()
        say(page, "Three")
        for one in (page, other):
            expect(one.locator(".user")).to_have_text(["One", "Two", "Three"])
            expect(one.get_by_label("Chats").locator("option")).to_have_text(["One"])
            expect(one.get_by_label("System prompt")).to_have_value("Be brief.")
            expect(one.get_by_label("Speculate")).not_to_be_checked()
            expect(one.get_by_label("Let the model think")).not_to_be_checked()
        confirming(other)
        button(other, "Delete").click()
        expect(page.locator("#log")).to_be_empty()


def test_a_reply_goes_on_in_its_own_chat_and_the_keys_reach_each_chat(page, wordy):
    gate = Gate(llm := LLM(wordy, "none"))
    with saying(page, llm, None):
        for text in "ABCD":
            button(page, "New chat").click()
            expect(page.get_by_label("Message")).to_have_value("")
            say(page, text, waits=False)
            page.get_by_label("Message").fill(f"after {text}")
        button(page, "Stop").click()
        expect(page.get_by_label("Message")).to_have_value("D\nafter D")
        assert focused(page) == "prompt"
        gate.open()
        page.get_by_label("Chats").focus()
        for text in "CBA":
            page.keyboard.press("ArrowDown")
            expect(page.locator(".user")).to_have_text(text)
            expect(page.locator(".figures")).to_contain_text("60 tokens")
            expect(page.get_by_label("Message")).to_have_value(f"after {text}")
        button(page, "Run again without speculation").click()
        assert focused(page) == "prompt"
        confirming(page)
        button(page, "Delete").click()
        assert focused(page) == "prompt"


def test_a_comparison_is_in_view_says_only_what_is_true_and_outlasts_a_failure(page, roomy):
    page.set_viewport_size({"width": 1280, "height": 400})
    gate = Gate(llm := LLM(roomy[0], "suffix", "rows:4"))
    with saying(page, llm, "a\n\n" * 200):
        say(page, "Go", waits=False)
        wait_until(lambda: page.wait_for_timeout(10) or gate.arrivals)
        gate.allow(50)
        expect(page.locator(".content p").nth(20)).to_be_attached()
        button(page, "Stop").click()
        button(page, "Run again without speculation").click()
        expect(page.locator(".figures").last).to_be_in_viewport()
        gate.open()
        expect(page.locator(".figures").last).to_contain_text("It ends where the first one was stopped.")
        shown = page.locator("#log").inner_text()
        piece = {
            "choices": [{"finish_reason": None}],
            "drafts": {"tree": [], "pieces": [{"field": "content", "text": "a", "source": None}]},
        }
        page.route("**/completions", lambda route: route.fulfill(body=f"data: {json.dumps(piece)}\n\n"), times=2)
        for name in ("Run again without speculation", "Retry"):
            button(page, name).click()
            expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
            assert page.locator("#log").inner_text() == shown
    button(page, "Run again without speculation").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    assert (page.locator("#log").inner_text(), "The text is the same" in shown) == (shown, True)


@pytest.mark.parametrize("width", [320, 1280])
def test_a_deep_tree_keeps_to_its_place_and_goes_with_its_turn(page, wordy, width):
    def places():
        return page.evaluate("[document.documentElement.scrollWidth, tree.offsetHeight, temperature.offsetTop]")

    page.set_viewport_size({"width": width, "height": 700})
    gate = Gate(llm := LLM(wordy, f"model:{wordy}", "chain:28"))
    with saying(page, llm, None):
        before = places()
        say(page, "Go", waits=False)
        gate.allow(2)
        expect(page.locator("#tree .guess")).to_have_count(28)
        assert places() == before
        gate.open()
        expect(button(page, "Send")).to_be_enabled()
        page.get_by_label("Speculate").uncheck()
        say(page, "Again")
        assert page.locator("#tree li, #legend li").count() == 0


def test_the_temperature_has_one_range(page, wordy):
    asked = asked_by(page)
    with saying(page, LLM(wordy), None):
        for text in ("5", "-1", "1e0", "warm", "0,7"):
            page.get_by_label("Temperature").fill(text)
            say(page, "Go")
            assert ("from 0 to 2" in page.locator("#error").text_content()) == (text != "0,7")
        assert [one["temperature"] for one in asked] == [0.7]


def test_a_turn_can_be_edited_retried_and_deleted(page, wordy):
    def sent():
        expect(button(page, "Send")).to_be_enabled()
        return [one["content"] for one in asked[-1]["messages"] if one["role"] != "assistant"]

    asked = asked_by(page)
    with saying(page, LLM(wordy), None):
        page.get_by_label("System prompt").fill("Be brief.")
        for text in ("One", "Two", "Three", "Four"):
            say(page, text)
        confirming(page)
        button(page, "Delete turn").first.click()
        button(page, "Run again without speculation").first.click()
        expect(page.locator(".verdict").first).to_contain_text("the model saw other turns")
        button(page, "Retry").last.click()
        assert (sent(), asked[-1]["seed"] != asked[-2]["seed"]) == (["Be brief.", "Two", "Three", "Four"], True)
        button(page, "Edit").nth(1).click()
        page.keyboard.type("!")
        confirming(page)
        button(page, "Save and send").click()
        assert sent() == ["Be brief.", "Two", "Three!"]
        button(page, "New chat").click()
        page.get_by_label("System prompt").fill("Be long.")
        page.reload()
        page.get_by_label("Chats").select_option(label="Two")
        expect(page.locator(".user")).to_have_text(["Two", "Three!"])
        expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    button(page, "Edit").first.click()
    page.keyboard.type("?")
    confirming(page)
    button(page, "Save and send").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.get_by_label("Message").fill("half")
    button(page, "New chat").click()
    page.get_by_label("Message").fill("new")
    page.get_by_label("Chats").select_option(label="Two")
    expect(page.get_by_label("Your new words").first).to_have_value("Two?")
    button(page, "Cancel").click()
    expect(page.locator(".user")).to_have_text(["Two", "Three!"])
    button(page, "New chat").click()
    expect(page.get_by_label("Message")).to_have_value("new")


def test_each_chat_has_its_model_and_outgrows_its_context(page, wordy, target, tmp_path):
    (config := tmp_path / "a.toml").write_text(f"[models.wordy]\nmodel = '{wordy}'\n[models.short]\nmodel = '{target}'")
    asked = asked_by(page)
    with in_process(None, "--config", config, "--max-tokens", 20, environment=alone(tmp_path)) as server:
        page.goto(server.url)
        expect(page.locator("#model option")).to_have_text(["wordy", "short"])
        say(page, "First")
        button(page, "New chat").click()
        page.get_by_label("Model", exact=True).select_option("short")
        for _ in range(3):
            say(page, "a" * 200)
        expect(page.locator(".figures").last).to_contain_text("its first 4 messages were left out")
        page.get_by_label("Chats").select_option(label="First")
        say(page, "More")
        assert [one["model"] for one in asked] == ["wordy", *["short"] * 3, "wordy"]


PICTURES = {
    name: vision.encoded(vision.picture(seed=seed), name.rpartition(".")[2])
    for seed, name in enumerate(["a.png", "b.jpeg", "c.webp", "d.gif"])
}
PICTURES[MARKUP] = vision.encoded(vision.picture(200, 20))
GIVE = """(target, [kind, files, text]) => {
  const data = new DataTransfer();
  for (const [name, bytes] of files) data.items.add(new File([new Uint8Array(bytes)], name));
  if (text) data.setData("text/plain", text);
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  const events = kind === "paste" ? [[ClipboardEvent, kind]] : [[DragEvent, "dragover"], [DragEvent, kind]];
  return events.every(([Kind, name]) => !target.dispatchEvent(new Kind(name, options)));
}"""
COUNT_STORED = """() => new Promise(resolve => indexedDB.open("forerun").onsuccess = ({ target: { result: base } }) => {
  const request = base.transaction("pictures").objectStore("pictures").count();
  request.transaction.oncomplete = () => (base.close(), resolve(request.result));
})"""


@pytest.fixture
def seeing():
    llm = LLM(vision.saved("qwen3_vl"))
    llm.session.defaults.apply(Preset(sampling={"max_tokens": 5, "min_tokens": 5}))
    return llm


def give(target, kind, *names, text=""):
    """Pastes or drops files. Returns whether the page kept the browser from acting on them."""
    return target.evaluate(GIVE, [kind, [[name, list(PICTURES[name])] for name in names], text])


def pick(page, *names):
    page.locator("#files").set_input_files([{"name": one, "mimeType": "", "buffer": PICTURES[one]} for one in names])
    expect(page.locator("#unsent").get_by_alt_text(names[-1])).to_be_visible()


def shows(page, where, *names):
    images = page.locator(f"{where} img")
    expect(images).to_have_count(len(names))
    for image, name in zip(images.all(), names, strict=True):
        expect(image).to_have_attribute("alt", name)
        expect(image).not_to_have_js_property("naturalWidth", 0)


def stores(page, count):
    wait_until(lambda: page.evaluate(COUNT_STORED) == count)


def parts_in(page, asked):
    """Of each of the user's messages in the last request. A picture whose bytes are unchanged goes by its name."""
    expect(button(page, "Send")).to_be_enabled()
    names = {vision.in_base64(data): name for name, data in PICTURES.items()}
    contents = [one["content"] for one in asked[-1]["messages"] if one["role"] == "user"]
    return [
        one if isinstance(one, str) else [p.get("text") or names[p["image_url"]["url"].split(",")[1]] for p in one]
        for one in contents
    ]


@pytest.mark.parametrize("width", [320, 1280])
def test_pictures_are_pasted_dropped_and_picked_and_the_model_gets_them(page, seeing, width, monkeypatch):
    page.set_viewport_size({"width": width, "height": 700})
    asked, prompts, prompt = asked_by(page), [], seeing.session.chats.prompt
    monkeypatch.setattr(seeing.session.chats, "prompt", lambda *args: prompts.append(prompt(*args)) or prompts[-1])
    with saying(page, seeing, None):
        assert give(page.get_by_label("Message"), "paste", "a.png")
        assert give(page.locator("aside"), "drop", "b.jpeg", "c.webp", MARKUP)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach").click()
        chooser.value.set_files({"name": "d.gif", "mimeType": "image/gif", "buffer": PICTURES["d.gif"]})
        shows(page, "#unsent", "a.png", "b.jpeg", "c.webp", MARKUP, "d.gif")
        button(page, "Remove a.png").click()
        stores(page, 4)
        say(page, "What?")
        names = ["b.jpeg", "c.webp", MARKUP, "d.gif"]
        assert parts_in(page, asked) == [[*names, "What?"]]
        assert asked[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/jpeg;base64,")
        assert [one.image.digest for one in prompts[-1].images] == [sha256(PICTURES[one]).hexdigest() for one in names]
        expect(page.locator(".figures")).to_contain_text("5 tokens")
        shows(page, "#log", *names)
        expect(page.locator(".figures")).to_be_in_viewport()
        shows(page, "#unsent")
        assert page.evaluate("[document.documentElement, log].map(one => one.scrollWidth - one.clientWidth)") == [0, 0]


def test_the_clipboards_picture_is_pasted_unless_it_only_renders_its_text(page, seeing):
    copy = """([bytes, text]) => navigator.clipboard.write([new ClipboardItem({
      "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }), ...(text && { "text/plain": text }),
    })])"""
    asked = asked_by(page)
    with saying(page, seeing, None):
        for text in ("1\t2", ""):
            page.evaluate(copy, [list(PICTURES["a.png"]), text])
            page.get_by_label("Message").press("ControlOrMeta+V")
        page.keyboard.press("Enter")  # with no wait for the thumbnail
        expect(page.locator(".figures")).to_contain_text("5 tokens")
        assert [one.get("text") for one in asked[0]["messages"][0]["content"]] == [None, "1\t2"]
        assert give(page.get_by_label("Message"), "paste", "a.png", text="/photos/a.png")
        shows(page, "#unsent", "a.png")


def test_pictures_stay_with_their_turn_and_go_with_it(page, seeing):
    asked = asked_by(page)
    with saying(page, seeing, None):
        pick(page, "a.png", "b.jpeg")
        say(page, "")
        expect(page.get_by_label("Chats").locator("option")).to_have_text(["a.png"])
        page.reload()
        shows(page, "#log", "a.png", "b.jpeg")
        for name in ("Retry", "Run again without speculation"):
            button(page, name).click()
            assert parts_in(page, asked) == [["a.png", "b.jpeg"]]
        expect(page.locator(".verdict")).to_contain_text("The text is the same")
        pick(page, "c.webp")
        say(page, "Two")
        assert parts_in(page, asked) == [["a.png", "b.jpeg"], ["c.webp", "Two"]]

        for last in ("Cancel", "Save and send"):
            stores(page, 3)
            shows(page, "#log", "a.png", "b.jpeg", "c.webp")
            button(page, "Edit").first.click()
            page.keyboard.type("One")
            button(page, "Remove a.png").click()
            give(page.get_by_label("Your new words").first, "paste", "d.gif")
            shows(page, ".editor", "b.jpeg", "d.gif")
            if last != "Cancel":
                confirming(page)
            button(page, last).click()
        assert parts_in(page, asked) == [["b.jpeg", "d.gif", "One"]]
        stores(page, 2)
        say(page, "More")
        confirming(page)
        button(page, "Delete turn").first.click()
        stores(page, 0)
        pick(page, "a.png")
        say(page, "Again")
        pick(page, "b.jpeg")
        confirming(page)
        button(page, "Delete").click()
        stores(page, 0)
        shows(page, "main")


def test_unsent_pictures_keep_to_their_draft_and_come_back_when_refused(page, wordy):
    with saying(page, LLM(wordy), None) as server:
        say(page, "One")
        pick(page, "a.png")
        button(page, "New chat").click()
        shows(page, "#unsent")
        pick(page, "b.jpeg", "c.webp")
        say(page, "What?")
        expect(page.get_by_role("alert")).to_contain_text("reads only text; choose a model that sees pictures.")
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("What?")
        shows(page, "main", "b.jpeg", "c.webp")
        page.get_by_label("Chats").select_option(label="One")
        shows(page, "#unsent", "a.png")
        page.route("**/completions", lambda route: route.fulfill(status=413))
        say(page, "Two")
        expect(page.get_by_role("alert")).to_contain_text("fewer or smaller pictures")
        shows(page, "#unsent", "a.png")
        confirming(page)
        button(page, "Delete turn").click()
        shows(page, "#unsent", "b.jpeg", "c.webp", "a.png")
        (other := page.context.new_page()).goto(server.url)
        pick(other, "d.gif")
        stores(page, 4)


def test_the_pictures_that_a_closed_tab_never_sent_go_after_a_week(page, seeing):
    with saying(page, seeing, None) as server:
        pick(page, "a.png")
        say(page, "One")
        pick(page, "b.jpeg")
        (other := page.context.new_page()).goto(server.url)
        pick(other, "c.webp")
        other.close()
        stores(page, 3)
        page.add_init_script("const now = Date.now; Date.now = () => now() + 8 * 24 * 3600 * 1000")
        page.reload()
        stores(page, 2)
        page.reload()
        shows(page, "main", "a.png", "b.jpeg")


def test_a_file_that_is_no_picture_or_too_large_is_named(page, seeing, tmp_path):
    files = {"<b>.png": b"<svg/>", "empty.png": b"", "cut.png": PICTURES["a.png"][:20], "huge.png": PICTURES["a.png"]}
    for name, data in (files := files | {"a.png": PICTURES["a.png"]}).items():
        (tmp_path / name).write_bytes(data)
    os.truncate(tmp_path / "huge.png", 64_000_001)
    asked = asked_by(page)
    with saying(page, seeing, None):
        page.locator("#files").set_input_files([tmp_path / name for name in files])
        for words in ('"<b>.png" is not a JPEG', '"empty.png" is not', '"cut.png" is a damaged', '"huge.png" is over'):
            expect(page.get_by_role("alert")).to_contain_text(words)
        shows(page, "#unsent", "a.png")
        os.truncate(tmp_path / "huge.png", 38_000_000)
        page.locator("#files").set_input_files([tmp_path / "huge.png"] * 2)
        shows(page, "#unsent", "a.png", "huge.png", "huge.png")
        say(page, "What?")
        expect(page.get_by_role("alert")).to_contain_text("fewer or smaller pictures")
        assert asked == []


@pytest.mark.parametrize("broken", ["IDBFactory.prototype.open", "IDBObjectStore.prototype.put"])
def test_a_picture_that_is_not_stored_works_in_its_tab_and_is_then_missed(page, seeing, broken):
    page.add_init_script(f"{broken} = () => {{ throw new DOMException('No room', 'QuotaExceededError') }}")
    asked = asked_by(page)
    with saying(page, seeing, None):
        pick(page, "a.png")
        for text in ("One", "Two"):
            expect(page.get_by_role("alert")).to_contain_text('"a.png" could not be saved, and a reload will lose it')
            say(page, text)
        assert parts_in(page, asked) == [["a.png", "One"], "Two"]
        page.reload()
        expect(page.locator(".missing")).to_contain_text("Missing picture: a.png")
        say(page, "Three")
        expect(page.get_by_role("alert")).to_contain_text('"a.png" is no longer in this browser, so nothing was sent')
        assert len(asked) == 2
        button(page, "Remove a.png").click()
        button(page, "Send").click()
        assert parts_in(page, asked) == ["One", "Two", "Three"]
