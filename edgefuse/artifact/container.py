"""The artifact's bytes: a zip of a JSON manifest, one block of arrays, and any embedded models."""

from __future__ import annotations

import errno
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from edgefuse.errors import ArtifactError
from edgefuse.limits import MAX_ARTIFACT_BYTES, MAX_MANIFEST_BYTES

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"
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
        self._block = block
        self._end = 0
        self.arrays: list[np.ndarray] = []

    def __call__(self, reference: Any) -> np.ndarray:
        dtype, shape, start = reference
        if dtype not in _DTYPES or start != self._end or min(shape, default=0) < 0:
            raise ValueError("an array is not where it should be")
        array = np.frombuffer(self._block, dtype, math.prod(shape), start).reshape(shape).copy()
        self._end += array.nbytes
        self.arrays.append(array)
        return array


@dataclass(frozen=True)
class Stored:
    """A model's file, on its own or as a member of an artifact. It is read only when needed."""

    path: Path
    member: str | None = None

    @property
    def n_bytes(self) -> int:
        if self.member is None:
            return self.path.stat().st_size
        with zipfile.ZipFile(self.path) as archive:
            return archive.getinfo(self.member).file_size

    def chunks(self) -> Iterator[bytes]:
        """Yield its bytes a few at a time. Any failure is an OSError."""
        with ExitStack() as stack:
            try:
                file: IO[bytes] = stack.enter_context(self.path.open("rb"))
                if self.member is not None:
                    file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                yield from iter(lambda: file.read(1 << 20), b"")
            except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError) as error:
                raise OSError(errno.EIO, f"{self.path} is damaged or replaced ({error})") from None

    def read(self) -> bytes:
        buffer = io.BytesIO()  # which gives up its bytes without a copy, as `join` would not
        buffer.writelines(self.chunks())
        return buffer.getvalue()


def pack(
    path: Path, manifest: Mapping[str, Any], arrays: bytes, models: Mapping[str, Stored]
) -> None:
    """Write the file, whose bytes depend on nothing but the contents."""

    def entry(name: str) -> zipfile.ZipInfo:
        made = zipfile.ZipInfo(name)  # dated 1980, not now
        made.create_system = 3  # Unix, wherever it is written
        made.external_attr = 0o644 << 16
        return made

    header = {"format": "edgefuse", "version": FORMAT_VERSION}
    text = json.dumps({**header, **manifest}, separators=(",", ":"), allow_nan=False).encode()
    _check_sizes(len(text), len(text) + len(arrays) + sum(m.n_bytes for m in models.values()))
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in ((MANIFEST, text), (ARRAYS, arrays)):
            archive.writestr(entry(name), content, zipfile.ZIP_DEFLATED)
        for name, model in models.items():  # as they are: weights hardly shrink, and load faster
            with archive.open(entry(name), "w") as member:
                member.writelines(model.chunks())


def unpack(path: Path) -> tuple[int, dict[str, Any], bytes, dict[str, Stored]]:
    """Return the version, the manifest, the block of arrays, and the other members unread."""
    if not path.is_file():
        raise ArtifactError("no such file. Check the path, or make one with `edgefuse fit`.")
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_sizes(archive.getinfo(MANIFEST).file_size, sum(e.file_size for e in entries))
        if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
            raise ValueError("unknown compression")
        # Reading by size keeps an entry that understates it from filling the memory.
        read = {
            e.filename: archive.open(e).read(e.file_size + 1)
            for e in entries
            if e.filename in (MANIFEST, ARRAYS)
        }
    members = {e.filename: Stored(path, e.filename) for e in entries if e.filename not in read}
    manifest = json.loads(read[MANIFEST])
    if manifest.pop("format") != "edgefuse":
        raise ValueError("it is another program's file")
    version = manifest.pop("version")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"its format version is {version}, and this edgefuse reads up to {FORMAT_VERSION}. "
            "Upgrade edgefuse, or fit again with this version."
        )
    return version, manifest, read[ARRAYS], members


def write_by_rename(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a failure or power cut leaves the old file whole."""
    with _replacing(path) as file:
        file.write(content)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with the other writers in a folder, where the system has such locks."""
    with ExitStack() as held:
        with suppress(ImportError, OSError):
            import fcntl

            handle = os.open(folder, os.O_RDONLY)
            held.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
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
