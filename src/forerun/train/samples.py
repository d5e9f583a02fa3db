"""The target's own text with its hidden states, in a folder of shards that any method can learn from."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from forerun.drafters.heads.identity import Identity, check_made_for
from forerun.errors import OptionError, check_version, one_line
from forerun.models import Tap
from forerun.utils.files import write_atomically

_VERSION = 1
_SHARD_BYTES = 64_000_000
_MOST_SECONDS_UNSAVED = 60
_HELD_OUT_EVERY = 32  # texts
_PARTS = ("train", "held-out")

EAGLE3, TRUNK, FINAL = slice(0, 3), 3, 4


class Rows(NamedTuple):
    """Texts end to end, with a row for each token. A batch has one more dimension in front."""

    tokens: Tensor
    texts: Tensor  # the number of the text that the row belongs to
    replies: Tensor  # whether the next token is part of the text's last reply
    states: Tensor  # [rows, taps, hidden]


def eagle3_layers(layers: int) -> list[int]:
    """Low, middle and high, as published, unless the model is too shallow for that."""
    return [2, layers // 2, layers - 3] if layers >= 7 else [0, layers // 2, layers - 1]


def taps_for(layers: int) -> tuple[Tap, ...]:
    """What any method reads. `EAGLE3`, `TRUNK` and `FINAL` index them."""
    return (*map(Tap, eagle3_layers(layers)), Tap(layers - 1), Tap(layers, normed=True))


class Samples:
    """Each shard is written whole and describes itself, so a kill loses only what was not yet in one."""

    def __init__(self, folder: Path, target: Identity) -> None:
        self.folder, self.target, self.taps = folder, target, taps_for(target.layers or 0)
        self._writers = [target]
        self.seconds = 0.0  # spent on writing them
        self.next_text = 0
        self.bytes = 0  # with those that wait
        self.tokens = 0
        self.shards: dict[str, list[Rows]] = {part: [] for part in _PARTS}
        self._waiting: dict[str, list[Rows]] = {part: [] for part in _PARTS}
        for part in _PARTS:
            for path in self._paths(part):
                self.shards[part].append(self._read(path))
                self._count(self.shards[part][-1])
        self._flushed = self.seconds

    def add(self, text: Rows) -> None:
        self._waiting[_PARTS[int(text.texts[0]) % _HELD_OUT_EVERY == 1]].append(text)
        self._count(text)

    @property
    def should_flush(self) -> bool:
        waiting = sum(text.states.nbytes for text in self._waiting["train"])
        return waiting >= _SHARD_BYTES or (waiting > 0 and self.seconds > self._flushed + _MOST_SECONDS_UNSAVED)

    def flush(self) -> None:
        self._flushed = self.seconds
        about: dict[str, Any] = {"version": _VERSION, "seconds": self.seconds, "next_text": self.next_text}
        about["target"] = self.target._asdict()
        for part, texts in self._waiting.items():
            if texts:
                number = 1 + max((int(path.stem[-6:]) for path in self._paths(part)), default=0)
                path = self.folder / f"{part}-{number:06}.safetensors"
                data = save(joined(texts)._asdict(), {"forerun_samples": json.dumps(about)})
                write_atomically(path, data, is_private=True)  # it may hold the user's prompts
                self.shards[part].append(self._read(path))
                texts.clear()

    def _paths(self, part: str) -> list[Path]:
        return sorted(self.folder.glob(f"{part}-{'[0-9]' * 6}.safetensors"))

    def _count(self, rows: Rows) -> None:
        self.bytes += sum(column.nbytes for column in rows)
        self.tokens += len(rows.tokens)

    def _read(self, path: Path) -> Rows:
        """The tensors are mapped, and take no memory of their own."""
        try:
            with safe_open(path, framework="pt") as file:
                about: Any = json.loads((file.metadata() or {})["forerun_samples"])
                check_version(path, about["version"], _VERSION)
                rows = Rows(*map(file.get_tensor, Rows._fields))
            writer = Identity(**about["target"])
            self.seconds = max(self.seconds, about["seconds"])
            self.next_text = max(self.next_text, about["next_text"])
        except OptionError:
            raise
        except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise OptionError(f"{path} is not a whole shard of samples ({one_line(error)}); delete it") from error
        if writer not in self._writers:
            check_made_for(str(path), writer, self.target)
            self._writers.append(writer)
        return rows


def joined(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(torch.cat, zip(*parts, strict=True)))
