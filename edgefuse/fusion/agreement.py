"""How far the signals contradict each other, row by row.

With `p_s` a signal's probabilities alone, `u = sum over k of p_s[k] p_t[k] / prior[k]` is the
likelihood ratio of "s and t see the same thing" to "they are unrelated". So `-log u`, here called
discord, averages under 0 for healthy signals, and over 0 once either stops following the world.
With several labels each class has its own `u`, over its yes and no, and their discord is summed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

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
    repeats : bool (signals,), as in `Norms`; `varying` lists the others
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
        self._compared, self.varying = (
            self.pairs.any(axis=2),
            np.flatnonzero(~self.repeats).tolist(),
        )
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

    def all_of(self, marked: np.ndarray, but_repeaters: bool = True) -> np.ndarray:
        """Return bool (parts,): where each member that can be compared is marked in (signals,).

        Signals that repeat themselves by nature may be left out, so long as one remains.
        """
        members: Any = self._compared & ~self.repeats if but_repeaters else self._compared
        return members.any(axis=1) & ~(members & ~marked).any(axis=1)

    def weights_without(self, dropped: np.ndarray) -> np.ndarray:
        """Return (parts, signals²), from pairs' discord to the evidence against each part."""
        pairs = (self.pairs & ~dropped).reshape(len(self.parts), len(dropped) ** 2)
        # Witnesses restate each other, so n of them count as the root of n.
        scale = np.sqrt(np.maximum(pairs.sum(axis=1), 1)) * self._leniency
        return (pairs / scale[:, None]).astype(np.float32)

    def compare(self, opinions: Opinions, last: np.ndarray) -> Comparison:
        """Weigh a whole number of steps. `last` (signals, classes) is the evidence before them."""
        evidence, present, _ = opinions
        is_whole = 0 not in present[self.is_watched].tobytes()
        track = np.concatenate((last[:, :, None], self.centred(evidence)), axis=2)
        if not is_whole:  # a signal that comes back is measured from where it left off
            latest = np.zeros((len(track), 1, track.shape[2]), np.intp)
            np.maximum.accumulate(present * np.arange(1, track.shape[2]), 1, out=latest[:, 0, 1:])
            track = np.take_along_axis(track, latest, axis=2)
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
        log_ratios, counts = (
            self._by_class(evidence, track, slip)
            if self.multi_label
            else self._by_label(evidence, slip)
        )
        discord = (-_ALLOWANCE - log_ratios) * novelty
        if counts is not None:  # but nothing excuses a signal that is stuck
            stuck = idle & ~self.repeats[:, None]
            discord *= np.maximum(counts, stuck | stuck[:, None])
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

    def _by_label(
        self, evidence: np.ndarray, slip: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `log u` (signals, signals, rows), and where it counts unless that is always."""
        beliefs = softmax(evidence.swapaxes(1, 2) + self.log_prior).swapaxes(1, 2)
        ratios = np.einsum("skr,tkr->str", beliefs / self._prior, beliefs)
        ratios += slip * (1 - ratios)
        if not self._any_blind:
            return np.log(ratios), None
        # One signal is no witness against a class that it could not tell in fitting.
        can_tell = self._blind @ beliefs < 0.5
        return np.log(ratios), can_tell & can_tell.swapaxes(0, 1)

    def _by_class(
        self, evidence: np.ndarray, track: np.ndarray, slip: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `_by_label`, for several labels."""
        prior, log_prior = self._prior, self.log_prior[:, None]
        surprise = (sigmoid(evidence + log_prior) - prior) / np.sqrt(prior * (1 - prior))
        excess = surprise[:, None] * surprise * (1 - slip[:, :, None])  # `u - 1`
        # A person who stands in silence is seen and not heard for as long as they stay. So a row
        # counts only as far as some belief has turned over.
        turnover = np.square(np.diff(sigmoid(track + log_prior))).max(axis=(0, 1))
        return np.log1p(excess).sum(axis=2), np.minimum(turnover / _FULL_TURN, 1)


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
