"""What each signal adds, and whether it is worth keeping."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.evaluation.result import Lift
from edgefuse.evaluation.scores import Resampler, RowScores

_LEAST_ROWS = 50
# A rise in log loss, as (nats, share of the loss): the larger of the two applies.
_WORTH_KEEPING, _NEGLIGIBLE = (0.003, 0.005), (0.01, 0.02)
_RESTATES = 0.3


def lift_table(
    config: Config,
    without: Callable[[frozenset[int]], RowScores],
    resampler: Resampler,
    costs_ms: Sequence[float | None],
) -> list[Lift]:
    """Return each signal's lift; `without` scores the system with some signals hidden.

    Signals are cut one at a time, dearest first, and the rest are judged again without them. So
    of two copies, one stays.
    """
    names, specs = list(config.signals), list(config.signals.values())

    def judged(cut: frozenset[int]) -> dict[int, Lift]:
        base = without(cut)
        left = [
            s
            for s, spec in enumerate(specs)
            if s not in cut and not spec.context and spec.kind != "history"
        ]
        found = {
            s: _lift(base, without(cut | {s}), resampler) for s in range(len(specs)) if s not in cut
        }
        for s, lift in found.items():
            if specs[s].required or (s in left and len(left) <= config.fusion.min_signals):
                lift.verdict, lift.reason = "keep", "without it every decision would abstain"
        return found

    def dearness(s: int) -> tuple[bool, bool, float, float]:
        cost = specs[s].cost
        return (
            cost.personal_data,
            cost.permission is not None,
            costs_ms[s] or 0,
            -table[s].log_loss_change,
        )

    cut: frozenset[int] = frozenset()
    latest = table = judged(cut)
    while spare := [s for s, lift in latest.items() if lift.verdict == "cut"]:
        cut |= {max(spare, key=dearness)}
        latest = judged(cut)
        gone = ", ".join(names[s] for s in sorted(cut))
        for s, lift in latest.items():
            if lift.verdict != table[s].verdict:
                table[s].verdict, table[s].reason = (
                    lift.verdict,
                    f"once {gone} is cut, {lift.reason}",
                )
    return list(table.values())


def restatements(
    evidence: np.ndarray, present: np.ndarray, labels: np.ndarray
) -> list[tuple[int, float] | None]:
    """Return, for each signal, the other whose errors are most like its own, and their correlation.

    `evidence` is (signals, rows, classes). What the true class explains is taken out first, or any
    two good signals would look alike.
    """
    residuals = evidence - evidence.mean(axis=2, keepdims=True)
    n_signals, _, n_classes = residuals.shape
    for s, own in enumerate(residuals):
        sums = np.zeros((n_classes, n_classes), np.float32) if n_classes <= 1000 else None
        if sums is not None:
            np.add.at(sums, labels, own)
            own -= (sums / np.maximum(np.bincount(labels, present[:, s], n_classes), 1)[:, None])[
                labels
            ]
        own *= present[:, s, None]
    flat, squares = (
        residuals.reshape(n_signals, -1),
        (residuals**2).sum(axis=2) @ present.astype(np.float32),
    )
    correlations = flat @ flat.T / np.sqrt(np.maximum(squares * squares.T, 1e-30))
    np.fill_diagonal(correlations, 0)
    best = correlations.argmax(axis=1).tolist()
    return [
        (t, min(float(correlations[s, t]), 1)) if correlations[s, t] >= _RESTATES else None
        for s, t in enumerate(best)
    ]


def _lift(base: RowScores, reduced: RowScores, resampler: Resampler) -> Lift:
    rows = base.given
    accuracy = resampler.mean(reduced.right.astype(np.float32) - base.right, rows, -1, 1)
    change, (low, high) = loss = resampler.mean(reduced.log_loss - base.log_loss, rows, -np.inf)
    worth, negligible = (
        max(nats, share * float(base.log_loss.mean()))
        for nats, share in (_WORTH_KEEPING, _NEGLIGIBLE)
    )
    if len(rows) >= _LEAST_ROWS and low > 0 and change > worth:
        return Lift(None, *accuracy, *loss, "keep", "log loss rises without it")
    if len(rows) >= _LEAST_ROWS and high < negligible:
        return Lift(None, *accuracy, *loss, "cut", "the others do as well without it")
    return Lift(None, *accuracy, *loss, "too few rows", "it may or may not help")
