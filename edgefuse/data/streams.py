"""Live input: each line is answered as it comes, and a bad one costs only itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.config.values import CellError, shown
from edgefuse.data.dataset import Conventions, Dataset, listed
from edgefuse.data.delimited import Delimited, find_header
from edgefuse.data.lines import JsonLines, LineChunk, is_blank, is_json, parse_object, read_chunks
from edgefuse.data.messages import MessageReader
from edgefuse.data.tidy import tidy, to_dataset
from edgefuse.data.times import refuse_unclear_times
from edgefuse.errors import DataError

Arrival = dict[str, Any] | Dataset | DataError
SOURCE = "the input"


def read_stream(
    stream: Any, config: Config, *, folder: Path | None = None, least_block: int = sys.maxsize
) -> Iterator[list[Arrival]]:
    """Yield the lines that have arrived, each as its readings or as its error.

    When `least_block` or more arrive together, each run of good ones comes as one `Dataset`.
    The stream is binary, and holds JSON Lines or CSV with a header. Only a wrong start raises.
    """
    reader = MessageReader(config, folder)
    fields = reader.fields
    conventions = Conventions(folder)
    parser: JsonLines | Delimited | None = None  # until a header or an object shows the format
    for chunk in read_chunks(getattr(stream, "read1", stream.read)):
        if parser is None and (header := find_header(chunk.lines, fields)):
            fields.check_names(SOURCE, header.names)
            parser = Delimited(SOURCE, header, fields, conventions)
            chunk = chunk.cut(header.index + 1)
            for block in _blocks(chunk, parser, config) if config.has_history else ():
                if isinstance(block, Dataset):  # a saved sheet comes in one piece
                    refuse_unclear_times(block, needs_seconds=True)
        elif parser is None and any(map(is_json, chunk.lines)):
            parser = JsonLines(SOURCE, fields, conventions)
        arrived: list[Arrival] = []
        if parser is not None and len(chunk.lines) >= least_block:
            arrived += _blocks(chunk, parser, config)
        elif isinstance(parser, Delimited):
            for block in _blocks(chunk, parser, config):
                arrived += [block] if isinstance(block, DataError) else block.rows(config.checks)
        else:
            arrived += [
                _message(reader, number, line, is_neither=parser is None)
                for number, line in enumerate(chunk.lines, chunk.first)
                if not is_blank(line)
            ]
        if arrived:
            yield arrived


def _message(reader: MessageReader, number: int, line: bytes, is_neither: bool) -> Arrival:
    try:
        if is_neither:
            raise CellError(
                f"{shown(line[:200].decode(errors='replace'))} is neither a JSON object "
                f"nor a UTF-8 CSV header that names {listed(reader.fields.needed)}."
            )
        return reader.read(parse_object(line))
    except CellError as error:
        return DataError(f"{SOURCE}, line {number}: {error}")


def _blocks(
    chunk: LineChunk, parser: JsonLines | Delimited, config: Config
) -> list[Dataset | DataError]:
    """Read the lines together; if that fails, read each half, down to the bad lines."""
    try:
        # A stray quotation mark must not join lines that would be apart had they come slowly.
        table = parser.table(chunk, None)
        for key in table.names if isinstance(parser, JsonLines) else ():
            parser.fields.check_key(key)
        table = tidy(table, parser.fields)
        table.columns.pop("label", None)
        return [to_dataset(table, parser.fields, config, labelled=False)] if table.n_rows else []
    except DataError as error:
        if len(chunk.lines) <= 1:
            lacks_line = type(error) is CellError
            return [DataError(f"{SOURCE}, line {chunk.first}: {error}") if lacks_line else error]
    half = len(chunk.lines) // 2
    return _blocks(chunk.cut(0, half), parser, config) + _blocks(chunk.cut(half), parser, config)
