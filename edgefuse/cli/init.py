from __future__ import annotations

import shlex
from pathlib import Path

import click

from edgefuse.cli import show


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("models", nargs=-1, type=click.Path(path_type=Path))
def command(folder: Path, models: tuple[Path, ...]) -> None:
    """Write a first config for MODELS, or with none copy the example."""
    from edgefuse.cli.starter import write_starter

    config = write_starter(folder, models)
    advice = " Check its class names, and each signal's `kind` and `input`." if models else ""
    show.say(f"Wrote {config}.{advice} Then:")
    if folder != Path():
        show.say(f"  cd {shlex.quote(str(folder))}")
    if models:
        show.say("  edgefuse fit fusion.yaml -o first.efz")
    else:
        show.say("  edgefuse fit fusion.yaml fit.npz -o watch.efz")
        show.say("  edgefuse evaluate watch.efz test.npz")
