"""What users are told about a rule's limits: its summary, and warnings."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data.dataset import listed
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.cut_offs import CONFIDENCE, rows_needed
from edgefuse.fitting.rules.limits import Limit, max_errors
from edgefuse.fitting.rules.sample_size import FEWEST_GROUPS, Sample, covers_new_groups
from edgefuse.fusion.rule import Rule

_ROWS_PER_GROUP = 30  # with fewer, the worst group is only the unluckiest


def claim(config: Config, plain: Rule) -> str:
    """State the limits of a rule."""
    spec = plain.spec
    actions = "actions on a yes, and of those on a no," if config.multi_label else "actions"
    each = " for each class" if config.multi_label else ""
    missed_as = "a no" if config.multi_label else "another class"
    limits = [
        f"at most {100 * rate:g}% of {actions} are wrong" + (f" for {name!r}" if name else each)
        for name, rate in max_errors(spec).items()
    ] + [
        f"at most {100 * rate:g}% of {name!r} is missed (acted on as {missed_as})"
        if name
        else f"at most {100 * rate:g}% of rows that are not {spec.normal!r} are acted on as "
        f"{spec.normal!r}"
        for name, _, rate in spec.miss_limits(config.classes)
    ]
    threshold = "" if spec.max_error else f"{plain.summary} "
    return f"{threshold}With {CONFIDENCE:.0%} confidence, {', and '.join(limits)}. "


def performance(rows: Rows, weights: np.ndarray, acted_on: np.ndarray) -> str:
    """Say how often it acts, and how often wrongly. The arrays are (rows, heads)."""
    acted = weights * (acted_on >= 0)
    wrong = acted * (acted_on != rows.labels_by_head)
    if not acted.any():
        return ""
    worst = ""
    if rows.group is not None:
        names, index = np.unique(rows.group, return_inverse=True)
        rates = np.bincount(index, wrong.sum(1)) / np.bincount(index, acted.sum(1)).clip(1e-30)
        if len(rows) >= _ROWS_PER_GROUP * len(names):
            worst = f" (worst group: {str(names[rates.argmax()])!r}, {rates.max():.1%})"
    return (
        f"With the usual signals it acts on {acted.sum() / weights.sum():.1%} of held-out "
        f"answers, {wrong.sum() / acted.sum():.1%} of them wrongly{worst}. "
    )


def assumptions(rows: Rows) -> str:
    """Say when limits that were validated on these rows hold."""
    names = [] if rows.group is None else np.unique(rows.group[rows.group != ""]).tolist()
    text = "It assumes that later rows are like the fit rows."
    if covers_new_groups(rows):
        return f"The limits hold on average over new groups like these {len(names):,}. {text}"
    if names:
        return (
            f"The limits hold for these {len(names)} groups only ({listed(names)}). To cover new "
            f"ones, fit on {FEWEST_GROUPS} or more, with several for each class. {text}"
        )
    if rows.run is not None:
        return f"Neighbouring rows repeat each other, so they count as fewer rows. {text}"
    return text


def warnings(rows: Rows, cut_offs: dict[Limit, dict[str, float]]) -> list[str]:
    """Say which limits the rows cannot show to hold. Classes with the same problem share a line."""
    truth = rows.labels_by_head
    independent = "independent " if Sample.of(rows).clusterings else ""
    names_by_problem = defaultdict(list)
    for limit, by_site in cut_offs.items():
        problems = []
        if by_site == {"": limit.always_asking}:
            wanted = (
                f"{independent}positives, and there are {limit.includes(truth).sum()} in all"
                if limit.is_miss
                else f"confident {independent}rows if none is wrong, and more if some are"
            )
            problems.append(
                f"could not be validated on {len(rows):,} rows, so it asks instead. A limit of "
                f"{100 * limit.max_rate:g}% needs at least {rows_needed(limit.max_rate)} {wanted}."
            )
        else:
            if failed := [x for x in rows.by_site if by_site.get(x) == limit.always_asking]:
                also = ", and wherever no site is named" * (by_site[""] == limit.always_asking)
                problems.append(
                    f"cannot be met at the sites {listed(failed)}, so it asks there{also}."
                )
            if unshown := [site for site in rows.by_site if site not in by_site]:
                problems.append(
                    f"is not validated at the sites {listed(unshown)}, which have too few rows. "
                    "They get the general cut-offs."
                )
        for problem in problems:
            names_by_problem[limit.key, limit.answer, problem].append(limit.name)

    lines = []
    for (key, answer, problem), names in names_by_problem.items():
        subject = f"a {answer} to {listed(names, 10)}" if answer else listed(names, 10)
        lines.append(f"{key} for {subject} {problem}" if names[0] else f"{key} {problem}")
    return lines
