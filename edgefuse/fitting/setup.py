"""Opening a config's models and galleries for fitting. They always run on the CPU here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgefuse.artifact import Artifact, ModelRecord
from edgefuse.artifact.contents import output_width
from edgefuse.artifact.reference import Reference
from edgefuse.config.spec import FLOAT_BITS, Config, InputSpec, Place, SignalSpec
from edgefuse.data import Dataset, read_gallery
from edgefuse.errors import DataError, ModelError
from edgefuse.fitting.baking import bake_config
from edgefuse.fitting.cache import OutputCache
from edgefuse.fitting.identity.embedding import embed, gallery_notes
from edgefuse.fitting.input_ranges import Survey
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.gallery import Gallery, is_unrecognisable, make_gallery, repeated_rows
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.screen import not_probabilities
from edgefuse.health.ranges import include
from edgefuse.models.agreement import record_reference
from edgefuse.models.loading import open_model
from edgefuse.models.model import Model
from edgefuse.runtime import reasons
from edgefuse.runtime.batch_runner import BatchRunner, Progress
from edgefuse.runtime.collector import Collector, apply_notes
from edgefuse.runtime.graph import models_of, nodes_of, open_signals
from edgefuse.runtime.readings import Columns, RowMetadata
from edgefuse.runtime.signals import Signal

_EXPECTED = ("", reasons.ABSENT, reasons.NOTHING_FOUND)
_LEARNT = ("media", "sample_rate_hz", "bits", "takes_nan")


@dataclass
class Setup:
    """A config as the artifact will hold it, with no path in it, and its opened parts."""

    config: Config
    records: dict[str, ModelRecord] = field(default_factory=dict)
    signals: list[Signal] = field(default_factory=list)  # embeddings come out of these as they are
    references: dict[str, Reference] = field(default_factory=dict)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    survey: Survey = field(default_factory=Survey)  # of the inputs that `rows_of` has had
    notes: list[str] = field(default_factory=list)  # warnings about the galleries

    @property
    def models(self) -> dict[str, Model]:
        """By signal, or `SIGNAL.crop`. Those that share a node share its model."""
        return models_of(self.signals)

    def only(self, names: Collection[str]) -> Setup:
        """Return the same for some of the signals, with the same open models."""
        specs = {name: spec for name, spec in self.config.signals.items() if name in names}
        config = replace(self.config, signals=specs)
        return replace(
            self,
            config=config,
            signals=[signal for signal in self.signals if signal.name in names],
            references={name: self.references[name] for name in config.model_specs},
            galleries={name: own for name, own in self.galleries.items() if name in names},
        )

    def widths(self, outputs: Outputs | None = None) -> list[int]:
        """Return the numbers in each signal's output. Only two-class scores leave that open."""
        widths = [output_width(self.config, self.galleries, name) for name in self.config.signals]
        for s, spec in enumerate(self.config.signals.values()):
            if spec.traits.per_class and outputs and (x := outputs.values[s]) is not None:
                widths[s] = x.shape[1]
        return widths

    def rows_of(
        self, data: Dataset, progress: Progress | None = None, cache_dir: Path | None = None
    ) -> Rows:
        """Run every signal on labelled rows. The notes count the readings that were of no use."""
        metadata = RowMetadata.of(data, self.config)
        runner = BatchRunner(data.columns, metadata, progress)
        collector = Collector.of(self.signals, self.config, data.columns, metadata, runner)
        outputs = self._run(collector, runner, data, cache_dir)
        notes = []
        for s, name in enumerate(self.config.signals):
            x = outputs.values[s]
            why = np.full(data.n_rows, "", object)
            apply_notes(why, collector.notes, s)
            for reason in sorted(set(why).difference(_EXPECTED)):
                rows = why == reason
                if reason.startswith(reasons.ERROR) and np.array_equal(rows, collector.runnable[s]):
                    raise ModelError(f"signal {name!r}: its model failed on every row ({reason}).")
                notes.append(
                    f"{data.where(int(rows.argmax()))} and {rows.sum() - 1:,} more are not "
                    f"used to fit the signal {name!r}: {reason}."
                )
            if x is not None and name in self.galleries:
                outputs.values[s] = _similarities(name, x, self.galleries[name], data)
        outputs.crops = None  # a row is fitted on its best box
        _check_kinds(self.config, outputs, data.where)
        return replace(Rows.of(data, outputs), notes=tuple(notes))

    def _run(
        self, collector: Collector, runner: BatchRunner, data: Dataset, cache_dir: Path | None
    ) -> Outputs:
        nodes = [node for node in nodes_of(self.signals) if node.model is not None]
        cache = OutputCache(cache_dir, self.records, data) if cache_dir else None
        kept = {node: entry for node in nodes if cache and (entry := cache.get(node))}
        for node in nodes:
            if node not in kept and node.detector is not None:
                kept.pop(node.detector, None)  # its boxes are needed, and are not kept
        runner.ran |= {node: ran for node, (ran, _) in kept.items()}
        with (survey := Survey()).of(nodes):
            outputs = collector.fetch_all()
        for node in nodes:
            ranges = {r: own for (name, r), own in survey.found.items() if name == node.name}
            if cache and node not in kept and node in runner.ran:
                cache.put(node, runner.ran[node], ranges)
            for reading, own in sorted((kept[node][1] if node in kept else ranges).items()):
                include(self.survey.found, {(node.name, reading): own})
        return outputs


@contextmanager
def open_setup(
    config: Config, folder: Path, columns: Columns | None = None, old: Artifact | None = None
) -> Iterator[Setup]:
    """Open everything that the config names, with paths relative to `folder`.

    `columns` are the readings to fit on, which settle what a model leaves open about its input.
    Where they lack a reading, an `old` artifact with the same model does.
    """
    baked, records = bake_config(config, folder, columns or {})

    def on_cpu(name: str) -> Model:
        spec = replace(setup.config.model_specs[name], place=(Place("cpu"),))
        return open_model(name, spec, lambda key: records[key].source())

    for name, spec in baked.signals.items():
        if old and spec.model and (columns or {}).keys().isdisjoint(baked.readings_of(name)):
            baked.signals[name] = _as_learnt(spec, records[spec.model], old, name)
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
            name = signal.name
            spec = signal.spec
            if spec.gallery is not None:
                examples, classes = read_gallery(folder / spec.gallery, config, name)
                found = embed(signal, examples, [config.classes[k] for k in classes])
                gallery = make_gallery(found.embeddings, np.delete(classes, list(found.left_out)))
                gallery.unrecognisable = found.unrecognisable
                setup.galleries[name] = gallery
                setup.notes += gallery_notes(name, gallery, config, examples, found.left_out)
                baked.signals[name] = replace(spec, gallery=Path(spec.gallery).name)
        yield setup


def _as_learnt(spec: SignalSpec, record: ModelRecord, old: Artifact, name: str) -> SignalSpec:
    """Fill in what only readings can show, from an earlier fit of the same model."""
    before = old.config.signals.get(name)
    if not before or not before.model or old.models[before.model].sha256 != record.sha256:
        return spec

    def filled(new: InputSpec, was: InputSpec) -> InputSpec:
        guessed = [key for key in _LEARNT if getattr(new, key) in (None, FLOAT_BITS)]
        return replace(new, **{key: getattr(was, key) for key in guessed})

    inputs = {key: filled(own, before.inputs.get(key, own)) for key, own in spec.inputs.items()}
    return replace(spec, input=filled(spec.input, before.input), inputs=inputs)


def _similarities(name: str, x: np.ndarray, gallery: Gallery, data: Dataset) -> np.ndarray:
    if x.shape[1] != gallery.vectors.shape[1]:
        raise DataError(
            f"signal {name!r}: its embeddings in {data.source} have {x.shape[1]} numbers, but "
            f"those in its gallery have {gallery.vectors.shape[1]}. Make both with the same model."
        )
    if len(repeats := repeated_rows(x, gallery.vectors)):
        if np.ptp(gallery.classes) and np.ptp(gallery.vectors, axis=0).max() < 0.01:
            raise DataError(
                f"signal {name!r}: its model gives the same embedding for everyone. Check how its "
                "input is scaled, in `input: {mean, std}`, and its `output`."
            )
        raise DataError(
            f"{data.where(int(repeats[0]))} repeats an example in the gallery of {name!r} "
            f"({len(repeats)} rows do). Such a row matches itself perfectly, so the calibration "
            "would be wrong. Fit on other recordings than the enrolled ones."
        )
    is_usable = ~is_unrecognisable(x, gallery.unrecognisable)
    return np.where(is_usable[:, None], gallery.similarity(x), np.float32(np.nan))


def _check_kinds(config: Config, outputs: Outputs, where: Callable[[int], str]) -> None:
    """Refuse outputs that cannot be what their `kind` says. `where` names a row."""
    for (name, spec), x in zip(config.signals.items(), outputs.values, strict=True):
        if x is None or not spec.traits.is_probability:
            continue
        if not (wrong := not_probabilities(x, config.multi_label)).any():
            continue
        outside = ((x < 0) | (x > 1.001)).any(axis=1)
        row = int((outside if outside.any() else wrong).argmax())
        if outside.any():
            found = f"values from {x[row].min():g} to {x[row].max():g}"
            remedy = (
                "If they come before a softmax, declare `kind: logits`; otherwise `kind: scores`."
            )
        else:
            found = f"values that sum to {x[row].sum():.3g}"
            remedy = (
                "For independent sigmoids, declare `kind: scores`, or `multi_label: true` "
                "if several classes may be true at once."
            )
        raise DataError(
            f"{where(row)}: the signal {name!r} is declared `probabilities` but has {found}. "
            f"{remedy}"
        )
