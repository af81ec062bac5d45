"""The figures of an evaluation. Each is small enough to be read on a phone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.evaluation.result import Bin, Detection, Evaluation, Scores
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.tables import TextTable, percent
from edgefuse.report.verdict import positive_name

_BAR_WIDTH = 30
_MOST_SIGNALS = 15
_SIDE_IN = 3.4
_LIMITS = (-2, 102)  # of an axis in percent
_Panel = tuple[str, Scores | None, Scores]


def reliability_panels(result: Evaluation) -> list[_Panel]:
    """Return the fusion, then each signal: its name, and its scores before and after."""
    each = [(name, s.raw, s.calibrated) for name, s in result.signals.items() if s.calibrated]
    together = ("All signals together", result.uncalibrated, result.fused)
    return [together, *each[:_MOST_SIGNALS]] if len(result.signals) > 1 else [together]


def reliability_figure(result: Evaluation, panels: Sequence[_Panel]) -> Any:
    """Claimed against observed, before and after calibration."""
    n_columns = min(len(panels), 3)
    n_rows = math.ceil(len(panels) / n_columns)
    figure = new_figure(_SIDE_IN * n_columns, _SIDE_IN * n_rows)
    for i, (name, before, after) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, i)
        diagonal(axes)
        if before is not None:
            points(axes, before.curve, ORANGE, "uncalibrated", has_bars=False)
        points(axes, after.curve, BLUE, "calibrated")
        axes.set_title(name[:34], parse_math=False)
        claimed = (
            f"Probability of {positive_name(result)[:20]}" if result.is_binary else "Confidence"
        )
        axes.set_xlabel(f"{claimed} (%)", parse_math=False)
        axes.set_ylabel("Observed (%)")
        axes.legend()
    return figure


def detection_figure(name: str, found: Detection) -> Any:
    """The ROC and precision-recall curves of one class. A dot marks the labels given."""
    figure = new_figure(1.5 * _SIDE_IN, 0.85 * _SIDE_IN)
    figure.suptitle(name[:50], parse_math=False)
    roc, pr = figure.subplots(1, 2)
    origin = (1, 0, 0, found.curve[0][3])
    _, false_alarms, recall, precision = 100 * np.array([origin, *found.curve]).T
    diagonal(roc)
    roc.plot(false_alarms, recall, c=BLUE)
    pr.step(recall, precision, c=BLUE)
    if found.sensitivity and found.specificity and found.ppv:
        roc.plot(100 - 100 * found.specificity, 100 * found.sensitivity, "o", c=ORANGE)
        pr.plot(100 * found.sensitivity, 100 * found.ppv, "o", c=ORANGE)
    roc.set(title=f"ROC: area {found.auroc:.3f}", xlabel="False alarms (%)", ylabel="Found (%)")
    pr.set(title=f"Precision-recall: {found.average_precision:.3f}", xlim=_LIMITS, ylim=_LIMITS)
    pr.set(xlabel="Found (%)", ylabel="Precision (%)")
    return figure


def threshold_figure(result: Evaluation) -> Any:
    """Error among the rows acted on, against their share, as the threshold falls."""
    figure = new_figure(_SIDE_IN, _SIDE_IN)
    actions = result.actions
    axes = figure.add_subplot()
    _, shares, errors = 100 * np.array(actions.curve).reshape(-1, 3).T
    # The best that any threshold acting on as many rows gives, so that the line only rises.
    errors = np.minimum.accumulate(errors[::-1])[::-1]
    axes.plot(shares, errors, color=BLUE, label="any threshold")
    # Where nearly every row is easy, all that matters is at the far right.
    acted = 100 * actions.shares["act"]
    start = shares[errors > 0.1 * errors.max(initial=0)].min(initial=acted)
    span = min(max(2 * (100 - start), 0.1), 100)
    if actions.error is not None:
        axes.plot(acted, 100 * actions.error, "o", c=ORANGE, clip_on=False, label="this rule")
    axes.set(xlabel="Acted on (%)", ylabel="Wrong among those (%)", ylim=(0, None))
    axes.set_xlim(100 - span, 100 + span / 50)
    axes.set_title("Acting more, against mistakes")
    axes.legend()
    return figure


def text_diagram(title: str, scores: Scores) -> TextTable:
    """Return a reliability diagram in text."""
    rows = []
    for b in scores.curve:
        low, high, observed, claimed = (
            round(x * _BAR_WIDTH) for x in (*b.interval, b.observed, b.claimed)
        )
        bar = ["-" if low <= i <= high else " " for i in range(_BAR_WIDTH + 1)]
        bar[claimed] = "|"
        bar[observed] = "+" if observed == claimed else "o"
        rows.append(
            [
                f"{b.low:.0%}-{b.high:.0%}",
                f"{b.n_rows:,}",
                percent(b.claimed),
                percent(b.observed),
                f"[{''.join(bar)}]",
            ]
        )
    note = "| claimed, o observed, + both, --- the 95% interval of observed."
    return TextTable(
        title, ["Band", "Rows", "Claimed", "Observed", f"0%{'100%':>{_BAR_WIDTH + 1}}"], rows, note
    )


def diagonal(axes: Any) -> None:
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    axes.set(xlim=_LIMITS, ylim=_LIMITS)


def points(axes: Any, bins: Sequence[Bin], colour: str, label: str, has_bars: bool = True) -> None:
    """Draw bins as dots that grow with their rows, with their 95% intervals."""
    table = np.array([(b.claimed, b.observed, *b.interval, b.n_rows) for b in bins]).reshape(-1, 5)
    claimed, observed, low, high, counts = 100 * table.T
    if has_bars:
        axes.vlines(claimed, low, high, color=colour, alpha=0.25)
    axes.scatter(claimed, observed, 10 + 70 * np.sqrt(counts / counts.sum()), colour, clip_on=False)
    axes.plot(claimed, observed, color=colour, label=label)
