"""Joins what a model takes to the pictures and sounds that it is given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgefuse.backends.engine import brief, show_shape
from edgefuse.config.spec import SignalSpec
from edgefuse.errors import ReadingError, UnusableReading
from edgefuse.media import Needs, Picture, Sound, SoundStream
from edgefuse.media.decoding import decoded, is_media
from edgefuse.media.needs import Canvas
from edgefuse.media.resize import WHOLE, Region, fit_as_version_1, fit_to
from edgefuse.media.sound import windows
from edgefuse.runtime.readings import as_numbers

if TYPE_CHECKING:
    from edgefuse.backends.inputs import Preparer
    from edgefuse.backends.model import Feed, Model

_MOST_CHANNELS = 8  # a longer axis is time
_OPEN_WINDOW_S, _LONGEST_OPEN_WINDOW = 1.0, 1 << 20  # for a model that takes any length
_MOST_FORMS = 64
_WINDOWS_AT_ONCE = 16  # bounds the memory
_PCM_FULL_SCALE = np.float32(32768)


class Fed(NamedTuple):
    """One row's readings as a model takes them.

    Attributes
    ----------
    feeds : in groups, the inputs of each run: one, or one for each window of a sound
    size, shown : a picture's own height and width, and the region of it that the model sees
    """

    feeds: Iterable[list[Feed]]
    size: tuple[int, int]
    shown: Region


class Feeder:
    """Turns readings into the arrays of one model.

    Attributes
    ----------
    needs : by reading, what this model needs of it, and then what all that share it need
    """

    def __init__(self, model: Model) -> None:
        self._model, spec = model, model.spec
        self._inputs = {p.reading: _Input(p, spec) for p in model.preparers}
        self.needs = {name: x for name, each in self._inputs.items() if (x := each.needs())}
        self._is_plain = not (spec.crop or spec.traits.has_boxes)

    def hears(self, name: str) -> bool:
        """Whether a reading is sound at a known rate, which may so come in chunks."""
        return name in self.needs and self._inputs[name].is_sound

    def stream(self, name: str) -> SoundStream:
        """Return an empty stream for the chunks of a reading that it `hears`."""
        return SoundStream(self.needs[name])

    def needs_decoding(self, name: str, reading: Any) -> bool:
        """Whether a reading's numbers are known only after `decode`."""
        if type(reading) is not np.ndarray and is_media(reading):
            return True
        if not self._inputs[name].is_sound:
            return False
        return type(reading) is not np.ndarray or reading.dtype.kind != "f"

    def passes(self, readings: Mapping[str, Any]) -> bool:
        """Whether the readings are plain numbers that the model takes as they are."""
        for name, each in self._inputs.items():
            if not each.passes(readings[name]):
                return False
        return self._is_plain

    def passes_rows(self, columns: Mapping[str, np.ndarray]) -> bool:
        """Whether that holds for every row, so that they may share the model's calls."""
        return self._is_plain and all(
            each.passes(cell)
            for name, each in self._inputs.items()
            for cell in (columns[name] if columns[name].dtype == object else columns[name][:1])
            if cell is not None
        )

    def decode(self, readings: Mapping[str, Any], shared: dict[Any, Any]) -> dict[str, Any]:
        """Return each reading as a `Picture`, a `Sound` or an array that suits the model.

        Raises `ReadingError` for one of the wrong form, or a file that cannot be read.
        """
        found = {}
        for name, reading in readings.items():
            try:
                if (own := shared.get(key := ("decoded", name))) is None:
                    own = shared.setdefault(key, decoded(reading, self.needs.get(name)))
                found[name] = own = self._inputs[name].recognised(own)
                if type(own) is Picture:
                    own.load()
            except ValueError as error:
                raise self._unreadable(name, error, reading) from error
        return found

    def validated(self, name: str, reading: Any) -> Any:
        """Return a reading as `decode` does, having checked that the model can take it."""
        each, found = self._inputs[name], self.decode({name: reading}, {})[name]
        if type(found) is np.ndarray and is_media(reading):
            reading = found  # the array in a .npy file
        if not isinstance(found, Picture | Sound):
            each.preparer.one(found)
            return reading
        if name not in self.needs:  # it may be no picture or sound that the model takes
            each.preparer.one(self._parts(name, found, WHOLE)[0][0])
        return found if is_media(reading) else reading

    def sample(self, columns: Mapping[str, np.ndarray], name: str, count: int) -> list[np.ndarray]:
        """Return up to `count` of a column's readings, in the model's shape but not yet scaled."""
        each, column, arrays = self._inputs[name], columns.get(name, ()), []
        for row in np.linspace(0, len(column) - 1, min(count, len(column))).astype(int):
            with suppress(ValueError, ReadingError, UnusableReading):  # a run says what is wrong
                parts = each.parts(self.decode({name: column[row]}, {})[name], WHOLE)[0]
                arrays.append(each.preparer.arranged(parts[len(parts) // 2]))
        return arrays

    def as_sound(self, name: str, reading: Any) -> Sound:
        """Return a file or a chunk of samples as a `Sound`, or raise `ReadingError`."""
        try:
            found = decoded(reading)
            return found if type(found) is Sound else self._inputs[name].as_sound(found)
        except ValueError as error:
            raise self._unreadable(name, error, reading) from error

    @staticmethod
    def numbers(found: Any, bounds: tuple[float, ...] | None) -> np.ndarray | None:
        """Return what `range` and `missing_value` apply to, for a result of `decode`."""
        if isinstance(found, Sound):
            is_for_pcm = bounds is not None and max(map(abs, bounds)) > 256
            return found.samples * _PCM_FULL_SCALE if is_for_pcm else found.samples
        return found.pixels if isinstance(found, Picture) else as_numbers(found)

    def feed(self, found: Mapping[str, Any], shared: dict[Any, Any], region: Region | None) -> Fed:
        """Take the results of `decode`, and for a crop the region of the picture."""
        if (fed := shared.get(key := (self._model.input_key, region))) is not None:
            return fed
        parts, size, shown = {}, (0, 0), WHOLE
        for name, own in found.items():
            parts[name], seen = self._parts(name, own, region or WHOLE)
            if isinstance(own, Picture):
                size, shown = own.size, seen
            elif not size[0] and (canvas := self._inputs[name].canvas):
                size = self._inputs[name].sides_of(own, canvas)
        n_runs = max(map(len, parts.values()))
        if n_runs == 1:
            feed = self._model.prepare({name: own[0] for name, own in parts.items()})
            return shared.setdefault(key, Fed([[feed]], size, shown))
        columns = [repeat(x[0], n_runs) if len(x) == 1 else x for x in parts.values()]
        rows = (dict(zip(parts, row, strict=True)) for row in zip(*columns, strict=False))
        feeds = map(self._model.prepare, rows)
        return Fed(iter(lambda: list(islice(feeds, _WINDOWS_AT_ONCE)), []), size, shown)

    def _parts(self, name: str, found: Any, region: Region) -> tuple[list[Any], Region]:
        try:
            return self._inputs[name].parts(found, region)
        except ValueError as error:
            raise self._unreadable(name, error) from error

    def _unreadable(self, name: str, error: ValueError, reading: Any = None) -> ReadingError:
        is_file = isinstance(reading, str | os.PathLike)
        where = f" from {os.fspath(reading)[-200:]!r}" if is_file else ""
        return self._inputs[name].preparer.error(f"cannot be read{where}: {brief(error)}.")


class _Input:
    """One input of a model, as a canvas for pictures or a window for sound."""

    def __init__(self, preparer: Preparer, signal: SignalSpec) -> None:
        self.preparer, self._spec = preparer, preparer.spec
        self._is_cropped, self.is_sound = signal.crop is not None, self._spec.media == "sound"
        self._is_ready_form: dict[tuple[Any, ...], bool] = {}
        self.canvas = _canvas_of(preparer)
        hop_s, is_stateful = signal.window and signal.window.hop_s, signal.keep_state
        axes, spec = [size for size in preparer.shape if size != 1], self._spec
        few = [size for size in axes if size and size <= _MOST_CHANNELS] if axes[1:] else []
        self._channels = min(few, default=1)
        self._channels_lead = self._channels > 1 and axes[0] == self._channels
        fixed = max(size or 0 for size in axes or [1]) if None not in axes else None
        self._length = fixed or (spec.size[-1] if spec.size else None)
        window = self._length or _LONGEST_OPEN_WINDOW
        self._hop = window if is_stateful or not self._length else max(1, window // 2)
        if hop_s and spec.sample_rate_hz:
            self._hop = max(1, round(hop_s * spec.sample_rate_hz))
        self._lacks_rate = bool(hop_s) and not spec.sample_rate_hz
        tensor = preparer.tensor
        self._is_integer = tensor.dtype == "int16" and bool(spec.quantised or not tensor.scale)
        self._is_pcm = self._is_integer or spec.bits == 16

    def needs(self) -> Needs | None:
        if self._spec.media == "picture" and self.canvas:
            return Needs("picture", (Canvas(None, None) if self._is_cropped else self.canvas,))
        if self._spec.media == "sound" and (rate_hz := self._spec.sample_rate_hz):
            window_s = self._length / rate_hz if self._length else _OPEN_WINDOW_S
            return Needs("sound", (), rate_hz, window_s, min(self._hop / rate_hz, window_s))
        return None

    def passes(self, reading: Any) -> bool:
        if type(reading) is not np.ndarray:
            return not (self._spec.media or is_media(reading))
        if self._spec.media is None:
            return True
        if (is_ready := self._is_ready_form.get(form := (reading.shape, reading.dtype))) is None:
            if len(self._is_ready_form) >= _MOST_FORMS:
                self._is_ready_form.clear()
            is_ready = self._is_ready_form[form] = self._is_ready(reading)
        return is_ready

    def recognised(self, reading: Any) -> Any:
        """Return plain numbers as a `Picture` or `Sound`, unless they suit the model already."""
        if not self._spec.media or isinstance(reading, Picture | Sound):
            return reading
        array = reading if type(reading) is np.ndarray else self.preparer.to_array(reading)
        if not self._is_cropped and self.passes(array):
            return array
        return self.as_sound(array) if self.is_sound else Picture(array)

    def as_sound(self, reading: Any) -> Sound:
        array = self.preparer.to_array(reading)
        is_in_units = self._is_pcm and array.dtype.kind == "f" and np.abs(array).max(initial=0) > 1
        try:
            return Sound(array / _PCM_FULL_SCALE if is_in_units else array)
        except ReadingError as error:
            raise ValueError(str(error).rstrip(".")) from None

    def parts(self, found: Any, region: Region) -> tuple[list[Any], Region]:
        """Return the array for each run, and the region of a picture that it shows."""
        if isinstance(found, Picture):
            pixels, shown = self._of_picture(found, region)
            return [pixels], shown
        return self._of_sound(found) if isinstance(found, Sound) else [found], WHOLE

    def sides_of(self, array: Any, canvas: Canvas) -> tuple[int, int]:
        """Return the height and width of an array that suits the model already."""
        if canvas.height and canvas.width:
            return canvas.height, canvas.width
        *_, first, middle, last = self.preparer.arranged(array).shape
        return (first, middle) if self.preparer.channel_axis == -1 else (middle, last)

    def _is_ready(self, array: np.ndarray) -> bool:
        media, kind = self._spec.media, array.dtype.kind
        if media is None or not array.ndim or kind not in "iuf":
            return True
        if media == "sound":
            is_short = self._length is not None or array.size <= _LONGEST_OPEN_WINDOW
            return kind == "f" and not self._is_pcm and is_short and self.preparer.fits(array.shape)
        if self.canvas is None:
            return True
        if not self.preparer.fits(array.shape):
            # Floats are as likely to be a spectrogram of the wrong size, which must be refused.
            sides = array.squeeze().shape
            return kind == "f" and 3 not in sides[:1] + sides[-1:]
        if kind == "f" or array.dtype == np.int8:
            return True
        is_deep = array.dtype == np.uint16
        is_resized = bool(self._spec.size) and None in self.preparer.shape
        return not (self.canvas.is_bgr or is_resized or (is_deep and self._spec.bits == 8))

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
            pixels, shown = fit_to(pixels, canvas, region)
        return (pixels if self.preparer.channel_axis == -1 else pixels.transpose(2, 0, 1)), shown

    def _of_sound(self, sound: Sound) -> list[np.ndarray]:
        if self._lacks_rate:
            raise ValueError("`window.hop_s` needs the model's rate. Set `input.sample_rate_hz`")
        if not len(sound.samples):
            raise UnusableReading("absent")
        samples = sound.at(self._spec.sample_rate_hz, self._channels)
        if self._is_pcm:
            samples = samples * _PCM_FULL_SCALE
        if self._is_integer:
            samples = np.floor(samples).clip(-32768, 32767)
        length = self._length or min(len(samples), _LONGEST_OPEN_WINDOW)
        return [
            part.T if self._channels_lead else part for part in windows(samples, length, self._hop)
        ]


def _canvas_of(preparer: Preparer) -> Canvas | None:
    shape, axis, spec = preparer.shape, preparer.channel_axis, preparer.spec
    if len(shape) == 2 and shape[0] != 1:
        shape, axis = (1, *shape), -3
    if axis is None or shape[axis] not in (None, 1, 3, 4):
        return None
    height, width = shape[-3:-1] if axis == -1 else shape[-2:]
    if len(spec.size) == 2:
        height, width = height or spec.size[0], width or spec.size[1]
    channels = shape[axis] or 3
    bits = spec.bits or (8 if channels > 1 or preparer.tensor.dtype.endswith("int8") else None)
    resize, is_bgr = spec.resize or "stretch", spec.channels == "bgr"
    return Canvas(height, width, channels, resize, spec.fill, is_bgr, bits)


def _as_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Floats from 0 to 1, or from 0 to 255, for a model whose scaling is known for the latter."""
    least, most = float(pixels.min()), float(pixels.max())
    if not np.isfinite(least + most):
        raise UnusableReading("not finite")
    if least < -0.5 or most > 256:
        raise ValueError(f"its pixels run from {least:g} to {most:g}; expected 0 to 1, or to 255")
    return np.rint(pixels * (255 if most <= 1.001 else 1)).clip(0, 255).astype(np.uint8)
