"""A model's outputs on synthetic inputs, kept to test that it still gives them somewhere else."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse.errors import ModelError

ROWS = 6
MOST_VALUES = 1 << 26  # in one synthetic reading
_MOST_COLUMNS = 48
# The error allowed, as a share of the outputs' spread. Float16 arithmetic stays well inside the
# first. The second covers integer kernels, which round differently from one CPU to the next.
FLOAT_TOLERANCE = 0.03
QUANTISED_TOLERANCE = 0.2


class Recipe(NamedTuple):
    """How to make one reading. Plain values, so that a reference can carry it as JSON."""

    shape: list[int]
    dtype: str
    low: list[float] | float  # may be per channel, shaped to broadcast
    high: list[float] | float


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
            sound = (
                all(0 < math.prod(recipe.shape) <= MOST_VALUES for recipe in recipes.values())
                and all(np.dtype(recipe.dtype).kind in "biuf" for recipe in recipes.values())
                and self.columns.dtype.kind == "i"
                and self.columns.shape == self.outputs.shape
                and self.columns.shape[0] == ROWS
                and self.columns.ndim == 2
                and 0 <= self.columns.min() <= self.columns.max() < self.width
            )
        except (ValueError, TypeError, AttributeError, RecursionError):
            sound = False
        if not sound:
            raise ModelError("the artifact's reference outputs are damaged. Fit it again.")
        return recipes

    def difference(self, outputs: np.ndarray, kind: str, coarse: bool) -> float:
        """Measure outputs (rows, width) against the reference, as a share of its spread."""
        found = np.take_along_axis(outputs, self.columns, axis=1)
        known = np.isfinite(self.outputs)
        if not np.isfinite(found[known]).all():
            return math.inf
        if not known.any():
            return 0.0
        expected, found = (
            _as_evidence(np.where(known, values, 0), kind, coarse)
            for values in (self.outputs, found)
        )
        spread = math.sqrt(np.mean(expected[known] ** 2))
        if kind in ("logits", "probabilities"):
            spread = max(spread, 1.0)  # nats: a model that is indifferent to noise has no spread
        return math.sqrt(np.mean((found - expected)[known] ** 2)) / max(spread, 1e-6)


def _as_evidence(values: np.ndarray, kind: str, coarse: bool) -> np.ndarray:
    """Put outputs on the scale on which a calibration sees them."""
    values = values.astype(np.float64)
    if kind == "probabilities":
        if values.shape[1] == 1:
            values = np.hstack([1 - values, values])
            return np.diff(_as_evidence(values, kind, coarse), axis=1)
        values = np.log(np.maximum(values, 0) + (0.02 if coarse else 1e-4))
    if kind in ("logits", "probabilities") and values.shape[1] > 1:
        values -= values.mean(axis=1, keepdims=True)
    return values
