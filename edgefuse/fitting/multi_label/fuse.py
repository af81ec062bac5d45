"""Outputs and label sets in, a fuser out: each signal alone, their overlap, then all together."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit

from edgefuse.config.spec import Config
from edgefuse.fitting.face_value import UnfittedSignal, build_fuser, declared_log_prior
from edgefuse.fitting.fuse import FusionFit
from edgefuse.fitting.loss import binary_losses
from edgefuse.fitting.mixed import MixedModel
from edgefuse.fitting.multi_label.calibrate import (
    Calibration,
    Prior,
    at_face_value,
    calibrate,
    with_zero,
)
from edgefuse.fitting.multi_label.cells import Cells
from edgefuse.fitting.multi_label.prior import (
    label_counts,
    likeliest_pseudo_counts,
    log_odds_of,
)
from edgefuse.fitting.overlap import fit_overlap
from edgefuse.fitting.rows import HeldOut, Rows, SignalDropout
from edgefuse.fitting.values import counts_of
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.stack import Term

_MOST_VALUES = 900_000  # cells times signals
_MOST_COPIES = 300_000  # the same, once they are repeated with signals hidden
_FEW_SIGNALS = 8  # with more, a class has no weight of its own for each
_OVERLAP_WEIGHT = 0.3  # the calibrations have seen these cells, so the gains are held closer to 1
_SHARED_LEEWAY = (0.3, 0.15)  # of each signal's offset and scale, when all are refitted together
_CLASS_SPREAD = np.array([0.1, 0.05, 0.05])  # of a class's offset, scale, and scale for one signal
_HIGHEST_CAP = 1 - 1e-6  # float32 can still tell it from 1


def fit_multi_label(
    config: Config,
    signals: Sequence[UnfittedSignal],
    rows: Rows,
    progress: Callable[[float], None],
    every_row: bool = True,
) -> FusionFit:
    """Fit every signal's calibration and the weights between them, on all rows and on each fold."""
    problem = _Problem(config, signals, rows)
    whole = problem.fit(np.ones(len(rows.splits), bool))
    fusers = []
    for fold in range(len(rows.splits)):
        progress((fold + 1) / (len(rows.splits) + 1))
        fusers.append(problem.fit(np.arange(len(rows.splits)) != fold))
    progress(1.0)
    chosen = {name: problem.describe(s) for s, name in enumerate(config.signals)}
    chosen["fusion"] = "each class's own log-odds with overlap weights, shrunk towards all classes'"
    held_out = HeldOut.of(rows, [own for own, _ in rows.splits], fusers)
    return FusionFit(whole, held_out, chosen, [1.0] * len(signals))


class _Problem:
    """The cells, and what every fold's fit shares."""

    def __init__(self, config: Config, signals: Sequence[UnfittedSignal], rows: Rows) -> None:
        values, self._config, self._rows = rows.outputs.values, config, rows
        self._signals = [with_zero(signal, x) for signal, x in zip(signals, values, strict=True)]
        self._fold = np.empty(len(rows), np.intp)
        for i, (own, _) in enumerate(rows.splits):
            self._fold[own] = i
        self._counts = np.array(
            [label_counts(rows.labels[own], rows.weights[own]) for own, _ in rows.splits]
        )
        self._extra = likeliest_pseudo_counts(self._counts.sum(axis=0))
        self._tables = {s.index: counts_of(s, rows) for s in signals if s.spec.traits.is_learnt}
        log_odds = log_odds_of(self._counts.sum(axis=0) + self._extra)
        self._smoothing = {s: table.choose(log_odds) for s, table in self._tables.items()}

        features = [self._features(signal) for signal in self._signals]
        given = [x for x in features if not np.isnan(x).all()]
        self._cells = cells = Cells.of(rows, given, _MOST_VALUES // len(signals))
        picked = np.array([cells.pick(x) for x in features])
        self._quality = np.isfinite(picked).astype(np.float32)  # (signals, classes, cells)
        if rows.outputs.quality is not None:
            self._quality *= rows.outputs.quality.T[:, cells.rows]
        self._x = np.where(self._quality > 0, picked, np.float32(0))
        most_copies = _MOST_COPIES // len(signals) // len(config.classes)
        self._dropout = SignalDropout.of(cells.rows.shape[1], list(config.signals), most_copies)
        self._start: tuple[np.ndarray, np.ndarray] | None = None

    def fit(self, folds: np.ndarray) -> Fuser:
        """Return the fuser that the rows of some folds give; `folds` is bool (folds,)."""
        fold, config = self._cells.pick(self._fold), self._config
        cells, counts = self._cells.weighed(folds[fold]), self._counts * folds[:, None, None]
        total = counts.sum(axis=0) + self._extra
        out_of_fold = np.take_along_axis(log_odds_of(total - counts).T, fold, 1)
        prior = Prior(log_odds_of(total)[:, None], out_of_fold)
        alone = [self._calibrate(signal, cells, prior, folds) for signal in self._signals]
        terms = self._join(alone, cells, prior)
        log_prior = prior.log_odds[:, 0]
        if config.prior is not None:
            log_prior = declared_log_prior(config.prior, config.classes, as_odds=True)
        # Laplace's rule of succession, on cells: every class's rows vouch for the shared curve.
        cap = config.fusion.cap or min(1 - 1 / (self._counts.sum() + 2), _HIGHEST_CAP)
        maps = [calibration.map for calibration in alone]
        return build_fuser(config, self._signals, log_prior, maps, terms, cap=float(cap))

    def describe(self, s: int) -> str:
        spec, zero = self._signals[s].spec, self._signals[s].map.zero
        if s in self._tables:
            return "shrunk table" if spec.traits.is_category else "a smoothed curve for each class"
        if spec.calibrator == "none":
            return "none"
        is_bent = spec.calibrator in ("auto", "isotonic") and not spec.traits.is_memory
        form = (
            "smoothed isotonic"
            if is_bent
            else "temperature"
            if spec.calibrator == "temperature"
            else "Platt"
        )
        return f"{form}, shared by the classes" + (f", zero as {zero:.0e}" if zero else "")

    def _features(self, signal: UnfittedSignal) -> np.ndarray:
        """Return (rows, classes), NaN where the signal says nothing about a class."""
        s, outputs = signal.index, self._rows.outputs
        if (x := outputs.values[s]) is None:
            return np.full(self._rows.labels.shape, np.nan, np.float32)
        with np.errstate(all="ignore"):
            x = (
                self._tables[s].held_out(self._smoothing[s])
                if s in self._tables
                else signal.map.features(x)
            )
        return np.where(outputs.present[:, s, None] & signal.knows, x, np.float32(np.nan))

    def _calibrate(
        self, signal: UnfittedSignal, cells: Cells, prior: Prior, folds: np.ndarray
    ) -> Calibration:
        s, x = signal.index, self._x[signal.index]
        if s in self._tables:  # it is weighed on held-out evidence, and keeps what all rows say
            table = counts_of(signal, self._rows.take(folds[self._fold])).map(self._smoothing[s])
            scale = signal.knows.astype(np.float32)
            return Calibration(table, scale, 0 * scale, x)
        if signal.spec.calibrator == "none":
            return at_face_value(signal, x, prior)
        return calibrate(signal, x, cells.weighed(self._quality[s] > 0), prior)

    def _join(self, alone: Sequence[Calibration], cells: Cells, prior: Prior) -> list[Term]:
        """Weigh the calibrated signals on the cells as recorded, and with signals hidden."""
        n, (copied, keep, share) = len(alone), self._dropout
        labels, weights = cells.labels[:, copied], cells.weights[:, copied] * share
        evidence = np.array([calibration.evidence[:, copied] for calibration in alone])
        quality = self._quality[:, :, copied] * keep.T[:, None]
        is_fixed = np.array([signal.spec.calibrator == "none" for signal in self._signals])
        gain, overlap = np.ones(n, np.float32), np.zeros((n, n), np.float32)
        if n > 1:
            loss = _BinaryLoss(labels, weights * np.float32(_OVERLAP_WEIGHT), prior.log_odds)
            flat = (evidence.reshape(n, 1, -1), quality.reshape(n, -1))
            gain, overlap = self._start = fit_overlap(*flat, loss, is_fixed, self._start)
        gates = quality * gain[:, None, None] / (1 + np.tensordot(overlap, quality, 1))
        base = prior.log_odds + (gates * evidence).sum(axis=0)
        gates[is_fixed | ~evidence.any(axis=(1, 2))] = 0
        shift, stretch = _refit_together(labels, weights, base, gates, gates * evidence)
        terms = []
        for s, one in enumerate(alone):
            factor = gain[s] * (1 if is_fixed[s] else 1 + stretch[s])
            offset = factor * one.offset + gain[s] * shift[s] * (one.scale != 0) * ~is_fixed[s]
            terms.append(
                Term((factor * one.scale).astype(np.float32), offset.astype(np.float32), overlap[s])
            )
        return terms


def _refit_together(
    labels: np.ndarray, weights: np.ndarray, base: np.ndarray, gates: np.ndarray, gated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what to add to each signal's offset and to its scale, each (signals, classes).

    `gates` and the `gated` evidence are (signals, classes, cells); the rest (classes, cells).
    """
    n = len(gates)
    n_own = n if 1 < n <= _FEW_SIGNALS else 0
    shared = np.stack((*gates, *gated), axis=-1)
    own = np.stack((gates.sum(axis=0), gated.sum(axis=0), *gated[:n_own]), axis=-1)
    leeway, families = np.repeat(_SHARED_LEEWAY, n), np.array([0, 1] + [2] * n_own)
    model = MixedModel(labels, weights, base, shared, own, np.zeros(2 * n), leeway)
    effects = model.fit(_CLASS_SPREAD[families], families)
    stretch = effects.shared[n:, None] + effects.own[:, 1] + (effects.own[:, 2:].T if n_own else 0)
    return effects.shared[:n, None] + effects.own[:, 0], stretch


class _BinaryLoss:
    """Log loss as `fit_overlap` takes it, with every cell (classes, cells) as a row of its own."""

    log_prior: np.ndarray = np.zeros(1, np.float32)

    def __init__(self, labels: np.ndarray, weights: np.ndarray, base: np.ndarray) -> None:
        self._labels, self._weights = labels.ravel(), weights.ravel()
        self._base = np.broadcast_to(base, labels.shape).ravel()

    def with_slopes(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        scores += self._base
        loss = np.sum(self._weights * binary_losses(scores, self._labels), dtype=float)
        return float(loss), self._weights * (expit(scores) - self._labels)
