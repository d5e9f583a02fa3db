"""With pictures too, no drafter, batch, chunk or cache changes a bit, and drafts are accepted."""

import functools
import random
import shutil

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.engine import encoder_cache

from support import heads, originals, own_drafters, tiny, vision
from support.families import CASES
from support.oracles import IS_OLDEST
from support.scripted import Oracle, Thicket, assert_idle, results
from support.vision import FAMILIES, asking, picture
from support.workers import made_once

FIRST, SECOND = picture(), picture(seed=1)
CHATS = [
    asking(FIRST, "Why?"),
    asking(SECOND, "Why?"),  # the same tokens
    asking(FIRST, "And what is in the corner of it, at the very top?"),
    asking("A longer start, " * 4, picture(37, 91, 2), " and ", FIRST, picture(200, 33, 3), "Well?"),
    [{"role": "user", "content": "No picture here."}],
]
PARAMS = [
    SamplingParams(max_tokens=30, ignore_eos=True, logprobs=2, temperature=0.7 * (number % 2), seed=number)
    for number in range(len(CHATS))
]


@functools.cache
def plainly(name):
    """One at a time, on one thread, and with nothing cached."""
    llm, completions = LLM(vision.saved(name), "none", threads=1), []
    for chat, params in zip(CHATS, PARAMS, strict=True):
        llm.reset()
        completions += llm.chat(chat, params)
    return completions


def tokens_per_pass(completions):
    with_pictures = completions[:-1]
    return sum(len(one.token_ids) - 1 for one in with_pictures) / sum(one.stats.target_passes for one in with_pictures)


def encoder_of(llm):
    return llm.session.engine.scheduler.encoder


class Seeing(Thicket):
    """Prompts that differ only in their pictures have the same tokens, so it goes by the seed."""

    def future(self, seq, count):
        return [*self._texts[seq.params.seed][len(seq.tokens) :], *[7] * count][:count]


@pytest.mark.parametrize("chunk", [256, 7, 40])
@pytest.mark.parametrize("name", FAMILIES)
def test_trees_batches_and_chunks_change_no_bit(name, chunk):
    expected = plainly(name)
    assert expected[0].prompt_token_ids == expected[1].prompt_token_ids
    llm = LLM(vision.saved(name), Seeing(expected), "rows:20", threads=3)
    llm.session.engine.scheduler._prompt_rows = chunk
    got = llm.chat(CHATS, PARAMS)
    assert results(got) == results(expected)
    assert tokens_per_pass(got) >= 2.5
    encoded, again = encoder_of(llm).encoded, llm.chat(CHATS[::-1], PARAMS[::-1])
    assert results(again) == results(expected[::-1])
    assert again[1].stats.cached_tokens >= 64
    assert encoder_of(llm).encoded == encoded
    assert_idle(llm)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_drafter_and_the_targets_own_copy_are_accepted(name):
    llm = LLM(vision.saved(name), tree="rows:6")
    first, second = (llm.chat(CHATS, PARAMS) for _ in range(2))
    assert results(first) == results(second) == results(plainly(name))
    assert tokens_per_pass(second) >= 2.5
    # With the same weights, only a wrong position could make it miss.
    options = {"model": {"quantize": "none"}}
    copied = llm.with_drafter("model:self", "chain:3", drafter_options=options).chat(CHATS, PARAMS)
    assert results(copied) == results(plainly(name))
    assert all(one.stats.accepted == one.stats.drafted > 15 for one in copied)


def trained(method):
    def make(folder):
        arguments = "--model", vision.saved("qwen3_vl"), "--minutes"
        data = made_once("vision samples", lambda own: heads.train("data", *arguments, 0.8, "--out", own)["folder"])
        return heads.train(method, *arguments, 0.4, "--out", folder, "--data", data)["drafter"]

    return made_once(f"vision {method}", make)


@pytest.mark.parametrize(
    "drafter", ["layerskip:2", "automaton", "recycle", "lookahead", "jacobi", "medusa", "eagle3", "dspark", "mtp"]
)
def test_every_other_drafter_is_exact_and_accepted(drafter):
    drafter = trained(drafter) if drafter in ("medusa", "eagle3", "dspark", "mtp") else drafter
    llm = LLM(vision.saved("qwen3_vl"), drafter, "rows:12")
    first, second = (llm.chat(CHATS, PARAMS) for _ in range(2))
    assert results(first) == results(second) == results(plainly("qwen3_vl"))
    assert tokens_per_pass(second) >= 1.1


@pytest.mark.parametrize("has_same_tokens", [True, False])
def test_a_draft_model_reads_the_conversation_without_its_pictures(tmp_path, has_same_tokens):
    words = vision.tokenizer("idefics3") if has_same_tokens else tiny.tokenizer(reverse=True)
    model, draft = vision.model("idefics3"), tiny.model(vocab_size=len(words))
    model.model.connector.modality_projection.proj.weight *= 0.01
    for weights in (model.model.text_model, draft.model):  # so that the context matters little
        for layer in weights.layers:
            layer.self_attn.o_proj.weight *= 0.01
    tensors = {f"model.{key}": one for key, one in model.model.text_model.state_dict().items()}
    for key, own in draft.state_dict().items():
        own[:] = (tensors | {"lm_head.weight": model.lm_head.weight})[key][: len(own)]
        if not has_same_tokens and len(own) == len(words):
            own[:256] = own[:256].flip(0)
    target, drafter = vision.save("idefics3", tmp_path / "a", model), tiny.save(tmp_path / "b", draft, words=words)
    llm, read = LLM(target, f"model:{drafter}", "rows:6"), []
    source = llm.session.engine.drafter.sources["model"]
    source._forward.run = functools.partial(
        lambda run, spans: (read.extend(spans[0].tokens), run(spans))[1], source._forward.run
    )
    params = SamplingParams(max_tokens=40, ignore_eos=True, logit_bias=dict.fromkeys(range(64, 90), 100))
    [got] = llm.chat(asking("Look ", FIRST, "here"), params)
    assert results([got]) == results(llm.with_drafter("none").chat(asking("Look ", FIRST, "here"), params))
    assert got.stats.tokens_per_pass >= 1.5
    assert words.decode(read).replace("\n", "").startswith("user: Look here<end>assistant:")


@pytest.mark.skipif(IS_OLDEST, reason="this transformers cannot run one module alone")
def test_a_module_has_the_positions_of_its_target(tmp_path):
    """Its logits are those of transformers' layer, given the target's states and their M-RoPE positions."""
    folder, model = vision.save("qwen3_5", tmp_path), vision.reference(vision.saved("qwen3_5"))
    config, tensors = heads.load(folder)
    originals.with_module(config, tensors)
    heads.save(folder, config, tensors)
    llm, seen = heads.watched(folder, "mtp", "chain:1")
    chat = asking("Look ", FIRST, picture(20, 70), "Why?")
    [done] = llm.chat(chat, SamplingParams(max_tokens=6, ignore_eos=True))

    options = CASES["qwen3_5_text"] | {"rope_parameters": config["text_config"]["rope_parameters"]}
    text = tiny.model(**options, vocab_size=len(vision.tokenizer("qwen3_5")))
    text.model.embed_tokens, text.lm_head = model.model.language_model.embed_tokens, model.lm_head
    module = own_drafters.mtp_module(text).requires_grad_(False)
    for name, tensor in module.state_dict().items():
        for theirs, published in own_drafters._MTP_NAMES.items():
            if name.startswith(theirs):
                tensor[:] = tensors[name.replace(theirs, published)]
    given = vision.with_reply(vision.inputs("qwen3_5", chat), done.token_ids)
    states = model.model(**given, use_cache=False).last_hidden_state
    positions, _ = model.model.get_rope_index(**{key: one for key, one in given.items() if key != "pixel_values"})
    turns = text.model.rotary_emb(states, positions[..., :-1])
    module.rotary_emb.forward = lambda *_, **__: turns
    expected = own_drafters.mtp_step(module, states[:, :-1], given["input_ids"][:, 1:])
    assert len(seen) >= 3
    for tokens, _, logits in seen:
        torch.testing.assert_close(logits, text.lm_head(expected[0, len(tokens) - 2]), rtol=1e-3, atol=2e-3)


def test_gemmas_assistant_drafts_as_transformers_does(tmp_path):
    folder, chat = vision.saved("gemma4-31b"), asking("Look ", FIRST, "Why?")
    model = vision.reference(folder)
    assistant = own_drafters.assistant_for(model.model.language_model).requires_grad_(False)
    llm, seen = heads.watched(folder, f"mtp:{own_drafters.save_assistant(tmp_path, assistant)}", "chain:1")
    [done] = llm.chat(chat, SamplingParams(max_tokens=4, ignore_eos=True))
    (tokens, _, logits), given = seen[0], vision.inputs("gemma4-31b", chat)
    assert tokens == done.prompt_token_ids + done.token_ids[:1]
    read = model.model(**given, return_shared_kv_states=True, use_cache=False)
    embedded = model.model.language_model.embed_tokens(torch.tensor([tokens[-1:]]))
    inputs, position = torch.cat([embedded, read.last_hidden_state[:, -1:]], -1), torch.tensor([[len(tokens) - 1]])
    expected = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=read.shared_kv_states).logits
    torch.testing.assert_close(logits, expected[0, 0], rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma3", "idefics3"])
def test_preemption_changes_no_bit(name, monkeypatch):
    """At any step of the prompt or the reply, and whether or not the pages and the tower's outputs are kept."""
    monkeypatch.setattr(encoder_cache, "_MOST_BYTES", 1)
    llm, chance = LLM(vision.saved(name), Seeing(plainly(name)), "rows:12"), random.Random(0)
    scheduler = llm.session.engine.scheduler
    scheduler._prompt_rows = 50

    def preempt(step):
        if scheduler.preemptions < 25 and chance.random() < 0.4:
            scheduler._preempt(scheduler._places())
            if chance.random() < 0.5:
                scheduler.cache.forget_idle()

    llm.session.engine.listeners.append(preempt)
    assert results(llm.chat(CHATS, PARAMS)) == results(plainly(name))
    assert scheduler.preemptions >= 10
    llm.chat(asking(picture(16, 16, 9)), PARAMS[0])
    assert len(encoder_of(llm)._outputs) <= 2
    assert_idle(llm)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-31b"])
def test_the_prompt_cache_spares_the_tower_and_tells_pictures_apart(tmp_path, name):
    chats = [asking(one, "A question that is long enough to fill the next page, and more.") for one in (FIRST, SECOND)]
    expected = LLM(vision.saved(name), "none").chat(chats, [PARAMS[0]] * 2)
    LLM(vision.saved(name), prompt_cache=tmp_path).chat(chats[0], PARAMS[0])
    llm = LLM(vision.saved(name), prompt_cache=tmp_path)
    assert results(llm.chat(chats[0], PARAMS[0])) == results(expected[:1])
    assert (encoder_of(llm).encoded, llm.session.target.tower._weights) == (0, None)
    [other] = llm.chat(chats[1], PARAMS[0])
    assert results([other]) == results(expected[1:]) != results(expected[:1])
    assert other.stats.cached_tokens < 10


def test_other_settings_of_the_processor_share_no_stored_page(tmp_path):
    folder = shutil.copytree(vision.saved("qwen3_vl"), tmp_path / "model")
    LLM(folder, prompt_cache=tmp_path / "cache").chat(CHATS[2], PARAMS[0])
    vision.edit_settings(folder, image_mean=[0.1] * 3)
    assert LLM(folder, prompt_cache=tmp_path / "cache").chat(CHATS[2], PARAMS[0])[0].stats.cached_tokens == 0


def test_a_recurrent_state_is_saved_near_the_end_of_a_picture():
    llm, large = LLM(vision.saved("qwen3_5")), picture(80, 62)
    llm.chat(asking(large, "One long question. " * 6), PARAMS[0])
    [second] = llm.chat(asking(large, "Another"), PARAMS[0])
    assert second.stats.cached_tokens == 64


def test_salts_share_no_output_of_the_tower():
    llm = LLM(vision.saved("qwen3_vl"))
    for salt in ("a", "b", "a"):
        llm.chat(
            asking(salt * llm.session.engine.scheduler.encoder.encoded + ".", FIRST),
            SamplingParams(max_tokens=1, cache_salt=salt),
        )
    assert encoder_of(llm).encoded == 2


@pytest.mark.parametrize("name", ["idefics3", "gemma3"])
def test_a_reply_goes_on_while_the_tower_works(name, monkeypatch):
    """On this clock, each piece of the tower's work uses up its turn."""
    llm = LLM(vision.saved(name), Oracle([]), "rows:1")
    ticks = iter(range(10**9))
    monkeypatch.setattr(encoder_of(llm), "_clock", lambda: next(ticks))
    [talker, looker] = llm.session.chat_requests([CHATS[-1], CHATS[0]], SamplingParams(max_tokens=900, ignore_eos=True))
    engine = llm.session.engine
    engine.add([talker.seq, looker.seq])
    while not encoder_of(llm)._job:
        engine.step()
    before = talker.seq.generated
    for _ in range(5):
        engine.step()
    assert (talker.seq.generated - before, encoder_of(llm).encoded) == (5 * (not talker.seq.finish_reason), 0)
    engine.cancel([talker.seq, looker.seq])
    assert results(llm.chat(CHATS[0], PARAMS[0])) == results(plainly(name)[:1])
    assert_idle(llm)
