"""Times a model of Llama 3 8B's shape with random weights on a GPU, and transformers beside it."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from forerun import SamplingParams
from forerun.cache import BlockTable, KVBudget
from forerun.draft import ROOT, BaseDrafter, Draft
from forerun.frontend.args import EngineArgs
from forerun.frontend.assembly import assemble
from forerun.frontend.config import EngineConfig
from forerun.hf._checkpoint import LoadedCheckpoint
from forerun.loader.via_transformers import spec_of
from forerun.models import Model, load_model
from forerun.ops import Backend, Span, WeightFormat, open_backend
from forerun.ops.arrays import HostArray, to_numpy
from forerun.sequence import Prompt, Sequence
from forerun.suffix.device import DeviceAutomata

SHAPES = {
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "tiny": (64, 96, 2, 4, 2, 300),  # to try this script
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
ACCEPTANCE, DEPTH = 0.8, 7  # of the replaying drafter: each token's chance given its parent, and its chain's length
NEVER = 2**31
TREE_ROWS, PROMPT_ROWS = (8, 32, 64, 128), 1024


class RandomCheckpoint(LoadedCheckpoint):
    """Unlike a user's loaded model, it lies on the GPU, and comes to the host a tensor at a time."""

    def __init__(self, model: Any) -> None:
        self.name, self.config, self.spec = "random", model.config.to_dict(), spec_of(model.config)
        self._model, self._tensors = model, model.state_dict()

    def tensor(self, name: str, *shape: int) -> HostArray:
        return to_numpy(self._tensors[name].cpu())


class Replay(BaseDrafter):
    """Knows the text, and spoils each draft token by the throw of a die that depends on its place alone."""

    def __init__(self, text: list[int]) -> None:
        rng = random.Random(0)
        self._tokens = [token if rng.random() < ACCEPTANCE else token ^ 1 for token in text]

    def propose(self, seqs: list[Sequence], budgets: list[Any]) -> list[Draft]:
        chains = [self._tokens[len(seq.tokens) :][:DEPTH] for seq in seqs]
        return [
            Draft(one, range(ROOT, len(one) - 1), [ACCEPTANCE ** (n + 1) for n in range(len(one))]) for one in chains
        ]


def device_of(backend: Backend) -> torch.device:
    return backend.gpu.device if backend.gpu else torch.device("cpu")


def timed(backend: Backend, work: Callable[[], object]) -> float:
    backend.wait()
    began = time.perf_counter()
    work()
    backend.wait()
    return time.perf_counter() - began


def in_turn(rounds: int, **sides: Callable[[], float]) -> dict[str, list[float]]:
    """The first round compiles and captures, and is dropped."""
    figures = [[side() for side in sides.values()] for _ in range(1 + rounds)][1:]
    return dict(zip(sides, map(list, zip(*figures, strict=True)), strict=True))


def report(label: str, values: list[float], others: list[float] | None = None, target: str = "") -> None:
    values = [a / b for a, b in zip(values, others, strict=True)] if others else values
    spread = f"{statistics.median(values):.3f} ({min(values):.3f}-{max(values):.3f})"
    print(f"{label}: {spread}" + (f"; the target is {target}" if target else ""), flush=True)


def bandwidth(backend: Backend, size: int) -> float:
    """Bytes a second: the better of reading and of copying."""
    source = torch.ones(size // 4, device=device_of(backend))
    copy = torch.empty_like(source)
    works = (size, source.sum), (2 * size, lambda: copy.copy_(source))
    return max(moved / timed(backend, work) for moved, work in works for _ in range(10))


class Writer:
    def __init__(
        self, target: Model, prompt: list[int], tokens: int, drafter: Any = "none", options: Any = None, **sampling: Any
    ) -> None:
        self._params = SamplingParams(max_tokens=tokens, **{"temperature": 0} | sampling)
        tree = "auto" if drafter == "none" else f"chain:{DEPTH}"
        config = EngineConfig(EngineArgs(drafter=drafter, drafter_options=options, tree=tree, kv_cache_gb=2.0))
        self.engine, self._prompt, self._tokens = assemble(target, config, []).engine, prompt, tokens

    def __call__(self) -> float:
        """Tokens a second."""
        self.last = seq = Sequence(Prompt(self._prompt), self._params, max_length=NEVER)
        self.engine.add([seq])
        while not seq.generated:
            self.engine.step()
        began = time.perf_counter()
        while not seq.finish_reason:
            self.engine.step()
        if seq.error:
            raise seq.error
        return (self._tokens - 1) / (time.perf_counter() - began)


def transformers_speed(backend: Backend, model: Any, prompt: list[int], tokens: int) -> float:
    """On a GPU, `generate` compiles its step when the cache is static. It too is timed from the first token on."""
    ids, times = torch.tensor([prompt], device=device_of(backend)), list[float]()
    watch = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None, "streamer": watch}
    model.generate(ids, max_new_tokens=tokens, cache_implementation="static", **options)
    _, first, *later = times  # it is given the prompt too
    return len(later) / (later[-1] - first)


def time_rows(target: Model, contexts: list[int], rounds: int) -> None:
    cache, slots = target.new_cache(KVBudget(4 * 10**9, "auto")), BlockTable()
    cache.reserve(slots, max(contexts) + PROMPT_ROWS)
    forward = target.bind(cache, PROMPT_ROWS)
    tokens = random.Random(0).choices(range(target.spec.vocabulary), k=PROMPT_ROWS)
    for start in range(0, max(contexts), PROMPT_ROWS):
        forward.run([Span(tokens, start, slots.pages)])

    def side(rows: int, context: int) -> Callable[[], float]:
        parents = [node // 3 - 1 for node in range(rows - 1)]  # three children for each node
        spans = [Span(tokens[:rows], context, slots.pages, parents, rows)]
        return lambda: 1000 * timed(target.backend, lambda: forward.run(spans))

    for context in contexts:
        times = in_turn(2 * rounds, **{str(rows): side(rows, context) for rows in (1, *TREE_ROWS)})
        report(f"After {context} tokens, a pass of 1 row, ms", times["1"])
        for rows in TREE_ROWS:
            aim = "at most 1.25" if (rows, context) == (64, contexts[0]) else ""
            report(f"  a tree of {rows} rows, over that", times[str(rows)], times["1"], aim)


def time_prefill(target: Model, model: Any, prompt: list[int], rounds: int) -> None:
    """transformers reads it in one pass, and ours keeps nothing of the last round."""
    writer, ids = Writer(target, prompt, 1), torch.tensor([prompt], device=device_of(target.backend))

    def ours() -> float:
        writer.engine.forget()
        return timed(target.backend, writer)

    times = in_turn(rounds, ours=ours, theirs=lambda: timed(target.backend, lambda: model(ids, logits_to_keep=1)))
    report(f"A prompt of {len(prompt)}, tokens a second", [len(prompt) / seconds for seconds in times["ours"]])
    report("  over transformers", times["theirs"], times["ours"])


def time_device_automaton(backend: Backend, prompt: list[int], rounds: int, step_seconds: float) -> None:
    automata = DeviceAutomata(device_of(backend))
    automata.add_request(0, prompt)
    automata.prepare([0])
    matched, drafts, counts = (
        torch.zeros(shape, dtype=torch.int32, device=device_of(backend)) for shape in (1, (1, 7), 1)
    )
    accepted = torch.tensor([prompt[:8]], dtype=torch.int32, device=device_of(backend))
    counts += 4

    def steps() -> None:
        for _ in range(100):
            automata.extend(matched, drafts, accepted, counts)

    steps()
    replay = backend.gpu.capture(steps) if backend.gpu else steps
    shares = in_turn(rounds, share=lambda: timed(backend, replay) / step_seconds)["share"]
    report("A captured `extend` of the device's automaton, % of a step", shares, target="at most 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--long-context", type=int, default=8192)
    parser.add_argument(
        "--quantize",
        nargs="*",
        type=WeightFormat,
        default=[WeightFormat.INT8, WeightFormat.INT4],
        help="timed beside 16 bits",
    )
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    backend, tokens, rounds = open_backend(arguments.device), arguments.tokens, arguments.rounds
    config = LlamaConfig(**dict(zip(SIZES, SHAPES[arguments.shape], strict=True)), max_position_embeddings=2**17)
    torch.manual_seed(0)
    with device_of(backend):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    model.generation_config.pad_token_id = 0
    target = load_model(RandomCheckpoint(model), backend)
    document = random.Random(0).choices(range(config.vocab_size), k=arguments.long_context)
    prompt = document[: arguments.context]
    read = 2 * (target.spec.parameters - config.vocab_size * config.hidden_size)  # all but the embedding
    peak = bandwidth(backend, min(read, 2**32))
    print(f"{backend.name} on {backend.hardware}, which moves {peak / 1e9:.0f} GB/s. A pass reads {read / 1e9:.1f} GB.")
    time_rows(target, [len(prompt), len(document)], rounds)
    time_prefill(target, model, document, rounds)

    plain = Writer(target, prompt, tokens)
    plain()
    text = plain.last.tokens
    off = Writer(target, prompt, tokens, Replay(text))
    on = Writer(target, prompt, tokens, [Replay(text), "automaton"], {"automaton": {"threshold": NEVER}})
    sampled = Writer(target, prompt, tokens, temperature=0.7, top_p=0.9)
    long = Writer(target, document, tokens)
    speeds = in_turn(rounds, plain=plain, off=off, on=on, sampled=sampled, long=long)
    if backend.exact and not text == plain.last.tokens == off.last.tokens == on.last.tokens:
        raise SystemExit("speculation changed the text")
    report("Plain, tokens a second", speeds["plain"])
    report("Plain, share of the bandwidth", [speed * read / peak for speed in speeds["plain"]], target="at least 0.7")
    report("Sampling with top-p, over plain", speeds["sampled"], speeds["plain"])
    report(f"After {len(document)} tokens, over plain", speeds["long"], speeds["plain"])
    replayed = f"{ACCEPTANCE:.0%} acceptance and {off.last.stats.tokens_per_pass:.2f} tokens a pass"
    report(f"Replaying at {replayed}, over plain", speeds["off"], speeds["plain"])
    report("The automaton on, with an infinite threshold, over off", speeds["on"], speeds["off"], "at least 0.99")
    time_device_automaton(backend, prompt, rounds, 1 / statistics.median(speeds["plain"]))
    for kind in arguments.quantize:
        narrow = Writer(load_model(RandomCheckpoint(model), backend, kind), prompt, tokens)
        speeds = in_turn(rounds, plain=plain, narrow=narrow)
        report(f"Plain in {kind}, over 16 bits", speeds["narrow"], speeds["plain"])
    speeds = in_turn(rounds, plain=plain, theirs=lambda: transformers_speed(backend, model, prompt, tokens))
    report("Plain, over transformers with a compiled static cache", speeds["plain"], speeds["theirs"], "at least 1")


if __name__ == "__main__":
    main()
