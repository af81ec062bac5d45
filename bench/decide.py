"""`decide` and `decide_batch` on default fits of real problems, with every check on."""

from itertools import cycle
from statistics import geometric_mean

import numpy as np
import onnxruntime
import yaml
from onnx import TensorProto, helper, numpy_helper

import edgefuse
from bench.common import duration, logits_problem, public_data, race, table
from bench.quality import RECORDED_BEST
from bench.stacks import Rivals

BATCH_ROWS = 50_000


def stack_graph(widths, n_classes):
    """Return a function that runs a plain stack, Concat, Gemm and Softmax, in ONNX Runtime."""
    weights = np.random.default_rng(0).normal(0, 0.1, (sum(widths.values()) + 1, n_classes))
    nodes = [
        helper.make_node("Concat", list(widths), ["x"], axis=1),
        helper.make_node("Gemm", ["x", "w", "bias"], ["z"]),
        helper.make_node("Softmax", ["z"], ["p"]),
    ]
    *inputs, output = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])
        for name, width in (*widths.items(), ("p", n_classes))
    )
    constants = map(
        numpy_helper.from_array, (np.float32(weights[1:]), np.float32(weights[0])), ("w", "bias")
    )
    graph = helper.make_graph(nodes, "stack", inputs, [output], list(constants))
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: session.run(None, feed)[0]


def as_features(column):
    """What the graph is given, outside its timing: gaps filled, and categories one-hot."""
    if column.dtype.kind == "U":
        return (column[:, None] == np.unique(column)).astype(np.float32)
    return np.nan_to_num(column.reshape(len(column), -1).astype(np.float32))


def drawn(columns, n_rows):
    """Return rows drawn at random, with replacement."""
    picks = np.random.default_rng(0).integers(len(next(iter(columns.values()))), size=n_rows)
    return {name: column[picks] for name, column in columns.items()}


def one_by_one(call, columns, pick=lambda i: i):
    """Return a function that gives `call` the next of a thousand rows."""
    rows = cycle([{name: x[pick(i)] for name, x in columns.items()} for i in range(1000)])
    return lambda: call(next(rows))


def against_the_graph(runtime, columns):
    """Return the times of `decide`, the same with `watch=False`, and `decide_batch`.

    Each comes with the graph's time over it.
    """
    features = {name: as_features(column) for name, column in columns.items()}
    graph = stack_graph({name: x.shape[1] for name, x in features.items()}, len(runtime.classes))
    unwatched = edgefuse.load(runtime.artifact, watch=False)
    calls = [one_by_one(own.decide, columns) for own in (runtime, unwatched)]
    for call in calls * 1000:  # each set of present signals is compiled when it is first met
        call()
    *rows, graph_row = race(*calls, one_by_one(graph, features, lambda i: [i]), seconds=0.8)
    batch, graph_batch = race(lambda: runtime.decide_batch(columns), lambda: graph(features))
    return *((row, graph_row / row) for row in rows), (batch, graph_batch / batch)


def _public(folder):
    for name in RECORDED_BEST:
        config = yaml.safe_load((folder / name / "fusion.yaml").read_text())
        fit, *tests = (
            dict(np.load(folder / name / f"{n}.npz")) for n in ("fit", "test", "dropped")
        )
        kinds = {name: signal["kind"] for name, signal in config["signals"].items()}
        whole, gaps = ({name: test[name] for name in kinds} for test in tests)
        yield name, edgefuse.load(edgefuse.fit(config, fit)), whole, gaps, Rivals(kinds, fit)


def _graph_rows(problems):
    ratios = []
    for name, runtime, *tests, _ in problems:
        for how, test in zip(("whole", "with gaps"), tests, strict=True):
            found = against_the_graph(runtime, drawn(test, BATCH_ROWS))
            ratios.append([ratio for _, ratio in found])
            yield f"{name}, {how}", *(f"{duration(time)}, {ratio:.2f}x" for time, ratio in found)
    yield "geometric mean", *(f"{geometric_mean(own):.2f}x" for own in zip(*ratios, strict=True))


def _scikit_row(name, runtime, whole, _, rivals):
    thousand = drawn(whole, 1000)
    ours, theirs = race(
        one_by_one(runtime.decide, thousand), one_by_one(rivals.per_subset, thousand, lambda i: [i])
    )
    cells = [f"{theirs / ours:.1f}x"]
    most = min(1_000_000, 40_000_000 // sum(x[0].size for x in whole.values()))
    for rows in (drawn(whole, n_rows) for n_rows in (10, 1000, most)):
        ours, theirs = race(
            lambda x=rows: runtime.decide_batch(x), lambda x=rows: rivals.per_subset(x), seconds=0.1
        )
        cells.append(f"{theirs / ours:.1f}x")
    return name, *cells, f"{most:,}"


def runtime_with(kind, calibrator, extra, folder):
    """Four signals of one kind by 10 classes; a category or history joins three of logits."""
    config, data, labels = logits_problem(BATCH_ROWS + 2000, 4, 10, seed=3)
    for name in list(data)[: 1 if kind in ("category", "history") else None]:
        config["signals"][name] = {"kind": kind, "calibrator": calibrator}
        if kind == "probabilities":
            data[name] = np.exp(data[name]) / np.exp(data[name]).sum(axis=1, keepdims=True)
        elif kind == "category":
            data[name] = data[name].argmax(axis=1)
        elif kind == "history":
            data["time"] = np.arange(len(data.pop(name)), dtype=float) % BATCH_ROWS
        elif kind == "embedding":
            np.savez(folder / "gallery.npz", example=np.eye(10), label=np.arange(10))
            config["signals"][name]["gallery"] = folder / "gallery.npz"
    fit = {name: x[BATCH_ROWS:] for name, x in (data | {"label": labels}).items()}
    return edgefuse.load(edgefuse.fit(config | extra, fit)), {
        n: x[:BATCH_ROWS] for n, x in data.items()
    }


def _kind_rows(folder):
    def calls(runtime, data, time):
        readings = {name: x for name, x in data.items() if name != "time"}
        return one_by_one(runtime.decide, readings), lambda: runtime.decide_batch(readings | time)

    plain = runtime_with("logits", "temperature", {}, folder)
    for name, *form in (
        ("probabilities", "probabilities", "auto", {}),
        ("curves", "logits", "isotonic", {}),
        ("embeddings", "embedding", "auto", {}),
        ("a category", "category", "auto", {}),
        ("history", "history", "auto", {}),
        ("the linear pool", "logits", "auto", {"fusion": {"pool": "linear"}}),
    ):
        runtime, data = runtime_with(*form, folder)
        # A `time` column also turns on fault detection, so the plain sum gets it too.
        time = {"time": data["time"]} if "time" in data else {}
        pairs = map(race, calls(runtime, data, time), calls(*plain, time))
        yield name, *(cell for own, base in pairs for cell in (duration(own), f"{own / base:.1f}x"))


def run(folder):
    headings = ["Form", "`decide`", "Over the plain sum", "50,000 rows", "Over the plain sum"]
    table("Four signals by ten classes", headings, _kind_rows(folder))
    if (data := public_data()) is None:
        return
    problems = list(_public(data / "problems"))
    headings = ["Problem", "`decide`", "With `watch=False`", "`decide_batch`, 50,000 rows"]
    table("Against a plain stack as one graph", headings, _graph_rows(problems))
    headings = ["Problem", "`decide`", "10 rows", "1,000", "Most", "Most rows"]
    rows = (_scikit_row(*one) for one in problems if one[0] != "phone")  # too many sets to fit
    table("scikit-learn's time over ours", headings, rows)
