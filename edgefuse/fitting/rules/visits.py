"""Validating limits for visits, which decide many times and act on each new class."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.prior import field_weights
from edgefuse.fitting.rows import group_indexes
from edgefuse.fitting.rules.cut_offs import is_shown
from edgefuse.fitting.rules.limits import Limit
from edgefuse.fitting.rules.sample_size import Sample
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT, NEVER, TOO_LITTLE, Rule
from edgefuse.fusion.softmax import YES

_N_LEVELS = 40  # of confidence, that are tried
_LONGEST = 0.9  # the quantile of the visits' lengths that bounds the decisions in one


def with_visits(policy: Policy, limits: list[Limit], held: HeldOut, plan: ExitPlan | None) -> Rule:
    """Return the policy's rule, with many decisions in a visit if the limits still hold then.

    Each group is replayed as one visit. Confidences are tested downwards, as for single rows.
    """
    rule = policy.rule
    held = held.take(held.rows.is_current)
    if (visit := group_indexes(held.rows.group)) is None:
        return rule
    order = held.rows.order
    order = order[np.argsort(visit[order], kind="stable")]
    held = held.take(order)
    visit = visit[order]
    starts = np.flatnonzero(np.diff(visit, prepend=-1))
    truth = held.rows.labels_by_head[starts]
    if (held.rows.labels_by_head != truth[visit]).any():
        return rule  # these groups are people or days, not visits

    judged = held.judged(policy, held.rows.outputs, plan)[1]
    verdicts = judged.verdicts.max(axis=1)
    confidence = judged.confidences.min(axis=1)
    is_decision = verdicts < TOO_LITTLE
    n_earlier: np.ndarray = np.cumsum(is_decision) - is_decision
    n_earlier -= n_earlier[starts][visit]
    n_decisions = int(np.quantile(np.bincount(visit, is_decision), _LONGEST))
    if n_decisions < 2 or ACT not in verdicts:
        return rule
    weights = field_weights(policy.config, held.rows)[starts]
    # An answer that is never acted on cannot be wrong, and has no actions to show that.
    limits = [x for x in limits if x.is_miss or rule.thresholds[:, x.head, x.classes].min() < NEVER]

    # The rows (visits, decisions). A shorter visit is filled up with ones that never act.
    rows = np.full((len(starts), n_decisions), -1)
    kept = np.flatnonzero(is_decision & (n_earlier < n_decisions))
    rows[visit[kept], n_earlier[kept]] = kept
    is_sure = (verdicts == ACT)[rows] & (rows >= 0)
    labels = judged.labels[rows]
    label_matrix = labels == (YES if policy.config.multi_label else policy.classes)

    def replay(tried: Rule) -> np.ndarray:
        return tried.acts_in_visit(is_sure, confidence[rows], label_matrix)

    def holds(limit: Limit, acts: np.ndarray) -> bool:
        """An error is one of all the actions; a miss is a visit in which any action misses."""
        owner = acts.nonzero()[0]
        counted, failed = limit.outcomes(labels[acts], truth[owner])
        if limit.is_miss:
            positives = np.flatnonzero(limit.includes(truth))
            failed = np.isin(positives, owner[failed])
            owner = positives
        else:
            failed = failed[counted]
            owner = owner[counted]
        return is_shown(failed, Sample(weights[owner, limit.head], [owner]), limit.max_rate)

    peaks = np.maximum.reduceat(confidence * (verdicts == ACT), starts)
    levels = np.unique(np.quantile(peaks[peaks > 0], np.linspace(0, 1, _N_LEVELS), method="lower"))
    n_acted_with_one = replay(rule).sum()
    summary = (
        f"{rule.summary} Also validated for up to {n_decisions} decisions in a visit, on "
        f"{len(starts):,} visits."
    )
    many = replace(rule, visit_looks=n_decisions, visit_acts_again=True, summary=summary)
    best = rule
    for level in [*levels[::-1].tolist(), 0.0]:
        tried = replace(many, visit_confidence=level)
        acts = replay(tried)
        # The tests start, without the labels, where as many visits act as with one decision.
        if acts.any(axis=1).sum() >= n_acted_with_one:
            if not all(holds(limit, acts) for limit in limits):
                break
            best = tried
    return best
