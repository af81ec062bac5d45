"""One signal's calibration: a curve that all classes share, and a scale and offset for each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.calibrate import Form
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.mixed import MixedModel
from edgefuse.fitting.multi_label.cells import Cells, fit_lines
from edgefuse.fitting.multi_label.prior import Prior
from edgefuse.fusion.maps import SignalMap

_LEAST_ZERO, _MOST_ZERO = 1e-7, 0.1  # the first is about the step of a float32 below 1
_KNOTS = (0.2, 0.5, 0.8)  # quantiles, with positives and negatives weighing the same
_TAIL, _FENCE = 0.05, 1.5  # a share of the cells; then how many spans of the rest make an outlier
_LOGIT_RANGE = 8.0
_MOST_SPREAD = 12.0  # logits that vary more than this are not taken at their word
_LEAST_RISE = 0.05  # of the straight line's, so that a curve never ties two outputs
# Prior standard deviations, in log-odds. Slopes are for one standard deviation of the output.
_BELIEF_SLOPE, _SCORE_SLOPE, _BEND, _JUMP, _LEVEL, _PRIOR_INSIDE = 0.7, 3.0, 0.3, 1.5, 3.0, 0.5
_CLASS_SPREAD = (0.25, 0.03)  # of a class's own offset and scale


class Calibration(NamedTuple):
    """A signal's evidence alone is `scale * map.features(output) + offset`, each (classes,).

    `evidence` is its value on the cells, (classes, cells).
    """

    map: SignalMap
    scale: np.ndarray
    offset: np.ndarray
    evidence: np.ndarray


def form_of(signal: UnfittedSignal) -> Form:
    """Nothing is left to choose: the priors keep a curve straight until the rows bend it."""
    wanted, traits = signal.spec.calibrator, signal.spec.traits
    if traits.is_learnt:
        return Form("curves" if traits.is_value else "table")
    if wanted == "none":
        return Form("none")
    if wanted in ("auto", "isotonic") and not traits.is_memory:
        return Form("isotonic", signal.map.zero)
    return Form("temperature" if wanted == "temperature" else "platt", signal.map.zero)


def with_zero(signal: UnfittedSignal, x: np.ndarray | None) -> UnfittedSignal:
    """Put an exact 0 just under the lowest real outputs: a detector gives it below its cut."""
    if x is None or not signal.map.odds or signal.spec.calibrator == "none":
        return signal
    above, zero = x[x > 0], _LEAST_ZERO
    if len(above) and np.count_nonzero(x == 0) > 0.01 * len(above):
        zero = float(np.clip(np.quantile(above, 0.01) / 2, _LEAST_ZERO, _MOST_ZERO))
    return replace(signal, map=replace(signal.map, zero=zero))


def at_face_value(signal: UnfittedSignal, x: np.ndarray, prior: Prior) -> Calibration:
    """Take the features `x` (classes, cells) at their word."""
    scale, offset = signal.face_value(prior.log_odds[:, 0])
    scales = np.float32(scale) * signal.knows
    return Calibration(signal.map, scales, offset, scales[:, None] * x + offset[:, None])


def calibrate(signal: UnfittedSignal, x: np.ndarray, cells: Cells, prior: Prior) -> Calibration:
    """Fit the features `x` (classes, cells). Cells where the signal is missing must weigh 0."""
    if not cells.weights.any():
        nothing = np.zeros(len(x), np.float32)
        return Calibration(signal.map, nothing, nothing, np.zeros_like(x))
    curve, offset = _shared_curve(signal, _Spline.of(signal, x, cells), x, cells, prior)
    bent = np.interp(x, *curve).astype(np.float32)
    spread = () if form_of(signal).name == "temperature" else _CLASS_SPREAD
    scale, shift = fit_lines(cells, prior.log_odds + offset[:, None], bent, spread)
    scale, offset = scale * signal.knows, (offset + shift) * signal.knows
    evidence = scale[:, None] * bent + offset[:, None]
    return Calibration(replace(signal.map, curve=curve), scale, offset, evidence)


@dataclass
class _Spline:
    """A linear spline's knots, with the centre and spread that standardise its input."""

    knots: np.ndarray
    centre: float
    spread: float
    is_belief: bool  # its input is meant as log-odds

    @classmethod
    def of(cls, signal: UnfittedSignal, x: np.ndarray, cells: Cells) -> _Spline:
        given, zero = cells.weights > 0, signal.map.zero
        values, labels = x[given].astype(float), (cells.labels[given] > 0.5).astype(int)
        weights = cells.weights[given] / np.bincount(labels, cells.weights[given])[labels]
        order = np.argsort(values)
        ranks = np.cumsum(weights[order]) / weights.sum()
        low, *inner, high = values[order[np.searchsorted(ranks, (_TAIL, *_KNOTS, 1 - _TAIL))]]
        if fence := _FENCE * (high - low):  # one reading of -9999 must not set the scale
            values = values.clip(low - fence, high + fence)
        centre = float(np.average(values, weights=weights))
        spread = float(np.average((values - centre) ** 2, weights=weights) ** 0.5)
        is_belief = (signal.spec.traits.is_log_odds or zero is not None) and spread < _MOST_SPREAD
        knots = [values.min(), values.max()]
        if zero is not None:  # 0, the lowest real output, and 1
            knots = [np.log((p + zero) / (1 - p + zero)) for p in (0, 2 * zero, 1)]
        elif is_belief:
            knots = [min(knots[0], -_LOGIT_RANGE), max(knots[1], _LOGIT_RANGE)]
        if form_of(signal).name == "isotonic":
            knots += inner
        spread = max(spread, 1.0) if is_belief else spread or 1.0
        distinct = np.unique(np.array(knots, np.float32))
        is_apart = np.diff(distinct, prepend=-np.inf) > 1e-3 * spread
        return cls(distinct[is_apart], centre, spread, is_belief)

    def ramps(self, x: np.ndarray) -> np.ndarray:
        """Return how far `x` has climbed each segment beyond the centre, in spreads: (..., n)."""
        low, high = self.knots[:-1], self.knots[1:]
        climbed = x[..., None].clip(low, high) - np.float32(self.centre).clip(low, high)
        return climbed / np.float32(self.spread)


def _shared_curve(
    signal: UnfittedSignal, spline: _Spline, x: np.ndarray, cells: Cells, prior: Prior
) -> tuple[np.ndarray, np.ndarray]:
    """Return the curve (2, knots), and the offsets (classes,) that take the prior out of it."""
    ramps, mean_prior = spline.ramps(x), float(prior.log_odds[signal.knows].mean())
    declared, is_belief = signal.log_trained_prior, spline.is_belief
    inside = np.zeros(len(x), np.float32) if declared is None else declared
    holds_prior = is_belief and declared is None and not signal.spec.traits.is_memory
    # The fit starts from the output at its word, and a score from saying nothing.
    slope = min(spline.spread, 4.0) * is_belief
    level = slope * spline.centre / spline.spread - mean_prior * holds_prior
    bends = np.full(ramps.shape[2], _BEND if form_of(signal).name == "isotonic" else 1e-3)
    if (signal.map.zero or 0) > _LEAST_ZERO:  # an exact 0 may stand well apart from the cut
        bends[0] = _JUMP * spline.spread / (spline.knots[1] - spline.knots[0])
    # How much of the prior an output holds is fitted against other folds' rows: a class's own
    # rate would seem to predict its labels perfectly.
    others = (ramps.sum(axis=-1), np.ones_like(x), prior.out_of_fold - np.float32(mean_prior))
    inputs = np.concatenate((np.stack(others, axis=-1), ramps), axis=-1)
    usual = np.r_[slope, level, -float(holds_prior), 0 * bends]
    leeway = np.r_[_BELIEF_SLOPE if is_belief else _SCORE_SLOPE, _LEVEL, _PRIOR_INSIDE, bends]
    base = prior.out_of_fold - inside[:, None]
    model = MixedModel(cells.labels, cells.weights, base, inputs, inputs[..., :0], usual, leeway)
    slope, level, by_prior, *bent = model.fit(np.zeros(0)).shared
    sign = np.sign(slope)
    slopes = sign * np.maximum(sign * (slope + np.array(bent)), _LEAST_RISE * abs(slope))
    curve = np.array([spline.knots, spline.ramps(spline.knots) @ slopes], np.float32)
    offset = level + by_prior * (prior.log_odds[:, 0] - mean_prior) - inside
    return curve, offset.astype(np.float32)
