"""Writes into an imitation of Ollama's store."""

import hashlib
import json
import os
from pathlib import Path

from support.systems import symlink

OLD, NEW = "manifests/registry.ollama.ai/library", "manifests-v2/ollama.com/library"


def blob(store, data):
    """Returns its digest. `data` is bytes, or what to write as JSON."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / f"blobs/sha256-{(digest := hashlib.sha256(data).hexdigest())}").write_bytes(data)
    return f"sha256:{digest}"


def path_of(store, digest):
    return store / "blobs" / digest.replace(":", "-")


def manifest(store, *parts, others=(), **layers):
    """`others` are the kinds of further layers that are empty. Any in `layers` is bytes, or what to write as JSON."""
    contents = [*(("model", Path(part).read_bytes()) for part in parts), *((kind, b"{}") for kind in others)]
    contents += layers.items()
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(store, data)} for kind, data in contents
    ]
    return {"schemaVersion": 2, "mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": layers}


def manifest_list(store, **by_runner):
    """A runner whose manifest is None was not pulled."""
    children = [
        {
            "digest": blob(store, child) if child else "sha256:" + "0" * 64,
            "runner": runner,
            "format": "safetensors" if runner == "mlx" else "gguf",
        }
        for runner, child in by_runner.items()
    ]
    return {"schemaVersion": 2, "mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}


def add(store, place, content):
    """In the new layout, a tag is a link to a blob."""
    (path := store / place).parent.mkdir(parents=True, exist_ok=True)
    if place.startswith("manifests-v2"):
        symlink(path, os.path.relpath(path_of(store, blob(store, content)), path.parent))
    else:
        path.write_text(json.dumps(content))
    return path


def state(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}
