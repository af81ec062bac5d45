"""A folder of pictures, sounds or arrays as a table, with a subfolder for each class."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from edgefuse.data.dataset import Conventions, SourceTable, listed
from edgefuse.data.fields import Fields, NameIndex
from edgefuse.errors import DataError

# Some of these may not decode. They are listed so that they are reported, not passed over.
_PICTURES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif .heic .heif"
_SOUNDS = ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .m4a .aac"
_SUFFIXES = frozenset(f".npy {_PICTURES} {_SOUNDS}".split())


def table_of_folder(folder: Path, fields: Fields) -> SourceTable:
    """List the files under a folder, by name. One that is in no subfolder has no label."""
    # Each subfolder is searched apart, since it may be a link, which `rglob` would not follow.
    tops = (top for top in folder.iterdir() if not _is_hidden(top.name))
    found = (path for top in tops for path in (top.rglob("*") if top.is_dir() else [top]))
    names = (path.relative_to(folder) for path in found if path.suffix.lower() in _SUFFIXES)
    files = sorted(n for n in names if not any(map(_is_hidden, n.parts)) and (folder / n).is_file())
    if not files:
        raise DataError(
            f"{folder} holds no pictures, sounds or .npy files. "
            "Put them in a subfolder for each class, named after it."
        )
    labels = {file: file.parts[0] if file.parts[1:] else "" for file in files}
    if classes := fields.by_name["label"].classes:
        labels = _label_sets(folder, labels, NameIndex(classes))
    table = _table(str(folder), "is a folder", list(labels), folder.absolute(), fields)
    if any(labels.values()):
        table.names.append("label")
        table.columns["label"] = list(labels.values())
    return table


def are_media_files(paths: Sequence[object]) -> bool:
    """Say whether each is the path of a picture or a sound."""
    suffixes = [isinstance(x, str | os.PathLike) and Path(x).suffix.lower() for x in paths]
    return bool(paths) and set(suffixes) <= _SUFFIXES - {".npy"}


def table_of_files(files: list[Path], fields: Fields) -> SourceTable:
    """Make a row, with no label, of each picture or sound."""
    return _table(", ".join(map(str, files[:3])), "is a file", files, Path.cwd(), fields)


def _table(source: str, form: str, files: list[Path], folder: Path, fields: Fields) -> SourceTable:
    all_fields = fields.by_name.values()
    inputs = [field.name for field in all_fields if field.takes_files]
    names = inputs or [field.name for field in all_fields if field.role == "output"]
    if len(names) != 1:
        raise DataError(
            f"{source} {form}, which can hold only one reading, but the config takes "
            f"{listed(names or fields.needed)}. Name each row's files in a CSV file instead."
        )
    positions = np.array([file.as_posix() for file in files])
    return SourceTable(
        source, names, {names[0]: files}, len(files), Conventions(folder), positions, "file"
    )


def _label_sets(folder: Path, labels: dict[Path, str], classes: NameIndex) -> dict[Path, str]:
    """Make one row of a file's copies in several subfolders. Those in `none` have no class."""
    from hashlib import sha256

    copies: dict[bytes, list[Path]] = {}
    for file in labels:
        copies.setdefault(sha256((folder / file).read_bytes()).digest(), []).append(file)
    joined = {}
    for files in copies.values():
        names = [labels[file] for file in files if labels[file]]
        present = [name for name in names if name.lower() != "none" or classes.find(name)]
        joined[files[0]] = ";".join(present) or ("[]" if names else "")
    return joined


def _is_hidden(name: str) -> bool:
    """Say whether it is a system's own, such as the ._ twins that macOS leaves on a USB drive."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
