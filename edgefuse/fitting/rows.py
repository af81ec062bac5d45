"""Labelled rows, and the ways of splitting, thinning and hiding them that fitting needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgefuse.fusion.outputs import Outputs

N_FOLDS = 5
_ROWS_WITH_HIDING = 6000  # few rows are repeated, each time hiding other signals, up to this many
_MOST_REPEATS = 8


@dataclass
class Rows:
    """Attributes
    ----------
    labels : int (rows,)
    weights : float32 (rows,), summing to the number of equal rows that they are worth
    groups : int (rows,), or None if the rows are independent
    """

    outputs: Outputs
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None

    @classmethod
    def of(
        cls,
        outputs: Outputs,
        labels: np.ndarray,
        weights: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Rows:
        """Take weights on any scale, and groups by name."""
        weights = np.ones(len(labels)) if weights is None else weights
        return cls(outputs, labels, worth(weights), group_indexes(groups))

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """Return the labels, weights and groups of several parts, without their outputs."""
        labels = np.concatenate([part.labels for part in parts])
        groups = [part.groups for part in parts if part.groups is not None]
        weights = np.concatenate([part.weights for part in parts])
        return cls(
            Outputs([], len(labels)), labels, weights, np.concatenate(groups) if groups else None
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Rows:
        groups = None if self.groups is None else self.groups[rows]
        return Rows(self.outputs.take(rows), self.labels[rows], self.weights[rows], groups)

    @cached_property
    def folds(self) -> np.ndarray:
        """Int (rows,): each row's fold. Groups stay whole; otherwise classes spread evenly."""
        return make_folds(self.labels, self.groups)

    def thinned(self, most: int) -> Rows:
        """Return about `most` rows at most, reweighted, giving up common classes first."""
        if len(self) <= most:
            return self
        counts = np.bincount(self.labels)
        # Half is shared evenly between the classes, so that a rare one keeps its rows.
        chance = np.minimum(
            most / 2 / len(self) + most / 2 / np.count_nonzero(counts) / counts[self.labels], 1
        )
        kept = np.flatnonzero(np.random.default_rng(1).random(len(self)) < chance)
        weights = self.weights[kept] / chance[kept]
        return replace(
            self.take(kept),
            weights=(weights / weights.mean() * self.weights.mean()).astype(np.float32),
        )


@dataclass
class SignalDropout:
    """Rows as recorded, then again with signals hidden at random; each half has half the weight.

    Attributes
    ----------
    rows : int (cases,), the row that each case repeats
    keep : bool (cases, signals)
    share : float32 (cases,), of its row's weight
    """

    rows: np.ndarray
    keep: np.ndarray
    share: np.ndarray

    @classmethod
    def of(cls, n_rows: int, names: Sequence[str], most_cases: int) -> SignalDropout:
        n_signals = len(names)
        repeats = max(1, min(_ROWS_WITH_HIDING // n_rows, _MOST_REPEATS, most_cases // n_rows - 1))
        repeats *= n_signals > 1
        rng = np.random.default_rng(2)
        # Drawn by name, so that the order of the signals in the config does not matter.
        draws = rng.random((n_rows * repeats, n_signals))[:, np.argsort(np.argsort(names))]
        rate = np.maximum(rng.uniform(0.1, 0.9, len(draws)), draws.min(axis=1))
        keep = np.vstack((np.ones((n_rows, n_signals), bool), draws <= rate[:, None]))
        share = np.full(len(keep), 0.5 / max(repeats, 1), np.float32)
        share[:n_rows] = 0.5 if repeats else 1
        return cls(np.tile(np.arange(n_rows), repeats + 1), keep, share)

    def applied(self, rows: Rows) -> Rows:
        """Return the cases as rows of their own."""
        cases = rows.take(self.rows)
        return replace(
            cases, outputs=cases.outputs.only(self.keep), weights=cases.weights * self.share
        )


def worth(weights: np.ndarray) -> np.ndarray:
    """Scale weights (rows,) so that they sum to Kish's effective number of rows."""
    weights = np.asarray(weights, np.float64)
    return (weights * weights.sum() / max(weights @ weights, 1e-300)).astype(np.float32)


def group_indexes(groups: np.ndarray | None) -> np.ndarray | None:
    """Number the groups from 0; a row without one is its own. None unless there are several."""
    if groups is None:
        return None
    names, index = np.unique(groups, return_inverse=True)
    if groups.dtype.kind == "U" and len(names) > 1 and names[0] == "":
        loose = index == 0
        index = np.where(loose, len(names) + np.cumsum(loose) - 2, index - 1)
    return index if index.max(initial=0) > 0 else None


def worst_group(groups: np.ndarray, wrong: np.ndarray) -> tuple[str, float]:
    """Return the group that is wrong most often, and how often. Both arrays are (rows,)."""
    names, index = np.unique(groups, return_inverse=True)
    rates = np.bincount(index, wrong) / np.bincount(index)
    return str(names[rates.argmax()]), float(rates.max())


def random_sample(n_rows: int, most: int, seed: int) -> np.ndarray:
    """Return bool (rows,) that marks about `most` of them at random, or all if they are fewer."""
    return np.random.default_rng(seed).random(n_rows) * n_rows < most


def make_folds(labels: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return each row's fold, from 0 to at most `N_FOLDS - 1`, with none left empty."""
    if groups is not None and groups.min() < groups.max():
        _, index, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        rank = np.argsort(np.argsort(-sizes, kind="stable")) % (2 * N_FOLDS)
        return np.minimum(rank, 2 * N_FOLDS - 1 - rank)[index]  # there and back evens the sizes
    _, first, index = np.unique(labels, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).random(len(labels))
    folds = np.empty(len(labels), np.intp)
    folds[np.argsort(first[index] + shuffled)] = np.arange(len(labels)) % N_FOLDS
    return folds


def smoothed_log_prior(labels: np.ndarray, weights: np.ndarray, n_classes: int) -> np.ndarray:
    """Return log class shares, shrunk towards flat by as much as their spread could be chance."""
    counts = np.bincount(labels, weights, n_classes)
    total = float(counts.sum())
    distinct, times = (x.tolist() for x in np.unique(counts.round(), return_counts=True))

    def likelihood(extra: float) -> float:  # of the counts, under a symmetric Dirichlet
        each = sum(n * math.lgamma(c + extra) for c, n in zip(distinct, times, strict=True))
        whole = math.lgamma(n_classes * extra) - math.lgamma(
            counts.round().sum() + n_classes * extra
        )
        return whole + each - n_classes * math.lgamma(extra)

    extra = max((0.5 * 3**i for i in range(8)), key=likelihood)
    return np.log((counts + extra) / (total + n_classes * extra)).astype(np.float32)
