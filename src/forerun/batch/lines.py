"""What a job reads, whatever its file looks like."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

Result = dict[str, Any]  # in the shape of OpenAI's batch results


class Line(NamedTuple):
    """One request."""

    position: int  # among the requests, from 0
    number: int  # of its line in the file
    id: str  # follows from the request and the settings, so a result is never taken for another's
    custom_id: Any = None
    url: str = ""
    body: Any = None  # of a table's row, its prompt
    fault: str = ""

    def succeeded(self, body: Any) -> Result:
        response = {"status_code": 200, "request_id": self.id, "body": body}
        return {"id": self.id, "custom_id": self.custom_id, "response": response, "error": None}

    def failed(self, code: str, message: str) -> Result:
        error = {"code": code, "message": message, "line": self.number}
        return {"id": self.id, "custom_id": self.custom_id, "response": None, "error": error}


class Source(Protocol):
    def lines(self) -> Iterator[Line]:
        """From the start of the file, each time."""

    def count(self) -> int: ...
