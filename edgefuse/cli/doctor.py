from __future__ import annotations

import dataclasses

import click

from edgefuse.cli import options, show


@click.command("doctor")
@click.argument("artifact", required=False)
@click.option(
    "--self-test", is_flag=True, help="Run the example on each back end and power meter found."
)
@click.option(
    "-o",
    "--output",
    default="edgefuse-self-test.json",
    show_default=True,
    metavar="FILE",
    help="The file that --self-test writes.",
)
@options.as_json
@options.shunt
def command(
    artifact: str | None, self_test: bool, output: str, as_json: bool, shunt_ohms: float | None
) -> None:
    """Find what this board can run and measure, by trying.

    With an ARTIFACT, also try each of its models on each back end that its `place` lists.
    """
    from edgefuse.profiling.doctor import diagnose
    from edgefuse.report import doctor as report

    found = diagnose(shunt_ohms, artifact)
    data = dataclasses.asdict(found)
    tables = report.diagnosis_tables(found)
    passed = True
    if self_test:
        from edgefuse.profiling import self_test as testing
        from edgefuse.profiling.result import write_json
        from edgefuse.profiling.rig import Rig

        options.keep_inputs([output], artifact)
        tested = testing.self_test(found, Rig(shunt_ohms=shunt_ohms))
        data = tested.to_dict()
        passed = tested.passed
        write_json(output, data)
        tables.append(report.self_test_table(tested, output))
    if as_json:
        show.as_json(data)
    else:
        board = found.board
        show.say(f"{board}; {board.system}, Python {board.python}; {found.thermal}.")
        show.say(", ".join(f"{name} {version}" for name, version in found.runtimes.items()))
        for table in tables:
            show.table(table)
    raise SystemExit(int(not passed))
