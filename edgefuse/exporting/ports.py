"""The graph's inputs: what each takes, and how that becomes what the fuser takes."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from edgefuse.exporting.graph import Graph
from edgefuse.exporting.tracing import Traced
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.screen import Screen
from edgefuse.fusion.softmax import sigmoid, softmax
from edgefuse.health.ranges import OutputRange

ROWS = "rows"


class Port:
    """The input of a numeric signal, or of one whose model the caller runs."""

    def __init__(self, signal: Any, signal_map: SignalMap, fitted: OutputRange | None) -> None:
        self.name = signal.name
        self.signal = signal
        self._map = signal_map
        self._fitted = fitted

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers in a row. Two classes with no model may come as one number or as two."""
        return self.signal.widths[:1] if self.signal.spec.model else self.signal.widths

    def traced(self, graph: Graph) -> Any:
        """Declare it, and return the fuser's input (rows, n), NaN where it is refused."""
        if len(self.widths) == 1:
            return self.signal.view_table(Traced.input(graph, self.name, ROWS, self.widths[0]))[0]
        given = Traced.input(graph, self.name, ROWS, "1 or 2")
        both, is_one = given.widened(2)
        return np.where(is_one, *(self.signal.view_table(x)[0] for x in (both[:, 1:], both)))

    def description(self) -> dict[str, Any]:
        """Return what a caller needs to know of it, for the graph's metadata."""
        spec = self.signal.spec
        names = spec.labels or spec.classes
        columns = {"columns": names} if names else {}
        return {"kind": spec.kind, "width": self.widths[0], **columns}

    def drawn(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        """Return made-up inputs (rows, width), of about the size that fitting saw."""
        x = rng.standard_normal((n_rows, self.widths[0])) * rng.uniform(0.3, 3, (n_rows, 1))
        traits = self.signal.spec.traits
        gallery = self.signal.gallery
        if gallery is not None:
            return rng.choice(gallery.vectors, n_rows) + x / (3 * x.shape[1] ** 0.5)
        if self._map.zero is not None:
            is_softmax = traits.is_probability and not self._map.odds and x.shape[1] > 1
            return softmax(2 * x) if is_softmax else sigmoid(2 * x)
        if self._fitted is None or self._fitted.is_log_odds:
            return 2 * x
        return self._fitted.low + (self._fitted.high - self._fitted.low) * (0.5 + x / 6)

    def column(self, x: np.ndarray) -> np.ndarray:
        """Return inputs (rows, width) as the runtime takes them."""
        return x


class CategoryPort(Port):
    """Takes the index of a category's value, or for a cyclic one the number itself."""

    def traced(self, graph: Graph) -> Any:
        x: Any = Traced.input(graph, self.name, ROWS, 1)
        if (period := self._map.period) is None:
            n_values = len(self._map.values)
            x = x[:, 0]
            return self._map.look_up(np.where((x >= 0) & (x < n_values), x, n_values))
        spec = self.signal.spec
        screen = Screen(spec.range)
        with contextlib.suppress(TypeError, ValueError):  # a word cannot reach a graph
            screen = Screen(spec.range, float(spec.missing_value))
        turns = np.where(screen.refuses(x), np.nan, np.fmod(x[:, 0], period) / period)
        return self._map.look_up(turns - np.floor(turns))

    def description(self) -> dict[str, Any]:
        known = {"period": self._map.period} if self._map.period else {"values": self._map.values}
        return {"kind": self.signal.spec.kind, "width": 1, **known}

    def drawn(self, rng: np.random.Generator, n_rows: int) -> np.ndarray:
        return np.floor(rng.random((n_rows, 1)) * (self._map.period or len(self._map.values)))

    def column(self, x: np.ndarray) -> np.ndarray:
        if self._map.period is not None:
            return x
        index = np.nan_to_num(x[:, 0], nan=-1).astype(int)
        return np.array([*self._map.values, ""])[index]
