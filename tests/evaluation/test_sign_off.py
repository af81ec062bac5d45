"""Each figure at the top of the report is what a user would get, and the colour follows them."""

import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import edgefuse
from edgefuse.evaluation.faults import _times_ten
from edgefuse.models.model import Model
from tests.evaluation.helpers import FINDINGS, LINE, finding_rows, line_rows
from tests.field.helpers import live
from tests.helpers import cli, problem
from tests.model_makers import onnx_dense, onnx_graph

JARGON = r"\b(ECE|MCE|AUROC|log loss|Brier|artifact|prior|logits?|max_miss|max_error)\b"


@pytest.fixture(scope="module")
def artifact():
    return edgefuse.fit(*problem(1500))


def level(result):
    colour = result.heading()[1]
    assert result.trustworthy == result.to_dict()["trustworthy"] == (colour == "good")
    words = [*result.verdict, *(f"{card.label} {card.detail}" for card in result.cards())]
    assert not re.search(JARGON, " ".join(words))
    return colour


def table(result, title):
    """Return a table of the report as {first cell: {heading: cell}}."""
    (found,) = [s for s in (*result.sections(), *result.details()) if s.title == title]
    return {row[0]: dict(zip(found.headings, row, strict=True)) for row in found.rows}


def test_a_freeze_is_the_mean_and_worst_of_real_ones_on_all_rows(artifact):
    rows = problem(2500, seed=1)[1] | {"time": np.arange(2500.0)}
    result = edgefuse.evaluate(artifact, rows, watch=False)
    runtime = edgefuse.load(artifact, watch=False)
    real = []
    for stuck in range(60):
        batch = runtime.decide_batch(rows | {"s2": rows["s2"][np.full(2500, stuck)]})
        real.append(((batch.actions == "act") & (batch.label_indexes != rows["label"])).mean())
    frozen = result.sensors["s2"]["frozen"]
    low, high = frozen.intervals["acted_wrongly"]
    assert max(real) > 3 * min(real)  # so that one stuck value would not do
    assert frozen.n_rows == 2500 and np.mean([low <= x <= high for x in real]) > 0.8
    assert frozen.acted_wrongly == approx(np.mean(real), abs=np.std(real))
    assert frozen.worst["acted_wrongly"] > np.quantile(real, 0.7)
    assert result.sensors["s2"]["working"] == result.outcome
    assert result.outcome.acted == approx(result.actions.shares["act"])


@pytest.mark.parametrize("spot_check", [0.01, None])
def test_only_spot_checks_bound_the_escapes_in_a_log(tmp_path, spot_check):
    config = LINE | {"decision": {"max_miss": {"defect": 0.05}, "spot_check": spot_check}}
    fitted = edgefuse.fit(config, line_rows(1500, 0.3, 0))
    rows = line_rows(20_000, 0.008, 1)
    for name in LINE["signals"]:  # a third of the defects are of a kind that looks good
        rows[name][np.flatnonzero(rows["label"] == "defect")[::3]] = [3, 0]
    batch = live(fitted, tmp_path / "audit.db", rows, seed=2)
    escaped = (batch.actions == "act") & (batch.labels == "good") & (rows["label"] == "defect")
    result = edgefuse.evaluate(fitted, tmp_path / "audit.db")
    assert escaped.sum() > 40 and result.of_interest.escapes_per_1000 == 0  # none was drawn
    assert result.of_interest.intervals["escapes_per_1000"][1] > 1000 * escaped.mean()
    (promise,) = result.actions.promises
    assert promise.interval[1] > 1 / 3 and promise.verdict == "too few rows to tell"
    assert level(result) != "good"
    assert bool(result.unchecked_actions) == (spot_check is None)
    assert "too few rows" in " ".join(result.verdict) and "perhaps up to" in " ".join(
        result.verdict
    )


def test_a_small_site_that_is_nearly_always_wrong_leads(artifact):
    rows = problem(6000, seed=1)[1] | {"site": np.repeat(["a", "b"], [5940, 60])}
    assert level(edgefuse.evaluate(artifact, rows, watch=False)) == "good"
    rows["label"][5940:] = (rows["label"][5940:] + 1) % 4
    result = edgefuse.evaluate(artifact, rows, watch=False)
    assert level(result) == "bad" and "far worse at 'b'" in result.verdict[0]
    assert "Worst site: b" in [card.label for card in result.cards()]


def test_many_healthy_sites_raise_no_alarm(artifact):
    rows = problem(3000, seed=1)[1] | {"site": np.arange(3000) % 60}
    assert level(edgefuse.evaluate(artifact, rows, watch=False)) == "good"


@pytest.mark.parametrize("has_times", [False, True])
def test_a_broken_sensor_leads_and_is_not_advised_away(artifact, has_times):
    rows = problem(600, seed=1)[1] | ({"time": np.arange(600.0)} if has_times else {})
    result = edgefuse.evaluate(artifact, rows | {"s0": rows["s0"][np.zeros(600, int)]})
    assert level(result) == "bad" and "sensor looks broken" in result.verdict[0]
    assert result.lift["s0"].verdict == "cannot be judged" and not result.spare_sensors


def test_an_absent_sensor_cannot_be_judged(artifact):
    rows = problem(600, seed=1)[1]
    del rows["s1"]
    result = edgefuse.evaluate(artifact, rows)
    assert result.lift["s1"].verdict == "cannot be judged" and not result.spare_sensors
    assert level(result) == "unsure" and "'s1' cannot be judged" in result.verdict[0]


def test_a_quarter_of_rows_abstaining_leads(artifact):
    rows = problem(800, seed=1)[1]
    for name in ("s0", "s1", "s2"):
        rows[name][::4] = np.nan
    result = edgefuse.evaluate(artifact, rows)
    assert level(result) == "bad" and "abstains on 25.0%" in result.verdict[0]


@pytest.mark.parametrize(
    ("n_cases", "n_missed", "verdict", "colour", "first"),
    [
        (400, 0, "met", "good", "Confidence holds, and every limit is met"),
        (30, 0, "too few rows to tell", "unsure", "There are too few rows to tell"),
        (43, 4, "too few rows to tell", "unsure", "A limit is exceeded, on too few rows"),
        (400, 40, "not met", "bad", "A limit is exceeded:"),
    ],
)
def test_a_limit_is_met_only_if_the_rows_show_it(n_cases, n_missed, verdict, colour, first):
    config = {key: LINE[key] for key in ("classes", "signals")}
    config["decision"] = {"max_miss": {"defect": 0.05}}
    fitted = edgefuse.fit(config, line_rows(1500, 0.2, 0, (5, 5)))
    parts = line_rows(n_cases, 1, 1, (6, 6)), line_rows(4000, 0, 2, (5, 5))
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    for name in LINE["signals"]:
        rows[name][:n_missed] = rows[name][-1 : -1 - n_missed : -1]
    result = edgefuse.evaluate(fitted, rows, watch=False)
    (promise,) = result.actions.promises
    assert (promise.verdict, promise.observed) == (verdict, approx(n_missed / n_cases))
    assert result.cards()[0].value == verdict.capitalize()
    assert (level(result), result.verdict[0][: len(first)]) == (colour, first)


def test_several_labels_lead_with_whole_rows_and_misses():
    fitted, rows = edgefuse.fit(FINDINGS, finding_rows(500, 0)), finding_rows(400, 1)
    result, batch = edgefuse.evaluate(fitted, rows), edgefuse.load(fitted).decide_batch(rows)
    truth, asked = rows["label"] == 1, (batch.actions != "act").mean()
    missed = (batch.acted & ~batch.label_matrix)[truth].mean()
    assert asked > 1.5 * (1 - result.actions.shares["act"])
    for share in (asked, missed, 1 - batch.label_matrix[truth].mean()):
        assert f"{share:.1%}" in result.verdict[0]
    wrong = (batch.acted & (batch.label_matrix != truth)).any(axis=1)
    assert result.outcome.wrong_rows == approx(wrong.mean())


def test_a_sensor_is_spare_only_if_every_signal_on_it_is(tmp_path):
    def rows(seed):
        data = problem(1500, seed=seed)[1]
        noise = np.random.default_rng(seed).normal(size=(1500, 4))
        return {"x": data["s0"].astype(np.float32), "noise": noise, "label": data["label"]}

    path = str(onnx_dense(tmp_path / "m.onnx", np.eye(4, dtype=np.float32)))
    twin = {"kind": "logits", "model": path, "reads": "x"}
    config = {"classes": list("abcd"), "signals": {"one": twin, "two": twin, "noise": "logits"}}
    result = edgefuse.evaluate(edgefuse.fit(config, rows(0)), rows(1))
    (cut,) = [result.lift[n] for n in ("one", "two") if result.lift[n].verdict == "cut"]
    assert "still need 'x'" in cut.reason and result.spare_sensors == ["noise"]
    assert result.verdict[-1] == "As long as the other sensors work, 'noise' could be cut."


def test_a_dent_rejected_as_a_scratch_is_no_escape():
    config, fit_rows = problem(1500, n_classes=3)
    config |= {"classes": ["good", "dent", "scratch"], "decision": {"max_miss": {"dent": 0.05}}}
    fitted, rows = edgefuse.fit(config, fit_rows), problem(900, n_classes=3, seed=1)[1]
    rows["label"][np.flatnonzero(rows["label"] == 2)[::2]] = 1  # dents that look like scratches
    batch = edgefuse.load(fitted).decide_batch(rows)
    acted, is_dent = batch.actions == "act", rows["label"] == 1
    passed = (acted & (batch.labels == "good"))[is_dent].mean()
    assert (acted & (batch.labels == "scratch"))[is_dent].mean() > 0.1
    for named in (None, "dent"):
        result = edgefuse.evaluate(fitted, rows, positive=named)
        found = result.detection["dent"]
        shown = 1 - found.caught, result.classes["dent"].missed_by_acting
        assert (*shown, result.actions.promises[0].observed) == approx([passed] * 3)
        assert found.escapes_per_1000 == approx(1000 * passed * is_dent.mean())
    assert result.outcome.escaped == approx(passed)


@pytest.mark.parametrize(
    ("config", "make", "name"),
    [
        (LINE, lambda n, seed: line_rows(n, 0.3, seed, (2, 1)), "defect"),
        (FINDINGS, finding_rows, "mass"),
    ],
)
def test_sensitivity_and_cut_offs_are_those_of_the_limit(config, make, name):
    fitted = edgefuse.fit(config | {"decision": {"max_miss": {name: 0.05}}}, make(1500, 0))
    fitted = replace(fitted, health=None)  # the rule alone, with no check on conflict
    rows, k = make(3000, 1), config["classes"].index(name)
    result, batch = edgefuse.evaluate(fitted, rows), edgefuse.load(fitted).decide_batch(rows)
    chance, acted, flagged = (
        x[:, k] for x in (batch.probabilities, batch.acted, batch.label_matrix)
    )
    is_case = rows["label"][:, k] == 1 if config is FINDINGS else rows["label"] == name
    cleared_up_to, flagged_from = result.cut_offs[name]
    assert cleared_up_to == approx(chance[acted & ~flagged].max(), rel=0.05)
    assert flagged_from <= chance[acted & flagged].min() + 0.001
    assert not (~acted & ((chance < cleared_up_to) | (chance > flagged_from))).any()
    shown = table(result, "What becomes of the positives")[name]
    assert shown["Sensitivity"].startswith(f"{1 - (acted & ~flagged)[is_case].mean():.1%}")
    assert flagged[is_case].mean() < 0.9 and shown["Cleared up to"].endswith("%")


def test_the_title_and_the_json_from_the_command_line(artifact, tmp_path):
    np.savez(tmp_path / "rows.npz", **problem(60, seed=1)[1])
    given = artifact.save(tmp_path / "a.efz"), tmp_path / "rows.npz", "--json"
    printed = cli("evaluate", *given, "--report", tmp_path / "r.html", "--title", "Line <3>").stdout
    found = json.loads(printed)
    assert found["trustworthy"] is False and "too few rows" in found["verdict"][0]
    assert isinstance(found["sensors"]["s0"]["frozen"]["acted_wrongly"], float)
    assert "<h1>Line &lt;3&gt;</h1>" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("name", ["birds", "chest", "objects"])
def test_the_verdict_agrees_with_the_tables_on_public_problems(shared_data, name):
    folder = shared_data / "problems" / name
    fitted = edgefuse.fit(folder / "fusion.yaml", folder / "fit.npz")
    result = edgefuse.evaluate(fitted, folder / "test.npz")
    working = table(result, "When a sensor is absent, or breaks")["all work"]
    for heading in ("Need a person", "Positives missed" if name != "birds" else "Decided wrongly"):
        assert working[heading].partition(" ")[0] in result.verdict[0]
        assert working[heading] in [card.value for card in result.cards()]
    assert level(result) == "good" and len(table(result, "By class")) == len(result.classes)


def test_faults_run_no_model_twice_on_one_input_and_equal_real_ones(tmp_path, monkeypatch):
    config, rows = problem(400, n_signals=2)
    alone = str(onnx_dense(tmp_path / "alone.onnx", np.eye(4, dtype=np.float32)))
    add = [("Add", ["a", "b"], ["y"])]
    both = onnx_graph(tmp_path / "both.onnx", add, {"a": ["n", 4], "b": ["n", 4]}, {"y": ["n", 4]})
    for spec in config["signals"].values():
        spec["model"] = alone
    config["signals"]["both"] = {"kind": "logits", "model": str(both)}
    config["signals"]["both"]["reads"] = {"a": "s0", "b": "s1"}
    fitted = edgefuse.fit(config, rows)
    rows = problem(200, n_signals=2, seed=1)[1] | {"time": np.arange(200.0)}
    zeroed = edgefuse.load(fitted).decide_batch(rows | {"s0": 0 * rows["s0"]})

    n_runs, run_batch = Counter(), Model.run_batch

    def counted(model, columns, picked, *rest):
        n_runs[len(model.preparers)] += len(picked)
        return run_batch(model, columns, picked, *rest)

    monkeypatch.setattr(Model, "run_batch", counted)
    found = edgefuse.evaluate(fitted, rows).sensors["s0"]["zero"]
    assert found.acted == approx(np.mean(zeroed.actions == "act"))
    assert n_runs[2] == 200 * (1 + 2 * 11)  # each pair of readings is new
    assert n_runs[1] < 200 * 2 * 4  # as given, beside the other's faults, shuffled, and times ten


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.float16])
def test_a_reading_times_ten_saturates_and_never_wraps(dtype):
    is_float = dtype == np.float16
    limits = np.finfo(np.float32) if is_float else np.iinfo(dtype)
    column = np.arange(-32768, 32768).astype(dtype)
    assert (_times_ten(column) == (10 * column.astype(float)).clip(limits.min, limits.max)).all()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"threshold": 0.8}, (0.2, 0.8)),
        ({"costs": {"mistakes": {"defect": {"good": 19}}}}, (0.05, 0.05)),
        ({"costs": {"ask": 0.3, "mistakes": {"defect": {"good": 20}}}}, (0.015, 0.7)),
    ],
)
def test_the_cut_offs_are_exact(rule, expected):
    fitted = edgefuse.fit(LINE | {"prior": None, "decision": rule}, line_rows(600, 0.3, 0))
    assert edgefuse.evaluate(fitted, line_rows(100, 0.3, 1)).cut_offs["defect"] == approx(expected)


def test_a_title_needs_a_report_and_the_demo_s_report_spares_a_log(artifact, tmp_path):
    assert "--report" in cli("evaluate", "a.efz", "rows.npz", "--title", "Line", status=2).stderr
    live(artifact, tmp_path / "audit.db", problem(20)[1])
    assert "is an audit log" in cli("demo", "--report", tmp_path / "audit.db", status=2).stderr
