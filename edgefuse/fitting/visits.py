"""Certifying promises for visits, which look many times and act on each new class."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.fitting.certify import Sample, is_shown
from edgefuse.fitting.enrichment import field_weights
from edgefuse.fitting.promises import Promise
from edgefuse.fitting.rows import HeldOut, group_indexes
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT, NEVER, TOO_LITTLE, Rule
from edgefuse.fusion.softmax import YES

_N_LEVELS = 40  # of confidence, that are tried
_LONGEST = 0.9  # the quantile of the visits' lengths that bounds the looks


def with_visits(
    policy: Policy, promises: list[Promise], held: HeldOut, plan: ExitPlan | None
) -> Rule:
    """Return the policy's rule, allowing a visit many looks if the groups show that it may.

    Each group is replayed as one visit. Confidences are tested downwards, as for single rows.
    """
    rule = policy.rule
    held = held.take(held.rows.is_current)
    if (visit := group_indexes(held.rows.group)) is None:
        return rule
    order = held.rows.order
    order = order[np.argsort(visit[order], kind="stable")]
    held, visit = held.take(order), visit[order]
    starts = np.flatnonzero(np.diff(visit, prepend=-1))
    truth = held.rows.labels_by_head[starts]
    if (held.rows.labels_by_head != truth[visit]).any():
        return rule  # these groups are people or days, not visits

    judged = held.judged(policy, held.rows.outputs, plan)[1]
    verdicts = judged.verdicts.max(axis=1)
    confidence = judged.confidences.min(axis=1)
    is_look = verdicts < TOO_LITTLE
    n_earlier: np.ndarray = np.cumsum(is_look) - is_look
    n_earlier -= n_earlier[starts][visit]
    n_looks = int(np.quantile(np.bincount(visit, is_look), _LONGEST))
    if n_looks < 2 or ACT not in verdicts:
        return rule
    weights = field_weights(policy.config, held.rows)[starts]
    # An answer that is never acted on cannot be wrong, and has no actions to show that.
    promises = [
        p for p in promises if rule.thresholds[:, p.head, p.classes].min() < NEVER or p.is_miss
    ]

    # The rows (visits, looks). A visit that has fewer looks is filled up with ones that never act.
    rows = np.full((len(starts), n_looks), -1)
    kept = np.flatnonzero(is_look & (n_earlier < n_looks))
    rows[visit[kept], n_earlier[kept]] = kept
    is_sure = (verdicts == ACT)[rows] & (rows >= 0)
    labels = judged.labels[rows]
    label_matrix = labels == (YES if policy.config.multi_label else policy.classes)

    def replay(tried: Rule) -> np.ndarray:
        return tried.acts_in_visit(is_sure, confidence[rows], label_matrix)

    def holds(promise: Promise, acts: np.ndarray) -> bool:
        """An error is one of all the actions; a miss is a visit in which any action misses."""
        owner = acts.nonzero()[0]
        counted, failed = promise.outcomes(labels[acts], truth[owner])
        if promise.is_miss:
            true_cases = np.flatnonzero(promise.includes(truth))
            owner, failed = true_cases, np.isin(true_cases, owner[failed])
        else:
            owner, failed = owner[counted], failed[counted]
        return is_shown(failed, Sample(weights[owner, promise.head], [owner]), promise.limit)

    peaks = np.maximum.reduceat(confidence * (verdicts == ACT), starts)
    levels = np.unique(np.quantile(peaks[peaks > 0], np.linspace(0, 1, _N_LEVELS), method="lower"))
    n_acted_at_one_look = replay(rule).sum()
    words = f" Also validated for up to {n_looks} decisions in a visit, on {len(starts):,} visits."
    many = replace(rule, visit_looks=n_looks, visit_acts_again=True, summary=rule.summary + words)
    best = rule
    for level in [*levels[::-1].tolist(), 0.0]:
        acts = replay(tried := replace(many, visit_confidence=level))
        # The tests start, without the labels, where many looks first act on as many visits as one.
        if acts.any(axis=1).sum() >= n_acted_at_one_look:
            if not all(holds(promise, acts) for promise in promises):
                break
            best = tried
    return best
