"""`fit`, from a config and labelled rows to an artifact."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact, FitReport
from edgefuse.config.loading import ConfigSource, load_config
from edgefuse.config.spec import Config
from edgefuse.data import Dataset
from edgefuse.errors import DataError
from edgefuse.fitting import findings, refit
from edgefuse.fitting.baking import read_to_fit
from edgefuse.fitting.baseline import (
    fingerprint,
    output_spreads,
    outranked_shares,
    overlooked_shares,
)
from edgefuse.fitting.correction import refitted_corrections
from edgefuse.fitting.early_exit import fit_early_exit
from edgefuse.fitting.estimator.fuse import FusionFit, fit_fusion
from edgefuse.fitting.estimator.history import DEFAULT_HALF_LIFE_S, with_history
from edgefuse.fitting.face_value import describe, raw_fuser, uncalibrated_fuser
from edgefuse.fitting.health import fit_health
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.identity.strangers import with_strangers
from edgefuse.fitting.joining import Recorded, as_in_the_field, joined
from edgefuse.fitting.model_costs import RunCosts
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.build import (
    check_rules,
    fit_rules,
    has_one_class,
    plain_rule,
    task_specs,
)
from edgefuse.fitting.setup import Setup, open_setup
from edgefuse.fusion.policy import Policy
from edgefuse.models.places import check_places
from edgefuse.runtime import Progress


def fit(
    config: ConfigSource,
    *data: Any,
    logs: Sequence[Recorded] = (),
    features: Mapping[str, tuple[str, ...]] = {},
    old: Artifact | None = None,
    cache_dir: Path | None = None,
    costs_ms: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> Artifact:
    """Fit on files and logs, or on nothing, keeping what still applies from an `old` artifact."""
    loaded, folder = load_config(config, check_places)
    # Reading the data adds to the config's names of features.
    kept = refit.kept_features(loaded, folder, old) if old else {}
    loaded = replace(loaded, features=kept | loaded.features)
    read_as = refit.with_enrolled(loaded, old) if old else loaded

    def read(known: Config) -> list[Dataset]:
        wider = refit.with_enrolled(known, old) if old else known
        return [refit.read_file(one, known, wider) for one in data]

    datasets = read_to_fit(read, loaded, folder)
    for name in features.keys() & set(loaded.readings):  # a log has no readings to show them
        loaded.features.setdefault(name, features[name])
    columns = {name: x for dataset in reversed(datasets) for name, x in dataset.columns.items()}
    with open_setup(loaded, folder, columns, old) as setup:
        notes: list[str] = []
        if old is not None:
            carried = refit.carried_people(replace(uncalibrated(setup), config=setup.config), old)
            setup.config, setup.galleries, notes = carried
        files = (setup.rows_of(dataset, progress, cache_dir) for dataset in datasets)
        parts = [refit.relabelled(rows, read_as, setup.config) for rows in files]
        parts += [_as_given(setup, log(uncalibrated(setup), setup.survey.found)) for log in logs]
        if parts:
            rows = joined(setup.config, parts)
            artifact, held = calibrate(setup, rows, costs_ms, progress)
        else:
            artifact = uncalibrated(setup)
            held = None
    if old is not None:
        artifact, more = refitted_corrections(refit.with_input_ranges(artifact, old), old, held)
        notes += more
    warnings = (*findings.not_enrolled(artifact), *notes, *setup.notes, *artifact.report.warnings)
    report = replace(artifact.report, warnings=warnings, refit_of=old.id if old else None)
    return replace(artifact, report=report)


def uncalibrated(setup: Setup) -> Artifact:
    """Return the artifact that needs no rows. It takes outputs at face value, and never acts."""
    signals = {
        name: replace(spec, half_life_s=spec.half_life_s or DEFAULT_HALF_LIFE_S)
        if spec.traits.is_memory
        else spec
        for name, spec in setup.config.signals.items()
    }
    config = replace(setup.config, signals=signals)
    fuser = uncalibrated_fuser(config, setup.widths(), setup.galleries)
    rules = {
        task: plain_rule(config, spec, fuser.prior) for task, spec in task_specs(config).items()
    }
    for rule in rules.values():
        rule.summary = "Never acts, since it is not calibrated."
    return Artifact(
        config, fuser, rules, FitReport(), setup.records, setup.references, setup.galleries
    )


def _as_given(setup: Setup, rows: Rows) -> Rows:
    """Return one raw score as one column again. An uncalibrated artifact logs it as two."""
    values = list(rows.outputs.values)
    for s, spec in enumerate(setup.config.signals.values()):
        x = values[s]
        is_score = spec.traits.per_class and not (spec.traits.holds_prior or rows.multi_label)
        if is_score and x is not None and x.shape[1] == 2 and not (np.abs(x[:, 0]) > 0).any():
            values[s] = x[:, 1:]
    return replace(rows, outputs=replace(rows.outputs, values=values))


def calibrate(
    setup: Setup,
    whole: Rows,
    costs_ms: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> tuple[Artifact, HeldOut]:
    """Return the artifact, and each labelled row with the fuser that went without it."""
    progress = progress or (lambda step, share: None)
    config = setup.config
    rows = whole.labelled()
    if not rows.outputs.present.any():
        raise DataError(
            f"{rows.source}: every signal is missing on every labelled row. Check that it holds "
            f"{', '.join(config.readings)}, and each signal's `range` and `missing_value`. "
            + " ".join(whole.notes)
        )
    signals = describe(config, setup.widths(whole.outputs), setup.galleries)
    if config.has_history:
        alone = fit_fusion(config, signals, rows, partial(progress, "fitting without history"))
        config, whole = with_history(config, whole, alone.fuser, alone.held_out)
        # History always repeats itself, which says nothing about whether the rows do.
        rows = replace(rows, outputs=whole.outputs.take(whole.has_label))
    every = with_strangers(config, setup.galleries, rows, 1 / len(config.classes))
    field, every = as_in_the_field(config, every)
    fitted = fit_fusion(field, signals, every, partial(progress, "fitting"))
    if not has_one_class(config, every):
        check_rules(config, fitted.fuser)
    rules, warnings = fit_rules(field, fitted.fuser, fitted.held_out)
    plan = None
    if config.fusion.early_exit:
        costs = RunCosts.of(config, setup.models, costs_ms or {})
        plan, fitted.chosen["early exit"] = fit_early_exit(
            config,
            fitted.held_out.take(fitted.held_out.rows.is_current),
            fitted.fuser,
            Policy(config, fitted.fuser, rules[""]),
            costs,
        )
        rules, warnings = fit_rules(field, fitted.fuser, fitted.held_out, plan)
    report = _report(replace(setup, config=config), whole, rows, fitted, warnings)
    inputs = setup.survey.ranges(config, plan)
    policy = Policy(config, fitted.fuser, rules[""])
    health = fit_health(policy, whole.outputs, whole.labels, inputs)
    health.is_from_files = whole.from_log is None
    artifact = Artifact(
        config,
        fitted.fuser,
        rules,
        report,
        setup.records,
        setup.references,
        setup.galleries,
        plan,
        baseline=output_spreads(field, fitted.fuser, whole.take(whole.is_current)),
        overlooked=overlooked_shares(config, fitted.fuser, rows),
        outranked=outranked_shares(config, fitted.fuser, rows),
        health=health,
    )
    return artifact, fitted.held_out.take(fitted.held_out.rows.is_real)


def _report(
    setup: Setup, whole: Rows, rows: Rows, fitted: FusionFit, warnings: list[str]
) -> FitReport:
    """`rows` are those of `whole` that have labels."""
    config = setup.config
    chosen = dict(fitted.chosen)
    for name, spec in config.signals.items():
        if spec.traits.is_memory:
            chosen[name] += f", half-life {spec.half_life_s:.3g} s"
    raw = raw_fuser(config, setup.widths(whole.outputs), setup.galleries)
    summary = findings.summarise(config, fitted, raw)
    return FitReport(
        len(rows),
        ", ".join(Path(source).name for source in rows.source.split(", ")),
        chosen,
        (*whole.notes, *findings.warnings_about(config, rows, fitted, raw, summary), *warnings),
        summary,
        fingerprint(whole.outputs, config),
        dict(zip(config.signals, rows.outputs.present.sum(axis=0).tolist(), strict=True)),
    )
