"""The rates of failure that are claimed: by confidence, by limits, and for classes and signals."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream
from edgefuse.field.monitor.alarm import Rate, band_of
from edgefuse.fusion import reasons
from edgefuse.fusion.spread import CLEAR_EVIDENCE, OUTRANKED_BY, odds_ratios, own_scores

# Shares of the false alarms.
_CONFIDENCE_STAKE = 0.7
_LIMIT_STAKE = 0.15
_CLASS_STAKE = 0.11
_BLIND_STAKE = 0.04
# By how much a class may do worse than in fitting, whose own figures are estimates.
_MISS_TOLERANCE, _MISTAKE_TOLERANCE = 0.1, 0.05
_RULED_OUT = 0.1  # Markov's inequality: at most this share of a class has its odds cut so far
_RIVAL_ROWS = 60  # a positive is ranked among the negatives in so many rows before it
_LEAST_RIVALS = 15


class Labelled(NamedTuple):
    """A fair sample of one stream's rows. Arrays are (rows,), or (rows, classes) from `is_false`.

    Attributes
    ----------
    weights : at most 1, under which actions and questions are sampled alike
    is_false : where a class is known, or presumed, not to be true
    judged, wrong : the yes or no answers that can be judged, and those that were wrong
    positives : where a class was true on a new row, unless that only repeats the row before
    missed : where a no was acted on
    """

    entries: Entries
    stream: Stream
    ids: np.ndarray
    weights: np.ndarray
    is_false: np.ndarray
    judged: np.ndarray
    wrong: np.ndarray
    positives: np.ndarray
    missed: np.ndarray


def confidence_rates(
    own: np.ndarray, confidence: np.ndarray, right: np.ndarray, is_checked: Any, n_bands: int
) -> Iterator[Rate]:
    """Yield that decisions are right as often as they claim, overall and in each band.

    Bets are on each row's own claim, so choosing rows by their confidence does not bias them. A
    row that is not checked is presumed right, and so cannot show that errors are too rare.
    """
    claimed = 1 - confidence
    slack = _slack(confidence)
    stake = _CONFIDENCE_STAKE / 2
    least = (claimed - 2 * slack) * is_checked
    rate = Rate(own, ~right, claimed, "confidence", None, stake, slack=slack, least=least)
    yield rate
    bands = band_of(confidence, n_bands)
    for band in np.unique(bands):
        yield rate._replace(own=own & (bands == band), stake=stake / n_bands, variant=band)


def _slack(confidence: np.ndarray) -> np.ndarray:
    """Return by how much errors may be over what is claimed: 3 points at the ends, 8 at 50%."""
    return 0.03 + 0.1 * np.minimum(confidence, 1 - confidence)


def limit_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield the rule's `max_error` and `max_miss`."""
    entries, description = rows.entries, rows.stream.description
    config, index = description.config, description.class_index
    rule = description.rule(rows.stream.task)
    errors: Any = rule.max_error or {}
    if not isinstance(errors, dict):
        errors = dict.fromkeys(config.classes if config.multi_label else [None], errors)
    acted = entries.acted & rows.judged
    weights = np.ones(1)
    actions = {"": acted}
    if config.multi_label:  # a row that asks about one class still acts on the others
        actions = {"yes": acted & entries.said, "no": acted & ~entries.said}
        weights = rows.weights
    misses = rule.miss_limits(config.classes)
    stake = _LIMIT_STAKE / max(len(errors) * len(actions) + len(misses), 1)
    for name, answer in product(errors, actions):
        columns = slice(None) if name is None else [index[name]]
        own, failed = (x[:, columns].sum(axis=1) > 0 for x in (actions[answer], rows.wrong))
        yield Rate(own, failed, errors[name], "max_error", name, stake, weights, variant=answer)
    for name, classes, limit in misses:
        positives = rows.positives[:, classes].max(axis=1)
        missed = rows.missed[:, classes].min(axis=1)
        yield Rate(positives, missed, limit, "max_miss", name or None, stake, rows.weights)


def class_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield what holds of each class while the calibration does, whatever the rule."""
    entries, description = rows.entries, rows.stream.description
    classes = description.config.classes
    correction = rows.stream.correction
    stake = _CLASS_STAKE / 3 / len(classes)
    claims = entries.said & rows.judged
    evidence = odds_ratios(entries.probabilities, (correction or description.fuser).prior)
    excuses = reasons.SKIPPED, reasons.SUSPECT
    has_every_signal = [all(x.startswith(excuses) for x in why.values()) for why in entries.missing]
    for k in np.flatnonzero(np.any(claims | rows.positives, axis=0)):
        name = classes[k]
        claimed = 1 - entries.probabilities[:, k]
        slack = _slack(claimed) + _MISTAKE_TOLERANCE
        yield Rate(claims[:, k], rows.wrong[:, k], claimed, "mistaken", name, stake, slack=slack)

        positives, missed, odds = (x[:, k] for x in (rows.positives, rows.missed, evidence))
        failed = missed & (odds <= _RULED_OUT)
        rate = Rate(positives, failed, _RULED_OUT, "missed", name, stake, rows.weights)
        yield rate
        # A sensor that has gone blind may instead say nothing at all, and leave the prior to act.
        if correction is None and name in description.overlooked:
            yield rate._replace(
                own=positives & has_every_signal,
                failed=missed & (odds < CLEAR_EVIDENCE),
                claimed=description.overlooked[name] + _MISS_TOLERANCE,
                variant="unseen",
            )


def signal_rates(rows: Labelled) -> Iterator[Rate]:
    """Yield that each signal scores a class's positives above the other rows around them.

    Whatever a blind sensor says, it is unrelated to the class, so a positive ranks at random.
    """
    entries, description = rows.entries, rows.stream.description
    # There is one bet on each row, so several true classes take turns.
    n_true = rows.positives.sum(axis=1)
    turn = rows.ids % n_true.clip(1)
    row = np.arange(len(entries))[:, None]
    k = np.argmax(rows.positives.cumsum(axis=1) > turn[:, None], axis=1, keepdims=True)
    before = row - np.arange(1, _RIVAL_ROWS + 1)  # (rows, rivals)
    is_rival = before >= 0
    before = before.clip(0)
    is_rival &= rows.is_false[before, k]
    # A site that needed a correction is known to differ from the fit rows.
    tolerance = _MISS_TOLERANCE * (2 if rows.stream.correction else 1)
    for s, name in enumerate(description.signatures):
        bounds = description.outranked.get(name)
        # Early exit keeps the hard rows for its later signals, so they would rank too low.
        if not bounds or entries.is_missing(name, reasons.SKIPPED).any():
            continue
        claimed = np.take([bounds.get(one, 1) for one in description.config.classes], k.ravel())
        claimed = claimed + tolerance
        scores, used = own_scores(description.fuser, entries.outputs, s)
        rivals = is_rival * (rows.weights * used)[before]
        n_rivals = rivals.sum(axis=1)
        n_ahead = np.sum(rivals * (scores[before, k] >= scores[row, k]), axis=1)
        # A sensor that was set aside is named as broken. It counts here only where harm was done.
        counts = ~entries.is_missing(name, reasons.SUSPECT) | rows.missed[row, k].ravel()
        can_fail = (n_rivals >= _LEAST_RIVALS) & (claimed < 1 - OUTRANKED_BY)
        own = (n_true > 0) & used & counts & can_fail
        failed = n_ahead > OUTRANKED_BY * n_rivals
        stake = _BLIND_STAKE / len(description.outranked)
        yield Rate(own, failed, claimed, "blind", None, stake, rows.weights, signal=name)
