"""How far the signals contradict each other, row by row.

With `p_s` a signal's probabilities alone,

    u = sum over classes k of p_s[k] p_t[k] / prior[k]

is the likelihood ratio of "s and t see the same thing" to "they are unrelated". If they see the
same thing on a share `r` of rows, the ratio is `1 + r (u - 1)`. A fault lowers `r`, and discord is
the log of the ratio of the two cases. It averages under 0 for healthy signals, and over 0 once
either goes wrong. With several labels each class has its own `u`, and their discord is summed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.softmax import sigmoid, softmax
from edgefuse.health.norms import Health, Norms
from edgefuse.health.parts import Parts
from edgefuse.health.veto import FAR

ABSENT = -1  # the code of a signal that gave no new reading
STEP = 16  # rows; the watch counts time in these
UNCHANGED = 1e-7  # of a usual move: no more than rounding
_RELATED = 0.9  # `r` in health. Under 1, so that one wild row cannot set a signal aside
_RELATED_IF_LAGGING = 0.5  # where a slow sensor repeats its last reading, and may yet catch up
_SPARED = 0.35  # the share of `r` that a fault may leave, so that an intermittent one is found
_FULL_MOVE = 0.5  # of a usual move: a row that moves this far is wholly new evidence
_FULL_TURN = 0.25  # likewise, of the squared change in a class's probability, with several labels
_ALLOWANCE = 0.02  # nats a row, so that chance never adds up against signals that say little


class Discord(NamedTuple):
    """What some rows show. Rows are the last axis, here and throughout the watch.

    Attributes
    ----------
    by_part : (parts, rows), the evidence in nats that each is faulty
    by_pair : (signals, signals, rows), the same between single signals
    novelty : (rows,), the weight that both were given: from 0 for a repeat of the row before, to 1
    moved : bool (signals, rows), whether it changed at all in that row's step
    latest : (signals, classes, rows), each signal's evidence when it was last compared
    waiting : bool (signals, rows), where a numeric signal repeated itself while others moved
    codes : int (signals, rows), as they were given
    """

    by_part: np.ndarray
    by_pair: np.ndarray
    novelty: np.ndarray
    moved: np.ndarray
    latest: np.ndarray
    waiting: np.ndarray
    codes: np.ndarray

    def take(self, rows: slice) -> Discord:
        return Discord(*(x[..., rows] for x in self))


class SignalComparison:
    """Compares each of an artifact's signals with its peers.

    Attributes
    ----------
    is_numeric : bool (signals,)
    repeats, strength : (signals,), as in `Norms`
    outweighs_peers : bool (parts,), whether it was stronger in fitting than its peers together
    log_prior : (classes, 1), to which a signal's evidence is added
    """

    def __init__(self, config: Config, fuser: Fuser, health: Health) -> None:
        norms = [health.signals.get(name, Norms(1, True)) for name in config.signals]
        self._is_watched = np.array([name in health.signals for name in config.signals])
        self.is_numeric = np.array([not own.traits.is_category for own in config.signals.values()])
        self.repeats = np.array([own.repeats for own in norms])
        self.strength = np.array([own.strength for own in norms])
        self.parts = Parts(config, self._is_watched)
        self.multi_label = fuser.multi_label
        self.log_prior = fuser.signal_prior[:, None]
        self._usual_moves = np.array([[own.step] for own in norms], np.float32)
        self._blind = np.array([np.isin(config.classes, own.blind) for own in norms], np.float32)
        self._leniency = (self.parts.members * [own.leniency for own in norms]).max(1, initial=1)
        self._is_strongest = (self.strength > (self.parts.peers * self.strength).max(1))[:, None]
        # Peers restate each other in part, so together they count as the root of their squares.
        own, peers = (self.parts.pairs.any(axis=axis) * self.strength for axis in (2, 1))
        self.outweighs_peers = own.max(axis=1) > np.linalg.norm(peers, axis=1)
        self._peer_gates = fuser.gates(self.parts.peers.astype(np.float32))
        self._prior = self._beliefs(0 * self.log_prior).clip(1e-12)

    def compare(
        self,
        evidence: np.ndarray,
        codes: np.ndarray,
        last: np.ndarray,
        is_out: np.ndarray,
    ) -> Discord:
        """Compare rows that make a whole number of steps.

        Parameters
        ----------
        evidence : float32 (signals, classes, rows), each signal's alone
        codes : int (signals, rows): `ABSENT`, 0 if sound, or how the reading failed its own check
        last : float32 (signals, classes, 1), `Discord.latest` on the row before
        is_out : bool (parts,), those whose members are to be nobody's peers
        """
        usable = (codes != ABSENT) & (codes <= FAR) & self._is_watched[:, None]
        evidence = np.where(usable[:, None], evidence, 0)
        track = _carried_forward(last, centred(evidence, self.multi_label), usable)
        moves = np.square(np.diff(track)).sum(axis=1) / self._usual_moves
        moves *= track[:, :, :-1].any(axis=1)  # a first reading is no move, as after a reload
        moved = (in_steps(moves).max(axis=2) > UNCHANGED).repeat(STEP, axis=1)
        is_stuck = ~moved & self.is_numeric[:, None]
        waiting = is_stuck & usable & moved.any(axis=0)

        # From here the axes are (the signal that is tested, its peer, rows).
        related = np.where(moved & (moves <= UNCHANGED), _RELATED_IF_LAGGING, _RELATED)
        if_healthy = np.minimum(related[:, None], related, dtype=np.float32)
        if_broken = if_healthy * _SPARED * ~is_stuck[:, None]
        beliefs = self._beliefs(evidence)
        by_pair = self._discord(beliefs, beliefs, if_healthy, if_broken)

        # Test a stuck or dominant signal against the fusion of its peers; pairwise tests miss it.
        # Against any other signal, the fusion would make too much of a drift from day to day.
        is_in = ~self.parts.signals_of(is_out)
        gates = self._peer_gates * is_in
        fused = self._beliefs(np.tensordot(gates, evidence, 1))[:, None]
        against_fused = self._discord(beliefs, fused, if_healthy, if_broken)
        against_fused /= np.sqrt(np.maximum((gates > 0).sum(axis=1), 1))[:, None, None]  # `pooled`
        uses_fused = self.parts.peers[:, :, None] & (is_stuck | self._is_strongest)[:, None]
        discord = np.array([np.where(uses_fused, against_fused, by_pair), by_pair])

        # A signal that never repeated itself in fitting, and does now, counts on every row.
        is_frozen = ~moved & ~self.repeats[:, None]
        discord *= np.maximum(self._relevance(beliefs, track), is_frozen | is_frozen[:, None])
        discord -= _ALLOWANCE * ~is_frozen[:, None]
        # A scene that stays the same for an hour is one piece of evidence, not thousands.
        mean_move = np.minimum(moves, 1).sum(axis=0) / np.maximum(usable.sum(axis=0), 1)
        novelty = np.minimum(mean_move / _FULL_MOVE, 1, dtype=np.float32)
        discord *= novelty * (usable & usable[:, None])

        by_part = pooled(self.parts.pairs & is_in, discord[0]) / self._leniency[:, None]
        return Discord(by_part, discord[1], novelty, moved, track[:, :, 1:], waiting, codes)

    def _beliefs(self, evidence: np.ndarray) -> np.ndarray:
        """Return probabilities (..., heads, answers, rows), for evidence (..., classes, rows).

        There is one head whose answers are the classes, or a yes and a no for each of several.
        """
        scores = evidence + self.log_prior
        if self.multi_label:
            return sigmoid(np.stack([scores, -scores], axis=-2))
        return softmax(scores.swapaxes(-1, -2)).swapaxes(-1, -2)[..., None, :, :]

    def _discord(
        self, own: np.ndarray, peers: np.ndarray, if_healthy: np.ndarray, if_broken: np.ndarray
    ) -> np.ndarray:
        """Return (signals, signals, rows), from beliefs and from `r` in health and in a fault."""
        excess = np.einsum("...kr,...kr->...r", (own / self._prior)[:, None], peers) - 1
        ratios = (1 + excess * if_broken[:, :, None]) / (1 + excess * if_healthy[:, :, None])
        return np.log(ratios).sum(axis=2)

    def _relevance(self, beliefs: np.ndarray, track: np.ndarray) -> np.ndarray:
        """Return how far each pair's discord counts, from 0 to 1, as (signals, signals, rows)."""
        if self.multi_label:
            # A person who stands in silence is seen and not heard for as long as they stay. So a
            # row counts only as far as some belief has turned over.
            turns = np.square(np.diff(sigmoid(track + self.log_prior)))
            return np.minimum(turns.max(axis=(0, 1)) / _FULL_TURN, 1)
        # A signal cannot contradict a class that it could not tell in fitting.
        can_tell = self._blind @ beliefs[:, 0] < 0.5
        return can_tell & can_tell.swapaxes(0, 1)


def _carried_forward(last: np.ndarray, evidence: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Return (signals, classes, 1 + rows): `last`, then each signal's latest usable evidence."""
    track = np.concatenate([last, evidence], axis=2)
    for s in np.flatnonzero(~usable.all(axis=1)):
        latest_row = np.maximum.accumulate(usable[s] * np.arange(1, track.shape[2]))
        track[s, :, 1:] = track[s][:, latest_row]
    return track


def centred(evidence: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return evidence, whose second axis is the classes, without the shift that softmax ignores."""
    return evidence if multi_label else evidence - evidence.mean(axis=1, keepdims=True)


def pooled(pairs: np.ndarray, discord: np.ndarray) -> np.ndarray:
    """Sum discord (signals, signals, ...) over each set of `pairs`, bool (..., signals, signals).

    Pairs restate each other, so n of them count as the root of n.
    """
    n_pairs = pairs.sum(axis=(-2, -1), keepdims=True, dtype=np.float32)
    return np.tensordot(pairs / np.sqrt(np.maximum(n_pairs, 1)), discord)


def in_steps(x: np.ndarray) -> np.ndarray:
    """Return (n, rows) as (n, steps, `STEP`)."""
    return x.reshape(len(x), -1, STEP)


def at_steps(x: np.ndarray) -> np.ndarray:
    """Return (n, rows) on the last row of each step, as (n, steps)."""
    return x[:, STEP - 1 :: STEP]


def cusum(start: np.ndarray, discord: np.ndarray) -> np.ndarray:
    """Return Page's (1954) sums (parts, steps) of discord (parts, rows). None falls under 0."""
    totals = start[:, None] + at_steps(discord.cumsum(axis=1))
    return totals - np.minimum(np.minimum.accumulate(totals, axis=1), 0)
