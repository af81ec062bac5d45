"""The cut-off at which one limit holds, by binomial tests on held-out rows (Learn then Test)."""

from __future__ import annotations

import math

import numpy as np

from edgefuse.fitting.rules.limits import Limit
from edgefuse.fitting.rules.sample_size import Sample
from edgefuse.fusion.rule import NEVER

CONFIDENCE = 0.9
# Under 1 - CONFIDENCE, since cross-validated rows are not quite independent of each other.
_RISK = 0.09
_STEPS = 400  # the most thresholds that are tested


def rows_needed(max_rate: float) -> int:
    """Return how many rows, all right, it takes to show that a rate is under `max_rate`."""
    return math.ceil(math.log(_RISK) / math.log1p(-max_rate))


def is_shown(failed: np.ndarray, sample: Sample, max_rate: float) -> bool:
    """Whether the share of rows that `failed` is shown to be under `max_rate`."""
    return len(failed) > 0 and _chance(failed, sample, max_rate) <= _RISK


def lowest_threshold(
    confidence: np.ndarray, wrong: np.ndarray, sample: Sample, max_error: float
) -> float:
    """Return the lowest threshold whose error is shown to be under `max_error`, or `NEVER`.

    Thresholds are tested downwards until one fails, which needs no correction for their number.
    The tests start where the confidences predict the smallest p-value, allowing for their overall
    overconfidence and for one error more.
    """
    order = np.argsort(-confidence, kind="stable")
    confidence = confidence[order]
    wrong = wrong[order]
    sample = sample.take(order)
    ends = np.flatnonzero(np.diff(confidence, append=-1))  # a threshold takes every row that ties
    ends = np.unique(ends[np.searchsorted(ends, np.linspace(0, len(order) - 1, _STEPS))])
    total, errors, claimed = (np.cumsum(sample.weights * x) for x in (1, wrong, 1 - confidence))
    # The rows that may act can have too few errors to show a correlation. Brier losses show it.
    may_act = (claimed <= max_error * total) | (total <= total[-1] / 2)
    # Confidences at the cap differ only by rounding, which would pass for independence.
    capped = np.where(confidence > confidence[0] - 1e-6, confidence[0], confidence)
    loss = (~wrong - capped.astype(np.float64)) ** 2
    n_rows = sample.effective_rows(may_act * loss, loss)[ends]
    overconfidence = max((errors[may_act][-1:].sum() + 1) / (claimed[may_act][-1:].sum() + 1), 1)
    predicted = np.minimum(overconfidence * (claimed / total)[ends] + 1 / n_rows, 1)
    start = int(_p_value(n_rows, predicted, max_error).argmin())
    passed = _p_value(n_rows[start:], (errors / total)[ends[start:]], max_error) <= _RISK
    n_passed = len(passed) if passed.all() else int(passed.argmin())
    return float(confidence[ends[start + n_passed - 1]]) if n_passed else NEVER


def highest_guard(
    probability: np.ndarray, missed: np.ndarray, sample: Sample, max_miss: float
) -> float:
    """Return the probability of a class at which to ask, so that its misses stay under `max_miss`.

    The arrays cover the rows of that class; `missed` marks those that would be acted on as another.
    With too few rows it is 0, which always asks.
    """
    order = np.flatnonzero(missed)[np.argsort(probability[missed], kind="stable")]
    rates = np.append(0, np.cumsum(sample.weights[order])) / sample.weights.sum()
    lowest = np.isin(np.arange(len(missed)), order[rates[:-1] < max_miss])
    n_rows = sample.effective_rows(lowest, (1 - probability) ** 2)[-1]
    n_passed = np.count_nonzero(_p_value(n_rows, rates, max_miss) <= _RISK)
    if n_passed > len(order):
        return NEVER
    return float(probability[order[n_passed - 1]]) if n_passed else 0.0


def cut_offs_by_site(
    limit: Limit,
    values: np.ndarray,
    counted: np.ndarray,
    failed: np.ndarray,
    sample: Sample,
    sites: dict[str, np.ndarray],
) -> dict[str, float]:
    """Return the cut-off for each site that needs or can show its own, and under "" for any other.

    Parameters
    ----------
    values : (rows,), which the cut-off is compared with
    counted, failed : bool (rows,), as `Limit.outcomes` gives them before the cut-off
    sites : each one's row indexes
    """
    max_rate = limit.max_rate
    n_needed = rows_needed(max_rate)

    def search(rows: np.ndarray) -> float:
        if len(rows) < n_needed:
            return limit.always_asking
        find = highest_guard if limit.is_miss else lowest_threshold
        return find(values[rows], failed[rows], sample.take(rows), max_rate)

    pooled = search(np.flatnonzero(counted))
    cut_offs = {"": pooled}
    counted_if_pooled = counted & (limit.is_miss or values >= pooled)
    failed_if_pooled = failed & (not limit.is_miss or values < pooled)
    for site, there in sites.items():
        own = search(there[counted[there]])
        rows = there[counted_if_pooled[there]]
        mistakes = failed_if_pooled[rows]
        own_sample = sample.take(rows)
        is_over = mistakes @ own_sample.weights > max_rate * own_sample.weights.sum()
        if is_over and _chance(~mistakes, own_sample, 1 - max_rate) <= _RISK / len(sites):
            # Rows that name no site may come from this one, where the pooled cut-off clearly fails.
            cut_offs[""] = (min if limit.is_miss else max)(cut_offs[""], own)
            cut_offs[site] = own
        elif own != limit.always_asking or (is_over and len(rows) >= n_needed):
            cut_offs[site] = own
    return cut_offs


def _chance(failed: np.ndarray, sample: Sample, max_rate: float) -> float:
    """Return the chance of so few failures, if their true rate were `max_rate`."""
    rate = np.average(failed, weights=sample.weights)
    return float(_p_value(sample.effective_rows(failed)[-1], rate, max_rate))


def _p_value(n_rows: np.ndarray, rate: np.ndarray, max_rate: float) -> np.ndarray:
    """Return the chance of so low a rate in `n_rows`, if the true one were `max_rate`."""
    from scipy.special import betainc

    return betainc(np.maximum(n_rows * (1 - rate), 1e-9), n_rows * rate + 1, 1 - max_rate)
