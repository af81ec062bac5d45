"""Announcing each site to Home Assistant, by MQTT device discovery, and taking its answers."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.data.lines import parse_object
from edgefuse.errors import DataError, LogError
from edgefuse.field.log import database
from edgefuse.field.review.store import media_of
from edgefuse.field.sources.recorder import Record
from edgefuse.field.sources.site import Site
from edgefuse.version import __version__

BIRTH_TOPIC = "homeassistant/status"
_ACTIONS = ["act", "ask", "block", "abstain"]
_OUTCOME_KEYS = ("label", "labels", "unsure", "action", "task", "site")
_COMMAND = "{{ {'id': this.attributes.get('id'), 'value': value} | tojson }}"
_OPEN_SINCE = "SELECT time FROM decisions WHERE id = ? AND outcome ISNULL"
_NOTHING = "nothing"
_LONGEST_STATE = 255
_MOST_CLASSES = 100
_LEAST_PERIOD_S = 1.0  # between changes of confidence alone: Home Assistant stores every one


@dataclass
class HomeDevice:
    """One site, as a device in Home Assistant. Only the loop's thread calls it.

    All of its entities read one retained message, in which null shows as unknown. Users' names go
    into JSON values and never into a template, which Home Assistant would run.

    Attributes
    ----------
    publish : takes a topic, a message and `retain`
    pictures : whether the user has chosen to publish those that are kept
    commands : the topics on which answers come
    """

    site: Site
    prefix: str
    publish: Callable[..., Any]
    log: str | None
    pictures: bool

    def __post_init__(self) -> None:
        name = self.site.name
        topic = f"{self.prefix}/home/{_as_id(name)}" if name else f"{self.prefix}/home"
        self._topic = topic
        self.commands = f"{topic}/answer", f"{topic}/right"
        self._record: Record = {}  # the latest
        self._question: Record = {}  # the record of the question to show
        self._outcome: Any = None  # what tells the latest record from one that is a new event
        self._state: dict[str, Any] = {}  # as last sent
        self._question_id: int | None = None  # of the question that is on show
        self._due_s = 0.0
        self._problems: dict[tuple[str, str], str | None] = {}  # by kind and name
        self._platforms: dict[str, Any] = {}  # of each entity that was announced

    def announce(self) -> None:
        """Declare the device, retained, and say how it is."""
        prefix, site = self.prefix, self.site.name
        id = _as_id(f"{prefix}/{site}" if site else prefix)
        entities = {
            key: own | {"unique_id": f"{id}_{key}"} for key, own in self._entities().items()
        }
        version = {"sw_version": __version__}
        message = {
            "device": {"identifiers": [id], "name": f"{prefix} {site}".strip(), **version},
            "origin": {"name": "edgefuse", **version},
            "availability_topic": f"{prefix}/status",
            "state_topic": f"{self._topic}/state",
            "components": self._platforms | entities,  # one with only its platform is removed
        }
        self._platforms = {key: {"platform": entities[key]["platform"]} for key in entities}
        self.publish(f"homeassistant/device/{id}/config", message, retain=True)
        self._state = {}  # so that all is sent again
        self._question_id = -1
        self._send_state()

    def forget_decision(self) -> None:
        """Show none until the next: after a break, or with another artifact, it is out of date."""
        self._record = {}

    def show(self, record: Record) -> None:
        """Take a new record. It is an event unless it only carries on from the one before."""
        site = self.site
        action = record["action"]
        outcome = [site.readings.occasion_s, *map(record.get, _OUTCOME_KEYS)]
        is_request = record.get("task", "") != site.roles.task
        is_event = outcome != self._outcome or is_request or site.spec.event
        self._record = record
        self._outcome = outcome
        if action == "act":  # beside a newer action, "That is right" would seem to be about that
            self._question = {}
        elif action == "ask" and "id" in record:
            # A camera asks on every frame, and nobody could answer a question that kept changing.
            is_streaming = any(source.address for source in site.spec.sources.values())
            if is_event or not (is_streaming and self._question):
                self._question = record
        if is_event:
            self._send_state()
            if "restated" not in record:  # never retained: no automation may run twice
                self.publish(f"{self._topic}/event", {"event_type": action, **record})

    def catch_up(self) -> None:
        """Send what has changed with no event: a confidence, or that the question was answered."""
        if monotonic() >= self._due_s:
            self._send_state()

    def show_problem(self, kind: str, name: str, why: str | None) -> None:
        """Take what is wrong with a signal (`health`), `source`, `storage` or `drift`, or None."""
        self._problems[kind, name] = why
        self._send_state()

    def receive(self, topic: str, payload: bytes) -> None:
        """Take a person's answer, with the id of the question that Home Assistant was showing."""
        try:
            given = parse_object(payload)
        except DataError:  # a bare word, from a script
            given = {"id": self._question_id, "value": payload[:4096].decode(errors="replace")}
        if not given.get("id"):
            raise DataError(f"{topic}: no question is on show. `edgefuse review` has any others.")
        feedback = {"id": given["id"], "outcome": "confirmed", "if_open": True}
        if topic.endswith("/answer"):
            config = self._config
            text = str(given.get("value"))
            labels: dict[str, Any] = {_NOTHING: []} if config.multi_label else {}
            labels |= {_as_option(name): name for name in config.classes}
            feedback |= {"outcome": "corrected", "label": labels.get(text, text)}
        self.publish(f"{self.prefix}/feedback", feedback, qos=1)

    @property
    def _config(self) -> Config:
        return self.site.runtime.artifact.config

    @property
    def _shown_classes(self) -> tuple[str, ...]:
        """Those that have an entity each."""
        config = self._config
        return config.classes if config.multi_label and len(config.classes) <= _MOST_CLASSES else ()

    def _follow_question(self) -> None:
        """Drop the question once it is answered, wherever, and keep its picture on show."""
        asked_s = 0
        picture = b""
        id = self._question.get("id")
        if self.log and id:
            with suppress(LogError), database.opened(self.log) as connection:
                asked_s = database.value_of(connection, _OPEN_SINCE, id)
            if not asked_s:
                self._question = {}
                id = None
        if self.log and self.pictures and id != self._question_id:
            for path in media_of(self.log, id, asked_s).values() if id else ():
                if path.suffix != ".wav":
                    with suppress(OSError):
                        picture = picture or path.read_bytes()
            self.publish(f"{self._topic}/picture", picture)  # not retained: the broker keeps none
        self._question_id = id

    def _send_state(self) -> None:
        self._follow_question()
        record = self._record
        config = self._config
        problems = self._problems
        state = {
            "label": _label_of(record),
            "question": _label_of(self._question),
            "asked": {key: self._question.get(key) for key in ("id", "time", "reason")},
            "storage": {
                "problem": problems.get(("storage", "log")) or problems.get(("storage", "media"))
            },
            "confidence": round(100 * record["confidence"], 1) if record else None,
            "action": record.get("action"),
            "details": {key: record.get(key) for key in ("id", "reason", "missing", "task")},
            "drift": {"problem": problems.get(("drift", ""))},
        }
        for name in self._shown_classes:
            # One that it is unsure of is unknown, and sets nothing off.
            is_known = "labels" in record and name not in record["unsure"]
            switch = is_known and ("ON" if name in record["labels"] else "OFF")
            state[f"class_{_as_id(name)}"] = switch or None
        for signal in config.signals:
            keys = [*(("source", name) for name in config.readings_of(signal)), ("health", signal)]
            why = next(filter(None, map(problems.get, keys)), None)
            state[f"health_{_as_id(signal)}"] = {"problem": why}
        if state != self._state:
            self.publish(f"{self._topic}/state", state, retain=True)
        self._state = state
        self._due_s = monotonic() + _LEAST_PERIOD_S

    def _entities(self) -> dict[str, dict[str, Any]]:
        config, topic = self._config, self._topic
        entities: dict[str, dict[str, Any]] = {}

        def add(key: str, platform: str, name: str, **more: Any) -> None:
            """Add an entity that shows the state message's value at `key`."""
            shown = f"{{{{ value_json['{key}'] }}}}"
            entities[key] = {"platform": platform, "name": name, "value_template": shown} | more

        def attributes(key: str) -> dict[str, str]:
            return {
                "json_attributes_topic": f"{topic}/state",
                "json_attributes_template": f"{{{{ value_json['{key}'] | tojson }}}}",
            }

        options = [_as_option(name) for name in config.classes]
        classes = {} if config.multi_label else {"device_class": "enum", "options": options}
        add("label", "sensor", "Label", **classes)
        add("confidence", "sensor", "Confidence", unit_of_measurement="%")
        add(
            "action",
            "sensor",
            "Action",
            device_class="enum",
            options=_ACTIONS,
            **attributes("details"),
        )
        add(
            "decision",
            "event",
            "Decision",
            state_topic=f"{topic}/event",
            value_template="{{ value }}",
            event_types=_ACTIONS,
        )
        for name in self._shown_classes:
            add(f"class_{_as_id(name)}", "binary_sensor", name)
        problems = {
            f"health_{_as_id(signal)}": f"{signal} health"
            for signal, spec in config.signals.items()
            if not spec.traits.is_memory
        }
        for key, name in (problems | {"drift": "Drift", "storage": "Storage"}).items():
            add(
                key,
                "binary_sensor",
                name,
                device_class="problem",
                entity_category="diagnostic",
                value_template=f"{{{{ 'ON' if value_json['{key}'].problem else 'OFF' }}}}",
                **attributes(key),
            )
        if self.log:
            answer, right = self.commands
            # Each answer carries the id that its own entity was showing.
            asked = attributes("asked") | {"command_template": _COMMAND}
            add("question", "sensor", "Question", **attributes("asked"))
            if config.multi_label:  # a list of names, which a menu cannot give
                add(
                    "labels",
                    "text",
                    "It was",
                    command_topic=answer,
                    value_template="{{ '' }}",
                    **asked,
                )
            else:
                add(
                    "answer",
                    "select",
                    "It was",
                    command_topic=answer,
                    value_template="None",
                    options=options,
                    **asked,
                )
            add("right", "button", "That is right", command_topic=right, **asked)
        if self.pictures:
            add("picture", "image", "Picture", image_topic=f"{topic}/picture")
        return entities


def _label_of(record: Record) -> str | None:
    """Return a record's label or labels as a state; None if it has none."""
    label = record.get("label")
    if "labels" in record and record["action"] != "abstain":
        label = "; ".join(record["labels"]) or _NOTHING
    return label and _as_option(label)


def _as_id(name: str) -> str:
    """Return a name in the letters that an id may hold, and distinct from any other name's."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if plain == name[:60]:
        return name
    return f"{plain[:50]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _as_option(label: str) -> str:
    """Return a class as a state. Home Assistant keeps three words for having none."""
    is_reserved = label.lower() in ("none", "unknown", "unavailable")
    return f"{label} (class)" if is_reserved else label[:_LONGEST_STATE]
