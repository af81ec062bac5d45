from __future__ import annotations

import sys

import click

import edgefuse
from edgefuse.cli import options, show


@click.command("monitor")
@click.argument("logs", nargs=-1, required=True)
@options.as_json
@options.report
@click.option(
    "--band",
    type=click.Choice(["5", "10"]),
    default="10",
    show_default=True,
    help="The width of each band of confidence, in percentage points.",
)
def command(logs: tuple[str, ...], as_json: bool, report: str | None, band: str) -> None:
    """Check that confidence and limits still hold. Exits 1 on drift or a broken sensor."""
    options.keep_inputs([report], *logs)
    result = edgefuse.monitor(*logs, band=int(band))
    show.result(result, as_json, report)
    sys.exit(int(result.needs_attention))
