"""Reads a picture as a person would see it. Pillow is imported with the first one."""

import hashlib
import importlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from forerun.errors import ImageError, one_line
from forerun.utils import forks

if TYPE_CHECKING:
    from PIL.Image import Image as Bitmap

MAX_IMAGE_BYTES = 64_000_000
MAX_JPEG_PIXELS = 256_000_000  # phones have up to 200 million
MAX_PIXELS = 80_000_000  # that are ever in memory. A larger JPEG is decoded at half its size
MAX_SIDE = 200_000  # resizing takes memory for each column and row

_FORMATS = ("Jpeg", "Png", "WebP", "Gif")
_ORIENTATION = 0x0112
_TRANSPOSES = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from EXIF's orientation to Pillow's `Transpose`
_LIGHT = 200  # a shade that hardly shows on white
_HEIF_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avi")

_decoding = forks.Guard()  # one at a time, which bounds the memory


class Image:
    """A file is only decoded when its pixels are needed, which they are not if the model has seen it before."""

    def __init__(self, source: "bytes | Bitmap", name: str = "the picture") -> None:
        self.name = name
        if isinstance(source, bytes):
            check_bytes(len(source), name)
        self._source = source
        with self._errors():
            bitmap = self._open()
            self._transpose, (width, height) = _transpose_of(bitmap), bitmap.size
            if not 0 < width * height <= MAX_PIXELS or max(width, height) > MAX_SIDE:
                raise self._too_large(bitmap) if width * height else ImageError(f"{name} is empty")
            self.size = (height, width) if self._transpose in (2, 4, 5, 6) else (width, height)
            if not isinstance(source, bytes):  # its owner may change it
                self._source, self._transpose = self.decode().copy(), None
                self._source.info.clear()
        data = self._source if isinstance(self._source, bytes) else f"{self.size}".encode() + self._source.tobytes()
        self.digest = hashlib.sha256(data).hexdigest()

    def check(self) -> None:
        """That the whole file can be decoded."""
        if isinstance(self._source, bytes):
            with _decoding.lock, self._errors():
                self._open().verify()
                self._open(is_rough=True).load()

    def decode(self) -> "Bitmap":
        """Upright and in RGB. Of an animation, the first frame."""
        with _decoding.lock, self._errors():
            bitmap = _as_rgb(self._open())
            return bitmap if self._transpose is None else bitmap.transpose(self._transpose)

    def _open(self, is_rough: bool = False) -> Any:
        if not isinstance(data := self._source, bytes):
            return data
        import PIL.Image

        # Not `PIL.Image.open`, whose limit on pixels is below a phone's, and belongs to the whole process.
        for name in _FORMATS:
            importlib.import_module(f"PIL.{name}ImagePlugin")
            factory, accepts = PIL.Image.OPEN[name.upper()]
            if accepts and accepts(data[:16]) is True:
                bitmap = factory(io.BytesIO(_without_packed_text(data) if name == "Png" else data), "")
                if (pixels := bitmap.width * bitmap.height) > MAX_JPEG_PIXELS:
                    raise self._too_large(bitmap)
                if is_rough or pixels > MAX_PIXELS:  # only JPEG heeds this
                    shrink = 8 if is_rough else 2
                    bitmap.draft(None, (max(bitmap.width // shrink, 1), max(bitmap.height // shrink, 1)))
                return bitmap
        is_heif = data[4:8] == b"ftyp" and data[8:11] in _HEIF_BRANDS
        kind = "is empty, and " if not data else "is HEIC or AVIF, and " if is_heif else ""
        raise ImageError(f"{self.name} {kind}is not JPEG, PNG, WebP or GIF; save it as one of those")

    def _too_large(self, bitmap: "Bitmap") -> ImageError:
        return ImageError(
            f"{self.name} has {bitmap.width} by {bitmap.height} pixels, and the limit is {MAX_PIXELS // 10**6} "
            f"million, or {MAX_JPEG_PIXELS // 10**6} million in a JPEG file, and {MAX_SIDE:,} along a side; "
            "make it smaller"
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (ImageError, MemoryError):
            raise
        except Exception as error:  # each of Pillow's decoders has its own
            raise ImageError(f"{self.name} is damaged or cut short ({one_line(error)}); save it again") from error


def check_bytes(count: int, name: str) -> None:
    if count > MAX_IMAGE_BYTES:
        raise ImageError(f"{name} is over the limit of {MAX_IMAGE_BYTES // 10**6} MB; make it smaller")


def _without_packed_text(png: bytes) -> bytes:
    """Pillow refuses a file for a note that unpacks to over a megabyte, as an editor's history may."""
    if b"zTXt" not in png and b"iTXt" not in png:
        return png
    kept, at = bytearray(png[:8]), 8
    while chunk := png[at : (at := at + 12 + int.from_bytes(png[at : at + 4]))]:
        if not (chunk[4:8] == b"zTXt" or (chunk[4:8] == b"iTXt" and chunk[8:].partition(b"\0")[2][:1] == b"\1")):
            kept += chunk
    return bytes(kept)


def _transpose_of(bitmap: "Bitmap") -> Any:
    from PIL.Image import Image as Bitmap

    with suppress(Exception):  # viewers show a picture whose tags are damaged
        return _TRANSPOSES.get(Bitmap.getexif(bitmap).get(_ORIENTATION, 1))  # PNG's own method would decode it
    return None


def _as_rgb(bitmap: "Bitmap") -> "Bitmap":
    import numpy as np
    import PIL.Image

    profile, alpha = bitmap.info.get("icc_profile"), None
    if bitmap.mode.startswith("I"):  # 16 bits, which `convert` would clip
        values = np.asarray(bitmap)
        if (clear := bitmap.info.get("transparency")) is not None:
            alpha = PIL.Image.fromarray((values != clear) * np.uint8(255))
        shift = 8 if bitmap.mode != "I" or values.max() > 255 else 0
        bitmap = PIL.Image.fromarray((values.clip(0, 65535) >> shift).astype(np.uint8))
    elif bitmap.has_transparency_data:
        is_grey = bitmap.mode in ("L", "LA")
        alpha = (bitmap := bitmap.convert("RGBA")).getchannel("A")
        bitmap = bitmap.convert("L") if is_grey else bitmap
    bitmap = _in_srgb(bitmap, profile)
    if alpha is None:
        return bitmap
    # On white, unless next to nothing would show there.
    is_dark = bitmap.convert("L").point(lambda shade: 255 * (shade < _LIGHT))
    dark_ink, ink = (np.dot(alpha.histogram(mask), np.arange(256)) for mask in (is_dark, None))
    colour = "black" if dark_ink < ink / 20 else "white"
    bitmap.putalpha(alpha)
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", bitmap.size, colour), bitmap).convert("RGB")


def _in_srgb(bitmap: "Bitmap", profile: bytes | None) -> "Bitmap":
    bitmap.load()
    if bitmap.mode not in ("RGB", "CMYK", "L"):
        bitmap = bitmap.convert("RGB")
    if profile:
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError, OSError):  # viewers pass over a profile that does not fit
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(own):
                bitmap = (
                    ImageCms.profileToProfile(bitmap, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or bitmap
                )
    return bitmap if bitmap.mode == "RGB" else bitmap.convert("RGB")
