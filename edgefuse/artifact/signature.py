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
from edgefuse.fusion.gallery import Gallery

_INPUT = {"mean": [0.0], "std": [1.0], "channels": "rgb", "layout": "auto", "resize": "stretch"}
_MORE_INPUT = ("size", "sample_rate_hz", "quantised")


def signature(artifact: Artifact, name: str, with_gallery: bool = False) -> int:
    """Hash a signal's kind, model, input and columns. Version 1 logs hashed the gallery too."""
    config, spec = artifact.config, artifact.config.signals[name]
    gallery = artifact.galleries.get(name)
    columns: Any = config.classes_of(name)
    if gallery is not None:
        columns = gallery.vectors.round(2) if with_gallery else None
    model = sorted(artifact.models[spec.model].sha256.values()) if spec.model else None
    inputs = _input(spec.input), {key: _input(one) for key, one in spec.inputs.items()}
    meaning = spec.kind, model, *inputs, spec.output, None if spec.traits.is_learnt else columns
    return zlib.crc32(json.dumps(to_plain(meaning)).encode())


def example_hashes(gallery: Gallery) -> np.ndarray:
    """Return uint32 (enrolled,), by which each example is known again in another gallery."""
    rounded = np.rint(100 * gallery.vectors).astype(np.int8, order="C")
    return np.array([zlib.crc32(row) for row in rounded], np.uint32)


def _input(spec: Any) -> dict[str, Any]:
    given = to_plain(spec)
    return _INPUT | {key: given[key] for key in (*_INPUT, *_MORE_INPUT) if key in given}
