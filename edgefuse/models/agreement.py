"""Records how a model answers synthetic readings, and checks another back end against it.

The readings follow rounded quantiles of the fit rows, so they reach what real ones reach.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from edgefuse.artifact.reference import EDGE_ROWS, RANKS, ROWS, Recipe, Reference
from edgefuse.errors import ModelError
from edgefuse.models.inputs import Preparer
from edgefuse.models.model import Model

Sampler = Callable[[str, int], list[np.ndarray]]  # up to so many examples of the named reading

# The error allowed, as a share of the outputs' spread. Float16 arithmetic stays well inside the
# first, and a sound int8 build inside the second.
FLOAT_TOLERANCE = 0.03
QUANTISED_TOLERANCE = 0.25
_COARSE_FROM = 0.2  # a reference with this tolerance is of a quantised or noisy model
_FIRST_ROWS = range(2)
_SAMPLED_VALUES = 1 << 18
_FEWEST_READINGS = 16
_MOST_READINGS = 1000
_MOST_FEATURES = 256
_MOST_CHANNELS = 16


def record_reference(model: Model, sample: Sampler) -> Reference:
    """Record outputs on readings like those sampled. This resets any kept state."""
    recipes = {
        p.reading: _fitted_recipe(p, model.recipes[p.reading], sample) for p in model.preparers
    }
    coarse = model.is_quantised
    traits = model.spec.traits
    tolerance = QUANTISED_TOLERANCE if coarse else FLOAT_TOLERANCE
    reference = Reference.of(recipes, model.outputs_on(recipes, range(ROWS)), tolerance)
    # A model that samples, as with dropout left on, does not even agree with itself.
    for rows in (_FIRST_ROWS, range(ROWS)):
        noise = reference.difference(model.outputs_on(recipes, rows), rows, traits, coarse)
        if noise == 0:
            break
    if noise > tolerance / 10:
        reference.tolerance = min(tolerance + 4 * noise, 1e6)
    return reference


def check_reference(model: Model, reference: Reference, as_fitted: bool = False) -> None:
    """Raise `ModelError` unless the model agrees with the reference.

    `as_fitted` says that it is the fitted file on a CPU, where two rows that match are enough.
    """
    recipes = reference.read_recipes()
    n_rows = len(reference.outputs)
    if model.width != reference.width:
        raise ModelError(
            f"it gives {model.width} numbers, but the fitted model gave {reference.width}"
        )
    coarse = model.is_quantised or reference.tolerance >= _COARSE_FROM
    tolerance = max(reference.tolerance, QUANTISED_TOLERANCE if coarse else 0)

    def difference(rows: range) -> float:
        outputs = model.outputs_on(recipes, rows)
        return reference.difference(outputs, rows, model.spec.traits, coarse)

    if as_fitted and difference(_FIRST_ROWS[:n_rows]) <= FLOAT_TOLERANCE / 10:
        return
    found = difference(range(n_rows)[: EDGE_ROWS.start])
    where = ""
    if found <= tolerance and n_rows == ROWS:
        # Integer kernels saturate there by design, so they need only give numbers.
        found = difference(EDGE_ROWS)
        where = " at the ends of the fitted range"
        tolerance = 1e9 if coarse else QUANTISED_TOLERANCE
    if not found <= tolerance:
        how = f"by {found:.0%}, and {tolerance:.0%} is allowed"
        how = how if math.isfinite(found) else "(it fails or gives NaN, as when float16 overflows)"
        raise ModelError(
            f"it disagrees with the reference outputs{where} {how}, so the calibration would not "
            "hold. Check the build's input range, channel order and precision, or fit with it."
        )


def _fitted_recipe(preparer: Preparer, default: Recipe, sample: Sampler) -> Recipe:
    """Summarise a sample of one reading. With none, span what the input can take."""
    count = np.clip(_SAMPLED_VALUES // math.prod(default.shape), _FEWEST_READINGS, _MOST_READINGS)
    readings = sample(preparer.reading, int(count))
    readings = [x for x in readings if x.shape == readings[0].shape and np.isfinite(x).all()]
    if not readings:
        return _even_recipe(preparer, default)
    block = np.array(readings)
    shape, dtype = block.shape[1:], block.dtype
    # Quantiles of a few rows, taken feature by feature, would be those rows.
    channels = _channels(shape) if len(readings) >= _FEWEST_READINGS else ()
    if channels:
        block = np.moveaxis(block, 1 + np.argmax(channels), -1)
    step = math.ceil(block.size / _SAMPLED_VALUES / 4)
    values = np.concatenate(block.reshape(len(block), -1, math.prod(channels))[:, ::step])
    quantiles = _rounded(np.quantile(values.astype(np.float64), RANKS, axis=0))
    low, *inner, high = quantiles.reshape(-1, *channels).tolist()
    if preparer.spec.stride:  # the whole size, which a build of fixed size takes too
        shape = tuple(default.shape)
    return Recipe(list(shape), "float32" if dtype.kind == "f" else dtype.name, low, high, inner)


def _even_recipe(preparer: Preparer, default: Recipe) -> Recipe:
    if preparer.spec.media == "picture":
        default = Recipe(default.shape, "uint8", 0, 255)
    low_by_channel = np.zeros(_channels(default.shape)) + default.low
    low, *inner, high = np.linspace(low_by_channel, default.high, len(RANKS)).tolist()
    return default._replace(low=low, high=high, quantiles=inner)


def _channels(shape: Sequence[int]) -> tuple[int, ...]:
    """Return `shape` with 1 for every axis but that of the channels or features; () if none."""
    sizes = sorted((size, -axis) for axis, size in enumerate(shape) if size > 1)
    if not sizes or sizes[0][0] > (_MOST_FEATURES if len(sizes) == 1 else _MOST_CHANNELS):
        return ()
    return tuple(size if axis == -sizes[0][1] else 1 for axis, size in enumerate(shape))


def _rounded(quantiles: np.ndarray) -> np.ndarray:
    """Keep two digits of each distance from the median, so that no row's own value is stored."""

    def digit(size: np.ndarray, nth: int) -> np.ndarray:
        return 10 ** (np.floor(np.log10(np.where(size > 0, size, 1))) - nth + 1)

    low, lower, median, upper, high = quantiles[[0, 2, 3, 4, 6]]
    spread = np.select([upper > lower, high > low], [upper - lower, high - low], abs(median) / 10)
    step = digit(spread, 2)
    centre = np.round(median / step) * step
    centre = np.where((low <= centre) & (centre <= high) | (low == high), centre, median)
    steps = np.maximum(digit(np.abs(quantiles - centre), 2), step)
    # Rounding inwards keeps pixels below 256, and indexes valid.
    rounded = centre + np.trunc(np.round((quantiles - centre) / steps, 6)) * steps
    return np.vectorize(lambda value: float(f"{value:.7g}"))(rounded)
