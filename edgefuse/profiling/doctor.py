"""What this board can run and measure, found by trying."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from edgefuse.artifact.source import ModelSource
from edgefuse.backends.child import python_command
from edgefuse.backends.loading import open_model
from edgefuse.backends.places import GROUPS, TARGETS
from edgefuse.config.spec import Place, SignalSpec
from edgefuse.errors import EdgefuseError
from edgefuse.profiling.board import Board, detect_board
from edgefuse.profiling.meters import MeterCheck, find_meters
from edgefuse.profiling.run import library_versions
from edgefuse.profiling.thermal import Thermal, read_thermal, summarise_thermal

_EXAMPLE = Path(__file__).parents[1] / "example"
_MODELS = {"onnx": "accel_stats.onnx", "tflite": "gyro_net.tflite"}
_NEED_A_LIBRARY = ("plugin", "delegate", "xnnpack")
_NEED_A_BUILD = ("edgetpu", "ethosu")  # these take only models that were compiled for them
_TIMEOUT_S = 180


@dataclass
class DeviceCheck:
    """What came of running a small model in one place."""

    place: str
    format: str
    works: bool
    detail: str
    fix: str | None = None


@dataclass
class Diagnosis:
    board: Board
    runtimes: dict[str, str]
    devices: list[DeviceCheck]
    meters: list[MeterCheck]
    thermal: Thermal


def diagnose(shunt_ohms: float | None = None) -> Diagnosis:
    """Try every place and meter. Places are tried in a child process, since a driver may crash."""
    todo = [
        (use, form)
        for use, target in TARGETS.items()
        if use not in _NEED_A_LIBRARY
        for form in target.formats
    ]
    devices: list[DeviceCheck] = []
    while left := todo[len(devices) :]:
        try:
            done = subprocess.run(
                python_command(__name__),
                input=json.dumps(left).encode(),
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
            printed, cause = done.stdout, f"it crashed the process (status {done.returncode})"
        except subprocess.TimeoutExpired as error:
            printed, cause = error.stdout or b"", f"it gave no answer in {_TIMEOUT_S} s"
        devices += [
            DeviceCheck(**json.loads(line))
            for line in printed.splitlines()
            if line.startswith(b'{"place"')
        ]
        if len(devices) < len(todo):
            use, form = todo[len(devices)]
            devices.append(DeviceCheck(use, form, False, cause, TARGETS[use].fix))
    meters = find_meters(shunt_ohms=shunt_ohms)[1]
    return Diagnosis(
        detect_board(), library_versions(), devices, meters, summarise_thermal([read_thermal()])
    )


def _try(use: str, form: str) -> DeviceCheck:
    place = next(
        (p for group in GROUPS.values() for p in group if p.use == use and use != "openvino"),
        Place(use),
    )
    spec = SignalSpec("scores", model=_MODELS[form], place=(place,))
    try:
        placement = open_model("probe", spec, lambda name: ModelSource(_EXAMPLE / name)).placement
    except EdgefuseError as error:
        lines = str(error).splitlines()
        reason = lines[len(lines) > 1].strip().partition(": ")[2]
        if use in _NEED_A_BUILD and "took none" in reason:
            return DeviceCheck(use, form, True, "found; it needs a model compiled for it")
        return DeviceCheck(use, form, False, reason, TARGETS[use].fix or None)
    return DeviceCheck(use, form, True, str(placement))


if __name__ == "__main__":
    for asked in json.load(sys.stdin):
        print("\n" + json.dumps(asdict(_try(*asked))), flush=True)
