"""What a user would build today for several labels at once, from the same rows."""

import numpy as np
from scipy.special import expit, logit

_PENALTIES = (100, 30, 10, 3, 1, 0.3, 0.1)
_FOLDS = 5


def log_loss(probabilities, labels):
    """The mean over rows and classes."""
    p = probabilities.astype(float).clip(1e-7, 1 - 1e-7)
    return float(-np.where(labels, np.log(p), np.log1p(-p)).mean())


def _features(x):
    """Return (classes, rows, 2): a probability's logit, and a flag for an exact zero."""
    return np.dstack((logit(x.T.astype(float).clip(1e-7, 1 - 1e-7)), x.T == 0))


def _per_class(x, y, penalty):
    """Fit a ridge logistic regression for each class; `x` is (classes, rows, inputs)."""
    x = np.dstack((x, np.ones(y.shape)))
    ridge, w = np.append(np.full(x.shape[2] - 1, penalty), 0.02), np.zeros((len(x), x.shape[2], 1))
    for _ in range(50):
        p = expit(x @ w)
        slope = x.swapaxes(1, 2) @ (p - y[..., None]) + ridge[:, None] * w
        step = np.linalg.solve(x.swapaxes(1, 2) @ (x * p * (1 - p)) + np.diag(ridge), slope)
        w -= step / np.maximum(np.abs(x @ step).max(axis=1, keepdims=True) / 5, 1)
        if np.abs(step).max() < 1e-3:
            break
    return lambda x: expit(x @ w[:, :-1] + w[:, -1:])[..., 0]


def _shared(x, y, penalty):
    """Fit one set of weights for all classes, and a ridge-penalised offset for each."""
    x = np.dstack((x, np.ones(y.shape)))
    flat, ridge = x.reshape(-1, x.shape[2]), np.append(np.full(x.shape[2] - 1, penalty), 0)
    w, offsets = np.zeros(x.shape[2]), np.zeros(len(x))
    for _ in range(50):
        p = expit(x @ w + offsets[:, None])
        bent = x * (p * (1 - p))[..., None]
        cross = bent.sum(axis=1)
        own, own_slope = cross[:, -1] + penalty, (p - y).sum(axis=1) + penalty * offsets
        curvature = flat.T @ bent.reshape(flat.shape) + np.diag(ridge) - cross.T / own @ cross
        slope = (p - y).ravel() @ flat + ridge * w - own_slope / own @ cross
        step = np.linalg.solve(curvature, slope)
        own_step = (own_slope - cross @ step) / own
        size = max(np.abs(x @ step + own_step[:, None]).max() / 5, 1)
        w, offsets = w - step / size, offsets - own_step / size
        if np.abs(step).max() < 1e-3:
            break
    return lambda x: expit(x @ w[:-1] + w[-1] + offsets[:, None])


def _cross_validated(fit, x, y):
    fold = np.random.default_rng(0).permutation(y.shape[1]) % _FOLDS

    def loss(penalty):
        parts = (fold == i for i in range(_FOLDS))
        return sum(log_loss(fit(x[:, ~i], y[:, ~i], penalty)(x[:, i]), y[:, i]) for i in parts)

    return fit(x, y, min(_PENALTIES, key=loss))


class Rivals:
    """Logistic regressions on probabilities, refitted for each set of signals that occurs."""

    def __init__(self, data):
        self.labels, self.stacks = data["label"].T.astype(float), {}
        self.inputs = {name: _features(x) for name, x in data.items() if name != "label"}

    def probabilities(self, data):
        """Return {rival: probabilities (rows, classes)}."""
        names = np.array(list(self.inputs))
        present = np.array([np.isfinite(data[name]).all(axis=1) for name in names]).T
        prior = (self.labels.sum(axis=1) + 0.5) / (self.labels.shape[1] + 1)
        found = np.tile(prior, (3, len(present), 1))
        for subset in np.unique(present[present.any(axis=1)], axis=0):
            rows, some = (present == subset).all(axis=1), tuple(names[subset])
            given = {name: _features(data[name][rows]) for name in some}
            found[0, rows] = np.mean([self._stack(_shared, (n,), given) for n in some], axis=0)
            found[1:, rows] = [self._stack(fit, some, given) for fit in (_shared, _per_class)]
        return dict(zip(("average", "shared stack", "stack per class"), found, strict=True))

    def _stack(self, fit, names, given):
        if (fit, names) not in self.stacks:
            inputs = np.dstack([self.inputs[name] for name in names])
            self.stacks[fit, names] = _cross_validated(fit, inputs, self.labels)
        return self.stacks[fit, names](np.dstack([given[name] for name in names])).T
