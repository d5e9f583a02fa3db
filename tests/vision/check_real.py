"""SmolVLM with its real weights: `make test-large`."""

import PIL.Image
import pytest
import torch
from PIL import ImageDraw, ImageFont
from sklearn.datasets import load_sample_image
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from forerun import LLM, SamplingParams

from support import vision
from support.hub import downloaded
from support.scripted import results
from support.vision import asking, encoded

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = PIL.Image.fromarray(load_sample_image("china.jpg"))
SHORT = SamplingParams(max_tokens=16, temperature=0)


@pytest.fixture(scope="module")
def llm():
    return LLM(downloaded(NAME), image_max_tokens=320)


def test_it_writes_transformers_text_and_a_text_model_drafts_it(smollm2):
    chat, params = (
        asking(PHOTO, "Describe this picture in detail."),
        SamplingParams(max_tokens=64, temperature=0, logprobs=0),
    )
    llm = LLM(downloaded(NAME), quantize="none", kv_dtype="float32")
    [ours] = llm.chat(chat, params)
    words, pixels = AutoTokenizer.from_pretrained(NAME), Idefics3ImageProcessorPil.from_pretrained(NAME)
    text = words.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    given = Idefics3Processor(pixels, words, image_seq_len=64)(text=text, images=[PHOTO], return_tensors="pt")
    assert ours.prompt_token_ids == given["input_ids"][0].tolist()
    given.pop("attention_mask")
    best = vision.logits_after(vision.reference(NAME), dict(given), ours.token_ids[:-1]).log_softmax(1).max(1)
    assert ours.token_ids == best.indices.tolist()
    torch.testing.assert_close(torch.tensor(ours.token_logprobs), best.values, rtol=0, atol=2e-3)

    drafted = llm.with_drafter(f"model:{smollm2}", "chain:1").chat(chat, params)
    assert results(drafted) == results([ours])
    print(f"SmolLM2-135M guessed {drafted[0].stats.accepted} of {drafted[0].stats.drafted} tokens")
    assert drafted[0].stats.accepted >= 0.4 * drafted[0].stats.drafted


def sign(mode="RGB", size=(600, 300), paper="white", ink="black", top=90, font=110):
    bitmap = PIL.Image.new(mode, size, paper)
    ImageDraw.Draw(bitmap).text((60, top), "LEMON", ink, ImageFont.load_default(font))
    return bitmap


def rotated():
    (tags := PIL.Image.Exif())[0x0112] = 5  # mirrored too, so that it cannot be read as it is stored
    return encoded(sign().transpose(PIL.Image.TRANSPOSE), "JPEG", exif=tags)


@pytest.mark.parametrize(
    "data",
    [
        rotated(),
        encoded(sign("RGBA", paper=(0, 0, 0, 0))),
        encoded(sign("RGBA", paper=(255, 255, 255, 0), ink="white")),
        encoded(sign().convert("CMYK"), "JPEG"),
        encoded(sign("I", paper=60000, ink=9000).convert("I;16")),
        encoded(sign(size=(1000, 8000), top=5000, font=44)),
    ],
    ids=["rotated", "transparent", "white on nothing", "CMYK", "16 bits", "long"],
)
def test_it_reads_a_word_in_a_file_as_people_have_it(llm, data):
    assert "lemon" in llm.chat(asking(data, "What word is written here?"), SHORT)[0].text.lower()
