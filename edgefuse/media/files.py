"""Readings that come as a file or its bytes. Functions in this package raise ValueError."""

from __future__ import annotations

import io
import math
import os
from pathlib import Path
from typing import IO

import numpy as np

from edgefuse.limits import MAX_MEDIA_BYTES

Encoded = bytes | bytearray | memoryview

_SOUND_STARTS = (b"fLaC", b"OggS", b"ID3", b"RF64", b"FORM", b"riff", b"caff")


def read_bytes(source: str | os.PathLike[str] | Encoded) -> bytes:
    """Return the bytes of a picture, a sound or a .npy file, from its path or as they are."""
    if isinstance(source, Encoded):
        _check_size(len(source))
        return bytes(source)
    if not os.path.isfile(source):
        raise ValueError("there is no such file")
    try:
        _check_size(os.path.getsize(source))
        return Path(source).read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from None


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_MEDIA_BYTES:
        raise ValueError(f"it is over the limit of {MAX_MEDIA_BYTES >> 20} MB")


def is_sound(data: bytes) -> bool:
    """Say whether encoded bytes start as a sound file does."""
    is_mp3 = data >= b"\xff\xe0"  # a frame starts with eleven ones
    return is_mp3 or data.startswith(_SOUND_STARTS) or data[8:12] == b"WAVE"


def why_unknown(data: bytes) -> str:
    """Explain bytes that no decoder knows. Phones save both photos and sound in such formats."""
    if not data:
        return "it is empty"
    if data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"mif", b"avi"):
        return "it is a HEIC or AVIF picture; save it as JPEG or PNG"
    if data[4:8] == b"ftyp" or data[:4] == b"\x1aE\xdf\xa3":
        return "it is an MP4, M4A or WebM file; play it with --source, or save it as JPEG or WAV"
    return "it is not a picture (JPEG, PNG, WebP, TIFF), a sound (WAV, FLAC, Ogg, MP3) or .npy"


def decode_array(data: bytes) -> np.ndarray:
    """Return the array in a .npy file."""
    file = io.BytesIO(data)
    try:
        shape, is_fortran, dtype = read_array_header(file, len(data))
    except Exception as error:  # numpy parses the header with Python's own tokenizer
        raise ValueError(f"it is not a whole .npy file of numbers ({error})") from None
    return np.ndarray(shape, dtype, data, file.tell(), order="F" if is_fortran else "C")


def read_array_header(file: IO[bytes], n_bytes: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return a .npy file's shape, whether it is in Fortran order, and its type, if they fit it."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which could run code. "
            "Save plain arrays: .astype(str) for text, .astype(float) for numbers"
        )
    if math.prod(shape) * dtype.itemsize != n_bytes - file.tell():
        raise ValueError(f"its size does not match its shape {shape}")
    return shape, is_fortran, dtype
