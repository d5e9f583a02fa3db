"""Finds a damaged picture before its request runs. A chat sends the same ones at every turn, so it remembers."""

from collections.abc import Iterable

from forerun.errors import ImageError
from forerun.structured.allowance import check_cancelled, uncounted
from forerun.vision.images import Image

_MOST_REMEMBERED = 10_000


class CheckedImages:
    def __init__(self) -> None:
        self._sound: set[tuple[str | None, str]] = set()

    def damaged_among(self, images: Iterable[Image], salt: str | None) -> dict[str, ImageError]:
        """By digest."""
        damaged = {}
        for digest, image in {image.digest: image for image in images}.items():
            if (salt, digest) in self._sound:
                continue
            check_cancelled()
            try:
                with uncounted():
                    image.check()
            except ImageError as error:
                damaged[digest] = error
                continue
            if len(self._sound) >= _MOST_REMEMBERED:
                self._sound = set()
            self._sound.add((salt, digest))
        return damaged
