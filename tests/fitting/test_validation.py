"""Promises on rows that repeat each other, on groups, at each site and in visits."""

import logging

import numpy as np
import pytest
import yaml

import edgefuse
from bench import dependent_rows as simulated
from bench.rules import COSTS
from edgefuse.cli.starter import EXAMPLE
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.cut_offs import lowest_threshold
from edgefuse.fitting.rules.sample_size import Sample
from edgefuse.fusion.outputs import Outputs
from tests.helpers import loss_on, one_signal, problem, runtime_of, softmax


def rows_of(data):
    outputs = Outputs([data["s0"], data["s1"]], len(data["label"]))
    group = data["group"].astype(str) if "group" in data else None
    return Rows(outputs, data["label"], np.ones(outputs.n_rows), group).labelled()


def judged(data, strength):
    probabilities = softmax(strength * (data["s0"] + data["s1"]))
    return probabilities.max(axis=1), probabilities.argmax(axis=1) != data["label"]


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: simulated.events(200, 12, seed),
        lambda seed: simulated.ungrouped(simulated.events(200, 12, seed)),
        lambda seed: simulated.ungrouped(simulated.events(150, 10, seed, jitter=0.6)),
    ],
)
def test_max_error_holds_on_repeated_frames(make):
    confidence, wrong = judged(simulated.events(100_000, 1, 999), 1.6)
    acted = [
        confidence >= lowest_threshold(*judged(data, 1.6), Sample.of(rows_of(data)), 0.05)
        for data in map(make, range(60))
    ]
    assert np.mean([wrong[own].sum() > 0.05 * own.sum() for own in acted]) <= 0.1
    assert np.mean(acted) > 0.5


def test_rows_sorted_by_class_do_not_repeat_but_shuffled_frames_with_a_time_do():
    data = simulated.ungrouped(simulated.events(900, 1, 0))
    assert rows_of({n: x[np.argsort(data["label"])] for n, x in data.items()}).run is None
    frames = simulated.ungrouped(simulated.events(20, 60, 0)) | {"time": np.arange(1200.0)}
    order = np.random.default_rng(0).permutation(1200)
    artifact = edgefuse.fit(simulated.CONFIG, {n: x[order] for n, x in frames.items()})
    assert simulated.outcome(artifact, data)[0] == 0
    assert "47 confident independent rows" in artifact.report.warnings[-1]


@pytest.mark.parametrize("n_events", [8, 12, 30])
def test_a_few_long_events_certify_nothing(n_events):
    rows = simulated.ungrouped(simulated.events(n_events, 50, 1))
    assert simulated.outcome(edgefuse.fit(simulated.CONFIG, rows), rows)[0] == 0


def test_three_wearers_still_act_and_are_named():
    classes = yaml.safe_load((EXAMPLE / "fusion.yaml").read_text())["classes"]
    signals = {
        name: {"model": EXAMPLE / f"{name}_net.tflite", "kind": "probabilities"}
        for name in ("accel", "gyro")
    }
    config = {"classes": classes, "signals": signals, "decision": {"max_error": 0.05}}
    artifact = edgefuse.fit(config, EXAMPLE / "fit.npz")
    assert "for these 3 groups only ('5', '6', '7')" in artifact.rules[""].summary
    assert (
        edgefuse.load(artifact).decide_batch(EXAMPLE / "test.npz").actions == "act"
    ).mean() > 0.3
    assert artifact.rules[""].visit_looks == 1


def line(n_rows, seed, sites=("big", "dim", "tiny"), shares=(0.89, 0.1, 0.01), defects=0.15):
    """At the site "dim", defects score lower."""
    rng = np.random.default_rng(seed)
    site, label = rng.choice(sites, n_rows, p=shares), (rng.random(n_rows) < defects).astype(int)
    x = rng.standard_normal(n_rows) + label * np.where(site == "dim", 1.8, 4)
    return {"x": x, "label": label, "site": site}


def test_max_miss_holds_at_each_site(tmp_path):
    config = one_signal("scores") | {"decision": {"threshold": 0.5, "max_miss": {"b": 0.05}}}
    with pytest.warns(edgefuse.FitWarning, match="not validated at the sites 'tiny'"):
        runtime = edgefuse.load(edgefuse.fit(config, line(12_000, 0)).save(tmp_path / "a.efz"))
    test = line(100_000, 1)
    unnamed = runtime.decide_batch({"x": test["x"]})
    for batch in (named := runtime.decide_batch(test), unnamed):
        shipped = (batch.actions == "act") & (batch.labels == "a")
        for site in ("big", "dim"):
            assert shipped[(test["site"] == site) & (test["label"] == 1)].mean() < 0.055
    assert (named.actions == "act")[test["site"] == "big"].mean() > 0.95
    assert [runtime.decide({"x": 1.0}, site=s).action for s in ("big", "dim")] == ["act", "ask"]


def test_a_site_at_another_level_is_not_a_run():
    data = line(3000, 0, ["north", "south"], [0.5, 0.5])
    data["x"] += 1.5 * (data["site"] == "south")
    config = one_signal("scores") | {"decision": {"threshold": 0.5, "max_miss": {"b": 0.05}}}
    artifact = edgefuse.fit(config, data)
    assert artifact.sites == ("north", "south") and not artifact.report.warnings


def test_max_error_holds_at_each_site():
    def rows(seed, n_good, n_poor):
        strength = np.repeat([2.2, 1.3], [n_good, n_poor])
        data = simulated.ungrouped(simulated.events(len(strength), 1, seed, strength=strength))
        return data | {"site": np.where(strength > 2, "good", "poor")}

    artifacts = [edgefuse.fit(simulated.CONFIG, rows(seed, 4000, 1000)) for seed in range(3)]
    for test, least in ((rows(9, 20_000, 0), 0.95), (rows(9, 0, 20_000), 0.2)):
        acted, wrong = np.mean([simulated.outcome(one, test) for one in artifacts], axis=0)
        assert acted > least and wrong < 0.05


def test_a_promise_for_visits(tmp_path):
    rows, visits = (simulated.events(n, 8, seed, jitter=0.7) for seed, n in enumerate((400, 5000)))
    artifact = edgefuse.load(edgefuse.fit(simulated.CONFIG, rows).save(tmp_path / "a.efz")).artifact
    acted, wrong = simulated.visit_outcome(artifact, visits, 8)
    assert wrong < 0.05 < simulated.visit_outcome(artifact, visits, 8, is_bounded=False)[1]
    assert acted > simulated.outcome(artifact, visits)[0]
    config = simulated.CONFIG | {"decision": {"max_miss": {"a": 0.05}, "threshold": 0.6}}
    artifact = edgefuse.fit(config, rows)
    missed = [simulated.visit_misses(artifact, visits, 8, bounded)[1] for bounded in (True, False)]
    assert missed[0] < 0.05 < missed[1]
    rule = edgefuse.fit(simulated.CONFIG, simulated.ungrouped(rows)).rules[""]
    assert [rule.may_act_in_visit(n, 0.99) for n in (0, 1)] == [True, False]
    assert edgefuse.fit(*problem(100)).rules[""].may_act_in_visit(50, 0.9)


def test_recalibrating_on_enriched_rows_keeps_the_declared_prior():
    def rows(n_rows, seed, defects, shift=0):
        data = line(n_rows, seed, ["big"], [1], defects)
        return data | {"x": data["x"] + shift}

    config = one_signal("scores", ["good", "defect"]) | {"prior": [0.995, 0.005]}
    artifact = edgefuse.fit(config | {"decision": {"costs": COSTS}}, rows(2000, 0, 0.3))
    assert not edgefuse.recalibrate(artifact, rows(1000, 1, 0.3)).outcomes[0].kept
    moved = edgefuse.recalibrate(artifact, rows(1000, 1, 0.3, shift=1))
    found = edgefuse.load(moved).decide_batch(rows(50_000, 2, 0.005, shift=1)).probabilities
    assert moved.outcomes[0].kept and found[:, 1].mean() == pytest.approx(0.005, abs=0.003)


def test_cost_ties_go_to_the_likeliest():
    classes = ["good", "crack", "underfill"]
    costs = {"mistakes": {"crack": {"underfill": 0}, "underfill": {"crack": 0}}}
    runtime = runtime_of(one_signal("logits", classes) | {"decision": {"costs": costs}})
    x = np.random.default_rng(0).normal(0, 3, (300, 3)) + np.array([-20, 0, 0])
    expected = [classes[k] for k in x.argmax(axis=1)]
    assert [runtime.decide({"x": row}).label for row in x] == expected
    assert list(runtime.decide_batch({"x": x}).labels) == expected


def test_an_unlisted_task_never_acts():
    config, data = problem()
    runtime = runtime_of(config | {"decision": {"tasks": {"unlock": {"checks": ["closed"]}}}}, data)
    sure = dict.fromkeys(config["signals"], (12, 0, 0, 0))
    assert "not listed" in runtime.decide(sure, task="unlock_door").reason
    batch = runtime.decide_batch(
        {n: [x] * 3 for n, x in sure.items()} | {"task": ["", "unlock_door", "unlock"]}
    )
    assert list(batch.actions) == ["act", "ask", "block"]


def test_a_misspelt_site_says_so_once(caplog):
    config, data = problem()
    drifted = problem(seed=1)[1]
    drifted["label"] = (drifted["label"] + 1) % 4
    runtime = edgefuse.load(
        edgefuse.recalibrate(edgefuse.fit(config, data), drifted, site="clinic")
    )
    with caplog.at_level(logging.WARNING, "edgefuse"):
        for site in ("clinic", "", "clinik", "clinik"):
            runtime.decide({}, site=site)
        runtime.decide_batch(data, site="clinik")
    assert len(caplog.messages) == 1 and "Did you mean 'clinic'" in caplog.messages[0]


@pytest.mark.parametrize("rule", [{}, {"threshold": 0.9}, {"costs": {"ask": 0.1}}])
@pytest.mark.parametrize("kind", ["probabilities", "scores"])
def test_one_of_two_classes_without_rows_asks(kind, rule):
    data = {"x": np.random.default_rng(0).beta(1, 9, 400), "label": ["no"] * 400}
    runtime = runtime_of(one_signal(kind, ["no", "yes"]) | {"decision": rule}, data)
    assert runtime.decide({"x": 0.99}).action == "ask"
    assert list(runtime.decide_batch({"x": [0.99]}).actions) == ["ask"]


def test_early_exit_bounds_the_fall_in_actions():
    config, data = problem(3000, 3, strength=2.5)
    for cost, signal in zip((1, 5, 25), config["signals"].values(), strict=True):
        signal["cost"] = {"ms": cost}
    config |= {"fusion": {"early_exit": 0.01}, "decision": {"threshold": 0.97}}
    artifact, test = edgefuse.fit(config, data), problem(20_000, 3, seed=1, strength=2.5)[1]
    early, whole = (
        edgefuse.load(artifact, early_exit=on).decide_batch(test) for on in (True, False)
    )
    assert (whole.actions == "act").mean() - (early.actions == "act").mean() < 0.01
    assert early.skipped[:, 2].mean() > 0.2


def test_warnings_reach_python():
    with pytest.warns(edgefuse.FitWarning, match="Only 40 labelled rows") as found:
        edgefuse.fit(*problem(40))
    assert found[0].filename == __file__


def test_folds_of_runs_never_take_a_whole_class():
    data = simulated.ungrouped(simulated.events(24, 10, 0))
    rows = rows_of({n: x[np.argsort(data["label"], kind="stable")] for n, x in data.items()})
    assert rows.run is not None
    assert all(np.bincount(rows.labels[own], minlength=3).min() > 0 for own, _ in rows.splits)


def test_rows_sorted_or_grouped_by_class_fit_as_shuffled_ones_do():
    data, test = (simulated.ungrouped(simulated.events(n, 1, n)) for n in (900, 20_000))
    by_class = {n: x[np.argsort(data["label"])] for n, x in data.items()}
    shuffled, *others = (
        (
            loss_on(edgefuse.load(a), test),
            a.report.summary[-1].accuracy_after,
            simulated.outcome(a, test)[0],
        )
        for rows in (data, by_class, by_class | {"group": by_class["label"]})
        for a in [edgefuse.fit(simulated.CONFIG, rows)]
    )
    np.testing.assert_allclose(others, [shuffled, shuffled], rtol=0.04)
