"""The one solver: ridge-penalised logistic regression on top of given log-odds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.rows import Rows

MOST_MATRIX_CLASSES = 48  # with more, a matrix between the classes has too many entries to fit
_FEW_PARAMETERS = 5
_EVIDENCE_ROUNDS = 4
_FIRST_SPREAD = 0.3  # from a small one the estimate can stay small, however the classes differ


@dataclass
class Regression:
    """Log-odds are `base + amounts @ patterns + weights @ inputs`. Each fit starts from the last.

    Attributes
    ----------
    base : float32 (classes, n), or (classes, 1)
    patterns : float32 (m, classes, n), evidence that is scaled alike for every class
    inputs : float32 (heads, d, n), numbers that each class weighs in its own way
    amount_penalty, least : the ridge penalty on the amounts and their lower bound; one, or (m,)
    amounts, weights : the last fit, (m,) and (classes, d)
    """

    loss: LogLoss
    base: np.ndarray
    patterns: np.ndarray
    inputs: np.ndarray
    amount_penalty: Any = 1.0
    least: Any = -np.inf

    def __post_init__(self) -> None:
        self._patterns = np.float32(self.patterns).reshape(-1, self.loss.targets.size)
        self.amounts = np.zeros(len(self.patterns), np.float32)
        self.weights = np.zeros((len(self.base), self.inputs.shape[1]), np.float32)
        # With one label, a class that has no rows is treated as an average one, not ruled out.
        self._is_free = (self.loss.seen | self.loss.multi_label)[:, None]
        self._mean = np.float32(not self.loss.multi_label) * self._is_free.T / self._is_free.sum()

    def scores(self) -> np.ndarray:
        """Return the log-odds (classes, n)."""
        scores = self.amounts.dot(self._patterns).reshape(self.loss.targets.shape)
        scores += self.base
        # With one input a product of matrices is a plain product, which is many times faster.
        product = np.multiply if self.inputs.shape[1] == 1 else np.matmul
        scores += product(self._by_head(self.weights), self.inputs).reshape(scores.shape)
        return scores

    def fit(self, weight_penalty: Any) -> Regression:
        """Fit with this ridge penalty on the weights, which may also be one for each input."""
        n_amounts = len(self.amounts)
        # Measuring each step by the curvature at the start cuts the iterations several times over.
        p = self.loss.at(self.scores())[1]
        curvature = (p * (1 - p) + 1e-3 / len(p)) * self.loss.weights
        squares = self._patterns**2 @ curvature.ravel()
        amount_steps = (squares + self.amount_penalty).astype(np.float32) ** -0.5
        rooted = self.inputs * np.sqrt(self._by_head(curvature).mean(axis=1, keepdims=True))
        hessian = rooted @ rooted.swapaxes(1, 2) + weight_penalty * np.eye(rooted.shape[1])
        values, vectors = np.linalg.eigh(hessian)
        steps = vectors / np.sqrt(np.maximum(values, np.min(weight_penalty)))[:, None]
        self._variances = (steps**2).sum(axis=2)  # of the weights' posterior, (heads, d)
        first_amounts = self.amounts
        first_weights = self.weights

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            moved = self._by_head(point[n_amounts:].reshape(self.weights.shape))
            self.amounts = first_amounts + point[:n_amounts] * amount_steps
            self.weights = self._centred(moved @ steps.swapaxes(1, 2), first_weights)
            value, by_score = self.loss.with_gradient(self.scores())
            amount_pull = self.amount_penalty * self.amounts
            weight_pull = weight_penalty * self.weights
            value += (np.vdot(amount_pull, self.amounts) + np.vdot(weight_pull, self.weights)) / 2
            by_amount = self._patterns @ by_score.ravel() + amount_pull
            by_weight = self._by_head(by_score) @ self.inputs.swapaxes(1, 2)
            by_weight = self._by_head(self._centred(by_weight, weight_pull))
            return value, np.append(by_amount * amount_steps, by_weight @ steps)

        least = np.append((self.least - self.amounts) / amount_steps, self.weights - np.inf)
        objective(minimise(objective, np.zeros(len(least)), least))
        return self

    def likeliest_penalties(self, usual: np.ndarray) -> np.ndarray:
        """Return ridge penalties (d,) from how far several labels' weights are seen to differ.

        This is empirical Bayes (MacKay 1992): a class with few positives stays near the rest, and
        one with many goes its own way. `usual` (d,) holds the standard deviations to expect.
        """
        variances = np.maximum(usual, _FIRST_SPREAD) ** 2
        for _ in range(_EVIDENCE_ROUNDS):
            self.fit(1 / variances)
            n_determined = (1 - self._variances / variances).sum(axis=0)
            variances = ((self.weights**2).sum(axis=0) + usual**2) / (n_determined + 1)
        return 1 / variances

    def _by_head(self, x: np.ndarray) -> np.ndarray:
        """Reshape (classes, n) to (heads, classes of each, n)."""
        return x.reshape(len(self.inputs), len(x) // len(self.inputs), x.shape[1])

    def _centred(self, by_head: np.ndarray, added: np.ndarray) -> np.ndarray:
        weights = by_head.reshape(added.shape) + added
        return ((weights - self._mean @ weights) * self._is_free).astype(np.float32)


def constant_inputs(loss: LogLoss, has_offsets: bool = True) -> np.ndarray:
    """Return the inputs that give each class an offset, or none at all: (heads, 1 or 0, n)."""
    return np.ones_like(loss.weights)[:, None][:, : int(has_offsets)]


def centring(seen: np.ndarray) -> np.ndarray:
    """Return the matrix that centres the classes marked `seen` (classes,), and zeroes the rest."""
    return (np.diag(seen) - np.outer(seen, seen) / seen.sum()).astype(np.float32)


def cross_validate(model: Any, penalty: float, rows: Rows) -> np.ndarray:
    """Return the held-out losses (rows,) of a `Regression` on `rows`, or of a model like one."""
    fold = rows.folds[model.loss.rows]
    scores = sum(
        replace(model, loss=model.loss.weighted(fold != i)).fit(penalty).scores() * (fold == i)
        for i in np.unique(fold)
    )
    return model.loss.by_row(scores, rows)


def minimise(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    least: Any,
    most: Any = np.inf,
) -> np.ndarray:
    """Return where L-BFGS ends, for a function that gives the loss and its gradient."""
    from scipy.optimize import Bounds, minimize

    def in_float64(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(x.astype(np.float32))
        return float(value), gradient.astype(np.float64)

    # Small problems are cheap to finish, and their few parameters are shown to the user.
    options = {"maxiter": 200, "ftol": 1e-5 if len(start) > _FEW_PARAMETERS else 1e-8}
    bounds = Bounds(least, most) if np.isfinite(least).any() else None  # they take time to set up
    found = minimize(in_float64, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return found.x.astype(np.float32)
