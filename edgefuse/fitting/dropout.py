"""Hiding signals at random, so that a fit holds for any set of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.rows import Rows

_ROWS_WITH_DROPOUT = 6000  # few rows are repeated, each time hiding other signals, up to this many
_MOST_REPEATS = 8


class SignalDropout(NamedTuple):
    """Modality dropout (Neverova et al. 2016): each row as recorded, then with signals hidden."""

    rows: np.ndarray  # int (copies,), the row that each copy repeats
    keep: np.ndarray  # bool (copies, signals)
    weights: np.ndarray  # float32 (copies,); the hidden copies of a row have half of its weight

    @classmethod
    def of(cls, n_rows: int, names: Sequence[str], most_copies: int) -> SignalDropout:
        most = min(_ROWS_WITH_DROPOUT // n_rows, _MOST_REPEATS, most_copies // n_rows - 1)
        repeats = max(1, most) if len(names) > 1 else 0
        rng = np.random.default_rng(2)
        # Drawn by name, so that the order of the signals in the config does not matter.
        draws = rng.random((n_rows * repeats, len(names)))[:, np.argsort(np.argsort(names))]
        rate = np.maximum(rng.uniform(0.1, 0.9, len(draws)), draws.min(axis=1))
        keep = np.vstack((np.ones((n_rows, len(names)), bool), draws <= rate[:, None]))
        weights = np.full(len(keep), 0.5 / max(repeats, 1), np.float32)
        weights[:n_rows] = 0.5 if repeats else 1
        return cls(np.tile(np.arange(n_rows), repeats + 1), keep, weights)

    def applied(self, rows: Rows) -> Rows:
        """Return the copies as rows of their own."""
        copies = rows.take(self.rows)
        outputs = copies.outputs.only(self.keep)
        return replace(copies, outputs=outputs, weights=copies.weights * self.weights)
