"""The rows that are fitted on, and the ways of splitting and thinning them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

from edgefuse.data import Dataset
from edgefuse.errors import DataError
from edgefuse.fitting.runs import find_runs
from edgefuse.fusion.outputs import Outputs, join_rows

N_FOLDS = 5
_MANY_CLASSES = 4000  # past this, a step takes fewer rows than it would like, to bound its memory
# Each optional column, and what stands in it for rows that come from a source without it.
_BLANKS = {
    "group": "",
    "site": "",
    "task": "",
    "time": np.nan,
    "skipped": False,
    "from_log": False,
    "cluster": -1,
    "run": -1,
    "fold": -1,
    "part": 0,
    "outdated": False,
    "simulated": False,
}


@dataclass(eq=False)
class Rows:
    """Every signal's outputs, with what is known about each row. Arrays are (rows,).

    Attributes
    ----------
    labels : class indexes, -1 if unknown; or, multi-label, float32 (rows, classes), NaN if unknown
    weights : on any scale, such as 1 over the chance that a row was labelled
    skipped : bool (rows, signals), the signals that were there but that early exit did not run
    from_log : bool, the rows of a log, whose classes are as frequent as they truly are
    outdated : bool (rows, signals), the signals that were logged with another model, or not yet
    part : int, which file or log a row is from, where there are several
    simulated : bool, the strangers that were simulated from other rows
    run : int, shared by neighbouring rows that repeat each other; None if none do
    cluster : int, shared by the rows of a group, or else of a run; None if all are independent
    fold : int, the cross-validation fold in which each row was held out
    notes : sentences about what the source held that is left out
    """

    outputs: Outputs
    labels: np.ndarray
    weights: np.ndarray
    group: np.ndarray | None = None
    site: np.ndarray | None = None
    task: np.ndarray | None = None
    time: np.ndarray | None = None
    skipped: np.ndarray | None = None
    from_log: np.ndarray | None = None
    outdated: np.ndarray | None = None
    part: np.ndarray | None = None
    simulated: np.ndarray | None = None
    run: np.ndarray | None = None
    cluster: np.ndarray | None = None
    fold: np.ndarray | None = None
    source: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Dataset, outputs: Outputs) -> Rows:
        assert data.labels is not None
        known = (data.group, data.site, data.task, data.time)
        return cls(outputs, data.labels, np.ones(data.n_rows), *known, source=data.source)

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        """Join rows end to end. A signal or column that some parts lack is blank there."""
        join = partial(join_rows, sizes=[len(part) for part in parts])
        labels = np.concatenate([part.labels for part in parts])
        values = [join(x) for x in zip(*(part.outputs.values for part in parts), strict=True)]
        return cls(
            Outputs(values, len(labels), join([part.outputs.quality for part in parts], blank=1)),
            labels,
            np.concatenate([part.weights for part in parts]),
            **{n: join([getattr(p, n) for p in parts], blank=x) for n, x in _BLANKS.items()},
            source=", ".join(dict.fromkeys(part.source for part in parts)),
            notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Rows:
        """Return the rows picked by indexes or a mask."""
        if rows.dtype == bool and rows.all():
            return self
        names = ("labels", "weights", *_BLANKS)
        picked = {name: x[rows] for name in names if (x := getattr(self, name)) is not None}
        return replace(self, outputs=self.outputs.take(rows), **picked)

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim > 1

    @property
    def has_label(self) -> np.ndarray:
        return np.any(np.atleast_2d(self.labels.T >= 0), axis=0)

    def is_true(self, n_classes: int) -> np.ndarray:
        """Return bool (rows, classes): the classes that are known to be true."""
        if self.multi_label:
            return self.labels == 1
        return self.labels[:, None] == np.arange(n_classes)

    @property
    def labels_by_head(self) -> np.ndarray:
        """Int (rows, heads): the class, or with several labels 0 or 1 for each; -1 if unknown."""
        return np.nan_to_num(np.atleast_2d(self.labels.T).T, nan=-1).astype(np.intp)

    def class_counts(self, n_classes: int) -> np.ndarray:
        """Return on how many rows each class is true, (classes,)."""
        if self.multi_label:
            return self.is_true(n_classes).sum(axis=0)
        return np.bincount(self.labels, minlength=n_classes)

    def labelled(self) -> Rows:
        """Return the labelled rows, in clusters, with weights that sum to Kish's effective size."""
        rows = self.take(self.has_label)
        if len(rows) < 2:
            raise DataError(
                f"{self.source} has fewer than 2 labelled rows. Give each row's true class."
            )
        weights = effective_weights(rows.weights.astype(np.float64))
        kinds = rows.main_class
        for column in (x for x in (rows.site, rows.part) if x is not None):
            # Rows may share the level of their site or file and still not repeat each other.
            origin = np.unique(column, return_inverse=True)[1]
            if spans_classes(rows.main_class, origin):
                kinds = np.unique(kinds * len(rows) + origin, return_inverse=True)[1]
        run = find_runs(rows.outputs, kinds, rows.order)
        cluster = group_indexes(rows.group)
        if not spans_classes(cluster, rows.main_class):
            cluster = run if spans_classes(run, rows.main_class, N_FOLDS) else None
        return replace(rows, weights=weights.astype(np.float32), run=run, cluster=cluster)

    @property
    def main_class(self) -> np.ndarray:
        """Int (rows,): the label; with several, 1 more than the first, or 0 for none."""
        if not self.multi_label:
            return self.labels
        return (self.labels > 0).argmax(axis=1) + (self.labels > 0).any(axis=1)

    @property
    def order(self) -> np.ndarray:
        """The row indexes as recorded: by source, site, group and time, where known."""
        keys = [x for x in (self.time, self.group, self.site, self.part) if x is not None]
        return np.lexsort(keys) if keys else np.arange(len(self))

    @property
    def streams(self) -> np.ndarray | None:
        """Shared by the rows that have one `history`: a group's, at one site, in one file."""
        keys = [x.astype(str) for x in (self.part, self.site, self.group) if x is not None]
        return reduce(lambda a, b: np.char.add(np.char.add(a, ":"), b), keys) if keys else None

    @property
    def is_real(self) -> np.ndarray:
        return np.ones(len(self), bool) if self.simulated is None else ~self.simulated

    @property
    def is_current(self) -> np.ndarray:
        """Bool (rows,): the real rows that could have had every signal, unless there are none."""
        is_current = self.is_real & (self.outdated is None or ~self.outdated.any(axis=1))
        return is_current if is_current.any() else self.is_real

    @cached_property
    def by_site(self) -> dict[str, np.ndarray]:
        """The row indexes of each named site; nothing if all the rows are from one."""
        if self.site is None:
            return {}
        names, index, counts = np.unique(self.site, return_inverse=True, return_counts=True)
        parts = np.split(np.argsort(index, kind="stable"), counts.cumsum())
        pairs = zip(names.tolist(), parts, strict=False)
        return {name: rows for name, rows in pairs if name and len(names) > 1}

    @cached_property
    def folds(self) -> np.ndarray:
        """Int (rows,): a new division into folds. Clusters stay whole, or else it is stratified."""
        if self.cluster is not None and np.ptp(self.cluster):
            _, index, sizes = np.unique(self.cluster, return_inverse=True, return_counts=True)
            # Dealing the largest first, to folds 0 to 4 and then 4 to 0, evens their sizes.
            rank = np.argsort(np.argsort(-sizes, kind="stable")) % (2 * N_FOLDS)
            return np.minimum(rank, 2 * N_FOLDS - 1 - rank)[index]
        strata = np.nansum(self.labels, axis=1) if self.multi_label else self.labels
        _, first, index = np.unique(strata, return_index=True, return_inverse=True)
        order = np.argsort(first[index] + np.random.default_rng(0).random(len(self)))
        return np.argsort(order) % N_FOLDS

    @cached_property
    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The row indexes of each of the `folds`, with those of the rest."""
        folds = self.folds
        return [(np.flatnonzero(folds == i), np.flatnonzero(folds != i)) for i in np.unique(folds)]

    def thinned(self, most: int) -> Rows:
        """Return about `most` rows at most, reweighted, giving up common classes first."""
        if len(self) <= most:
            return self
        strata = np.sign(self.main_class) if self.multi_label else self.labels
        counts = np.bincount(strata)
        # Half is shared evenly between the classes, so that a rare one keeps its rows.
        chance = np.minimum(most / 2 * (1 / len(self) + 1 / (counts > 0).sum() / counts[strata]), 1)
        kept = np.flatnonzero(np.random.default_rng(1).random(len(self)) < chance)
        weights = self.weights[kept] / chance[kept]
        weights *= self.weights.mean() / weights.mean()
        return replace(self.take(kept), weights=weights.astype(np.float32))


def spans_classes(cluster: np.ndarray | None, labels: np.ndarray, least: int = 2) -> bool:
    """Whether nine rows in ten have a class that occurs in `least` clusters or more."""
    if cluster is None:
        return False
    pairs = np.unique(labels * (cluster.max() + 1) + cluster)
    return bool(np.mean(np.bincount(pairs // (cluster.max() + 1))[labels] >= least) >= 0.9)


def effective_weights(weights: np.ndarray) -> np.ndarray:
    """Rescale weights (rows,) so that they sum to Kish's effective sample size."""
    return weights * (weights.sum() / max(weights @ weights, 1e-30))


def group_indexes(groups: np.ndarray | None) -> np.ndarray | None:
    """Number the groups from 0; a row without one is its own. None unless there are several."""
    if groups is None:
        return None
    names, index = np.unique(groups, return_inverse=True)
    if groups.dtype.kind == "U" and len(names) > 1 and names[0] == "":
        loose = index == 0
        index = np.where(loose, len(names) + np.cumsum(loose) - 2, index - 1)
    return index if index.max(initial=0) > 0 else None


def rows_within(n_values: int, n_classes: int, least: int) -> int:
    """Return how many rows hold `n_values`, and at least `least` unless classes are very many."""
    return max(n_values // n_classes, min(least, max(least * _MANY_CLASSES // n_classes, 200)))


def random_sample(n_rows: int, most: int, seed: int) -> np.ndarray:
    """Return bool (rows,) that marks about `most` of them at random, or all if they are fewer."""
    return np.random.default_rng(seed).random(n_rows) * n_rows < most
