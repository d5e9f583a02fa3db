"""The parts of a message: text and pictures.

A user's own sound or file is refused. One that a tool returned is left out with a note, since an agent sends it again
with every later turn, and its user cannot take it back.
"""

import base64
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Tag
from pydantic_core import PydanticCustomError

from forerun.server.bodies import Body, FailFast, refusal, rename
from forerun.utils.log import notice_once

_TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_TEXT_DATA = re.compile(r"data:(text/[\w.+-]+|application/json)(;charset=(utf-8|us-ascii))?;base64,", re.IGNORECASE)
_IMAGE_KINDS = ("image", "image_url", "input_image", "computer_screenshot")


def not_text(field: str) -> PydanticCustomError:
    return refusal("Forerun reads text, and pictures in image parts, and no sound, video or other file", field)


def left_out(kind: object) -> str:
    """The note that stands in its place."""
    what = "a sound" if "audio" in str(kind) else "a file"
    notice_once(f"{what} in a tool's result is left out, and the model is told so")
    return f"[The result has {what} here. It was left out, since you cannot read it.]"


def decoded(data: str) -> str:
    """A text file, from base64."""
    try:
        return base64.b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise refusal("a text file must be UTF-8, in base64") from None


def _file_text(part: dict[str, Any]) -> str | None:
    """Of one of OpenAI's files. None unless the part holds it, and it is text."""
    file = part.get("file", part)
    if isinstance(file, dict) and isinstance(data := file.get("file_data"), str) and (start := _TEXT_DATA.match(data)):
        return "\n".join(filter(None, [str(file.get("filename") or ""), decoded(data[start.end() :])]))
    return None


class TextPart(Body):
    type: Literal["text"]
    text: str

    OTHER_NAMES = ("refusal", "annotations", "logprobs")  # the last two come back with a reply

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if (kind := fields.get("type", "text")) not in _TEXT_KINDS:
            if kind in _IMAGE_KINDS:
                raise refusal("only text can stand here; put the picture in a user's message", "type")
            if (text := _file_text(fields)) is None:
                raise not_text("type")
            return {"type": "text", "text": text}
        rename(fields, "refusal", "text")
        return fields | {"type": "text"}


class ImagePart(Body):
    """In any protocol's form. Whatever `url` holds, only a data URL is ever read."""

    type: Literal["image"]
    url: str

    OTHER_NAMES = ("image_url", "source")

    @classmethod
    def normalise(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = next(
            (fields.pop(name) for name in ("image_url", "source", "file_id", "image", "url") if name in fields), None
        )
        if given is None and isinstance(fields.get("data"), str):  # as MCP's tools give it
            given = as_data_url(fields.pop("data"))
            fields.pop("mimeType", None)
        if isinstance(given, dict):
            fields |= {"detail": given["detail"]} if "detail" in given else {}
            is_data = given.get("type") == "base64" and isinstance(given.get("data"), str)
            given = as_data_url(given["data"]) if is_data else given.get("url", given.get("file_id"))
        if fields.get("detail") == "auto":
            del fields["detail"]
        return fields | {"type": "image", "url": given if isinstance(given, str) else ""}


def as_data_url(data: str) -> str:
    """A file's own first bytes tell its type."""
    return data if data.startswith("data:") else f"data:;base64,{data}"


def _kind_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "[image]" if kind in _IMAGE_KINDS else "[text]"  # an error leaves a step in brackets out of its path


def image_bytes(value: object) -> int:
    """That the pictures within a body take in its JSON."""
    if isinstance(value, ImagePart):
        return len(value.url)
    inner = vars(value).values() if isinstance(value, Body) else value if isinstance(value, list) else ()
    return sum(map(image_bytes, inner))


def without_media(content: Any) -> Any:
    """For a tool's result, before it is checked."""

    def kept(part: Any) -> Any:
        if isinstance(part, dict) and (kind := part.get("type") or "text") not in _TEXT_KINDS + _IMAGE_KINDS:
            return {"text": _file_text(part) or left_out(kind)}
        return part

    return list(map(kept, content)) if isinstance(content, list) else content


Text = str | Annotated[list[TextPart], FailFast]
Part = Annotated[Annotated[TextPart, Tag("[text]")] | Annotated[ImagePart, Tag("[image]")], Discriminator(_kind_of)]
Content = str | Annotated[list[Part], FailFast]
ResultContent = Annotated[Content, BeforeValidator(without_media)]


def joined(text: Text | None) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text or ())


def for_template(parts: str | Iterable[str | TextPart | ImagePart]) -> str | list[dict[str, str]]:
    """A message's content. Without a picture it is plain text."""
    pieces = [one.text if isinstance(one, TextPart) else one for one in ([parts] if isinstance(parts, str) else parts)]
    if len(texts := [one for one in pieces if isinstance(one, str)]) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": one} if isinstance(one, str) else one.model_dump() for one in pieces if one]


def record_of(fields: dict[str, Any]) -> str:
    """What a tool of Anthropic's or OpenAI's own did, in a conversation that was begun there."""

    def readable(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(readable, value)) if isinstance(value, list) else value
        kind = value.get("type")
        binary = "data" if kind == "base64" else "result" if kind == "image_generation_call" else None
        return {key: readable(one) for key, one in value.items() if key != binary and not key.startswith("encrypted")}

    notice_once("the calls and results of a provider's own tools are given to the model as text")
    return json.dumps(readable(fields), ensure_ascii=False)
