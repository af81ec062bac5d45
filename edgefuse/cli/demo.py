from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import edgefuse
from edgefuse.cli import show

if TYPE_CHECKING:
    from edgefuse.runtime import Runtime


@click.command("demo")
@click.option("--report", metavar="FILE.html", help="Also write the evaluation as one page.")
def command(report: str | None) -> None:
    """Fit, decide and evaluate on the built-in smartwatch example."""
    from edgefuse.cli.starter import EXAMPLE, example_config
    from edgefuse.data import read_data
    from edgefuse.report.tables import Table, percent

    config, left_out = example_config()
    show.say("Which of 7 shoulder exercises is the wearer of a smartwatch doing?", "bold")
    show.say("The models were trained, calibrated and tested on three separate sets of people.")
    if left_out:
        show.say(
            f"Running without {', '.join(left_out)}, whose runtime is not installed. `edgefuse "
            "doctor` says more."
        )
    with show.progress() as progress:
        artifact = edgefuse.fit(config, EXAMPLE / "fit.npz", progress=progress)
        result = edgefuse.evaluate(artifact, EXAMPLE / "test.npz", progress=progress)
    pairs = [
        *((name, s.raw, s.calibrated) for name, s in result.signals.items()),
        ("(fused)", result.uncalibrated, result.fused),
    ]
    rows = [
        [
            name,
            percent(after.accuracy),
            f"{before.confidence:.1%} > {after.confidence:.1%}",
            f"{before.ece:.3f} > {after.ece:.3f}",
        ]
        for name, before, after in pairs
        if before and after
    ]
    title = f"Before > after, on {result.fused.n_rows:,} windows from {result.n_groups} new people"
    show.table(Table(title, ["Signal", "Right", "Claims", "ECE"], rows, result.verdict[0]))
    data = read_data(EXAMPLE / "test.npz", artifact.config, labelled=True)
    with edgefuse.load(artifact) as runtime:
        _show_decisions(runtime, data.columns, data.labels)
        _show_dropouts(runtime, data.columns, data.labels)
    if report:
        show.say(f"\nWrote {result.report(report)}.")
    show.say(
        "\nNext: `edgefuse init DIR` copies this example, and `edgefuse init DIR MODEL...` starts "
        "from your own."
    )


def _show_decisions(runtime: Runtime, readings: dict[str, Any], labels: Any) -> None:
    from edgefuse.report.tables import Table, number, percent

    names, rows = list(runtime.artifact.config.signals), []
    for row in range(len(labels) // 10, len(labels), len(labels) // 5):
        d = runtime.decide({name: column[row] for name, column in readings.items()})
        label = str(d.label) + ("" if d.label == runtime.classes[labels[row]] else " (wrong)")
        rows.append(
            [
                label,
                d.action,
                percent(d.confidence),
                *(number(d.contributions.get(n), "+.1f") for n in names),
            ]
        )
    note = "Each signal's figure is the log-odds that it adds for the label, against the runner-up."
    show.table(Table("A few decisions", ["Label", "Action", "Sure", *names], rows, note, n_names=2))


def _show_dropouts(runtime: Runtime, readings: dict[str, Any], labels: Any) -> None:
    from edgefuse.report.tables import Table, percent

    config, rows, everything = runtime.artifact.config, [], runtime.decide_batch(readings)
    for lost in (None, *readings) if len(readings) > 1 else (None,):
        many = everything.without(n for n in config.signals if lost in config.readings_of(n))
        if many.used.any():
            right, acted = many.label_indexes == labels, many.actions == "act"
            figures = (
                right.mean(),
                many.confidences.mean(),
                acted.mean(),
                right[acted].mean() if acted.any() else None,
            )
            rows.append([f"no {lost}" if lost else "all", *map(percent, figures)])
    note = f"With no sensor at all, the action is {runtime.decide({}).action}."
    show.table(
        Table(
            "When a sensor drops out",
            ["Sensors", "Right", "Claims", "Acts on", "Right when acting"],
            rows,
            note,
        )
    )
