from __future__ import annotations

import logging
import os
from pathlib import Path

import click

from edgefuse.cli import show


@click.command("review")
@click.argument("log")
@click.option(
    "--artifact",
    metavar="FILE",
    help="Let an answer enrol its picture or sound. This file is then rewritten.",
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Any other address needs a secret in EDGEFUSE_REVIEW_SECRET.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8417, show_default=True)
def command(log: str, artifact: str | None, host: str, port: int) -> None:
    """Answer a log's open questions and spot checks, on a local page."""
    from edgefuse.field.review.app import SECRET_VARIABLE, open_server

    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    server = open_server(log, Path(artifact) if artifact else None, host, port, secret)
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # pictures come in bursts
    click.echo(f"http://{f'[{host}]' if ':' in host else host}:{server.effective_port}/")
    show.console(stderr=True).print("Open that address in a browser. Ctrl-C stops the page.")
    server.run()
