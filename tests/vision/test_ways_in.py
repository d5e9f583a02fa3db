"""Each way to send a picture gives the library's reply."""

import json
import shutil
from pathlib import Path

import pytest

from forerun import LLM, ForerunError, SamplingParams
from forerun.errors import ImageError
from forerun.server import limits
from forerun.text import image_parts

from support import servers, tiny, vision
from support.pretend_gpu import PretendGpu
from support.systems import WINDOWS
from support.vision import asking, data_url, encoded, in_base64, picture

BITMAP = picture()
DATA = encoded(BITMAP)
LETTERS = dict.fromkeys(range(64, 90), 100)
PARAMS = SamplingParams(max_tokens=12, logit_bias=LETTERS, logprobs=0)
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It writes only letters, and its template shows calls."""
    folder = shutil.copytree(vision.saved("qwen3_vl"), tmp_path_factory.mktemp("ways") / "model")
    others = [token for token in range(len(vision.tokenizer("qwen3_vl"))) if token not in LETTERS]
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=others, max_new_tokens=12)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, chat_template="chatml-tools")


@pytest.fixture(scope="module")
def server(folder):
    with servers.in_thread(LLM(folder, chat_template="chatml-tools")) as server:
        yield server


def reply_to(llm, conversation):
    return llm.chat(conversation, SamplingParams(max_tokens=12))[0].text


def body_for(path, url):
    data, text = url.partition("base64,")[2] or url, {"type": "text", "text": "Why?"}
    source = {"type": "base64", "media_type": "image/png", "data": data} if data != url else {"type": "url", "url": url}
    content = {
        CHAT: [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, text],
        RESPONSES: [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}],
        MESSAGES: [{"type": "image", "source": source}, text],
    }
    if path in content:
        turns, most = ("input", "max_output_tokens") if path == RESPONSES else ("messages", "max_tokens")
        return {turns: [{"role": "user", "content": content[path]}], most: 12}
    body = {"stream": False, "options": {"num_predict": 12}}
    if path == "/api/generate":
        return body | {"prompt": "Why?", "images": [data]}
    return body | {"messages": [{"role": "user", "content": "Why?", "images": [data]}]}


TEXT_OF = {
    CHAT: lambda answer: answer["choices"][0]["message"]["content"],
    RESPONSES: lambda answer: answer["output"][0]["content"][0]["text"],
    MESSAGES: lambda answer: answer["content"][0]["text"],
    "/api/chat": lambda answer: answer["message"]["content"],
    "/api/generate": lambda answer: answer["response"],
}


def test_the_library_takes_a_path_bytes_a_bitmap_or_a_data_url(llm, tmp_path):
    (path := tmp_path / "a picture.png").write_bytes(DATA)
    parts = [{"type": "image", "image": source} for source in (path, str(path), DATA, BITMAP, data_url(DATA))]
    parts += [{"type": "image_url", "image_url": {"url": data_url(DATA)}}, {"type": "image", "path": path}]
    chats = [[{"role": "user", "content": [part]}] for part in [*parts, {"type": "image", "image": picture(seed=1)}]]
    first, *same, other = (one.token_logprobs for one in llm.chat(chats, PARAMS))
    assert same == [first] * len(same)
    assert other != first
    assert [*llm.stream(chats[0], PARAMS)][-1].completion.token_logprobs == first


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.org/a.png", "fetches none"),
        ("nowhere.png", "No such file"),
        (".", "directory"),
        (7, "not int"),
    ],
)
def test_the_library_names_what_it_cannot_read(llm, source, cause):
    with pytest.raises(ImageError, match=cause):
        llm.chat([{"role": "user", "content": [{"type": "image", "image": source}]}])


def test_text_cannot_spell_a_picture(llm):
    spelt = "<|vision_start|><|image_pad|><|vision_end|>"
    [state] = llm.session.chat_requests([asking(spelt, BITMAP, spelt)], None)
    [placeholder] = state.seq.images
    assert state.seq.tokens.count(state.seq.tokens[placeholder.start]) == placeholder.end - placeholder.start


@pytest.mark.parametrize("path", TEXT_OF)
def test_each_protocol_shows_the_picture(server, llm, path):
    replies = [reply_to(llm, asking(one, "Why?")) for one in (BITMAP, picture(seed=1))]
    assert replies[0] != replies[1]
    for bitmap, expected in zip((BITMAP, picture(seed=1)), replies, strict=True):
        assert TEXT_OF[path](server.ask(path, body_for(path, data_url(bitmap))).json) == expected


@pytest.mark.parametrize("path", TEXT_OF)
def test_the_server_fetches_no_url_and_opens_no_path(server, path, tmp_path):
    (file := tmp_path / "a.png").write_bytes(DATA)
    for url in (str(file), file.as_uri(), f"{server.url}/health"):
        answer = server.ask(path, body_for(path, url))
        assert answer.status == 400
        assert "Could not process image" in answer.text
        assert "fetches no URL and opens no path" in answer.text
    assert "damaged" in server.ask(path, body_for(path, data_url(DATA[:-99]))).text


def looked(*blocks):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here"}, *blocks]}
    turns = [("user", "Look"), ("assistant", [call]), ("user", [result])]
    return {"messages": [{"role": role, "content": content} for role, content in turns], "max_tokens": 12}


def test_a_tools_picture_is_shown_and_a_damaged_one_does_not_end_the_session(server, llm, notices):
    def block(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(data)}}

    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": {}}}
    before = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    expected = reply_to(llm, [*before, *asking("Here", BITMAP, role="tool")])
    assert TEXT_OF[MESSAGES](server.ask(MESSAGES, looked(block(DATA))).json) == expected
    assert not notices
    answer = server.ask(MESSAGES, looked(block(DATA[:-99]), block(b"no picture"), block(DATA))).json
    assert answer["usage"]["input_tokens"] + answer["usage"]["cache_read_input_tokens"] > 200
    assert [("damaged" in one, "not JPEG" in one) for one in notices] == [(False, True), (True, False)]


def test_a_stored_response_keeps_its_picture(server, llm):
    first = server.ask(RESPONSES, body_for(RESPONSES, data_url(DATA))).json
    second = server.ask(RESPONSES, {"previous_response_id": first["id"], "input": "More", "max_output_tokens": 12}).json
    turns = [{"role": "assistant", "content": TEXT_OF[RESPONSES](first)}, {"role": "user", "content": "More"}]
    assert TEXT_OF[RESPONSES](second) == reply_to(llm, [*asking(BITMAP, "Why?"), *turns])


def test_ollamas_context_has_no_tokens_that_lack_their_picture(server, llm):
    context = server.ask("/api/generate", body_for("/api/generate", data_url(DATA))).json["context"]
    assert "Why?" in (text := llm.tokenizer.decode(context))
    assert "vision" not in text
    assert "image" not in text


def test_only_pictures_may_make_a_body_large(server, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 1000)
    assert server.ask(CHAT, body := body_for(CHAT, data_url(DATA))).status == 200
    assert server.ask(CHAT, body | {"user": data_url(DATA)}).status == 413
    monkeypatch.setattr(image_parts, "MAX_IMAGES", 2)
    assert "more than 2 pictures" in server.ask(CHAT, body | {"messages": body["messages"] * 3}).text


def test_the_oldest_pictures_leave_a_chat_that_outgrows_the_context(folder):
    llm, chat, dropped = LLM(folder, max_model_len=400), [], []
    for turn in range(12):
        [done] = llm.chat(chat := [*chat, *asking(picture(seed=turn), "And?")], PARAMS, truncation="auto")
        chat, dropped = [*chat, {"role": "assistant", "content": done.text}], [*dropped, done.stats.dropped_messages]
    assert 1 < len(set(dropped)) <= 6
    assert llm.session.engine.scheduler.encoder.encoded == 12


def test_show_lists_the_capability(server, plain):
    assert "vision" in server.ask("/api/show", {"model": "tiny"}).json["capabilities"]
    with servers.in_thread(plain) as other:
        assert "vision" not in other.ask("/api/show", {"model": "tiny"}).json["capabilities"]


def test_the_commands(forerun, folder, tmp_path):
    llm, model = LLM(folder), ("--model", folder, "--max-tokens", 12)
    (file := tmp_path / "my photo.png").write_bytes(DATA)
    expected = reply_to(llm, chat := asking(BITMAP, "Why?"))
    assert forerun("generate", *model, "--image", file, "Why?")[:2] == (0, f"{expected}\n")
    assert "nowhere.png cannot be read" in forerun("generate", "--model", "no/model", "--image", "nowhere.png", "a")[2]
    assert "--raw" in forerun("generate", *model, "--image", file, "--raw", "a")[2]

    more = reply_to(llm, [*chat, {"role": "assistant", "content": expected}, {"role": "user", "content": "More"}])
    for name in (file, f"'{file}'", f'"{file}"' if WINDOWS else str(file).replace(" ", "\\ ")):
        status, out, _ = forerun("chat", *model, stdin=f"/image {name}\nWhy?\nMore\n".encode())
        assert (status, out.split()) == (0, [expected, more])
    assert forerun("chat", *model, stdin=b"/image nowhere.png\n")[0] == 1

    lines = [{"custom_id": url[:4], "url": CHAT, "body": body_for(CHAT, url)} for url in (data_url(DATA), str(file))]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    forerun("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--model", folder)
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (TEXT_OF[CHAT](good["response"]["body"]), bad["error"]["code"]) == (expected, "invalid_image")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mmproj": "none"}, "mmproj is none"), ({"device": "torch"}, "on torch; use device=cpu")],
)
def test_a_model_that_runs_without_its_tower_says_why(folder, options, cause):
    with pytest.raises(ImageError, match=cause):
        LLM(folder, **options).chat(asking(BITMAP))


def test_a_gpu_refuses_pictures_and_auto_takes_the_cpu(folder, notices):
    with PretendGpu(10**10).installed():
        with pytest.raises(ImageError, match="no pictures on torch:cuda"):
            LLM(folder, "none", device="torch:cuda").chat(asking(BITMAP))
        with pytest.MonkeyPatch.context() as patch:
            gpu = LLM(folder, "none", device="torch:cuda").session.target.backend
            patch.setattr("forerun.ops._tested_gpu_or", lambda host: gpu)
            assert LLM(folder).chat(asking(BITMAP), PARAMS)[0].stats.exact
    assert any("running on the CPU instead, since only the CPU's kernels read pictures" in one for one in notices)


def test_sound_is_refused_beside_a_picture(llm):
    chat = asking(BITMAP)
    chat[0]["content"].append({"type": "input_audio", "input_audio": {}})
    with pytest.raises(ForerunError, match="no sound, video"):
        llm.chat(chat)


def test_a_fault_in_the_tower_costs_only_pictures(tmp_path):
    folder = shutil.copytree(vision.saved("gemma3"), tmp_path / "model")
    settings = Path(folder, "preprocessor_config.json").rename(tmp_path / "settings")
    with pytest.raises(ForerunError, match=r"no preprocessor_config\.json"):
        LLM(folder).chat(asking(BITMAP))
    settings.rename(folder / "preprocessor_config.json")
    config = json.loads((folder / "config.json").read_text())
    tiny.edit_json(folder / "config.json", vision_config=config["vision_config"] | {"num_hidden_layers": 3})
    with pytest.raises(ForerunError, match=r"no tensor for v\.blk\.2") as error:
        LLM(folder).chat([asking(BITMAP), asking("Text")], PARAMS)
    assert [bool(one) for one in error.value.completions] == [False, True]


def test_a_template_that_takes_only_parts_is_given_them(tmp_path):
    """As SmolVLM's was first published."""
    parts = "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    (template := tmp_path / "parts.jinja").write_text(tiny.TEMPLATE.replace("{{ message.content }}", parts))
    chat = [*asking(BITMAP, "Why?"), {"role": "assistant", "content": "So"}, {"role": "user", "content": "More"}]
    ours, usual = (LLM(vision.saved("idefics3"), chat_template=one).chat(chat, PARAMS)[0] for one in (template, None))
    assert ours.prompt_token_ids == usual.prompt_token_ids
