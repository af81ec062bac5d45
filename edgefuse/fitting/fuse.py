"""Held-out outputs and labels in, a fuser out, with every choice made by cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.calibrate import Form, choose_form
from edgefuse.fitting.class_terms import ClassTerms, with_matrices, with_offsets
from edgefuse.fitting.face_value import Signal, log_shares
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.loss import Targets, by_class, clearly_better, row_losses
from edgefuse.fitting.rows import Rows, SignalDropout, smoothed_log_prior
from edgefuse.fitting.scaling import class_moves, fit_scaling
from edgefuse.fitting.terms import TermFit
from edgefuse.fitting.trust import fit_trust
from edgefuse.fusion.classes import compact
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.softmax import FEW_CLASSES

_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_SLACK = 5.0  # nats, so that a few errors cannot swing a ratio
_LEAST_PLAIN_GAIN = 0.015  # with less, rows are too few for a richer form to be worth trying
_CHECK_VALUES = 2_000_000
_TRIAL_VALUES = 100_000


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
    signals: Sequence[Signal],
    rows: Rows,
    *,
    every_row: bool = True,
    progress: Callable[[float], None] = lambda share: None,
) -> FusionFit:
    """Fit every signal's calibration and the weights between them.

    Without `every_row`, a fit that has nothing to choose holds out only a sample of the rows.
    """
    names, n_classes = list(config.signals), len(config.classes)
    log_prior = smoothed_log_prior(rows.labels, rows.weights, n_classes)
    forms = [choose_form(signal, s, rows, log_prior) for s, signal in enumerate(signals)]
    progress(0.15)
    whole = TermFit(config, signals, forms, rows)
    has_choices = bool(with_offsets(whole)) or len(names) > 1 or config.fusion.final != "none"
    splits = _splits(
        rows, None if every_row or has_choices else max(500, _TRIAL_VALUES // n_classes)
    )
    parts = []
    for i, (_, rest) in enumerate(splits):
        parts.append(TermFit(config, signals, forms, rows.take(rest), whole))
        progress(0.25 + 0.25 * (i + 1) / len(splits))
    held = [rows.take(own) for own, _ in splits]

    choice = _choose_terms(whole, parts, held, progress)
    fusers = [*choice.fusers, whole.simple]
    if choice.penalty is not None:
        fusers[-1] = ClassTerms(whole, choice.is_rich).fuser(choice.penalty)
    chosen = _describe(config, forms, whole, choice)
    if len(names) > 1 and whole.simple.is_linear and len(rows) >= 100:
        trust = fit_trust(list(zip(held, fusers, strict=False)), names)
        if trust is not None:
            fusers = [replace(fuser, trust=trust) for fuser in fusers]
            chosen["fusion"] += ", scaled by entropy and agreement"
    if config.fusion.final != "none":
        fusers = _with_final_step(config, held, fusers)
        chosen["fusion"] += f", then {Form(config.fusion.final)}"
    progress(1.0)

    *fold_fusers, fuser = (_as_deployed(config, signals, fuser, len(rows)) for fuser in fusers)
    held_out = HeldOut.of(rows, [own for own, _ in splits], fold_fusers)
    return FusionFit(fuser, held_out, chosen, [c.scale for c in whole.calibrations])


def _as_deployed(config: Config, signals: Sequence[Signal], fuser: Fuser, n_rows: int) -> Fuser:
    """Swap the prior of the rows for the declared one, and apply the config's qualities and cap."""
    log_prior = (
        fuser.log_prior if config.prior is None else log_shares(config.prior, config.classes)
    )
    terms = tuple(
        # An uncalibrated output is taken at its word under the prior that will apply.
        replace(term, offset=signal.face_value(log_prior)[1])
        if signal.spec.calibrator == "none"
        else term
        for signal, term in zip(signals, fuser.terms, strict=True)
    )
    quality = np.array([signal.spec.quality for signal in signals], np.float32)
    cap = config.fusion.cap or (n_rows + 1) / (n_rows + 2)
    return compact(replace(fuser, log_prior=log_prior, terms=terms, quality=quality, cap=cap))


def _splits(rows: Rows, most: int | None) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each fold's rows and the others; or one such pair, of `most` rows each."""
    splits = [
        (np.flatnonzero(rows.folds == fold), np.flatnonzero(rows.folds != fold))
        for fold in range(rows.folds.max() + 1)
    ]
    if most is None or len(rows) <= 2 * most:
        return splits
    own, rest = splits[0]
    return [(own[:: -(-len(own) // most)], rest[:: -(-len(rest) // most)])]


def _choose_terms(
    whole: TermFit,
    parts: Sequence[TermFit],
    held: Sequence[Rows],
    progress: Callable[[float], None],
) -> _Choice:
    """Cross-validate class-aware terms down a path of ridge penalties, plain and then rich."""
    simple = _Choice([part.simple for part in parts])
    has_rows = sum(map(len, held)) >= 2 * whole.simple.n_classes
    if not has_rows or not all(with_offsets(fit) for fit in (whole, *parts)):
        return simple
    names = [signal.name for signal in whole.signals]
    most = max(400, _CHECK_VALUES // (len(held) * len(names) * whole.simple.n_classes))
    samples = [rows.thinned(most // 2) for rows in held]
    hidings = [SignalDropout.of(len(rows), names, min(most, 2000)) for rows in samples]
    cases = [hiding.applied(rows) for hiding, rows in zip(hidings, samples, strict=True)]
    is_hidden = np.concatenate(
        [np.arange(len(c)) >= len(s) for c, s in zip(cases, samples, strict=True)]
    )
    every = Rows.joined(cases)

    def beats(new: _Choice, old: _Choice, least_gain: float) -> bool:
        # A few groups can all be fitted better by luck, so their gain must also be consistent.
        is_steady = every.groups is None or clearly_better(new.losses, old.losses, every, 0, 1)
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

    plain = best_of(False, _PENALTIES)
    is_forced = any(signal.spec.calibrator == "matrix" for signal in whole.signals)
    if not beats(plain, scored(simple), 0) and not is_forced:
        return simple
    if plain.loss > (1 - _LEAST_PLAIN_GAIN) * simple.loss or not with_matrices(whole, True):
        return plain
    rich = best_of(True, _PENALTIES[max(_PENALTIES.index(plain.penalty or 0) - 2, 0) :])
    # Where matrices pay this well, a near tie goes to the rich form, which gains more from the
    # rows that each fold lacked.
    pays_well = plain.loss < (1 - 2 * _LEAST_PLAIN_GAIN) * simple.loss
    return rich if beats(rich, plain, -0.015 if pays_well else 0.002) else plain


def _with_final_step(config: Config, held: Sequence[Rows], fusers: list[Fuser]) -> list[Fuser]:
    """Scale the pooled evidence as the held-out rows ask, and leave the prior alone."""
    log_prior = fusers[-1].log_prior
    pairs = list(zip(held, fusers, strict=False))
    evidence = np.vstack([f.scores(rows.outputs)[0] - f.log_prior for rows, f in pairs])
    targets = Targets.of(Rows.joined(held), log_prior)
    has_offsets = config.fusion.final == "platt" and len(log_prior) <= FEW_CLASSES
    moves = class_moves(targets.seen) if has_offsets else np.zeros((len(log_prior), 0))
    scale, offset, _ = fit_scaling(by_class(evidence), targets, log_prior, moves)
    scaled = [f.compose(np.full_like(log_prior, scale), (1 - scale) * f.log_prior) for f in fusers]
    return [
        replace(f, offset=(offset + (0 if f.offset is None else f.offset)).astype(np.float32))
        for f in scaled
    ]


def _describe(
    config: Config, forms: Sequence[Form], whole: TermFit, choice: _Choice
) -> dict[str, str]:
    chosen = {}
    for s, (name, form) in enumerate(zip(config.signals, forms, strict=True)):
        chosen[name], scale = str(form), whole.calibrations[s].scale
        if (
            form.name in ("temperature", "platt")
            and scale > 0
            and config.signals[name].kind in ("logits", "probabilities")
        ):
            chosen[name] += f", T = {1 / scale:.3g}"
        if choice.penalty is not None and s in with_matrices(whole, choice.is_rich):
            chosen[name] += ", shrunk matrix"
    chosen["fusion"] = (
        "quality-weighted mean"
        if config.fusion.pool == "linear"
        else "log-odds with overlap weights"
    )
    if choice.penalty is not None:
        form_name = "rich class-aware" if choice.is_rich else "class-aware"
        chosen["fusion"] += f" and {form_name} terms (ridge {choice.penalty:g})"
    return chosen
