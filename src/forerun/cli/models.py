"""`forerun models`, `forerun pull` and `forerun rm`."""

import json
import sys
from typing import Annotated

import typer
from typer import Argument, Context, Option

from forerun.cli.options import DRAFTER_HELP, AsJson, Revision, TrustsCode
from forerun.cli.settings import ConfigPath, load, model_settings
from forerun.cli.standard_input import is_piped
from forerun.errors import ModelError, OptionError
from forerun.frontend.caches import own_caches, prompt_cache
from forerun.frontend.settings import read_settings
from forerun.sampling import SamplingParams
from forerun.utils.files import user_path
from forerun.utils.log import notice

_TITLES = ("Model", "Store", "Size", "Weights", "Runs", "Drafter")


def models(as_json: AsJson = False, config: ConfigPath = None) -> None:
    """List the models on this machine, and Forerun's caches.

    They are those of the Hugging Face cache, Ollama's store and LM Studio's folder. Each name works as --model. The
    drafter is the one that auto would choose on the CPU.
    """
    from forerun.bench.tables import printable
    from forerun.frontend.inventory import inventory

    settings, entries = read_settings(config), inventory()
    folders = {one["prompt_cache"] for one in (settings.defaults, *settings.models.values()) if "prompt_cache" in one}
    caches = [one for one in (*own_caches(), *(prompt_cache(user_path(one)) for one in sorted(folders))) if one.files]
    if as_json:
        listed = [{"name": one.name, "folder": str(one.folder), "bytes": one.bytes} for one in caches]
        print(json.dumps({"models": [entry._asdict() for entry in entries], "caches": listed}))
        return
    cells = ((one.name, one.store, f"{one.bytes / 1e9:.2f} GB", one.format, one.runs, one.drafter) for one in entries)
    rows = [_TITLES, *([printable(cell or "-") for cell in row] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if entries else ():  # never wrapped, so that a name can be copied
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if not entries:
        print("There are no models in the Hugging Face cache, Ollama's store or LM Studio's folder.")
    if reasons := [printable(f"{one.name}: {one.reason}") for one in entries if one.reason]:
        print("\nWhy some do not run natively:", *reasons, sep="\n")
    if caches:
        lines = (printable(f"{one.name}: {one.bytes / 1e9:.2f} GB in {one.folder}") for one in caches)
        print("\nForerun's own caches:", *lines, sep="\n")


def pull(
    context: Context,
    name: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face id, or ID:Q4_K_M for a GGUF file.")],
    drafter: Annotated[str, Option(help=DRAFTER_HELP)] = "auto",
    revision: Revision = None,
    quantize: Annotated[str | None, Option(help="int8 or int4, for a model that fits in memory only so.")] = None,
    trust_remote_code: TrustsCode = False,
    config: ConfigPath = None,
) -> None:
    """Download or update a model, and its drafter.

    It then loads them once, to check them and to prepare the caches for a quick start.
    """
    from forerun.loader.gguf.checkpoint import GgufCheckpoint
    from forerun.loader.gguf.names import pull_mmproj
    from forerun.loader.hub.pins import pinned_revisions

    settings = model_settings(context, name)
    with pinned_revisions(follows=False), load(settings, SamplingParams(), logs_progress=True) as llm:
        session = llm.session
        if (files := session.checkpoint.files) and files.is_offline:
            raise ModelError(f"{name} is on this machine, but the Hub cannot be asked for a newer revision")
        if (
            isinstance(model := session.checkpoint, GgufCheckpoint)
            and model.may_have_tower
            and not model.vision
            and session.args.mmproj is None
        ):
            pull_mmproj(model.name, session.args.revision)
        print(f"{name} is ready, with the drafter {session.drafter_name}.")


def rm(
    names: Annotated[list[str] | None, Argument(metavar="MODEL...", help="As `forerun models` lists them.")] = None,
    caches: Annotated[bool, Option("--caches", help="Delete Forerun's caches of weights and costs.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Delete models from the Hugging Face cache.

    Ollama's and LM Studio's files are never touched.
    """
    from forerun.loader.hub.removal import Removal

    if not (names or caches):
        raise OptionError("name a model that `forerun models` lists, or give --caches")
    chosen = {one.name: one for one in map(Removal, names or ())}
    lines = [
        f"{name}: {one.bytes / 1e9:.2f} GB{f', of {one.revisions} revisions,' * (one.revisions > 1)} in {one.folder}"
        for name, one in chosen.items()
    ]
    own = own_caches() if caches else []
    lines += [f"{one.name}: {one.bytes / 1e9:.2f} GB in {one.folder}" for one in own]
    print(*lines, sep="\n", file=sys.stderr)
    if is_piped() and not yes:
        raise OptionError("nothing was deleted, since there is no terminal to ask at; add --yes")
    shared = " Other programs share the Hugging Face cache." * bool(chosen)
    if not (yes or typer.confirm(f"Delete?{shared}", err=True)):
        raise typer.Exit(1)
    for name in chosen:
        Removal(name).run()  # anew, since two may share a repository
    for path in (path for one in own for path in one.files):
        path.unlink(missing_ok=True)
    notice("deleted")
