"""Reads the little that edgefuse needs from a model file, without any inference library."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from edgefuse.limits import MAX_METADATA_BYTES, MAX_NESTING

_MOST_TABLES = 256  # in a list of a model's description: tensors, files or process units

# onnx.proto, as {message: {field number: what it holds}}, for every way down to a tensor or node.
_ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {4: "op_type", 5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external"},
}


@dataclass
class OnnxContents:
    op_types: Counter[str] = field(default_factory=Counter)
    weight_files: set[str] = field(default_factory=set)


def scan_onnx(data: bytes) -> OnnxContents:
    """List a model's operators and external files. Raises ValueError if it is damaged."""
    contents = OnnxContents()

    def visit(message: memoryview, kind: str, depth: int) -> None:
        if depth > 3 * MAX_NESTING:  # a subgraph is three messages down
            raise ValueError("its graphs are nested too deeply")
        for number, value in protobuf_fields(message):
            inner = _ONNX_FIELDS[kind].get(number)
            if inner == "op_type":
                contents.op_types[str(value, "utf-8")] += 1
            elif inner == "external":
                entry = dict(protobuf_fields(value))
                if entry.get(1) == b"location":
                    contents.weight_files.add(str(entry.get(2, b""), "utf-8"))
            elif inner:
                visit(value, inner, depth + 1)

    try:
        visit(memoryview(data), "model", 0)
    except IndexError:
        raise ValueError("it ends too soon") from None
    return contents


def protobuf_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the length-delimited fields of a protobuf message, and step over the rest."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        wire_type = key & 7
        if wire_type == 0:
            _, at = _varint(message, at)
        elif wire_type == 2:
            size, start = _varint(message, at)
            at = start + size
            if at > len(message):
                raise IndexError
            yield key >> 3, message[start:at]
        elif wire_type in (1, 5):
            at += 8 if wire_type == 1 else 4
        else:
            raise ValueError("it is not a protobuf")


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = message[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("it is not a protobuf")


def tflite_operators(data: bytes) -> set[int | str]:
    """List the operators of every subgraph: built-in ones by number, custom ones by name."""
    if data[4:8] != b"TFL3":
        raise ValueError("it does not start as one")
    operators: set[int | str] = set()
    try:
        model = FlatTable.root(data)
        for index in range(model.length(1)):  # Model.operator_codes
            code = model.item(1, index)
            if name := code.bytes(1, most=100):
                operators.add(name.decode())
            operators.add(max(code.number(0, "b"), code.number(3, "i")))
    except struct.error:
        raise ValueError("it ends too soon") from None
    return operators


class FlatTable:
    """A table of a flatbuffer, with fields by slot. At 0 it is absent, and so are its fields.

    Damage raises `struct.error`.
    """

    def __init__(self, data: bytes, at: int) -> None:
        self._data = data
        self._at = at

    @classmethod
    def root(cls, data: bytes) -> FlatTable:
        return cls(data, struct.unpack_from("<I", data)[0])

    def number(self, slot: int, code: str) -> int:
        return self._read(code, self._field(slot))

    def table(self, slot: int) -> FlatTable:
        return FlatTable(self._data, self._follow(self._field(slot)))

    def length(self, slot: int) -> int:
        return self._read("I", self.table(slot)._at)

    def item(self, slot: int, index: int) -> FlatTable:
        at = self.table(slot)._at + 4 + 4 * index
        return FlatTable(self._data, self._follow(at) if index < self.length(slot) else 0)

    def tables(self, slot: int) -> list[FlatTable]:
        return [self.item(slot, i) for i in range(min(self.length(slot), _MOST_TABLES))]

    def floats(self, slot: int) -> tuple[float, ...]:
        """Return a value for each channel of a picture; () for a longer list."""
        count = self.length(slot) if self.length(slot) <= 4 else 0
        return struct.unpack_from(f"<{count}f", self._data, self.table(slot)._at + 4)

    def bytes(self, slot: int, most: int = MAX_METADATA_BYTES) -> bytes:
        start = self.table(slot)._at + 4
        return self._data[start : start + min(self.length(slot), most)]

    def _read(self, code: str, at: int) -> int:
        return at and struct.unpack_from("<" + code, self._data, at)[0]

    def _field(self, slot: int) -> int:
        layout = self._at - self._read("i", self._at)
        entry = 4 + 2 * slot
        offset = self._read("H", layout + entry) if entry < self._read("H", layout) else 0
        return offset and self._at + offset

    def _follow(self, at: int) -> int:
        return at + self._read("I", at)
