"""What becomes of the decisions when a sensor is absent, and when it breaks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.evaluation.faults import FAULTS, replayed, sensors_of
from edgefuse.evaluation.replayer import Replayer
from edgefuse.evaluation.result import Tally
from edgefuse.evaluation.tally import mean_tally, tally
from edgefuse.runtime import Progress, Runtime

WORKING, ABSENT = "working", "absent"
# Each try is a replay of its own, so very large data is sampled: the more a row holds, the sooner.
_FEWEST_ROWS = 200
_MOST_ROWS = 10_000
_MOST_VALUES = 5_000_000


def sensor_tallies(
    replayer: Replayer, runtime: Runtime, interest: list[int], working: Tally, progress: Progress
) -> tuple[dict[str, dict[str, Tally]], dict[str, str]]:
    """Return each reading's outcomes: "working", "absent", then with each fault that applies.

    Also return what fault detection finds in the rows as they are, even if they have no times.
    """
    config = replayer.config
    columns = replayer.data.columns if replayer.data else {}
    n_values = max(
        len(config.signals) * len(config.classes),
        sum(x[0].size for x in columns.values() if x.ndim > 1),
    )
    most = int(np.clip(_MOST_VALUES // n_values, _FEWEST_ROWS, _MOST_ROWS))
    if len(replayer.rows) > most:
        replayer = replayer.sample(most)
    usual = replayed(replayer, replayer.rows.outputs)
    found: dict[str, dict[str, Tally]] = {}
    for sensor in sensors_of(replayer):
        batch = sensor.absent()
        absent = tally(replayer.answers(batch), batch, interest)
        states = found[sensor.reading] = {WORKING: working, ABSENT: absent}
        for fault in FAULTS:
            progress(
                f"trying a fault of {sensor.reading}: {fault}",
                len(found) / (len(config.readings) + 1),
            )
            tries = []
            for batch in sensor.broken(fault, runtime):
                is_available = batch.used if batch.skipped is None else batch.used | batch.skipped
                noticed = (batch.doubted | usual.used & ~is_available)[:, sensor.takers].any(axis=1)
                one = tally(replayer.answers(batch), batch, interest)
                tries.append(replace(one, noticed=float(noticed.mean())))
            if tries:
                states[fault] = mean_tally(tries)
    return found, usual.health
