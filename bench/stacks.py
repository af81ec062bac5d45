"""What a user would build today with scipy and scikit-learn, from the same rows."""

import warnings

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import GroupKFold, StratifiedKFold

from edgefuse.evaluation.rivals import average, dempster_shafer, naive_bayes

_LOWEST = np.log(1e-7)


def log_loss(probabilities, labels):
    return float(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15)).mean())


def _calibrator(kind, x, labels, prior):
    """Return a function from readings to log-probabilities, NaN where a reading is missing."""
    if kind == "category":
        counts = {v: np.bincount(labels[x == v], minlength=len(prior)) for v in set(x) - {""}}
        table = {v: log_softmax(np.log(c + len(prior) * prior)) for v, c in counts.items()}
        return lambda x: np.array([table.get(value, np.nan * prior) for value in x])
    given = np.isfinite(x.reshape(len(x), -1)).all(axis=1)
    if x.ndim == 1:
        mean, std = x[given].mean(), x[given].std()
        platt = LogisticRegression(C=100).fit((x[given, None] - mean) / std, labels[given])
        slope, level = platt.coef_.item() / std, platt.intercept_.item()
        return lambda x: log_softmax(np.c_[0 * x, slope * (x - mean) + level], axis=1)

    def scaled(x, log_scale):
        logits = np.log(x + 1e-12) if kind == "probabilities" else x
        return log_softmax(np.exp(log_scale) * logits.astype(float), axis=1)

    best = minimize_scalar(
        lambda t: log_loss(np.exp(scaled(x[given], t)), labels[given]), bounds=(-6, 6)
    )
    return lambda x: scaled(x, best.x)


class Rivals:
    """Temperature-scaled signals, and each usual way of joining them."""

    def __init__(self, kinds, data):
        self.labels, self.groups = data["label"], data.get("group")
        counts = np.bincount(self.labels) + 1
        self.prior = counts / counts.sum()
        self.maps = {n: _calibrator(k, data[n], self.labels, self.prior) for n, k in kinds.items()}
        self.logs, self.present = self._calibrated(data)
        self.stacks = {}

    def probabilities(self, data):
        """Return {rival: probabilities (rows, classes)}."""
        logs, present = self._calibrated(data)
        calibrated = (np.exp(logs), present, self.prior)
        every = tuple(range(len(logs)))
        return {
            "average": average(*calibrated),
            "naive Bayes": naive_bayes(*calibrated),
            "Dempster-Shafer": dempster_shafer(*calibrated),
            "fixed weights": self._weighted(self._weights(), logs, present),
            "stack": self._stack(every).predict_proba(np.hstack(logs)),
            "stack per subset": self.per_subset(data),
        }

    def plain(self, data):
        """Like `probabilities`, for the average, the median and the one stack."""
        logs, present = self._calibrated(data)
        beliefs = np.where(present.T[:, :, None], np.exp(logs), np.nan)
        beliefs[:, ~present.any(axis=1)] = self.prior
        median = np.nanmedian(beliefs, axis=0)
        return {
            "average": average(np.exp(logs), present, self.prior),
            "median": median / median.sum(axis=1, keepdims=True),
            "stack": self._stack(tuple(range(len(logs)))).predict_proba(np.hstack(logs)),
        }

    def per_subset(self, data):
        """Refit the stack for each set of signals that occurs in `data`."""
        logs, present = self._calibrated(data)
        result = np.tile(self.prior, (len(present), 1))
        subsets, index = np.unique(present, axis=0, return_inverse=True)
        for i, subset in enumerate(subsets):
            if signals := tuple(np.flatnonzero(subset)):
                rows = index.ravel() == i
                inputs = np.hstack([logs[s, rows] for s in signals])
                result[rows] = self._stack(signals).predict_proba(inputs)
        return result

    def _calibrated(self, data):
        logs = np.array([calibrate(data[name]) for name, calibrate in self.maps.items()])
        present = np.isfinite(logs).all(axis=2)
        return np.where(present[:, :, None], np.maximum(logs, _LOWEST), 0), present.T

    def _weighted(self, weights, logs, present):
        evidence = (logs - np.log(self.prior)) * present.T[:, :, None]
        return softmax(np.log(self.prior) + np.tensordot(weights, evidence, 1), axis=1)

    def _weights(self):
        def loss(weights):
            return log_loss(self._weighted(weights, self.logs, self.present), self.labels)

        return minimize(loss, np.full(len(self.logs), 1 / len(self.logs))).x

    def _stack(self, signals):
        if signals not in self.stacks:
            inputs = np.hstack(self.logs[list(signals)])
            splitter = StratifiedKFold(3, shuffle=True, random_state=0)
            splitter = splitter if self.groups is None else GroupKFold(3)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                folds = list(splitter.split(inputs, self.labels, self.groups))
                stack = LogisticRegressionCV(
                    Cs=np.logspace(-4, 1, 6), cv=folds, scoring="neg_log_loss"
                )
                self.stacks[signals] = stack.fit(inputs, self.labels)
        return self.stacks[signals]
