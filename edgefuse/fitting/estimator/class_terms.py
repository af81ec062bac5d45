"""Class-aware terms: corrections for each class, shrunk towards the plain fit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from edgefuse.fitting.estimator.pooling import PlainFit
from edgefuse.fitting.estimator.regression import (
    MOST_MATRIX_CLASSES,
    Regression,
    centring,
)
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.stack import Term

_MOST_INPUTS = 700
# How far each kind of correction may go, against an entry of a signal's own matrix.
_OFFSET_SIZE = 2.0
_SHARED_SIZE = 0.15
_PROBABILITY_SIZE = 3.0
_JOINT_SIZE = 0.7
_SCALE_PENALTY = 10.0
# With several labels: how far the classes usually differ, in log-odds and as a share of the scale.
_OFFSET_SPREAD = 0.25
_SCALE_SPREAD = 0.05
_FEW_SIGNALS = 8  # with more, a label has no scale of its own for each


def with_offsets(fit: PlainFit) -> list[int]:
    """Return the signals that may get an offset for each class."""
    return [
        s
        for s, signal in enumerate(fit.signals)
        if signal.spec.calibrator not in ("none", "temperature")
        and (signal.multi_label or signal.knows.all())
        and fit.calibrations[s].scale
        and fit.config.fusion.pool == "log"
    ]


def with_matrices(fit: PlainFit, is_rich: bool) -> list[int]:
    """Return the signals that may get a matrix. An embedding's classes stay interchangeable."""
    specs = {s: fit.signals[s].spec for s in with_offsets(fit)}
    chosen = [
        s
        for s, spec in specs.items()
        if spec.calibrator in ("auto", "matrix") and not spec.traits.has_gallery
    ]
    n_classes = len(fit.log_prior)
    n_inputs = len(chosen) * n_classes * (4 if is_rich else 1)
    return chosen if n_classes <= MOST_MATRIX_CLASSES and n_inputs <= _MOST_INPUTS else []


class MatrixTerms:
    """Matrix scaling for one label (after Kull et al. 2019).

    Each signal gets offsets and a matrix, and all share one matrix on their pooled evidence. The
    rich form also weighs each signal's probabilities, and has a joint part for each.
    """

    def __init__(self, fit: PlainFit, is_rich: bool) -> None:
        self._plain = fit.fuser
        self._matrices = with_matrices(fit, is_rich)
        self._has_joint = is_rich and len(fit.signals) > 1
        rows, loss, _, _, quality = fit.sample
        gates, gated = _gated(fit)
        others = quality.sum(axis=0) - quality
        joint_gates = _JOINT_SIZE * quality * others / (1 + others)

        # A signal's inputs are `[features, 1] @ projection`, times one of its gates.
        self._maps = list(self._plain.maps)
        self._projections = dict.fromkeys(with_offsets(fit), np.full((1, 1), _OFFSET_SIZE))
        self._shared = np.zeros((len(fit.log_prior), 0))
        if self._matrices:
            self._shared = _SHARED_SIZE * centring(loss.seen)
        inputs = [self._shared.T @ gated[self._matrices].sum(axis=0)]
        for s in self._projections:
            x = np.ones_like(loss.weights)
            if s in self._matrices:
                if is_rich and not fit.signals[s].spec.traits.is_learnt:
                    self._maps[s] = replace(self._maps[s], shares=fit.calibrations[s].scale)
                features = loss.pick(self._maps[s].features(rows.outputs.values[s]))  # type: ignore[arg-type]
                is_given = quality[s, 0] > 0
                x = np.vstack((np.where(is_given, features, 0), x))
                self._projections[s] = _standardising(x * is_given, loss.seen)
            own = self._projections[s].T.astype(np.float32) @ x
            inputs.append(own * gates[s])
            if self._has_joint and s in self._matrices:
                inputs.append(own * joint_gates[s])
        self._ends = np.cumsum([len(block) for block in inputs])
        base = fit.log_prior[:, None] + gated.sum(axis=0)
        stacked = np.concatenate(inputs, dtype=np.float32)[None]
        self._regression = Regression(loss, base, gated[with_offsets(fit)], stacked, _SCALE_PENALTY)

    def fuser(self, penalty: float) -> Fuser:
        """Return the corrected fuser, shrunk towards the plain one by a ridge penalty."""
        fitted = self._regression.fit(penalty)
        blocks = iter(np.split(fitted.weights.T, self._ends))
        shared = next(blocks)
        terms = list(self._plain.terms)
        for (s, projection), amount in zip(self._projections.items(), fitted.amounts, strict=True):
            term = terms[s]
            weights = term.weights * (1 + amount)
            offset = term.offset * (1 + amount)
            joint = None
            own = projection @ next(blocks)
            if s in self._matrices:
                diagonal = np.eye(len(own) - 1, len(offset))
                own += np.vstack((diagonal * term.weights, term.offset)) @ self._shared @ shared
                weights = diagonal * weights + own[:-1]
                if self._has_joint:
                    joint = (_JOINT_SIZE * projection @ next(blocks)).astype(np.float32)
            offset = (offset + own[-1]).astype(np.float32)
            terms[s] = Term(weights.astype(np.float32), offset, term.overlap, joint)
        return replace(self._plain, maps=tuple(self._maps), terms=tuple(terms))


def with_label_terms(whole: PlainFit, parts: Iterable[PlainFit]) -> list[Fuser]:
    """Give each of several labels its own offset and scale, and a scale for each signal.

    The fit on all rows, whose fuser comes first, shows how far to shrink them.
    """
    free = with_offsets(whole)
    n_own = len(free) if 1 < len(free) <= _FEW_SIGNALS else 0
    penalties = None

    def corrected(fit: PlainFit) -> Fuser:
        nonlocal penalties
        if not free:
            return fit.fuser
        gates, gated = _gated(fit)
        base = fit.log_prior[:, None] + gated.sum(axis=0)
        gates = gates[free]
        gated = gated[free]
        inputs = np.stack((gates.sum(axis=0), gated.sum(axis=0), *gated[:n_own]), axis=1)
        fitted = Regression(
            fit.sample.loss, base, np.vstack((gates, gated)), inputs, _SCALE_PENALTY
        )
        if fit is whole:
            usual = np.array([_OFFSET_SPREAD] + [_SCALE_SPREAD] * (1 + n_own))
            penalties = fitted.likeliest_penalties(usual)
        own = fitted.fit(penalties).weights.T
        shifts, stretches = fitted.amounts.reshape(2, -1, 1) + own[:2, None]
        stretches[:n_own] += own[2:]
        terms = list(fit.fuser.terms)
        for s, shift, scale in zip(free, shifts, 1 + stretches, strict=True):
            offset = scale * terms[s].offset + shift * fit.signals[s].knows
            terms[s] = Term(scale * terms[s].weights, offset, terms[s].overlap)
        return replace(fit.fuser, terms=tuple(terms))

    # Unlike a loop, `map` lets go of each fold's arrays before it makes the next.
    return [corrected(whole), *map(corrected, parts)]


def _gated(fit: PlainFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the gates (signals, heads, n), and what each signal adds (signals, classes, n)."""
    gain, overlap = fit.weights
    quality = fit.sample.quality
    gates = quality / (1 + np.tensordot(overlap, quality, 1))
    return gates, gates * gain[:, None, None] * fit.sample.evidence


def _standardising(x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return the square matrix that standardises `x`: features, any probabilities, then a 1.

    `x` is (features + 1, n), and all 0 where the signal is missing.
    """
    centre = centring(seen)
    n_classes = len(seen)
    n_given = max(x[-1].sum(), 1)
    means = x[:-1].sum(axis=1, dtype=np.float64) / n_given
    deviations = centre @ (x[:n_classes] - means[:n_classes, None] * x[-1])
    spread = max(np.sqrt((deviations**2).sum() / n_given / n_classes), 1e-20)
    sizes = [1 / spread, _PROBABILITY_SIZE][: len(x) // n_classes]
    projection = np.zeros((len(x), len(x)))
    projection[:-1, :-1] = np.kron(np.diag(sizes), centre)
    projection[-1] = -means @ projection[:-1]
    projection[-1, -1] = _OFFSET_SIZE
    return projection
