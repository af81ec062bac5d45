from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import edgefuse
from edgefuse.cli import options, show

if TYPE_CHECKING:
    from edgefuse.runtime import Runtime

_BLOCK_ROWS, _BLOCK_ROWS_WITH_MODELS = 16_384, 256
_LEAST_FOR_A_BATCH = 8


@click.command("run")
@click.argument("artifact")
@click.argument("data", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines even on a terminal.")
@options.logging
@options.loading
def command(artifact: str, data: str | None, as_json: bool, **given: Any) -> None:
    """Decide on each row of DATA, or each line of stdin.

    Prints a table on a terminal, and JSON Lines in a pipe. On stdin each line is answered as it
    comes, and a bad one gets an error record.
    """
    with edgefuse.load(artifact, **options.with_log(given)) as runtime:
        answers = _from_stdin(runtime) if data in (None, "-") else _from_file(runtime, data)
        if as_json or not sys.stdout.isatty():
            for lines in answers:
                sys.stdout.write(lines)
                sys.stdout.flush()
        else:
            _as_table(answers, runtime.classes)


def _from_file(runtime: Runtime, path: Any) -> Iterator[str]:
    from edgefuse.data import read_blocks

    rows = _BLOCK_ROWS_WITH_MODELS if runtime.placements else _BLOCK_ROWS
    blocks = [path] if runtime.is_sequential else read_blocks(path, runtime.artifact.config, rows)
    for i, block in enumerate(blocks):
        # History and the watch go in the order of `time`, which needs all the rows at once.
        if not i and runtime.watches and getattr(block, "time", None) is not None:
            yield runtime.decide_batch(path).json_lines()
            return
        yield runtime.decide_batch(block).json_lines()


def _from_stdin(runtime: Runtime) -> Iterator[str]:
    from edgefuse.data import Dataset, read_stream

    config = runtime.artifact.config
    # Only `decide` keeps timeouts and the live clock, and models are answered sooner one by one.
    least_block = sys.maxsize if runtime.is_sequential or runtime.placements else _LEAST_FOR_A_BATCH
    for arrived in read_stream(
        sys.stdin.buffer, config, folder=Path.cwd(), least_block=least_block
    ):
        for item in arrived:
            if not isinstance(item, Dataset):
                yield _answer(runtime, item)
                continue
            try:
                yield runtime.decide_batch(item, live=True).json_lines()
            except edgefuse.DataError:
                yield from (_answer(runtime, row) for row in item.rows(config.checks))


def _answer(runtime: Runtime, readings: dict[str, Any] | Exception) -> str:
    try:
        if isinstance(readings, Exception):
            raise readings
        return json.dumps(runtime.decide(readings).to_dict()) + "\n"
    except edgefuse.DataError as error:
        return json.dumps({"error": str(error)}) + "\n"


def _as_table(answers: Iterator[str], classes: tuple[str, ...]) -> None:
    """Print row by row, since a stream has no end to wait for."""
    line = f"{{:>7}}  {{:<{min(max(5, *map(len, classes)), 30)}}}  {{:>10}}  {{:<7}}  {{}}"
    click.secho(
        line.format("Row", "Label", "Confidence", "Action", "Why, and what is missing"), bold=True
    )
    records = (json.loads(text) for lines in answers for text in lines.splitlines())
    for number, r in enumerate(records, 1):
        if "error" in r:
            click.secho(show.printable(f"{number:>7}  {r['error']}"), fg="red")
            continue
        notes = "; ".join(
            filter(None, [r["reason"], *(f"{name}: {why}" for name, why in r["missing"].items())])
        )
        cells = (
            r.get("id", number),
            r["label"] or "-",
            f"{r['confidence']:.1%}",
            r["action"],
            notes,
        )
        click.echo(show.printable(line.format(*cells)))
