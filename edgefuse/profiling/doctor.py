"""What this board can run and measure, found by trying."""

from __future__ import annotations

from dataclasses import dataclass, replace

from edgefuse.artifact import Artifact
from edgefuse.artifact.source import ModelSource, model_format
from edgefuse.config.spec import Place, SignalSpec
from edgefuse.errors import EdgefuseError
from edgefuse.models.engine import LoadOptions
from edgefuse.models.loading import open_in, open_model
from edgefuse.models.places import GROUPS, TARGETS, candidates, check_place
from edgefuse.profiling.board import Board, detect_board, library_versions
from edgefuse.profiling.children import in_children
from edgefuse.profiling.example import EXAMPLE
from edgefuse.profiling.meters import MeterCheck, find_meters
from edgefuse.profiling.thermal import Thermal, read_thermal, summarise_thermal

_MODELS = {"onnx": "accel_stats.onnx", "tflite": "gyro_net.tflite"}
_NEED_A_LIBRARY = ("plugin", "delegate", "xnnpack")
# A place with one of these reasons is there, so installing it would fix nothing.
_PRESENT = (" took ", "reference outputs", "DLA", "trial input")


@dataclass
class DeviceCheck:
    """What came of running a model in one place."""

    place: str
    format: str
    works: bool | None = False  # None: the device is there, but nothing has run on it
    detail: str = ""
    fix: str | None = None
    model: str | None = None  # the artifact's model; None for the example's


@dataclass
class Diagnosis:
    board: Board
    runtimes: dict[str, str]
    devices: list[DeviceCheck]
    meters: list[MeterCheck]
    thermal: Thermal


def diagnose(shunt_ohms: float | None, path: str | None) -> Diagnosis:
    """Try every place and meter, and each of an artifact's models in each of its places."""
    calls: list[tuple[DeviceCheck, Place, str | None]] = [
        (DeviceCheck(use, form), Place(use), None)
        for use, target in TARGETS.items()
        if use not in _NEED_A_LIBRARY
        for form in target.formats
    ]
    for name, spec in Artifact.read(path).config.model_specs.items() if path else ():
        for place in spec.place:
            check_place(place, trusted=False)
            form = model_format(str(place.model or spec.model))
            calls.append((DeviceCheck(place.use, form, model=name), place, path))
    devices = [
        replace(check, detail=found) if isinstance(found, str) else found
        for (check, _, _), found in zip(calls, in_children(_try_place, calls), strict=True)
    ]
    _, meters = find_meters(shunt_ohms=shunt_ohms)
    thermal = summarise_thermal([read_thermal()])
    return Diagnosis(detect_board(), library_versions(), devices, meters, thermal)


def usual_places(use: str) -> list[Place]:
    """Return the ways to use a provider: as `gpu` and `npu` do, and for OpenVINO on the CPU."""
    usual = [place for group in GROUPS.values() for place in group if place.use == use]
    return usual if usual and use != "openvino" else [*usual, Place(use)]


def runs_here(use: str, form: str) -> bool:
    """Whether a small model of this format works in a place, or in any of a group."""
    spec = SignalSpec("scores", _MODELS[form], place=(Place(use),))
    try:
        open_model("probe", spec, lambda name: ModelSource(EXAMPLE / name)).close()
    except EdgefuseError:
        return False
    return True


def _try_place(check: DeviceCheck, place: Place, path: str) -> DeviceCheck:
    """Load the artifact's model in a place, or the example's if `check` names none."""
    name = check.model
    untried = replace(
        check,
        works=None,
        detail="found, but it takes only models compiled for it",
        fix="To run one, give `doctor` an artifact that names it as `model:` under `place`.",
    )
    fixes: dict[str, str] = {}  # by the reason for a failure
    for exact in candidates(place, check.format) if name else usual_places(place.use):
        target = TARGETS[exact.use]
        try:
            if name:
                artifact = Artifact.read(path)
                spec = artifact.config.model_specs[name]
                source = artifact.models[str(exact.model or spec.model)].source()
                reference = artifact.references.get(name)
                model = open_in(exact, name, spec, source, LoadOptions(), reference)
            elif check.format in _MODELS:
                source = ModelSource(EXAMPLE / _MODELS[check.format])
                model = open_in(exact, "probe", SignalSpec("scores"), source, LoadOptions(), None)
            else:  # the example has no .hef
                from edgefuse.models.hailo import shared_device

                shared_device()
                return untried
        except EdgefuseError as error:
            reason = str(error)
            if not name and target.needs_build and "took none" in reason:
                return untried
            fixes[reason] = "" if any(part in reason for part in _PRESENT) else target.fix
        else:
            model.close()
            options = "".join(f"; {key} {value}" for key, value in exact.options.items())
            return replace(check, works=True, detail=f"{model.placement}{options}")
    fix = " ".join(dict.fromkeys(fixes.values())).strip()
    return replace(check, detail="; ".join(fixes), fix=fix or None)
