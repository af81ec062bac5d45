"""The loss that tuning minimises: that of the rule in force, with sensors that sometimes fail."""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.evaluation.actions import answer_costs
from edgefuse.evaluation.answers import Answers
from edgefuse.evaluation.faults import FAULTS, sensors_of
from edgefuse.evaluation.replayer import Replayer
from edgefuse.runtime import Batch

# The share of the time for which each sensor is absent, and frozen or shuffled (half each).
_SHARE_ABSENT = 0.02
_SHARE_BROKEN = 0.005


def weighted_losses(replayer: Replayer, answers: Answers) -> np.ndarray:
    """Return each answer's loss (answers, 2): with sensors that now and then fail, and without.

    It is `rule_loss`, weighted so that its plain mean holds at the declared prior. No model runs,
    so a fault is put into the outputs of every signal that takes the reading.
    """
    working = rule_loss(replayer, answers)

    def rise(batch: Batch) -> np.ndarray:
        return rule_loss(replayer, replayer.answers(batch)) - working

    expected = working.copy()
    for sensor in sensors_of(replayer):
        expected += _SHARE_ABSENT * rise(sensor.absent())
        for fault in FAULTS:
            for batch in sensor.broken(fault):
                expected += _SHARE_BROKEN / 2 * rise(batch)
    weights = replayer.truth.weights
    return (np.array([expected, working]) * weights / weights.mean()).T


def rule_loss(replayer: Replayer, answers: Answers) -> np.ndarray:
    """Return what the rule in force loses on each answer (answers,); `loss_name` says what."""
    if (costs := answer_costs(replayer, answers)) is not None:
        return costs
    # A limit holds the errors down, whatever the signals; what varies is how much gets done.
    has_limits = replayer.config.decision.has_limits
    return 1.0 - (answers.acted & answers.right) if has_limits else answers.log_loss


def loss_name(config: Config) -> str:
    if any(rule.costs for rule in (config.decision, *config.decision.tasks.values())):
        return "the rule's mean cost"
    return "the share not acted on rightly" if config.decision.has_limits else "log loss"
