"""The `forerun` command. Nothing here imports the engine until a command runs, so that help is instant."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from forerun import system
from forerun.cli.batch import batch
from forerun.cli.bench import bench
from forerun.cli.chat import chat
from forerun.cli.check import check
from forerun.cli.corpus import corpus
from forerun.cli.doctor import doctor
from forerun.cli.generate import generate
from forerun.cli.help import GroupedCommand
from forerun.cli.image import image
from forerun.cli.models import models, pull, rm
from forerun.cli.serve import serve
from forerun.cli.spelling import notices_with_flags, with_flags
from forerun.cli.train import train
from forerun.cli.tune import tune
from forerun.errors import ConfigError, ForerunError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, chat, serve, models, pull, rm, batch, bench, check, tune, train, image, corpus, doctor):
    # Those that read the user's file of defaults also take each flag from a variable, such as FORERUN_THREADS.
    variables = {"auto_envvar_prefix": "FORERUN"} if command in (generate, chat, serve, pull) else {}
    app.command(cls=GroupedCommand, context_settings=variables)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Exact speculative decoding: the text that your model would write, sooner."""
    if show_version or context.invoked_subcommand is None:
        print(f"forerun {version('forerun')}" if show_version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    system.prepare_console()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character still shows the rest
    try:
        with notices_with_flags():
            status = app(arguments, prog_name="forerun", standalone_mode=False)
        sys.stdout.flush()
    except ForerunError as error:
        _fail(str(error) if isinstance(error, ConfigError) else with_flags(str(error)))
    except MemoryError:
        _fail("out of memory; free some, lower --kv-cache-gb or choose a smaller model")
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except OSError as error:
        if not system.is_broken_pipe(error):  # such as a full disk under standard output
            _fail(f"{error.filename or 'the output'}: {error.strerror or error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        status = 141
    except Exception as error:
        # A usage error. Its class is click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{error.format_message()} (see --help)", status=2)
    sys.exit(status or 0)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"forerun: error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(status)
