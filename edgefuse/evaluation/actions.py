"""What the rule did: its actions, its costs, its promises and its worst mistakes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from edgefuse.config.spec import Costs, DecisionSpec
from edgefuse.evaluation.answers import ACTIONS, Answers, split_by, split_by_name
from edgefuse.evaluation.intervals import ALL, Among, widening
from edgefuse.evaluation.result import Actions, Mistake, Promise
from edgefuse.evaluation.trial import Trial

_MOST_MISTAKES, _MOST_CLASSES = 10, 100
_STEPS = 100_000
ROUND_THRESHOLDS = (0.999, 0.99, 0.95, 0.9, 0.8, 0.6, 0.0)


def summarise_actions(trial: Trial, answers: Answers) -> Actions:
    truth, acted, resampler = answers.truth, answers.acted, answers.truth.resampler
    error, interval = resampler.rate(~answers.right, acted) if acted.any() else (None, None)
    worst, costs = None, answer_costs(trial, answers)
    if trial.rows.group is not None and truth.clusters is not None and acted.any():
        names = truth.pick(trial.rows.group)
        n_acted, n_wrong = (np.bincount(truth.clusters, x) for x in (acted, answers.acted_wrongly))
        rates = (n_wrong / np.maximum(n_acted, 1))[truth.clusters] * (names != "")
        worst = str(names[rates.argmax()]), float(rates.max())
    return Actions(
        trial.artifact.calibration(trial.site, trial.task)[1].summary,
        {name: resampler.average(answers.actions == code) for code, name in enumerate(ACTIONS)},
        error,
        interval,
        worst,
        None if costs is None else resampler.average(costs),
        _threshold_curve(answers),
        _promises(trial, answers),
    )


def answer_costs(
    trial: Trial, answers: Answers, classes: tuple[str, ...] | None = None
) -> np.ndarray | None:
    """Return what each answer cost under its task's rule; None if no rule has `costs`.

    `classes` are those that the answers index, if they are not the artifact's own.
    """
    found = None
    for _, own, rule in _rules(trial, answers):
        if rule.costs is not None:
            found = np.zeros(len(own)) if found is None else found
            found[own] = _costs(rule.costs, classes or trial.classes, answers)[own]
    return found


def confusion_matrix(answers: Answers, among: Among = ALL) -> list[list[int]] | None:
    """Count rows by true class, then by label, with abstentions last."""
    n_classes = answers.table.shape[1]
    if answers.truth.columns is not None or n_classes > _MOST_CLASSES:
        return None
    cells = answers.truth.values * (n_classes + 1) + answers.labels % (n_classes + 1)
    counts = np.bincount(cells[among], minlength=n_classes * (n_classes + 1))
    return counts.reshape(n_classes, -1).tolist()


def worst_mistakes(
    trial: Trial, answers: Answers, interest: list[int], alone: dict[str, np.ndarray]
) -> list[Mistake]:
    """Return those acted on first; then the dearest, the escapes, and the surest.

    `alone` holds each signal's own label for each answer, -1 where it is missing.
    """
    truth, sites, classes = answers.truth, trial.rows.site, trial.classes
    costs = answer_costs(trial, answers)
    wrong = np.flatnonzero(~answers.right & (answers.labels >= 0))
    keys = (
        answers.confidence[wrong],
        np.isin(truth.classes[wrong], interest),
        np.zeros(len(wrong)) if costs is None else costs[wrong],
        answers.acted[wrong],
    )

    return [
        Mistake(
            trial.row_name(truth.rows[i]),
            None if sites is None else str(sites[truth.rows[i]]),
            truth.name(classes, i, truth.values[i]),
            truth.name(classes, i, answers.labels[i]),
            float(answers.confidence[i]),
            ACTIONS[answers.actions[i]],
            [name for name, labels in alone.items() if labels[i] == answers.labels[i]],
        )
        for i in wrong[np.lexsort(keys)[::-1][:_MOST_MISTAKES]]
    ]


def _rules(trial: Trial, answers: Answers) -> Iterator[tuple[str, np.ndarray, DecisionSpec]]:
    """Yield each task in use ("" for the general rule), its answers as a mask, and its rule."""
    rules, truth, tasks = trial.artifact.rules, answers.truth, trial.known.task
    split = {tasks: slice(None)} if isinstance(tasks, str) else split_by(truth.pick(tasks))
    under: dict[str, np.ndarray] = {}
    for given, own in split.items():
        task = trial.artifact.config.task_named(given)
        under.setdefault(task * (task in rules), np.zeros(len(truth), bool))[own] = True
    return ((task, own, rules[task].spec) for task, own in under.items())


def _costs(costs: Costs, classes: tuple[str, ...], answers: Answers) -> np.ndarray:
    truth, wrong = answers.truth, answers.acted_wrongly
    if truth.columns is None:
        codes, names = truth.values[wrong] * len(classes) + answers.labels[wrong], classes
    else:
        codes, names = 2 * truth.columns[wrong] + truth.values[wrong], ("false_alarm", "miss")
    kinds, index = np.unique(codes, return_inverse=True)
    prices = [
        costs.mistakes.get(classes[k], {}).get(names[mistake], costs.other)
        for k, mistake in zip(*np.divmod(kinds, len(names)), strict=True)
    ]
    # Where asking has no price, not deciding must not look free.
    each = np.where(answers.acted, 0.0, costs.other if costs.ask is None else costs.ask)
    each[wrong] = np.array(prices)[index]
    return each


def _promises(trial: Trial, answers: Answers) -> list[Promise]:
    """Test each limit on all the rows, and list the sites too at which it is exceeded."""
    truth, wrong = answers.truth, answers.acted_wrongly
    sites = split_by_name(trial.rows.site, truth)
    tests: list[tuple[str, str | None, float, np.ndarray]] = []
    for task, own, rule in _rules(trial, answers):
        for name, limit, among in _limits(rule, trial.classes, answers):
            name, among = name + f" in task {task!r}" * bool(task), among & own
            tests.append((name, None, limit, np.flatnonzero(among)))
            for site, rows in sites.items() if len(sites) > 1 else ():
                tests.append((name, site, limit, rows[among[rows]]))
    promises, tests = [], [test for test in tests if len(test[-1])]
    for name, place, limit, among in tests:
        if place is None or truth.resampler.average(wrong, among) > limit:
            rate, (low, high) = truth.resampler.rate(wrong, among)
            is_broken = rate - (rate - low) * widening(len(tests)) > limit
            promises.append(Promise(name, place, limit, rate, (low, high), is_broken))
    return promises


def _limits(
    rule: DecisionSpec, classes: tuple[str, ...], answers: Answers
) -> Iterator[tuple[str, float, np.ndarray]]:
    """Yield each limit's name, its value, and bool (answers,): those whose errors it bounds."""
    truth, by_class = answers.truth, rule.max_error
    for name, limit in rule.max_miss.items():
        yield f"escapes of {name!r} (max_miss)", limit, truth.classes == classes.index(name)
    if by_class is None:
        return
    if not isinstance(by_class, dict):
        if truth.columns is None:
            yield "wrong actions (max_error)", by_class, answers.acted
            return
        by_class = dict.fromkeys(classes[:_MOST_CLASSES], by_class)
    for name, limit in by_class.items():
        k = classes.index(name)
        if truth.columns is None:
            yield (
                f"wrong actions as {name!r} (max_error)",
                limit,
                answers.acted & (answers.labels == k),
            )
            continue
        for label, word in enumerate(("no", "yes")):
            among = answers.acted & (truth.columns == k) & (answers.labels == label)
            yield f"a wrong {word} to {name!r} (max_error)", limit, among


def _threshold_curve(answers: Answers) -> list[tuple[float, float, float]]:
    """Return (threshold, share acted on, error among those) at about 100 thresholds."""
    labelled, weights = np.flatnonzero(answers.labels >= 0), answers.truth.weights
    if not len(labelled):
        return []
    # Confidence is rounded down to five places, which spares sorting the rows.
    levels = np.arange(-_STEPS, 1) / _STEPS
    index = _STEPS - (answers.confidence[labelled] * _STEPS).astype(np.intp)
    mass, errors = (
        np.bincount(index, (weights * x)[labelled], len(levels)).cumsum()
        for x in (1, ~answers.right)
    )
    # Where mistakes are rare, even steps in the share acted on would pass over all of them.
    steps = [np.searchsorted(x, np.linspace(0, x[-1], 50)) for x in (mass, errors)]
    round_ones = np.searchsorted(levels, np.negative(ROUND_THRESHOLDS), "right") - 1
    kept = np.unique(np.concatenate((*steps, round_ones)).clip(index.min(), index.max()))
    columns = (-levels, mass / weights.sum(), errors / np.maximum(mass, 1e-300))
    return list(zip(*(column[kept].tolist() for column in columns), strict=True))
