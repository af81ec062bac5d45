"""Messages on the `readings` topics in, records out. It needs no broker."""

from __future__ import annotations

from typing import Any

from edgefuse.config.spec import ROW_COLUMNS
from edgefuse.data.dataset import CellError
from edgefuse.data.lines import parse_object
from edgefuse.data.messages import MessageReader
from edgefuse.errors import DataError
from edgefuse.limits import MAX_LINE_BYTES
from edgefuse.runtime import Runtime


class MessageHandler:
    """Gives each message's readings to a runtime, where they stay until replaced or withdrawn."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._reader = runtime, MessageReader(runtime.artifact.config)

    def answer(self, topic: str, payload: bytes) -> dict[str, Any]:
        """Return the record for a message on `readings` or `readings/NAME`."""
        return self.runtime.decide(**self.take(topic, payload)).to_dict()

    def take(self, topic: str, payload: bytes) -> dict[str, Any]:
        """Keep a message's readings, and return its site and task."""
        if len(payload) > MAX_LINE_BYTES:
            raise DataError(f"{topic}: the message is over the limit of {MAX_LINE_BYTES >> 20} MB.")
        name = topic.partition("/")[2]
        try:
            message = {name: _value(payload)} if name else parse_object(payload)
            readings = self._reader.read(message)
        except CellError as error:
            raise DataError(f"{topic}: {error}") from None
        fields = [found[0] for key in message if (found := self._reader.fields.find(key))]
        # A quality applies to the latest reading, so it goes in after the reading that it is for.
        for field in sorted(dict.fromkeys(fields), key=lambda field: field.role == "quality"):
            if field.name not in ROW_COLUMNS:
                self.runtime.update(field.name, readings.get(field.name))
        return {key: readings.get(key) for key in ("site", "task")}


def _value(payload: bytes) -> Any:
    """Read one sensor's own topic: JSON, or a bare word such as `hall`."""
    text = payload.strip()
    if text[:1] in (b"[", b"{", b'"') or text == b"null":
        return parse_object(b'{"value": ' + text + b"}")["value"]
    return text.decode(errors="replace") or None
