"""Finds the file that holds a GGUF model's tower: the model's own, the one that Ollama lists, or one beside it."""

from pathlib import Path

from forerun.errors import ModelError
from forerun.loader.families.base import Fields
from forerun.loader.gguf import stores
from forerun.loader.gguf.container import SPLIT_NAME, GgufFile, read_gguf
from forerun.loader.gguf.names import by_type
from forerun.loader.gguf.ollama_store import OLLAMA, ollama_projectors
from forerun.loader.vision.gguf import PROJECTORS, GgufVision, projector_of
from forerun.tree import common_length
from forerun.utils.log import notice_once


def own_tower(model: str, file: GgufFile, text: Fields) -> GgufVision | None:
    """Ollama's converter keeps it in the model's file."""
    if text["model_type"] not in PROJECTORS or not any(name.startswith("v.blk.") for name in file.tensors):
        return None
    keys = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}  # megabytes
    return GgufVision(model, file._replace(metadata=keys), text)


def named_tower(model: str, path: Path, text: Fields) -> GgufVision:
    if not stores.is_there(path):
        raise ModelError(f"there is no file {path}; mmproj names a GGUF file on this machine, or is none")
    if problem := _misfit(file := read_gguf([path]), text):
        raise ModelError(f"{path} cannot be the vision tower of {model}, since {problem}")
    return GgufVision(str(path), file, text)


def mmproj_files(model: str, path: Path) -> list[Path]:
    """The best type comes first. In a repository, they may stand above the model's folder, or in another snapshot."""
    if model.startswith(OLLAMA):
        return ollama_projectors(model.removeprefix(OLLAMA))
    folders = [path.parent]
    if snapshots := next((one for one in path.parents[1:3] if one.name == "snapshots"), None):
        folders += stores.entries(snapshots)
    elif SPLIT_NAME.search(path.name):
        folders.append(path.absolute().parents[1])
    found = (one for folder in dict.fromkeys(folders) for one in stores.entries(folder))
    return list(map(Path, by_type([str(one) for one in found if stores.is_there(one)], path.name)))


def tower_among(model: str, paths: list[Path], text: Fields, title: str, filename: str) -> GgufVision:
    """A folder may hold those of many models. The one with the model's name is taken, or the only one that fits."""
    fitting, problems = dict[str, tuple[Path, GgufFile]](), []
    for path in paths:
        try:
            if problem := _misfit(file := read_gguf([path]), text):
                problems.append(f"{path.name} is not its vision tower, since {problem}")
            else:
                fitting.setdefault(str(file.metadata.get("general.name")), (path, file))
        except ModelError as error:
            problems.append(str(error))
    if not fitting:
        raise ModelError(problems[0])

    def likeness(name: str) -> tuple[bool, int]:
        own = fitting[name][0].name.lower().removeprefix("mmproj-")
        return name == title, common_length(own.encode(), filename.lower().encode())

    best, *others = sorted(fitting, key=likeness, reverse=True)
    if others and likeness(others[0]) == likeness(best):
        raise ModelError(f"both {fitting[best][0].name} and {fitting[others[0]][0].name} fit it; set mmproj to one")
    path, file = fitting[best]
    if best != title and not likeness(best)[1]:
        notice_once(f"{path.name} is taken as the vision tower of {model}, since it alone fits; mmproj names another")
    return GgufVision(str(path), file, text)


def _misfit(file: GgufFile, text: Fields) -> str | None:
    if file.metadata.get("general.architecture") != "clip" or not (projector := projector_of(file)):
        return "it is no mmproj file"
    if projector not in PROJECTORS.get(text["model_type"], ()):
        return f"Forerun has no projector {projector!r:.40} for a {text['model_type']} model"
    if str(width := file.metadata.get("clip.vision.projection_dim")) not in ("None", str(text["hidden_size"])):
        return f"it is for a model of width {width!s:.20}, and not {text['hidden_size']}"
    has_deepstack = any(name.startswith("v.deepstack.") for name in file.tensors)
    if has_deepstack != text["model_type"].startswith("qwen3_vl"):
        return f"it is for {'Qwen3-VL' if has_deepstack else 'Qwen3.5'}"
    return None
