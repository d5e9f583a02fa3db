"""Times families whose real weights are not at hand, on random checkpoints of a real model's shape.

Random weights say nothing about acceptance, so only passes are timed.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from contenders import LLAMA_CPP_BIN, PEERS
from passes import CONTEXT, PREFILL, llama_bench
from ratios import spread
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from forerun import LLM, SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.loader import open_checkpoint
from forerun.models import load_model
from forerun.ops import open_backend

CONVERTER = Path(__file__).resolve().parent.parent / "tests/gguf/convert.py"
SHAPES = {
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248320,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
    },
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "vocab_size": 262144,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    },
}


def save_random(shape: str, folder: Path) -> None:
    config = AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True, eos_token_id=256)
    with torch.device("meta"):
        sizes = {name: one.shape for name, one in AutoModelForCausalLM.from_config(config).state_dict().items()}
    del sizes["lm_head.weight"]
    if "mtp_num_hidden_layers" in SHAPES[shape]:
        width, last = config.hidden_size, f"model.layers.{config.num_hidden_layers - 1}."
        sizes |= {name.replace(last, "mtp.layers.0."): size for name, size in sizes.items() if name.startswith(last)}
        sizes |= {f"mtp.{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        sizes["mtp.fc.weight"] = width, 2 * width
    torch.manual_seed(0)
    tensors = {name: torch.empty(size, dtype=torch.bfloat16) for name, size in sizes.items()}
    for tensor in tensors.values():
        tensor.uniform_(*((0.5, 1) if tensor.dim() == 1 else (-0.03, 0.03)))
    save_file(tensors, folder / "model.safetensors")
    config.save_pretrained(folder)
    texts = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>", "ab"]
    texts += (f"t{number}" for number in range(len(texts), config.vocab_size))  # or Gemma's table would be cut
    core = Tokenizer(models.BPE({text: id_ for id_, text in enumerate(texts)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    ends = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<end>")
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", **ends).save_pretrained(folder)


def file_of(name: str) -> Path:
    """A GGUF file as it is, or a shape in Q4_K_M, which llama.cpp's converter and quantiser make the first time."""
    if name not in SHAPES:
        return Path(name).resolve()
    if not (file := PEERS / f"random-{name}-q4_k_m.gguf").exists():
        with tempfile.TemporaryDirectory(dir=PEERS) as temporary:
            save_random(name, folder := Path(temporary))
            subprocess.run([sys.executable, CONVERTER, PEERS / "llama.cpp", "BF16", folder], check=True)
            quantised = folder / "quantised.gguf"
            subprocess.run([LLAMA_CPP_BIN / "llama-quantize", folder / "BF16.gguf", quantised, "q4_k_m"], check=True)
            quantised.rename(file)
    return file


def race(files: list[Path], rounds: int) -> None:
    """Ours are whole steps of the engine, with sampling and Python. llama-bench times the passes alone."""
    for file in files:
        llm, speeds = LLM(file, "none"), {"Plain decoding": [], "Prefill": []}
        llm.generate([range(PREFILL)], SamplingParams(max_tokens=2))
        for _ in range(rounds):
            llm.reset()
            stats = llm.generate([[1]], SamplingParams(max_tokens=33, ignore_eos=True))[0].stats
            speeds["Plain decoding"].append((stats.tokens_per_second, llama_bench(file, 0, 32)))
            stats = llm.generate([range(PREFILL)], SamplingParams(max_tokens=1))[0].stats
            speeds["Prefill"].append((PREFILL / stats.prefill_seconds, llama_bench(file, PREFILL, 0)))
        for what, pairs in speeds.items():
            ours, theirs = (spread(side) for side in zip(*pairs, strict=True))
            print(f"{file.name}, {what}: {spread([a / b for a, b in pairs])}, from {ours} and {theirs} tokens a second")


def bind_step(file: Path) -> Callable[[list[int], list[int]], float]:
    """The seconds of a pass over a root and the tree with these parents, and of committing this path."""
    decoder = load_model(open_checkpoint(file), open_backend("cpu"), None)
    cache = decoder.new_cache(KVBudget(2 * 10**9, "auto"))
    forward, slots = decoder.bind(cache, CONTEXT), BlockTable()

    def step(parents: list[int], path: list[int], trunk: int = 1) -> float:
        cache.reserve(slots, slots.length + trunk + len(parents))
        began = time.perf_counter()
        forward.run([slots.span(range(trunk + len(parents)), slots.length, parents, 1 + len(parents))])
        cache.commit(slots, slots.length + trunk, path)
        return time.perf_counter() - began

    step([], [], CONTEXT)
    return step


def time_trees(files: list[Path], rounds: int) -> None:
    steps, ratios = {file: bind_step(file) for file in files}, {file: [] for file in files}
    for _, (file, step) in itertools.product(range(8 * rounds), steps.items()):
        ratios[file].append(step([-1, -1, 0], [0, 2]) / step([], []))
    for file, values in ratios.items():
        print(f"{file.name}: a tree of 4 rows and the commit of two nodes, over one row: {spread(values)}")


def time_mtp(files: list[Path], rounds: int) -> None:
    """A draft step includes its Python. Random weights choose rare tokens, unless a bias leads them to common ones."""
    texts = {"common": dict.fromkeys(range(64), 100), "rare": None}
    for file in files:
        plain = LLM(file, "none")
        llms = plain, plain.with_drafter("mtp", "chain:3")
        for text, bias in texts.items():
            params, ratios = SamplingParams(max_tokens=17, ignore_eos=True, logit_bias=bias), []
            for _ in range(rounds + 1):
                alone, drafted = (llm.generate([range(32)], params)[0].stats for llm in llms)
                ratios.append(drafted.draft_seconds / drafted.drafted * alone.tokens_per_second)
            print(f"{file.name}: an MTP draft step among {text} tokens, over a pass: {spread(ratios[1:])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {"make": lambda files, _: print(*files), "race": race, "tree": time_trees, "mtp": time_mtp}
    parser.add_argument("what", choices=measures)
    parser.add_argument("models", nargs="+", help=f"{', '.join(SHAPES)}, or a GGUF file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    measures[arguments.what](list(map(file_of, arguments.models)), arguments.rounds)
