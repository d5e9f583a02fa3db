"""Forerun and its peers, each as a function from a conversation to a completion.

All get the same prompt tokens, threads, length and temperature, and time their decoding from the first token on.
"""

import functools
import json
import re
import shlex
import socket
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import openvino_peer
import torch
from documents import document
from transformers import AutoModelForCausalLM

from forerun import LLM, Completion, SamplingParams
from forerun.bench.prompts import Prompt
from forerun.bench.runs import Contender, Messages
from forerun.hf import accelerate
from forerun.loader import open_checkpoint
from forerun.sequence import Stats
from forerun.system import usable_cores

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORT = 400  # the most characters in a short prompt
PEERS = Path(__file__).resolve().parent.parent / "build/peers"
LLAMA_CPP_BIN = PEERS / "llama.cpp/build/bin"
GGUF = {None: "target-f16.gguf", "int8": "target-q8_0.gguf", "int4": "target-q4_0.gguf"}
BF16_GGUF = "target-bf16.gguf"  # the other 16-bit format, which some processors multiply faster


class Task(NamedTuple):
    max_tokens: int
    quantize: str | None = None  # llama.cpp gets the file of the same precision
    temperature: float = 0.0  # with no filter
    file: Path | None = None  # a GGUF file that every contender runs, in place of TARGET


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
_SAMPLED = "--spec-draft-sampling", "probabilistic"  # for a temperature above 0; it wants no least chance
LLAMA_CPP |= {f"draft{count}-sampled": [*_llama_cpp_draft("draft-simple", count), *_SAMPLED] for count in (3, 5)}
LLAMA_CPP["ngram+draft5-sampled"] = [*_llama_cpp_draft("ngram-mod,draft-simple", 5), *_SAMPLED]
LLAMA_CPP |= {f"{name}-no-flash": [*flags, "--flash-attn", "off"] for name, flags in LLAMA_CPP.items()}
LLAMA_CPP |= {f"{name}-unified": [*flags, "--kv-unified"] for name, flags in LLAMA_CPP.items()}  # for several clients
LLAMA_CPP |= {f"{name}-bf16": flags for name, flags in LLAMA_CPP.items()}
FORERUN = {
    "forerun": ("cpu", "native"),
    "transformers": ("cpu", "transformers"),
}
TRANSFORMERS = [f"{dtype}{mode}" for dtype in ("bfloat16", "float32") for mode in ("", "+assistant", "+lookup")]


def server_command(name: str) -> list[str] | None:
    """Of LABEL=COMMAND, where the program takes llama-server's flags and requests."""
    label, is_given, command = name.partition("=")
    return shlex.split(command) if is_given and "/" not in label else None


def label_of(name: str) -> str:
    return name.partition("=")[0] if server_command(name) else name


def open_contender(name: str, task: Task, resources: ExitStack) -> Contender:
    """`name` is one of FORERUN or drop-in with /DRAFTER, a peer with /SETTING, or LABEL=COMMAND."""
    if command := server_command(name):
        return functools.partial(_ask_llama_cpp, start_server(command, resources, task=task), task)
    engine, _, setting = name.partition("/")
    max_tokens = task.max_tokens
    if engine in ("drop-in", "transformers") and task != Task(max_tokens):
        raise SystemExit(f"{name} is measured only in 16 bits, greedily, on cold prompts")
    if engine in FORERUN:
        target = _forerun_target(engine, task.quantize, task.file)
        return functools.partial(_ask_forerun, target.with_drafter(setting), task)
    if engine == "drop-in":
        model = accelerate(AutoModelForCausalLM.from_pretrained(TARGET, dtype="bfloat16"), setting)
        return functools.partial(_ask_drop_in, model, max_tokens)
    if engine == "llama.cpp" and setting in LLAMA_CPP:
        return functools.partial(_ask_llama_cpp, start_llama_cpp(setting, resources, task=task), task)
    if engine == "transformers" and setting in TRANSFORMERS:
        return functools.partial(_ask_transformers, setting, max_tokens)
    if engine == "openvino" and re.fullmatch(openvino_peer.SETTINGS, setting):
        if task.temperature:
            raise SystemExit(f"{name} is measured only greedily")
        return functools.partial(_ask_openvino, openvino_peer.OpenVino(setting), max_tokens)
    raise SystemExit(f"there is no contender {name}; see --help")


@functools.cache
def _forerun_target(engine: str, quantize: str | None, file: Path | None) -> LLM:
    device, implementation = FORERUN[engine]
    return LLM(file or TARGET, drafter="none", quantize=quantize, device=device, model_impl=implementation)


def _ask_forerun(llm: LLM, task: Task, messages: Messages) -> Completion:
    llm.reset()
    params = SamplingParams(max_tokens=task.max_tokens, temperature=task.temperature, seed=17)
    return llm.chat(messages, params, chat_template_kwargs={"enable_thinking": False})[0]


def forget_text(llm: LLM, keeps_prefix: bool) -> None:
    """No text from earlier prompts is left to draft from."""
    if not keeps_prefix:
        llm.reset()
        return
    llm.session.engine.scheduler.cache.keep_idle(8192)
    for name, source in getattr(llm.session.engine.drafter, "sources", {}).items():
        if name != "model":  # all that a draft model keeps is prefixes
            source.forget()


def after_a_long_turn(prompts: list[Prompt], file: Path | None, tokens: int) -> list[Prompt]:
    """Each prompt as the second turn of one conversation, whose first has this many tokens of other articles."""
    text = _tokenizer().decode(document(file, _tokenizer(), tokens, {prompt.id for prompt in prompts}))
    history = {"role": "user", "content": text}, {"role": "assistant", "content": "I have read these articles."}
    return [replace(prompt, history=history) for prompt in prompts]


@functools.cache
def _tokenizer(file: Path | None = None) -> Any:
    return open_checkpoint(file or TARGET).transformers_tokenizer()


def _prompt_tokens(messages: Messages, file: Path | None = None) -> list[int]:
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    return list(_tokenizer(file).apply_chat_template(messages, **options))


def _completion(prompt: list[int], tokens: list[int], stats: Stats, file: Path | None = None) -> Completion:
    return Completion(
        text=_tokenizer(file).decode(tokens, skip_special_tokens=True),
        token_ids=tokens,
        prompt_token_ids=prompt,
        token_logprobs=None,
        top_logprobs=None,
        finish_reason="stop" if tokens[-1:] == [_tokenizer(file).eos_token_id] else "length",
        stats=stats,
    )


_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start_llama_cpp(setting: str, resources: ExitStack, clients: int = 1, task: Task | None = None) -> str:
    task = task or Task(0)
    if setting.endswith("-bf16"):
        if task.quantize or task.file:
            raise SystemExit(f"llama.cpp/{setting} has a file of its own, so it takes no --quantize or --model")
        task = task._replace(file=PEERS / BF16_GGUF)
    if not (program := LLAMA_CPP_BIN / "llama-server").exists():
        raise SystemExit("llama.cpp is not built; run benchmarks/build_llama_cpp.sh")
    return start_server([str(program), *LLAMA_CPP[setting]], resources, clients, task)


def start_server(program: Sequence[str], resources: ExitStack, clients: int = 1, task: Task | None = None) -> str:
    """`program` ends with its own flags. Returns its address."""
    task = task or Task(0)
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    context = max(4096, 512 * clients)
    flags = ["--model", task.file or PEERS / GGUF[task.quantize], "--threads", usable_cores(), "--ctx-size", context]
    flags += ["--host", "127.0.0.1", "--port", port, "--parallel", clients, "--cache-ram", 0]
    PEERS.mkdir(parents=True, exist_ok=True)
    log = PEERS / f"server-{port}.log"
    with log.open("w") as output:
        server = subprocess.Popen([program[0], *map(str, flags), *program[1:]], stdout=output, stderr=output)
    resources.callback(server.wait)
    resources.callback(server.terminate)
    address = f"http://127.0.0.1:{port}"
    while server.poll() is None:
        try:
            _LOOPBACK.open(f"{address}/health").close()
            return address
        except OSError:
            time.sleep(0.2)
    raise SystemExit(f"{program[0]} did not start; see {log}")


def _ask_llama_cpp(address: str, task: Task, messages: Messages) -> Completion:
    prompt = _prompt_tokens(messages, task.file)
    body = {"prompt": prompt, "n_predict": task.max_tokens, "cache_prompt": False, "return_tokens": True}
    body |= {"temperature": task.temperature} | (
        {"top_k": 0, "top_p": 1, "min_p": 0, "seed": 17} if task.temperature else {}
    )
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
    tokens = reply.get("tokens") or _tokenizer(task.file).encode(reply["content"], add_special_tokens=False)
    return _completion(prompt, tokens, stats, task.file)


def _ask_openvino(peer: openvino_peer.OpenVino, max_tokens: int, messages: Messages) -> Completion:
    prompt = _prompt_tokens(messages)
    return _completion(prompt, *peer.generate(prompt, max_tokens))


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
    model.generate.prepared.session.engine.forget()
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
