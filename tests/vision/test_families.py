"""Pixels, token ids and logits against transformers."""

import numpy as np
import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.loader import open_checkpoint
from forerun.vision.images import Image

from support import vision
from support.oracles import IS_OLDEST
from support.vision import FAMILIES, asking, picture

SEVERAL = [
    *asking("First ", picture(37, 91, 1), " and then", picture(200, 33, 2), picture(5, 7, 3)),
    {"role": "assistant", "content": "I see."},
    *asking(picture(64, 64, 4), " What now? "),
]
SIZES = [(61, 45), (1, 1), (3, 200), (199, 1), (32, 32), (33, 32), (640, 481), (81, 80), (1000, 37)]


# The default's integers round a few hundred times as coarsely as floats, and the random Qwen3.5 magnifies both.
@pytest.mark.parametrize(("quantize", "rounding"), [("none", 1e-3), (None, 0.1)], ids=["floats", "default"])
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_logits_are_those_of_transformers(name, quantize, rounding):
    folder = vision.saved(name)
    llm, model = LLM(folder, quantize=quantize, kv_dtype="float32"), vision.reference(folder)
    for conversation in (asking(picture(), "Why?"), SEVERAL):
        given = vision.inputs(name, conversation)
        [ours] = llm.chat(conversation, SamplingParams(max_tokens=12, ignore_eos=True, logprobs=20))
        assert ours.prompt_token_ids == given["input_ids"][0].tolist()
        expected = vision.logits_after(model, given, ours.token_ids[:-1]).log_softmax(1)
        assert ours.token_ids == expected.argmax(1).tolist()
        for top, row in zip(ours.top_logprobs, expected, strict=True):
            torch.testing.assert_close(torch.tensor(list(top.values())), row[list(top)], rtol=0, atol=rounding)


@pytest.mark.skipif(IS_OLDEST, reason="this transformers takes a side of 1 or 3 pixels for the colours")
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4-e2b"])
def test_pixels_are_those_of_transformers(name):
    spec = open_checkpoint(vision.saved(name)).vision.spec
    for size in SIZES:
        bitmap = picture(*size)
        theirs = vision.image_processor(name)([bitmap], input_data_format="channels_first")
        [layout] = spec.processor.layouts(size, None)
        ours = spec.processor.values()[np.array(spec.processor.tiles(Image(bitmap), layout)), range(3)]
        expected, (_, height, width, _) = np.array(theirs["pixel_values"]), ours.shape
        if name == "qwen3_vl":
            expected = expected.reshape(height // 8, width // 8, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
            expected = expected.transpose(0, 2, 5, 1, 3, 6, 4)
        elif name == "gemma4-e2b":
            expected = 2 * (expected[0, : height * width // 16] - 0.5).reshape(-1, width // 4, 4, 4, 3).swapaxes(1, 2)
        else:
            expected = np.moveaxis(expected, -3, -1)
        assert np.array_equal(ours.ravel(), expected.ravel()), size
