"""Messages on the `readings` topics in, records out. It needs no broker."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from edgefuse.config.spec import QUALITY_SUFFIX
from edgefuse.data.dataset import shown
from edgefuse.data.lines import parse_object
from edgefuse.errors import DataError
from edgefuse.field.sources.loop import Loop
from edgefuse.field.sources.payloads import read_payload

_MOST_BEHIND_S = 2.0


def take_readings(loop: Loop, topic: str, payload: bytes, at_s: float) -> None:
    """Take a message on `readings` or `readings/NAME`, which came at `at_s` on the loop's clock.

    Its readings stay with their site until they are replaced or withdrawn. A message that names a
    task, a site or a ref is a request, and is answered before the next is read. Raises `DataError`.
    """
    name = topic.partition("/")[2]
    sites = loop.sites
    reader = sites.listed[0].roles.reader
    age_s = loop.clock() - at_s
    problems: list[DataError] = []
    scope: dict[str, Any] = {}

    def reading_of(key: str) -> str:
        found = reader.fields.find(key)
        return found[0].name if found else ""

    try:
        is_media = reading_of(name) in loop.runtime.media
        message = {name: read_payload(payload, is_media)} if name else parse_object(payload)
    except DataError as error:
        problems.append(error)
        message = {name: None}  # which withdraws it
    parts: dict[str, dict[str, Any]] = defaultdict(dict)  # a vector may come as several keys
    for key in message:
        parts[reading_of(key)][key] = message[key]
    try:
        for key in {"site", "task", "ref"}.intersection(reader.config.row_columns):
            scope |= reader.read(parts.pop(key, {}))
        ref = scope.get("ref")
        named = [sites.find(scope["site"])] if "site" in scope else []
        # A quality applies to the latest reading, so it goes in after the reading that it is for.
        for reading in sorted(parts, key=lambda one: one.endswith(QUALITY_SUFFIX)):
            for site in named or sites.common:
                try:
                    value = reader.read(parts[reading]).get(reading)
                    site.readings.take(reading, value, age_s, ref=ref)
                except DataError as error:
                    problems.append(error)
                    if not reading.endswith(QUALITY_SUFFIX):
                        site.readings.take(reading, None, ref=ref)
        if problems:
            raise problems[0]
        # A slow model must not fall ever further behind a camera that names its site.
        is_late = age_s > _MOST_BEHIND_S and loop.runtime.placements
        is_request = "task" in scope or ref is not None
        for site in named or ([sites.find(None)] if is_request else sites.listed):
            if is_request or (named and not (loop.every_s or site.spec.event or is_late)):
                site.answer(scope.get("task"), ref)
            else:
                site.is_due = True
    except DataError as error:
        where = [topic, *(f"{key} {shown(scope[key])}" for key in sorted(scope))]
        raise DataError(f"{', '.join(where)}: {error}") from None
