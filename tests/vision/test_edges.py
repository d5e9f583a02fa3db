"""Towers that cannot run, adapters of towers, and pictures in forms and numbers that are not the usual ones."""

import peft
import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.engine import encoder_cache
from forerun.errors import ImageError
from forerun.text import image_parts
from forerun.vision.images import Image

from support import heads, servers, vision
from support.vision import asking, in_base64, picture

PARAMS = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=3)


def shown(llm, chat, **options):
    [state] = llm.session.chat_requests([chat], PARAMS, **options)
    return [one.image.digest for one in state.seq.images]


def in_results(*bitmaps):
    chat = [{"role": "user", "content": "Look."}]
    for bitmap in bitmaps:
        chat += [{"role": "assistant", "content": "And?"}, asking(bitmap)[0] | {"role": "tool"}]
    return chat


def test_an_adapter_changes_a_tower_that_was_saved_under_older_names(tmp_path):
    vision.save_as_published("gemma3", folder := tmp_path / "base")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=r".*vision_tower.*(q_proj|fc1)", init_lora_weights=False)
    (model := peft.get_peft_model(vision.reference(folder), config)).save_pretrained(tmp_path / "adapter")
    chat = asking(picture(), "Why?")
    ours, plain = (LLM(folder, lora=one).chat(chat, PARAMS)[0].top_logprobs[0] for one in (tmp_path / "adapter", None))
    expected = vision.logits_after(model, vision.inputs("gemma3", chat), [])[0].log_softmax(0).detach()
    assert ours != plain
    torch.testing.assert_close(torch.tensor(list(ours.values())), expected[list(ours)], rtol=0, atol=5e-3)


@pytest.mark.parametrize("lacking", ["tensors", "preprocessor_config.json"])
def test_a_tower_that_cannot_run_leaves_a_model_for_text(tmp_path, lacking):
    vision.save("qwen3_vl", tmp_path)
    if lacking == "tensors":
        config, tensors = heads.load(tmp_path)
        heads.save(tmp_path, config, {name: one.clone() for name, one in tensors.items() if "visual" not in name})
    else:
        (tmp_path / lacking).unlink()
    llm = LLM(tmp_path)
    assert shown(llm, in_results(picture())) == []
    with pytest.raises(ImageError, match=lacking):
        llm.chat(asking(picture()))
    with servers.in_thread(llm) as server:
        assert "vision" not in server.ask("/api/show", {"model": "tiny"}).json["capabilities"]


def test_of_too_many_pictures_the_newest_are_shown(monkeypatch):
    monkeypatch.setattr(image_parts, "MAX_IMAGES", 2)
    llm, bitmaps = LLM(vision.saved("qwen3_vl")), [picture(seed=seed) for seed in range(3)]
    newest = [Image(one).digest for one in bitmaps[1:]]
    assert shown(llm, in_results(*bitmaps)) == shown(llm, asking(*bitmaps), truncates=True) == newest


def test_base64_is_taken_in_everyones_form():
    llm, data = LLM(vision.saved("qwen3_vl")), in_base64(picture())
    forms = {"base64": data}, {"data": data}, {"source": {"type": "base64", "media_type": "image/png", "data": data}}
    chat = [{"role": "user", "content": [{"type": "image", **form} for form in forms]}]
    assert shown(llm, chat) == shown(llm, asking(vision.encoded(picture()))) * 3


def test_a_picture_in_the_wrong_place_is_refused():
    images, question = [in_base64(picture())], {"role": "user", "content": "Why?"}
    wrong = [
        ("/api/chat", {"messages": [question], "images": images}),
        ("/api/chat", {"messages": [{"role": "thinking", "images": images}, question]}),
        ("/v1/chat/completions", {"messages": [question | {"images": images}]}),
    ]
    with servers.in_thread(LLM(vision.saved("qwen3_vl"))) as server:
        for route, body in wrong:
            assert (answer := server.ask(route, {"model": "tiny"} | body)).status == 400
            assert "images" in answer.text


def test_a_picture_does_not_wait_for_other_replies_to_end_when_there_is_no_room(monkeypatch):
    llm, earlier = LLM(vision.saved("qwen3_vl"), "none"), [picture(seed=seed) for seed in range(3)]
    llm.chat(asking(*earlier), PARAMS)
    monkeypatch.setattr(encoder_cache, "_MOST_BYTES", 0)
    chats = [[{"role": "user", "content": "Hi"}], asking(picture(seed=9), *earlier)]
    talker, looker = llm.session.chat_requests(chats, SamplingParams(max_tokens=3000, ignore_eos=True))
    (engine := llm.session.engine).add([talker.seq, looker.seq])
    while not looker.seq.generated:
        engine.step()
    assert not talker.seq.finish_reason
