"""Running an artifact on labelled rows, and gathering every score."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.data import read_data
from edgefuse.errors import DataError
from edgefuse.evaluation.lift import lift_table, restatements
from edgefuse.evaluation.result import (
    Actions,
    Evaluation,
    Lift,
    Part,
    Scores,
    SignalScores,
    Standing,
)
from edgefuse.evaluation.rivals import RIVALS
from edgefuse.evaluation.scores import Resampler, RowScores, class_scores, score
from edgefuse.fitting.early_exit import time_ms
from edgefuse.fitting.findings import has_face_value, raw_fuser
from edgefuse.fitting.fingerprint import share_fitted_on
from edgefuse.fitting.rows import random_sample, worst_group
from edgefuse.fusion.outputs import Outputs, any_in_row
from edgefuse.fusion.softmax import softmax
from edgefuse.runtime import Batch, Runtime
from edgefuse.runtime.block import Circumstances, Progress
from edgefuse.runtime.scope import Scopes

Measured = Mapping[str, tuple[float, float | None, float | None]]  # by signal: ms, MB and mJ
_SAMPLE_VALUES = 4_000_000  # the head-to-head table takes a sample of more rows than this allows


def evaluate_runtime(
    runtime: Runtime,
    source: Any,
    bins: int,
    equal_mass: bool,
    measured: Measured,
    progress: Progress | None,
) -> Evaluation:
    """Score the runtime's artifact. Unlabelled rows feed the history, but are not scored."""
    artifact, config = runtime.artifact, runtime.artifact.config
    metrics.bin_rows(np.zeros(1), bins, False)
    data = read_data(source, config, labelled=True)
    if data.labels is None or not (data.labels >= 0).any():
        raise DataError(f"{data.source} has no labelled row. Give each row's true class.")
    trial = _Trial(
        runtime,
        runtime.outputs_on(data, progress),
        Circumstances.of(data, runtime.site, runtime.task),
        data.labels,
    )
    report = progress or (lambda step, share: None)
    groups = None if data.group is None else data.group[trial.rows]
    resampler = Resampler(len(trial.truth), groups)

    def scored(marks: RowScores | None, rows: np.ndarray | None = None) -> Scores | None:
        if marks is None:
            return None
        if rows is None:
            return score(marks, resampler, bins, equal_mass)
        some = RowScores(*(column[rows] for column in vars(marks).values()))
        return score(
            some, Resampler(len(rows), None if groups is None else groups[rows]), bins, equal_mass
        )

    batch = trial.decided(trial.outputs, trial.circumstances, early_exit=True)
    fused, alone = trial.marks(batch.probabilities), {}
    for s, name in enumerate(config.signals):
        alone[name] = (trial.raw(s), trial.calibrated(s))
        report("scoring", 0.4 * (s + 1) / len(config.signals))

    def part(rows: np.ndarray | None) -> Part:
        overall = scored(fused, rows)
        assert overall is not None
        return Part(
            overall,
            {n: SignalScores(*(scored(m, rows) for m in pair)) for n, pair in alone.items()},
        )

    whole = part(None)
    lift = _lift(trial, runtime, resampler, whole, measured)
    report("scoring", 0.8)
    acted, labels = batch.actions[trial.rows] == "act", batch.label_indexes[trial.rows]
    by_class = class_scores(batch.probabilities[trial.rows], trial.truth, labels, acted, bins)
    result = Evaluation(
        calibrated=artifact.calibrated,
        fitted_on_these_rows=share_fitted_on(artifact.report.fingerprint, trial.outputs, config)
        >= 0.25,
        data=Path(data.source).name,
        n_groups=resampler.n_groups,
        artifact_id=artifact.id,
        fitted_on=f"{artifact.report.n_rows} rows of {artifact.report.data}"
        if artifact.calibrated
        else "no rows",
        models={
            key: record.sha256[Path(record.path).name] for key, record in artifact.models.items()
        },
        fused=whole.fused,
        uncalibrated=scored(trial.raw(None)),
        signals=whole.signals,
        classes=dict(zip(config.classes, by_class, strict=True)),
        actions=_actions(runtime, batch, trial, resampler, groups),
        lift=lift,
        rivals=_head_to_head(trial, bins),
        sites=_parts(data.site, trial.rows, part),
        tasks=_parts(data.task, trial.rows, part),
    )
    report("scoring", 1.0)
    return result


class _Trial:
    """The rows' outputs, and ways of deciding on them again with signals hidden."""

    def __init__(
        self, runtime: Runtime, outputs: Outputs, circumstances: Circumstances, labels: np.ndarray
    ) -> None:
        self.artifact, self.outputs, self.circumstances = runtime.artifact, outputs, circumstances
        self.rows = slice(None) if (labels >= 0).all() else np.flatnonzero(labels >= 0)
        self.truth, self._scopes, self._early_exit = (
            labels[self.rows],
            Scopes(runtime.artifact),
            runtime.exits_early,
        )
        self._timeless, self._watches = replace(circumstances, time=None), runtime.watches
        self._kinds = [spec.kind for spec in self.artifact.config.signals.values()]
        self.recalled = (
            self.decided(outputs, circumstances).outputs
            if self.artifact.config.has_history
            else outputs
        )
        config = self.artifact.config
        self._raw = raw_fuser(
            config, [m.width for m in self.artifact.fuser.maps], self.artifact.galleries
        )

    def decided(
        self, outputs: Outputs, circumstances: Circumstances, early_exit: bool = False
    ) -> Batch:
        return Batch(
            self._scopes,
            outputs,
            circumstances,
            early_exit=early_exit and self._early_exit,
            watch=self._watches,
        )

    def marks(self, probabilities: np.ndarray, given: np.ndarray | None = None) -> RowScores:
        return RowScores.of(
            probabilities[self.rows], self.truth, None if given is None else given[self.rows]
        )

    def without(self, hidden: frozenset[int]) -> RowScores:
        keep = np.array([s not in hidden for s in range(len(self._kinds))])
        forgets = any(self._kinds[s] == "history" for s in hidden)
        return self.marks(
            self.decided(
                self.outputs.only(keep), self._timeless if forgets else self.circumstances
            ).probabilities
        )

    def calibrated(self, signal: int) -> RowScores:
        batch = self.decided(self._only(signal), self._timeless)
        return self.marks(batch.probabilities, batch.used[:, signal])

    def raw(self, signal: int | None) -> RowScores | None:
        """One signal at face value, or with None all of them."""
        if (
            self._kinds[signal] in ("category", "history")
            if signal is not None
            else not has_face_value(self.artifact.config, self._raw)[-1]
        ):
            return None
        outputs = self.outputs if signal is None else self._only(signal)
        scores, used = self._raw.scores(
            replace(outputs, quality=None if outputs.quality is None else np.sign(outputs.quality))
        )
        return self.marks(softmax(scores), any_in_row(used))

    def _only(self, signal: int) -> Outputs:
        return self.recalled.only(np.arange(len(self._kinds)) == signal)

    def sampled(self) -> tuple[Outputs, Circumstances, np.ndarray]:
        """Return the labelled rows, or a sample of them, with history already recalled."""
        most = max(2000, _SAMPLE_VALUES // (len(self._kinds) * self.artifact.fuser.n_classes))
        picked = np.flatnonzero(random_sample(len(self.truth), most, seed=0))
        rows = np.arange(self.outputs.n_rows)[self.rows][picked]
        site, task = (
            x if isinstance(x, str) else x[rows] for x in (self._timeless.site, self._timeless.task)
        )
        return self.recalled.take(rows), Circumstances(site, task), self.truth[picked]


def _parts(
    names: np.ndarray | None, rows: np.ndarray | slice, part: Callable[[np.ndarray], Part]
) -> dict[str, Part]:
    if names is None:
        return {}
    distinct, index, counts = np.unique(names[rows], return_inverse=True, return_counts=True)
    by_name = np.split(np.argsort(index, kind="stable"), np.cumsum(counts)[:-1])
    return {
        name or "default": part(own) for name, own in zip(distinct.tolist(), by_name, strict=True)
    }


def _lift(
    trial: _Trial, runtime: Runtime, resampler: Resampler, whole: Part, measured: Measured
) -> dict[str, Lift]:
    config, models = (
        trial.artifact.config,
        {signal.name: signal.model for signal in runtime.signals},
    )
    costs_ms = [
        measured[name][0]
        if name in measured
        else time_ms(model)
        if (model := models.get(name)) and spec.cost.ms is None
        else spec.cost.ms
        for name, spec in config.signals.items()
    ]
    table = dict(
        zip(config.signals, lift_table(config, trial.without, resampler, costs_ms), strict=True)
    )
    outputs, _, truth = trial.sampled()
    evidence, quality = trial.artifact.fuser.alone(outputs)
    for (name, lift), ms, like in zip(
        table.items(), costs_ms, restatements(evidence, quality > 0, truth), strict=True
    ):
        alone, cost = whole.signals[name].calibrated, config.signals[name].cost
        lift.accuracy_alone = None if alone is None else alone.accuracy
        lift.ms, lift.permission, lift.personal_data = ms, cost.permission, cost.personal_data
        if like is not None:
            lift.restates, lift.correlation = list(table)[like[0]], like[1]
        if name in measured:
            lift.memory_mb, lift.energy_mj = measured[name][1:]
    return table


def _head_to_head(trial: _Trial, bins: int) -> dict[str, dict[str, Standing]]:
    """Set edgefuse beside the usual rules, which are given the same calibrated signals."""
    outputs, circumstances, truth = trial.sampled()
    fuser, n_signals = trial.artifact.fuser, len(outputs.values)
    batches = [
        trial.decided(outputs.only(np.arange(n_signals) == s), circumstances)
        for s in range(n_signals)
    ]
    alone, prior = np.array([batch.probabilities for batch in batches]), np.exp(fuser.log_prior)
    trust = outputs.trust(np.any([batch.used for batch in batches], axis=0)) * fuser.quality
    draws = np.random.default_rng(1).random(trust.shape) + (trust == 0)
    survives = draws <= np.maximum(draws.min(axis=1, keepdims=True), 0.5)

    def standing(probabilities: np.ndarray) -> Standing:
        probabilities = np.clip(probabilities, 0, 1)
        return Standing(
            metrics.accuracy(probabilities, truth),
            metrics.log_loss(probabilities, truth),
            metrics.ece(probabilities, truth, bins=bins),
        )

    best = int(np.argmin([standing(probabilities).log_loss for probabilities in alone]))
    tables = {}
    for name, keep in (("recorded", trust > 0), ("dropped", survives & (trust > 0))):
        table = {"best single signal": standing(np.where(keep[:, best, None], alone[best], prior))}
        table |= {
            rival: standing(fuse(alone, trust * keep, prior)) for rival, fuse in RIVALS.items()
        }
        tables[name] = table | {
            "edgefuse": standing(trial.decided(outputs.only(keep), circumstances).probabilities)
        }
    return tables


def _actions(
    runtime: Runtime, batch: Batch, trial: _Trial, resampler: Resampler, groups: np.ndarray | None
) -> Actions:
    rule, classes = runtime.artifact.calibration(runtime.site, runtime.task)[1], batch.classes
    actions, labels, confidence = (
        x[trial.rows] for x in (batch.actions, batch.label_indexes, batch.confidences)
    )
    acted, wrong = actions == "act", labels != trial.truth
    error, interval = resampler.rate(wrong, acted) if acted.any() else (None, None)
    worst = mean_cost = None
    if groups is not None and acted.any():
        worst = worst_group(groups[acted], wrong[acted])
    if (costs := rule.spec.costs) is not None:
        pairs, counts = np.unique(
            np.c_[trial.truth, labels][acted & wrong], axis=0, return_counts=True
        )
        each = [
            costs.mistakes.get(classes[true], {}).get(classes[taken], costs.other)
            for true, taken in pairs
        ]
        mean_cost = float(
            (np.dot(each, counts) + (costs.ask or 0) * np.count_nonzero(~acted)) / len(acted)
        )
    order = np.flatnonzero(labels >= 0)[np.argsort(-confidence[labels >= 0], kind="stable")]
    ends = np.flatnonzero(np.diff(confidence[order], append=-1))
    ends = (
        np.unique(ends[np.searchsorted(ends, np.linspace(0, len(order) - 1, 100))])
        if len(ends)
        else ends
    )
    errors = np.cumsum(wrong[order])
    curve = [
        (float(confidence[order[i]]), (i + 1) / len(labels), float(errors[i] / (i + 1)))
        for i in ends.tolist()
    ]
    shares = {
        action: float(np.mean(actions == action)) for action in ("act", "ask", "block", "abstain")
    }
    return Actions(rule.summary, shares, error, interval, worst, mean_cost, curve)
