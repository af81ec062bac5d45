"""Runs the example on every back end and meter of this board, for a file that can be shared."""

from __future__ import annotations

import re
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.source import model_format
from edgefuse.config.schema import to_plain
from edgefuse.data import read_data
from edgefuse.errors import EdgefuseError, ModelError
from edgefuse.fitting.pipeline import fit
from edgefuse.profiling.children import in_children
from edgefuse.profiling.doctor import Diagnosis, usual_places
from edgefuse.profiling.example import EXAMPLE, example_config
from edgefuse.profiling.loops import Readings, decision_loop
from edgefuse.profiling.rig import Rig
from edgefuse.runtime import Runtime
from edgefuse.runtime.models import Overrides

_SOME_ROWS = np.s_[::6]  # about 100, which an emulated device can bear
# On a sound CPU the example is right on 91% of rows, and on 86% with either runtime alone.
_LEAST_RIGHT = 0.75
_LEAST_AGREEMENT = 0.95
_MOST_WATTS = 2000
_FOLDERS = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:\\|~?/)(?:[^/\\:;'\"\n]+[/\\])+")
_USERS_NAMES = re.compile(r"'[^']*'|\S+\.(onnx|tflite|lite|hef)\b")


@dataclass
class TestResult:
    """The example, decided in one place or measured by one meter."""

    name: str
    passed: bool
    detail: str


@dataclass
class SelfTest:
    diagnosis: Diagnosis
    places: list[TestResult]
    meters: list[TestResult]

    @property
    def passed(self) -> bool:
        own = [check.works for check in self.diagnosis.devices if check.model]
        return all(result.passed for result in self.places + self.meters) and all(own)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, without folders' names, or the names and files of a user's models."""
        numbers: dict[str, int] = {}

        def anonymous(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            # A folder's name may hold a user's, and libraries quote paths in their errors.
            data = {key: _FOLDERS.sub("", x) if isinstance(x, str) else x for key, x in fields}
            if name := data.get("model"):
                number = numbers.setdefault(name, len(numbers) + 1)
                data.update(
                    model=f"model {number}", detail=_USERS_NAMES.sub("(name)", data["detail"])
                )
            return data

        return {"passed": self.passed, **asdict(self, dict_factory=anonymous)}


def self_test(diagnosis: Diagnosis, rig: Rig) -> SelfTest:
    """Fit the example here, and decide with it wherever `diagnosis` found a model to run."""
    try:
        config, _ = example_config()
    except ModelError as error:
        return SelfTest(diagnosis, [TestResult("cpu", False, str(error))], [])
    artifact = fit(config, EXAMPLE / "fit.npz")
    data = read_data(EXAMPLE / "test.npz", config, labelled=True).take(_SOME_ROWS)
    rows = data.rows(())
    truth = np.array(config.classes)[data.labels]
    with Runtime(artifact, Overrides()) as runtime:
        on_cpu = _labels(runtime, rows)
        meters = _try_meters(runtime, rows, rig)
    found = [(d.place, d.format) for d in diagnosis.devices if d.works and not d.model]
    found = [("cpu", ""), *((use, form) for use, form in found if use != "cpu")]
    results = in_children(_try_place, [(*pair, artifact, rows, truth, on_cpu) for pair in found])
    places = [
        TestResult(use, False, result) if isinstance(result, str) else result
        for (use, _), result in zip(found, results, strict=True)
    ]
    return SelfTest(diagnosis, places, meters)


def _labels(runtime: Runtime, rows: list[Readings]) -> np.ndarray:
    return np.array([runtime.decide(row).label for row in rows])


def _try_place(
    use: str,
    form: str,
    artifact: Artifact,
    rows: list[Readings],
    truth: np.ndarray,
    on_cpu: np.ndarray,
) -> TestResult:
    # A model that the place refuses goes to the CPU, and is named.
    places = {
        name: [*to_plain(usual_places(use)), "cpu"]
        for name, spec in artifact.config.signals.items()
        if model_format(str(spec.model)) == form
    }
    try:
        with Runtime(artifact, Overrides(places)) as runtime:
            start_s = time.perf_counter()
            labels = _labels(runtime, rows)
            ms = 1000 * (time.perf_counter() - start_s) / len(rows)
            refused = [
                f"{name} stayed on the CPU: {next(iter(placement.rejected.values()))}"
                for name, placement in runtime.placements.items()
                if placement.place == "cpu" and placement.rejected
            ]
    except EdgefuseError as error:
        return TestResult(use, False, str(error))
    right = np.mean(labels == truth)
    agreement = np.mean(labels == on_cpu)
    ran_there = not places or len(refused) < len(places)
    passed = ran_there and right >= _LEAST_RIGHT and agreement >= _LEAST_AGREEMENT
    detail = f"{right:.0%} right, {agreement:.0%} as on the CPU, {ms:.3g} ms a decision"
    return TestResult(use, bool(passed), "; ".join([detail, *refused]))


def _try_meters(runtime: Runtime, rows: list[Readings], rig: Rig) -> list[TestResult]:
    idle = rig.idle()
    busy = rig.measure(decision_loop(runtime, rows)).meters
    results = []
    for meter in rig.meters:
        before, during = idle[meter.name], busy[meter.name]
        if before.watts is None or during.watts is None:
            results.append(TestResult(meter.name, False, str(before.problem or during.problem)))
            continue
        least_w = before.watts if "cpu" in meter.covers else 0
        detail = f"{before.watts:.3g} W idle, {during.watts:.3g} W while the CPU decides"
        results.append(TestResult(meter.name, least_w < during.watts < _MOST_WATTS, detail))
    return results
