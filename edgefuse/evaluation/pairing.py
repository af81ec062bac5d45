"""Two artifacts' answers to the same rows, lined up although their classes may differ."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.data.dataset import listed
from edgefuse.errors import DataError
from edgefuse.evaluation.answers import Answers, Truth
from edgefuse.evaluation.replayer import Replayer
from edgefuse.runtime import Progress, Runtime
from edgefuse.runtime.batch_runner import Runs


@dataclass
class Pair:
    """Both artifacts' answers, which share one `Truth`.

    They index `classes`: the new artifact's, then any that only the old one has.
    """

    replayers: tuple[Replayer, Replayer]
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
        before, after = (
            Replayer.read(each, source, progress, classes, runs) for each in (old, new)
        )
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
        """Yield what was left out, and whatever else makes the comparison uneven."""
        (old, new) = self.replayers
        truth = self.new.truth
        n_rows = len(new.rows)
        apart = sorted(set(old.config.classes) ^ set(new.config.classes))
        if n_left_out := n_rows - truth.n_rows():
            also = ", or are of a class that only one artifact has" if apart else ""
            yield f"{n_left_out:,} of {n_rows:,} rows are left out: they have no label{also}."
        if apart:
            yield f"Only one of the two has {listed(apart, 8)}, which is not compared."
        if truth.prior is not None:
            yield "The rows are reweighted to the declared prior."
        yield from dict.fromkeys((*old.notes, *new.notes))
        for age, replayer in (("old", old), ("new", new)):
            if replayer.was_fitted_on:
                yield f"The {age} artifact was fitted on these rows, so its figures are too good."
            if absent := replayer.absent_signals:
                yield f"The rows have nothing for the {age} artifact's {listed(absent)}."


def _shared(old: Truth, new: Truth, moved: np.ndarray) -> tuple[Truth, Truth]:
    """Return the answers that both know, in one order. `moved` renumbers the old classes."""
    old_heads = old.heads if old.columns is None else moved[old.columns]
    width = max(moved.max(), new.heads.max()) + 1
    keys = old.rows * width + old_heads, new.rows * width + new.heads
    _, in_old, in_new = np.intersect1d(*keys, return_indices=True)
    return old.take(in_old), new.take(in_new)
