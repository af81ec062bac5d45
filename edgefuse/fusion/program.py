"""The fusion as one program of array operations, for a row or a block of rows.

    z = log prior + sum over signals s of gate_s(m) * (features_s @ weights_s + offset_s)
    gate_s(m) = m[s] / (1 + overlap_s . m)

where m holds each signal's quality, 0 for one that is missing. A signal may have a second, joint
part, whose gate opens as others join it: m[s] * n / (1 + n), with n the sum of the others' m.
With several labels, a signal crowds another only on the classes that it sees.

It is built from a fuser's parameters, in two steps. `Program` lays out the signals that are given,
like ones side by side for one row. Binding it to their qualities works out what depends on those.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import Protocol

import numpy as np

from edgefuse.fusion.arrays import by_column, product, row_sums, side_by_side
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.pooling import Confinement, LinearPool, Subset, trust_cues, trust_factors
from edgefuse.fusion.screen import any_fault
from edgefuse.fusion.stack import Inputs, Run, Stack, Term


class Parameters(Protocol):
    """As `Fuser` describes them."""

    log_prior: np.ndarray
    maps: tuple[SignalMap, ...]
    terms: tuple[Term, ...]
    quality: np.ndarray
    offset: np.ndarray | None
    subsets: tuple[Subset, ...]
    trust: np.ndarray | None
    sharpness: np.ndarray | None
    pool_prior: np.ndarray | None
    after: np.ndarray | None
    multi_label: bool

    @property
    def like_signals(self) -> list[list[int]]: ...

    @property
    def sees(self) -> np.ndarray: ...

    @property
    def is_linear(self) -> bool: ...


class Program:
    """The fusion of some of a fuser's signals.

    It takes `Inputs` in the order of `signals`. A `quality` is float32 (signals,) for all rows
    alike or (rows, signals), in that order too, and 0 where a signal is missing.

    Attributes
    ----------
    signals : the fuser's indexes of them, in its own order
    columns : where each stands in one row's joined inputs
    """

    def __init__(self, fuser: Parameters, signals: Sequence[int], one_row: bool) -> None:
        like = [own for group in fuser.like_signals if (own := [s for s in group if s in signals])]
        self._fuser, self.signals = fuser, tuple(s for group in like for s in group)
        # Stacking saves calls, which only a row needs; a block would pay for the copy.
        like = like if one_row else [[s] for s in self.signals]
        edges = [0, *accumulate(fuser.maps[s].n_inputs for s in self.signals)]
        self.columns, self._stacks = list(map(slice, edges, edges[1:])), []
        for group in like:
            i = self.signals.index(group[0])
            maps, terms = [fuser.maps[s] for s in group], [fuser.terms[s] for s in group]
            part = slice(edges[i], edges[i + len(group)]) if one_row else i
            self._stacks.append(Stack(maps, terms, i, part))
        self._bounded = [s for s in self._stacks if s.screen.is_softmax or s.screen.is_sigmoid]
        self._is_one_product = one_row and not any(stack.is_diagonal for stack in self._stacks)
        self.n_bytes = sum(stack.n_bytes for stack in self._stacks)

        self._order = order = np.array(self.signals, np.intp)
        terms, shape = [fuser.terms[s] for s in self.signals], (len(order), len(fuser.log_prior))
        overlaps = np.array([term.overlap[order] for term in terms], np.float32)
        self._overlaps = overlaps.reshape(len(order), len(order)).T
        self._offsets = [np.array([term.offset for term in terms], np.float32).reshape(shape)]
        if any(term.joint is not None for term in terms):
            joint = [0 * t.offset if t.joint is None else t.joint[-1] for t in terms]
            self._offsets.append(np.array(joint, np.float32))
        self._prior = fuser.log_prior if fuser.pool_prior is None else fuser.pool_prior
        self._confinements = [
            Confinement(subset, self.signals, self._prior)
            for subset in fuser.subsets
            if not (fuser.multi_label or set(subset.signals).isdisjoint(signals))
        ]

    def is_clear(self, inputs: Inputs) -> bool:
        """Say quickly that every signal is usable on every row of a block. Else ask `screened`."""
        # Unlike `dot`, `vdot` overflows without a warning.
        are_finite = all(np.vdot(flat := x.ravel("K"), flat) < inf for x in inputs)
        return are_finite and all(s.screen.is_clear(s.inputs(inputs)) for s in self._bounded)

    def screened(self, inputs: Inputs) -> tuple[Inputs, np.ndarray]:
        """Return a block's inputs with 0 where unusable, and bool (rows, signals) for the rest."""
        kept, usable = [], []
        for stack, x in zip(self._stacks, map(by_column, inputs), strict=True):
            with np.errstate(all="ignore"):
                usable.append(~any_fault(stack.screen.output_faults(x))[:, None])
            kept.append(_zeroed(x, usable[-1]))  # a gate of 0 alone would let NaN through
        return kept, np.concatenate([column.T for column in usable]).T

    def gates(self, quality: np.ndarray) -> list[np.ndarray]:
        """Return the main gates (..., signals), then the joint ones if any signal has that part."""
        m = quality * self._fuser.quality[self._order]
        gates = [m / (1 + product(m, self._overlaps))]
        if len(self._offsets) > 1:
            others = row_sums(m) - m
            gates.append(m * others / (1 + others))
        return gates

    def log_odds(self, quality: np.ndarray) -> Run:
        """Return the function from inputs to log-odds (..., classes)."""
        fuser = self._fuser
        if not self.signals:
            return lambda inputs: fuser.log_prior
        if not fuser.is_linear:
            evidence = self.evidence(quality)
            return lambda inputs: evidence(inputs).sum(axis=-2) + fuser.log_prior
        gates = self.gates(quality)
        bias = sum(map(product, gates, self._offsets), fuser.log_prior)
        if fuser.offset is not None:
            bias = bias + (row_sums(quality) > 0) * fuser.offset
        if self._is_one_product:
            return self._as_one_product(gates, bias)
        first, *others = (stack.weigher(gates) for stack in self._stacks)

        def log_odds(inputs: Inputs) -> np.ndarray:
            scores = first(inputs)
            for weigh in others:
                scores += weigh(inputs)
            return scores + bias if scores.ndim == 1 else by_column(scores, plus=bias)

        return log_odds

    def evidence(self, quality: np.ndarray) -> Run:
        """Return the function to what each signal adds to the log-odds, (..., signals, classes)."""
        fuser, present = self._fuser, (quality > 0).astype(np.float32)
        if fuser.sharpness is not None:
            pool = LinearPool(quality * fuser.quality[self._order], self._prior, fuser.sharpness)
            alone = self.alone(present)
            pooled: Run = lambda inputs: pool.apply(alone(inputs))  # noqa: E731
        elif fuser.multi_label:
            pooled = self._pool_by_class(quality, present)
        else:
            pooled = self._log_pool(quality, present)
        share = (present / np.maximum(row_sums(present), 1))[..., None]

        def evidence(inputs: Inputs) -> np.ndarray:
            added = pooled(inputs)
            if fuser.after is not None:
                added = added * fuser.after if fuser.after.ndim == 1 else added @ fuser.after
            return added if fuser.offset is None else added + share * fuser.offset

        return evidence

    def alone(self, present: np.ndarray) -> Run:
        """Like `evidence`, for each signal as if it were the only one. `present` holds 1 or 0."""
        apart = self._apart([present])
        return lambda inputs: self._confined(apart(inputs), present, alone=True)

    def _as_one_product(self, gates: Sequence[np.ndarray], bias: np.ndarray) -> Run:
        bases, matrices, biases = zip(*(s.linear_form(gates) for s in self._stacks), strict=True)
        matrix, bias = np.concatenate(matrices), sum(biases, bias)
        if not any(self._fuser.maps[s].has_steps for s in self.signals):
            return lambda x: x.dot(matrix) + bias
        if len(bases) == 1:
            return lambda x: bases[0](x).dot(matrix) + bias
        return lambda x: np.concatenate([basis(x) for basis in bases]).dot(matrix) + bias

    def _log_pool(self, quality: np.ndarray, present: np.ndarray) -> Run:
        apart, slopes = self._apart(self.gates(quality)), self._fuser.trust
        if slopes is None:
            return lambda inputs: self._confined(apart(inputs), present)
        alone, slopes = self.alone(present), slopes[:, self._order]

        def trusted(inputs: Inputs) -> np.ndarray:
            factors = trust_factors(trust_cues(alone(inputs), present, self._prior), slopes)
            return self._confined(apart(inputs) * factors[..., None], present)

        return trusted

    def _pool_by_class(self, quality: np.ndarray, present: np.ndarray) -> Run:
        sees = self._fuser.sees[self._order].astype(np.float32)
        m = (quality * self._fuser.quality[self._order])[..., None] * sees
        gates, alone = m / (1 + self._overlaps.T @ m), self.alone(present)
        return lambda inputs: alone(inputs) * gates

    def _apart(self, gates: Sequence[np.ndarray]) -> Run:
        weighers = [stack.weigher(gates, apart=True) for stack in self._stacks]
        bias = sum(g[..., None] * offsets for g, offsets in zip(gates, self._offsets, strict=False))
        if len(weighers) == 1:
            return lambda inputs: weighers[0](inputs) + bias
        return lambda inputs: side_by_side([weigh(inputs) for weigh in weighers]) + bias

    def _confined(self, added: np.ndarray, present: np.ndarray, alone: bool = False) -> np.ndarray:
        for confinement in self._confinements:
            added = confinement.apply(added, present, alone)
        return added


def _zeroed(x: np.ndarray, kept: np.ndarray) -> np.ndarray:
    if type(x) is np.ndarray:  # five times as fast
        return (x.view(np.int32) & -kept.astype(np.int32)).view(np.float32)
    return np.where(kept, x, np.float32(0))
