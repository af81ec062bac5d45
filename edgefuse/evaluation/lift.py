"""What each signal adds, and whether it is worth keeping."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import entr

from edgefuse.config.spec import Config
from edgefuse.evaluation.actions import answer_costs
from edgefuse.evaluation.answers import Answers, split_by, sum_by_class
from edgefuse.evaluation.intervals import is_clearly_over
from edgefuse.evaluation.replayer import Replayer
from edgefuse.evaluation.result import Lift, SignalScores
from edgefuse.fitting.model_costs import RunCosts
from edgefuse.runtime import Runtime
from edgefuse.runtime.graph import models_of

Measured = Mapping[str, tuple[float, float | None, float | None]]  # by signal: ms, MB and mJ
_LEAST_ROWS = 50  # to cut a signal on
_LEAST_POSITIVES = 10  # to judge a class on
# A rise in log loss, as (nats, share of the loss): the larger of the two applies.
_WORTH_KEEPING = (0.003, 0.005)
_NEGLIGIBLE = (0.01, 0.02)
_IN_ONE_CLASS = (0.05, 0.1)
_COST_SHARE = 0.03  # the least rise in the mean cost that counts
_ACTED_POINTS = 0.03  # the least fall in the share acted on that counts
_MORE_SPENT = 1.02  # times the time or energy; less may be noise
_RESTATES = 0.3  # the correlation of errors from which two signals are said to be alike


@dataclass
class _Run:
    """The system with some signals hidden: its answers, their costs, and what a decision spends."""

    answers: Answers
    costs: np.ndarray | None
    ms: float
    energy_mj: float


def lift_table(
    replayer: Replayer,
    sample: Replayer,
    runtime: Runtime,
    alone: dict[str, SignalScores],
    interest: list[int],
    measured: Measured,
    broken: Collection[str],
) -> dict[str, Lift]:
    """Return each signal's lift. `sample` is as many of the rows as fit in memory at once."""
    config = replayer.config
    truth = replayer.truth
    names = list(config.signals)
    profiled_ms = {name: ms for name, (ms, _, _) in measured.items()}
    runs = RunCosts.of(config, models_of(runtime.signals), profiled_ms)
    # (runs, 3): the ms, MB and mJ of each, however many signals share it; 0 if unknown.
    prices = np.nan_to_num(np.array([measured.get(own[0], (0, 0, 0)) for own in runs.names], float))
    prices[:, 0] = runs.ms

    def without(hidden: frozenset[int]) -> _Run:
        keep = np.array([s not in hidden for s in range(len(names))])
        batch = replayer.with_only(keep)
        answers = replayer.answers(batch)
        tried = keep if batch.skipped is None else keep & ~batch.skipped
        ran = (batch.used @ runs.needs) | (runs.is_gate & (tried @ runs.needs))
        ms, _, energy_mj = (np.average(ran[truth.rows], 0, truth.weights) @ prices).tolist()
        return _Run(answers, answer_costs(replayer, answers), ms, energy_mj)

    found = {}
    outputs = replayer.recalled.rows.outputs
    is_idle = [
        name in broken or x is None or (x[present] == x[present][:1]).all()
        for name, x, present in zip(names, outputs.values, outputs.present.T, strict=True)
    ]
    lifts = _cut_in_turn(config, without, interest, is_idle)
    each = zip(names, lifts, runs.needs, _restatements(sample), strict=True)
    for name, lift, own, (restates, correlation) in each:
        ms, memory_mb, energy_mj = (x or None for x in (own @ prices).tolist())
        scores = alone[name].calibrated
        cost = config.signals[name].cost
        found[name] = replace(
            lift,
            accuracy_alone=scores.accuracy if scores else None,
            restates=restates,
            correlation=correlation,
            permission=cost.permission,
            personal_data=cost.personal_data,
            ms=ms,
            memory_mb=memory_mb,
            energy_mj=energy_mj,
        )
    return found


def _cut_in_turn(
    config: Config,
    without: Callable[[frozenset[int]], _Run],
    interest: list[int],
    is_idle: list[bool],
) -> list[Lift]:
    """Judge each signal; `without` decides again with some signals hidden.

    Signals are cut one at a time, costliest first, and the rest are judged again without them. So
    of two copies, one stays. One that is absent, stuck or broken cannot be judged on these rows.
    """
    names = list(config.signals)
    specs = list(config.signals.values())

    def judged(cut: frozenset[int]) -> dict[int, Lift]:
        base = without(cut)
        left = {s: spec for s, spec in enumerate(specs) if s not in cut}
        evidence = [s for s, spec in left.items() if spec.is_evidence]
        found = {s: _lift(base, without(cut | {s}), config.classes, interest) for s in left}
        for s, spec in left.items():
            if spec.required or (s in evidence and len(evidence) <= config.fusion.min_signals):
                reason = "without it every decision would abstain"
                found[s] = replace(found[s], verdict="keep", reason=reason)
            elif is_idle[s]:
                reason = "it is absent, stuck or broken in these rows"
                found[s] = replace(found[s], verdict="cannot be judged", reason=reason)
        return found

    def expense(s: int) -> tuple[bool, bool, float, float, float]:
        cost = specs[s].cost
        lift = latest[s]
        saved = (-lift.energy_mj_change, -lift.ms_change, -lift.log_loss_change)
        return cost.personal_data, cost.permission is not None, *saved

    cut: frozenset[int] = frozenset()
    latest = table = judged(cut)
    while spare := [s for s, lift in latest.items() if lift.verdict == "cut"]:
        cut |= {max(spare, key=expense)}
        latest = judged(cut)
        gone = ", ".join(names[s] for s in sorted(cut))
        for s, lift in latest.items():
            if lift.verdict != table[s].verdict:
                reason = f"once {gone} is cut, {lift.reason}"
                table[s] = replace(table[s], verdict=lift.verdict, reason=reason)
    return list(table.values())


def _restatements(replayer: Replayer) -> list[tuple[str | None, float | None]]:
    """Return, for each signal, the other whose errors are most like its own, and their correlation.

    What the truth explains is taken out first, or any two good signals would look alike.
    """
    truth = replayer.truth
    (evidence, quality) = replayer.artifact.fuser.alone(replayer.rows.outputs)
    present = (quality[truth.rows] > 0).T  # (signals, answers)
    residuals = np.array([truth.table(own) for own in evidence])
    residuals -= residuals.mean(axis=2, keepdims=True)
    for cell in split_by(truth.cells).values():
        given = present[:, cell, None]
        own = residuals[:, cell] * given
        means = own.sum(axis=1) / np.maximum(given.sum(axis=1), 1)
        residuals[:, cell] = own - given * means[:, None]
    flat = residuals.reshape(len(residuals), -1)
    squares = (residuals**2).sum(axis=2) @ present.T  # of each, where each other is present
    correlations = flat @ flat.T / np.sqrt(np.maximum(squares * squares.T, 1e-30))
    np.fill_diagonal(correlations, 0)
    names = list(replayer.config.signals)
    return [
        (names[row.argmax()], min(float(row.max()), 1)) if row.max() >= _RESTATES else (None, None)
        for row in correlations
    ]


def _lift(base: _Run, reduced: _Run, classes: tuple[str, ...], interest: list[int]) -> Lift:
    """Judge a signal by the rule's own stakes first, and only then by log loss."""
    before = base.answers
    after = reduced.answers
    truth = base.answers.truth
    resampler = truth.resampler

    def change(old: np.ndarray, new: np.ndarray) -> tuple[float, tuple[float, float]]:
        return resampler.mean(np.subtract(new, old, dtype=float))

    accuracy, accuracy_interval = change(before.is_likeliest, after.is_likeliest)
    loss, (low, high) = change(before.log_loss, after.log_loss)
    acted, (_, most_acted) = change(before.acted, after.acted)
    # Where one outcome is nearly certain there are few nats to gain, so each counts for more.
    shares = np.bincount(truth.values, truth.weights) / truth.weights.sum()
    scale = min(1.0, entr(shares).sum() / np.log(2))
    worth, negligible = (
        max(scale * nats, share * resampler.average(before.log_loss))
        for nats, share in (_WORTH_KEEPING, _NEGLIGIBLE)
    )
    caught, is_in_doubt = _classes_at_stake(before, after, len(classes), interest)
    cost = None
    costs_more = False
    costs_no_more = False
    if base.costs is not None and reduced.costs is not None:
        cost, (least, most) = change(base.costs, reduced.costs)
        margin = _COST_SHARE * resampler.average(base.costs)
        costs_more = least > 0 and cost > margin
        costs_no_more = most <= margin
        is_in_doubt |= cost > margin
    is_enough = truth.n_rows() >= _LEAST_ROWS
    spends_more = (
        reduced.ms > _MORE_SPENT * base.ms or reduced.energy_mj > _MORE_SPENT * base.energy_mj
    )
    may_go = is_enough and not is_in_doubt
    catches = f"it catches {classes[caught or 0]!r}"
    findings = (
        (is_enough and costs_more, "keep", "the rule's mean cost rises without it"),
        (caught in interest, "keep", catches),
        (spends_more, "keep", "without it, early exit runs costlier signals more often"),
        (may_go and costs_no_more, "cut", "the rule's mean cost is no higher without it"),
        (is_enough and low > 0 and loss > worth, "keep", "log loss rises without it"),
        (caught is not None, "keep", catches),
        (most_acted < 0 and acted < -_ACTED_POINTS, "keep", "the rule acts less without it"),
        (may_go and high < negligible, "cut", "the others do as well without it"),
        (True, "too few rows", "these rows cannot show whether it helps"),
    )
    verdict, reason = next((verdict, reason) for holds, verdict, reason in findings if holds)
    return Lift(
        accuracy_alone=None,
        accuracy_change=accuracy,
        accuracy_interval=accuracy_interval,
        log_loss_change=loss,
        log_loss_interval=(low, high),
        verdict=verdict,  # type: ignore[arg-type]
        reason=reason,
        acted_change=acted,
        acted_wrongly_change=resampler.average(after.acted_wrongly)
        - resampler.average(before.acted_wrongly),
        cost_change=cost,
        ms_change=reduced.ms - base.ms,
        energy_mj_change=reduced.energy_mj - base.energy_mj,
    )


def _classes_at_stake(
    before: Answers, after: Answers, n_classes: int, interest: list[int]
) -> tuple[int | None, bool]:
    """Return a class whose own rows clearly suffer, and whether one of interest may."""
    truth = before.truth
    rise = after.log_loss - before.log_loss
    counts, losses, rises = (
        sum_by_class(truth.classes, n_classes, x) for x in (None, before.log_loss, rise)
    )
    nats, share = _IN_ONE_CLASS
    is_known = counts >= _LEAST_POSITIVES
    is_large = rises > np.maximum(nats * counts, share * losses)
    suspects = np.flatnonzero(is_known & is_large).tolist()

    def is_clear(k: int) -> bool:
        own = truth.classes == k
        mean, (low, _) = truth.resampler.take(own).mean(rise[own])
        # The allowance for looking at every class is made on rows: few groups could never bear it.
        low_by_row = mean - 2 * rise[own].std(ddof=1) / np.sqrt(counts[k])
        return low > 0 and is_clearly_over(0, mean, low_by_row, is_known.sum())

    suspects.sort(key=lambda k: (k not in interest, -rises[k] / counts[k]))
    return next(filter(is_clear, suspects), None), bool((~is_known | is_large)[interest].any())
