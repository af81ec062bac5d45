"""An audit log as rows to fit on."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.signature import signature
from edgefuse.errors import DataError
from edgefuse.field.log import database
from edgefuse.field.log.description import Description, description_reader
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream, read_streams
from edgefuse.fitting.rows import Rows
from edgefuse.fusion import reasons
from edgefuse.fusion.outputs import Outputs

_ROWS_BEFORE = 32  # that are read before each labelled row, so that history can be replayed
_CHANGED = "logged with another kind, model, input, gallery or class order"
_VOLUNTEERED = "they were volunteered, and so are not a fair sample"
_THINNED = (
    "they were logged under early exit, which hid the easy rows from some signals. Use "
    "`edgefuse recalibrate`, or collect rows with --no-early-exit"
)


def read_sample(
    log: database.LogPath, artifact: Artifact, complete: bool = False, strict: bool = True
) -> Rows:
    """Return the fairly reviewed rows, with outputs as `artifact` takes them.

    A signal is missing where it was suspect, or was logged with another model or class order. The
    rows' notes count what is left out.

    Parameters
    ----------
    complete : leave out the rows that were logged under early exit
    strict : refuse a log with no such rows, or none for a signal that has changed
    """
    with database.snapshot(log) as connection:
        older = {name: signature(artifact, name, log_version=1) for name in artifact.config.signals}
        reader = RowReader(connection, Description.of(artifact), complete, older)
        parts = [reader.rows_of(s) for s in read_streams(connection, reader.described)]
    sample = Rows.concatenate([reader.no_rows(), *parts])
    notes = [f"{n:,} labelled rows are left out: {why}." for why, n in (+reader.left_out).items()]
    if strict and not sample.has_label.any():
        advice = "Record outcomes for asked or spot-checked decisions with `edgefuse review`."
        raise DataError(" ".join((f"{log} has no labels to fit on.", *notes, advice)))
    for s, name in enumerate(artifact.config.signals):
        if n_rows := reader.changed[name]:
            if strict and not sample.outputs.present[:, s].any():
                raise DataError(
                    f"{log}: the signal {name!r} was {_CHANGED}, so its outputs no longer apply. "
                    "Restore it, or give a file of new labelled rows beside the log."
                )
            notes.append(f"{n_rows:,} rows train every signal but {name!r}: it was {_CHANGED}.")
    has_groups = sample.group is not None and (sample.group != "").any()
    return replace(
        sample,
        group=sample.group if has_groups else None,
        source=str(log),
        notes=tuple(f"{log}: {note}" for note in notes),
    )


class RowReader:
    """Lays out logged rows by the signals and classes of one artifact, and counts what is lost.

    `older` holds that artifact's signatures as a version 1 log has them.
    """

    def __init__(
        self,
        connection: sqlite3.Connection,
        wanted: Description,
        complete: bool = False,
        older: Mapping[str, int] | None = None,
    ) -> None:
        self._connection, self._wanted, self._complete = connection, wanted, complete
        self._older = older or wanted.signatures
        self.described: Callable[[str], Description] = description_reader(connection)
        self.left_out: Counter[str] = Counter()  # by why
        self.changed: Counter[str] = Counter()  # by signal

    def no_rows(self) -> Rows:
        config = self._wanted.config
        labels = np.zeros((0, len(config.classes)), np.float32)
        outputs = Outputs([self._blank(s, 0) for s in range(len(config.signals))], 0)
        return Rows(outputs, labels if config.multi_label else np.zeros(0, int), np.zeros(0))

    def rows_of(self, stream: Stream) -> Rows:
        config, logged = self._wanted.config, self.described(stream.artifact)
        weights = stream.weights(stream.checked) * stream.has_truth
        self.left_out[_VOLUNTEERED] += int((stream.has_truth & (weights == 0)).sum())
        if self._complete:
            self.left_out[_THINNED] += int((weights[~stream.ran_everything] > 0).sum())
            weights = weights * stream.ran_everything
        if logged.config.multi_label != config.multi_label:
            self.left_out["their `multi_label` differs"] += int((weights > 0).sum())
            return self.no_rows()
        ahead = np.ones(1 + _ROWS_BEFORE * config.has_history)
        keep = np.convolve(weights > 0, ahead)[len(ahead) - 1 :] > 0
        if not keep.any():
            return self.no_rows()
        entries, weights = Entries(self._connection, logged, stream.ids[keep]), weights[keep]
        labels = self._labels(entries, weights > 0)
        skipped = entries.is_missing(reasons.SKIPPED).T
        was_skipped = dict(zip(logged.config.signals, skipped, strict=True))
        times = zip(entries.extras, stream.time[keep], strict=True)
        is_outdated = {name: not self._is_same(logged, name) for name in config.signals}
        for name in logged.signatures.keys() & is_outdated.keys():
            self.changed[name] += is_outdated[name] * int((weights > 0).sum())
        return Rows(
            self._outputs(entries, labels, is_outdated),
            labels,
            weights,
            group=np.array([extra.get("group", "") for extra in entries.extras], str),
            site=np.full(len(entries), stream.site),
            task=np.full(len(entries), stream.task),
            time=np.array([extra.get("time", time_s) for extra, time_s in times], float),
            skipped=np.column_stack(
                [was_skipped.get(name, np.zeros(len(entries), bool)) for name in config.signals]
            ),
            outdated=np.tile(list(is_outdated.values()), (len(entries), 1)),
            as_it_comes=np.ones(len(entries), bool),
        )

    def _labels(self, entries: Entries, is_fair: np.ndarray) -> np.ndarray:
        index = self._wanted.class_index
        if self._wanted.config.multi_label:
            return np.where(is_fair[:, None], entries.marked("true_label", index), np.nan)
        labels = np.array([index.get(name, -1) for name in entries.columns["true_label"]])
        self.left_out["their label is not one of the classes"] += (is_fair & (labels < 0)).sum()
        return np.where(is_fair, labels, -1)

    def _outputs(
        self, entries: Entries, labels: np.ndarray, is_outdated: dict[str, bool]
    ) -> Outputs:
        logged, outputs, signals = entries.description, entries.outputs, self._wanted.config.signals
        values: list[np.ndarray | None] = []
        quality = np.ones((len(entries), len(signals)), np.float32)
        is_suspect = entries.is_missing(reasons.SUSPECT)
        for s, (name, spec) in enumerate(signals.items()):
            values.append(blank := self._blank(s, len(entries)))
            if is_outdated[name] or spec.traits.is_memory:
                continue
            was = list(logged.signatures).index(name)
            x = outputs.values[was]
            assert x is not None
            if spec.traits.has_gallery and logged.examples is not None:
                x = self._similarities(x, logged.examples[name], name, labels)
            elif x.shape != blank.shape:  # a raw score has two columns until it is fitted
                x = np.hstack((0 * x, x))[:, -blank.shape[1] :]
            x[is_suspect[:, was]] = "" if x.ndim == 1 else np.nan
            values[s] = x
            if outputs.quality is not None:
                quality[:, s] = outputs.quality[:, was]
        return Outputs(values, len(entries), None if (quality == 1).all() else quality)

    def _is_same(self, logged: Description, name: str) -> bool:
        if self._wanted.config.signals[name].traits.is_memory:  # it is replayed from the others
            return True
        if name not in logged.signatures:
            return False
        if logged.examples is None:
            return logged.signatures[name] == self._older[name]
        rates = {one.config.signals[name].input.sample_rate_hz for one in (logged, self._wanted)}
        if logged.signatures[name] != self._wanted.signatures[name] or len(rates - {None}) > 1:
            return False
        examples = (self._wanted.examples or {}).get(name)
        return examples is None or bool(np.isin(examples, logged.examples[name]).any())

    def _similarities(
        self, x: np.ndarray, logged: np.ndarray, name: str, labels: np.ndarray
    ) -> np.ndarray:
        """Match the columns example by example, so that rows outlive `enroll`.

        An example that was enrolled later is taken to be as unlike the row as other people's are.
        That is wrong only for a row of someone with no earlier example, which loses the signal.
        """
        assert self._wanted.examples is not None
        place = {example: i for i, example in enumerate(logged.tolist())}
        columns = np.array([place.get(one, -1) for one in self._wanted.examples[name].tolist()])
        x, is_old, owners = x[:, columns], columns >= 0, self._wanted.gallery_classes[name]
        if is_old.all():
            return x
        old = x[:, is_old]
        is_other = owners[is_old] != owners[is_old][old.argmax(axis=1), None]
        x[:, ~is_old] = ((old * is_other).sum(axis=1) / is_other.sum(axis=1).clip(1))[:, None]
        new = np.setdiff1d(owners, owners[is_old])
        x[np.isin(labels, new) if labels.ndim == 1 else (labels[:, new] == 1).any(axis=1)] = np.nan
        return x

    def _blank(self, signal: int, n_rows: int) -> np.ndarray:
        width = self._wanted.fuser.maps[signal].width
        return np.full((n_rows, width), np.nan, np.float32) if width else np.full(n_rows, "")
