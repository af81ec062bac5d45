"""What an evaluation holds. Field names are the JSON keys, and every rate is a fraction."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

ENOUGH_ROWS = 100
_TOLERANCE = 0.015  # of ECE, beyond what chance alone would give
Interval = tuple[float, float]  # 95%


@dataclass
class Bin:
    """One bar of a reliability diagram, with the interval of `observed`."""

    low: float
    high: float
    n_rows: int
    claimed: float
    observed: float
    interval: Interval


@dataclass
class Scores:
    """How good some probabilities are, on the rows that have them.

    Attributes
    ----------
    ece_if_calibrated : what perfectly calibrated claims would score on this many rows
    ece_limit : what they would stay under 95% of the time
    intervals : by the name of each score
    """

    n_rows: int
    accuracy: float
    confidence: float
    log_loss: float
    brier: float
    ece: float
    mce: float
    ece_if_calibrated: float
    ece_limit: float
    intervals: dict[str, Interval]
    reliability: list[Bin]

    @property
    def holds(self) -> bool:
        return self.ece <= self.ece_limit + _TOLERANCE


@dataclass
class SignalScores:
    """A signal alone. `raw` is None for a category or history, and both are if it never spoke."""

    raw: Scores | None
    calibrated: Scores | None


@dataclass
class Part:
    """The rows of one site or task."""

    fused: Scores
    signals: dict[str, SignalScores]


@dataclass
class ClassScores:
    """One class: `claimed` and `precision` cover the rows labelled as it; `ece` its own column."""

    n_rows: int
    recall: float | None
    n_labelled: int
    claimed: float | None
    precision: float | None
    ece: float
    missed_by_acting: float | None


@dataclass
class Lift:
    """What one signal adds. The changes are the system's when it goes without the signal."""

    accuracy_alone: float | None
    accuracy_change: float
    accuracy_interval: Interval
    log_loss_change: float
    log_loss_interval: Interval
    verdict: Literal["keep", "cut", "too few rows"]
    reason: str
    restates: str | None = None
    correlation: float | None = None
    permission: str | None = None
    personal_data: bool = False
    ms: float | None = None
    memory_mb: float | None = None
    energy_mj: float | None = None


@dataclass
class Standing:
    """One way of fusing, in the head-to-head table."""

    accuracy: float
    log_loss: float
    ece: float


@dataclass
class Actions:
    """What the rule in force did.

    Attributes
    ----------
    shares : of rows, by action
    error, interval : among the rows acted on
    curve : (threshold, share acted on, error among those)
    """

    rule: str
    shares: dict[str, float]
    error: float | None
    interval: Interval | None
    worst_group: tuple[str, float] | None
    mean_cost: float | None
    curve: list[tuple[float, float, float]]


@dataclass
class Evaluation:
    """An artifact on one set of labelled rows.

    Attributes
    ----------
    uncalibrated : the signals at face value, multiplied together
    rivals : by "recorded" and "dropped", then by rule
    models : the SHA-256 of each
    """

    calibrated: bool
    fitted_on_these_rows: bool
    data: str
    n_groups: int | None
    artifact_id: str
    fitted_on: str
    models: dict[str, str]
    fused: Scores
    uncalibrated: Scores | None
    signals: dict[str, SignalScores]
    classes: dict[str, ClassScores]
    actions: Actions
    lift: dict[str, Lift]
    rivals: dict[str, dict[str, Standing]]
    sites: dict[str, Part] = field(default_factory=dict)
    tasks: dict[str, Part] = field(default_factory=dict)

    @property
    def trustworthy(self) -> bool:
        """Whether these rows show that the confidence can be trusted."""
        is_fair = not self.fitted_on_these_rows and self.fused.n_rows >= ENOUGH_ROWS
        return self.calibrated and is_fair and self.fused.holds
