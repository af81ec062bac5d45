"""The `label` column of a multi-label problem: which classes are true on each row."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np

from edgefuse.config.values import CellError, Column, each, read_name, shown, truth
from edgefuse.data.labels import ClassIndex
from edgefuse.data.lines import parse_json
from edgefuse.errors import choices

_FORMS = 'Give names as "a;b" or ["a", "b"], [] for none, or a 0 or 1 for every class.'
_PRINTED_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,;'"][^,;'"]*)""")


class LabelSets:
    """Reads labels as float32 with a column per class: 1, 0, or NaN where it is unknown."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self._find = lru_cache(1024)(ClassIndex(classes).find)

    def read_column(self, column: Column) -> np.ndarray:
        """Return (rows, classes)."""
        shape = (len(column), len(self.classes))
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf" and column.ndim > 1:
            if column.shape != shape:
                raise CellError(f"expected a 0/1 matrix of shape {shape}, not {column.shape}.")
            if ((column == 0) | (column == 1) | np.isnan(column)).all():
                return column.astype(np.float32)
            column = [dict(zip(self.classes, row, strict=True)) for row in column]
        read_text = lru_cache(256)(self.read)
        rows = each(column, lambda x: read_text(x) if isinstance(x, str) else self.read(x))
        return np.array(rows, np.float32).reshape(shape)

    def read(self, cell: Any) -> np.ndarray:
        """Return (classes,) for one cell; all NaN if it is empty."""
        items = self._items(cell.tolist() if isinstance(cell, np.ndarray) else cell)
        if isinstance(items, dict):  # a class that it leaves out is unknown
            return self._marked(items.items(), np.nan)
        if len(items) == len(self.classes) and None not in (marks := list(map(_mark, items))):
            are_names = all(isinstance(x, str) and self._is_class(x) for x in items)
            if not (are_names and len(set(items)) == len(items)):
                return np.array(marks, np.float32)
        return self._marked(zip(items, repeat(1)), 0)

    def _items(self, cell: Any) -> list[Any] | dict[Any, Any]:
        """Return a cell as a list of names or of marks, or as {name: mark}."""
        if isinstance(cell, dict | list | tuple | set | frozenset):
            return cell if isinstance(cell, dict) else list(cell)
        text = cell.strip() if isinstance(cell, str) else read_name(cell)
        if self._find(text) is not None:
            return [text] if self._is_class(text) else {}
        if text[0] + text[-1] not in ("[]", "{}", "()"):
            return [name for name in re.split(";" if ";" in text else "[,|]", text) if name.strip()]
        try:
            return parse_json(text)
        except CellError:  # a data frame saves a list or an array as Python prints it
            items = ["".join(match).strip() for match in _PRINTED_ITEM.findall(text[1:-1])]
            return items[0].split() if len(items) == 1 and not self._is_class(items[0]) else items

    def _is_class(self, text: str) -> bool:
        return self._find(text) not in (None, -1)

    def _marked(self, marks: Iterable[tuple[Any, Any]], others: float) -> np.ndarray:
        row = np.full(len(self.classes), others, np.float32)
        for name, mark in marks:
            if not self._is_class(text := name if isinstance(name, str) else read_name(name)):
                raise CellError(
                    f"label {shown(name)} is not a class. {_FORMS} {choices(name, self.classes)}"
                )
            if (value := _mark(mark)) is None:
                raise CellError(
                    f"{text!r} is marked {shown(mark)}. Use 1, 0, or NaN where it is unknown."
                )
            row[self._find(text)] = value
        return row


def _mark(value: Any) -> float | None:
    return value if type(value) in (int, float) and value in (0, 1) else truth(value)
