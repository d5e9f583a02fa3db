"""Tuned trees, rank paths, and Sequoia's growmaps, acceptance vectors and search configs. See docs/trees.md."""

import io
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.draft import MAX_TREE_ROWS
from forerun.errors import ForerunError, OptionError, check_integer, check_number, check_version
from forerun.tree import ROOT, children_of, depths
from forerun.utils.files import decode_text, write_atomically
from forerun.utils.imports import require
from forerun.utils.jsonl import whole_or_float

_FORMAT, _VERSION = "forerun-tree", 1


class SearchConfig(NamedTuple):
    acceptance: list[float]
    levels: int
    level_seconds: float
    pass_seconds: dict[int, float]
    out: Path | None


_GROWMAP_SUFFIXES = (".pt", ".pth")


def with_root(parents: Sequence[int]) -> list[int]:
    """Files number the root 0, and give it the parent -1."""
    return [-1, *(parent + 1 for parent in parents)]


def read_tree(path: Path) -> list[int]:
    content = _load(path)
    try:
        if isinstance(content, dict) and "Successors" in content:
            return _from_growmap(content)
        if isinstance(content, dict) and "medusa_choices" in content:
            return _from_rank_paths(_listed("medusa_choices", content["medusa_choices"]))
        if isinstance(content, list) and content and isinstance(content[0], list | tuple):
            return _from_rank_paths(content)
        if not isinstance(content, dict) or "parents" not in content:
            raise OptionError(
                "it has neither the `parents` of a tuned tree nor the `Successors` of a growmap, nor rank paths"
            )
        if (kind := content.get("format", _FORMAT)) != _FORMAT:
            raise OptionError(f"its format is {kind!r}, and not {_FORMAT!r}")
        check_version("it", content.get("version", _VERSION), _VERSION)
        parents = _listed("parents", content["parents"])
        if parents[:1] != [-1]:
            raise OptionError("`parents` must start with -1, for the root")
        return [check_integer(f"node {n}'s parent", parent, 0, n - 1) - 1 for n, parent in enumerate(parents) if n]
    except OptionError as error:
        raise OptionError(f"{path} is not a tree: {error}") from None


def check_writable(path: Path) -> None:
    if path.suffix.lower() in _GROWMAP_SUFFIXES:
        require("a growmap", "torch")


def write_tree(path: Path, parents: Sequence[int], details: Mapping[str, Any]) -> None:
    """A growmap if the name ends in .pt, and otherwise JSON with the details."""
    check_writable(path)
    if path.suffix.lower() in _GROWMAP_SUFFIXES:
        import torch

        growmap = _to_growmap(parents)
        torch.save(growmap | {key: torch.from_numpy(growmap[key]) for key in ("mask", "depth")}, buffer := io.BytesIO())
        data = buffer.getvalue()
    else:
        data = json.dumps({"format": _FORMAT, "version": _VERSION, "parents": with_root(parents), **details}).encode()
    try:
        write_atomically(path, data)
    except OSError as error:
        raise OptionError(f"{path} cannot be written: {error.strerror}") from None


def read_acceptance(path: Path) -> list[float]:
    """Sequoia's vector has a 0, the ranks, and a last entry that its search drops. A tuned tree has the ranks alone."""
    content = _load(path)
    try:
        if isinstance(content, dict) and "acceptance" in content:
            ranks = _listed("acceptance", content["acceptance"])
        else:
            vector = _listed("it", content)
            if len(vector) < 3 or vector[0] != 0:
                raise OptionError("it must be [0, the first child's chance, the second's, ..., the chance of none]")
            ranks = vector[1:-1]
        chances = [check_number("each chance", chance, 0, 1) for chance in ranks]
        if not chances or sum(chances) > 1.01:
            raise OptionError(f"its chances add up to {sum(chances):.3g}, and exactly one child or none is accepted")
        return chances
    except OptionError as error:
        raise OptionError(f"{path} is not an acceptance vector: {error}") from None


def read_search_config(path: Path) -> SearchConfig:
    config = _load(path)
    try:
        needed = ("acceptance_rate_vector", "max_depth", "max_budget", "draft_time", "valid_budget", "target_time")
        if missing := [key for key in needed if not isinstance(config, dict) or key not in config]:
            raise OptionError(f"it lacks {', '.join(missing)}")
        if unknown := set(config) - {*needed, "dst"}:
            raise OptionError(f"it has the unknown key {min(map(str, unknown))!r}")
        sizes = [
            check_integer("each valid_budget", n, 1, MAX_TREE_ROWS)
            for n in _listed("valid_budget", config["valid_budget"])
        ]
        times = [
            check_number("each target_time", t, 0, 1e12, above=True)
            for t in _listed("target_time", config["target_time"])
        ]
        most = check_integer("max_budget", config["max_budget"], min(sizes, default=1))
        if not sizes or len(sizes) != len(times):
            raise OptionError(f"it has {len(sizes)} sizes in valid_budget and {len(times)} times in target_time")
        if len(set(sizes)) < len(sizes):
            raise OptionError("valid_budget has a size twice")
        levels = check_integer("max_depth", config["max_depth"], 1)
        level_seconds = check_number("draft_time", config["draft_time"], 0, 1e12)
        vector, out = config["acceptance_rate_vector"], config.get("dst")
        if not isinstance(vector, str) or not isinstance(out, str | None) or "\0" in f"{vector}{out}":
            raise OptionError("acceptance_rate_vector and dst must be paths")
    except OptionError as error:
        raise OptionError(f"{path} is not a search config: {error}") from None
    # Sequoia looks in the working folder. Beside the config is where a copied one has it.
    vector_path = path.parent / vector if (path.parent / vector).exists() else Path(vector)
    pass_seconds = {size: time for size, time in zip(sizes, times, strict=True) if size <= most}
    return SearchConfig(read_acceptance(vector_path), levels, level_seconds, pass_seconds, Path(out) if out else None)


def _load(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise OptionError(f"{path} cannot be read: {error.strerror}") from None
    if data.startswith((b"PK", b"\x80")):  # torch.save's two formats
        require(f"reading {path}", "torch")
        import torch

        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception:  # a damaged pickle can raise anything
            raise OptionError(
                f"{path} is damaged, or holds more than tensors and lists; no code in it was run"
            ) from None
    try:
        return json.loads(decode_text(data, str(path)), parse_float=whole_or_float)
    except ForerunError as error:
        raise OptionError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is neither a PyTorch file nor valid JSON ({error})") from None


def _plain(value: Any) -> Any:
    try:
        dense = value.to_dense() if hasattr(value, "to_dense") else value
        return dense.tolist() if hasattr(dense, "tolist") else dense
    except RuntimeError:
        raise OptionError("it has a tensor that holds no plain numbers") from None


def _listed(name: str, value: Any) -> list[Any]:
    value = _plain(value)
    if not isinstance(value, list | tuple):
        raise OptionError(f"{name} must be a list")
    return list(value)


def _from_rank_paths(listed: list[Any]) -> list[int]:
    """[0, 2] is the best draft token, and then the third best after it."""
    paths = [tuple(check_integer("each rank", rank, 0) for rank in _listed("each path", path)) for path in listed]
    nodes: dict[tuple[int, ...], int] = {(): ROOT}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        if path in nodes:
            raise OptionError(f"the path {list(path)} is {'there twice' if path else 'empty; the root is implied'}")
        for needed in (path[:-1], (*path[:-1], path[-1] - 1))[: 1 + (path[-1] > 0)]:
            if needed not in nodes:
                raise OptionError(f"the path {list(path)} needs {list(needed)}")
        nodes[path] = len(nodes) - 1
    return [nodes[path[:-1]] for path in nodes if path]


def _from_growmap(growmap: dict[str, Any]) -> list[int]:
    successors = [_listed("each of Successors", children) for children in _listed("Successors", growmap["Successors"])]
    if not 1 <= len(successors) <= MAX_TREE_ROWS:
        raise OptionError(f"it has {len(successors)} rows, and may have from 1 to {MAX_TREE_ROWS}")
    order, parents = [0], []
    for place, node in enumerate(order):  # it grows as it is walked
        for child in successors[node]:
            if check_integer("each successor", child, 1, len(successors) - 1) in order:
                raise OptionError(f"node {child} is reached twice")
            order.append(child)
            parents.append(place - 1)
    if len(order) < len(successors):
        raise OptionError(f"node {min(set(range(len(successors))) - set(order))} cannot be reached from the root")
    ours, places = _to_growmap(parents), np.argsort(order)  # the file may number its nodes in any order
    derived = {"size": len(order), "depth": ours["depth"][places], "mask": ours["mask"][places][:, places]}
    for key, value in derived.items():
        if _plain(growmap.get(key, value)) != _plain(value):
            raise OptionError(f"its {key} does not agree with its Successors")
    return parents


def _to_growmap(parents: Sequence[int]) -> dict[str, Any]:
    """`parents` go level by level."""
    size, depth, children = len(parents) + 1, [0, *depths(parents)], children_of(parents)
    successors = [[child + 1 for child in children[node]] for node in range(ROOT, len(parents))]
    roots = [[node for node in range(size) if depth[node] == level] for level in range(max(depth) + 1)]
    mask = np.eye(size, dtype=np.int64)
    for node, parent in enumerate(parents, 1):
        mask[node] += mask[parent + 1]
    branches = [[len(successors[node]) for node in level] for level in roots]
    return {
        "roots": roots,
        "branches": branches,
        "Successors": successors,
        "mask": mask,
        "depth": np.array(depth, np.int64),
        "size": size,
    }
