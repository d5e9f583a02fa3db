"""The file that gets each result as it comes, and from which a later run resumes."""

import io
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from forerun.batch.disk_map import DiskMap
from forerun.batch.input_file import InputFile, readable
from forerun.batch.lines import Result, Source
from forerun.errors import OptionError, check_version
from forerun.utils.files import write_atomically
from forerun.utils.log import notice

_VERSION = 1  # of the field `forerun` in a result
_START = '{"id": "batch_req_'


class ResultLog:
    def __init__(self, path: Path, name: str, source: Source) -> None:
        """`name` is the user's for it. Nothing is written before `start`."""
        self.count = 0  # of the results that it has
        self.listeners: list[Callable[[bytes], None]] = []  # get each new line
        self._path, self._name = path, name
        self._file: IO[bytes] = io.BytesIO()
        self._offsets = DiskMap()  # by the position of the request
        self._models: list[dict[str, str]] = []
        self._unrecorded = 0
        if path.exists():
            self._index(source)

    def start(self, model: dict[str, str]) -> None:
        """`model` has all that shapes a reply, by name. The results so far must have come from the same."""
        if changed := [name for name, now in model.items() if any(one.get(name, now) != now for one in self._models)]:
            raise OptionError(
                f"the model has changed since the results in {self._name} were made, in its {' and '.join(changed)}; "
                "restore that, or name another file for the results"
            )
        if self._unrecorded:
            notice(f"{self._unrecorded} results are from a version of Forerun that recorded only the model's name")
        self._record = {"version": _VERSION, "model": model}
        self.put_in_order()
        self._file = self._path.open("a+b")

    def has(self, position: int) -> bool:
        return self._offsets.get(position) is not None

    def get(self, position: int) -> bytes | None:
        if (offset := self._offsets.get(position)) is None:
            return None
        self._file.seek(offset)
        return self._file.readline()

    def add(self, position: int, result: Result) -> None:
        line = json.dumps(result | {"forerun": self._record}).encode() + b"\n"
        self._offsets[position] = self._file.seek(0, io.SEEK_END)
        self._file.write(line)
        self._file.flush()
        self.count += 1
        for listener in self.listeners:
            listener(line)

    def close(self) -> None:
        self._file.close()

    def put_in_order(self) -> None:
        """Writes the file again, with only the results that count, and closes it."""
        moved = DiskMap()

        def lines() -> Iterator[bytes]:
            with self._file as file:
                end = 0
                for position, offset in self._offsets.items():
                    file.seek(offset)
                    yield (line := file.readline())
                    moved[position], end = end, end + len(line)

        write_atomically(self._path, lines())
        self._offsets = moved

    def _index(self, source: Source) -> None:
        """Copies those that succeeded. Each must be a result of one of the requests."""
        self._file, offsets, numbers = tempfile.TemporaryFile(dir=self._path.parent), DiskMap(), DiskMap()  # noqa: SIM115
        for number, text, result in self._stored():
            offsets[key := result["id"].encode()], numbers[key] = self._file.tell(), number
            self._file.write(text.encode() + b"\n")
            if "forerun" not in result:
                self._unrecorded += 1
            elif result["forerun"]["model"] not in self._models:
                self._models.append(result["forerun"]["model"])
        for line in source.lines() if self._file.tell() else ():
            if numbers.pop(key := line.id.encode()) and (offset := offsets.get(key)) is not None:
                self._offsets[line.position] = offset
                self.count += 1
        if first := min((number for _, number in numbers.items()), default=0):
            raise self._foreign(first)

    def _stored(self) -> Iterator[tuple[int, str, Result]]:
        """What an interrupt left of the last line is dropped."""
        for number, line in enumerate(InputFile(self._path, self._name).text_lines(), 1):
            try:
                result = json.loads(text := readable(line).strip())
                is_known = result["id"].isascii() if result["response"] else "line" in result["error"]
                if "forerun" in result:
                    check_version(f"{self._name}, line {number},", result["forerun"]["version"], _VERSION, OptionError)
                    is_known = is_known and isinstance(result["forerun"]["model"], dict)
            except OptionError:
                raise
            except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
                if not line.strip() or (line[-1] != "\n" and _START.startswith(line[: len(_START)])):
                    continue
                is_known = False
            if not is_known:
                raise self._foreign(number)
            if result["response"]:
                yield number, text, result

    def _foreign(self, number: int) -> OptionError:
        cause = "is no result of these requests with this model and these flags"
        return OptionError(
            f"{self._name}, line {number}, {cause}; restore those, name another file, or remove that line"
        )
