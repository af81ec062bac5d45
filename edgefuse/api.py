"""The functions that users call. Each imports what it needs, so deciding loads numpy alone."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from edgefuse.errors import DataError, FitWarning, LogError, import_extra

if TYPE_CHECKING:
    from edgefuse.artifact import Artifact, ArtifactSource
    from edgefuse.config.loading import ConfigSource
    from edgefuse.exporting.write import Export
    from edgefuse.field.log import AuditLog
    from edgefuse.fitting.correction import Recalibration
    from edgefuse.fitting.rows import Rows
    from edgefuse.profiling.result import Profile
    from edgefuse.report.comparison import ComparisonReport
    from edgefuse.report.evaluation import EvaluationReport
    from edgefuse.report.monitoring import MonitoringReport
    from edgefuse.report.profile import ProfileReport
    from edgefuse.report.tuning import TuningReport
    from edgefuse.runtime import Progress, Runtime

FilePath = str | os.PathLike[str]


def fit(
    config: ConfigSource,
    data: Any = None,
    *more: Any,
    from_: ArtifactSource | None = None,
    cache_dir: FilePath | None = None,
    profile: Profile | FilePath | None = None,
    progress: Progress | None = None,
) -> Artifact:
    """Calibrate and fuse the signals of a config, on labelled rows that no model was trained on.

    Parameters
    ----------
    config : a YAML file, or a dict of the same form
    data, more : any number of .npz, CSV or JSON Lines files, folders, dicts of arrays, data frames
        and audit logs. With none the artifact is uncalibrated, and never acts.
    from_ : an earlier artifact, whose enrolled people are kept and whose corrections are refitted
    cache_dir : where models' outputs may be kept, so that a refit runs only the new model
    profile : from the target board, so that early exit uses its costs and not this machine's
    progress : called with what is being done, and the share of it that is
    """
    from pathlib import Path

    from edgefuse.artifact import Artifact
    from edgefuse.field.log.labelled import logged_features
    from edgefuse.fitting import pipeline

    files, logs = _sources(data, more, complete=True)
    old = None if from_ is None else Artifact.read(from_)
    artifact = pipeline.fit(
        config,
        *files,
        logs=logs,
        old=old,
        features={name: x for log in logs for name, x in logged_features(log.args[0]).items()},
        cache_dir=None if cache_dir is None else Path(cache_dir),
        costs_ms={name: ms for name, (ms, _, _) in _measured(profile).items()},
        progress=progress,
    )
    artifact.based_on.update(old.based_on if old else {})
    _warn(artifact.report.warnings)
    return artifact


def load(
    artifact: ArtifactSource,
    *,
    site: str = "",
    task: str = "",
    log: FilePath | AuditLog | None = None,
    place: Any = None,
    threads: int | Mapping[str, int] | None = None,
    libraries: Mapping[str, str] | None = None,
    cache_dir: FilePath | None = None,
    parallel: bool | None = None,
    early_exit: bool = True,
    watch: bool = True,
    models: bool = True,
    seed: int | None = None,
) -> Runtime:
    """Open an artifact and its models, ready to decide.

    Parameters
    ----------
    site, task : choose a correction and a rule; unknown ones get the general calibration
    log : an audit log to record every decision in; it is created if need be
    place, threads : override the back end and threads, for every model or as {signal: ...}
    libraries : {back end: path of its delegate or plugin}
    cache_dir : where compiled engines may be kept
    parallel : whether models run side by side; by default, those that take over 0.5 ms do
    early_exit : False runs every signal, even if the artifact has a plan
    models : False opens no model, and needs none of their files. Give `SIGNAL.output` readings
    watch : False turns off fault detection over time; each reading is still checked
    seed : makes the choice of spot checks repeatable
    """
    from edgefuse.artifact import Artifact
    from edgefuse.runtime import Runtime
    from edgefuse.runtime.models import Overrides

    if isinstance(log, str | os.PathLike):
        from edgefuse.field.log import AuditLog

        log = AuditLog(log)
    elif log is not None and not hasattr(log, "attach"):
        raise LogError(f"log: got {log!r}; expected the path of a file to keep it in.")
    overrides = Overrides(place, threads, libraries or {}, cache_dir)
    return Runtime(
        Artifact.read(artifact),
        overrides,
        site=site,
        task=task,
        log=log,
        parallel=parallel,
        early_exit=early_exit,
        watch=watch,
        models=models,
        seed=seed,
    )


def evaluate(
    artifact: ArtifactSource,
    data: Any,
    *,
    bins: int = 15,
    equal_mass: bool = False,
    positive: str | Sequence[str] | None = None,
    profile: Profile | FilePath | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> EvaluationReport:
    """Score an artifact on labelled rows: calibration, each signal's lift, and baselines.

    `positive` names the classes to be found, such as the defects; by default, those that the rule
    protects or that are rare. `profile` gives the lift table measured costs; without one, models
    are timed here. `options` are those of `load`.
    """
    from edgefuse.evaluation.evaluate import evaluate_runtime
    from edgefuse.report.evaluation import EvaluationReport

    with load(artifact, **options) as runtime:
        found = evaluate_runtime(
            runtime, data, bins, equal_mass, positive, _measured(profile), progress or _quiet
        )
    return EvaluationReport(**vars(found))


def compare(
    old: ArtifactSource,
    new: ArtifactSource,
    data: Any,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> ComparisonReport:
    """Decide with two artifacts on the same labelled rows. `.worse` says if `new` clearly is.

    `options` are those of `load`.
    """
    from edgefuse.evaluation.compare import compare_runtimes
    from edgefuse.report.comparison import ComparisonReport

    with load(old, **options) as before, load(new, **options) as after:
        return ComparisonReport(**vars(compare_runtimes(before, after, data, progress)))


def profile(
    artifact: ArtifactSource,
    data: Any = None,
    *,
    seconds: float | None = None,
    watts_per_core: float | None = None,
    shunt_ohms: float | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ProfileReport:
    """Measure latency, memory and energy for each signal, the fusion and the whole decision.

    Parameters
    ----------
    data : readings to run on; without it they are synthetic
    seconds : the time to spend in the timed loops, all together
    watts_per_core : gives an energy estimate where there is no meter
    shunt_ohms : of an INA219 or INA226, if the kernel was not told
    options : those of `load`
    """
    from edgefuse.profiling.rig import Rig
    from edgefuse.profiling.run import profile_runtime
    from edgefuse.report.profile import ProfileReport

    with load(artifact, **options) as runtime:
        name = os.path.basename(artifact) if isinstance(artifact, str | os.PathLike) else "artifact"
        rig = Rig(seconds, watts_per_core, shunt_ohms)
        return ProfileReport(**vars(profile_runtime(runtime, name, data, rig, progress or _quiet)))


def tune(
    config: ConfigSource,
    data: Any,
    *,
    max_ms: float | None = None,
    max_mj: float | None = None,
    max_worse: float | None = None,
    max_changed: float | None = None,
    seconds: float | None = None,
    watts_per_core: float | None = None,
    shunt_ohms: float | None = None,
    libraries: Mapping[str, str] | None = None,
    cache_dir: FilePath | None = None,
    progress: Progress | None = None,
) -> TuningReport:
    """Find the model sizes, int8, signals, back ends and early exit that suit this board best.

    Parameters
    ----------
    data : labelled rows, as for `fit`; with `max_changed`, any rows, or a video
    max_ms, max_mj : limits on a decision's 95th-percentile latency and mean energy
    max_worse : take the cheapest config whose loss is within this share of the best
    max_changed : take the cheapest that changes at most this share of the answers
    seconds : the length of each timed loop. The rest are as for `profile` and `load`
    """
    from edgefuse.profiling.rig import Rig
    from edgefuse.report.tuning import TuningReport
    from edgefuse.runtime.models import Overrides
    from edgefuse.tuning import tune as tuning
    from edgefuse.tuning.result import Budget, Tolerance

    rig = Rig(seconds, watts_per_core, shunt_ohms)
    overrides = Overrides(libraries=libraries or {}, cache_dir=cache_dir)
    budget = Budget(max_ms, max_mj)
    tolerance = Tolerance(max_worse, max_changed)
    found = tuning.tune(config, data, budget, rig, overrides, progress or _quiet, tolerance)
    return TuningReport(**vars(found))


def enroll(
    artifact: ArtifactSource,
    name: str,
    data: Any = None,
    *,
    remove: bool = False,
    force: bool = False,
) -> Artifact:
    """Return an artifact with the identity `name` added from a few examples, or removed.

    `data` holds the readings of the embedding signals, as for `fit` but without labels. Examples
    that seem to be of someone else are refused, unless `force`.
    """
    from edgefuse.artifact import Artifact
    from edgefuse.fitting.identity import enroll as enrolment

    if remove == (data is not None):
        raise DataError("give examples to enrol, or ask to remove; one of the two.")
    read = Artifact.read(artifact)
    if remove:
        return enrolment.remove(read, str(name))
    return enrolment.enroll(read, str(name), data, force)


def export(artifact: ArtifactSource, path: FilePath, *, site: str = "", task: str = "") -> Export:
    """Write calibration, fusion and rule as one ONNX graph, for a phone or any other language.

    Its names and a few examples go beside it. The result's `notes` say what it leaves out.
    """
    import_extra("onnx", "export")
    from pathlib import Path

    from edgefuse.artifact import Artifact
    from edgefuse.exporting.write import export_graph

    return export_graph(Artifact.read(artifact), Path(path), site or "", task or "")


def feedback(
    log: FilePath,
    id: int | None = None,
    outcome: str = "",
    label: str | None = None,
    *,
    ref: str | None = None,
) -> None:
    """Record what came of a logged decision: confirmed, corrected, stopped or unchallenged.

    The decision is named by its `id`, or else by its `ref`.
    """
    from edgefuse.field.log.feedback import Outcome, record_outcomes

    record_outcomes(log, [Outcome(id, outcome, label, ref=ref)])


def monitor(*logs: FilePath, band: int = 10) -> MonitoringReport:
    """Compare claimed with observed accuracy in audit logs, in bands of `band` points."""
    from edgefuse.field.monitor.examine import monitor_logs
    from edgefuse.report.monitoring import MonitoringReport

    found = monitor_logs([one for log in logs for one in _as_list(log)], band)
    return MonitoringReport(**vars(found))


def recalibrate(
    artifact: ArtifactSource,
    data: Any,
    *more: Any,
    site: str = "",
    task: str = "",
    progress: Progress | None = None,
) -> Recalibration:
    """Fit a correction for each site and task, from any number of audit logs and labelled files.

    `site` and `task` stand in for rows that name none.
    """
    from edgefuse.artifact import Artifact
    from edgefuse.data import read_data
    from edgefuse.fitting import correction
    from edgefuse.fitting.joining import joined
    from edgefuse.fitting.rows import Rows

    read = Artifact.read(artifact)
    files, logs = _sources(data, more, complete=False)
    parts = [log(read, {}) for log in logs]
    if datasets := [read_data(one, read.config, labelled=True) for one in files]:
        with load(read, place="cpu") as runtime:
            parts += [Rows.of(one, runtime.outputs_on(one, progress)) for one in datasets]
    rows = joined(read.config, parts)
    result = correction.recalibrate(read, rows, site, read.config.task_named(task))
    _warn(result.warnings)
    return result


def _sources(
    data: Any, more: Sequence[Any], complete: bool
) -> tuple[list[Any], list[partial[Rows]]]:
    """Return the files and tables among the data, and a reader for each log."""
    from edgefuse.field.log.database import is_log
    from edgefuse.field.log.labelled import read_sample

    given = [one for some in (data, *more) if some is not None for one in _as_list(some)]
    paths = [os.path.realpath(one) for one in given if isinstance(one, str | os.PathLike)]
    for path in paths:
        if paths.count(path) > 1:
            raise DataError(f"{path} is given twice, so its rows would count twice. Give it once.")
    files = []
    logs = []
    for one in given:
        if isinstance(one, str | os.PathLike) and is_log(one):
            logs.append(partial(read_sample, one, complete=complete, strict=len(given) == 1))
        else:
            files.append(one)
    return files, logs


def _quiet(step: str, share: float) -> None:
    """Show no progress."""


def _warn(lines: Sequence[str]) -> None:
    for line in lines:
        warnings.warn(line, FitWarning, stacklevel=3)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | Iterator) else [given]


def _measured(source: Profile | FilePath | None) -> dict[str, tuple[float, Any, Any]]:
    """Return each signal's milliseconds, megabytes and millijoules in a profile."""
    if source is None:
        return {}
    from edgefuse.profiling.result import Profile

    costs = (source if isinstance(source, Profile) else Profile.read(source)).signals
    runs = {name: costs.get(cost.shares or name, cost) for name, cost in costs.items()}
    return {name: (c.latency_ms.p50, c.memory_mb, c.energy_mj) for name, c in runs.items()}
