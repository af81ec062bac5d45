"""One signal's calibration: a line or a monotone curve that all classes share, and offsets."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.regression import (
    MOST_MATRIX_CLASSES,
    Regression,
    constant_inputs,
    cross_validate,
)
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.rows import Rows, rows_within
from edgefuse.fitting.selection import choose, is_better
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.softmax import log_softmax

_CHOICE_VALUES = 30_000  # rows are thinned to about this many numbers for making a choice
_CHOICE_CELLS = 2_000_000  # the same with several labels, most of whose cells say little
_FEWEST_ROWS_FOR_A_CURVE = 50
_ZEROS = (0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-6, 1e-12)  # what a probability of 0 may stand for
_ZERO_RANGE = (1e-7, 0.1)  # the same with several labels, from a float32's step below 1
_KNOTS = np.linspace(0, 1, 9).clip(0.03, 0.97)  # quantiles
_MOST_SORTED = 100_000  # numbers, to find those quantiles
_FENCE = 3.0  # how many spans of the inner knots make an outlier, such as a reading of -9999
_LEAST_RISE = 0.05  # of the line's, so that a curve never ties two outputs
# The most log-odds between two knots that the curve of one raw score starts at.
_TAIL_RISE = 0.3
_INNER_RISE = 4.0
# Ridge penalties, each 1 over a variance in log-odds.
_STIFFNESSES = (300.0, 10.0, 1.0, 0.1)  # on a curve's rise between two knots
_USUAL_STIFFNESS = 1.0
_LINE_PENALTY = 1e-4  # on a line's rise over all outputs
_PRIOR_PENALTY = 1.0  # on how much of the prior an output holds
_LEVEL_PENALTY = 0.04
OFFSET_PENALTY = 6.0  # on each class's offset
_PAIR_OFFSET_PENALTY = 0.1  # the same with two classes, where it is Platt's intercept
_OFFSET_SPREAD = np.array([0.25])  # how far several labels' offsets usually differ
_UNKNOWN_CLASS = -1e4  # log-odds, for a class that the signal knows nothing about


class Calibration(NamedTuple):
    """A signal's evidence alone is `scale * map.features(output) + offset`."""

    map: SignalMap
    scale: float
    offset: np.ndarray


@dataclass
class Form:
    """What was chosen for a signal, once for all folds.

    Attributes
    ----------
    map : with the chosen value of a zero, and without the curve
    fold_priors : (folds, classes), the log prior without each fold's rows; for several labels
    offset_penalty : the ridge penalty on each class's offset
    knots : a line's two ends, or a curve's knots; fewer if the output never varies
    rises : (knots - 1,), the rise of each segment that the fit starts from and is shrunk towards
    stiffness : the ridge penalty on those rises; None for a line
    """

    signal: UnfittedSignal
    map: SignalMap
    fold_priors: np.ndarray
    offset_penalty: float
    knots: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rises: np.ndarray = field(default_factory=lambda: np.zeros(1, np.float32))
    stiffness: float | None = None

    @property
    def has_offsets(self) -> bool:
        """Whether each class gets an offset of its own."""
        signal = self.signal
        traits = signal.spec.traits
        if signal.knows.sum() > MOST_MATRIX_CLASSES and not signal.multi_label:
            return False
        if traits.has_gallery or traits.is_memory:
            return signal.spec.calibrator == "platt"
        return signal.spec.calibrator != "temperature"

    def calibrate(self, rows: Rows, log_prior: np.ndarray) -> Calibration:
        """Fit the signal, holding the log prior as a fixed offset."""
        if self.signal.spec.traits.is_learnt or self.signal.spec.calibrator == "none":
            return Calibration(self.map, *self.signal.face_value(log_prior))
        rows = _usable(self.signal, rows)
        if len(self.knots) < 2 or not len(rows):
            return Calibration(self.map, 0.0, np.zeros_like(log_prior))
        return _Fit(self, rows, log_prior).calibration()

    def held_out_losses(self, rows: Rows, log_prior: np.ndarray) -> np.ndarray:
        """Return the cross-validated losses (rows,) on rows that the signal can use."""
        return cross_validate(_Fit(self, rows, log_prior).regression, self.offset_penalty, rows)


def choose_form(
    signal: UnfittedSignal, rows: Rows, log_prior: np.ndarray, fold_priors: np.ndarray
) -> Form:
    """Settle what the config leaves open: what a zero stands for, and a line or a curve."""
    wanted = signal.spec.calibrator
    traits = signal.spec.traits
    offset_penalty = _PAIR_OFFSET_PENALTY if signal.knows.sum() == 2 else OFFSET_PENALTY
    form = Form(signal, signal.map, fold_priors, offset_penalty)
    rows = _usable(signal, rows)
    if traits.is_learnt or wanted == "none" or len(rows) < 2:
        return form
    n_values = _CHOICE_CELLS if signal.multi_label else _CHOICE_VALUES
    rows = rows.thinned(rows_within(n_values, len(log_prior), least=1000))
    form = _as_line(form, rows)
    if len(form.knots) < 2:
        return form
    if signal.map.zero is not None:
        form = _choose_zero(form, rows, log_prior)
    has_rows = signal.multi_label or len(rows) >= _FEWEST_ROWS_FOR_A_CURVE
    if wanted == "isotonic" or (wanted == "auto" and has_rows and not traits.is_memory):
        form = _choose_curve(form, rows, log_prior)
    if signal.multi_label and form.has_offsets:
        regression = _Fit(form, rows, log_prior).regression
        form = replace(form, offset_penalty=regression.likeliest_penalties(_OFFSET_SPREAD).item())
    return form


def _choose_curve(line: Form, rows: Rows, log_prior: np.ndarray) -> Form:
    signal = line.signal
    curve = _as_curve(line, line.calibrate(rows, log_prior).scale, rows)
    if len(curve.knots) < 2:
        return line
    if (
        signal.multi_label
    ):  # all the classes' rows fit it together, so it is seldom worse than a line
        return curve
    # One raw score always gets a curve: its log-odds are seldom straight, and a line would run on
    # to certainty once a sensor drifts past anything that was seen.
    if signal.spec.calibrator == "auto" and signal.map.width > 1:
        # Cross-validation is slow, so the curve must first pass on Akaike's estimate of it.
        estimates = [
            _Fit(form, rows, log_prior).losses() + len(form.knots) / rows.weights.sum()
            for form in (line, curve)
        ]
        if not choose(estimates, rows):
            return line
        losses = [form.held_out_losses(rows, log_prior) for form in (line, curve)]
        return (line, curve)[choose(losses, rows)]
    curves = [replace(curve, stiffness=stiffness) for stiffness in _STIFFNESSES]
    return curves[choose([form.held_out_losses(rows, log_prior) for form in curves], rows)]


class _Fit:
    """The regression that calibrates a form on rows that the signal can use.

    Its patterns are the prior that the output holds, the output's level, and then a ramp from 0 to
    1 for each segment between two knots. A line is a single segment.
    """

    def __init__(self, form: Form, rows: Rows, log_prior: np.ndarray) -> None:
        self._form = form
        self._rows = rows
        signal = form.signal
        knots = form.knots[:, None, None]
        features = _features(form, rows)
        base = np.where(signal.knows, log_prior, np.float32(_UNKNOWN_CLASS))
        loss = LogLoss.of(rows, base if signal.multi_label else log_softmax(base), features)
        ramps = ((loss.pick(features) - knots[:-1]) / np.diff(knots, axis=0)).clip(0, 1)

        # A belief's level is given. Any other output's must be fitted, from its middle.
        traits = signal.spec.traits
        has_level = signal.multi_label or not (traits.holds_prior or traits.is_memory)
        self._level = (signal.has_column & has_level).astype(np.float32)
        balance = _balanced(loss) * self._level[:, None]
        self._centres = np.tensordot(ramps, balance) / (balance.sum() or 1)
        ramps = (ramps - self._centres[:, None, None]) * signal.has_column[:, None]

        # Unless it is declared, the prior inside a belief starts as that of the rows.
        is_fitted = signal.holds_prior and signal.log_trained_prior is None
        seen = signal.knows & (loss.seen | signal.multi_label)
        mean = log_prior[seen].mean()
        self._inside = (log_prior - mean) * seen * is_fitted
        self._declared = 0 if signal.log_trained_prior is None else signal.log_trained_prior
        base = base[:, None]
        inside = self._inside[:, None]
        if signal.multi_label:  # a rare class's own rate would seem to predict its labels
            base = loss.pick(form.fold_priors[rows.fold])
            inside = (base - mean) * is_fitted
        base = base - inside - np.reshape(self._declared, (-1, 1))

        self._sign = -1 if form.rises.sum() < 0 else 1
        others = np.broadcast_arrays(inside, self._level[:, None], ramps[0])[:2]
        self.regression = Regression(
            loss,
            base + np.tensordot(form.rises, ramps, 1),
            np.array([*others, *self._sign * ramps], np.float32),
            constant_inputs(loss, form.has_offsets),
            np.r_[_PRIOR_PENALTY, _LEVEL_PENALTY, [form.stiffness or _LINE_PENALTY] * len(ramps)],
        )
        if form.stiffness:
            self.regression.least = np.r_[-np.inf, -np.inf, (_LEAST_RISE - 1) * abs(form.rises)]

    def losses(self) -> np.ndarray:
        """Return the loss of each row that it is fitted on, (rows,)."""
        fitted = self.regression.fit(self._form.offset_penalty)
        return fitted.loss.by_row(fitted.scores(), self._rows)

    def calibration(self) -> Calibration:
        form = self._form
        fitted = self.regression.fit(form.offset_penalty)
        prior_kept, level = fitted.amounts[:2]
        rises = form.rises + self._sign * fitted.amounts[2:]
        offset = (prior_kept - 1) * self._inside - self._declared + fitted.weights.sum(axis=1)
        offset += self._level * (level - rises @ self._centres)
        if form.stiffness is None:
            scale = float(rises[0] / np.ptp(form.knots))
            offset -= scale * form.knots[0] * self._level
            return Calibration(form.map, scale, offset)
        curve = np.array([form.knots, np.r_[0.0, rises.cumsum()]], np.float32)
        return Calibration(replace(form.map, curve=curve), 1.0, offset)


def _usable(signal: UnfittedSignal, rows: Rows) -> Rows:
    """Return the rows that have the signal, with only the labels that it knows about."""
    present = rows.outputs.present[:, signal.index]
    if not signal.multi_label:
        return rows.take(present & signal.knows[rows.labels])
    rows = replace(rows, labels=np.where(signal.knows, rows.labels, np.nan))
    return rows.take(present & rows.has_label)


def _features(form: Form, rows: Rows) -> np.ndarray:
    x = rows.outputs.values[form.signal.index]
    assert x is not None
    return form.map.features(x)


def _balanced(loss: LogLoss) -> np.ndarray:
    """Return weights (classes, n) that sum to 1 where a class is true, and to 1 where it is not."""
    true = loss.weights * loss.targets.round()
    false = loss.weights - true
    return true / (true.sum() or 1) + false / (false.sum() or 1)


def _knots(form: Form, rows: Rows) -> np.ndarray:
    """Return the lowest feature, `_KNOTS` and the highest, with true and false classes alike."""
    has_column = form.signal.has_column
    x = _features(form, rows)[:, has_column]
    is_true = rows.is_true(len(has_column))[:, has_column]
    parts = [
        part[:: 1 + len(part) // _MOST_SORTED] for part in (x[is_true], x[~is_true]) if len(part)
    ]
    pool = np.concatenate([np.quantile(part, np.linspace(0, 1, 101)) for part in parts])
    knots = np.quantile(pool, [0, *_KNOTS, 1])
    fence = _FENCE * (knots[-2] - knots[1])
    if fence and form.map.zero is None:
        knots = knots.clip(knots[1] - fence, knots[-2] + fence)
    return knots.astype(np.float32)


def _as_line(form: Form, rows: Rows) -> Form:
    return replace(form, knots=np.unique(_knots(form, rows)[[0, -1]]))


def _as_curve(line: Form, slope: float, rows: Rows) -> Form:
    """Return a monotone linear spline, a smooth kind of isotonic regression, along the line."""
    signal = line.signal
    if signal.holds_prior and not signal.multi_label:
        # A softmax ignores a shift of all its inputs, so it is log-probabilities that are bent.
        line = replace(line, map=replace(line.map, sharpness=slope))
        slope = 1.0
    quantiles = _knots(line, rows)
    if line.map.sharpness:  # sure rows crowd at 0, where the curve could leap on a rounding error
        quantiles = quantiles.round(1)
    knots = np.unique(quantiles)
    rises = slope * np.diff(knots)
    if signal.map.width == 1:  # few rows lie in the tails, so those must earn any further rise
        in_tail = (knots[1:] <= quantiles[1]) | (knots[:-1] >= quantiles[-2])
        most = np.where(in_tail, _TAIL_RISE, _INNER_RISE)
        rises = rises.clip(-most, most)
    return replace(line, knots=knots, rises=rises.astype(np.float32), stiffness=_USUAL_STIFFNESS)


def _choose_zero(line: Form, rows: Rows, log_prior: np.ndarray) -> Form:
    """Choose what a probability of 0 stands for.

    Unless rows with zeros show otherwise, it is worth the same in every signal once calibrated: a
    little more than so many rows could show. So opposite certainties cancel.
    """

    def with_zero(zero: float) -> Form:
        return _as_line(replace(line, map=replace(line.map, zero=zero)), rows)

    x = rows.outputs.values[line.signal.index]
    assert x is not None
    if line.signal.multi_label:  # a detector gives 0 below its cut, so it goes just under the rest
        cut = np.quantile(x[x > 0], 0.01) / 2 if np.mean(x == 0) > 0.01 else 0
        return with_zero(float(np.clip(cut, *_ZERO_RANGE)))
    usual = with_zero(_ZEROS[3])
    worth = np.log(10 * len(rows) * len(log_prior))
    for _ in range(2):  # the scale depends a little on the zero
        scale = max(usual.calibrate(rows, log_prior).scale, 1e-3)
        usual = with_zero(float(np.exp(-worth / scale).clip(_ZEROS[-1], _ZEROS[0])))
    if x.all():
        return usual
    tried = [(form, form.held_out_losses(rows, log_prior)) for form in map(with_zero, _ZEROS)]
    best, best_losses = min(tried, key=lambda pair: pair[1] @ rows.weights)
    return best if is_better(best_losses, usual.held_out_losses(rows, log_prior), rows) else usual
