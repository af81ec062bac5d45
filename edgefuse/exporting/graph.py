"""An ONNX graph under construction. Every value in it is float32, int64 or bool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgefuse.version import __version__

OPSET, IR_VERSION = 15, 8  # old enough for any ONNX Runtime since 1.9
_TYPES = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}


def graph_type(dtype: Any) -> np.dtype:
    """Return the type that stands for a numpy one."""
    return np.dtype(_TYPES[np.dtype(dtype).kind])


def onnx_type(dtype: Any) -> int:
    """Return ONNX's code for the type that stands for a numpy one."""
    return helper.np_dtype_to_tensor_dtype(graph_type(dtype))


class Graph:
    """Nodes and constants by name. What is asked for twice is added once."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._names: dict[object, str] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, shape: Sequence[int | str], default: float | None = None) -> None:
        """Declare a float32 input. One with a default may be left out."""
        self._inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        if default is not None:
            self._constants[name] = np.full([1] * len(shape), default, np.float32)

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))

    def constant(self, value: np.ndarray) -> str:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._names:
            self._constants[self._name(key)] = value
        return self._names[key]

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Return the name of the operator's result."""
        key = operator, inputs, repr(attributes)
        if key not in self._names:
            self._nodes.append(helper.make_node(operator, inputs, [self._name(key)], **attributes))
        return self._names[key]

    def model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        """Return the model, without whatever no output depends on."""
        needed = {value.name for value in (*self._inputs, *self._outputs)}
        nodes = []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        tensors = [numpy_helper.from_array(x, n) for n, x in self._constants.items() if n in needed]
        model = helper.make_model(
            helper.make_graph(nodes[::-1], "fusion", self._inputs, self._outputs, tensors),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="edgefuse",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def _name(self, key: object) -> str:
        # With a space in front, since a signal's name has none and so cannot clash.
        return self._names.setdefault(key, f" {len(self._names)}")
