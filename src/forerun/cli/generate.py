"""`forerun generate`."""

import dataclasses
import json
import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from forerun.cli.colours import Palette
from forerun.cli.options import (
    DRAFTER_HELP,
    AsJson,
    ModelFlags,
    ReasoningEffort,
    SamplingFlags,
    ShowDrafts,
    System,
    refuse_chat_flags,
    with_flag_groups,
)
from forerun.cli.replies import ReplyPrinter, report, report_cut
from forerun.cli.settings import ConfigPath, load, model_settings, names_a_model
from forerun.cli.standard_input import is_piped, read_input
from forerun.errors import OptionError, PromptError
from forerun.outputs import Completion
from forerun.sampling import SamplingParams
from forerun.sequence import Stats, stats_as_json
from forerun.utils.files import read_text, user_path

if TYPE_CHECKING:
    from forerun.llm import LLM


@with_flag_groups
def generate(
    *,
    context: typer.Context,
    first: Annotated[
        str, Argument(metavar="[MODEL]", help="The same as --model, if a prompt follows.", show_default=False)
    ] = "",
    second: Annotated[str | None, Argument(metavar="[PROMPT]", help="Any piped input goes before it.")] = None,
    file: Annotated[
        list[Path] | None, Option("--file", "-f", help="A text file to put before the prompt. Repeatable.")
    ] = None,
    image: Annotated[list[Path] | None, Option(help="A picture to show the model. Repeatable.")] = None,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    sampling: SamplingFlags,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    n: Annotated[int, Option("--n", help="How many replies.")] = 1,
    logprobs: Annotated[int | None, Option(help="With --json: log-probabilities, and this many runners-up.")] = None,
    prediction: Annotated[str | None, Option(help="Text that you expect the reply to resemble.")] = None,
    prediction_file: Annotated[Path | None, Option(help="The same from a file, such as the one being edited.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    compare: Annotated[bool, Option("--compare", help="Decode plainly too, and compare speed and text.")] = False,
    show_drafts: ShowDrafts = False,
    as_json: AsJson = False,
    config: ConfigPath = None,
) -> None:
    """Answer a prompt."""
    from forerun.text.image_parts import read_image, user_message

    name, prompt = (None, first) if second is None else (first, second)
    if name is None and (file or image or is_piped()) and names_a_model(context, first):
        name, prompt = first, ""
    settings = model_settings(context, name)
    if compare and sampling.seed is None and "seed" not in settings.values:
        sampling.seed = secrets.randbits(63)
    if prediction is not None and prediction_file:
        raise OptionError("give --prediction or --prediction-file, not both")
    params = sampling.params(
        n=n,
        logprobs=logprobs,
        prediction=read_text(prediction_file) if prediction_file else prediction,
    )
    if raw and image:
        raise OptionError("--raw applies no chat template, which a picture needs; leave it out")
    if raw:
        refuse_chat_flags(model, system, reasoning_effort)
    if logprobs is not None and not as_json:
        raise OptionError("--logprobs are printed only with --json; add it")
    if show_drafts and (as_json or n > 1):
        raise OptionError("--show-drafts colours one streamed reply; leave out --json and --n")
    files = set(map(str, (prediction_file, sampling.json_schema, model.chat_template, *(file or ()))))
    texts = [_text_of(path, is_named=len(file or ()) > 1 and not raw) for path in file or ()]
    if "-" not in files and (prompt == "-" or (is_piped() and not files & {"/dev/stdin", "/dev/fd/0"})):
        texts.append(read_input())
    prompt = _joined(texts, "" if prompt == "-" else prompt, raw)
    images = [read_image(path) for path in image or ()]  # before the model takes its time to load
    if not (prompt if raw else prompt.strip() or images):
        raise PromptError("the prompt is empty; give some text")
    llm = load(settings, params)
    conversation: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    conversation.append(user_message(prompt, images))

    def complete(llm: "LLM", params: SamplingParams = params) -> list[Completion]:
        return (
            llm.generate(prompt, params) if raw else llm.chat(conversation, params, reasoning_effort=reasoning_effort)
        )

    if as_json:
        completions = complete(llm)
        objects = [dataclasses.asdict(one) | {"stats": stats_as_json(one.stats)} for one in completions]
        print(json.dumps(objects[0] if n == 1 else {"choices": objects}))
    elif n > 1:
        completions = complete(llm)
        print("\n\n".join(completion.text for completion in completions))
    else:
        palette = Palette() if show_drafts else None
        with ReplyPrinter(palette) as printer:
            chunks = llm.stream(prompt if raw else conversation, params, reasoning_effort=reasoning_effort)
            completions = [*filter(None, map(printer.print, chunks))]
        if palette:
            palette.print_legend()
    for completion in completions:
        report(completion)
        report_cut(completion, llm, params.max_tokens)
    if llm.session.autosaver:
        llm.save_corpus()
    if compare:
        print("Decoding the same prompt plainly, to compare...", file=sys.stderr)
        _compare(completions, complete(llm.with_drafter("none"), dataclasses.replace(params, prediction=None)))


def _text_of(path: Path, is_named: bool) -> str:
    text = read_input() if str(path) == "-" else read_text(user_path(path))
    if not text.strip():
        raise PromptError(f"{path} is empty")
    return f"{path.name}:\n{text}" if is_named else text


def _joined(texts: list[str], prompt: str, raw: bool) -> str:
    if raw:
        return "".join([*texts, prompt])
    return "\n\n".join(part for part in (*(text.removesuffix("\n") for text in texts), prompt) if part.strip())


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
            verdict += " " + _speed(ours.stats, plain.stats)
        print(verdict, file=sys.stderr)
        if ours.stats.exact and ours.token_ids != plain.token_ids:
            raise typer.Exit(1)


def _speed(ours: Stats, plain: Stats) -> str:
    """Speculation cannot gain more than the passes that it saved."""
    ratio = ours.tokens_per_second / plain.tokens_per_second
    if not ours.accepted:
        cost = f", and what drafting cost ({ratio:.2f}x)" if ours.drafted > 0 and ratio < 1 else ""
        return f"No draft token was accepted, so the difference in speed is noise{cost}."
    noise = f" Saved passes explain {ours.tokens_per_pass:.2f}x at most, and the rest is noise."
    return f"Decode speed: {ratio:.2f}x plain." + (noise if round(ratio, 2) > round(ours.tokens_per_pass, 2) else "")
