"""Everything that an artifact claims at one site for one task, tested against labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream
from edgefuse.field.monitor.alarm import Alarm, AlarmKey, Bets
from edgefuse.field.monitor.rates import (
    Labelled,
    class_rates,
    confidence_rates,
    limit_rates,
    signal_rates,
)
from edgefuse.field.monitor.sensors import broken_sensors
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.spread import own_scores

WINDOW_ROWS = 1000  # over which the chance that a row gets a label is measured
_CONFIDENCE: AlarmKey = "confidence", None
_BLAME_ROWS = 2000  # on which the signal that moved most is found
_CONTEXT_ROWS = 100
_REPEAT_DISTANCE = 0.05  # mean square, in variances; independent rows lie at 2
_REPEATS_PER_LABEL = 31  # so that a sensor which hardly moves still gets tested


class Claims:
    """Tests the confidence, the limits, each class and each signal. Each alarm goes off once."""

    def __init__(self, n_bands: int = 10) -> None:
        self._n_bands = n_bands
        self._bets: dict[Hashable, Bets] = defaultdict(lambda: Bets(n_bands))
        self._alarms: dict[AlarmKey, Alarm] = {}

    @property
    def alarms(self) -> list[Alarm]:
        """Those so far. A broad one stands for any that repeat it, and dates from the earliest."""
        found: dict[AlarmKey, Alarm] = {}
        for key, alarm in self._alarms.items():
            broad = self._broader(key)
            shown = found.get(broad, self._alarms[broad])
            if alarm.at_id < shown.at_id:
                first_id = min(shown.first_id, alarm.first_id)
                shown = replace(shown, first_id=first_id, at_id=alarm.at_id)
            found[broad] = shown
        return list(found.values())

    def add(self, stream: Stream, is_new: Any = True, least_rows: int = 1) -> None:
        """Add those rows of a stream that are new, bool (rows,), and a fair sample."""
        # Where nearly every action has an outcome, silence can hide errors but cannot invent them.
        presumed = stream.unchallenged & stream.acted
        is_fair = stream.weights(stream.checked | presumed, least_rows) > 0
        is_fair |= stream.weights(stream.checked, least_rows) > 0
        weights = _evening_weights(stream, is_fair)
        is_counted = is_fair & is_new
        if not is_counted.any():
            return
        # Some earlier rows are read too, by which to tell whether a new one repeats the last.
        fair = np.flatnonzero(is_fair)
        fair = fair[max(is_counted[fair].argmax() - _CONTEXT_ROWS, 0) :]
        for rows, entries in stream.blocks(fair):
            raised = list(self._tested(stream, rows, entries, weights[rows], is_counted[rows]))
            for alarm in sorted(raised, key=lambda alarm: alarm.at_id):
                self._alarms.setdefault(alarm.key, alarm)
            for alarm in raised:
                if alarm.signal is None:  # blame the one furthest off; a blind one, if any is
                    since = (stream.ids >= alarm.first_id) & stream.has_truth & is_fair
                    some = stream.entries(np.flatnonzero(since)[:_BLAME_ROWS])
                    gaps = _log_loss_gaps(some, alarm.label)
                    blind = [name for name in gaps if ("blind", name) in self._alarms]
                    alarm.signal = max(blind or gaps, key=gaps.__getitem__, default=None)

    def note_sensors(self, entries: Entries) -> None:
        """Raise an alarm for each sensor that was broken when the last of some decisions was made.

        The runtime sets such a sensor aside, so the labels alone would never show it.
        """
        row = entries.rows[-1]
        id = row.id
        claimed, observed = row.confidence, float(row.label == row.true_label)
        for signal, problem in broken_sensors(entries).items():
            alarm = Alarm(None, claimed, observed, 1, id, id, signal, "sensor", problem=problem)
            self._alarms.setdefault(alarm.key, alarm)

    def _broader(self, key: AlarmKey) -> AlarmKey:
        """Return the key of an alarm that this one only repeats; its own if there is none."""
        test, name = key
        if test in ("missed", "mistaken", "blind") and _CONFIDENCE in self._alarms:
            return _CONFIDENCE
        if test in ("missed", "mistaken") and ("max_miss", name) in self._alarms:
            return "max_miss", name
        return key

    def _tested(
        self,
        stream: Stream,
        rows: np.ndarray,
        entries: Entries,
        weights: np.ndarray,
        is_new: np.ndarray,
    ) -> Iterator[Alarm]:
        """Test some `rows` of a stream. One that no person checked is presumed right."""
        ids = stream.ids[rows]
        is_checked = stream.checked[rows]
        said = entries.said
        right = stream.right[rows] | ~is_checked
        truth = np.where(is_checked[:, None], entries.truth, said)
        judged, wrong = said, said & ~right[:, None]
        if stream.description.config.multi_label:  # a bare stop does not say which was wrong
            judged, wrong = ~np.isnan(truth), said != truth
        is_repeat = _repeats(entries.outputs) & (ids % _REPEATS_PER_LABEL > 0)
        judged = judged & (is_new & ~is_repeat & stream.has_label[rows])[:, None]
        is_true = truth == 1
        is_same_again = is_repeat[:, None] & np.roll(is_true, 1, axis=0)
        positives = is_true & is_new[:, None] & ~is_same_again
        missed = entries.acted & ~said
        sample = Labelled(
            entries, stream, ids, weights, truth == 0, judged, wrong, positives, missed
        )
        for rate in chain(
            confidence_rates(
                judged.any(axis=1), stream.confidence[rows], right, is_checked, self._n_bands
            ),
            limit_rates(sample),
            class_rates(sample),
            signal_rates(sample),
        ):
            if alarm := self._bets[rate.test, rate.label, rate.signal, rate.variant].add(ids, rate):
                yield alarm


def _repeats(outputs: Outputs) -> np.ndarray:
    """Return bool (rows,): where the outputs are nearly those of the row before, as on video.

    Outputs that are exactly the same do not count: that is a frozen sensor, not a still scene.
    """
    tables = [x for x in outputs.values if x is not None and x.ndim == 2]
    x = np.nan_to_num(np.hstack([np.zeros((outputs.n_rows, 1)), *tables]))
    variances = x.var(axis=0)
    steps = np.diff(x, axis=0, prepend=x[:1])
    distances = np.sum(steps**2 / (variances + 1e-30), axis=1)
    return (distances > 0) & (distances <= _REPEAT_DISTANCE * np.count_nonzero(variances))


def _evening_weights(stream: Stream, is_fair: np.ndarray) -> np.ndarray:
    """Return weights (rows,), at most 1, under which actions and questions are sampled alike."""

    def recent(marked: np.ndarray) -> np.ndarray:
        total = marked.cumsum()
        return total - np.pad(total, WINDOW_ROWS)[: len(total)]

    of_actions, of_others = (
        np.where(recent(kind), recent(kind & is_fair) / recent(kind).clip(1), 1)
        for kind in (stream.acted, ~stream.acted)
    )
    own = np.where(stream.acted, of_actions, of_others)
    return np.minimum(of_actions, of_others) / own.clip(1e-9)


def _log_loss_gaps(entries: Entries, label: str | None) -> dict[str, float]:
    """Return how far each signal's log loss on these rows is from what it expected."""
    description = entries.description
    fuser = description.fuser
    cells = [description.class_index[label]] if label else slice(None)
    gaps = {}
    for s, name in enumerate(description.signatures):
        scores, used = own_scores(fuser, entries.outputs, s)
        if used.any():
            p = fuser.probabilities(scores).clip(1e-9, 1 - 1e-9)
            excess = (p - entries.truth) * np.log(p / (1 - p))
            gaps[name] = abs(np.nansum(excess[used][:, cells]))
    return gaps
