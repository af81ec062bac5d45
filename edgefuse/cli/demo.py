from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import edgefuse
from edgefuse.cli import options, show
from edgefuse.report.tables import TextTable, percent

if TYPE_CHECKING:
    from edgefuse.report.evaluation import EvaluationReport
    from edgefuse.runtime import Runtime


@click.command("demo")
@options.report
def command(report: str | None) -> None:
    """Fit, decide and evaluate on the built-in smartwatch example."""
    from edgefuse.data import read_data
    from edgefuse.profiling.example import EXAMPLE, example_config

    options.keep_inputs([report])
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
    _show_calibration(result)
    data = read_data(EXAMPLE / "test.npz", artifact.config, labelled=True)
    with edgefuse.load(artifact) as runtime:
        _show_decisions(runtime, data)
        _show_sensors(result)
        show.say(f"With no sensor at all, the action is {runtime.decide({}).action}.", "dim")
    if report:
        show.say(f"\nWrote {result.report(report)}.")
    show.say(
        "\nNext: `edgefuse init DIR` copies this example, and `edgefuse init DIR MODEL...` starts "
        "from your own."
    )


def _show_calibration(result: EvaluationReport) -> None:
    stages = {name: (s.raw, s.calibrated) for name, s in result.signals.items()}
    stages["all, fused"] = (result.uncalibrated, result.fused)
    rows = [
        [name, *map(percent, (after.accuracy, before.confidence, after.confidence))]
        for name, (before, after) in stages.items()
        if before and after
    ]
    title = f"On {result.fused.n_rows:,} windows from {result.n_groups} new people"
    headings = ["Model", "Is right", "Claims, uncalibrated", "Claims, calibrated"]
    show.table(TextTable(title, headings, rows, result.verdict[0]))


def _show_decisions(runtime: Runtime, data: Any) -> None:
    rows = []
    for row in range(data.n_rows // 10, data.n_rows, data.n_rows // 5):
        d = runtime.decide({name: column[row] for name, column in data.columns.items()})
        exercise = runtime.classes[data.labels[row]]
        rows.append([exercise, str(d.label), d.action, f"{d.confidence:.1%}"])
    headings = ["Exercise", "Label given", "Action", "Confidence"]
    show.table(TextTable("A few decisions", headings, rows, n_names=3))


def _show_sensors(result: EvaluationReport) -> None:
    from edgefuse.report.outcomes import sensor_states

    states = sensor_states(result)
    rows = [
        [name, *(f"{x:.1%}" for x in (t.acted - t.acted_wrongly, t.acted_wrongly, t.to_person))]
        for name, t in states.items()
    ]
    worst = ", ".join(
        f"{tried['frozen'].worst['acted_wrongly']:.1%} for {name}"
        for name, tried in result.sensors.items()
    )
    note = f"Frozen: the mean over several stuck values. The worst one acts wrongly on {worst}."
    headings = ["Sensors", "Acts rightly", "Acts wrongly", "Leaves to a person"]
    show.table(TextTable("When a sensor is absent, or breaks", headings, rows, note))
