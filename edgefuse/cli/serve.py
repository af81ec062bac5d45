from __future__ import annotations

import signal
from typing import Any

import click

import edgefuse
from edgefuse.cli import options


@click.command("serve")
@click.argument("artifact")
@click.option("--host", default="localhost", show_default=True, help="The MQTT broker.")
@click.option("--port", type=click.IntRange(1, 65535), help="1883, or 8883 with TLS.")
@click.option("--prefix", default="edgefuse", show_default=True, help="The start of every topic.")
@click.option("--tls", is_flag=True, help="Use TLS, with the system's certificates.")
@click.option("--ca-file", metavar="FILE", help="Use TLS, and trust this authority.")
@click.option("--cert-file", metavar="FILE", help="This client's certificate.")
@click.option("--key-file", metavar="FILE", help="That certificate's key.")
@click.option(
    "--every",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Decide at this period, not on each reading.",
)
@options.logging
@options.loading
def command(artifact: str, every: float | None, **given: Any) -> None:
    """Take readings and feedback from MQTT, and publish decisions.

    Readings come on PREFIX/readings as a JSON object, or on PREFIX/readings/NAME, and feedback on
    PREFIX/feedback. It publishes on PREFIX/decisions, errors, alarms and status.

    Set EDGEFUSE_MQTT_USERNAME and EDGEFUSE_MQTT_PASSWORD if the broker needs them. SIGHUP loads
    ARTIFACT again, and SIGTERM stops.
    """
    from edgefuse.field.service.broker import Broker
    from edgefuse.field.service.server import Service

    broker = Broker(**{key: given.pop(key) for key in Broker.__dataclass_fields__})
    arguments = options.with_log(given)
    service = Service(lambda: edgefuse.load(artifact, **arguments), broker, given["log"], every)
    actions = {"SIGTERM": service.stop, "SIGINT": service.stop, "SIGHUP": service.reload}
    for name, action in actions.items():
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_, action=action: action())
    service.run()
