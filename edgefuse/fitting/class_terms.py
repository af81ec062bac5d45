"""Class-aware terms: matrix scaling, shrunk towards the plain fit (after Kull et al. 2019)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edgefuse.fitting.loss import by_class
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.scaling import centring
from edgefuse.fitting.terms import PlainFit, on_features
from edgefuse.fusion.arrays import FEW_CLASSES
from edgefuse.fusion.fuser import Fuser, Term
from edgefuse.fusion.maps import SignalMap

_MOST_INPUTS = 700
# How far each kind of correction may go, against an entry of a signal's own matrix.
_OFFSET_SIZE, _SHARED_SIZE, _PROBABILITY_SIZE, _JOINT_SIZE = 2.0, 0.15, 3.0, 0.7
_SCALE_PENALTY = 10.0


def with_offsets(fit: PlainFit) -> list[int]:
    """Return the signals that may get an offset per class."""
    return [
        s
        for s, signal in enumerate(fit.signals)
        if signal.spec.calibrator not in ("none", "temperature")
        and signal.knows.all()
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
    return chosen if n_classes <= FEW_CLASSES and n_inputs <= _MOST_INPUTS else []


@dataclass
class _Block:
    """Inputs of the regression: `[features, 1] @ projection`, times one of the signal's gates."""

    signal: int
    start: int
    projection: np.ndarray
    is_joint: bool = False

    @property
    def inputs(self) -> slice:
        return slice(self.start, self.start + self.projection.shape[1])


class ClassTerms:
    """Each signal gets offsets and a matrix, and all share one matrix on their pooled evidence.

    The rich form also weighs each signal's probabilities, and has a joint part for each.
    """

    def __init__(self, fit: PlainFit, is_rich: bool = False) -> None:
        self._plain = plain = fit.fuser
        self._scaled, self._matrices = with_offsets(fit), with_matrices(fit, is_rich)
        n_classes, n_signals = plain.n_classes, len(fit.signals)
        self._is_small = n_classes <= FEW_CLASSES
        dropout, log_loss, features = fit.with_dropout(
            n_classes * (n_signals if self._is_small else 2)
        )
        alone, quality = on_features(plain).alone(features)
        quality = quality[dropout.rows] * dropout.keep
        gates, others = plain.gates(quality).T, quality.sum(axis=1) - quality.T
        joint_gates = quality.T * others / (1 + others)

        base = np.zeros((n_classes, len(quality)), np.float32) + fit.log_prior[:, None]
        patterns = np.zeros((len(self._scaled) if self._is_small else 1, *base.shape), np.float32)
        for s, evidence in enumerate(alone):
            added = by_class(evidence - evidence.mean(axis=1, keepdims=True)).take(dropout.rows, 1)
            added *= gates[s]
            base += added
            if s in self._scaled:
                patterns[self._pattern(s)] += added

        self._maps, self._blocks = list(plain.maps), []
        inputs = [np.zeros((n_classes if self._matrices else 0, len(quality)), np.float32)]
        for s in self._scaled:
            x = features.values[s] if s in self._matrices else None
            if x is None:
                x, own = np.zeros((features.n_rows, 0), np.float32), np.full((1, 1), _OFFSET_SIZE)
            else:
                given = features.present[:, s]
                if is_rich and not fit.signals[s].spec.traits.is_learnt:
                    self._maps[s] = replace(self._maps[s], shares=fit.calibrations[s].scale)
                x = np.where(given[:, None], x, np.float32(0))
                x = SignalMap(n_classes, shares=self._maps[s].shares).features(x)
                own = _standardising(x[given] if given.any() else x, log_loss.seen)
            blocks = [_Block(s, sum(map(len, inputs)), own.astype(np.float32))]
            if x.size:
                shared = _stacked(plain.terms[s], x.shape[1]) @ centring(log_loss.seen)
                blocks.append(_Block(s, 0, _SHARED_SIZE * shared))
            if x.size and is_rich and n_signals > 1:
                own = blocks[0].projection
                blocks.append(_Block(s, blocks[0].inputs.stop, _JOINT_SIZE * own, is_joint=True))
            for block in blocks:
                found = (block.projection[:-1].T @ x.T + block.projection[-1:].T).take(
                    dropout.rows, 1
                )
                found *= (joint_gates if block.is_joint else gates)[s]
                if x.size and block.start == 0:
                    inputs[0] += found
                else:
                    inputs.append(found)
            self._blocks += blocks
        self._regression = Regression(log_loss, base, patterns, np.vstack(inputs))

    def fuser(self, penalty: float) -> Fuser:
        """Return the corrected fuser, shrunk towards the plain one by a ridge penalty."""
        regression, terms = self._regression, list(self._plain.terms)
        regression.fit(penalty, _SCALE_PENALTY)
        for s in self._scaled:
            term, scale = terms[s], 1 + regression.amounts[self._pattern(s)]
            blocks = [block for block in self._blocks if block.signal == s]
            found = [block.projection @ regression.weights.T[block.inputs] for block in blocks]
            joint = found.pop() if blocks[-1].is_joint else None
            if len(found) == 1:
                offset = scale * term.offset + found[0][0]
                terms[s] = Term(scale * term.weights, offset, term.overlap)
            else:
                whole = scale * _stacked(term, len(found[0]) - 1) + found[0] + found[1]
                terms[s] = Term(whole[:-1], whole[-1], term.overlap, joint)
        return replace(self._plain, maps=tuple(self._maps), terms=tuple(terms))

    def _pattern(self, signal: int) -> int:
        return self._scaled.index(signal) if self._is_small else 0


def _stacked(term: Term, n_features: int) -> np.ndarray:
    """Return a diagonal term as a matrix (features + 1, classes) whose last row is its offset."""
    return np.vstack(
        (np.eye(n_features, len(term.offset), dtype=np.float32) * term.weights, term.offset)
    )


def _standardising(x: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return the square matrix (features + 1) that standardises `x`, and adds a constant."""
    centre, n_classes = centring(seen), len(seen)
    centred = x[:, :n_classes] @ centre
    spread = max(float((centred - centred.mean(axis=0)).std(dtype=np.float64)), 1e-20)
    sizes = [1 / spread, _PROBABILITY_SIZE][: x.shape[1] // n_classes]
    projection = np.zeros((x.shape[1] + 1,) * 2)
    projection[:-1, :-1] = np.kron(np.diag(sizes), centre)
    projection[-1] = -x.mean(axis=0, dtype=np.float64) @ projection[:-1]
    projection[-1, -1] = _OFFSET_SIZE
    return projection
