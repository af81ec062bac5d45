from dataclasses import replace

import numpy as np
import pytest
import yaml

import edgefuse
from bench import rules as simulated
from edgefuse.fitting.rules.cut_offs import highest_guard, lowest_threshold, rows_needed
from edgefuse.fitting.rules.sample_size import Sample
from edgefuse.fusion.rule import NEVER
from tests.helpers import one_signal, problem, row_of, runtime_of


def test_max_error_holds_with_all_signals_and_with_one():
    trials = simulated.max_error_trials(30)
    population, truth = next(trials)
    found = []
    for runtime in trials:
        batches = (runtime.decide_batch(rows) for rows in (population, {"s0": population["s0"]}))
        found.append(
            [
                simulated.acted_and_wrong(b.actions == "act", b.label_indexes == truth)
                for b in batches
            ]
        )
    shares, errors = np.moveaxis(found, 2, 0)
    assert ((errors > simulated.MAX_ERROR).mean(axis=0) <= 0.1).all()
    assert (shares.mean(axis=0) > [0.8, 0.15]).all()


def test_the_tests_are_exact_at_their_least_rows():
    n = rows_needed(0.05)
    for n_rows, passes in ((n, True), (n - 1, False)):
        nothing, ones = np.zeros(n_rows, bool), np.ones(n_rows)
        assert lowest_threshold(0.99 * ones, nothing, Sample(ones), 0.05) == (
            0.99 if passes else NEVER
        )
        assert highest_guard(ones, nothing, Sample(ones), 0.05) == (NEVER if passes else 0)


def test_too_few_rows_ask_and_say_how_many_are_needed():
    config, data = problem(120)
    runtime = runtime_of(config | {"decision": {"max_error": 0.01}}, data)
    assert f"at least {rows_needed(0.01)}" in runtime.artifact.report.warnings[-1]
    assert (
        set(runtime.decide_batch(data).actions)
        == {"ask"}
        == {runtime.decide(row_of(data, 0)).action}
    )


def test_an_uncertified_set_asks():
    config, data = problem(1500, 8)
    artifact = edgefuse.fit(
        config | {"decision": {"max_error": 0.1}}, data | {"group": np.arange(1500) % 9}
    )
    sure = {name: [20, 0, 0, 0] for name in config["signals"]}
    decisions = [edgefuse.load(artifact).decide(dict(list(sure.items())[n:])) for n in (0, 2, 3)]
    assert [d.action for d in decisions] == ["act", "act", "ask"]
    assert "not certified" in decisions[2].reason and "worst group" in artifact.rules[""].summary


def test_costs_come_near_the_lowest_possible():
    assert simulated.cost_over_lowest(0) < 1.1


def test_max_miss_holds():
    missed, acted = np.array([simulated.share_missed(seed) for seed in range(3)]).T
    assert missed.mean() <= 0.05 and acted.min() > 0.5


def test_max_miss_is_exceeded_in_under_a_tenth_of_fits():
    # With uniform probabilities, a guard is itself the true share of the class that is missed.
    draws, ones = np.random.default_rng(0).random((3000, 200)), np.ones(200)
    guards = np.array([highest_guard(x, ones > 0, Sample(ones), 0.05) for x in draws])
    assert np.mean(guards > 0.05) <= 0.1 and np.median(guards) > 0.02


@pytest.mark.parametrize(
    "rule",
    [{"threshold": 0.9}, {"max_error": 0.01}, {"tasks": {"t": {"threshold": {"good": 0.99}}}}],
)
def test_a_rule_that_the_prior_satisfies_is_refused(rule):
    config, data, _ = simulated.inspection_line(4000, 0)
    with pytest.raises(edgefuse.ConfigError, match=r"`costs`.*`max_miss`"):
        edgefuse.fit(config | {"decision": rule}, data)


def test_the_default_rule_asks_about_a_rare_class():
    config, data, _ = simulated.inspection_line(20_000, 0)
    runtime = runtime_of(config, data)
    suspect, clean = ({"camera": x, "sound": 1.0, "weight": 0.5} for x in (2.2, 0.0))
    decision = runtime.decide(suspect)
    assert (decision.label, decision.action) == ("good", "ask") and decision.confidence > 0.9
    assert runtime.decide(clean).action == "act"
    assert list(runtime.decide_batch({n: [suspect[n], clean[n]] for n in clean}).actions) == [
        "ask",
        "act",
    ]


def test_rules_by_task_and_by_class():
    config, data = problem(2000)
    tasks = {"greet": {"threshold": 0.3}, "unlock": {"max_error": {"c0": 0.02}}}
    artifact = edgefuse.fit(config | {"decision": {"threshold": {"c1": 0.5}, "tasks": tasks}}, data)
    runtime = edgefuse.load(replace(artifact, health=None))  # with no check on conflict
    general, greet, unlock = (runtime.decide_batch(data, task=task) for task in ("", *tasks))
    least = np.where(general.labels == "c1", 0.5, 0.9)
    np.testing.assert_array_equal(general.actions == "act", general.confidences >= least)
    assert (greet.actions == "act").mean() > 0.99
    assert (data["label"][(unlock.actions == "act") & (unlock.labels == "c0")] != 0).mean() < 0.02
    mixed = runtime.decide_batch(data | {"task": np.where(np.arange(2000) % 2, "greet", "")})
    np.testing.assert_array_equal(mixed.actions[::2], general.actions[::2])
    np.testing.assert_array_equal(mixed.actions[1::2], greet.actions[1::2])


def test_blocks_say_why():
    config, data = problem()
    runtime = runtime_of(config | {"decision": {"block_below": 0.5, "checks": ["door"]}}, data)
    sure = {"s0": [20, 0, 0, 0]}
    rows = [sure | {"door": True}, sure | {"door": "false"}, sure, {"s0": [0, 0, 0, 0], "door": 1}]
    expected = [
        None,
        "the check 'door' failed",
        "the check 'door' is absent",
        "confidence is under block_below",
    ]
    assert [runtime.decide(row).reason for row in rows] == expected
    batch = runtime.decide_batch({name: [row.get(name) for row in rows] for name in ("s0", "door")})
    assert list(batch.reasons) == expected and list(batch.actions) == [
        "act",
        "block",
        "block",
        "block",
    ]


def test_early_exit_saves_time_within_its_budget():
    config, data = problem(3000, 4, strength=3)
    for cost, signal in zip((9, 1, 3, 27), config["signals"].values(), strict=True):
        signal["cost"] = {"ms": cost}
    config |= {"fusion": {"early_exit": 0.01}, "decision": {"max_error": 0.02}}
    artifact, (_, test) = edgefuse.fit(config, data), problem(20_000, 4, seed=1, strength=3)
    early, whole = (
        edgefuse.load(artifact, early_exit=on).decide_batch(test) for on in (True, False)
    )
    assert (early.labels != whole.labels).mean() < 0.015
    assert (early.used @ [9, 1, 3, 27]).mean() < 10
    assert edgefuse.metrics.ece(early.probabilities, test["label"]) < 0.02
    assert (early.label_indexes != test["label"])[early.actions == "act"].mean() < 0.02
    assert (
        edgefuse.evaluate(artifact, test).fused.accuracy
        == (early.label_indexes == test["label"]).mean()
    )
    decision = edgefuse.load(artifact).decide(
        {"s1": [30, 0, 0, 0], "s3": lambda: pytest.fail("it was read")}
    )
    assert decision.missing == {"s0": "absent", "s2": "absent", "s3": "skipped"}


def test_early_exit_does_not_spend_its_budget_on_a_rare_class():
    config, data, _ = simulated.inspection_line(40_000, 0)
    config["signals"]["camera"]["cost"], config["signals"]["sound"]["cost"] = {"ms": 10}, {"ms": 1}
    artifact = edgefuse.fit(config | {"fusion": {"early_exit": 0.01}}, data)
    _, test, _ = simulated.inspection_line(200_000, 1)
    early, whole = (
        edgefuse.load(artifact, early_exit=on).decide_batch(test) for on in (True, False)
    )
    assert early.skipped[:, 0].mean() > 0.2
    assert (early.labels[whole.labels == "defect"] == "defect").mean() > 0.95


def test_a_mistyped_task_does_not_skip_its_checks():
    config, data = problem()
    rule = {"threshold": 0.5, "tasks": {"unlock": {"checks": ["armed"]}, "line1": {}}}
    runtime, sure = runtime_of(config | {"decision": rule}, data), {"s0": [20, 0, 0, 0]}
    tasks, expected = ["Unlock", "lights", "line2"], ["block", "ask", "ask"]
    assert [runtime.decide(sure, task=task).action for task in tasks] == expected
    assert list(runtime.decide_batch({"s0": [sure["s0"]] * 3, "task": tasks}).actions) == expected
    with pytest.raises(edgefuse.DataError, match="Did you mean 'unlock'"):
        runtime.decide(sure | {"task": "unlcok"})


@pytest.mark.parametrize("seed", range(8))
def test_early_exit_keeps_its_budget_after_a_stage_of_categories(seed):
    def rows(n_rows, seed):
        config, data = problem(n_rows, 1, 3, seed, strength=5)
        return config, data | {"motion": data["label"] > 0}  # which leaves two classes tied

    config, data = rows(400, seed)
    config["signals"] = {"s0": {"kind": "logits", "cost": {"ms": 50}}, "motion": "category"}
    artifact = edgefuse.fit(config | {"fusion": {"early_exit": 0.01}}, data)
    later = rows(2000, seed + 100)[1]
    early, whole = (
        edgefuse.load(artifact, early_exit=x).decide_batch(later) for x in (True, False)
    )
    assert early.skipped.any() and (early.labels != whole.labels).mean() <= 0.03


def test_early_exit_gives_each_stage_its_own_limit(shared_data):
    folder, costs_ms = shared_data / "problems/cameras", [1, 3, 3]
    config = yaml.safe_load((folder / "fusion.yaml").read_text())
    for signal, ms in zip(config["signals"].values(), costs_ms, strict=True):
        signal |= {"model": folder / signal["model"], "cost": {"ms": ms}}
    artifact = edgefuse.fit(config | {"fusion": {"early_exit": 0.01}}, folder / "fit.npz")
    first, second = artifact.early_exit.doubt_limits
    assert first <= 0.11 and second > 0.2  # only at the first would a stop lose many actions
    early, whole = (
        edgefuse.load(artifact, early_exit=on).decide_batch(folder / "test.npz")
        for on in (True, False)
    )
    assert (early.used @ costs_ms).mean() < sum(costs_ms) / 2
    assert (early.labels != whole.labels).mean() <= 0.01
    assert ((whole.actions == "act") & (early.actions != "act")).mean() <= 0.01


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    "rule",
    [{"threshold": 0.2}, {"threshold": {"b": 0.49}}, {"tasks": {"screen": {"threshold": 0.2}}}],
)
def test_a_threshold_that_both_answers_pass_is_refused(rule, multi_label, tmp_path):
    config = one_signal("logits") | {"multi_label": multi_label}
    with pytest.raises(edgefuse.ConfigError, match=r"threshold: 0\.\d+ would act.*max_miss.*costs"):
        edgefuse.fit(config | {"decision": rule})
    older = edgefuse.fit(config | {"decision": {"threshold": 0.5}})
    older.config.decision.threshold = older.rules[""].spec.threshold = 0.2
    assert edgefuse.Artifact.read(older.save(tmp_path / "a.efz")).config.decision.threshold == 0.2
