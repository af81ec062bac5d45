"""A cell, or a whole column of them, made into what the runtime takes."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.config.matching import values_by_name
from edgefuse.config.values import (
    CellError,
    Column,
    each,
    read_name,
    read_names,
    read_qualities,
    read_quality,
    read_truth,
    read_truths,
    shown,
    single_values,
)
from edgefuse.data import cells
from edgefuse.data.dataset import Conventions
from edgefuse.data.fields import Field, order_parts
from edgefuse.data.lines import checked_size, parse_json
from edgefuse.data.times import read_time
from edgefuse.media.files import decode_array, read_bytes

_PLAIN_FORMS = (int, float, list, tuple)


def read_cell(field: Field, cell: Any, conventions: Conventions) -> Any:
    """Return one value of any field, or None. A reading may be a file that a model will take."""
    if field.is_numeric:
        return _read_numeric(field, cell, conventions)
    if field.role == "check":
        return None if math.isnan(truth := read_truth(cell)) else bool(truth)
    if field.role == "quality":
        value = read_quality(cells.number(cell, conventions))
    elif field.role == "row" and field.name == "time":
        value = read_time(cell, conventions)
    else:
        return read_name(cell) or None
    return None if math.isnan(value) else value


def read_column(field: Field, column: Column, conventions: Conventions) -> Column:
    """Return a reading, check or quality for every row. The result may be read again."""
    if field.role == "row":
        return column
    if field.role == "check":
        return read_truths(column)
    if field.role == "category":
        column = single_values(column)
        is_plain = isinstance(column, np.ndarray) and column.dtype.kind in "biufU"
        return column if is_plain else read_names(column)
    if field.role == "quality":
        return read_qualities(read_part(field, column, conventions))
    array = _convert_at_once(field, column, conventions)
    if array is None:
        return _stack(field, each(column, lambda cell: _read_numeric(field, cell, conventions)))
    if len(array):
        _check_width(field, array.shape[1:])
    if field.widths and array.ndim > 1:
        return array.reshape((len(array),) if array[:1].size == 1 else (-1, len(field.classes)))
    return array


def read_part(field: Field, column: Column, conventions: Conventions) -> Any:
    """Return a column of one number a row, shape (rows,)."""
    if (array := cells.plain_numbers(column, conventions)) is not None:
        return single_values(array)
    return np.array(each(single_values(column), lambda cell: _number(field, cell, conventions)))


def _number(field: Field, cell: Any, conventions: Conventions) -> float:
    return math.nan if _is_missing(field, cell) else cells.number(cell, conventions)


def _is_missing(field: Field, cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip().lower() == (field.missing_value or "").lower()


def _read_numeric(field: Field, cell: Any, conventions: Conventions) -> Any:
    """Return a number, an array, or a picture or sound still to be decoded; None if missing."""
    if type(cell) is list and len(cell) in field.widths:
        with suppress(TypeError, OverflowError):  # the usual message: sum fails on all but numbers
            if not math.isnan(sum(cell, 0.0)):
                return cell
    if cell is None or _is_missing(field, cell):
        return None
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # a list, as a data frame saves it
        cell = parse_json(cell) if "," in cell else checked_size(cell).strip().strip("[]").split()
    if isinstance(cell, str) and (value := cells.parse_number(cell, conventions)) is not None:
        cell = value
    elif isinstance(cell, str | os.PathLike):
        path = _find_file(field, str(cell).strip(), conventions.folder)
        if field.takes_files:
            return path
        try:
            cell = decode_array(read_bytes(path))
        except ValueError as error:
            raise CellError(f"cannot read {shown(str(path))}: {error}.") from None
    elif isinstance(cell, dict) and not field.is_sparse:
        values = list(cell.values())
        cell = [values[k] for k in order_parts(field, list(map(str, cell)))] if cell else []
    else:
        cell = field.in_fitted_order(cell)
    if field.classes and hasattr(cell, "items") and np.ndim(cell) < 2:  # a Series, or a detector's
        cell = values_by_name(cell, field.classes, field.is_sparse, field.is_of_model)
    if field.takes_files and not hasattr(cell, "__array__") and not isinstance(cell, _PLAIN_FORMS):
        return cell  # such as encoded bytes or a PIL image, which only `media` can judge
    x = _as_numbers(field, cell, conventions)
    if np.isnan(x).all():
        return None
    _check_width(field, x.shape)
    return x if x.ndim else float(x)


def _convert_at_once(field: Field, column: Column, conventions: Conventions) -> np.ndarray | None:
    """Convert a column at once, or return None if its cells must be read one by one."""
    if isinstance(column, np.ndarray):
        return cells.plain_numbers(column, conventions)
    given = [cell for cell in column if cell is not None]
    # A model's inputs keep their own types.
    array = cells.plain_numbers(given, conventions) if field.role == "output" else None
    if array is None or not array.size or (field.widths and array[0].size not in field.widths):
        return None
    return _spread(array, column)


def _spread(values: np.ndarray, column: list[Any]) -> np.ndarray:
    """Put the rows of `values` where `column` is not None, and NaN elsewhere."""
    if len(values) == len(column):
        return values
    spread = np.full((len(column), *values.shape[1:]), np.nan, np.result_type(values, "f4"))
    spread[[cell is not None for cell in column]] = values
    return spread


def _as_numbers(field: Field, cell: Any, conventions: Conventions) -> np.ndarray:
    """Return a number, an array or nested lists as an array of numbers."""
    if hasattr(cell, "__array__") and (array := np.asarray(cell)).dtype.kind in "biuf":
        return array
    try:
        items = np.array(cell, object)  # as text, every item would take the room of the longest
    except ValueError:
        raise CellError(f"{shown(cell)} is not an array of numbers with even rows.") from None
    are_plain = set(map(type, items.ravel())) <= {int, float, bool}
    if are_plain and (array := np.array(cell)).dtype != object:
        return array
    return np.array([_number(field, x, conventions) for x in items.ravel()]).reshape(items.shape)


def _find_file(field: Field, name: str, folder: Path | None) -> Path:
    is_npy = name.lower().endswith(".npy")
    if folder is None or not (is_npy or field.takes_files):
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
    given = {
        row: np.asarray(x) if isinstance(x, _PLAIN_FORMS) else x
        for row, x in enumerate(values)
        if x is not None
    }
    if not given and field.classes:
        return np.full((len(values), len(field.classes)), np.nan)
    if given and field.role == "output":
        arrays = [x.squeeze() for x in given.values()]
        first = arrays[0]
        for row, x in zip(given, arrays, strict=True):
            if x.shape != first.shape:
                raise CellError(
                    f"this row holds {x.size} numbers, but earlier rows {first.size}.", row
                )
        return _spread(np.array(arrays), values)
    forms = {(x.shape, x.dtype) if isinstance(x, np.ndarray) else None for x in given.values()}
    # Filling gaps with NaN would turn a model's integer input into floats.
    has_no_gaps = len(given) == len(values)
    if len(forms) == 1 and (form := forms.pop()) and (form[1].kind == "f" or has_no_gaps):
        return _spread(np.array([*given.values()]), values)
    return np.fromiter(map(given.get, range(len(values))), object)
