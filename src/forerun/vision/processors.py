"""How each family sizes a picture, cuts it into tiles, and marks it in the prompt. The pixels are transformers'."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.utils import forks
from forerun.vision.images import Image

Size = tuple[int, int]  # the width and the height
Tile = NDArray[np.uint8]  # [height, width, 3]

_USUAL_MAX_TOKENS = 4096  # as in llama.cpp. Qwen's own limit would give a phone's photo 12,000
# A picture that is higher than this, and this many times its width, is a page to scroll through.
_LONG_HEIGHT, _LONG_RATIO = 4096, 3
_SCREEN_RATIO, _MOST_SCREENS, _OVERLAP = 2, 8, 0.03

_resizing = forks.Guard()  # one at a time, even if their requests were cancelled


class Layout(NamedTuple):
    """What becomes of a picture, or of some of its rows."""

    sizes: tuple[Size, ...]  # that it is resized to, one after another
    tile: Size  # the last size is cut into these. Several are followed by the whole at that size
    grid: Size  # the tokens of a tile
    markup: tuple[str, ...]  # the text before each tile, and after the last
    rows: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    placeholder: ClassVar[str]  # what a chat template writes for a picture
    image_token: ClassVar[str]
    markup_tokens: ClassVar[tuple[str, ...]]
    has_fixed_size: ClassVar[bool] = True

    resample: int  # Pillow's filter
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @abstractmethod
    def layout(self, size: Size, max_tokens: int | None) -> Layout:
        """It may have more tokens than that, if the family cannot do with fewer."""

    def layouts(self, size: Size, max_tokens: int | None) -> list[Layout]:
        """A long screenshot would shrink until nobody could read it, so it is shown a screen at a time."""
        width, height = size
        if not self.has_fixed_size or height <= max(_LONG_HEIGHT, _LONG_RATIO * width):
            return [self.layout(size, max_tokens)]
        count = min(math.ceil(height / (_SCREEN_RATIO * width)), _MOST_SCREENS)
        each = math.ceil(height / count * (1 + _OVERLAP))  # so that no line of text is cut in both
        tops = ((height - each) * number // (count - 1) for number in range(count))
        return [self.layout((width, each), max_tokens)._replace(rows=(top, top + each)) for top in tops]

    def tiles(self, image: Image, layout: Layout) -> list[Tile]:
        with _resizing.lock:
            bitmap = image.decode()
            if layout.rows:
                bitmap = bitmap.crop((0, layout.rows[0], bitmap.width, layout.rows[1]))
            for size in layout.sizes:
                bitmap = bitmap.resize(size, self.resample)
        pixels, (width, height) = np.asarray(bitmap), layout.tile
        corners = ((top, left) for top in range(0, bitmap.height, height) for left in range(0, bitmap.width, width))
        tiles = [pixels[top : top + height, left : left + width] for top, left in corners]
        return [*tiles, np.asarray(bitmap.resize(layout.tile, self.resample))] if tiles[1:] else tiles

    def values(self) -> NDArray[np.float32]:
        """[256, 3]: what the model is given for each byte of each channel."""
        scaled = (np.arange(256)[:, None] * self.rescale).astype(np.float32)
        return np.asarray((scaled - np.array(self.mean, np.float32)) / np.array(self.std, np.float32), np.float32)


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(Processor):
    placeholder = image_token = "<image>"
    markup_tokens = ("<fake_token_around_image>",)

    longest_edge: int
    tile: int
    tile_tokens: int  # along a side
    splits: bool

    def layout(self, size: Size, max_tokens: int | None) -> Layout:
        edge, tile, (fake,) = self.longest_edge, self.tile, self.markup_tokens
        if max_tokens:
            edge = min(edge, tile * max(math.isqrt(max(max_tokens // self.tile_tokens**2 - 1, 0)), 1))
        is_wide, ratio = size[0] >= size[1], size[0] / size[1]

        def shorter(longer: int) -> int:
            return int(longer / ratio if is_wide else longer * ratio)

        other = max(shorter(edge) + shorter(edge) % 2, 1)
        first = (edge, other) if is_wide else (other, edge)
        ratio, along = first[0] / first[1], math.ceil(edge / tile)
        across = max(math.ceil(shorter(along * tile) / tile), 1)
        columns, rows = (1, 1) if not self.splits else (along, across) if is_wide else (across, along)
        markup = [
            "\n" * (row > 0 and column == 0) + f"{fake}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows * (rows * columns > 1))
            for column in range(columns)
        ]
        markup += ["\n\n" * bool(markup) + f"{fake}<global-img>", fake]
        return Layout((first, (columns * tile, rows * tile)), (tile, tile), (self.tile_tokens,) * 2, tuple(markup))


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    image_token, markup_tokens = "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>")
    has_fixed_size = False

    side: int  # of a token, in pixels
    min_pixels: int
    max_pixels: int

    def layout(self, size: Size, max_tokens: int | None) -> Layout:
        side, area = self.side, size[0] * size[1]
        most = min(self.max_pixels, (max_tokens or _USUAL_MAX_TOKENS) * side**2)
        least, grid = min(self.min_pixels, most), [round(length / side) for length in size]
        if math.prod(grid) * side**2 > most:
            grid = [math.floor(length / math.sqrt(area / most) / side) for length in size]
        elif math.prod(grid) * side**2 < least:
            grid = [math.ceil(length * math.sqrt(least / area) / side) for length in size]
        columns, rows = (max(count, 1) for count in grid)
        limit = max(most // side**2, 1)  # which rounding up may have passed, and by far for a thin strip
        if columns * rows > (max_tokens or _USUAL_MAX_TOKENS):
            columns, rows = (max(limit // rows, 1), rows) if columns > rows else (columns, max(limit // columns, 1))
        return _one_tile((columns * side, rows * side), (columns, rows), self.markup_tokens)


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(Processor):
    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    markup_tokens = (placeholder, "<end_of_image>")

    tile: int
    tile_tokens: int  # along a side

    def layout(self, size: Size, max_tokens: int | None) -> Layout:
        start, end = self.markup_tokens
        return _one_tile((self.tile,) * 2, (self.tile_tokens,) * 2, (f"\n\n{start}", f"{end}\n\n"))


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(Processor):
    placeholder = image_token = "<|image|>"
    markup_tokens = ("<|image>", "<image|>")
    MOST_TOKENS: ClassVar[int] = 1120  # that it was trained with

    side: int  # of a token, in pixels
    tokens: int  # that a picture is scaled to fill

    def layout(self, size: Size, max_tokens: int | None) -> Layout:
        tokens, (width, height) = min(max_tokens or self.tokens, self.MOST_TOKENS), size
        factor = math.sqrt(tokens * self.side**2 / (width * height))
        columns, rows = (math.floor(factor * length / self.side) for length in size)
        if not rows:
            columns, rows = min(max(width // height, 1), tokens), 1
        elif not columns:
            columns, rows = 1, min(height // width, tokens)
        return _one_tile((columns * self.side, rows * self.side), (columns, rows), self.markup_tokens)


def _one_tile(size: Size, grid: Size, markup: tuple[str, ...]) -> Layout:
    return Layout((size,), size, grid, markup)
