"""The command line: a file for each command, imported only when it is used."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import warnings
from typing import Any

import click

import edgefuse
from edgefuse.cli.show import printable
from edgefuse.errors import without_addresses

_COMMANDS = (
    "demo",
    "init",
    "fit",
    "enroll",
    "run",
    "serve",
    "inspect",
    "evaluate",
    "profile",
    "tune",
    "compare",
    "doctor",
    "review",
    "feedback",
    "monitor",
    "recalibrate",
    "export",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # it repeats a stray argument, which may be an address
            if (blanked := without_addresses(error.message)) == error.message:
                raise
            raise click.UsageError(blanked, error.ctx) from None
        except edgefuse.EdgefuseError as error:
            message = str(error)
        except MemoryError:
            message = "out of memory. Give it fewer rows at a time."
        except OSError as error:  # such as stdout on a full disk, or a reader that has left
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                ctx.exit(141)  # as SIGPIPE would; 1 means drift
            message = str(error)
        click.echo(f"edgefuse: {printable(without_addresses(message))}", err=True)
        sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(edgefuse.__version__, prog_name="edgefuse")
def cli() -> None:
    """Fuse ONNX and TFLite models into one decision whose 90% means 90%.

    Start with `edgefuse demo`, then `edgefuse init DIR`.
    """


def main() -> None:
    # The matrices here are small: more threads would only spin. numpy reads this as it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    warnings.simplefilter("ignore", edgefuse.FitWarning)  # the commands print these themselves
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("edgefuse: %(message)s"))
    logger = logging.getLogger("edgefuse")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    cli(prog_name="edgefuse")
