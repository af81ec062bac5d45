"""Learning the order in which to run the signals, and when to stop."""

from __future__ import annotations

import functools
import itertools
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.model_costs import RunCosts
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT

_MOST_VALUES = 500_000  # rows times classes, to search on
_MOST_ORDERS = 150
_LEAST_SAVING = 0.005  # for which the order is changed
_UNCOMMON = 1.5  # a class this many times rarer than the mean counts for more in the doubt
_RARE = 3  # and one this much rarer has a budget of its own
_LIMITS = np.append(np.geomspace(1e-5, 0.05, 25), np.linspace(0.06, 0.7, 65))  # on doubt, to try


def fit_early_exit(
    config: Config, held: HeldOut, fuser: Fuser, policy: Policy, timed: RunCosts
) -> tuple[ExitPlan, str]:
    """Return the cheapest plan found that changes few enough decisions, and a line about it."""
    held = held.at_most(max(2000, _MOST_VALUES // len(config.classes)))
    search = _Search(held, policy, timed)
    order = sorted(search.optional, key=search.cost_per_answer)
    candidate = functools.cache(search.candidate)
    moves = [(source, target) for source in range(len(order)) for target in range(source)]
    for source, target in itertools.islice(itertools.cycle(moves), _MOST_ORDERS):
        moved = order.copy()
        moved.insert(target, moved.pop(source))
        if candidate(*moved).cost < (1 - _LEAST_SAVING) * candidate(*order).cost:
            order = moved
    # Many rows can share one doubt, as after a stage of categories, and a limit could fall between
    # the folds' value of it and the final fit's. So the budget must hold for that fit as well.
    deployed = HeldOut(held.rows, [fuser] * len(held.fusers))
    highest = _Search(deployed, policy, timed).candidate(*order).plan.doubt_limits
    best = search.candidate(*order, highest=highest)
    names = list(config.signals)
    stages = " > ".join(" + ".join(names[s] for s in stage) for stage in best.plan.stages)
    return best.plan, (
        f"{stages}; {best.cost:.0%} of the {'time' if timed.ms.any() else 'work'} of running "
        f"everything, with {best.labels_changed:.1%} of held-out labels and "
        f"{best.actions_changed:.1%} of actions changed"
    )


class _Candidate(NamedTuple):
    plan: ExitPlan
    cost: float  # as a share of running everything
    labels_changed: float
    actions_changed: float


class _Outcome(NamedTuple):
    """What each row comes to with some of the signals. Arrays are (rows,), but for the first."""

    labels: np.ndarray  # (rows, heads)
    share_acted: np.ndarray  # of its heads
    doubt: np.ndarray
    spent_ms: np.ndarray


class _Search:
    """Tries orders of signals on held-out rows.

    Attributes
    ----------
    optional : the signals that may be skipped. The required and the free always run first
    """

    def __init__(self, held: HeldOut, policy: Policy, timed: RunCosts) -> None:
        self._held = held
        self._policy = policy
        self._available = held.available()
        specs = list(policy.config.signals.values())
        self._runnable = [s for s, spec in enumerate(specs) if not spec.traits.is_memory]
        n_users = timed.needs[self._runnable].sum(axis=0)
        self._costs = timed if timed.ms.any() else replace(timed, ms=n_users)
        self._first = self._stage([s for s in self._runnable if specs[s].required], ())
        self.optional = [s for s in self._runnable if s not in self._first]

        fuser = held.fusers[0]
        rarity = fuser.prior.mean() / fuser.prior
        class_weights = np.where(rarity > _UNCOMMON, rarity, 1)
        self._no_stages = ExitPlan((), np.zeros(0), class_weights, fuser.multi_label)
        self._outcome = functools.lru_cache(4 * len(specs) + 64)(self._decide)
        self._whole = self._outcome(frozenset(self._runnable))
        # The budget holds for all rows, and again for those of rare classes on their own.
        labels = self._whole.labels
        is_rare = rarity > _RARE
        has_rare = labels @ is_rare > 0 if fuser.multi_label else is_rare[labels[:, 0]]
        self._weights = np.array([held.rows.weights, held.rows.weights * has_rare])
        self._budgets = self._weights.sum(axis=1) * (policy.config.fusion.early_exit or 0)

    def cost_per_answer(self, signal: int) -> float:
        """Its cost, set against the rows that it and the first signals decide as all of them do."""
        labels = self._outcome(frozenset((*self._first, signal))).labels
        spent_ms = self._costs.spent(self._held.rows.outputs.present, [signal])
        return spent_ms.sum() / ((labels == self._whole.labels).all(axis=1).sum() + 1) ** 2

    def candidate(self, *order: int, highest: np.ndarray | float = 1.0) -> _Candidate:
        """Find high limits on doubt, up to `highest`, that keep within the budget."""
        stages = []
        outcomes = []
        done: tuple[int, ...] = ()
        for wanted in (self._first, *zip(order)):
            if stage := self._stage(wanted, done):
                done += stage
                stages.append(stage)
                outcomes.append(self._outcome(frozenset(done)))
        # Each is (stages, rows), but for the labels' heads.
        labels, share_acted, doubts, spent_ms = map(np.array, zip(*outcomes, strict=True))
        differs = (labels != self._whole.labels).any(axis=-1)
        spent = spent_ms / max(spent_ms[-1].sum(), 1e-30)
        lost = self._whole.share_acted - share_acted

        def stops(limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the index, into (stages, rows), of the first stage that settles each row."""
            goes_on = np.logical_and.accumulate(~(doubts[:-1] <= limits[:, None]))
            return goes_on.sum(axis=0), np.arange(doubts.shape[1])

        def is_over(limits: np.ndarray) -> bool:
            stop = stops(limits)
            too_many_ask = self._weights[0] @ np.maximum(lost[stop], 0) > self._budgets[0]
            return too_many_ask or (self._weights @ differs[stop] > self._budgets).any()

        # All the limits rise together: the more there is left to save, the more doubt a stop is
        # worth. Then each rises alone, since a stage that later ones seldom overturn can take more.
        left = np.maximum(1 - spent[:-1].sum(axis=1), 1e-18)
        limits = np.full(len(left), -1.0)
        for scale in (np.sqrt(left / left[:1]), *np.eye(len(left))[::-1]):
            raised = np.where(scale > 0, _LIMITS[:, None] * scale, -1)
            tried = np.vstack((limits, np.maximum(limits, np.minimum(raised, highest))))
            limits = tried[bisect(tried, False, lo=1, key=is_over) - 1]

        stop = stops(limits)
        plan = replace(self._no_stages, stages=tuple(stages), doubt_limits=limits)
        return _Candidate(plan, spent[stop].sum(), differs[stop].mean(), abs(lost[stop]).mean())

    def _stage(self, wanted: Sequence[int], done: Sequence[int]) -> tuple[int, ...]:
        """Return the signals that run next: those `wanted`, and any that then cost nothing more."""
        is_free = self._costs.free_after([*done, *wanted])
        return tuple(s for s in self._runnable if is_free[s] and s not in done)

    def _decide(self, signals: frozenset[int]) -> _Outcome:
        outputs = self._held.rows.outputs
        shown = outputs.only(np.isin(range(len(outputs.values)), list(signals)))
        scores, used = self._held.scores(shown)
        limits = self._policy.limits(shown.trust(used), self._available)
        judged = limits.judge(scores)
        return _Outcome(
            judged.labels,
            (judged.verdicts == ACT).mean(axis=1),
            np.where(limits.is_enough, self._no_stages.doubt(scores), np.inf),
            self._costs.spent(outputs.present, signals),
        )
