"""Builds small real ONNX and TFLite models. Each maker writes `path` and returns it.

Weights have shape (n_in, n_out). The input is named "x" and the output "y". A maker skips the
calling test if the library that would run its model is not installed.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest


def onnx_graph(path, nodes, inputs, outputs, constants=None, **save_options):
    """Nodes are (op, inputs, outputs[, attributes]); tensors {name: shape or (shape, dtype)}."""
    onnx = pytest.importorskip("onnx")
    if not find_spec("onnxruntime"):
        pytest.skip("onnxruntime is not installed")
    helper = onnx.helper

    def declare(name, form):
        if isinstance(form, onnx.TypeProto):
            return helper.make_value_info(name, form)
        shape, dtype = form if isinstance(form, tuple) else (form, np.float32)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        [helper.make_node(op, ins, outs, **dict(*rest)) for op, ins, outs, *rest in nodes],
        "test",
        [declare(*item) for item in inputs.items()],
        [declare(*item) for item in outputs.items()],
        [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, ir_version=9, opset_imports=opsets)
    onnx.save(model, str(path), **save_options)
    return Path(path)


def _dense_parameters(weights, bias):
    weights = np.asarray(weights, np.float32)
    return weights, np.asarray(np.zeros(weights.shape[1]) if bias is None else bias, np.float32)


def onnx_dense(path, weights, bias=None, softmax=False, batch=None, external=False):
    """y = x @ weights + bias. `batch` fixes the first axis; `external` writes PATH.data too."""
    weights, bias = _dense_parameters(weights, bias)
    nodes = [("Gemm", ["x", "w", "b"], ["z" if softmax else "y"])]
    if softmax:
        nodes.append(("Softmax", ["z"], ["y"]))
    rows, (n_in, n_out) = batch or "rows", weights.shape
    return onnx_graph(
        path,
        nodes,
        {"x": [rows, n_in]},
        {"y": [rows, n_out]},
        {"w": weights, "b": bias},
        save_as_external_data=external,
        location=Path(path).name + ".data",
        size_threshold=0,
    )


def onnx_slow(path, n_in, n_out, work):
    """y is the first `n_out` of x, after `work` products of 256 x 256 matrices per unit of work.

    A unit takes very roughly half a millisecond. A run can be cancelled between two of them.
    """
    nodes = [("ReduceSum", ["x"], ["total"]), ("Mul", ["total", "zeros"], ["m0"])]
    nodes += [("MatMul", [f"m{step}", "ones"], [f"m{step + 1}"]) for step in range(work)]
    nodes += [
        ("ReduceSum", [f"m{work}"], ["nothing"]),
        ("MatMul", ["x", "w"], ["z"]),
        ("Add", ["z", "nothing"], ["y"]),
    ]
    constants = {
        "zeros": np.zeros((256, 256), np.float32),
        "ones": np.ones((256, 256), np.float32),
        "w": np.eye(n_in, n_out, dtype=np.float32),
    }
    return onnx_graph(path, nodes, {"x": [1, n_in]}, {"y": [1, n_out]}, constants)


def onnx_hangs(path):
    """y = x, of two numbers, after a loop with as many turns as the larger of them."""
    helper = pytest.importorskip("onnx").helper
    turn, more, again, before, after = (
        helper.make_tensor_value_info(*form)
        for form in [("i", 7, []), ("c", 9, []), ("d", 9, []), ("u", 1, [1, 2]), ("v", 1, [1, 2])]
    )
    same = [helper.make_node("Identity", [a], [b]) for a, b in ("cd", "uv")]
    body = helper.make_graph(same, "turn", [turn, more, before], [again, after])
    nodes = [
        ("ReduceMax", ["x"], ["largest"], {"keepdims": 0}),
        ("Cast", ["largest"], ["turns"], {"to": 7}),
        ("Loop", ["turns", "", "x"], ["y"], {"body": body}),
    ]
    return onnx_graph(path, nodes, {"x": [1, 2]}, {"y": [1, 2]})


def onnx_throws(path, weights, above=100.0):
    """y = x @ weights, but the run throws if any input is greater than `above`."""
    weights, _ = _dense_parameters(weights, None)
    nodes = [
        ("ReduceMax", ["x"], ["largest"], {"keepdims": 0}),
        ("Greater", ["largest", "above"], ["bad"]),
        ("Cast", ["bad"], ["index"], {"to": 7}),
        ("Gather", ["only_one", "index"], ["w"]),
        ("MatMul", ["x", "w"], ["y"]),
    ]
    constants = {"above": np.float32(above), "only_one": weights[None]}
    n_in, n_out = weights.shape
    return onnx_graph(path, nodes, {"x": ["rows", n_in]}, {"y": ["rows", n_out]}, constants)


# Numbers from TFLite's schema.fbs, written out because tflite-runtime ships no schema module.
_TYPES = {"float32": 0, "int32": 2, "uint8": 3, "int16": 7, "int8": 9, "resource": 13}
_OPERATORS = {  # name: (code, the type of its options)
    "ADD": (0, 11),
    "FULLY_CONNECTED": (9, 8),
    "RESHAPE": (22, 0),
    "SOFTMAX": (25, 9),
    "MEAN": (40, 27),
    "MATRIX_DIAG": (113, 0),
    "CALL_ONCE": (129, 103),
    "VAR_HANDLE": (142, 111),
    "READ_VARIABLE": (143, 0),
    "ASSIGN_VARIABLE": (144, 0),
}


def _pack(builder, value):
    """Write text, an array, a list of tables, or a table as {slot: value}; return its offset."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        builder.Prep(16, value.nbytes)
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_pack(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {k: _pack(builder, v) for k, v in value.items() if not isinstance(v, np.number)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, item in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            getattr(builder, f"Prepend{item.dtype.name.capitalize()}Slot")(slot, item.item(), 0)
    return builder.EndObject()


def tflite_graph(
    path, tensors, operators, inputs=("x",), outputs=("y",), more_graphs=(), metadata=b""
):
    """Tensors are {name: (shape or constant array, dtype[, scale, zero point])}; -1 is open.

    Operators are (name, inputs, outputs[, {slot: option}]); an unknown name is a custom op.
    `more_graphs` holds further subgraphs as (tensors, operators).
    """
    flatbuffers = pytest.importorskip("flatbuffers")
    if not (find_spec("ai_edge_litert") or find_spec("tflite_runtime")):
        pytest.skip("no TFLite runtime is installed")
    buffers, codes = [{}], []

    def tensor_table(name, form, dtype, scale=0, zero_point=0):
        table = {1: np.int8(_TYPES[dtype]), 3: name}
        if isinstance(form, np.ndarray):
            buffers.append({0: np.frombuffer(form.astype(dtype).tobytes(), np.uint8)})
            table[2], form = np.uint32(len(buffers) - 1), form.shape
        if scale:
            table[4] = {2: np.array([scale], np.float32), 3: np.array([zero_point], np.int64)}
        return {**table, 0: np.abs(np.array(form, np.int32)), 7: np.array(form, np.int32)}

    def graph_table(tensors, operators, inputs=(), outputs=()):
        def indexes(names):
            return np.array([list(tensors).index(name) for name in names], np.int32)

        tables = []
        for name, ins, outs, *options in operators:
            code, options_type = _OPERATORS.get(name, (32, 0))
            custom = {} if name in _OPERATORS else {1: name}
            codes.append({0: np.int8(min(code, 127)), 3: np.int32(code), **custom})
            tables.append({0: np.uint32(len(codes) - 1), 1: indexes(ins), 2: indexes(outs)})
            if options_type:
                tables[-1].update({3: np.uint8(options_type), 4: dict(*options)})
        described = [tensor_table(name, *fields) for name, fields in tensors.items()]
        return {0: described, 1: indexes(inputs), 2: indexes(outputs), 3: tables}

    graphs = [graph_table(tensors, operators, inputs, outputs)]
    graphs += [graph_table(*graph) for graph in more_graphs]
    builder = flatbuffers.Builder(0)
    described = {6: [{0: "TFLITE_METADATA", 1: np.uint32(len(buffers))}]} if metadata else {}
    buffers += [{0: np.frombuffer(metadata, np.uint8)}] * bool(metadata)
    model = _pack(builder, {0: np.uint32(3), 1: codes, 2: graphs, 4: buffers} | described)
    builder.Finish(model, file_identifier=b"TFL3")
    Path(path).write_bytes(builder.Output())
    return Path(path)


def tflite_dense(path, weights, bias=None, softmax=False, int8=False, input_range=8.0):
    """y = x @ weights + bias. With `int8` all of it is quantised, for x within +-`input_range`."""
    weights, bias = _dense_parameters(weights, bias)
    n_in, n_out = weights.shape
    tensors = {
        "x": ([1, n_in], "float32"),
        "w": (weights.T, "float32"),
        "b": (bias, "float32"),
        "z": ([1, n_out], "float32"),
        "y": ([1, n_out], "float32"),
    }
    if int8:
        x_scale, w_scale = input_range / 128, np.abs(weights).max() / 127
        z_range = input_range * np.linalg.norm(weights, axis=0).max() + np.abs(bias).max()
        tensors = {
            "x": ([1, n_in], "int8", x_scale),
            "w": (np.rint(weights.T / w_scale), "int8", w_scale),
            "b": (np.rint(bias / (x_scale * w_scale)), "int32", x_scale * w_scale),
            "z": ([1, n_out], "int8", z_range / 128),
            "y": ([1, n_out], "int8", 1 / 256, -128),
        }
    operators = [("FULLY_CONNECTED", "xwb", "z" if softmax else "y")]
    if softmax:
        operators.append(("SOFTMAX", "z", "y", {0: np.float32(1)}))
    else:
        tensors["y"] = tensors.pop("z")
    return tflite_graph(path, tensors, operators)
