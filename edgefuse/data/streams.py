"""Live input: each line is answered as it comes, and a bad one costs only itself."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.data.dataset import CellError, Dataset, listed, shown
from edgefuse.data.delimited import Delimited, find_header
from edgefuse.data.lines import Chunk, JsonLines, is_blank, is_json, parse_object, read_chunks
from edgefuse.data.messages import MessageReader
from edgefuse.data.tables import tidy, to_dataset
from edgefuse.errors import DataError

Answer = dict[str, Any] | Dataset | DataError
SOURCE = "the input"


def read_stream(
    stream: Any, config: Config, *, folder: Path | None = None, least_block: int = sys.maxsize
) -> Iterator[list[Answer]]:
    """Yield the lines that have arrived, each as its readings or as its error.

    When `least_block` or more arrive together, each run of good ones comes as one `Dataset`.
    The stream is binary, and holds JSON Lines or CSV with a header. Only a wrong header raises.
    """
    reader = _Stream(config, folder)
    for chunk in read_chunks(stream):
        if not reader.is_known:
            chunk = reader.find_format(chunk)
        read = reader.blocks if len(chunk.lines) >= least_block else reader.messages
        if answers := list(read(chunk) if reader.is_known else reader.neither(chunk)):
            yield answers


class _Stream:
    def __init__(self, config: Config, folder: Path | None) -> None:
        self.reader = MessageReader(config, folder)
        self.fields, self.folder = self.reader.fields, folder
        self.parser: JsonLines | Delimited = JsonLines(SOURCE, self.fields, folder)
        self.is_known = False  # whether a header or a JSON object has shown the format

    def find_format(self, chunk: Chunk) -> Chunk:
        """Look for a header or an object, and return the lines that are left to answer."""
        header = find_header(chunk.lines, self.fields)
        self.is_known = header is not None or any(map(is_json, chunk.lines))
        if header is None:
            return chunk
        self.fields.check_names(SOURCE, header.names)
        self.parser = Delimited(SOURCE, header, self.fields, self.folder)
        return chunk.cut(header.index + 1)

    def neither(self, chunk: Chunk) -> list[DataError]:
        return [
            DataError(
                f"{SOURCE}, line {number}: {shown(line[:200].decode(errors='replace'))} is neither "
                f"a JSON object nor a UTF-8 CSV header that names {listed(self.fields.needed)}."
            )
            for number, line in enumerate(chunk.lines, chunk.first)
            if not is_blank(line)
        ]

    def messages(self, chunk: Chunk) -> list[dict[str, Any] | DataError]:
        answers: list[dict[str, Any] | DataError] = []
        if isinstance(self.parser, Delimited):
            for block in self.blocks(chunk):
                answers += (
                    [block]
                    if isinstance(block, DataError)
                    else block.rows(self.reader.config.checks)
                )
            return answers
        for number, line in enumerate(chunk.lines, chunk.first):
            try:
                if not is_blank(line):
                    answers.append(self.reader.read(parse_object(line)))
            except CellError as error:
                answers.append(DataError(f"{SOURCE}, line {number}: {error}"))
        return answers

    def blocks(self, chunk: Chunk) -> list[Dataset | DataError]:
        """Read the lines together; if that fails, read each half, down to the bad lines."""
        try:
            table = self.parser.table(chunk, iter(()))
            if isinstance(self.parser, JsonLines):
                for key in set(table.names) - table.columns.keys():
                    self.reader.check_spare(key)
            tidied = tidy(table, self.fields)
            tidied.columns.pop("label", None)
            data = to_dataset(tidied, self.fields, self.reader.config, labelled=False)
            # A stray quotation mark must not join lines that would be apart had they come slowly.
            if not table.spans_lines:
                return [data] if data.n_rows else []
        except (DataError, CellError) as error:
            if len(chunk.lines) <= 1:
                place = f"{SOURCE}, line {chunk.first}: " if isinstance(error, CellError) else ""
                return [DataError(f"{place}{error}")]
        half = len(chunk.lines) // 2
        return self.blocks(chunk.cut(0, half)) + self.blocks(chunk.cut(half))
