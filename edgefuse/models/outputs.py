"""Turns what an engine returns into real float32 numbers, or into detections."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.config.spec import Format, SignalSpec, WindowSpec
from edgefuse.errors import ModelError
from edgefuse.models.detections import Detections, Size
from edgefuse.models.engine import Tensor
from edgefuse.models.families import possible_formats, read_detections
from edgefuse.models.inputs import side_axes
from edgefuse.models.wiring import Wiring


class PlainOutput:
    """One tensor, made flat. With `window`, it has a row for each frame of sound, to be pooled.

    Attributes
    ----------
    names : a ZipMap's keys, once it has run
    """

    names: tuple[str, ...] = ()

    def __init__(self, tensor: Tensor, window: WindowSpec | None) -> None:
        self.tensor = tensor
        self._window = window

    def decode(self, raw: Sequence[Any], input_shape: tuple[int, ...]) -> np.ndarray:
        """Take the outputs in the engine's units."""
        if self.tensor.dtype == "map":
            self.names = self.names or tuple(map(str, raw[0][0]))
            return np.array([value for row in raw[0] for value in row.values()], np.float32)
        values = self.tensor.dequantise(raw[0])
        return self.pool(values.reshape(-1, _last_size(values))) if self._window else values.ravel()

    def pool(self, outputs: Any) -> np.ndarray:
        """Join the outputs (windows, width) of one sound into (width,)."""
        return outputs[0] if len(outputs) == 1 else (self._window or WindowSpec()).join(outputs)


def _last_size(raw: np.ndarray) -> int:
    # Convolutions leave (1, classes, 1, 1); a detector of speech may give (1, frames, 1).
    return raw.size if raw.ndim in (0, 4) and raw.shape[-2:] in ((), (1, 1)) else raw.shape[-1]


class DetectorOutput:
    """A detector's tensors, read in the signal's `format`."""

    def __init__(self, spec: SignalSpec, wiring: Wiring) -> None:
        if spec.format is None or not spec.labels:
            raise ModelError("a detector needs its `format` and `labels`, which `fit` fills in.")
        self._tensors = wiring.outputs
        self._n_labels = len(spec.labels)
        self._fitted: Format = spec.format
        self._format: Format | None = None
        self._sides = side_axes(wiring.preparers[0].channel_axis)

    def decode(self, raw: Sequence[np.ndarray], input_shape: Any) -> Detections:
        """Take the outputs in the engine's units."""
        size = input_shape[self._sides]
        arrays = [tensor.dequantise(x) for tensor, x in zip(self._tensors, raw, strict=True)]
        self._format = self._format or self._format_of(arrays, size)
        return read_detections(self._format, arrays, self._n_labels, size)

    def _format_of(self, arrays: Sequence[np.ndarray], size: Size) -> Format:
        """A build for an accelerator may gain or lose the step that lists the boxes."""
        if self._tensors[0].dtype == "boxes":  # as the Hailo engine lists them
            return "end2end"
        found = possible_formats(self._tensors, arrays, size, self._n_labels, "")
        is_other = len(found) == 1 and "ssd" in (found[0], self._fitted)
        return found[0] if is_other else self._fitted
