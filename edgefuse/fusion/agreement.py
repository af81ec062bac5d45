"""How far the signals contradict each other, row by row.

With `p_s` a signal's probabilities alone, `u = sum over k of p_s[k] p_t[k] / prior[k]` is the
likelihood ratio of "s and t see the same thing" to "they are unrelated". So `-log u`, here called
discord, averages under 0 for healthy signals, and over 0 once either stops following the world.
With several labels each class has its own `u`, over its yes and no, and their discord is summed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import reasons
from edgefuse.fusion.doubt import FAR
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.health import Health
from edgefuse.fusion.softmax import sigmoid, softmax

STEP = 16  # rows are weighed this many at a time
# The chance that healthy signals are unrelated on a row, which bounds what one row can show. It is
# higher if only one of them has a new reading, since the other may be about to catch up.
_SLIP, _SLIP_IF_STALE = np.float32(0.1), np.float32(0.5)
_ALLOWANCE = np.float32(0.02)  # so that signals which say little drift towards innocence
UNCHANGED = 1e-7  # of a usual step: no more than rounding
_JITTER = 0.01  # of a usual step: no more than the noise on a sensor that is stuck
_FULL_STEP = 0.5  # of a usual step: a row that moves this far is wholly new evidence
_FULL_TURN = 0.25  # likewise, of the squared change in a class's probability


class Opinions(NamedTuple):
    """What each signal said on some rows, in order.

    Attributes
    ----------
    evidence : float32 (signals, classes, rows), each signal's alone; 0 where it is not present
    present : bool (signals, rows)
    odd : int (signals, rows), the code of each reading that failed its own check; or None
    """

    evidence: np.ndarray
    present: np.ndarray
    odd: np.ndarray | None = None

    @property
    def n_rows(self) -> int:
        return self.present.shape[1]

    def take(self, rows: slice | np.ndarray) -> Opinions:
        odd = None if self.odd is None else self.odd[:, rows]
        return Opinions(self.evidence[:, :, rows], self.present[:, rows], odd)

    def then(self, later: Opinions) -> Opinions:
        """Return these rows, followed by some more."""
        odd = [
            np.zeros(x.present.shape, np.int16) if x.odd is None else x.odd for x in (self, later)
        ]
        return Opinions(
            np.concatenate((self.evidence, later.evidence), axis=2),
            np.concatenate((self.present, later.present), axis=1),
            None if self.odd is None and later.odd is None else np.concatenate(odd, axis=1),
        )


class Comparison(NamedTuple):
    """Attributes
    ----------
    discord : float32 (signals, signals, rows), weighted by novelty
    novelty : float32 (rows,), from 0 for a repeat of the row before to 1
    moved, seen : bool (signals, steps), whether it changed on any row, and was there on any
    evidence : as in `Opinions`, centred, and where a signal is not present, its last
    """

    discord: np.ndarray
    novelty: np.ndarray
    moved: np.ndarray
    seen: np.ndarray
    evidence: np.ndarray


class Panel:
    """One artifact's signals as witnesses of each other.

    A part is what can break as one: a sensor with all the signals that read it, or one of several
    models on the same sensor.

    Attributes
    ----------
    parts : their names, each a reading's or a signal's
    members : bool (parts, signals)
    pairs : bool (parts, signals, signals), a member and a signal that can testify about it
    repeats : bool (signals,), as in `Norms`
    far_problems : by signal, the reason for dropping it if its outputs are often far
    """

    def __init__(self, config: Config, fuser: Fuser, health: Health) -> None:
        self.names, self.n_classes = tuple(config.signals), len(config.classes)
        norms = [health.signals.get(name) for name in self.names]
        readings = [config.readings_of(name) for name in self.names]
        self.is_watched = np.array([own is not None for own in norms])
        self.repeats = np.array([own is None or own.repeats for own in norms])
        self._steps = np.array([[own.step if own else 1] for own in norms], np.float32)
        blind = [set(own.blind if own else ()) for own in norms]
        self._blind = np.array([[k in own for k in config.classes] for own in blind], np.float32)
        self._any_blind = bool(self._blind.any())
        self.log_prior = fuser.log_prior if fuser.pool_prior is None else fuser.pool_prior
        self._mean = np.full((1, self.n_classes), 1 / self.n_classes, np.float32)
        self.multi_label = fuser.multi_label
        prior = (sigmoid if self.multi_label else softmax)(self.log_prior)
        self._prior = prior.clip(1e-12, 1 - 1e-6)[:, None]
        self.parts, self.members, self.pairs = _parts(self.names, readings, self.is_watched)
        self._compared = self.pairs.any(axis=2)
        self.is_numeric = np.array([not own.traits.is_category for own in config.signals.values()])
        # Each signal's witnesses: those of its first part, which is a whole sensor if any is.
        witnesses = np.array(
            [
                next((x for x in own if x.any()), np.zeros_like(self.is_watched))
                for own in self.pairs.swapaxes(0, 1)
            ]
        )
        self._witnesses, self._gates = witnesses, fuser.gates(witnesses.astype(np.float32))
        self._shares = np.maximum(witnesses.sum(axis=1), 1) ** -0.5  # as `weights` adds them up
        self.far_problems = [reasons.suspect(name, reasons.FAR_OUTPUT) for name in self.names]
        self._input_problems = health.input_problems
        leniency = np.array([own.leniency if own else 1 for own in norms], np.float32)
        self._leniency = (self.members * leniency).max(axis=1, initial=1)
        self.weights = self.weights_without(~self.is_watched)

    def opinions(self, evidence: np.ndarray, given: np.ndarray, odd: np.ndarray | None) -> Opinions:
        """Return the part of what signals gave that can be compared: no history, no odd input."""
        present = given & self.is_watched[:, None]
        if odd is not None:
            present &= odd <= FAR
        return Opinions(evidence if present.all() else evidence * present[:, None], present, odd)

    def problem(self, signal: int, code: int) -> str:
        """Return what is wrong with a signal whose readings keep getting this code."""
        return self.far_problems[signal] if code == FAR else self._input_problems[code][1]

    def all_of(self, marked: np.ndarray, among: np.ndarray | bool = True) -> np.ndarray:
        """Return bool (parts,): those that have members `among` some, all of them marked.

        Both are bool (signals,). Only the members that can be compared count.
        """
        members = self._compared & among
        return (members.sum(axis=1) > 0) & ((members & ~marked).sum(axis=1) == 0)

    def weights_without(self, dropped: np.ndarray) -> np.ndarray:
        """Return (parts, signals²), from pairs' discord to the evidence against each part."""
        pairs = (self.pairs & ~dropped).reshape(len(self.parts), len(dropped) ** 2)
        # Witnesses restate each other, so n of them count as the root of n.
        scale = np.sqrt(np.maximum(pairs.sum(axis=1), 1)) * self._leniency
        return (pairs / scale[:, None]).astype(np.float32)

    def compare(self, opinions: Opinions, last: np.ndarray, dropped: np.ndarray) -> Comparison:
        """Weigh a whole number of steps.

        `last` (signals, classes) is the evidence before them. The `dropped` signals, bool
        (signals,), are no witnesses.
        """
        evidence, present, _ = opinions
        is_whole = 0 not in present[self.is_watched].tobytes()
        track = np.concatenate((last[:, :, None], self.centred(evidence)), axis=2)
        if not is_whole:  # a signal that comes back is measured from where it left off
            latest = np.zeros((len(track), 1, track.shape[2]), np.intp)
            np.maximum.accumulate(present * np.arange(1, track.shape[2]), 1, out=latest[:, 0, 1:])
            starts = np.arange(0, track.size, track.shape[2]).reshape(len(track), -1, 1)
            track = track.take(latest + starts)  # as `take_along_axis`, in a fifth of the time
        change = track[:, :, 1:] - track[:, :, :-1]
        distance = np.einsum("skr,skr->sr", change, change) / self._steps
        # A scene that stays the same for an hour is one piece of evidence, not thousands.
        moves = np.minimum(distance, 1).sum(axis=0) / np.maximum(present.sum(axis=0), 1)
        novelty = np.minimum(moves / _FULL_STEP, 1, dtype=np.float32)

        changed = distance > UNCHANGED
        moved, seen = any_by_step(changed), any_by_step(present)
        idle = (~moved).repeat(STEP, axis=1)
        slips = np.where(changed | idle, _SLIP, _SLIP_IF_STALE)
        slip = np.maximum(slips[:, None], slips)
        log_ratios = self._log_ratios(evidence, evidence, slip)
        still = seen & ~any_by_step(distance > _JITTER) & self.is_numeric[:, None]
        for s in np.flatnonzero(still.any(axis=1)).tolist():
            # Weak witnesses that lean its way would each excuse a signal that is stuck, so it
            # faces them fused.
            fused = np.tensordot(self._gates[s] * ~dropped, evidence, 1)
            alone = self._log_ratios(evidence[s, None], fused[None], slips[s, None, None])[0]
            where = self._witnesses[s, :, None] & still[s].repeat(STEP)
            np.copyto(log_ratios[s], alone * self._shares[s], where=where)
        stuck = idle & ~self.repeats[:, None]  # nothing excuses that
        if (counts := self._counts(evidence, track)) is not None:
            log_ratios *= np.maximum(counts, stuck | stuck[:, None])
        discord = (-_ALLOWANCE * ~stuck[:, None] - log_ratios) * novelty
        if not is_whole:
            discord *= present & present[:, None]
        return Comparison(discord, novelty, moved, seen, track[:, :, 1:])

    def centred(self, evidence: np.ndarray) -> np.ndarray:
        """Return evidence (signals, classes, rows) without the shift that a softmax ignores."""
        return evidence if self.multi_label else evidence - self._mean @ evidence

    def named(self, evidence: np.ndarray) -> np.ndarray:
        """Return the likeliest class for evidence (..., classes); `n_classes` for none at all."""
        scores = evidence + self.log_prior
        is_none = self.multi_label & (scores.max(axis=-1) < 0)
        return np.where(is_none, self.n_classes, scores.argmax(axis=-1))

    def _beliefs(self, evidence: np.ndarray) -> np.ndarray:
        scores = evidence + self.log_prior[:, None]
        return (
            sigmoid(scores) if self.multi_label else softmax(scores.swapaxes(1, 2)).swapaxes(1, 2)
        )

    def _log_ratios(self, own: np.ndarray, others: np.ndarray, slip: np.ndarray) -> np.ndarray:
        """Return `log u` (own, others, rows), for two sets of evidence (signals, classes, rows)."""
        p, prior = self._beliefs(own), self._prior
        q = p if others is own else self._beliefs(others)
        if self.multi_label:
            excess = ((p - prior) / (prior * (1 - prior)))[:, None] * (q - prior)  # `u - 1`
            return np.log1p(excess * (1 - slip[:, :, None])).sum(axis=2)
        ratios = np.einsum("skr,tkr->str", p / prior, q)
        return np.log(ratios + slip * (1 - ratios))

    def _counts(self, evidence: np.ndarray, track: np.ndarray) -> np.ndarray | None:
        """Return how far each pair's `u` counts on each row, from 0 to 1; None for wholly."""
        if self.multi_label:
            # A person who stands in silence is seen and not heard for as long as they stay. So a
            # row counts only as far as some belief has turned over.
            turnover = np.square(np.diff(self._beliefs(track))).max(axis=(0, 1))
            return np.minimum(turnover / _FULL_TURN, 1)
        if not self._any_blind:
            return None
        # One signal is no witness against a class that it could not tell in fitting.
        can_tell = self._blind @ self._beliefs(evidence) < 0.5
        return can_tell & can_tell.swapaxes(0, 1)


def by_step(discord: np.ndarray) -> np.ndarray:
    """Sum (signals, signals, rows) to (signals², steps)."""
    return discord.reshape(len(discord) ** 2, -1, STEP) @ np.ones(STEP, np.float32)


def any_by_step(marks: np.ndarray) -> np.ndarray:
    """Reduce bool (..., rows) to (..., steps)."""
    words = np.ascontiguousarray(marks).view(np.uint64)  # a step's marks are two of these
    return (words[..., ::2] | words[..., 1::2]) != 0


def cusum(start: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return Page's (1954) sums, which never fall under 0, after each of gains (parts, steps)."""
    totals = gains.cumsum(axis=1, dtype=np.float64) + start[:, None]
    return totals - np.minimum(np.minimum.accumulate(totals, axis=1), 0)


def _parts(
    names: tuple[str, ...], readings: list[tuple[str, ...]], is_watched: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    sets, n_signals = [set(own) for own in readings], len(names)
    watched = is_watched & is_watched[:, None]
    apart = np.array([[a.isdisjoint(b) for b in sets] for a in sets]) & watched
    found: dict[bytes, tuple[str, np.ndarray, np.ndarray]] = {}
    for reading in dict.fromkeys(name for own in readings for name in own):
        members = np.array([reading in own for own in sets]) & is_watched
        # Signals that share a sensor may agree because of its fault, so they are not compared.
        found.setdefault(members.tobytes(), (reading, members, apart & members[:, None] & ~members))
    for s, name in enumerate(names):
        if len(sets[s]) > 1 or sets.count(sets[s]) > 1:
            members = np.arange(n_signals) == s
            found[members.tobytes()] = name, members, watched & members[:, None] & ~members
    parts = [part for part in found.values() if part[2].any()]
    return (
        [part[0] for part in parts],
        np.array([part[1] for part in parts], bool).reshape(-1, n_signals),
        np.array([part[2] for part in parts], bool).reshape(-1, n_signals, n_signals),
    )
