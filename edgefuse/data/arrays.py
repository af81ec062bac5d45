"""Tables from arrays: `.npz` files, mappings and data frames."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.values import CellError, Column, shown
from edgefuse.data.dataset import Conventions, SourceTable
from edgefuse.data.fields import Fields, NameIndex
from edgefuse.errors import DataError
from edgefuse.media.files import read_array_header

if TYPE_CHECKING:
    import zipfile

GIVEN = "the given data"
MAX_UNPACKED_BYTES = 1 << 30  # the compressed arrays of one .npz, together
MAPPED_BYTES = 256 << 20  # a larger array that is not compressed stays on disk until it is used
_STORED_OR_DEFLATED = (0, 8)  # zipfile unpacks the other methods with no bound on memory

Wanted = Callable[[str], object]


def table_of_npz(path: Path, wanted: Wanted) -> SourceTable:
    """Read the wanted arrays of an `.npz` file."""
    names, arrays = read_npz(path, wanted)
    return _table(str(path), names, arrays, path.absolute().parent)


def read_npz(path: Path, wanted: Wanted) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return every name and the wanted arrays, never unpickling or trusting a claimed size."""
    import zipfile

    where = str(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if "[Content_Types].xml" in archive.namelist():
                raise CellError("this is a spreadsheet. Save the sheet as CSV UTF-8.")
            members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
            needed = {name: info for name, info in members.items() if wanted(name)}
            _check_sizes(path, list(needed.values()))
            arrays = {}
            for name, info in needed.items():
                where = f"{path}, array {shown(name)}"
                arrays[name] = _read_member(path, archive, info)
    except CellError as error:
        raise DataError(f"{where}: {error}") from None
    except Exception as error:  # zipfile, its codecs and numpy's header parser raise a dozen kinds
        raise DataError(f"cannot read {where} ({error}). Save it again with np.savez.") from None
    return list(members), arrays


def table_of_mapping(source: Any, fields: Fields) -> SourceTable:
    """Take the wanted columns of a mapping or a data frame, without copying plain arrays."""
    names = list(map(str, source.keys()))
    fields.arrange(GIVEN, names)  # a frame may have two columns of one name
    try:
        columns = {str(key): source[key] for key in source.keys() if fields.find(str(key))}  # noqa: SIM118
    except ValueError as error:  # what np.load returns reads its arrays only now
        raise DataError(f"{GIVEN} cannot be read: {error}") from None
    for name, frame in list(columns.items()):
        if hasattr(frame, "columns") and (found := fields.find(name)):
            with SourceTable(GIVEN, names, {}, 0, Conventions()).locating_errors(name):
                columns[name] = found.field.in_fitted_order(frame)
            parts = [part for part in frame.columns if isinstance(part, str)]
            if any(map(NameIndex(found.field.classes).find, parts)):  # it has a column per class
                del columns[name]
                columns |= {f"{name}.{part}": frame[part] for part in frame.columns}
    return _table(GIVEN, names, columns, Path.cwd())


def _check_sizes(path: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    if sum(info.file_size for info in members if not info.compress_type) > path.stat().st_size:
        raise ValueError("its arrays are larger than the file")
    unpacked = sum(info.file_size for info in members if info.compress_type)
    if unpacked > MAX_UNPACKED_BYTES:
        raise CellError(
            f"it unpacks to {unpacked >> 20} MiB, past a limit of {MAX_UNPACKED_BYTES >> 20} MiB. "
            "Save it with np.savez, which has no limit, in place of np.savez_compressed."
        )


def _read_member(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    if info.compress_type not in _STORED_OR_DEFLATED:
        raise ValueError("its compression is not deflate")
    with archive.open(info) as file:
        shape, is_fortran, dtype = read_array_header(file, info.file_size)
        if info.compress_type or info.file_size <= MAPPED_BYTES:
            file.seek(0)
            return np.lib.format.read_array(file, allow_pickle=False)
        skipped = file.tell()
    # A zip member's 30-byte header ends with the lengths of the two fields that follow it.
    lengths = np.fromfile(path, "<u2", count=2, offset=info.header_offset + 26)
    start = info.header_offset + 30 + int(lengths.sum()) + skipped
    return np.asarray(np.memmap(path, dtype, "r", start, shape, "F" if is_fortran else "C"))


def _table(source: str, names: list[str], given: Mapping[str, Any], folder: Path) -> SourceTable:
    table = SourceTable(source, names, {}, 0, Conventions(folder))
    for name, values in given.items():
        with table.locating_errors(name):
            column = _column(values)
            if table.columns and len(column) != table.n_rows:
                first = shown(next(iter(table.columns)))
                raise CellError(f"it has {len(column)} rows, but {first} has {table.n_rows}.")
        table.columns[name] = column
        table.n_rows = len(column)
    return table


def _column(values: Any) -> Column:
    """Return an array of plain numbers, text or dates, or else a list of cells."""
    if hasattr(values, "isna") and values.ndim == 1:  # a series marks gaps in several ways
        is_plain = np.asarray(values).dtype.kind in "biufMm"
        if not is_plain and (gaps := values.isna()).any():
            return [None if gap else cell for cell, gap in zip(values, gaps, strict=True)]
    if hasattr(values, "filled"):  # a masked array
        values = values.filled(np.nan) if values.dtype.kind == "f" else values.tolist()
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.ndim:
        if len(values) and not values.nbytes:
            raise CellError(f"its rows are empty: the array has shape {values.shape}.")
        if values.dtype.kind in "cV":
            raise CellError(f"expected real numbers or text, not {values.dtype}.")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.dtype.kind == "U" and (values.ravel().view(np.uint32) > 0x10FFFF).any():
            raise CellError("its text is damaged. Save it again.")
        return values if values.dtype.kind in "biufUMm" else values.tolist()
    if isinstance(values, str | bytes) or not isinstance(values, Sequence):
        raise CellError(f"expected an array or a list with one item a row, not {shown(values)}.")
    return list(values)
