"""The check on one row: does the answer rest on one loud signal, against all the rest?

A signal's support is how far it favours the answer over another class, by itself, in nats. Then

    conflict = sqrt(the loudest signal's support * the others' net support for the other class)

is high only when both are. A sum follows the loudest, which is right as far as fitting saw it to
be. Beyond that nothing shows who is wrong, so the row asks. No signal is set aside or turned down:
the loud one may be the only one that can see a defect.

The ONNX export runs this code on arrays that record each operation.
"""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion.arrays import at_label, may_have_any, rows_innermost
from edgefuse.fusion.rule import ACT, CONFLICT, head_shape
from edgefuse.fusion.softmax import YES
from edgefuse.health.norms import Health
from edgefuse.health.veto import Fusion

_ONE = np.float32(1)


class ConflictCheck:
    """The check, with the limits that one artifact was fitted with."""

    def __init__(self, config: Config, health: Health) -> None:
        self._multi_label = config.multi_label
        # Context and history only shift the prior, so nothing can contradict them.
        norms = [
            None if own.context else health.signals.get(n) for n, own in config.signals.items()
        ]
        self._counts = np.array([own is not None for own in norms], np.float32)
        reaches = [own.reach if own else 0 for own in norms]
        self._reaches = np.array(reaches, np.float32)[:, None, None]
        highest = max(health.conflicts.values(), default=(0,) * (1 + config.multi_label))
        limits = [health.conflicts.get(name, highest) for name in config.classes]  # it may be new
        heads = head_shape(len(config.classes), config.multi_label)
        self._limits = np.array(limits, np.float32).reshape(1, *heads)

    def measure(self, alone: np.ndarray, quality: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the conflict (rows, heads): the most, over the answers other than the label.

        Parameters
        ----------
        alone : (rows, signals, classes), from `Fuser.each_alone`
        quality : float32 (rows or 1, signals), as each counted in the sum
        labels : int (rows, heads)
        """
        evidence = rows_innermost(alone) * (quality * self._counts)[..., None]
        labels = labels[:, None]
        if self._multi_label:  # the only other answer is the opposite one
            support = (evidence * np.where(labels == YES, _ONE, -_ONE))[..., None]
        else:
            support = (at_label(evidence, labels[..., 0])[..., None] - evidence)[:, :, None]
        loud = support.max(axis=1)
        # Several that are each louder than they ever were in fitting may share one fault.
        if may_have_any(is_beyond := support > self._reaches):
            loud = np.maximum(loud, (support * is_beyond).sum(axis=1))
        squares = (loud * (loud - support.sum(axis=1))).max(axis=-1)
        return np.sqrt(np.maximum(squares, 0))

    def apply(self, alone: np.ndarray, fusion: Fusion) -> np.ndarray:
        """Return the verdicts (rows, heads), asking where an action has too much conflict."""
        _, labels, _, verdicts = fusion.judgement
        is_over = self.measure(alone, fusion.quality, labels) > at_label(self._limits, labels)
        if not may_have_any(is_over):
            return verdicts
        return np.where(is_over & (verdicts == ACT), CONFLICT, verdicts)
