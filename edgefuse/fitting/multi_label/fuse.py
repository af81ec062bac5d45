"""Outputs and label sets in, a fuser out: each signal alone, then all together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.calibrate import Form
from edgefuse.fitting.dropout import SignalDropout
from edgefuse.fitting.face_value import UnfittedSignal, build_fuser, declared_log_prior
from edgefuse.fitting.fuse import FusionFit
from edgefuse.fitting.multi_label.calibrate import (
    Calibration,
    at_face_value,
    calibrate,
    form_of,
    with_zero,
)
from edgefuse.fitting.multi_label.cells import Cells, fit_amounts
from edgefuse.fitting.multi_label.join import Joiner
from edgefuse.fitting.multi_label.prior import Prior, Rates
from edgefuse.fitting.rows import HeldOut, Rows
from edgefuse.fitting.values import counts_of
from edgefuse.fusion.fuser import Fuser

_MOST_VALUES = 900_000  # cells times signals
_SCALE_LEEWAY = 0.1
_HIGHEST_CAP = 1 - 1e-6  # float32 can still tell it from 1


def fit_multi_label(
    config: Config,
    signals: Sequence[UnfittedSignal],
    rows: Rows,
    progress: Callable[[float], None],
    every_row: bool = True,
) -> FusionFit:
    """Like `fit_fusion`, but every row is held out, whatever `every_row` says."""
    problem, folds = _Problem(config, signals, rows), np.arange(len(rows.splits))
    fusers = []
    for left_out in (-1, *folds):
        fusers.append(problem.fit(folds != left_out))
        progress(len(fusers) / (len(folds) + 1))
    held = HeldOut.of(rows, [own for own, _ in rows.splits], fusers[1:])
    is_fixed = any(form.name == "none" for form in problem.forms)
    scale = 1.0 if is_fixed else _held_out_scale(held, list(config.signals))

    def deployed(fuser: Fuser) -> Fuser:
        prior = fuser.log_prior
        terms = (
            replace(t, weights=scale * t.weights, offset=scale * t.offset) for t in fuser.terms
        )
        if config.prior is not None:
            prior = declared_log_prior(config.prior, config.classes, as_odds=True)
        return replace(fuser, log_prior=prior, terms=tuple(terms))

    whole, *parts = map(deployed, fusers)
    chosen = dict(zip(config.signals, map(str, problem.forms), strict=True))
    chosen["fusion"] = "log-odds with overlap weights, shared by the classes"
    return FusionFit(whole, HeldOut(held.rows, parts), chosen, [1.0] * len(signals))


def _held_out_scale(held: HeldOut, names: Sequence[str]) -> float:
    """Each stage has seen the same rows, so the evidence may be too strong for any others."""
    most = max(100, _MOST_VALUES // len(names) // held.fusers[0].n_classes)
    rows = held.at_most(most).rows
    held = HeldOut(SignalDropout.of(len(rows), names, most).applied(rows), held.fusers)
    scores = held.scores(held.rows.outputs)[0]
    priors = np.array([fuser.log_prior for fuser in held.fusers])[held.rows.fold]
    amounts, _ = fit_amounts(held.rows, scores, [scores - priors], _SCALE_LEEWAY)
    return max(1 + amounts.item(), 0.1)


class _Problem:
    """The cells, and what every fold's fit shares."""

    def __init__(self, config: Config, signals: Sequence[UnfittedSignal], rows: Rows) -> None:
        values, self._config, self._rows = rows.outputs.values, config, rows
        self._signals = [with_zero(signal, x) for signal, x in zip(signals, values, strict=True)]
        self._fold, self._rates = np.empty(len(rows), np.intp), Rates(rows)
        for i, (own, _) in enumerate(rows.splits):
            self._fold[own] = i
        self.forms, features = zip(*map(self._form_and_features, self._signals), strict=True)
        given = [x for x in features if not np.isnan(x).all()]
        self._cells = cells = Cells.of(rows, given, _MOST_VALUES // len(signals)).smoothed()
        picked = np.array([cells.pick(x) for x in features])  # (signals, classes, cells)
        self._is_given = np.isfinite(picked)
        self._x = np.where(self._is_given, picked, np.float32(0))
        quality = self._is_given.astype(np.float32)
        if rows.outputs.quality is not None:
            quality *= np.nan_to_num(rows.outputs.quality).T[:, cells.rows]
        is_fixed = np.array([form.name == "none" for form in self.forms])
        self._joiner = Joiner(list(config.signals), quality, is_fixed)

    def fit(self, folds: np.ndarray) -> Fuser:
        """Return the fuser that the rows of some folds give; `folds` is bool (folds,)."""
        fold, config = self._cells.pick(self._fold), self._config
        cells, prior = self._cells.weighed(folds[fold]), self._rates.prior(folds, fold)
        alone = [self._calibrate(signal, cells, prior, folds) for signal in self._signals]
        terms = self._joiner.terms(alone, cells, prior.log_odds)
        # Laplace's rule of succession, on cells: every class's rows vouch for the shared curve.
        cap = config.fusion.cap or min(1 - 1 / (self._rates.n_cells + 2), _HIGHEST_CAP)
        maps = [calibration.map for calibration in alone]
        return build_fuser(config, self._signals, prior.log_odds[:, 0], maps, terms, cap=cap)

    def _form_and_features(self, signal: UnfittedSignal) -> tuple[Form, np.ndarray]:
        """The features are (rows, classes), NaN where the signal says nothing about a class."""
        outputs, traits = self._rows.outputs, signal.spec.traits
        form = form_of(signal)
        features: np.ndarray = np.full(1, np.nan, np.float32)
        if traits.is_learnt:  # a table is weighed on rows that it has not memorised
            counts = counts_of(signal, self._rows)
            smoothing = counts.choose(self._rates.log_odds)
            form, features = replace(form, smoothing=smoothing), counts.held_out(smoothing)
        elif (x := outputs.values[signal.index]) is not None:
            with np.errstate(all="ignore"):
                features = signal.map.features(x)
        speaks = outputs.present[:, signal.index, None] & signal.knows
        return form, np.where(speaks, features, np.nan).astype(np.float32, copy=False)

    def _calibrate(
        self, signal: UnfittedSignal, cells: Cells, prior: Prior, folds: np.ndarray
    ) -> Calibration:
        x, form = self._x[signal.index], self.forms[signal.index]
        if form.smoothing is not None:
            table = counts_of(signal, self._rows.take(folds[self._fold])).map(form.smoothing)
            scale = signal.knows.astype(np.float32)
            return Calibration(table, scale, 0 * scale, x)
        if form.name == "none":
            return at_face_value(signal, x, prior)
        return calibrate(signal, x, cells.weighed(self._is_given[signal.index]), prior)
