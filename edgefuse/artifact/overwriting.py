"""The checks that keep `Artifact.save` from losing what the file already holds."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Protocol

from edgefuse.artifact.records import FitReport
from edgefuse.config.spec import Config
from edgefuse.errors import ArtifactError
from edgefuse.fusion.gallery import Gallery


class _Artifact(Protocol):
    config: Config
    galleries: dict[str, Gallery]
    report: FitReport
    based_on: dict[Path, str | None]

    @property
    def id(self) -> str: ...

    @property
    def enrolled(self) -> tuple[str, ...]: ...


def check_overwrite(new: _Artifact, old: _Artifact, path: Path) -> None:
    """Refuse to replace `old`, which is at `path`, if that loses a later write or an enrolment."""
    expected_id = new.based_on.get(path, old.id)
    if old.id not in (expected_id, new.id):
        raise ArtifactError(
            f"{path} was rewritten meanwhile, by `fit`, `enroll` or the review page, so "
            "nothing was written over it. Do this again, on the new file."
        )
    before = _examples_by_person(old)
    now = _examples_by_person(new)
    undone = {name for name in old.enrolled if now[name] < before[name]}
    undone |= {name for name in old.config.removed if now[name] and not before[name]}
    undone.difference_update(new.config.removed)
    if undone and new.galleries and old.id != new.report.refit_of:
        raise ArtifactError(
            f"writing over {path} would undo the enrolment or removal of "
            f"{', '.join(map(repr, sorted(undone)[:20]))}. To keep that, fit with --from "
            f"{path.name} (in Python, from_=). To start afresh, delete the file first."
        )


def _examples_by_person(artifact: _Artifact) -> Counter[str]:
    classes = artifact.config.classes
    return Counter(classes[k] for gallery in artifact.galleries.values() for k in gallery.classes)
