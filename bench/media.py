"""From a picture or a sound to a decision, beside the lean loop that a user would write."""

import time
from itertools import chain

import cv2
import numpy as np
import soundfile

import edgefuse
from bench.common import duration, public_data, race, table
from bench.models import by_hand
from tests.model_makers import onnx_graph

WINDOW, HOP = 15600, 7800  # YAMNet's, in samples


def _row(name, loop, ours, calls=1):
    theirs, own = race(loop, ours, seconds=2, clock=time.process_time)
    return name, duration(theirs / calls), duration(own / calls), f"{theirs / own:.2f}x"


def _small_model(path, side, rng):
    nodes = [
        ("Conv", ["x", "a"], ["h"], {"strides": [2, 2]}),
        ("Relu", ["h"], ["r"]),
        ("Conv", ["r", "b"], ["z"], {"strides": [2, 2]}),
        ("ReduceMean", ["z"], ["y"], {"axes": [2, 3], "keepdims": 0}),
    ]
    weights = {"a": rng.normal(size=(16, 3, 3, 3)), "b": rng.normal(size=(4, 16, 3, 3)) / 10}
    weights = {name: w.astype(np.float32) for name, w in weights.items()}
    return onnx_graph(path, nodes, {"x": [1, 3, side, side]}, {"y": [1, 4]}, weights)


def _pictures(folder, data):
    """Two small classifiers on one camera. The pictures are photos, enlarged to 1080p."""
    rng, photos = np.random.default_rng(0), sorted((data / "coco206/images").iterdir())
    models = {side: _small_model(folder / f"m{side}.onnx", side, rng) for side in (96, 64)}
    keys = {"kind": "logits", "reads": "frame", "input": {"std": 255}}
    signals = {path.stem: {"model": path, **keys} for path in models.values()}
    rows = {"frame": photos, "label": rng.integers(4, size=len(photos))}
    runtime = edgefuse.load(edgefuse.fit({"classes": list("abcd"), "signals": signals}, rows))
    runs = {side: by_hand(path) for side, path in models.items()}
    frames = [cv2.resize(cv2.imread(str(path)), (1920, 1080)) for path in photos[:8]]
    files = [folder / f"{i}.jpg" for i in range(len(frames))]
    for file, frame in zip(files, frames, strict=True):
        cv2.imwrite(str(file), frame, [cv2.IMWRITE_JPEG_QUALITY, 85])

    def loop(frame):
        for side, run in runs.items():
            small = cv2.resize(frame, (side, side)).transpose(2, 0, 1)
            run(np.ascontiguousarray(small, np.float32) / 255)

    yield _row(
        "A 1080p JPEG into two small models",
        lambda: [loop(cv2.imread(str(file))) for file in files],
        lambda: [runtime.decide({"frame": file}) for file in files],
        len(files),
    )
    yield _row(
        "A 1080p array into the same",
        lambda: [loop(frame) for frame in frames],
        lambda: [runtime.decide({"frame": frame}) for frame in frames],
        len(frames),
    )


def _sounds(data):
    clips, model = sorted((data / "esc10/wav").iterdir()), data / "models/yamnet.tflite"
    signal = {"model": model, "kind": "scores", "map": {"other": []}}
    config = {"classes": ["dog", "rain", "other"], "signals": {"audio": signal}}
    labels = [{"dog": 0, "rain": 1}.get(path.name.split("_")[0], 2) for path in clips]
    runtime = edgefuse.load(edgefuse.fit(config, {"audio": clips * 2, "label": labels * 2}))
    run, clips = by_hand(model, batched=False), clips[:3]

    def from_file(path):
        x = soundfile.read(path, dtype="float32")[0]
        return np.mean([run(x[i : i + WINDOW]) for i in range(0, len(x) - WINDOW + 1, HOP)], axis=0)

    yield _row(
        "A 5 s WAV file through YAMNet",
        lambda: [from_file(path) for path in clips],
        lambda: [runtime.decide({"audio": path}) for path in clips],
        len(clips),
    )
    chunks = soundfile.read(clips[0], dtype="int16")[0][: 10 * HOP].reshape(10, HOP)

    def live_loop():
        window = np.zeros(WINDOW, np.float32)
        for chunk in chunks:
            window = np.concatenate([window[HOP:], chunk / np.float32(32768)])
            run(window)

    def live():
        for chunk in chunks:
            runtime.update("audio", chunk)
            runtime.decide()

    yield _row("Live sound through YAMNet, each half window", live_loop, live, len(chunks))


def run(folder):
    if data := public_data():
        rows = chain(_pictures(folder, data / "pretrained"), _sounds(data / "pretrained"))
        headings = ["Path", "Lean loop", "edgefuse", "Loop / edgefuse"]
        table("CPU time from sensor to decision", headings, rows)
