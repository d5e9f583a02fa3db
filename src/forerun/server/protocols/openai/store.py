"""Finished responses, for `previous_response_id`."""

import json

from forerun.server.blobs import BlobCache
from forerun.server.errors import ApiError, encode
from forerun.server.reply import Fields

_ITEMS, _RESPONSE = range(2)


class ResponseStore:
    """A view for one request."""

    def __init__(self, blobs: BlobCache) -> None:
        self._blobs = blobs
        self._outputs: dict[str, list[Fields]] = {}  # of the responses that it has read

    def add(self, items: list[Fields], response: Fields) -> None:
        """`items` are the whole conversation, with its own output."""
        self._blobs.put(response["id"], encode(items), encode(response))

    def items_as_json(self, response_id: str) -> bytes:
        if (items := self._blobs.get(response_id, _ITEMS)) is None:
            raise _missing("response", response_id, "previous_response_id")
        return items

    def response(self, response_id: str) -> Fields:
        if (response := self._blobs.get(response_id, _RESPONSE)) is None:
            raise _missing("response", response_id, None)
        return dict(json.loads(response))

    def item(self, item_id: str) -> Fields:
        """An item's id holds its response's, and its place there."""
        key, _, place = item_id.partition("_")[2].partition("_")
        if key not in self._outputs and (response := self._blobs.get(f"resp_{key}", _RESPONSE)):
            self._outputs[key] = json.loads(response)["output"]
        if place.isdecimal() and len(place) < 10:
            for item in self._outputs.get(key, [])[int(place) : int(place) + 1]:
                if item["id"] == item_id:
                    return dict(item)
        raise _missing("item", item_id, "input")

    def delete(self, response_id: str) -> Fields:
        if not self._blobs.delete(response_id):
            raise _missing("response", response_id, None)
        return {"id": response_id, "object": "response", "deleted": True}


def _missing(what: str, name: str, param: str | None) -> ApiError:
    reason = "it was not stored, or newer ones or a restart have removed it; send the whole conversation as input"
    code = "previous_response_not_found" if param == "previous_response_id" else None
    return ApiError(f"there is no {what} {name:.80}: {reason}", 400 if code else 404, param=param, code=code)
