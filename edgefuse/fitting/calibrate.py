"""One signal's calibration: which form to use, and its parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from edgefuse.fitting.face_value import Signal
from edgefuse.fitting.loss import Targets, by_class, clearly_better, row_losses
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.scaling import class_moves, fit_scaling
from edgefuse.fitting.tables import Counts, Smoothing
from edgefuse.fusion.fuser import LARGEST
from edgefuse.fusion.maps import SignalMap, log_softmax
from edgefuse.fusion.softmax import FEW_CLASSES

_CHOICE_VALUES = 100_000  # rows are thinned to about this many numbers for making a choice
_ZEROS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6, 1e-8, 1e-12)
_STIFFNESSES = (300.0, 10.0, 1.0, 0.1)
_CURVE_POINTS = 9
_TAIL, _TAIL_RISE, _MOST_RISE = 0.03, 0.3, 4.0  # a share of the rows; log-odds between two knots
_LEAST_RISE = 0.05  # of the straight line's, so that a curve never ties two outputs
_LEAST_CURVE_GAIN = 0.03  # a curve on logits costs the runtime its single matrix product


@dataclass(frozen=True)
class Form:
    """What was chosen for a signal. It is kept for every fold."""

    name: Literal["none", "temperature", "platt", "isotonic", "table"]
    zero: float | None = None
    stiffness: float = _STIFFNESSES[1]
    smoothing: Smoothing | None = None

    def __str__(self) -> str:
        words = {"platt": "Platt", "isotonic": "smoothed isotonic", "table": "shrunk table"}
        return words.get(self.name, self.name) + (f", zero as {self.zero:.0e}" if self.zero else "")


@dataclass
class Calibration:
    """A signal's evidence alone is `scale * map.features(output) + offset`."""

    map: SignalMap
    scale: float
    offset: np.ndarray
    loss: float = 0.0


def choose_form(signal: Signal, s: int, rows: Rows, log_prior: np.ndarray) -> Form:
    """Settle what the config leaves open, by cross-validation where forms differ in size."""
    wanted, x = signal.spec.calibrator, rows.outputs.values[s]
    if signal.spec.kind == "category":
        keys = np.full(len(rows), "") if x is None else x
        counts = Counts(keys, rows, len(log_prior), signal.spec.period)
        return Form("table", smoothing=counts.choose(log_prior))
    if wanted == "none":
        return Form("none")
    is_plain = wanted == "temperature" or signal.spec.kind in ("embedding", "history")
    form = Form("temperature" if is_plain and wanted != "platt" else "platt")
    if x is None or (wanted == "temperature" and signal.spec.kind != "probabilities"):
        return form
    rows = rows.take(np.flatnonzero(rows.outputs.present[:, s] & signal.knows[rows.labels]))
    if not len(rows):
        return form
    rows = rows.thinned(max(1000, _CHOICE_VALUES // len(log_prior)))
    if signal.spec.kind == "probabilities":
        tried = (replace(form, zero=zero) for zero in _ZEROS)
        form = min(tried, key=lambda f: calibrate(signal, s, f, rows, log_prior).loss)
    may_bend = wanted == "auto" and signal.spec.kind != "history" and len(rows) >= 50
    return (
        _choose_curve(signal, s, form, rows, log_prior)
        if may_bend or wanted == "isotonic"
        else form
    )


def calibrate(signal: Signal, s: int, form: Form, rows: Rows, log_prior: np.ndarray) -> Calibration:
    """Fit the signal with index `s`, holding the log prior as a fixed offset."""
    x, nothing = rows.outputs.values[s], np.zeros(len(log_prior), np.float32)
    if form.smoothing is not None:
        keys = np.full(len(rows), "") if x is None else x
        counts = Counts(keys, rows, len(log_prior), signal.spec.period)
        return Calibration(counts.map(form.smoothing), 1.0, nothing)
    if form.name == "none":
        return Calibration(signal.map, *signal.face_value(log_prior))
    signal_map = replace(signal.map, zero=form.zero or signal.map.zero)
    usable = rows.outputs.present[:, s] & signal.knows[rows.labels]
    if x is None or not usable.any():
        return Calibration(signal_map, 0.0, nothing)
    if not usable.all():
        x, rows = x[usable], rows.take(np.flatnonzero(usable))
    known = np.flatnonzero(signal.knows)
    targets = Targets.of(rows, log_softmax(log_prior[known]))
    targets.labels = np.searchsorted(known, rows.labels)
    fitted = _fit_line(signal, form, signal_map, x, targets)
    if form.name == "isotonic" and fitted.scale:
        fitted = _fit_curve(signal, form, fitted, x, targets)
    nothing[known] = fitted.offset
    return replace(fitted, offset=nothing)


def _features(signal: Signal, signal_map: SignalMap, x: np.ndarray) -> np.ndarray:
    """Return features (known classes, rows)."""
    whole = signal_map.take is not None and np.array_equal(
        signal_map.take, np.arange(signal_map.n_columns)
    )
    features = (replace(signal_map, take=None) if whole else signal_map).features(x)
    return by_class(features if signal.knows.all() else features[:, signal.knows])


def _fit_line(
    signal: Signal, form: Form, signal_map: SignalMap, x: np.ndarray, targets: Targets
) -> Calibration:
    features, seen = _features(signal, signal_map, x), targets.seen
    shift, offset, moves = (
        np.zeros(len(seen), np.float32),
        0 * targets.log_prior,
        [np.zeros((len(seen), 0))],
    )
    if signal.log_trained_prior is not None:
        shift = signal.log_trained_prior[signal.knows]
    elif signal.holds_prior:
        # The prior inside the output starts as that of the rows, and is fitted from there.
        inside = np.where(seen, targets.log_prior - targets.log_prior[seen].mean(), 0)
        offset, moves = -inside, [inside[:, None]]
    elif signal.spec.kind != "history":
        # A raw value's level says nothing, except against a column that the signal lacks.
        speaks = (
            (signal_map.take >= 0)[signal.knows] if signal_map.take is not None else seen | True
        )
        shift = (speaks * features[speaks].mean(dtype=np.float64)).astype(np.float32)
        moves = [] if speaks.all() else [5.0 * ~speaks[:, None]]
        moves.append(np.zeros((len(seen), 0)))
    if form.name != "temperature" and len(seen) <= FEW_CLASSES:
        moves.append(class_moves(seen))
    if shift.any():
        features = features - shift[:, None]
    if not np.abs(features[:, :: max(1, features.shape[1] // 50)]).max() < LARGEST**0.5:
        features = np.clip(features, -(LARGEST**0.5), LARGEST**0.5)
    scale, moved, loss = fit_scaling(
        features, targets, targets.log_prior + offset, np.hstack(moves)
    )
    return Calibration(signal_map, scale, offset + moved - scale * shift, loss)


def _fit_curve(
    signal: Signal, form: Form, line: Calibration, x: np.ndarray, targets: Targets
) -> Calibration:
    """Bend the straight line into one that rises, or falls, by a fitted amount between knots."""
    signal_map, slope = line.map, line.scale
    if signal.holds_prior:  # logits have no level of their own until they are log-probabilities
        signal_map, slope = replace(signal_map, sharpness=slope), 1.0
    columns = replace(signal_map, take=None).features(x)
    at_label = _features(signal, signal_map, x)[targets.labels, np.arange(len(x))]
    # Knots follow the usual values and each class's own, however few its rows or many the classes.
    parts = (
        [columns, at_label]
        if columns.shape[1] > 1
        else [columns[targets.labels == k] for k in np.unique(targets.labels)]
    )
    pool = np.concatenate([np.quantile(part, np.linspace(0, 1, 101)) for part in parts])
    inner = np.quantile(pool, np.linspace(0, 1, _CURVE_POINTS).clip(_TAIL, 1 - _TAIL))
    knots = np.unique(np.r_[pool.min(), inner, pool.max()].astype(np.float32))
    if len(knots) < 2:
        return line
    straight = np.minimum(abs(slope) * np.diff(knots.astype(np.float64)), 1e3).astype(np.float32)
    if columns.shape[1] == 1:  # few rows lie in the tails, so those must earn any further rise
        in_tail = (knots[1:] <= inner[0]) | (knots[:-1] >= inner[-1].astype(np.float32))
        straight = np.minimum(straight, np.where(in_tail, _TAIL_RISE, _MOST_RISE), dtype=np.float32)
    sign = np.float32(np.sign(slope))

    def curved(rises: np.ndarray) -> SignalMap:
        heights = sign * np.append(0, np.cumsum(rises))
        return replace(signal_map, curve=np.array([knots, heights], np.float32))

    patterns = np.array([_features(signal, curved(unit), x) for unit in np.eye(len(straight))])
    base = np.tensordot(straight, patterns, 1)
    as_line = line.scale * _features(signal, line.map, x) + line.offset[:, None]
    offset = np.median(as_line - base - (as_line - base).mean(axis=0), axis=1)
    base += (targets.log_prior + offset).astype(np.float32)[:, None]
    regression = Regression(targets, base, patterns, np.ones((1, len(x)), np.float32))
    is_pair = len(base) == 2 or signal.stranger is not None
    loss = regression.fit(0.01 if is_pair else 6.0, form.stiffness, (_LEAST_RISE - 1) * straight)
    return Calibration(
        curved(straight + regression.amounts), 1.0, offset + regression.weights[:, 0], loss
    )


def _choose_curve(signal: Signal, s: int, line: Form, rows: Rows, log_prior: np.ndarray) -> Form:
    curves = [replace(line, name="isotonic", stiffness=stiffness) for stiffness in _STIFFNESSES]
    # One raw value always gets a curve: its log-odds are seldom straight, and a line would run on
    # to certainty once a sensor drifts past anything that was seen.
    is_forced = signal.spec.calibrator == "isotonic" or (
        signal.map.width == 1 and not signal.holds_prior
    )
    if len(rows) < 10:
        return curves[1]
    if not is_forced:
        straight, bent = (calibrate(signal, s, f, rows, log_prior).loss for f in (line, curves[-1]))
        if bent > (1 - _LEAST_CURVE_GAIN) * straight - 2:
            return line

    def held_out(form: Form) -> np.ndarray:
        losses = np.empty(len(rows))
        for fold in range(rows.folds.max() + 1):
            own, rest = np.flatnonzero(rows.folds == fold), np.flatnonzero(rows.folds != fold)
            fitted = calibrate(signal, s, form, rows.take(rest), log_prior)
            x = rows.outputs.values[s]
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
        or not clearly_better(losses[least], losses[form], replace(rows, groups=None), 0)
    )
    if is_forced:
        return best
    return best if clearly_better(losses[best], held_out(line), rows, _LEAST_CURVE_GAIN) else line
