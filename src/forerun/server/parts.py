"""The parts of a message, as text.

A user's own picture is refused. One that a tool returned is left out with a note, since an agent sends it again with
every later turn, and its user cannot take it back.
"""

import base64
import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from forerun.server.bodies import Body, FailFast, refusal, rename
from forerun.utils.log import notice_once

_TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_TEXT_DATA = re.compile(r"data:(text/[\w.+-]+|application/json)(;charset=(utf-8|us-ascii))?;base64,", re.IGNORECASE)
_PICTURE = re.compile("image|screenshot")


def not_text(kind: object, field: str) -> PydanticCustomError:
    """Claude Code takes a picture out of its history if the error has these first words."""
    start = "Could not process image: " if _PICTURE.search(str(kind)) else ""
    return refusal(f"{start}Forerun reads only text, and no image, sound or other file", field)


def left_out(kind: object) -> str:
    """The note that stands in its place."""
    what = "an image" if _PICTURE.search(name := str(kind)) else "a sound" if "audio" in name else "a file"
    notice_once(f"{what} in a tool's result is left out, and the model is told so")
    return f"[The result has {what} here. It was left out, since you can read only text.]"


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
            if (text := _file_text(fields)) is None:
                raise not_text(kind, "type")
            return {"type": "text", "text": text}
        rename(fields, "refusal", "text")
        return fields | {"type": "text"}


def without_media(content: Any) -> Any:
    """For a tool's result, before it is checked."""

    def kept(part: Any) -> Any:
        if isinstance(part, dict) and (kind := part.get("type") or "text") not in _TEXT_KINDS:
            return {"text": _file_text(part) or left_out(kind)}
        return part

    return list(map(kept, content)) if isinstance(content, list) else content


Text = str | Annotated[list[TextPart], FailFast]
ResultText = Annotated[Text, BeforeValidator(without_media)]


def joined(text: Text | None) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text or ())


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
