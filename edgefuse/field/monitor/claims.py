"""Everything that an artifact claims at one site for one task, tested against labels."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.artifact.contents import most_specific
from edgefuse.field.log.description import Description
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream
from edgefuse.field.monitor.alarm import Alarm, Bets, Run, Test
from edgefuse.fusion import reasons
from edgefuse.fusion.spread import CLEAR_EVIDENCE, odds_ratios

WINDOW_ROWS = 1000  # over which the chance that a row gets a label is measured
_TOLERANCE, _TOLERANCE_SLOPE = 0.03, 0.1  # 3 points at the ends, and 8 at 50%
_CLASS_TOLERANCE = 0.1
_RULED_OUT = 0.1  # Markov's inequality: at most this share of a class has its odds cut so far
_CONFIDENCE_STAKE, _PROMISE_STAKE, _CLASS_STAKE = 0.7, 0.15, 0.15
_EITHER_WAY, _MORE = (1.6, 3.0, 8.0, 0.4, 0.1), (2.0, 6.0, 40.0)
_BLAME_ROWS = 2000


class ConfidenceTest:
    """Whether decisions are right as often as they claim, overall and in each band.

    Bets are on each row's own claim, so choosing rows by their confidence does not bias them.
    """

    def __init__(self, band_points: int = 10) -> None:
        self._n_bands = 100 // band_points
        stakes = [_CONFIDENCE_STAKE / 2 / n for n in (1, *[self._n_bands] * self._n_bands)]
        self._bets = [Bets(stake, _EITHER_WAY, 1000) for stake in stakes]

    def add(
        self, ids: np.ndarray, confidence: np.ndarray, right: np.ndarray, checked: Any = True
    ) -> Alarm | None:
        """Add labels (rows,). An unchecked one is presumed right, so cannot show rare errors."""
        least, most = _tolerated(confidence)
        least, bands, runs = least * checked, self._band_of(confidence), []
        for band in (-1, *np.unique(bands).tolist()):
            own = (bands == band) | (band < 0)
            labels = ids[own], ~right[own], 1 - confidence[own], (least[own], most[own])
            runs.append(self._bets[band + 1].add(*labels))
        run = min(filter(None, runs), key=lambda run: run.ids[-1], default=None)
        if run is None:
            return None
        bands = self._band_of(1 - run.claimed)
        worst = int(np.abs(np.bincount(bands, run.failed - run.claimed)).argmax())
        alarm = Run(*(x[bands == worst] for x in vars(run).values())).alarm("confidence")
        edges = worst / self._n_bands, (worst + 1) / self._n_bands
        return replace(alarm, band=edges, at_id=int(run.ids[-1]))

    def _band_of(self, confidence: np.ndarray) -> np.ndarray:
        return np.minimum((confidence * self._n_bands).astype(int), self._n_bands - 1)


class Claims:
    """Tests the confidence, the rule's promises, and each class. Each alarm goes off once."""

    def __init__(self, band_points: int = 10) -> None:
        self._confidence = ConfidenceTest(band_points)
        self._bets: dict[tuple[str, str | None], Bets] = {}
        self._alarms: dict[tuple[Test, str | None], Alarm] = {}

    @property
    def alarms(self) -> list[Alarm]:
        """Those so far, less any that only repeats a broader one."""
        found = self._alarms

        def is_repeat(test: Test, label: str | None) -> bool:
            is_of_a_class = test in ("missed", "mistaken")
            return is_of_a_class and (("confidence", None) in found or ("max_miss", label) in found)

        return [alarm for key, alarm in found.items() if not is_repeat(*key)]

    def add(
        self,
        connection: sqlite3.Connection,
        description: Description,
        stream: Stream,
        is_new: Any = True,
        least_rows: int = 1,
    ) -> None:
        """Add those rows of a stream that are new, bool (rows,), and a fair sample."""
        # Where nearly every action has an outcome, silence can hide errors but cannot invent them.
        presumed = stream.unchallenged & stream.acted
        is_fair = stream.weights(stream.checked | presumed, least_rows) > 0
        is_fair |= stream.weights(stream.checked, least_rows) > 0
        weights = _evening_weights(stream, is_fair)
        counted = np.flatnonzero(is_fair & is_new)
        for block, entries in Entries.in_blocks(connection, description, stream.ids[counted]):
            rows = counted[block]
            for alarm in self._tested(entries, stream, rows, weights[rows]):
                if self._alarms.setdefault((alarm.test, alarm.label), alarm) is alarm:
                    since = (stream.ids >= alarm.first_id) & stream.has_truth & is_fair
                    some = Entries(connection, description, stream.ids[since][:_BLAME_ROWS])
                    alarm.signal = _signal_that_moved(some, alarm.label)

    def _tested(
        self, entries: Entries, stream: Stream, rows: np.ndarray, weights: np.ndarray
    ) -> Iterator[Alarm]:
        description, ids, presumed = entries.description, stream.ids[rows], ~stream.checked[rows]
        classes, rule = description.config.classes, description.rule(stream.task)
        said, acted, probabilities = entries.said, entries.acted, entries.probabilities
        right, has_label = stream.right[rows] | presumed, stream.has_label[rows]
        truth = np.where(presumed[:, None], said, entries.truth)
        is_several = description.config.multi_label
        # With several labels, a stop that names none does not say which class was wrong.
        scored = has_label & (presumed | stream.has_truth[rows] | (not is_several))
        claims = (x[scored] for x in (ids, stream.confidence[rows], right, ~presumed))
        if alarm := self._confidence.add(*claims):
            yield alarm

        def bet(name: str, k: int | None, stake: float, own: np.ndarray, *labels: Any) -> Any:
            """Bet on the rows `own`, with the arguments of `Bets.add` for every row."""
            label, test = None if k is None else classes[k], name.partition(" ")[0]
            if (name, label) not in self._bets:
                self._bets[name, label] = Bets(stake, _MORE, 100 if "miss" in test else 1000)
            failed, claimed, most, row_weights = (np.broadcast_to(x, len(ids))[own] for x in labels)
            run = self._bets[name, label].add(ids[own], failed, claimed, (most, most), row_weights)
            return [run.alarm(test, label)] if run else []  # type: ignore[arg-type]

        # The yes or no answers that can be judged, and which of those were wrong.
        judged = ~np.isnan(truth) if is_several else said
        wrong = said != truth if is_several else said & ~right[:, None]
        is_true, missed = truth == 1, acted & ~said
        errors = _error_limits(description, rule.max_error)
        stake = _PROMISE_STAKE / max(len(errors) + len(rule.max_miss), 1)
        for k, limit in errors.items():
            cells = slice(None) if k is None else [k]
            own, failed = (acted & judged)[:, cells].any(axis=1), wrong[:, cells].any(axis=1)
            yield from bet("max_error", k, stake, own, failed, limit, limit, weights**is_several)
        for name, limit in rule.max_miss.items():
            k = description.class_index[name]
            yield from bet("max_miss", k, stake, is_true[:, k], missed[:, k], limit, limit, weights)

        stake = _CLASS_STAKE / 3 / len(classes)
        for k in np.flatnonzero((said & judged).any(axis=0)).tolist():
            own, claimed = said[:, k] & judged[:, k], probabilities[:, k]
            most = _tolerated(claimed)[1] + _CLASS_TOLERANCE / 2
            yield from bet("mistaken", k, stake, own, wrong[:, k], 1 - claimed, most, 1.0)
        correction = most_specific(description.corrections, stream.site, stream.task)
        evidence = odds_ratios(probabilities, (correction or description.fuser).prior)
        excused = entries.is_missing(reasons.SKIPPED) | entries.is_missing(reasons.SUSPECT)
        is_whole = (excused == entries.is_missing()).all(axis=1)
        for k in np.flatnonzero(is_true.any(axis=0)).tolist():
            own, failed = is_true[:, k], missed[:, k] & (evidence[:, k] <= _RULED_OUT)
            yield from bet("missed firmly", k, stake, own, failed, _RULED_OUT, _RULED_OUT, weights)
            # A sensor that has gone blind may also say nothing at all, and leave the prior to act.
            if correction is None and classes[k] in description.overlooked:
                limit = description.overlooked[classes[k]] + _CLASS_TOLERANCE
                failed = missed[:, k] & (evidence[:, k] < CLEAR_EVIDENCE)
                yield from bet("missed", k, stake, own & is_whole, failed, limit, limit, weights)


def _tolerated(confidence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least and the most chance of an error that agree with a confidence."""
    slack = _TOLERANCE + _TOLERANCE_SLOPE * np.minimum(confidence, 1 - confidence)
    return 1 - confidence - 2 * slack, 1 - confidence + slack


def _error_limits(description: Description, max_error: Any) -> dict[int | None, float]:
    """Return the promised share of wrong actions, by class index or under None for all."""
    if isinstance(max_error, dict):
        return {description.class_index[name]: limit for name, limit in max_error.items()}
    keys = range(description.fuser.n_classes) if description.config.multi_label else [None]
    return {} if max_error is None else dict.fromkeys(keys, max_error)


def _evening_weights(stream: Stream, is_fair: np.ndarray) -> np.ndarray:
    """Return weights (rows,), at most 1, under which actions and questions are sampled alike."""

    def recent(marked: np.ndarray) -> np.ndarray:
        total = marked.cumsum()
        return total - np.append(np.zeros(WINDOW_ROWS), total)[: len(total)]

    of_actions, of_others = (
        np.divide(recent(kind & is_fair), n_rows, out=np.ones(len(kind)), where=n_rows > 0)
        for kind in (stream.acted, ~stream.acted)
        for n_rows in [recent(kind)]
    )
    own = np.where(stream.acted, of_actions, of_others)
    return np.minimum(of_actions, of_others) / own.clip(1e-9)


def _signal_that_moved(entries: Entries, label: str | None) -> str | None:
    """Return the signal whose log loss on these rows is furthest from what it expected."""
    description, outputs, gaps = entries.description, entries.outputs, {}
    fuser, cells = description.fuser, [description.class_index[label]] if label else slice(None)
    for s, name in enumerate(description.signatures):
        scores, used = fuser.scores(outputs.only(np.arange(len(outputs.values)) == s))
        if used[:, s].any():
            p = fuser.probabilities(scores.astype(np.float64)).clip(1e-9, 1 - 1e-9)
            excess = (p - entries.truth) * np.log(p / (1 - p))
            gaps[name] = abs(np.nansum(excess[used[:, s]][:, cells]))
    return max(gaps, key=gaps.__getitem__, default=None)
