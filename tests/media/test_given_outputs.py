"""`SIGNAL.output` stands for a model's run, in every interface, with or without the models."""

import json

import numpy as np
import pandas as pd
import pytest

import edgefuse
from edgefuse.runtime.latest import Latest
from tests.helpers import cli, one_signal, runtime_of
from tests.media.makers import counted, loudness, refused, with_properties
from tests.model_makers import onnx_dense

LABELS = ["fox", "tabby", "dog", "lion"]
WEIGHTS = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


@pytest.fixture(params=[{}, {"early_exit": 0.05}], ids=["whole", "early exit"])
def case(tmp_path, request):
    """Return a config, rows of readings, and the same rows with outputs in their place."""
    rng, model = np.random.default_rng(1), onnx_dense(tmp_path / "m.onnx", WEIGHTS)
    x = rng.normal(size=(200, 5)).astype(np.float32)
    labels = np.array([0, 1, 2, 1])[(x @ WEIGHTS + rng.normal(size=(200, 4))).argmax(axis=1)]
    net = {"kind": "logits", "model": with_properties(model, names=LABELS), "reads": "x"}
    signals = {"net": net | {"map": {"cat": ["tabby", "lion"]}, "range": [-5, 5]}, "hint": "logits"}
    config = {"classes": ["fox", "cat", "dog"], "signals": signals, "fusion": request.param}
    rest = {"hint": 3 * np.eye(3)[labels] + rng.normal(size=(200, 3)), "label": labels}
    return config, {"x": x, **rest}, {"net.output": x @ WEIGHTS, **rest}


def row(data, i):
    return {name: column[i] for name, column in data.items() if name != "label"}


@pytest.mark.parametrize("models", [True, False])
def test_an_output_decides_as_its_reading_does(case, tmp_path, models):
    config, raw, given = case
    path = edgefuse.fit(config, raw).save(tmp_path / "a.efz")
    expected = edgefuse.load(path).decide_batch(raw)
    if not models:
        config["signals"]["net"]["model"].unlink()
    runtime = edgefuse.load(path, models=models, watch=False)
    runs, named = counted(runtime), pd.DataFrame(given["net.output"], columns=LABELS)
    table = pd.concat([named.add_prefix("net.output.").iloc[:, ::-1]], axis=1)
    table.join(pd.DataFrame(given["hint"]).add_prefix("hint.")).to_csv(tmp_path / "rows.csv")
    for rows in (given, given | raw, tmp_path / "rows.csv"):
        batch = runtime.decide_batch(rows)
        np.testing.assert_allclose(batch.probabilities, expected.probabilities, atol=1e-5)
    for i in range(10):
        for name, reading in row(given, i).items():
            runtime.update(name, reading)
        by_name = row(given, i) | {"net.output": named.iloc[i].to_dict()}
        for decision in map(runtime.decide, (row(given, i), by_name, None)):
            np.testing.assert_allclose(decision.probabilities, expected.probabilities[i], atol=1e-5)
    assert not runs
    with refused("ReadingError", "expected 4 numbers, one for each of its labels"):
        runtime.decide({"net.output": [1, 2]})


def test_rows_may_mix_the_two_and_be_fitted_on(case):
    config, raw, given = case
    runtime = runtime_of(config, raw, watch=False)
    mixed = {name: column.copy() for name, column in (raw | given).items()}
    mixed["x"][::2], mixed["net.output"][1::2] = np.nan, np.nan
    expected = runtime.decide_batch(raw).probabilities
    np.testing.assert_allclose(runtime.decide_batch(mixed).probabilities, expected, atol=1e-5)
    for i in (0, 1):
        np.testing.assert_allclose(runtime.decide(row(mixed, i)).probabilities, expected[i], 1e-3)
    named = [dict(sorted(zip(LABELS, x, strict=True))) for x in given["net.output"].tolist()]
    for rows in (mixed, given | {"net.output": named}):
        refitted = runtime_of(config, rows).decide_batch(raw).probabilities
        np.testing.assert_allclose(refitted, expected, atol=1e-2)


def test_without_models_a_reading_is_refused_and_the_command_takes_outputs(tmp_path):
    config = one_signal("logits", "abcd", model=onnx_dense(tmp_path / "m.onnx", WEIGHTS))
    runtime = edgefuse.load(path := edgefuse.fit(config).save(tmp_path / "a.efz"), models=False)
    x = np.ones((2, 5))
    calls = (
        (runtime.decide, {"x": x[0]}),
        (runtime.decide_batch, {"x": x}),
        (runtime.update, "x", x),
    )
    for call, *arguments in calls:
        with refused("ReadingError", "not loaded, so nothing takes 'x'. Give x.output"):
            call(*arguments)
    (tmp_path / "m.onnx").unlink()
    done = cli("run", path, "--no-models", stdin='{"x.output": [0, 0, 9, 0]}\n')
    assert json.loads(done.stdout)["label"] == "c"


def test_a_stream_runs_the_model_again_once_the_output_is_old(tmp_path):
    config = one_signal("logits", model=onnx_dense(tmp_path / "m.onnx", np.eye(2)), max_age_s=5)
    runtime, now = runtime_of(config), [0.0]
    latest = Latest(runtime.artifact.config, runtime.signals, lambda: now[0])
    latest.update("x.output", [9, 0])
    for now[0], label in ((1, "a"), (6, "b")):
        latest.update("x", [0, 9])
        assert runtime.decide_latest(latest).label == label


def test_the_windows_of_a_sound_are_pooled(tmp_path):
    keys = {"model": loudness(tmp_path / "m.onnx"), "input": {"sample_rate_hz": 16000}}
    runtime, windows = runtime_of(one_signal("logits", **keys), models=False), [[1, 0], [3, 1]]
    assert runtime.decide({"x.output": windows}).outputs["x"].tolist() == [2, 0.5]
    assert runtime.decide_batch({"x.output": [windows]}).outputs.values[0].tolist() == [[2, 0.5]]
