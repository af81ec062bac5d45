from __future__ import annotations

import sys

import click

from edgefuse.cli import show


@click.command("feedback")
@click.argument("log")
@click.argument("file")
def command(log: str, file: str) -> None:
    """Record whether logged decisions were right.

    FILE is CSV or JSON Lines, or - for stdin, with the columns id or ref, outcome (confirmed,
    corrected, stopped or unchallenged) and, for a correction, label. If any row is invalid, none is
    recorded.
    """
    from edgefuse.field.log.feedback import read_outcomes, record_outcomes

    outcomes = read_outcomes(sys.stdin.buffer if file == "-" else file, file)
    record_outcomes(log, outcomes)
    show.say(f"Recorded {len(outcomes):,} outcome{'' if len(outcomes) == 1 else 's'} in {log}.")
