"""The artifact: what it holds, and saving and reading it."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from edgefuse.artifact import container, fields
from edgefuse.artifact.migration import from_stored
from edgefuse.artifact.models import ModelRecord
from edgefuse.artifact.overwriting import check_overwrite
from edgefuse.artifact.records import Correction, FitReport, most_specific
from edgefuse.artifact.reference import Reference
from edgefuse.config.checks import check_config
from edgefuse.config.schema import to_plain
from edgefuse.config.spec import Config
from edgefuse.errors import ArtifactError
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.rule import Rule
from edgefuse.health.norms import Health

ArtifactSource: TypeAlias = "str | os.PathLike[str] | Artifact"


@dataclass(eq=False)
class Artifact:
    """What `fit` makes and `load` runs: everything that deciding needs, except the readings.

    Attributes
    ----------
    config : as fitted. Its `model` values are keys of `models`
    rules : by task; "" is the general one
    references, galleries : by signal
    baseline : by signal, how its outputs were spread in fitting, for the drift monitor
    overlooked : by class, an upper bound on the share of it for which fitting saw no clear evidence
    outranked : by signal and class, the same for the share that the signal did not set apart
    health : what is normal for each sensor; None if it is uncalibrated, or from version 1
    enrolled_from : the id of the fit that this was made from, by `enroll` or `recalibrate`
    based_on : {file: the id that it held} for the files that this, or what it was made from, was
        read from or saved to. It is not stored
    fitted_format : the format version when it was fitted, which says how models were fed and read
    """

    config: Config
    fuser: Fuser
    rules: dict[str, Rule]
    report: FitReport = field(default_factory=FitReport)
    models: dict[str, ModelRecord] = field(default_factory=dict)
    references: dict[str, Reference] = field(default_factory=dict)
    galleries: dict[str, Gallery] = field(default_factory=dict)
    early_exit: ExitPlan | None = None
    corrections: tuple[Correction, ...] = ()
    baseline: dict[str, np.ndarray] = field(default_factory=dict)
    enrolled_from: str | None = None
    fitted_format: int = container.FORMAT_VERSION
    health: Health | None = None
    overlooked: dict[str, float] = field(default_factory=dict)
    outranked: dict[str, dict[str, float]] = field(default_factory=dict)
    based_on: dict[Path, str | None] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        sizes = f"{len(self.config.classes)} classes, {len(self.config.signals)} signals"
        return f"<Artifact of {sizes}, fitted on {self.report.n_rows:,} rows>"

    @property
    def calibrated(self) -> bool:
        """Whether it was fitted on labelled rows."""
        return self.report.n_rows > 0

    @cached_property
    def id(self) -> str:
        """A short name for this calibration. It is worked out once, and then kept in the file."""
        return _id_of(*self._plain())

    def amended(self, **changes: Any) -> Artifact:
        """Return a changed copy that remembers the fit, and the files, that it came from."""
        copy = replace(self, enrolled_from=self.enrolled_from or self.id, **changes)
        copy.based_on.update(self.based_on)
        return copy

    def calibration(self, site: str = "", task: str = "") -> tuple[Fuser, Rule]:
        """Return what decides at a site for a task; the general one where they are unknown."""
        correction = self.correction(site, task)
        fuser = self.fuser
        rules = self.rules
        if correction is not None:
            fuser = fuser.compose(correction.weights, correction.offset)
            rules = rules | correction.rules
        rule = rules.get(task) or rules[""]
        return fuser, rule.sites.get(site, rule)

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites that have a correction or a rule of their own."""
        found = {site for rule in self.rules.values() for site in rule.sites}
        return tuple(sorted(found.union(c.site for c in self.corrections) - {""}))

    @property
    def enrolled(self) -> tuple[str, ...]:
        """The people who have examples from `enroll`."""
        found = {k for n, g in self.galleries.items() for k in g.classes[self.enrolled_examples(n)]}
        return tuple(self.config.classes[k] for k in sorted(found))

    def enrolled_examples(self, name: str) -> np.ndarray:
        """Return bool (examples,): those of a gallery that may have come from `enroll`."""
        gallery = self.galleries[name]
        if gallery.n_enrolled < 0:  # version 1, whose `recalibrate` forgot `enrolled_from`
            return np.full(len(gallery.classes), bool(self.enrolled_from or self.corrections))
        return np.arange(len(gallery.classes))[::-1] < gallery.n_enrolled

    def correction(self, site: str, task: str) -> Correction | None:
        """Return the most specific correction that applies."""
        # A correction for any site would not meet the limits at one that has its own rule.
        has_own = any(site in rule.sites for rule in self.rules.values())
        return most_specific([c for c in self.corrections if c.site or not has_own], site, task)

    def cut_offs(self) -> list[dict[str, Any]]:
        """Return the cut-offs in force at each site for each task, with its fullest set of signals.

        By class, `act_from` is the least probability at which it is acted on, and `ask_from` that
        from which no other answer is. If `together`, the second is of their summed probability, and
        stops only the normal class.
        """
        return [
            {"site": site, "task": task, **self.calibration(site, task)[1].cut_offs(self.config)}
            for site in ("", *self.sites)
            for task in self.rules
            if self.calibrated
        ]

    def describe(self) -> dict[str, Any]:
        """Return what `edgefuse inspect --json` prints."""
        config = self.config
        report = self.report
        gates = self.fuser.gates(np.ones(len(config.signals), np.float32)).tolist()
        signals = {
            name: {
                "kind": spec.kind,
                "reads": list(config.readings_of(name)),
                "model": spec.model,
                "sha256": self.models[spec.model].sha256 if spec.model else None,
                "place": [place.use for place in spec.place if spec.model],
                "n_rows": report.signal_rows.get(name),
                "calibrator": report.chosen.get(name),
                "weight_with_all": gate,
            }
            for (name, spec), gate in zip(config.signals.items(), gates, strict=False)
        }
        return {
            "id": self.id,
            "format_version": container.FORMAT_VERSION,
            "calibrated": self.calibrated,
            "n_rows": report.n_rows,
            "data": report.data,
            "classes": list(config.classes),
            "multi_label": config.multi_label,
            "prior": self.fuser.prior.tolist(),
            "cap": self.fuser.cap,
            "signals": signals,
            "fusion": report.chosen.get("fusion"),
            "early_exit": report.chosen.get("early exit"),
            "rules": {task or "default": rule.summary for task, rule in self.rules.items()},
            "cut_offs": self.cut_offs(),
            "corrections": [
                {"site": c.site, "task": c.task, "n_rows": c.n_rows} for c in self.corrections
            ],
            "summary": [asdict(row) for row in report.summary],
            "warnings": list(report.warnings),
        }

    def save(
        self, path: str | os.PathLike[str], *, embed_models: bool = False, force: bool = False
    ) -> Path:
        """Write the file in one step. Models are named relative to it, unless embedded.

        Without `force`, it refuses to undo an `enroll` that the file holds, or to replace a file
        that something else has rewritten since this artifact was made from it.
        """
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"expected a path to save to, not a {type(path).__name__}.")
        target = Path(path).resolve()
        manifest, arrays = self._plain()
        members: dict[str, container.Stored] = {}
        for i, (key, record) in enumerate(self.models.items()):
            model = Path(record.path)
            stored = manifest["models"][key]
            if embed_models or record.embedded is not None:
                stored["path"] = model.name
                members |= {f"models/{i}/{name}": file for name, file in record.checked().items()}
            else:
                relative = os.path.relpath(model.parent.resolve() / model.name, target.parent)
                stored["path"] = Path(relative).as_posix()
        with container.locked(target.parent):
            if not force and (old := Artifact.at(target)):
                check_overwrite(self, old, target)
            container.pack(target, {"id": self.id, **manifest}, arrays, members)
        self.based_on[target] = self.id
        return Path(path)

    @classmethod
    def read(cls, source: ArtifactSource) -> Artifact:
        """Read and check an artifact file; an `Artifact` is returned as it is."""
        source = getattr(source, "artifact", source)  # as `recalibrate` returns it
        if isinstance(source, Artifact):
            return source
        if not isinstance(source, str | os.PathLike):
            raise ArtifactError(f"expected an artifact or its path, not a {type(source).__name__}.")
        try:
            path = Path(source).resolve()
            version, manifest, block, members = container.unpack(path)
            arrays = container.ArrayReader(block)
            id = _id_of(manifest, block) if version == 1 else manifest.pop("id")
            artifact = from_stored(cls, manifest, arrays, version)
            if not (id.isalnum() and artifact._are_finite(arrays.arrays)):
                raise ValueError("it holds values that are not valid")
            artifact.id = id
            artifact.based_on[path] = id
            artifact._attach_models(path.parent, members)
            artifact._check()
        except ArtifactError as error:
            raise ArtifactError(f"{source}: {error}") from None
        except PermissionError:
            raise ArtifactError(f"{source}: permission denied. Let this user read it.") from None
        except Exception as error:  # a damaged zip or manifest fails in a dozen different types
            raise ArtifactError(
                f"{source} is damaged, or is not an edgefuse artifact ({str(error)[:200]}). "
                "Copy it again, or make a new one with `edgefuse fit`."
            ) from None
        return artifact

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Artifact | None:
        """Return the artifact in a file, or None if there is none that can be read."""
        with suppress(ArtifactError):
            return cls.read(path)
        return None

    def _plain(self) -> tuple[dict[str, Any], bytes]:
        arrays = container.ArrayWriter()
        manifest = to_plain(self, arrays, fields.fields_to_write)
        if not self._are_finite(arrays.arrays):
            raise ArtifactError("the fit gave values that are not finite numbers; check the data.")
        return manifest, bytes(arrays.block)

    def _are_finite(self, arrays: Iterable[np.ndarray]) -> bool:
        # A model may well give NaN on the made-up inputs of its reference.
        exempt = {id(reference.outputs) for reference in self.references.values()}
        return all(id(array) in exempt or np.isfinite(array).all() for array in arrays)

    def _attach_models(self, folder: Path, members: dict[str, container.Stored]) -> None:
        for i, record in enumerate(self.models.values()):
            if f"models/{i}/{record.path}" in members:
                record.embedded = {n: members.pop(f"models/{i}/{n}") for n in record.sha256}
            record.path = os.path.normpath(folder / record.path)
        if members:
            raise ValueError("it holds files that the manifest does not list")

    def _check(self) -> None:
        config = self.config
        fuser = self.fuser
        check_config(config)
        fuser.check()
        n_classes = len(config.classes)
        n_signals = len(config.signals)
        fitted_for = fuser.n_classes, len(fuser.maps), fuser.multi_label
        if fitted_for != (n_classes, n_signals, config.multi_label) or "" not in self.rules:
            raise ValueError("the calibration does not fit the config")
        for (name, signal), signal_map in zip(config.signals.items(), fuser.maps, strict=True):
            own = [signal, signal.crop.detector("")] if signal.crop else [signal]
            files = {m for x in own for m in (x.model, *(p.model for p in x.place))} - {None}
            width = output_width(config, self.galleries, name)
            fits = signal_map.width == width or (signal_map.width, width) == (1, 2)
            fits &= not signal.traits.is_memory or signal.half_life_s is not None
            if not fits or not files <= self.models.keys():
                raise ValueError(f"the signal {name!r} does not fit its calibration")
        for correction in self.corrections:
            fits = correction.weights.shape in ((n_classes,), (n_classes, n_classes))
            if not fits or correction.offset.shape != (n_classes,):
                raise ValueError("a correction does not fit the classes")
        for rules in (self.rules, *(correction.rules for correction in self.corrections)):
            for rule in rules.values():
                rule.check(config)
                check_config(replace(config, decision=rule.spec))
        if self.health is not None:
            self.health.check(config, fuser)
        if self.early_exit is not None:
            self.early_exit.check(n_signals, n_classes)
            specs = list(config.signals.values())
            if any(specs[s].traits.is_memory for stage in self.early_exit.stages for s in stage):
                raise ValueError("early exit cannot run `history` as a stage")


def output_width(config: Config, galleries: Mapping[str, Gallery], name: str) -> int:
    """Return how many numbers a signal gives the fuser. Of two classes, it may also give one."""
    traits = config.signals[name].traits
    if traits.has_gallery:
        n_examples, _ = galleries[name].vectors.shape
        return n_examples
    return int(traits.is_value) if traits.is_learnt else len(config.classes_of(name))


def _id_of(manifest: dict[str, Any], arrays: bytes) -> str:
    """Hash what is stored, but for where the models lie. Version 1 files rely on this very hash."""
    models = {key: {**record, "path": ""} for key, record in manifest["models"].items()}
    content = repr({**manifest, "models": models}).encode() + arrays
    return f"{zlib.crc32(content):08x}{zlib.adler32(content) & 0xFFFF:04x}"
