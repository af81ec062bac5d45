"""Messages on the `readings` topics in, records out. It needs no broker."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

from edgefuse.config.spec import ROW_COLUMNS
from edgefuse.data.dataset import CellError, shown
from edgefuse.data.fields import Field, Fields
from edgefuse.data.lines import parse_object
from edgefuse.errors import DataError
from edgefuse.field.sources.devices import read_payload
from edgefuse.field.sources.loop import Loop
from edgefuse.field.sources.site import Site

_MOST_BEHIND_S = 2.0


def take_readings(loop: Loop, topic: str, payload: bytes, at_s: float) -> None:
    """Take a message on `readings` or `readings/NAME`, which came at `at_s` on the loop's clock.

    Its readings stay with their site until they are replaced or withdrawn. A message that names a
    task or a site is a request, and is answered before the next is read. Raises `DataError`.
    """
    name, reader = topic.partition("/")[2], loop.sites.listed[0].reader
    scope: dict[str, Any] = {}
    try:
        message = _one_reading(loop, name, payload) if name else parse_object(payload)
        parts, problem = _by_field(reader.fields, message)
        for field in [field for field in parts if field.name in ROW_COLUMNS]:
            scope |= reader.read(parts.pop(field))
        site, age_s = loop.sites.find(scope.get("site")), loop.clock() - at_s
        if problem := _give(site, parts, age_s) or problem:
            raise problem
        # A slow model must not fall ever further behind a camera that names its site.
        is_late = age_s > _MOST_BEHIND_S and bool(loop.runtime.placements)
        if "task" in scope or (
            "site" in scope and not (loop.every_s or site.spec.event or is_late)
        ):
            site.answer(scope.get("task"))
        elif parts or not name:
            site.is_due = True
    except (CellError, DataError) as error:
        named = [f"{key} {shown(scope[key])}" for key in ("site", "task") if key in scope]
        raise DataError(f"{', '.join([topic, *named])}: {error}") from None


def _one_reading(loop: Loop, name: str, payload: bytes) -> dict[str, Any]:
    found = loop.sites.listed[0].reader.fields.find(name)
    reading = found[0].name if found else ""
    try:
        return {name: read_payload(payload, reading in loop.runtime.media)}
    except CellError:
        with suppress(DataError):
            loop.sites.find(None).take(reading, None)
        raise


def _by_field(fields: Fields, message: dict[str, Any]) -> tuple[dict[Field, Any], Exception | None]:
    """Return each field's part of a message, and the error for a key that is no field."""
    parts: dict[Field, dict[str, Any]] = defaultdict(dict)
    problem = None
    for key, value in message.items():
        try:
            fields.check_key(key)
        except CellError as error:
            problem = problem or error
        if found := fields.find(key):
            parts[found[0]][key] = value
    return parts, problem


def _give(site: Site, parts: dict[Field, Any], age_s: float) -> Exception | None:
    """Hand on each reading, and withdraw any that is wrong. Return the first such error."""
    problem = None
    # A quality applies to the latest reading, so it goes in after the reading that it is for.
    for field, part in sorted(parts.items(), key=lambda item: item[0].role == "quality"):
        try:
            site.take(field.name, site.reader.read(part).get(field.name), age_s)
        except (CellError, DataError) as error:
            problem = problem or error
            if field.role != "quality":
                site.take(field.name, None)
    return problem
