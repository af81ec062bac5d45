"""The part of a signal's calibration that is not linear: its output in, features out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache

import numpy as np

from edgefuse.config.values import TRUTH_WORDS, as_truths
from edgefuse.fusion.arrays import rows_innermost
from edgefuse.fusion.curves import Step, column_curves, value_curves
from edgefuse.fusion.screen import Screen
from edgefuse.fusion.shapes import is_index, is_real, need
from edgefuse.fusion.softmax import log_softmax, softmax


@dataclass(eq=False)
class SignalMap:
    """Turns one signal's output into the features that the fuser's terms weigh.

    The steps run in the order of the attributes, and each is skipped when it is None.

    Attributes
    ----------
    width : int
        Numbers in the output; 0 for a category.
    owners : int array (width,)
        For an embedding: the feature that each similarity counts towards. The highest is kept.
    zero : float
        For probabilities: added before the log, so that it is what a quantised zero stands for.
    odds : bool
        With `zero`: each column is a probability of its own, and becomes its log-odds.
    sharpness : float
        The columns are multiplied by it and made into log-probabilities.
    curve : float array (2, knots)
        The points of a piecewise-linear curve, applied to each column and level beyond its ends.
    values, table : names, and float array (values, features)
        For a category: the evidence of each value seen in fitting.
    period : float
        For a cyclic category: `table` holds evenly spaced points of the cycle, the first at 0.
    knots, heights : float arrays (knots,) and (knots, features)
        For a value: the points of a piecewise-linear curve for each feature, level beyond its ends.
    take : int array (features,)
        The column that each feature is copied from; -1 gives 0.
    shares : float
        The softmax of the features times this is joined to them, as further features.
    """

    width: int
    owners: np.ndarray | None = None
    zero: float | None = None
    sharpness: float | None = None
    curve: np.ndarray | None = None
    values: tuple[str, ...] = ()
    table: np.ndarray | None = None
    period: float | None = None
    take: np.ndarray | None = None
    shares: float | None = None
    odds: bool = False
    knots: np.ndarray | None = None
    heights: np.ndarray | None = None

    @property
    def n_inputs(self) -> int:
        """The numbers that the first step takes: the output, or for a category its table's row."""
        return self.width if self.table is None else self.table.shape[1]

    @property
    def n_columns(self) -> int:
        """How many columns `take` chooses from."""
        if self.heights is not None:
            return self.heights.shape[1]
        return self.n_inputs if self.owners is None else int(self.owners.max()) + 1

    @property
    def n_features(self) -> int:
        n_taken = self.n_columns if self.take is None else len(self.take)
        return n_taken if self.shares is None else 2 * n_taken

    @cached_property
    def screen(self) -> Screen:
        is_softmax = self.zero is not None and not self.odds
        return Screen(is_output=True, is_softmax=is_softmax, is_sigmoid=self.odds)

    @property
    def form(self) -> tuple[object, ...]:
        """Equal for maps that have the same steps, and so can run as one."""
        shared = (self.owners, self.take, self.knots, self.heights)
        layout = (None if x is None else x.tobytes() for x in shared)
        steps = (self.zero, self.sharpness, self.curve, self.shares)
        return self.n_inputs, self.odds, *layout, *(step is None for step in steps)

    def features(self, x: np.ndarray) -> np.ndarray:
        """Return features (rows, n) for outputs (rows, width), or for a category's keys (rows,)."""
        x = rows_innermost(self.inputs(x))[:, None]
        for step in feature_steps([self]):
            x = step(x)
        return x[:, 0]

    def inputs(self, x: np.ndarray) -> np.ndarray:
        """Return float32 (rows, `n_inputs`): outputs as they are, or rows of `table`."""
        if x.ndim == 1:
            keys = x.tolist()
            distinct = {key: i for i, key in enumerate(set(keys))}
            found = np.array([*map(self._row_of, distinct)]).reshape(-1, self.n_inputs)
            x = found.take(np.fromiter(map(distinct.get, keys), np.intp), axis=0)
        return x.astype(np.float32, copy=False)

    def look_up(self, at: np.ndarray) -> np.ndarray:
        """Return the table's rows for indexes (rows,), or for points from 0 to 1 on its cycle."""
        table = self._closed_table
        if self.period is None:
            return np.take_along_axis(table, at.astype(np.intp)[:, None], 0)
        last = len(table) - 1
        position = at[:, None] * last
        below = np.where(position < last, position, last - 1).astype(np.intp)
        start, end = np.take_along_axis(table, below, 0), np.take_along_axis(table, below + 1, 0)
        return start + (end - start) * (position - below)

    def check(self) -> None:
        """Raise a ValueError unless the steps fit together."""
        need(self.width >= 0 and (self.width == 0) == (self.table is not None), "a map's width")
        if self.table is not None:
            need(is_real(self.table, 2), "a category's table")
            is_cycle = self.period is not None and self.period > 0 and len(self.table) > 0
            is_list = self.period is None and len(self.table) == len(self.values)
            need(is_cycle or is_list, "a category's values")
            need(self.owners is None and self.zero is None, "a category's map")
        if self.owners is not None:
            need(is_index(self.owners, 0, self.width), "a gallery's classes")
            need(len(self.owners) == self.width, "a gallery's size")
            need(bool(np.bincount(self.owners).all()) and self.zero is None, "a gallery's classes")
        need(not self.odds if self.zero is None else self.zero > 0, "the value of zero")
        if self.curve is not None:
            need(is_real(self.curve, 2) and len(self.curve) == 2, "a curve's shape")
            need(
                self.curve.size > 0 and bool((np.diff(self.curve[0]) > 0).all()), "a curve's knots"
            )
        need((self.knots is None) == (self.heights is None), "a value's curves")
        if self.knots is not None and self.heights is not None:
            need(self.width == 1 and is_real(self.knots, 1) and is_real(self.heights, 2), "a value")
            is_rising = bool((self.knots[1:] > self.knots[:-1]).all())
            need(is_rising and len(self.heights) == len(self.knots) > 0, "a value's knots")
        need(self.take is None or is_index(self.take, -1, self.n_columns), "a map's columns")

    @cached_property
    def _row_of(self) -> Callable[[str], np.ndarray]:
        @lru_cache(1024)
        def row_of(key: str) -> np.ndarray:
            index = self._index.get(key, len(self.values))
            return self.look_up(
                np.array([cycle_position(key, self.period) if self.period else index])
            )

        return row_of

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _closed_table(self) -> np.ndarray:
        """`table` with one more row: NaN for an unseen value, or the start of the cycle again."""
        assert self.table is not None
        last = self.table[0] if self.period else np.full(self.table.shape[1], np.nan)
        return np.vstack((self.table, last))

    @cached_property
    def _index(self) -> dict[str, int]:
        index = {value: i for i, value in enumerate(self.values)}
        meant = {key: i for i, key in enumerate(as_truths(self.values) or ())}
        if len(meant) == len(index):  # ON is true, and true is on
            spelt = {word: meant.get(value) for word, value in TRUTH_WORDS.items()}
            index |= {word: i for word, i in spelt.items() if i is not None}
        return index


def feature_steps(maps: Sequence[SignalMap]) -> list[Step]:
    """Return the steps from inputs to features, for maps of one `form`."""
    first = maps[0]
    steps = []

    def each(name: str) -> np.ndarray:
        return np.array([[getattr(m, name)] for m in maps], np.float32)

    if first.owners is not None:
        steps.append(_best_of_each(first.owners))
    if first.zero is not None:
        zero = each("zero")
        if first.odds:
            steps.append(lambda x: np.log((x + zero) / (np.abs(1 - x) + zero)))
        else:
            steps.append(lambda x: np.log(x + zero))
    if first.sharpness is not None:
        sharpness = each("sharpness")
        steps.append(lambda x: log_softmax(x * sharpness))
    if first.curve is not None:
        steps.append(column_curves([m.curve for m in maps if m.curve is not None]))
    if first.knots is not None and first.heights is not None:
        steps.append(value_curves(first.knots, first.heights))
    take = first.take
    if take is not None and not np.array_equal(take, range(first.n_columns)):
        is_taken = (take >= 0).astype(np.float32)
        steps.append(lambda x: x[..., take] * is_taken)
    if first.shares is not None:
        scale = each("shares")
        steps.append(lambda x: np.concatenate((x, softmax(x * scale)), axis=-1))
    return steps


def _best_of_each(owners: np.ndarray) -> Step:
    order = np.argsort(owners, kind="stable")
    starts = np.searchsorted(owners[order], np.arange(owners.max() + 1))
    return lambda x: np.maximum.reduceat(x[..., order], starts, axis=-1)


def cycle_position(key: str, period: float) -> float:
    """Return how far round the cycle a category's key is, from 0 to 1; NaN if not a number."""
    try:
        parts = enumerate(key.split(":", 2))  # 13:30 is 13.5
        return sum(float(part) / 60**i for i, part in parts) % period / period
    except ValueError:
        return math.nan
