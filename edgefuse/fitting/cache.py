"""Models' outputs on data files, kept by content so that a refit runs only the new model."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from edgefuse.artifact import ModelRecord
from edgefuse.artifact.container import write_by_rename
from edgefuse.data import Dataset
from edgefuse.errors import DataError
from edgefuse.fusion import reasons
from edgefuse.health.ranges import Extremes
from edgefuse.runtime.nodes import Node, NodeOutputs, node_key
from edgefuse.version import __version__

Entry = tuple[NodeOutputs, Mapping[str, Extremes | None]]  # outputs, and the range of each reading


class OutputCache:
    """A file for each node, named by a hash of its model, its settings and all of its readings."""

    def __init__(self, folder: Path, records: Mapping[str, ModelRecord], data: Dataset) -> None:
        self._folder = folder / "outputs"
        self._records = records
        self._data = data
        self._column_hash = cache(lambda name: _hash_of(data.columns.get(name)))
        try:  # embeddings are personal data
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise DataError(f"cannot keep a cache in {folder}: {error.strerror}.") from None

    def get(self, node: Node) -> Entry | None:
        """Return None for what was never kept, or has been damaged since."""
        try:
            with np.load(self._path(node)) as kept:
                why = dict(zip(kept["rows"].tolist(), kept["reasons"].tolist(), strict=True))
                ranges = {
                    reading: Extremes(*kept[f"limits{i}"], *kept[f"counts{i}"].tolist())
                    for i, reading in enumerate(node.readings)
                    if f"limits{i}" in kept
                }
                return NodeOutputs(kept["outputs"], kept["is_done"], why), ranges
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def put(self, node: Node, ran: NodeOutputs, ranges: Mapping[str, Extremes | None]) -> None:
        if any(why.startswith(reasons.ERROR) for why in ran.reasons.values()):
            return  # it may work next time
        arrays = {
            "outputs": ran.outputs,
            "is_done": ran.is_done,
            "rows": np.array([*ran.reasons], int),
            "reasons": np.array([*ran.reasons.values()], str),
        }
        for i, reading in enumerate(node.readings):
            if own := ranges.get(reading):
                arrays[f"limits{i}"] = np.array([own.least, own.most])
                arrays[f"counts{i}"] = np.array([own.n_channels, own.is_quantised, own.n_rows])
        np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        write_by_rename(self._path(node), content.getvalue())

    def _path(self, node: Node) -> Path:
        streams = self._data.site, self._data.group
        key: list[object] = [__version__, node.spec.keep_state and [*map(_hash_of, streams)]]
        for link in filter(None, (node, node.detector)):
            key += sorted(self._records[link.spec.model or ""].sha256.values())
            key.append(node_key(replace(link.spec, model=None, place=()), link.readings))
        key += map(self._column_hash, node.readings)
        return self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.npz"


def _hash_of(value: object) -> str:
    """Hash a column or a cell. A path stands for what its file holds."""
    if isinstance(value, str | os.PathLike):
        value = Path(value).read_bytes() if os.path.isfile(value) else None
    if value is None or isinstance(value, bytes | bytearray):
        return hashlib.sha256(value or b"").hexdigest()
    x = np.asarray(value)
    digest = hashlib.sha256(repr((x.shape, x.dtype, getattr(value, "mode", None))).encode())
    if x.dtype == object and not x.ndim:
        digest.update(os.urandom(16))  # of unknown content, so never the same
    elif x.dtype == object:
        digest.update("".join(map(_hash_of, x)).encode())
    else:
        for part in np.array_split(np.atleast_1d(x), 1 + (x.nbytes >> 24)):  # it may be on disk
            digest.update(part.tobytes())
    return digest.hexdigest()
