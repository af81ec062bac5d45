"""Running an artifact on labelled rows, and gathering every score."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.data.dataset import listed
from edgefuse.evaluation import actions
from edgefuse.evaluation.answers import Answers, split_by_name
from edgefuse.evaluation.detection import classes_of_interest, detect
from edgefuse.evaluation.lift import Measured, lift_table
from edgefuse.evaluation.result import Evaluation, Part, Scores, SignalScores
from edgefuse.evaluation.rivals import head_to_head
from edgefuse.evaluation.scores import RowScores, class_scores, score
from edgefuse.evaluation.sensors import sensor_troubles
from edgefuse.evaluation.trial import Trial
from edgefuse.runtime import Runtime
from edgefuse.runtime.block import Progress

_SAMPLE_VALUES = 1_500_000  # of all signals on all classes, where they are held at once
_MOST_DETECTIONS, _MOST_DETECTIONS_IN_PARTS = 100, 600


@dataclass
class Options:
    """As for `edgefuse.evaluate`."""

    bins: int = 15
    equal_mass: bool = False
    positive: str | Sequence[str] | None = None
    measured: Measured = field(default_factory=dict)


def evaluate_runtime(
    runtime: Runtime, source: Any, options: Options, progress: Progress | None
) -> Evaluation:
    artifact, config = runtime.artifact, runtime.artifact.config
    report = progress or (lambda step, share: None)
    metrics.bin_rows(np.zeros(1), options.bins, False)  # to refuse them before any model runs
    interest = classes_of_interest(artifact, options.positive)
    trial = Trial.read(runtime, source, progress)
    batch, truth, rows = trial.decide(), trial.truth, trial.rows
    answers = trial.answers(batch)
    scorer = _Scorer(trial, answers, interest, options)
    whole = scorer.part(None, _MOST_DETECTIONS)
    n_values = len(config.signals) * len(config.classes)
    fewest = 50 if config.multi_label else 500
    sample = trial.recalled.sample(int(np.clip(_SAMPLE_VALUES // n_values, fewest, 100_000)))
    report("scoring", 0.3)
    lift = lift_table(trial, sample, runtime, whole.signals, interest, options.measured)
    report("scoring", 0.6)
    by_class = class_scores(answers, len(config.classes), options.bins)
    return Evaluation(
        calibrated=artifact.calibrated,
        fitted_on_these_rows=trial.was_fitted_on,
        data=Path(rows.source).name,
        n_groups=truth.n_groups,
        artifact_id=artifact.id,
        fitted_on=f"{artifact.report.n_rows} rows of {artifact.report.data}"
        if artifact.calibrated
        else "no rows",
        models={key: model.sha256[Path(model.path).name] for key, model in artifact.models.items()},
        fused=whole.fused,
        uncalibrated=scorer.scores(scorer.at_face_value(None), None),
        signals=whole.signals,
        classes=dict(zip(config.classes, by_class, strict=True)),
        actions=actions.summarise_actions(trial, answers),
        lift=lift,
        rivals=head_to_head(sample, options.bins),
        multi_label=truth.columns is not None,
        reweighted=truth.prior is not None,
        notes=list(_notes(trial)),
        health=batch.health,
        interest=[config.classes[k] for k in interest],
        of_interest=whole.of_interest,
        detection=whole.detection,
        confusion=actions.confusion_matrix(answers),
        confusion_when_acting=actions.confusion_matrix(answers, answers.acted),
        mistakes=actions.worst_mistakes(trial, answers, interest, scorer.labels_alone),
        sensors=sensor_troubles(trial, runtime, interest),
        sites=scorer.parts(rows.site),
        tasks=scorer.parts(rows.task),
    )


def _notes(trial: Trial) -> Iterator[str]:
    if n_unlabelled := len(trial.rows) - trial.truth.n_rows():
        yield f"{n_unlabelled:,} rows have no label, and are not scored."
    if silent := trial.silent:
        yield f"The rows have nothing for {listed(silent)}, so it goes without."
    yield from trial.notes


class _Scorer:
    """Scores the fusion and each signal, on all the answers or on some."""

    def __init__(self, trial: Trial, answers: Answers, interest: list[int], options: Options):
        self._trial, self._answers, self._options = trial, answers, options
        truth, self._interest = trial.truth, interest
        self._positive = interest if truth.columns is None else [1]
        self._fused = self._rows(answers.table, np.ones(len(truth), bool))
        self._alone: dict[str, tuple[RowScores | None, RowScores]] = {}
        self.labels_alone: dict[str, np.ndarray] = {}
        for s, name in enumerate(trial.artifact.config.signals):
            batch = trial.alone(s)
            table, given = truth.table(batch.probabilities), self._seen(s, batch.used[:, s])
            self._alone[name] = (self.at_face_value(s), rows := self._rows(table, given))
            self.labels_alone[name] = np.where(given, rows.likeliest, -1)
        counts = np.bincount(truth.classes + 1)[1:]
        commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        self._classes = list(dict.fromkeys((*interest, *commonest * (truth.columns is not None))))

    def at_face_value(self, signal: int | None) -> RowScores | None:
        found, truth = self._trial.at_face_value(signal), self._trial.truth
        return found and self._rows(truth.table(found[0]), self._seen(signal, found[1]))

    def _seen(self, signal: int | None, used: np.ndarray) -> np.ndarray:
        """Return bool (answers,): those that a signal spoke on, from `used` (rows,)."""
        truth = self._trial.truth
        if signal is None or truth.columns is None:
            return truth.pick(used)
        return truth.pick(used) & self._trial.artifact.fuser.sees[signal, truth.columns]

    def scores(
        self, rows: RowScores | None, some: tuple[np.ndarray, Answers] | None
    ) -> Scores | None:
        if rows is None:
            return None
        rows, answers = (rows.take(some[0]), some[1]) if some else (rows, self._answers)
        return score(rows, answers.truth, self._options.bins, self._options.equal_mass)

    def part(self, picked: np.ndarray | None, most_classes: int) -> Part:
        answers = self._answers if picked is None else self._answers.take(picked)
        some, names = None if picked is None else (picked, answers), self._trial.classes
        fused = self.scores(self._fused, some)
        assert fused is not None
        signals = {
            name: SignalScores(self.scores(raw, some), self.scores(calibrated, some))
            for name, (raw, calibrated) in self._alone.items()
        }
        is_single = answers.truth.columns is None
        together = detect(answers, self._interest) if is_single and self._interest else None
        each = {
            names[k]: together if together and self._interest == [k] else detect(answers, [k])
            for k in sorted(self._classes[:most_classes])
        }
        if picked is not None:
            each = {name: replace(found, curve=[]) for name, found in each.items()}
        return Part(fused, signals, each, together)

    def parts(self, names: np.ndarray | None) -> dict[str, Part]:
        split = split_by_name(names, self._trial.truth)
        most = min(_MOST_DETECTIONS, _MOST_DETECTIONS_IN_PARTS // max(len(split), 1))
        return {name: self.part(picked, most) for name, picked in split.items()}

    def _rows(self, table: np.ndarray, given: np.ndarray) -> RowScores:
        return RowScores.of(table, self._trial.truth.values, given, self._positive)
