"""One signal's calibration: which form to use, and its parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edgefuse.fitting.categories import Smoothing
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.loss import LogLoss, by_class, clearly_better, row_losses
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import Rows, rows_within
from edgefuse.fitting.scaling import class_basis, fit_scaling
from edgefuse.fitting.values import counts_of
from edgefuse.fusion.arrays import FEW_CLASSES
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.screen import LARGEST
from edgefuse.fusion.softmax import log_softmax

_CHOICE_VALUES = 100_000  # rows are thinned to about this many numbers for making a choice
_ZEROS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12)
_LARGEST_ZERO, _CLEAR_GAIN = 0.03, 3.0  # the second is of total log loss
_STIFFNESSES = (300.0, 10.0, 1.0, 0.1)
_CURVE_POINTS = 9
_TAIL, _TAIL_RISE, _MOST_RISE = 0.03, 0.3, 4.0  # a share of the rows; log-odds between two knots
_LEAST_RISE = 0.05  # of the straight line's, so that a curve never ties two outputs
_LEAST_CURVE_GAIN = 0.03  # a curve on logits costs the runtime its single matrix product


@dataclass(frozen=True)
class Form:
    """What was chosen for a signal. It is kept for every fold."""

    name: Literal["none", "temperature", "platt", "isotonic", "table", "curves"]
    zero: float | None = None
    stiffness: float = _STIFFNESSES[1]
    smoothing: Smoothing | None = None

    def __str__(self) -> str:
        words = {"platt": "Platt", "isotonic": "smoothed isotonic", "table": "shrunk table"}
        words["curves"] = "a smooth curve for each class"
        return words.get(self.name, self.name) + (f", zero as {self.zero:.0e}" if self.zero else "")


@dataclass
class Calibration:
    """A signal's evidence alone is `scale * map.features(output) + offset`."""

    map: SignalMap
    scale: float
    offset: np.ndarray
    loss: float = 0.0


def choose_form(signal: UnfittedSignal, rows: Rows, log_prior: np.ndarray) -> Form:
    """Settle what the config leaves open, by cross-validation where forms differ in size."""
    wanted, x = signal.spec.calibrator, rows.outputs.values[signal.index]
    traits = signal.spec.traits
    if traits.is_learnt:
        smoothing = counts_of(signal, rows).choose(log_prior)
        return Form("curves" if traits.is_value else "table", smoothing=smoothing)
    if wanted == "none":
        return Form("none")
    is_plain = wanted == "temperature" or traits.has_gallery or traits.is_memory
    form = Form("temperature" if is_plain and wanted != "platt" else "platt")
    if x is None or (wanted == "temperature" and signal.map.zero is None):
        return form
    rows = rows.take(rows.outputs.present[:, signal.index] & signal.knows[rows.labels])
    if not len(rows):
        return form
    rows = rows.thinned(rows_within(_CHOICE_VALUES, len(log_prior), least=1000))
    if signal.map.zero is not None:
        form = _choose_zero(signal, form, rows, log_prior)
    if wanted == "isotonic" or (wanted == "auto" and not traits.is_memory and len(rows) >= 50):
        return _choose_curve(signal, form, rows, log_prior)
    return form


def calibrate(signal: UnfittedSignal, form: Form, rows: Rows, log_prior: np.ndarray) -> Calibration:
    """Fit one signal, holding the log prior as a fixed offset."""
    x, nothing = rows.outputs.values[signal.index], np.zeros(len(log_prior), np.float32)
    if form.smoothing is not None:
        return Calibration(counts_of(signal, rows).map(form.smoothing), 1.0, nothing)
    if form.name == "none":
        return Calibration(signal.map, *signal.face_value(log_prior))
    signal_map = replace(signal.map, zero=form.zero or signal.map.zero)
    usable = rows.outputs.present[:, signal.index] & signal.knows[rows.labels]
    if x is None or not usable.any():
        return Calibration(signal_map, 0.0, nothing)
    x, known = x if usable.all() else x[usable], np.flatnonzero(signal.knows)
    labels = np.searchsorted(known, rows.labels[usable])
    log_loss = LogLoss.of(labels, rows.weights[usable], log_softmax(log_prior[known]))
    fitted = _fit_line(signal, form, signal_map, x, log_loss)
    if form.name == "isotonic" and fitted.scale:
        fitted = _fit_curve(signal, form, fitted, x, log_loss)
    nothing[known] = fitted.offset
    return replace(fitted, offset=nothing)


def _features(signal: UnfittedSignal, signal_map: SignalMap, x: np.ndarray) -> np.ndarray:
    """Return features (known classes, rows)."""
    whole = np.array_equal(signal_map.take, np.arange(signal_map.n_columns))  # type: ignore[arg-type]
    features = (replace(signal_map, take=None) if whole else signal_map).features(x)
    return by_class(features if signal.knows.all() else features[:, signal.knows])


def _fit_line(
    signal: UnfittedSignal, form: Form, signal_map: SignalMap, x: np.ndarray, log_loss: LogLoss
) -> Calibration:
    features, seen = _features(signal, signal_map, x), log_loss.seen
    shift, offset, bases = 0 * log_loss.log_prior, 0 * log_loss.log_prior, []
    if signal.log_trained_prior is not None:
        shift = signal.log_trained_prior[signal.knows]
    elif signal.spec.traits.holds_prior:
        # The prior inside the output starts as that of the rows, and is fitted from there.
        inside = np.where(seen, log_loss.log_prior - log_loss.log_prior[seen].mean(), 0)
        offset, bases = -inside, [inside[:, None]]
    elif not signal.spec.traits.is_memory:
        # A raw value's level says nothing, except against a column that the signal lacks.
        speaks = seen | True if signal_map.take is None else (signal_map.take >= 0)[signal.knows]
        shift = (speaks * features[speaks].mean(dtype=np.float64)).astype(np.float32)
        bases = [] if speaks.all() else [5.0 * ~speaks[:, None]]
    if form.name != "temperature" and len(seen) <= FEW_CLASSES:
        bases.append(class_basis(seen))
    if shift.any():
        features = features - shift[:, None]
    if not np.abs(features[:, :: max(1, features.shape[1] // 50)]).max() < LARGEST**0.5:
        features = np.clip(features, -(LARGEST**0.5), LARGEST**0.5)
    scale, bias, loss = fit_scaling(features, log_loss, log_loss.log_prior + offset, bases)
    return Calibration(signal_map, scale, offset + bias - scale * shift, loss)


def _fit_curve(
    signal: UnfittedSignal, form: Form, line: Calibration, x: np.ndarray, log_loss: LogLoss
) -> Calibration:
    """Bend the line into a monotone linear spline, a smooth kind of isotonic regression."""
    signal_map, slope = line.map, line.scale
    if signal.spec.traits.holds_prior:  # softmax is shift-invariant, so bend log-probabilities
        signal_map, slope = replace(signal_map, sharpness=slope), 1.0
    columns = replace(signal_map, take=None).features(x)
    at_label = _features(signal, signal_map, x)[log_loss.labels, np.arange(len(x))]
    # Knots follow the usual values and each class's own, however few its rows or many the classes.
    parts = (
        [columns, at_label]
        if columns.shape[1] > 1
        else [columns[log_loss.labels == k] for k in np.unique(log_loss.labels)]
    )
    pool = np.concatenate([np.quantile(part, np.linspace(0, 1, 101)) for part in parts])
    inner = np.quantile(pool, np.linspace(0, 1, _CURVE_POINTS).clip(_TAIL, 1 - _TAIL)).astype(
        np.float32
    )
    knots = np.unique(np.r_[pool.min(), inner, pool.max()].astype(np.float32))
    if len(knots) < 2:
        return line
    straight = np.minimum(abs(slope) * np.diff(knots.astype(np.float64)), 1e3).astype(np.float32)
    if columns.shape[1] == 1:  # few rows lie in the tails, so those must earn any further rise
        in_tail = (knots[1:] <= inner[0]) | (knots[:-1] >= inner[-1])
        straight = np.minimum(straight, np.where(in_tail, _TAIL_RISE, _MOST_RISE), dtype=np.float32)
    sign = np.float32(np.sign(slope))

    def curved(rises: np.ndarray) -> SignalMap:
        heights = sign * np.append(0, np.cumsum(rises))
        return replace(signal_map, curve=np.array([knots, heights], np.float32))

    patterns = np.array([_features(signal, curved(unit), x) for unit in np.eye(len(straight))])
    base = np.tensordot(straight, patterns, 1)
    as_line = line.scale * _features(signal, line.map, x) + line.offset[:, None]
    offset = np.median(as_line - base - (as_line - base).mean(axis=0), axis=1)
    base += (log_loss.log_prior + offset).astype(np.float32)[:, None]
    regression = Regression(log_loss, base, patterns)
    is_pair = len(base) == 2 or signal.stranger is not None
    loss = regression.fit(0.01 if is_pair else 6.0, form.stiffness, (_LEAST_RISE - 1) * straight)
    offset = offset + regression.weights[:, 0]
    return Calibration(curved(straight + regression.amounts), 1.0, offset, loss)


def _choose_zero(signal: UnfittedSignal, line: Form, rows: Rows, log_prior: np.ndarray) -> Form:
    """Choose what a probability of 0 stands for.

    Unless the rows clearly say otherwise, it is worth the same in every signal once calibrated:
    a little more than so many rows could show. So opposite certainties cancel.
    """
    fits = {zero: calibrate(signal, replace(line, zero=zero), rows, log_prior) for zero in _ZEROS}
    best = min(fits, key=lambda zero: fits[zero].loss)
    fitted, log_odds = fits[best], np.log(10 * len(rows) * len(log_prior))
    for _ in range(2):  # the scale depends a little on the zero
        zero = float(np.exp(-log_odds / max(fitted.scale, 1e-3)).clip(_ZEROS[-1], _LARGEST_ZERO))
        fitted = calibrate(signal, replace(line, zero=zero), rows, log_prior)
    return replace(line, zero=best if fits[best].loss < fitted.loss - _CLEAR_GAIN else zero)


def _choose_curve(signal: UnfittedSignal, line: Form, rows: Rows, log_prior: np.ndarray) -> Form:
    curves = [replace(line, name="isotonic", stiffness=stiffness) for stiffness in _STIFFNESSES]
    # One raw value always gets a curve: its log-odds are seldom straight, and a line would run on
    # to certainty once a sensor drifts past anything that was seen.
    is_forced = signal.spec.calibrator == "isotonic" or (
        signal.map.width == 1 and not signal.spec.traits.holds_prior
    )
    if len(rows) < 10:
        return curves[1]
    if not is_forced:
        straight, bent = (calibrate(signal, f, rows, log_prior).loss for f in (line, curves[-1]))
        if bent > (1 - _LEAST_CURVE_GAIN) * straight - 2:
            return line

    def held_out(form: Form) -> np.ndarray:
        losses = np.empty(len(rows))
        for own, rest in rows.splits:
            fitted = calibrate(signal, form, rows.take(rest), log_prior)
            x = rows.outputs.values[signal.index]
            assert x is not None
            scores = fitted.scale * fitted.map.features(x[own]) + fitted.offset + log_prior
            losses[own] = row_losses(np.where(signal.knows, scores, -np.inf), rows.labels[own])
        return losses

    losses = {form: held_out(form) for form in curves}
    totals = {form: found @ rows.weights for form, found in losses.items()}
    least = min(curves, key=totals.__getitem__)
    # The stiffest that is not clearly worse: a rare class's few rows can reward any wiggle.
    best = next(
        form
        for form in curves
        if totals[form] < totals[least] + 2
        or not clearly_better(losses[least], losses[form], replace(rows, cluster=None), 0)
    )
    if is_forced:
        return best
    return best if clearly_better(losses[best], held_out(line), rows, _LEAST_CURVE_GAIN) else line
