"""Ollama's store, in the layouts from before and after its version 0.40. It is only read."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError, ModelError
from forerun.loader.gguf.stores import entries, is_there
from forerun.loader.json_files import read_json
from forerun.utils.files import expanded_path, read_text

OLLAMA = "ollama:"
# The user's own, and then those of the services that the install script, the snap and distributions set up.
_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/snap/ollama/common/models",
    "/var/lib/ollama",
    "/var/lib/ollama/models",
    "/var/lib/ollama/.ollama/models",
)
_LAYOUTS = ("manifests-v2", "manifests")  # an old entry may be left beside a new one, and name another file
_RUNNERS = ("llamacpp", "ggml")  # that take GGUF, in Ollama's order
_USUAL_PLACE = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/)?(library/)?", re.IGNORECASE)


def ollama_manifests() -> dict[str, Path]:
    """By the names that `ollama list` prints."""
    own = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    found: dict[str, tuple[str, Path]] = {}
    for folder in (expanded_path(store) / layout for store in ([own] if own else _STORES) for layout in _LAYOUTS):
        for path in entries(folder, depth=4):
            host, namespace, model, tag = path.parts[-4:]
            name = _short_name(f"{re.sub('%3[Aa]', ':', host)}/{namespace}/{model}:{tag}")
            found.setdefault(name.lower(), (name, path))
    return dict(sorted(found.values()))


def stored_name(name: str) -> str | None:
    """As the store has it. Case does not matter, and the tag may be left out."""
    wanted = _short_name(name).lower()
    return next((one for one in ollama_manifests() if one.lower() == wanted), None)


def ollama_files(name: str) -> list[Path]:
    """The parts of a model, in order."""
    return files_in(*_manifest_of(name))


def ollama_projectors(name: str) -> list[Path]:
    """Its mmproj files, if its tower is not in its own."""
    manifest = _manifest_of(name)[1]
    layers = [layer for layer in _objects(_runnable(name, manifest).get("layers")) if _kind(layer) == "projector"]
    return [path for layer in layers if (path := _blob(manifest.parents[4] / "blobs", layer))]


def _manifest_of(name: str) -> tuple[str, Path]:
    manifests = ollama_manifests()
    if (stored := stored_name(name)) not in manifests:
        others = f"it has {', '.join(manifests)}" if manifests else "if the store is elsewhere, set OLLAMA_MODELS"
        wanted = _short_name(name)
        raise ModelError(f"Ollama's store has no model {wanted}; run `ollama pull {wanted}` ({others})")
    return stored, manifests[stored]


def files_in(name: str, manifest: Path) -> list[Path]:
    blobs, layers = manifest.parents[4] / "blobs", _objects(_runnable(name, manifest).get("layers"))
    kinds = list(map(_kind, layers))
    named = [_blob(blobs, layer) for layer, kind in zip(layers, kinds, strict=True) if kind == "model"]
    if not named and "tensor" in kinds:
        raise ModelError(f"Ollama keeps {name} as tensors for MLX, with no GGUF file; pull a tag in GGUF")
    if not named or len(paths := [*filter(None, named)]) < len(named):
        raise ModelError(f"Ollama keeps no GGUF file for {name}, as {manifest} shows; choose another model or tag")
    if "adapter" in kinds:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which Forerun cannot add to GGUF; use its base model")
    if not all(map(is_there, paths)):
        raise _missing("the file", name, blobs)
    return paths


def text_layers(name: str, kinds: Collection[str]) -> dict[str, str]:
    """Those of these kinds that the model has."""
    manifest, texts = _manifest_of(name)[1], {}
    blobs = manifest.parents[4] / "blobs"
    for layer in _objects(_runnable(name, manifest).get("layers")):
        if (kind := _kind(layer)) in kinds:
            if not ((path := _blob(blobs, layer)) and is_there(path)):
                raise _missing(f"the {kind} layer", name, blobs)
            texts[kind] = read_text(path)
    return texts


def _kind(layer: dict[str, Any]) -> str:
    return str(layer.get("mediaType")).rpartition(".")[2]


class ChatFormat(NamedTuple):
    """How Ollama formats a model's chats."""

    renderer: str = ""  # the name of its code for that
    template: str = ""  # in Go's syntax


def chat_format(model: str, file: Path) -> ChatFormat:
    """A path to a blob has that of any of its tags."""
    if not file.resolve().name.startswith("sha256-"):
        return ChatFormat()
    manifests, own = ollama_manifests(), stored_name(model.removeprefix(OLLAMA))
    for name, manifest in manifests.items():
        with suppress(ForerunError):
            is_its = own in (None, name) and files_in(name, manifest)[0].name == file.resolve().name
            if is_its and any(found := _chat_format(name, manifest)):
                return found
    return ChatFormat()


def _chat_format(name: str, manifest: Path) -> ChatFormat:
    def stored(entries: Any) -> list[Path]:
        paths = (_blob(manifest.parents[4] / "blobs", entry) for entry in _objects(entries))
        return [path for path in paths if path and is_there(path)]

    fields = _runnable(name, manifest)
    layers = [layer for layer in _objects(fields.get("layers")) if _kind(layer) == "template"]
    renderers = (str((read_json(path) or {}).get("renderer") or "") for path in stored([fields.get("config")]))
    return ChatFormat(next(renderers, ""), next(map(read_text, stored(layers)), ""))


def _runnable(name: str, path: Path) -> dict[str, Any]:
    """A list of manifests has one for each runner. Only those that were pulled are in the store."""
    blobs = path.parents[4] / "blobs"
    if not is_there(path):
        raise _missing("the manifest", name, blobs)
    if not (children := _objects((manifest := read_json(path) or {}).get("manifests"))):
        return manifest
    for child in sorted(children, key=_preference):
        if (blob := _blob(blobs, child)) and is_there(blob):
            child = read_json(blob) or {}
        if _objects(child.get("layers")):
            return child
    raise _missing("the manifest", name, blobs)


def _preference(child: dict[str, Any]) -> int:
    runner = str(child.get("runner")).strip().lower()
    return _RUNNERS.index(runner) if runner in _RUNNERS else len(_RUNNERS) + (child.get("format") != "gguf")


def _objects(value: Any) -> list[dict[str, Any]]:
    return [one for one in value if isinstance(one, dict)] if isinstance(value, list) else []


def _blob(blobs: Path, entry: dict[str, Any]) -> Path | None:
    digest = re.fullmatch("sha256[:-]([0-9a-fA-F]{64})", str(entry.get("digest")))
    return blobs / f"sha256-{digest[1]}" if digest else None


def _missing(what: str, name: str, blobs: Path) -> ModelError:
    return ModelError(f"{what} of Ollama's {name} is missing from {blobs}, or closed to you; run `ollama pull {name}`")


def _short_name(name: str) -> str:
    return _USUAL_PLACE.sub("", name if ":" in name.rpartition("/")[2] else f"{name}:latest")
