"""Whole data sets, blocks of them and plain records, from any source."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.config.values import MAX_NAME_CHARS, each, read_name, shown
from edgefuse.data.arrays import table_of_mapping, table_of_npz
from edgefuse.data.dataset import Conventions, Dataset, SourceTable, listed
from edgefuse.data.delimited import HEADER_LINES, Delimited, find_header, refuse_headless
from edgefuse.data.fields import Field, Fields
from edgefuse.data.folders import are_media_files, table_of_files, table_of_folder
from edgefuse.data.lines import JsonLines, LineChunk, is_json, read_chunks
from edgefuse.data.tidy import join, tidy, to_dataset
from edgefuse.data.times import refuse_unclear_times
from edgefuse.errors import DataError


def read_data(
    source: Any,
    config: Config,
    *,
    labelled: bool = False,
    others: tuple[str, ...] = (),
    learns: bool = False,
    live: bool = False,
) -> Dataset:
    """Read an `.npz`, CSV or JSON Lines file, a folder, a mapping of columns, or a data frame.

    With `labelled`, a label column is required. Without it, labels that cannot be read are left
    out and are no error. A label may also be one of `others`, which count on from the classes.
    With `learns`, the names that a reading gives its columns are added to `config.features`.
    `live` rows are a part of a longer stream.
    """
    if isinstance(source, Dataset):
        if labelled and source.labels is None:
            raise DataError(f"{source.source} has no labels. Give each row's true class.")
        return source
    fields = Fields.of(config, learns)
    wider = replace(config, classes=config.classes + others)
    data = to_dataset(read_table(source, fields), fields, wider, labelled)
    # A program's own arrays may hold its uptime, which passes through the range of days.
    if not (isinstance(source, Mapping) and (live or not (labelled or config.has_history))):
        refuse_unclear_times(data, config.has_history)
    return data


def read_blocks(source: Any, config: Config, rows: int) -> Iterator[Dataset]:
    """Yield what `read_data` returns in blocks of at most `rows`, never holding a whole text file.

    A block of JSON Lines lacks the columns that none of its lines has.
    """
    for data in [source] if isinstance(source, Dataset) else _datasets(source, config):
        for start in range(0, data.n_rows, rows):
            yield data.take(slice(start, start + rows))


def read_records(
    source: Any, required: Sequence[str], optional: Sequence[str] = ()
) -> list[tuple[int, dict[str, str]]]:
    """Read a plain table from a path or a binary stream, as (line number, {column: text}).

    Every record has every column, with "" where it is empty or an optional one is absent.
    """
    fields = Fields([Field(name, "row") for name in (*required, *optional)], required)
    table = read_table(source, fields)
    if table.n_rows and (lacking := [name for name in required if name not in table.columns]):
        raise DataError(
            f"{table.source} has no column called {listed(lacking)}. Found: {listed(table.names)}."
        )
    records: list[dict[str, str]] = [dict.fromkeys(fields.by_name, "") for _ in range(table.n_rows)]
    for name, column in table.columns.items():
        with table.locating_errors(name):
            for record, text in zip(records, each(column, _as_text), strict=True):
                record[name] = text
    numbers = range(1, table.n_rows + 1) if table.positions is None else table.positions.tolist()
    return list(zip(numbers, records, strict=True))


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=str)
    # A list of labels may be longer than any one name.
    return cell.strip() if isinstance(cell, str) and cell[MAX_NAME_CHARS:] else read_name(cell)


def read_table(source: Any, fields: Fields) -> SourceTable:
    """Return all of a source as one tidy table."""
    table = join(raw_tables(source, fields), fields)
    fields.check_names(table.source, table.names)
    return table


def raw_tables(source: Any, fields: Fields) -> Iterator[SourceTable]:
    """Yield a source's rows as one or more tables."""
    if hasattr(source, "keys"):
        yield table_of_mapping(source, fields)
    elif hasattr(source, "read"):
        yield from _text_tables(source, "the input", fields, None)
    elif are_media_files(paths := source if isinstance(source, list | tuple) else [source]):
        yield table_of_files([Path(path) for path in paths], fields)
    elif isinstance(source, str | os.PathLike):
        yield from _file_tables(Path(source), fields)
    else:
        raise DataError(
            "data must be the path of an .npz, CSV or JSON Lines file or of a folder, a mapping "
            f"from names to arrays, or a data frame, not {shown(source)}."
        )


def _datasets(source: Any, config: Config) -> Iterator[Dataset]:
    fields = Fields.of(config)
    known: set[str] = set()  # lines of JSON need not all have the same keys
    names = None
    for table in raw_tables(source, fields):
        if table.names != names and (table.names or not known):
            names = table.names
            fields.check_names(table.source, [*known, *names])
            known |= fields.named_in(names)
        yield to_dataset(tidy(table, fields), fields, config, labelled=False)


def _file_tables(path: Path, fields: Fields) -> Iterator[SourceTable]:
    try:
        if path.is_dir():
            yield table_of_folder(path, fields)
            return
        with path.open("rb") as file:
            start = file.peek(6)
            if path.suffix.lower() == ".npz" or start.startswith(b"PK\3\4"):
                yield table_of_npz(path, fields.find)
            elif start.startswith(b"\x93NUMPY"):
                raise DataError(
                    f"{path} is one array with no name. Save named arrays with np.savez: "
                    f"{listed(fields.needed)}."
                )
            else:
                yield from _text_tables(file, str(path), fields, path.absolute().parent)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}.") from None


def _text_tables(
    stream: Any, source: str, fields: Fields, folder: Path | None
) -> Iterator[SourceTable]:
    chunks = read_chunks(getattr(stream, "buffer", stream).read)
    head = next(chunks, LineChunk(1, []))
    start = b"".join(head.lines[:HEADER_LINES]).lstrip()
    if not start:
        raise DataError(f"{source} is empty.")
    parser: JsonLines | Delimited = JsonLines(source, fields, Conventions(folder))
    if header := find_header(head.lines, fields):
        parser = Delimited(source, header, fields, parser.conventions)
        head = head.cut(header.index + 1)
    elif not start.startswith(b"[") and not any(map(is_json, head.lines[:HEADER_LINES])):
        refuse_headless(source, head, fields)
    for chunk in chain([head], chunks):
        yield parser.table(chunk, chunks)
