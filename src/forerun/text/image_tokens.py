"""Puts a picture's tokens where its marker stands."""

import hashlib
import math
from collections.abc import Iterator, Mapping

from forerun.errors import ImageError
from forerun.loader import Checkpoint
from forerun.loader.vision.spec import VisionCheckpoint
from forerun.text.image_parts import MARKER
from forerun.text.special_tokens import encode_marked
from forerun.utils.log import notice_once
from forerun.vision.images import Image
from forerun.vision.placeholders import Placeholder
from forerun.vision.processors import Layout


def why_blind(model: Checkpoint) -> str | None:
    if not model.vision or model.vision.problem:
        return model.vision.problem if model.vision else model.without_vision
    added = model.tokenizer.get_added_vocab()
    if lacking := [name for name in model.vision.spec.processor.markup_tokens if name not in added]:
        return f"the tokenizer of {model.name} lacks {lacking[0]}, so it cannot mark a picture"
    return None


def count_tokens(model: Checkpoint, image: Image) -> int:
    """Without the few that mark it."""
    return sum(math.prod(one.grid) * (len(one.markup) - 1) for one in _layouts(model, image))


def encode_with_images(
    model: Checkpoint, text: str, images: Mapping[str, Image]
) -> tuple[list[int], list[Placeholder]]:
    vision, tokenizer = _vision(model), model.tokenizer
    spec, added = vision.spec, tokenizer.get_added_vocab()
    # Gemma 3's is beyond the embedding in some files. Any id will do, since the tower's output replaces it.
    token = token if (token := added.get(spec.processor.image_token, 0)) < model.spec.vocabulary else 0
    tokens: list[int] = []
    placeholders: list[Placeholder] = []
    first, *rest = MARKER.split(text)
    for digest, following in zip(rest[::2], rest[1::2], strict=True):
        first = first.removesuffix(spec.processor.placeholder)
        for layout in _layouts(model, images[digest]):
            for tile, markup in enumerate(layout.markup[:-1]):
                tokens += encode_marked(tokenizer, first + markup)
                start, end, first = len(tokens), len(tokens) + math.prod(layout.grid), ""
                tokens += [token] * (end - start)
                key = hashlib.blake2b(repr((digest, layout, tile)).encode(), digest_size=20, key=vision.stamp)
                delta = (placeholders[-1].position_delta if placeholders else 0) + max(layout.grid) - (end - start)
                placeholders.append(
                    Placeholder(
                        start,
                        end,
                        key=int.from_bytes(b"\1" + key.digest()),
                        image=images[digest],
                        layout=layout,
                        tile=tile,
                        with_markup=(start, end),
                        position_delta=delta if spec.has_mrope else 0,
                        has_mrope=spec.has_mrope,
                        is_whole=bool(spec.attention),
                    )
                )
            first = layout.markup[-1]
        first += following
    tokens += encode_marked(tokenizer, first)
    texts = {text for one in placeholders for text in one.layout.markup}
    markup_ids = {id_ for text in texts for id_ in encode_marked(tokenizer, text.strip())}
    return tokens, list(_with_markup(tokens, placeholders, markup_ids))


def moved(placeholders: list[Placeholder], count: int) -> list[Placeholder]:
    """For a prompt that has this many more tokens at its start."""
    return [
        one._replace(
            start=one.start + count,
            end=one.end + count,
            with_markup=(one.with_markup[0] + count, one.with_markup[1] + count),
        )
        for one in placeholders
    ]


def _vision(model: Checkpoint) -> VisionCheckpoint:
    if model.vision is None:
        raise ImageError(model.without_vision)
    return model.vision


def _layouts(model: Checkpoint, image: Image) -> list[Layout]:
    layouts = _vision(model).spec.processor.layouts(image.size, most := model.image_max_tokens)
    if most and (least := math.prod(layouts[0].grid) * (len(layouts[0].markup) - 1)) > most:
        notice_once(f"image_max_tokens is {most}, and {model.name} takes {least} for a picture at the least")
    return layouts


def _with_markup(tokens: list[int], placeholders: list[Placeholder], markup_ids: set[int]) -> Iterator[Placeholder]:
    for one in placeholders:
        start, end = one.start, one.end
        while start and tokens[start - 1] in markup_ids:
            start -= 1
        while end < len(tokens) and tokens[end] in markup_ids:
            end += 1
        yield one._replace(with_markup=(start, end))
