"""The comparison that `forerun bench` makes."""

import gc
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.bench.memory import peak_memory
from forerun.bench.prompts import Prompt
from forerun.bench.runs import Contender, Messages, Record, check_prompts, complete, run_interleaved, summarise
from forerun.bench.trace import Trace
from forerun.drafters import DrafterConfig, methods_of
from forerun.errors import CorpusError, OptionError
from forerun.llm import LLM
from forerun.loader import open_checkpoint
from forerun.ops import Backend
from forerun.outputs import Completion
from forerun.planner import parse_tree
from forerun.sampling import SamplingParams
from forerun.suffix.corpus import Corpus
from forerun.utils.log import notice

PLAIN = "plain"

Settings = dict[str, dict[str, Any]]  # each contender's arguments to `LLM.with_drafter`


class Method(NamedTuple):
    turns: int
    raw: bool
    prompt_tokens: int | None
    warm: bool  # whether a prompt profits from those before it


def compare_drafters(
    arguments: dict[str, Any],
    drafters: Sequence[str],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    method: Method,
    memory: bool,
) -> Record:
    """`arguments` are for `LLM`. All contenders share one copy of the target."""
    shared = {name: value for name, value in arguments.items() if name not in ("tree", "drafter_options", "corpus")}
    settings = _settings(drafters, arguments["tree"], arguments["drafter_options"])
    if method.warm and (repeats := len(prompts) - len({(str(prompt.history), prompt.turns) for prompt in prompts})):
        notice(f"{repeats} prompts are repeats, whose replies a warm index already holds; their speed-ups flatter it")
    with tempfile.TemporaryDirectory() as folder:
        if arguments["corpus"] is not None:
            settings = _with_corpus_copies(settings, arguments, Path(folder))
        records, traces, longest, backend = _time(shared, settings, prompts, params, method)
        gc.collect()  # the timed models are no longer needed
        if memory:
            notice("measuring peak memory on the longest prompt")
        peaks = {name: peak_memory(shared | one, longest, params) for name, one in settings.items() if memory}
    given = {name: value for name, value in asdict(params).items() if value is not None}
    return {
        "version": 1,
        "machine": {"processor": backend.hardware, "threads": backend.threads},
        "arguments": arguments,
        "params": {name: str(value) if name == "logit_bias" else value for name, value in given.items()},
        "index": "warm" if method.warm else "cold" if arguments["corpus"] is None else "cold but for the corpus",
        "summary": summarise(records),
        "peak_memory_bytes": peaks,
        "traces": traces,
        "runs": records,
    }


@contextmanager
def read_only_corpus(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The same arguments to `LLM`, with a copy of any corpus."""
    with tempfile.TemporaryDirectory() as folder:
        yield (
            arguments
            if arguments["corpus"] is None
            else _with_corpus_copies({"": arguments}, arguments, Path(folder))[""]
        )
        gc.collect()  # the last save goes to the copy while its folder still exists


def _settings(drafters: Sequence[str], tree: str, options: dict[str, Any]) -> Settings:
    """Each drafter gets the options of the methods that it uses."""
    parse_tree(tree)
    settings: Settings = {PLAIN: {"drafter": "none"}}
    for drafter in drafters:
        own = {method: values for method, values in options.items() if method in methods_of(drafter)}
        DrafterConfig(drafter, own)
        if drafter != "none":
            settings[drafter] = {"drafter": drafter, "tree": tree, "drafter_options": own}
    if len(settings) == 1 and tree != "auto":
        raise OptionError("--tree has no effect when the only drafter is none")
    if unused := set(options).difference(*map(methods_of, drafters)):
        raise OptionError(f"--drafter-option names {', '.join(sorted(unused))}, which none of the drafters uses")
    return settings


def _with_corpus_copies(settings: Settings, arguments: dict[str, Any], folder: Path) -> Settings:
    """Replies saved to the real corpus would be copied, not drafted, in the next benchmark."""
    users = [name for name, one in settings.items() if "suffix" in methods_of(one["drafter"])]
    if not users:
        raise OptionError("--corpus is for the drafter suffix, which none of the drafters uses")
    path = arguments["corpus"]
    model = open_checkpoint(**{name: arguments[name] for name in ("model", "trust_remote_code", "revision", "lora")})
    corpus = Corpus(path, model.tokenizer.get_vocab())
    if not corpus.read():
        raise CorpusError(f"the corpus {path} is missing or empty; fill it with `forerun corpus`")
    copies = {name: shutil.copy(corpus.path, folder / str(number)) for number, name in enumerate(users)}
    return {name: one | {"corpus": copies.get(name)} for name, one in settings.items()}


def _time(
    shared: dict[str, Any], settings: Settings, prompts: Sequence[Prompt], params: SamplingParams, method: Method
) -> tuple[list[Record], dict[str, Record], list[int], Backend]:
    """The runs, what each drafter's trees looked like, the longest prompt among them, and where they ran."""
    plain = LLM(**shared, drafter="none")
    check_prompts(plain, prompts, params, method.raw, method.prompt_tokens)
    llms = {name: plain if name == PLAIN else plain.with_drafter(**one) for name, one in settings.items()}
    longest: list[int] = []

    def contender(llm: LLM) -> Contender:
        def run(messages: Messages) -> Completion:
            nonlocal longest
            completion = complete(llm, messages, params, method.raw, method.prompt_tokens)
            longest = max(longest, completion.prompt_token_ids, key=len)
            return completion

        llm.generate([[0]], replace(params, max_tokens=4, min_tokens=0))  # first use pays for fresh memory
        return run

    def cool() -> None:
        for llm in () if method.warm else llms.values():
            llm.reset()

    contenders = {name: contender(llm) for name, llm in llms.items()}
    traces = {name: Trace(llm) for name, llm in llms.items() if name != PLAIN}
    for llm in llms.values():
        llm.reset()
    records = run_interleaved(contenders, prompts, method.turns, cool)
    drafting = {name: sum(record["draft_seconds"] for record in records if record["name"] == name) for name in traces}
    return (
        records,
        {name: trace.summary(drafting[name]) for name, trace in traces.items()},
        longest,
        plain.session.target.backend,
    )
