"""The sources file. Field names are its YAML keys."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from edgefuse.config.loading import read_yaml
from edgefuse.config.schema import from_plain
from edgefuse.data.messages import MessageReader
from edgefuse.errors import ConfigError, DataError, ReadingError, choices, without_addresses
from edgefuse.limits import MAX_MASKS, MAX_SOURCES
from edgefuse.runtime import Runtime

_KEYS = {  # each kind of source, and the other keys that it takes
    "video": ("fps", "max_age_s", "options", "rotate", "region", "mask"),
    "audio": ("max_age_s", "options"),
    "mqtt": ("field", "where", "true_when", "invert", "on_change", "availability", "max_age_s"),
    "clock": (),
    "value": (),
}
_SCHEMES = ("rtsp", "rtsps", "rtmp", "http", "https", "tcp", "udp")
_DEVICES = {
    "video": re.compile(r"picamera(:\d)?$|/dev/"),
    "audio": re.compile(r"(?!.*\.\w{2,4}$)[^/\\@?]+$"),  # a name: no path, suffix or address
}
_DEVICE_OPTIONS = {  # of picamera and of a microphone, with the form of each
    "video": {"video_size": r"\d+x\d+"},
    "audio": {"channels": r"\d+", "sample_rate": r"\d+"},
}
_STALL_S = 3.0
_IF_UNLISTED = "If one is not listed, fit again, with `input.sample_rate_hz` for a sound."
_MEDIA = {"video": "picture", "audio": "sound"}
ONLY_RECORDED = (
    "`run` on one site with no `event`, whose sources are one `audio` file or folder, and any "
    "`clock` and `value`"
)


@dataclass
class SourceSpec:
    """Where one reading comes from. It has one of `video`, `audio`, `mqtt`, `clock` and `value`."""

    video: str | None = None
    audio: str | None = None
    mqtt: str | None = None
    clock: Literal["hour", "weekday", "month", "week"] | None = None
    value: str | None = None  # read as a cell of a data file is
    fps: float | None = None
    options: dict[str, str] | None = None  # FFmpeg's; a microphone's channels and sample_rate
    rotate: int = 0  # degrees clockwise
    region: tuple[float, ...] = (0, 0, 1, 1)  # x1, y1, x2, y2, as shares of the upright picture
    mask: tuple[tuple[float, ...], ...] = ()  # rectangles, likewise
    field: str | None = None  # a path into a JSON message, as in `after.score`
    where: dict[str, str] | None = None  # {path: value} that a message must have
    true_when: str | None = None
    invert: bool = False
    on_change: bool = False
    availability: tuple[str, ...] = ()
    max_age_s: float | None = None

    @property
    def kind(self) -> str:
        return next(kind for kind in _KEYS if getattr(self, kind) is not None)

    @property
    def address(self) -> str:
        """What FFmpeg opens. It may hold a password, so no message may show it."""
        return self.video or self.audio or ""

    @property
    def is_device(self) -> bool:
        return self.kind in _DEVICES and bool(_DEVICES[self.kind].match(self.address))

    @property
    def is_microphone(self) -> bool:
        return self.is_device and self.kind == "audio"

    @property
    def is_picamera(self) -> bool:
        return self.is_device and self.address.startswith("picamera")

    @property
    def is_live(self) -> bool:
        """Whether it is a camera or microphone, here or on the network."""
        return self.is_device or "://" in self.address

    @property
    def is_recording(self) -> bool:
        return self.kind in _MEDIA and not self.is_live

    @property
    def stall_s(self) -> float:
        """How long a camera or microphone may give nothing before it counts as lost."""
        return self.max_age_s or max(_STALL_S, _STALL_S / (self.fps or 1))

    @property
    def is_state(self) -> bool:
        """Whether its value holds until it changes, and so outlives a visit."""
        return self.on_change or self.kind in ("clock", "value")


@dataclass
class EventSpec:
    """What opens a visit, and what ends it."""

    opens: tuple[str, ...]
    quiet_s: float = 5.0
    max_s: float = 10.0
    empty: tuple[str, ...] = ()  # classes that mean that no one is there


@dataclass
class SiteSpec:
    """The sensors of one site."""

    sources: dict[str, SourceSpec] = field(default_factory=dict)
    event: EventSpec | None = None
    task: str = ""

    @property
    def opens(self) -> tuple[str, ...]:
        """The sources that open a visit."""
        return self.event.opens if self.event else ()

    @property
    def sensors(self) -> dict[str, SourceSpec]:
        """The sources whose readings arrive, unlike a clock's or a fixed value."""
        return {name: x for name, x in self.sources.items() if x.kind not in ("clock", "value")}

    @property
    def is_recorded_sound(self) -> bool:
        """Whether there is nothing to do but hear one file or folder."""
        kinds = [source.is_recording and source.kind for source in self.sensors.values()]
        return kinds == ["audio"] and not self.event


@dataclass
class _File(SiteSpec):
    """The whole file: either one site, or several under `sites`."""

    sites: dict[str, SiteSpec] = field(default_factory=dict)


def load_sources(
    runtime: Runtime, path: str | None = None, given: Sequence[str] = ()
) -> dict[str, SiteSpec]:
    """Return {site: its sensors}, checked against an artifact. The unnamed site is "".

    `given` holds `NAME=FILE`, each in place of the file's source of that name.
    """
    if path is not None and "://" in path:
        raise ConfigError(
            "--sources takes a YAML file. For one address, use --source NAME=ADDRESS."
        )
    try:
        plain = {} if path is None else read_yaml(Path(path))
        _refuse_cut_address(plain)
        file = from_plain(_File, plain)
        if file.sites and (file.sources or file.event or file.task):
            raise ConfigError("with `sites`, put `sources`, `event` and `task` under each site.")
        folder = Path(path or ".").absolute().parent
        sites: dict[str, SiteSpec] = file.sites or {"": file}
        if sum(len(site.sources) for site in sites.values()) > MAX_SOURCES:
            raise ConfigError(f"it is over the limit of {MAX_SOURCES} sources.")
        replaced = _given(runtime, given)
        if replaced and len(sites) > 1:
            raise ConfigError("--source cannot say which of several sites it is for.")
        for name, site in sites.items():
            key = f"sites.{name}." if name else ""
            site.sources = {
                own: _checked(source, folder, f"{key}sources.{own}")
                for own, source in site.sources.items()
                if own not in replaced
            } | replaced
            if path is not None and not site.sources:
                raise ConfigError(f"{key}sources: give one, as in `frame: {{video: /dev/video0}}`.")
            _check_event(site, key + "event")
        check_readings(runtime, sites)
    except ConfigError as error:
        raise ConfigError((f"{path}: " if path else "") + without_addresses(str(error))) from None
    return sites


def check_readings(runtime: Runtime, sites: dict[str, SiteSpec]) -> None:
    """Refuse sources that an artifact could not use."""
    config = runtime.artifact.config
    names = (*config.readings, *config.checks, *config.quality_keys, *config.output_keys)
    for site_name, site in sites.items():
        for name, source in site.sources.items():
            key = (f"sites.{site_name}." if site_name else "") + f"sources.{name}"
            if name not in names and name not in site.opens:
                raise ConfigError(
                    f"{key}: the artifact has no such reading. "
                    + choices(name, (*config.readings, *config.checks))
                )
            if source.value is not None:
                try:
                    MessageReader(config).read({name: source.value})
                except DataError as error:
                    raise ConfigError(f"{key}.value: {error}") from None
            if name in config.quality_keys and source.is_state:
                raise ConfigError(f"{key}: a quality lasts only until its reading is replaced.")
            if (name in names or source.audio) and (wanted := _MEDIA.get(source.kind)):
                takers = [n for n, needs in runtime.media.items() if needs.kind == wanted]
                if name not in takers:
                    raise ConfigError(
                        f"{key}: no model takes a {wanted} under that name. "
                        f"{choices(name, takers)} {_IF_UNLISTED}"
                    )
        for label in site.event.empty if site.event else ():
            if label not in config.classes:
                raise ConfigError(f"event.empty: no such class. {choices(label, config.classes)}")
        try:
            config.task_named(site.task)
        except ReadingError as error:
            raise ConfigError(f"task: {error}") from None
    if len(sites) > 1 and (kept := [n for n, s in config.signals.items() if s.keep_state]):
        raise ConfigError(
            f"sites: {kept[0]!r} has `keep_state`, so sites cannot share its model. "
            "Run a service for each."
        )


def _refuse_cut_address(data: Any) -> None:
    """Refuse an address that YAML has cut at its commas: errors would name the pieces as keys."""
    if isinstance(data, dict):
        if None in data.values() and any("://" in x for x in data.values() if isinstance(x, str)):
            raise ConfigError("a key beside an address has no value. Put the address in quotes.")
        for value in data.values():
            _refuse_cut_address(value)


def _given(runtime: Runtime, given: Sequence[str]) -> dict[str, SourceSpec]:
    sources = {}
    for text in given:
        name, _, address = text.partition("=")
        if name not in runtime.media or not address or name in sources:
            raise ConfigError(
                f"--source {name}: expected NAME=FILE, once for each picture or sound that a "
                f"model takes. {choices(name, runtime.media)} {_IF_UNLISTED}"
            )
        is_video = runtime.media[name].kind == "picture"
        source = SourceSpec(video=address) if is_video else SourceSpec(audio=address)
        sources[name] = _checked(source, Path.cwd(), f"--source {name}")
    return sources


def _checked(source: SourceSpec, folder: Path, key: str) -> SourceSpec:
    """Return a source with the full path of its file."""
    given = [name for name, value in vars(source).items() if value != getattr(SourceSpec, name)]
    if len(_KEYS.keys() & given) != 1:
        raise ConfigError(f"{key}: give exactly one of {', '.join(_KEYS)}.")
    kind = source.kind
    for name in given:
        if name not in (kind, *_KEYS[kind]):
            raise ConfigError(f"{key}.{name}: `{kind}` has no such key. {choices('', _KEYS[kind])}")
        if name in ("fps", "max_age_s") and (number := getattr(source, name)) <= 0:
            raise ConfigError(f"{key}.{name}: must be above 0; found {number:g}.")
    _check_view(source, key)
    for topic in () if source.mqtt is None else (source.mqtt, *source.availability):
        if not 0 < len(topic.encode()) < 1024 or set(topic) & set("+#\0"):
            raise ConfigError(f"{key}: {topic[:80]!r} must be one whole topic, without + or #.")
    if "://" in source.address and source.address.partition("://")[0] not in _SCHEMES:
        raise ConfigError(f"{key}.{kind}: unknown kind of address. {choices('', _SCHEMES)}")
    if source.is_picamera or source.is_microphone:  # FFmpeg's options would do nothing for them
        known = _DEVICE_OPTIONS[kind]
        for name, value in (source.options or {}).items():
            if not re.fullmatch(known.get(name, "(?!)"), value):
                raise ConfigError(
                    f"{key}.options.{name}: picamera takes `video_size`, as in 1280x960, and a "
                    "microphone `channels` and `sample_rate`, as whole numbers."
                )
    file = folder / os.path.expanduser(source.address)
    is_there = os.path.isfile(file) or (source.audio and os.path.isdir(file))
    if not (source.is_recording or (source.is_microphone and is_there)):
        return source
    if not is_there:
        devices = "/dev/video0, picamera" if source.video else "default, hw:1, a microphone's name"
        raise ConfigError(
            f"{key}: there is no file {str(file)!r}. Give a file, an address that starts with "
            f"one of {', '.join(_SCHEMES)}, or a device: {devices}."
        )
    return replace(source, **{kind: str(file)})  # type: ignore[arg-type]


def _check_view(source: SourceSpec, key: str) -> None:
    if source.rotate not in (0, 90, 180, 270):
        raise ConfigError(f"{key}.rotate: must be 90, 180 or 270; found {source.rotate}.")
    if len(source.mask) > MAX_MASKS:
        raise ConfigError(f"{key}.mask: it is over the limit of {MAX_MASKS} rectangles.")
    rectangles = {"region": source.region} | {f"mask[{i}]": x for i, x in enumerate(source.mask)}
    for name, x in rectangles.items():
        if len(x) != 4 or not (0 <= x[0] < x[2] <= 1 and 0 <= x[1] < x[3] <= 1):
            raise ConfigError(
                f"{key}.{name}: expected [x1, y1, x2, y2] as shares of the picture, from 0 to 1, "
                f"with x1 < x2 and y1 < y2; found {list(x)}. A mask is a list of these."
            )


def _check_event(site: SiteSpec, key: str) -> None:
    if site.event is None:
        return
    triggers = [name for name, source in site.sources.items() if source.kind in ("mqtt", "video")]
    for name in site.event.opens or ("",):
        if name not in triggers:
            raise ConfigError(
                f"{key}.opens: {name!r} is not an mqtt or video source. {choices(name, triggers)}"
            )
    for name in ("quiet_s", "max_s"):
        if getattr(site.event, name) <= 0:
            raise ConfigError(f"{key}.{name}: must be above 0.")
