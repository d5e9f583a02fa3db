"""Whole models from GGUF files, as targets and as draft models."""

import itertools
import json

import numpy as np
import pytest
import torch

from forerun import LLM, ForerunError, SamplingParams
from forerun.drafters import auto
from forerun.loader import open_checkpoint
from forerun.ops import WeightFormat

from support import gguf_files, heads, stores, tiny
from support.loaded import GREEDY, PROMPTS, Loaded
from support.operators import same_bits
from support.scripted import Thicket, results

HELLO = [{"role": "user", "content": "Hello <end> there"}]


def in_turn(kinds):
    kinds = itertools.cycle(kinds)
    return lambda name: next(kinds)


@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_a_wide_file_is_its_original_to_the_bit(target, tmp_path, kind):
    file = gguf_files.save(tmp_path / "model.gguf", target, kind)
    assert same_bits(Loaded(file).logits(), Loaded(target).logits())
    assert same_bits(Loaded(file, quantize="int4").logits(), Loaded(target, quantize="int4").logits())
    params = SamplingParams(max_tokens=9, logprobs=1)
    original = LLM(target, "none", quantize="none" if kind == "F32" else None)
    assert results(LLM(file, "none").chat(HELLO, params)) == results(original.chat(HELLO, params))


def test_fused_queries_keys_and_values_are_the_same_model(tmp_path):
    keys, tensors = gguf_files.llama(folder := tiny.save(tmp_path, attention_bias=True))
    for layer, ending in itertools.product(range(3), ("weight", "bias")):
        parts = [tensors.pop(f"blk.{layer}.attn_{part}.{ending}") for part in "qkv"]
        tensors[f"blk.{layer}.attn_qkv.{ending}"] = np.concatenate(parts)
    assert same_bits(Loaded(gguf_files.write(tmp_path / "model.gguf", keys, tensors)).logits(), Loaded(folder).logits())


@pytest.mark.parametrize("first", [0, 11])
def test_types_mix_freely_and_speculation_changes_no_bit(wide, tmp_path, first, notices):
    keys, tensors = gguf_files.llama(wide, in_turn(np.roll([*gguf_files.TYPES, "F16", "BF16"], -first).tolist()))
    file = gguf_files.write(tmp_path / "mixed.gguf", keys, tensors)
    values = {name: gguf_files.values_of(*one) if isinstance(one, tuple) else one for name, one in tensors.items()}
    expected = Loaded(gguf_files.write(tmp_path / "values.gguf", keys, values)).logits()
    assert (Loaded(file).logits() - expected).norm() < 0.1 * expected.norm()  # the activations are rounded
    torch.testing.assert_close(Loaded(file, "torch").logits(), expected, rtol=1e-4, atol=3e-4)
    assert any("keep their values, but take" in message for message in notices)
    assert any("on torch" in message and "is in float32" in message for message in notices)

    alone = LLM(file, "none", threads=1)
    texts = [alone.generate([prompt], GREEDY)[0] for prompt in PROMPTS]
    got = LLM(file, Thicket(texts), "rows:24", threads=3).generate(PROMPTS, GREEDY)
    assert results(got) == results(texts)
    assert all(one.stats.exact and one.stats.drafted > one.stats.accepted > 5 for one in got)


def test_no_weight_is_quantised_again_or_kept_on_disk(wide, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE_DIR", str(tmp_path / "cache"))
    kinds = {"attn_v": "Q6_K", "ffn_down": "F16", "token_embd": "Q5_K"}
    file = gguf_files.save(tmp_path / "model.gguf", wide, lambda name: kinds.get(name.split(".")[-2], "Q4_K"))
    model = Loaded(file).model
    layer = model.weights.layers[0]
    assert (model.weight_format, model.weights.embedding.format.name) == ("Q4_K", "Q5_K")
    assert [part.format.name for part in layer.mixer.matrices[0].parts] == ["Q4_K", "Q6_K"]
    assert layer.mlp.second.matrix.format.name == "float16"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("gguf_is", ["target", "draft", "both", "self"])
def test_either_kind_of_file_drafts_for_the_other(wide, tmp_path, gguf_is):
    file = gguf_files.save(tmp_path / "model.gguf", wide, "Q8_0")
    target, draft = {"target": (file, wide), "draft": (wide, file), "both": (file, file), "self": (file, "self")}[
        gguf_is
    ]
    llm = LLM(target, f"model:{draft}", "chain:3")
    got = llm.generate(PROMPTS, GREEDY)
    assert results(got) == results(LLM(target, "none").generate(PROMPTS, GREEDY))
    drafter = llm.session.engine.drafter.sources["model"]
    assert type(drafter).__name__ == ("OwnCopyDrafter" if gguf_is == "self" else "ModelDrafter")
    least = 0.25 if gguf_is == "self" else 0.7
    assert sum(one.stats.accepted for one in got) > least * sum(one.stats.drafted for one in got)


@pytest.mark.slow
def test_a_head_learns_from_a_quantised_file_and_drafts_for_it_and_its_original(tmp_path):
    folder = tiny.save(tmp_path / "counter", tiny.counter(32, **gguf_files.WIDE))
    file = gguf_files.save(tmp_path / "model.gguf", folder, "Q8_0")
    head = heads.train("eagle", "--model", file, "--out", tmp_path / "head", "--minutes", 0.6, "--depth", 1)["folder"]
    for target in (file, folder):
        [got] = LLM(target, f"eagle:{head}", "chain:1").generate([[0, 1, 2]], GREEDY)
        assert got.token_ids == list(range(3, 27))
        assert got.stats.accepted >= 0.8 * got.stats.drafted > 0


def test_auto_knows_a_gguf_by_its_shape_and_its_name(target, tmp_path, monkeypatch):
    shapes = [["llama", tiny.VOCABULARY, 3, 78]]
    head = auto.known.Known("someone/head", 1e-6, 0, "eagle", name="Tiny-1B-Instruct", shapes=shapes)
    sibling = auto.known.Known("someone/base", 1e-6, 0, chat_id="someone/chat", shapes=shapes)
    monkeypatch.setattr(auto.known, "table", lambda: {"head": [head], "sibling": [sibling], "general": []})

    def repositories(filename, title):
        file = gguf_files.save(tmp_path / filename, target, keys={"general.name": title})
        return {one.repository for one in auto.candidates(Loaded(file).model)} - {""}

    assert repositories("a.gguf", "Tiny 1B Instruct") == {"someone/head", "someone/chat"}
    assert repositories("Tiny-1B-Instruct-UD-Q4_K_XL.gguf", "0" * 40) == {"someone/head", "someone/chat"}
    assert repositories("Tiny-1B-Instruct.Q8_0.gguf", "models") == {"someone/head", "someone/chat"}
    assert repositories("Tiny-1B-Instruct.gguf", "Tiny 1B Instruct Pirate") == {"someone/chat"}


def test_the_defaults_and_the_templates_come_from_the_file(target, tmp_path, notices):
    tokens = gguf_files.llama(target)[0]["tokenizer.ggml.tokens"]
    keys = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.mirostat": 2,
        "tokenizer.ggml.tokens": [*tokens[:258], "<|im_end|>", *tokens[259:]],
        "tokenizer.ggml.eot_token_id": 257,
        "tokenizer.ggml.bos_token_id": 260,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
        "mradermacher.quantized_on": "a note from a publisher",
    }
    file = gguf_files.save(tmp_path / "model.gguf", target, keys=keys)
    checkpoint, llm = open_checkpoint(file), LLM(file, "none")
    assert set(checkpoint.end_tokens) == {256, 257, 258}
    assert checkpoint.tokenizer.chat_template == {"default": tiny.TEMPLATE, "tool_use": "tools"}
    assert llm.tokenizer("ab<|im_end|>").input_ids == checkpoint.tokenizer.encode("ab<|im_end|>") == [260, 259, 258]
    usual, spelled = (SamplingParams(max_tokens=9, seed=1, **more) for more in ({}, {"temperature": 0.6, "top_k": 20}))
    assert results(llm.generate("Hi", usual)) == results(llm.generate("Hi", spelled))
    assert llm.generate("Hi", usual)[0].token_ids != llm.generate("Hi", GREEDY)[0].token_ids[:9]
    assert any("general.sampling.mirostat, which Forerun does not apply" in message for message in notices)
    assert json.loads(llm.generate("Hi", SamplingParams(json_schema={"const": [1]}))[0].text) == [1]


def test_the_files_suppressed_tokens_are_never_picked(target, tmp_path):
    keys = {"tokenizer.ggml.suppress_tokens": [*range(255), 999]}
    [reply] = LLM(gguf_files.save(tmp_path / "model.gguf", target, keys=keys)).generate("Hi", GREEDY)
    assert min(reply.token_ids) >= 255


def test_auto_knows_the_gemma_4_of_ollamas_library_by_its_layers(tmp_path):
    file = gguf_files.save(tmp_path / "model.gguf", tiny.save(tmp_path / "deep", num_hidden_layers=30))
    for name in ("gemma4", "pirate"):
        stores.add(store := tmp_path / "ollama", f"{stores.OLD}/{name}/latest", stores.manifest(store, file))
    names = [open_checkpoint(f"ollama:{name}").original_name for name in ("gemma4", "pirate")]
    assert names == ["gemma-4-26B-A4B-it", "pirate"]


@pytest.mark.parametrize(("kind", "ends"), [(3, {256, 257, 258}), (4, {256})])
def test_a_control_token_that_ends_texts_is_an_end_token(target, tmp_path, kind, ends):
    tokens = gguf_files.llama(target)[0]["tokenizer.ggml.tokens"]
    keys = {
        "tokenizer.ggml.tokens": [*tokens[:257], "</s>", "<eos>", *tokens[259:]],
        "tokenizer.ggml.token_type": [1] * 257 + [kind, kind, 1, 1],
    }
    assert set(open_checkpoint(gguf_files.save(tmp_path / "model.gguf", target, keys=keys)).end_tokens) == ends


def test_an_added_token_is_text_and_not_the_spelling_of_bytes(target, tmp_path):
    tokens = gguf_files.llama(target)[0]["tokenizer.ggml.tokens"]
    keys = {"tokenizer.ggml.tokens": [*tokens[:260], "für"], "tokenizer.ggml.token_type": [1] * 260 + [4]}
    llm = LLM(gguf_files.save(tmp_path / "model.gguf", target, keys=keys), "none")
    assert llm.generate("Hi", SamplingParams(max_tokens=2, logit_bias={260: 100}))[0].text == "fürfür"
    assert llm.generate("Hi", SamplingParams(regex="café"))[0].text == "café"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"quantize": "int4"}, "is already in Q4_0; leave quantize unset"),
        ({"model_impl": "transformers"}, "runs only natively"),
        ({"lora": "someone/adapter"}, "is GGUF, and an adapter is merged only into safetensors"),
        ({"revision": "main"}, "only a model on the Hub has a revision"),
        ({"drafter": "model:self"}, "no faster than a target that is already in Q4_0"),
        ({"drafter": "mtp"}, "has no modules for multi-token prediction"),
    ],
)
def test_what_cannot_apply_is_refused(wide, tmp_path, arguments, cause):
    with pytest.raises(ForerunError, match=cause):
        LLM(gguf_files.save(tmp_path / "model.gguf", wide, WeightFormat.Q4_0), **{"drafter": "none"} | arguments)
