"""Finished responses, for `previous_response_id`. They are kept in memory, and the least recently used go first."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from forerun.server import limits
from forerun.server.errors import ApiError, encode
from forerun.server.reply import Fields


class Stored(NamedTuple):
    items: list[Fields]  # the whole conversation, with its own output
    response: Fields
    items_size: int  # as JSON
    size: int


class ResponseStore:
    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def add(self, items: list[Fields], response: Fields) -> None:
        size = len(encode(items))
        stored = Stored(items, response, size, size + len(encode(response)))
        with self._lock:
            self._stored[response["id"]] = stored
            self._size += stored.size
            while self._size > limits.MAX_STORED_BYTES:
                self._size -= self._stored.popitem(last=False)[1].size

    def get(self, response_id: str, param: str | None = None) -> Stored:
        with self._lock:
            if response_id not in self._stored:
                raise _missing("response", response_id, param)
            self._stored.move_to_end(response_id)
            return self._stored[response_id]

    def item(self, item_id: str) -> Fields:
        """An item's id holds its response's, and its place there."""
        key, _, place = item_id.partition("_")[2].partition("_")
        with self._lock:
            stored = self._stored.get(f"resp_{key}")
        if stored and place.isdecimal() and len(place) < 10:
            for item in stored.response["output"][int(place) : int(place) + 1]:
                if item["id"] == item_id:
                    return dict(item)
        raise _missing("item", item_id, "input")

    def delete(self, response_id: str) -> Fields:
        with self._lock:
            if response_id not in self._stored:
                raise _missing("response", response_id, None)
            self._size -= self._stored.pop(response_id).size
        return {"id": response_id, "object": "response", "deleted": True}


def _missing(what: str, name: str, param: str | None) -> ApiError:
    reason = "it was not stored, or newer ones or a restart have removed it; send the whole conversation as input"
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return ApiError(f"there is no {what} {name:.80}: {reason}", 400 if code else 404, param=param, code=code)
