"""What becomes of the decisions when a sensor is absent, and when it breaks."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.evaluation.actions import answer_costs
from edgefuse.evaluation.answers import Answers
from edgefuse.evaluation.faults import FAULTS, replayed, sensors_of
from edgefuse.evaluation.result import Tally
from edgefuse.evaluation.tally import mean_tally, tally
from edgefuse.evaluation.trial import Trial
from edgefuse.runtime import Batch, Progress, Runtime

WORKING, ABSENT = "working", "absent"
# Each try is a replay of its own, so very large data is sampled: the more a row holds, the sooner.
_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 200, 10_000, 5_000_000
_SHARE_ABSENT, _SHARE_BROKEN = 0.02, 0.005  # of its time, for each sensor, in `expected_loss`


def sensor_tallies(
    trial: Trial, runtime: Runtime, interest: list[int], working: Tally, progress: Progress
) -> tuple[dict[str, dict[str, Tally]], dict[str, str]]:
    """Return each reading's outcomes: "working", "absent", then with each fault that applies.

    Also return what the watch finds wrong in the rows as they are, even if they have no times.
    """
    config, columns = trial.artifact.config, trial.data.columns if trial.data else {}
    n_values = max(
        len(config.signals) * len(config.classes),
        sum(x[0].size for x in columns.values() if x.ndim > 1),
    )
    most = int(np.clip(_MOST_VALUES // n_values, _FEWEST_ROWS, _MOST_ROWS))
    if len(trial.rows) > most:
        trial = trial.sample(most)
    usual = replayed(trial, trial.rows.outputs)
    found: dict[str, dict[str, Tally]] = {}
    for sensor in sensors_of(trial):
        batch = sensor.absent()
        absent = tally(trial.answers(batch), batch, interest)
        states = found[sensor.reading] = {WORKING: working, ABSENT: absent}
        for fault in FAULTS:
            progress(
                f"trying a fault of {sensor.reading}: {fault}",
                len(found) / (len(config.readings) + 1),
            )
            tries = []
            for batch in sensor.broken(fault, runtime):
                heard = batch.used if batch.skipped is None else batch.used | batch.skipped
                noticed = (batch.doubted | usual.used & ~heard)[:, sensor.takers].any(axis=1)
                one = tally(trial.answers(batch), batch, interest)
                tries.append(replace(one, noticed=float(noticed.mean())))
            if tries:
                states[fault] = mean_tally(tries)
    return found, usual.health


def expected_loss(trial: Trial) -> np.ndarray:
    """Return each known answer's loss (answers,), with sensors that now and then fail.

    It is `rule_loss`, weighted so that its plain mean holds at the declared prior. No model runs,
    so a fault is put into the outputs of every signal that takes the reading.
    """

    def loss(batch: Batch) -> np.ndarray:
        return rule_loss(trial, trial.answers(batch))

    working = loss(trial.decide())
    total = working.copy()
    for sensor in sensors_of(trial):
        total += _SHARE_ABSENT * (loss(sensor.absent()) - working)
        for fault in FAULTS:
            for batch in sensor.broken(fault):
                total += _SHARE_BROKEN / 2 * (loss(batch) - working)
    return total * trial.truth.weights / trial.truth.weights.mean()


def rule_loss(trial: Trial, answers: Answers) -> np.ndarray:
    """Return what the rule in force loses on each answer (answers,); `loss_name` says what."""
    if (costs := answer_costs(trial, answers)) is not None:
        return costs
    # A promise holds the errors down, whatever the signals; what varies is how much gets done.
    is_promised = trial.artifact.config.decision.has_limits
    return 1.0 - (answers.acted & answers.right) if is_promised else answers.log_loss


def loss_name(config: Config) -> str:
    if any(rule.costs for rule in (config.decision, *config.decision.tasks.values())):
        return "the rule's mean cost"
    return "the share not acted on rightly" if config.decision.has_limits else "log loss"
