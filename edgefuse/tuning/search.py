"""Finding the few sets of signals that are worth fitting, without trying them all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Names = frozenset[str]
T = TypeVar("T", bound=Hashable)
_BEST_WITHIN = 4
_BEST_BEYOND = 2
_ALONG_THE_FRONT = 5
WITHIN_REACH = 3  # budgets. Early exit and side-by-side runs can make up this much


class CostAndLoss(NamedTuple):
    cost: float  # as a share of the budget
    loss: float


def promising_sets(
    fixed: Names,
    groups: Sequence[Names],
    score: Callable[[Names], CostAndLoss],
    is_valid: Callable[[Names], bool],
) -> list[Names]:
    """Return about a dozen valid sets that hold `fixed` and some of `groups`, and all of them.

    It is a beam search: each round adds one group to each set on the last round's shortlist. So
    the number of sets scored grows as the square of the number of groups.
    """
    scores = {fixed: score(fixed)}
    beam = [fixed]
    for _ in groups:
        grown = dict.fromkeys(s | group for s in beam for group in groups if not group <= s)
        scores |= {s: score(s) for s in grown if s not in scores}
        beam = _shortlist({s: scores[s] for s in grown})
    kept = _shortlist({s: found for s, found in scores.items() if is_valid(s)})
    return list(dict.fromkeys([*kept, fixed.union(*groups)]))


def pareto_front(scores: dict[T, CostAndLoss]) -> list[T]:
    """Return, cheapest first, those that nothing cheaper equals."""
    front: list[T] = []
    for key in sorted(scores, key=lambda key: scores[key]):
        if not front or scores[key].loss < scores[front[-1]].loss:
            front.append(key)
    return front


def _shortlist(scores: dict[Names, CostAndLoss]) -> list[Names]:
    """Keep the best near the budget, and a few from end to end that show the trade-off."""

    def best(among: Collection[Names], low: float, high: float, count: int) -> list[Names]:
        within = [s for s in among if low < scores[s].cost <= high]
        return sorted(within, key=lambda s: scores[s].loss)[:count]

    front = pareto_front(scores)
    steps = np.linspace(0, len(front) - 1, min(_ALONG_THE_FRONT, len(front))).round()
    kept = [
        *best(scores, -1, 1, _BEST_WITHIN),
        *[s for s in front if scores[s].cost > 1][:1],
        *best(front, 1, WITHIN_REACH, _BEST_BEYOND),
        *(front[int(step)] for step in steps),
    ]
    return list(dict.fromkeys(kept))
