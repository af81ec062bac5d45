"""What a clinic or a plant asks of an evaluation."""

import json

import numpy as np
import pytest
import sklearn.metrics
from PIL import Image
from pytest import approx
from scipy.stats import binomtest

import edgefuse
from tests.evaluation.helpers import FINDINGS, LINE, finding_rows, line_rows
from tests.field.helpers import everyone, live
from tests.helpers import problem
from tests.media.makers import BLUE, GREEN, RED, frame_with, mean_colour, quadrant_detector
from tests.model_makers import onnx_dense


@pytest.fixture(scope="module")
def line():
    return edgefuse.fit(LINE, line_rows(1500, 0.3, 0))


def assert_as_scikit_learn(found, truth, chance, flagged, weights=None):
    given = {"sample_weight": weights}
    wanted = {
        "auroc": sklearn.metrics.roc_auc_score(truth, chance, **given),
        "average_precision": sklearn.metrics.average_precision_score(truth, chance, **given),
        "sensitivity": sklearn.metrics.recall_score(truth, flagged, **given),
        "specificity": sklearn.metrics.recall_score(~truth, ~flagged, **given),
        "ppv": sklearn.metrics.precision_score(truth, flagged, **given),
        "npv": sklearn.metrics.precision_score(~truth, ~flagged, **given),
    }
    assert {name: getattr(found, name) for name in wanted} == approx(wanted, rel=1e-5)
    assert all(
        low <= wanted[n] + 1e-6 and wanted[n] <= high + 1e-6
        for n in wanted
        for low, high in [found.intervals[n]]
    )
    assert found.n_false_positive == (flagged & ~truth).sum()


def test_a_named_class_overall_and_by_site():
    artifact, rows = edgefuse.fit(*problem(600)), problem(400, seed=1)[1]
    rows["site"] = np.array(["a", "b"] * 200)
    result = edgefuse.evaluate(artifact, rows, positive="c2")
    batch = edgefuse.load(artifact).decide_batch(rows)
    columns = np.array([rows["label"] == 2, batch.label_indexes == 2]), batch.probabilities[:, 2]
    for found, own in (
        (result.of_interest, slice(None)),
        (result.sites["b"].of_interest, slice(1, None, 2)),
    ):
        assert_as_scikit_learn(found, columns[0][0, own], columns[1][own], columns[0][1, own])
    confusion = sklearn.metrics.confusion_matrix(rows["label"], batch.label_indexes)
    assert np.array(result.confusion)[:, :-1].tolist() == confusion.tolist()
    found = result.of_interest
    wilson = binomtest(found.n_true_positive, found.n_positive).proportion_ci(method="wilson")
    assert found.intervals["sensitivity"] == approx(tuple(wilson), abs=0.01)
    wrong = batch.label_indexes != rows["label"]
    acted = {f"row {i + 1}" for i in np.flatnonzero(wrong & (batch.actions == "act"))}
    assert 0 < len(acted) <= 10 and {m.row for m in result.mistakes[: len(acted)]} == acted
    with pytest.raises(edgefuse.ConfigError, match="no class 'c9'"):
        edgefuse.evaluate(artifact, rows, positive="c9")


def test_each_of_several_labels():
    artifact, rows = edgefuse.fit(FINDINGS, finding_rows(500, 0)), finding_rows(300, 1)
    rows["label"][:40, 1] = np.nan
    result, batch = edgefuse.evaluate(artifact, rows), edgefuse.load(artifact).decide_batch(rows)
    known = rows["label"] >= 0
    for k, name in enumerate(FINDINGS["classes"]):
        columns = (rows["label"] == 1, batch.probabilities, batch.label_matrix)
        assert_as_scikit_learn(result.detection[name], *(x[known[:, k], k] for x in columns))
    loss = sklearn.metrics.log_loss(rows["label"][known], batch.probabilities[known])
    assert result.fused.log_loss == approx(loss, rel=1e-4) and result.trustworthy
    assert result.actions.shares["act"] == approx(batch.acted[known].mean())
    assert [lift.verdict for lift in result.lift.values()] == ["keep", "keep"]
    json.dumps(result.to_dict(), allow_nan=False)


def test_enriched_rows_are_reweighted_to_the_declared_prior(line):
    rows, runtime = line_rows(6000, 0.3, 1), edgefuse.load(line)
    result, batch = edgefuse.evaluate(line, rows), runtime.decide_batch(rows)
    assert result.trustworthy and result.verdict[0].startswith("Confidence holds")
    is_defect, found = rows["label"] == "defect", result.of_interest
    weights = np.where(is_defect, 0.005 / is_defect.mean(), 0.995 / (1 - is_defect.mean()))
    assert_as_scikit_learn(
        found, is_defect, batch.probabilities[:, 1], batch.labels == "defect", weights
    )
    real = line_rows(300_000, 0.005, 2)
    batch, is_defect = runtime.decide_batch(real), real["label"] == "defect"
    acted, flagged = batch.actions == "act", batch.labels == "defect"
    for name, happened in (
        ("escapes_per_1000", acted & is_defect & ~flagged),
        ("false_rejects_per_1000", acted & ~is_defect & flagged),
        ("questions_per_1000", ~acted),
    ):
        low, high = found.intervals[name]
        assert low <= 1000 * happened.mean() <= high
    assert np.ptp(found.intervals["escapes_per_1000"]) < 0.1  # as the enrichment allows


def test_a_log_is_taken_as_it_comes(line, tmp_path):
    rows = line_rows(600, 0.3, 3)
    rows["label"] = (rows["label"] == "defect").astype(int)
    batch = live(line, tmp_path / "audit.db", rows, everyone)
    result = edgefuse.evaluate(line, tmp_path / "audit.db")
    assert not result.reweighted
    assert result.fused.accuracy == approx((batch.label_indexes == rows["label"]).mean())
    assert result.of_interest.prevalence == approx(rows["label"].mean())
    assert result.mistakes[0].row.endswith("UTC")


def test_the_interval_of_auroc_covers_the_truth():
    from edgefuse.evaluation.answers import Answers, Truth
    from edgefuse.evaluation.detection import detect

    rng, n_covered = np.random.default_rng(0), 0
    for _ in range(100):
        labels = (rng.random(200) < 0.15).astype(int)
        yes = 1 / (1 + np.exp(-(1.8124 * labels + rng.normal(size=200))))  # AUROC is 0.9
        truth = Truth(np.arange(200), None, labels, None, np.ones(200), None, None, 0)
        low, high = detect(Answers(truth, np.c_[1 - yes, yes], labels, labels), [1]).intervals[
            "auroc"
        ]
        n_covered += low <= 0.9 <= high
    assert 88 <= n_covered <= 99


def test_curves_on_few_rows_do_not_zigzag():
    config = LINE | {"prior": "flat"}
    artifact = edgefuse.fit(config, line_rows(300, 0.5, 0, (1, 1)))
    result = edgefuse.evaluate(artifact, line_rows(120, 0.5, 1, (1, 1)))
    curve = result.fused.curve
    assert curve[0].claimed < 0.3 and curve[-1].claimed > 0.7 and min(b.n_rows for b in curve) >= 15
    assert (np.diff([b.observed for b in curve]) >= 0).all()
    assert (np.diff([point[-1] for point in result.of_interest.curve]) <= 0).all()


def test_a_promise_broken_at_one_site_is_said_first():
    config = LINE | {"decision": {"max_miss": {"defect": 0.05}, "checks": ["lid"]}}
    artifact = edgefuse.fit(config, line_rows(1500, 0.3, 0))
    parts = line_rows(2000, 0.3, 1), line_rows(100, 0.3, 2, (1.5, 1))
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    result = edgefuse.evaluate(artifact, rows | {"site": np.repeat(["a", "b"], [2000, 100])})
    assert [p.site for p in result.actions.promises if p.broken] == ["b"]
    assert "limit is exceeded at 'b'" in result.verdict[0] and not result.trustworthy
    assert any("'lid', which is taken as passed" in line for line in result.verdict)


def test_broken_sensors_beside_absent_ones():
    artifact, rows = edgefuse.fit(*problem(1500)), problem(900, seed=1)[1]
    states = edgefuse.evaluate(artifact, rows).sensors["s0"]
    assert list(states) == ["working", "absent", "frozen", "zero", "shuffled", "x10"]
    batch = edgefuse.load(artifact).decide_batch(rows).without(["s0"])
    assert states["absent"].acted == approx((batch.actions == "act").mean(), abs=0.02)
    unwatched = edgefuse.evaluate(artifact, rows, watch=False).sensors["s0"]
    for fault in ("frozen", "shuffled"):
        assert states[fault].noticed > 0.7 and unwatched[fault].noticed < 0.05
        assert states[fault].log_loss < unwatched[fault].log_loss


def test_a_fault_reaches_a_model_as_it_would_live(tmp_path):
    path = onnx_dense(tmp_path / "m.onnx", np.eye(4, dtype=np.float32))
    config, rows = problem(600)
    config["signals"]["s0"]["model"] = str(path)
    artifact, test = edgefuse.fit(config, rows), problem(300, seed=1)[1]
    test["time"] = np.arange(300.0)
    states = edgefuse.evaluate(artifact, test).sensors["s0"]
    for fault, factor in (("zero", 0), ("x10", 10)):
        batch = edgefuse.load(artifact).decide_batch(test | {"s0": test["s0"] * factor})
        assert states[fault].acted == approx((batch.actions == "act").mean())
        assert states[fault].log_loss == approx(
            edgefuse.metrics.log_loss(batch.probabilities, test["label"])
        )


def test_what_fit_says_allows_for_the_declared_prior():
    config = LINE | {"decision": {"max_miss": {"defect": 0.1}}}
    artifact = edgefuse.fit(config, line_rows(2000, 0.4, 0, strengths=(1.5, 1.5)))
    assert all(row.ece_after < 0.04 for row in artifact.report.summary)
    batch = edgefuse.load(artifact).decide_batch(line_rows(5000, 0.005, 1, strengths=(1.5, 1.5)))
    said = float(artifact.rules[""].summary.split("acts on ")[1].split("%")[0]) / 100
    assert said == approx((batch.actions == "act").mean(), abs=0.04)


def test_rows_that_test_nothing_get_no_good_verdict(line):
    result = edgefuse.evaluate(line, line_rows(300, 0, 1))
    assert "no row of 'defect'" in result.verdict[0] and not result.trustworthy
    rows = line_rows(300, 0.3, 1)
    result = edgefuse.evaluate(line, rows | {n: rows[n] * np.nan for n in LINE["signals"]})
    assert "abstains on 100%" in result.verdict[0] and not result.trustworthy


def test_a_chain_on_a_folder_of_pictures(tmp_path):
    crop = {"model": quadrant_detector(tmp_path / "finder.onnx"), "cost": {"ms": 10}}
    signal = {"model": mean_colour(tmp_path / "colour.onnx"), "kind": "logits", "crop": crop}
    signal |= {"input": {"std": 51}, "cost": {"ms": 2}}
    for name, colour in {"red": RED, "green": GREEN, "blue": BLUE}.items():
        (folder := tmp_path / "rows" / name).mkdir(parents=True)
        for i in range(8):
            Image.fromarray(frame_with(colour, i % 4, (32, 32))).save(folder / f"{i}.png")
    config = {"classes": ["red", "green", "blue"], "signals": {"frame": signal}}
    artifact = edgefuse.fit(config, tmp_path / "rows")
    Image.fromarray(frame_with(RED, 0, (32, 32))).save(folder / "odd.png")
    result = edgefuse.evaluate(artifact, tmp_path / "rows")
    assert len(result.mistakes) == 1 and result.mistakes[0].row.count("odd.png") == 1
    assert list(result.sensors["frame"]) == ["working", "absent", "frozen", "shuffled"]
    assert (result.lift["frame"].ms, result.lift["frame"].ms_change) == approx((12, -12))
