"""Smaller and int8 models, on a real little detector that misses a spot once it is too small."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from PIL import Image

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.data import Dataset
from edgefuse.profiling.loops import Workload
from edgefuse.profiling.rig import Rig
from edgefuse.tuning import harm, sample, settings, timing, variants
from edgefuse.tuning.quantise import quantise
from tests.field.sensors import write_video
from tests.helpers import cli
from tests.media.makers import loudness
from tests.model_makers import onnx_graph, tflite_dense

QUICK = {"seconds": 0.005}
LARGE, SMALL = 70, 7  # a spot's side, in a picture of 96 by 160


@pytest.fixture(autouse=True)
def one_cpu_core(monkeypatch):
    monkeypatch.setattr(settings, "count_cores", lambda: 1)
    monkeypatch.setattr(settings, "GROUPS", ())


def spot_detector(path, sides=("height", "width")):
    """In YOLOv8's form: each cell of 32 scores by the brightest 7 by 7 pixels in it."""
    head = np.zeros((8, 16, 1, 1), np.float32)
    head[4] = 20 / 16
    constants = {
        "blur": np.full((16, 3, 5, 5), 1 / 75, np.float32),
        "again": np.full((16, 16, 3, 3), 1 / 144, np.float32),
        "head": head,
        "bias": np.float32([-1, -1, 0, 0, -16, -9, -9, -9]),
        "shape": np.array([1, 8, -1]),
        "units": np.float32([160] * 4 + [1] * 4)[:, None],
    }
    nodes = [
        ("Conv", ["x", "blur"], ["a"], {"pads": [2] * 4}),
        ("Conv", ["a", "again"], ["b"], {"pads": [1] * 4, "strides": [2, 2]}),
        ("MaxPool", ["b"], ["c"], {"kernel_shape": [16, 16], "strides": [16, 16]}),
        ("Conv", ["c", "head", "bias"], ["d"]),
        ("Reshape", ["d", "shape"], ["e"]),
        ("Sigmoid", ["e"], ["f"]),
        ("Mul", ["f", "units"], ["y"]),
    ]
    return onnx_graph(path, nodes, {"x": [1, 3, *sides]}, {"y": [1, 8, "cells"]}, constants)


def config_of(model, classes=("spot",), **keys):
    signal = {"kind": "detections", "model": str(model), "format": "yolov8"}
    signal |= {"labels": ["spot", "b", "c", "d"], "input": {"size": [160, 160]}, **keys}
    return {"classes": list(classes), "multi_label": True, "signals": {"frame": signal}}


def scenes(side, n_rows=160, share=0.6, seed=0):
    rng = np.random.default_rng(seed)
    frames = rng.integers(60, size=(n_rows, 12, 20, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    labels = rng.random((n_rows, 1)) < share
    for frame in (frames[row] for row in np.flatnonzero(labels)):
        y, x = rng.integers(4, 92 - side), rng.integers(4, 156 - side)
        frame[y : y + side, x : x + side] = 255
    return {"frame": frames, "label": labels.astype(int)}


def answers(config, frames):
    with edgefuse.load(edgefuse.fit(config)) as runtime:
        return runtime.decide_batch({"frame": frames}).label_matrix


@pytest.fixture
def model(tmp_path):
    return spot_detector(tmp_path / "spots.onnx")


def side_of(found):
    return found.config["signals"]["frame"]["input"]["size"][0]


@pytest.mark.parametrize(
    ("keys", "seen"), [({}, (96, 160)), ({"place": ["tensorrt", "cpu"]}, (160, 160))]
)
def test_an_open_detector_is_padded_only_to_its_stride(model, keys, seen):
    frame = scenes(LARGE, 1, share=1)["frame"][0][:80]
    artifact = edgefuse.fit(
        config_of(model, **keys), {"frame": [frame] * 4, "label": [[1], [0]] * 2}
    )
    with edgefuse.load(artifact, place="cpu") as runtime:
        feeder = runtime.nodes[0].feeder
        assert feeder.sample({"frame": frame[None]}, "frame", 1)[0].shape[-2:] == seen
    # A build of fixed size is checked on these, so they have the whole size.
    assert artifact.references["frame"].read_recipes()["frame"].shape[-2:] == [160, 160]


@pytest.mark.parametrize("side", [LARGE, SMALL])
def test_a_model_shrinks_only_as_far_as_its_answers_hold(model, side):
    found = edgefuse.tune(config_of(model), scenes(side), max_changed=0.05, **QUICK)
    assert side_of(found) <= 96 if side == LARGE else side_of(found) >= 128
    others = scenes(side, 100, seed=1)["frame"]
    assert np.mean(answers(found.config, others) != answers(config_of(model), others)) <= 0.05
    if side == LARGE:
        assert found.best.cpu_ms < found.given.cpu_ms and found.best.harm.bound <= 0.05
        assert "of what was found" in str(found.heading())
        assert found.plot() is not None


@pytest.mark.parametrize("side", [LARGE, SMALL])
def test_with_labels_the_calibrated_loss_sets_the_size(model, side):
    rows = scenes(side)
    rows["label"][::8] ^= 1  # a loss near 0 would rise by a large share from nothing
    found = edgefuse.tune(config_of(model), rows, max_worse=0.1, **QUICK)
    assert side_of(found) <= 96 if side == LARGE else side_of(found) >= 64
    assert found.best.quality.log_loss <= 1.1 * found.given.quality.log_loss


@pytest.mark.parametrize(
    ("share", "classes", "n_copies", "why"),
    [
        (0, ["spot"], 1, "never appear: 'spot'"),
        (0.6, ["spot", "b"], 1, "never appear: 'b'"),
        (0.1, ["spot"], 1, "needs at least 45"),
        (1, ["spot"], 20, "in only 5 different rows"),
    ],
)
def test_a_sample_in_which_too_little_happens_changes_nothing(model, share, classes, n_copies, why):
    frames = np.tile(scenes(LARGE, 100 // n_copies, share)["frame"], (n_copies, 1, 1, 1))
    found = edgefuse.tune(config_of(model, classes), {"frame": frames}, max_changed=0.05, **QUICK)
    assert found.best is found.given and why in found.notes[0]


def test_labels_in_which_nothing_happens_change_nothing(model):
    found = edgefuse.tune(config_of(model), scenes(LARGE, 60, 0.1), max_worse=0.1, **QUICK)
    assert not found.best.forms and "needs at least 20" in found.notes[0]


def test_frames_that_differ_only_by_noise_count_once():
    rng = np.random.default_rng(0)
    frames = scenes(SMALL, 3, 1)["frame"].repeat([5, 1, 4], axis=0)
    noisy = (frames + rng.normal(0, 2, frames.shape)).clip(0, 255).astype(np.uint8)
    rows, weights = sample._different(map(sample._thumbnail, noisy), 100)
    assert (rows, weights.tolist()) == ([0, 5, 6], [5, 1, 4])


@pytest.mark.parametrize("burst", [1, 5])
def test_a_form_over_the_limit_seldom_passes_though_changes_come_in_bursts(burst):
    rng, old = np.random.default_rng(0), np.ones((600, 1), bool)
    rows = sample.TuningRows(Dataset("", 600, {}), np.ones(600), [])

    def passes(share):
        new = (rng.random((600 // burst, 1)) > share).repeat(burst, axis=0)
        return harm.changed_answers(new, old, old[0], rows, harm.CHANCE).bound <= 0.03

    assert np.mean([passes(0.031) for _ in range(300)]) <= harm.CHANCE
    assert np.mean([passes(0.002) for _ in range(100)]) > 0.7


def test_lost_finds_count_however_many_frames_are_empty():
    old = np.arange(5000)[:, None] % 25 == 0
    new = old & (np.arange(5000)[:, None] % 100 > 0)
    rows = sample.TuningRows(Dataset("", 5000, {}), np.ones(5000), [])
    found = harm.changed_answers(new, old, np.ones(1, bool), rows, harm.CHANCE)
    assert (found.share, found.finds_lost) == pytest.approx((0.01, 0.25)) and found.bound > 0.25


def test_a_rise_in_loss_is_bounded_by_cluster():
    rng, cluster = np.random.default_rng(0), np.arange(400) // 10
    old = SimpleNamespace(losses=np.ones((400, 2)), cluster=cluster)

    def bound():
        losses = old.losses * rng.normal(1.05, 0.2, 40)[cluster, None]
        return harm.rise_in_loss(SimpleNamespace(losses=losses), old, harm.CHANCE).bound

    assert np.mean([bound() < 0.05 for _ in range(400)]) == pytest.approx(harm.CHANCE, abs=0.04)


def test_a_budget_gets_the_cheaper_models_too(model):
    config, rows = config_of(model, input={"size": [256, 256]}), scenes(LARGE, 24)
    given = edgefuse.tune(config, rows, watts_per_core=1, **QUICK).best
    found = edgefuse.tune(config, rows, max_mj=given.energy_mj / 2, watts_per_core=1, **QUICK)
    assert found.best.forms and 64 <= side_of(found) < 256


def test_int8_leaves_the_boxes_and_scores_in_float_and_is_checked_when_loaded(model, tmp_path):
    frames = scenes(LARGE, 8)["frame"]
    feeds = [{"x": frame.transpose(2, 0, 1)[None] / np.float32(255)} for frame in frames]
    quantise(model, feeds, int8 := tmp_path / "int8.onnx")
    artifact = edgefuse.fit(config_of(int8))
    with edgefuse.load(artifact) as small, edgefuse.load(edgefuse.fit(config_of(model))) as given:
        assert small.nodes[0].model.is_quantised
        ours, theirs = (r.decide_batch({"frame": frames}).probabilities for r in (small, given))
    assert ours == pytest.approx(theirs, abs=0.02)
    artifact.references["frame"].outputs[:] = 0.5  # as if this board's integer sums went wrong
    with pytest.raises(edgefuse.ModelError, match="disagrees with the reference"):
        edgefuse.load(artifact)


def test_a_video_is_enough_and_no_file_is_overwritten(model, tmp_path, monkeypatch):
    av = pytest.importorskip("av")
    with av.open(str(video := tmp_path / "door.mp4"), "w") as file:
        stream = file.add_stream("mpeg4", 10, width=160, height=96, bit_rate=10**6)
        for frame in scenes(LARGE, 110)["frame"]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    monkeypatch.setattr(variants, "CLEARLY_LESS", np.inf)  # so that int8 is taken on any CPU
    both = config_of(model)
    ear = {"kind": "scores", "model": str(loudness(tmp_path / "ear.onnx")), "labels": ["spot", "b"]}
    both["signals"]["audio"] = ear | {"input": {"sample_rate_hz": 16000}}
    (config := tmp_path / "fusion.yaml").write_text(yaml.safe_dump(both))
    (theirs := tmp_path / "spots.int8.onnx").write_text("mine")
    found = edgefuse.tune(config, video, max_changed=0.05, **QUICK)
    for _ in range(2):
        tuned = found.save(tmp_path / "tuned.yaml")
    assert yaml.safe_load(tuned.read_text())["signals"]["frame"]["model"] == "spots.int8-2.onnx"
    assert theirs.read_text() == "mine" and len(list(tmp_path.glob("spots*"))) == 3
    assert "audio is kept as it is: the rows hold no reading for it." in found.notes
    assert json.loads(json.dumps(found.to_dict()))["best"]["forms"]["frame"]["int8"].endswith(
        "-2.onnx"
    )
    assert answers(tuned, scenes(LARGE, 3, 1)["frame"]).all()
    with pytest.raises(edgefuse.ConfigError, match="is a model and would be overwritten"):
        found.save(model)
    with pytest.raises(edgefuse.DataError, match="Give --max-changed"):
        edgefuse.tune(config, video, max_worse=0.05)
    video.write_text("no video")
    with pytest.raises(edgefuse.DataError, match=r"cannot read .*door\.mp4"):
        edgefuse.tune(config, video, max_changed=0.05)


def test_a_fixed_size_is_kept_and_it_says_how_to_open_it(tmp_path):
    config = config_of(spot_detector(tmp_path / "fixed.onnx", (160, 160)), input={})
    (tmp_path / "fusion.yaml").write_text(yaml.safe_dump(config))
    (folder := tmp_path / "pictures").mkdir()
    for i, frame in enumerate(scenes(LARGE, 40)["frame"]):
        Image.fromarray(frame).save(folder / f"{i}.png")
    options = "--max-changed", 0.2, "--seconds", 0.005, "-o", tmp_path / "tuned.yaml"
    said = cli("tune", tmp_path / "fusion.yaml", folder, *options).stdout
    assert "it is fixed at 160 by 160" in said and "dynamic=True" in said
    assert edgefuse.fit(tmp_path / "tuned.yaml").config.signals["frame"].input.size == ()


def test_a_model_that_has_no_cheaper_form_is_kept_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(variants, "_LEAST_MS", 0)
    models = {
        "lite": tflite_dense(tmp_path / "lite.tflite", np.eye(2)),
        "bare": onnx_graph(tmp_path / "b.onnx", [("Neg", "x", "y")], {"x": [1, 2]}, {"y": [1, 2]}),
    }
    signals = {name: {"kind": "logits", "model": path} for name, path in models.items()}
    rows = dict.fromkeys(models, np.random.default_rng(0).normal(size=(50, 2)))
    found = edgefuse.tune(
        {"classes": ["a", "b"], "signals": signals}, rows, max_changed=0.2, **QUICK
    )
    assert sorted(found.notes) == [
        "bare stays in float: it has too few convolutions or dense layers.",
        "lite is kept as it is: only ONNX models are made cheaper.",
    ]


@pytest.mark.parametrize(
    "limits", [{"max_changed": 2}, {"max_worse": -1}, {"max_worse": 0.1, "max_changed": 0.1}]
)
def test_a_limit_is_one_share(model, limits):
    with pytest.raises(edgefuse.ConfigError, match=r"max.(worse|changed)"):
        edgefuse.tune(config_of(model), scenes(LARGE, 4), **limits)


@pytest.mark.parametrize("is_busy", [False, True])
def test_loops_take_turns_and_a_busy_machine_is_judged_by_cpu_time(monkeypatch, tmp_path, is_busy):
    monkeypatch.setattr(timing, "slowdown", lambda: 3 if is_busy else 1)
    order = []

    def wait(name):
        order.extend([name] * (order[-1:] != [name]))
        timing.time.sleep(0.02)

    stopwatch = timing.Stopwatch(Rig(0.001, root=tmp_path))
    first, _ = stopwatch.in_turns([Workload(wait, ["a"]), Workload(wait, ["b"])], 1)
    assert "".join(order) == "ababab"
    assert stopwatch.was_busy == is_busy == (first.p95_ms < 20)


def test_a_limit_that_would_keep_every_frame_is_refused_before_the_video_is_read(tmp_path):
    config = config_of(spot_detector(tmp_path / "m.onnx"))
    with pytest.raises(edgefuse.ConfigError, match=r"at least 0\.001"):
        edgefuse.tune(config, tmp_path / "absent.mp4", max_changed=1e-6)


def test_few_large_frames_are_held_for_timing(tmp_path, monkeypatch):
    frames = scenes(LARGE, 40)["frame"]
    video = write_video(tmp_path / "v.mkv", frames)
    config, folder = load_config(config_of(spot_detector(tmp_path / "m.onnx")))
    monkeypatch.setattr(sample, "_TIMED_BYTES", 4 * frames[0].nbytes)
    rows = sample.unlabelled_sample(video, config, folder, 0.02, tmp_path, lambda *_: None)
    assert (rows.data.n_rows, len(rows.readings)) == (40, 5)
