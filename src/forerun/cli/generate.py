"""`forerun generate`."""

import dataclasses
import json
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from forerun.cli.colours import Palette
from forerun.cli.options import (
    DRAFTER_HELP,
    AsJson,
    ChatTemplate,
    ModelFlags,
    SamplingFlags,
    ShowDrafts,
    with_flag_groups,
)
from forerun.errors import OptionError, PromptError
from forerun.outputs import Completion
from forerun.sampling import SamplingParams
from forerun.textfile import decode_text, read_text

if TYPE_CHECKING:
    from forerun.llm import LLM


@with_flag_groups
def generate(
    *,
    prompt: Annotated[str, Argument(help="The text, or - to read standard input.")],
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    sampling: SamplingFlags,
    n: Annotated[int, Option("--n", help="How many replies.")] = 1,
    logprobs: Annotated[int | None, Option(help="With --json: log-probabilities, and this many runners-up.")] = None,
    prediction: Annotated[str | None, Option(help="Text that you expect the reply to resemble.")] = None,
    prediction_file: Annotated[Path | None, Option(help="The same from a file, such as the one being edited.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    compare: Annotated[bool, Option("--compare", help="Decode plainly too, and compare speed and text.")] = False,
    chat_template: ChatTemplate = None,
    show_drafts: ShowDrafts = False,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt."""
    if compare and sampling.seed is None:
        sampling.seed = secrets.randbits(63)
    if prediction is not None and prediction_file:
        raise OptionError("give --prediction or --prediction-file, not both")
    params = sampling.params(
        n=n,
        logprobs=logprobs,
        prediction=read_text(prediction_file) if prediction_file else prediction,
    )
    if raw and chat_template is not None:
        raise OptionError("--raw applies no chat template; leave out --chat-template")
    if logprobs is not None and not as_json:
        raise OptionError("--logprobs are printed only with --json; add it")
    if show_drafts and (as_json or n > 1):
        raise OptionError("--show-drafts colours one streamed reply; leave out --json and --n")
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read() if sys.stdin else b"", "standard input")
        prompt = prompt if raw else prompt.removesuffix("\n")
    if not (prompt if raw else prompt.strip()):
        raise PromptError("the prompt is empty; give some text")
    llm = model.load(drafter, chat_template)
    conversation = [{"role": "user", "content": prompt}]

    def complete(llm: "LLM", params: SamplingParams = params) -> list[Completion]:
        return llm.generate(prompt, params) if raw else llm.chat(conversation, params)

    if as_json:
        completions = complete(llm)
        objects = [dataclasses.asdict(completion) for completion in completions]
        print(json.dumps(objects[0] if n == 1 else {"choices": objects}))
    elif n > 1:
        completions = complete(llm)
        print("\n\n".join(completion.text for completion in completions))
    else:
        completions, palette = [], Palette()
        for chunk in llm.stream(prompt if raw else conversation, params):
            print(palette.paint(chunk) if show_drafts else chunk.text, end="\n" if chunk.completion else "", flush=True)
            completions += [chunk.completion] if chunk.completion else []
        if show_drafts:
            palette.print_legend()
    for completion in completions:
        report(completion)
    if model.corpus is not None:
        llm.save_corpus()
    if compare:
        print("Decoding the same prompt plainly, to compare...", file=sys.stderr)
        _compare(completions, complete(llm.with_drafter("none"), dataclasses.replace(params, prediction=None)))


def report(completion: Completion) -> None:
    stats = completion.stats
    figures = [f"{len(completion.token_ids)} tokens", f"the first after {stats.prefill_seconds:.2f} s"]
    if stats.target_passes:
        figures += [f"then {stats.tokens_per_second:.1f} tokens/s", f"{stats.tokens_per_pass:.2f} a pass"]
    if len(stats.accepted_by_source) > 1:
        figures[-1] += f" ({', '.join(f'{count} from {name}' for name, count in stats.accepted_by_source.items())})"
    label = "plain" if stats.drafter == "none" else "speculative"
    print(f"{label}: {', '.join(figures)}" + ("" if stats.exact else " (not bit-exact)"), file=sys.stderr)


def _compare(completions: list[Completion], plain_completions: list[Completion]) -> None:
    for ours, plain in zip(completions, plain_completions, strict=True):
        report(plain)
        verdict = "The two texts are identical."
        if ours.token_ids != plain.token_ids:
            same = (a == b for a, b in zip(ours.token_ids, plain.token_ids, strict=False))
            first = next(
                (index for index, equal in enumerate(same) if not equal), min(len(ours.token_ids), len(plain.token_ids))
            )
            verdict = f"The two texts differ from token {first + 1} on" + (
                "." if ours.stats.exact else ", as these settings allow."
            )
        if ours.stats.target_passes and plain.stats.target_passes:
            verdict += f" Decode speed: {ours.stats.tokens_per_second / plain.stats.tokens_per_second:.2f}x plain."
        print(verdict, file=sys.stderr)
        if ours.stats.exact and ours.token_ids != plain.token_ids:
            raise typer.Exit(1)
