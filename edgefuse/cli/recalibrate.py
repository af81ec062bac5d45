from __future__ import annotations

import click

import edgefuse
from edgefuse.cli import options, show
from edgefuse.report.tables import TextTable, number


@click.command("recalibrate")
@click.argument("artifact")
@click.argument("data", nargs=-1, required=True)
@options.output
@options.scope
def command(artifact: str, data: tuple[str, ...], output: str, site: str, task: str) -> None:
    """Fit a small correction for each site and task.

    DATA is any number of audit logs and labelled files. A correction is kept only if it helps on
    held-out rows, and the thresholds are renewed with it.
    """
    options.keep_inputs([output], *data)
    with show.progress() as progress:
        result = edgefuse.recalibrate(artifact, *data, site=site, task=task, progress=progress)
    result.save(output)
    rows = [
        [
            o.site or "(any)",
            o.task or "(any)",
            f"{o.n_rows:,}",
            f"{number(o.log_loss_before)} > {number(o.log_loss_after)}",
            f"{number(o.ece_before)} > {number(o.ece_after)}",
            "yes" if o.kept else "no",
        ]
        for o in result.outcomes
    ]
    show.say(f"Wrote {output}. New corrections: {sum(o.kept for o in result.outcomes)}.")
    show.table(
        TextTable(
            "Before > after, on held-out rows",
            ["Site", "Task", "Rows", "Log loss", "ECE", "Kept"],
            rows,
            n_names=2,
        )
    )
    show.warn(result.warnings)
