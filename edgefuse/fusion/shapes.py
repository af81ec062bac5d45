"""Checks that parameters fit together, as those of a damaged artifact may not."""

from __future__ import annotations

import numpy as np


def need(ok: bool, what: str) -> None:
    if not ok:
        raise ValueError(f"{what} is not consistent with the rest")


def is_real(array: np.ndarray, shape: int | tuple[int, ...]) -> bool:
    """Whether an array holds finite floats and has this shape, or this number of dimensions."""
    fits = shape == (array.ndim if isinstance(shape, int) else array.shape)
    return fits and array.dtype.kind == "f" and bool(np.isfinite(array).all())


def is_index(array: np.ndarray, lowest: int, end: int) -> bool:
    """Whether an array is a list, not empty, of whole numbers in `range(lowest, end)`."""
    is_list = array.ndim == 1 and array.size > 0 and array.dtype.kind == "i"
    return is_list and lowest <= array.min() and array.max() < end
