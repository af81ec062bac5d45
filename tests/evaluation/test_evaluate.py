import numpy as np
import pytest
from pytest import approx

import edgefuse
from edgefuse.evaluation import rivals
from tests.helpers import loss_on, problem
from tests.model_makers import onnx_dense


@pytest.fixture(scope="module")
def artifact():
    return edgefuse.fit(*problem(3000))


def test_it_scores_what_the_runtime_decides(artifact):
    data = problem(4000, seed=1)[1]
    result = edgefuse.evaluate(artifact, data)
    assert result.fused.log_loss == approx(loss_on(edgefuse.load(artifact), data), rel=1e-5)
    assert result.trustworthy and result.verdict[0].startswith("Confidence holds")
    assert result.signals["s2"].raw.ece > 0.1 > 0.03 > result.signals["s2"].calibrated.ece
    for table in result.rivals.values():
        assert len(table) == 6 and min(table, key=lambda rule: table[rule].log_loss) == "edgefuse"


def test_the_fit_rows_are_recognised_first(artifact):
    data = {name: x[::-1][:1500] for name, x in problem(3000)[1].items()}
    result = edgefuse.evaluate(artifact, data)
    assert "was fitted on" in result.verdict[0] and not result.trustworthy


def test_the_ece_of_a_perfect_model_is_shown(artifact):
    scores = [
        edgefuse.evaluate(artifact, problem(450, seed=s)[1], watch=False).fused
        for s in range(1, 21)
    ]
    expected = np.mean([score.ece_if_calibrated for score in scores])
    assert np.mean([score.ece for score in scores]) == approx(expected, rel=0.25)
    truth = np.mean([score.log_loss for score in scores])
    assert sum(low < truth < high for s in scores for low, high in [s.intervals["log_loss"]]) >= 17


def test_repeated_rows_in_a_group_do_not_narrow_the_interval(artifact):
    data = problem(200, seed=1)[1] | {"group": np.arange(200)}
    repeated = {name: x.repeat(25, axis=0) for name, x in data.items()}
    widths = [
        np.ptp(edgefuse.evaluate(artifact, rows, watch=False).fused.intervals["log_loss"])
        for rows in (data, repeated, {n: x for n, x in repeated.items() if n != "group"})
    ]
    assert widths[1] == approx(widths[0], rel=0.01) and widths[2] < widths[0] / 3


def test_a_bad_site_and_a_lost_class_do_not_hide_in_the_average(artifact):
    data = problem(6000, seed=1)[1] | {
        "site": np.repeat(["a", "b"], [5700, 300]),
        "task": ["t"] * 6000,
    }
    for name in ("s0", "s1", "s2"):
        data[name][5700:] = np.roll(data[name][5700:], 1, axis=1)
    result = edgefuse.evaluate(artifact, data, watch=False)
    assert result.sites["a"].fused.ece < 0.03 and result.sites["b"].fused.ece > 0.5
    assert "does not hold for 'b'" in " ".join(result.verdict) and list(result.tasks) == ["t"]
    for name in ("s0", "s1", "s2"):
        data[name][:, 3] = data[name].min(axis=1) - 1
    result = edgefuse.evaluate(artifact, data, watch=False)
    assert result.classes["c3"].recall == 0
    assert "'c3' get the right label" in " ".join(result.verdict)


def lift_rows(n_rows, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=n_rows)
    strong, weak, noise = rng.normal(size=(3, n_rows, 4))
    strong[np.arange(n_rows), labels] += 2
    weak[np.arange(n_rows), labels] += 0.6
    return {"strong": strong, "copy": strong.copy(), "weak": weak, "noise": noise, "label": labels}


@pytest.mark.parametrize("seed", range(3))
def test_lift_of_a_copy_noise_and_a_weak_but_complementary_signal(seed):
    signals = {name: {"kind": "logits"} for name in ("strong", "copy", "weak", "noise")}
    signals["copy"]["cost"] = {"personal_data": True, "permission": "camera"}
    artifact = edgefuse.fit({"classes": list("abcd"), "signals": signals}, lift_rows(2000, seed))
    lift = edgefuse.evaluate(artifact, lift_rows(3000, 10 + seed)).lift
    assert [one.verdict for one in lift.values()] == ["keep", "cut", "keep", "cut"]
    assert [one.restates for one in lift.values()] == ["copy", "strong", None, None]
    assert lift["weak"].accuracy_alone < 0.5 and lift["copy"].permission == "camera"
    assert edgefuse.evaluate(artifact, lift_rows(40, 9)).lift["weak"].verdict == "too few rows"


def test_the_rivals_by_hand():
    p, prior = np.array([[[0.8, 0.2]], [[0.6, 0.4]], [[np.nan] * 2]]), np.array([0.5, 0.5])
    quality = np.array([[1, 0.5, 0]])
    assert rivals.average(p, quality, prior)[0, 0] == approx(0.7)
    assert rivals.quality_weighted_mean(p, quality, prior)[0, 0] == approx(1.1 / 1.5)
    assert rivals.naive_bayes(p, quality, prior)[0, 0] == approx(0.48 / 0.56)
    assert rivals.dempster_shafer(p, quality, prior, ignorance=0)[0, 0] == approx(0.64 / 0.78)


def test_lift_keeps_a_signal_that_only_catches_the_rare_costly_class():
    def rows(n_rows, seed):
        rng = np.random.default_rng(seed)
        labels = rng.choice(3, n_rows, p=[0.45, 0.45, 0.1])
        main, rare = rng.normal(size=(2, n_rows, 3))
        main[np.arange(n_rows), labels % 2] += 1.5  # it takes a crack for the first class
        rare[:, 2] += 3.0 * (labels == 2)
        return {"main": main, "rare": rare, "label": labels}

    config = {
        "classes": ["left", "right", "crack"],
        "prior": [0.4995, 0.4995, 0.001],
        "signals": {"main": "logits", "rare": "logits"},
        "decision": {"costs": {"ask": 0.5, "mistakes": {"crack": {"left": 500, "right": 500}}}},
    }
    lift = edgefuse.evaluate(edgefuse.fit(config, rows(1500, 0)), rows(3000, 1)).lift["rare"]
    assert lift.log_loss_change < 0.01 and lift.cost_change > 0 and lift.verdict == "keep"


def test_lift_keeps_the_cheap_first_stage_of_early_exit():
    def rows(n_rows, seed):
        rng = np.random.default_rng(seed)
        labels = rng.integers(4, size=n_rows)
        dear = 3.5 * np.eye(4)[labels] + rng.normal(size=(n_rows, 4))
        return {"cheap": dear + 0.7 * rng.normal(size=(n_rows, 4)), "dear": dear, "label": labels}

    signals = {n: {"kind": "logits", "cost": {"ms": ms}} for n, ms in (("cheap", 1), ("dear", 20))}
    config = {"classes": list("abcd"), "signals": signals, "fusion": {"early_exit": 0.02}}
    artifact, test = edgefuse.fit(config, rows(2000, 0)), rows(1000, 1)
    lift = edgefuse.evaluate(artifact, test).lift["cheap"]
    assert lift.verdict == "keep" and lift.ms_change > 5
    assert edgefuse.evaluate(artifact, test, early_exit=False).lift["cheap"].verdict == "cut"


def test_lift_counts_a_shared_model_once(tmp_path):
    def rows(n_rows, seed):
        data = lift_rows(n_rows, seed)
        return {
            "x": data["strong"].astype(np.float32),
            "weak": data["weak"],
            "label": data["label"],
        }

    path = onnx_dense(tmp_path / "m.onnx", np.eye(4, dtype=np.float32))
    shared = {"kind": "logits", "model": str(path), "reads": "x", "cost": {"ms": 10}}
    signals = {"one": shared, "two": shared, "weak": {"kind": "logits", "cost": {"ms": 3}}}
    artifact = edgefuse.fit({"classes": list("abcd"), "signals": signals}, rows(500, 0))
    lift = edgefuse.evaluate(artifact, rows(300, 1)).lift
    assert [one.ms for one in lift.values()] == [10, 10, 3]
    assert [one.ms_change for one in lift.values()] == approx([0, 0, -3])
