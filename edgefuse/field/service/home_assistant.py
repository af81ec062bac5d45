"""Announcing each site to Home Assistant, by MQTT device discovery, and taking its answers."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.errors import DataError
from edgefuse.field.sources.loop import Loop
from edgefuse.field.sources.recorder import Record
from edgefuse.version import __version__

_DISCOVERY, _BIRTH = "homeassistant/device/{}/config", "homeassistant/status"
_ACTIONS = ["act", "ask", "block", "abstain"]
_UNKNOWN, _NOTHING = "None", "nothing"
_LONGEST_STATE, _MOST_CLASSES = 255, 100
_LEAST_PERIOD_S = 1.0  # between changes of confidence alone: Home Assistant stores every one


@dataclass
class _Device:
    """What Home Assistant has been told of one site."""

    id: str
    site: str
    topic: str
    record: Record | None = None
    shown_s: float = 0.0
    is_behind: bool = False  # whether `record` has yet to be shown
    question: int | None = None  # the id of the latest decision that asked
    drift: str | None = None
    problems: dict[tuple[str, str], str | None] = field(default_factory=dict)  # by kind and name
    components: dict[str, Any] = field(default_factory=dict)


class HomeAssistant:
    """Only the loop's thread calls it.

    Users' names go into JSON values and never into a template, which Home Assistant would run.

    Attributes
    ----------
    topics : those that it listens to
    """

    def __init__(self, loop: Loop, prefix: str, publish: Callable[..., Any], has_log: bool) -> None:
        self._loop, self._prefix, self._publish, self._has_log = loop, prefix, publish, has_log
        self._devices = [
            _Device(
                _as_id("/".join(filter(None, (prefix, site.name)))),
                site.name,
                "/".join(filter(None, (prefix, "home", site.name and _as_id(site.name)))),
            )
            for site in loop.sites.listed
        ]
        self.topics = [_BIRTH] + [
            f"{device.topic}/{command}"
            for device in self._devices
            for command in ("answer", "right")
        ]

    def announce(self) -> None:
        """Declare every device, retained, and say how it is."""
        for device in self._devices:
            components = self._components(device)
            # A component that holds only its platform is removed.
            gone = {key: {"platform": old["platform"]} for key, old in device.components.items()}
            device.components = components
            name = " ".join(filter(None, (self._prefix, device.site)))
            message = {
                "device": {"identifiers": [device.id], "name": name, "sw_version": __version__},
                "origin": {"name": "edgefuse", "sw_version": __version__},
                "availability_topic": f"{self._prefix}/status",
                "components": gone | components,
            }
            self._publish(_DISCOVERY.format(device.id), message, retain=True)
            self._send_state(device)
            self._send_health(device)

    def start_afresh(self, old_artifact: str) -> None:
        """Declare the artifact that was just loaded. Drift that was found in another is over."""
        for device in self._devices if old_artifact != self._loop.runtime.artifact.id else ():
            device.drift = device.record = None
        self.announce()

    def show(self, record: Record) -> None:
        if record.get("reused") or (device := self._device_at(record.get("site", ""))) is None:
            return
        last, device.record = device.record, record
        if record["action"] == "ask" and "id" in record:
            device.question = record["id"]
        keys = ("label", "labels", "unsure", "action", "task")
        is_new = last is None or any(record.get(key) != last.get(key) for key in keys)
        site = self._loop.sites.find(device.site)
        is_request = record.get("task", "") != site.roles.task
        device.is_behind = True
        if is_new or is_request or site.spec.event is not None:
            self._send_state(device)
            # Never retained: an automation must not run again when Home Assistant starts.
            self._publish(f"{device.topic}/event", {"event_type": record["action"], **record})

    def catch_up(self) -> None:
        """Send the changes of confidence that have waited long enough."""
        for device in self._devices:
            if device.is_behind and monotonic() - device.shown_s >= _LEAST_PERIOD_S:
                self._send_state(device)

    def show_problem(self, kind: str, site: str, name: str, why: str | None) -> None:
        """Take what is wrong with a signal (`health`) or a `source`; None once nothing is."""
        if device := self._device_at(site):
            device.problems[kind, name] = why
            self._send_health(device)

    def show_drift(self, alarm: dict[str, Any]) -> None:
        if device := self._device_at(alarm["site"]):
            device.drift = alarm["problem"]
            self._send_health(device)

    def receive(self, topic: str, payload: bytes) -> None:
        """Take Home Assistant's greeting, or a person's answer to the latest question."""
        text = payload[:4096].decode(errors="replace")
        if topic == _BIRTH:
            return self.announce() if text == "online" else None
        base, _, command = topic.rpartition("/")
        device = next(device for device in self._devices if device.topic == base)
        if device.question is None:
            raise DataError(f"{topic}: no question is waiting for an answer.")
        feedback: dict[str, Any] = {"id": device.question, "outcome": "confirmed"}
        if command == "answer":
            config = self._loop.runtime.artifact.config
            label = {_as_option(name): name for name in config.classes}.get(text, text)
            is_empty = config.multi_label and label == _NOTHING and label not in config.classes
            feedback |= {"outcome": "corrected", "label": [] if is_empty else label}
        self._publish(f"{self._prefix}/feedback", feedback)
        # Unknown again at once, so that the same answer can be picked for the next question.
        self._publish(f"{device.topic}/answered", _UNKNOWN)
        return None

    @property
    def _shown_classes(self) -> tuple[str, ...]:
        """Those that have an entity each."""
        config = self._loop.runtime.artifact.config
        return config.classes if config.multi_label and len(config.classes) <= _MOST_CLASSES else ()

    def _device_at(self, site: str) -> _Device | None:
        only = self._devices[0] if len(self._devices) == 1 else None
        return next((device for device in self._devices if device.site == site), only)

    def _send_state(self, device: _Device) -> None:
        state: dict[str, Any] = dict.fromkeys(("label", "confidence", "action"), _UNKNOWN)
        state |= {"details": {}, "classes": {}}
        if record := device.record:
            label = record["label"]
            if record.get("labels") is not None and record["action"] != "abstain":
                label = "; ".join(record["labels"]) or _NOTHING
            state |= {
                "label": _UNKNOWN if label is None else _as_option(label),
                "confidence": round(100 * record["confidence"], 1),
                "action": record["action"],
                "details": {key: record.get(key) for key in ("id", "reason", "missing", "task")},
            }
            if "labels" in record:  # a class that it is unsure of is unknown, and sets nothing off
                sure = set(self._shown_classes) - set(record["unsure"])
                state["classes"] = {
                    _as_id(k): "ON" if k in record["labels"] else "OFF" for k in sure
                }
        device.shown_s, device.is_behind = monotonic(), False
        self._publish(f"{device.topic}/state", state, retain=True)

    def _send_health(self, device: _Device) -> None:
        config, signals = self._loop.runtime.artifact.config, {}
        for signal in _sensors(config):
            keys = [*(("source", name) for name in config.readings_of(signal)), ("health", signal)]
            why = next(filter(None, map(device.problems.get, keys)), None)
            signals[_as_id(signal)] = {"problem": why}
        message = {"drift": {"problem": device.drift}, "signals": signals}
        self._publish(f"{device.topic}/health", message, retain=True)

    def _components(self, device: _Device) -> dict[str, Any]:
        config, topic = self._loop.runtime.artifact.config, device.topic
        options = [_as_option(name) for name in config.classes]

        def sensor(key: str, **more: Any) -> dict[str, Any]:
            return {
                "platform": "sensor",
                "name": key.capitalize(),
                "state_topic": f"{topic}/state",
                "value_template": f"{{{{ value_json.{key} }}}}",
                **more,
            }

        def problem(name: str, path: str) -> dict[str, Any]:
            return {
                "platform": "binary_sensor",
                "name": name,
                "device_class": "problem",
                "entity_category": "diagnostic",
                "state_topic": f"{topic}/health",
                "value_template": f"{{{{ 'ON' if value_json{path}.problem else 'OFF' }}}}",
                "json_attributes_topic": f"{topic}/health",
                "json_attributes_template": f"{{{{ value_json{path} | tojson }}}}",
            }

        classes = {} if config.multi_label else {"device_class": "enum", "options": options}
        components = {
            "label": sensor("label", **classes),
            "confidence": sensor("confidence", unit_of_measurement="%"),
            "action": sensor(
                "action",
                device_class="enum",
                options=_ACTIONS,
                json_attributes_topic=f"{topic}/state",
                json_attributes_template="{{ value_json.details | tojson }}",
            ),
            "decision": {
                "platform": "event",
                "name": "Decision",
                "state_topic": f"{topic}/event",
                "event_types": _ACTIONS,
            },
            "drift": problem("Drift", ".drift"),
        }
        for name in self._shown_classes:
            components[f"class_{_as_id(name)}"] = {
                "platform": "binary_sensor",
                "name": name,
                "state_topic": f"{topic}/state",
                "value_template": f"{{{{ value_json.classes.get('{_as_id(name)}') }}}}",
            }
        for signal in _sensors(config):
            key = _as_id(signal)
            components[f"health_{key}"] = problem(f"{signal} health", f".signals['{key}']")
        if self._has_log:
            answer = {"name": "It was", "command_topic": f"{topic}/answer"}
            select = {"platform": "select", "options": options, "state_topic": f"{topic}/answered"}
            if config.multi_label:  # a list of names, which a menu cannot give
                components["labels"] = answer | {"platform": "text"}
            else:
                components["answer"] = answer | select
            right = {"name": "That is right", "command_topic": f"{topic}/right"}
            components["right"] = right | {"platform": "button"}
        return {key: own | {"unique_id": f"{device.id}_{key}"} for key, own in components.items()}


def _sensors(config: Config) -> list[str]:
    return [name for name, signal in config.signals.items() if not signal.traits.is_memory]


def _as_id(name: str) -> str:
    """Return a name in the letters that an id may hold, and distinct from any other name's."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,60}", name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name[:50])
    return f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _as_option(label: str) -> str:
    """Return a class as a state. Home Assistant keeps three words for having none."""
    is_reserved = label.lower() in ("none", "unknown", "unavailable")
    return f"{label} (class)" if is_reserved else label[:_LONGEST_STATE]
