"""Opening the models that a config names, with the loader's overrides."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgefuse.artifact import Artifact
from edgefuse.config.checks import MAX_THREADS
from edgefuse.config.schema import from_plain
from edgefuse.config.spec import Config, SignalSpec
from edgefuse.errors import ConfigError, choices

if TYPE_CHECKING:
    from edgefuse.models.engine import LoadOptions
    from edgefuse.models.model import Model


@dataclass(eq=False)
class Overrides:
    """What the person who loads an artifact may change about where its models run.

    Attributes
    ----------
    place : a back end or a list of them, as in the config, for every model or by signal
    threads : for every model, or by signal
    libraries : {back end: path of its delegate or plugin}. An artifact cannot name one
    cache_dir : where engine caches may be written; none are without it
    """

    place: Any = None
    threads: int | Mapping[str, int] | None = None
    libraries: Mapping[str, str] = field(default_factory=dict)
    cache_dir: str | os.PathLike[str] | None = None

    def apply(self, config: Config, name: str) -> tuple[SignalSpec, LoadOptions]:
        """Return a signal's spec as it is to be loaded, and the options to load it with."""
        from edgefuse.models.engine import LoadOptions

        spec = config.model_specs[name]
        place = _for_signal(self.place, config, name, "place")
        threads = _for_signal(self.threads, config, name, "threads")
        given = from_plain(SignalSpec, {"kind": spec.kind, "place": place, "threads": threads})
        if place is not None:
            # A bare name keeps the options and the model build that the config has for it.
            baked = {p.use: p for p in spec.place}
            places = [p if p.options or p.model else baked.get(p.use, p) for p in given.place]
            spec = replace(spec, place=tuple(places))
        if threads is not None:
            if not 1 <= given.threads <= MAX_THREADS:
                raise ConfigError(f"threads: must be 1 to {MAX_THREADS}; found {given.threads}.")
            spec = replace(spec, threads=given.threads)
        own = place is not None and all(p in given.place for p in spec.place)
        cache_dir = None if self.cache_dir is None else Path(self.cache_dir)
        return spec, LoadOptions(self.libraries, cache_dir, trusted=own)


def open_signal_model(artifact: Artifact, name: str, overrides: Overrides) -> Model:
    """Load one signal's model on the first back end that works and agrees with its reference."""
    from edgefuse.artifact.source import ModelSource
    from edgefuse.models.loading import open_model

    spec, options = overrides.apply(artifact.config, name)

    def find(key: str) -> ModelSource:
        # Any other key is a build that the loader named, which the reference still checks.
        record = artifact.models.get(key)
        return ModelSource(Path(key)) if record is None else record.source()

    return open_model(name, spec, find, options=options, reference=artifact.references.get(name))


def _for_signal(setting: Any, config: Config, name: str, key: str) -> Any:
    if not isinstance(setting, Mapping) or ("use" in setting and "use" not in config.signals):
        return setting
    with_models = list(config.model_specs)
    for signal in setting:
        if signal not in with_models and signal != "*":
            raise ConfigError(
                f"{key}: {signal!r} is not a signal with a model. {choices(signal, with_models)}"
            )
    return setting.get(name, setting.get("*"))
