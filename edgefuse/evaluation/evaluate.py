"""Running an artifact on labelled rows, and gathering every score."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse import metrics
from edgefuse.data.dataset import listed
from edgefuse.evaluation import actions
from edgefuse.evaluation.answers import Truth, split_by_name
from edgefuse.evaluation.detection import classes_of_interest, cut_offs, detect
from edgefuse.evaluation.intervals import ALL, Among
from edgefuse.evaluation.lift import Measured, lift_table
from edgefuse.evaluation.replayer import Replayer
from edgefuse.evaluation.result import Evaluation, Part, Scores, SignalScores
from edgefuse.evaluation.rivals import head_to_head
from edgefuse.evaluation.scores import class_scores, score
from edgefuse.evaluation.sensors import sensor_tallies
from edgefuse.evaluation.tally import tally
from edgefuse.runtime import Progress, Runtime

_SAMPLE_VALUES = 1_500_000  # of all signals on all classes, where they are held at once
_MOST_DETECTIONS = 100
_MOST_DETECTIONS_IN_PARTS = 600


def evaluate_runtime(
    runtime: Runtime,
    source: Any,
    bins: int,
    equal_mass: bool,
    positive: str | Sequence[str] | None,
    measured: Measured,
    progress: Progress,
) -> Evaluation:
    """See `edgefuse.evaluate`."""
    artifact = runtime.artifact
    config = artifact.config
    metrics.bin_rows(np.zeros(1), bins, False)  # to refuse them before any model runs
    interest = classes_of_interest(artifact, positive)
    replayer = Replayer.read(runtime, source, progress)
    truth = replayer.truth
    rows = replayer.rows
    batch = replayer.decide()
    answers = replayer.answers(batch)
    scores = partial(score, interest=interest, bins=bins, equal_mass=equal_mass)
    scored = interest
    if config.multi_label:
        counts = Counter(truth.classes.tolist())
        scored = sorted(range(len(config.classes)), key=lambda k: (k not in interest, -counts[k]))
    parts: list[tuple[Part, Among, Truth]] = []

    def score_part(picked: Among, n_parts: int) -> Part:
        """Score the fusion on some answers. The signals are added below, one at a time."""
        own = answers.take(picked)
        fused = scores(own.table, np.ones(len(own.table), bool), own.truth)
        assert fused
        most = min(_MOST_DETECTIONS, _MOST_DETECTIONS_IN_PARTS // n_parts)
        each = {config.classes[k]: detect(own, [k]) for k in sorted(scored[:most])}
        if picked is not ALL:
            each = {name: replace(found, curve=[]) for name, found in each.items()}
        together = detect(own, interest) if interest and not config.multi_label else None
        part = Part(fused, {}, each, together, tally(own, batch, interest))
        parts.append((part, picked, own.truth))
        return part

    def scores_by_part(found: tuple[np.ndarray, np.ndarray] | None) -> list[Scores | None]:
        """Take probabilities (answers, classes), and the answers on which they count."""
        return [found and scores(found[0][own], found[1][own], known) for _, own, known in parts]

    whole = score_part(ALL, 1)
    sites, tasks = (
        {name: score_part(picked, len(split)) for name, picked in split.items()}
        for split in (split_by_name(rows.site, truth), split_by_name(rows.task, truth))
    )
    labels_alone = {}
    for s, name in enumerate(config.signals):
        alone = replayer.alone(s)
        table, given = replayer.by_answer(alone.probabilities, alone.used[:, s], s)
        labels_alone[name] = np.where(given, table.argmax(axis=1), -1)
        stages = scores_by_part(replayer.at_face_value(s)), scores_by_part((table, given))
        for (part, _, _), raw, calibrated in zip(parts, *stages, strict=True):
            part.signals[name] = SignalScores(raw, calibrated)
    at_face_value = replayer.at_face_value(None)
    n_values = len(config.signals) * len(config.classes)
    fewest = 50 if config.multi_label else 500
    sample = replayer.recalled.sample(int(np.clip(_SAMPLE_VALUES // n_values, fewest, 100_000)))
    sensors, health = sensor_tallies(replayer, runtime, interest, whole.outcome, progress)
    health |= batch.health
    progress("scoring", 1)
    lift = lift_table(replayer, sample, runtime, whole.signals, interest, measured, health)
    kept = [name for name in lift if lift[name].verdict != "cut"]
    needed = {reading for name in kept for reading in config.readings_of(name)}
    for name in lift.keys() - kept:
        if shared := needed.intersection(config.readings_of(name)):
            lift[name].reason += f", but other signals still need {listed(sorted(shared))}"
    _, rule = artifact.calibration(replayer.site, replayer.task)
    cuts = cut_offs(rule, config, truth.normal, whole.detection) if artifact.calibrated else {}
    by_class = class_scores(answers, len(config.classes), bins)
    return Evaluation(
        calibrated=artifact.calibrated,
        fitted_on_these_rows=replayer.was_fitted_on,
        data=Path(rows.source).name,
        n_groups=truth.n_groups,
        artifact_id=artifact.id,
        fitted_on=f"{artifact.report.n_rows} rows of {artifact.report.data or 'no data'}",
        models={key: model.sha256[Path(model.path).name] for key, model in artifact.models.items()},
        fused=whole.fused,
        uncalibrated=at_face_value and scores(*at_face_value, truth),
        signals=whole.signals,
        classes=dict(zip(config.classes, by_class, strict=True)),
        actions=actions.summarise_actions(replayer, answers),
        lift=lift,
        rivals=head_to_head(sample, bins),
        multi_label=config.multi_label,
        reweighted=truth.prior is not None,
        notes=list(_notes(replayer)),
        health=health,
        interest=[config.classes[k] for k in interest],
        of_interest=whole.of_interest,
        detection=whole.detection,
        confusion=actions.confusion_matrix(answers),
        confusion_when_acting=actions.confusion_matrix(answers, answers.acted),
        mistakes=actions.worst_mistakes(replayer, answers, interest, labels_alone),
        sensors=sensors,
        outcome=whole.outcome,
        cut_offs=cuts,
        spare_sensors=[reading for reading in config.readings if reading not in needed],
        unchecked_actions=0 if replayer.n_checked else replayer.n_actions,
        sites=sites,
        tasks=tasks,
    )


def _notes(replayer: Replayer) -> Iterator[str]:
    if n_unlabelled := len(replayer.rows) - replayer.truth.n_rows():
        yield f"{n_unlabelled:,} rows have no label, and are not scored."
    if absent := replayer.absent_signals:
        yield f"The rows have nothing for {listed(absent)}, which is taken as missing."
    yield from replayer.notes
