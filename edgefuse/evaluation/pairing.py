"""Two artifacts' answers to the same rows, lined up although their classes may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.data.dataset import listed
from edgefuse.errors import DataError
from edgefuse.evaluation.answers import Answers, Truth
from edgefuse.evaluation.trial import Trial
from edgefuse.runtime import Progress, Runtime
from edgefuse.runtime.batch_runner import Runs


@dataclass
class Pair:
    """Both artifacts' answers, which share one `Truth`.

    They index `classes`: the new artifact's, then any that only the old one has.
    """

    trials: tuple[Trial, Trial]
    old: Answers
    new: Answers
    classes: tuple[str, ...]

    @classmethod
    def read(cls, old: Runtime, new: Runtime, source: Any, progress: Progress | None) -> Pair:
        if old.artifact.config.multi_label != new.artifact.config.multi_label:
            raise DataError(
                "only one of the two artifacts is `multi_label`, so they answer different "
                "questions. Use `edgefuse evaluate` on each."
            )
        classes = tuple(dict.fromkeys((*new.classes, *old.classes)))
        runs: Runs = {}
        before, after = (Trial.read(each, source, progress, classes, runs) for each in (old, new))
        if len(before.rows) != len(after.rows):  # a log, of which only one needs the history
            raise DataError(
                f"{after.rows.source}: the two artifacts need different rows of this log. Compare "
                "them on a file of labelled rows."
            )
        moved = np.array([*map(classes.index, old.classes), -1])  # and -1 stays -1
        old_truth, truth = _shared(before.truth, after.truth, moved)
        if not len(truth):
            raise DataError(f"{after.rows.source} has no row of a class that both artifacts know.")
        if (moved[old_truth.classes] != truth.classes).any():
            raise DataError(
                f"{after.rows.source} gives labels by position, and the two artifacts order their "
                "classes differently. Give the labels by name."
            )

        def renumbered(by_old_class: np.ndarray) -> np.ndarray:
            table = np.zeros((*by_old_class.shape[:-1], len(classes)), by_old_class.dtype)
            table[..., moved[:-1]] = by_old_class
            return table

        if truth.prior is None and old_truth.prior is not None:
            truth = replace(truth, prior=renumbered(old_truth.prior))
        answers = replace(Answers.of(before.decide(), old_truth), truth=truth)
        if truth.columns is None:
            answers = replace(
                answers, table=renumbered(answers.table), labels=moved[answers.labels]
            )
        return cls((before, after), answers, Answers.of(after.decide(), truth), classes)

    def notes(self) -> Iterator[str]:
        """Yield what was left out, and whatever else makes the contest uneven."""
        (old, new), truth = self.trials, self.new.truth
        n_rows, apart = len(new.rows), sorted(set(old.classes) ^ set(new.classes))
        if n_left_out := n_rows - truth.n_rows():
            also = ", or are of a class that only one artifact has" * bool(apart)
            yield f"{n_left_out:,} of {n_rows:,} rows are left out: they have no label{also}."
        if apart:
            yield f"Only one of the two has {listed(apart, 8)}, which is not compared."
        if truth.prior is not None:
            yield "The rows are reweighted to the declared prior."
        yield from dict.fromkeys((*old.notes, *new.notes))
        for age, trial in (("old", old), ("new", new)):
            if trial.was_fitted_on:
                yield f"The {age} artifact was fitted on these rows, so its figures are too good."
            if silent := trial.silent:
                yield f"The rows have nothing for the {age} artifact's {listed(silent)}."


def _shared(old: Truth, new: Truth, moved: np.ndarray) -> tuple[Truth, Truth]:
    """Return the answers that both know, in one order. `moved` renumbers the old classes."""
    old_heads = old.heads if old.columns is None else moved[old.columns]
    width = max(moved.max(), new.heads.max()) + 1
    places = old.rows * width + old_heads, new.rows * width + new.heads
    _, in_old, in_new = np.intersect1d(*places, return_indices=True)
    return old.take(in_old), new.take(in_new)
