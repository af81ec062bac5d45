"""Enrolling the example behind an answer, and taking it out again."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.signature import example_hashes
from edgefuse.data.dataset import shown
from edgefuse.data.fields import NameIndex
from edgefuse.errors import DataError
from edgefuse.fitting.identity.enroll import enroll, remove
from edgefuse.fusion.classes import comparing
from edgefuse.media import Picture

_MOST_NAME_CHARS = 100
_LEAST_MARGIN = 0.25  # of the box on each side: a detector needs the whole head to find the face
_ADVICE_ON_OPTIONS = re.compile(r" [^.]* --\w[^.]*\.")  # the page has no options


def with_example(
    artifact: Artifact, given: Any, media: Mapping[str, Path], boxes: Mapping[str, list[float]]
) -> tuple[Artifact, str]:
    """Return the artifact with a decision's media enrolled, and the name that they are under.

    Of a picture that has a box, only what is in that box is enrolled.
    """
    name = " ".join(given.split()) if isinstance(given, str) else ""
    if not (0 < len(name) <= _MOST_NAME_CHARS and name.isprintable()):
        raise DataError(f"{shown(given)} is not a name of 1 to {_MOST_NAME_CHARS} characters.")
    name = NameIndex(artifact.config.classes).find(name) or name
    examples: dict[str, Any] = {}
    for signal, reading in zip(artifact.galleries, gallery_readings(artifact), strict=True):
        crop = artifact.config.signals[signal].crop
        box = crop and boxes.get(reading)  # [] if nothing was found; None in an older log
        if reading in media and box != []:
            file = media[reading]
            examples[reading] = [_only_box(file, box, crop.pad) if crop and box else file]
    if not examples:
        raise DataError("it has no face, picture or sound to enrol.")
    try:
        return enroll(artifact, name, examples), name
    except DataError as error:
        raise DataError(_ADVICE_ON_OPTIONS.sub("", str(error))) from None


def without_example(artifact: Artifact, hashes: Sequence[int]) -> Artifact:
    """Return the artifact without an example, and without its owner if they have no other."""
    owners = owners_of(artifact)
    remaining = {owners[one] for one in owners.keys() - hashes}
    if emptied := set(owners.values()) - remaining:
        return remove(artifact, emptied.pop())
    galleries = dict(artifact.galleries)
    maps = list(artifact.fuser.maps)
    for s, signal in enumerate(artifact.config.signals):
        if gallery := galleries.get(signal):
            is_gone = np.isin(example_hashes(gallery), hashes)
            galleries[signal] = replace(
                gallery,
                vectors=gallery.vectors[~is_gone],
                classes=gallery.classes[~is_gone],
                n_enrolled=max(gallery.n_enrolled - int(is_gone.sum()), -1),
            )
            maps[s] = comparing(maps[s], galleries[signal], artifact.fuser.n_classes)
    return artifact.amended(fuser=replace(artifact.fuser, maps=tuple(maps)), galleries=galleries)


def owners_of(artifact: Artifact) -> dict[int, str]:
    """Return {hash: class} for the examples of every gallery."""
    return {
        int(one): artifact.config.classes[k]
        for gallery in artifact.galleries.values()
        for one, k in zip(example_hashes(gallery), gallery.classes, strict=True)
    }


def gallery_readings(artifact: Artifact) -> list[str]:
    """Return the readings that an enrolment takes."""
    return [artifact.config.readings_of(name)[0] for name in artifact.galleries]


def _only_box(path: Path, box: list[float], pad: float) -> Any:
    """Return a picture that is black but for a box and its margin, so that no one else is in it."""
    pixels = Picture(path).pixels
    corners = np.reshape(box, (2, 2))
    margin = max(pad, _LEAST_MARGIN) * (corners[1] - corners[0])
    (x1, y1), (x2, y2) = np.rint(corners + np.array([-margin, margin])).clip(0).astype(int)
    alone = np.zeros_like(pixels)
    alone[y1:y2, x1:x2] = pixels[y1:y2, x1:x2]
    return alone
