"""GGUF files, written by the gguf package: random blocks of any type, and tiny Llamas."""

import contextlib
import json
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

from forerun.loader.gguf.tensor_names import sources_of
from forerun.ops import WeightFormat

# The package's release lacks Q2_0, and cannot decode Q1_0. check_llama_cpp.py compares both with llama.cpp's own code.
NUMBERS = {"Q2_0": 42} | dict(gguf.GGMLQuantizationType.__members__)
gguf.GGML_QUANT_SIZES.setdefault(NUMBERS["Q2_0"], (64, 18))
_LEVELS = {"Q1_0": np.float32([-1, 1]), "Q2_0": np.float32([-1, 0, 1, 2])}
TYPES = [kind for kind in WeightFormat if kind.is_gguf]
# Every width is a whole number of the largest blocks.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
# Where a block's float16 scales are, if they are not its first two bytes.
_SCALES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}


def random_blocks(kind, outputs, inputs, scales=None, seed=0):
    """`scales` makes float16s from a generator and a count. By default they are any finite ones."""
    random, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[NUMBERS[kind]]
    blocks = random.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
    for place in _SCALES.get(kind, (0,)):
        halves = random.integers(0, 0x7C00, len(blocks), np.uint16) | random.choice(np.uint16([0, 0x8000]), len(blocks))
        halves = halves if scales is None else np.float16(scales(random, len(blocks))).view(np.uint16)
        if kind == "IQ1_M":  # a nibble in each of its last four words
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | np.uint8(halves[:, None] >> [0, 4, 8, 12] & 15) << 4
        elif kind != "MXFP4":
            blocks[:, place : place + 2] = halves.view(np.uint8).reshape(-1, 2)
        elif scales:
            blocks[:, 0] = 113 + (halves >> 10 & 31)
    return blocks.reshape(outputs, -1)


def values_of(kind, blocks):
    if kind in _LEVELS:
        each, bits = blocks.reshape(-1, 18), len(_LEVELS[kind]) // 2
        codes = each[:, 2:, None] >> np.arange(0, 8, bits) & 2**bits - 1
        return (_LEVELS[kind][codes] * each[:, :2, None].mT.copy().view(np.float16)).reshape(len(blocks), -1)
    with np.errstate(over="ignore"):
        return gguf.dequantize(blocks, NUMBERS[kind])


def encoded(kind, weights):
    """The package cannot quantise to every type. The others get random weights of about the same size."""
    if kind not in _LEVELS:
        with contextlib.suppress(NotImplementedError):
            return gguf.quantize(weights, NUMBERS[kind])
    unit = weights.std() / values_of(kind, random_blocks(kind, 8, 256, lambda _, count: np.ones(count))).std()
    return random_blocks(
        kind, *weights.shape, lambda r, count: unit * r.choice([-1, 1], count), int(weights.view(np.uint32).sum())
    )


def write(path, keys, tensors, **splitting):
    """A tensor is an array, or a type with its bytes. A key whose value is None is left out."""
    writer = gguf.GGUFWriter(Path(path), keys["general.architecture"], **splitting)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind and NUMBERS[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def llama(folder, types="F32"):
    """The keys and tensors of a Llama that `tiny` saved. `types` is that of all matrices, or a function of a name."""
    config = json.loads((Path(folder) / "config.json").read_text())
    vocabulary = json.loads((Path(folder) / "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    dim, names = config["head_dim"], gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    keys = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": dim,
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": (Path(folder) / "chat_template.jinja").read_text(),
    }
    tensors = {}
    for name, tensor in load_file(Path(folder) / "model.safetensors").items():
        values, name = tensor.float().numpy(), names.get_name(name, (".weight", ".bias"))
        if re.search(r"attn_[qk]\.", name):
            row = np.arange(len(values))
            values = values[row - row % dim + row % dim // 2 + row % 2 * dim // 2]
        kind = types if isinstance(types, str) else types(name)
        tensors[name] = values if values.ndim == 1 or kind == "F32" else (kind, encoded(kind, values))
    return keys, tensors


def save(path, folder, types="F32", keys=None, **splitting):
    own, tensors = llama(folder, types)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write(path, own | (keys or {}), tensors, **splitting)


def random_tensors(config, spelled=()):
    """For a model with this config.json, under llama.cpp's names. Of two layouts, it has the one that is `spelled`."""
    random, present = np.random.default_rng(0), {"blk.0.attn_norm.weight", *spelled}
    shapes = {source.name: source.whole for _, source in sources_of(config, present, False)}
    tensors = {name: np.float32(0.2 * random.standard_normal(shape)) for name, shape in shapes.items()}
    return {name: -abs(one) if "ssm_a" in name and one.ndim == 1 else one for name, one in tensors.items()}


def with_prefix(architecture, keys):
    """Those of the tokenizer and the general ones are whole already."""
    named = {
        key if key.startswith(("tokenizer.", "general.")) else f"{architecture}.{key}": one for key, one in keys.items()
    }
    return named | {"general.architecture": architecture}
