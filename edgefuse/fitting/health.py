"""Summaries of the fit rows against which later readings are checked. They hold no row."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from edgefuse.config.spec import Config, SignalSpec
from edgefuse.fusion.arrays import blocks
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT
from edgefuse.fusion.softmax import as_heads, log_softmax
from edgefuse.health.comparison import ABSENT, STEP, UNCHANGED, SignalComparison, centred, cusum
from edgefuse.health.conflict import ConflictCheck
from edgefuse.health.norms import Health, Norms
from edgefuse.health.ranges import UNBOUNDED, InputRange, OutputRange
from edgefuse.health.watch import SUSPECT_NATS

FEWEST_ROWS = 10  # with fewer, nothing is known of what is normal
_MOST_VALUES = 2_000_000  # in one array, which bounds the rows that are looked at
_OFTEN = 0.05  # of pairs of rows that are equal: a signal that rests at one value is not frozen
_BLIND = 0.03  # of the evidence that would make a class certain
_STRAY = 0.001  # of rows, which may exceed the limit on conflict: a few glitches must not set it
_LEAST_CONFLICT = 3.0  # nats, or signals that always agreed could never differ a little
_REACH = 1.25  # times the furthest seen, which healthy signals pass together now and then
_MOST_LENIENCY = 4.0  # or a fault among the fit rows would switch fault detection off


def fit_health(
    policy: Policy, outputs: Outputs, labels: np.ndarray, inputs: Mapping[str, InputRange]
) -> Health:
    """Return what is normal for each signal. Rows are in recorded order; labels may be unknown."""
    config = policy.config
    fuser = policy.fuser
    n_rows = max(4 * STEP, _MOST_VALUES // (len(config.signals) ** 2 * len(config.classes)))
    spread = slice(None, None, math.ceil(outputs.n_rows / n_rows))
    some = outputs.take(spread)
    labels = labels[spread]
    evidence, quality = fuser.alone(some)
    health = Health({}, dict(inputs))
    for s, (name, spec) in enumerate(config.signals.items()):
        x = outputs.values[s]
        present = quality[:, s] > 0
        if x is None or spec.traits.is_memory or present.sum() < FEWEST_ROWS:
            continue
        said = centred(evidence[s][present], fuser.multi_label)
        truth = labels[present]
        health.signals[name] = Norms(
            *_movement(said, truth),
            outputs=_output_range(config, spec, x[outputs.present[:, s]]),
            blind=() if fuser.multi_label else _blind(config, fuser, said, truth),
            strength=rounded(np.abs(said).mean()),
            reach=rounded(np.ptp(as_heads(said, fuser.multi_label), axis=-1).max() * _REACH),
        )
    health.conflicts = _conflict_limits(policy, health, some, labels)
    in_order = outputs.take(slice(min(n_rows, outputs.n_rows) // STEP * STEP))
    if in_order.n_rows:
        peaks = _peaks(SignalComparison(config, fuser, health), fuser, in_order)
        by_name = dict(zip(config.signals, peaks / SUSPECT_NATS, strict=True))
        for name, norms in health.signals.items():
            norms.leniency = rounded(np.clip(by_name[name], 1, _MOST_LENIENCY))
    return health


def _conflict_limits(
    policy: Policy, health: Health, outputs: Outputs, labels: np.ndarray
) -> dict[str, tuple[float, ...]]:
    """Return `Health.conflicts`, from the rows on which the rule acts, and is right."""
    config = policy.config
    # A signal that backs the loudest hides conflict, so each row also counts with one signal gone.
    n_signals = len(config.signals)
    is_kept = np.arange(n_signals) != np.arange(len(labels))[:, None] % n_signals
    check = ConflictCheck(config, health)

    def measured(some: Outputs) -> tuple[np.ndarray, ...]:
        features, quality = policy.fuser.screened(some)
        judged = policy.limits(quality).judge(policy.fuser.log_odds(features, quality))
        alone = policy.fuser.each_alone(features, quality)
        return judged.labels, judged.verdicts, check.measure(alone, quality, judged.labels)

    found = [
        measured(copy.take(block))
        for copy in (outputs, outputs.only(is_kept))
        for block in blocks(len(labels), policy.fuser.values_per_row)
    ]
    answers, verdicts, conflicts = map(np.concatenate, zip(*found, strict=True))
    is_label = answers[..., None] == policy.classes
    is_right = (verdicts == ACT) & (answers == np.tile(labels.reshape(len(labels), -1), (2, 1)))
    if is_right.sum() < 2 * FEWEST_ROWS:
        return {}
    n_heads = is_right.shape[1]

    def limit(seen: np.ndarray) -> float:
        highest = np.quantile(seen, 1 - _STRAY / n_heads, method="higher")
        return rounded(max(highest, _LEAST_CONFLICT) * margin(len(seen) / (2 * n_heads)))

    # An answer has a limit of its own, since a lit room may be full in silence but a dark one is
    # not. Where its rows are few, that of all answers is the lower.
    overall = limit(conflicts[is_right])
    limits = np.full(is_label.shape[1:], overall)
    is_seen = is_label & is_right[..., None]
    for head, answer in np.argwhere(is_seen.any(axis=0)):
        limits[head, answer] = min(limit(conflicts[is_seen[:, head, answer], head]), overall)
    by_class = limits.reshape(len(config.classes), -1).tolist()
    return dict(zip(config.classes, map(tuple, by_class), strict=True))


def _output_range(config: Config, spec: SignalSpec, x: np.ndarray) -> OutputRange | None:
    traits = spec.traits
    if traits.is_category or traits.is_probability or traits.is_chance or traits.has_gallery:
        return None
    low = max(float(x.min()), -UNBOUNDED / 8)
    high = min(float(x.max()), UNBOUNDED / 8)
    is_log_odds = traits.is_log_odds and not config.multi_label  # where only the gaps count
    span = min(float(np.ptp(x, axis=1).max()), high - low) if is_log_odds else high - low
    if not min(span, np.ptp(x, axis=0).max()) > 1e-6 * max(abs(low), abs(high), 1e-20):
        return None  # one that never varied says nothing of how far it can
    slack = rounded(span * margin(len(x)))
    if is_log_odds:
        middle = rounded((low + high) / 2, span)
        half = rounded(span / 2)
        is_widened = x.shape[1] == 2 and not x[:, 0].any()
        return OutputRange(middle - half, middle + half, slack / 2, True, is_widened)
    # A poor match with every class is evidence of a stranger, and never a fault.
    is_open = traits.can_match and config.unknown is not None
    return OutputRange(-UNBOUNDED if is_open else rounded(low, span), rounded(high, span), slack)


def _movement(evidence: np.ndarray, labels: np.ndarray) -> tuple[float, bool]:
    """Return `Norms.step` and `repeats`, from a signal's centred evidence (rows, classes)."""
    # By class, and at random within one: neighbours in a recording are more alike than that.
    order = np.lexsort((np.random.default_rng(0).random(len(labels)), *np.atleast_2d(labels.T)))
    distances = np.square(np.diff(evidence[order], axis=0)).sum(axis=1)
    step = rounded(max(distances.mean(), 1e-6))
    return step, bool((distances <= UNCHANGED * step).mean() > _OFTEN)


def _blind(
    config: Config, fuser: Fuser, evidence: np.ndarray, labels: np.ndarray
) -> tuple[str, ...]:
    """Return the classes that a signal's evidence (rows, classes) hardly raises on their rows."""
    gains = log_softmax(evidence + fuser.log_prior) - fuser.log_prior
    return tuple(
        name
        for k, name in enumerate(config.classes)
        if len(own := gains[labels == k, k]) >= 5 and own.mean() < -_BLIND * fuser.log_prior[k]
    )


def _peaks(comparison: SignalComparison, fuser: Fuser, outputs: Outputs) -> np.ndarray:
    """Return (signals,): the highest sum of discord that any part with that signal reaches."""
    members = comparison.parts.members
    evidence, quality = fuser.alone(outputs)
    evidence = evidence.swapaxes(1, 2)
    codes = np.where(quality.T > 0, 0, ABSENT)
    none = np.zeros(len(members), bool)
    found = comparison.compare(evidence, codes, evidence[:, :, :1], is_out=none)
    return (members.T * cusum(none, found.by_part).max(axis=1)).max(axis=1)


def margin(n_rows: float) -> float:
    """Return the factor by which to widen a range, since few rows show less of what is normal."""
    return 1 + 30 / n_rows


def rounded(value: float, scale: float = np.inf) -> float:
    """Keep two digits of `value`, or as many as two digits of `scale` need."""
    size = scale if np.isfinite(scale) else abs(value)
    return round(float(value), 1 - int(np.floor(np.log10(size)))) if size else 0.0
