"""Made-up readings that come out the same on every machine, and hold nothing of the user's."""

from __future__ import annotations

import math

import numpy as np

from edgefuse.artifact.reference import EDGE_ROWS, RANKS, ROWS, Recipe
from edgefuse.models.engine import integer_range
from edgefuse.models.inputs import Preparer

# Lengths to try for axes that a model leaves open, until it accepts one.
OPEN_SIZES = (64, 224, 512, 256, 4096, 16000, 1)
_LARGEST_OPEN_SIDE = (
    512  # longer ones are for sound; as a picture's sides they would take over 1 GB
)
_DRAWN_VALUES = 1 << 15
_WAVES = 8
_SPLITMIX_ROUNDS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))


def recipe_for(preparer: Preparer, open_size: int) -> Recipe:
    """Describe readings that span a quantised input, or reach a float input as 0 to 1."""
    declared = list(preparer.shape)
    sizes = preparer.spec.size
    if preparer.channel_axis and len(sizes) != declared.count(None):
        declared[preparer.channel_axis] = declared[preparer.channel_axis] or 3
    if preparer.channel_axis and declared.count(None) > 1:
        open_size = min(open_size, _LARGEST_OPEN_SIDE)
    given = iter(sizes if len(sizes) == declared.count(None) else ())
    shape = [next(given, open_size) if size is None else size for size in declared]
    tensor = preparer.tensor
    ends = np.array([0.0, 1.0])
    if not tensor.is_float:
        # Wide integers are usually indexes, and only the first few are sure to exist.
        if np.dtype(tensor.dtype).itemsize <= 2:
            ends = np.array(integer_range(tensor.dtype))
        if preparer.takes_pixels or preparer.spec.quantised or not tensor.scale:
            return Recipe(shape, tensor.dtype, *ends.tolist())
        ends = tensor.dequantise(ends)
    low, high = ((end * preparer.std + preparer.mean).tolist() for end in ends)
    return Recipe(shape, "float32", low, high)


def make_readings(recipes: dict[str, Recipe], seed: int) -> dict[str, np.ndarray]:
    return {
        name: make_reading(recipe, seed + (index << 16))
        for index, (name, recipe) in enumerate(recipes.items())
    }


def make_reading(recipe: Recipe, seed: int) -> np.ndarray:
    """Return the reading for a seed. Artifacts hold outputs on these, so it must never change."""
    values = _noise_on_a_ramp(recipe, seed) if recipe.quantiles is None else _scene(recipe, seed)
    return np.asarray(values if recipe.dtype == "float32" else np.rint(values), recipe.dtype)


def _noise_on_a_ramp(recipe: Recipe, seed: int) -> np.ndarray:
    size = math.prod(recipe.shape)
    draws = _uniform(size + 3, seed)
    (level, slope, spread), noise = draws[:3], draws[3:]
    ramp = np.arange(size) / size
    unit = (1 - spread) * (slope * ramp + (1 - slope) * level) + spread * noise
    low, high = np.array(recipe.low), np.array(recipe.high)
    return low + (high - low) * unit.reshape(recipe.shape)


def _scene(recipe: Recipe, seed: int) -> np.ndarray:
    """Return waves and noise that differ by channel, with the recipe's quantiles."""
    knots = np.array([recipe.low, *(recipe.quantiles or ()), recipe.high], np.float64)
    channels = (1,) * (len(recipe.shape) + 1 - knots.ndim) + knots.shape[1:]
    knots = knots.reshape(len(RANKS), *channels)
    # A large picture is drawn small and then enlarged, which keeps loading quick.
    long = [size > 1 and c == 1 for size, c in zip(recipe.shape, channels, strict=True)]
    zoom = math.ceil((math.prod(recipe.shape) / _DRAWN_VALUES) ** (1 / max(sum(long), 1)) - 1e-9)
    drawn = [-(-size // zoom) if on else size for size, on in zip(recipe.shape, long, strict=True)]
    position = np.interp(_ranks(drawn, channels, seed), RANKS, range(len(RANKS)))[None]
    below = np.minimum(position.astype(np.intp), len(RANKS) - 2)
    start, end = (np.take_along_axis(knots, below + step, axis=0) for step in (0, 1))
    values = (start + (end - start) * (position - below))[0, ...]
    for axis in np.flatnonzero(long) if zoom > 1 else ():
        values = values.take(np.arange(recipe.shape[axis]) // zoom, axis=axis)
    return values


def _ranks(shape: list[int], channels: tuple[int, ...], seed: int) -> np.ndarray:
    """Return numbers from 0 to 1 that, as in real readings, are like their neighbours."""
    n_draws = _WAVES * (3 + len(shape)) + 1  # at most
    noise_seed, *seeds = range(seed * 4099, seed * 4099 + 1 + n_draws)
    noise = 2 * _uniform(math.prod(shape), noise_seed).reshape(shape) - 1
    draws = iter(2 * _uniform(math.prod(channels), seeds) - 1)

    def draw(*sizes: int) -> np.ndarray:  # from -1 to 1: one number, or one for each channel
        return next(draws)[: math.prod(sizes)].reshape(sizes)

    row = seed % ROWS
    if row in EDGE_ROWS:  # high, low, and both; a long reading is never quite flat
        ends = (1.0, 0.0, noise > 0)[row - EDGE_ROWS.start]
        return np.where((noise.size > 64) & (np.abs(noise) < 0.1), 0.5, ends)
    waves = np.zeros(shape)
    for octave in range(_WAVES):
        turns = draw(*channels) / 8 + draw()
        for axis, (size, n_channels) in enumerate(zip(shape, channels, strict=True)):
            if n_channels == 1:
                cycles = draw() * max(size / 2, 2) ** (octave / (_WAVES - 1)) / 2
                along = np.arange(size).reshape((-1,) + (1,) * (len(shape) - 1 - axis))
                turns = turns + cycles * along / size
        waves += np.sin(2 * np.pi * turns) * (1 + 0.8 * draw(*channels)) * 2 ** (-octave / 8)
    # Level and contrast step through their ranges, so that a few rows cover them.
    level = 2 * (row * 0.618 % 1) - 1
    contrast = 0.6 + (row * 0.414 + 0.5) % 1
    normal = 0.6 * level + 0.9 * draw(*channels) + 0.4 * waves + 0.6 * noise
    return 1 / (1 + np.exp(-1.7 * contrast * normal))  # close to the normal distribution function


def _uniform(size: int, seed: int | list[int]) -> np.ndarray:
    """Return (size,) or (seeds, size) in [0, 1), by SplitMix64.

    numpy's own generators may change their streams between versions.
    """
    word = np.uint64
    bits = np.arange(1, size + 1, dtype=word) + (np.array(seed, word)[..., None] << word(32))
    for factor, shift in _SPLITMIX_ROUNDS:
        bits *= word(factor)
        bits ^= bits >> word(shift)
    return (bits >> word(40)) / 2.0**24
