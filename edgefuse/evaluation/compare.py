"""Two artifacts on the same rows: paired differences, and whether the new one is clearly worse."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.evaluation.actions import answer_costs
from edgefuse.evaluation.answers import ACTIONS, Answers, split_by, split_by_name
from edgefuse.evaluation.detection import classes_of_interest
from edgefuse.evaluation.intervals import is_clearly_over
from edgefuse.evaluation.pairing import Pair
from edgefuse.evaluation.result import Interval
from edgefuse.runtime import Progress, Runtime

_MOST_CHANGED_ROWS = 10_000
_MOST_PARTS = 200
_LEAST_ROWS = 10
# The least harm that counts, however many rows show it: shares of a loss or cost, else of rows.
_LOSS_SHARE = 0.02
_SITE_LOSS_SHARE = 0.1
_LEAST_NATS = 0.001
_WRONG_POINTS = 0.01
_ACTED_POINTS = 0.05
_MISS_POINTS = 0.02
_RECALL_POINTS = 0.2


@dataclass
class Change:
    """A mean under each artifact; `difference` is new minus old, with its paired 95% interval."""

    old: float
    new: float
    difference: float
    interval: Interval

    def rose(self, by: float, n_tests: int = 1) -> bool:
        """Whether it rose by more than `by`, and by more than chance allows in so many tests."""
        rise = self.difference
        return rise > by and is_clearly_over(0, rise, self.interval[0], n_tests)

    def fell(self, by: float, n_tests: int = 1) -> bool:
        fall = -self.difference
        return fall > by and is_clearly_over(0, fall, -self.interval[1], n_tests)


@dataclass
class Changes:
    """Some rows. `acted` and `acted_wrongly` are shares of them, and `error` of those acted on."""

    n_rows: int
    log_loss: Change
    accuracy: Change
    acted: Change
    acted_wrongly: Change
    error: Change | None
    cost: Change | None


@dataclass
class ChangedRow:
    """A row whose action changed, or that is now acted on as another class."""

    row: str
    true: str
    old_label: str
    old_action: str
    new_label: str
    new_action: str


@dataclass
class Comparison:
    """Field names are the JSON keys.

    Attributes
    ----------
    old, new : the artifacts' ids
    regressions : each way in which the new one is clearly worse
    notes : rows that were left out, and whatever else makes the comparison uneven
    n_changed, changed : the rows whose action changed; up to 10,000 are listed, new mistakes first
    """

    old: str
    new: str
    data: str
    regressions: list[str]
    notes: list[str]
    overall: Changes
    sites: dict[str, Changes]
    classes: dict[str, Changes]
    n_changed: int
    changed: list[ChangedRow]

    @property
    def worse(self) -> bool:
        return bool(self.regressions)

    @property
    def better(self) -> bool:
        loss = self.overall.log_loss
        cost = self.overall.cost
        return not self.worse and any(c and c.fell(_LOSS_SHARE * c.old) for c in (loss, cost))


def compare_runtimes(
    old: Runtime, new: Runtime, source: Any, progress: Progress | None
) -> Comparison:
    pair = Pair.read(old, new, source, progress)
    truth = pair.new.truth
    rows = pair.replayers[1].rows
    costs = _costs(pair)
    interest = {r.classes[k] for r in (old, new) for k in classes_of_interest(r.artifact)}

    def parts(split: dict[str, np.ndarray]) -> dict[str, Changes]:
        ranked = sorted(split, key=lambda name: (name not in interest, -len(split[name])))
        kept = set(ranked[:_MOST_PARTS])
        return {
            name: _changes(pair.old.take(own), pair.new.take(own), [c[own] for c in costs])
            for name, own in split.items()
            if name in kept
        }

    def by_class(indexes: np.ndarray) -> dict[str, Changes]:
        return parts({pair.classes[k]: own for k, own in split_by(indexes).items() if k >= 0})

    overall = _changes(pair.old, pair.new, costs)
    sites = parts(split_by_name(rows.site, truth))
    where_true = by_class(truth.classes)
    return Comparison(
        old.artifact.id,
        new.artifact.id,
        Path(rows.source).name,
        [*_overall_harm(overall), *_local_harm(sites, where_true, interest)],
        list(pair.notes()),
        overall,
        sites,
        where_true if truth.columns is None else by_class(truth.columns),
        *_changed_rows(pair),
    )


def _costs(pair: Pair) -> list[np.ndarray]:
    """Return what each answer cost under the old artifact and the new; nothing if unpriced.

    One price list serves both, or a change in the prices would pass for a change in quality.
    """
    for replayer in reversed(pair.replayers):
        old, new = (answer_costs(replayer, side, pair.classes) for side in (pair.old, pair.new))
        if old is not None and new is not None:
            return [old, new]
    return []


def _changed_rows(pair: Pair) -> tuple[int, list[ChangedRow]]:
    old = pair.old
    new = pair.new
    truth = pair.new.truth
    changed = np.flatnonzero(
        (old.actions != new.actions) | (new.acted & (old.labels != new.labels))
    )
    gain = old.acted_wrongly[changed].astype(int) - new.acted_wrongly[changed]
    return truth.n_rows(changed), [
        ChangedRow(
            row=pair.replayers[1].row_name(truth.rows[i]),
            true=truth.name(pair.classes, i, truth.values[i]),
            old_label=truth.name(pair.classes, i, old.labels[i]),
            old_action=ACTIONS[old.actions[i]],
            new_label=truth.name(pair.classes, i, new.labels[i]),
            new_action=ACTIONS[new.actions[i]],
        )
        for i in changed[np.argsort(gain, kind="stable")[:_MOST_CHANGED_ROWS]]
    ]


def _changes(old: Answers, new: Answers, costs: list[np.ndarray]) -> Changes:
    resampler = new.truth.resampler

    def change(before: np.ndarray, after: np.ndarray) -> Change:
        """Take a figure as it is and then in each draw, (1 + draws,), under each artifact."""
        rise = after - before
        return Change(before.item(0), after.item(0), rise.item(0), resampler.interval(rise))

    error = None
    if old.acted.any() and new.acted.any():
        error = change(*(resampler.take(x.acted).means(~x.right[x.acted]) for x in (old, new)))
    loss, right, acted, wrong = (
        change(*(resampler.means(getattr(side, name)) for side in (old, new)))
        for name in ("log_loss", "right", "acted", "acted_wrongly")
    )
    cost = change(*map(resampler.means, costs)) if costs else None
    return Changes(new.truth.n_rows(), loss, right, acted, wrong, error, cost)


def _overall_harm(c: Changes) -> Iterator[str]:
    loss = c.log_loss
    error = c.error
    acted = c.acted
    margin = max(_LEAST_NATS, _LOSS_SHARE * loss.old)
    if loss.rose(margin):
        yield f"log loss rises from {loss.old:.3g} to {loss.new:.3g}"
    if c.cost is not None:  # the user's own prices settle any trade of errors for questions
        if c.cost.rose(_LOSS_SHARE * c.cost.old):
            yield f"the mean cost rises from {c.cost.old:.3g} to {c.cost.new:.3g}"
        return
    # Better probabilities may rightly act more and err a little more, or the reverse.
    is_sharper = error is not None and loss.fell(margin)
    must_exceed = max if is_sharper else min  # both margins, or either
    if error and error.rose(must_exceed(_WRONG_POINTS, error.old)):
        yield f"{error.new:.2%} of its actions are wrong, against {error.old:.2%}"
    is_safer = error is not None and error.fell(0) and acted.new >= acted.old / 2
    if acted.fell(_ACTED_POINTS) and not (is_sharper or is_safer):
        yield f"it acts on {acted.new:.1%} of rows, against {acted.old:.1%}"


def _local_harm(
    sites: dict[str, Changes], classes: dict[str, Changes], interest: set[str]
) -> Iterator[str]:
    """Yield harm that the average hides. The bar rises with the number of sites or classes."""
    sites, classes = (
        {n: c for n, c in x.items() if c.n_rows >= _LEAST_ROWS} for x in (sites, classes)
    )
    for name, c in sites.items() if len(sites) > 1 else ():
        loss = c.log_loss
        if loss.rose(max(_LEAST_NATS, _SITE_LOSS_SHARE * loss.old), len(sites)):
            yield f"at {name!r}, log loss rises from {loss.old:.3g} to {loss.new:.3g}"
    for name, c in classes.items():
        missed = c.acted_wrongly
        right = c.accuracy
        if name in interest and missed.rose(_MISS_POINTS, len(interest)):
            yield f"{missed.new:.1%} of {name!r} is acted on wrongly, against {missed.old:.1%}"
        elif right.fell(_RECALL_POINTS, len(classes)):
            yield f"{right.new:.1%} of {name!r} gets its label, against {right.old:.1%}"
