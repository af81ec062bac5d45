"""Setting a rule's cut-offs so that its limits hold, for each set of signals and at each site."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data.dataset import listed
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.prior import field_weights
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules import wording
from edgefuse.fitting.rules.cut_offs import cut_offs_by_site
from edgefuse.fitting.rules.limits import Limit, limits_of
from edgefuse.fitting.rules.sample_size import Sample
from edgefuse.fitting.rules.visits import with_visits
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT, Rule, set_ids
from edgefuse.fusion.softmax import as_heads, softmax

_FEW_SIGNALS = 6  # with up to this many, every set of them is validated
_MOST_SEEN_SETS = 256


class _Validated(NamedTuple):
    """One set of signals: its cut-offs, and how the held-out rows that have it fare under them.

    Attributes
    ----------
    cut_offs : each limit's threshold or guard by site; "" stands for any other site
    acted_on : int (rows, heads), the label under the cut-offs of the row's site; -1 if it asks
    """

    cut_offs: dict[Limit, dict[str, float]]
    rows: Rows
    acted_on: np.ndarray


def validated_rule(
    config: Config, plain: Rule, fuser: Fuser, held: HeldOut, plan: ExitPlan | None
) -> tuple[Rule, list[str]]:
    """Return `plain` with cut-offs at which its limits hold, and warnings where there are none."""
    limits = limits_of(config, plain.spec)
    lenient = plain.thresholds.copy()
    for limit in limits:
        if not limit.is_miss:
            lenient[0, limit.head, limit.classes] = 0
    policy = Policy(config, fuser, replace(plain, thresholds=lenient))
    available = held.available()
    sets = _signal_sets(available, policy)
    found = [
        _validate(policy, limits, held.take((available >= signals).min(axis=1)), signals, plan)
        for signals in sets
    ]
    kept = [i for i, one in enumerate(found) if (one.acted_on >= 0).any()]
    current = available[held.rows.is_current]
    usual = found[np.argmax([(current == signals).all(axis=1).sum() for signals in sets])]
    claim = wording.claim(config, plain)
    coverage = (
        f"Validated for {len(kept)} of {len(sets)} combinations of signals; with any other it "
        "asks. "
    )
    assumptions = wording.assumptions(usual.rows)
    weights = field_weights(config, usual.rows)

    def rule_at(site: str, own: HeldOut, usual_rows: np.ndarray, note: str = "") -> Rule:
        """`own` holds the site's rows, and `usual_rows` indexes those among `usual.rows`."""
        thresholds = lenient.repeat(len(kept), axis=0)
        guards = plain.guards.repeat(len(kept), axis=0)
        for row, i in enumerate(kept):
            for limit, by_site in found[i].cut_offs.items():
                where = row, limit.head, limit.classes
                cut_off = by_site.get(site, by_site[""])
                if limit.is_miss:
                    guards[where] = np.minimum(guards[where], cut_off)
                else:
                    thresholds[where] = cut_off
        performance = wording.performance(
            usual.rows.take(usual_rows), weights[usual_rows], usual.acted_on[usual_rows]
        )
        summary = f"{claim}{note}{coverage}{performance}{assumptions}"
        rule = replace(
            plain, thresholds=thresholds, guards=guards, sets=set_ids(sets[kept]), summary=summary
        )
        return with_visits(Policy(config, fuser, rule), limits, own, plan)

    sites = sorted(
        {site for i in kept for own in found[i].cut_offs.values() for site in own if site}
    )
    note = f"The sites {listed(sites)} each have their own cut-offs. " if sites else ""
    general = rule_at("", held, np.arange(len(usual.rows)), note)
    general.sites = {
        site: rule_at(
            site, held.take(held.rows.by_site[site]), usual.rows.by_site.get(site, np.arange(0))
        )
        for site in sites
    }
    return general, wording.warnings(usual.rows, usual.cut_offs)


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


def _validate(
    policy: Policy,
    limits: list[Limit],
    held: HeldOut,
    signals: np.ndarray,
    plan: ExitPlan | None,
) -> _Validated:
    """Find each limit's cut-offs, with only these `signals`, given as bool (signals,)."""
    rows = held.rows
    scores, judged = held.judged(policy, rows.outputs.only(signals), plan)
    uncapped = softmax(as_heads(scores, policy.config.multi_label))
    truth = rows.labels_by_head
    weights = field_weights(policy.config, rows)
    sample = Sample.of(rows)

    def search(limit: Limit, values: np.ndarray, acted_on: np.ndarray) -> dict[str, float]:
        counted, failed = limit.outcomes(acted_on, truth)
        weighted = replace(sample, weights=weights[:, limit.head])
        return cut_offs_by_site(limit, values, counted, failed, weighted, rows.by_site)

    # The label that is acted on, or -1: with no cut-off, under its site's, and under the general.
    unlimited = np.where(judged.verdicts == ACT, judged.labels, -1)
    at_site = unlimited.copy()
    anywhere = unlimited.copy()
    cut_offs = {}
    for limit in limits:
        head = limit.head
        if limit.is_miss:
            values = uncapped[:, head, limit.classes].sum(axis=1)
            found = search(limit, values, unlimited)
        else:
            values = judged.confidences[:, head]
            found = search(limit, values, at_site)
            if (at_site[:, head] != anywhere[:, head]).any():
                found[""] = search(limit, values, anywhere)[""]
        cut_offs[limit] = found
        by_row = np.full(len(rows), found[""])
        for site, there in rows.by_site.items():
            by_row[there] = found.get(site, found[""])
        is_included = limit.includes(judged.labels)
        for acted_on, cut_off in ((at_site, by_row), (anywhere, found[""])):
            is_below = values < cut_off
            # A guard stops the other classes from its cut-off up; a threshold, its own below it.
            is_stopped = ~is_included & ~is_below if limit.is_miss else is_included & is_below
            acted_on[is_stopped, head] = -1
    return _Validated(cut_offs, rows, at_site)
