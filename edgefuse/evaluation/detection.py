"""How well one class is found among the rest, as sensitivity, predictive values and misses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import Artifact
from edgefuse.config.spec import Config
from edgefuse.errors import ConfigError, choices
from edgefuse.evaluation.answers import Answers
from edgefuse.evaluation.intervals import Resampler, wilson
from edgefuse.evaluation.result import CutOffs, Detection, Interval
from edgefuse.fusion.rule import Rule

_CURVE_POINTS = 64


def classes_of_interest(artifact: Artifact, named: str | Sequence[str] | None = None) -> list[int]:
    """Return those named; else all but the normal one, the guarded ones, or the second of two."""
    config = artifact.config
    classes = artifact.config.classes
    if named:
        names = [str(name) for name in np.atleast_1d(named)]
        for name in set(names).difference(classes):
            raise ConfigError(f"positive: there is no class {name!r}. {choices(name, classes)}")
        if len(set(names)) == len(classes) and not config.multi_label:
            raise ConfigError("positive: it names every class. Leave out the normal one.")
        return [classes.index(name) for name in dict.fromkeys(names)]
    found, normal = _guarded_and_normal(artifact)
    if normal is not None:
        return [k for k in range(len(classes)) if k != normal]
    is_binary = len(classes) == 2 and not config.multi_label
    return [1] if is_binary and not found else found


def normal_class(artifact: Artifact) -> int | None:
    """Return the class that is passed, if every other is a finding."""
    return _guarded_and_normal(artifact)[1]


def _guarded_and_normal(artifact: Artifact) -> tuple[list[int], int | None]:
    """Return the classes that are `unknown`, under `max_miss` or costlier, and the normal one."""
    config = artifact.config
    classes = artifact.config.classes
    guarded: set[str | None] = {config.unknown}
    for rule in (own.spec for own in artifact.rules.values()):
        guarded.update(classes[k] for _, own, _ in rule.miss_limits(classes) for k in own)
        if (costs := rule.costs) is not None:
            worst = [max(costs.mistakes.get(c, {}).values(), default=costs.other) for c in classes]
            least = min(worst)
            guarded.update(c for c, cost in zip(classes, worst, strict=True) if cost > least)
    found = [k for k, name in enumerate(classes) if name in guarded]
    name = config.normal_class(artifact.fuser.prior)
    normal = classes.index(name) if name else int(artifact.fuser.prior.argmax())
    if name and name not in guarded:
        return found, normal
    if len(found) == len(classes) and not config.multi_label:
        found.remove(normal)
    return found, None


def cut_offs(
    rule: Rule, config: Config, normal: int | None, names: Iterable[str]
) -> dict[str, CutOffs]:
    """Return, by class, the highest probability that is cleared and the lowest that is flagged.

    They restate the rule's own cut-offs with every signal present. With one label, the rest of the
    probability is taken to go to the normal class, or else to one other. There are none if the rule
    is not validated for all the signals, or weighs the costs of over two classes.
    """
    own = rule.cut_offs(config)
    act_from = own["act_from"]
    ask_from = own["ask_from"]
    classes = config.classes
    costs = rule.spec.costs
    if own["signals"] != list(config.signals) or (costs and rule.thresholds.shape[-1] > 2):
        return {}
    least = 0.0 if costs else 0.5  # without costs, the likelier of two is the label
    found = {}
    for name in names:
        k = classes.index(name)
        cleared = ask_from.get(name, 1)
        flagged = max(act_from.get(name, 0), least)
        if not config.multi_label:
            other = classes[k - 1 if normal in (None, k) else normal]
            cleared = min(cleared, 1 - max(act_from.get(other, 0), least))
            flagged = max(flagged, 1 - ask_from.get(other, 1))
        found[name] = (cleared or None, flagged if flagged < 1 else None)
    return found


def detect(answers: Answers, classes: list[int]) -> Detection:
    """Score some classes, taken as one, against the rest. With several labels, give just one."""
    prior = answers.truth.prior
    declared = None if prior is None else float(prior[classes].sum())
    answers = answers.take(answers.truth.about(classes[0]))
    truth = answers.truth
    acted = answers.acted
    positive = np.isin(truth.classes, classes)
    flagged = np.isin(answers.classes, classes)
    share = declared or (truth.resampler.average(positive) if len(truth) else 0.0)
    missed = answers.misdirected & positive & ~flagged
    rejected = answers.misdirected & flagged & ~positive
    # Enriched rows show a rate within each class. Others are counted whole, as spot checks must be.
    every = np.ones_like(acted)
    for_misses = positive if declared else every
    for_rejects = ~positive if declared else every
    found: dict[str, tuple[float, Interval]] = {}
    for name, hits, among, scale in (
        ("sensitivity", flagged, positive, 1),
        ("specificity", ~flagged, ~positive, 1),
        ("ppv", positive, flagged, 1),
        ("npv", ~positive, ~flagged, 1),
        ("caught", ~missed, positive, 1),
        ("escapes_per_1000", missed, for_misses, 1000 * (declared or 1)),
        ("false_rejects_per_1000", rejected, for_rejects, 1000 * (1 - (declared or 0))),
        ("questions_per_1000", ~acted, every, 1000),
    ):
        if among.any():
            rate, (low, high) = truth.resampler.rate(hits, among)
            found[name] = scale * rate, (scale * low, scale * high)
    n_positive = int(positive.sum())
    curve = []
    if 0 < n_positive < len(truth):
        chance = truth.chance_of(classes, answers.table)
        ranking = metrics.ranking(chance, positive, truth.weights)
        curve = _thinned(ranking)
        found |= _areas(ranking, chance, positive, truth.resampler)
    if declared:
        counted = {name: found.pop(name)[0] for name in ("ppv", "npv") if name in found}
        if curve:
            # By Bayes' rule. In enriched rows, counting would make these intervals far too narrow.
            hit = share * np.array(found["sensitivity"][1])
            clear = (1 - share) * np.array(found["specificity"][1])
            ends = {"ppv": hit / (hit + 1 - share - clear), "npv": clear / (clear + share - hit)}
            for name, value in counted.items():
                points = [value, *ends[name].tolist()]
                found[name] = value, (min(points), max(points))
    return Detection(
        n_positive=n_positive,
        n_negative=len(truth) - n_positive,
        n_true_positive=int((flagged & positive).sum()),
        n_false_positive=int((flagged & ~positive).sum()),
        prevalence=share,
        intervals={name: interval for name, (_, interval) in found.items()},
        curve=curve,
        **{name: value for name, (value, _) in found.items()},
    )


def _thinned(ranking: metrics.Ranking) -> list[tuple[float, float, float, float]]:
    """Return points at even steps along the ROC curve, with precision interpolated.

    That is the best precision at the same recall or more (Manning et al. 2008): it cannot zigzag.
    """
    precision = np.maximum.accumulate(ranking.precision[::-1])[::-1]
    travelled = ranking.sensitivity + ranking.false_positive_rate
    steps = np.linspace(0, travelled[-1], 2 * _CURVE_POINTS)
    kept = np.unique(np.searchsorted(travelled, steps))
    columns = (ranking.thresholds, ranking.false_positive_rate, ranking.sensitivity, precision)
    return list(zip(*(column[kept].tolist() for column in columns), strict=True))


def _areas(
    ranking: metrics.Ranking, chance: np.ndarray, positive: np.ndarray, resampler: Resampler
) -> dict[str, tuple[float, Interval]]:
    """Return both areas, with Wilson's intervals on as many rows as the bootstrap is worth."""
    # To be cheap, the spread is taken from cells: over the top cut, on it, under it, and so on.
    levels = np.linspace(0, 1, _CURVE_POINTS)
    cuts = np.unique(np.quantile(chance[positive], levels, method="lower"))
    n_cells = 2 * len(cuts) + 1
    cells = n_cells - 1 - np.searchsorted(cuts, chance) - np.searchsorted(cuts, chance, "right")
    sums = resampler.sums(1, cells + n_cells * positive, 2 * n_cells)
    misses, hits = (half.cumsum(axis=1) for half in np.hsplit(sums, 2))
    found = {}
    n_rarer = min(positive.sum(), (~positive).sum())
    with np.errstate(all="ignore"):
        drawn = metrics.Ranking(cuts, hits, misses)
        for name in ("auroc", "average_precision"):
            area = min(float(getattr(ranking, name)), 1.0)
            variance = (resampler.margin(getattr(drawn, name)) / 1.96) ** 2
            n_rows = area * (1 - area) / variance if variance > 1e-18 else n_rarer
            found[name] = area, wilson(area, max(n_rows, 1))
    return found
