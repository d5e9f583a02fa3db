"""The files of a batch: requests in OpenAI's format, and the results that a run leaves and a later one resumes."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from forerun.errors import OptionError, PromptError, check_version
from forerun.server.reply import Fields
from forerun.utils.files import open_stream, read_text, write_atomically
from forerun.utils.log import notice

_VERSION = 1  # of the field `forerun` in a result
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    id: str  # follows from the request and the model's name, so a result is never taken for another's
    custom_id: Any = None
    url: str = ""
    body: Any = None
    fault: str = ""


def read_requests(path: Path, settings: str) -> list[Line]:
    texts = read_text(path, "surrogateescape").split("\n")
    # Files that were joined have byte-order marks in the middle.
    numbered = {number: text for number, one in enumerate(texts, 1) if (text := one.strip().lstrip("\ufeff"))}
    if not numbered:
        raise PromptError(f"{path} has no requests; give one JSON object on each line")
    first = next(iter(numbered.values()))
    if re.match(r"\[\s*(\{|$)", first):
        raise PromptError(f"{path} is a JSON array; give one object on each line, as `jq -c '.[]'` writes them")
    if first == "{" and len(numbered) > 1:
        raise PromptError(f"{path} has objects of several lines; give one on each line, as `jq -c .` writes them")
    seen: dict[str, int] = {}
    return [_read_request(number, text, settings, seen) for number, text in numbered.items()]


def _read_request(number: int, text: str, settings: str, seen: dict[str, int]) -> Line:
    """`seen` gains its custom_id, with its number."""
    line = Line(number, f"batch_req_line_{number}")
    try:
        fields = json.loads(_UNDECODED.sub("\ufffd", text))
    except (ValueError, RecursionError) as error:
        return line._replace(fault=f"the line is not valid JSON: {getattr(error, 'msg', 'it is too large')}")
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(custom_id) not in (str, int):
        return line._replace(fault="each line must be a JSON object with a custom_id, a url and a body")
    if _UNDECODED.search(text):
        return line._replace(custom_id=custom_id, fault="the line is not UTF-8 text; save the file as UTF-8")
    if (first := seen.setdefault(str(custom_id), number)) != number:
        return line._replace(custom_id=custom_id, fault=f"line {first} has the same custom_id")
    digest = hashlib.sha256(json.dumps([settings, fields], sort_keys=True).encode()).hexdigest()
    fault = "" if str(fields.get("method", "POST")).upper() == "POST" else "method must be POST"
    return Line(number, f"batch_req_{digest[:32]}", custom_id, str(fields.get("url")), fields.get("body"), fault)


class ResultFile:
    """Results are added as they come, and put in the order of the requests at the end."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        self._path, self._lines, self._model = path, lines, dict[str, str]()
        self.results = _read_results(path, {line.id for line in lines}) if path.exists() else {}

    def start(self, model: dict[str, str]) -> None:
        """`model` has all that shapes a reply, by name. The results so far must have come from the same."""
        records = [result["forerun"]["model"] for result in self.results.values() if "forerun" in result]
        if changed := [name for name, now in model.items() if any(one.get(name, now) != now for one in records)]:
            raise OptionError(
                f"the model has changed since the results in {self._path} were made, in its {' and '.join(changed)}; "
                "restore that, or name another file for the results"
            )
        if older := len(self.results) - len(records):
            notice(f"{older} results are from a version of Forerun that recorded only the model's name")
        self._model = model
        self.finish()

    def add(self, result: Fields) -> None:
        self.results[result["id"]] = result = _with_record(result, self._model)
        with self._path.open("ab") as file:
            file.write(_encoded(result))

    def finish(self) -> None:
        write_atomically(self._path, (_encoded(self.results[one.id]) for one in self._lines if one.id in self.results))


class ResultStream:
    """A pipe or a device, which gets each result once those before it are ready. Nothing is resumed from it."""

    def __init__(self, stream: BinaryIO, lines: list[Line]) -> None:
        self._stream, self._lines, self._written = stream, lines, 0
        self.results: dict[str, Fields] = {}

    def start(self, model: dict[str, str]) -> None:
        self._model = model

    def add(self, result: Fields) -> None:
        self.results[result["id"]] = _with_record(result, self._model)
        while self._written < len(self._lines) and (ready := self.results.get(self._lines[self._written].id)):
            self._stream.write(_encoded(ready))
            self._written += 1
        self._stream.flush()

    def finish(self) -> None:
        pass


Results = ResultFile | ResultStream


@contextmanager
def open_results(path: Path, lines: list[Line]) -> Iterator[Results]:
    if stream := open_stream(path):
        with stream:
            yield ResultStream(stream, lines)
        return
    if path.is_dir() or not path.parent.is_dir():
        raise OptionError(f"the results cannot be written to {path}; name a file in a folder that exists")
    with ExitStack() as stack:
        try:
            stack.enter_context(lock := FileLock(f"{path.resolve()}.lock", timeout=0))
        except Timeout:
            raise OptionError(f"another run is writing {path}; wait for it, or name another file") from None
        try:
            yield ResultFile(path, lines)
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()


def _with_record(result: Fields, model: dict[str, str]) -> Fields:
    return result | {"forerun": {"version": _VERSION, "model": model}}


def _encoded(result: Fields) -> bytes:
    return json.dumps(result).encode() + b"\n"


def _read_results(path: Path, ids: set[str]) -> dict[str, Fields]:
    """Those that succeeded. What an interrupt left of the last line is dropped."""
    *lines, rest = read_text(path).split("\n")
    results, start = {}, '{"id": "batch_req_'
    for number, text in enumerate([*lines, rest], 1):
        try:
            result = json.loads(text)
            is_known = result["id"] in ids if result["response"] else "line" in result["error"]
            if "forerun" in result:
                check_version(f"{path}, line {number},", result["forerun"]["version"], _VERSION, OptionError)
                is_known = is_known and isinstance(result["forerun"]["model"], dict)
        except OptionError:
            raise
        except (ValueError, RecursionError, KeyError, TypeError):
            if not text.strip() or (number > len(lines) and start.startswith(text[: len(start)])):
                continue
            is_known = False
        if not is_known:
            cause = "is no result of these requests with this model"
            raise OptionError(f"{path}, line {number}, {cause}; name another file, or remove that line")
        if result["response"]:
            results[result["id"]] = result
    return results
