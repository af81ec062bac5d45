"""Tolerances in the screen, the rule and the veto, each on a row that goes wrong without it."""

import numpy as np
import pytest

import edgefuse
from edgefuse.fusion.history import History
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.rule import ACT, DOUBTED
from edgefuse.health.veto import DISCOUNTED, DROPPED
from tests.helpers import one_signal, problem, runtime_of
from tests.runtime.test_watch import fit, fitted, signals


def test_quantised_probabilities_may_pass_one_a_little():
    softmax = runtime_of(one_signal("probabilities", "abc"))
    assert not softmax.decide({"x": [0.9, 0.1, 0.1]}).missing
    assert softmax.decide({"x": [0.9, 0.3, 0.3]}).missing == {"x": "not probabilities"}
    sigmoids = runtime_of(one_signal("probabilities") | {"multi_label": True})
    assert not sigmoids.decide({"x": [256 / 255, 0.1]}).missing
    assert sigmoids.decide({"x": [1.1, 0.1]}).missing == {"x": "not probabilities"}


def judged(scores, **config):
    """Apply the rule of a fitted artifact to log-odds."""
    plain, data = problem(300, 1, len(scores))
    if config.get("multi_label"):
        data["label"] = np.eye(len(scores))[data["label"]]
    scope = runtime_of(plain | config, data).scopes.get("", "")
    return scope.limits(np.ones((1, 1), np.float32)).judge(np.float32([scores]))


@pytest.mark.parametrize("threshold", [0.6, 0.7, 0.8, 0.9, 0.95])
def test_a_confidence_that_equals_its_threshold_acts(threshold):
    found = judged(np.log([threshold, 1 - threshold]), decision={"threshold": threshold})
    assert found.verdicts.item() == ACT


def test_with_several_labels_exactly_a_half_is_a_yes():
    assert judged([0, -1], multi_label=True).labels.tolist() == [[1, 0]]


@pytest.mark.parametrize("cost", [2, 3, 7, 9])
def test_a_tie_in_cost_goes_to_the_likelier_class(cost):
    costs = {"mistakes": {"c1": {"c0": cost}}}
    assert judged(np.log([cost, 1]), decision={"costs": costs}).labels.item() == 0


def test_logits_may_shift_but_not_to_an_error_code():
    runtime = edgefuse.load(fitted())
    row = {name: np.array([9.0, 0, 0, 0]) for name in ("s0", "s1", "s2")}
    assert not runtime.decide(row | {"s0": row["s0"] + 500}).doubted
    assert runtime.decide(row | {"s0": np.full(4, -99999)}).doubted == ["s0"]


def with_doubt(artifact, degree, doubted, others=(9, 0, 0, 0)):
    """Return the label and verdict where the first signal is doubted, and two others agree."""
    outputs = Outputs([np.float32([x]) for x in (doubted, others, others)], 1)
    scope = edgefuse.load(artifact).scopes.get("", "")
    *_, labels, _, verdicts = scope.judge(outputs, np.int16([[degree, 0, 0]]), None)
    return labels.item(), verdicts.item()


def test_a_signal_that_is_set_aside_objects_only_strongly_and_for_a_rare_class():
    labels = np.random.default_rng(0).choice(4, 1500, p=[0.3, 0.3, 0.3, 0.1])
    artifact = fit(signals(labels), labels)
    others = (12, -3, -3, 0)
    assert with_doubt(artifact, DROPPED, (0, 0, 0, 9), others) == (0, DOUBTED)
    assert with_doubt(artifact, DROPPED, (0, 0, 0, 0.8), others) == (0, ACT)
    assert with_doubt(artifact, DROPPED, (0, 9, 0, 0), others) == (0, ACT)


def test_a_suspect_signal_does_not_choose_the_class_that_is_asked_about():
    assert with_doubt(fitted(), DISCOUNTED, (0, 15, 0, 0), (5, 0, 0, 0))[0] == 0


def test_history_is_missing_after_ten_half_lives():
    history = History(fitted().fuser, half_life_s=2, max_age_s=None)
    sure = np.tile([0.97, 0.01, 0.01, 0.01], (3, 1))
    evidence = history.follow("", np.array([0.0, 19, 40]), sure, np.ones(3, bool))
    assert np.isnan(evidence).all(axis=1).tolist() == [True, False, True]
