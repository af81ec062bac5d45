"""The plain fit on some rows: each signal's calibration, then the weights between signals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.estimator.calibration import OFFSET_PENALTY, Form
from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.regression import (
    Regression,
    constant_inputs,
    cross_validate,
    minimise,
)
from edgefuse.fitting.face_value import build_fuser
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.prior import smoothed_log_prior
from edgefuse.fitting.rows import Rows, rows_within
from edgefuse.fitting.selection import is_better
from edgefuse.fusion.arrays import blocks
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.pooling import trust_cues, trust_factors
from edgefuse.fusion.stack import Term

# Rows are thinned until a step's arrays hold about this many numbers.
_CALIBRATION_VALUES = 200_000
_POOL_VALUES = 2_000_000
_TRUST_VALUES = 150_000
_CELL_VALUES = 20_000_000  # with several labels, whose easy cells are then left out
_MOST_COPIES = 40_000
_FEWEST_ROWS = 1200
# Ridge penalties.
_GAIN_PENALTY = 1.0  # towards 1, which is the signal's own calibration
_OVERLAP_PENALTY = 0.2  # towards the mean overlap
_SHARPNESS_PENALTY = 0.1
_TRUST_PENALTY = 3.0


class Sample(NamedTuple):
    """Copies of some rows, as recorded and with signals hidden.

    Attributes
    ----------
    rows, loss : the rows, and the loss on their copies
    keep : bool (signals, n), the signals that each copy keeps
    evidence : float32 (signals, classes, n), each signal's alone
    quality : float32 (signals, heads, n), 0 where it is missing or hidden
    """

    rows: Rows
    loss: LogLoss
    keep: np.ndarray
    evidence: np.ndarray
    quality: np.ndarray


class PlainFit:
    """A fit with one weight for each signal. `like` is a fit on similar rows, to start from."""

    def __init__(
        self, config: Config, forms: Sequence[Form], rows: Rows, like: PlainFit | None = None
    ) -> None:
        self.config = config
        self.forms = forms
        self.signals = [form.signal for form in forms]
        self.n_rows = len(rows)
        self._like = like
        n_classes = len(config.classes)
        self.log_prior = smoothed_log_prior(rows, n_classes)
        n_values = _CELL_VALUES if rows.multi_label else _CALIBRATION_VALUES
        some = rows.thinned(rows_within(n_values, n_classes, least=2000))
        self.calibrations = [form.calibrate(some, self.log_prior) for form in forms]
        # Only the rows of the sample are kept, since each fold has a copy of its own.
        n_values = n_classes * len(forms)
        self._most_copies = min(_POOL_VALUES // n_values, _MOST_COPIES)
        n_rows = _CELL_VALUES // n_values if rows.multi_label else self._most_copies // 2
        self._rows = rows.thinned(max(n_rows, _FEWEST_ROWS))

    @cached_property
    def fuser(self) -> Fuser:
        if self.config.fusion.pool == "linear":
            return self._with_linear_pool()
        terms = (
            Term(gain * term.weights, gain * term.offset, overlap)
            for term, gain, overlap in zip(self._independent.terms, *self.weights, strict=True)
        )
        return replace(self._independent, terms=tuple(terms))

    @cached_property
    def sample(self) -> Sample:
        rows = self._rows
        alone = np.empty((len(self.signals), len(rows), len(self.log_prior)), np.float32)
        quality = np.empty((len(rows), len(self.signals)), np.float32)
        for block in blocks(len(rows), alone[:, 0].size):
            alone[:, block], quality[block] = self._independent.alone(rows.outputs.take(block))
        loss = LogLoss.of(rows, self.log_prior, alone.sum(axis=0))
        loss, keep = loss.with_dropout(list(self.config.signals), self._most_copies)
        evidence = loss.pick(alone)
        quality = loss.pick(quality.T[..., None]) * keep[:, None]
        if rows.multi_label:  # a signal crowds another only on the classes that it sees
            quality *= self._independent.sees[..., None]
        else:
            evidence -= evidence.mean(axis=1, keepdims=True)
        return Sample(rows, loss, keep, evidence, quality)

    @cached_property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Each signal's gain (signals,), and its overlap with the others (signals, signals).

        Its weight is `quality[s] * gain[s] / (1 + overlap[s] @ quality)`.
        """
        n = len(self.signals)
        if n == 1:
            return np.ones(1, np.float32), np.zeros((1, 1), np.float32)
        _, loss, _, evidence, quality = self.sample
        # A signal that never gave evidence overlaps with no other.
        is_pair = ~np.eye(n, dtype=bool) & evidence.any(axis=(1, 2))
        quality = quality.reshape(n, -1)
        evidence = evidence.reshape(n, -1, quality.shape[1])

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            gain = point[:n]
            overlap = point[n:].reshape(n, n)
            crowding = 1 / (1 + overlap @ quality)
            gates = quality * crowding
            pooled = np.einsum("sn,skn->kn", gates * gain[:, None], evidence)
            scores = pooled.reshape(loss.targets.shape) + self.log_prior[:, None]
            value, by_score = loss.with_gradient(scores)
            by_gain = np.einsum("kn,skn->sn", by_score.reshape(pooled.shape), evidence) * gates
            by_overlap = -gain[:, None] * ((by_gain * crowding) @ quality.T)
            apart = (overlap - overlap.sum() / max(is_pair.sum(), 1)) * is_pair
            pull = np.append(_GAIN_PENALTY * (gain - 1), _OVERLAP_PENALTY * apart)
            value += pull @ np.append(gain - 1, apart) / 2
            return value, np.append(by_gain.sum(axis=1), by_overlap * is_pair) + pull

        is_fixed = np.array([signal.spec.calibrator == "none" for signal in self.signals])
        start = self._like.weights if self._like else (np.ones(n), 0.3 * is_pair)
        least = np.append(is_fixed, np.zeros(n * n))
        most = np.where(np.append(~is_fixed, is_pair), np.inf, least)
        point = minimise(objective, np.append(*start), least, most)
        return point[:n], point[n:].reshape(n, n)

    @cached_property
    def _independent(self) -> Fuser:
        """The fuser that takes the calibrated signals to be independent."""
        no_overlap = np.zeros(len(self.signals), np.float32)
        terms = [
            Term(np.float32(own.scale) * signal.knows, own.offset * signal.knows, no_overlap)
            for signal, own in zip(self.signals, self.calibrations, strict=True)
        ]
        maps = [own.map for own in self.calibrations]
        fuser = build_fuser(self.config, self.signals, self.log_prior, maps, terms)
        # In log-odds the config's qualities scale the fitted weights, so the fit must not see them.
        is_linear_pool = self.config.fusion.pool == "linear"
        return fuser if is_linear_pool else replace(fuser, quality=np.ones_like(fuser.quality))

    def _with_linear_pool(self) -> Fuser:
        rows, loss, keep, _, _ = self.sample
        copies = loss.copies(rows, keep).outputs
        pools = (replace(self._independent, sharpness=unit) for unit in np.eye(2, dtype=np.float32))
        patterns = np.array([(pool.scores(copies)[0] - self.log_prior).T for pool in pools])
        base = patterns.sum(axis=0) + self.log_prior[:, None]
        fitted = Regression(loss, base, patterns, constant_inputs(loss), _SHARPNESS_PENALTY, -0.99)
        fitted.fit(OFFSET_PENALTY)
        return replace(self._independent, sharpness=1 + fitted.amounts, offset=fitted.weights[:, 0])


@dataclass
class _Trust:
    """Each signal's evidence (signals, classes, n), scaled by its cues (3, signals, n)."""

    loss: LogLoss
    log_prior: np.ndarray
    evidence: np.ndarray
    cues: np.ndarray
    slopes: np.ndarray

    def scores(self) -> np.ndarray:
        self._factors = trust_factors(self.cues, self.slopes[..., None])
        return np.einsum("sn,skn->kn", self._factors, self.evidence) + self.log_prior[:, None]

    def fit(self, penalty: float) -> _Trust:
        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            self.slopes = point.reshape(3, -1)
            value, by_score = self.loss.with_gradient(self.scores())
            by_log_factor = np.einsum("kn,skn->sn", by_score, self.evidence) * self._factors
            by_slope = np.einsum("csn,sn->cs", self.cues, by_log_factor).ravel()
            return value + penalty * point @ point / 2, by_slope + penalty * point

        objective(minimise(objective, self.slopes.ravel(), -5, 5))
        return self


def fit_trust(held: HeldOut, names: Sequence[str]) -> np.ndarray | None:
    """Return `Fuser.trust`, if weights that follow entropy and agreement do better than fixed."""
    log_prior = held.fusers[0].log_prior
    rows = held.rows.thinned(max(500, _TRUST_VALUES // (len(names) * len(log_prior))))
    loss, keep = LogLoss.of(rows, log_prior, rows.labels).with_dropout(names, most=0)
    copies = loss.copies(rows, keep)
    evidence = np.empty((len(names), *loss.targets.shape), np.float32)
    cues = np.empty((3, *keep.shape), np.float32)
    for i, fuser in enumerate(held.fusers):
        own = np.flatnonzero(copies.fold == i)
        outputs = copies.outputs.take(own)
        alone, quality = fuser.alone(outputs)
        evidence[..., own] = fuser.evidence(outputs).swapaxes(1, 2)
        cues[..., own] = np.swapaxes(trust_cues(alone.swapaxes(0, 1), quality > 0, log_prior), 1, 2)
    trust = _Trust(loss, log_prior, evidence, cues, np.zeros((3, len(names)), np.float32))
    losses = cross_validate(trust, _TRUST_PENALTY, rows)
    if is_better(losses, loss.by_row(trust.scores(), rows), rows):
        return trust.fit(_TRUST_PENALTY).slopes
    return None
