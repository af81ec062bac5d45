"""A picture, sound or series that keeps arriving bit for bit the same.

Every real sensor has noise, so this takes no other sensor to show, and it counts seconds.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import reasons
from edgefuse.health.ranges import gauge_for
from edgefuse.health.veto import DROPPED
from edgefuse.health.watch import CALM, HealthState

LONGEST_S = 60.0  # as long as any reading lasts, unless its signals have a longer `max_age_s`
_LONGEST_GAP_S = 15.0  # that counts, so that a person may try one picture again after a while


def digests_of(block: np.ndarray) -> np.ndarray:
    """Return uint64 (rows,), equal for equal inputs (rows, ...). It is 0 for all zeros.

    The sum sees a change in any value, and the weighted sample sees values change places. Together
    they take a tenth of a checksum's time.
    """
    bits = block.view(f"u{block.itemsize}")
    total = bits.reshape(len(bits), -1).sum(axis=1, dtype=bits.dtype)
    sample = bits[gauge_for(block.shape[1:]).sample].reshape(len(bits), -1)
    return total + sample @ np.arange(sample.shape[1], dtype=np.uint64)


class Run(NamedTuple):
    """A reading's latest digest, when that last arrived, and for how long it has kept arriving."""

    digest: int = 0
    last_s: float = math.nan
    length_s: float = 0.0

    def then(self, digest: int, time_s: float) -> Run:
        """Return it after a further arrival."""
        if digest != self.digest:
            return Run(digest, time_s)
        gap_s = min(time_s - self.last_s, _LONGEST_GAP_S) if time_s > self.last_s else 0
        return Run(digest, time_s, self.length_s + gap_s)


class FrozenInputs:
    """One site's. Zeros never count, since a muted or gated microphone gives those.

    Attributes
    ----------
    runs : by reading
    state : the signals that are missing for it
    """

    def __init__(self, config: Config) -> None:
        self.runs: dict[str, Run] = {}
        self.state = CALM
        self._config = config
        specs = list(config.signals.values())
        self._limits_s = {
            reading: max(LONGEST_S, *(specs[s].max_age_s or 0 for s in config.takers(reading)))
            for reading in config.readings
        }

    def follow(self, digests: list[int], time_s: float) -> HealthState:
        """Take one row's digest of each reading, 0 where none is new. Return the state on it."""
        for reading, digest in zip(self._limits_s, digests, strict=False):
            if digest:
                self.runs[reading] = self.runs.get(reading, Run()).then(digest, time_s)
        self.renew()
        return self.state

    def renew(self) -> None:
        """Work out `state` from `runs`."""
        problems = {
            s: reasons.suspect(reading, reasons.FROZEN_INPUT)
            for reading, run in self.runs.items()
            if run.length_s > self._limits_s.get(reading, math.inf)
            for s in self._config.takers(reading)
        }
        if not problems:
            self.state = CALM
            return
        names = list(self._config.signals)
        alarms = {names[s]: problem for s, problem in problems.items()}
        self.state = HealthState(dict.fromkeys(problems, DROPPED), problems, alarms, is_calm=False)
