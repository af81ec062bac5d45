"""Reading one MQTT message: its value, a field of it, or the file that it is."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from typing import Any

from edgefuse.config.values import CellError, category_key, truth
from edgefuse.data.lines import parse_json
from edgefuse.errors import import_extra
from edgefuse.limits import MAX_LINE_BYTES, MAX_MESSAGE_PIXELS
from edgefuse.media import Needs

NOWHERE = object()  # what a path leads to, if a message lacks it
_LONGEST_WORD = 32


def read_payload(payload: bytes, is_media: bool = False) -> Any:
    """Read one sensor's message: JSON, a bare word such as `hall`, or a picture or sound file."""
    if len(payload) > MAX_LINE_BYTES:
        raise CellError(f"the message is over the limit of {MAX_LINE_BYTES >> 20} MB.")
    text = payload.strip()
    if text[:1] in (b"[", b"{", b'"') or text == b"null":
        return parse_json(text)
    if is_media and len(payload) > _LONGEST_WORD:
        return payload
    return text.decode(errors="replace") or None


def check_decoded_size(file: bytes, needs: Needs) -> None:
    """Refuse a file that would fill a small board's memory, which ends a process unannounced."""
    size = 0
    with suppress(Exception):  # decoding says what is wrong with a file that has no header
        if needs.kind == "sound":
            sound = import_extra("soundfile", "media").info(io.BytesIO(file))
            size = sound.frames * sound.channels
        else:
            image = import_extra("PIL.Image", "media").open(io.BytesIO(file))
            scale = needs.scale(image.height, image.width)
            image.draft(None, [math.ceil(side * scale) for side in image.size])  # a JPEG can shrink
            size = math.prod(image.size)
    if size > MAX_MESSAGE_PIXELS:
        raise CellError(
            f"it decodes to {size:,} pixels or samples, and a message may hold "
            f"{MAX_MESSAGE_PIXELS:,}. Send a smaller one, or a picture as JPEG."
        )


def find(message: Any, path: str) -> Any:
    """Follow a path such as `after.sub_label.0`. A null on the way gives None."""
    if isinstance(message, list):
        message = {str(i): item for i, item in enumerate(message)}
    if not isinstance(message, dict):
        return None if message is None else NOWHERE
    step, _, rest = path.partition(".")
    return message[path] if path in message else find(message.get(step, NOWHERE), rest)


def is_among(wanted: Any, found: Any) -> bool:
    """Say whether `found` is a value, or a list that holds it."""
    return _key(wanted) in map(_key, found if isinstance(found, list) else [found])


def _key(value: Any) -> Any:
    """Return one spelling of a value, in which ON, true and 1 agree."""
    return is_true if (is_true := truth(value)) in (0, 1) else category_key(value)
