"""The watch's three detectors. Disagreement finds a fault; the others show whose it is."""

from __future__ import annotations

import numpy as np

from edgefuse.health.comparison import (
    ABSENT,
    STEP,
    Discord,
    SignalComparison,
    at_steps,
    cusum,
    in_steps,
    pooled,
)

ALERT_NATS = 4.0  # from here the watch updates after every step, so that it finds a fault sooner
_CEILING = 30.0  # nats, so that recovery takes no longer after a day's fault than after a minute's
_BROAD = 10.0  # nats against a part, without the classes on which it did worst
_FORGETTING = 0.03  # of the details in each step, so that a long run does not hide a later fault
_STALE_STEPS = 16  # from here, a signal that never repeated itself in fitting cannot act alone
# Of a usual wait, in each step with a move: a sensor may report in bursts, but one outage must not
# make the next seem usual.
_FADING = 0.8
_ODD_SHARE = 0.25  # of a step's readings, so that a stray one raises no alarm
_ODD_STEPS = 2  # running, so that a short burst raises none


class DisagreementDetector:
    """A CUSUM of each part's discord with its peers, and what lies behind it.

    Attributes
    ----------
    sums : (parts,), in nats
    is_alert : whether any sum is raised. The details date from when one last rose
    """

    def __init__(self, comparison: SignalComparison) -> None:
        self._comparison = comparison
        n_parts, n_signals = comparison.parts.members.shape
        self._n_classes = len(comparison.log_prior)
        self.sums = np.zeros(n_parts)
        self.is_alert = False
        self._by_pair = np.zeros((n_signals, n_signals))
        # By part, and by the class that its peers named. With several labels, "none" comes last.
        self._by_class = np.zeros((n_parts, self._n_classes + comparison.multi_label))
        self._rows_by_class = self._by_class.copy()

    def add(self, found: Discord, is_out: np.ndarray, is_frozen: np.ndarray) -> None:
        """Count some steps. The last two are bool (parts,)."""
        sums = cusum(self.sums, found.by_part)[:, -1]
        # Taking the excess from all alike keeps the faulty part's lead over its peers. A frozen
        # part need have no lead, and must not lose its sum to a peer's.
        excess = sums[~is_out].max(initial=_CEILING) - _CEILING
        self.sums = (sums - excess * ~(is_out | is_frozen)).clip(0, _CEILING)
        was_alert = self.is_alert
        self.is_alert = self.sums.max() >= ALERT_NATS
        if not self.is_alert:
            return
        step = found.take(slice(-STEP, None))  # earlier ones may be from before the fault
        for details in (self._by_pair, self._by_class, self._rows_by_class):
            details *= was_alert * (1 - _FORGETTING * step.novelty.mean())
        parts = self._comparison.parts
        peers = parts.pairs.any(axis=1) & ~parts.signals_of(is_out)
        scores = np.tensordot(peers, step.latest, 1) + self._comparison.log_prior
        names_none = self._comparison.multi_label & (scores.max(axis=1) < 0)
        cells = np.arange(len(sums))[:, None], np.where(names_none, -1, scores.argmax(axis=1))
        np.add.at(self._by_class, cells, step.by_part)
        np.add.at(self._rows_by_class, cells, step.novelty[None])
        self._by_pair += step.by_pair.sum(axis=2)

    def is_broad(self) -> np.ndarray:
        """Return bool (parts,): those that disagree whichever class their peers name."""
        n_left_out = np.clip(self._n_classes // 3, 1, 3)
        return np.sort(self._by_class)[:, :-n_left_out].sum(axis=1) > _BROAD

    def commonest_share(self) -> np.ndarray:
        """Return (parts,): the share of rows on which its peers named their commonest class."""
        return self._rows_by_class.max(axis=1) / np.maximum(self._rows_by_class.sum(axis=1), 1e-9)

    def among(self, signals: np.ndarray) -> float:
        """Return the evidence that some signals, bool (signals,), disagree among themselves."""
        return float(pooled(np.triu(signals & signals[:, None], 1), self._by_pair))


class RepeatDetector:
    """How many steps each signal has repeated itself while others moved, and usually does.

    Callers repeat a slow sensor's last reading, so only an unusual wait means anything.
    """

    def __init__(self, comparison: SignalComparison) -> None:
        self._comparison = comparison
        self._waits = np.zeros(len(comparison.repeats))
        self._usual_waits = self._waits.copy()

    def inherit(self, old: RepeatDetector, here: np.ndarray, there: np.ndarray) -> None:
        """Copy another's counts, from the signal indexes `there`."""
        self._waits[here] = old._waits[there]
        self._usual_waits[here] = old._usual_waits[there]

    def add(self, found: Discord) -> None:
        """Count some steps."""
        moved = at_steps(found.moved)
        clock = self._waits[:, None] + at_steps(found.waiting.cumsum(axis=1)) / STEP
        last_move = np.maximum.accumulate(clock * moved, axis=1)
        self._waits = clock[:, -1] - last_move[:, -1]
        # The usual wait is the longest that has ended, each faded by the moves since.
        ended = np.diff(last_move, prepend=0)
        n_moves = moved.sum(axis=1)
        faded = ended * _FADING ** (n_moves[:, None] - moved.cumsum(axis=1))
        self._usual_waits = np.maximum(self._usual_waits * _FADING**n_moves, faded.max(axis=1))

    def is_frozen(self, min_steps: int = 0) -> np.ndarray:
        """Return bool (parts,): those that have waited unusually long, and `min_steps`."""
        return self._comparison.parts.all_of(self._is_late(min_steps), self._comparison.is_numeric)

    def is_stale(self) -> np.ndarray:
        """Return bool (signals,): those that may be frozen, whether they disagree or not."""
        return self._is_late(_STALE_STEPS) & ~self._comparison.repeats

    def is_slow(self) -> np.ndarray:
        """Return bool (parts,): those that have lately waited, and then moved again."""
        return self._comparison.parts.all_of(self._usual_waits > 0.2, ~self._comparison.repeats)

    def _is_late(self, min_steps: int) -> np.ndarray:
        # The margin keeps a tie from turning on rounding, and so on how the rows were cut up.
        return (self._waits > 2 * self._usual_waits + 1e-6) & (self._waits >= min_steps)


class RangeDetector:
    """Which signals' readings keep failing their own check.

    Attributes
    ----------
    codes : int (signals,), how they fail, as in `norms.input_problems`; 0 for those that do not
    """

    def __init__(self, n_signals: int) -> None:
        self.codes = np.zeros(n_signals, int)
        self._n_steps = self.codes.copy()

    def inherit(
        self, old: RangeDetector, codes: np.ndarray, here: np.ndarray, there: np.ndarray
    ) -> None:
        """Copy another's counts from the signal indexes `there`, with its codes renumbered."""
        self.codes[here] = codes[there]
        self._n_steps[here] = old._n_steps[there]

    def add(self, found: Discord) -> None:
        """Count some steps."""
        if not (self.codes.any() or found.codes.max() > 0):
            return
        for codes in in_steps(found.codes).swapaxes(0, 1):
            n_present = (codes != ABSENT).sum(axis=1)
            n_needed = np.where(self.is_lasting(), 1, _ODD_SHARE * n_present)
            is_failing = (codes > 0).sum(axis=1) >= n_needed
            self._n_steps = np.where(n_present, (self._n_steps + 1) * is_failing, self._n_steps)
            self.codes = np.where(n_present, codes.max(axis=1) * is_failing, self.codes)

    def is_lasting(self) -> np.ndarray:
        """Return bool (signals,): those that have failed for long enough to raise an alarm."""
        return self._n_steps >= _ODD_STEPS
