"""Real GPU back ends, on any Vulkan driver. Mesa's lavapipe, which is software, will do."""

import json
import os
from importlib.util import find_spec

import numpy as np
import pytest

import edgefuse
from edgefuse.cli.starter import EXAMPLE
from tests.helpers import cli, need, one_signal
from tests.model_makers import onnx_dense, onnx_graph, tflite_dense, tflite_graph
from tests.models.helpers import WEIGHTS

pytestmark = pytest.mark.gpu
PROVIDERS = {"onnx": "WebGpuExecutionProvider", "tflite": "LiteRT GPU"}
either_runtime = pytest.mark.parametrize("form", PROVIDERS)


@pytest.fixture(autouse=True)
def vulkan():
    is_here = os.environ.get("VK_DRIVER_FILES") and find_spec("onnxruntime_ep_webgpu")
    need(is_here, "onnxruntime-ep-webgpu, and a Vulkan driver named in VK_DRIVER_FILES")


def whole(folder, form):
    make = onnx_dense if form == "onnx" else tflite_dense
    return make(folder / f"m.{form}", WEIGHTS), "abcd"


def split(folder, form):
    """A dense layer, then an operator that the GPU lacks."""
    if form == "onnx":
        nodes = [("MatMul", ["x", "w"], ["z"]), ("Hardmax", ["z"], ["y"])]
        return onnx_graph(
            folder / "m.onnx", nodes, {"x": [1, 8]}, {"y": [1, 4]}, {"w": WEIGHTS}
        ), "abcd"
    shapes = {"x": [1, 8], "w": WEIGHTS.T[:2], "b": np.zeros(2), "z": [1, 2], "y": [1, 2, 2]}
    tensors = {name: (shape, "float32") for name, shape in shapes.items()}
    operators = [("FULLY_CONNECTED", "xwb", "z"), ("MATRIX_DIAG", "z", "y")]
    return tflite_graph(folder / "m.tflite", tensors, operators), "abcd"


def baked(made, place):
    return edgefuse.fit(one_signal("logits", made[1], model=made[0], place=place))


@either_runtime
@pytest.mark.parametrize(("make", "n_left"), [(whole, 0), (split, 1)])
def test_it_reports_where_the_nodes_ran_and_agrees_with_the_cpu(tmp_path, form, make, n_left):
    artifact, reading = baked(make(tmp_path, form), ["gpu", "cpu"]), {"x": np.linspace(-1, 1, 8)}
    with edgefuse.load(artifact) as gpu, edgefuse.load(artifact, place="cpu") as cpu:
        placement = gpu.placements["x"]
        assert (placement.place, placement.provider) == ("gpu", PROVIDERS[form]), placement.rejected
        assert sum(placement.nodes.values()) - placement.nodes[PROVIDERS[form]] == n_left
        found, expected = (runtime.decide(reading).outputs["x"] for runtime in (gpu, cpu))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@either_runtime
def test_an_absent_device_is_never_a_silent_cpu(tmp_path, form, monkeypatch):
    path = baked(whole(tmp_path, form), "gpu").save(tmp_path / "a.efz")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "no driver.json"))
    assert "works on none of the back ends" in cli("run", path, status=2).stderr
    printed = cli("profile", path, "--place", "gpu,cpu", "--seconds", 0.1, "--json").stdout
    assert json.loads(printed)["signals"]["x"]["devices"] == ["cpu"]
    assert "x is not on gpu" in printed


def test_the_example_decides_alike_on_the_gpu():
    artifact = edgefuse.fit(EXAMPLE / "fusion.yaml", EXAMPLE / "fit.npz")
    data = {name: x[::20] for name, x in np.load(EXAMPLE / "test.npz").items()}
    with edgefuse.load(artifact, place="gpu") as gpu, edgefuse.load(artifact) as cpu:
        found, expected = (runtime.decide_batch(data).probabilities for runtime in (gpu, cpu))
    assert np.abs(found - expected).max(axis=1).mean() < 0.01


def test_the_doctor_finds_both():
    devices = json.loads(cli("doctor", "--json").stdout)["devices"]
    assert {"webgpu", "litert-gpu"} <= {device["place"] for device in devices if device["works"]}
