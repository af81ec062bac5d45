"""An array that writes down, as ONNX nodes, whatever numpy is asked to do with it.

It uses numpy's dispatch protocols (NEP 13 and 18). Each carries an example of one row, so that
numpy itself works out shapes and types. The first axis stands for any number of rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from edgefuse.exporting.graph import Graph, graph_type, onnx_type

_UFUNCS = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.floor: "Floor",
    np.maximum: "Max",
    np.minimum: "Min",
}
_COMPARISONS = {
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.equal: "Equal",
}
_REDUCTIONS: dict[Any, str] = {
    np.add: "ReduceSum",
    np.multiply: "ReduceProd",
    np.maximum: "ReduceMax",
    np.minimum: "ReduceMin",
}
_LOGIC: dict[Any, str] = {
    **dict.fromkeys((np.logical_and, np.bitwise_and, np.multiply, np.minimum), "And"),
    **dict.fromkeys((np.logical_or, np.bitwise_or, np.add, np.maximum), "Or"),
    **dict.fromkeys((np.logical_not, np.invert), "Not"),
}


class Traced(NDArrayOperatorsMixin):
    """A value in a `Graph`. Updating it in place renames it."""

    def __init__(self, graph: Graph, name: str, example: Any) -> None:
        self.graph = graph
        self.name = name
        self.example = np.asarray(example)

    @classmethod
    def input(
        cls, graph: Graph, name: str, rows: str, width: int | str, default: float | None = None
    ) -> Any:
        """Declare a float32 input (rows, width). One whose width is a name must be `widened`."""
        graph.input(name, (rows, width), default)
        return cls(graph, name, np.ones((1, 1 if isinstance(width, str) else width), np.float32))

    T = property(lambda self: self._node("Transpose", self.example.T, [self]))
    shape = property(lambda self: self.example.shape)
    ndim = property(lambda self: self.example.ndim)
    size = property(lambda self: self.example.size)
    dtype = property(lambda self: self.example.dtype)

    def __len__(self) -> int:
        return len(self.example)

    def __bool__(self) -> bool:
        raise TypeError("a graph cannot branch on a value")

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("a traced array has no values")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Traced:
        out = options.pop("out", None)
        example = getattr(ufunc, method)(*map(_example, inputs), **options)
        if method == "reduceat":
            result = self._reduced_runs(ufunc, inputs[1])
        elif ufunc is np.fmod:
            result = self._node("Mod", example, inputs, example.dtype, fmod=True)
        elif ufunc is np.isnan:
            result = self != self
        elif ufunc is np.not_equal:
            result = ~np.equal(*inputs)
        elif ufunc in _COMPARISONS:
            common = np.result_type(*map(_example, inputs))
            result = self._node(_COMPARISONS[ufunc], example, inputs, common)
        else:
            table = _LOGIC if example.dtype == bool else _UFUNCS
            result = self._node(table[ufunc], example, inputs, example.dtype)
        return result if out is None else out[0]._become(result)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        """`np.NAME` is the method `_NAME`."""
        return getattr(self, f"_{function.__name__}")(*arguments, **keywords)

    def __getitem__(self, key: Any) -> Traced:
        key = key if isinstance(key, tuple) else (key,)
        n_left = self.ndim - sum(part is not None and part is not ... for part in key)
        x = self
        axis = 0
        for part in key:
            if part is ...:
                axis += n_left
            elif part is None:
                x = x._node("Unsqueeze", np.expand_dims(x.example, axis), [x, [axis]])
                axis += 1
            else:
                index = np.arange(x.shape[axis])[part]
                if not np.array_equal(index, np.arange(x.shape[axis])):
                    x = x.take(index, axis)
                axis += index.ndim
        return x

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        return Traced(self.graph, self._named(self, dtype), self.example.astype(dtype))

    def reshape(self, shape: Sequence[int]) -> Traced:
        example = self.example.reshape(shape)
        return self._node("Reshape", example, [self, shape if -1 in shape else [0, *shape[1:]]])

    def transpose(self, axes: Sequence[int]) -> Traced:
        return self._node("Transpose", self.example.transpose(axes), [self], perm=axes)

    def take(self, columns: np.ndarray, axis: int) -> Traced:
        return self._node("Gather", self.example.take(columns, axis), [self, columns], axis=axis)

    def clip(self, low: Any, high: Any, out: Any = None) -> Any:
        return np.minimum(np.maximum(self, low), high, out=out)

    def sum(self, axis: int, keepdims: bool = False) -> Traced:
        return self._reduced(np.add, axis, keepdims)

    def max(self, axis: int, keepdims: bool = False) -> Traced:
        return self._reduced(np.maximum, axis, keepdims)

    def min(self, axis: int, keepdims: bool = False) -> Traced:
        return self._reduced(np.minimum, axis, keepdims)

    def any(self, axis: int, keepdims: bool = False) -> Traced:
        return self.astype(bool).max(axis, keepdims)

    def all(self, axis: int, keepdims: bool = False) -> Traced:
        return self.astype(bool).min(axis, keepdims)

    def argmax(self, axis: int) -> Traced:
        example = self.example.argmax(axis)
        return self._node("ArgMax", example, [self], np.float32, axis=axis, keepdims=False)

    def widened(self, width: int) -> tuple[Traced, Traced]:
        """Return it as (rows, width), and whether it came with only one column."""
        wide = self._node("Expand", self.example.repeat(width, axis=1), [self, [1, width]])
        return wide, self._node("Shape", [width], [self], start=1) == 1

    def _where(self, mask: Any, yes: Any, no: Any) -> Traced:
        example = np.where(*map(_example, (mask, yes, no)))
        dtype = np.int64 if example.dtype == bool else example.dtype  # no kernel takes booleans
        names = self._named(mask, bool), self._named(yes, dtype), self._named(no, dtype)
        result = Traced(self.graph, self.graph.node("Where", *names), example.astype(dtype))
        return result.astype(example.dtype)

    def _concatenate(self, parts: Sequence[Any], axis: int = 0) -> Traced:
        example = np.concatenate([_example(part) for part in parts], axis)
        return self._node("Concat", example, parts, example.dtype, axis=axis)

    def _take_along_axis(self, table: np.ndarray, index: Traced, axis: int) -> Any:
        """The table's own rows are picked, or else cells of its only row."""
        if axis:
            table = table[0]
        else:
            index = index[(slice(None), *[0] * (index.ndim - 1))]
        example = table.take(index.example, axis=0, mode="clip")
        return self._node("Gather", example, [table, index], axis=0)

    def _searchsorted(self, table: np.ndarray, x: Traced) -> Any:
        return (table < x[..., None]).sum(axis=-1)

    def _reduced_runs(self, join: np.ufunc, starts: np.ndarray) -> Traced:
        """Join each run of columns into one. Runs of like length are padded, and done together."""
        lengths = np.diff(starts, append=self.shape[-1])
        sizes = 2 ** np.ceil(np.log2(lengths)).astype(int)
        parts = []
        for size in np.unique(sizes):
            steps = np.arange(size)
            last = lengths[sizes == size, None] - 1
            runs = self[..., starts[sizes == size, None] + np.minimum(steps, last)]
            if join.identity is not None:
                runs = self._where(steps > last, join.identity, runs)
            parts.append(runs._reduced(join, -1))
        return self._concatenate(parts, -1)[..., np.argsort(np.argsort(sizes, kind="stable"))]

    def _reduced(self, join: np.ufunc, axis: int, keepdims: bool = False) -> Traced:
        """In float32, which holds every count and code exactly."""
        example = join.reduce(self.example, axis, keepdims=keepdims)
        x = self.astype(np.float32)
        inputs, axes = ((x, [axis]), {}) if join is np.add else ((x,), {"axes": [axis]})
        found = self._node(
            _REDUCTIONS[join], np.float32(example), inputs, keepdims=keepdims, **axes
        )
        return found.astype(example.dtype)

    def _node(
        self,
        operator: str,
        example: Any,
        inputs: Sequence[Any],
        dtype: Any = None,
        **attributes: Any,
    ) -> Traced:
        """Apply an operator to inputs that are first given `dtype`, or else keep their own."""
        names = [self._named(x, dtype or np.asarray(_example(x)).dtype) for x in inputs]
        return Traced(self.graph, self.graph.node(operator, *names, **attributes), example)

    def _named(self, x: Any, dtype: Any) -> str:
        if not isinstance(x, Traced):
            return self.graph.constant(np.asarray(x).astype(graph_type(dtype)))
        if graph_type(x.dtype) == graph_type(dtype):
            return x.name
        return self.graph.node("Cast", x.name, to=onnx_type(dtype))

    def _become(self, other: Traced) -> Traced:
        self.name = self._named(other, self.dtype)
        self.example = other.example.astype(self.dtype)
        return self


def _example(x: Any) -> Any:
    return x.example if isinstance(x, Traced) else x
