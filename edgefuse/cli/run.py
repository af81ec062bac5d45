from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import edgefuse
from edgefuse.cli import live, options, show

if TYPE_CHECKING:
    from edgefuse.runtime import Runtime

Records = Iterable[dict[str, Any]]
_BLOCK_ROWS = 16_384
_BLOCK_ROWS_WITH_MODELS = 256  # so that the first answers come soon
_LEAST_FOR_A_BATCH = 8
_LONGEST_RECORDING_S = 1e8  # a larger time is a date


@click.command("run")
@click.argument("artifact")
@click.argument("data", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines even on a terminal.")
@click.option(
    "--table", metavar="FILE", help="Write the detections in recordings: .csv, or .txt for Raven."
)
@live.sources
@live.broker
@options.logging
@options.loading
def command(
    artifact: str, data: str | None, as_json: bool, table: str | None, **given: Any
) -> None:
    """Decide on DATA, stdin, cameras, microphones or recordings.

    Prints a table on a terminal, and JSON Lines in a pipe. On stdin each line is answered as it
    comes, and a bad one gets an error record.
    """
    own = live.Live.taken_from(given)
    own.check_beside(data)
    if table is not None and not (own.has_sources and table.lower().endswith((".csv", ".txt"))):
        raise edgefuse.ConfigError(
            "--table takes a name that ends in .csv or .txt, and needs --source or --sources."
        )
    with edgefuse.load(artifact, **options.with_log(**given)) as runtime:
        options.keep_inputs([table], artifact, own.file, own.log)
        write: Callable[[Records], None] = _write_json_lines
        if sys.stdout.isatty() and not (as_json or own.boxes):
            write = (lambda records: None) if table else _RowPrinter(runtime.classes).write
        if own.has_sources:
            own.run(runtime, lambda record: write([record]), table)
            return
        is_piped = data in (None, "-")
        answers = (
            _from_stdin(runtime, own.boxes) if is_piped else _from_file(runtime, data, own.boxes)
        )
        for records in answers:
            write(records)


def _write_json_lines(records: Records) -> None:
    sys.stdout.write("".join(f"{json.dumps(record)}\n" for record in records))
    sys.stdout.flush()


def _from_file(runtime: Runtime, path: Any, boxes: bool) -> Iterator[Records]:
    import numpy as np

    from edgefuse.data import read_blocks, read_data

    config = runtime.artifact.config
    n_rows = _BLOCK_ROWS_WITH_MODELS if runtime.placements else _BLOCK_ROWS
    for block in read_blocks(path, config, n_rows):
        # History and fault detection go in the order of `time`, which needs all the rows at once.
        if block.time is not None and (runtime.watches or config.is_sequential):
            data = read_data(path, config)
            is_timed = data.time is not None and not np.isnan(data.time).any()
            yield runtime.decide_batch(data, live=not is_timed).records(boxes)
            return
        yield runtime.decide_batch(block, live=True).records(boxes)


def _from_stdin(runtime: Runtime, boxes: bool) -> Iterator[Records]:
    from edgefuse.data import Dataset, read_stream

    config = runtime.artifact.config
    # Only `decide` keeps timeouts and the live clock, and models are answered sooner one by one.
    least_block = sys.maxsize if config.is_sequential or runtime.placements else _LEAST_FOR_A_BATCH
    for arrived in read_stream(
        sys.stdin.buffer, config, folder=Path.cwd(), least_block=least_block
    ):
        for item in arrived:
            if not isinstance(item, Dataset):
                yield _answer(runtime, item, boxes)
                continue
            try:
                yield runtime.decide_batch(item, live=True).records(boxes)
            except edgefuse.DataError:
                yield from (_answer(runtime, row, boxes) for row in item.rows(config.checks))


def _answer(runtime: Runtime, readings: dict[str, Any] | Exception, boxes: bool) -> Records:
    try:
        if isinstance(readings, Exception):
            raise readings
        return [runtime.decide(readings).to_dict(boxes)]
    except edgefuse.DataError as error:
        return [{"error": str(error)}]


class _RowPrinter:
    """Prints a table row by row, since a stream has no end to wait for."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        self._label_width = min(max(5, *map(len, classes)), 30)
        self._n_rows = 0

    def write(self, records: Records) -> None:
        for record in records:
            if not self._n_rows:
                when = "Time" if "time" in record else ""
                why = "Why, and what is missing"
                click.secho(
                    self._line("Row", when, "Label", "Confidence", "Action", why), bold=True
                )
            self._n_rows += 1
            if "error" in record:
                click.secho(show.printable(f"{self._n_rows:>7}  {record['error']}"), fg="red")
                continue
            remarks = [
                " ".join(record[key] for key in ("site", "task") if key in record),
                Path(record.get("file", "")).name,
                record["reason"],
                *(f"{name}: {why}" for name, why in record["missing"].items()),
            ]
            line = self._line(
                record.get("id", self._n_rows),
                _clock(record["time"]) if "time" in record else "",
                record["label"] or ", ".join(record.get("labels", ())) or "-",
                f"{record['confidence']:.1%}",
                record["action"],
                "; ".join(filter(None, remarks)),
            )
            click.echo(show.printable(line))

    def _line(
        self, row: int | str, when: str, label: str, confidence: str, action: str, why: str
    ) -> str:
        when = when and f"{when:>10}  "
        return f"{row:>7}  {when}{label:<{self._label_width}}  {confidence:>10}  {action:<7}  {why}"


def _clock(time_s: float) -> str:
    """Show the time of day, or how far into its recording a record is."""
    if time_s > _LONGEST_RECORDING_S:
        return time.strftime("%H:%M:%S", time.localtime(time_s))
    minutes, tenths = divmod(round(time_s * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"
