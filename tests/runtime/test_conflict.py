"""A row asks where one loud signal carries it against the rest, as none did in fitting."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import edgefuse
from tests.evaluation.test_evaluate import lift_rows
from tests.exporting.test_export import assert_agrees
from tests.helpers import problem, row_of, softmax
from tests.runtime.test_health import line, several
from tests.runtime.test_watch import classes, fitted, signals

CONFLICT = "the signals contradict each other more than they did in fitting"


def unchecked(artifact):
    return edgefuse.load(replace(artifact, health=replace(artifact.health, conflicts={})))


def assert_asks_everywhere(artifact, row, tmp_path):
    """It would act without the check. Return the decision."""
    path = artifact.save(tmp_path / "a.efz")
    before, runtime = unchecked(artifact).decide(row), edgefuse.load(path)
    decision = runtime.decide(row)
    assert (decision.action, decision.reason) == ("ask", CONFLICT) and not decision.missing
    assert before.action == "act" and before.probabilities == pytest.approx(decision.probabilities)
    for name, reading in row.items():
        runtime.update(name, reading)
    assert runtime.decide().reason == CONFLICT
    columns = {name: np.array([reading] * 2) for name, reading in row.items()}
    assert list(assert_agrees(artifact, columns, tmp_path).reasons) == [CONFLICT] * 2
    return decision


@pytest.mark.parametrize("kind", ["logits", "scores", "probabilities"])
@pytest.mark.parametrize("seed", range(3))
def test_one_loud_signal_does_not_outvote_three(kind, seed, tmp_path):
    config, data = problem(1000, 4, 3, seed=seed)
    shown = softmax if kind == "probabilities" else np.asarray
    config["signals"] = dict.fromkeys(config["signals"], kind)
    data |= {name: shown((data[name] / 2).clip(-7, 7)) for name in config["signals"]}
    artifact = edgefuse.fit(config, data)
    runtime, n_caught = edgefuse.load(artifact, watch=False), 0
    for loud in (10, 13, 16, 20):
        for rest in (2, 3, 4):
            logits = {"s0": [loud, 0, 0]} | {f"s{s}": [0, rest, 0] for s in "123"}
            row = {name: shown(np.float32(x)) for name, x in logits.items()}
            decision = runtime.decide(row)
            assert (decision.action, decision.label) != ("act", "c0")
            if decision.reason == CONFLICT and not n_caught:
                n_caught += bool(assert_asks_everywhere(artifact, row, tmp_path))
    assert n_caught or kind != "logits"  # a range or a calibration may tame the others first


@pytest.fixture(scope="module")
def findings():
    """Four models of three findings, which are never sure of a no."""
    rng = np.random.default_rng(0)
    labels = (rng.random((600, 3)) < 0.3).astype(np.float32)
    shared = 4 * labels - 2 + rng.normal(0, 0.8, labels.shape)
    odds = {f"s{s}": np.exp(shared + rng.normal(0, 0.5, labels.shape)) for s in range(4)}
    data = {name: x / (1 + x) for name, x in odds.items()}
    config = {"classes": list("abc"), "signals": dict.fromkeys(data, "probabilities")}
    return edgefuse.fit(config | {"multi_label": True}, data | {"label": labels})


@pytest.mark.parametrize("n_dead, found", [(1, 0.68), (2, 0.96)])
def test_dead_models_do_not_clear_what_the_others_find(findings, n_dead, found, tmp_path):
    row = {f"s{s}": [0.0] * 3 if s < n_dead else [0.05, 0.05, found] for s in range(4)}
    decision = assert_asks_everywhere(findings, row, tmp_path)
    assert decision.actions == {"a": "act", "b": "act", "c": "ask"}


def test_two_signals_a_little_louder_than_in_fitting_still_outvote_a_third():
    config, data = problem(300, 3, 2, strength=1)
    config["signals"] = {name: {"kind": "logits", "calibrator": "temperature"} for name in "abc"}
    data |= {name: data.pop(f"s{s}") for s, name in enumerate("abc")}
    widest = {name: np.ptp(data[name], axis=1).max() for name in "abc"}
    row = {name: [1.08 * widest[name], 0] for name in "ab"} | {"c": [0, 0.9 * widest["c"]]}
    assert edgefuse.load(edgefuse.fit(config, data)).decide(row).action == "act"


def office(n_rows, seed):
    rng = np.random.default_rng(seed)
    used = rng.random(n_rows) < 0.25
    is_lit = used | (rng.random(n_rows) < 0.02)
    return {
        "light": is_lit * rng.normal(450, 40, n_rows) + rng.exponential(5, n_rows),
        "co2": rng.normal(500 + 250 * used, 150),
        "motion": (rng.random(n_rows) < np.where(used, 0.7, 0.08)).astype(int),
        "door": (rng.random(n_rows) < np.where(used, 0.3, 0.04)).astype(int),
        "label": used.astype(int),
    }


def test_a_dark_room_is_not_empty_when_all_else_says_otherwise(tmp_path):
    kinds = {"light": "scores", "co2": "scores", "motion": "category", "door": "category"}
    artifact = edgefuse.fit({"classes": ["empty", "used"], "signals": kinds}, office(6000, 0))
    assert_asks_everywhere(artifact, {"light": 0.0, "co2": 750.0, "motion": 1, "door": 1}, tmp_path)
    runtime = edgefuse.load(artifact)
    assert runtime.decide({"light": 0, "co2": 480, "motion": 1, "door": 0}).action == "act"
    assert runtime.decide({"light": 450, "co2": 480, "motion": 0, "door": 0}).reason != CONFLICT


def test_a_few_glitches_among_the_fit_rows_do_not_set_the_limit():
    config, data = problem(8000, 4, 3)
    clean = edgefuse.fit(config, data).health.conflicts["c0"][0]
    row = np.flatnonzero(data["label"] == 0)[0]
    for name in config["signals"]:
        data[name][row] = [90, 0, 0] if name == "s0" else [0, 6, 0]
    assert edgefuse.fit(config, data).health.conflicts["c0"][0] < 1.2 * clean


def test_signals_that_always_agreed_may_still_differ_a_little():
    config, data = problem(1000, 2, strength=3)
    runtime = edgefuse.load(edgefuse.fit(config, data | {"s1": data["s0"]}))
    assert runtime.decide({"s0": [9, 0, 0, 0], "s1": [0, 0.2, 0, 0]}).action == "act"


def test_losing_a_signal_that_backed_the_loudest_is_no_conflict():
    config = {
        "classes": list("abcd"),
        "signals": dict.fromkeys(("strong", "copy", "weak"), "logits"),
    }
    rows, test = ({k: x for k, x in lift_rows(3000, s).items() if k != "noise"} for s in (2, 12))
    batch = edgefuse.load(edgefuse.fit(config, rows)).decide_batch(
        test | {"copy": test["copy"] * np.nan}
    )
    assert (batch.reasons == CONFLICT).mean() < 0.005


@pytest.mark.parametrize("seen_by_all", [0.5, 1])
def test_it_only_ever_turns_an_action_into_a_question(seen_by_all):
    config = {"classes": ["good", "defect"], "signals": dict.fromkeys(("s0", "s1", "s2"), "scores")}
    artifact = edgefuse.fit(config, line(1500, 0.1, seen_by_all, 0))
    rows = {f"s{s}": np.random.default_rng(s).uniform(-6, 14, 3000) for s in range(3)}
    ours, before = (r.decide_batch(rows) for r in (edgefuse.load(artifact), unchecked(artifact)))
    changed = ours.actions != before.actions
    assert set(ours.reasons[changed]) == {CONFLICT} and set(before.actions[changed]) == {"act"}
    assert (ours.probabilities == before.probabilities).all()


def test_context_contradicts_nothing():
    config, data = problem(2000, 1, 2, strength=3)
    config["signals"]["night"] = {"kind": "category", "context": True}
    night = (data["label"] == 0) & (np.arange(2000) % 2 == 0)
    runtime = edgefuse.load(edgefuse.fit(config, data | {"night": night}))
    assert runtime.decide({"s0": [0, 18], "night": True}).action == "act"


def test_with_several_labels_healthy_rows_are_still_acted_on():
    artifact = edgefuse.fit(problem()[0] | {"multi_label": True}, several(300, 0))
    assert (
        edgefuse.load(artifact).decide_batch(several(2000, 1)).reasons == CONFLICT
    ).mean() < 0.01


PUBLIC = "digits scenes ensemble birds office phone chest ecg objects"


@pytest.mark.skipif("EDGEFUSE_TEST_DATA" not in os.environ, reason="needs the public data")
@pytest.mark.parametrize("name", PUBLIC.split())
def test_public_problems_lose_under_a_point_and_raise_no_alarm(name):
    folder = Path(os.environ["EDGEFUSE_TEST_DATA"]) / "problems" / name
    artifact = edgefuse.fit(folder / "fusion.yaml", folder / "fit.npz")
    with np.load(folder / "test.npz") as test:
        rows = {reading: test[reading] for reading in artifact.config.readings}
    ours = edgefuse.load(artifact).decide_batch(rows, live=True)
    before = edgefuse.load(replace(artifact, health=None)).decide_batch(rows)
    assert (ours.actions != before.actions).mean() < 0.01 and not any(ours.health_by_row())
    if name == "chest":
        row = {f"net{s}": [0.3, 0.2, 0.1, 0.2, 0.92 + 0.02 * s] for s in (1, 2, 3)}
        decision = edgefuse.load(artifact).decide(row | {"net0": np.zeros(5)})
        assert decision.actions["Pleural Effusion"] == "ask" or decision.labels


@pytest.mark.parametrize("strengths", [(4, 1.5, 1.5), (3, 2, 2), (3, 1.5, 1.5, 1.5)])
def test_weak_signals_that_go_wrong_alike_do_not_put_out_a_strong_one(strengths):
    labels = classes(600)
    data = signals(labels, strengths)
    data |= {name: np.roll(data[name], 1, axis=1) for name in list(data)[1:]}
    runtime = edgefuse.load(fitted(strengths))
    batch = runtime.decide_batch(data, live=True)
    assert set(batch.actions[64:]) == {"ask"} and "s0" not in batch.missing
    assert set(runtime.health) == set(data) and "no longer agree" in runtime.health["s0"]
    assert not runtime.decide(row_of(data, 0)).missing


def test_a_strong_signal_that_is_frozen_is_still_put_out():
    data = signals(classes(300), (4, 1.5, 1.5)) | {"s0": np.tile([16.0, 0, 0, 0], (300, 1))}
    batch = edgefuse.load(fitted((4, 1.5, 1.5))).decide_batch(data, live=True)
    assert list(batch.health) == ["s0"] and "is frozen" in batch.missing["s0"][-1]
