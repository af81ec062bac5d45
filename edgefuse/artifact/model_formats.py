"""Reads the little that edgefuse needs from a model file, without any inference library."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from edgefuse.limits import MAX_NESTING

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

    def read(code: str, at: int) -> int:
        return int(struct.unpack_from("<" + code, data, at)[0])

    def follow(at: int) -> int:
        return at + read("I", at)

    def find(table: int, slot: int) -> int:
        layout = table - read("i", table)
        offset = read("H", layout + 4 + 2 * slot) if 4 + 2 * slot < read("H", layout) else 0
        return offset and table + offset

    if data[4:8] != b"TFL3":
        raise ValueError("it does not start as one")
    operators: set[int | str] = set()
    try:
        codes = follow(find(follow(0), 1))  # Model.operator_codes
        for index in range(read("I", codes)):
            code = follow(codes + 4 + 4 * index)
            short, custom, wide = find(code, 0), find(code, 1), find(code, 3)
            if custom:
                name = follow(custom) + 4
                operators.add(data[name : name + min(read("I", name - 4), 100)].decode())
            operators.add(max(short and read("b", short), wide and read("i", wide)))
    except struct.error:
        raise ValueError("it ends too soon") from None
    return operators
