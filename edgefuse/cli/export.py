from __future__ import annotations

import sys
import tempfile
import zipfile
from pathlib import Path

import click

from edgefuse.cli import options, show
from edgefuse.errors import LogError

_OTHER_FORMATS = (".efz", ".tflite", ".lite", ".npz", ".db", ".yaml", ".yml", ".json", ".xlsx")
_CSV_START = '"id",'.encode("utf-8-sig")


@click.command("export")
@click.argument("source", metavar="ARTIFACT|LOG")
@click.option(
    "-o", "--output", metavar="FILE", help="What to write. A log goes to stdout without it."
)
@click.option(
    "--site", default="", metavar="NAME", help="The site whose calibration the graph gets."
)
@click.option("--task", default="", metavar="NAME", help="The task whose rule the graph gets.")
def command(source: str, output: str | None, site: str, task: str) -> None:
    """Write an artifact's fusion as ONNX, or an audit log as CSV."""
    options.keep_inputs([output], source)
    if site or task or zipfile.is_zipfile(source) or str(output).lower().endswith(".onnx"):
        _write_graph(source, output, site, task)
    else:
        _write_csv(source, output)


def _write_graph(artifact: str, output: str | None, site: str, task: str) -> None:
    from edgefuse.api import export

    if output is None:
        raise click.UsageError("name the graph to write, as in `-o fusion.onnx`.")
    written = export(artifact, output, site=site, task=task)
    show.say(
        f"Wrote {written.graph}, the names of its classes and inputs in {written.names}, and "
        f"examples to check a port with in {written.examples}."
    )
    for note in written.notes:
        show.say(note)


def _write_csv(log: str, output: str | None) -> None:
    from edgefuse.field.log.export import export_csv

    if output is None:
        export_csv(log, sys.stdout)
        return
    try:
        _check_csv_name(Path(output))
        with tempfile.TemporaryDirectory(dir=Path(output).parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)  # as private as the log
            with draft.open("w", encoding="utf-8-sig", newline="") as file:
                n_rows = export_csv(log, file)
            draft.replace(output)
    except OSError as error:
        raise LogError(f"cannot write {output}: {error.strerror}.") from None
    show.say(f"Wrote {n_rows:,} decision{'' if n_rows == 1 else 's'} to {output}.")


def _check_csv_name(output: Path) -> None:
    """Refuse the name of another format, or of a file that is neither a .csv nor an export."""
    suffix = output.suffix.lower()
    start = b""
    if suffix != ".csv" and output.is_file():
        with output.open("rb") as file:
            start = file.read(len(_CSV_START))
    if suffix in _OTHER_FORMATS or not _CSV_START.startswith(start):
        raise LogError(f"{output} is another kind of file; a log is exported as CSV. Name a .csv.")
