"""What `fit` tells the user: the before-and-after table, and warnings about the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import SummaryRow
from edgefuse.config.spec import Config, FusionSpec, SignalSpec
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError
from edgefuse.fitting.estimator.fuse import FusionFit
from edgefuse.fitting.face_value import uncalibrated_fuser
from edgefuse.fitting.prior import enrichment
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.build import has_one_class
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.screen import not_probabilities
from edgefuse.fusion.softmax import sigmoid, softmax

FUSED = "(fused)"
_MOST_VALUES = 1_000_000
_ENOUGH_ROWS = 100
_NEAR_PERFECT = 0.997
_FEWEST_ALIKE = 10  # rows, to show that a signal never varies
_LEAST_CHANGE = 0.02  # of the size of a model's output; rounding alone moves it less
_TRAINED_ON = (
    "The signal {!r} is right on {:.1%} of the fit rows, as if it was trained on them. If it was, "
    "the result is overconfident: fit on held-out rows."
)


def check_kinds(config: Config, outputs: Outputs, where: Callable[[int], str]) -> None:
    """Refuse outputs that cannot be what their `kind` says. `where` names a row."""
    for (name, spec), x in zip(config.signals.items(), outputs.values, strict=True):
        if x is None or not spec.traits.is_probability:
            continue
        if not (wrong := not_probabilities(x, config.multi_label)).any():
            continue
        outside = ((x < 0) | (x > 1.001)).any(axis=1)
        row = int((outside if outside.any() else wrong).argmax())
        if outside.any():
            found = f"values from {x[row].min():g} to {x[row].max():g}"
            remedy = (
                "If they come before a softmax, declare `kind: logits`; otherwise `kind: scores`."
            )
        else:
            found = f"values that sum to {x[row].sum():.3g}"
            remedy = (
                "For independent sigmoids, declare `kind: scores`, or `multi_label: true` "
                "if several classes may be true at once."
            )
        raise DataError(
            f"{where(row)}: the signal {name!r} is declared `probabilities` but has {found}. "
            f"{remedy}"
        )


def raw_fuser(config: Config, widths: Sequence[int], galleries: Mapping[str, Gallery]) -> Fuser:
    """Return the fuser under which each signal alone says exactly what its output says."""
    signals = {n: replace(s, trained_prior=None, quality=1.0) for n, s in config.signals.items()}
    return uncalibrated_fuser(
        replace(config, signals=signals, prior="flat", fusion=FusionSpec()), widths, galleries
    )


def has_face_value(config: Config, raw: Fuser) -> list[bool]:
    """Return whether each signal, then their product, claims anything before it is fitted."""
    each, has_raw_score = [], False
    for spec, own in zip(config.signals.values(), raw.maps, strict=True):
        traits = spec.traits
        is_raw = own.width == 1 and not (traits.holds_prior or config.multi_label)
        each.append(traits.has_gallery or (traits.per_class and not is_raw))
        has_raw_score |= traits.per_class and is_raw
    return [*each, any(each) and not has_raw_score]


def summarise(config: Config, fit: FusionFit, raw: Fuser) -> tuple[SummaryRow, ...]:
    """Score each signal and the fusion, as they came and as calibrated, on held-out rows."""
    held = fit.held_out.take(fit.held_out.rows.is_real).at_most(
        max(2000, _MOST_VALUES // raw.n_classes)
    )
    rows = held.rows
    n_signals = len(config.signals)
    table: list[SummaryRow] = []
    has_before = has_face_value(config, raw)
    # The scores hold any declared prior, and are judged here on the mix that these rows have.
    shift = enrichment(config, replace(rows, from_log=None))
    for s, name in enumerate((*config.signals, FUSED)):
        outputs = rows.outputs.only(np.arange(n_signals) == s) if s < n_signals else rows.outputs
        scores, used = held.scores(outputs)
        given = np.any(used, axis=1)
        # With several labels, each signal is scored on the classes that it sees.
        where = (used @ raw.sees) & (rows.labels >= 0) if config.multi_label else given
        if not where.any():
            continue
        after = _score(scores + shift, fit.fuser.cap, rows, where)
        before = _score(raw.scores(outputs)[0], 1.0, rows, where) if has_before[s] else [None] * 3
        figures: tuple[Any, ...] = (*after[:2], *before[:2], after[2], before[2])
        table.append(SummaryRow(name, int(given.sum()), *figures))
    return tuple(table)


def warnings_about(
    config: Config, rows: Rows, fit: FusionFit, summary: Sequence[SummaryRow]
) -> list[str]:
    """Return warnings about rows that are too few, lack a class, or seem not to be held out."""
    warnings = []
    n_classes = len(config.classes)
    if len(rows) < _ENOUGH_ROWS:
        warnings.append(
            f"Only {len(rows)} labelled rows, which is too few to trust: the calibration is rough "
            f"and confidence is capped at {fit.fuser.cap:.1%}. Aim for "
            f"{max(300, min(30 * n_classes, 3000))} or more."
        )
    counts = rows.class_counts(n_classes)
    commonest = counts.max() / len(rows)
    unseen = [config.classes[k] for k in np.flatnonzero(counts == 0)]
    if config.multi_label and has_one_class(config, rows):
        warnings.append(
            f"Every class is {'false' if unseen else 'true'} on every fit row, so nothing shows "
            "what the outputs mean, and it always asks. Add rows of the other kind."
        )
    elif unseen and config.multi_label:
        warnings.append(
            f"{len(unseen)} of {n_classes} classes are true on no fit row: {listed(unseen, 10)}. "
            "They get the other classes' shared calibration, which is untested on them."
        )
    elif has_one_class(config, fit.held_out.rows):
        warnings.append(
            f"Every fit row is {config.classes[rows.labels[0]]!r}, so nothing shows what the "
            "outputs mean, and it always asks. Add rows of another class."
        )
    elif unseen == [config.unknown] and not fit.held_out.rows.is_real.all():
        warnings.append(
            f"No fit rows for {config.unknown!r}, so strangers were simulated from how the "
            "enrolled people match each other. With real strangers to fit on it would ask less."
        )
    elif unseen:
        warnings.append(
            f"No fit rows for {len(unseen)} of {n_classes} classes: {listed(unseen, 10)}. They can "
            "still be chosen, but nothing has tested their calibration."
        )
    by_name = {row.name: row for row in summary}
    for s, (name, spec) in enumerate(config.signals.items()):
        row = by_name.get(name)
        n_rows = rows.outputs.present[:, s].sum()
        if not n_rows:
            warnings.append(
                f"The signal {name!r} is missing on every fit row, so it carries no weight."
            )
        elif problem := _never_varies(spec, rows, s):
            remedy = (
                "Check how its input is scaled, in `input: {mean, std}`, and its `output`"
                if spec.model
                else "Check its sensor, and how the input of the model behind it is scaled"
            )
            warnings.append(f"The signal {name!r} {problem} on every fit row. {remedy}.")
        elif n_rows < _ENOUGH_ROWS / 2 <= len(rows) / 2:
            warnings.append(
                f"The signal {name!r} has only {n_rows} labelled rows, so its calibration is rough."
            )
        elif row is None or row.accuracy_before is None or not spec.traits.holds_prior:
            continue
        elif config.multi_label:
            if n_rows >= _ENOUGH_ROWS / 2 and (row.f1_before or 0) >= _NEAR_PERFECT:
                warnings.append(_TRAINED_ON.format(name, row.accuracy_before))
        elif spec.traits.is_log_odds and _is_softmax(rows.outputs.values[s]):
            warnings.append(
                f"The signal {name!r} is declared `logits`, but its outputs sum to 1. Declare "
                "`kind: probabilities`, which calibrates them better."
            )
        elif n_rows < _ENOUGH_ROWS / 2:
            continue
        # A model is seldom too modest on new rows, but often is on those that it was trained on.
        elif row.accuracy_before >= (0.98 if fit.scales[s] > 1.3 else _NEAR_PERFECT):
            warnings.append(_TRAINED_ON.format(name, row.accuracy_before))
        # Calibration must find something in it, beyond always naming the commonest class.
        elif row.accuracy_before < 1 / n_classes and row.accuracy_after > max(0.5, commonest + 0.2):
            warnings.append(
                f"The signal {name!r} does worse than chance before calibration. Check the order "
                "of its `classes`."
            )
    return warnings


def _never_varies(spec: SignalSpec, rows: Rows, s: int) -> str | None:
    """Say how a signal is the same on all rows although their labels differ, if it is."""
    rows = rows.take(rows.outputs.present[:, s])
    x = rows.outputs.values[s]
    commonest = np.bincount(rows.main_class).max() / len(rows)
    if x is None or spec.traits.is_memory or len(rows) < _FEWEST_ALIKE or commonest == 1:
        return None
    if (x == x[0]).all():
        return "gives one and the same output"
    if spec.traits.is_learnt:
        return None
    is_model = spec.model or spec.traits.holds_prior or spec.traits.has_gallery
    if is_model and np.ptp(x, axis=0).max() < _LEAST_CHANGE * np.abs(x).max():
        return "gives almost the same output"
    is_choice = spec.model and x.shape[1] > 1 and not rows.multi_label
    if is_choice and commonest < 0.7 and not np.ptp(x.argmax(axis=1)):
        return "favours the same class"
    return None


def _is_softmax(x: np.ndarray | None) -> bool:
    some = np.zeros((0, 1)) if x is None else x[:1000][np.isfinite(x[:1000]).all(axis=1)]
    return len(some) >= 10 and some.min() >= 0 and np.abs(some.sum(axis=1) - 1).max() < 0.1


def _score(scores: np.ndarray, cap: float, rows: Rows, given: np.ndarray) -> Sequence[Any]:
    """Return accuracy, ECE, and with several labels F1; all three then count each yes or no."""
    if given.ndim > 1:
        weights = np.broadcast_to(rows.weights[:, None], given.shape)[given]
        p = sigmoid(scores[given]).clip(1 - cap, cap)
        truth = rows.labels[given] == 1
        said = p >= 0.5
        f1 = 2 * weights[said & truth].sum() / max(weights[said].sum() + weights[truth].sum(), 1e-9)
        accuracy = np.average(said == truth, weights=weights)
        return float(accuracy), metrics.ece(p, truth, weights), float(f1)
    weights = rows.weights[given]
    right = (scores.argmax(axis=1) == rows.labels)[given]
    confidence = np.minimum(softmax(scores[given]).max(axis=1), cap)
    return float(np.average(right, weights=weights)), metrics.ece(confidence, right, weights), None
