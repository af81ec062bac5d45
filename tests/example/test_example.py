"""The built-in example against its model card, run directly in the inference libraries."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import edgefuse
from edgefuse.config.loading import load_config

EXAMPLE = Path(edgefuse.__file__).parent / "example"
CARD = Path(__file__).parents[2] / "models" / "README.md"
CONFIG, _ = load_config(EXAMPLE / "fusion.yaml")
PARTS = ("fit", "test")


def card_row(first_cell):
    lines = CARD.read_text(encoding="utf-8").splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {first_cell} |"))
    return [cell.strip() for cell in row.strip("|").split("|")]


def card_people(part):
    return {int(person) for person in card_row(part)[1].split(",")}


def read_part(part):
    with np.load(EXAMPLE / f"{part}.npz") as columns:
        return dict(columns)


def run_onnx(path, readings):
    session = pytest.importorskip("onnxruntime").InferenceSession(str(path))
    return session.run(None, readings)[0]


def run_tflite(path, readings):
    try:
        from ai_edge_litert import interpreter
    except ImportError:
        interpreter = pytest.importorskip("tflite_runtime.interpreter")
    model = interpreter.Interpreter(str(path))
    model.allocate_tensors()
    (source,), (sink,) = model.get_input_details(), model.get_output_details()
    assert source["dtype"] == sink["dtype"] == np.int8
    scale, zero = source["quantization"]
    outputs = []
    for window in np.clip(np.rint(readings[source["name"]] / scale) + zero, -128, 127):
        model.set_tensor(source["index"], window[None].astype(np.int8))
        model.invoke()
        outputs.append(model.get_tensor(sink["index"])[0])
    scale, zero = sink["quantization"]
    return (np.array(outputs, np.float32) - zero) * scale


def test_it_stays_under_three_megabytes():
    assert sum(path.stat().st_size for path in EXAMPLE.iterdir()) < 3_000_000


def test_no_person_is_in_two_parts():
    fit, test = (set(read_part(part)["group"].tolist()) for part in PARTS)
    assert (fit, test) == (card_people("`fit.npz`"), card_people("`test.npz`"))
    assert sorted([*card_people("Training"), *fit, *test]) == list(range(1, 11))


@pytest.mark.parametrize("part", PARTS)
def test_each_person_does_every_exercise_in_windows_that_do_not_overlap(part):
    data = read_part(part)
    for reading in CONFIG.readings:
        assert data[reading].shape == (len(data["label"]), 128, 3)
        assert np.isfinite(data[reading]).all()
    for person in np.unique(data["group"]):
        own = data["group"] == person
        assert set(data["label"][own]) == set(CONFIG.classes)
        assert np.diff(data["time"][own]).min() == pytest.approx(128 / 50)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("name", CONFIG.signals)
def test_each_model_matches_the_card(name, part):
    signal, data = CONFIG.signals[name], read_part(part)
    path = EXAMPLE / signal.model
    reads = signal.reads if isinstance(signal.reads, dict) else {signal.reads: signal.reads}
    run = run_onnx if path.suffix == ".onnx" else run_tflite
    outputs = run(path, {key: data[reading].astype(np.float32) for key, reading in reads.items()})

    sums_to_one = np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    assert signal.kind == ("probabilities" if sums_to_one else "logits")
    *_, size_kb, on_fit, on_test = card_row(f"`{path.name}`")
    assert round(path.stat().st_size / 1000) == int(size_kb)
    percent = 100 * np.mean(np.array(CONFIG.classes)[outputs.argmax(axis=1)] == data["label"])
    # int8 kernels round differently between runtimes, which moves a few windows.
    assert percent == pytest.approx(float({"fit": on_fit, "test": on_test}[part][:-1]), abs=1)


@pytest.mark.parametrize("file", ["accel_stats.onnx", "both_net.onnx"])
def test_onnx_files_suit_older_runtimes(file):
    model = onnx.load(EXAMPLE / file)
    assert model.ir_version <= 10
    assert all(opset.version <= 17 for opset in model.opset_import)
