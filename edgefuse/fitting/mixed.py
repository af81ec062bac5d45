"""Logistic regression with some effects shared by all classes, and some that each has of its own.

This is a generalised linear mixed model, fitted by penalised quasi-likelihood (Breslow and Clayton
1993). How far the classes differ is estimated from the rows (empirical Bayes; MacKay 1992), so a
class with few positives stays near the rest, and one with many goes its own way.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.loss import binary_losses
from edgefuse.fusion.softmax import sigmoid

_MOST_STEPS, _SETTLED = 30, 0.02  # the second in nats, over all cells
_FIRST_SPREAD = 0.3  # from a small one the estimate can stay small, however the classes differ
_USUAL_SPREAD_WEIGHT = 1.0  # in classes: how firmly a spread is held at its usual size


class Effects(NamedTuple):
    shared: np.ndarray  # (shared inputs,)
    own: np.ndarray  # (classes, own inputs)
    spread: np.ndarray  # (own inputs,), the standard deviation between classes


@dataclass
class MixedModel:
    """Log-odds are `base + shared_inputs @ shared + own_inputs @ own[class]`.

    Attributes
    ----------
    labels, weights, base : float32 (classes, cells)
    shared_inputs, own_inputs : float32 (classes, cells, inputs)
    usual : where the fit starts, and the centre of the shared effects' Gaussian prior
    leeway : (shared inputs,), that prior's standard deviation
    """

    labels: np.ndarray
    weights: np.ndarray
    base: np.ndarray
    shared_inputs: np.ndarray
    own_inputs: np.ndarray
    usual: np.ndarray = field(default_factory=lambda: np.zeros(0))
    leeway: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def fit(self, spread: np.ndarray, families: np.ndarray | None = None) -> Effects:
        """Return the posterior mode. Own inputs of one family (own inputs,) learn one spread."""
        first = spread if families is None else np.maximum(spread, _FIRST_SPREAD)
        effects = Effects(self.usual, np.zeros((len(self.labels), len(spread))), first)
        for _ in range(_MOST_STEPS):
            scores = self.scores(effects)
            before = self._objective(effects, scores)
            shared_step, own_step, certainty = self._newton_step(effects, sigmoid(scores))
            for size in 0.4 ** np.arange(12):
                moved = Effects(
                    effects.shared - size * shared_step,
                    effects.own - size * own_step,
                    effects.spread,
                )
                if (gain := before - self._objective(moved, self.scores(moved))) >= 0:
                    effects = moved
                    break
            if families is not None and gain < 0.01 * before:
                squares = np.bincount(families, (effects.own**2).sum(axis=0))[families]
                known = np.bincount(families, certainty)[families]
                variance = (squares + _USUAL_SPREAD_WEIGHT * spread**2) / (
                    known + _USUAL_SPREAD_WEIGHT
                )
                if np.abs(np.log(variance / effects.spread**2)).max() > 0.05:
                    effects = effects._replace(spread=np.sqrt(variance))
                    continue
            if gain < _SETTLED + 1e-5 * before:
                break
        return effects

    def scores(self, effects: Effects) -> np.ndarray:
        """Return log-odds (classes, cells)."""
        own = self.own_inputs @ effects.own[:, :, None].astype(np.float32)
        shared = _flat(self.shared_inputs).dot(effects.shared.astype(np.float32))
        return self.base + shared.reshape(self.base.shape) + own[..., 0]

    def _objective(self, effects: Effects, scores: np.ndarray) -> float:
        penalty = (((effects.shared - self.usual) / self.leeway) ** 2).sum()
        penalty += ((effects.own / effects.spread) ** 2).sum()
        loss = np.sum(self.weights * binary_losses(scores, self.labels), dtype=float)
        return float(loss + penalty / 2)

    def _newton_step(self, effects: Effects, p: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return both steps, and for how many classes the rows settle each own effect.

        Classes meet only in the shared effects, so those are solved first (a Schur complement).
        """
        x, z, precision = self.shared_inputs, self.own_inputs, effects.spread**-2.0
        residuals, curvature = self.weights * (p - self.labels), self.weights * p * (1 - p)
        shared_slope = residuals.ravel() @ _flat(x) + (effects.shared - self.usual) / self.leeway**2
        own_slope = (residuals[:, None] @ z)[:, 0] + effects.own * precision
        bent = (z * curvature[..., None]).swapaxes(1, 2)
        covariance = np.linalg.inv(bent @ z + np.diag(precision))
        cross = (bent @ x).astype(float)
        pull = covariance @ cross
        rooted = _flat(x) * np.sqrt(curvature).reshape(-1, 1)
        hessian = rooted.T @ rooted + np.diag(self.leeway**-2.0) - _flat(cross).T @ _flat(pull)
        shared_step = np.linalg.solve(hessian, shared_slope - own_slope.ravel() @ _flat(pull))
        own_step = (covariance @ own_slope[..., None])[..., 0] - pull @ shared_step
        variance = np.einsum("kii->i", covariance)
        variance = variance + np.einsum("kid,kid->i", pull @ np.linalg.inv(hessian), pull)
        return shared_step, own_step, np.maximum(len(p) - precision * variance, 0)


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])
