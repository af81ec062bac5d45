"""A signal's model, ready to run: readings in, one flat float32 output out."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgefuse.artifact.reference import MOST_VALUES, Recipe
from edgefuse.config.spec import SignalSpec
from edgefuse.errors import EdgefuseError, ModelError, ReadingError, UnusableReading
from edgefuse.models.detections import Detections
from edgefuse.models.engine import Engine, Placement, brief, show_shape
from edgefuse.models.outputs import DetectorOutput, PlainOutput
from edgefuse.models.synthetic import OPEN_SIZES, make_readings, recipe_for
from edgefuse.models.wiring import Wiring

Feed = list[np.ndarray]

_BATCH_VALUES = 1 << 16  # input numbers per call; activations can be a hundred times that
_BATCH_ROWS = 4096
_MOST_STREAMS = 64


class Model:
    """One model on one back end. Made by `open_model`."""

    def __init__(self, name: str, spec: SignalSpec, engine: Engine, place: str) -> None:
        self.name = name
        self.spec = spec
        self.is_quantised = engine.is_quantised
        self.width = 0
        self._engine = engine
        self._closed = False
        self._wiring = wiring = Wiring(name, spec, engine)
        self.preparers = wiring.preparers
        self.input_key = repr([preparer.key for preparer in wiring.preparers])
        self._state = wiring.initial_state()
        self._stream: Hashable = None  # whose readings that state comes from
        self._other_states: dict[Hashable, Feed] = {}
        self._state_lock = threading.Lock()
        self.output = PlainOutput(wiring.outputs[0], spec.window)
        self.detector = DetectorOutput(spec, wiring) if spec.traits.has_boxes else None
        self.recipes = self._warm_up()
        nodes = engine.count_nodes()  # which may settle the provider
        self.placement = Placement(place, engine.provider, nodes)

    def prepare(self, readings: Mapping[str, Any]) -> Feed:
        """Check and convert one row's readings. Raises `UnusableReading` for NaN or absence."""
        return [preparer.one(readings.get(preparer.reading)) for preparer in self.preparers]

    def run(self, feed: Feed) -> np.ndarray:
        """Return the output, float32 (width,), owned by the caller. Raises `ModelError`."""
        if self.detector is not None:
            return self.detect(feed).best
        output = self._call(feed)
        if self.width and len(output) != self.width:
            raise ModelError(f"the model gave {len(output)} numbers; expected {self.width}")
        return output

    def detect(self, feed: Feed) -> Detections:
        """Run a detector, whose `run` gives only each label's best score. Raises `ModelError`."""
        return self._call(feed)

    def join_channels(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Join the outputs on a sound's channels, so that a sound on only one of them counts."""
        if len(outputs) == 1:
            return outputs[0]
        traits = self.spec.traits
        pools_by_max = self.spec.window and self.spec.window.pool == "max"
        if pools_by_max or (traits.per_class and not traits.is_probability):
            return np.max(outputs, axis=0)
        return np.mean(outputs, axis=0)  # maxima would not add up to 1, or be an embedding

    def _call(self, feed: Feed) -> Any:
        """Run the engine once, and return its detections, or all rows of its output made flat."""
        wiring = self._wiring
        try:
            if isinstance(self.spec.reads, tuple):
                feed = [np.concatenate(feed, axis=-1)]
            if wiring.batch > 1:
                feed = [array.repeat(wiring.batch, axis=0) for array in feed]
            inputs = feed + wiring.constants
            if self.spec.keep_state:
                raw = self._run_with_state(inputs)
            else:
                raw = self._engine.run(inputs + self._state)
            if wiring.batch > 1:
                raw = [array[:1] for array in raw]
            return (self.detector or self.output).decode(raw, feed[0].shape)
        except Exception as error:  # the libraries' errors share no other base class
            raise ModelError("the model is closed" if self._closed else brief(error)) from error

    def _run_with_state(self, inputs: Feed) -> list[np.ndarray]:
        with self._state_lock:
            raw = self._engine.run(inputs + self._state)
            self._state = [
                new if to.units == source.units else to.quantise(source.dequantise(new))
                for new, (to, source) in zip(raw[1:], self._wiring.state, strict=True)
            ]
        if not all(np.isfinite(x).all() for x in raw if isinstance(x, np.ndarray)):
            self.reset()  # or one bad reading would spoil every later one
        return raw

    def run_batch(
        self,
        columns: Mapping[str, Any],
        rows: np.ndarray,
        observe: Callable[[Sequence[int], list[Any]], None] | None = None,
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Run the given rows of each column, in order, a bounded number at a time.

        Returns float32 (len(rows), width), NaN where a row failed, and {position: reason}.
        `observe` is shown some positions at a time, and for each input their block (rows, ...).
        """
        outputs = np.full((len(rows), self.width), np.nan, np.float32)
        failed: dict[int, str] = {}
        for positions, blocks in self._prepared(columns, rows, failed):
            if observe is not None:
                observe(positions, blocks)
            with suppress(ModelError, ValueError):  # then each row is tried alone
                if len(positions) > 1 and self._can_stack:
                    outputs[positions.start : positions.stop] = self._run_stacked(blocks)
                    continue
            for index, position in enumerate(positions):
                try:
                    outputs[position] = self.run([block[index, ...] for block in blocks])
                except ModelError as error:
                    failed[position] = str(error)
        return outputs, failed

    def _prepared(
        self, columns: Mapping[str, Any], rows: np.ndarray, failed: dict[int, str]
    ) -> Iterator[tuple[range, Feed]]:
        """Yield some positions at a time, and each input's block. The rest go in `failed`."""
        sizes = [columns[name][:1].size for name in self.recipes if name in columns]
        step = min(_BATCH_VALUES // max([1, *sizes]) + 1, _BATCH_ROWS)
        for start in range(0, len(rows), step):
            chosen = rows[start : start + step]
            positions = range(start, start + len(chosen))
            with suppress(KeyError, UnusableReading, ReadingError):  # then each is tried alone
                yield positions, [p.many(columns[p.reading][chosen]) for p in self.preparers]
                continue
            for position, row in zip(positions, chosen, strict=True):
                try:
                    feed = self.prepare({name: column[row] for name, column in columns.items()})
                    yield range(position, position + 1), [array[None] for array in feed]
                except UnusableReading as reason:
                    failed[position] = str(reason)
                except ReadingError as error:
                    raise ReadingError(f"row {row + 1}: {error}") from error

    def _run_stacked(self, blocks: Feed) -> np.ndarray:
        """Run each input's block (rows, 1, ...) in one call, and return (rows, width)."""
        return self._call([block[:, 0] for block in blocks]).reshape(len(blocks[0]), self.width)

    @functools.cached_property
    def _can_stack(self) -> bool:
        """Whether rows can share a call. Dynamic quantisation, for one, lets them interact."""
        with suppress(ModelError, ValueError):
            if self._wiring.may_stack:
                feeds = [self.prepare(self.synthetic_readings(seed)) for seed in range(3)]
                together = self._run_stacked(list(map(np.array, zip(*feeds, strict=True))))
                alone = self.outputs_on(self.recipes, range(3))
                return np.abs(together - alone).max() <= 1e-5 * np.abs(alone).max()
        return False

    def synthetic_readings(self, seed: int) -> dict[str, np.ndarray]:
        """Return valid readings that hold nothing of the user's."""
        return make_readings(self.recipes, seed)

    def _warm_up(self) -> dict[str, Recipe]:
        """Run once, to learn the output's width and a size that any open axes accept."""
        is_open = any(None in preparer.shape for preparer in self.preparers)
        reason = "it is too large"
        for open_size in OPEN_SIZES if is_open else (1,):
            recipes = {p.reading: recipe_for(p, open_size) for p in self.preparers}
            if any(math.prod(recipe.shape) > MOST_VALUES for recipe in recipes.values()):
                continue
            try:
                feed = self.prepare(make_readings(recipes, 0))
                start_s = time.perf_counter()
                self.width = len(self.run(feed))
                self.first_run_ms = 1000 * (time.perf_counter() - start_s)
                self.reset()
                return recipes
            except EdgefuseError as error:
                reason = str(error)
        shapes = ", ".join(show_shape(preparer.shape) for preparer in self.preparers)
        hint = " Give the sizes of the open axes as `input: {size: [...]}`." if is_open else ""
        raise ModelError(f"the model failed on a trial input of shape {shapes} ({reason}).{hint}")

    def outputs_on(self, recipes: dict[str, Recipe], seeds: range) -> np.ndarray:
        """Return float32 (seeds, width) on synthetic readings, NaN where it fails. Resets state."""
        outputs = np.full((len(seeds), self.width), np.nan, np.float32)
        for row, seed in enumerate(seeds):
            self.reset()
            try:
                outputs[row] = self.run(self.prepare(make_readings(recipes, seed)))
            except (ModelError, UnusableReading):
                continue
            except (ReadingError, ValueError, TypeError) as error:
                raise ModelError(f"it does not take the fitted model's inputs: {error}") from error
        self.reset()
        return outputs

    def continue_stream(self, stream: Hashable) -> None:
        """Go on from where this stream left off. Hidden state cannot be saved, so it is reset."""
        if stream != self._stream:
            self._other_states[self._stream] = self._state
            self._stream = stream
            self.reset()
            self._state = self._other_states.pop(stream, self._state)
            if len(self._other_states) > _MOST_STREAMS:
                del self._other_states[next(iter(self._other_states))]

    def reset(self) -> None:
        """Forget the state that `keep_state` carries from one reading to the next."""
        if self.spec.keep_state:
            with self._state_lock:
                self._state = self._wiring.initial_state()
                self._engine.reset()

    def cancel(self) -> None:
        """Stop the runs in progress, where the library allows it. The model stays usable."""
        self._engine.cancel()

    def close(self) -> None:
        """Release the model, without waiting for a run in progress."""
        self._closed = True
        self._engine.close()
