"""The fusion kernel: a sum of gated linear terms in log-odds, with the prior counted once.

    z = log prior + sum over signals s of gate_s(m) * (features_s @ weights_s + offset_s)
    gate_s(m) = m[s] / (1 + overlap_s . m)

where m holds each signal's quality, 0 for one that is missing. A signal may have a second, joint
part, whose gate opens as others join it: m[s] * n / (1 + n), with n the sum of the others' m.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgefuse.fusion.maps import SignalMap, is_index, is_real, log_softmax, need
from edgefuse.fusion.outputs import Outputs, any_in_row
from edgefuse.fusion.pooling import Subset, linear_pool, trust_cues, trust_factors
from edgefuse.fusion.softmax import FEW_CLASSES, capped_softmax, empty_scores

LARGEST = np.float32(1e30)  # beyond this, weighing a value could overflow float32
_BLOCK_VALUES = 64_000  # scores per block, so that a block's work stays in the CPU's cache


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


@dataclass(eq=False)
class Fold:
    """The one linear map that the terms come to for one set of present signals."""

    signals: list[int]
    weights: list[np.ndarray]  # for each of them, (features, classes) or a diagonal
    bias: np.ndarray  # the log prior and every offset

    @cached_property
    def leanest(self) -> list[np.ndarray]:
        """`weights`, with one number for any that only scale: it streams through memory faster."""
        return [np.asarray(w.flat[0]) if _only_scales(w) else w for w in self.weights]


@dataclass(eq=False)
class Fuser:
    """Everything that turns the signals' outputs into probabilities.

    Attributes
    ----------
    log_prior : float32 (classes,)
    maps, terms : one of each per signal
    quality : float32 (signals,), each signal's fixed quality from the config
    cap : the highest probability that is ever given
    offset : float32 (classes,), added when any signal is present

    The rest make the pooling more than a sum; `pooling.py` has their arithmetic.

    subsets : for signals that know only some classes
    trust : float32 (3, signals), the slopes of each signal's log weight on its cues
    sharpness : float32 (2,), for the linear pool
    pool_prior : float32 (classes,), the log prior that those three use, if not `log_prior`
    after : float32 (classes,) or (classes, classes), applied to the evidence once it is pooled
    """

    log_prior: np.ndarray
    maps: tuple[SignalMap, ...]
    terms: tuple[Term, ...]
    quality: np.ndarray
    cap: float
    offset: np.ndarray | None = None
    subsets: tuple[Subset, ...] = ()
    trust: np.ndarray | None = None
    sharpness: np.ndarray | None = None
    pool_prior: np.ndarray | None = None
    after: np.ndarray | None = None

    @property
    def n_classes(self) -> int:
        return len(self.log_prior)

    @cached_property
    def is_linear(self) -> bool:
        """Whether a row's log-odds are exactly its `fold` applied to each map's features."""
        return not self.subsets and all(x is None for x in (self.trust, self.sharpness, self.after))

    def probabilities(self, outputs: Outputs) -> np.ndarray:
        """Return capped probabilities (rows, classes)."""
        result = empty_scores(outputs.n_rows, self.n_classes)
        for rows, scores, _ in self.blocks(outputs):
            capped_softmax(scores, self.cap, out=result[rows])
        return result

    def scores(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return log-odds (rows, classes), and bool (rows, signals) for the signals used."""
        result = empty_scores(outputs.n_rows, self.n_classes)
        used = np.empty((outputs.n_rows, len(self.maps)), bool)
        for rows, scores, present in self.blocks(outputs):
            result[rows], used[rows] = scores, present
        return result, used

    def blocks(self, outputs: Outputs) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield rows, their log-odds (a buffer that is reused) and the signals used.

        The last is bool (signals,) when the block's rows agree, else (rows, signals).
        """
        given = np.array([x is not None for x in outputs.values])
        fold = self._whole_fold if given.all() else self.fold(given.astype(np.float32))
        step = max(1, min(outputs.n_rows, max(16, _BLOCK_VALUES // self.n_classes)))
        uniform = outputs.quality is None and self.is_linear
        scores = spare = parts = np.empty(0)
        for start in range(0, outputs.n_rows, step):
            rows = slice(start, min(start + step, outputs.n_rows))
            if len(scores) != rows.stop - start:
                scores = empty_scores(rows.stop - start, self.n_classes)
                spare = np.empty((2, *scores.shape), np.float32)
                parts = empty_scores(*scores.shape, len(self._owners))
            present = given
            with np.errstate(all="ignore"):
                features = self._features([x if x is None else x[rows] for x in outputs.values])
                # Hope that nothing is missing: a NaN anywhere shows up in the sum.
                if not (uniform and self._sum_folded(fold, features, scores, spare)):
                    passed = None if outputs.quality is None else outputs.quality[rows]
                    quality = self._weigh_each(features, passed, parts)
                    present = quality > 0
                    if self.is_linear:
                        self._sum_gated(parts, quality, scores)
                        uniform = passed is None and bool((present == given).all())
                    else:
                        np.add(self._added(parts, quality).sum(axis=0), self.log_prior, scores)
            yield rows, scores, present

    def gates(self, quality: np.ndarray) -> np.ndarray:
        """Return weights (..., parts) from qualities (..., signals) that are 0 if missing.

        The parts are each signal's main one, then any joint ones.
        """
        trust = (quality * self.quality).T
        gates = trust / (1 + self._overlaps @ trust)
        if joint := self._owners[len(trust) :]:
            others = trust.sum(axis=0) - trust[joint]
            gates = np.concatenate((gates, trust[joint] * others / (1 + others)))
        return gates.T

    def fold(self, quality: np.ndarray) -> Fold:
        """Return the linear map for qualities (signals,) that are 0 if missing."""
        gates, signals = self.gates(quality), np.flatnonzero(quality).tolist()
        bias = self.log_prior + gates @ self._offsets
        if self.offset is not None and signals:
            bias += self.offset
        weights: dict[int, np.ndarray] = {}
        for s, gate, part in zip(self._owners, gates, self._weights, strict=True):
            if quality[s]:
                weights[s] = weights.get(s, 0) + gate * part
        return Fold(signals, list(weights.values()), bias)

    def evidence(self, outputs: Outputs) -> np.ndarray:
        """Return what each signal adds to the log-odds, (signals, rows, classes)."""
        return self._added(*self._parts(outputs))

    def alone(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Return each signal's evidence as if it were the only one, (signals, rows, classes).

        Second comes the quality (rows, signals) of each reading, 0 where it is unusable.
        """
        parts, quality = self._parts(outputs)
        return self._alone(parts, quality > 0), quality

    def compose(self, weights: np.ndarray, offset: np.ndarray) -> Fuser:
        """Return a fuser whose log-odds are `z @ weights + offset`; `weights` may be a diagonal.

        The prior moves with it. Rows of `weights` should make a constant in `z` irrelevant.
        """

        def after(x: np.ndarray) -> np.ndarray:
            return _weigh(x, weights).astype(np.float32)

        def chained(first: np.ndarray) -> np.ndarray:
            return after(first if weights.ndim == 1 else dense(first))

        moved = replace(
            self,
            log_prior=log_softmax(after(self.log_prior) + offset.astype(np.float32)),
            offset=None if self.offset is None else after(self.offset),
        )
        if not self.is_linear:
            last = weights.astype(np.float32) if self.after is None else chained(self.after)
            return replace(moved, pool_prior=self._pool_prior, after=last)
        terms = (
            Term(
                chained(t.weights),
                after(t.offset),
                t.overlap,
                None if t.joint is None else after(t.joint),
            )
            for t in self.terms
        )
        return replace(moved, terms=tuple(terms))

    def check(self) -> None:
        """Raise a ValueError unless every shape, index and sign is consistent."""
        need(is_real(self.log_prior, 1) and len(self.log_prior) >= 2, "the prior")
        n_classes, n_signals = self.n_classes, len(self.maps)
        need(0.5 <= self.cap < 1, "the cap")
        need(is_real(self.quality, (n_signals,)) and bool((self.quality > 0).all()), "a quality")
        need(len(self.terms) == n_signals > 0, "the list of terms")
        for signal_map, term in zip(self.maps, self.terms, strict=True):
            signal_map.check()
            n_features = signal_map.n_features
            is_diagonal = n_features == n_classes and is_real(term.weights, (n_classes,))
            need(is_diagonal or is_real(term.weights, (n_features, n_classes)), "a term's weights")
            need(is_real(term.offset, (n_classes,)), "a term's offset")
            need(is_real(term.overlap, (n_signals,)) and term.overlap.min() >= 0, "an overlap")
            if term.joint is not None:
                is_matrix = term.weights.ndim == 2
                need(is_matrix and is_real(term.joint, (n_features + 1, n_classes)), "a joint part")
        confined = [s for subset in self.subsets for s in subset.signals]
        need(len(set(confined) & set(range(n_signals))) == len(confined), "a subset's signals")
        for subset in self.subsets:
            need(
                is_index(subset.classes, 0, n_classes) and bool(subset.signals),
                "a subset's classes",
            )
        for name, *shapes in (
            ("offset", (n_classes,)),
            ("trust", (3, n_signals)),
            ("sharpness", (2,)),
            ("pool_prior", (n_classes,)),
            ("after", (n_classes,), (n_classes, n_classes)),
        ):
            array = getattr(self, name)
            need(array is None or any(is_real(array, shape) for shape in shapes), name)

    @cached_property
    def _whole_fold(self) -> Fold:
        return self.fold(np.ones(len(self.maps), np.float32))

    @cached_property
    def _overlaps(self) -> np.ndarray:
        return np.array([term.overlap for term in self.terms], np.float32)

    @cached_property
    def _offsets(self) -> np.ndarray:
        joint = [term.joint[-1] for term in self.terms if term.joint is not None]
        return np.array([term.offset for term in self.terms] + joint, np.float32)

    @cached_property
    def _owners(self) -> list[int]:
        """Each part's signal."""
        joint = [s for s, term in enumerate(self.terms) if term.joint is not None]
        return [*range(len(self.terms)), *joint]

    @cached_property
    def _weights(self) -> list[np.ndarray]:
        """With few classes a matrix product is the fastest way to apply even a diagonal."""
        few = self.n_classes <= FEW_CLASSES
        joint = [term.joint[:-1] for term in self.terms if term.joint is not None]
        return [dense(term.weights) if few else term.weights for term in self.terms] + joint

    @property
    def _pool_prior(self) -> np.ndarray:
        return self.log_prior if self.pool_prior is None else self.pool_prior

    def _features(self, values: Sequence[np.ndarray | None]) -> dict[int, np.ndarray]:
        return {s: self.maps[s].features(x) for s, x in enumerate(values) if x is not None}

    def _parts(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        parts = empty_scores(outputs.n_rows, self.n_classes, len(self._owners))
        with np.errstate(all="ignore"):
            return parts, self._weigh_each(self._features(outputs.values), outputs.quality, parts)

    def _weigh_each(
        self, features: dict[int, np.ndarray], passed: np.ndarray | None, parts: np.ndarray
    ) -> np.ndarray:
        """Fill `parts` (parts, rows, classes) with finite products, meaningless where unusable.

        Returns qualities (rows, signals), with 0 where a signal's features are unusable.
        """
        quality = np.zeros((len(self.maps), parts.shape[1]), np.float32)
        ceiling = np.full_like(parts[0], LARGEST)  # numpy is far slower against a single number
        for s, part, weights in zip(self._owners, parts, self._weights, strict=True):
            if s not in features:
                part[:] = 0
                continue
            _weigh(features[s], weights, part)
            # A matrix has already carried a NaN anywhere in a row into all of it.
            probe = part[:, 0] if weights.ndim == 2 else part @ np.ones_like(weights)
            quality[s] = np.abs(probe) < LARGEST
            np.fmin(part, ceiling, out=part)  # a gate of 0 would let NaN through
        if parts.min(initial=0) < -LARGEST:
            parts.clip(-LARGEST, LARGEST, out=parts)
        if passed is not None:
            quality *= np.fmax(passed.T, 0)
        return quality.T

    def _sum_folded(
        self, fold: Fold, features: dict[int, np.ndarray], scores: np.ndarray, spare: np.ndarray
    ) -> bool:
        """Sum row by row in `spare`: products then stream from memory twice as fast."""
        total, part = scores if scores.flags.c_contiguous else spare[0], spare[1]
        if not fold.signals:
            total[:] = 0
        for i, (s, weights) in enumerate(zip(fold.signals, fold.leanest, strict=True)):
            _weigh(features[s], weights, part if i else total)
            if i:
                total += part
        flat = total.ravel()
        np.add(total.T, fold.bias[:, None], out=scores.T, order="C" if total is not scores else "K")
        return bool(flat.dot(flat) < np.inf)

    def _sum_gated(self, parts: np.ndarray, quality: np.ndarray, scores: np.ndarray) -> None:
        gates = self.gates(quality)
        np.einsum("srk,rs->rk", parts, gates, out=scores)
        scores += np.matmul(gates, self._offsets, out=parts[0])
        scores += self.log_prior
        if self.offset is not None:
            scores += np.multiply(any_in_row(quality)[:, None], self.offset, out=parts[0])

    def _alone(self, parts: np.ndarray, present: np.ndarray) -> np.ndarray:
        n_signals = len(self.maps)
        alone = (parts[:n_signals] + self._offsets[:n_signals, None]) * present.T[:, :, None]
        for subset in self.subsets:
            for s in subset.signals:
                Subset((s,), subset.classes).confine(alone, present, self._pool_prior)
        return alone

    def _added(self, parts: np.ndarray, quality: np.ndarray) -> np.ndarray:
        present, prior = quality > 0, self._pool_prior
        if self.sharpness is not None:
            alone = self._alone(parts, present)
            added = linear_pool(alone, quality * self.quality, prior, self.sharpness)
        else:
            added = (parts + self._offsets[:, None]) * self.gates(quality).T[:, :, None]
            added, joint = np.split(added, [len(self.maps)])
            added[self._owners[len(added) :]] += joint
            if self.trust is not None:
                cues = trust_cues(self._alone(parts, present), present, prior)
                added *= trust_factors(cues, self.trust)[:, :, None]
            for subset in self.subsets:
                subset.confine(added, present, prior)
        if self.after is not None:
            added = _weigh(added, self.after)
        if self.offset is not None:
            added += (present.T / np.maximum(present.sum(axis=1), 1))[:, :, None] * self.offset
        return added


def dense(weights: np.ndarray) -> np.ndarray:
    """Return weights as a matrix, whether they are one or a diagonal."""
    return np.diag(weights) if weights.ndim == 1 else weights


def _only_scales(weights: np.ndarray) -> bool:
    like = np.full(weights.shape[-1], weights.flat[0])
    return np.array_equal(weights, like if weights.ndim == 1 else dense(like))


def _weigh(x: np.ndarray, weights: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    return (np.multiply if weights.ndim < 2 else np.matmul)(x, weights, out=out)
