"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import click

from edgefuse.errors import ConfigError

Command = Callable[..., Any]

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output = click.option(
    "-o", "--output", required=True, metavar="FILE", help="The artifact to write."
)
report = click.option("--report", metavar="FILE.html", help="Write a report, as one HTML file.")
plot = click.option("--plot", metavar="FILE", help="Draw the main figure as .png, .svg or .pdf.")
profile_file = click.option(
    "--profile", metavar="FILE", help="Costs from `edgefuse profile -o FILE` on the target."
)
watts_per_core = click.option(
    "--watts-per-core", type=float, help="Estimate energy from CPU time, where there is no meter."
)
shunt = click.option(
    "--shunt-ohms", type=float, help="The shunt resistor of an INA219 or INA226 power meter."
)


def _by_signal(_: click.Context, option: click.Parameter, given: Sequence[str]) -> Any:
    """Read values of the form [SIGNAL=]VALUE. --place takes a list."""
    found = {}
    for text in given:
        name, _equals, value = text.rpartition("=")
        found[name or "*"] = value.split(",") if option.name == "place" else value
    return found or None


def _libraries(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    return {place: path for place, _, path in (text.partition("=") for text in given)}


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


scope = together(
    click.option("--site", default="", metavar="NAME", help="The site, for rows that name none."),
    click.option("--task", default="", metavar="NAME", help="The task, for rows that name none."),
)
accelerators = together(
    click.option(
        "--library",
        "libraries",
        multiple=True,
        callback=_libraries,
        metavar="PLACE=PATH",
        help="The delegate or plugin library to load for a back end.",
    ),
    click.option("--cache-dir", metavar="DIR", help="Where to keep compiled engines."),
)
loading = together(
    scope,
    click.option(
        "--place",
        multiple=True,
        callback=_by_signal,
        metavar="[SIGNAL=]A,B",
        help="The back ends to try for the models, in order, such as gpu,cpu.",
    ),
    click.option(
        "--threads",
        multiple=True,
        callback=_by_signal,
        metavar="[SIGNAL=]N",
        help="Threads per model.",
    ),
    accelerators,
    click.option(
        "--early-exit/--no-early-exit",
        default=True,
        help="Follow the artifact's early-exit plan, if it has one.",
    ),
    click.option(
        "--watch/--no-watch",
        default=True,
        help="Detect faults over time, and set a broken sensor aside.",
    ),
    click.option(
        "--models/--no-models",
        default=True,
        help="Open the models. Without them, give each one's output as SIGNAL.output.",
    ),
)
logging = together(
    click.option("--log", metavar="FILE", help="Record every decision in this audit log."),
    click.option(
        "--log-max-mb",
        type=float,
        default=512,
        show_default=True,
        help="Past this size, the log's oldest rows are deleted.",
    ),
    click.option("--log-max-days", type=float, help="Delete the log's rows at this age."),
)


def with_log(
    log: str | None, log_max_mb: float, log_max_days: float | None, **others: Any
) -> dict[str, Any]:
    """Turn the `loading` and `logging` options into the arguments of `edgefuse.load`."""
    if log is not None:
        from edgefuse.field.log import AuditLog

        others["log"] = AuditLog(log, max_mb=log_max_mb, max_days=log_max_days)
    return others


def keep_inputs(outputs: Sequence[str | None], *inputs: str | None) -> None:
    """Refuse to write over one of the command's own inputs, or over any audit log."""
    from edgefuse.field.log.database import is_log

    for output in filter(os.path.exists, filter(None, outputs)):
        if is_log(output):
            raise ConfigError(
                f"{output} is an audit log and would be overwritten. Choose another name."
            )
        for given in filter(os.path.exists, filter(None, inputs)):
            if os.path.samefile(output, given):
                raise ConfigError(
                    f"{output} is an input of this command and would be overwritten. Choose "
                    "another name."
                )
