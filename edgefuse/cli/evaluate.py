from __future__ import annotations

from typing import Any

import click

import edgefuse
from edgefuse.cli import options, show


@click.command("evaluate")
@click.argument("artifact")
@click.argument("data")
@options.as_json
@options.report
@click.option("--title", metavar="TEXT", help="The report's heading.")
@options.plot
@click.option(
    "--bins", type=int, default=15, show_default=True, help="Bins for calibration error (ECE, MCE)."
)
@click.option("--equal-mass", is_flag=True, help="Give the bins equal counts, not equal widths.")
@click.option(
    "--positive",
    multiple=True,
    metavar="CLASS",
    help="A class to be found, such as a defect. Default: all but the normal class, or those "
    "under `max_miss`.",
)
@options.profile_file
@options.loading
def command(
    artifact: str,
    data: str,
    as_json: bool,
    report: str | None,
    title: str | None,
    plot: str | None,
    **given: Any,
) -> None:
    """Test an artifact on labelled rows.

    It shows whether limits are met, the mistakes, what a broken sensor would do, and calibration.
    DATA is a labelled file, a folder or an audit log.
    """
    if title and not report:
        raise click.UsageError("--title is the heading of a report. Give --report FILE.html too.")
    options.keep_inputs([report, plot], artifact, data)
    with show.progress() as progress:
        result = edgefuse.evaluate(artifact, data, progress=progress, **given)
    show.result(result, as_json, report, plot, title)
