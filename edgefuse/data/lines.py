"""Bytes as they arrive, cut into lines; and lines of JSON."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefuse.data.dataset import CellError, Column, NumberFormat, Table, shown
from edgefuse.data.fields import Fields
from edgefuse.errors import DataError
from edgefuse.limits import MAX_LINE_BYTES, MAX_NESTING

CHUNK_BYTES = 1 << 18  # larger chunks keep parsed rows alive long enough to slow the collector

_MANY_LINES = 32
_SPACES = bytes(32 if byte in b"[]{}" or byte >= 128 else byte for byte in range(256))
_decode_json = json.JSONDecoder().raw_decode


class Chunk(NamedTuple):
    """Whole lines, without their ends."""

    first: int  # the number of the first, counted from 1
    lines: list[bytes]

    def cut(self, start: int, stop: int | None = None) -> Chunk:
        return Chunk(self.first + start, self.lines[start:stop])


def read_chunks(stream: Any) -> Iterator[Chunk]:
    """Yield the whole lines that each read brings, never waiting for more.

    A line past the limit is yielded unfinished, for `decode` to refuse, and its rest is dropped.
    """
    stream = getattr(stream, "buffer", stream)
    read = getattr(stream, "read1", stream.read)
    first, partial, after_return, dropping = 1, bytearray(), False, False
    while data := read(CHUNK_BYTES):
        if after_return:  # a read can end between the two bytes of a Windows line end
            data = data.removeprefix(b"\n")
        after_return = data.endswith(b"\r")
        lines = data.splitlines()
        rest = b"" if not data or data.endswith((b"\n", b"\r")) else lines.pop()
        if lines:
            lines[:1] = [] if dropping else [bytes(partial) + lines[0]]
            partial, dropping = bytearray(), False
        if not dropping:
            partial += rest
        if len(partial) > MAX_LINE_BYTES:
            lines.append(bytes(partial))
            partial, dropping = bytearray(), True
        if lines:
            yield _chunk(first, lines)
            first += len(lines)
    if partial:
        yield _chunk(first, [bytes(partial)])


def _chunk(first: int, lines: list[bytes]) -> Chunk:
    if first == 1 and len(lines[0]) <= MAX_LINE_BYTES:
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
    return Chunk(first, list(lines))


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
    return not line or (line.isspace() and len(line) <= MAX_LINE_BYTES)


def is_json(line: bytes) -> bool:
    """Say whether a line starts as a JSON object does."""
    return line.lstrip().startswith(b"{")


def parse_object(line: bytes | str) -> dict[str, Any]:
    """Return the one JSON object that a line holds."""
    text = decode(line).strip("\ufeff\x1e \t\r\n")
    if len(text) > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(text)
    try:
        value, end = _decode_json(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        problem = "a number is too long"
    else:
        if type(value) is dict and end == len(text):
            return value
        problem = "it is not an object" if end == len(text) else f"more follows character {end}"
    raise CellError(
        f"cannot read {shown(text)} as JSON ({problem}). "
        'Write one whole object a line, as in {"name": [0.1, 0.9]}.'
    )


def _uniform_columns(lines: list[bytes]) -> dict[str, np.ndarray] | None:
    """Read lines that differ only in their numbers as one table, in half the time; else None."""
    try:
        first = parse_object(lines[0])
    except CellError:
        return None
    shapes = {
        key: np.shape(x)
        for key, x in first.items()
        if type(x) is float or (type(x) is list and set(map(type, x)) == {float})
    }
    if not 0 < len(shapes) == len(first) < 100 or max(map(len, lines)) > MAX_LINE_BYTES:
        return None
    text = b"\n".join(lines)
    if not text.isascii():
        return None
    for i, key in enumerate(first):  # a key may hold digits, so each becomes one byte of its own
        text = text.replace(json.dumps(key).encode() + b":", bytes([128 + i]))
    skeletons = text.translate(None, b"0123456789.-+eE").split(b"\n")
    if skeletons.count(skeletons[0]) < len(lines) or b'"' in skeletons[0]:
        return None
    try:
        numbers = text.translate(_SPACES).decode().split("\n")
        table = np.loadtxt(numbers, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    if table.shape != (len(lines), ends[-1]):
        return None
    parts = zip(shapes.items(), np.split(table, ends[:-1], axis=1), strict=True)
    return {key: part.reshape(-1, *shape) for (key, shape), part in parts}


def _check_nesting(text: str) -> None:
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    others = bytes(set(range(256)) - set(b"[]{}"))
    brackets = outside_strings.encode(errors="replace").translate(None, others)
    steps = np.frombuffer(brackets.translate(bytes.maketrans(b"[{]}", b"\1\1\xff\xff")), np.int8)
    # int8 is enough: the depth passes the limit long before it could overflow.
    if steps.cumsum(dtype=np.int8).max(initial=0) > MAX_NESTING:
        raise CellError(f"it nests deeper than the limit of {MAX_NESTING} levels.")


class JsonLines:
    """Makes tables of the lines of one JSON Lines source."""

    def __init__(self, source: str, fields: Fields, folder: Path | None) -> None:
        self.source, self.fields, self.folder = source, fields, folder
        self.habits = NumberFormat()

    def table(self, chunk: Chunk, more: Iterator[Chunk]) -> Table:
        """Read a chunk. An object never spans lines, so `more` is left alone."""
        if len(chunk.lines) >= _MANY_LINES and (uniform := _uniform_columns(chunk.lines)):
            known: dict[str, Column] = {n: x for n, x in uniform.items() if self.fields.find(n)}
            places = np.arange(chunk.first, chunk.first + len(chunk.lines))
            return Table(
                self.source, list(uniform), known, len(places), self.folder, places, self.habits
            )
        rows, numbers = [], []
        try:
            for number, line in enumerate(chunk.lines, chunk.first):
                if not is_blank(line):
                    rows.append(parse_object(line))
                    numbers.append(number)
        except CellError as error:
            raise DataError(f"{self.source}, line {number}: {error}") from None
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        wanted = [name for name in names if self.fields.find(name)]
        # Each key becomes a whole column, so keys that never repeat would take quadratic time.
        if len(wanted) * len(rows) > 256 * (len(rows) + sum(map(len, rows))):
            raise DataError(
                f"{self.source}: from line {chunk.first} on, keys such as {shown(wanted[-1])} "
                "differ from line to line. Give each reading as one list."
            )
        columns: dict[str, Column] = {name: [row.get(name) for row in rows] for name in wanted}
        lines = np.array(numbers, np.int64)
        return Table(self.source, names, columns, len(rows), self.folder, lines, self.habits)
