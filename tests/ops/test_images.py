"""The operators that pictures need."""

import math

import pytest
import torch
from torch.nn import functional

from forerun.ops import ImageAttention, ImageRows, KVShape, Span

from support.operators import apply, flat, randn, same_bits


@pytest.fixture
def host(backend):
    if "cuda" in backend.name:
        pytest.skip("a GPU reads no pictures")
    return backend


def test_the_exact_gelu_over_the_whole_range(host):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -100, 100, 1e30])])[None]
    got = apply(host, lambda p, out: p.activate(x, "gelu", out), x.shape[1], flat(1))
    torch.testing.assert_close(got, functional.gelu(x.double()).float(), rtol=1e-6, atol=2e-6)


def test_clamp(host):
    x = randn(3, 37)
    for low, high in ((-0.5, 0.25), (-math.inf, math.inf)):
        got = apply(host, lambda p, out, bounds=(low, high): p.clamp(x, *bounds, out), 37, flat(3))
        assert torch.equal(got, x.clamp(low, high))


def test_a_pictures_rows_replace_embeddings_and_add_to_later_states(host):
    x, first, second = randn(9, 5), randn(2, 10, seed=1), randn(3, 5, seed=2)
    spans = [Span([0] * 4, 7, [0], outputs=2, images=[ImageRows(8, first.numpy())])]
    spans.append(Span([0] * 5, 0, [0], outputs=3, images=[ImageRows(0, second.numpy())]))
    expected, got, program = x.clone(), x.clone(), host.program()
    expected[1:3], expected[4:7] = first[:, :5], second
    program.embed_images(got)
    program.select_outputs(got, kept := torch.zeros(5, 5))
    for part in (1, 2):
        program.embed_images(kept, part)
    program.run(spans)
    assert torch.equal(got, expected)
    expected[1:3] += first[:, 5:]
    assert torch.equal(kept, expected[[2, 3, 6, 7, 8]])


def test_each_frequency_takes_its_axis_and_later_rows_the_delta(host):
    frequencies, span = torch.rand(4), Span([0] * 4, 20, [0], [-1], position_delta=-9, positions=[3, 4, 5, 3, 6, 7])
    got = apply(host, lambda p, out: p.rotations(frequencies, 1.0, out, 0, [0, 1, 2, 1]), 8, [span])
    angles = torch.tensor([[3, 4, 5, 4], [3, 6, 7, 6], [13] * 4, [14] * 4]) * frequencies
    torch.testing.assert_close(got, torch.cat([angles.cos(), angles.sin()], 1))


def attended(backend, dtype, qkv, window, attention, cuts):
    """Slots 20 to 330 are a picture. A pass starts at each of the `cuts`."""
    store, outputs = backend.kv_store(KVShape(1, 1, 18, backend.kv_format(dtype)), 11), []
    for start in cuts:
        images = [ImageRows(max(start, 20), randn(330 - max(start, 20), 1).numpy(), attention)]
        span = Span([0] * (len(qkv) - start), start, range(11), images=images)
        outputs.append(
            apply(backend, lambda p, out, at=start: p.attention(qkv[at:], store, 0, 0.2, out, window), 36, [span])
        )
    return outputs


@pytest.mark.parametrize("window", [0, 7, 300])
@pytest.mark.parametrize("attention", ImageAttention)
def test_a_picture_sees_all_of_itself_where_it_should(host, attention, window):
    qkv, slots = randn(340, 72), torch.arange(340)
    is_within = (slots >= 20) & (slots < 330) & (attention >= (1 if window else 2))
    seen = ((slots <= slots[:, None]) | (is_within & is_within[:, None])) & (slots > slots[:, None] - (window or 340))
    queries, keys, values = qkv.view(340, 4, 18).transpose(0, 1).split([2, 1, 1])
    expected = (
        functional.scaled_dot_product_attention(queries, keys, values, seen, scale=0.2).transpose(0, 1).flatten(1)
    )
    for dtype in ("float32", "auto"):
        torch.testing.assert_close(attended(host, dtype, qkv, window, attention, [0])[0], expected, rtol=0, atol=3e-3)


@pytest.mark.parametrize("dtype", ["auto", "float32", "int8"])
@pytest.mark.parametrize("window", [0, 7, 300])
def test_a_pass_may_start_within_a_picture(native, dtype, window):
    whole, *parts = attended(native, dtype, randn(340, 72), window, ImageAttention.WHOLE_IN_ALL_LAYERS, [0, 33, 329])
    assert all(same_bits(part, whole[-len(part) :]) for part in parts)


@pytest.mark.parametrize(
    "fields",
    [
        {"images": [ImageRows(3, randn(2, 4).numpy())]},
        {"images": [ImageRows(7, randn(2, 4).numpy())]},
        {"images": [ImageRows(4, randn(2, 4).numpy())] * 2},
        {"images": [ImageRows(4, randn(2, 3).numpy())]},
        {"images": [ImageRows(6, randn(2, 4).numpy())], "parents": [-1]},
        {"positions": [1, 2]},
        {"positions": [1] * 15},
    ],
)
def test_rows_that_do_not_fit_are_refused(native, fields):
    with pytest.raises(ValueError, match=r"picture|positions"):
        apply(native, lambda p, out: p.embed_images(out), 4, [Span([0] * 4, 4, [0], **fields)])
