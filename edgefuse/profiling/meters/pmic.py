"""The Raspberry Pi 5's power management chip, read through `vcgencmd pmic_read_adc`."""

from __future__ import annotations

import re
from pathlib import Path

from edgefuse.profiling import vcgencmd
from edgefuse.profiling.board import PI_5_SOC, detect_board
from edgefuse.profiling.meters.base import Meter, MeterUnavailable

DENIED_FIX = (
    "join the video group (sudo usermod -aG video $USER) and log in again; "
    "a container also needs --device /dev/vcio"
)

_RAILS = 12
_LINE = re.compile(r"(\w+)_([AV]) +(?:current|volt)\(\d+\)=(-?[\d.]+)[AV]")


def find(root: Path) -> list[Meter]:
    """Return the sum of the PMIC's output rails."""
    board = detect_board(root)
    program = vcgencmd.locate(root)
    if board.family == "raspberry-pi" and board.soc not in (PI_5_SOC, None):
        raise MeterUnavailable(
            "absent",
            "a Raspberry Pi before the 5 measures no current",
            "put an INA219 or INA226 in the supply line",
        )
    if program is None and board.family == "raspberry-pi":
        raise MeterUnavailable(
            "absent", "vcgencmd is not installed", "sudo apt install raspi-utils"
        )
    if program is None:
        raise MeterUnavailable("absent", "not a Raspberry Pi 5")
    return [
        Meter(
            "pmic",
            "Pi 5 PMIC rails, without USB, HATs, NVMe or conversion losses",
            ("cpu", "gpu"),
            period_s=0.2,  # each reading starts a process, so take few
            read=lambda: _total_watts(vcgencmd.ask(program, "pmic_read_adc")),
        )
    ]


def _total_watts(answer: str) -> float:
    """Pair currents with voltages by name: their numbers differ, and two rails have no current."""
    lines = _LINE.findall(answer)
    volts = {rail: float(value) for rail, unit, value in lines if unit == "V"}
    watts = [float(a) * volts[rail] for rail, unit, a in lines if unit == "A" and rail in volts]
    if len(watts) < _RAILS:
        raise ValueError(f"vcgencmd gave {len(watts)} of {_RAILS} rails: {answer.strip()[:80]!r}")
    return sum(watts)
