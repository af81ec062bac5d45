"""The exported graph, run in ONNX Runtime alone, decides as the runtime does."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml

import edgefuse
from edgefuse.exporting.recording import ACTIONS
from tests.helpers import cli, need, one_signal, problem, program, softmax
from tests.model_makers import onnx_dense
from tests.runtime.test_one_path import drawn_problem

DEPLOY = Path(__file__).parents[2] / "deploy"


def graph_input(description, column):
    """Return a signal's readings as a caller with only the graph's metadata would give them."""
    if "values" not in description:
        with np.errstate(over="ignore"):
            return np.asarray(column, np.float32).reshape(len(column), -1)
    index = {value: i for i, value in enumerate(description["values"])}
    keys = [f"{float(x or 'nan'):g}" for x in column.astype(str)]  # all of them are numbers
    return np.float32([[index.get(key, np.nan)] for key in keys])


def assert_agrees(artifact, columns, tmp_path, **scope):
    """`columns` holds each signal's output by its name, and any qualities and checks."""
    written = edgefuse.export(artifact, tmp_path / "fusion.onnx", **scope)
    onnx.checker.check_model(written.graph, full_check=True)
    assert {node.domain for node in onnx.load(written.graph).graph.node} == {""}
    session = onnxruntime.InferenceSession(written.graph)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list(artifact.config.classes)
    signals = json.loads(metadata["signals"])
    # Android and the web can feed only what `get_inputs` lists.
    spec = artifact.calibration(**scope)[1].spec
    required = [*spec.checks, *["spot_check.draw"] * bool(spec.spot_check)]
    assert [port.name for port in session.get_inputs()] == [*signals, *required]
    origin = ("artifact", "site", "task")
    names = {key: text if key in origin else json.loads(text) for key, text in metadata.items()}
    assert json.loads(written.names.read_text()) == names and names["required"] == required
    assert json.loads(written.examples.read_text())[0]["inputs"].keys() == {*signals, *required}
    feed = {name: np.full((1, 1), np.nan, np.float32) for name in required}
    feed |= {name: graph_input(signals.get(name, {}), x) for name, x in columns.items()}
    probabilities, label, action = session.run(None, feed)

    runtime = edgefuse.load(artifact, models=False, watch=False, early_exit=False, **scope)
    run_elsewhere = {name for name, spec in artifact.config.signals.items() if spec.model}
    batch = runtime.decide_batch(
        {f"{name}.output" if name in run_elsewhere else name: x for name, x in columns.items()}
    )
    np.testing.assert_allclose(probabilities, batch.probabilities, atol=1e-4)
    names = np.array([action for action, _ in batch.verdict_names])
    verdicts = batch.class_verdicts if batch.multi_label else batch.verdicts
    assert (np.array(ACTIONS)[action] == names[verdicts]).all()
    assert (label == (batch.label_matrix if batch.multi_label else batch.label_indexes)).all()
    return batch


def with_gaps(data, seed=0):
    rng, columns = np.random.default_rng(seed), {}
    for name in data.keys() - {"label", "time", "site"}:
        columns[name] = data[name].astype(np.float32)
        columns[name][rng.random(len(data[name])) < 0.3] = np.nan
    return columns


@pytest.mark.parametrize("seed", range(16))
def test_drawn_configs_with_extreme_readings(seed, tmp_path):
    config, data, columns = drawn_problem(seed, tmp_path)
    config["fusion"]["early_exit"] = None
    for name, signal in config["signals"].items():
        columns[name] = columns[signal.get("reads", name)]
        if signal.get("period"):  # float32 could not say where on the cycle these lie
            columns[name][np.abs(columns[name]) > 1e7] = np.inf
        if "reads" in signal:
            data[name] = data[signal.pop("reads")]
    columns["closed"] = np.resize([1, 1, 1, 0, np.nan], len(columns.pop("task")))
    batch = assert_agrees(edgefuse.fit(config, data), columns, tmp_path, task="unlock")
    assert len(set(batch.reasons)) > 2


@pytest.mark.parametrize("n_classes", [2, 60])
@pytest.mark.parametrize("calibrator", ["none", "temperature", "platt", "isotonic", "matrix"])
def test_each_calibrator(calibrator, n_classes, tmp_path):
    config, data = problem(300, 2, n_classes, strength=4)
    config["signals"]["s1"]["kind"], data["s1"] = "probabilities", softmax(data["s1"] / 3)
    for signal in config["signals"].values():
        signal["calibrator"] = calibrator
    assert_agrees(edgefuse.fit(config, data), with_gaps(data), tmp_path)


def test_an_output_far_outside_the_fitted_range_cannot_act(tmp_path):
    config, data = problem(400, 3, 3, strength=3)
    rows = {"s0": [[0, 6, 0]] * 2, "s1": [[0, 9, 0]] * 2, "s2": [[0, 9, 0], [5000, 0, 0]]}
    batch = assert_agrees(
        edgefuse.fit(config, data), {n: np.float32(x) for n, x in rows.items()}, tmp_path
    )
    assert list(batch.actions) == ["act", "ask"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_mapped_labels_values_and_categories(multi_label, tmp_path):
    rng = np.random.default_rng(0)
    truth = rng.random((500, 3)) < 0.3 if multi_label else np.eye(3)[rng.integers(3, size=500)]
    logits = 3 * truth[:, [0, 1, 1, 1, 2, 0]] + rng.normal(-2, 1, (500, 6))
    own = {"labels": ["a", "cat", "dog", "fox", "c", "car"], "map": {"b": ["cat", "dog", "fox"]}}
    signals = {
        "net": {"kind": "logits", "model": onnx_dense(tmp_path / "m.onnx", np.eye(6)), **own},
        "shares": {"kind": "probabilities", **own},
        "some": {"kind": "scores", "classes": ["c", "a"]},
        "weight": {"kind": "value"},
        "room": {"kind": "category"},
    }
    data = {
        "net": logits,
        "shares": softmax(logits + rng.normal(0, 1, (500, 6))),
        "some": truth[:, [2, 0]] + rng.normal(0, 1, (500, 2)),
        "weight": truth @ [1, 5, 9] + rng.normal(0, 2, 500),
        "room": (truth[:, 1] + rng.integers(3, size=500)).astype(int),
        "label": truth.astype(float) if multi_label else truth.argmax(axis=1),
    }
    config = {"classes": list("abc"), "multi_label": multi_label, "signals": signals}
    config["decision"] = {"threshold": 0.8, "block_below": 0.55}
    columns = with_gaps(data)
    columns["some"][::9] *= 1000
    batch = assert_agrees(edgefuse.fit(config, data), columns, tmp_path)
    assert {"act", "ask", "block"} <= set(batch.actions)


def test_a_gallery_of_uneven_classes_and_strangers(tmp_path):
    rng = np.random.default_rng(0)
    faces, enrolled, labels = (
        rng.normal(size=(3, 16)),
        [0, 1, 0, 0, 0, 0],
        rng.integers(3, size=400),
    )
    np.savez(tmp_path / "g.npz", face=faces[enrolled] + rng.normal(0, 0.3, (6, 16)), label=enrolled)
    signals = {
        "face": {"kind": "embedding", "gallery": tmp_path / "g.npz"},
        "door": {"kind": "category"},
    }
    config = {"classes": ["a", "b", "stranger"], "unknown": "stranger", "signals": signals}
    data = {"face": faces[labels] + rng.normal(0, 0.8, (400, 16)), "door": labels, "label": labels}
    batch = assert_agrees(edgefuse.fit(config, data), with_gaps(data), tmp_path)
    assert "no present signal can recognise an identity" in batch.reasons


def test_a_sites_correction_and_a_tasks_rule(tmp_path):
    config, data = problem(1200, 2, 3)
    config["decision"] = {"spot_check": 1e-9, "tasks": {"open": {"checks": ["shut"]}}}
    general = edgefuse.fit(config, data)
    shifted = data | {name: data[name] + [6, 0, 0] for name in config["signals"]}
    artifact = edgefuse.recalibrate(general, shifted, site="north").artifact
    assert artifact.corrections
    # A check that is NaN blocks, and a spot check goes by its random number.
    batch = assert_agrees(artifact, with_gaps(shifted), tmp_path, site="north", task="open")
    assert set(batch.actions) == {"block"}
    session = onnxruntime.InferenceSession(tmp_path / "fusion.onnx")
    feed = dict.fromkeys(config["signals"], np.float32([[6, 12, 0]])) | {
        "shut": np.ones((1, 1), "f")
    }
    for draw, action in ((0.5, "act"), (0, "ask")):
        feed["spot_check.draw"] = np.float32([[draw]])
        assert ACTIONS[session.run(["action"], feed)[0].item()] == action
    for scope in ({"site": "nroth"}, {"task": "unlock"}):
        with pytest.raises(edgefuse.ConfigError, match="Valid choices"):
            edgefuse.export(artifact, tmp_path / "other.onnx", **scope)


@pytest.mark.parametrize("part", ["history", "early exit"])
def test_what_it_cannot_hold_is_refused_only_under_a_limit(part, tmp_path):
    config, data = problem(600, 2, 3, strength=4)
    if part == "history":
        config["signals"]["past"], data["time"] = {"kind": "history"}, np.arange(600.0)
    else:
        config["fusion"], config["signals"]["s1"]["cost"] = {"early_exit": 0.05}, {"ms": 50}
    artifact = edgefuse.fit(config, data)
    assert_agrees(artifact, with_gaps(data), tmp_path)
    assert part in " ".join(edgefuse.export(artifact, tmp_path / "a.onnx").notes)
    promising = edgefuse.fit(config | {"decision": {"max_error": 0.1}}, data)
    with pytest.raises(edgefuse.ArtifactError, match=f"{part}.*max_error"):
        edgefuse.export(promising, tmp_path / "b.onnx")
    assert not list(tmp_path.glob("b.*"))


def test_the_command_never_writes_over_a_model(tmp_path):
    model = onnx_dense(tmp_path / "m.onnx", np.eye(2))
    path, before = (
        edgefuse.fit(one_signal("logits", model=model)).save(tmp_path / "a.efz"),
        Path(model).read_bytes(),
    )
    assert "artifact's models" in cli("export", path, "-o", model, status=2).stderr
    assert Path(model).read_bytes() == before
    assert "-o fusion.onnx" in cli("export", path, status=2).stderr
    assert "fault detection over time" in cli("export", path, "-o", tmp_path / "a.onnx").stdout


def test_the_command_writes_no_format_under_the_name_of_another(tmp_path):
    artifact, log = edgefuse.fit(one_signal("logits")).save(tmp_path / "a.efz"), tmp_path / "a.db"
    with edgefuse.load(artifact, log=log) as runtime:
        runtime.decide({})
    for name in ("old.efz", "model"):
        (tmp_path / name).write_bytes(artifact.read_bytes())
    before = {path: path.read_bytes() for path in tmp_path.glob("[om]*")}
    for source, remedy in ((artifact, ".onnx"), (log, ".csv")):
        for name in ("old.efz", "model", "new.tflite"):
            assert remedy in cli("export", source, "-o", tmp_path / name, status=2).stderr
    with pytest.raises(edgefuse.ConfigError, match=r"\.onnx"):
        edgefuse.export(artifact, tmp_path / "new.csv")
    assert before == {path: path.read_bytes() for path in tmp_path.glob("[omn]*")}
    for _ in range(2):  # an earlier export may be replaced, whatever its name
        assert "1 decision " in cli("export", log, "-o", tmp_path / "audit.txt").stdout


@pytest.mark.parametrize("name", ["digits", "scenes", "ensemble", "birds", "office", "phone"])
def test_the_public_problems_with_dropouts(name, shared_data, tmp_path):
    folder = shared_data / "problems" / name
    config = yaml.safe_load((folder / "fusion.yaml").read_text())
    dropped = np.load(folder / "dropped.npz")
    columns = {name: dropped[name] for name in config["signals"]}
    assert_agrees(edgefuse.fit(config, folder / "fit.npz"), columns, tmp_path)


def test_the_c_caller_gives_the_examples_answers(tmp_path):
    prefix = Path(os.environ.get("EDGEFUSE_TEST_ORT", "absent"))
    need(prefix.is_dir(), "EDGEFUSE_TEST_ORT, a prefix with ONNX Runtime's C library")
    headers = next(prefix.glob("include/**/onnxruntime_c_api.h")).parent
    flags = f"-I{headers}", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"
    caller = tmp_path / "decide"
    subprocess.run([program("cc"), DEPLOY / "export/decide.c", *flags, "-o", caller], check=True)
    config, data = problem(400, 2, 3, strength=3)
    config["signals"]["room"], data["room"] = {"kind": "category"}, data["label"] % 2
    config["decision"] = {"checks": ["shut"]}
    written = edgefuse.export(edgefuse.fit(config, data), tmp_path / "a.onnx")
    examples = json.loads(written.examples.read_text())
    assert {example["action"] for example in examples} == {0, 1, 2, 3}
    for example in examples:
        rows = {
            n: ",".join(map(str, x)).replace("None", "nan") for n, x in example["inputs"].items()
        }
        printed = subprocess.check_output([caller, written.graph, *map("=".join, rows.items())])
        for name, *values in map(str.split, printed.decode().splitlines()):
            assert list(map(float, values)) == pytest.approx(np.ravel(example[name]), abs=1e-4)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_tied_costs_go_to_the_likeliest_as_in_the_runtime(scale, tmp_path):
    config, rows = problem(600)
    mistakes = {"c0": dict.fromkeys(["c1", "c2", "c3"], scale)}
    mistakes |= {name: {"c0": 40 * scale} for name in ("c1", "c2", "c3")}
    config["decision"] = {"costs": {"mistakes": mistakes, "other": 0}}
    batch = assert_agrees(edgefuse.fit(config, rows), with_gaps(rows), tmp_path)
    is_reject = batch.label_indexes > 0
    likeliest = batch.probabilities[:, 1:].argmax(axis=1) + 1
    assert is_reject.any() and (batch.label_indexes == likeliest)[is_reject].all()
