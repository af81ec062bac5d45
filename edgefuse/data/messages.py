"""One JSON object, from a pipe or a broker, made into readings for `runtime.decide`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.config.values import CellError, shown
from edgefuse.data.dataset import Conventions
from edgefuse.data.fields import Fields
from edgefuse.data.readings import read_cell


class MessageReader:
    """Reads the messages of one config. File names are refused unless `folder` is given."""

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.config = config
        self.fields = Fields.of(config)
        self.conventions = Conventions(folder)

    def read(self, message: dict[str, Any]) -> dict[str, Any]:
        """Check a parsed message, and bring its keys and values into the runtime's forms."""
        given: dict[str, Any] = {}
        vectors: dict[str, dict[str, Any]] = {}
        for key, value in message.items():
            if not (match := self.fields.find(key)):
                self.fields.check_key(key)
                continue
            field, part = match
            if field.name == "label":
                continue
            if field.name in given and (part is None or field.name not in vectors):
                raise CellError(f"{shown(field.name)} is given twice. Remove one.")
            if part is not None:
                given[field.name] = vectors.setdefault(field.name, {})
                given[field.name][part] = value
            else:
                given[field.name] = value
        readings = {}
        for name, value in given.items():
            try:
                value = read_cell(self.fields.by_name[name], value, self.conventions)
            except CellError as error:
                raise CellError(f"key {shown(name)}: {error}") from None
            if value is not None:
                readings[name] = value
        return readings
