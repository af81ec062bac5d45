from __future__ import annotations

import sys
import zipfile
from typing import Any

import click

import edgefuse
from edgefuse.cli import options, show


@click.command("compare")
@click.argument("files", nargs=-1, required=True, metavar="OLD NEW | REPORT...")
@click.option("--data", metavar="ROWS", help="Labelled rows on which to compare two artifacts.")
@options.as_json
@options.report
@options.plot
@options.loading
def command(
    files: tuple[str, ...],
    data: str | None,
    as_json: bool,
    report: str | None,
    plot: str | None,
    **given: Any,
) -> None:
    """Compare two artifacts on the same rows, or boards' profiles.

    With --data, it exits 1 if NEW is clearly worse than OLD. Without it, it sets reports from
    `profile -o FILE` side by side.
    """
    options.keep_inputs([report, plot], *files, data)
    if data is None and not any(map(zipfile.is_zipfile, files)):
        from edgefuse.report.profile import ProfilesReport

        show.result(ProfilesReport(files), as_json, report, plot)
        return
    if data is None or len(files) != 2:
        raise click.UsageError("artifacts are compared as: edgefuse compare OLD NEW --data ROWS")
    old, new = files
    with show.progress() as progress:
        result = edgefuse.compare(old, new, data, progress=progress, **given)
    show.result(result, as_json, report, plot)
    sys.exit(int(result.worse))
