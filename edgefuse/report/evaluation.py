"""An evaluation as people read it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from edgefuse.evaluation.result import Evaluation, Interval, Lift, Part, Scores
from edgefuse.report import diagrams
from edgefuse.report.page import Picture, Report
from edgefuse.report.tables import Table, number, percent
from edgefuse.report.verdict import conclude

_MOST_CLASSES = 30


class EvaluationReport(Report, Evaluation):
    """What `edgefuse.evaluate` returns."""

    @property
    def verdict(self) -> list[str]:
        """A few plain sentences, the most pressing first."""
        return conclude(self)

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "trustworthy": self.trustworthy, **asdict(self)}

    def heading(self) -> tuple[str, bool, list[str]]:
        return f"Evaluation on {self.data}", self.trustworthy, self.verdict

    def sections(self) -> list[Table | Picture]:
        stages = (("before", self.uncalibrated), ("after", self.fused))
        sources = [
            ["Data", f"{self.data}, {self.fused.n_rows:,} rows"],
            ["Artifact", f"{self.artifact_id}, fitted on {self.fitted_on}"],
            *([name, f"SHA-256 {digest}"] for name, digest in self.models.items()),
        ]
        return [
            Picture(
                "Does 90% mean 90%?",
                self._figure,
                "Bars are 95% intervals. Points on the dashed line are calibrated.",
                [diagrams.text_diagram(f"Reliability {n} calibration", s) for n, s in stages if s],
            ),
            score_table(self),
            lift_table(self),
            rival_table(self),
            Picture("Error against share acted on", lambda: diagrams.threshold_figure(self)),
            action_table(self),
            class_table(self),
            *part_table("site", self.sites),
            *part_table("task", self.tasks),
            Table("Where this came from", ["", ""], sources, n_names=2),
        ]

    def _figure(self) -> Any:
        return diagrams.reliability_figure(self)


def score_table(result: Evaluation) -> Table:
    rows = []
    for name, signal in result.signals.items():
        pairs = (("raw", signal.raw), ("calibrated", signal.calibrated))
        rows += [[name, stage, *_scores(scores)] for stage, scores in pairs if scores is not None]
    rows.append(["(fused)", "calibrated", *_scores(result.fused)])
    unit = "rows" if result.n_groups is None else f"{result.n_groups} groups"
    note = (
        f"± is half the 95% interval, from resampling {unit}. "
        "'If perfect' is the ECE of perfectly calibrated claims on as many rows."
    )
    return Table("Scores", ["Signal", "", *_HEADINGS], rows, note, n_names=2)


def part_table(kind: str, parts: dict[str, Part]) -> list[Table]:
    rows = [[name, *_scores(part.fused)] for name, part in parts.items()]
    return [Table(f"By {kind}", [kind.title(), *_HEADINGS], rows)] if rows else []


def class_table(result: Evaluation) -> Table:
    items, note = (
        list(result.classes.items()),
        "'Claimed' and 'Right' cover the rows given that label. 'Missed' were acted on as another "
        "class.",
    )
    if len(items) > _MOST_CLASSES:
        note += (
            f" These are the {_MOST_CLASSES} with the lowest recall; the JSON has all {len(items)}."
        )
        items = sorted(items, key=lambda item: 2 if item[1].recall is None else item[1].recall)[
            :_MOST_CLASSES
        ]
    rows = [
        [
            name,
            f"{c.n_rows:,}",
            *map(percent, (c.recall, c.claimed, c.precision, c.missed_by_acting)),
            number(c.ece),
        ]
        for name, c in items
    ]
    return Table(
        "By class", ["Class", "Rows", "Recall", "Claimed", "Right", "Missed", "ECE"], rows, note
    )


def lift_table(result: Evaluation) -> Table:
    rows = [
        [
            name,
            percent(lift.accuracy_alone),
            f"{100 * lift.accuracy_change:+.1f} ±{100 * _half(lift.accuracy_interval):.1f}",
            f"{lift.log_loss_change:+.3f} ±{_half(lift.log_loss_interval):.3f}",
            "-" if lift.restates is None else f"{lift.restates} ({lift.correlation:.2f})",
            _cost(lift),
            lift.verdict,
        ]
        for name, lift in result.lift.items()
    ]
    note = "What changes without the signal, with paired 95% intervals."
    note += "".join(f" {n}: {x.reason}." for n, x in result.lift.items() if x.reason[:4] == "once")
    return Table(
        "Lift",
        ["Signal", "Alone", "Accuracy", "Log loss", "Errs like", "Cost", "Verdict"],
        rows,
        note,
    )


def rival_table(result: Evaluation) -> Table:
    rows = [[name] for name in result.rivals["recorded"]]
    for table in result.rivals.values():
        for row, one in zip(rows, table.values(), strict=True):
            row += [percent(one.accuracy), number(one.log_loss), number(one.ece)]
    headings = ["Rule", "Accuracy", "Log loss", "ECE", "Dropped: accuracy", "Log loss", "ECE"]
    note = (
        "Every rule gets the same calibrated signals. "
        "'Dropped' loses each reading half the time, but keeps one."
    )
    return Table("Head to head", headings, rows, note)


def action_table(result: Evaluation) -> Table:
    actions = result.actions
    shares = ", ".join(f"{action} {share:.1%}" for action, share in actions.shares.items() if share)
    note = f"The rule in force: {actions.rule} Here: {shares}."
    if actions.error is not None and actions.interval is not None:
        low, high = actions.interval
        note += f" Wrong among acted: {actions.error:.1%} ({low:.1%} to {high:.1%})."
    if actions.worst_group is not None:
        note += f" Worst group: {actions.worst_group[0]!r}, {actions.worst_group[1]:.1%}."
    if actions.mean_cost is not None:
        note += f" Mean cost: {actions.mean_cost:.4g}."
    points = {}
    for threshold in (0.99, 0.95, 0.9, 0.8, 0.6, 0.0):
        if above := [point for point in actions.curve if point[0] >= threshold]:
            points[above[-1]] = list(map(percent, above[-1]))
    return Table(
        "Where to set the threshold",
        ["Threshold", "Acts on", "Wrong"],
        list(points.values()),
        note,
        n_names=0,
    )


_HEADINGS = ["Rows", "Accuracy", "Log loss", "Brier", "ECE", "If perfect", "MCE"]


def _scores(s: Scores) -> list[str]:
    return [
        f"{s.n_rows:,}",
        f"{s.accuracy:.1%} ±{100 * _half(s.intervals['accuracy']):.1f}",
        f"{s.log_loss:.3f} ±{_half(s.intervals['log_loss']):.3f}",
        number(s.brier),
        f"{s.ece:.3f} ±{_half(s.intervals['ece']):.3f}",
        number(s.ece_if_calibrated),
        number(s.mce),
    ]


def _half(interval: Interval) -> float:
    return (interval[1] - interval[0]) / 2


def _cost(lift: Lift) -> str:
    measured = [
        f"{x:.3g} {unit}"
        for x, unit in ((lift.ms, "ms"), (lift.memory_mb, "MB"), (lift.energy_mj, "mJ"))
        if x is not None
    ]
    return (
        ", ".join(filter(None, [*measured, lift.permission, "personal data" * lift.personal_data]))
        or "-"
    )
