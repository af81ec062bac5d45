"""Recognising the fit rows again, from a bottom-k sketch of their hashes (Broder 1997)."""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion.outputs import Outputs

_SKETCH_SIZE, _SKETCH_COLUMNS = 64, 8


def fingerprint(outputs: Outputs, config: Config) -> np.ndarray:
    """Return the lowest few hashes among those of the rows that occur once, as uint32."""
    return _lone_hashes(outputs, config)[:_SKETCH_SIZE]


def share_fitted_on(sketch: np.ndarray | None, outputs: Outputs, config: Config) -> float:
    """Estimate the share of these rows that were among those with this fingerprint."""
    if sketch is None or len(sketch) < 8:
        return 0.0
    hashes = _lone_hashes(outputs, config)
    # Below the sketch's last hash it lists every fit row, so those rows are a fair sample.
    sample = hashes[hashes <= sketch[-1]] if len(sketch) == _SKETCH_SIZE else hashes
    found = int(np.isin(sample, sketch).sum())
    return found / len(sample) if found >= 3 else 0.0


def _lone_hashes(outputs: Outputs, config: Config) -> np.ndarray:
    hashes = np.zeros(outputs.n_rows, np.uint32)
    for x, spec in zip(outputs.values, config.signals.values(), strict=True):
        if x is not None and not (spec.traits.is_category or spec.traits.is_memory):
            # The lowest bits are dropped, since they need not survive a trip through a CSV file.
            bits = np.nan_to_num(x[:, :_SKETCH_COLUMNS]).astype(np.float32).view(np.uint32)
            for column in bits.T >> np.uint32(6):
                hashes = (hashes ^ column) * np.uint32(0x9E3779B1)
                hashes ^= hashes >> np.uint32(15)
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts == 1]
