"""Tiny random Janus and ImageGPT models, against transformers in float64."""

import inspect
import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from forerun import SamplingParams
from forerun.image.generator import ImageGenerator

from support import tiny

TEMPLATE = "{% for m in messages %}user: {{ m.content[0].text }}{% endfor %} assistant:"
SPECIAL = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}


@pytest.fixture(scope="module")
def imagegpt(tmp_path_factory):
    model = tiny.imagegpt(folder := tmp_path_factory.mktemp("imagegpt"))
    return str(folder), model


@pytest.fixture(scope="module")
def janus(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 78, "projection_dim": 78}
    config = transformers.JanusConfig(
        text_config=tiny.SIZES | {"model_type": "llama", "vocab_size": 270, "initializer_range": 0.08},
        vision_config=sizes
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 20, "patch_size": 4, "num_image_tokens": 25},
        vq_config={
            "embed_dim": 8,
            "num_embeddings": 11,
            "latent_channels": 32,
            "base_channels": 32,
            "channel_multiplier": [1, 1],
            "num_res_blocks": 1,
            "projection_dim": 78,
            "image_token_embed_dim": 78,
        },
    )
    model = transformers.JanusForConditionalGeneration(config).double().eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "generation_" in name:
            weight.normal_(std=0.1)
    words = tiny.tokenizer()
    words = type(words)(tokenizer_object=words.backend_tokenizer, pad_token="<end>", extra_special_tokens=SPECIAL)
    settings = {"bos_token_id": 84, "pad_token_id": 256, "generation_kwargs": {"boi_token_id": words.boi_token_id}}
    model.generation_config.update(allow_custom_entries=True, **settings)
    model.save_pretrained(folder := tmp_path_factory.mktemp("janus"))
    pictures = transformers.JanusImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3)
    processor = transformers.JanusProcessor(pictures, words, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    return str(folder), model, processor


def generate(generator, **params):
    """The tokens of one picture, the logits that each was picked from, and the statistics."""
    rows = []
    generator.session.engine.listeners[:] = [
        lambda step: rows.extend(
            torch.tensor(one.logits[node + 1]) for one in step.advances for node in (-1, *one.path)
        )
    ]
    [seq] = generator.generate(SamplingParams(**params))
    return seq.tokens[seq.prompt_length :], torch.stack(rows).double(), seq.stats


@pytest.mark.parametrize("drafter", ["none", "jacobi"])
def test_imagegpt_draws_what_transformers_does(imagegpt, drafter):
    folder, model = imagegpt
    tokens, logits, stats = generate(
        ImageGenerator(folder, drafter=drafter, tree="chain:7", kv_dtype="float32"), temperature=0
    )
    theirs = model.generate(torch.tensor([[7]]), max_new_tokens=36, output_logits=True, return_dict_in_generate=True)
    assert tokens == theirs.sequences[0, 1:].tolist()
    torch.testing.assert_close(logits, torch.cat(theirs.logits).double(), atol=1e-4, rtol=1e-4)
    assert (stats.accepted > 0) == (drafter == "jacobi")


@pytest.mark.parametrize("drafter", ["none", "jacobi", "jacobi+suffix+lookahead"])
@pytest.mark.parametrize("guidance", [None, 2.5])
def test_janus_draws_what_transformers_does(janus, drafter, guidance):
    folder, model, processor = janus
    generator = ImageGenerator(folder, "a red cat", drafter, "rows:16", guidance=guidance, kv_dtype="float32")
    tokens, logits, stats = generate(generator, temperature=0)
    both = []
    hook = model.model.generation_head.register_forward_hook(lambda *call: both.append(call[2]))
    inputs = processor(text=["user: a red cat assistant:"], generation_mode="image", return_tensors="pt")
    # Some releases fail to make their own cache.
    inputs["cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"] = (
        transformers.DynamicCache()
    )
    theirs = model.generate(**inputs, generation_mode="image", do_sample=False, guidance_scale=guidance, max_length=99)
    hook.remove()
    guide = transformers.ClassifierFreeGuidanceLogitsProcessor(guidance or 5)
    assert tokens == theirs[0].tolist()
    torch.testing.assert_close(logits, torch.cat([guide(theirs, one) for one in both]), atol=1e-3, rtol=1e-3)
    assert (stats.accepted > 0) == (drafter != "none")
    ours = generator.checkpoint.pixels(theirs[0])
    torch.testing.assert_close(ours.double(), model.decode_image_tokens(theirs)[0] / 2 + 0.5, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("init", ["left", "above", "random"])
@pytest.mark.parametrize("family", ["imagegpt", "janus"])
@pytest.mark.usefixtures("machine")
def test_a_seed_gives_the_same_pictures_with_and_without_speculation(request, family, init):
    folder, prompt = request.getfixturevalue(family)[0], "a cat" if family == "janus" else None
    params = SamplingParams(temperature=1, top_k=6, seed=3, n=3)
    plain = ImageGenerator(folder, prompt, "none").generate(params)
    for tree in ("chain:15", "auto"):
        seqs = ImageGenerator(folder, prompt, "jacobi", tree, drafter_options={"jacobi": {"init": init}}).generate(
            params
        )
        assert [seq.tokens for seq in seqs] == [seq.tokens for seq in plain]
        assert all(seq.stats.tokens_per_pass > 1.2 for seq in seqs)
    assert len({tuple(seq.tokens) for seq in plain}) == 3


@pytest.mark.parametrize(("init", "steps_back"), [("left", 1), ("above", 6)])
def test_a_new_slot_copies_its_neighbour(imagegpt, init, steps_back):
    generator, checked = ImageGenerator(imagegpt[0], tree="chain:1", drafter_options={"jacobi": {"init": init}}), []
    generator.session.engine.listeners.append(lambda step: checked.extend(step.advances))
    [seq] = generator.generate(SamplingParams(temperature=1, seed=1))
    # After an accepted guess, no pass has reached the next slot.
    fresh = [after for before, after in itertools.pairwise(checked) if before.path and after.draft]
    fresh = [one for one in fresh if one.start >= 6 and one.start % 6]
    assert fresh
    assert all(one.draft.tokens[0] == seq.tokens[one.start + 1 - steps_back] for one in fresh)


def test_the_command_writes_the_palettes_colours(forerun, imagegpt, tmp_path):
    flags = (
        "--model",
        imagegpt[0],
        "--out",
        tmp_path / "a.png",
        "--seed",
        1,
        "--verify",
        "rejection",
        "--tree",
        "chain:8",
    )
    status, out, err = forerun("image", *flags, "--n", 2, "--scale", 3, "--json")
    pictures, pixels = json.loads(out)["pictures"], np.array(Image.open(tmp_path / "a.png"))
    palette = np.array(json.loads(Path(imagegpt[0], "preprocessor_config.json").read_text())["clusters"])
    assert (status, pixels.shape) == (0, (18, 36, 3))
    assert "72 tokens" in err
    assert pictures[1]["stats"]["accepted"] > 0
    assert np.array_equal(pixels[::3, 18::3].reshape(36, 3), np.rint((palette[pictures[1]["token_ids"]] + 1) * 127.5))


def test_the_command_draws_with_janus(forerun, janus, tmp_path):
    assert forerun("image", "--model", janus[0], "--out", tmp_path / "a.png", "a cat")[:2] == (
        0,
        f"{tmp_path / 'a.png'}\n",
    )
    assert Image.open(tmp_path / "a.png").size == (10, 10)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("imagegpt", ["a cat"], "takes no prompt"),
        ("imagegpt", ["--guidance", 3], "--guidance has no effect"),
        ("imagegpt", ["--out", "a.jpg"], "must name a .png"),
        ("imagegpt", ["--drafter", "eagle:x"], "is for text"),
        ("imagegpt", ["--drafter", "lookahead"], "lookahead needs trees"),
        ("janus", [], "needs a prompt"),
        ("janus", ["cat " * 200], "has room for 487"),
        ("janus", ["cat", "--guidance", 0.5], "guidance must be"),
        ("target", [], "pictures need imagegpt or janus"),
    ],
)
def test_refusals(forerun, request, tmp_path, family, arguments, message):
    model = request.getfixturevalue(family)
    status, _, err = forerun(
        "image", "--model", model if family == "target" else model[0], "--out", tmp_path / "a.png", *arguments
    )
    assert status == 1
    assert message in err
    assert not (tmp_path / "a.png").exists()


def test_the_example_trains_a_model_that_draws(tmp_path):
    runpy.run_path(Path(__file__).parents[2] / "examples/digits.py")["train"](tmp_path, 20)
    assert generate(ImageGenerator(str(tmp_path), tree="chain:15"), temperature=1, seed=0)[2].tokens_per_pass > 1.5
