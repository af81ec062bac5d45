"""Says what a model file takes and gives."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact.source import ModelSource, model_files, model_format
from edgefuse.config.spec import Format, InputSpec, Place
from edgefuse.errors import ModelError
from edgefuse.models.engine import Engine, LoadOptions, Tensor, brief
from edgefuse.models.families import in_reading_order, is_certain, possible_formats
from edgefuse.models.inputs import channel_axis, side_axes
from edgefuse.models.litert import TfliteFile
from edgefuse.models.loading import start_engine
from edgefuse.models.metadata import Metadata, read_metadata

_USUAL_SIDE = 640  # of a detector that leaves its size open


def describe_model(path: Path | str) -> dict[str, Any]:
    """Return the format, size, inputs, outputs and labels as plain values. An open axis is None."""
    source = ModelSource(Path(path))
    engine = read_interface(source.path)
    return {
        "format": model_format(path),
        "size_bytes": sum(file.stat().st_size for file in model_files(source.path)),
        "inputs": [_describe(tensor) for tensor in engine.inputs],
        "outputs": [_describe(tensor) for tensor in engine.outputs],
        "custom_ops": getattr(engine, "custom_ops", []),
        "labels": list(read_metadata(source.read()).first_labels),
    }


def read_interface(path: Path) -> Engine:
    """Open a model for its inputs and outputs. TFLite's is not started: it may need a device."""
    return (TfliteFile if model_format(path) == "tflite" else start_on_cpu)(ModelSource(path))


def start_on_cpu(source: ModelSource) -> Engine:
    return start_engine(source, Place("cpu"), 1, LoadOptions())


def _describe(tensor: Tensor) -> dict[str, Any]:
    quantisation = {"scale": tensor.scale, "zero_point": tensor.zero_point}
    return {
        "name": tensor.name,
        "shape": tensor.shape and list(tensor.shape),
        "dtype": tensor.dtype,
        "quantisation": quantisation if tensor.scale else None,
    }


@dataclass
class DetectorProbe:
    """What one run on a blank picture shows of a model that may be a detector.

    Attributes
    ----------
    size : the sides of the picture that the model leaves open
    constants : for the input by which some exports scale their boxes
    """

    shapes: list[tuple[int, ...]]
    formats: list[Format]
    is_certain: bool
    size: tuple[int, ...]
    constants: dict[str, tuple[float, ...]]


def probe_detector(
    engine: Engine, metadata: Metadata, spec: InputSpec, n_labels: int | None
) -> DetectorProbe:
    """Run the engine once, since declared shapes are often open or empty. Raises `ModelError`."""
    picture = max(engine.inputs, key=lambda tensor: len(tensor.shape or ()))
    declared = picture.shape or ()
    if (axis := channel_axis(declared, metadata.layout_for(spec))) is None:
        raise ModelError(
            f"its input {picture.name!r} is not clearly a picture. Set `input.layout`."
        )
    sides = side_axes(axis)
    wanted = spec.size if len(spec.size) == 2 else metadata.picture_size or (_USUAL_SIDE,) * 2
    height, width = (side or given for side, given in zip(declared[sides], wanted, strict=True))
    shape = list(picture.single_shape)
    shape[sides], shape[axis] = (height, width), declared[axis] or 3
    others = [tensor for tensor in engine.inputs if tensor is not picture]
    outputs = in_reading_order(engine.outputs)
    engine.select([t.name for t in (picture, *others)], [t.name for t in outputs], False)
    try:
        feed = [np.ones(t.single_shape, t.dtype) for t in others]
        raw = engine.run([np.zeros(shape, picture.dtype), *feed])
        arrays = [tensor.dequantise(x) for tensor, x in zip(outputs, raw, strict=True)]
    except Exception as error:  # the libraries' errors share no other base class
        raise ModelError(f"the model failed on a blank picture: {brief(error)}") from error
    options = metadata.text("args").replace('"', "'")
    is_end2end = metadata.text("end2end") == "true" or "'nms': true" in options
    hints = " ".join(map(metadata.text, ("head", "description", "task"))) + " end2end" * is_end2end
    formats = possible_formats(outputs, arrays, (height, width), n_labels, hints)
    return DetectorProbe(
        [array.shape for array in arrays],
        formats,
        is_certain(formats, hints),
        (height, width) if None in declared[sides] else (),
        {t.name: (1.0,) for t in others if (t.shape or (0,))[-1] == 2},
    )
