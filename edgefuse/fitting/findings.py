"""What `fit` tells the user: the before-and-after table, and warnings about the rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import Artifact, SummaryRow
from edgefuse.config.spec import Config, SignalSpec
from edgefuse.data.dataset import listed
from edgefuse.fitting.estimator.fuse import FusionFit
from edgefuse.fitting.face_value import has_face_value
from edgefuse.fitting.health import rounded
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.prior import enrichment
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.build import has_one_class
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.softmax import sigmoid, softmax

FUSED = "(fused)"
_MOST_VALUES = 1_000_000
_ENOUGH_ROWS = 100
_NEAR_PERFECT = 0.997
_FEWEST_ALIKE = 10  # rows, to show that a signal never varies, or always sums to 1
_LEAST_CHANGE = 0.02  # of the size of a model's output; rounding alone moves it less
_CLEARLY_UNDER_CHANCE = 0.8  # of chance, which a model that always names one class just reaches
_N_ADDED_WRONG = 3  # rows to each class, so that luck on a rare one does not pass for skill


def summarise(config: Config, fit: FusionFit, raw: Fuser) -> tuple[SummaryRow, ...]:
    """Score each signal and the fusion, before and after calibration, on held-out rows."""
    held = fit.held_out.take(fit.held_out.rows.is_real).at_most(_most_rows(raw))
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
    config: Config, rows: Rows, fit: FusionFit, raw: Fuser, summary: Sequence[SummaryRow]
) -> list[str]:
    """Return warnings about rows that are too few, lack a class, or seem not to be held out."""
    warnings = []
    if len(rows) < _ENOUGH_ROWS:
        cap_percent = 100 * fit.fuser.cap
        warnings.append(
            f"Only {len(rows)} labelled rows, which is too few to trust: the calibration is rough "
            f"and confidence is capped at {rounded(cap_percent, 100 - cap_percent)}%. Aim for "
            f"{max(300, min(30 * len(config.classes), 3000))} or more."
        )
    if missing := _missing_classes(config, rows, fit):
        warnings.append(missing)
    by_name = {row.name: row for row in summary}
    for s, (name, spec) in enumerate(config.signals.items()):
        if problem := _signal_problem(spec, s, rows, fit, raw, by_name.get(name)):
            warnings.append(f"The signal {name!r} {problem}")
    return warnings


def not_enrolled(artifact: Artifact) -> Iterator[str]:
    """Warn of classes that are in no gallery, and that no other signal sees."""
    unseen = np.array(artifact.config.classes)[~artifact.fuser.sees.any(axis=0)].tolist()
    if unseen and artifact.galleries:
        yield (
            f"No gallery has an example of {listed(unseen)}, so no signal can recognise them. "
            "Check the gallery's folders, or add them with `edgefuse enroll`."
        )


def _missing_classes(config: Config, rows: Rows, fit: FusionFit) -> str | None:
    """Say which classes have no rows, if any, and what follows from that."""
    n_classes = len(config.classes)
    unseen = [config.classes[k] for k in np.flatnonzero(rows.class_counts(n_classes) == 0)]
    if has_one_class(config, fit.held_out.rows):
        if config.multi_label:
            return (
                f"Every class is {'false' if unseen else 'true'} on every fit row, so nothing "
                "shows what the outputs mean, and it always asks. Add rows of the other kind."
            )
        return (
            f"Every fit row is {config.classes[rows.labels[0]]!r}, so nothing shows what the "
            "outputs mean, and it always asks. Add rows of another class."
        )
    if not unseen:
        return None
    if config.multi_label:
        return (
            f"{len(unseen)} of {n_classes} classes are true on no fit row: {listed(unseen, 10)}. "
            "They get the other classes' shared calibration, which is untested on them."
        )
    if unseen == [config.unknown] and not fit.held_out.rows.is_real.all():
        return (
            f"No fit rows for {config.unknown!r}, so strangers were simulated from how the "
            "enrolled people match each other. With real strangers to fit on it would ask less."
        )
    return (
        f"No fit rows for {len(unseen)} of {n_classes} classes: {listed(unseen, 10)}. They can "
        "still be chosen, but nothing has tested their calibration."
    )


def _signal_problem(
    spec: SignalSpec, s: int, rows: Rows, fit: FusionFit, raw: Fuser, scored: SummaryRow | None
) -> str | None:
    """Finish the sentence "The signal NAME ...", if something seems wrong with signal `s`."""
    own = rows.take(rows.outputs.present[:, s])
    x = own.outputs.values[s]
    has_few_rows = len(own) < _ENOUGH_ROWS / 2
    if x is None or not own:
        return "is missing on every fit row, so it carries no weight."
    if sameness := _never_varies(spec, own, x):
        if spec.context:  # such as the site or the week, which may well have stayed the same
            remedy = "Add rows from other sites or times, to show what a change in it means"
        elif spec.model:
            remedy = "Check how its input is scaled, in `input: {mean, std}`, and its `output`"
        else:
            remedy = "Check its sensor, and how the input of the model behind it is scaled"
        return f"{sameness} on every fit row. {remedy}."
    if has_few_rows and len(rows) >= _ENOUGH_ROWS:
        return f"has only {len(own)} labelled rows, so its calibration is rough."
    if scored is None or scored.accuracy_before is None or not spec.traits.holds_prior:
        return None
    if spec.traits.is_log_odds and not rows.multi_label and _is_softmax(x):
        return (
            "is declared `logits`, but its outputs sum to 1. Declare `kind: probabilities`, which "
            "calibrates them better."
        )
    if has_few_rows:
        return None
    too_good = (
        f"is right on {scored.accuracy_before:.1%} of the fit rows, as if it was trained on them. "
        "If it was, the result is overconfident: fit on held-out rows."
    )
    if rows.multi_label:
        return too_good if (scored.f1_before or 0) >= _NEAR_PERFECT else None

    # Plain accuracy would say little here: where one class is nearly all rows, it is that share.
    n_classes = raw.n_classes
    held = fit.held_out.rows
    held = held.take(held.outputs.present[:, s] & held.is_real).thinned(_most_rows(raw))
    alone = held.outputs.only(np.arange(len(raw.maps)) == s)
    before = _balanced_accuracy(raw.scores(alone)[0], held.labels)
    # A model is seldom underconfident on new rows, but often is on those that it was trained on.
    if before >= (0.98 if fit.scales[s] > 1.3 else _NEAR_PERFECT):
        return too_good
    if before < _CLEARLY_UNDER_CHANCE / n_classes:
        # Calibration must find something in it, or it is only noise.
        evidence = HeldOut(held, fit.held_out.fusers).scores(alone)[0] - fit.fuser.log_prior
        if _balanced_accuracy(evidence, held.labels, _N_ADDED_WRONG) > max(0.5, 1.4 / n_classes):
            return "does worse than chance before calibration. Check the order of its `classes`."
    return None


def _balanced_accuracy(scores: np.ndarray, labels: np.ndarray, n_added_wrong: int = 0) -> float:
    """Return the mean over the classes of the share of each that `scores` (rows, classes) name."""
    counts = np.bincount(labels)
    is_right = scores.argmax(axis=1) == labels
    return np.sum(is_right / (counts[labels] + n_added_wrong)) / np.count_nonzero(counts)


def _most_rows(fuser: Fuser) -> int:
    return max(2000, _MOST_VALUES // fuser.n_classes)


def _never_varies(spec: SignalSpec, rows: Rows, x: np.ndarray) -> str | None:
    """Say how outputs `x` are the same on all rows although their labels differ, if they are."""
    commonest = np.bincount(rows.main_class).max() / len(rows)
    if spec.traits.is_memory or len(rows) < _FEWEST_ALIKE or commonest == 1:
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


def _is_softmax(x: np.ndarray) -> bool:
    return len(x) >= _FEWEST_ALIKE and x.min() >= 0 and np.abs(x.sum(axis=1) - 1).max() < 0.1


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
