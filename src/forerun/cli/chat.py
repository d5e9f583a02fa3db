"""`forerun chat`."""

import functools
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option

from forerun import system
from forerun.cli.colours import Palette
from forerun.cli.options import (
    DRAFTER_HELP,
    ModelFlags,
    ReasoningEffort,
    SamplingFlags,
    ShowDrafts,
    System,
    with_flag_groups,
)
from forerun.cli.replies import ReplyPrinter, report, report_cut
from forerun.cli.settings import ConfigPath, load, model_settings
from forerun.cli.spelling import with_flags
from forerun.cli.standard_input import is_piped, read_input
from forerun.errors import PromptError
from forerun.outputs import Chunk, Completion
from forerun.utils.files import expanded_path
from forerun.utils.log import notice

if TYPE_CHECKING:
    from forerun.vision.images import Image

_HELP = """\
Enter sends. For another line, press Alt-Enter or end the line with \\. A paste stays one message.
/image FILE adds a picture to your next message.
Ctrl-C stops a reply. /clear starts again, /help shows this, and /exit or Ctrl-D leaves."""
_SWITCHES = ("/think", "/no_think", "/nothink")  # some models read these in a message


@with_flag_groups
def chat(
    *,
    context: Context,
    name: Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")] = None,
    model: ModelFlags,
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    sampling: SamplingFlags,
    system: System = None,
    reasoning_effort: ReasoningEffort = None,
    show_drafts: ShowDrafts = False,
    config: ConfigPath = None,
) -> None:
    """Talk to a model in the terminal."""
    from forerun.text.image_parts import user_message

    params = sampling.params()
    llm = load(model_settings(context, name), params)
    stream = functools.partial(llm.stream, params=params, reasoning_effort=reasoning_effort, truncation="auto")
    opening: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    stream([*opening, {"role": "user", "content": "Hi"}])  # it checks them, and runs only when read
    messages, palette = opening, Palette() if show_drafts else None
    has_failed, dropped = False, 0
    images: list[Image] = []  # for the next message

    def on_end(completion: Completion) -> None:
        nonlocal dropped
        report_cut(completion, llm, params.max_tokens)
        before, dropped = dropped, completion.stats.dropped_messages
        if dropped > before:
            notice(f"the chat has outgrown the context, so the model no longer sees its first {dropped} messages")

    for text in _messages():
        line = text.strip().lower()
        if line in ("/exit", "/quit", "/bye"):
            break
        if line == "/clear":
            messages, images = opening, []
        elif text.lower().split(maxsplit=1)[:1] == ["/image"] and text.startswith("/"):
            try:
                images.append(_image_at(text[len("/image") :].strip(), llm.session.chats.no_images))
            except PromptError as error:
                print(f"forerun: error: {with_flags(str(error))}", file=sys.stderr)
                has_failed = True
        elif line in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        elif _is_meant_as_command(text):
            remedy = "/help lists them, and a space before the slash sends it as a message"
            print(f"forerun: error: there is no command {line.splitlines()[0]:.40}; {remedy}", file=sys.stderr)
            has_failed = True
        elif line:
            asked = [*messages, user_message(text, images)]
            try:
                if reply := _reply(stream(asked), palette, on_end):
                    messages, images = [*asked, reply], []
            except PromptError as error:
                print(f"forerun: error: {with_flags(str(error))}", file=sys.stderr)
                has_failed = True
    if images:
        notice("no message followed the last picture, so the model has not seen it")
    if has_failed and is_piped():
        raise Exit(1)


def _image_at(name: str, refusal: str | None) -> "Image":
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    from forerun.text.image_parts import read_image

    if refusal or not name:
        raise PromptError(refusal or "/image needs the name of a file")
    with suppress(ValueError):
        if not expanded_path(name).exists() and len(words := shlex.split(name)) == 1:
            name = words[0]
    (image := read_image(name)).check()
    print(f"{name} goes with your next message.", file=sys.stderr)
    return image


def _is_meant_as_command(text: str) -> bool:
    """A path such as /tmp or /etc/hosts starts a message."""
    word = re.match(r"/[a-z?][\w?-]*(?!\S)", text, re.IGNORECASE)
    return bool(word and word[0].lower() not in _SWITCHES and not os.path.lexists(word[0]))


def _messages() -> Iterator[str]:
    if not is_piped():
        return _typed_messages()
    text = read_input()
    return (message.replace("\\\n", "\n") for message in re.split(r"(?<!\\)\n", text))


def _typed_messages() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.output import create_output

    keys = KeyBindings()

    @keys.add("escape", "enter")
    def add_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer, is_unread = event.current_buffer, system.has_unread_input()
        if buffer.text.endswith("\\"):
            buffer.cursor_position = len(buffer.text)
            buffer.delete_before_cursor()
            add_line(event)
        elif is_unread or any(key.data.isprintable() for key in event.key_processor.input_queue if key.data):
            add_line(event)  # a terminal that does not mark a paste still sends it all at once
        else:
            buffer.validate_and_handle()

    session = PromptSession[str]("> ", multiline=True, key_bindings=keys, output=create_output(always_prefer_tty=True))
    print(_HELP, file=sys.stderr)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield session.prompt()


def _reply(
    chunks: Generator[Chunk, None, None], palette: Palette | None, on_end: Callable[[Completion], None]
) -> dict[str, str] | None:
    """Within a pass, an interrupt would cost the cache. So once text flows, the first Ctrl-C waits for the pass."""
    text, interrupts = "", []

    def interrupt(*_: object) -> None:
        interrupts.append(True)
        if len(interrupts) > 1 or not text:
            raise KeyboardInterrupt

    completion = None
    with ReplyPrinter(palette) as printer, suppress(KeyboardInterrupt):
        printer.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, interrupt))
        for chunk in printer.enter_context(closing(chunks)):
            text, completion = text + chunk.text, printer.print(chunk)
            if interrupts:
                break
    if completion is None:
        print("stopped", file=sys.stderr)
    else:
        report(completion)
        on_end(completion)
        if palette:
            palette.print_legend()
    if completion and completion.reasoning:
        return {"role": "assistant", "content": completion.content, "reasoning": completion.reasoning}
    return {"role": "assistant", "content": completion.content if completion else text} if text else None
