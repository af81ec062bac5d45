"""The files in deploy/ and configs/."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import edgefuse
from edgefuse.cli.serve import command as serve
from tests.helpers import cli, one_signal, program
from tests.model_makers import onnx_dense, onnx_graph, tflite_dense

ROOT = Path(__file__).parents[1]


def test_the_unit_is_valid_and_hardened(tmp_path):
    unit, text = tmp_path / "edgefuse.service", (ROOT / "deploy/edgefuse.service").read_text()
    unit.write_text(text.replace("/opt/edgefuse/bin/edgefuse", sys.executable))
    analyse = program("systemd-analyze")
    done = subprocess.run([analyse, "verify", "--man=no", unit], capture_output=True, text=True)
    assert (done.returncode, "edgefuse" in done.stderr) == (0, False), done.stderr
    subprocess.run([analyse, "security", "--offline=yes", "--threshold=25", unit], check=True)
    assert "\nType=notify\n" in text and "\nWatchdogSec=" in text
    words = shlex.split(re.search(r"ExecStart=(.*)\$", text.replace("\\\n", ""))[1])
    assert serve.make_context("serve", words[2:]).params["log"] == "/var/lib/edgefuse/audit.db"


@pytest.mark.parametrize("board", ["pi", "jetpack6"])
def test_a_container_runs_a_real_command_and_not_as_root(board):
    text = (ROOT / f"deploy/Containerfile.{board}").read_text()
    name, *arguments = json.loads(re.search(r"^CMD (.*)", text, re.M)[1])
    artifact = Path(serve.make_context(name, arguments).params["artifact"])
    assert f":{artifact.parent}:ro" in text  # a mounted file would stay the old one on a reload
    assert "\nUSER edgefuse\n" in text


def test_a_jetson_gets_the_render_group_and_waits_for_its_power_mode():
    assert "getent group render" in (ROOT / "deploy/Containerfile.jetpack6").read_text()
    assert re.search(r"^After=.* nvpmodel", (ROOT / "deploy/edgefuse.service").read_text(), re.M)


def test_on_32_bit_pi_os_the_install_script_lists_every_dependency_itself():
    """There pip sees the kernel's `aarch64`, so it cannot be left to read the markers."""
    listed = (ROOT / "deploy/install.sh").read_text().split("== armhf")[1].split("\nelse")[0]
    assert '--no-deps "$deploy/.."' in listed
    needs = {re.match(r"[\w-]+", r)[0] for r in metadata.requires("edgefuse") if "extra" not in r}
    for name in needs - {"onnxruntime", "ai-edge-litert"}:  # these have no 32-bit build
        assert re.search(rf"\b{name.removeprefix('python-').removeprefix('py')}\b", listed), name


def test_the_workflow_clones_deep_enough_to_install_from_git():
    assert "fetch-depth: 0" in (ROOT / ".github/workflows/ci.yml").read_text()


def test_the_install_script_asks_for_an_artifact():
    done = subprocess.run([ROOT / "deploy/install.sh"], capture_output=True, text=True)
    assert done.returncode == 2 and "give the artifact" in done.stderr


FAKE_CAMERA = """
import sys, types, runpy, numpy as np
frames = iter([None, [np.float32(x) for x in OUTPUTS]])
imx500 = types.SimpleNamespace(camera_num=0, get_outputs=lambda metadata: metadata)
camera = types.SimpleNamespace(start=lambda: None, capture_metadata=lambda: next(frames))
module = types.SimpleNamespace(Picamera2=lambda number: camera, IMX500=lambda path: imx500)
sys.modules["picamera2"] = sys.modules["picamera2.devices"] = module
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.parametrize(
    ("outputs", "n_labels"),
    [([[0, 0.5, 0.25]], []), ([[[0] * 4] * 4, [0.5, 0.25, 0.125, 0], [1, 2, 1, 0], [3]], ["3"])],
)
def test_the_ai_cameras_recipe_gives_a_signals_output(tmp_path, outputs, n_labels):
    script = [FAKE_CAMERA.replace("OUTPUTS", str(outputs)), ROOT / "deploy/imx500.py"]
    command = [sys.executable, "-c", *script, "network.rpk", "x.output", *n_labels]
    line = subprocess.run(command, capture_output=True, text=True).stdout
    assert json.loads(line) == {"x.output": [0, 0.5, 0.25]}
    config = one_signal("scores", "abc", model=onnx_dense(tmp_path / "m.onnx", np.eye(3)))
    artifact = edgefuse.fit(config).save(tmp_path / "a.efz")
    assert json.loads(cli("run", artifact, stdin=line).stdout)["label"] == "b"


CONFIGS = set((ROOT / "configs").glob("*.yaml")) - {ROOT / "configs/pi_hailo.yaml"}  # test_hailo's


@pytest.mark.parametrize("config", sorted(CONFIGS), ids=lambda path: path.stem)
def test_each_example_config_fits_on_a_laptop_and_decides(tmp_path, config):
    models, rng = tmp_path / "models", np.random.default_rng(0)
    models.mkdir()
    tflite_dense(models / "camera_int8.tflite", 4 * np.eye(3), None, True, True, input_range=1)
    shutil.copy(models / "camera_int8.tflite", models / "camera_int8_edgetpu.tflite")
    onnx_dense(models / "radar.onnx", np.eye(3))
    nodes = [("MatMul", ["x", "w"], ["y"])]
    onnx_graph(
        models / "surface.onnx",
        nodes,
        {"x": [1, 3]},
        {"y": [1, 2]},
        {"w": np.eye(3, 2, dtype="f4")},
    )
    labels = rng.integers(2 if "jetson" in config.stem else 3, size=400)
    signal = np.eye(3)[labels]
    data = {
        "frame": (60 + 120 * signal + rng.normal(0, 40, (400, 3))).clip(0, 255),
        "radar": 2 * signal + rng.normal(size=(400, 3)),
        "weight": labels + rng.normal(size=400),
        "motion": labels > 0,
        "hour": rng.integers(24, size=400),
        "guard_closed": np.ones(400, bool),
        "time": np.arange(400),
        "label": labels,
    }
    np.savez(tmp_path / "rows.npz", **data)
    artifact = edgefuse.fit(shutil.copy(config, tmp_path), tmp_path / "rows.npz")
    batch = edgefuse.load(artifact, place="cpu").decide_batch(tmp_path / "rows.npz")
    assert (batch.label_indexes == labels).mean() > 0.8 and (batch.actions == "act").any()
