"""Joins what a model takes to the pictures and sounds that it is given."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgefuse.config.values import as_numbers
from edgefuse.errors import ReadingError, UnusableReading
from edgefuse.media import Picture, Sound, SoundStream
from edgefuse.media.decoding import decoded, is_media
from edgefuse.media.resize import WHOLE, Region
from edgefuse.models.engine import brief
from edgefuse.models.media_input import PCM_FULL_SCALE, MediaInput

if TYPE_CHECKING:
    from edgefuse.models.model import Feed, Model


class Fed(NamedTuple):
    """One row's readings as a model takes them.

    Attributes
    ----------
    feeds : the inputs of each run: for each distinct channel of a sound, and each of its windows
    size, shown : a picture's own height and width, and the region of it that the model sees
    origin : as in `Picture`
    """

    feeds: list[Iterable[Feed]]
    size: tuple[int, int]
    shown: Region
    origin: tuple[int, int]


class Feeder:
    """Turns readings into the arrays of one model.

    Attributes
    ----------
    needs : by reading, what this model needs of it; the runtime widens it for those that share it
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        spec = model.spec
        self._inputs = {p.reading: MediaInput(p, spec) for p in model.preparers}
        self.needs = {name: needs for name, x in self._inputs.items() if (needs := x.needs())}
        self._is_plain = not (spec.crop or spec.traits.has_boxes)

    def hears(self, name: str) -> bool:
        """Whether a reading is sound at a known rate, and so may come in chunks."""
        return name in self.needs and self._inputs[name].is_sound

    def stream(self, name: str) -> SoundStream:
        """Return an empty stream for the chunks of a reading that it `hears`."""
        return SoundStream(self.needs[name])

    def needs_decoding(self, name: str, reading: Any) -> bool:
        """Whether a reading's numbers are known only after `decode`."""
        is_sound = self._inputs[name].is_sound
        if type(reading) is np.ndarray:
            return is_sound and reading.dtype.kind != "f"
        return is_sound or is_media(reading)

    def passes(self, readings: Mapping[str, Any]) -> bool:
        """Whether the readings are plain numbers that the model takes as they are."""
        return self._is_plain and all(x.passes(readings[name]) for name, x in self._inputs.items())

    def passes_rows(self, columns: Mapping[str, np.ndarray]) -> bool:
        """Whether that holds for every row, so that they may share the model's calls."""
        return self._is_plain and all(
            model_input.passes(cell)
            for name, model_input in self._inputs.items()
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
                if (key := ("decoded", name)) not in shared:
                    shared.setdefault(key, decoded(reading, self.needs.get(name)))
                found[name] = self._inputs[name].recognised(shared[key])
                if type(found[name]) is Picture:
                    found[name].load()
            except ValueError as error:
                raise self._unreadable(name, error, reading) from error
        return found

    def validated(self, name: str, reading: Any) -> Any:
        """Return a reading as `decode` does, having checked that the model can take it."""
        found = self.decode({name: reading}, {})[name]
        # Without `needs`, it may be no picture or sound that the model takes.
        if name not in self.needs or not is_media(found):
            by_channel, _ = self._parts(name, found, WHOLE)
            self._inputs[name].preparer.one(by_channel[0][0])
        return found if is_media(reading) else reading

    def sample(self, columns: Mapping[str, np.ndarray], name: str, count: int) -> list[np.ndarray]:
        """Return up to `count` of a column's readings, in the model's shape but not yet scaled."""
        preparer = self._inputs[name].preparer
        column = columns.get(name, ())
        arrays = []
        for row in np.linspace(0, len(column) - 1, min(count, len(column))).astype(int):
            with suppress(ReadingError, UnusableReading):  # a run says what is wrong
                found = self.decode({name: column[row]}, {})[name]
                (windows, *_), _ = self._parts(name, found, WHOLE)
                middle = preparer.to_array(windows[len(windows) // 2])
                arrays.append(preparer.arranged(middle[None])[0, ...])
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
            return found.samples * PCM_FULL_SCALE if is_for_pcm else found.samples
        return found.pixels if isinstance(found, Picture) else as_numbers(found)

    def feed(self, found: Mapping[str, Any], shared: dict[Any, Any], region: Region | None) -> Fed:
        """Take the results of `decode`, and for a crop the region of the picture."""
        if (fed := shared.get(key := (self._model.input_key, region))) is not None:
            return fed
        parts = {}  # by reading, channel and window
        size, shown, origin = (0, 0), WHOLE, (0, 0)
        for name, reading in found.items():
            parts[name], seen = self._parts(name, reading, region or WHOLE)
            if isinstance(reading, Picture):
                size, shown, origin = reading.size, seen, reading.origin
            elif not size[0] and self._inputs[name].canvas:
                size = self._inputs[name].sides_of(reading)
        prepare = self._model.prepare
        if all(len(x) == len(x[0]) == 1 for x in parts.values()):
            # One run's input is kept, for other models that take the same.
            feed = prepare({name: x[0][0] for name, x in parts.items()})
            return shared.setdefault(key, Fed([[feed]], size, shown, origin))
        # Many windows are prepared as they are needed, which bounds the memory.
        feeds: list[Iterable[Feed]] = [map(prepare, _zipped(channel)) for channel in _zipped(parts)]
        return Fed(feeds, size, shown, origin)

    def _parts(self, name: str, found: Any, region: Region) -> tuple[list[list[Any]], Region]:
        try:
            return self._inputs[name].parts(found, region)
        except ValueError as error:
            raise self._unreadable(name, error) from error

    def _unreadable(self, name: str, error: ValueError, reading: Any = None) -> ReadingError:
        is_file = isinstance(reading, str | os.PathLike)
        where = f" from {os.fspath(reading)[-200:]!r}" if is_file else ""
        return self._inputs[name].preparer.error(f"cannot be read{where}: {brief(error)}.")


def _zipped(parts: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Take a part of each reading at a time. One that has a single part goes with all of them."""
    count = min((len(x) for x in parts.values() if len(x) > 1), default=1)
    return [{name: x[i % len(x)] for name, x in parts.items()} for i in range(count)]
