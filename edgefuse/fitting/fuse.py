"""Held-out outputs and labels in, a fuser out, with every choice made by cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.calibrate import Form, choose_form
from edgefuse.fitting.class_terms import ClassTerms, with_matrices, with_offsets
from edgefuse.fitting.dropout import SignalDropout
from edgefuse.fitting.face_value import UnfittedSignal, build_fuser, declared_log_prior
from edgefuse.fitting.loss import LogLoss, by_class, clearly_better, row_losses
from edgefuse.fitting.rows import HeldOut, Rows, smoothed_log_prior
from edgefuse.fitting.scaling import class_basis, fit_scaling
from edgefuse.fitting.terms import PlainFit
from edgefuse.fitting.trust import fit_trust
from edgefuse.fusion.arrays import FEW_CLASSES
from edgefuse.fusion.classes import compact
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.softmax import log_softmax

_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_SLACK = 5.0  # of total log loss, so that a few errors cannot swing a ratio
_LEAST_LEAN_GAIN = 0.015  # with less, rows are too few for a richer form to be worth trying
_CHECK_VALUES = 2_000_000
_TRIAL_VALUES = 100_000
_FEW_ROWS = 10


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


@dataclass
class _Choice:
    """A form of the terms: each fold's fuser, and its held-out loss."""

    fusers: list[Fuser]
    penalty: float | None = None  # None: no class-aware terms
    is_rich: bool = False
    loss: float = 0.0
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))


def fit_fusion(
    config: Config,
    signals: Sequence[UnfittedSignal],
    rows: Rows,
    progress: Callable[[float], None],
    every_row: bool = True,
) -> FusionFit:
    """Fit every signal's calibration and the weights between them.

    Without `every_row`, a fit that has nothing to choose holds out only a sample of the rows.
    """
    names, n_classes = list(config.signals), len(config.classes)
    given, whole_maps = rows, [signal.map for signal in signals]
    signals, rows = _by_person(signals, rows)
    log_prior = smoothed_log_prior(rows, n_classes)
    forms = [choose_form(signal, rows, log_prior) for signal in signals]
    progress(0.15)
    whole, splits = PlainFit(config, signals, forms, rows), rows.splits
    has_final = config.fusion.final != "none"
    has_choices = bool(with_offsets(whole)) or len(names) > 1 or has_final
    most = max(500, _TRIAL_VALUES // n_classes)
    if not (every_row or has_choices) and len(rows) > 2 * most:
        own, rest = splits[0]
        splits = [(own[:: -(-len(own) // most)], rest[:: -(-len(rest) // most)])]
    parts = [PlainFit(config, signals, forms, rows.take(rest), whole) for _, rest in splits]
    held = [rows.take(own) for own, _ in splits]
    progress(0.4)

    choice, trust = _choose_terms(whole, parts, held, progress), None
    if len(names) > 1 and whole.fuser.is_linear and len(rows) >= 100:
        trust = fit_trust(list(zip(held, choice.fusers, strict=True)), names)
    if has_final:
        scale, bias = _fit_final(whole, held, [replace(f, trust=trust) for f in choice.fusers])
    progress(1.0)

    # Someone who was enrolled lately has few rows, however often they will come.
    is_new = (rows.class_counts(n_classes) < _FEW_ROWS) & np.any(
        [s.knows & s.spec.traits.has_gallery for s in signals], axis=0
    )

    def deployed(terms: Fuser) -> Fuser:
        """Join what was fitted to the config's prior, qualities and cap."""
        prior = (
            declared_log_prior(config.prior, config.classes) if config.prior else terms.log_prior
        )
        if config.prior is None and is_new.any():
            prior = log_softmax(np.where(is_new, np.maximum(prior, -np.log(n_classes)), prior))
        unseen = 1 / (int(rows.is_real.sum()) + 2)  # Laplace's rule of succession
        cap = config.fusion.cap or 1 - unseen
        pool: dict[str, Any] = {
            "sharpness": terms.sharpness,
            "offset": terms.offset,
            "trust": trust,
            "cap": cap,
            "floor": min(unseen, 1 - cap) / (10 * n_classes) if n_classes > 2 else 0.0,
        }
        if has_final:
            pool["offset"] = bias / scale + (0 if terms.offset is None else terms.offset)
        maps = [
            m if was.owners is None else replace(m, width=was.width, owners=was.owners)
            for m, was in zip(terms.maps, whole_maps, strict=True)
        ]
        fuser = build_fuser(config, signals, prior, maps, terms.terms, **pool)
        if has_final:
            fuser = fuser.compose(np.full_like(prior, scale), (1 - scale) * prior)
        return compact(fuser)

    best = (
        ClassTerms(whole, choice.is_rich).fuser(choice.penalty) if choice.penalty else whole.fuser
    )
    return FusionFit(
        deployed(best),
        HeldOut.of(given, [own for own, _ in splits], [deployed(f) for f in choice.fusers]),
        _describe(whole, choice, trust is not None),
        [calibration.scale for calibration in whole.calibrations],
    )


def _by_person(signals: Sequence[UnfittedSignal], rows: Rows) -> tuple[list[UnfittedSignal], Rows]:
    """Keep each person's best match only, once, so that no later step pays for the gallery."""
    lean, values = list(signals), list(rows.outputs.values)
    for s, signal in enumerate(signals):
        if (m := signal.map).owners is not None:
            lean[s] = replace(signal, map=replace(m, width=m.n_columns, owners=None))
            if (x := values[s]) is not None:
                values[s] = SignalMap(m.width, owners=m.owners).features(x)
    if all(signal.map.owners is None for signal in signals):
        return lean, rows
    return lean, replace(rows, outputs=replace(rows.outputs, values=values))


def _choose_terms(
    whole: PlainFit,
    parts: Sequence[PlainFit],
    held: Sequence[Rows],
    progress: Callable[[float], None],
) -> _Choice:
    """Cross-validate class-aware terms down a path of ridge penalties, lean and then rich."""
    plain = _Choice([part.fuser for part in parts])
    has_rows = sum(map(len, held)) >= 2 * len(whole.log_prior)
    if not has_rows or not all(with_offsets(fit) for fit in (whole, *parts)):
        return plain
    names = list(whole.config.signals)
    most = max(400, _CHECK_VALUES // (len(held) * len(names) * len(whole.log_prior)))
    samples = [rows.thinned(most // 2) for rows in held]
    cases = [SignalDropout.of(len(r), names, min(most, 2000)).applied(r) for r in samples]
    pairs = zip(cases, samples, strict=True)
    is_hidden = np.concatenate([np.arange(len(copies)) >= len(rows) for copies, rows in pairs])
    every = Rows.concatenate(cases)

    def beats(new: _Choice, old: _Choice, least_gain: float) -> bool:
        # A few clusters can all be fitted better by luck, so their gain must also be consistent.
        is_steady = every.cluster is None or clearly_better(new.losses, old.losses, every, 0, 1)
        return is_steady and new.loss < (1 - least_gain) * old.loss

    def scored(choice: _Choice) -> _Choice:
        losses = [
            row_losses(fuser.scores(rows.outputs)[0], rows.labels)
            for fuser, rows in zip(choice.fusers, cases, strict=True)
        ]
        choice.losses = np.concatenate(losses)
        # The rows as recorded have the lower loss, but a share of it matters just as much.
        parts = np.bincount(is_hidden, choice.losses * every.weights) + _SLACK
        choice.loss = float(np.exp(np.log(parts).mean()))
        return choice

    def best_of(is_rich: bool, penalties: Sequence[float]) -> _Choice:
        designs, tried = [ClassTerms(part, is_rich) for part in parts], []
        for penalty in penalties:
            tried.append(scored(_Choice([d.fuser(penalty) for d in designs], penalty, is_rich)))
            progress((0.75 if is_rich else 0.5) + 0.2 * len(tried) / len(penalties))
            if tried[-1].loss > 1.01 * min(choice.loss for choice in tried):
                break
        return min(tried, key=lambda choice: choice.loss)

    lean = best_of(False, _PENALTIES)
    is_forced = any(signal.spec.calibrator == "matrix" for signal in whole.signals)
    if not beats(lean, scored(plain), 0) and not is_forced:
        return plain
    if lean.loss > (1 - _LEAST_LEAN_GAIN) * plain.loss or not with_matrices(whole, True):
        return lean
    rich = best_of(True, _PENALTIES[max(_PENALTIES.index(lean.penalty or 0) - 2, 0) :])
    # Where matrices pay this well, a near tie goes to the rich form, which gains more from the
    # rows that each fold lacked.
    pays_well = lean.loss < (1 - 2 * _LEAST_LEAN_GAIN) * plain.loss
    return rich if beats(rich, lean, -0.015 if pays_well else 0.002) else lean


def _fit_final(
    whole: PlainFit, held: Sequence[Rows], fusers: Sequence[Fuser]
) -> tuple[float, np.ndarray]:
    """Return the scale and bias (classes,) that the held-out rows ask of the pooled evidence."""
    pairs, log_prior = zip(held, fusers, strict=True), whole.log_prior
    evidence = np.vstack([f.scores(rows.outputs)[0] - f.log_prior for rows, f in pairs])
    every = Rows.concatenate(held)
    log_loss, bases = LogLoss.of(every.labels, every.weights, log_prior), []
    if any(form.name == "none" for form in whole.forms):  # how much prior those hold is unknown
        bases.append((log_prior - log_prior.mean())[:, None])
    if whole.config.fusion.final == "platt" and len(log_prior) <= FEW_CLASSES:
        bases.append(class_basis(log_loss.seen))
    scale, bias, _ = fit_scaling(by_class(evidence), log_loss, log_prior, bases)
    return scale or 1e-9, bias.astype(np.float32)


def _describe(whole: PlainFit, choice: _Choice, has_trust: bool) -> dict[str, str]:
    chosen, fusion = {}, whole.config.fusion
    for s, (name, spec) in enumerate(whole.config.signals.items()):
        form, scale = whole.forms[s], whole.calibrations[s].scale
        chosen[name] = str(form)
        if form.name in ("temperature", "platt") and scale > 0 and spec.traits.holds_prior:
            chosen[name] += f", T = {1 / scale:.3g}"
        if choice.penalty and s in with_matrices(whole, choice.is_rich):
            chosen[name] += ", shrunk matrix"
    pool = "quality-weighted mean" if fusion.pool == "linear" else "log-odds with overlap weights"
    if choice.penalty:
        pool += f" and {'rich ' * choice.is_rich}class-aware terms (ridge {choice.penalty:g})"
    pool += ", scaled by entropy and agreement" * has_trust
    return chosen | {"fusion": pool + f", then {Form(fusion.final)}" * (fusion.final != "none")}
