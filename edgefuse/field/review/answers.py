"""Recording answers from the page, with their enrolments, and undoing both."""

from __future__ import annotations

import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

from edgefuse.artifact import Artifact
from edgefuse.errors import DataError
from edgefuse.field.log import database
from edgefuse.field.log.entries import Entry
from edgefuse.field.log.feedback import ANSWERED, Outcome, record_outcomes, restore_outcome
from edgefuse.field.review.enrolment import owners_of, with_example, without_example
from edgefuse.field.review.questions import read_decision
from edgefuse.field.review.store import media_of

_ANSWERED_MEANWHILE = "it was answered meanwhile, here or on another device."


class Answers:
    """With `artifact`, a file that is then rewritten, an answer can also enrol its example.

    The time of an answer is its version: a change names the one that its sender saw.
    """

    def __init__(self, log: database.LogPath, artifact: Path | None) -> None:
        self._log = log
        self._path = artifact
        self._lock = threading.Lock()
        # By decision and version: the row before that answer, and the artifact before and after.
        self._changes: dict[tuple[int, Any], tuple[Entry, Any, Any]] = {}
        if (now := self.artifact) and not now.galleries:
            raise DataError(f"{artifact} has no gallery to enrol into. Leave out --artifact.")

    @property
    def artifact(self) -> Artifact | None:
        """The file as it is now: a refit may have replaced it."""
        if self._path is None:
            return None
        status = self._path.stat()
        return _read(self._path, (status.st_ino, status.st_mtime_ns))

    def answer(self, id: int, label: Any, seen_s: Any, enrol: bool, nobody: bool) -> float:
        """Record a true label, and return that answer's version. A refusal changes nothing.

        With `enrol` the label may be a new name. What a replaced answer enrolled is taken out.
        """
        with self._lock:
            entry = read_decision(self._log, id)
            row, extras = entry.rows[0], entry.extras[0]
            if row.outcome_time != seen_s:
                raise DataError(_ANSWERED_MEANWHILE)
            before = after = self.artifact
            old_hashes = hashes = extras.get("enrolled")
            if enrol or (hashes and label != row.true_label):
                if before is None:
                    raise DataError("to change a gallery, start the page with --artifact FILE.")
                after = without = without_example(before, hashes) if hashes else before
                if enrol:
                    media = media_of(self._log, id, row.time)
                    after, label = with_example(without, label, media, extras.get("boxes", {}))
                hashes = sorted(owners_of(after).keys() - owners_of(without)) or None
            outcome = Outcome(
                id,
                "stopped" if nobody else ANSWERED,
                label,
                f"decision {id}",
                if_open=True,
                seen_s=seen_s,
                notes={"enrolled": hashes, "answer": "nobody" if nobody else None},
            )
            record_outcomes(self._log, [outcome], after.config.classes if after else ())
            try:
                self._rewrite(before, after, takes_out=bool(old_hashes))
            except BaseException:
                restore_outcome(self._log, row, outcome.time_s)
                raise
            self._changes[id, outcome.time_s] = row, before, after
            return outcome.time_s

    def undo(self, id: int, answered_s: float | None) -> None:
        """Put back the log and the artifact as they were before an answer. It may be repeated."""
        with self._lock:
            if (id, answered_s) not in self._changes:
                raise DataError("it can no longer be undone. Change it under Recent.")
            row, before, after = self._changes[id, answered_s]
            now_s = read_decision(self._log, id).rows[0].outcome_time
            if now_s == answered_s:
                self._rewrite(after, before, takes_out=True)
                restore_outcome(self._log, row, now_s)
            elif now_s != row.outcome_time:
                raise DataError(_ANSWERED_MEANWHILE)

    def _rewrite(self, old: Any, new: Any, takes_out: bool) -> None:
        if new is old:
            return
        if not (now := self.artifact) or now.id != old.id:
            raise DataError("the gallery has changed meanwhile. Answer it again, under Recent.")
        # Without force, a save refuses to drop anyone's example.
        new.save(self._path, force=takes_out)


@lru_cache(1)  # the page asks every few seconds, and the file may hold large models
def _read(path: Path, version: tuple[int, int]) -> Artifact:
    return Artifact.read(path)
