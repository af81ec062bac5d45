"""Reliability diagrams, and the curve of error against the share acted on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.evaluation.result import Bin, Evaluation, Scores
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.tables import Table, percent

_BAR_WIDTH = 30
_MOST_SIGNALS = 15


def reliability_figure(result: Evaluation) -> Any:
    """Claimed against observed, before and after: the fusion, then each signal."""
    panels = [("Fused", result.uncalibrated, result.fused)]
    if len(result.signals) > 1:
        panels += [
            (name, s.raw, s.calibrated) for name, s in result.signals.items() if s.calibrated
        ][:_MOST_SIGNALS]
    n_columns = len(panels) if len(panels) <= 3 else 3 if len(panels) in (5, 6, 9) else 4
    n_rows = -(-len(panels) // n_columns)
    figure = new_figure(3.6 * n_columns, 4.0 * n_rows)
    grid = figure.add_gridspec(2 * n_rows, n_columns, height_ratios=[4, 1] * n_rows)
    for i, (name, before, after) in enumerate(panels):
        row, column = divmod(i, n_columns)
        _panel(
            figure.add_subplot(grid[2 * row, column]),
            figure.add_subplot(grid[2 * row + 1, column]),
            name,
            before,
            after,
        )
    return figure


def threshold_figure(result: Evaluation) -> Any:
    """Error among the rows acted on, against their share, as the threshold falls."""
    figure, actions = new_figure(6.5, 3.2), result.actions
    axes = figure.add_subplot()
    _, shares, errors = 100 * np.array(actions.curve).reshape(-1, 3).T
    axes.plot(shares, errors, color=BLUE, label="any threshold")
    if actions.error is not None:
        axes.plot(
            100 * actions.shares["act"],
            100 * actions.error,
            "o",
            color=ORANGE,
            label="the rule in force",
            clip_on=False,
        )
    axes.set(
        xlabel="Rows acted on (%)", ylabel="Wrong among those (%)", xlim=(0, 101), ylim=(0, None)
    )
    axes.legend(frameon=False)
    return figure


def text_diagram(title: str, scores: Scores) -> Table:
    """Return a reliability diagram in text."""
    rows = []
    for b in scores.reliability:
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


def _panel(curve: Any, counts: Any, name: str, before: Scores | None, after: Scores) -> None:
    diagonal(curve)
    for stage, scores, colour, side in (("before", before, ORANGE, -1), ("after", after, BLUE, 1)):
        if scores is not None:
            bins = scores.reliability
            points(curve, bins, colour, f"{stage}: ECE {scores.ece:.3f}")
            middles, widths = (
                [50 * (b.low + b.high) for b in bins],
                [40 * side * (b.high - b.low) for b in bins],
            )
            counts.bar(middles, [b.n_rows for b in bins], widths, align="edge", color=colour)
    curve.set_title(name[:40], parse_math=False, fontsize=11)
    curve.legend(frameon=False, loc="upper left")
    curve.tick_params(labelbottom=False)
    counts.set(xlim=curve.get_xlim(), xlabel="Claimed (%)", ylabel="Rows")


def diagonal(axes: Any) -> None:
    axes.plot([0, 100], [0, 100], "--", color=GREY, linewidth=1)
    axes.set(xlim=(0, 102), ylim=(0, 102), ylabel="Observed (%)")


def points(axes: Any, bins: Sequence[Bin], colour: str, label: str | None) -> None:
    claimed, observed, low, high = (
        100 * np.array([(b.claimed, b.observed, *b.interval) for b in bins]).reshape(-1, 4).T
    )
    axes.vlines(claimed, low, high, color=colour, alpha=0.35, linewidth=1.2)
    axes.plot(claimed, observed, "o-", color=colour, markersize=4, linewidth=1.3, label=label)
