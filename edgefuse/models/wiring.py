"""Connects a signal's `reads`, `constants`, `state` and `output` to a model's tensors."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from edgefuse.config.spec import SignalSpec
from edgefuse.errors import ModelError, choices
from edgefuse.models.engine import Engine, Tensor, show_shape
from edgefuse.models.families import in_reading_order
from edgefuse.models.inputs import Preparer


class Wiring:
    """Checks that every input is fed once. The engine takes readings, then constants, then state.

    Attributes
    ----------
    state : pairs of an input and the output that feeds it
    outputs : just one, unless it is a detector
    batch : the size of the inputs' batch axis: -1 if it is open, 0 if there is none
    may_stack : many rows may be tried in one call
    """

    def __init__(self, name: str, spec: SignalSpec, engine: Engine) -> None:
        inputs = {tensor.name: tensor for tensor in engine.inputs}
        outputs = {tensor.name: tensor for tensor in engine.outputs}
        reads = readings_by_input(name, spec, inputs)
        self.state = [
            (inputs[to], _named(source, outputs, "state", "output"))
            for to, source in spec.state.items()
        ]
        if spec.traits.has_boxes:
            self.outputs = in_reading_order(engine.outputs)
            picture = inputs[next(iter(reads))].single_shape
            self.batch = picture[0] if len(picture) == 4 else 0
        else:
            self.outputs = [_output(spec, outputs)]
            self.batch = _batch([inputs[key] for key in reads], self.outputs[0])
        has_sequence = spec.state or spec.keep_state or spec.window
        self.may_stack = self.batch == -1 and engine.takes_batches and not has_sequence
        self.preparers: list[Preparer] = []
        for key, reading in reads.items():
            tensor = inputs[key]
            shape = tensor.shape or ()
            if self.batch:
                shape = (1, *shape[1:])
            preparer = Preparer(name, reading, tensor, shape, spec.inputs.get(key, spec.input))
            if isinstance(spec.reads, tuple):
                self.preparers += _side_by_side(preparer, spec.reads)
            else:
                self.preparers.append(preparer)
        self.constants = [_constant(inputs[key], values) for key, values in spec.constants.items()]
        engine.select(
            [*reads, *spec.constants, *spec.state],
            [tensor.name for tensor in self.outputs] + [*spec.state.values()] * spec.keep_state,
            spec.keep_state,
        )

    def initial_state(self) -> list[np.ndarray]:
        return [_constant(tensor, (0,)) for tensor, _ in self.state]


def _side_by_side(whole: Preparer, readings: tuple[str, ...]) -> list[Preparer]:
    """Give each reading its own part of an input's last axis, as wide as `input.size` says."""
    spec = whole.spec
    shape = whole.shape
    widths = spec.size or (1,) * len(readings)
    if len(widths) != len(readings) or shape[-1:] not in ((None,), (sum(widths),)):
        raise ModelError(
            f"`reads` lists {len(readings)} readings of {sum(widths)} numbers in all, but the "
            f"model takes {show_shape(shape)}. If one holds several, give each one's count as "
            "`input: {size: [...]}`."
        )
    means, stds = (
        np.split(np.broadcast_to(x, sum(widths)), np.cumsum(widths))
        for x in (whole.mean, whole.std)
    )
    return [
        Preparer(
            whole.signal,
            reading,
            whole.tensor,
            (*shape[:-1], width),
            replace(spec, mean=tuple(mean), std=tuple(std), size=()),
        )
        for reading, width, mean, std in zip(readings, widths, means, stds, strict=False)
    ]


def _named(name: str, tensors: dict[str, Tensor], key: str, role: str) -> Tensor:
    if name not in tensors:
        raise ModelError(f"`{key}`: the model has no {role} {name!r}. {choices(name, tensors)}")
    return tensors[name]


def readings_by_input(name: str, spec: SignalSpec, inputs: dict[str, Tensor]) -> dict[str, str]:
    """Return the reading that feeds each input, leaving out constants and state."""
    for tensor in inputs.values():
        if not tensor.is_numeric:
            raise ModelError(
                f"input {tensor.name!r} takes {tensor.dtype}, which is unsupported: only numbers "
                "will do. Export the model without the step that encodes text, or run it "
                "yourself and leave out `model`."
            )
    reads = spec.reads if isinstance(spec.reads, dict) else {}
    for key in ("inputs", "constants", "state", "reads"):
        for tensor_name in reads if key == "reads" else getattr(spec, key):
            _named(tensor_name, inputs, key, "input")
    fed = [*reads, *spec.constants, *spec.state]
    for tensor_name in fed:
        if fed.count(tensor_name) > 1:
            raise ModelError(f"input {tensor_name!r} is fed twice. Keep one of the two.")
    unfed = [tensor for key, tensor in inputs.items() if key not in fed]
    if not isinstance(spec.reads, dict) and len(unfed) == 1:
        return {unfed[0].name: spec.reads if isinstance(spec.reads, str) else name}
    if unfed:
        raise ModelError(
            f"the model has several inputs; say what feeds {_listed(unfed)}. Use `reads: "
            "{INPUT: READING}`, `constants: {INPUT: VALUE}` or `state: {INPUT: OUTPUT}`."
        )
    if not reads:
        raise ModelError("no input of the model is left for a reading.")
    return reads


def _output(spec: SignalSpec, outputs: dict[str, Tensor]) -> Tensor:
    if spec.output is not None:
        found = [_named(spec.output, outputs, "output", "output")]
    else:
        found = [tensor for key, tensor in outputs.items() if key not in spec.state.values()]
    if len(found) > 1:  # a classifier often gives its label beside its scores
        found = [tensor for tensor in found if tensor.is_label == (spec.kind == "category")]
    if len(found) != 1:
        listed = _listed(list(outputs.values()))
        raise ModelError(f"the model has several outputs; choose with `output:` from {listed}.")
    if not found[0].is_numeric and found[0].dtype != "map":
        raise ModelError(f"output {found[0].name!r} holds {found[0].dtype}; expected numbers.")
    return found[0]


def _batch(inputs: list[Tensor], output: Tensor) -> int:
    """Return the size of the inputs' batch axis: -1 if it is open, 0 if there is none.

    A first axis is a batch when the output has it too. Otherwise it may be time, or channels.
    """
    firsts = {tensor.shape[0] if tensor.shape and tensor.shape[1:] else 0 for tensor in inputs}
    if len(firsts) != 1:
        return 0
    first = firsts.pop()
    shape = output.shape
    if first is None:
        return -1 if not shape or shape[0] is None else 0
    is_rows = output.dtype == "map" or (shape and (shape[1:] or output.is_label))
    return first if is_rows and (not shape or shape[0] == first) else 0


def _constant(tensor: Tensor, values: tuple[float, ...]) -> np.ndarray:
    shape = (len(values),) if tensor.shape == (None,) else tensor.single_shape
    if len(values) not in (1, math.prod(shape)):
        raise ModelError(
            f"`constants` gives {len(values)} values for {_listed([tensor])}. Give one, or all."
        )
    return np.asarray(tensor.quantise(np.resize(np.array(values, float), shape)))


def _listed(tensors: list[Tensor]) -> str:
    return ", ".join(f"{t.name!r} ({t.dtype} {show_shape(t.shape)})" for t in tensors)
