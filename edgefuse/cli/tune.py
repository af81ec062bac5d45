from __future__ import annotations

import shlex
from typing import Any

import click

import edgefuse
from edgefuse.cli import options, show


@click.command("tune")
@click.argument("config")
@click.argument("data")
@click.option(
    "--max-worse", type=float, help="Take the cheapest config within this share of the best loss."
)
@click.option(
    "--max-changed",
    type=float,
    help="Take the cheapest config that changes at most this share of the answers. It needs no "
    "labels: DATA may be a video or a folder of pictures.",
)
@click.option("--max-ms", type=float, help="The budget for a decision's 95th-percentile latency.")
@click.option("--max-mj", type=float, help="The budget for a decision's mean energy.")
@click.option(
    "-o", "--output", metavar="FILE", help="The config to write; new models go beside it."
)
@options.plot
@click.option("--seconds", type=float, help="The length of each timed loop.")
@options.as_json
@options.watts_per_core
@options.shunt
@options.accelerators
def command(
    config: str, data: str, output: str | None, plot: str | None, as_json: bool, **given: Any
) -> None:
    """Make a config cheaper to run on this board.

    It tries smaller and int8 models, fewer signals, other back ends and early exit.
    """
    options.keep_inputs([output, plot], config, data)
    with show.progress() as progress:
        result = edgefuse.tune(config, data, progress=progress, **given)
    if output:
        result.save(output)
    show.result(result, as_json, plot=plot)
    if as_json:
        return
    if output:
        files = shlex.join([output] if given["max_changed"] else [output, data])
        show.say(f"\nWrote {output}. Next: edgefuse fit {files} -o ARTIFACT")
    else:
        show.say("\nNothing was written. To keep this config and its models, give -o FILE.")
