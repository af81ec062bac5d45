"""What the rule did: its actions, its costs, its limits and its worst mistakes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from edgefuse.config.spec import Costs, DecisionSpec
from edgefuse.evaluation.answers import ACTIONS, Answers, split_by, split_by_name
from edgefuse.evaluation.intervals import ALL, Among, is_clearly_over
from edgefuse.evaluation.replayer import Replayer
from edgefuse.evaluation.result import Actions, LimitCheck, Mistake

_MOST_MISTAKES = 10
_MOST_CLASSES = 100
ROUND_THRESHOLDS = (0.999, 0.99, 0.95, 0.9, 0.8, 0.6, 0.0)


def summarise_actions(replayer: Replayer, answers: Answers) -> Actions:
    truth = answers.truth
    acted = answers.acted
    resampler = truth.resampler
    error, interval = resampler.rate(~answers.right, acted) if acted.any() else (None, None)
    costs = answer_costs(replayer, answers)
    worst = None
    if replayer.rows.group is not None and truth.clusters is not None and acted.any():
        names = truth.pick(replayer.rows.group)
        n_acted, n_wrong = (np.bincount(truth.clusters, x) for x in (acted, answers.acted_wrongly))
        rates = (n_wrong / np.maximum(n_acted, 1))[truth.clusters] * (names != "")
        worst = str(names[rates.argmax()]), float(rates.max())
    return Actions(
        rule=replayer.artifact.calibration(replayer.site, replayer.task)[1].summary,
        shares={
            name: resampler.average(answers.actions == code) for code, name in enumerate(ACTIONS)
        },
        error=error,
        interval=interval,
        worst_group=worst,
        mean_cost=None if costs is None else resampler.average(costs),
        curve=_threshold_curve(answers),
        promises=_check_limits(replayer, answers),
    )


def answer_costs(
    replayer: Replayer, answers: Answers, classes: tuple[str, ...] | None = None
) -> np.ndarray | None:
    """Return what each answer cost under its task's rule; None if no rule has `costs`.

    `classes` are those that the answers index, if they are not the artifact's own.
    """
    found = None
    for _, own, rule in _rules(replayer, answers):
        if rule.costs is not None:
            found = np.zeros(len(own)) if found is None else found
            found[own] = _costs(rule.costs, classes or replayer.config.classes, answers)[own]
    return found


def confusion_matrix(answers: Answers, among: Among = ALL) -> list[list[int]] | None:
    """Count rows by true class, then by label, with abstentions last."""
    n_classes = answers.table.shape[1]
    if answers.truth.columns is not None or n_classes > _MOST_CLASSES:
        return None
    counts = np.zeros((n_classes, n_classes + 1), int)
    np.add.at(counts, (answers.truth.values[among], answers.labels[among]), 1)
    return counts.tolist()


def worst_mistakes(
    replayer: Replayer, answers: Answers, interest: list[int], alone: dict[str, np.ndarray]
) -> list[Mistake]:
    """Return those acted on first; then the costliest, the misses, and the most confident.

    `alone` holds each signal's own label for each answer, -1 where it is missing.
    """
    truth = answers.truth
    sites = replayer.rows.site
    classes = replayer.config.classes
    costs = answer_costs(replayer, answers)
    wrong = np.flatnonzero(~answers.right & (answers.labels >= 0))
    is_miss = np.isin(truth.classes, interest) & ~np.isin(answers.classes, interest)
    keys = [answers.confidence, is_miss, is_miss if costs is None else costs, answers.acted]
    order = np.lexsort([key[wrong] for key in keys])
    return [
        Mistake(
            row=replayer.row_name(truth.rows[i]),
            site=None if sites is None else str(sites[truth.rows[i]]),
            true=truth.name(classes, i, truth.values[i]),
            label=truth.name(classes, i, answers.labels[i]),
            confidence=float(answers.confidence[i]),
            action=ACTIONS[answers.actions[i]],
            misled_by=[name for name, labels in alone.items() if labels[i] == answers.labels[i]],
        )
        for i in wrong[order[::-1][:_MOST_MISTAKES]]
    ]


def _rules(replayer: Replayer, answers: Answers) -> Iterator[tuple[str, np.ndarray, DecisionSpec]]:
    """Yield each task in use ("" for the general rule), its answers as a mask, and its rule."""
    rules = replayer.artifact.rules
    truth = answers.truth
    tasks = replayer.known.task
    split = split_by(truth.pick(np.array(tasks.by_row(len(replayer.rows)))))
    under: dict[str, np.ndarray] = {}
    for given, own in split.items():
        task = replayer.config.task_named(given)
        under.setdefault(task if task in rules else "", np.zeros(len(truth), bool))[own] = True
    return ((task, own, rules[task].spec) for task, own in under.items())


def _costs(costs: Costs, classes: tuple[str, ...], answers: Answers) -> np.ndarray:
    truth = answers.truth
    wrong = answers.acted_wrongly
    names = np.array(classes)
    if truth.columns is None:
        mistakes = zip(names[truth.values[wrong]], names[answers.labels[wrong]], strict=True)
    else:
        kinds = np.where(truth.values[wrong], "miss", "false_alarm")
        mistakes = zip(names[truth.columns[wrong]], kinds, strict=True)
    # Where asking has no price, not deciding must not look free.
    each = np.where(answers.acted, 0.0, costs.other if costs.ask is None else costs.ask)
    each[wrong] = [costs.mistakes.get(name, {}).get(kind, costs.other) for name, kind in mistakes]
    return each


def _check_limits(replayer: Replayer, answers: Answers) -> list[LimitCheck]:
    """Test each limit on all the rows, and list the sites too at which it is exceeded."""
    truth = answers.truth
    by_site: dict[str | None, np.ndarray] = {None: np.arange(len(truth))}
    if len(sites := split_by_name(replayer.rows.site, truth)) > 1:
        by_site.update(sites.items())
    limits = [
        (name + (f" in task {task!r}" if task else ""), limit, bounded & under_task, errors)
        for task, under_task, rule in _rules(replayer, answers)
        for name, limit, bounded, errors in _limits(rule, replayer.config.classes, answers)
    ]
    checked = []
    for name, limit, bounded, errors in limits:
        for site, rows in by_site.items():
            among = rows[bounded[rows]]
            rate, (low, high) = truth.resampler.rate(errors, among) if len(among) else (0, (0, 1))
            if site is None or rate > limit:
                is_broken = is_clearly_over(limit, rate, low, len(limits) * len(by_site))
                verdict: Any = "met" if high <= limit else "too few rows to tell"
                if is_broken:
                    verdict = "not met"
                checked.append(LimitCheck(name, site, limit, rate, (low, high), is_broken, verdict))
    return checked


def _limits(
    rule: DecisionSpec, classes: tuple[str, ...], answers: Answers
) -> Iterator[tuple[str, float, np.ndarray, np.ndarray]]:
    """Yield each limit's name and value, then masks of the answers it is on, and the errors."""
    truth = answers.truth
    wrong = answers.acted_wrongly
    for name, own, limit in rule.miss_limits(classes):
        what = repr(name) if name else "any positive"
        yield f"misses of {what}", limit, np.isin(truth.classes, own), answers.misdirected
    by_class = rule.max_error
    if isinstance(by_class, float):
        if truth.columns is None:
            yield "wrong actions", by_class, answers.acted, wrong
            return
        by_class = dict.fromkeys(classes, by_class)
    for name, limit in (by_class or {}).items():
        k = classes.index(name)
        as_present = answers.acted & (answers.classes == k)
        yield f"wrong actions as {name!r}", limit, as_present, wrong
        if truth.columns is not None:
            as_absent = answers.acted & (truth.columns == k) & ~as_present
            yield f"wrong actions as 'no {name}'", limit, as_absent, wrong


def _threshold_curve(answers: Answers) -> list[tuple[float, float, float]]:
    """Return (threshold, share acted on, error among those) at about 100 thresholds."""
    labelled = np.flatnonzero(answers.labels >= 0)
    weights = answers.truth.weights
    if not len(labelled):
        return []
    levels, index = np.unique(-answers.confidence[labelled].astype(float), return_inverse=True)
    mass, errors = (
        np.bincount(index, (weights * x)[labelled]).cumsum() for x in (1, ~answers.right)
    )
    # Where mistakes are rare, even steps in the share acted on would pass over all of them.
    steps = [np.searchsorted(x, np.linspace(0, x[-1], 50)) for x in (mass, errors)]
    round_ones = np.searchsorted(levels, np.negative(ROUND_THRESHOLDS), "right") - 1
    kept = np.unique(np.concatenate((*steps, round_ones)).clip(0))
    columns = (-levels, mass / weights.sum(), errors / mass)
    return list(zip(*(column[kept].tolist() for column in columns), strict=True))
