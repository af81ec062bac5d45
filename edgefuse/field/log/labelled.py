"""An audit log as rows to fit on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.signature import signature
from edgefuse.config.spec import CROP_SUFFIX
from edgefuse.errors import DataError
from edgefuse.field.log import database
from edgefuse.field.log.description import Description, read_description
from edgefuse.field.log.reviewed import Stream, read_streams
from edgefuse.fitting.rows import Rows
from edgefuse.fusion import reasons
from edgefuse.fusion.outputs import Outputs
from edgefuse.health.ranges import ExtremesByInput, include

_ROWS_BEFORE = 32  # that are read before each labelled row, so that history can be replayed
_CHANGED = "logged with another kind, model, input, gallery or class order"
_VOLUNTEERED = "they were volunteered, and so are not a fair sample"
_THINNED = (
    "they were logged under early exit, which hid the easy rows from some signals. Use "
    "`edgefuse recalibrate`, or collect rows with --no-early-exit"
)


def read_sample(
    log: database.LogPath,
    artifact: Artifact,
    inputs: ExtremesByInput | None = None,
    complete: bool = False,
    strict: bool = True,
) -> Rows:
    """Return the fairly reviewed rows, with outputs as `artifact` takes them.

    A signal is missing where it was suspect, or was logged with another model or class order. The
    rows' notes count what is left out.

    Parameters
    ----------
    inputs : is widened by what the models were given on those rows
    complete : leave out the rows that were logged under early exit
    strict : refuse a log with no such rows, or none for a signal that has changed
    """
    config = artifact.config
    older = {name: signature(artifact, name, log_version=1) for name in config.signals}
    reader = RowReader(Description.of(artifact), older, complete)
    with database.opened(log) as connection:
        sample = reader.read(read_streams(connection))
    if inputs is not None:
        include(inputs, reader.inputs)
    notes = [f"{n:,} labelled rows are left out: {why}." for why, n in reader.left_out.items() if n]
    if strict and not sample.has_label.any():
        advice = "Record outcomes for asked or spot-checked decisions with `edgefuse review`."
        raise DataError(" ".join((f"{log} has no labels to fit on.", *notes, advice)))
    for s, name in enumerate(config.signals):
        if n_rows := reader.changed[name]:
            if strict and not sample.outputs.present[:, s].any():
                raise DataError(
                    f"{log}: the signal {name!r} was {_CHANGED}, so its outputs no longer apply. "
                    "Restore it, or give a file of new labelled rows beside the log."
                )
            notes.append(f"{n_rows:,} rows train every signal but {name!r}: it was {_CHANGED}.")
    return replace(
        sample,
        group=sample.group if np.any(sample.group != "") else None,
        source=str(log),
        notes=tuple(f"{log}: {note}" for note in notes),
    )


def logged_features(log: database.LogPath) -> dict[str, tuple[str, ...]]:
    """Return the names by which the log's artifacts ordered their readings' columns."""
    with database.opened(log) as connection:
        ids = connection.execute("SELECT id FROM artifacts ORDER BY rowid").fetchall()
        configs = [read_description(connection, one).config for (one,) in ids]
    return {name: features for config in configs for name, features in config.features.items()}


@dataclass
class RowReader:
    """Lays out logged rows by the signals and classes of one artifact, and counts what is lost.

    Attributes
    ----------
    older : that artifact's signatures, as a version 1 log has them
    complete : leave out the rows that were logged under early exit
    left_out : how many labelled rows are, by why
    changed : on how many labelled rows each signal's output no longer applies
    inputs : of the models, on the labelled rows where they apply and were not suspect
    """

    wanted: Description
    older: Mapping[str, int]
    complete: bool = False
    left_out: dict[str, Any] = field(default_factory=Counter)
    changed: dict[str, Any] = field(default_factory=Counter)
    inputs: ExtremesByInput = field(default_factory=dict)

    def read(self, streams: Iterable[Stream]) -> Rows:
        config, maps = self.wanted.config, self.wanted.fuser.maps
        # No rows, but the shape of every column, for the parts that lack one.
        blanks = [np.zeros((0, m.width), np.float32) if m.width else np.zeros(0, str) for m in maps]
        labels: np.ndarray = np.zeros((0, len(config.classes)), np.float32)
        if not config.multi_label:
            labels = np.zeros(0, int)
        parts = [Rows(Outputs(list(blanks), 0), labels, np.zeros(0), group=np.zeros(0, str))]
        for stream in streams:
            if (weights := self._weights(stream)).any():
                parts.append(self._rows(stream, weights))
        return Rows.concatenate(parts)

    def _weights(self, stream: Stream) -> np.ndarray:
        """Return (rows,): 1 over the chance of review where a label can be used, and else 0."""
        weights = stream.weights(stream.checked)
        is_kept = stream.has_truth
        is_alike = stream.description.config.multi_label == self.wanted.config.multi_label
        for why, is_usable in (
            (_VOLUNTEERED, weights > 0),
            (_THINNED, stream.ran_everything | (not self.complete)),
            ("their `multi_label` differs", is_alike),
        ):
            self.left_out[why] += np.sum(is_kept & np.logical_not(is_usable))
            is_kept = is_kept & is_usable
        return weights * is_kept

    def _rows(self, stream: Stream, weights: np.ndarray) -> Rows:
        config, logged = self.wanted.config, stream.description
        n_before = _ROWS_BEFORE * config.has_history
        is_read = np.convolve(weights, np.ones(1 + n_before))[n_before:] > 0
        entries = stream.entries(is_read)
        n_rows = len(entries)
        weights = weights[is_read]
        is_fair = weights > 0
        if config.multi_label:
            labels = np.where(is_fair[:, None], entries.marks("true_label", config.classes), np.nan)
        else:
            index = self.wanted.class_index
            labels = np.where(is_fair, [index.get(row.true_label, -1) for row in entries.rows], -1)  # type: ignore[arg-type]
            self.left_out["their label is not one of the classes"] += np.sum(labels[is_fair] < 0)

        values: list[np.ndarray | None] = [None] * len(config.signals)
        quality = np.ones((n_rows, len(values)), np.float32)
        skipped, outdated = np.zeros((2, *quality.shape), bool)
        for s, (name, spec) in enumerate(config.signals.items()):
            skipped[:, s] = entries.is_missing(name, reasons.SKIPPED)
            if spec.traits.is_memory:  # it is replayed from the others
                continue
            was_logged = name in logged.signatures
            if not (was_logged and self._is_same(logged, name)):
                outdated[:, s] = True
                self.changed[name] += is_fair.sum() * was_logged
                continue
            outputs = entries.outputs
            logged_index = list(logged.signatures).index(name)
            x: Any = outputs.values[logged_index]
            if spec.traits.has_gallery and logged.examples is not None:
                x = self._similarities(x, logged.examples[name], name, labels)
            elif width := self.wanted.fuser.maps[s].width:
                x = np.hstack((0 * x, x))[:, -width:]  # a raw score has two columns until fitted
            is_suspect = entries.is_missing(name, reasons.SUSPECT)
            x[is_suspect] = "" if x.ndim == 1 else np.nan
            values[s] = x
            own_nodes = name, name + CROP_SUFFIX
            for row in np.flatnonzero(is_fair & ~is_suspect).tolist():
                seen = entries.extremes(row)
                include(self.inputs, {key: seen[key] for key in seen if key[0] in own_nodes})
            if outputs.quality is not None:
                quality[:, s] = outputs.quality[:, logged_index]

        pairs = zip(entries.extras, entries.rows, strict=True)
        return Rows(
            Outputs(values, n_rows, None if np.all(quality == 1) else quality),
            labels,
            weights,
            group=np.array([extra.get("group", "") for extra in entries.extras], str),
            site=np.full(n_rows, stream.site),
            task=np.full(n_rows, stream.task),
            time=np.array([extra.get("time", row.time) for extra, row in pairs], float),
            skipped=skipped,
            outdated=outdated,
            from_log=np.ones(n_rows, bool),
        )

    def _is_same(self, logged: Description, name: str) -> bool:
        """Say whether a signal's logged outputs mean what its outputs would now."""
        wanted = self.wanted
        if logged.examples is None:
            return logged.signatures[name] == self.older[name]
        rates = {one.config.signals[name].input.sample_rate_hz for one in (logged, wanted)}
        if logged.signatures[name] != wanted.signatures[name] or len(rates - {None}) > 1:
            return False
        examples = logged.examples.get(name)
        return examples is None or any(np.isin(examples, wanted.examples[name]))  # type: ignore[index]

    def _similarities(
        self, x: np.ndarray, logged: np.ndarray, name: str, labels: np.ndarray
    ) -> np.ndarray:
        """Match the columns example by example, so that rows outlive `enroll`.

        An example that was enrolled later is taken to be as unlike the row as other people's are.
        That is wrong only for a row of someone with no earlier example, which loses the signal.
        """
        column_of = {example: i for i, example in enumerate(logged)}
        columns = np.array([column_of.get(one, -1) for one in self.wanted.examples[name]])  # type: ignore[index]
        x = x[:, columns]
        is_old = columns >= 0
        owners = self.wanted.gallery_classes[name]
        old = x[:, is_old]
        is_other = owners[is_old] != owners[is_old][old.argmax(axis=1), None]
        x[:, ~is_old] = ((old * is_other).sum(axis=1) / is_other.sum(axis=1).clip(1))[:, None]
        new = np.setdiff1d(owners, owners[is_old])
        x[np.isin(labels, new) if labels.ndim == 1 else (labels[:, new] == 1).any(axis=1)] = np.nan
        return x
