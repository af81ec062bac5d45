from __future__ import annotations

import sys

import click

from edgefuse.cli import options, show
from edgefuse.errors import LogError


@click.command("export")
@click.argument("log")
@click.option("-o", "--output", metavar="FILE", help="The CSV file to write; stdout by default.")
def command(log: str, output: str | None) -> None:
    """Write an audit log as CSV that is safe to open in a spreadsheet."""
    import tempfile
    from pathlib import Path

    from edgefuse.field.log.export import export_csv

    if output is None:
        export_csv(log, sys.stdout)
        return
    options.keep_inputs(output, log)
    try:
        with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)  # as private as the log
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                n_rows = export_csv(log, file)
            draft.replace(output)
    except OSError as error:
        raise LogError(f"cannot write {output}: {error.strerror}.") from None
    show.say(f"Wrote {n_rows:,} decisions to {output}.")
