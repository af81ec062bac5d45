"""Tells what a reading is, whichever form it comes in."""

from __future__ import annotations

import os
from typing import Any

from edgefuse.media.files import Encoded, decode_array, is_sound, read_bytes
from edgefuse.media.needs import Needs
from edgefuse.media.picture import Picture, is_pil_image
from edgefuse.media.sound import Sound

_FILES = str | os.PathLike | Encoded
_FORMS = Sound | Picture | _FILES


def is_media(reading: Any) -> bool:
    """Whether a reading is a file, its bytes, a picture or a sound, rather than plain numbers."""
    return isinstance(reading, _FORMS) or is_pil_image(reading)


def decoded(reading: Any, needs: Needs | None = None) -> Any:
    """Return a `Picture`, a `Sound`, or the array in a .npy file; plain numbers as they are."""
    if isinstance(reading, _FILES):
        data = read_bytes(reading)
        if data.startswith(b"\x93NUMPY"):
            return decode_array(data)
        return Sound.read(data) if is_sound(data) else Picture(data, needs)
    return Picture(reading) if is_pil_image(reading) else reading
