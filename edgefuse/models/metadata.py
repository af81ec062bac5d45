"""What a model file says about itself. It is data: what cannot be understood is left out."""

from __future__ import annotations

import io
import math
import struct
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from edgefuse.artifact.model_formats import FlatTable, protobuf_fields
from edgefuse.config.label_files import names_in, parse_labels, parse_literal
from edgefuse.config.spec import InputSpec
from edgefuse.limits import MAX_METADATA_BYTES, MAX_SAMPLE_RATE_HZ

_LABEL_KEYS = ("names", "labels", "classes", "class_names", "class_labels", "id2label")
_ULTRALYTICS_FILES = (
    "metadata.json",
    "temp_meta.txt",
    "meta.txt",
    "TFLM_ULTRALYTICS_METADATA.json",
)
_ONNX_METADATA_PROPS = 14
_MOST_FILES = 256
# From TFLite's metadata_schema.fbs.
_IMAGE = 2
_AUDIO = 4
_NORMALISATION = 1
_LABEL_FILES = (2, 3)


@dataclass
class Metadata:
    """A model's own account of itself.

    Attributes
    ----------
    labels : by the position of the output that they belong to; under None, for any output
    inputs : by position, with `mean` and `std` as they are for 8-bit pixels
    properties : ONNX's `metadata_props`, or the keys that Ultralytics writes into any format
    """

    labels: dict[int | None, tuple[str, ...]] = field(default_factory=dict)
    inputs: dict[int, InputSpec] = field(default_factory=dict)
    properties: Mapping[str, Any] = field(default_factory=dict)
    layout: Any = "auto"

    def layout_for(self, spec: InputSpec) -> Any:
        return self.layout if spec.layout == "auto" else spec.layout

    def text(self, key: str) -> str:
        """Return a property as lower-case text; "" if there is none."""
        return str(self.properties.get(key, "")).lower()

    @property
    def first_labels(self) -> tuple[str, ...]:
        return next(iter(self.labels.values()), ())

    @property
    def is_ultralytics(self) -> bool:
        return "ultralytics" in self.text("author") or {"stride", "names"} <= set(self.properties)

    @property
    def picture_size(self) -> tuple[int, ...]:
        """Return the height and width that it was exported for, or ()."""
        size = parse_literal(self.text("imgsz"))
        size = [size, size] if isinstance(size, int) else size
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        return tuple(size) if is_pair and all(type(n) is int and 0 < n < 1e4 for n in size) else ()

    @property
    def sample_rate_hz(self) -> int | None:
        """Return the rate in its properties, as exporters of sound models write it."""
        return _rate(parse_literal(self.text("sample_rate") or self.text("sampling_rate")))


def read_metadata(data: bytes) -> Metadata:
    """Read the bytes of a TFLite or ONNX model."""
    metadata = _of_tflite(data) if data[4:8] == b"TFL3" else Metadata(properties=_of_onnx(data))
    for key in _LABEL_KEYS:
        value = metadata.properties.get(key)
        if isinstance(value, str):
            value = parse_literal(value) or (value.split("\n" if "\n" in value else ","))
        if (names := names_in(value)) and (len(names) > 1 or key == "names"):
            metadata.labels = {None: names}
            break
    return metadata


def _of_onnx(data: bytes) -> dict[str, str]:
    properties = {}
    with suppress(ValueError, IndexError):
        for number, message in protobuf_fields(memoryview(data)):
            if number == _ONNX_METADATA_PROPS and len(message) <= MAX_METADATA_BYTES:
                entry = {key: str(text, errors="replace") for key, text in protobuf_fields(message)}
                properties[entry.get(1, "")] = entry.get(2, "")
    return properties


def _of_tflite(data: bytes) -> Metadata:
    """Read the zip that may follow the model, and the flatbuffer that may describe it."""
    files = _packed_files(data)
    metadata = Metadata()
    for name in _ULTRALYTICS_FILES:
        if isinstance(found := parse_literal(files.pop(name, "")), dict):
            metadata.properties = found
    # The numbers are the positions of fields in schema.fbs and metadata_schema.fbs.
    with suppress(struct.error, IndexError):
        model = FlatTable.root(data)
        entries = [entry for entry in model.tables(6) if entry.bytes(0) == b"TFLITE_METADATA"]
        description = model.item(4, entries[0].number(1, "I")).bytes(0)
        graph = FlatTable.root(description).item(3, 0)
        metadata.inputs = dict(enumerate(map(_described_input, graph.tables(2))))
        parsed = {name: parse_labels(text) for name, text in files.items()}
        for position, output in enumerate(graph.tables(3)):
            # A file for each language may follow; the first is the default.
            for file in reversed(output.tables(6)):
                labels = parsed.get(file.bytes(0).decode(errors="replace"))
                if labels and file.number(2, "b") in _LABEL_FILES:
                    metadata.labels[position] = labels
    named = [text for name, text in files.items() if "label" in name.lower()]
    if not metadata.labels and len(named) == 1:
        metadata.labels[None] = parse_labels(named[0])
    return metadata


def _packed_files(data: bytes) -> dict[str, str]:
    files = {}
    allowed_bytes = MAX_METADATA_BYTES
    # A damaged zip fails in a dozen different types.
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(data)) as packed:
        for entry in packed.infolist()[:_MOST_FILES]:
            is_bounded = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if is_bounded and entry.file_size <= allowed_bytes:
                allowed_bytes -= entry.file_size
                with packed.open(entry) as file:
                    content = file.read(entry.file_size)
                files[entry.filename] = content.decode("utf-8-sig", "replace")
    return files


def _described_input(tensor: FlatTable) -> InputSpec:
    spec = InputSpec(mean=(), std=())
    content = tensor.table(3)
    if (medium := content.number(0, "B")) == _IMAGE:
        spec.media = "picture"
    elif medium == _AUDIO:
        spec.sample_rate_hz = _rate(content.table(1).number(0, "I"))
    for unit in tensor.tables(4):
        if unit.number(0, "B") == _NORMALISATION:
            mean, std = unit.table(1).floats(0), unit.table(1).floats(1)
            if mean and std and all(std) and all(map(math.isfinite, mean + std)):
                spec.mean, spec.std = mean, std
    return spec


def _rate(value: Any) -> int | None:
    is_rate = isinstance(value, int | float) and 1 <= value <= MAX_SAMPLE_RATE_HZ
    return int(value) if is_rate else None
