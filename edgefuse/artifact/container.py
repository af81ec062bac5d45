"""The artifact's bytes: a zip of a JSON manifest, one block of arrays, and any embedded models."""

from __future__ import annotations

import io
import json
import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.errors import ArtifactError
from edgefuse.limits import MAX_ARTIFACT_BYTES, MAX_MANIFEST_BYTES

FORMAT_VERSION = 2
MANIFEST, ARRAYS = "manifest.json", "arrays.bin"
_DTYPES = ("<f4", "<f8", "<i4", "<i8", "<u4", "<u8", "|u1", "|i1", "|b1")


class ArrayWriter:
    """Collects arrays into one block, giving the manifest a reference to each."""

    def __init__(self) -> None:
        self.block = bytearray()
        self.arrays: list[np.ndarray] = []

    def __call__(self, array: np.ndarray) -> list[Any]:
        self.arrays.append(array)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        if array.dtype.str not in _DTYPES:
            raise TypeError(f"an artifact cannot hold an array of {array.dtype}.")
        reference = [array.dtype.str, list(array.shape), len(self.block)]
        self.block += array.tobytes()
        return reference


class ArrayReader:
    """Takes arrays out of the block. Each must follow the last, so none can be read twice."""

    def __init__(self, block: bytes) -> None:
        self._block, self._end = block, 0
        self.arrays: list[np.ndarray] = []

    def __call__(self, reference: Any) -> np.ndarray:
        dtype, shape, start = reference
        if dtype not in _DTYPES or start != self._end or min(shape, default=0) < 0:
            raise ValueError("an array is out of place")
        array = np.frombuffer(self._block, dtype, math.prod(shape), start).reshape(shape).copy()
        self._end += array.nbytes
        self.arrays.append(array)
        return array


def pack(manifest: Mapping[str, Any], members: Mapping[str, bytes]) -> bytes:
    """Return the file's bytes, which depend on nothing but the arguments."""
    header = {"format": "edgefuse", "version": FORMAT_VERSION}
    text = json.dumps({**header, **manifest}, separators=(",", ":"), allow_nan=False).encode()
    _check_sizes(len(text), len(text) + sum(map(len, members.values())))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in {MANIFEST: text, **members}.items():
            entry = zipfile.ZipInfo(name)  # dated 1980, not now
            entry.create_system, entry.external_attr = 3, 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack(path: Path) -> tuple[int, dict[str, Any], dict[str, bytes]]:
    """Return the version, the manifest and the other members, having checked each CRC-32."""
    if not path.is_file():
        raise ArtifactError("no such file. Check the path, or make one with `edgefuse fit`.")
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_sizes(archive.getinfo(MANIFEST).file_size, sum(e.file_size for e in entries))
        if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
            raise ValueError("unknown compression")
        # Reading by size keeps an entry that understates it from filling the memory.
        members = {e.filename: archive.open(e).read(e.file_size + 1) for e in entries}
    manifest = json.loads(members.pop(MANIFEST))
    if manifest.pop("format") != "edgefuse":
        raise ValueError("it is another program's file")
    version = manifest.pop("version")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"its format version is {version}, and this edgefuse reads up to {FORMAT_VERSION}. "
            "Upgrade edgefuse, or fit again with this version."
        )
    return version, manifest, members


def write_by_rename(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a failure or power cut leaves the old file whole."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o777)
        draft.replace(path)
    except OSError as error:
        raise ArtifactError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def _check_sizes(manifest_bytes: int, total_bytes: int) -> None:
    if manifest_bytes > MAX_MANIFEST_BYTES or total_bytes > MAX_ARTIFACT_BYTES:
        raise ArtifactError(
            f"it unpacks to {total_bytes >> 20} MB; the limit is {MAX_ARTIFACT_BYTES >> 20} MB, "
            f"of which {MAX_MANIFEST_BYTES >> 20} MB may be manifest. Keep large models beside it."
        )
