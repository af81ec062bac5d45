"""A signal is a view of a node's output: checked, and in the form that its calibration takes."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.config.spec import OUTPUT_SUFFIX, Config
from edgefuse.config.values import (
    CellError,
    Column,
    as_numbers,
    category_key,
    category_keys,
    each_distinct,
)
from edgefuse.errors import ModelError, ReadingError
from edgefuse.fusion import reasons
from edgefuse.fusion.gallery import Gallery, is_unrecognisable
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.screen import Faults, Screen, any_fault
from edgefuse.models.boxes import Selection
from edgefuse.runtime.nodes import Node, reading_screen
from edgefuse.runtime.readings import read_column


class Signal:
    """What every signal has. `open_signals` picks the subclass.

    Attributes
    ----------
    index : its position among the config's signals
    nodes : `node`, after the detector of its crop if it has one
    shows : the node whose boxes a decision lists for it, and which of them; or None
    """

    shows: tuple[Node, Selection] | None = None
    widths: tuple[int, ...] = (1,)

    def __init__(
        self,
        config: Config,
        name: str,
        node: Node,
        gallery: Gallery | None = None,
        signal_map: SignalMap | None = None,
    ) -> None:
        """Without `gallery`, an embedding stays as it is."""
        self.name = name
        self.spec = config.signals[name]
        self.index = list(config.signals).index(name)
        self.node = node
        self.nodes = (node.detector, node) if node.detector else (node,)
        self.reading = node.readings[0]
        self.model = node.model
        self.gallery = gallery
        self._config = config
        self._map = signal_map

    def view(self, column: Column) -> tuple[np.ndarray | None, Faults]:
        """Return its entry of `Outputs.values`, and why any rows are refused here.

        What float32 cannot hold is refused as not finite, so callers silence numpy's warnings.
        """
        raise NotImplementedError

    @cached_property
    def given(self) -> Signal:
        """Its stand-in wherever the caller gives `NAME.output` in place of running its model."""
        assert self.model is not None
        return GivenSignal(self._config, self.name, self.model.width, self.gallery, self._map)


class CategorySignal(Signal):
    """A signal whose output is a name."""

    def view(self, column: Column) -> tuple[np.ndarray, Faults]:
        try:
            keys = category_keys(column)
        except CellError as error:
            raise ReadingError(f"signal {self.name!r}: {error}") from None
        faults = {}
        if self.spec.missing_value is not None:
            keys[keys == category_key(self.spec.missing_value)] = ""
        if self.spec.range is not None:
            faults[reasons.OUT_OF_RANGE] = each_distinct(keys, self._is_out_of_range, bool)
            keys[faults[reasons.OUT_OF_RANGE]] = ""
        return keys, faults

    def _is_out_of_range(self, key: str) -> bool:
        try:
            return bool(key and Screen(self.spec.range).reason(np.array(float(key))))
        except ValueError:
            return True


class NumericSignal(Signal):
    """A signal whose output is numbers. `widths` says how many; it is empty if any will do."""

    def __init__(self, config: Config, name: str, node: Node, *fitted: Any) -> None:
        super().__init__(config, name, node, *fitted)
        spec = self.spec
        traits = spec.traits
        n_classes = len(config.classes_of(name))
        fitted_width = self._map.width if self._map else None
        self._labels = None
        self._widens = False
        if spec.map is not None:
            from edgefuse.models.label_map import LabelMap

            self._labels = LabelMap(config, name)
            self.widths = (self._labels.width,)
        elif traits.has_gallery:
            self.widths = () if self.gallery is None else (self.gallery.vectors.shape[1],)
        elif not traits.is_value and fitted_width != 1:
            # One number serves for two classes. Only a raw score is fitted on it as it is.
            is_pair = n_classes == 2 and not config.multi_label
            self.widths = (2, 1) if is_pair else (n_classes,)
            self._widens = is_pair and (traits.holds_prior or fitted_width == 2)

        if node.detector and node.crop:
            self.shows = node.detector, node.crop
        if self.model and traits.has_boxes and self._labels:
            self.shows = node, Selection(spec.labels or (), list(self._labels.used))

        # The fuser screens what it is given. Here it is needed only where that would be too late.
        self._screen = Screen(is_output=True) if self.model else reading_screen(node.spec, True)
        self._is_screened = bool(spec.model or self._labels or traits.has_gallery or spec.range)
        self._is_screened |= spec.missing_value is not None
        if self.model and self.widths and self.model.width not in self.widths:
            raise ModelError(
                f"signal {name!r}: {spec.model} returns {self.model.width} numbers; expected "
                f"{self._expected}. Check `classes`, or pick another output with `output:`."
            )

    def view(self, column: Column) -> tuple[np.ndarray | None, Faults]:
        if (x := self._table(column)) is None:
            return None, {}
        # The first value settles most tables, with no pass over the rest.
        if not self.model and x.size and math.isnan(x.item(0)) and np.isnan(x).all():
            return None, {}
        return self.view_table(x)

    def view_table(self, x: np.ndarray) -> tuple[np.ndarray, Faults]:
        """`view` for float32 (rows, one of `widths`). Refused rows become NaN."""
        faults: Faults = {}
        if self._is_screened and not self._screen.is_clear(x):
            faults = self._screen.faults(x)
            x = np.where(any_fault(faults)[:, None], np.float32(np.nan), x)
        if self.gallery is not None:
            if (direction := self.gallery.unrecognisable) is not None:
                faults[reasons.UNRECOGNISABLE] = is_unrecognisable(x, direction)
                x = np.where(faults[reasons.UNRECOGNISABLE][:, None], np.float32(np.nan), x)
            x = self.gallery.similarity(x)
        elif self._labels is not None:
            x = self._labels(x)
        elif self._widens and x.shape[1] == 1:
            first = 1 - x if self.spec.traits.is_probability else 0 * x  # NaN stays NaN
            x = np.concatenate((first, x), axis=1)
        return x, faults

    def _table(self, column: Column) -> np.ndarray | None:
        """Return float32 (rows, width), NaN where a row is empty; None if all are."""
        if isinstance(column, np.ndarray) and column.dtype != object:
            x = as_numbers(column)
            if x is not None and (width := self._width_of(x.shape[1:])):
                return x.reshape(len(x), width).astype(np.float32, copy=False)
        cells = [self._numbers(cell) for cell in column]
        if not (given := [x for x in cells if x is not None]):
            return None
        if len(given) < len(cells):
            cells = [given[0] * np.nan if x is None else x for x in cells]
        try:
            return np.array(cells, np.float32)
        except ValueError:
            raise self._wrong("rows of different lengths") from None

    def _numbers(self, cell: Any) -> np.ndarray | None:
        """Return one row's output as (width,); None if it has none."""
        if cell is None:
            return None
        if hasattr(cell, "keys") and self.spec.traits.per_class:
            cell = self._by_name(cell)
        if (x := as_numbers(cell)) is None:
            raise self._wrong(f"{cell!r:.60}")
        if (x.ndim < 2 and x.size in self.widths) or self._width_of(x.shape):
            return x.ravel()
        if not x.ndim and np.isnan(x):
            return None
        raise self._wrong(f"shape {x.shape}")

    def _width_of(self, shape: tuple[int, ...]) -> int:
        """Return the numbers in one row's output of this shape; 0 if it is not a right one."""
        width, *others = [size for size in shape if size != 1] or [1]
        return 0 if others or (self.widths and width not in self.widths) else width

    def _by_name(self, output: Any) -> Any:
        """Put the values of a mapping or a pandas Series in the order of its columns."""
        from edgefuse.config.matching import values_by_name

        columns = self._config.columns_of(self.name)
        keys = self.spec.traits.has_boxes, bool(self.spec.model)
        return read_column(f"signal {self.name!r}", values_by_name, output, columns, *keys)

    @property
    def _expected(self) -> str:
        if self.spec.traits.has_gallery:
            return f"{self.widths[0]} numbers, like its gallery" if self.widths else "a vector"
        if self._labels is not None:
            return f"{self.widths[0]} numbers, one for each of its labels"
        if self.widths == (1,):
            return "1 number" if self.spec.traits.is_value else "1 number, as in fitting"
        either = ", or 1 for the second class" if len(self.widths) == 2 else ""
        return f"{self.widths[0]} numbers, one per class{either}"

    def _wrong(self, found: str) -> ReadingError:
        return ReadingError(f"signal {self.name!r}: got {found}; expected {self._expected}.")


class GivenSignal(NumericSignal):
    """A signal whose model ran elsewhere. Its reading, `NAME.output`, is what that model gave."""

    def __init__(self, config: Config, name: str, width: int, *fitted: Any) -> None:
        spec = replace(config.signals[name], range=None, missing_value=None, timeout_ms=None)
        super().__init__(config, name, Node(name, spec, (name + OUTPUT_SUFFIX,)), *fitted)
        self._width = width
        self.widths = (width, 3 - width) if self._widens else (width,)

    def _numbers(self, cell: Any) -> np.ndarray | None:
        """It also takes a detector's own tensors, or a row for each window of a sound."""
        spec = self.spec
        x = None if cell is None or hasattr(cell, "keys") else as_numbers(cell)
        is_flat = x is not None and (x.size <= self._width or x.ndim < 2)
        if is_flat or cell is None or hasattr(cell, "keys"):
            return super()._numbers(cell)
        if x is not None and spec.window and x.shape[-1] == self._width:
            cell = spec.window.join(x.reshape(-1, self._width))
        elif spec.format is not None:
            from edgefuse.models.families import best_scores

            is_many = isinstance(cell, list | tuple) and (x is None or x.ndim > 3)
            try:
                cell = best_scores(spec.format, cell if is_many else [x], self._width)
            except (ValueError, TypeError, IndexError) as error:
                raise self._wrong(f"what are not tensors in the format {spec.format}") from error
        return super()._numbers(cell)
