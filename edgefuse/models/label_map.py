"""From a column for each of a model's labels to a column for each of a signal's classes."""

from __future__ import annotations

import numpy as np

from edgefuse.config.label_files import numbered_apart
from edgefuse.config.spec import Config
from edgefuse.errors import ArtifactError
from edgefuse.fusion.softmax import softmax

_TINY = np.float32(1e-37)


class LabelMap:
    """Applies a signal's `map`: the best of a class's scores, or the sum of its probabilities.

    Attributes
    ----------
    groups : for each of the signal's classes, the columns of its labels; there may be none
    rest : float32 (classes,): how a softmax's unused labels are shared out, as "something else"
    """

    def __init__(self, config: Config, name: str) -> None:
        spec = config.signals[name]
        classes = config.classes_of(name)
        self.width = len(spec.labels or ())
        column = {label: k for k, label in enumerate(numbered_apart(spec.labels or ()))}
        try:
            self.groups = [[column[x] for x in (spec.map or {}).get(c, ())] for c in classes]
        except KeyError:
            raise ArtifactError(
                f"signal {name!r}: its `map` does not fit its labels. Fit again."
            ) from None
        taken = [k for group in self.groups for k in group]
        n_classes_of_label = np.bincount(taken, minlength=self.width)
        self.used = frozenset(taken)
        self.is_identity = self.groups == [[k] for k in range(self.width)]
        self.is_softmax = spec.traits.holds_prior and not config.multi_label
        self._traits = spec.traits
        self._has_labels = np.array([bool(group) for group in self.groups])
        takes_rest = ~self._has_labels | self._has_labels.all()
        self.rest = (takes_rest / takes_rest.sum()).astype(np.float32)
        self._order = np.array([k for group in self.groups for k in group or [0]])
        self._starts = np.cumsum([0, *(len(group) or 1 for group in self.groups[:-1])])
        self._unused = (n_classes_of_label == 0).astype(np.float32)
        # A label that counts for several classes, which the model cannot tell apart, is shared.
        self._label_shares = (1 / n_classes_of_label.clip(1)).astype(np.float32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Turn float32 (..., labels) into (..., classes). NaN stays NaN."""
        if self.is_identity:
            return x
        if self.is_softmax:
            shares = softmax(x) if self._traits.is_log_odds else x
            summed = self._joined(np.add, shares * self._label_shares) * self._has_labels
            summed += (shares @ self._unused)[..., None] * self.rest
            return np.log(summed + _TINY) if self._traits.is_log_odds else summed
        if self._traits.is_probability:
            # A noisy OR (Pearl 1988) lies between a softmax's sum and the best of many sigmoids.
            return 1 - self._joined(np.multiply, 1 - x)
        return self._joined(np.maximum, x)

    def _joined(self, join: np.ufunc, x: np.ndarray) -> np.ndarray:
        return join.reduceat(x.take(self._order, axis=-1), self._starts, axis=-1)
