"""An audit log as rows to fit on."""

from __future__ import annotations

import functools
import json

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import DataError
from edgefuse.field.log import database
from edgefuse.field.log.description import Description, description_reader, skipped_signals
from edgefuse.field.log.reviewed import read_columns, read_streams
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.outputs import Outputs

_ROWS_BEFORE = 32  # that are read before each labelled row, so that history can be replayed


def read_sample(log: database.LogPath, artifact: Artifact, complete: bool = False) -> Rows:
    """Return the fairly reviewed rows, with outputs as `artifact` takes them.

    A signal is missing from rows that were logged with another model, gallery or class order.
    With `complete`, rows that were logged under early exit are left out.
    """
    wanted, index = (
        Description.of(artifact),
        {name: k for k, name in enumerate(artifact.config.classes)},
    )
    has_history = artifact.config.has_history
    parts, changed, n_volunteered = [], set(), 0
    advice = "Record outcomes for asked or spot-checked decisions with `edgefuse feedback`."
    with database.opened(log) as connection:
        connection.execute("BEGIN")  # one snapshot, though decisions go on
        described = description_reader(connection)
        for stream in read_streams(connection):
            weights = stream.weights(stream.checked) * stream.has_truth
            n_volunteered += int((stream.has_truth & (weights == 0)).sum())
            if complete and weights[~stream.ran_everything].any():
                weights = weights * stream.ran_everything
                advice = (
                    "Those it has were logged under early exit, which hid the easy rows from some "
                    "signals. Use `edgefuse recalibrate`, or collect rows with --no-early-exit."
                )
            ahead = np.ones(1 + _ROWS_BEFORE * has_history)
            keep = np.convolve(weights > 0, ahead)[len(ahead) - 1 :] > 0
            if not keep.any():
                continue
            rows = read_columns(
                connection, "missing, outputs, extras, true_label", stream.ids[keep]
            )
            logged = described(stream.artifact)
            changed |= {
                n for n, mark in wanted.signatures.items() if logged.signatures.get(n, mark) != mark
            }
            extras: list[dict] = [json.loads(row[2]) if row[2] else {} for row in rows]
            parts.append(
                Rows(
                    _converted(logged.unpacked([row[:3] for row in rows]), logged, wanted),
                    np.where(weights[keep] > 0, [index.get(row[3], -1) for row in rows], -1),
                    weights[keep],
                    np.array([extra.get("group", stream.site) for extra in extras])
                    if has_history
                    else None,
                    np.full(len(rows), stream.site),
                    np.full(len(rows), stream.task),
                    np.array(
                        [e.get("time", t) for e, t in zip(extras, stream.time[keep], strict=True)]
                    ),
                    np.array([_skipped(row[0], tuple(wanted.signatures)) for row in rows]),
                    source=str(log),
                )
            )
    if not parts:
        raise DataError(
            f"{log} has no labels to fit on. {advice}"
            + f" Its {n_volunteered} volunteered ones are not a fair sample." * bool(n_volunteered)
        )
    sample = Rows.concatenate(parts)
    for s, name in enumerate(artifact.config.signals):
        if name in changed and not sample.outputs.present[:, s].any():
            raise DataError(
                f"{log}: the signal {name!r} was logged with another kind, model, input, gallery "
                "or class order, so its outputs no longer apply. Restore it, or collect new rows."
            )
    return sample


@functools.lru_cache(1024)
def _skipped(missing: str, signals: tuple[str, ...]) -> list[bool]:
    skipped = skipped_signals(missing)
    return [name in skipped for name in signals]


def _converted(outputs: Outputs, logged: Description, wanted: Description) -> Outputs:
    """Lay out logged outputs by the wanted signals, with blanks for those that do not match."""
    values: list[np.ndarray | None] = []
    quality = np.ones((outputs.n_rows, len(wanted.signatures)), np.float32)
    for s, (name, signal_map) in enumerate(zip(wanted.signatures, wanted.fuser.maps, strict=True)):
        width = signal_map.width
        x = (
            np.full((outputs.n_rows, width), np.nan, np.float32)
            if width
            else np.full(outputs.n_rows, "")
        )
        if logged.signatures.get(name) == wanted.signatures[name]:
            was = list(logged.signatures).index(name)
            found = outputs.values[was]
            assert found is not None
            if width and found.shape[1] != width:  # a raw score has two columns until fitted
                found = np.hstack((0 * found, found))[:, -width:]
            x = found
            if outputs.quality is not None:
                quality[:, s] = outputs.quality[:, was]
        values.append(x)
    return Outputs(values, outputs.n_rows, None if (quality == 1).all() else quality)
