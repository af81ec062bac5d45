from __future__ import annotations

import shlex
from pathlib import Path

import click

from edgefuse.cli import show


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("models", nargs=-1, type=click.Path(path_type=Path))
def command(folder: Path, models: tuple[Path, ...]) -> None:
    """Write a starter config: for MODELS, or a copy of the example."""
    from edgefuse.cli.starter import write_starter

    config = write_starter(folder, models)
    steps = (
        ["fit fusion.yaml -o first.efz"]
        if models
        else ["fit fusion.yaml fit.npz -o watch.efz", "evaluate watch.efz test.npz"]
    )
    show.say(
        f"Wrote {config}."
        + " Check its class names, and each signal's `kind` and `input`." * bool(models)
        + " Then:"
    )
    if folder != Path():
        show.say(f"  cd {shlex.quote(str(folder))}")
    for step in steps:
        show.say(f"  edgefuse {step}")
