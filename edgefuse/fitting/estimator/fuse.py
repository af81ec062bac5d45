"""Labelled outputs in, a fuser out, with every choice made by cross-validation.

1. Tables for categories and values (`tables.py`), and each signal's form (`calibration.py`).
2. On all rows, and again without each fold: calibrations, then overlap weights (`pooling.py`).
3. Terms for each class (`class_terms.py`).
4. On the held-out rows: weights from entropy and agreement, and the config's `final` step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.estimator.calibration import OFFSET_PENALTY, choose_form
from edgefuse.fitting.estimator.class_terms import (
    MatrixTerms,
    with_label_terms,
    with_matrices,
    with_offsets,
)
from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.pooling import PlainFit, fit_trust
from edgefuse.fitting.estimator.regression import Regression, constant_inputs
from edgefuse.fitting.estimator.tables import fit_table
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.prior import declared_log_prior, smoothed_log_prior
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.selection import is_better
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.softmax import log_softmax

_PENALTIES = (128.0, 32.0, 8.0, 2.0, 1 / 2, 1 / 8, 1 / 32)  # on class terms
_FINAL_PENALTY = 1e-2
_FEWEST_ROWS_FOR_TRUST = 100
_FEW_ROWS = 10  # of someone who was enrolled lately
_HIGHEST_CAP = 1 - 1e-6  # float32 can still tell it from 1


@dataclass
class FusionFit:
    """A fitted fuser, and the means to judge it on rows that it did not see.

    Attributes
    ----------
    chosen : by signal, and under "fusion", what was chosen, in words
    scales : (signals,), each one's fitted scale; for logits, 1 over the temperature
    """

    fuser: Fuser
    held_out: HeldOut
    chosen: dict[str, str]
    scales: list[float]


def fit_fusion(
    config: Config,
    signals: Sequence[UnfittedSignal],
    rows: Rows,
    progress: Callable[[float], None] = lambda share: None,
) -> FusionFit:
    """Fit every signal's calibration and the weights between them, on labelled rows."""
    n_classes = len(config.classes)
    given = rows = replace(rows, fold=rows.folds)
    log_prior = smoothed_log_prior(rows, n_classes)

    # Tables and galleries are applied once, so that the later steps see a column for each class.
    tables = {}
    by_class = list(signals)
    values = list(rows.outputs.values)
    for s, signal in enumerate(signals):
        own = signal.map
        if signal.spec.traits.is_learnt:
            tables[s], values[s] = fit_table(signal, rows, log_prior)
            by_class[s] = replace(signal, map=SignalMap(n_classes))
        elif own.owners is not None and (x := values[s]) is not None:
            values[s] = SignalMap(own.width, owners=own.owners).features(x)
            by_class[s] = replace(signal, map=replace(own, width=own.n_columns, owners=None))
    rows = replace(rows, outputs=replace(rows.outputs, values=values))

    fold_priors = np.array([smoothed_log_prior(rows.take(x), n_classes) for _, x in given.splits])
    forms = [choose_form(signal, rows, log_prior, fold_priors) for signal in by_class]
    progress(0.25)
    whole = PlainFit(config, forms, rows)
    # Made as they are needed, since each holds a copy of most of the rows.
    parts = (PlainFit(config, forms, rows.take(rest), like=whole) for _, rest in given.splits)
    progress(0.5)
    # From here on, the first fuser is that of all rows, and each other went without a fold.
    fusers = (
        with_label_terms(whole, parts) if config.multi_label else _with_best_terms(whole, *parts)
    )
    has_class_terms = fusers[0] is not whole.fuser
    progress(0.9)

    is_plain_sum = fusers[0].is_linear and not config.multi_label
    if is_plain_sum and len(signals) > 1 and len(rows) >= _FEWEST_ROWS_FOR_TRUST:
        trust = fit_trust(HeldOut(rows, fusers[1:]), list(config.signals))
        fusers = [replace(fuser, trust=trust) for fuser in fusers]
    final = None if config.fusion.final == "none" else _fit_final(whole, HeldOut(rows, fusers[1:]))

    # The deployed fusers apply their tables and galleries themselves.
    for i, fuser in enumerate(fusers):
        maps = (
            tables[s][i]
            if s in tables
            else replace(own, width=was.map.width, owners=was.map.owners)
            for s, (own, was) in enumerate(zip(fuser.maps, signals, strict=True))
        )
        fusers[i] = _deployed(config, signals, given, replace(fuser, maps=tuple(maps)), final)
    progress(1.0)
    chosen = {name: _describe(whole, s, fusers[0]) for s, name in enumerate(config.signals)}
    chosen["fusion"] = _describe_pool(config, fusers[0], has_class_terms)
    scales = [calibration.scale for calibration in whole.calibrations]
    return FusionFit(fusers[0], HeldOut(given, fusers[1:]), chosen, scales)


def _with_best_terms(*fits: PlainFit) -> list[Fuser]:
    """Return each fit's fuser with the class terms that do best on held-out rows, if any help."""
    whole, *parts = fits
    plain = [fit.fuser for fit in fits]
    if whole.n_rows < 2 * len(whole.log_prior) or not all(map(with_offsets, fits)):
        return plain
    rows, loss, keep, _, _ = whole.sample
    copies = loss.copies(rows, keep)

    def held_out_losses(fusers: Sequence[Fuser]) -> np.ndarray:
        return loss.by_row(HeldOut(copies, fusers).scores(copies.outputs)[0].T, rows)

    def path(is_rich: bool, penalties: Sequence[float]) -> list[_Candidate]:
        """Try ever lighter ridge penalties, until one is clearly worse than an earlier one."""
        terms = [MatrixTerms(part, is_rich) for part in parts]
        trials = []
        for penalty in penalties:
            fusers = [own.fuser(penalty) for own in terms]
            losses = held_out_losses(fusers)
            trials.append(_Candidate(losses @ rows.weights, penalty, is_rich, fusers, losses))
            if is_better(min(trials).losses, losses, rows):
                break
        return trials

    # The terms are kept if they help at any penalty; the best one is then used.
    lean = path(False, _PENALTIES)
    plain_losses = held_out_losses(plain[1:])
    is_forced = any(signal.spec.calibrator == "matrix" for signal in whole.signals)
    if not (is_forced or any(is_better(trial.losses, plain_losses, rows) for trial in lean)):
        return plain
    best = min(lean)
    if with_matrices(whole, is_rich=True):
        rich = min(path(True, [penalty for penalty in _PENALTIES if penalty <= 4 * best.penalty]))
        best = rich if is_better(rich.losses, best.losses, rows) else best
    return [MatrixTerms(whole, best.is_rich).fuser(best.penalty), *best.fusers]


class _Candidate(NamedTuple):
    """One form of class terms at one penalty, with each fold's fuser. The least is the best."""

    total_loss: float
    penalty: float
    is_rich: bool
    fusers: list[Fuser]
    losses: np.ndarray


def _fit_final(whole: PlainFit, held: HeldOut) -> tuple[float, np.ndarray]:
    """Return the scale and bias (classes,) that the held-out rows ask of the pooled evidence."""
    log_prior = whole.log_prior
    fold_priors = np.array([fuser.log_prior for fuser in held.fusers])
    evidence = held.scores(held.rows.outputs)[0] - fold_priors[held.rows.fold]
    loss = LogLoss.of(held.rows, log_prior, evidence)
    # How much of the prior an uncalibrated signal holds is unknown, so that is fitted too.
    is_uncalibrated = any(signal.spec.calibrator == "none" for signal in whole.signals)
    inside = (log_prior - log_prior.mean()) * is_uncalibrated
    patterns = np.array(np.broadcast_arrays(loss.pick(evidence), inside[:, None]))
    inputs = constant_inputs(loss, whole.config.fusion.final == "platt")
    fitted = Regression(loss, log_prior[:, None], patterns, inputs, _FINAL_PENALTY)
    scale, prior_share = fitted.fit(OFFSET_PENALTY).amounts
    return float(scale) or 1e-9, prior_share * inside + fitted.weights.sum(axis=1)


def _deployed(
    config: Config,
    signals: Sequence[UnfittedSignal],
    rows: Rows,
    fuser: Fuser,
    final: tuple[float, np.ndarray] | None,
) -> Fuser:
    """Join what was fitted to the config's prior, qualities and cap, and to the final step."""
    n_classes = fuser.n_classes
    prior = fuser.log_prior
    # Someone who was enrolled lately has few rows, however often they will come.
    is_enrolled = np.any([s.knows & s.spec.traits.has_gallery for s in signals], axis=0)
    is_new = is_enrolled & (rows.class_counts(n_classes) < _FEW_ROWS)
    if config.prior is not None:
        prior = declared_log_prior(config.prior, config.classes, config.multi_label)
    elif is_new.any() and not config.multi_label:
        prior = log_softmax(np.where(is_new, np.maximum(prior, -np.log(n_classes)), prior))

    # Laplace's rule of succession. With several labels, each class of each row counts.
    unseen = 1 / (int((rows.labels[rows.is_real] >= 0).sum()) + 2)
    cap = config.fusion.cap or min(1 - unseen, _HIGHEST_CAP)
    has_floor = n_classes > 2 and not config.multi_label
    fuser = replace(
        fuser,
        log_prior=prior.astype(np.float32),
        quality=np.array([signal.spec.quality for signal in signals], np.float32),
        cap=cap,
        floor=min(unseen, 1 - cap) / (10 * n_classes) * has_floor,
    )
    if final is None:
        return fuser
    scale, bias = final
    fuser = replace(fuser, offset=bias / scale + (0 if fuser.offset is None else fuser.offset))
    return fuser.compose(np.full_like(fuser.log_prior, scale), (1 - scale) * prior)


def _describe(fit: PlainFit, s: int, fuser: Fuser) -> str:
    """Say in a few words how a signal is calibrated."""
    form = fit.forms[s]
    spec = form.signal.spec
    scale = fit.calibrations[s].scale
    if spec.traits.is_learnt:
        words = "a smooth curve for each class" if spec.traits.is_value else "a table of counts"
    elif spec.calibrator == "none":
        return "none"
    elif form.stiffness:
        words = "smoothed isotonic"
    else:
        words = "Platt" if form.has_offsets else "temperature"
        if scale > 0 and spec.traits.holds_prior:
            words += f", T = {1 / scale:.3g}"
    if form.map.zero:
        words += f", a 0 counts as {form.map.zero:.1g}"
    return words + ", with a matrix" * (fuser.terms[s].weights.ndim == 2)


def _describe_pool(config: Config, fuser: Fuser, has_class_terms: bool) -> str:
    is_mean = config.fusion.pool == "linear"
    words = "quality-weighted mean" if is_mean else "log-odds with overlap weights"
    words += " and terms for each class" * has_class_terms
    words += ", scaled by entropy and agreement" * (fuser.trust is not None)
    return words + f", then {config.fusion.final}" * (config.fusion.final != "none")
