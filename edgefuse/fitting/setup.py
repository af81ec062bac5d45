"""Opening a config's models and galleries for fitting. They run on the CPU, wherever placed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import ModelRecord
from edgefuse.artifact.reference import Reference
from edgefuse.backends.agreement import record_reference
from edgefuse.backends.loading import open_model
from edgefuse.backends.model import Model
from edgefuse.config.spec import CROP_SUFFIX, Config, Place
from edgefuse.data import Dataset, read_gallery
from edgefuse.errors import DataError, ModelError
from edgefuse.fitting.baking import bake_config
from edgefuse.fitting.embedding import embed
from edgefuse.fitting.input_ranges import Survey
from edgefuse.fusion.gallery import Gallery, make_gallery, repeated_rows
from edgefuse.fusion.outputs import Outputs
from edgefuse.runtime import reasons
from edgefuse.runtime.block import Collector, Progress
from edgefuse.runtime.graph import models_of, nodes_of, open_signals
from edgefuse.runtime.nodes import Columns
from edgefuse.runtime.signals import Signal


@dataclass
class Setup:
    """A config as the artifact will hold it, with no path in it, and its opened parts."""

    config: Config
    records: dict[str, ModelRecord] = field(default_factory=dict)
    signals: list[Signal] = field(default_factory=list)  # embeddings come out of these as they are
    references: dict[str, Reference] = field(default_factory=dict)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    survey: Survey = field(default_factory=Survey)  # of the inputs that `outputs_on` has had

    @property
    def models(self) -> dict[str, Model]:
        """By signal, or `SIGNAL.crop`. Those that share a node share its model."""
        return models_of(self.signals)

    def widths(self, outputs: Outputs | None = None) -> list[int]:
        """Return the numbers in each signal's output. Only two-class scores leave that open."""
        widths = []
        for s, (name, spec) in enumerate(self.config.signals.items()):
            width = 0 if spec.traits.is_category else len(self.config.classes_of(name))
            if spec.traits.is_value:
                width = 1
            elif spec.traits.has_gallery:
                width = len(self.galleries[name].classes)
            elif (
                spec.traits.per_class
                and outputs is not None
                and (x := outputs.values[s]) is not None
            ):
                width = x.shape[1]
            widths.append(width)
        return widths

    def outputs_on(self, data: Dataset, progress: Progress | None) -> Outputs:
        """Run every signal on the rows to fit on."""
        collector = Collector(
            self.signals, len(self.config.signals), data.columns, data.n_rows, progress, data.group
        )
        with self.survey.of(nodes_of(self.signals)):
            outputs = collector.everything()
        for s, name in enumerate(self.config.signals):
            x = outputs.values[s]
            for reason, rows in collector.faults.get(s, {}).items():
                if reason.startswith(reasons.ERROR) and np.array_equal(rows, collector.offered[s]):
                    raise ModelError(f"signal {name!r}: its model failed on every row ({reason}).")
            if x is not None and name in self.galleries:
                outputs.values[s] = _similarities(name, x, self.galleries[name], data)
        return outputs


@contextmanager
def open_setup(config: Config, folder: Path, columns: Columns | None = None) -> Iterator[Setup]:
    """Open everything that the config names, with paths relative to `folder`.

    `columns` are the readings to fit on, which settle what a model leaves open about its input.
    """
    records: dict[str, ModelRecord] = {}
    keys: dict[str, str] = {}

    def key_of(model: str | None) -> str | None:
        if model is None:
            return None
        path = os.path.abspath(folder / model)
        if path not in keys:
            name = Path(path).name
            keys[path] = f"{len(keys)}/{name}" if name in records else name
            records[keys[path]] = ModelRecord.of(Path(path))
        return keys[path]

    def keyed(name: str, spec: Any) -> Any:
        try:
            places = tuple(replace(place, model=key_of(place.model)) for place in spec.place)
            return replace(spec, model=key_of(spec.model), place=places)
        except ModelError as error:
            raise ModelError(f"signal {name!r}: {error}") from None

    def on_cpu(name: str) -> Model:
        spec = replace(setup.config.model_specs[name], place=(Place("cpu"),))
        return open_model(name, spec, lambda key: records[key].source())

    signals = {
        name: replace(keyed(name, spec), crop=spec.crop and keyed(name + CROP_SUFFIX, spec.crop))
        for name, spec in config.signals.items()
    }
    baked = bake_config(replace(config, signals=signals), records, columns or {})
    setup = Setup(baked, records)
    with ExitStack() as opened:
        setup.signals = open_signals(baked, on_cpu)
        for node in nodes_of(setup.signals):
            opened.callback(node.close)
        references = {
            node.model: record_reference(node.model, partial(node.feeder.sample, columns or {}))
            for node in nodes_of(setup.signals)
            if node.model
        }
        setup.references = {name: references[model] for name, model in setup.models.items()}
        for signal in setup.signals:
            name, spec = signal.name, signal.spec
            if spec.gallery is not None:
                examples, classes = read_gallery(folder / spec.gallery, config, name)
                embeddings, kept = embed(signal, examples, [config.classes[k] for k in classes])
                setup.galleries[name] = make_gallery(embeddings, classes[kept])
                baked.signals[name] = replace(spec, gallery=Path(spec.gallery).name)
        yield setup


def _similarities(name: str, x: np.ndarray, gallery: Gallery, data: Dataset) -> np.ndarray:
    if x.shape[1] != gallery.vectors.shape[1]:
        raise DataError(
            f"signal {name!r}: its embeddings in {data.source} have {x.shape[1]} numbers, but "
            f"those in its gallery have {gallery.vectors.shape[1]}. Make both with the same model."
        )
    if len(repeats := repeated_rows(x, gallery.vectors)):
        raise DataError(
            f"{data.where(int(repeats[0]))} repeats an example in the gallery of {name!r} "
            f"({len(repeats)} rows do). Such a row matches itself perfectly, so the calibration "
            "would be wrong. Fit on other recordings than the enrolled ones."
        )
    return gallery.similarity(x)
