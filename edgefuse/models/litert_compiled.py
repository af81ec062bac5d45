"""LiteRT's GPU and NPU accelerators, in a child process.

Their `CompiledModel` holds the GIL while it runs, can crash on a damaged file, and dies outright
on a Raspberry Pi 4. In a child, none of that reaches the application.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from edgefuse.artifact.source import ModelSource
from edgefuse.config.spec import Place
from edgefuse.errors import ModelError
from edgefuse.models.child import Child
from edgefuse.models.engine import Tensor, brief
from edgefuse.models.litert import CPU, TfliteFile
from edgefuse.models.places import TARGETS

_SPLIT = re.compile(r"(\d+) operations will run on the GPU, and the remaining")
_LOGGED_ERROR = re.compile(r"^(?:ERROR:|E\d{4}.*\]) (?:\[.*?\]\s*)?(.+)", re.M)
_compiled: list[Any] = []  # in the child: the model's bytes, the model, and its buffers


class CompiledEngine(TfliteFile):
    """It cannot reset hidden state, so a model that has any fails its reference check."""

    def __init__(self, source: ModelSource, place: Place) -> None:
        if not find_spec("ai_edge_litert"):
            raise ModelError("not installed")
        super().__init__(source)
        self.refuse_tensorflow_ops()
        self.provider = TARGETS[place.use].provider
        self._child = Child()
        try:
            self._is_whole = self._child.call(_compile, self.data, place)
        except ModelError as error:
            # The exception gives no reason; the first error in the log does.
            logged = _LOGGED_ERROR.search(self._child.logged())
            self.close()
            cause = brief(logged[1] if logged else error)
            raise ModelError(f"{self.provider} did not work: {cause}") from None

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = dict(zip(self._input_names, arrays, strict=True))
        for tensor in self.inputs:
            if feed[tensor.name].shape != tensor.single_shape:  # it would take a short one silently
                raise ModelError(
                    f"{self.provider} takes only inputs of shape {tensor.single_shape}"
                )
        outputs = self._child.call(_run, feed, self.outputs)
        return [outputs[name] for name in self._output_names]

    def count_nodes(self) -> dict[str, int]:
        if self._is_whole:
            return {self.provider: self.node_count}
        split = _SPLIT.search(self._child.logged())
        taken = int(split[1]) if split else 0
        return {self.provider: taken, CPU: self.node_count - taken}

    def close(self) -> None:
        self._child.close()


def _compile(data: bytes, place: Place) -> bool:
    """In the child: load the model, and say whether the accelerator takes all of it."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator as Hardware
    from ai_edge_litert.options import Options

    # Given the CPU as well, an absent NPU would pass for a working one.
    hardware = Hardware.NPU if place.use == "litert-npu" else Hardware.GPU | Hardware.CPU
    options = Options(hardware_accelerators=hardware)
    options.gpu_options.enforce_f32 = place.options.get("fp16") != "1"
    model = CompiledModel.from_buffer(data, options=options)
    _compiled[:] = data, model, model.create_input_buffers(0), model.create_output_buffers(0)
    return bool(model.is_fully_accelerated())


def _run(feed: dict[str, np.ndarray], outputs: list[Tensor]) -> dict[str, np.ndarray]:
    """In the child: run the model."""
    _, model, ins, outs = _compiled
    signature = model.get_signature_by_index(0)
    for name, buffer in zip(signature["inputs"], ins, strict=True):
        buffer.write(feed[name])
    model.run_by_index(0, ins, outs)
    found = {}
    for tensor in outputs:
        buffer = outs[signature["outputs"].index(tensor.name)]
        shape = tensor.single_shape
        flat = buffer.read(math.prod(shape), np.dtype(tensor.dtype).type)
        found[tensor.name] = flat.reshape(shape)
    return found
