"""A sequential test of a claimed rate of failures, which may be read after every label.

It is an e-detector (Shin, Ramdas and Rinaldo 2023). Each label is a bet that failures are likelier,
or rarer, than claimed. A little fresh stake joins at every step, so a late change is caught nearly
as quickly as an early one. The stakes of all of a site's tests sum to at most 1, so by Ville's
inequality the chance that any ever passes 1 / FALSE_ALARMS is at most that while the claims hold.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

FALSE_ALARMS = 0.05
Test = Literal["confidence", "max_error", "max_miss", "missed", "mistaken", "blind", "sensor"]
AlarmKey = tuple[Test, str | None]
# How many times the odds of a failure may have changed. A bet is placed on each.
_ODDS = (2, 6, 40)
_CONFIDENCE_ODDS = (1.6, 3, 8, 0.4, 0.1)
_KEPT_LABELS = 2000  # from which an alarm says when the change began


@dataclass
class Alarm:
    """What set it off: the labels since the change seems to have begun.

    Attributes
    ----------
    band : of confidence, for that test only
    claimed, observed : the share that was to be right, and the share that was
    first_id, at_id : the decisions at which the change seems to have begun, and it went off
    label : the class, if the test was of one
    signal : the one that is blind, or whose own probabilities were furthest off on those rows
    problem : for the test "sensor", which only `LiveMonitor` gives, what is wrong with it
    """

    band: tuple[float, float] | None
    claimed: float
    observed: float
    n_labels: int
    first_id: int
    at_id: int
    signal: str | None = None
    test: Test = "confidence"
    label: str | None = None
    problem: str | None = None

    @property
    def key(self) -> AlarmKey:
        """Its test, and the signal or class that the test is of."""
        return self.test, self.signal if self.test in ("blind", "sensor") else self.label

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        wrong = f"{1 - self.observed:.0%} of {self.n_labels} labelled"
        limit = f"{100 * (1 - self.claimed):.3g}%"
        if self.test == "blind":
            return (
                f"{self.signal!r} no longer tells the classes apart: it did not pick out {wrong} "
                f"positives, where at most {limit} was expected"
            )
        low, high = self.band or (0, 1)
        claims = (
            f"{self.claimed:.0%} was claimed and {self.observed:.0%} observed over "
            f"{self.n_labels} labels"
        )
        missed = f"{wrong} positives were missed"
        actions = f"{wrong} actions"
        if self.label:
            missed = f"{wrong} positives of {self.label!r} were missed"
            actions += f" on {self.label!r}"
        text = {
            "confidence": f"in the {100 * low:g}-{100 * high:g}% band, {claims}",
            "max_error": f"{actions} were wrong, over the max_error limit of {limit}",
            "max_miss": f"{missed}, over the max_miss limit of {limit}",
            "missed": f"{missed}, where at most {limit} was expected",
            "mistaken": f"where it said {self.label!r}, {claims}",
        }[self.test]
        return f"{text}; {self.signal!r} moved most" if self.signal else text


class Rate(NamedTuple):
    """The claim that each of the rows `own` has `failed` with a chance of `claimed`.

    The first two are bool (rows,). Each number may be an array (rows,) too, but for `stake`.

    Attributes
    ----------
    stake : its share of the false alarms
    weights : at most 1; they undo the oversampling of some rows
    slack : by how much the chance may be over `claimed`
    least : how low it may be, for the test of confidence; other claims only set a limit
    variant : tells apart two claims with the same test and label
    """

    own: Any
    failed: np.ndarray
    claimed: Any
    test: Test
    label: str | None
    stake: float
    weights: Any = 1.0
    slack: Any = 0.0
    least: Any = 0.0
    variant: Hashable = None
    signal: str | None = None


class Bets:
    """Tests one claim. It takes labels in order, any number at a time, in bounded memory."""

    def __init__(self, n_bands: int) -> None:
        """An alarm of confidence names the worst of `n_bands`."""
        self._n_bands = n_bands
        self._log_wealth: Any = -np.inf  # of each bet
        self._n_labels = 0
        self._recent: list[np.ndarray] = []  # a row for each label: as in `add`, then the log gains
        self._is_won = False

    def add(self, ids: np.ndarray, rate: Rate) -> Alarm | None:
        """Add labels; return the alarm if a bet is now won, which happens once at most."""
        given = ids, rate.failed, rate.claimed, rate.weights, rate.slack, rate.least
        labels = np.column_stack(np.broadcast_arrays(*given))[rate.own]
        if self._is_won or not len(labels):
            return None
        _, failed, claimed, weights, slack, least = labels.T[..., None]
        odds = np.array(_CONFIDENCE_ODDS if rate.test == "confidence" else _ODDS)
        null = np.where(odds > 1, claimed + slack, least).clip(0, 1)
        ratios = odds**failed / (1 + null * (odds - 1))
        gains = np.log1p(weights * (ratios - 1))  # (labels, bets)
        # Half of the stake is placed within this many labels. A class's positives may be few.
        half = 100 if rate.test in ("max_miss", "missed", "blind") else 1000
        n = self._n_labels + half + np.arange(len(labels))[:, None]
        stakes = np.log(rate.stake / len(odds) * half / n / (n + 1))
        # wealth[i] = (wealth[i - 1] + stake[i]) * gain[i], unrolled and in logs.
        total = gains.cumsum(axis=0)
        staked = np.logaddexp.accumulate(stakes - total + gains)
        wealth = total + np.logaddexp(self._log_wealth, staked)
        wins = np.flatnonzero(np.logaddexp.reduce(wealth, axis=1) >= -np.log(FALSE_ALARMS))
        self._is_won = bool(len(wins))
        end = wins[0] + 1 if self._is_won else len(labels)
        self._log_wealth = wealth[end - 1]
        self._n_labels += end
        recent = np.vstack((*self._recent, np.hstack((labels, gains))[:end]))
        self._recent = [recent[-_KEPT_LABELS:].copy()]
        if not self._is_won:
            return None
        # The change began where the winning bet's gains since then are greatest.
        best = labels.shape[1] + self._log_wealth.argmax()
        length = recent[::-1, best].cumsum().argmax() + 1
        return self._alarm(recent[-length:], rate)

    def _alarm(self, labels: np.ndarray, rate: Rate) -> Alarm:
        at_id = int(labels[-1, 0])
        n_bands = self._n_bands
        edges = None
        _, failed, claimed, *_ = labels.T
        if rate.test == "confidence":
            bands = band_of(1 - claimed, n_bands)
            worst = int(np.abs(np.bincount(bands, failed - claimed)).argmax())
            labels = labels[bands == worst]
            edges = worst / n_bands, (worst + 1) / n_bands
        ids, failed, claimed, weights, *_ = labels.T
        expected, observed = (1 - float(np.average(x, weights=weights)) for x in (claimed, failed))
        about = rate.signal, rate.test, rate.label
        return Alarm(edges, expected, observed, len(ids), int(ids[0]), at_id, *about)


def band_of(confidence: np.ndarray, n_bands: int) -> np.ndarray:
    return np.minimum((confidence * n_bands).astype(int), n_bands - 1)
