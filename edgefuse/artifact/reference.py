"""A model's outputs on synthetic inputs, kept to test that it still gives them somewhere else."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse.config.kinds import Traits
from edgefuse.errors import ModelError

ROWS = 16
EDGE_ROWS = range(13, ROWS)  # these lie at the ends of the range; the others are typical
RANKS = (0.0, 0.01, 0.1, 0.5, 0.9, 0.99, 1.0)  # of a recipe's quantiles
MOST_VALUES = 1 << 26  # in one synthetic reading
_MOST_COLUMNS = 48
_DETECTORS_CUT = 0.4  # a detector may drop any box below about this score


class Recipe(NamedTuple):
    """How to make one reading. Plain values, so that a reference can carry it as JSON."""

    shape: list[int]
    dtype: str
    low: list[float] | float  # may be per channel, shaped to broadcast
    high: list[float] | float
    # (len(RANKS) - 2, ...), each shaped like `low`. Without them the reading is noise on a ramp.
    quantiles: list[float] | None = None


@dataclass(eq=False)
class Reference:
    """What the artifact keeps of a model's behaviour."""

    recipes: str  # JSON: {reading: Recipe}; row i is made with seed i
    width: int
    columns: np.ndarray  # int32 (rows, kept): which outputs were kept
    outputs: np.ndarray  # float32 (rows, kept); NaN where the model gave no number
    tolerance: float

    @classmethod
    def of(cls, recipes: dict[str, Recipe], outputs: np.ndarray, tolerance: float) -> Reference:
        """Keep each row's largest outputs, which decide, and an even sample of the others."""
        rows, width = outputs.shape
        columns = np.tile(np.arange(width), (rows, 1))
        if width > _MOST_COLUMNS:
            half = _MOST_COLUMNS // 2
            largest = np.argsort(-outputs, axis=1, kind="stable")[:, :half]
            columns = np.hstack([largest, columns[:, np.arange(half) * width // half]])
        kept = np.take_along_axis(outputs, columns, axis=1)
        return cls(json.dumps(recipes), width, columns.astype(np.int32), kept, tolerance)

    def read_recipes(self) -> dict[str, Recipe]:
        """Return the recipes, having checked every field: they come from an artifact."""
        try:
            recipes = {name: Recipe(*fields) for name, fields in json.loads(self.recipes).items()}
            is_valid = (
                all(map(_is_valid, recipes.values()))
                and self.columns.dtype.kind == "i"
                and self.columns.shape == self.outputs.shape
                and self.columns.ndim == 2
                and len(self.columns) <= ROWS
                and 0 <= self.columns.min() <= self.columns.max() < self.width
            )
        except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ModelError("the artifact's reference outputs are damaged. Fit it again.")
        return recipes

    def difference(self, outputs: np.ndarray, rows: range, traits: Traits, coarse: bool) -> float:
        """Measure outputs (len(rows), width) against the reference, as a share of its spread."""
        expected = self.outputs[rows]
        found = np.take_along_axis(outputs, self.columns[rows], 1)
        known = np.isfinite(expected)
        if not np.isfinite(found[known]).all():
            return math.inf
        if not known.any():
            return 0.0
        if traits.has_boxes:
            was_cut = (found * expected == 0) & (found + expected < _DETECTORS_CUT)
            found = np.where(was_cut, expected, found)
        expected, found = (
            _as_evidence(np.where(known, values, 0), traits, coarse) for values in (expected, found)
        )
        spread = math.sqrt(np.mean(expected[known] ** 2))
        if traits.holds_prior or traits.has_boxes:
            spread = max(spread, 1.0)  # nats: a model that is indifferent to noise has no spread
        return math.sqrt(np.mean((found - expected)[known] ** 2)) / max(spread, 1e-6)


def _is_valid(recipe: Recipe) -> bool:
    shape = tuple(recipe.shape)
    inner = recipe.quantiles
    ends = np.array([recipe.low, *(inner or ()), recipe.high], np.float64)
    return (
        0 < math.prod(shape) <= MOST_VALUES
        and np.broadcast_shapes(ends.shape[1:], shape) == shape
        and np.dtype(recipe.dtype).kind in "biuf"
        and (inner is None or len(ends) == len(RANKS))
        and bool(np.isfinite(ends).all())
    )


def _as_evidence(values: np.ndarray, traits: Traits, coarse: bool) -> np.ndarray:
    """Put outputs on the scale on which a calibration sees them."""
    values = values.astype(np.float64)
    floor = 0.02 if coarse else 1e-4
    if traits.has_boxes:
        return np.log1p(np.maximum(values, 0) / floor)
    if traits.is_probability:
        if values.shape[1] == 1:
            return np.diff(_as_evidence(np.hstack([1 - values, values]), traits, coarse), axis=1)
        values = np.log(np.maximum(values, 0) + floor)
    if traits.holds_prior and values.shape[1] > 1:
        values -= values.mean(axis=1, keepdims=True)  # softmax is shift-invariant
    return values
