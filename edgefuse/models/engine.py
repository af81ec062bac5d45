"""What a back end offers: named tensors in, named tensors out, and where it runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edgefuse.config.spec import SignalSpec

Shape = tuple[int | None, ...]  # None: the model leaves that axis open


@dataclass
class LoadOptions:
    """Choices made by whoever loads a model. None of them is ever read from an artifact."""

    libraries: Mapping[str, str] = field(
        default_factory=dict
    )  # a delegate's or plugin's path, by `use`
    cache_dir: Path | None = None  # for compiled engines; nothing is written without it
    trusted: bool = False  # the loader chose the back ends, so any option may be used


@dataclass
class Placement:
    """Where a model really runs."""

    place: str  # the entry of `place:` that worked
    provider: str  # the provider or delegate that it stands for
    nodes: dict[str, int]  # by provider, counted after the library has optimised the graph
    rejected: dict[str, str] = field(default_factory=dict)  # earlier entries, with reasons
    device: str = "cpu"  # "cpu", "gpu" or "npu", which tells the profiler what meter sees it

    def __str__(self) -> str:
        return "nodes: " + ", ".join(
            f"{count} on {provider}" for provider, count in self.nodes.items()
        )


@dataclass(frozen=True)
class Tensor:
    """A model's input or output."""

    name: str
    shape: Shape | None  # None: not even the rank is declared
    dtype: str  # numpy's name, "map" for a ZipMap, or the library's name for anything else
    scale: float = 0.0  # 0 unless quantised
    zero_point: int = 0

    @property
    def is_numeric(self) -> bool:
        return self.dtype.startswith(("float", "int", "uint", "bool"))

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_label(self) -> bool:
        """Whether it holds text or whole numbers that stand for no real ones."""
        return not (self.scale or self.dtype.startswith(("float", "map")))

    @property
    def units(self) -> tuple[str, float, int]:
        """Equal for two tensors in which the same numbers mean the same."""
        return self.dtype, self.scale, self.zero_point

    @property
    def single_shape(self) -> tuple[int, ...]:
        """Its shape, with 1 for each open axis."""
        return tuple(1 if size is None else size for size in self.shape or ())

    def quantise(self, values: np.ndarray) -> np.ndarray:
        """Turn real values into this tensor's type, saturating rather than wrapping."""
        if not self.scale:
            return values.astype(self.dtype, copy=False)
        low, high = integer_range(self.dtype)
        real = values.astype(np.promote_types(self.dtype, np.float32), copy=False)
        steps = np.rint(real / self.scale) + self.zero_point
        return np.minimum(np.maximum(steps, low), high).astype(self.dtype)

    def dequantise(self, raw: np.ndarray) -> np.ndarray:
        """Turn this tensor's contents into real float32 values."""
        values = raw.astype(np.float32, copy=False)  # widen first: int8 would wrap
        return (values - self.zero_point) * self.scale if self.scale else values


class Engine:
    """One model, loaded on one back end."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    provider: str
    takes_batches = False  # an open first axis may be given many rows
    is_quantised: bool  # anywhere inside, so that kernels may round differently

    def adapt(self, spec: SignalSpec) -> SignalSpec:
        """Return a signal's keys as they apply to this build of its model."""
        return spec

    def select(self, inputs: Sequence[str], outputs: Sequence[str], keep_state: bool) -> None:
        """Fix the order of the arrays that `run` takes and returns."""
        self._input_names = inputs
        self._output_names = outputs
        self._keep_state = keep_state

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run on arrays of exactly the right type. Safe from several threads."""
        raise NotImplementedError

    def count_nodes(self) -> dict[str, int]:
        """Count nodes by provider. Called once, after the first run."""
        return {self.provider: 1}

    def reset(self) -> None:
        """Forget hidden state, if the library has any and can."""

    def cancel(self) -> None:
        """Stop the runs in progress, if the library can."""

    def close(self) -> None:
        """Release the model without waiting for a run."""


@functools.cache
def integer_range(dtype: str) -> tuple[int, int]:
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def show_shape(shape: Shape | None) -> str:
    if shape is None:
        return "any shape"
    return "(" + ", ".join("any" if size is None else str(size) for size in shape) + ")"


def brief(error: BaseException | str) -> str:
    """Put a library's message on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
