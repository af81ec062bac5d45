"""The `label` column: class names, or indexes where they cannot be taken for names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.config.values import (
    TRUTH_WORDS,
    CellError,
    Column,
    category_key,
    factorised,
    read_name,
    shown,
)
from edgefuse.data.fields import NameIndex
from edgefuse.errors import choices


class ClassIndex:
    """Finds a class by its name. A spreadsheet turns 007 into 7 and yes into true."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._index: dict[str | None, int] = {name: k for k, name in enumerate(classes)}
        self._by_spelling = NameIndex(classes)
        self._by_meaning = NameIndex(classes, _meaning)

    def find(self, cell: Any) -> int | None:
        """Return the class that a cell names, -1 if it is empty, or None if it is anything else."""
        text = cell if isinstance(cell, str) else read_name(cell)
        if name := self._by_spelling.find(text):
            return self._index[name]
        return self._index.get(self._by_meaning.find(text)) if category_key(text) else -1


def read_labels(
    column: Column, classes: Sequence[str], from_text: bool, by_index: bool = True
) -> np.ndarray:
    """Return each row's index into `classes`, or -1 where it has no label; shape (rows,)."""
    if isinstance(column, np.ndarray) and column.ndim == 2 and column.shape[1] > 1:
        raise CellError(
            f"expected one label a row, but the array has shape {column.shape}. "
            "For one-hot labels, pass label.argmax(axis=1); if several classes may be true at "
            "once, set `multi_label: true`."
        )
    given, codes = factorised(column)
    # Where classes are numbers, a number in text is a name. Only an array may hold indexes.
    has_numbers = any(name.lstrip("-").replace(".", "", 1).isdigit() for name in classes)
    named: list[Any] = list(map(ClassIndex(classes).find, given))  # each distinct cell as a name
    indexed: list[Any] = []  # and as an index; None where it is not one
    for cell, k in zip(given, named, strict=True):
        key = category_key(cell)
        is_index = key.isdecimal() and read_name(cell)[0].isdigit() and int(key) < len(classes)
        is_name = has_numbers and (from_text or isinstance(cell, str | bytes))
        indexed.append(-1 if k == -1 else int(key) if is_index and not is_name else None)
    if None not in named and (None in indexed or named == indexed):
        return np.array(named, np.int64)[codes]
    if None in named and None not in indexed:
        if not by_index:
            raise CellError(
                "a class was removed, so the indexes have moved. Write the class names."
            )
        return np.array(indexed, np.int64)[codes]
    are_names = None not in named
    for row, i in enumerate(codes):
        if are_names and named[i] != indexed[i]:
            raise CellError(
                f"label {given[i]} could mean {classes[named[i]]!r}, or be the index of "
                f"{classes[indexed[i]]!r}. Write the class names, as text.",
                row,
            )
        if named[i] is None and indexed[i] is None:
            problem = "is not a class"
            if not isinstance(given[i], str):
                problem += f", nor an index from 0 to {len(classes) - 1}. Use NaN for no label"
            raise CellError(f"label {shown(given[i])} {problem}. {choices(given[i], classes)}", row)
    i = named.index(None)
    problem = f"label {shown(given[i])} mixes names with indexes. {choices(given[i], classes)}"
    raise CellError(problem, int((codes == i).argmax()))


def _meaning(text: str) -> str:
    """Return one key for 7 and 007, and for yes and true. A class called T or N stays itself."""
    key = category_key(text)
    return TRUTH_WORDS.get(key, key) if len(key) > 1 else key
