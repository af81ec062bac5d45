from __future__ import annotations

from functools import partial
from typing import Any

import click

import edgefuse
from edgefuse.cli import live, options


@click.command("serve")
@click.argument("artifact")
@click.option("--prefix", default="edgefuse", show_default=True, help="The start of every topic.")
@click.option("--home-assistant", is_flag=True, help="Announce it to Home Assistant.")
@click.option(
    "--publish-pictures",
    is_flag=True,
    help="Send Home Assistant the kept picture of the question that it shows.",
)
@live.sources
@live.broker
@options.logging
@options.loading
def command(
    artifact: str, prefix: str, home_assistant: bool, publish_pictures: bool, **given: Any
) -> None:
    """Decide on sources and MQTT messages, and publish the decisions.

    Readings also come on PREFIX/readings as a JSON object, or on PREFIX/readings/NAME, and feedback
    on PREFIX/feedback. It publishes on PREFIX/decisions, errors, alarms and status.

    Set EDGEFUSE_MQTT_USERNAME and EDGEFUSE_MQTT_PASSWORD if the broker needs them. SIGHUP loads
    ARTIFACT again, and SIGTERM stops.
    """
    from edgefuse.field.service.server import Service

    own = live.Live.taken_from(given)
    if publish_pictures and not (home_assistant and own.keep_asked):
        raise edgefuse.ConfigError(
            "--publish-pictures needs --home-assistant and --keep-asked DIR."
        )
    service = Service(
        partial(edgefuse.load, artifact, **options.with_log(**given)),
        partial(own.loop, is_service=True),
        own.broker(),
        prefix,
        own.log,
        home_assistant,
        publish_pictures,
    )
    with live.on_signals(
        SIGTERM=service.loop.stop, SIGINT=service.loop.stop, SIGHUP=service.reload
    ):
        service.run()
