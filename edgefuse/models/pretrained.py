"""Taking a model as it was downloaded: its labels, scaling and layout, settled once and baked in.

What the config says wins. Then come the model's metadata, its family, and the rows to fit on.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import get_args

import numpy as np

from edgefuse.artifact.source import ModelSource
from edgefuse.config.label_files import KNOWN_LABELS
from edgefuse.config.spec import Format, InputSpec, SignalSpec, WindowSpec
from edgefuse.errors import ConfigError, EdgefuseError, ModelError
from edgefuse.models.describe import probe_detector, start_on_cpu
from edgefuse.models.engine import Engine, show_shape
from edgefuse.models.families import FAMILIES, count_labels
from edgefuse.models.hugging_face import metadata_of
from edgefuse.models.metadata import Metadata
from edgefuse.models.model import Model
from edgefuse.models.model_inputs import bake_input
from edgefuse.models.places import place_name
from edgefuse.models.wiring import readings_by_input

Columns = Mapping[str, np.ndarray]
_NAN_ROWS = 64
_CONVOLUTIONAL = ("yolov5", "yolov8", "yolox", "end2end")  # a transformer has learnt its size
_STRIDES = (32, 64)


def bake_model(
    name: str, spec: SignalSpec, source: ModelSource, classes: tuple[str, ...], columns: Columns
) -> tuple[SignalSpec, tuple[str, ...]]:
    """Return the spec with nothing about its model left open, and the names of its columns.

    `columns` holds the readings to fit on, if there are any. The names may be empty.
    """
    try:
        with closing(start_on_cpu(source)) as engine:
            metadata = metadata_of(source, engine)
            if spec.traits.has_boxes:
                spec = _as_detector(spec, engine, metadata, classes)
            spec = _with_inputs(name, spec, engine, metadata, columns)
            model = Model(name, spec, engine, "cpu")
            if not spec.traits.has_boxes and _scores_each_frame(model, metadata, classes):
                spec = replace(spec, window=WindowSpec())
                model = Model(name, spec, engine, "cpu")
            names = _column_names(model, engine, metadata)
            if spec.labels and len(spec.labels) != model.width:
                raise ModelError(_miscounted(len(spec.labels), model.width))
            is_named = spec.labels or spec.map or (names and len(names) != len(classes))
            if is_named and "sigmoid" in spec.traits.keys and spec.sigmoid is None:
                spec = replace(spec, sigmoid=looks_like(model) != "logits" or None)
            return _with_nan_rows(spec, model, engine, columns), names
    except (ModelError, ConfigError) as error:
        raise type(error)(f"signal {name!r}: {error}") from None


def looks_like(model: Model) -> str:
    """Say from a few trials whether a model ends in a "softmax" or "sigmoid", or gives "logits"."""
    outputs = []
    # Large inputs of either sign take anything but a squashed output past 0 to 1.
    for seed, factor in enumerate((1, 1, 1, -1, 30, -30)):
        readings = model.synthetic_readings(seed)
        readings = {n: x * factor if x.dtype.kind == "f" else x for n, x in readings.items()}
        with suppress(EdgefuseError):
            outputs.append(model.run(model.prepare(readings)))
    model.reset()
    x = np.array([row for row in outputs if np.isfinite(row).all()])
    if not len(x) or x.min() < -1e-6 or x.max() > 1.001:
        return "logits"
    # Quantising turns most of a wide softmax into zeros, so its sum can be well short of 1.
    least, most = (0.01, 1.1) if model.output.tensor.scale else (0.98, 1.02)
    sums = x.sum(axis=1)
    return "softmax" if model.width > 1 and least < sums.min() <= sums.max() < most else "sigmoid"


def _as_detector(
    spec: SignalSpec, engine: Engine, metadata: Metadata, classes: tuple[str, ...]
) -> SignalSpec:
    if spec.keep_state or spec.output:
        raise ConfigError("a detector takes neither `keep_state` nor `output`; take it out.")
    labels = spec.labels or metadata.first_labels
    probe = probe_detector(engine, metadata, spec.input, len(labels) or None)
    shapes = ", ".join(map(show_shape, probe.shapes))
    if spec.format is None and not probe.is_certain:
        found = "could be those of more than one family" if probe.formats else "fit no known layout"
        listed = ", ".join(probe.formats or get_args(Format))
        raise ModelError(f"its outputs {shapes} {found}. Set `format` to one of: {listed}.")
    output_format = spec.format or probe.formats[0]
    count = count_labels(output_format, probe.shapes)
    if not labels:
        labels = _usual_labels(output_format, count, spec.classes or classes)
    # Poses, masks and angles follow YOLO's scores; UltraFace's labels may name the background.
    has_masks = len(probe.shapes) == 2 and output_format in ("yolov5", "yolov8")
    has_more = has_masks or metadata.text("task") in ("pose", "segment", "obb")
    is_transposed = output_format == "yolov8" and probe.shapes[0][-1] == 4 + len(labels)
    if count is not None and not is_transposed:
        is_longer = output_format == "ultraface" and len(labels) == count + 1
        if not (len(labels) == count or is_longer or (has_more and len(labels) < count)):
            raise ModelError(_miscounted(len(labels), count))
    fed = {*(spec.reads if isinstance(spec.reads, dict) else ()), *spec.state}
    constants = {key: value for key, value in probe.constants.items() if key not in fed}
    stride = spec.input.stride
    # A build has one shape, and TensorRT would compile for minutes on meeting another.
    keeps_shape = any(place.model or place_name(place.use) == "tensorrt" for place in spec.place)
    if stride is None and probe.size and output_format in _CONVOLUTIONAL and not keeps_shape:
        stride = _least_stride(engine, metadata, replace(spec.input, size=probe.size))
    return replace(
        spec,
        format=output_format,
        labels=labels,
        constants=constants | spec.constants,
        input=replace(spec.input, size=probe.size or spec.input.size, stride=stride),
    )


def _least_stride(engine: Engine, metadata: Metadata, spec: InputSpec) -> int | None:
    """Return the least step by which a detector's sides can shrink, or None if they cannot."""
    for stride in _STRIDES:
        with suppress(ModelError, ValueError):
            smaller = replace(spec, size=tuple(side - stride for side in spec.size))
            probe_detector(engine, metadata, smaller, None)
            return stride
    return None


def _usual_labels(
    output_format: Format, count: int | None, classes: tuple[str, ...]
) -> tuple[str, ...]:
    if (output_format, count) == ("ultraface", 1):
        return ("face",)
    for labels in KNOWN_LABELS.values():
        if count == len(labels) and (count != len(classes) or set(classes) <= set(labels)):
            return labels
    if count == len(classes):
        return classes
    raise ModelError(
        "the model does not name its labels. Give `labels`: a list, a text file, or for a "
        f"detector trained on COCO one of {', '.join(KNOWN_LABELS)}."
    )


def _miscounted(n_labels: int, width: int) -> str:
    hint = " A first label such as `background` may be the cause." * (abs(n_labels - width) == 1)
    return f"it has {n_labels} `labels`, but the model scores {width}.{hint}"


def _with_inputs(
    name: str, spec: SignalSpec, engine: Engine, metadata: Metadata, columns: Columns
) -> SignalSpec:
    tensors = {tensor.name: tensor for tensor in engine.inputs}
    if isinstance(spec.reads, tuple):  # plain numbers: all that is open is how many each one has
        rank = max(len(engine.inputs[0].shape or ()), 2)
        found = [columns.get(reading, np.zeros(0)) for reading in spec.reads]
        widths = tuple(column.shape[-1] if column.ndim >= rank else 1 for column in found)
        return replace(spec, input=replace(spec.input, size=spec.input.size or widths))
    family = FAMILIES[spec.format] if spec.format else None
    baked = {}
    for key, reading in readings_by_input(name, spec, tensors).items():
        described = metadata.inputs.get(list(tensors).index(key), InputSpec())
        given = spec.inputs.get(key, spec.input)
        if spec.window is not None and len(tensors[key].shape or ()) < 4 and not spec.inputs:
            given = replace(given, media=given.media or "sound")
        if spec.crop is not None:
            given = replace(given, media="picture")
        baked[key] = bake_input(
            given, tensors[key], described, metadata, family, columns.get(reading)
        )
    if any(found.media == "sound" for found in baked.values()):
        spec = replace(spec, window=spec.window or WindowSpec())
    general = next((found for key, found in baked.items() if key not in spec.inputs), spec.input)
    by_input = {
        key: found for key, found in baked.items() if key in spec.inputs or found != general
    }
    return replace(spec, input=general, inputs=by_input)


def _scores_each_frame(model: Model, metadata: Metadata, classes: tuple[str, ...]) -> bool:
    """Whether the output is a table whose last axis, and not its whole size, is the labels."""
    spec = model.spec
    shape = model.output.tensor.shape or ()
    if spec.window is not None or not spec.traits.per_class or len(shape) < 2:
        return False
    named = [spec.labels] if spec.labels else [*metadata.labels.values(), spec.classes or classes]
    counts = [len(names) for names in named]
    return shape[-1] in counts and model.width not in counts


def _column_names(model: Model, engine: Engine, metadata: Metadata) -> tuple[str, ...]:
    if model.spec.traits.has_boxes:
        return model.spec.labels or ()
    position = engine.outputs.index(model.output.tensor)
    offered = (model.output.names, metadata.labels.get(position), *metadata.labels.values())
    return next((names for names in offered if names and len(names) == model.width), ())


def _with_nan_rows(spec: SignalSpec, model: Model, engine: Engine, columns: Columns) -> SignalSpec:
    """Set `takes_nan` if the model gives finite, differing outputs on the fit rows with NaN."""
    gaps: set[int] = set()
    for preparer in model.preparers:
        column = columns.get(preparer.reading)
        if column is None or preparer.spec.takes_nan is not None or preparer.spec.media:
            return spec
        if column.dtype.kind == "f":
            if not preparer.tensor.is_float:
                return spec  # a quantised input has no way to hold NaN
            share = np.isnan(column).mean(axis=tuple(range(1, column.ndim)))
            gaps.update(np.flatnonzero(share % 1))  # partly NaN, but not all
    if not gaps:
        return spec
    lenient = replace(
        spec,
        input=replace(spec.input, takes_nan=True),
        inputs={key: replace(x, takes_nan=True) for key, x in spec.inputs.items()},
    )
    rows = np.array(sorted(gaps)[:: len(gaps) // _NAN_ROWS + 1])
    outputs, _ = Model(model.name, lenient, engine, "cpu").run_batch(columns, rows)
    # A ReLU or a maximum can swallow NaN, and then gives every such row the same answer.
    handles_nan = np.isfinite(outputs).all() and (len(rows) == 1 or (outputs != outputs[0]).any())
    return lenient if handles_nan else spec
