"""Small models that take pictures and sounds, and files in the forms that people have."""

import io
import zipfile

import numpy as np
import pytest
from PIL import Image

import edgefuse
from tests.helpers import one_signal, runtime_of
from tests.model_makers import _pack, onnx_graph, tflite_graph

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def with_properties(path, **properties):
    """Add `metadata_props` to an ONNX file."""
    onnx = pytest.importorskip("onnx")
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in properties.items()})
    onnx.save(model, path)
    return path


def mean_colour(path, shape=(1, 3, 8, 8)):
    """y is the mean of each channel."""
    is_first = shape[1] in (1, 3)
    nodes = [("ReduceMean", ["x"], ["y"], {"axes": [2, 3] if is_first else [1, 2], "keepdims": 0})]
    return onnx_graph(path, nodes, {"x": list(shape)}, {"y": [1, shape[1 if is_first else 3]]})


def loudness(path, length=1600, per_frame=False):
    """y is the highest sample and the mean square; with `per_frame`, of each 400 samples."""
    shape = np.array([-1, 400] if per_frame else [1, -1])
    nodes = [
        ("Reshape", ["x", "shape"], ["frames"]),
        ("ReduceMax", ["frames"], ["peak"], {"axes": [1]}),
        ("Mul", ["frames", "frames"], ["squares"]),
        ("ReduceMean", ["squares"], ["power"], {"axes": [1]}),
        ("Concat", ["peak", "power"], ["y"], {"axis": 1}),
    ]
    rows = length // 400 if per_frame else 1
    return onnx_graph(path, nodes, {"x": [length]}, {"y": [rows, 2]}, {"shape": shape})


def fixed_detector(path, outputs, side=64, sizes_input=False):
    """Gives these {name: array} for any picture."""
    nodes = [("ReduceMax", ["x"], ["top"], {"keepdims": 0}), ("Sub", ["top", "top"], ["zero"])]
    for name, array in outputs.items():
        nodes += [("Cast", ["zero"], [f"{name}0"], {"to": 7 if array.dtype.kind == "i" else 1})]
        nodes += [("Add", [f"{name}1", f"{name}0"], [name])]
    inputs = {"x": [1, 3, side, side]} | ({"sizes": ([1, 2], np.int64)} if sizes_input else {})
    forms = {name: (list(array.shape), array.dtype) for name, array in outputs.items()}
    return onnx_graph(path, nodes, inputs, forms, {f"{n}1": x for n, x in outputs.items()})


def quadrant_detector(path):
    """In UltraFace's form: each quarter of the picture scores by its brightest channel."""
    corners = [[x, y, x + 0.5, y + 0.5] for y in (0, 0.5) for x in (0, 0.5)]
    nodes = [
        ("AveragePool", ["x"], ["means"], {"kernel_shape": [8, 8], "strides": [8, 8]}),
        ("ReduceMax", ["means"], ["brightest"], {"axes": [1]}),
        ("Reshape", ["brightest", "shape"], ["column"]),
        ("Clip", ["column", "zero", "one"], ["thing"]),
        ("Sub", ["one", "thing"], ["background"]),
        ("Concat", ["background", "thing"], ["scores"], {"axis": 2}),
        ("Identity", ["corners"], ["boxes"]),
    ]
    constants = {"shape": np.array([1, 4, 1]), "corners": np.array([corners], np.float32)}
    constants |= {"zero": np.float32(0), "one": np.float32(1)}
    outputs = {"scores": [1, 4, 2], "boxes": [1, 4, 4]}
    return onnx_graph(path, nodes, {"x": [1, 3, 16, 16]}, outputs, constants)


def frame_with(colour, quadrant=3, size=(120, 200)):
    """Return a black frame with one quarter in a colour."""
    frame, (height, width) = np.zeros((*size, 3), np.uint8), (size[0] // 2, size[1] // 2)
    top, left = quadrant // 2 * height, quadrant % 2 * width
    frame[top : top + height, left : left + width] = colour
    return frame


def described_tflite(path, labels, mean, std):
    """A mean of each channel, with TFLite metadata: its scaling, and a packed file of labels."""
    flatbuffers = pytest.importorskip("flatbuffers")
    scaling = {0: np.uint8(1), 1: {0: np.float32([mean]), 1: np.float32([std])}}
    picture = {3: {0: np.uint8(2), 1: {}}, 4: [scaling]}
    output = {6: [{0: "names.txt", 2: np.int8(2)}]}
    builder = flatbuffers.Builder(0)
    builder.Finish(_pack(builder, {3: [{2: [picture], 3: [output]}]}), file_identifier=b"M001")
    tensors = {
        "x": ([1, 8, 8, 3], "float32"),
        "a": (np.array([1, 2]), "int32"),
        "y": ([1, 3], "float32"),
    }
    tflite_graph(path, tensors, [("MEAN", "xa", "y")], metadata=bytes(builder.Output()))
    with zipfile.ZipFile(path, "a") as packed:
        packed.writestr("names.txt", "\n".join(labels))
    return path


def encoded(pixels, form="PNG", **options):
    file = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file, form, **options)
    return file.getvalue()


def watcher(model, classes="abc", kind="logits", data=None, **keys):
    """Return a function from a reading to the signal's output, or why it is missing."""
    runtime = runtime_of(one_signal(kind, classes, model=model, **keys), data)

    def output(reading):
        decision = runtime.decide({"x": reading})
        return decision.outputs.get("x", decision.missing.get("x"))

    output.runtime = runtime
    return output


def counted(runtime):
    """Return a list that gains a node's name each time that its model runs."""
    runs = []
    for node in (node for node in runtime.nodes if node.model):

        def run(arrays, name=node.name, real=node.model._engine.run):
            runs.append(name)
            return real(arrays)

        node.model._engine.run = run
    return runs


def refused(error, match):
    return pytest.raises(getattr(edgefuse, error), match=match)
