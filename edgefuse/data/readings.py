"""One column of a table, made into the array that the runtime takes."""

from __future__ import annotations

import json
import math
import os
import struct
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.data import cells
from edgefuse.data.arrays import read_npy
from edgefuse.data.dataset import CellError, Column, NumberFormat, shown
from edgefuse.data.fields import Field, order_parts
from edgefuse.limits import MAX_NESTING

_NUMERIC = "biuf"


def read_column(
    field: Field, column: Column, folder: Path | None, habits: NumberFormat
) -> np.ndarray:
    """Return a reading, check or quality for every row. The result may be read again."""
    if field.role == "category":
        return _categories(column)
    if field.role == "check":
        return cells.distinct(column, cells.truth, np.float64)
    if field.role == "quality":
        return _qualities(column, habits)
    array = _plain_numbers(field, column)
    if array is None:
        values = cells.each(column, lambda cell: read_cell(field, cell, folder, habits))
        return _stack(field, values)
    if len(array):
        _check_width(field, array.shape[1:])
    if field.classes and array.ndim > 1:
        return array.reshape((len(array),) if array[:1].size == 1 else (-1, len(field.classes)))
    return array


def read_part(field: Field, column: Column, habits: NumberFormat) -> np.ndarray:
    """Return a column of one number a row, shape (rows,)."""
    column = cells.single_values(column)
    array = _plain_numbers(field, column)
    if array is not None and array.ndim == 1:
        return array
    return np.array(
        cells.each(column, lambda c: cells.number(None if _is_gap(field, c) else c, habits))
    )


def read_cell(field: Field, cell: Any, folder: Path | None, habits: NumberFormat) -> Any:
    """Return one numeric reading as an array, a float, a file that a model will take, or None."""
    if cells.is_empty(cell) or _is_gap(field, cell):
        return None
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):  # a list, as a data frame saves it
            cell = json.loads(cell) if "," in cell else cell.strip().strip("[]").split()
    if isinstance(cell, str) and (value := cells.parse_number(cell, habits)) is not None:
        cell = value
    elif isinstance(cell, str | os.PathLike):
        path = _find_file(field, str(cell).strip(), folder)
        if field.role == "input":
            return path
        cell = read_npy(path)
    elif isinstance(cell, dict) and cell:
        values = list(cell.values())
        cell = [values[index] for index in order_parts(field, list(map(str, cell)))]
    if not isinstance(cell, list | tuple | dict) and not hasattr(cell, "__array__"):
        cell = cells.number(cell, habits)
        if cell == cell:
            _check_width(field, ())
        return cell if cell == cell else None
    array = _as_numbers(cell, habits)
    if not array.size or (array.dtype.kind == "f" and np.isnan(array).all()):
        return None
    _check_width(field, array.shape)
    return array


def read_quality(cell: Any, habits: NumberFormat) -> float:
    """Return one quality, or NaN where none is given."""
    quality = cells.number(cell, habits)
    if quality < 0 or quality > 1:
        raise CellError(f"a quality must be from 0 to 1, not {quality:g}.")
    return quality


def _qualities(column: Column, habits: NumberFormat) -> np.ndarray:
    array = read_part(Field("", "quality"), column, habits)
    if ((array < 0) | (array > 1)).any():
        cells.each(array, lambda cell: read_quality(cell, habits))
    return array


def _categories(column: Column) -> np.ndarray:
    column = cells.single_values(column)
    if isinstance(column, np.ndarray):
        if column.dtype.kind in _NUMERIC + "U":
            return column
    elif set(map(type, column)) in ({int}, {bool}, {float}):
        array = np.array(column)
        if array.dtype.kind in _NUMERIC:
            return array
    return cells.distinct(column, cells.name, str)


def _is_gap(field: Field, cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() == (field.gap or "").lower()


def _plain_numbers(field: Field, column: Column) -> np.ndarray | None:
    """Convert a column in one go, or return None if its cells need a closer look."""
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in _NUMERIC else None
    given = [cell for cell in column if cell is not None]
    kinds = set(map(type, given))
    if not given or field.role == "input":
        return None
    try:
        if kinds <= {int, float, np.float64}:
            return np.array(column, np.float64)
        (width,) = set(map(len, given))
        if kinds not in ({list}, {np.ndarray}) or not width:
            return None
        if kinds == {list}:
            # Unlike numpy, struct refuses text and nested lists in place of converting them.
            packed = struct.pack(f"{len(given) * width}d", *chain.from_iterable(given))
            values = np.frombuffer(bytearray(packed)).reshape(-1, width)
        else:
            values = np.array(given)
        _check_width(field, values.shape[1:])
    except (ValueError, TypeError, OverflowError, struct.error, CellError):
        return None
    if values.dtype.kind not in _NUMERIC:
        return None
    return values if len(given) == len(column) else _spread(values, column)


def _spread(values: np.ndarray, column: list[Any]) -> np.ndarray:
    """Put the rows of `values` where `column` is not None, and NaN elsewhere."""
    spread = np.full((len(column), *values.shape[1:]), np.nan, np.result_type(values, "f4"))
    spread[[cell is not None for cell in column]] = values
    return spread


def _as_numbers(cell: Any, habits: NumberFormat) -> np.ndarray:
    """Return an array, or nested lists, as an array of numbers."""
    if hasattr(cell, "__array__"):
        if (given := np.asarray(cell)).dtype.kind in _NUMERIC:
            return given
        cell = np.atleast_1d(given).tolist()
    shape, items = [len(cell)], list(cell)
    while (kinds := set(map(type, items))) & {list, tuple}:
        if kinds - {list, tuple} or len(set(map(len, items))) > 1 or len(shape) == MAX_NESTING:
            raise CellError(f"{shown(cell)} is not an array of numbers with even rows.")
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    with suppress(ValueError, OverflowError):
        if all(issubclass(kind, int | float | np.number | np.ndarray) for kind in kinds):
            array = np.array(items)
            if array.dtype.kind in _NUMERIC:
                return array.reshape(*shape, *array.shape[1:])
    return np.array([cells.number(item, habits) for item in items]).reshape(shape)


def _find_file(field: Field, name: str, folder: Path | None) -> Path:
    is_npy = name.lower().endswith(".npy")
    if folder is None or not (is_npy or field.role == "input"):
        forms = "a number or a list of numbers" + ("" if folder is None else ", nor a .npy file")
        raise CellError(f"{shown(name)} is not {forms}. Leave it empty if there is no reading.")
    path = folder / name
    if not os.path.isfile(path):
        raise CellError(f"there is no such file as {shown(name)} in {folder}, nor is it a number.")
    return path


def _check_width(field: Field, shape: tuple[int, ...]) -> None:
    size = math.prod(shape)
    if field.widths and (size not in field.widths or size != max(shape, default=1)):
        or_one = ", or one for the second class" if len(field.widths) > 1 else ""
        found = f"shape {shape}" if len(shape) > 1 else size
        raise CellError(
            f"expected {field.widths[0]} numbers a row, one per class{or_one}, but found {found}. "
            "If the signal knows other classes, list them in its `classes`."
        )


def _stack(field: Field, values: list[Any]) -> np.ndarray:
    """Join the cells that `read_cell` returned into one array, of objects if they differ."""
    rows = [row for row, value in enumerate(values) if value is not None]
    if not rows:
        if field.classes:
            return np.full((len(values), len(field.classes)), np.nan)
        return np.full(len(values), None, object)
    given: list[Any] = [
        v if isinstance(v, Path) else np.asarray(v) for v in values if v is not None
    ]
    forms = [
        (v.shape, v.dtype.kind == "f", v.itemsize) if hasattr(v, "shape") else () for v in given
    ]
    if field.role == "output":
        given = [np.squeeze(value) for value in given]
        for row, value in zip(rows, given, strict=True):
            if value.shape != given[0].shape:
                raise CellError(
                    f"this row holds {value.size} numbers, but earlier rows {given[0].size}.", row
                )
    elif len(set(forms)) > 1 or not forms[0] or (len(rows) < len(values) and not forms[0][1]):
        # Filling gaps with NaN would turn a model's integer input into floats.
        objects = np.full(len(values), None, object)
        for row, value in zip(rows, given, strict=True):
            objects[row] = value
        return objects
    return np.array(given) if len(rows) == len(values) else _spread(np.array(given), values)
