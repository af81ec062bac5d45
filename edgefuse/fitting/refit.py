"""What a fit keeps from an earlier artifact: who was enrolled, and what its rows cannot show."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact, ModelRecord
from edgefuse.artifact.signature import example_hashes, signature
from edgefuse.config.spec import CROP_SUFFIX, Config
from edgefuse.data import Dataset, read_data
from edgefuse.data.dataset import listed
from edgefuse.errors import ConfigError, DataError
from edgefuse.fitting.identity.enroll import with_classes
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.gallery import Gallery, is_unrecognisable


def with_enrolled(config: Config, old: Artifact) -> Config:
    """Return the config with a class for everyone who was enrolled into `old`."""
    for name in old.enrolled:
        if name not in config.classes:
            config = with_classes(config, (*config.classes, name), _people(old))
    return config


def kept_features(config: Config, folder: Path, old: Artifact) -> dict[str, tuple[str, ...]]:
    """Return `old`'s names of features, but for the readings that a new model takes."""
    hashes = [record.sha256 for record in old.models.values()]
    features = {name: x for name, x in old.config.features.items() if name in config.readings}
    for name, spec in config.signals.items():
        if features and spec.model and ModelRecord.of(folder / spec.model).sha256 not in hashes:
            features = {
                key: x for key, x in features.items() if key not in config.readings_of(name)
            }
    return features


def read_file(source: Any, config: Config, wider: Config) -> Dataset:
    """Read labelled rows by `wider`, which is `config` with the enrolled people as classes.

    With several labels, those of them that the file never names are unknown on every row.
    """
    if config.multi_label and (n_enrolled := len(wider.classes) - len(config.classes)):
        with suppress(DataError):
            data = read_data(source, config, labelled=True, learns=True)
            assert data.labels is not None
            labels = np.pad(data.labels, ((0, 0), (0, n_enrolled)), constant_values=np.nan)
            return replace(data, labels=labels)
    return read_data(source, wider, labelled=True, learns=True)


def carried_people(new: Artifact, old: Artifact) -> tuple[Config, dict[str, Gallery], list[str]]:
    """Return `new`'s config and galleries after what `enroll` did to `old`, and notes."""
    config = new.config
    removed = old.config.removed
    notes = []
    examples = {}
    for name, gallery in new.galleries.items():
        owners = np.array(config.classes)[gallery.classes]
        is_kept = ~np.isin(owners, removed)
        vectors = gallery.vectors[is_kept]
        owners = owners[is_kept]
        before = old.galleries.get(name)
        if before and is_unchanged(new, old, name) and before.vectors.shape[1] == vectors.shape[1]:
            is_added = old.enrolled_examples(name)
            is_added &= ~np.isin(example_hashes(before), example_hashes(gallery)[is_kept])
            is_added &= ~is_unrecognisable(before.vectors, gallery.unrecognisable)
            vectors = np.vstack((vectors, before.vectors[is_added]))
            owners = np.append(owners, np.array(old.config.classes)[before.classes[is_added]])
        elif before and old.enrolled_examples(name).any():
            notes.append(
                f"The model or input of {name!r} has changed, so the examples that were enrolled "
                "for it are lost. Enrol them again."
            )
        if not len(owners):
            raise ConfigError(f"signals.{name}: everyone in its gallery has been removed.")
        examples[name] = vectors, owners.tolist(), len(owners) - int(is_kept.sum())

    present = {owner for _, owners, _ in examples.values() for owner in owners}
    for person in (name for name in old.enrolled if name in present - set(config.classes)):
        config = with_classes(config, (*config.classes, person), _people(old))
    if gone := [name for name in config.classes if name in removed and name not in present]:
        config = with_classes(config, tuple(c for c in config.classes if c not in gone), set())
        notes.append(f"As in the old artifact, {listed(gone)} stay removed.")
    config = replace(config, removed=tuple(sorted({*config.removed, *removed})))
    if absent := sorted(_people(old).difference(config.classes)):
        notes.append(f"The old artifact had {listed(absent)} enrolled, and this one does not.")
    index = {name: k for k, name in enumerate(config.classes)}
    galleries = {
        name: replace(
            new.galleries[name],
            vectors=vectors,
            classes=np.array([index[owner] for owner in owners], np.int32),
            n_enrolled=n_enrolled,
        )
        for name, (vectors, owners, n_enrolled) in examples.items()
    }
    return config, galleries, notes


def relabelled(rows: Rows, read_as: Config, config: Config) -> Rows:
    """Move labels that were read by other classes, and drop the rows of a class that is gone."""
    if read_as.classes == config.classes:
        return rows
    if config.multi_label:
        columns = dict(zip(read_as.classes, rows.labels.T, strict=True))
        unknown = np.full(len(rows), np.nan)
        return replace(
            rows, labels=np.array([columns.get(c, unknown) for c in config.classes], np.float32).T
        )
    index = {name: k for k, name in enumerate(config.classes)}
    new_index = np.array([*(index.get(name, -1) for name in read_as.classes), -1])
    is_gone = (rows.labels >= 0) & (new_index[rows.labels] < 0)
    note = f"{rows.source}: {is_gone.sum():,} rows are left out: their class has been removed."
    notes = (*rows.notes, note) if is_gone.any() else rows.notes
    return replace(rows, labels=new_index[rows.labels], notes=notes).take(~is_gone)


def with_input_ranges(new: Artifact, old: Artifact) -> Artifact:
    """Keep the range of each reading that a log, which holds only outputs, could not show."""
    if new.health is None or old.health is None:
        return new
    kept = {
        reading: found
        for reading, found in old.health.inputs.items()
        if is_unchanged(new, old, name := found.signal.removesuffix(CROP_SUFFIX))
        and reading in new.config.readings_of(name)
    }
    return replace(new, health=replace(new.health, inputs=kept | new.health.inputs))


def is_unchanged(new: Artifact, old: Artifact, name: str) -> bool:
    """Whether both have this signal, and its output means the same in both."""
    is_in_both = name in new.config.signals and name in old.config.signals
    return is_in_both and signature(new, name) == signature(old, name)


def _people(artifact: Artifact) -> set[str]:
    return {artifact.config.classes[k] for g in artifact.galleries.values() for k in g.classes}
