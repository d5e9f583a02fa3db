"""`forerun chat`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from forerun.cli.colours import Palette
from forerun.cli.generate import report
from forerun.cli.options import DRAFTER_HELP, ChatTemplate, ModelFlags, SamplingFlags, ShowDrafts, with_flag_groups
from forerun.errors import PromptError
from forerun.sampling import SamplingParams
from forerun.textfile import decode_text

if TYPE_CHECKING:
    from forerun.llm import LLM

_HELP = "Ctrl-C stops a reply. /clear starts again, and /exit or Ctrl-D leaves. End a line with \\ to add another."


@with_flag_groups
def chat(
    *,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    sampling: SamplingFlags,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    chat_template: ChatTemplate = None,
    show_drafts: ShowDrafts = False,
) -> None:
    """Talk to a model in the terminal."""
    params = sampling.params()
    llm = model.load(drafter, chat_template)
    opening = [] if system is None else [{"role": "system", "content": system}]
    llm.stream([*opening, {"role": "user", "content": "Hi"}], params)  # it checks them, and runs only when read
    messages, palette = opening, Palette() if show_drafts else None
    has_failed = False
    for text in _messages():
        if text.strip() in ("/exit", "/quit"):
            break
        if text.strip() == "/clear":
            messages = opening
        elif text.strip():
            asked = [*messages, {"role": "user", "content": text}]
            try:
                if reply := _reply(llm, asked, params, palette):
                    messages = [*asked, {"role": "assistant", "content": reply}]
            except PromptError as error:
                print(f"forerun: error: {error}, or start again with /clear", file=sys.stderr)
                has_failed = True
    if has_failed and not sys.stdin.isatty():
        raise Exit(1)


def _messages() -> Iterator[str]:
    held = ""
    for line in (
        _typed_lines() if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "standard input").split("\n")
    ):
        if line is None:
            held = ""
        elif line.endswith("\\"):
            held += line[:-1] + "\n"
        else:
            yield held + line
            held = ""
    yield held


def _typed_lines() -> Iterator[str | None]:
    """None is a Ctrl-C."""
    with suppress(ImportError):
        import readline  # noqa: F401 (it gives `input` editing, and earlier lines on the arrow keys)
    print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> ")
        except KeyboardInterrupt:
            print()
            line = None
        except EOFError:
            print()
            return
        yield line


def _reply(llm: "LLM", messages: list[dict[str, str]], params: SamplingParams, palette: Palette | None) -> str:
    """Within a pass, an interrupt would cost the cache. So once text flows, the first Ctrl-C waits for the pass."""
    text, interrupts = "", []

    def interrupt(*_: object) -> None:
        interrupts.append(True)
        if len(interrupts) > 1 or not text:
            raise KeyboardInterrupt

    with ExitStack() as cleanup, suppress(KeyboardInterrupt):
        cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        for chunk in cleanup.enter_context(closing(llm.stream(messages, params))):
            text += chunk.text
            print(palette.paint(chunk) if palette else chunk.text, end="\n" if chunk.completion else "", flush=True)
            if chunk.completion:
                report(chunk.completion)
                if palette:
                    palette.print_legend()
                return text
            if interrupts:
                break
    print(flush=True)
    print("stopped", file=sys.stderr)
    return text
