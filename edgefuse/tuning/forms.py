"""The cheaper forms that each model can take: smaller pictures, and int8."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact.source import model_format
from edgefuse.config.schema import to_plain
from edgefuse.config.spec import Place, SignalSpec
from edgefuse.data import Dataset
from edgefuse.errors import EdgefuseError, ModelError
from edgefuse.fitting.setup import Setup
from edgefuse.models.engine import LoadOptions
from edgefuse.models.inputs import side_axes
from edgefuse.models.metadata import read_metadata
from edgefuse.models.model import Model
from edgefuse.models.onnx_runtime import OnnxEngine
from edgefuse.runtime.graph import open_signals
from edgefuse.tuning.quantise import quantise
from edgefuse.tuning.result import Form

_SIDES = 0.8 ** np.arange(1, 7)  # as shares of the given ones; each step saves about a third
_DETECTOR_STEP = 32  # pixels, as is the next
_OTHER_STEP = 16
_RANGE_ROWS = 32  # to learn int8's ranges on
_MOST_FEEDS = 200  # of those rows' crops and windows
_OPEN_EXPORT = (
    "export it as float ONNX with an open height and width: `dynamic=True` in Ultralytics, "
    "`dynamic_axes` in PyTorch"
)


@dataclass
class ModelForms:
    """The forms of one model.

    Attributes
    ----------
    names : the signals and crops that share its runs
    sizes : () for the given size, and then each smaller one that works
    int8 : the file of its int8 form, if it has one
    known : config keys for what that file would not say of itself
    """

    names: list[str]
    sizes: list[tuple[int, ...]]
    int8: str | None
    known: dict[str, Any]

    def form(self, step: int, is_int8: bool) -> Form:
        """Return the nearest form that it has."""
        return Form(self.sizes[min(step, len(self.sizes) - 1)], self.int8 if is_int8 else None)


class _Recorder(OnnxEngine):
    """Keeps the inputs of each run."""

    feeds: list[dict[str, np.ndarray]]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        self.feeds.append(dict(zip(self._input_names, arrays, strict=True)))
        return super().run(arrays)


def forms_of(
    setup: Setup, names: list[str], data: Dataset, folder: Path, notes: list[str]
) -> ModelForms | None:
    """Return a model's forms, with any file written in `folder`. What it lacks goes in `notes`."""
    name = names[0]
    spec = setup.config.model_specs[names[0]]
    model = setup.models[name]
    source = setup.records[spec.model or ""].source()
    if reason := _why_kept(spec, model):
        notes.append(f"{name} is kept as it is: {reason}.")
        return None
    model_forms = ModelForms(names, [()], None, {})
    with closing(_Recorder(source, Place("cpu"), 1, LoadOptions())) as engine:
        engine.feeds = []
        try:
            model_forms.sizes += _smaller_sizes(setup, name, engine)
        except ModelError as error:
            notes.append(f"{name} keeps its size: {error}. To search sizes, {_OPEN_EXPORT}.")
        if model.is_quantised:
            notes.append(f"{name} is quantised already. From a float export, tune may do better.")
            return model_forms
        feeds = _feeds(setup, names, engine, data)
    target = folder / f"{source.path.stem}.int8.onnx"
    try:
        if not feeds:
            raise ModelError("it ran on none of the rows that were tried")
        folder.mkdir()
        quantise(source.path, feeds, target)
        model_forms.int8 = str(target)
    except EdgefuseError as error:
        notes.append(f"{name} stays in float: {str(error).rstrip('.')}.")
    if not read_metadata(source.read()).labels:  # files in its own folder may describe it
        model_forms.known = {"input": to_plain(spec.input)}
        model_forms.known |= to_plain(
            {"labels": spec.labels} if spec.labels else {"classes": spec.classes}
        )
    return model_forms


def _why_kept(spec: SignalSpec, model: Model) -> str | None:
    if any(place.model for place in spec.place):
        return "one of its back ends has a build of its own, which would no longer match"
    if model_format(spec.model or "") != "onnx":
        takes_pictures = any(own.spec.media == "picture" for own in model.preparers)
        return "only ONNX models are made cheaper" + (
            f", so {_OPEN_EXPORT}" if takes_pictures else ""
        )
    return "it carries state, in which int8's errors would add up" if spec.keep_state else None


def _smaller_sizes(setup: Setup, name: str, engine: OnnxEngine) -> list[tuple[int, ...]]:
    """Return those at which it runs and gives as many numbers. Raises `ModelError` for none."""
    spec = setup.config.model_specs[name]
    model = setup.models[name]
    preparer = model.preparers[0]
    if preparer.spec.media != "picture" or spec.inputs or preparer.channel_axis is None:
        return []
    sides = side_axes(preparer.channel_axis)
    given = setup.references[name].read_recipes()[preparer.reading].shape[sides]
    if any(preparer.shape[sides]):
        raise ModelError("it is fixed at {} by {}".format(*given))
    step = spec.input.stride or (_DETECTOR_STEP if spec.traits.has_boxes else _OTHER_STEP)
    steps = np.rint(np.outer(_SIDES, given) / step).astype(int).clip(min=1)
    sizes = []
    for size in dict.fromkeys(map(tuple, (step * steps).tolist())):
        smaller = replace(spec, input=replace(spec.input, size=size))
        with suppress(ModelError):
            if size < tuple(given) and Model(name, smaller, engine, "cpu").width == model.width:
                sizes.append(size)
    if not sizes:
        raise ModelError("at smaller ones it fails, or gives another number of outputs")
    return sizes


def _feeds(
    setup: Setup, names: list[str], engine: _Recorder, data: Dataset
) -> list[dict[str, np.ndarray]]:
    """Return what the model is given on rows from all over the data, with any crop made."""
    recorded = Model(names[0], setup.config.model_specs[names[0]], engine, "cpu")
    models = setup.models | dict.fromkeys(names, recorded)
    signals = open_signals(setup.config, models.__getitem__)
    rows = np.unique(np.linspace(0, data.n_rows - 1, _RANGE_ROWS).astype(int))
    engine.feeds.clear()
    Setup(setup.config, setup.records, signals, galleries=setup.galleries).rows_of(data.take(rows))
    return engine.feeds[:: len(engine.feeds) // _MOST_FEEDS + 1]
