"""A model's bytes, on disk or inside an artifact."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PureWindowsPath

from edgefuse.artifact.container import Stored
from edgefuse.artifact.model_formats import OnnxContents, scan_onnx
from edgefuse.errors import ModelError

_FORMATS = {".onnx": "onnx", ".tflite": "tflite", ".lite": "tflite", ".hef": "hef"}
LIBRARIES = {
    "onnx": ("onnxruntime",),
    "tflite": ("ai_edge_litert", "tflite_runtime"),
    "hef": ("hailo_platform",),
}


@dataclass
class ModelSource:
    """Where a model is. With `embedded`, `path` only names it and need not exist."""

    path: Path
    embedded: Mapping[str, Stored] | None = None  # by name, relative to the model's folder

    def read(self, weight_file: str | None = None) -> bytes:
        """Return the model, or one of its weight files.

        The libraries get copies: a file that they map kills the process if it is cut short.
        """
        name = posixpath.normpath(weight_file or self.path.name)
        if self.embedded is not None and name not in self.embedded:
            raise ModelError(f"{name!r} is not embedded in the artifact. Fit it again.")
        path = self.path.parent / name
        if self.embedded is None and not path.is_file():
            role = f"the weight file of {self.path.name}," if weight_file else "the model"
            raise ModelError(f"{role} {path} is missing. Put it there, or correct the path.")
        try:
            return path.read_bytes() if self.embedded is None else self.embedded[name].read()
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error

    def damaged(self, why: object) -> ModelError:
        kind = {"onnx": "ONNX", "tflite": "TFLite"}[model_format(self.path)]
        return ModelError(f"{self.path} is not a whole {kind} model ({why}). Copy it again.")

    def scan_onnx(self, data: bytes) -> OnnxContents:
        """Scan the model, and refuse one that would read files outside its own folder."""
        try:
            contents = scan_onnx(data)
        except ValueError as error:
            raise self.damaged(error) from error
        for name in contents.weight_files:
            parsed = PureWindowsPath(name)  # knows both separators, and drives
            if parsed.anchor or ".." in parsed.parts or not parsed.parts or "\0" in name:
                raise ModelError(
                    f"{self.path} keeps weights in {name!r}, outside its own folder. "
                    "Export it again with the weights beside it."
                )
        return contents


def model_format(path: Path | str) -> str:
    """Return "onnx", "tflite", or "hef" for a Hailo build."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ModelError(f"{path} is not named as a model: expected a .onnx or .tflite file.")
    return _FORMATS[suffix]


def model_files(path: Path) -> list[Path]:
    """Return the model's path, then those of its external weights."""
    if model_format(path) != "onnx":
        return [path]
    source = ModelSource(path)
    names = source.scan_onnx(source.read()).weight_files
    return [path, *sorted({path.parent / name for name in names})]


def runtime_available(path: Path | str) -> bool:
    """Say whether a library for this model's format is installed, without importing it."""
    return any(find_spec(name) for name in LIBRARIES[model_format(path)])
