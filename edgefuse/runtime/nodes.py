"""A node is the work between readings and an output: one model on one input, run once."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgefuse.config.spec import SignalSpec
from edgefuse.config.values import as_numbers
from edgefuse.errors import ReadingError, UnusableReading
from edgefuse.fusion import reasons
from edgefuse.fusion.screen import Screen
from edgefuse.models.boxes import SHOWN_SCORE, Crop, Crops, Found
from edgefuse.runtime.inspection import Inspection, Inspector, of_channels, of_windows
from edgefuse.runtime.readings import Lazy, side_by_side

if TYPE_CHECKING:
    from edgefuse.models.feeding import Fed, Feeder
    from edgefuse.models.model import Feed, Model

Shared = dict[Hashable, Any]  # what one row's nodes have in common, such as a decoded picture
STREAM = "stream"  # in `Shared`: the row's site and group, by which a model keeps its state
_WHAT_RUNS = ("model", "input", "inputs", "constants", "state", "keep_state", "output", "format")
_HOW_IT_RUNS = ("place", "threads", "timeout_ms", "missing_value", "range", "crop", "window")


class Result(NamedTuple):
    """A node's output on one row, or None and the reason. `seen` is of its inputs."""

    output: Any = None
    reason: str | None = None
    seen: Inspection | None = None


@dataclass
class NodeOutputs:
    """A node's results on a block's rows, as far as it has run.

    Attributes
    ----------
    outputs : float32 (rows, width), NaN where it has none; or object (rows,)
    reasons, seen : by row, as in `Result`, where it has any
    found : by row, a detector's boxes
    crops : by row, the output on each box of a crop; `outputs` has the best box's
    """

    outputs: np.ndarray
    is_done: np.ndarray
    reasons: dict[int, str] = field(default_factory=dict)
    seen: dict[int, Inspection] = field(default_factory=dict)
    found: dict[int, Found] = field(default_factory=dict)
    crops: dict[int, Crops] = field(default_factory=dict)

    def put(self, row: int, result: Result) -> None:
        output, reason, seen = result
        self.is_done[row] = True
        if isinstance(output, Found):
            self.found[row] = output
            output = output.scores
        elif isinstance(output, Crops):
            self.crops[row] = output
            output = next(iter(output.values()))
        if reason is None:
            self.outputs[row] = output
        else:
            self.reasons[row] = reason
        if seen:
            self.seen[row] = seen


def node_key(spec: SignalSpec, readings: tuple[str, ...]) -> Hashable:
    """Equal for signals and crops that can share one run of their model."""
    inputs = tuple(spec.reads) if isinstance(spec.reads, dict) else ()
    n_labels = len(spec.labels or ()) if spec.traits.has_boxes else None
    keys = [getattr(spec, key) for key in (*_WHAT_RUNS, *_HOW_IT_RUNS)]
    return readings, inputs, n_labels, repr(keys)


def reading_screen(spec: SignalSpec, is_output: bool = False) -> Screen:
    """Return the checks that a signal declares for its numeric readings."""
    missing_value = None if spec.missing_value is None else float(spec.missing_value)
    return Screen(spec.range, missing_value, is_output)


class Node:
    """Timeouts, state and failures belong to it, however many signals view its output.

    With no model its output is its reading, and its only work is to call a reading function.
    A detector's output is a `Found`, a crop's is `Crops`, and any other model's float32 (width,).

    Attributes
    ----------
    name, spec : those of the first signal or crop that uses it
    detector, crop : the node that it runs after, and which of that one's boxes it sees
    min_score : for a detector, the weakest box that anything has a use for
    inspect : measures the model's inputs for health and the log, if either needs it
    """

    detector: Node | None = None
    crop: Crop | None = None
    min_score = SHOWN_SCORE
    inspect: Inspector | None = None
    feeder: Feeder

    def __init__(
        self,
        name: str,
        spec: SignalSpec,
        readings: tuple[str, ...],
        open_model: Callable[[], Model] | None = None,
    ) -> None:
        self.name = name
        self.spec = spec
        self.readings = readings
        self._open = open_model
        self.model = None if open_model is None else open_model()
        self._screen = Screen() if spec.traits.is_category else reading_screen(spec)
        self._batch_model: Model | None = None
        self._batch_lock = threading.Lock()
        if self.model is not None:
            from edgefuse.models.feeding import Feeder

            self.feeder = Feeder(self.model)

    def follow(self, detector: Node, crop: Crop) -> None:
        """Make it the second link of a chain."""
        self.detector = detector
        self.crop = crop
        detector.min_score = min(detector.min_score, crop.min_score)

    def run(self, given: Mapping[str, Any], shared: Shared, model: Model | None = None) -> Result:
        """Return its result for one row. Raises `ReadingError` for a reading of the wrong form.

        Its detector runs first, unless that one's result is in `shared`. `model` is a copy to use
        in place of its own.
        """
        model = model or self.model
        try:
            readings = {name: given.get(name) for name in self.readings}
            readings = {name: x() if isinstance(x, Lazy) else x for name, x in readings.items()}
        except Exception as error:  # the user's sensor code may raise anything
            return Result(reason=reasons.error(error))
        if reason := self.refusal(readings):
            return Result(reason=reason)
        if model is None:
            joined = side_by_side({name: [x] for name, x in readings.items()}, self.readings)
            return Result(None if joined is None else joined[0])
        if self.spec.keep_state:
            model.continue_stream(shared.get(STREAM))
        try:
            if not self.feeder.passes(readings):
                return self._run_on_media(model, readings, shared)
            if (feed := shared.get(model.input_key)) is None:
                feed = shared[model.input_key] = model.prepare(readings)
            return Result(model.run(feed), None, self._inspected(feed, {}))
        except ReadingError:
            raise
        except UnusableReading as problem:
            is_absent = str(problem) == reasons.ABSENT
            return Result(reason=reasons.ABSENT if is_absent else reasons.NOT_FINITE)
        except Exception as error:  # each inference library has its own exception types
            return Result(reason=reasons.error(error))

    def run_whole(self, picture: Any) -> np.ndarray:
        """Return its model's output on a whole `Picture`, with no crop."""
        assert self.model is not None
        decoded = {self.readings[0]: picture}
        return self._infer(self.model, self.feeder.feed(decoded, {}, None), decoded).output

    def refusal(self, readings: Mapping[str, Any]) -> str | None:
        """Return why it cannot run, as far as that shows without calling or decoding a reading."""
        found = None
        for name in self.readings:
            if (reason := self._refusal_of(name, readings.get(name))) == reasons.ABSENT:
                return reason
            found = found or reason
        return found

    def validated(self, name: str, reading: Any) -> Any:
        """Return a reading with any file decoded, or raise `ReadingError`. No model runs."""
        if self.model is not None and not self._refusal_of(name, reading):
            with contextlib.suppress(UnusableReading):
                reading = self.feeder.validated(name, reading)
        return reading

    @contextlib.contextmanager
    def spare_model(self) -> Iterator[Model]:
        """Lend a copy of the model, so that a batch leaves the live state alone."""
        assert self._open is not None
        with self._batch_lock:
            self._batch_model = self._batch_model or self._open()
            yield self._batch_model

    def close(self) -> None:
        for model in filter(None, (self.model, self._batch_model)):
            model.close()

    def _run_on_media(self, model: Model, readings: Mapping[str, Any], shared: Shared) -> Result:
        decoded = self.feeder.decode(readings, shared)
        for x in decoded.values():
            is_checked = self._screen.has_checks or type(x) is np.ndarray
            if is_checked and (reason := self._screened(self.feeder.numbers(x, self.spec.range))):
                return Result(reason=reason)
        if self.detector is None or self.crop is None:
            return self._infer(model, self.feeder.feed(decoded, shared, None), decoded)
        first = shared.get(self.detector) or self.detector.run(readings, shared)
        if first.reason or not (regions := self.crop.regions(first.output)):
            return Result(reason=first.reason or reasons.NOTHING_FOUND, seen=first.seen)
        crops = Crops()
        # A model that keeps its state can follow only one of the boxes.
        for box in list(regions)[: 1 if self.spec.keep_state else None]:
            fed = self.feeder.feed(decoded, shared, regions[box])
            crops[box] = self._infer(model, fed, decoded).output
        return Result(crops, None, first.seen)

    def _infer(self, model: Model, fed: Fed, decoded: Mapping[str, Any]) -> Result:
        if model.detector is not None:
            [[feed]] = fed.feeds
            seen = self._inspected(feed, decoded)
            return Result(Found(model.detect(feed), fed, self.min_score), None, seen)
        by_channel = (self._run_channel(model, feeds, decoded) for feeds in fed.feeds)
        outputs, _, channels = zip(*by_channel, strict=True)
        return Result(model.join_channels(outputs), None, of_channels(channels))

    def _run_channel(
        self, model: Model, feeds: Iterable[Feed], decoded: Mapping[str, Any]
    ) -> Result:
        """Run on one picture, or on each window of one channel of a sound."""
        runs = ((self._inspected(feed, decoded), model.run(feed)) for feed in feeds)
        windows, outputs = zip(*runs, strict=True)
        return Result(model.output.pool(outputs), None, of_windows(windows))

    def _inspected(self, feed: Feed, decoded: Mapping[str, Any]) -> Inspection:
        found = self.inspect([x[None] for x in feed], decoded) if self.inspect else {}
        return found.get(0) or Inspection()

    def _refusal_of(self, name: str, reading: Any) -> str | None:
        if reading is None:
            return reasons.ABSENT
        if self.model is not None and self.feeder.needs_decoding(name, reading):
            return None
        return self._screened(as_numbers(reading))

    def _screened(self, x: np.ndarray | None) -> str | None:
        if x is None or not x.size:
            return None  # the model's own input explains what is wrong with it
        # With nothing declared, only a reading that is NaN throughout can be refused.
        return self._screen.reason(x) if self._screen.has_checks or math.isnan(x.item(0)) else None
