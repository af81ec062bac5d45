"""A picture in any form, decoded when it is first needed and then kept."""

from __future__ import annotations

import io
import math
import threading
from typing import Any

import numpy as np

from edgefuse.errors import import_extra
from edgefuse.limits import MAX_PICTURE_PIXELS
from edgefuse.media.files import read_bytes, why_unknown
from edgefuse.media.needs import Needs

# Pillow knows more, but hands some (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION = 0x0112  # the EXIF tag; from 5 on, the picture is stored on its side


class Picture:
    """A path, encoded bytes, a PIL image, or an array (height, width[, 1, 3 or 4]) in RGB order.

    With `needs`, a JPEG is decoded at the smallest of its built-in scales (1/2, 1/4, 1/8) that is
    enough for them. If it is cut from a larger picture, `origin` is its x and y there.
    """

    _size: tuple[int, int]  # known once it is loaded

    def __init__(
        self, source: Any, needs: Needs | None = None, origin: tuple[int, int] = (0, 0)
    ) -> None:
        self.source = source
        self._needs = needs
        self.origin = origin
        self._lock = threading.Lock()  # models may run on threads of their own
        self._pixels: np.ndarray | None = None

    @property
    def pixels(self) -> np.ndarray:
        """Return (height, width, 1, 3 or 4): uint8, or for deeper pictures uint16 or float32."""
        return self.load()

    def load(self) -> np.ndarray:
        """Decode it, if that is not yet done, and return its `pixels`."""
        with self._lock:
            if self._pixels is None:
                if isinstance(self.source, np.ndarray):
                    self._pixels = _checked(self.source)
                    self._size = self._pixels.shape[:2]
                else:
                    image, self._size = open_image(self.source, self._needs)
                    self._pixels = _pixels_of(image)
            return self._pixels

    @property
    def size(self) -> tuple[int, int]:
        """Return its own height and width, at whatever scale it was decoded."""
        self.load()
        return self._size


def is_pil_image(reading: Any) -> bool:
    return hasattr(reading, "getbands")


def open_image(source: Any, needs: Needs | None = None) -> tuple[Any, tuple[int, int]]:
    """Return a loaded PIL image, upright, and its height and width at full scale."""
    pillow = import_extra("PIL.Image", "media")
    is_open = is_pil_image(source)
    data = b"" if is_open else read_bytes(source)
    try:
        image = source if is_open else pillow.open(io.BytesIO(data), formats=_FORMATS)
        width, height = image.size
        _check_pixels(height, width)
        orientation = image.getexif().get(_ORIENTATION, 1)
        size = (width, height) if orientation in (5, 6, 7, 8) else (height, width)
        if needs and not is_open:
            scale = needs.scale(*size)
            image.draft(None, (math.ceil(width * scale), math.ceil(height * scale)))
        is_reduced = image.size != (width, height)
        image.load()
        if orientation != 1:
            image = import_extra("PIL.ImageOps", "media").exif_transpose(image)
    except pillow.UnidentifiedImageError:
        raise ValueError(why_unknown(data)) from None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise ValueError(f"it is over the limit of {MAX_PICTURE_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(str(error) or "it is damaged") from error
    return image, size if is_reduced else image.size[::-1]  # Pillow turns a TIFF by itself


def _pixels_of(image: Any) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # depth and thermal pictures: 8 bits would clip them
        return _checked(np.asarray(image), is_deep=True)
    has_alpha = image.mode in ("RGBA", "RGBa", "LA", "La", "PA") or "transparency" in image.info
    mode = "RGBA" if has_alpha else "L" if image.mode in ("1", "L") else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _checked(array: np.ndarray, is_deep: bool = False) -> np.ndarray:
    pixels = array[0] if array.ndim == 4 and len(array) == 1 else array
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4) and len(pixels) in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.dtype.kind not in "iuf":
        raise ValueError(f"{array.dtype} {array.shape} is not (height, width, 3) pixels")
    _check_pixels(*pixels.shape[:2])
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() < 1 << 16:
        # Lists, as from JSON, have no type of their own.
        is_8_bit = not is_deep and pixels.itemsize > 2 and pixels.max() < 256
        return pixels.astype(np.uint8 if is_8_bit else np.uint16, copy=False)
    with np.errstate(over="ignore"):
        return pixels.astype(np.float32, copy=False)


def _check_pixels(height: int, width: int) -> None:
    n_pixels = height * width
    if not n_pixels:
        raise ValueError("it has no pixels")
    if n_pixels > MAX_PICTURE_PIXELS:
        raise ValueError(
            f"at {width} by {height} it is over the limit of {MAX_PICTURE_PIXELS:,} pixels"
        )
