"""Files as people have them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms, ImageOps, PngImagePlugin

from forerun import LLM, SamplingParams
from forerun.errors import ImageError
from forerun.loader import open_checkpoint
from forerun.vision import images
from forerun.vision.images import Image

from support import vision
from support.vision import asking, encoded, picture

SMOOTH = picture(5, 4).resize((64, 48), PIL.Image.BICUBIC)
GREY = SMOOTH.convert("L")


def seen(source):
    (image := Image(source)).check()
    bitmap = image.decode()
    assert (bitmap.mode, bitmap.size) == ("RGB", image.size)
    return np.asarray(bitmap).astype(int)


def assert_looks_like(source, bitmap, error=0):
    assert abs(seen(source) - np.asarray(bitmap.convert("RGB"))).mean() <= error


@pytest.mark.parametrize(
    ("data", "bitmap", "error"),
    [
        (encoded(SMOOTH), SMOOTH, 0),
        (encoded(SMOOTH, "JPEG", quality=95), SMOOTH, 3),
        (encoded(SMOOTH, "JPEG", quality=95, progressive=True) + b"a video, as phones append", SMOOTH, 3),
        (encoded(SMOOTH, "MPO", quality=95, save_all=True, append_images=[GREY.convert("RGB")]), SMOOTH, 3),
        (encoded(SMOOTH, "WEBP", lossless=True), SMOOTH, 0),
        (encoded(SMOOTH, "GIF", save_all=True, append_images=[GREY]), SMOOTH, 5),
        (encoded(SMOOTH.convert("CMYK"), "JPEG", quality=95), SMOOTH, 3),
        (encoded(GREY), GREY, 0),
        (encoded(GREY.convert("1")), GREY.convert("1"), 0),
        (encoded(PIL.Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
        (encoded(SMOOTH, icc_profile=b"damaged"), SMOOTH, 0),
        (encoded(SMOOTH, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()), SMOOTH, 0),
        (encoded(SMOOTH, exif=b"Exif\0\0damaged"), SMOOTH, 0),
    ],
    ids=range(13),
)
def test_a_file_looks_as_it_did(data, bitmap, error):
    assert_looks_like(data, bitmap, error)
    assert_looks_like(PIL.Image.open(io.BytesIO(data)), bitmap, error)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_rotated_photo_is_upright(kind):
    for orientation in range(1, 9):
        (tags := PIL.Image.Exif())[0x0112] = orientation
        data = encoded(SMOOTH, kind, exif=tags)
        upright = ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        assert_looks_like(data, upright)
        assert_looks_like(PIL.Image.open(io.BytesIO(data)), upright)


def test_a_colour_profile_is_applied():
    """In this one, red and blue have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert_looks_like(encoded(SMOOTH, icc_profile=profile), PIL.Image.merge("RGB", SMOOTH.split()[::-1]), 1)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_ink_on_nothing_shows(mode, kind, ink, paper):
    bitmap = PIL.Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    bitmap.putpixel((1, 2), (ink, ink, ink, 255))
    pixels = seen(encoded(bitmap.convert(mode), kind, lossless=True))
    assert (pixels[2, 1].tolist(), pixels[5, 5].tolist()) == ([ink] * 3, [paper] * 3)


def test_light_ink_shows_beside_a_faint_dark_speck():
    bitmap = PIL.Image.new("RGBA", (8, 8))
    bitmap.putpixel((1, 2), (220, 220, 220, 255))
    bitmap.putpixel((3, 3), (0, 0, 0, 1))
    assert seen(encoded(bitmap))[5, 5].tolist() == [0] * 3


def test_bytes_in_32_bits_stay_bytes():
    assert_looks_like(GREY.convert("I"), GREY)


def test_a_long_packed_note_is_passed_over():
    (notes := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    notes.add_text("Comment", "more " * 300_000, zip=True)
    assert_looks_like(encoded(SMOOTH, pnginfo=notes), SMOOTH)


def test_a_bitmap_may_change_after_it_was_given():
    bitmap = SMOOTH.copy()
    image = Image(bitmap)
    bitmap.paste("red", (0, 0, 9, 9))
    assert image.decode().tobytes() == SMOOTH.tobytes()
    assert (
        len({image.digest, Image(bitmap).digest, Image(PIL.Image.frombytes("RGB", (48, 64), SMOOTH.tobytes())).digest})
        == 3
    )


def claiming(width, height, kind):
    data = bytearray(encoded(SMOOTH, kind))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif kind == "GIF":
        struct.pack_into("<HH", data, 6, width, height)
    else:
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<svg/>", "is not JPEG, PNG, WebP or GIF"),
        (encoded(SMOOTH, "TIFF"), "is not JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "is HEIC"),
        (encoded(SMOOTH)[:20], "damaged"),
        (claiming(9000, 9000, "PNG"), "9000 by 9000 pixels"),
        (claiming(60000, 60000, "GIF"), "60000 by 60000 pixels"),
        (claiming(17000, 17000, "JPEG"), "17000 by 17000 pixels"),
        (claiming(40_000_000, 2, "PNG"), "along a side"),
        (b"\0\0\0\x18ftypisom" + bytes(20), "picture is not JPEG"),
    ],
    ids=range(10),
)
def test_a_file_is_refused_by_its_header(data, cause, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ImageError, match=cause):
        Image(data)


def test_the_limits_are_above_a_phones_photos(monkeypatch):
    assert Image(claiming(16320, 12240, "JPEG")).size == (8160, 6120)
    assert Image(claiming(8160, 6120, "PNG")).size == (8160, 6120)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    assert_looks_like(encoded(SMOOTH, "JPEG", quality=95), SMOOTH.reduce(2), 3)
    with pytest.raises(ImageError, match="limit of 64 MB"):
        Image(bytes(images.MAX_IMAGE_BYTES + 1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_never_reaches_the_engine(kind):
    llm, data = LLM(vision.saved("qwen3_vl")), encoded(picture(200, 200), kind)
    with pytest.raises(ImageError, match="a picture in message 1 is damaged or cut short"):
        llm.session.chat_requests([asking(data[: len(data) * 3 // 4])], None)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4-e2b"])
@pytest.mark.parametrize("size", [(1, 1), (1, 30000), (30000, 1), (300, 9000)])
def test_any_shape_is_taken(name, size):
    llm = LLM(vision.saved(name), image_max_tokens=70)
    [state] = llm.session.chat_requests([asking(picture(*size))], SamplingParams(max_tokens=1))
    assert llm.session.complete([state])[0].token_ids
    assert all(one.end - one.start <= 70 for one in state.seq.images)


def test_a_long_screenshot_is_shown_a_screen_at_a_time():
    processor = open_checkpoint(vision.saved("gemma4-e2b")).vision.spec.processor
    assert [one.rows for one in processor.layouts((1290, 2796), None)] == [None]
    assert [one.rows for one in processor.layouts((1000, 6000), None)] == [(0, 2060), (1970, 4030), (3940, 6000)]
    page = PIL.Image.new("RGB", (1000, 6000), "white")
    page.paste("black", (0, 3000, 1000, 6000))
    screens = [processor.tiles(Image(page), one)[0] for one in processor.layouts(page.size, None)]
    assert [round(screen.mean() / 255, 1) for screen in screens] == [1, 0.5, 0]
