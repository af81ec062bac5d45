"""What gives a signal's output its meaning, as a hash by which a log is matched to an artifact.

Version 1 logs hold these very hashes, so the keys are written out, and a later one joins the
hash only where it is set.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

import numpy as np

from edgefuse.artifact.contents import Artifact
from edgefuse.config.schema import to_plain
from edgefuse.config.spec import InputSpec, WindowSpec
from edgefuse.fusion.gallery import Gallery

_INPUT = {"mean": [0.0], "std": [1.0], "channels": "rgb", "layout": "auto", "resize": "stretch"}


def signature(artifact: Artifact, name: str, log_version: int = 2) -> int:
    """Hash a signal's kind, model, input and columns.

    Version 2 leaves out the gallery, whose examples are matched one by one, and whatever `fit`
    learns from its rows, such as a sample rate: a fit on a log has no readings to learn it from.
    """
    config = artifact.config
    spec = config.signals[name]
    gallery = artifact.galleries.get(name)
    columns: Any = None if spec.traits.is_learnt else config.classes_of(name)
    if gallery is not None:
        columns = gallery.vectors.round(2) if log_version == 1 else None
    inputs = {key: _input(one, log_version) for key, one in spec.inputs.items()}
    model = _model(artifact, spec.model)
    general = _input(spec.input, log_version)
    meaning = [spec.kind, model, general, inputs, spec.output, columns]
    later: dict[str, Any] = {"format": spec.format, "sigmoid": spec.sigmoid}
    later["map"] = spec.map and (sorted(spec.map.items()), spec.labels)
    if spec.window is not None and spec.window != WindowSpec(pool="mean"):
        later["window"] = spec.window.hop_s, spec.window.pool
    if (crop := spec.crop) is not None:
        detector = _model(artifact, crop.model), crop.format, _input(crop.input, log_version)
        later["crop"] = *detector, crop.label, crop.min_score, crop.pad
    if isinstance(spec.reads, tuple):
        later["reads"] = spec.reads
    if log_version > 1:
        later |= {"constants": spec.constants, "keep_state": spec.keep_state}
    meaning += [item for item in later.items() if item[1]]
    return zlib.crc32(json.dumps(to_plain(meaning)).encode())


def example_hashes(gallery: Gallery) -> np.ndarray:
    """Return uint32 (enrolled,), by which each example is known again in another gallery."""
    rounded = np.rint(100 * gallery.vectors).astype(np.int8, order="C")
    return np.array([zlib.crc32(row) for row in rounded], np.uint32)


def _model(artifact: Artifact, key: str | None) -> list[str] | None:
    return sorted(artifact.models[key].sha256.values()) if key else None


def _input(spec: InputSpec, log_version: int) -> dict[str, Any]:
    given = to_plain(spec)
    rate = ["sample_rate_hz"] if log_version == 1 else []
    keys = [*_INPUT, "size", *rate, "quantised", "fill", "resample", "crop_share"]
    if spec.std in (None, (1.0,)):  # otherwise these only restate it
        keys += ["pixel_mean", "pixel_std"]
    return _INPUT | {key: given[key] for key in keys if key in given}
