"""The weighted sum of the signals' evidence.

    z = log prior + sum over signals s of gate_s(m) * (features_s @ weights_s + offset_s)
    gate_s(m) = m[s] / (1 + overlap_s . m)

where m holds each signal's quality, 0 for one that is missing. A signal may have a second, joint
part, whose gate opens as others join it: m[s] * n / (1 + n), with n the sum of the others' m.
With several labels, a signal overlaps another only on the classes that it sees.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from edgefuse.fusion import pooling
from edgefuse.fusion.arrays import BySignalSet, blocks, gathered, rows_innermost
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.parameters import Parameters
from edgefuse.fusion.softmax import as_heads, by_class, capped, softmax
from edgefuse.fusion.stack import Stack, Weigher, apply_matrices

_CACHE_BYTES = 8 << 20  # for what is bound to all the sets of signals that have been seen
_BYTES_PER_SET = 16 << 10  # Python's own objects

Features = dict[Stack, np.ndarray]  # each is (rows, its signals, features)


class Gating:
    """All that depends only on the signals' qualities.

    Attributes
    ----------
    offsets : (rows or 1, signals, classes), each signal's, gated
    base : (rows or 1, classes), the log prior, plus the fuser's offset if any signal is present
    """

    def __init__(self, gates: list[np.ndarray], offsets: np.ndarray, base: np.ndarray) -> None:
        """`gates` are as for `Stack.gated`, and `offsets` likewise: (parts, signals, classes)."""
        self._gates = gates
        self._offsets = offsets
        self._weighers: dict[tuple[int, ...], Weigher] = {}
        self.base = base

    def weigh(self, stack: Stack, x: np.ndarray) -> np.ndarray:
        if (weigher := self._weighers.get(stack.signals)) is None:
            weigher = self._weighers[stack.signals] = stack.gated(self._gates)
        return weigher(x)

    @cached_property
    def offsets(self) -> Any:
        return sum(gate * own for gate, own in zip(self._gates, self._offsets, strict=False))

    @cached_property
    def bias(self) -> np.ndarray:
        """`base` with the sum of `offsets`, where one gate serves all of a signal's classes."""
        parts = zip(self._gates, self._offsets, strict=False)
        return sum(((own.T @ gate[..., 0].T).T for gate, own in parts), self.base)


@dataclass(eq=False)
class Fuser(Parameters):
    """Turns the signals' outputs into log-odds, and those into probabilities."""

    def fuse(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return one block's log-odds (rows, classes), and the qualities that they rest on.

        The qualities are float32 (rows or 1, signals), and 0 where a signal is missing or unusable.
        """
        features, quality = self.screened(outputs)
        return self.log_odds(features, quality), quality

    def log_odds(self, features: Features, quality: np.ndarray) -> np.ndarray:
        """Return the log-odds (rows, classes), from what `screened` gave."""
        gating = self._gating(quality)
        if not self.is_linear:
            return self._pooled(features, quality).sum(axis=1) + gating.base
        scores = gating.bias
        for stack, x in features.items():
            scores = gating.weigh(stack, x).sum(axis=1) + scores
        return scores

    def scores(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return log-odds (rows, classes), and bool (rows, signals) for the signals used."""
        parts = [(rows,) for rows in blocks(outputs.n_rows, self.values_per_row)]
        scores, quality = gathered(
            lambda rows: self.fuse(outputs.take(rows)), parts, outputs.n_rows
        )
        return scores, quality > 0

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return probabilities under the cap, for log-odds (..., classes)."""
        uncapped = softmax(as_heads(scores, self.multi_label))
        return by_class(capped(uncapped, self.cap, self.floor), self.multi_label)

    def evidence(self, outputs: Outputs) -> np.ndarray:
        """Return what each signal adds to the log-odds, (signals, rows, classes)."""
        features, quality = self.screened(outputs)
        added = self._pooled(features, quality)
        if self.offset is not None:
            present = quality[..., None] > 0
            added = added + self.offset * present / np.maximum(present.sum(1, keepdims=True), 1)
        return added.astype(np.float32, copy=False).swapaxes(0, 1)

    def alone(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return each signal's evidence as if it were the only one, (signals, rows, classes).

        Second comes the quality (rows, signals) of each reading, 0 where it is unusable.
        """
        features, quality = self.screened(outputs)
        evidence = self.each_alone(features, quality)
        return evidence.swapaxes(0, 1), quality * np.ones((outputs.n_rows, 1), np.float32)

    def each_alone(self, features: Features, quality: np.ndarray) -> np.ndarray:
        """Return that evidence as (rows, signals, classes), from what `screened` gave."""
        present = quality > 0
        added = self._by_signal(features, self._ungated(present))
        for confinement in self._confinements:
            added = confinement.apply(added, present, alone=True)
        return added

    def gates(self, quality: np.ndarray) -> np.ndarray:
        """Return the weights (..., signals) for qualities that are 0 where a signal is missing."""
        m = quality * self.quality
        return m / (1 + m @ self._overlaps.T)

    @cached_property
    def values_per_row(self) -> int:
        """The size of the largest array that fusing one row takes."""
        return sum(max(m.n_inputs, self.n_classes) for m in self.maps)

    def screened(self, outputs: Outputs) -> tuple[Features, np.ndarray]:
        """Return the outputs' features, and their qualities (rows or 1, signals), 0 if unusable."""
        given, values = outputs.given, outputs.values
        if not given:  # a blank stands in, so that the results have their rows
            given, values = (0,), [np.full((outputs.n_rows, self.maps[0].n_inputs), np.nan)]
        stacks, quality = self._stacks(given)
        if outputs.quality is not None:
            quality = quality * rows_innermost(outputs.quality).astype(np.float32, copy=False)
        features = {}
        for stack in stacks:
            features[stack], unusable = stack.features(values)
            if unusable is not None:
                quality = rows_innermost(1 - unusable) * quality
        return features, quality

    def _pooled(self, features: Features, quality: np.ndarray) -> np.ndarray:
        """Return each signal's part in the evidence, (rows, signals, classes), however pooled."""
        present = quality > 0
        prior = self.signal_prior
        if self.sharpness is not None:
            alone = self.each_alone(features, quality)
            added = pooling.linear_pool(alone, quality * self.quality, prior, self.sharpness)
        else:
            added = self._by_signal(features, self._gating(quality))
            if self.trust is not None:
                cues = pooling.trust_cues(self.each_alone(features, quality), present, prior)
                added = added * pooling.trust_factors(cues, self.trust)[..., None]
            for confinement in self._confinements:
                added = confinement.apply(added, present, alone=False)
        if self.after is None:
            return added
        return added * self.after if self.after.ndim == 1 else apply_matrices(self.after.T, added)

    def _by_signal(self, features: Features, gating: Gating) -> np.ndarray:
        """Return gated evidence (rows, signals, classes) in the config's order, 0 if not given."""
        found: dict[int, np.ndarray] = {}
        for stack, x in features.items():
            evidence = gating.weigh(stack, x)
            if len(stack.signals) == len(self.maps):
                return rows_innermost(evidence) + gating.offsets
            found |= {s: evidence[:, i : i + 1] for i, s in enumerate(stack.signals)}
        nothing = 0 * evidence[:, :1]
        tables = [found.get(s, nothing) for s in range(len(self.maps))]
        return rows_innermost(np.concatenate(tables, axis=1)) + gating.offsets

    @cached_property
    def _gating(self) -> Callable[[np.ndarray], Gating]:
        sees = self.sees.astype(np.float32) if self.multi_label and self.subsets else None

        def gating(quality: np.ndarray) -> Gating:
            m = (quality * self.quality)[..., None]
            m = m if sees is None else m * sees
            overlap = apply_matrices(self._overlaps, m.transpose((0, 2, 1))).transpose((0, 2, 1))
            gates = [m / (1 + overlap)]
            if len(self._offsets) > 1:
                others = m.sum(axis=1, keepdims=True) - m
                gates.append(m * others / (1 + others))
            base = self.log_prior[None]
            if self.offset is not None:
                base = base + (quality > 0).any(axis=1, keepdims=True) * self.offset
            return Gating(gates, self._offsets, base)

        return BySignalSet(gating, self._most_sets)

    @cached_property
    def _ungated(self) -> Callable[[np.ndarray], Gating]:
        """Like `_gating`, with a gate of 1 for each signal that is present."""

        def ungated(present: np.ndarray) -> Gating:
            return Gating([present.astype(np.float32)[..., None]], self._offsets, self.log_prior)

        return BySignalSet(ungated, self._most_sets)

    @cached_property
    def _offsets(self) -> np.ndarray:
        """(parts, signals, classes): the main part's, then the joint part's if there is any."""
        parts = [[term.offset for term in self.terms]]
        if any(term.joint is not None for term in self.terms):
            parts.append([0 * t.offset if t.joint is None else t.joint[-1] for t in self.terms])
        return np.array(parts, np.float32)

    @cached_property
    def _most_sets(self) -> int:
        n_bytes = _BYTES_PER_SET + sum(4 * term.weights.nbytes for term in self.terms)
        return max(_CACHE_BYTES // n_bytes, 1)

    @cached_property
    def _stacks(self) -> Callable[[tuple[int, ...]], tuple[list[Stack], np.ndarray]]:
        """From the signals that are given to their stacks, and a mask: float32 (1, signals)."""

        @lru_cache(self._most_sets)
        def stacks(given: tuple[int, ...]) -> tuple[list[Stack], np.ndarray]:
            like: dict[object, list[int]] = {}
            for s in given:
                form = self.maps[s].form, self.terms[s].weights.ndim, self.terms[s].joint is None
                like.setdefault(form, []).append(s)
            marks = np.array([[s in given for s in range(len(self.maps))]], np.float32)
            return [Stack(signals, self.maps, self.terms) for signals in like.values()], marks

        return stacks

    @cached_property
    def _overlaps(self) -> np.ndarray:
        return np.array([term.overlap for term in self.terms], np.float32)

    @cached_property
    def _confinements(self) -> list[pooling.Confinement]:
        subsets = () if self.multi_label else self.subsets  # whose classes share no total
        return [pooling.Confinement(one, len(self.maps), self.signal_prior) for one in subsets]
