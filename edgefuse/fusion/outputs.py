"""What the signals said on many rows, before calibration."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from edgefuse.fusion.arrays import ALL_ROWS

Corners = tuple[float, ...]  # of a box: x1 y1 x2 y2 in the picture's own pixels


@dataclass(eq=False)
class Outputs:
    """Each signal's output on each row. Fitting, evaluation and the runtime all start from this.

    Attributes
    ----------
    values : one entry per signal, in the config's order
        A float array (rows, width) in which a row with any NaN is missing; for a category, text
        (rows,) as `category_keys` gives it, "" where missing; None if missing on every row.
    n_rows : int
    quality : float array (rows, signals), or None for all ones
        The caller's trust in each reading. 0 is the same as missing, and so hides a signal.
    odd : int16 (rows, signals), health's code for each reading that failed its check; or None
    digests : uint64 (rows, readings), of each new picture, sound or series, and else 0; or None
    crops : object (rows,), or None
        For a picture in which a crop found something: {box: {signal index: its output there}}.
    """

    values: list[np.ndarray | None]
    n_rows: int
    quality: np.ndarray | None = None
    odd: np.ndarray | None = None
    digests: np.ndarray | None = None
    crops: np.ndarray | None = None

    @classmethod
    def joined(cls, parts: Sequence[Outputs]) -> Outputs:
        """Return the rows of all the parts, in order."""
        sizes = [part.n_rows for part in parts]
        by_signal = zip(*(part.values for part in parts), strict=True)
        return cls(
            [join_rows(tables, sizes) for tables in by_signal],
            sum(sizes),
            join_rows([part.quality for part in parts], sizes, 1),
            join_rows([part.odd for part in parts], sizes, 0),
        )

    @cached_property
    def present(self) -> np.ndarray:
        """Bool (rows, signals): which signals gave a value. A category may still be unseen."""
        present = np.zeros((self.n_rows, len(self.values)), bool)
        for signal, x in enumerate(self.values):
            if x is not None:
                present[:, signal] = x != "" if x.ndim == 1 else np.isfinite(x).all(axis=1)
        return present if self.quality is None else present & (self.quality > 0)

    @property
    def given(self) -> tuple[int, ...]:
        """The signals that have a table."""
        return tuple([s for s, x in enumerate(self.values) if x is not None])

    def trust(self, used: np.ndarray) -> np.ndarray:
        """Return each signal's quality where it was `used` (rows, signals), and 0 elsewhere."""
        return used if self.quality is None else used * self.quality

    def take(self, rows: np.ndarray | slice) -> Outputs:
        """Return some rows, picked by a slice, indexes or a mask."""
        if rows is ALL_ROWS:
            return self
        pick: Any
        if isinstance(rows, slice):
            n_rows, pick = len(range(self.n_rows)[rows]), itemgetter(rows)
        else:
            rows = np.flatnonzero(rows) if rows.dtype == bool else rows
            n_rows, pick = len(rows), methodcaller("take", rows, 0)
        tables = *self.values, self.quality, self.odd, self.digests, self.crops
        *values, quality, odd, digests, crops = [None if x is None else pick(x) for x in tables]
        return Outputs(values, n_rows, quality, odd, digests, crops)

    def select(self, signals: list[int]) -> Outputs:
        """Return the outputs of a config that has only these signals."""
        quality, odd = (None if x is None else x[:, signals] for x in (self.quality, self.odd))
        return Outputs([self.values[s] for s in signals], self.n_rows, quality, odd)

    def only(self, keep: np.ndarray) -> Outputs:
        """Hide signals. `keep` is bool (signals,) for all rows alike, or (rows, signals).

        The latter may also hold numbers, which scale the qualities.
        """
        values = self.values
        quality = self.quality
        if keep.ndim == 1:
            values = [x if kept else None for x, kept in zip(values, keep.tolist(), strict=True)]
        else:
            quality = keep.astype(np.float32) if quality is None else quality * keep
        return Outputs(values, self.n_rows, quality, self.odd, self.digests, self.crops)


def join_rows(
    tables: Sequence[np.ndarray | None], sizes: Sequence[int], blank: object = None
) -> np.ndarray | None:
    """Join tables (rows, ...), with `blank` for one that is None: by default NaN, or empty text."""
    if (like := next((x for x in tables if x is not None), None)) is None:
        return None
    if blank is None:
        blank = "" if like.ndim == 1 else np.nan  # only a category has no columns
    gap = np.full((1, *like.shape[1:]), blank, like.dtype)
    pairs = zip(tables, sizes, strict=True)
    return np.concatenate([gap.repeat(n_rows, 0) if x is None else x for x, n_rows in pairs])
