"""The truth, and an artifact's decisions, in one shape for both kinds of problem.

An answer is a labelled row. With several labels it is one class of a row, scored as a question
with two classes: 0 for no and 1 for yes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.evaluation.intervals import ALL, Among, Resampler
from edgefuse.runtime import Batch

ACTIONS = ("act", "ask", "block", "abstain")
_MOST_UNITS = 1000  # more groups or rows are dealt into so many, so that a draw stays cheap


@dataclass
class Truth:
    """The known answers.

    Attributes
    ----------
    rows : int (answers,), each one's row in the data
    columns : int (answers,), its class if there are several labels; else None
    values : int (answers,), the true class, or 0 and 1
    groups : int (rows in the data,); None unless there are several
    row_weights : (rows in the data,), such as 1 over the chance that a logged row was reviewed
    prior : (classes,), the shares to reweight the answers to; None takes them as they come
    normal : the class that is passed, where every other is a rejection; else None
    heaviest : in a log, how many actions each one that was checked stands for
    """

    rows: np.ndarray
    columns: np.ndarray | None
    values: np.ndarray
    groups: np.ndarray | None
    row_weights: np.ndarray
    prior: np.ndarray | None
    normal: int | None
    heaviest: float

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, picked: Among) -> Truth:
        """Return some answers, weighted afresh."""
        columns = None if self.columns is None else self.columns[picked]
        return replace(self, rows=self.rows[picked], columns=columns, values=self.values[picked])

    def pick(self, table: np.ndarray) -> np.ndarray:
        """Return each answer's entry in an array (rows,), or (rows, classes) for several labels."""
        by_row = self.columns is None or table.ndim == 1
        return table[self.rows] if by_row else table[self.rows, self.columns]

    def table(self, probabilities: np.ndarray) -> np.ndarray:
        """Return (answers, classes) or (answers, 2), from probabilities (rows, classes)."""
        picked = self.pick(probabilities)
        return picked if self.columns is None else np.stack((1 - picked, picked)).T

    def chance_of(self, classes: list[int], table: np.ndarray) -> np.ndarray:
        """Return the probability (answers,) of any of these classes, or of a label's yes."""
        return table[:, classes if self.columns is None else [1]].sum(axis=1).clip(0, 1)

    def class_of(self, values: np.ndarray) -> np.ndarray:
        """Return the class that each answer's value or label says is present; -1 for none."""
        return values if self.columns is None else np.where(values == 1, self.columns, -1)

    def name(self, classes: tuple[str, ...], answer: int, value: int) -> str:
        """Name one answer's true value or label: a class, or with several labels "no CLASS"."""
        if self.columns is not None:
            return ("" if value else "no ") + classes[self.columns[answer]]
        return classes[value] if value >= 0 else "(none)"

    def n_rows(self, among: Among = ALL) -> int:
        return int(np.count_nonzero(np.bincount(self.rows[among])))

    @cached_property
    def classes(self) -> np.ndarray:
        """Int (answers,): the class that is present; -1 for a "no" among several labels."""
        return self.class_of(self.values)

    def about(self, k: int) -> Among:
        """Return the answers that say whether class `k` is present."""
        return ALL if self.columns is None else self.columns == k

    @cached_property
    def heads(self) -> np.ndarray:
        """Int (answers,): the question that each answers. With one label, there is one question."""
        return np.zeros_like(self.values) if self.columns is None else self.columns

    @cached_property
    def cells(self) -> np.ndarray:
        """Int (answers,): the same for answers that have one question and one true value."""
        return 2 * self.heads + self.values

    @cached_property
    def weights(self) -> np.ndarray:
        """Float (answers,). Under a prior, importance weights: each class gets its own share."""
        if self.prior is None:
            return self.row_weights[self.rows].astype(float)
        wanted = self.prior[self.values if self.columns is None else self.columns]
        wanted = np.where(self.classes < 0, 1 - wanted, wanted)
        return wanted * np.bincount(self.heads)[self.heads] / np.bincount(self.cells)[self.cells]

    @cached_property
    def clusters(self) -> np.ndarray | None:
        """Int (answers,): each one's group, counted from 0; None unless these have several."""
        if self.groups is None:
            return None
        groups, numbers = np.unique(self.groups[self.rows], return_inverse=True)
        return numbers if len(groups) > 1 else None

    @property
    def n_groups(self) -> int | None:
        return None if self.clusters is None else int(self.clusters.max()) + 1

    @cached_property
    def resampler(self) -> Resampler:
        """It draws whole groups, or else whole rows."""
        clusters = self.clusters
        if clusters is None:
            rows, numbers = np.unique(self.rows, return_inverse=True)
            clusters = np.random.default_rng(0).permutation(len(rows))[numbers]
        units = clusters % _MOST_UNITS
        return Resampler(units, self.weights, int(units.max(initial=0)) + 1, self.heaviest)


@dataclass
class Answers:
    """What an artifact decided about each answer of a `Truth`.

    Attributes
    ----------
    table : (answers, classes) or (answers, 2), the probabilities
    labels : int (answers,), like `Truth.values`; -1 where it abstained
    actions : int (answers,), into `ACTIONS`
    """

    truth: Truth
    table: np.ndarray
    labels: np.ndarray
    actions: np.ndarray

    @classmethod
    def of(cls, batch: Batch, truth: Truth) -> Answers:
        codes = np.array([ACTIONS.index(action) for action, _ in batch.verdict_names], np.int8)
        labels = batch.label_indexes
        actions = truth.pick(codes[batch.verdicts])
        if truth.columns is not None:  # one class may be acted on while its row asks
            labels = batch.label_matrix.astype(np.int8)
            actions = np.where(truth.pick(batch.acted), 0, actions)
        return cls(truth, truth.table(batch.probabilities), truth.pick(labels), actions)

    def take(self, picked: Among) -> Answers:
        parts = (self.table[picked], self.labels[picked], self.actions[picked])
        return Answers(self.truth.take(picked), *parts)

    @cached_property
    def misdirected(self) -> np.ndarray:
        """The wrong actions, less those that reject one kind of defect as another."""
        normal = self.truth.normal
        if normal is None:
            return self.acted_wrongly
        return self.acted & ((self.labels == normal) != (self.truth.values == normal))

    @cached_property
    def classes(self) -> np.ndarray:
        """Int (answers,): the class that each label says is present; -1 for none."""
        return self.truth.class_of(self.labels)

    @cached_property
    def acted(self) -> np.ndarray:
        return self.actions == 0

    @cached_property
    def right(self) -> np.ndarray:
        return self.labels == self.truth.values

    @cached_property
    def is_likeliest(self) -> np.ndarray:
        """Whether the truth has the highest probability, whatever label the rule chose."""
        return self.table.argmax(axis=1) == self.truth.values

    @cached_property
    def acted_wrongly(self) -> np.ndarray:
        return self.acted & ~self.right

    @cached_property
    def confidence(self) -> np.ndarray:
        """The probability of each label."""
        return self.table[np.arange(len(self.table)), self.labels]

    @cached_property
    def log_loss(self) -> np.ndarray:
        return metrics.row_log_loss(self.table, self.truth.values)


def sum_by_class(
    classes: np.ndarray, n_classes: int, values: np.ndarray | None = None
) -> np.ndarray:
    """Return (classes,): the sum of each class's values, or its count. A class of -1 is none."""
    return np.bincount(classes + 1, values, n_classes + 1)[1:]


def split_by(keys: np.ndarray) -> dict[Any, np.ndarray]:
    """Return the indexes of each distinct key, in order."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=True))


def split_by_name(names: np.ndarray | None, truth: Truth) -> dict[str, np.ndarray]:
    """Return the answers of each site or task in `names` (rows,); the unnamed one is "default"."""
    split = {} if names is None else split_by(truth.pick(names))
    return {name or "default": own for name, own in split.items()}
