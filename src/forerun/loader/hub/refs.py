"""Keeps downloaded GGUF files from `hf cache prune`, which deletes each snapshot that no ref points to."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from forerun.utils.files import write_atomically

_OWN = "forerun"  # the folder of our refs, each named as its commit


def repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def point_ref(snapshot: Path, revision: str | None) -> None:
    """After a download by commit. A ref stays with safetensors, which could not be found offline without it."""
    ref = snapshot.parents[1] / "refs" / (revision or "main")
    with suppress(OSError):
        holds_checkpoint = ref.is_file() and (snapshot.with_name(commit_of(ref)) / "config.json").is_file()
        if revision != snapshot.name and snapshot.is_dir() and not holds_checkpoint:
            write_ref(ref, snapshot.name)
    keep_gguf_files(snapshot.parents[1])


def keep_gguf_files(repository: Path) -> None:
    """A repository's files may have come at different commits. The newest copy of each is kept."""
    with suppress(OSError):  # the cache may be read-only
        snapshots, refs = repository / "snapshots", repository / "refs"
        files = (path for path in snapshots.glob("*/**/*") if path.suffix.lower() == ".gguf")
        places = (path.relative_to(snapshots).parts for path in sorted(files, key=lambda one: one.lstat().st_mtime_ns))
        newest = {place[1:]: place[0] for place in places}
        own = set(refs.glob(f"{_OWN}/*"))
        detached = set(newest.values()) - {commit_of(ref) for ref in set(refs.rglob("*")) - own if ref.is_file()}
        for commit in detached - {ref.name for ref in own}:
            write_ref(refs / _OWN / commit, commit)
        for ref in own:
            if ref.name not in detached:
                ref.unlink()


def commit_of(ref: Path) -> str:
    return ref.read_text("ascii", "replace").strip().replace("/", "") or "none"


def write_ref(ref: Path, commit: str) -> None:
    ref.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(ref, commit.encode())
