"""Runs the example on every place and meter of this board, for a file that can be shared."""

from __future__ import annotations

import json
import re
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.container import write_by_rename
from edgefuse.artifact.source import model_format, runtime_available
from edgefuse.config.loading import load_config
from edgefuse.config.schema import to_plain
from edgefuse.errors import EdgefuseError
from edgefuse.fitting.pipeline import fit
from edgefuse.profiling.doctor import EXAMPLE, Diagnosis, answer, in_children, usual_places
from edgefuse.profiling.meters import find_meters
from edgefuse.profiling.sysfs import ROOT
from edgefuse.profiling.timing import Stopwatch
from edgefuse.runtime import Runtime
from edgefuse.runtime.models import Overrides

_ROWS, _FEWEST, _LONGEST_S = 200, 40, 10
# On a sound CPU the example is right on 91% of rows, and on 86% with either runtime alone.
_LEAST_RIGHT, _LEAST_AGREEMENT = 0.75, 0.95
_MOST_WATTS = 2000
_FOLDERS = re.compile(r"(?<![\w.:/])(?:[A-Za-z]:\\|~?/)(?:[^/\\:;'\"\n]+[/\\])+")


@dataclass
class Trial:
    """The example, decided in one place or watched by one meter."""

    name: str
    passed: bool
    detail: str


@dataclass
class SelfTest:
    diagnosis: Diagnosis
    places: list[Trial]
    meters: list[Trial]

    @property
    def passed(self) -> bool:
        own = [check.works for check in self.diagnosis.devices if check.model]
        return all(trial.passed for trial in self.places + self.meters) and all(own)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, without folders' names, or the names and files of a user's models."""
        data = {"passed": self.passed, **asdict(self)}
        numbers: dict[str, int] = {}
        for check in data["diagnosis"]["devices"]:
            if name := check["model"]:
                check["model"] = f"model {numbers.setdefault(name, len(numbers) + 1)}"
                check["detail"] = re.sub(
                    r"'[^']*'|\S+\.(onnx|tflite|lite|hef)\b",
                    "(name)",
                    _FOLDERS.sub("", check["detail"]),
                )
        return _without_folders(data)

    def save(self, path: str) -> None:
        write_by_rename(Path(path), (json.dumps(self.to_dict(), indent=2) + "\n").encode())


def self_test(diagnosis: Diagnosis, shunt_ohms: float | None = None, root: Path = ROOT) -> SelfTest:
    """Fit the example here, and decide with it wherever `diagnosis` found a model to run."""
    config = load_config(EXAMPLE / "fusion.yaml")[0]
    config.signals = {n: s for n, s in config.signals.items() if runtime_available(s.model or "")}
    if not config.signals:
        return SelfTest(diagnosis, [Trial("cpu", False, "no inference library is installed")], [])
    for spec in config.signals.values():
        spec.model = str(EXAMPLE / (spec.model or ""))
    with np.load(EXAMPLE / "fit.npz") as data:
        artifact = fit(config, {key: data[key][::3] for key in (*config.readings, "label")})
    found = [(d.place, d.format) for d in diagnosis.devices if d.works and not d.model]
    found = [("cpu", ""), *(pair for pair in found if pair[0] != "cpu")]
    with tempfile.TemporaryDirectory(prefix="edgefuse-") as folder:
        path = str(artifact.save(Path(folder, "example.efz")))
        answers = in_children(__name__, [(path, *pair) for pair in found])
    places = [
        Trial(**got) if isinstance(got, dict) else Trial(use, False, got)
        for (use, _), got in zip(found, answers, strict=True)
    ]
    return SelfTest(diagnosis, places, _try_meters(artifact, shunt_ohms, root))


def _example_rows(artifact: Artifact) -> tuple[list[dict[str, Any]], np.ndarray]:
    with np.load(EXAMPLE / "test.npz") as data:
        some = np.random.default_rng(0).permutation(len(data["label"]))[:_ROWS]
        columns = {name: data[name][some] for name in artifact.config.readings}
        labels = data["label"][some]
    return [{name: x[i] for name, x in columns.items()} for i in range(len(labels))], labels


def _try_place(path: str, use: str, form: str) -> Trial:
    artifact = Artifact.read(path)
    rows, labels = _example_rows(artifact)
    moved = [n for n, s in artifact.config.signals.items() if model_format(s.model or "") == form]
    # A model that the place refuses goes to the CPU, and is named.
    places = {name: [*to_plain(usual_places(use)), "cpu"] for name in moved}

    try:
        with Runtime(artifact, Overrides(places)) as runtime:
            start_s, answers = time.perf_counter(), []
            for row in rows:
                answers.append(runtime.decide(row).probabilities.argmax())
                if (seconds := time.perf_counter() - start_s) > _LONGEST_S and answers[_FEWEST:]:
                    break
            left = [
                f"{name} stayed on the CPU: {next(iter(placement.rejected.values()))}"
                for name, placement in runtime.placements.items()
                if placement.place == "cpu" and placement.rejected
            ]
        decided, labels = np.array(answers), labels[: len(answers)]
        with Runtime(artifact, Overrides()) as cpu:
            expected = [cpu.decide(row).probabilities.argmax() for row in rows[: len(answers)]]
    except EdgefuseError as error:
        return Trial(use, False, str(error))
    agreement, ms = np.mean(decided == expected), 1000 * seconds / len(answers)
    if labels.dtype.kind not in "iu":
        decided = np.array(artifact.config.classes)[decided]
    right = np.mean(decided == labels)
    same = f", {agreement:.0%} as on the CPU" if moved else ""
    ran_there = not moved or len(left) < len(moved)
    passed = ran_there and right >= _LEAST_RIGHT and agreement >= _LEAST_AGREEMENT
    return Trial(
        use, bool(passed), "; ".join([f"{right:.0%} right{same}, {ms:.3g} ms a decision", *left])
    )


def _try_meters(artifact: Artifact, shunt_ohms: float | None, root: Path) -> list[Trial]:
    meters = find_meters(root, shunt_ohms)[0]
    if not meters:
        return []
    stopwatch = Stopwatch(meters, root, 1, None)
    with Runtime(artifact, Overrides()) as runtime:
        idle = stopwatch.idle().power
        busy = stopwatch.time(runtime.decide, _example_rows(artifact)[0]).window.power
    trials = []
    for meter in meters:
        before, during = idle[meter.name], busy[meter.name]
        if before.watts is None or during.watts is None:
            trials.append(Trial(meter.name, False, before.problem or during.problem or ""))
            continue
        must_rise = "cpu" in meter.covers
        passed = 0 < during.watts < _MOST_WATTS and (during.watts > before.watts or not must_rise)
        detail = f"{before.watts:.3g} W idle, {during.watts:.3g} W while the CPU decides"
        trials.append(Trial(meter.name, passed, detail))
    return trials


def _without_folders(data: Any) -> Any:
    """A folder's name may hold a user's, and libraries quote paths in their errors."""
    if isinstance(data, dict):
        return {key: _without_folders(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_folders(value) for value in data]
    return _FOLDERS.sub("", data) if isinstance(data, str) else data


if __name__ == "__main__":
    for request in json.load(sys.stdin):
        answer(_try_place(*request))
