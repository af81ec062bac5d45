"""A sequential test of whether confidence still holds, which may be read after every label.

Each label is a bet that errors are likelier, or rarer, than claimed by more than a tolerance. A
little fresh stake joins at every step, so a late change is caught as quickly as an early one. The
stakes sum to at most 1, so by Ville's inequality their total ever passes 1 / FALSE_ALARMS with
at most that chance while the confidence holds. Bets are on each row's own claim, so choosing rows
by their confidence, as asking and spot checks do, does not bias them.
"""

from __future__ import annotations

from dataclasses import dataclass

FALSE_ALARMS = 0.05
_TOLERANCE, _TOLERANCE_SLOPE = 0.03, 0.1  # 3 points at the ends, and 8 at 50%
_ODDS = (1.6, 3.0, 8.0, 0.4, 0.1)  # how many times the odds of an error may have changed
_STAKE_LABELS = 1000  # half of all stake is placed within this many labels


@dataclass
class Alarm:
    """What set it off: the labels in one band since the change seems to have begun."""

    band: tuple[float, float]
    claimed: float
    observed: float
    n_labels: int
    first_id: int
    at_id: int
    signal: str | None = None

    def __str__(self) -> str:
        low, high = (f"{100 * edge:g}" for edge in self.band)
        return (
            f"in the {low}-{high}% band, {self.claimed:.0%} was claimed and {self.observed:.0%} "
            "observed over "
            f"{self.n_labels} labels" + (f"; {self.signal!r} moved most" if self.signal else "")
        )


class _Bets:
    """The bets on one run of labels, and that run's tally since they last stood at nothing."""

    def __init__(self, share: float) -> None:
        self._share, self._n_labels = share / len(_ODDS), 0
        self.wealth = [0.0] * len(_ODDS)
        self.tally: dict[int, list[float]] = {}  # by band: labels, claimed, right, first id

    def add(self, factors: list[float], band: int, confidence: float, right: bool, id: int) -> None:
        n = self._n_labels = self._n_labels + 1
        stake = self._share * _STAKE_LABELS / ((n + _STAKE_LABELS - 1) * (n + _STAKE_LABELS))
        if max(self.wealth) < 20 * stake:
            self.tally = {}
        self.wealth = [(w + stake) * f for w, f in zip(self.wealth, factors, strict=True)]
        tally = self.tally.setdefault(band, [0, 0.0, 0, id])
        tally[:3] = tally[0] + 1, tally[1] + confidence, tally[2] + right


class DriftTest:
    """Takes labels one at a time, in constant time. Once `alarm` is set it stays."""

    def __init__(self, band_points: int = 10) -> None:
        self._n_bands = 100 // band_points
        self._overall = _Bets(0.5)
        self._bands = [_Bets(0.5 / self._n_bands) for _ in range(self._n_bands)]
        self.alarm: Alarm | None = None

    def add(
        self, confidence: float, right: bool, id: int = 0, is_checked: bool = True
    ) -> Alarm | None:
        """Add a label; return the alarm if this one set it off.

        An unchecked row is only presumed right, so it cannot show that errors are rare.
        """
        if self.alarm is not None:
            return None
        band = min(int(confidence * self._n_bands), self._n_bands - 1)
        slack = _TOLERANCE + _TOLERANCE_SLOPE * min(confidence, 1 - confidence)
        most, least = min(1 - confidence + slack, 1), max(1 - confidence - 2 * slack, 0)
        factors = []
        for odds in _ODDS:
            error = most if odds > 1 else least * is_checked
            factors.append((1 if right else odds) / (1 + error * (odds - 1)))
        for bets in (self._overall, self._bands[band]):
            bets.add(factors, band, confidence, right, id)
            if sum(bets.wealth) >= 1 / FALSE_ALARMS:
                worst, (n, claimed, hits, first) = max(
                    bets.tally.items(), key=lambda item: abs(item[1][1] - item[1][2])
                )
                edges = (worst / self._n_bands, (worst + 1) / self._n_bands)
                self.alarm = Alarm(edges, claimed / n, hits / n, int(n), int(first), id)
                return self.alarm
        return None
