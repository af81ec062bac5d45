"""Says what a model file takes and gives."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from edgefuse.artifact.source import ModelSource, model_files, model_format
from edgefuse.backends.engine import LoadOptions, Tensor
from edgefuse.backends.loading import start_engine
from edgefuse.config.spec import Place


def describe_model(path: Path | str) -> dict[str, Any]:
    """Return the format, size, inputs and outputs as plain values. An open axis is None."""
    source, kind = ModelSource(Path(path)), model_format(path)
    custom_ops = []
    if kind == "tflite":  # read without starting it, since it may need a device that is not here
        from edgefuse.backends.litert import TfliteFile

        file = TfliteFile(source)
        inputs, outputs = list(file.inputs.values()), list(file.outputs.values())
        custom_ops = sorted(name for name in file.operators if isinstance(name, str))
    else:
        engine = start_engine(source, Place("cpu"), 1, LoadOptions())
        inputs, outputs = engine.inputs, engine.outputs
    return {
        "format": kind,
        "size_bytes": sum(file.stat().st_size for file in model_files(source.path)),
        "inputs": [_describe(tensor) for tensor in inputs],
        "outputs": [_describe(tensor) for tensor in outputs],
        "custom_ops": custom_ops,
    }


def _describe(tensor: Tensor) -> dict[str, Any]:
    quantisation = {"scale": tensor.scale, "zero_point": tensor.zero_point}
    return {
        "name": tensor.name,
        "shape": None if tensor.shape is None else list(tensor.shape),
        "dtype": tensor.dtype,
        "quantisation": quantisation if tensor.scale else None,
    }
