"""Like signals side by side: their features, and the weighted sum of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import iadd, imul, itemgetter
from typing import Any

import numpy as np

from edgefuse.fusion.arrays import FEW_CLASSES, by_column, product
from edgefuse.fusion.curves import Curves
from edgefuse.fusion.maps import SignalMap, feature_steps

Inputs = Any  # one row's, joined: float32 (width,). Or a block's: a list of (rows, width)
Run = Callable[[Inputs], np.ndarray]
_DENSE_CLASSES = 16  # up to here a matrix product is the fastest way to apply even a diagonal


@dataclass(eq=False)
class Term:
    """One signal's evidence, as a linear function of its features.

    Attributes
    ----------
    weights : float32 (features, classes), or (classes,) for a diagonal
    offset : float32 (classes,)
    overlap : float32 (signals,), not negative
        How far each other signal restates this one; 0 for itself.
    joint : float32 (features + 1, classes): the joint part's weights, then its offset
    """

    weights: np.ndarray
    offset: np.ndarray
    overlap: np.ndarray
    joint: np.ndarray | None = None

    @property
    def is_matrix(self) -> bool:
        """Whether it is applied as one."""
        return self.weights.ndim == 2 or len(self.offset) <= _DENSE_CLASSES


class Stack:
    """Signals whose maps and terms have one form, so that each operation serves them all.

    Attributes
    ----------
    signals : where they stand among the program's signals
    part : what picks their inputs, side by side, from the program's
    """

    def __init__(
        self, maps: Sequence[SignalMap], terms: Sequence[Term], first: int, part: int | slice
    ) -> None:
        self.signals, self.part, self.screen = slice(first, first + len(maps)), part, maps[0].screen
        self._shape, self._steps = (len(maps), maps[0].n_inputs), feature_steps(maps)
        self._is_narrow = maps[0].n_inputs <= FEW_CLASSES
        # The main part's weights, then any joint part's: (signals, [features,] classes).
        self._weights = [np.array([dense(t.weights) if t.is_matrix else t.weights for t in terms])]
        if terms[0].joint is not None:
            self._weights.append(np.array([t.joint[:-1] for t in terms if t.joint is not None]))
        self.is_diagonal = not terms[0].is_matrix
        self.n_bytes = sum(weights.nbytes for weights in self._weights)

    def inputs(self, inputs: Inputs) -> np.ndarray:
        """Return its own, as (..., signals, width)."""
        x = inputs[self.part]
        return x.reshape(self._shape) if x.ndim == 1 else x[:, None]

    def features(self, inputs: Inputs) -> np.ndarray:
        """Return (..., signals, features)."""
        x = self.inputs(inputs)
        if x.ndim > 2 and self._is_narrow:
            x = by_column(x[:, 0])[:, None]
        for step in self._steps:
            x = step(x)
        return x

    def weigher(self, gates: Sequence[np.ndarray], apart: bool = False) -> Run:
        """Return the function from inputs to gated evidence (..., classes), less the offsets.

        `gates` holds the main and any joint gates, each (..., all signals). With `apart` the
        evidence is not summed: (..., signals, classes).
        """
        features = self.features
        if gates[0].ndim > 1:  # a block, whose stacks hold one signal each
            gated = [(g[..., self.signals], w) for g, w in zip(gates, self._weights, strict=False)]

            def weigh_by_row(inputs: Inputs) -> np.ndarray:
                x = features(inputs)
                total = reduce(iadd, (imul(_weigh(x, w, False), gate) for gate, w in gated))
                return total[:, None] if apart else total

            return weigh_by_row
        weights = self._gated(gates)
        if not (self._steps or apart or self.is_diagonal) and isinstance(part := self.part, int):
            matrix, scale = weights[0], weights.flat[0]
            if np.array_equal(matrix, scale * np.eye(matrix.shape[1], dtype=np.float32)):
                return lambda inputs: inputs[part] * scale  # a temperature: twice as fast
            return lambda inputs: inputs[part] @ matrix
        return lambda inputs: _weigh(features(inputs), weights, apart)

    def linear_form(self, gates: Sequence[np.ndarray]) -> tuple[Run, np.ndarray, Any]:
        """For one row and no diagonal: the same evidence, as `basis(inputs) @ matrix + bias`."""
        weights, steps, part, shape = self._gated(gates), self._steps, self.part, self._shape
        matrix, bias = weights.reshape(-1, weights.shape[-1]), np.zeros((), np.float32)
        ramps = None
        if steps and isinstance(curves := steps[-1], Curves):  # whose last step is linear too
            (matrix, bias), steps, ramps = curves.on_ramps(matrix), steps[:-1], curves.ramps
        if not steps:
            return (lambda x: ramps(x[part])) if ramps else itemgetter(part), matrix, bias

        def basis(inputs: np.ndarray) -> np.ndarray:
            x = inputs[part].reshape(shape)
            for step in steps:
                x = step(x)
            return ramps(x.ravel()) if ramps else x.ravel()

        return basis, matrix, bias

    def _gated(self, gates: Sequence[np.ndarray]) -> np.ndarray:
        """Gates that serve every row go into the weights, once."""
        pairs = zip(gates, self._weights, strict=False)
        return reduce(np.add, [(w.T * gate[self.signals]).T for gate, w in pairs]).astype(
            np.float32
        )


def dense(weights: np.ndarray) -> np.ndarray:
    """Return weights as a matrix, whether they are one or a diagonal."""
    return np.diag(weights) if weights.ndim == 1 else weights


def _weigh(x: np.ndarray, weights: np.ndarray, apart: bool) -> np.ndarray:
    """Apply each signal's matrix or diagonal to features (..., signals, features)."""
    if len(weights) == 1:
        one = x[..., 0, :] * weights[0] if weights.ndim == 2 else product(x[..., 0, :], weights[0])
        return one[..., None, :] if apart else one
    if weights.ndim == 2:
        return x * weights if apart else np.ones(len(x), np.float32).dot(x * weights)
    if apart:
        return (x[:, None, :] @ weights)[:, 0]
    return x.ravel().dot(weights.reshape(-1, weights.shape[-1]))
