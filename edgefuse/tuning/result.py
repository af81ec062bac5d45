"""What tuning is asked for, and what it finds. Field names are the JSON keys."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from edgefuse.config.spec import Place
from edgefuse.profiling.board import Board


@dataclass(frozen=True)
class Budget:
    """Limits on one decision: its 95th-percentile latency and its mean energy."""

    max_ms: float | None = None
    max_mj: float | None = None

    def share(self, ms: float, mj: float | None) -> float:
        """Return the larger share of a limit that this takes; infinite if energy is unknown."""
        of_time = 0.0 if self.max_ms is None else ms / self.max_ms
        if self.max_mj is None:
            return of_time
        return math.inf if mj is None else max(of_time, mj / self.max_mj)

    def __str__(self) -> str:
        limits = ((self.max_ms, "ms"), (self.max_mj, "mJ"))
        return " and ".join(f"{x:g} {unit}" for x, unit in limits if x) or "no limit"


@dataclass(frozen=True)
class Tolerance:
    """How much a cheaper config may lose: a share of the best loss, or of the given answers."""

    max_worse: float | None = None
    max_changed: float | None = None

    @property
    def share(self) -> float:
        """The one that is set; 0 for neither."""
        return self.max_worse or self.max_changed or 0

    def __str__(self) -> str:
        return f"{100 * self.share:g}% " + ("more loss" if self.max_worse else "of answers changed")


@dataclass(frozen=True)
class Form:
    """A model made cheaper: its height and width, unless as given, and its file if in int8."""

    size: tuple[int, ...] = ()
    int8: str | None = None

    def __str__(self) -> str:
        size = " by ".join(map(str, self.size))
        return " at ".join(filter(None, (self.int8 and "int8", size)))


@dataclass(frozen=True)
class Harm:
    """What a cheaper choice loses on `n_rows` different rows.

    Attributes
    ----------
    share : the rise in the loss, or the answers that changed
    finds_lost : without labels, the share of what was found that no longer is
    bound : the most that either is likely to be on other rows
    """

    share: float
    finds_lost: float | None
    bound: float
    n_rows: int


@dataclass
class Attempt:
    """One form of one model, and its time for a run. It has no `harm` if it saved too little."""

    model: str
    form: Form
    ms: float = 0.0
    harm: Harm | None = None


@dataclass
class Setting:
    """One way to run one model, and what a run took.

    Attributes
    ----------
    place : as a config would list it: the place that was measured, then those to fall back on
    """

    place: tuple[Place, ...]
    threads: int = 1
    p50_ms: float = 0.0
    p95_ms: float = 0.0
    cpu_ms: float = 0.0
    energy_mj: float | None = None

    def __str__(self) -> str:
        first = self.place[0]
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return first.use + (f" ({first.model})" if first.model else "") + threads


@dataclass(frozen=True)
class Quality:
    """How one choice decides on held-out rows.

    Attributes
    ----------
    loss : what the rule in force is judged by, with sensors absent or broken on some rows
    by_fold : the same, in each fold of the cross-validation
    log_loss, right, acts, acts_wrongly : with every sensor as it was recorded
    """

    loss: float
    by_fold: tuple[float, ...]
    log_loss: float
    right: float
    acts: float
    acts_wrongly: float


@dataclass(eq=False)
class Choice:
    """One config whose whole decisions were timed. Without labels it has no `quality`."""

    signals: tuple[str, ...]
    early_exit: float | None
    settings: dict[str, Setting]  # by model
    quality: Quality | None
    p50_ms: float = 0.0
    p95_ms: float = 0.0
    energy_mj: float | None = None
    energy: str = "not measured"  # or "measured", or "estimate"
    cpu_ms: float = 0.0
    forms: dict[str, Form] = field(default_factory=dict)  # by model, for those made cheaper
    harm: Harm | None = None  # under a limit

    @property
    def cost_ms(self) -> float:
        """Its CPU time or, where an accelerator makes that the longer, its latency."""
        is_on_cpu = all(own.place[0].use == "cpu" for own in self.settings.values())
        return self.cpu_ms if is_on_cpu else max(self.cpu_ms, self.p50_ms)

    def __str__(self) -> str:
        text = " + ".join(self.signals) + (" with early exit" if self.early_exit else "")
        text += "".join(f" ({name}: {form})" for name, form in self.forms.items())
        text += f", at {self.p95_ms:.3g} ms"
        if self.energy_mj is not None:
            text += f" and {self.energy_mj:.3g} mJ" + (
                " (estimate)" if self.energy == "estimate" else ""
            )
        return text


@dataclass
class Tuning:
    """Every choice that was tried on one board, and the best within the budget and the limit.

    Attributes
    ----------
    measure : what `Quality.loss` is, in words
    settings : by model as given, each place and thread count that worked
    attempts : under a limit, the cheaper forms in the order tried
    choices : cheapest first
    given : the choice that has every signal, and the models as given
    busy : other programs took so much of the CPU that latency could not be judged
    config : the best choice, as `fit` takes it, with absolute paths
    models : the files of the models as given
    """

    board: Board
    budget: Budget
    limit: Tolerance
    measure: str
    settings: dict[str, list[Setting]]
    attempts: list[Attempt]
    choices: list[Choice]
    given: Choice
    best: Choice
    busy: bool
    config: dict[str, Any] = field(repr=False)
    models: list[str]
    notes: list[str]
