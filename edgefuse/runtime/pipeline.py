"""The order of the steps from readings to outputs, for one row or for many.

    readings -> screen -> nodes -> outputs -> health -> program -> rule -> result -> sinks

`Row` and `Block` carry the rows through it. They differ in how they keep track of what is missing
and in how they run models; the screen, the program and early exit are the same code for both.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from edgefuse.artifact import Artifact
from edgefuse.fusion.early_exit import Staged
from edgefuse.fusion.history import History


class Carrier(Staged, Protocol):
    def skip_rest(self) -> None:
        """Mark the signals that were not fetched, where they had anything to give."""

    def recall(self, histories: Mapping[int, History]) -> None:
        """Give each `history` signal its output, and tell it what the others said."""


class Pipeline:
    """One artifact's steps. It holds their memory, so a batch makes one of its own."""

    def __init__(self, artifact: Artifact, early_exit: bool) -> None:
        specs, fuser = list(artifact.config.signals.values()), artifact.fuser
        self.plan = artifact.early_exit if early_exit else None
        self.histories = {
            s: History(fuser.log_prior, spec.half_life_s, spec.max_age_s, fuser.multi_label)
            for s, spec in enumerate(specs)
            if spec.half_life_s is not None
        }
        self._readers = [s for s, spec in enumerate(specs) if not spec.traits.is_memory]

    def run(self, rows: Carrier) -> None:
        """Leave every signal with an output, or a reason for having none."""
        if self.plan is None:
            rows.fetch(self._readers)
        else:
            self.plan.walk(rows)
            rows.skip_rest()
        if self.histories:
            rows.recall(self.histories)
