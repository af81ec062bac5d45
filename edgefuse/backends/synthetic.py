"""Made-up readings that come out the same on every machine, and hold nothing of the user's."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.artifact.reference import Recipe

if TYPE_CHECKING:
    from edgefuse.backends.inputs import Preparer

# Lengths to try for axes that a model leaves open, until it accepts one.
OPEN_SIZES = (64, 224, 512, 256, 4096, 16000, 1)


def recipe_for(preparer: Preparer, open_size: int) -> Recipe:
    """Describe readings that span a quantised input, or reach a float input as 0 to 1."""
    from edgefuse.backends.engine import integer_range

    given = list(preparer.spec.size)
    if len(given) != preparer.shape.count(None):
        given = [open_size] * len(preparer.shape)
    shape = [given.pop(0) if size is None else size for size in preparer.shape]
    tensor, ends = preparer.tensor, np.array([0.0, 1.0])
    if not tensor.dtype.startswith("float"):
        # Wide integers are usually indexes, and only the first few are sure to exist.
        if np.dtype(tensor.dtype).itemsize <= 2:
            ends = np.array(integer_range(tensor.dtype))
        if preparer.takes_pixels or preparer.spec.quantised or not tensor.scale:
            return Recipe(shape, tensor.dtype, *ends.tolist())
        ends = tensor.dequantise(ends)
    low, high = ((end * preparer.std + preparer.mean).tolist() for end in ends)
    return Recipe(shape, "float32", low, high)


def make_reading(recipe: Recipe, seed: int) -> np.ndarray:
    """Return noise on a ramp, in shares that vary with the seed so that outputs vary too."""
    size = math.prod(recipe.shape)
    draws = _uniform(size + 3, seed)
    (level, slope, spread), noise = draws[:3], draws[3:]
    ramp = np.arange(size) / size
    unit = (1 - spread) * (slope * ramp + (1 - slope) * level) + spread * noise
    low, high = np.array(recipe.low), np.array(recipe.high)
    values = low + (high - low) * unit.reshape(recipe.shape)
    return np.asarray(values if recipe.dtype == "float32" else np.rint(values), recipe.dtype)


def _uniform(size: int, seed: int) -> np.ndarray:
    """SplitMix64, in [0, 1). numpy's generators may change their streams between versions."""
    word = np.uint64
    bits = (np.arange(1, size + 1, dtype=word) + word(seed % 2**32 << 32)) * word(
        0x9E3779B97F4A7C15
    )
    bits = (bits ^ (bits >> word(30))) * word(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> word(27))) * word(0x94D049BB133111EB)
    return ((bits ^ (bits >> word(31))) >> word(40)) / 2.0**24
