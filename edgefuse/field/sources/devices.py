"""Other programs' MQTT topics, as Zigbee2MQTT, ESPHome and Frigate publish them."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from itertools import starmap
from typing import Any

from edgefuse.config.spec import QUALITY_SUFFIX
from edgefuse.config.values import NO_READING_WORDS, category_key, truth
from edgefuse.data.dataset import CellError, shown
from edgefuse.errors import DataError, choices
from edgefuse.field.sources.payloads import NOWHERE, find, is_among, read_payload
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.spec import SourceSpec

ON_CHANGE_MAX_AGE_S = 25 * 3600.0  # battery devices report at least once a day
_OFFLINE = ("offline", "stopped", "disabled", "lost", "disconnected", "0", "off")
_ONLINE = ("online", "connected", "ready", "1", "on")
# A device that is back after a break sends its state again, in this time.
_RESTATING_S = 120.0
_JUST_BEFORE_S = 2.0  # a report this long before `online` is still news
# Before an alarm, if none has had the paths. A button sends a few without them between presses.
_MOST_MESSAGES_WITHOUT_PATHS = 20
# Frigate's messages about an object that is no visitor, or is none any longer.
_FRIGATE_GONE = {"type": "end", "after.stationary": True, "after.false_positive": True}


class Devices:
    """Every MQTT source.

    Attributes
    ----------
    topics : in the order in which to subscribe, so that `offline` is heard before a stale state
    """

    def __init__(self, sources: list[tuple[Site, str, SourceSpec]]) -> None:
        # A trigger goes first, so that the rest of its message falls inside the visit. A quality
        # goes last, as it applies to the latest reading.
        self._devices = devices = sorted(
            starmap(_Device, sources), key=lambda one: (not one.opens, one.is_quality)
        )
        self.topics = [topic for one in devices for topic in one.status_topics]
        self.topics += [one.topic for one in devices]

    def hear(self, topic: str, payload: bytes, is_retained: bool, at_s: float) -> None:
        """Take a message, which came at `at_s` on the sites' clock."""
        for device in self._devices:
            with device.site.recorder:
                if topic == device.topic:
                    device.report(payload, is_retained, at_s)
                elif topic in device.status_topics:
                    device.status(topic, payload)

    def withdraw(self) -> None:
        """Stop counting what any of them has said."""
        for device in self._devices:
            device.withdraw()


class _Device:
    """One MQTT source, and what is known of whether the device behind it is alive.

    Attributes
    ----------
    status_topics : those on which its device, or the program in front of it, may say `offline`
    """

    def __init__(self, site: Site, name: str, source: SourceSpec) -> None:
        assert source.mqtt is not None
        self.site = site
        self.topic = source.mqtt
        self.opens = name in site.spec.opens
        self.is_quality = name.endswith(QUALITY_SUFFIX)
        self._name = name
        self._source = source
        self._where = source.where or {}
        self._paths = [*filter(None, [source.field]), *self._where]
        own, gateways = _usual_status_topics(source.mqtt, self._where)
        self._own_topics = source.availability or own
        self.status_topics = (*self._own_topics, *gateways)
        self._is_online: dict[str, bool] = {}
        self._held: tuple[Any, float] | None = None  # the last value, and when it came
        self._is_given = False
        self._is_button = not source.on_change
        self._said: Any = NOWHERE  # the last value and Frigate's id for it, even once withdrawn
        self._is_restated = False  # whether that value told of no change
        self._restating_until_s = 0.0
        self._n_without_paths: float = 0  # minus infinity once a message has had them
        self._lacking: str | None = None  # the problem, if no message has had every path

    def report(self, payload: bytes, is_retained: bool, at_s: float) -> None:
        """Take a message on its topic. One that cannot be read withdraws the reading."""
        source = self._source
        if is_retained and (self._is_offline or not source.on_change):
            return  # it could be days old
        try:
            value, object_id = said = self._read(payload)
            if value == "":
                self._release()
                return
            if value is NOWHERE or (not source.on_change and self._is_let_go(value)):
                return
            is_same = said == self._said
            self._said = said
            is_known = self._is_given or self._is_offline or at_s < self._restating_until_s
            self._is_restated = is_retained or bool(
                is_same and (object_id or (source.on_change and is_known))
            )
            # A broker repeats its retained message at each connection; that is no sign of life.
            if not (is_retained and is_same and self._held):
                self._held = value, at_s
            if not self._is_offline:
                self._give(self._is_restated)
        except DataError as error:
            self._held = None
            self.withdraw()
            raise DataError(f"{self.topic}: {error}") from None

    def status(self, topic: str, payload: bytes) -> None:
        """Take a message on one of `status_topics`."""
        said = None
        with suppress(CellError):
            said = read_payload(payload)
        word = category_key(said.get("state") if isinstance(said, dict) else said)
        if word not in _OFFLINE + _ONLINE:
            return
        was_offline = self._is_offline
        self._is_online[topic] = word in _ONLINE
        self._note_problem()
        if word in _OFFLINE:
            self._held = None  # it may change unseen
            self.withdraw()
        elif was_offline and not self._is_offline:
            self._restating_until_s = self.site.clock() + _RESTATING_S
            if self._held:  # a device may report just before it says that it is online
                age_s = self.site.clock() - self._held[1]
                self._give(self._is_restated or age_s > _JUST_BEFORE_S)
        elif self._is_given and self._held and self._source.on_change:
            self._take(is_restated=True)  # it now lasts for as long as its device is online

    def withdraw(self) -> None:
        if self._is_given:
            self._is_given = False
            self._restating_until_s = self.site.clock() + _RESTATING_S
            self.site.is_due = True
            if not self.is_quality:
                self.site.readings.take(self._name, None)
            if self.opens:
                self.site.trigger(self._name, False)

    @property
    def _is_offline(self) -> bool:
        return not all(self._is_online.values())

    def _note_problem(self) -> None:
        self.site.note_problem(self._name, "it is offline" if self._is_offline else self._lacking)

    def _is_let_go(self, value: Any) -> bool:
        """Say whether a button only reports its release. The press still counts, in its visit."""
        return self.opens and self.site.visit.is_open and not _is_on(value)

    def _release(self) -> None:
        """Take a button's "". Even with `on_change`, its press then lasts as a message does."""
        if self._source.on_change and self._held and self._is_given:
            self._take(is_restated=True, is_state=False)
            self.site.readings.released.add(self._name)
            if self.opens:
                self.site.trigger(self._name, False)
        self._is_button = True
        self._held = None
        self._said = NOWHERE

    def _give(self, is_restated: bool) -> None:
        assert self._held is not None
        self._is_given = True
        if self.opens:
            value, object_id = self._held[0], self._said[1]
            # Scores, pictures and Frigate's objects come many times for one visitor.
            is_word = isinstance(value, str) and any(map(str.isalpha, value))
            is_press = is_word if truth(value) is None else self._is_button
            self.site.trigger(self._name, _is_on(value), is_restated, is_press and not object_id)
        self.site.is_due |= self._take(is_restated)

    def _take(self, is_restated: bool, is_state: bool = True) -> bool:
        """Hand the site the value that is held, and say whether it is a reading there."""
        assert self._held is not None
        value, at_s = self._held
        site, name = self.site, self._name
        max_age_s = site.roles.max_age_s(name)
        if is_state and self._source.on_change and self._source.max_age_s is None:
            is_known_alive = any(map(self._is_online.get, self._own_topics))
            max_age_s = math.inf if is_known_alive else max_age_s or ON_CHANGE_MAX_AGE_S
        if is_reading := name in site.roles.reader.fields.by_name:
            reading = site.roles.reader.read({name: value}).get(name)
            site.readings.take(name, reading, max(site.clock() - at_s, 0), max_age_s, is_restated)
        return is_reading

    def _read(self, payload: bytes) -> tuple[Any, Any]:
        """Return a message's value, or NOWHERE; and the id of the object, if it is Frigate's."""
        source, paths = self._source, self._paths
        is_file = self._name in self.site.runtime.media or (self.opens and not payload.isascii())
        message = read_payload(payload, is_file and not paths)
        if paths and not isinstance(message, dict | list):
            if category_key(message) in NO_READING_WORDS:
                return None, None
            raise CellError(f"expected JSON with fields, not {shown(message)}.")
        self._check_paths(message)
        if not all(is_among(value, find(message, path)) for path, value in self._where.items()):
            return NOWHERE, None
        value = find(message, source.field) if source.field else message
        object_id = None
        if self.topic.startswith("frigate") and isinstance(after := find(message, "after"), dict):
            object_id = after.get("id")
            unnamed = _FRIGATE_GONE.keys() - paths
            if any(is_among(_FRIGATE_GONE[path], find(message, path)) for path in unnamed):
                is_held = self._is_given and self._said[1] == object_id
                return None if is_held else NOWHERE, None
        if value is NOWHERE or value == "":
            return value, object_id
        if source.true_when is not None:
            is_gap = category_key(value) in NO_READING_WORDS
            value = None if is_gap else is_among(source.true_when, value)
        if not source.invert:
            return value, object_id
        if (is_true := truth(value)) is None:
            raise CellError(f"`invert` needs true or false, not {shown(value)}.")
        return None if math.isnan(is_true) else not is_true, object_id

    def _check_paths(self, message: Any) -> None:
        """Say so if messages keep coming and none has had the paths, as when one is misspelt."""
        lacking = [path for path in self._paths if find(message, path) is NOWHERE]
        self._n_without_paths = self._n_without_paths + 1 if lacking else -math.inf
        if self._n_without_paths == _MOST_MESSAGES_WITHOUT_PATHS:
            self._lacking = (
                f"no message has had {lacking[0]!r}. {choices(lacking[0], message)}".rstrip(".")
            )
        elif not lacking:
            self._lacking = None
        self._note_problem()


def _usual_status_topics(topic: str, where: dict[str, str]) -> tuple[tuple[str, ...], ...]:
    """Return where a device like this says that it is alive, and where its gateway does."""
    prefix, *levels = topic.split("/")
    if topic.startswith("frigate"):  # from 0.17, each camera says how each of its streams is
        cameras = [where[path] for path in where if path.endswith("camera")] or levels[:-1][:1]
        role = "audio" if "audio" in levels[1:] else "detect"
        own = tuple(f"{prefix}/{camera}/status/{role}" for camera in cameras)
        return own, (f"{prefix}/available",)
    if topic.startswith("zigbee2mqtt"):
        return (f"{topic}/availability",), (f"{prefix}/bridge/state",)
    if esphome := re.fullmatch(r"(.*)/[^/]*/[^/]*/state", topic):
        return (f"{esphome[1]}/status",), ()
    return (f"{topic}/availability",), ()


def _is_on(value: Any) -> bool:
    """Say whether a trigger has fired: anything does but false, 0, or no value."""
    return isinstance(value, bytes) or truth(value) in (1, None)
