"""`fit`, from a config and labelled rows to an artifact."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact, FitReport
from edgefuse.backends.places import check_places
from edgefuse.config.loading import ConfigSource, load_config
from edgefuse.data import read_data
from edgefuse.errors import DataError
from edgefuse.fitting import findings
from edgefuse.fitting.early_exit import fit_early_exit, signal_costs_ms
from edgefuse.fitting.face_value import describe, uncalibrated_fuser
from edgefuse.fitting.fuse import fit_fusion
from edgefuse.fitting.history import DEFAULT_HALF_LIFE_S, with_history
from edgefuse.fitting.rules import check_rules, fit_rules, has_promise, plain_rule, task_specs
from edgefuse.fitting.sample import Sample, check_kinds, fingerprint
from edgefuse.fitting.setup import Setup, open_setup
from edgefuse.fusion.rule import DecisionPolicy
from edgefuse.fusion.spread import spread_of
from edgefuse.runtime.collect import Progress

Source = Callable[[Artifact], Sample]  # outputs that were recorded earlier, such as an audit log's
_BASELINE_VALUES = 100_000


def fit(
    config: ConfigSource,
    data: Any = None,
    *,
    recorded: Source | None = None,
    costs_ms: Mapping[str, float] | None = None,
    progress: Progress | None = None,
) -> Artifact:
    """Fit on `data`, or on what `recorded` gives for the uncalibrated artifact, or on nothing."""
    loaded, folder = load_config(config, check_places)
    dataset = None if data is None else read_data(data, loaded, labelled=True)
    with open_setup(loaded, folder) as setup:
        if dataset is not None:
            sample = Sample.of(dataset, setup.outputs_on(dataset, progress))
            check_kinds(setup.config, sample.outputs, dataset.where)
        elif recorded is not None:
            sample = _as_given(setup, recorded(_uncalibrated(setup)))
        else:
            return _uncalibrated(setup)
        return _calibrated(setup, sample, costs_ms or {}, progress or (lambda step, share: None))


def _uncalibrated(setup: Setup) -> Artifact:
    signals = {
        name: replace(spec, half_life_s=spec.half_life_s or DEFAULT_HALF_LIFE_S)
        if spec.kind == "history"
        else spec
        for name, spec in setup.config.signals.items()
    }
    config = replace(setup.config, signals=signals)
    fuser = uncalibrated_fuser(config, setup.widths(), setup.galleries)
    rules = {
        task: plain_rule(config, spec, fuser.log_prior) for task, spec in task_specs(config).items()
    }
    for rule in rules.values():
        rule.summary = "Never acts, since it is not calibrated."
    return Artifact(
        config, fuser, rules, FitReport(), setup.records, setup.references, setup.galleries
    )


def _as_given(setup: Setup, sample: Sample) -> Sample:
    """Undo the widening of one raw score to two columns, which day one does for want of rows."""
    values = list(sample.outputs.values)
    for s, spec in enumerate(setup.config.signals.values()):
        x = values[s]
        if (
            spec.kind == "scores"
            and x is not None
            and x.shape[1] == 2
            and not (np.abs(x[:, 0]) > 0).any()
        ):
            values[s] = x[:, 1:]
    return replace(sample, outputs=replace(sample.outputs, values=values))


def _calibrated(
    setup: Setup, whole: Sample, costs_ms: Mapping[str, float], progress: Progress
) -> Artifact:
    config, sample, widths = setup.config, whole.labelled(), setup.widths(whole.outputs)
    if not sample.outputs.present.any():
        raise DataError(
            f"{sample.source}: every signal is missing on every labelled row. Check that it holds "
            f"{', '.join(config.readings)}, and each signal's `range` and `missing_value`."
        )
    signals, rows = describe(config, widths, setup.galleries), sample.rows()
    if config.has_history:
        alone = fit_fusion(
            config, signals, rows, progress=lambda share: progress("fitting without history", share)
        )
        config, whole = with_history(config, whole, alone.fuser, alone.held_out)
        sample = whole.labelled()
        rows = sample.rows()
    every_row = bool(config.fusion.early_exit) or any(map(has_promise, task_specs(config).values()))
    fitted = fit_fusion(
        config,
        signals,
        rows,
        every_row=every_row,
        progress=lambda share: progress("fitting", share),
    )
    check_rules(config, fitted.fuser)
    rules, warnings = fit_rules(config, fitted.fuser, fitted.held_out, sample)
    plan = None
    if config.fusion.early_exit:
        costs = signal_costs_ms(config, setup.models, costs_ms)
        plan, fitted.chosen["early exit"] = fit_early_exit(
            config, fitted.held_out, DecisionPolicy(config, rules[""]), costs
        )
        rules, warnings = fit_rules(config, fitted.fuser, fitted.held_out, sample, plan)
    for name, spec in config.signals.items():
        if spec.kind == "history":
            fitted.chosen[name] += f", half-life {spec.half_life_s:.3g} s"

    summary = findings.summarise(
        config, fitted, findings.raw_fuser(config, widths, setup.galleries)
    )
    warnings = findings.doubts(config, rows, fitted, summary) + warnings
    name = sample.source if sample.source == "the given data" else Path(sample.source).name
    report = FitReport(
        len(rows), name, fitted.chosen, tuple(warnings), summary, fingerprint(whole.outputs, config)
    )
    artifact = Artifact(
        config, fitted.fuser, rules, report, setup.records, setup.references, setup.galleries, plan
    )
    artifact.baseline = baseline_of(artifact, whole)
    return artifact


def baseline_of(artifact: Artifact, sample: Sample) -> dict[str, np.ndarray]:
    """Return how each signal's outputs are spread in the sample, for the drift monitor."""
    most = max(1000, _BASELINE_VALUES // artifact.fuser.n_classes)
    some = sample.outputs.take(slice(None, None, -(-sample.outputs.n_rows // most)))
    return {
        name: spread_of(some.values[s], some.present[:, s])
        for s, (name, spec) in enumerate(artifact.config.signals.items())
        if spec.kind != "history"
    }
