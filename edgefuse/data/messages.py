"""One JSON object, from a pipe or a broker, made into readings for `runtime.decide`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.data import cells
from edgefuse.data.dataset import CellError, NumberFormat, shown
from edgefuse.data.fields import Field, Fields, fold
from edgefuse.data.readings import read_cell, read_quality
from edgefuse.data.times import read_time


class MessageReader:
    """Reads the messages of one config. File names are refused unless `folder` is given."""

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.config, self.folder = config, folder
        self.fields = Fields.of(config)
        self._widths = {name: f.widths for name, f in self.fields.by_name.items() if f.classes}

    def read(self, message: dict[str, Any]) -> dict[str, Any]:
        """Check a parsed message, and bring its keys and values into the runtime's forms."""
        readings: dict[str, Any] = {}
        vectors: dict[str, dict[str, Any]] = {}
        for key, value in message.items():
            if widths := self._widths.get(key):
                try:  # the usual case, kept cheap: sum fails on anything but numbers
                    if type(value) is list and len(value) in widths and key not in readings:
                        sum(value, 0.0)
                        readings[key] = value
                        continue
                except (TypeError, OverflowError):
                    pass
            field, part = self.fields.find(key) or (None, None)
            if field is None:
                self.check_spare(key)
            elif part is not None:
                vectors.setdefault(field.name, {})[part] = value
            elif field.name != "label":
                self._add(readings, field, value)
        for name, parts in vectors.items():
            self._add(readings, self.fields.by_name[name], parts)
        return readings

    def check_spare(self, key: str) -> None:
        """Refuse a key that is no field, since a misspelt reading would pass for an absent one."""
        if fold(key) != "id":
            raise self.fields.unknown(key)

    def _add(self, readings: dict[str, Any], field: Field, value: Any) -> None:
        if field.name in readings:
            raise CellError(f"{shown(field.name)} is given twice. Remove one.")
        try:
            value = None if value is None else self._value(field, value)
        except CellError as error:
            raise CellError(f"key {shown(field.name)}: {error}") from None
        if value is not None and (type(value) is not float or value == value):
            readings[field.name] = value

    def _value(self, field: Field, value: Any) -> Any:
        if field.role == "category":
            return value if isinstance(value, int | float) else cells.name(value) or None
        if field.is_numeric:
            if type(value) is float and 1 in field.widths:
                return value
            return read_cell(field, value, self.folder, NumberFormat())
        if field.role == "quality":
            return read_quality(value, NumberFormat())
        if field.role == "check":
            truth = cells.truth(value)
            return bool(truth) if truth == truth else None
        return (
            read_time(value, NumberFormat())
            if field.name == "time"
            else cells.row_name(value) or None
        )
