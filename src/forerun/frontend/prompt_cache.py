"""Opens the prompt cache, and tells apart all the caches whose bits could differ."""

import os

from forerun.cache import KVBudget
from forerun.cache.prompt_cache import PromptFolder
from forerun.errors import OptionError
from forerun.frontend.args import EngineArgs
from forerun.loader.tensors.open_file import versions_of
from forerun.models import Model
from forerun.utils.build import build_digest
from forerun.utils.files import expanded_path, user_path

_USUAL_GB = 10


def open_folder(args: EngineArgs) -> PromptFolder | None:
    if args.prompt_cache is None:
        if args.prompt_cache_gb is not None:
            raise OptionError("prompt_cache_gb limits a prompt cache, and there is none; give prompt_cache a folder")
        return None
    if not (isinstance(args.prompt_cache, str | os.PathLike) and os.fspath(args.prompt_cache)):
        raise OptionError(f"prompt_cache must be a folder, not {args.prompt_cache!r}")
    return PromptFolder(user_path(args.prompt_cache), int(1e9 * (args.prompt_cache_gb or _USUAL_GB)))


def persist(folder: PromptFolder, target: Model, kv: KVBudget, drafter: str, args: EngineArgs) -> None:
    """A drafter's pages can change only its draft tokens, so its name, its settings and its own folder identify it."""
    stamp, stores = target.checkpoint.stamp(), kv.caches[0].stores
    if not (target.decoder and stores.can_be_saved and stamp):
        raise OptionError("prompt_cache needs a model that runs natively on the CPU, from its files; leave it out")
    model = (
        build_digest(),
        stamp,
        target.spec,
        target.weight_format,
        args.quantize,
        target.plan.in_int16,
        target.backend.name,
        stores.shapes,
    )
    for number, cache in enumerate(kv.caches):
        if cache.stores.can_be_saved:
            own = (drafter, args.drafter_options, _stamps(drafter), number, cache.stores.shapes) if number else ()
            cache.persist(folder, repr((model, own, cache.stores.scales_checksum)))


def _stamps(drafter: str) -> list[object]:
    """Of the files that a drafter's name points to."""
    places = (expanded_path(part.partition(":")[2]) for part in drafter.split("+") if ":" in part)
    files = (file for place in places for file in (place, *sorted(place.glob("*"))) if file.is_file())
    return list(versions_of(files).values())
