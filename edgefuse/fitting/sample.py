"""Labelled outputs, from a data file or an audit log, and the checks that they must pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data import Dataset
from edgefuse.errors import DataError
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.outputs import Outputs
from edgefuse.runtime.signals import not_probabilities

OPTIONAL_COLUMNS = ("weights", "group", "site", "task", "time", "skipped")  # in `Sample`'s order
_SKETCH_SIZE, _SKETCH_COLUMNS = 64, 8


@dataclass
class Sample:
    """Every signal's outputs, with what is known about each row. Arrays are (rows,).

    Attributes
    ----------
    labels : class indexes; -1 where a row has none
    weights : on any scale, such as 1 over the chance that a row was labelled
    skipped : bool (rows, signals), the signals that were there but that early exit did not run
    """

    source: str
    outputs: Outputs
    labels: np.ndarray
    weights: np.ndarray | None = None
    group: np.ndarray | None = None
    site: np.ndarray | None = None
    task: np.ndarray | None = None
    time: np.ndarray | None = None
    skipped: np.ndarray | None = None

    @classmethod
    def of(cls, data: Dataset, outputs: Outputs) -> Sample:
        assert data.labels is not None
        return cls(
            data.source, outputs, data.labels, None, data.group, data.site, data.task, data.time
        )

    def take(self, keep: np.ndarray) -> Sample:
        """Return the rows marked in bool `keep`."""
        if keep.all():
            return self
        names = ("labels", *OPTIONAL_COLUMNS)
        picked = {n: x[keep] for n in names if (x := getattr(self, n)) is not None}
        return replace(self, outputs=self.outputs.take(keep), **picked)

    def labelled(self) -> Sample:
        """Return the rows that have a label; there must be some."""
        if np.count_nonzero(self.labels >= 0) < 2:
            raise DataError(
                f"{self.source} has fewer than 2 labelled rows. Give each row's true class."
            )
        return self.take(self.labels >= 0)

    def rows(self) -> Rows:
        return Rows.of(self.outputs, self.labels, self.weights, self.group)


def check_kinds(config: Config, outputs: Outputs, where: Callable[[int], str]) -> None:
    """Refuse outputs that cannot be what their `kind` says. `where` names a row."""
    for (name, spec), x in zip(config.signals.items(), outputs.values, strict=True):
        if x is None or spec.kind != "probabilities" or not (wrong := not_probabilities(x)).any():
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
            remedy = "For independent sigmoids, declare `kind: scores`."
        raise DataError(
            f"{where(row)}: the signal {name!r} is declared `probabilities` but has {found}. "
            f"{remedy}"
        )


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
        if x is not None and spec.kind not in ("category", "history"):
            # The lowest bits are dropped, since they need not survive a trip through a CSV file.
            bits = np.nan_to_num(x[:, :_SKETCH_COLUMNS]).astype(np.float32).view(
                np.uint32
            ) >> np.uint32(6)
            for column in bits.T:
                hashes = (hashes ^ column) * np.uint32(0x9E3779B1)
                hashes ^= hashes >> np.uint32(15)
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts == 1]
