"""Decodes the files that may stand for a reading: arrays, images and sound."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from edgefuse.backends.engine import Shape, Tensor, show_shape
from edgefuse.config.spec import InputSpec
from edgefuse.errors import import_extra

# Pillow knows more, but hands some (EPS) to other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def channel_axis(shape: Shape, layout: str) -> int | None:
    """Return -1 or -3 if the shape is that of an image, and it is clear where its channels are."""
    if len(shape) not in (3, 4):
        return None
    if layout != "auto":
        return -1 if layout == "nhwc" else -3
    last, first = shape[-1] in _IMAGE_MODES, shape[-3] in _IMAGE_MODES
    return None if last == first else -1 if last else -3


def read_file(path: Path, tensor: Tensor, shape: Shape, spec: InputSpec) -> np.ndarray:
    """Decode a file for an input of this shape. Raises ValueError or OSError with the cause."""
    if not path.is_file():
        raise ValueError("there is no such file")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        # Mapped first, so that a header cannot claim more memory than the file holds.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    if suffix == ".wav":
        return _read_wav(path, tensor, shape, spec)
    return _read_image(path, shape, spec)


def _read_image(path: Path, shape: Shape, spec: InputSpec) -> np.ndarray:
    pillow, tools = import_extra("PIL.Image", "media"), import_extra("PIL.ImageOps", "media")
    if len(shape) == 2 and shape[0] != 1:
        shape = (1, *shape)
    axis = channel_axis(shape, spec.layout)
    if axis is None or shape[axis] not in (None, *_IMAGE_MODES):
        raise ValueError(
            f"the model's input {show_shape(shape)} is not clearly an image. "
            "If it is one, set `input: {layout: nhwc}` or nchw"
        )
    channels = shape[axis] or 3
    sides = shape[-3:-1] if axis == -1 else shape[-2:]
    try:
        with pillow.open(path, formats=_IMAGE_FORMATS) as opened:
            image = tools.exif_transpose(opened)
    except pillow.UnidentifiedImageError:
        raise ValueError("it is not a .npy, WAV or image file") from None
    except (pillow.DecompressionBombError, SyntaxError) as error:
        raise ValueError(str(error)) from error

    if image.mode.startswith(("I", "F")):  # depth and thermal images: 8 bits would clip them
        if channels != 1:
            raise ValueError(f"it has one deep channel, and the model takes {channels}")
        image = image.convert("F")
    else:
        has_alpha = "transparency" in image.info
        image = (image.convert("RGBA") if has_alpha else image).convert(_IMAGE_MODES[channels])
    fallback = spec.size if len(spec.size) == 2 else (image.height, image.width)
    size = (sides[1] or fallback[1], sides[0] or fallback[0])
    resize = tools.fit if spec.resize == "crop" else pillow.Image.resize
    pixels = np.atleast_3d(np.asarray(resize(image, size, pillow.Resampling.BILINEAR)))
    if spec.channels == "bgr" and channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    return pixels if axis == -1 else pixels.transpose(2, 0, 1)


def _read_wav(path: Path, tensor: Tensor, shape: Shape, spec: InputSpec) -> np.ndarray:
    import wave

    try:
        with wave.open(str(path)) as sound:
            channels, width, rate_hz, frames = sound.getparams()[:4]
            data = sound.readframes(min(frames, path.stat().st_size))
    except (wave.Error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a PCM WAV file ({error}). Save it as 16-bit PCM") from error
    if spec.sample_rate_hz not in (None, rate_hz):
        raise ValueError(f"it is sampled at {rate_hz} Hz; expected {spec.sample_rate_hz} Hz")
    if width > 4 or len(data) % (width * channels):
        raise ValueError("it is cut short, or its samples are wider than 32 bits")

    # Each sample goes into the top bytes of an int32, so that every width has one full scale.
    padded = np.zeros((len(data) // width, 4), np.uint8)
    padded[:, 4 - width :] = np.frombuffer(data, np.uint8).reshape(-1, width)
    if width == 1:
        padded[:, 3] ^= 128  # 8-bit samples are unsigned
    samples = padded.view("<i4").reshape(-1, channels) / 2.0**31
    if shape[-2:-1] == (channels,):
        samples = samples.T
    elif shape[-1:] != (channels,):
        samples = samples.mean(axis=1)
    if tensor.dtype == "int16" and (spec.quantised or not tensor.scale):
        return np.floor(samples * 32768).astype(np.int16)
    return samples.astype(np.float32)
