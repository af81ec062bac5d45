from __future__ import annotations

import dataclasses

import click

from edgefuse.cli import options, show


@click.command("doctor")
@options.as_json
@options.shunt
def command(as_json: bool, shunt_ohms: float | None) -> None:
    """Find what this board can run and measure, by trying."""
    from edgefuse.profiling.doctor import diagnose
    from edgefuse.report.tables import Table

    found = diagnose(shunt_ohms)
    if as_json:
        show.as_json(dataclasses.asdict(found))
        return
    show.say(f"{found.board}; {found.board.system}, Python {found.board.python}; {found.thermal}.")
    show.say(", ".join(f"{name} {version}" for name, version in found.runtimes.items()))
    devices = [
        [d.place, d.format, "yes" if d.works else "no", f"{d.detail.rstrip('.')}. {d.fix or ''}"]
        for d in sorted(found.devices, key=lambda d: not d.works)
    ]
    show.table(
        Table(
            "Places", ["Place", "Models", "Works", "Detail, and how to fix it"], devices, n_names=4
        )
    )
    meters = [
        [
            m.name,
            m.status if m.watts is None else f"{m.watts:.2f} W",
            f"{m.detail.rstrip('.')}. {m.fix or ''}",
        ]
        for m in found.meters
    ]
    show.table(
        Table("Power meters", ["Meter", "State", "Detail, and how to fix it"], meters, n_names=3)
    )
