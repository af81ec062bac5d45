from __future__ import annotations

import click

from edgefuse.cli import options, show


@click.command("compare")
@click.argument("reports", nargs=-1, required=True)
@options.as_json
@click.option("--plot", metavar="FILE", help="Draw them as .png, .svg or .pdf.")
def command(reports: tuple[str, ...], as_json: bool, plot: str | None) -> None:
    """Set reports from `profile -o FILE` side by side."""
    from edgefuse.report.profile import ProfilesReport

    show.result(ProfilesReport(reports), as_json, plot=plot)
