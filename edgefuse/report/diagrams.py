"""The figures of an evaluation. Each is small enough to be read on a phone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.evaluation.result import Bin, Detection, Evaluation, Scores
from edgefuse.report.figures import BLUE, GREY, ORANGE, PALETTE, legend_below, new_figure
from edgefuse.report.tables import Table, percent
from edgefuse.report.verdict import case_name

_BAR_WIDTH, _MOST_SIGNALS, _SIDE_IN = 30, 15, 3.4
_Panel = tuple[str, Scores | None, Scores]


def reliability_panels(result: Evaluation) -> list[_Panel]:
    """Return the fusion, then each signal: its name, and its scores before and after."""
    each = [(name, s.raw, s.calibrated) for name, s in result.signals.items() if s.calibrated]
    together = ("All signals together", result.uncalibrated, result.fused)
    return [together, *each[: _MOST_SIGNALS * (len(result.signals) > 1)]]


def reliability_figure(result: Evaluation, panels: Sequence[_Panel]) -> Any:
    """Claimed against observed, before and after calibration."""
    n_columns = len(panels) if len(panels) <= 3 else 3 if len(panels) in (5, 6, 9) else 4
    n_rows = -(-len(panels) // n_columns)
    figure, entries = new_figure(_SIDE_IN * n_columns, _SIDE_IN * n_rows + 0.2), {}
    labels = {"xlabel": "Confidence claimed (%)", "ylabel": "Really right (%)"}
    if result.is_binary:
        name = case_name(result)[:20]
        labels = {"xlabel": f"Probability of {name} (%)", "ylabel": "Really so (%)"}
    for i, (name, before, after) in enumerate(panels, 1):
        axes = figure.add_subplot(n_rows, n_columns, i)
        diagonal(axes)
        if before is not None:
            entries["uncalibrated"] = points(axes, before.curve, ORANGE, has_bars=False)
        entries["calibrated"] = points(axes, after.curve, BLUE)
        axes.set_title(name[:34], parse_math=False, fontsize=11)
        axes.set(**labels)
        axes.xaxis.label.set_parse_math(False)
    legend_below(figure, entries, 2)
    return figure


def detection_figures(found: dict[str, Detection]) -> list[Any]:
    """ROC and precision-recall curves, a few classes to a pair. A dot marks the labels given."""
    drawn, figures = [item for item in found.items() if item[1].curve], []
    for start in range(0, len(drawn), len(PALETTE)):
        some = drawn[start : start + len(PALETTE)]
        pair = [new_figure(_SIDE_IN, _SIDE_IN + 0.2 * len(some)) for _ in range(2)]
        roc, pr = (figure.add_subplot() for figure in pair)
        diagonal(roc)
        legends: list[dict[str, Any]] = [{}, {}]
        for (name, d), colour in zip(some, PALETTE, strict=False):
            _, false_alarms, recall, precision = 100 * np.array(d.curve).T
            (line,) = roc.plot(np.r_[0, false_alarms], np.r_[0, recall], c=colour, lw=1.5)
            pr.plot(np.r_[0, recall], np.r_[precision[0], precision], c=colour, lw=1.5, ds="steps")
            legends[0][f"{name[:24]} (AUROC {d.auroc:.3f})"] = line
            legends[1][f"{name[:24]} (area {d.average_precision:.3f})"] = line
            if d.sensitivity and d.specificity is not None and d.ppv is not None:
                dot = {"marker": "o", "c": colour, "mec": "white", "ms": 8, "zorder": 3}
                roc.plot(100 - 100 * d.specificity, 100 * d.sensitivity, **dot)
                pr.plot(100 * d.sensitivity, 100 * d.ppv, **dot)
        roc.set_title("ROC curve", fontsize=11)
        pr.set_title("Precision-recall curve", fontsize=11)
        roc.set(xlabel="False alarms (1 - specificity, %)", ylabel="Found (sensitivity, %)")
        pr.set(xlabel="Found (recall, %)", xlim=(-2, 102))
        pr.set(ylabel="Flags that are right (precision, %)", ylim=(-2, 102))
        for figure, entries in zip(pair, legends, strict=True):
            legend_below(figure, entries)
        figures += pair
    return figures


def threshold_figure(result: Evaluation) -> Any:
    """Error among the rows acted on, against their share, as the threshold falls."""
    figure, actions = new_figure(_SIDE_IN, _SIDE_IN + 0.2), result.actions
    axes = figure.add_subplot()
    _, shares, errors = 100 * np.array(actions.curve).reshape(-1, 3).T
    # The best that any threshold acting on as many rows gives, so that the line only rises.
    errors = np.minimum.accumulate(errors[::-1])[::-1]
    entries = {"any threshold": axes.plot(shares, errors, color=BLUE)[0]}
    # Where nearly every row is easy, all that matters is at the far right.
    start = min([*shares[errors > 0.1 * errors.max(initial=0)], 100 * actions.shares["act"]])
    span = min(max(2 * (100 - start), 0.1), 100)
    if actions.error is not None:
        at = (100 * actions.shares["act"], 100 * actions.error)
        entries["the rule in force"] = axes.plot(*at, "o", color=ORANGE, clip_on=False)[0]
    axes.set(xlabel="Acted on (%)", ylabel="Wrong among those (%)", ylim=(0, None))
    axes.set_xlim(100 - span, 100 + span / 50)
    axes.set_title("Acting more, against mistakes", fontsize=11)
    legend_below(figure, entries, 2)
    return figure


def text_diagram(title: str, scores: Scores) -> Table:
    """Return a reliability diagram in text."""
    rows = []
    for b in scores.curve:
        low, high, observed, claimed = (
            round(x * _BAR_WIDTH) for x in (*b.interval, b.observed, b.claimed)
        )
        bar = ["-" if low <= i <= high else " " for i in range(_BAR_WIDTH + 1)]
        bar[claimed], bar[observed] = "|", "+" if observed == claimed else "o"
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
    return Table(
        title, ["Band", "Rows", "Claimed", "Observed", f"0%{'100%':>{_BAR_WIDTH + 1}}"], rows, note
    )


def diagonal(axes: Any) -> None:
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    axes.set(xlim=(-2, 102), ylim=(-2, 102), ylabel="Observed (%)")


def points(axes: Any, bins: Sequence[Bin], colour: str, has_bars: bool = True) -> Any:
    """Draw bins as dots that grow with their rows, with their 95% intervals; return the line."""
    table = np.array([(b.claimed, b.observed, *b.interval, b.n_rows) for b in bins]).reshape(-1, 5)
    claimed, observed, low, high, counts = 100 * table.T
    if has_bars:
        axes.vlines(claimed, low, high, color=colour, alpha=0.25, linewidth=1.5)
    axes.scatter(
        claimed, observed, 10 + 70 * np.sqrt(counts / counts.sum()), colour, clip_on=False, zorder=3
    )
    return axes.plot(claimed, observed, color=colour, linewidth=1.4)[0]
