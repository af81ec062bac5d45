"""Bytes as they arrive, cut into lines; and lines of JSON."""

from __future__ import annotations

import codecs
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from edgefuse.config.values import CellError, shown
from edgefuse.data.dataset import Conventions, SourceTable
from edgefuse.data.fields import Fields
from edgefuse.errors import DataError
from edgefuse.limits import MAX_LINE_BYTES, MAX_LINE_LISTS, MAX_LINE_VALUES, MAX_NESTING

CHUNK_BYTES = 1 << 18  # larger chunks keep parsed rows alive long enough to slow the collector

_ADVICE = 'Write one whole object a line, as in {"name": [0.1, 0.9]}.'
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")  # as int8
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class LineChunk(NamedTuple):
    """Whole lines, without their ends."""

    first: int  # the number of the first, counted from 1
    lines: list[bytes]

    def cut(self, start: int, stop: int | None = None) -> LineChunk:
        return LineChunk(self.first + start, self.lines[start:stop])


def read_chunks(read: Callable[[int], bytes]) -> Iterator[LineChunk]:
    """Yield the whole lines that each call of a binary stream's `read` or `read1` brings.

    A line past the limit is yielded unfinished, for `decode` to refuse, and its rest is dropped.
    """
    first = 1
    partial = bytearray()  # the start of a line whose end has not come
    after_return = False
    dropping = False
    while data := read(CHUNK_BYTES):
        # A read can end between the two bytes of a Windows line end.
        if after_return:
            data = data.removeprefix(b"\n")
        after_return = data.endswith(b"\r")
        *lines, rest = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0] = (bytes(partial) + lines[0]).removeprefix(codecs.BOM_UTF8)
            if dropping:
                del lines[0]
            partial.clear()
            dropping = False
        if not dropping:
            partial += rest
        if len(partial) > MAX_LINE_BYTES:
            lines.append(bytes(partial))
            partial.clear()
            dropping = True
        if lines:
            yield LineChunk(first, lines)
            first += len(lines)
    if partial:
        yield LineChunk(first, [bytes(partial).removeprefix(codecs.BOM_UTF8)])


def decode(line: bytes | str) -> str:
    """Return a line as text."""
    if len(line) > MAX_LINE_BYTES:
        raise CellError(
            f"it is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
            "Put a large reading in a .npy file and give its name."
        )
    try:
        return line if isinstance(line, str) else line.decode()
    except UnicodeDecodeError:
        raise CellError(
            'it is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from None


def is_blank(line: bytes) -> bool:
    """Say whether a line holds nothing to answer."""
    return len(line) <= MAX_LINE_BYTES and not line.strip()


def is_json(line: bytes) -> bool:
    """Say whether a line starts as a JSON object does."""
    return line.lstrip().startswith(b"{")


def parse_json(line: bytes | str) -> Any:
    """Return the one JSON value that a line holds."""
    text = checked_size(decode(line).strip("\ufeff\x1e \t\r\n"))
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(text)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        problem = "a number is too long"
    raise CellError(f"cannot read {shown(text)} as JSON ({problem}). {_ADVICE}")


def checked_size(text: str) -> str:
    """Return text, unless it would take many times its length in memory once it is parsed."""
    if len(text) > MAX_LINE_LISTS:
        _check_nesting(text[:MAX_LINE_LISTS])
        n_lists = sum(map(text.count, "[{:")) + text.count('"') // 2
        if n_lists > MAX_LINE_LISTS or max(map(text.count, ",;|\t ")) > MAX_LINE_VALUES:
            raise CellError(
                f"it holds more than the limit of {MAX_LINE_VALUES:,} values, or of "
                f"{MAX_LINE_LISTS:,} lists and names. Put a large reading in a .npy file and give "
                "its name."
            )
    return text


def parse_object(line: bytes | str) -> dict[str, Any]:
    """Return the one JSON object that a line holds."""
    if type(value := parse_json(line)) is not dict:
        raise CellError(f"cannot read {shown(value)} as JSON (it is not an object). {_ADVICE}")
    return value


def _check_nesting(text: str) -> None:
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    steps = outside_strings.encode(errors="replace").translate(_DEPTH_STEPS, _NOT_BRACKETS)
    # int8 is enough: the depth passes the limit long before it could overflow.
    if np.frombuffer(steps, np.int8).cumsum(dtype=np.int8).max(initial=0) > MAX_NESTING:
        raise CellError(f"it nests deeper than the limit of {MAX_NESTING} levels.")


@dataclass
class JsonLines:
    """Makes tables of the lines of one JSON Lines source."""

    source: str
    fields: Fields
    conventions: Conventions

    def table(self, chunk: LineChunk, more: Iterator[LineChunk] | None) -> SourceTable:
        """Read a chunk. An object never spans lines, so `more` is left alone."""
        rows = {}
        try:
            for number, line in enumerate(chunk.lines, chunk.first):
                if not is_blank(line):
                    rows[number] = parse_object(line)
        except CellError as error:
            raise DataError(f"{self.source}, line {number}: {error}") from None
        keys = list(dict.fromkeys(chain.from_iterable(rows.values())))
        wanted = {key: match for key in keys if (match := self.fields.find(key))}
        # Each key becomes a whole column, so keys that never repeat would take quadratic time.
        if len(wanted) * len(rows) > 256 * (len(rows) + sum(map(len, rows.values()))):
            raise DataError(
                f"{self.source}: from line {chunk.first} on, keys such as "
                f"{shown(list(wanted)[-1])} differ by line. Give each reading as one list."
            )
        columns: dict[str, Any] = {}
        for key, (field, part) in wanted.items():  # lines may each spell a key in their own way
            column = columns.setdefault(key if part else field.name, [None] * len(rows))
            for i, (number, row) in enumerate(rows.items()):
                if (cell := row.get(key)) is not None:
                    if column[i] is not None:
                        raise DataError(
                            f"{self.source}, line {number}: {shown(key)} is given twice."
                        )
                    column[i] = cell
        positions = np.array(list(rows), int)
        return SourceTable(
            self.source, keys, columns, len(rows), self.conventions, positions, "line"
        )
