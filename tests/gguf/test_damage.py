"""A file that is cut off, damaged or unknown gets one line that names the cause."""

import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest

from forerun.errors import ModelError
from forerun.loader import open_checkpoint
from forerun.loader.gguf.container import read_gguf

from support import gguf_files
from support.loaded import Loaded

ROUNDS = int(os.environ.get("FORERUN_FUZZ_ROUNDS", 3000)) // 5
VECTOR = np.ones(78, np.float32)


def refusal(file):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(file).tokenizer.encode("Hi")
    message = str(caught.value)
    assert "\n" not in message
    assert Path(file).name in message
    return message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba'"),
        ({"general.type": "adapter"}, "of the type 'adapter', and not a model"),
        ({"llama.block_count": None}, "lacks the key llama.block_count"),
        ({"llama.block_count": 2**31 - 1}, "the file has fewer tensors than that"),
        ({"llama.block_count": 4}, "lacks the tensor blk.3.attn_norm.weight"),
        ({"llama.block_count": 2}, "has the tensor 'blk.2."),
        ({"llama.block_count": "3"}, "'llama.block_count' is '3', and must be a whole number"),
        ({"llama.attention.head_count_kv": [2, 2, 1]}, "must be one positive number for all layers"),
        ({"llama.attention.head_count_kv": 4}, "6 heads cannot share 4 key heads"),
        ({"llama.attention.key_length": 2**30}, "no head of 1073741824 fits"),
        ({"llama.feed_forward_length": 100}, "blk.0.ffn_gate.weight has shape [101, 78]; its metadata needs [100, 78]"),
        ({"llama.rope.dimension_count": 8}, "'llama.rope.dimension_count' is 8, and Forerun does not implement"),
        ({"llama.rope.scaling.type": "spiral"}, "is 'spiral', and Forerun does not implement"),
        ({"llama.attention.causal": False}, "'llama.attention.causal' is False"),
        ({"prism.hadamard.block_size": 128}, "'prism.hadamard.block_size' is 128"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "is 'unheard-of', and Forerun does not know that pre-tokenizer"),
        ({"tokenizer.ggml.model": "rwkv"}, "is 'rwkv', and Forerun reads only"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "'tokenizer.ggml.normalizer.lowercase' is True"),
        ({"tokenizer.ggml.eos_token_id": 261}, "there are only 261 tokens"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "must have a number for each of the 261 tokens"),
        ({"tokenizer.ggml.merges": ["no such"]}, "cannot be read"),
        ({"tokenizer.ggml.merges": ["b a"]}, "cannot be read"),
        ({"general.alignment": 24}, "not a power of two"),
        ({"split.count": 3}, "is part 1 of 3, and its name does not say so"),
    ],
)
def test_a_key_is_refused_by_name(target, tmp_path, keys, cause):
    assert cause in refusal(gguf_files.save(tmp_path / "model.gguf", target, keys=keys))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blk.0.attn_q.scale": VECTOR}, "has the tensor 'blk.0.attn_q.scale', which"),
        ({"rope_freqs.weight": VECTOR}, "78 divisors for 9 RoPE frequencies"),
        ({"output.weight": ("TQ2_0", np.zeros((2, 66), np.uint8))}, "the tensor 'output.weight' has the type TQ2_0"),
    ],
)
def test_a_tensor_is_refused_by_name(target, tmp_path, tensors, cause):
    keys, own = gguf_files.llama(target)
    assert cause in refusal(gguf_files.write(tmp_path / "model.gguf", keys, own | tensors))


def after(data, text, skipped, new):
    place = data.index(text) + len(text) + skipped
    return data[:place] + new + data[place + len(new) :]


HUGE = struct.pack("<Q", 2**62)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "does not start with GGUF"),
        (lambda data: b"<!DOCTYPE html>", "does not start with GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:6], "ends within its header"),
        (lambda data: data[:-64], "and the file has"),
        (lambda data: after(data, b"GGUF", 0, b"\1"), "GGUF of version 1"),
        (lambda data: after(data, b"GGUF", 0, b"\0\0\0\3"), "big-endian"),
        (lambda data: after(data, b"GGUF", 4, HUGE), "tensors, and has no room"),
        (lambda data: after(data, b"GGUF", 12, HUGE), "keys, and has no room"),
        (lambda data: after(data, b"GGUF", 20, HUGE), "ends within a text"),
        (lambda data: after(data, b"ggml.tokens", 8, HUGE), "strings, and has no room"),
        (lambda data: after(data, b"ggml.tokens", 4, b"\x09"), "unknown type 9"),
        (lambda data: data.replace(b"hello", b"hell\xff"), "is not UTF-8"),
        (lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "the tensor 'blk.0.attn_q.weight' twice"),
        (lambda data: after(data, b"token_embd.weight", 0, b"\5"), "has 5 dimensions"),
        (lambda data: after(data, b"token_embd.weight", 4, HUGE * 2), "and the file has"),
        (lambda data: after(data, b"token_embd.weight", 20, b"\x0c"), "cannot have the shape [261, 78] in Q4_K"),
        (lambda data: after(data, b"token_embd.weight", 20, b"\xd0"), "the type number 208"),
        (lambda data: after(data, b"output_norm.weight", 16, bytes(8)), "overlaps another"),
    ],
)
def test_a_damaged_container_is_refused(target, tmp_path, damage, cause):
    file = Path(gguf_files.save(tmp_path / "model.gguf", target))
    file.write_bytes(damage(file.read_bytes()))
    assert cause in refusal(file)


def test_random_damage_runs_or_gets_one_line(wide, tmp_path):
    kinds = iter(gguf_files.TYPES * 2)
    file = Path(gguf_files.save(tmp_path / "model.gguf", wide, lambda _: next(kinds)))
    whole, dice, outcomes = file.read_bytes(), random.Random(0), []
    header = min(info.offset for info in read_gguf([file]).tensors.values())
    # The list of tokens is most of the header, and the least varied part.
    places = [*range(whole.index(b"ggml.tokens") + 60), *range(whole.index(b"hello") - 30, header)]
    for _ in range(ROUNDS):
        data = bytearray(whole[: dice.choice([len(whole)] * 9 + [dice.randrange(header), dice.randrange(len(whole))])])
        for place in dice.sample(places, dice.randint(1, 2)):
            new = dice.choice([dice.randbytes(1), bytes([dice.randrange(40)]), b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f"])
            data[place : place + len(new)] = new
        file.write_bytes(data)
        try:
            loaded = Loaded(file)
            loaded.model.checkpoint.tokenizer.encode("Hi")
            loaded.logits()
            outcomes.append("ran")
        except ModelError as error:
            outcomes.append(str(error))
    assert all("\n" not in one and len(one) < 600 for one in outcomes)
    assert "ran" in outcomes
    assert len(set(outcomes)) > 100
