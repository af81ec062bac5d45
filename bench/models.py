"""Deciding with real models, beside the loop that a user would write."""

import time

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import edgefuse
from bench.common import duration, public_data, race, table
from edgefuse.cli.starter import EXAMPLE
from edgefuse.config.loading import load_config
from edgefuse.config.schema import to_plain
from tests.model_makers import onnx_graph


def by_hand(path, batched=True):
    """Return a lean function from a model's readings to its raw output, on one thread."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        names = [value.name for value in session.get_inputs()]
        return lambda *xs: session.run(None, {n: x[None] for n, x in zip(names, xs, strict=True)})[
            0
        ]
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    given, wanted = interpreter.get_input_details()[0], interpreter.get_output_details()[0]["index"]
    index, dtype, (scale, zero) = given["index"], given["dtype"], given["quantization"]

    def run(x):
        if scale == 1 and x.dtype == np.uint8:
            x = (x ^ 128).view(np.int8)
        elif scale:
            x = (np.rint(x / scale) + zero).clip(-128, 127)
        interpreter.set_tensor(index, x.astype(dtype, copy=False)[None if batched else ...])
        interpreter.invoke()
        return interpreter.get_tensor(wanted)

    return run


def _problem(name, folder):
    config, _ = load_config(folder / "fusion.yaml")
    plain = to_plain(config)
    for signal in plain["signals"].values():
        signal["model"] = folder / signal["model"]
    artifact = edgefuse.fit(plain | {"fusion": {"early_exit": 0.01}}, folder / "fit.npz")
    data = {
        n: x.astype("f4") if x.dtype == "f2" else x for n, x in np.load(folder / "test.npz").items()
    }
    rows = [{r: data[r][i] for r in config.readings} for i in range(len(data["label"]))]
    models = [(by_hand(folder / s.model), config.readings_of(n)) for n, s in config.signals.items()]
    early, whole = (edgefuse.load(artifact, early_exit=on, parallel=False) for on in (True, False))
    times = np.zeros(3)
    for some in (rows[start : start + 50] for start in range(0, len(rows), 50)):
        times += race(
            lambda some=some: [
                [run(*map(row.get, reads)) for run, reads in models] for row in some
            ],
            lambda some=some: [whole.decide(row) for row in some],
            lambda some=some: [early.decide(row) for row in some],
            seconds=0,
            clock=time.process_time,
        )
    loop, everything, exiting = times / len(rows)
    changed = np.mean([early.decide(row).label != whole.decide(row).label for row in rows])
    return (
        name,
        duration(loop),
        f"{everything / loop - 1:+.1%}",
        f"{loop / exiting:.2f}x",
        f"{changed:.1%}",
    )


def _share_of_a_core(call, seconds=5):
    start_cpu, start = time.process_time(), time.perf_counter()
    for tick in range(1, 30 * seconds + 1):
        call()
        time.sleep(max(0, start + tick / 30 - time.perf_counter()))
    return f"{(time.process_time() - start_cpu) / (time.perf_counter() - start):.1%}"


def _thirty_hertz(folder):
    rng, paths = np.random.default_rng(0), [folder / f"m{i}.onnx" for i in range(4)]
    nodes = [
        ("Conv", ["x", "a"], ["h"]),
        ("Relu", ["h"], ["r"]),
        ("Conv", ["r", "b"], ["z"]),
        ("ReduceMean", ["z"], ["y"], {"axes": [2, 3], "keepdims": 0}),
    ]
    for path in paths:
        weights = {"a": rng.normal(size=(16, 3, 3, 3)), "b": rng.normal(size=(10, 16, 3, 3)) / 10}
        onnx_graph(
            path,
            nodes,
            {"x": [1, 3, 64, 64]},
            {"y": [1, 10]},
            {k: w.astype(np.float32) for k, w in weights.items()},
        )
    frame = rng.random((1, 3, 64, 64), np.float32)
    signals = {path.stem: {"kind": "logits", "model": path, "reads": "frame"} for path in paths}
    with edgefuse.load(
        edgefuse.fit({"classes": list("abcdefghij"), "signals": signals})
    ) as runtime:
        yield "edgefuse", _share_of_a_core(lambda: runtime.decide({"frame": frame}))
    sessions = [onnxruntime.InferenceSession(path) for path in paths]
    yield (
        "ONNX Runtime's defaults",
        _share_of_a_core(lambda: [s.run(None, {"x": frame}) for s in sessions]),
    )


def run(folder):
    problems = {"demo": EXAMPLE} | (
        {"cameras": data / "problems/cameras"} if (data := public_data()) else {}
    )
    headings = [
        "Problem",
        "Plain loop",
        "`decide`, everything run",
        "Loop / `early_exit: 0.01`",
        "Labels changed",
    ]
    table("CPU time per decision", headings, (_problem(*item) for item in problems.items()))
    table("Four small ONNX models at 30 Hz", ["", "Share of one core"], _thirty_hertz(folder))
