"""Fitting a picture to a model's input, and a model's boxes back to the picture."""

from __future__ import annotations

import numpy as np

from edgefuse.errors import import_extra
from edgefuse.limits import MAX_PICTURE_PIXELS
from edgefuse.media.needs import Canvas
from edgefuse.media.picture import open_image

Region = tuple[float, float, float, float]  # x1, y1, x2, y2, from 0 to 1 across the picture
WHOLE: Region = (0.0, 0.0, 1.0, 1.0)

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LETTERBOX_GREY = 114


def fit_to(
    pixels: np.ndarray, canvas: Canvas, region: Region = WHOLE, stride: int | None = None
) -> tuple[np.ndarray, Region]:
    """Return a region of the pixels as (height, width, channels), and the region that it shows.

    That is larger than the one asked for if it is letterboxed, and smaller if it is cropped.
    With a `stride`, a letterbox pads only to a multiple of it, as in Ultralytics' own code.
    """
    if (canvas.resample or canvas.crop_share) and canvas.resize != "letterbox":
        return _fit_with_pillow(pixels, canvas, region)
    full_height, full_width, n_channels = pixels.shape
    left, right = _span(region[0], region[2], full_width)
    top, bottom = _span(region[1], region[3], full_height)
    part_height, part_width = bottom - top, right - left
    height, width = canvas.height or part_height, canvas.width or part_width
    scales = width / part_width, height / part_height
    inner_height, inner_width = height, width
    if canvas.resize == "crop":
        left, right = _centred(left, right, width / max(scales))
        top, bottom = _centred(top, bottom, height / max(scales))
    elif canvas.resize == "letterbox":
        inner_width = max(1, round(part_width * min(scales)))
        inner_height = max(1, round(part_height * min(scales)))
        if stride:
            height = inner_height + (height - inner_height) % stride
            width = inner_width + (width - inner_width) % stride

    part = pixels[top:bottom, left:right]
    fitted = _resized(part, inner_height, inner_width)
    if n_channels == 4 and canvas.channels < 4:
        is_opaque = fitted[..., 3].min() == 255
        fitted = fitted[..., :3] if is_opaque else _on_white(part, inner_height, inner_width)
    fitted = _in_channels(_at_depth(fitted, canvas.bits), canvas)
    bar_left, bar_top = (width - inner_width) // 2, (height - inner_height) // 2
    if (inner_height, inner_width) != (height, width):
        grey = _LETTERBOX_GREY if canvas.fill is None else canvas.fill
        inner = fitted
        fitted = np.full(
            (height, width, canvas.channels), grey * (inner.itemsize == 1), inner.dtype
        )
        fitted[bar_top : bar_top + inner_height, bar_left : bar_left + inner_width] = inner
    step_x, step_y = (right - left) / inner_width, (bottom - top) / inner_height
    x, y = left - bar_left * step_x, top - bar_top * step_y
    return fitted, (
        x / full_width,
        y / full_height,
        (x + width * step_x) / full_width,
        (y + height * step_y) / full_height,
    )


def _fit_with_pillow(
    pixels: np.ndarray, canvas: Canvas, region: Region
) -> tuple[np.ndarray, Region]:
    """Resize and then cut out the middle, giving the same pixels as transformers."""
    pillow = import_extra("PIL.Image", "media")
    whole = canvas._replace(height=None, width=None, resample=None, crop_share=None)
    pixels, shown = fit_to(pixels, whole, region)
    height, width, _ = pixels.shape
    given = np.array([width, height])
    size = np.array([canvas.width or width, canvas.height or height])
    resized = (size / (canvas.crop_share or 1) + 1e-6).astype(int)
    if canvas.resize == "crop":
        resized = np.maximum(resized, resized[::-1] * given // given[::-1])
    if resized.prod() > MAX_PICTURE_PIXELS:
        raise ValueError("it is too long and thin to be resized")
    method = pillow.Resampling[(canvas.resample or "bilinear").upper()]
    corner = (resized - size) // 2
    planes = [
        pillow.fromarray(plane).resize(resized.tolist(), method).crop((*corner, *corner + size))
        for plane in pixels.transpose(2, 0, 1)
    ]
    start, end = np.reshape(shown, (2, 2))
    corners = start + np.array([corner, corner + size]) / resized * (end - start)
    return np.dstack(planes), tuple(corners.flat)


def shrunk(pixels: np.ndarray, side: int) -> np.ndarray:
    """Return the picture as `side` by `side` pixels, each the mean of those that it covers."""
    cv2 = import_extra("cv2", "media")
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)


def _span(start: float, end: float, length: int) -> tuple[int, int]:
    first = min(max(round(start * length), 0), length - 1)
    return first, min(max(round(end * length), first + 1), length)


def _centred(start: int, end: int, length: float) -> tuple[int, int]:
    kept = max(1, round(length))
    first = start + (end - start - kept) // 2
    return first, first + kept


def _resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    own_height, own_width, n_channels = pixels.shape
    if (own_height, own_width) == (height, width):
        return pixels
    if pixels.strides[2] < 0 and n_channels > 1:  # as in `bgr[..., ::-1]`: spare a whole copy
        return _resized(pixels[..., ::-1], height, width)[..., ::-1]
    cv2 = import_extra("cv2", "media")
    # OpenCV's bilinear resize is what detectors are trained with, at 30 times Pillow's speed.
    if own_width > 2 * width:
        # Bilinear sampling alone would skip most pixels, and keep the sensor's noise. Twice the
        # samples along each row cost little, since fetching the rows is what takes the time.
        pixels = cv2.resize(pixels, (2 * width, height))
    return np.atleast_3d(cv2.resize(pixels, (width, height)))


def _on_white(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize colours times their alpha, so that hidden ones do not bleed into the edges."""
    if pixels.dtype != np.uint8:
        raise ValueError(f"it has transparency, which needs 8 bits, not {pixels.dtype}")
    cv2 = import_extra("cv2", "media")
    weighted = _resized(cv2.cvtColor(pixels, cv2.COLOR_RGBA2mRGBA), height, width)
    return weighted[..., :3] + (255 - weighted[..., 3:])


def _at_depth(pixels: np.ndarray, bits: int | None) -> np.ndarray:
    if pixels.dtype == np.uint16:
        deep = pixels.astype(np.float32)
        return np.rint(deep / 257).astype(np.uint8) if bits == 8 else deep
    return pixels * np.float32(257) if bits == 16 and pixels.dtype == np.uint8 else pixels


def _in_channels(pixels: np.ndarray, canvas: Canvas) -> np.ndarray:
    if pixels.shape[2] == 3 and canvas.channels == 1:
        grey = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601
        return np.rint(grey).astype(np.uint8) if pixels.dtype == np.uint8 else grey
    if pixels.shape[2] == 1 and canvas.channels > 1:
        pixels = pixels.repeat(3, axis=2)
    if pixels.shape[2] < canvas.channels:
        pixels = np.dstack([pixels, np.full_like(pixels[..., :1], 255)])
    if canvas.is_bgr and canvas.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: canvas.channels]]
    return pixels


def fit_as_version_1(data: bytes, canvas: Canvas) -> np.ndarray:
    """Return a file's pixels as artifacts of version 1 were calibrated on them, by Pillow."""
    pillow = import_extra("PIL.Image", "media")
    tools = import_extra("PIL.ImageOps", "media")
    image, (height, width) = open_image(data)
    if image.mode.startswith(("I", "F")):
        image = image.convert("F")
    else:
        image = image.convert("RGBA") if "transparency" in image.info else image
        image = image.convert(_MODES[canvas.channels])
    resize = tools.fit if canvas.resize == "crop" else pillow.Image.resize
    size = (canvas.width or width, canvas.height or height)
    pixels = np.asarray(resize(image, size, pillow.Resampling.BILINEAR))
    return _in_channels(np.atleast_3d(pixels), canvas)
