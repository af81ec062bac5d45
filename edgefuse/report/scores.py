"""An evaluation's tables for engineers: scores, lift, rivals and thresholds."""

from __future__ import annotations

from edgefuse.evaluation.actions import ROUND_THRESHOLDS
from edgefuse.evaluation.result import Evaluation, Interval, Lift, Scores
from edgefuse.report.tables import TextTable, number, percent, ranged

_HEADINGS = ["Rows", "Accuracy", "Log loss", "Brier", "ECE", "ECE by chance", "MCE"]


def score_table(result: Evaluation) -> TextTable:
    rows = [
        [f"{name}, {stage}", *_scores(scores)]
        for name, signal in result.signals.items()
        for stage, scores in (("raw", signal.raw), ("calibrated", signal.calibrated))
        if scores is not None
    ]
    note = (
        "Log loss and Brier punish confident mistakes; lower is better. ECE and MCE are the "
        "average and the widest gap between confidence and accuracy. ± is half the 95% interval."
    )
    rows.append(["(fused)", *_scores(result.fused)])
    for name, part in (*result.sites.items(), *result.tasks.items()):
        rows.append([f"(fused) at {name}", *_scores(part.fused)])
    return TextTable("Scores", ["Signal", *_HEADINGS], rows, note)


def class_table(result: Evaluation) -> TextTable:
    note = (
        "Found: the share of the class that gets its label (recall). Claimed and Right: among the "
        "rows given that label (precision). Missed: with no person asked."
    )
    if not result.interest and not result.multi_label:
        note += " For one class's sensitivity and ROC curve, name it with --positive."
    rows = [
        [
            name,
            f"{c.n_rows:,}",
            *map(percent, (c.recall, c.claimed, c.precision, c.missed_by_acting)),
            number(c.ece),
        ]
        for name, c in result.classes.items()
    ]
    headings = ["Class", "Rows", "Found", "Claimed", "Right", "Missed", "ECE"]
    return TextTable("By class", headings, rows, note)


def lift_table(result: Evaluation) -> TextTable:
    rows = [
        [
            name,
            x.verdict,
            x.reason + (f"; its errors resemble {x.restates}'s" if x.restates else ""),
            _cost(x),
        ]
        for name, x in result.lift.items()
    ]
    note = (
        "A verdict holds while the other signals work; one that could be cut may be a useful "
        "spare. A sensor can be removed only if every signal that reads it can be cut. "
        f"Sensors that can be removed: {', '.join(result.spare_sensors) or 'none'}."
    )
    return TextTable("What each signal adds", ["Signal", "Verdict", "Why", "Costs"], rows, note, 4)


def change_table(result: Evaluation) -> TextTable:
    changes = [
        [
            name,
            f"{100 * x.accuracy_change:+.1f} ±{100 * _half(x.accuracy_interval):.1f}",
            f"{x.log_loss_change:+.3f} ±{_half(x.log_loss_interval):.3f}",
            f"{100 * x.acted_change:+.1f}",
            *(number(y or None, "+.3g") for y in (x.cost_change, x.ms_change, x.energy_mj_change)),
        ]
        for name, x in result.lift.items()
    ]
    headings = ["Without", "Right (points)", "Log loss", "Acts on (points)", "Cost", "ms", "mJ"]
    return TextTable("What changes without each signal", headings, changes)


def rival_table(result: Evaluation) -> TextTable:
    rows = [
        [name, kind, percent(one.accuracy), number(one.log_loss), number(one.ece)]
        for kind, table in result.rivals.items()
        for name, one in table.items()
    ]
    note = (
        "The usual ways of fusing, given the same calibrated signals. "
        "In 'dropped' rows each reading is lost half the time, but one is kept."
    )
    return TextTable(
        "Head to head", ["Method", "Rows", "Accuracy", "Log loss", "ECE"], rows, note, n_names=2
    )


def threshold_table(result: Evaluation) -> TextTable:
    actions = result.actions
    shares = ", ".join(
        f"{name} {percent(share)}" for name, share in actions.shares.items() if share
    )
    note = f"Under the rule in force: {shares}."
    note += " These count each yes or no, and not whole rows." if result.multi_label else ""
    if actions.error is not None:
        note += f" Wrong among actions: {ranged(actions.error, actions.interval)}."
    if (worst := actions.worst_group) and worst[1]:
        note += f" Worst group: {worst[0]!r}, {worst[1]:.1%}."
    if actions.mean_cost is not None:
        note += f" Mean cost: {actions.mean_cost:.4g}."
    points = {}
    for threshold in ROUND_THRESHOLDS:
        if above := [point for point in actions.curve if point[0] >= threshold]:
            named = f"{100 * threshold:g}% or more" if threshold else "any"
            points[above[-1]] = [named, *map(percent, above[-1][1:])]
    headings = ["Confidence", "Acts on", "Wrong among those"]
    return TextTable("Where to set the threshold", headings, list(points.values()), note)


def _scores(s: Scores) -> list[str]:
    return [
        f"{s.n_rows:,}",
        f"{percent(s.accuracy)} ±{100 * _half(s.intervals['accuracy']):.1f}",
        f"{s.log_loss:.3f} ±{_half(s.intervals['log_loss']):.3f}",
        number(s.brier),
        f"{s.ece:.3f} ±{_half(s.intervals['ece']):.3f}",
        number(s.ece_if_calibrated),
        number(s.mce),
    ]


def _half(interval: Interval) -> float:
    return (interval[1] - interval[0]) / 2


def _cost(lift: Lift) -> str:
    measured = ((lift.ms, "ms"), (lift.memory_mb, "MB"), (lift.energy_mj, "mJ"))
    parts = [f"{x:.3g} {unit}" for x, unit in measured if x is not None]
    parts += filter(None, (lift.permission, "personal data" if lift.personal_data else ""))
    return ", ".join(parts) or "-"
