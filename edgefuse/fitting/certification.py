"""Finding the cut-offs that keep a rule's promises, for each set of signals and at each site."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data.dataset import listed
from edgefuse.fitting import certify
from edgefuse.fitting.certify import Sample, rows_needed
from edgefuse.fitting.enrichment import field_weights
from edgefuse.fitting.promises import Promise, error_limits, promises_of
from edgefuse.fitting.rows import HeldOut, Rows
from edgefuse.fitting.visits import with_visits
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT, Rule, set_ids
from edgefuse.fusion.softmax import as_heads, softmax

_FEW_SIGNALS = 6  # with up to this many, every set of them is certified
_MOST_SEEN_SETS = 256
_ROWS_PER_GROUP = 30  # with fewer, the worst group is only the unluckiest


@dataclass
class _Certified:
    """One set of signals: its cut-offs, and how the held-out rows that have it fare under them.

    Attributes
    ----------
    cut_offs : each promise's threshold or guard by site; "" stands for any other site
    acted_on : int (rows, heads), the label under the cut-offs of the row's site; -1 if it asks
    """

    cut_offs: dict[Promise, dict[str, float]]
    rows: Rows
    acted_on: np.ndarray

    @property
    def sites(self) -> set[str]:
        return set().union(*self.cut_offs.values()) - {""}


def certified_rule(
    config: Config, plain: Rule, fuser: Fuser, held: HeldOut, plan: ExitPlan | None
) -> tuple[Rule, list[str]]:
    """Return `plain` with cut-offs that keep its promises, and warnings about those that fail."""
    promises = promises_of(config, plain.spec)
    lenient = plain.thresholds.copy()
    for promise in promises:
        if not promise.is_miss:
            lenient[0, promise.head, promise.classes] = 0
    policy = Policy(config, fuser, replace(plain, thresholds=lenient))
    available = held.available()
    sets = _signal_sets(available, policy)
    found = [
        _certify(policy, promises, held.take((available >= signals).min(axis=1)), signals, plan)
        for signals in sets
    ]
    kept = [i for i, one in enumerate(found) if (one.acted_on >= 0).any()]
    current = available[held.rows.is_current]
    usual = found[np.argmax([(current == signals).all(axis=1).sum() for signals in sets])]

    def rule_at(site: str, own: HeldOut) -> Rule:
        thresholds = lenient.repeat(len(kept), axis=0)
        guards = plain.guards.repeat(len(kept), axis=0)
        for row, i in enumerate(kept):
            for promise, by_site in found[i].cut_offs.items():
                where = row, promise.head, promise.classes
                cut_off = by_site.get(site, by_site[""])
                if promise.is_miss:
                    guards[where] = np.minimum(guards[where], cut_off)
                else:
                    thresholds[where] = cut_off
        summary = _summary(config, plain, usual, site, f"{len(kept)} of {len(sets)}")
        rule = replace(
            plain, thresholds=thresholds, guards=guards, sets=set_ids(sets[kept]), summary=summary
        )
        return with_visits(Policy(config, fuser, rule), promises, own, plan)

    sites = sorted({site for i in kept for site in found[i].sites})
    by_site = {site: rule_at(site, held.take(np.asarray(held.rows.site == site))) for site in sites}
    return replace(rule_at("", held), sites=by_site), _warnings(usual)


def _signal_sets(available: np.ndarray, policy: Policy) -> np.ndarray:
    """Return bool (sets, signals) in the order of their ids: the usual and nearly full sets."""
    n = available.shape[1]
    seen, counts = np.unique(available, axis=0, return_counts=True)
    sets = list(seen[np.argsort(-counts, kind="stable")[:_MOST_SEEN_SETS]])
    for n_lacking in range(n + 1 if n <= _FEW_SIGNALS else 3):
        sets += [~np.isin(range(n), some) for some in itertools.combinations(range(n), n_lacking)]
    every = np.array(sets)
    every = every[np.unique(set_ids(every), return_index=True)[1]]
    is_enough = policy.shortfall(every) == 0
    return every[is_enough] if is_enough.any() else every[-1:]


def _certify(
    policy: Policy,
    promises: list[Promise],
    held: HeldOut,
    signals: np.ndarray,
    plan: ExitPlan | None,
) -> _Certified:
    """Find each promise's cut-offs, with only these `signals`, given as bool (signals,)."""
    rows = held.rows
    scores, judged = held.judged(policy, rows.outputs.only(signals), plan)
    uncapped = softmax(as_heads(scores, policy.config.multi_label))
    truth = rows.labels_by_head
    weights = field_weights(policy.config, rows)
    sample = Sample.of(rows)
    sites = certify.rows_by_site(rows.site)

    def search(promise: Promise, values: np.ndarray, acted_on: np.ndarray) -> dict[str, float]:
        counted, failed = promise.outcomes(acted_on, truth)
        weighted = replace(sample, weights=weights[:, promise.head])
        return certify.cut_offs_by_site(promise, values, counted, failed, weighted, sites)

    # The label that is acted on, or -1: with no cut-off, under its site's, and under the general.
    unlimited = np.where(judged.verdicts == ACT, judged.labels, -1)
    at_site = unlimited.copy()
    anywhere = unlimited.copy()
    cut_offs = {}
    for promise in promises:
        head = promise.head
        if promise.is_miss:
            values = uncapped[:, head, promise.classes].sum(axis=1)
            found = search(promise, values, unlimited)
        else:
            values = judged.confidences[:, head]
            found = search(promise, values, at_site)
            if (at_site[:, head] != anywhere[:, head]).any():
                found[""] = search(promise, values, anywhere)[""]
        cut_offs[promise] = found
        by_row = np.full(len(rows), found[""])
        for site, is_there in sites.items():
            by_row[is_there] = found.get(site, found[""])
        is_included = promise.includes(judged.labels)
        for acted_on, cut_off in ((at_site, by_row), (anywhere, found[""])):
            is_below = values < cut_off
            # A guard stops the other classes from its cut-off up; a threshold, its own below it.
            is_stopped = ~is_included & ~is_below if promise.is_miss else is_included & is_below
            acted_on[is_stopped, head] = -1
    return _Certified(cut_offs, rows, at_site)


def _summary(config: Config, plain: Rule, usual: _Certified, site: str, n_sets: str) -> str:
    """Say what the rule promises at a site, how it did on held-out rows, and what it assumes."""
    actions = "actions on a yes, and of those on a no," if config.multi_label else "actions"
    each = " for each class" if config.multi_label else ""
    missed_as = "a no" if config.multi_label else "another class"
    normal = plain.spec.normal
    promises = [
        f"at most {100 * limit:g}% of {actions} are wrong" + (f" for {name!r}" if name else each)
        for name, limit in error_limits(plain.spec).items()
    ] + [
        f"at most {100 * limit:g}% of {name!r} is missed (acted on as {missed_as})"
        if name
        else f"at most {100 * limit:g}% of rows that are not {normal!r} are acted on as {normal!r}"
        for name, _, limit in plain.spec.miss_limits(config.classes)
    ]
    text = "" if plain.spec.max_error else plain.summary + " "
    text += f"With {certify.CONFIDENCE:.0%} confidence, {', and '.join(promises)}. "
    if usual.sites and not site:
        text += f"The sites {listed(sorted(usual.sites))} each have their own cut-offs. "
    text += f"Validated for {n_sets} combinations of signals; with any other it asks. "

    rows = usual.rows
    weights = field_weights(config, rows)
    if site:
        weights[rows.site != site] = 0
    acted = (weights * (usual.acted_on >= 0)).sum(axis=1)
    wrong = (weights * (usual.acted_on >= 0) * (usual.acted_on != rows.labels_by_head)).sum(axis=1)
    if acted.any():
        text += (
            f"With the usual signals it acts on {acted.sum() / weights.sum():.1%} of held-out "
            f"answers, {wrong.sum() / acted.sum():.1%} of them wrongly"
            f"{_worst_group(rows, acted, wrong)}. "
        )
    return text + _assumptions(rows)


def _worst_group(rows: Rows, acted: np.ndarray, wrong: np.ndarray) -> str:
    """Name the group with the most error, given each row's weight of actions and of wrong ones."""
    if rows.group is None:
        return ""
    names, index = np.unique(rows.group, return_inverse=True)
    if len(rows) < _ROWS_PER_GROUP * len(names):
        return ""
    rates = np.bincount(index, wrong) / np.bincount(index, acted).clip(1e-30)
    return f" (worst group: {str(names[rates.argmax()])!r}, {rates.max():.1%})"


def _assumptions(rows: Rows) -> str:
    """Say whom a promise that was certified on these rows is for."""
    names = [] if rows.group is None else np.unique(rows.group[rows.group != ""]).tolist()
    text = "It assumes that later rows are like the fit rows."
    if certify.speaks_for_new_groups(rows):
        return f"The limits hold on average over new groups like these {len(names):,}. {text}"
    if names:
        return (
            f"The limits hold for these {len(names)} groups only ({listed(names)}). To cover new "
            f"ones, fit on {certify.FEWEST_GROUPS} or more, with several for each class. {text}"
        )
    if rows.run is not None:
        return f"Neighbouring rows repeat each other, so they count as fewer rows. {text}"
    return text


def _warnings(usual: _Certified) -> list[str]:
    """Say which promises the rows cannot support. Classes with the same problem share a line."""
    rows = usual.rows
    truth = rows.labels_by_head
    sites = certify.rows_by_site(rows.site)
    independent = "independent " if Sample.of(rows).clusterings else ""
    names_by_problem = defaultdict(list)
    for promise, cut_offs in usual.cut_offs.items():
        problems = []
        never = certify.never_acting(promise)
        if cut_offs == {"": never}:
            wanted = (
                f"{independent}positives, and there are {promise.includes(truth).sum()} in all"
                if promise.is_miss
                else f"confident {independent}rows if none is wrong, and more if some are"
            )
            problems.append(
                f"could not be validated on {len(rows):,} rows, so it asks instead. A limit of "
                f"{100 * promise.limit:g}% needs at least {rows_needed(promise.limit)} {wanted}."
            )
        else:
            if failed := [site for site in sites if cut_offs.get(site) == never]:
                also = ", and wherever no site is named" if cut_offs[""] == never else ""
                problems.append(
                    f"cannot be met at the sites {listed(failed)}, so it asks there{also}."
                )
            if unshown := [site for site in sites if site not in cut_offs]:
                problems.append(
                    f"is not validated at the sites {listed(unshown)}, which have too few rows. "
                    "They get the general cut-offs."
                )
        for problem in problems:
            names_by_problem[promise.key, promise.answer, problem].append(promise.name)

    warnings = []
    for (key, answer, problem), names in names_by_problem.items():
        subject = f"a {answer} to {listed(names, 10)}" if answer else listed(names, 10)
        warnings.append(f"{key} for {subject} {problem}" if names[0] else f"{key} {problem}")
    return warnings
