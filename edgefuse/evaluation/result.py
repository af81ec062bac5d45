"""What an evaluation holds. Field names are the JSON keys, and every rate is a fraction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

_ODDS_TOLERANCE = 1.5  # beyond chance, as a factor on the odds of a rare outcome
Interval = tuple[float, float]  # 95%
CutOffs = tuple[float | None, float | None]  # cleared up to, and flagged from; None for never


@dataclass
class Bin:
    """One bar of a reliability diagram, with the interval of `observed`."""

    low: float
    high: float
    n_rows: int
    claimed: float
    observed: float
    interval: Interval

    @property
    def is_too_sure(self) -> bool:
        """Whether the outcome that it all but rules out comes true far more often than claimed."""
        claimed = self.claimed
        observed = self.observed
        low = self.interval[0]
        if claimed > 0.5:
            claimed = 1 - claimed
            observed = 1 - observed
            low = 1 - self.interval[1]
        # Stretched to about 99.9% on a log scale, since many bins are looked at.
        least = observed * (low / observed) ** 1.7 if observed > 0 else 0.0
        return claimed < 0.05 and least > _ODDS_TOLERANCE * claimed


@dataclass
class Scores:
    """How good some probabilities are, on the rows that have them.

    Attributes
    ----------
    ece_if_calibrated : what perfectly calibrated claims would score on this many rows
    ece_limit : what they would stay under 95% of the time
    intervals : by the name of each score
    reliability : the bins behind ECE and MCE
    curve : bins joined so that they rise. For a yes-or-no question they are of the probability
        of yes, from 0 to 1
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
    curve: list[Bin]


@dataclass
class SignalScores:
    """A signal alone. `raw` is None for a category or history; both are if it is never present."""

    raw: Scores | None
    calibrated: Scores | None


@dataclass
class Detection:
    """One class against the rest. A figure is None where no row bears on it.

    Attributes
    ----------
    n_positive, n_negative, n_true_positive, n_false_positive : counts, never reweighted
    prevalence : the share of rows that are positive, at the declared prior if there is one
    curve : (threshold, false positive rate, sensitivity, interpolated precision)
    sensitivity, specificity, ppv, npv : of the label, whatever the action
    caught : the share of positives that are not missed: flagged, or left to a person
    escapes_per_1000 : positives that are passed with no person asked, per 1,000 rows
    false_rejects_per_1000 : negatives that are acted on as positive
    questions_per_1000 : rows that are not acted on
    """

    n_positive: int
    n_negative: int
    n_true_positive: int
    n_false_positive: int
    prevalence: float
    intervals: dict[str, Interval]
    curve: list[tuple[float, float, float, float]]
    auroc: float | None = None
    average_precision: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    ppv: float | None = None
    npv: float | None = None
    caught: float | None = None
    escapes_per_1000: float | None = None
    false_rejects_per_1000: float | None = None
    questions_per_1000: float | None = None


@dataclass
class Part:
    """The rows of one site or task."""

    fused: Scores
    signals: dict[str, SignalScores]
    detection: dict[str, Detection]
    of_interest: Detection | None
    outcome: Tally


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
    """What one signal adds. The changes are the system's when it goes without the signal.

    Attributes
    ----------
    acted_change, acted_wrongly_change : as shares of all rows, under the rule in force
    cost_change : in the rule's mean cost, if it has `costs`
    ms, memory_mb, energy_mj : of one run of the signal
    ms_change, energy_mj_change : in the mean decision; early exit can make them positive
    """

    accuracy_alone: float | None
    accuracy_change: float
    accuracy_interval: Interval
    log_loss_change: float
    log_loss_interval: Interval
    verdict: Literal["keep", "cut", "too few rows", "cannot be judged"]
    reason: str
    acted_change: float
    acted_wrongly_change: float
    cost_change: float | None
    ms_change: float
    energy_mj_change: float
    restates: str | None = None
    correlation: float | None = None
    permission: str | None = None
    personal_data: bool = False
    ms: float | None = None
    memory_mb: float | None = None
    energy_mj: float | None = None


@dataclass
class RivalScores:
    """One way of fusing, in the head-to-head table."""

    accuracy: float
    log_loss: float
    ece: float


@dataclass
class LimitCheck:
    """A limit that the rule sets, such as `max_error`, and what these rows show.

    `site` is None for all the rows. It is `broken` if chance cannot explain the excess, and
    "met" only if the whole interval is within the limit.
    """

    name: str
    site: str | None
    limit: float
    observed: float
    interval: Interval
    broken: bool
    verdict: Literal["met", "not met", "too few rows to tell"]


@dataclass
class Mistake:
    """A wrong label. `misled_by` names the signals that gave the same one on their own."""

    row: str
    site: str | None
    true: str
    label: str
    confidence: float
    action: str
    misled_by: list[str]


@dataclass
class Tally:
    """What the decisions came to: on all the rows, at one site, or with a sensor in some state.

    Attributes
    ----------
    accuracy, acted, acted_wrongly : as shares of the answers: rows, or each yes or no of a row
    to_person, wrong_rows : the shares of rows not wholly acted on, and with any wrong action
    escaped : the share of positives that is passed with no person asked; None with no positives
    unlabelled : the share of positives whose label misses them, whatever the action
    noticed : the share of rows on which a broken sensor was discounted or left out
    intervals : by name. Where a fault was tried in several ways, they take in every try
    worst : by name, the highest figure of any try. The fields themselves are means
    """

    n_rows: int
    accuracy: float
    confidence: float
    log_loss: float
    acted: float
    acted_wrongly: float
    to_person: float
    wrong_rows: float
    intervals: dict[str, Interval]
    worst: dict[str, float]
    escaped: float | None = None
    unlabelled: float | None = None
    noticed: float | None = None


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
    promises: list[LimitCheck]


@dataclass
class Evaluation:
    """An artifact on one set of labelled rows.

    Attributes
    ----------
    uncalibrated : the signals at face value, multiplied together
    rivals : by "recorded" and "dropped", then by rule
    models : the SHA-256 of each
    reweighted : whether the rows stand for the declared prior, and not for their own mix
    notes : what was left out of the rows, or assumed about them
    health : by signal, what fault detection found wrong with it in these rows
    interest, of_interest : the classes that matter most, and how well they are found as one
    detection : by class, for those of interest and, with several labels, the others
    confusion : rows by true class, then by label, with abstentions last; never reweighted. None
        for several labels, or for hundreds of classes
    sensors : by reading, then by "working", "absent" or the name of a fault
    cut_offs : by class, the highest probability that is cleared and the lowest that is flagged,
        with every signal present and no person asked. Empty where the rule has none
    spare_sensors : the readings all of whose signals could be cut
    unchecked_actions : how many actions a log holds, if it has no fair sample of them; else 0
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
    rivals: dict[str, dict[str, RivalScores]]
    multi_label: bool
    reweighted: bool
    notes: list[str]
    health: dict[str, str]
    interest: list[str]
    of_interest: Detection | None
    detection: dict[str, Detection]
    confusion: list[list[int]] | None
    confusion_when_acting: list[list[int]] | None
    mistakes: list[Mistake]
    sensors: dict[str, dict[str, Tally]]
    outcome: Tally
    cut_offs: dict[str, CutOffs]
    spare_sensors: list[str]
    unchecked_actions: int
    sites: dict[str, Part]
    tasks: dict[str, Part]

    @property
    def is_binary(self) -> bool:
        """Whether the question is yes or no, so that each curve is of the probability of yes."""
        return self.multi_label or len(self.interest) == len(self.classes) - 1

    @property
    def untested(self) -> list[str]:
        """The classes of interest of which there is no row."""
        return [name for name in self.interest if not self.classes[name].n_rows]
