"""The rates of failure that a rule promises, and those that each class and signal keeps to."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from edgefuse.artifact.contents import most_specific
from edgefuse.field.log.description import LoggedCorrection
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream
from edgefuse.field.monitor.alarm import Test
from edgefuse.field.monitor.confidence import tolerated
from edgefuse.fusion import reasons
from edgefuse.fusion.outputs import any_in_row
from edgefuse.fusion.spread import CLEAR_EVIDENCE, OUTRANKED_BY, odds_ratios, own_scores

_PROMISE_STAKE, _CLASS_STAKE, _BLIND_STAKE = 0.15, 0.11, 0.04  # of the false alarms
_MISS_TOLERANCE, _MISTAKE_TOLERANCE = 0.1, 0.05
_RULED_OUT = 0.1  # Markov's inequality: at most this share of a class has its odds cut so far
_RIVAL_ROWS, _LEAST_RIVALS = 60, 15  # a case is ranked among the other classes in the rows before


class Labelled(NamedTuple):
    """A fair sample of one stream's rows. Arrays are (rows,), or (rows, classes) from `is_false`.

    Attributes
    ----------
    weights : at most 1, under which actions and questions are sampled alike
    is_checked : by a person; any other row is presumed right
    is_scored : whether `right` is known
    is_fresh : neither tested before nor a repeat of the row before
    is_false : where a class is known, or presumed, not to be true
    judged, wrong : the yes or no answers that can be judged, and those that were wrong
    cases : where a class was true, and the row is fresh or the row before was not of that class
    missed : where a no was acted on
    """

    entries: Entries
    stream: Stream
    ids: np.ndarray
    weights: np.ndarray
    confidence: np.ndarray
    right: np.ndarray
    is_checked: np.ndarray
    is_scored: np.ndarray
    is_fresh: np.ndarray
    is_false: np.ndarray
    judged: np.ndarray
    wrong: np.ndarray
    cases: np.ndarray
    missed: np.ndarray

    @property
    def correction(self) -> LoggedCorrection | None:
        corrections = self.entries.description.corrections
        return most_specific(corrections, self.stream.site, self.stream.task)

    @classmethod
    def of(
        cls,
        entries: Entries,
        stream: Stream,
        rows: np.ndarray,
        weights: np.ndarray,
        is_new: np.ndarray,
        is_repeat: np.ndarray,
    ) -> Labelled:
        """`rows` are the entries' places in the stream."""
        said, is_checked = entries.said, stream.checked[rows]
        right, is_scored = stream.right[rows] | ~is_checked, stream.has_label[rows]
        truth = np.where(is_checked[:, None], entries.truth, said)
        judged, wrong = said, said & ~right[:, None]
        if entries.description.config.multi_label:  # a bare stop does not say which was wrong
            judged, wrong = ~np.isnan(truth), said != truth
            is_scored = is_scored & judged.any(axis=1)
        is_true, is_fresh = truth == 1, is_new & ~is_repeat
        cases = is_true & is_new[:, None] & ~(is_repeat[:, None] & np.roll(is_true, 1, axis=0))
        return cls(
            entries,
            stream,
            stream.ids[rows],
            weights,
            stream.confidence[rows],
            right,
            is_checked,
            is_scored,
            is_fresh,
            truth == 0,
            judged & is_fresh[:, None],
            wrong,
            cases,
            entries.acted & ~said,
        )


class Rate(NamedTuple):
    """The claim that each of the rows `own` has `failed` with a chance of `claimed` at most.

    The first two are bool (rows,). `claimed`, `slack` and `weights` are numbers, or (rows,).
    `variant` tells apart two claims with the same test and label.
    """

    own: np.ndarray
    failed: np.ndarray
    claimed: Any
    test: Test
    label: str | None
    stake: float
    weights: Any = 1.0
    slack: Any = 0.0
    variant: str = ""
    signal: str | None = None

    @property
    def half_labels(self) -> int:
        """For `Bets`. A test of misses may see only one class's cases, which may be few."""
        return 100 if self.test in ("max_miss", "missed", "blind") else 1000


def promised_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield the rule's `max_error` and `max_miss`."""
    description = rows.entries.description
    config, index = description.config, description.class_index
    rule, errors = description.rule(rows.stream.task), dict[Any, float]()
    if isinstance(rule.max_error, dict):
        errors = rule.max_error
    elif rule.max_error is not None:
        errors = dict.fromkeys(config.classes if config.multi_label else [None], rule.max_error)
    actions, weights = {"": rows.entries.acted & rows.judged}, np.ones(1)
    if config.multi_label:  # a row that asks about one class still acts on the others
        said, weights = rows.entries.said, rows.weights
        actions = {"yes": actions[""] & said, "no": actions[""] & ~said}
    stake = _PROMISE_STAKE / max(len(errors) * len(actions) + len(rule.max_miss), 1)
    for (name, limit), (answer, acted) in product(errors.items(), actions.items()):
        columns = slice(None) if name is None else [index[name]]
        own, failed = (any_in_row(x[:, columns]) for x in (acted, rows.wrong))
        yield Rate(own, failed, limit, "max_error", name, stake, weights, variant=answer)
    for name, limit in rule.max_miss.items():
        own, failed = rows.cases[:, index[name]], rows.missed[:, index[name]]
        yield Rate(own, failed, limit, "max_miss", name, stake, rows.weights)


def class_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield what holds of each class while the calibration does, whatever the rule."""
    entries, description = rows.entries, rows.entries.description
    classes, probabilities = description.config.classes, entries.probabilities
    stake, claims = _CLASS_STAKE / 3 / len(classes), entries.said & rows.judged
    for k in np.flatnonzero(claims.any(axis=0)).tolist():
        claimed = 1 - probabilities[:, k]
        slack = tolerated(probabilities[:, k])[1] - claimed + _MISTAKE_TOLERANCE
        yield Rate(
            claims[:, k], rows.wrong[:, k], claimed, "mistaken", classes[k], stake, slack=slack
        )

    correction = rows.correction
    evidence = odds_ratios(probabilities, (correction or description.fuser).prior)
    excused = entries.is_missing(reasons.SKIPPED) | entries.is_missing(reasons.SUSPECT)
    has_every_signal = (excused == entries.is_missing()).all(axis=1)
    for k in np.flatnonzero(rows.cases.any(axis=0)).tolist():
        own, failed = rows.cases[:, k], rows.missed[:, k] & (evidence[:, k] <= _RULED_OUT)
        yield Rate(own, failed, _RULED_OUT, "missed", classes[k], stake, rows.weights)
        # A sensor that has gone blind may instead say nothing at all, and leave the prior to act.
        if correction is None and classes[k] in description.overlooked:
            failed = rows.missed[:, k] & (evidence[:, k] < CLEAR_EVIDENCE)
            limit = description.overlooked[classes[k]] + _MISS_TOLERANCE
            own = own & has_every_signal
            yield Rate(
                own, failed, limit, "missed", classes[k], stake, rows.weights, variant="unseen"
            )


def signal_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield that each signal scores a class's cases above the other rows around them.

    Whatever a blind sensor says, it is unrelated to the class, so a case ranks at random.
    """
    entries, description = rows.entries, rows.entries.description
    row, k = np.nonzero(rows.cases)
    first = np.unique(row, return_index=True)[1]
    turn = first + rows.ids[row[first]] % np.diff(first, append=len(row))
    row, k = row[turn], k[turn]  # one bet on each row, so several true classes take turns
    before = row[:, None] - np.arange(1, _RIVAL_ROWS + 1)  # (cases, rivals)
    is_rival = (before >= 0) & rows.is_false[before.clip(0), k[:, None]]
    before = before.clip(0)
    # A site that needed a correction is known to differ from the fit rows.
    tolerance = _MISS_TOLERANCE * (1 if rows.correction is None else 2)
    # Early exit keeps the hard rows for its later signals, so they would rank worse than they are.
    is_skipped = entries.is_missing(reasons.SKIPPED)
    # A sensor that was set aside is named as broken. It counts here only where harm was done.
    is_excused = entries.is_missing(reasons.SUSPECT)[row] & ~rows.missed[row, k, None]
    for s, name in enumerate(description.signatures):
        if is_skipped[:, s].any() or not (bounds := description.outranked.get(name)):
            continue
        limits = np.array([bounds.get(one, 1.0) for one in description.config.classes]) + tolerance
        scores, used = own_scores(description.fuser, entries.outputs, s)
        rivals = is_rival * (rows.weights * used)[before]
        is_ahead = scores[before, k[:, None]] >= scores[row, k, None]
        own, failed, claimed = (np.zeros(len(used), dtype) for dtype in (bool, bool, float))
        failed[row] = (rivals * is_ahead).sum(axis=1) > OUTRANKED_BY * rivals.sum(axis=1)
        own[row] = (rivals.sum(axis=1) >= _LEAST_RIVALS) & ~is_excused[:, s]
        claimed[row] = limits[k]
        own &= used & (claimed < 1 - OUTRANKED_BY)
        stake = _BLIND_STAKE / len(description.outranked)
        yield Rate(own, failed, claimed, "blind", None, stake, rows.weights, signal=name)
