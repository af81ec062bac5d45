"""Ridge-penalised softmax regression on top of given log-odds."""

from __future__ import annotations

import numpy as np

from edgefuse.fitting.loss import LogLoss, minimise
from edgefuse.fusion.softmax import softmax


class Regression:
    """Fits `base + sum of amounts[j] * patterns[j] + weights @ inputs`.

    `weights` treats a class without rows as an average one. Each fit starts from the last.

    Attributes
    ----------
    base : float32 (classes, rows)
    patterns : float32 (n, classes, rows), evidence that is scaled alike for every class
    inputs : float32 (d, rows), numbers that each class weighs in its own way; by default a 1
    amounts, weights : the last fit, (n,) and (classes, d)
    """

    def __init__(
        self,
        log_loss: LogLoss,
        base: np.ndarray,
        patterns: np.ndarray,
        inputs: np.ndarray | None = None,
    ) -> None:
        inputs = np.ones((1, base.shape[1]), np.float32) if inputs is None else inputs
        self.log_loss, self.inputs = log_loss, inputs
        self.base = np.ascontiguousarray(base)
        self._patterns = patterns.reshape(len(patterns), base.size)
        self._seen = log_loss.seen[:, None].astype(np.float32)
        self.amounts = np.zeros(len(patterns), np.float32)
        self.weights = np.zeros((len(base), len(inputs)), np.float32)
        # Measuring steps by the curvature at the start cuts the iterations several times over.
        p_class = softmax(self.base.T).T
        unsure = ((p_class * (1 - p_class)).mean(axis=0) + 1e-3 / len(base)) * log_loss.weights
        spreads, self._axes = np.linalg.eigh(((inputs * unsure) @ inputs.T).astype(np.float64))
        self._spreads = np.maximum(spreads, 0)
        variances = [((x - (x * p_class).sum(axis=0)) ** 2 * p_class).sum(axis=0) for x in patterns]
        self._curvatures = np.array([variance @ log_loss.weights for variance in variances])

    def fit(
        self, weight_penalty: float, amount_penalty: float, least: np.ndarray | None = None
    ) -> float:
        """Fit with these ridge penalties and `least` (n,) amounts; return the penalised loss."""
        n = len(self.amounts)
        sizes = np.sqrt(self._spreads + weight_penalty)
        to_weights = (self._axes / sizes).T.astype(np.float32)
        to_amounts = ((self._curvatures + amount_penalty) ** -0.5).astype(np.float32)

        def unpack(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            weights = point[n:].reshape(self.weights.shape) @ to_weights
            return point[:n] * to_amounts, self._centred(weights)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            amounts, weights = unpack(point)
            scores = weights @ self.inputs
            scores += self.base
            scores += (amounts @ self._patterns).reshape(scores.shape)
            value, slopes = self.log_loss.with_slopes(scores)
            value += 0.5 * (
                amount_penalty * amounts @ amounts + weight_penalty * (weights**2).sum()
            )
            by_amount = (self._patterns @ slopes.ravel() + amount_penalty * amounts) * to_amounts
            by_weight = self._centred(slopes @ self.inputs.T + weight_penalty * weights)
            return float(value), np.append(by_amount, by_weight @ to_weights.T)

        start = np.append(self.amounts / to_amounts, self.weights @ self._axes * sizes)
        bounds = None
        if least is not None:
            bounds = (np.append(least / to_amounts, np.full(self.weights.size, -np.inf)), np.inf)
        point = minimise(loss, start, bounds)
        self.amounts, self.weights = unpack(point)
        return loss(point)[0]

    def _centred(self, weights: np.ndarray) -> np.ndarray:
        return (weights - (weights * self._seen).sum(axis=0) / self._seen.sum()) * self._seen
