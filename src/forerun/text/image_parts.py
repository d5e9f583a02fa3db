"""Takes the pictures out of a conversation. A marker stands for each in its message's text."""

import base64
import itertools
import os
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forerun.errors import ImageError, OptionError
from forerun.structured.allowance import uncounted
from forerun.utils.files import user_path
from forerun.utils.log import notice_once
from forerun.vision.images import MAX_IMAGE_BYTES, Image, check_bytes

MAX_IMAGES = 500  # in a conversation

_SECRET = str(10**24 + secrets.randbelow(10**24))  # so that no text can spell a marker
MARKER = re.compile(rf"{_SECRET}([0-9a-f]{{64}})")
_KINDS = ("image", "image_url", "input_image")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


def marker_of(digest: str) -> str:
    return _SECRET + digest


def without_markers(text: str) -> str:
    return MARKER.sub("", text)


def as_parts(text: str) -> list[dict[str, str]]:
    """For a template that writes a picture itself. The marker follows what it writes."""
    parts = []
    for at, piece in enumerate(MARKER.split(text)):
        if at % 2:
            parts += [{"type": "image"}, {"type": "text", "text": marker_of(piece)}]
        elif piece:
            parts.append({"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


class ImageParts:
    """Those of one conversation."""

    def __init__(self, refusal: Callable[[], str | None], opens_paths: bool) -> None:
        """`refusal` says why the model can see no picture."""
        self._refusal, self._opens_paths = refusal, opens_paths
        self._surplus, self._drops_surplus = 0, False
        self.images: dict[str, Image] = {}  # by digest

    def extracted(self, messages: Sequence[Mapping[str, Any]], truncates: bool) -> list[Mapping[str, Any]]:
        """Of too many pictures the oldest are left out, many at a time so that the prefix stays cached."""
        contents = (message.get("content") for message in messages)
        count = sum(sum(map(is_image, parts)) for parts in contents if isinstance(parts, list | tuple))
        surplus = max(count - MAX_IMAGES, 0)
        self._surplus, self._drops_surplus = surplus + -surplus % max(MAX_IMAGES // 5, 1), truncates
        return [self._extracted(number, message) for number, message in enumerate(messages, 1)]

    def _extracted(self, number: int, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """Content with any other kind of part is left for its check."""
        if message.get("images"):
            raise ImageError(f"message {number} has `images`, which is Ollama's form; make each a part of its content")
        parts = message.get("content")
        if not (isinstance(parts, list | tuple) and any(map(is_image, parts))):
            return message
        if others := [one for one in parts if not (is_image(one) or _is_text(one))]:
            return {**message, "content": others}
        pieces, is_result = [], message.get("role") == "tool"
        for are_images, run in itertools.groupby(parts, is_image):
            if are_images:
                pieces += [self._marker(part, f"a picture in message {number}", is_result) for part in run]
            else:
                pieces.append("\n".join(part["text"] for part in run))
        return {**message, "content": "".join(pieces)}

    def without(self, damaged: Mapping[str, ImageError], message: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a message whose pictures have been extracted. It raises, unless the message is a tool's."""

        def replaced(found: re.Match[str]) -> str:
            if found[1] in damaged and message.get("role") != "tool":
                raise damaged[found[1]]
            return _left_out(damaged[found[1]]) if found[1] in damaged else found[0]

        return (
            {**message, "content": MARKER.sub(replaced, text)}
            if isinstance(text := message.get("content"), str)
            else message
        )

    def _marker(self, part: Mapping[str, Any], name: str, is_result: bool) -> str:
        try:
            if refusal := self._refusal():
                raise ImageError(refusal)
            if self._surplus:
                self._surplus -= 1
                if self._drops_surplus:
                    notice_once(f"a conversation has more than {MAX_IMAGES} pictures, so the oldest are left out")
                    return " [An earlier image was left out here.] "
                raise ImageError(f"the conversation has more than {MAX_IMAGES} pictures; leave out the oldest")
            with uncounted():
                image = self._read(_source_of(part), name)
        except ImageError as error:
            if not is_result:
                raise
            return _left_out(error)
        return marker_of(self.images.setdefault(image.digest, image).digest)

    def _read(self, source: Any, name: str) -> Image:
        if isinstance(source, Image):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return Image(bytes(source), name)
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
            return Image(source, name)
        if isinstance(source, str) and (start := _DATA_URL.match(source)):
            return Image(_decoded(source[start.end() :], name), name)
        if isinstance(source, str) and source.startswith("data:"):
            raise ImageError(f"{name} is a data URL without base64; send it as in data:image/png;base64,...")
        if not self._opens_paths:
            raise ImageError(
                f"{name} is not in the request itself, and Forerun fetches no URL and opens no path; "
                "send its bytes in base64, as in data:image/png;base64,..."
            )
        if isinstance(source, str) and re.match(r"\w+://", source):
            raise ImageError(f"{name} is a URL, and Forerun fetches none; give a path, bytes or a data URL in base64")
        if not isinstance(source, str | os.PathLike):
            raise ImageError(f"{name} must be a path, bytes or a PIL image, not {type(source).__name__}")
        return read_image(source)


def user_message(text: str, images: Sequence[Image]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def read_image(name: str | os.PathLike[str]) -> Image:
    try:
        with user_path(name).open("rb") as file:
            return Image(file.read(MAX_IMAGE_BYTES + 1), os.fspath(name))
    except (OSError, OptionError) as error:
        raise ImageError(f"the picture {name!s:.200} cannot be read: {getattr(error, 'strerror', error)}") from None


def _source_of(part: Mapping[str, Any]) -> Any:
    """In the form of transformers, OpenAI, Anthropic or MCP."""
    for key in ("image", "image_url", "url", "path", "source"):
        if (source := part.get(key)) is not None:
            return _source_of(source) if isinstance(source, Mapping) and "source" not in source else source
    data = part.get("base64", part.get("data"))
    return f"data:;base64,{data}" if isinstance(data, str) and not data.startswith("data:") else data


def _left_out(error: ImageError) -> str:
    """It is no error: an agent sends a tool's result again at every turn, and its user cannot take it back."""
    cause = re.sub(r"a picture in message \d+", "it", str(error).partition(";")[0])
    notice_once(f"an image in a tool's result is left out, and the model is told so: {cause}")
    return " [The result has an image here. It was left out, since it cannot be shown to you.] "


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _decoded(text: str, name: str) -> bytes:
    text = "".join(text.split())  # some encoders break lines
    check_bytes(len(text) * 3 // 4 - 2, name)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise ImageError(
            f"{name} is not valid base64; send its bytes, since Forerun fetches no URL and opens no path"
        ) from None
