"""A config as written, made into one that leaves nothing open about its models and labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgefuse.artifact import ModelRecord
from edgefuse.backends.families import FAMILIES
from edgefuse.config.matching import LabelIndex, check_classes_are_seen, match_labels
from edgefuse.config.spec import CROP_SUFFIX, Config, SignalSpec
from edgefuse.fitting.pretrained import Columns, bake_model

_WHERE_IT_RUNS = ("place", "threads", "timeout_ms", "cost")
_WHAT_IT_IS = ("labels", "format", "input", "constants")


def bake_config(config: Config, records: Mapping[str, ModelRecord], columns: Columns) -> Config:
    """Return the config that the artifact holds. Its `model` values are keys of `records`."""
    models, names = _with_shared_keys(config), {}
    for name, spec in models.items():
        source = records[spec.model or ""].source()
        classes = () if name not in config.signals else config.classes
        models[name], names[name] = bake_model(name, spec, source, classes, columns)
    signals = {}
    for name, spec in config.signals.items():
        spec = models.get(name, spec)
        if spec.crop is not None:
            crop = spec.crop.with_detector(models[name + CROP_SUFFIX])
            LabelIndex(crop.labels or ()).need(crop.label or (), f"signals.{name}.crop.label")
            min_score = crop.min_score or FAMILIES[crop.format or "ssd"].min_score
            spec = replace(spec, crop=replace(crop, min_score=min_score))
        if spec.traits.per_class:
            spec = match_labels(config, name, spec, names.get(name, ()))
        signals[name] = spec
    baked = replace(config, signals=signals)
    check_classes_are_seen(baked)
    return baked


def _with_shared_keys(config: Config) -> dict[str, SignalSpec]:
    """Return `model_specs`. What is said once about a detector holds for each of its uses."""
    specs, plain = config.model_specs, SignalSpec("detections")
    detectors = {name: spec for name, spec in specs.items() if spec.traits.has_boxes}
    for name, spec in detectors.items():
        keys = _WHERE_IT_RUNS + _WHAT_IT_IS * (name not in config.signals)
        said: dict[str, Any] = {
            key: getattr(twin, key)
            for twin in (*reversed(detectors.values()), spec)
            for key in keys
            if twin.model == spec.model and getattr(twin, key) != getattr(plain, key)
        }
        specs[name] = replace(spec, **said)
    return specs
