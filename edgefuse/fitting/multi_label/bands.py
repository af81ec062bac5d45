"""The rule for several labels: for each class, the band of probabilities in which to ask."""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import MISTAKES, Config, Costs, DecisionSpec
from edgefuse.fusion.rule import Rule


def plain_bands(
    config: Config, spec: DecisionSpec, default: float, clearly_favoured: np.ndarray
) -> Rule:
    """Return the part of a rule that needs no rows.

    Under the `default` threshold, a class is not ruled out from `clearly_favoured` (classes,) up.
    """
    classes, given = config.classes, spec.threshold
    written = [given.get(c) if isinstance(given, dict) else given for c in classes]
    yes = np.array([default if own is None else own for own in written])
    is_guarded = np.array([own is None for own in written]) & ~np.isin(classes, [*spec.max_miss])
    is_guarded &= clearly_favoured < 1 - default
    bands = np.array([np.where(is_guarded, clearly_favoured, 1 - yes), np.full_like(yes, 0.5), yes])
    summary = f"Acts on each class's yes or no at {100 * yes[0]:g}% confidence."
    if (yes != yes[0]).any():
        summary = "Acts on each class's yes or no at its own threshold."
    summary += " Asks when the evidence clearly favours a rare class." * bool(is_guarded.any())
    if spec.costs is not None:
        bands = _cheapest(spec.costs, classes)
        summary = "Takes the answer and action of least expected cost, for each class."
    no_guards = np.zeros(0, np.int32), np.zeros((1, 0))
    return Rule(spec, np.zeros((1, 1)), *no_guards, summary=summary, bands=bands[None])


def _cheapest(costs: Costs, classes: tuple[str, ...]) -> np.ndarray:
    """Return bands (3, classes). A no costs `p * miss`, and a yes `(1 - p) * false_alarm`."""
    prices = [[costs.mistakes.get(c, {}).get(m, costs.other) for c in classes] for m in MISTAKES]
    miss, false_alarm = np.maximum(prices, 1e-30)
    ask, cut = np.inf if costs.ask is None else costs.ask, false_alarm / (false_alarm + miss)
    return np.array([np.minimum(ask / miss, cut), cut, np.maximum(1 - ask / false_alarm, cut)])
