"""The check on each reading: is a model's input, or a signal's output, like those in fitting?"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.fusion.arrays import extremes, may_have_any, rows_innermost
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.screen import LARGEST
from edgefuse.fusion.shapes import is_real, need
from edgefuse.health.veto import FAR

UNBOUNDED = 1e19
INPUT_PROBLEMS = (reasons.FLAT, reasons.FAR_INPUT, reasons.NOISY)
_MOST_SHIFT = 100  # times the widest gap
_MOST_CHANNELS = 16
_MOST_FEATURES = 64  # up to here each value of a vector has a range of its own
_SHORTEST_SERIES = 16  # from here an axis is a series, which has a level and a roughness
_FLAT_ROUGHNESS = 4.0  # of 8-bit pixels: steps of two levels, as from noise behind a lens cap
_DEAD_LEVEL = 20  # of 8-bit pixels, just over the black of video
_MOST_SAMPLED = 1024  # values that are looked at, of a larger input


@dataclass(eq=False)
class OutputRange:
    """Where a signal's outputs lay in fitting. One more than `slack` outside it is far.

    Of log-odds only the gap from the lowest column to the highest counts, since softmax is
    shift-invariant; `high - low` is then the widest gap.
    """

    low: float
    high: float
    slack: float
    is_log_odds: bool = False
    first_is_zero: bool = False  # one log-odds value, widened to two columns

    def is_far(self, least: Any, most: Any) -> Any:
        """Say it of outputs with these extremes, which are numbers or arrays alike."""
        if not self.is_log_odds:
            return (least < self.low - self.slack) | (most > self.high + self.slack)
        widest = self.high - self.low + 2 * self.slack
        # No shift changes a softmax, but a vast one is an error code, and drowns the gaps.
        largest = abs(self.low + self.high) + _MOST_SHIFT * widest
        return (most - least > widest) | (most > largest) | (least < -largest)

    def pull_in(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return outputs (rows, width) with far ones at the edge, and bool (rows, 1) for those."""
        least, most = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
        # The screen refuses what is larger still.
        is_far = self.is_far(least, most) & (least >= -LARGEST) & (most <= LARGEST)
        if not may_have_any(is_far):
            return x, is_far
        if self.is_log_odds:
            span = np.float32(self.high - self.low)
            edge = (x - x[:, :1]) * (span / np.maximum(most - least, span))
        else:
            edge = x.clip(np.float32(self.low), np.float32(self.high))
        return np.where(is_far, edge, x), is_far

    def check(self, width: int) -> None:
        """Raise a ValueError unless it suits outputs of this width."""
        need(-UNBOUNDED <= self.low < self.high <= UNBOUNDED, "an output's range")
        need(0 <= self.slack <= UNBOUNDED and width > 0, "an output's range")
        need(not self.first_is_zero or (self.is_log_odds and width == 2), "an output's range")


def pulled_in(outputs: Outputs, ranges: Mapping[int, OutputRange]) -> Outputs:
    """Return outputs with the far ones at the edge of their range, and marked in `odd`."""
    for s, limits in ranges.items():
        if (x := outputs.values[s]) is None:
            continue
        least, most = extremes(x)
        if not (math.isnan(least) or limits.is_far(least, most)):
            continue
        with np.errstate(all="ignore"):
            x, is_far = limits.pull_in(rows_innermost(x.astype(np.float32, copy=False)))
        if may_have_any(is_far):
            values = [*outputs.values[:s], x, *outputs.values[s + 1 :]]
            odd = is_far * (np.arange(len(values)) == s) * np.int16(FAR)
            odd = odd if outputs.odd is None else np.maximum(outputs.odd, odd)
            outputs = replace(outputs, values=values, odd=odd)
    return outputs


class Gauge:
    """Measures inputs of one shape: a short vector by its values, and a series or a picture by
    each channel's mean, level (mean square) and roughness (mean squared successive difference).

    Attributes
    ----------
    n_values, n_channels : the measures are the values, the means, the levels, the whole input's
        level, and the roughnesses
    is_series : whether it has several axes, and a long one: it is no vector of features
    sample : the index that thins one input to what is measured
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        axes = sorted((a for a in range(len(shape)) if shape[a] > 1), key=lambda a: -shape[a])
        size, is_series = math.prod(shape), max(shape, default=1) >= _SHORTEST_SERIES
        channel = axes[-1:] if len(axes) > 1 and shape[axes[-1]] <= _MOST_CHANNELS else []
        self.n_values = size if size <= _MOST_FEATURES and (len(axes) < 2 or not is_series) else 0
        self.n_channels = 0 if self.n_values and not is_series else 1
        if self.n_channels and channel:
            self.n_channels = shape[channel[0]]
        self.is_series = is_series and len(axes) > 1 and not self.n_values
        along = [a for a in axes if a not in channel]
        # An odd stride, so as not to fall in step with a tone or a sensor's own mosaic.
        stride = math.ceil((size / _MOST_SAMPLED) ** (1 / max(len(along), 1))) | 1
        self.sample: Any = (
            ...,
            *(slice(None, None, stride if a in along else 1) for a in range(len(shape))),
        )
        order = [a for a in range(len(shape)) if a not in channel] + channel
        self._order = None if order == sorted(order) else (0, *(a + 1 for a in order))
        n_steps = math.prod(len(range(0, shape[a], stride)) for a in along)
        self._mean = np.full(n_steps, 1 / n_steps, np.float32)
        each = np.eye(max(self.n_channels, 1), dtype=np.float32)
        self._with_mean = np.hstack((each, each.mean(axis=1, keepdims=True)))

    def measure(self, x: np.ndarray) -> np.ndarray:
        """Return float32 (rows, measures) for sampled inputs, float32 (rows, ...)."""
        if not self.n_channels:
            return x.reshape(len(x), -1)
        series = x if self._order is None else x.transpose(self._order)
        series = series.reshape(len(x), -1, self.n_channels)
        steps = series[:, 1:] - series[:, :-1]
        steps *= steps
        levels = self._mean @ (series * series) @ self._with_mean
        parts = [self._mean @ series, levels, self._mean[1:] @ steps]
        return np.concatenate([x.reshape(len(x), -1), *parts] if self.n_values else parts, axis=1)


gauge_for = functools.lru_cache(64)(Gauge)


def is_flat(x: np.ndarray, only_dead: bool) -> np.ndarray:
    """Return bool (rows,): where no channel of readings (rows, ...) varies. It needs no range.

    With `only_dead`, it must also be a picture with a channel at zero, which no scene gives: black,
    or a decoder's green or blue.
    """
    gauge = gauge_for(x.shape[1:])
    n = gauge.n_channels
    is_pixels = x.dtype == np.uint8
    sample = x[gauge.sample]
    with np.errstate(all="ignore"):
        measures = gauge.measure(sample.astype(np.float32))
    flat = (measures[:, -n:].max(axis=1) <= _FLAT_ROUGHNESS * is_pixels) & (n > 0)
    if only_dead:
        return flat & is_pixels & (sample.reshape(len(x), -1).min(axis=1) < _DEAD_LEVEL)
    return flat


class Extremes(NamedTuple):
    """The least and the most of each of a `Gauge`'s measures, over `n_rows` inputs."""

    least: np.ndarray
    most: np.ndarray
    n_channels: int
    is_quantised: bool
    n_rows: int


# By signal and reading. None where an open axis made the measures differ from row to row.
ExtremesByInput = dict[tuple[str, str], Extremes | None]


def include(known: ExtremesByInput, more: ExtremesByInput) -> None:
    """Widen what is `known`."""
    for key, new in more.items():
        if key not in known:
            known[key] = new
        elif (old := known[key]) and new and _form(old) == _form(new):
            least, most = np.fmin(old.least, new.least), np.fmax(old.most, new.most)
            known[key] = old._replace(least=least, most=most, n_rows=old.n_rows + new.n_rows)
        else:
            known[key] = None


def _form(extremes: Extremes) -> tuple[int, int]:
    return extremes.n_channels, len(extremes.least)


@dataclass(eq=False)
class InputRange:
    """The limits on one reading, as one model is given it.

    Attributes
    ----------
    signal : whose model that is
    limits : float32 (2, measures), the least and the most of each of a `Gauge`'s measures
    n_channels : that gauge's
    """

    signal: str
    limits: np.ndarray
    n_channels: int

    def problems(self, measures: np.ndarray) -> dict[int, str]:
        """Return {row: what is wrong with it}, for the odd ones among measures (rows, measures)."""
        low, high = self.limits
        if measures.shape[1] != len(low):  # an open axis, at a size that fitting never saw
            return {}
        under = measures < low
        over = measures > high
        if not may_have_any(is_outside := under | over):
            return {}
        split = len(low) - self.n_channels
        kinds = (under[:, split:], is_outside[:, :split], over[:, split:])
        found = np.array([kind.any(axis=1) for kind in kinds])
        rows = np.flatnonzero(found.any(axis=0)).tolist()
        return {row: INPUT_PROBLEMS[found[:, row].argmax()] for row in rows}

    def check(self) -> None:
        """Raise a ValueError unless its parts fit together."""
        need(is_real(self.limits, 2) and len(self.limits) == 2, "an input's range")
        need(0 <= 3 * self.n_channels <= self.limits.shape[1], "an input's range")
