"""Rows from any number of files and logs, as one set, with a count of what is left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.config.spec import Config
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError
from edgefuse.fitting.rows import Rows, effective_weights
from edgefuse.health.ranges import ExtremesByInput

# Gives outputs that were recorded earlier, as in a log, and widens what is known of the inputs.
Recorded = Callable[[Artifact, ExtremesByInput], Rows]
_FEWEST_LOGGED = 100  # that show how frequent the classes are
_CLEAR = 4.0  # standard errors


def joined(config: Config, parts: Sequence[Rows]) -> Rows:
    """Return the parts end to end. A signal that one of them lacks is `outdated` there."""
    notes = [note for part in parts for note in (*part.notes, *_left_out(part))]
    if len(parts) == 1:
        return replace(parts[0], notes=tuple(notes))
    if not any(part.has_label.any() for part in parts):
        raise DataError(" ".join(("there are no labelled rows to fit on.", *notes)))
    has = np.array([part.outputs.present.any(axis=0) for part in parts])
    laid_out = []
    for i, part in enumerate(parts):
        outdated = np.tile(~has[i] & has.any(axis=0), (len(part), 1))
        if part.outdated is not None:
            outdated |= part.outdated
        values = [
            x if found else None for x, found in zip(part.outputs.values, has[i], strict=True)
        ]
        weights = part.weights.astype(np.float64)
        weights[part.has_label] = effective_weights(weights[part.has_label])
        outputs = replace(part.outputs, values=values)
        index = np.full(len(part), i)
        laid_out.append(
            replace(part, outputs=outputs, weights=weights, outdated=outdated, part=index)
        )
    for s, name in enumerate(config.signals):
        shapes = {p.source: x.shape[1:] for p in laid_out if (x := p.outputs.values[s]) is not None}
        if len(set(shapes.values())) > 1:
            raise DataError(
                f"the signal {name!r} has one number a row in some of {listed(shapes)} and two in "
                "others. Give it the same way in all."
            )
    return replace(Rows.concatenate(laid_out), notes=tuple(notes))


def as_in_the_field(config: Config, rows: Rows) -> tuple[Config, Rows]:
    """Return the config and labelled rows to fit on, where files have other class shares than logs.

    A log has each class as often as it occurs, so it gives the prior. Both are weighted to the same
    shares, or a signal that only the files have would learn how their rows were picked.
    """
    if rows.from_log is None or rows.from_log.all() or config.multi_label:
        return config, rows
    n_classes = len(config.classes)
    cell = 2 * rows.labels + rows.from_log  # in a table of classes by files and logs
    counts = np.bincount(cell, rows.weights, 2 * n_classes).reshape(n_classes, 2)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    if (np.abs(counts - expected) <= _CLEAR * np.sqrt(expected) + 1).all():
        return config, rows
    if config.prior is None and rows.from_log.sum() >= _FEWEST_LOGGED:
        # A class that the logs never had may be new, so its files must speak for it.
        prior = np.where(counts[:, 1] > 0, counts[:, 1], expected[:, 1]) + 0.5
        config = replace(config, prior=tuple((prior / prior.sum()).tolist()))
    factors = np.where(counts.all(axis=1, keepdims=True), expected / np.maximum(counts, 1e-30), 1)
    weights = effective_weights(rows.weights * factors.ravel()[cell]).astype(np.float32)
    return config, rows if rows.is_current.all() else replace(rows, weights=weights)


def _left_out(rows: Rows) -> list[str]:
    if not rows.has_label.any():
        return [f"{rows.source} has no labelled rows that can be used."]
    unknown = " (empty means unknown; write [] where no class is true)" * (rows.labels.ndim > 1)
    counts = {
        f"have no label{unknown}": 0 if rows.from_log is not None else np.sum(~rows.has_label),
        "have no usable signal": np.sum(rows.has_label & ~rows.outputs.present.any(axis=1)),
    }
    notes = [
        f"{rows.source}: {n:,} of {len(rows):,} rows {why}, so they are not fitted on."
        for why, n in counts.items()
        if n
    ]
    if rows.from_log is None and (n := np.isnan(rows.labels[rows.has_label]).sum()):
        notes.append(
            f"{rows.source}: {n:,} label cells are empty on rows that label other classes. They "
            "count as unknown; write 0 where a class is false."
        )
    return notes
