"""One input of a model, as a canvas for pictures or a window for sound."""

from __future__ import annotations

from typing import Any

import numpy as np

from edgefuse.config.spec import SignalSpec
from edgefuse.errors import ReadingError, UnusableReading
from edgefuse.media import Needs, Picture, Sound
from edgefuse.media.decoding import is_media
from edgefuse.media.needs import Canvas
from edgefuse.media.resize import WHOLE, Region, fit_as_version_1, fit_to
from edgefuse.media.sound import windows
from edgefuse.models.engine import show_shape
from edgefuse.models.inputs import Preparer, side_axes

_MOST_CHANNELS = 8  # a longer axis is time
_OPEN_WINDOW_S, _LONGEST_OPEN_WINDOW = 1.0, 1 << 20  # for a model that takes any length
PCM_FULL_SCALE = np.float32(32768)


class MediaInput:
    """Knows which arrays suit the input as they are, and makes any other reading into some."""

    def __init__(self, preparer: Preparer, signal: SignalSpec) -> None:
        spec = preparer.spec
        tensor = preparer.tensor
        self.preparer = preparer
        self.canvas = _canvas_of(preparer)
        self.is_sound = spec.media == "sound"
        self._spec = spec
        self._is_cropped = signal.crop is not None
        # A build for an accelerator may have fixed the size that the fitted model left open.
        self._stride = spec.stride if preparer.shape.count(None) > 1 else None

        # The rest is for sound, whose axes are time and perhaps channels.
        axes = [size for size in preparer.shape if size != 1]
        short = [size for size in axes if size and size <= _MOST_CHANNELS] if len(axes) > 1 else []
        self._channels = min(short, default=1)
        self._splits_channels = spec.mix is False and self._channels == 1 and not signal.keep_state
        self._is_channels_first = axes[:1] == [self._channels]
        fixed = None if None in axes else max(filter(None, axes), default=1)
        self._length = fixed or (spec.size[-1] if spec.size else None)  # samples in a window
        window = self._length or _LONGEST_OPEN_WINDOW
        self._hop = window if signal.keep_state or not self._length else max(1, window // 2)
        self._hop_s = signal.window and signal.window.hop_s
        if self._hop_s and spec.sample_rate_hz:
            self._hop = max(1, round(self._hop_s * spec.sample_rate_hz))
        self._is_integer = tensor.dtype == "int16" and (spec.quantised or not tensor.scale)
        self._is_pcm = self._is_integer or spec.bits == 16  # samples run to 32,768, not to 1

    def needs(self) -> Needs | None:
        if self._spec.media == "picture" and self.canvas:
            return Needs("picture", (Canvas(None, None) if self._is_cropped else self.canvas,))
        if self.is_sound and (rate_hz := self._spec.sample_rate_hz):
            window_s = self._length / rate_hz if self._length else _OPEN_WINDOW_S
            return Needs("sound", (), rate_hz, window_s, min(self._hop / rate_hz, window_s))
        return None

    def passes(self, reading: Any) -> bool:
        """Whether a reading is plain numbers that need no resizing or cutting up."""
        if type(reading) is not np.ndarray:
            return not (self._spec.media or is_media(reading))
        kind = reading.dtype.kind
        if self._spec.media is None or not reading.ndim or kind not in "iuf":
            return True
        fits = self.preparer.reshaped(reading[None]) is not None
        if self.is_sound:
            is_short = self._length is not None or reading.size <= _LONGEST_OPEN_WINDOW
            return fits and is_short and kind == "f" and not self._is_pcm
        if self.canvas is None:
            return True
        if not fits:
            # These are as likely to be a spectrogram of the wrong size, which must be refused.
            sides = reading.squeeze().shape
            is_counts = reading.dtype in (np.int8, np.int16)
            return is_counts or (kind == "f" and 3 not in sides[:1] + sides[-1:])
        if kind == "f" or reading.dtype == np.int8:
            return True
        is_too_deep = reading.dtype == np.uint16 and self._spec.bits == 8
        is_resized = self._spec.size and None in self.preparer.shape
        return not (self.canvas.is_bgr or is_resized or is_too_deep)

    def recognised(self, reading: Any) -> Any:
        """Return plain numbers as a `Picture` or `Sound`, unless they suit the model already."""
        if type(reading) is Picture and self.is_sound:
            reading.load()  # unknown bytes are tried as a picture, and this says what they are
            raise ValueError("it is a picture, and the model takes sound")
        takes_colour = not self.is_sound and self.canvas and self.canvas.channels > 2
        if type(reading) is Sound and takes_colour:
            raise ValueError("it is a sound, and the model takes a picture")
        if not self._spec.media or isinstance(reading, Picture | Sound):
            return reading
        array = self.preparer.to_array(reading)
        if not self._is_cropped and self.passes(array):
            return array
        return self.as_sound(array) if self.is_sound else Picture(array)

    def as_sound(self, reading: Any) -> Sound:
        array = self.preparer.to_array(reading)
        is_pcm_scaled = (
            self._is_pcm and array.dtype.kind == "f" and np.abs(array).max(initial=0) > 1
        )
        try:
            return Sound(array / PCM_FULL_SCALE if is_pcm_scaled else array)
        except ReadingError as error:
            raise ValueError(str(error).rstrip(".")) from None

    def parts(self, found: Any, region: Region) -> tuple[list[list[Any]], Region]:
        """Return the array for each run, by channel and window, and the region that it shows."""
        if isinstance(found, Picture):
            pixels, shown = self._of_picture(found, region)
            return [[pixels]], shown
        return self._of_sound(found) if isinstance(found, Sound) else [[found]], WHOLE

    def sides_of(self, array: Any) -> Any:
        """Return the height and width of an array that suits the model already."""
        shape = self.preparer.arranged(self.preparer.to_array(array)[None]).shape
        return shape[side_axes(self.preparer.channel_axis)]

    def _of_picture(self, picture: Picture, region: Region) -> tuple[np.ndarray, Region]:
        if (canvas := self.canvas) is None:
            raise ValueError(
                f"the model's input {show_shape(self.preparer.shape)} is not clearly a picture. "
                "If it is one, set `input: {layout: nhwc}` or nchw"
            )
        if self._spec.media is None:  # an artifact of version 1
            if not isinstance(picture.source, bytes):
                return np.asarray(picture.source), WHOLE
            pixels, shown = fit_as_version_1(picture.source, canvas), WHOLE
        else:
            pixels = picture.pixels
            if pixels.dtype.kind == "f" and self._spec.pixel_std and self._spec.bits == 8:
                pixels = _as_8_bit(pixels)
            pixels, shown = fit_to(pixels, canvas, region, self._stride)
        return (pixels if self.preparer.channel_axis == -1 else pixels.transpose(2, 0, 1)), shown

    def _of_sound(self, sound: Sound) -> list[list[np.ndarray]]:
        rate_hz = self._spec.sample_rate_hz
        if not rate_hz and (self._hop_s or (sound.rate_hz and self._spec.needs_rate)):
            raise ValueError(
                "the model's sample rate is not known, and a wrong one would shift the pitch. "
                "Set `input: {sample_rate_hz: ...}` to the rate that it was trained on"
            )
        if not len(sound.samples):
            raise UnusableReading("absent")
        if self._splits_channels:
            return [self._windows(samples) for samples in sound.each_channel_at(rate_hz)]
        return [self._windows(sound.at(rate_hz, self._channels))]

    def _windows(self, samples: np.ndarray) -> list[np.ndarray]:
        if self._is_pcm:
            samples = samples * PCM_FULL_SCALE
        if self._is_integer:
            samples = np.floor(samples).clip(-32768, 32767)
        length = self._length or min(len(samples), _LONGEST_OPEN_WINDOW)
        return [
            part.T if self._is_channels_first else part
            for part in windows(samples, length, self._hop)
        ]


def _canvas_of(preparer: Preparer) -> Canvas | None:
    spec = preparer.spec
    shape, axis = preparer.shape, preparer.channel_axis
    if len(shape) == 2 and shape[0] != 1:
        shape, axis = (1, *shape), -3
    if axis is None or shape[axis] not in (None, 1, 3, 4):
        return None
    height, width = shape[side_axes(axis)]
    if len(spec.size) == 2:
        height, width = height or spec.size[0], width or spec.size[1]
    channels = shape[axis] or 3
    bits = spec.bits or (8 if channels > 1 or preparer.tensor.dtype.endswith("int8") else None)
    resize = spec.resize or "stretch"
    is_bgr = spec.channels == "bgr"
    return Canvas(
        height, width, channels, resize, spec.fill, is_bgr, bits, spec.resample, spec.crop_share
    )


def _as_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Floats from 0 to 1, or from 0 to 255, for a model whose scaling is known for the latter."""
    least, most = float(pixels.min()), float(pixels.max())
    if not np.isfinite(least + most):
        raise UnusableReading("not finite")
    if least < -0.5 or most > 256:
        raise ValueError(f"its pixels run from {least:g} to {most:g}; expected 0 to 1, or to 255")
    return np.rint(pixels * (255 if most <= 1.001 else 1)).clip(0, 255).astype(np.uint8)
