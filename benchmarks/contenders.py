"""Forerun and its peers, each as a function from a conversation to a greedy completion.

All get the same prompt tokens, threads and length, and time their decoding from the first token on.
"""

import functools
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from forerun import LLM, Completion, SamplingParams
from forerun.bench.runs import Contender, Messages
from forerun.hf import accelerate
from forerun.machine import usable_cores
from forerun.sequence import Stats

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = 400  # the most characters in a short prompt
PEERS = Path(__file__).resolve().parent.parent / "build/peers"
LLAMA_CPP_BIN = PEERS / "llama.cpp/build/bin"


def _llama_cpp_draft(types: str, tokens: int, least_chance: float = 0) -> list[str]:
    limits = ["--spec-draft-n-max", str(tokens), "--spec-draft-p-min", str(least_chance)]
    return ["--spec-type", types, "--model-draft", str(PEERS / "draft-q8_0.gguf"), *limits]


LLAMA_CPP = {
    "plain": [],
    "draft3": _llama_cpp_draft("draft-simple", 3),
    "draft5": _llama_cpp_draft("draft-simple", 5),
    "ngram": ["--spec-type", "ngram-mod"],
    "ngram+draft5": _llama_cpp_draft("ngram-mod,draft-simple", 5, 0.4),
    "ngram+draft7": _llama_cpp_draft("ngram-mod,draft-simple", 7, 0.4),
}
LLAMA_CPP |= {f"{name}-no-flash": [*flags, "--flash-attn", "off"] for name, flags in LLAMA_CPP.items()}
LLAMA_CPP |= {f"{name}-unified": [*flags, "--kv-unified"] for name, flags in LLAMA_CPP.items()}  # for several clients
TRANSFORMERS = [f"{dtype}{mode}" for dtype in ("bfloat16", "float32") for mode in ("", "+assistant", "+lookup")]


def open_contender(name: str, max_tokens: int, resources: ExitStack) -> Contender:
    """`name` is forerun/DRAFTER, adapter/DRAFTER, drop-in/DRAFTER, llama.cpp/SETTING or transformers/SETTING."""
    engine, _, setting = name.partition("/")
    if engine in ("forerun", "adapter"):
        target = _forerun_target("native" if engine == "forerun" else "transformers")
        return functools.partial(_ask_forerun, target.with_drafter(setting), max_tokens)
    if engine == "drop-in":
        model = accelerate(AutoModelForCausalLM.from_pretrained(TARGET, dtype="bfloat16"), setting)
        return functools.partial(_ask_drop_in, model, max_tokens)
    if engine == "llama.cpp" and setting in LLAMA_CPP:
        return functools.partial(_ask_llama_cpp, start_llama_cpp(setting, resources), max_tokens)
    if engine == "transformers" and setting in TRANSFORMERS:
        return functools.partial(_ask_transformers, setting, max_tokens)
    raise SystemExit(f"there is no contender {name}; see --help")


@functools.cache
def _forerun_target(implementation: str) -> LLM:
    return LLM(TARGET, drafter="none", model_impl=implementation)


def _ask_forerun(llm: LLM, max_tokens: int, messages: Messages) -> Completion:
    llm.reset()  # no cached prefix, and no text from earlier prompts
    return llm.chat(messages, SamplingParams(max_tokens=max_tokens, temperature=0))[0]


@functools.cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(TARGET)


def _prompt_tokens(messages: Messages) -> list[int]:
    return list(_tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False))


def _completion(prompt: list[int], tokens: list[int], stats: Stats) -> Completion:
    return Completion(
        text=_tokenizer().decode(tokens, skip_special_tokens=True),
        token_ids=tokens,
        prompt_token_ids=prompt,
        token_logprobs=None,
        top_logprobs=None,
        finish_reason="stop" if tokens[-1] == _tokenizer().eos_token_id else "length",
        stats=stats,
    )


_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start_llama_cpp(setting: str, resources: ExitStack, clients: int = 1) -> str:
    if not (PEERS / "draft-q8_0.gguf").exists():
        raise SystemExit("llama.cpp is not built; run benchmarks/build_llama_cpp.sh")
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    command = [LLAMA_CPP_BIN / "llama-server", "--model", PEERS / "target-f16.gguf", "--threads", usable_cores()]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--ctx-size",
        max(4096, 512 * clients),
        "--parallel",
        clients,
        "--cache-ram",
        0,
    ]
    log = PEERS / f"server-{setting}.log"
    with log.open("w") as output:
        server = subprocess.Popen([*map(str, command), *LLAMA_CPP[setting]], stdout=output, stderr=output)
    resources.callback(server.wait)
    resources.callback(server.terminate)
    address = f"http://127.0.0.1:{port}"
    while server.poll() is None:
        try:
            _LOOPBACK.open(f"{address}/health").close()
            return address
        except OSError:
            time.sleep(0.2)
    raise SystemExit(f"llama-server did not start; see {log}")


def _ask_llama_cpp(address: str, max_tokens: int, messages: Messages) -> Completion:
    prompt = _prompt_tokens(messages)
    body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0, "cache_prompt": False, "return_tokens": True}
    request = urllib.request.Request(
        f"{address}/completion", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with _LOOPBACK.open(request) as response:
        reply = json.load(response)
    timings = reply["timings"]
    accepted = min(timings.get("draft_n_accepted", 0), max(timings["predicted_n"] - 2, 0))
    stats = Stats(
        target_passes=timings["predicted_n"] - 1 - accepted,
        drafted=timings.get("draft_n", 0),
        accepted=accepted,
        prefill_seconds=timings["prompt_ms"] / 1000,
        decode_seconds=timings["predicted_ms"] / 1000,
        exact=False,
    )
    return _completion(prompt, reply["tokens"], stats)


@functools.cache
def _transformers_model(name: str, dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


class _Stopwatch:
    """A streamer. It is given the prompt, and then the tokens of each pass."""

    def __init__(self) -> None:
        self.passes: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.passes.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass


def _ask_transformers(setting: str, max_tokens: int, messages: Messages) -> Completion:
    dtype, _, mode = setting.partition("+")
    torch.set_num_threads(usable_cores())
    options: dict[str, Any] = {}
    if mode == "assistant":
        options["assistant_model"] = _transformers_model(DRAFT, dtype)
    elif mode == "lookup":
        options["prompt_lookup_num_tokens"] = 5
    return _generate(_transformers_model(TARGET, dtype), max_tokens, messages, **options)


def _ask_drop_in(model: Any, max_tokens: int, messages: Messages) -> Completion:
    """Its streamer gets one token at a time, so its passes are not counted."""
    model.generate.llm.reset()
    return _generate(model, max_tokens, messages)


def _generate(model: Any, max_tokens: int, messages: Messages, **options: Any) -> Completion:
    options |= {"max_new_tokens": max_tokens, "do_sample": False, "streamer": (watch := _Stopwatch())}
    prompt = _prompt_tokens(messages)
    ids = torch.tensor([prompt])
    began = time.perf_counter()
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    _, (first_token, _), *later = watch.passes
    stats = Stats(
        target_passes=len(later),
        accepted=sum(count - 1 for _, count in later),
        prefill_seconds=first_token - began,
        decode_seconds=watch.passes[-1][0] - first_token,
        exact=False,
    )
    return _completion(prompt, output[0, len(prompt) :].tolist(), stats)
