"""What `run` and `serve` share: the options for sources, and the loop that they make."""

from __future__ import annotations

import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from edgefuse.cli import options, show
from edgefuse.errors import ConfigError

if TYPE_CHECKING:
    from edgefuse.field.sources.broker import Broker
    from edgefuse.field.sources.loop import Loop
    from edgefuse.field.sources.recorder import Record, Recorder
    from edgefuse.field.sources.spec import SiteSpec
    from edgefuse.runtime import Runtime

sources = options.together(
    click.option(
        "--sources", "file", metavar="FILE", help="A YAML file of where each reading comes from."
    ),
    click.option(
        "--source",
        "given",
        multiple=True,
        metavar="NAME=FILE",
        help="A video or sound for one reading: a file, a folder, a device or an address.",
    ),
    click.option(
        "--every",
        "every_s",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Decide at this period, not on each reading.",
    ),
    click.option("--every-frame", is_flag=True, help="Run the models on unchanged scenes too."),
    click.option("--boxes", is_flag=True, help="Put each detector's boxes in the record."),
    click.option(
        "--keep-asked", metavar="DIR", help="Save the picture or sound of each question here."
    ),
)
broker = options.together(
    click.option("--host", default="localhost", show_default=True, help="The MQTT broker."),
    click.option("--port", type=click.IntRange(1, 65535), help="1883, or 8883 with TLS."),
    click.option("--tls", is_flag=True, help="Use TLS, with the system's certificates."),
    click.option("--ca-file", metavar="FILE", help="Use TLS, and trust this authority."),
    click.option("--cert-file", metavar="FILE", help="This client's certificate."),
    click.option("--key-file", metavar="FILE", help="That certificate's key."),
    click.option(
        "--allow-plain-login", is_flag=True, help="Send the password to another host without TLS."
    ),
)
_SOURCE_KEYS = ("file", "given", "every_s", "every_frame", "boxes", "keep_asked")
_BROKER_KEYS = ("host", "port", "tls", "ca_file", "cert_file", "key_file", "allow_plain_login")


@dataclass
class Live:
    """The `sources` and `broker` options, as given."""

    log: str | None
    log_max_days: float | None
    connection: dict[str, Any]
    file: str | None
    given: tuple[str, ...]
    every_s: float | None
    every_frame: bool
    boxes: bool
    keep_asked: str | None

    @classmethod
    def taken_from(cls, given: dict[str, Any]) -> Live:
        """Take these options out of a command's, which leaves those of `edgefuse.load`."""
        own = {key: given.pop(key) for key in _SOURCE_KEYS}
        connection = {key: given.pop(key) for key in _BROKER_KEYS}
        live = cls(given["log"], given["log_max_days"], connection, **own)
        if live.keep_asked and not live.log:
            raise ConfigError("--keep-asked needs --log FILE, where the questions are recorded.")
        return live

    @property
    def has_sources(self) -> bool:
        return bool(self.file or self.given)

    def check_beside(self, data: str | None) -> None:
        """Refuse options of `run` that would do nothing with its DATA."""
        if data is not None and (self.has_sources or "://" in data):
            raise ConfigError("give either DATA, which is a file of rows, or --source NAME=FILE.")
        if not self.has_sources and (self.every_s or self.every_frame or self.keep_asked):
            raise ConfigError("--every, --every-frame and --keep-asked need --source or --sources.")

    def run(self, runtime: Runtime, emit: Callable[[Record], None], table: str | None) -> None:
        """Pass on the sources' records until they end, or the user stops it."""
        from edgefuse.field.sources.spec import ONLY_RECORDED, load_sources

        sites = load_sources(runtime, self.file, self.given)
        if [site.is_recorded_sound for site in sites.values()] == [True]:
            self._hear(runtime, *sites.popitem(), emit, table)
            return
        if table:
            raise ConfigError(f"--table needs {ONLY_RECORDED}.")
        loop = self.loop(runtime, emit, is_service=False)
        with on_signals(SIGTERM=loop.stop, SIGINT=loop.stop), ExitStack() as opened:
            if topics := loop.devices.topics:
                from edgefuse.field.sources.broker import Connection

                callbacks = loop.receive, loop.set_connected, loop.stop
                connection = Connection(self.broker(), topics, *callbacks)
                opened.callback(connection.close)
                connection.start()
                connection.wait()
            loop.run()

    def _hear(
        self,
        runtime: Runtime,
        site: str,
        spec: SiteSpec,
        emit: Callable[[Record], None],
        path: str | None,
    ) -> None:
        from edgefuse.field.sources.detections import DetectionTable
        from edgefuse.field.sources.recordings import Recordings

        recordings = Recordings(runtime, site, spec, self.recorder(emit), self.every_s)
        table = DetectionTable(path) if path else None
        has_bar = path or not sys.stdout.isatty()  # records on the terminal would tear it
        with (
            on_signals(SIGTERM=recordings.stop, SIGINT=recordings.stop),
            show.progress() if has_bar else nullcontext() as progress,
        ):
            gc.freeze()  # so that the collection after each file is quick
            try:
                recordings.run(table, progress)
            finally:
                gc.unfreeze()
        show.warn(recordings.problems)
        if table:
            click.echo(show.printable(f"Detections in {path}: {table.n_rows:,}."), err=True)

    def broker(self) -> Broker:
        from edgefuse.field.sources.broker import Broker

        return Broker(**self.connection)

    def recorder(self, emit: Callable[[Record], None]) -> Recorder:
        from edgefuse.field.sources.recorder import Recorder

        store = None
        if self.keep_asked and self.log:
            from edgefuse.field.review.store import DEFAULT_MAX_DAYS, MediaStore

            max_days = min(self.log_max_days or DEFAULT_MAX_DAYS, DEFAULT_MAX_DAYS)
            store = MediaStore(self.keep_asked, self.log, max_days=max_days)
        return Recorder(emit, store, self.boxes)

    def loop(self, runtime: Runtime, emit: Callable[[Record], None], is_service: bool) -> Loop:
        from edgefuse.field.sources.loop import Loop
        from edgefuse.field.sources.spec import load_sources

        return Loop(
            runtime,
            load_sources(runtime, self.file, self.given),
            self.recorder(emit),
            every_s=self.every_s,
            every_frame=self.every_frame,
            is_service=is_service,
        )


@contextmanager
def on_signals(**actions: Callable[[], None]) -> Iterator[None]:
    """Call each action on the signal that it is named for, where the system has that one."""
    with ExitStack() as changed:
        for name, action in actions.items():
            if number := getattr(signal, name, None):
                before = signal.signal(number, partial(lambda action, *_: action(), action))
                changed.callback(signal.signal, number, before)
        yield
