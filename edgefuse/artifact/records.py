"""The smaller parts of an artifact: what `fit` reported, and what `recalibrate` added."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from edgefuse.fusion.rule import Rule


@dataclass(eq=False)
class SummaryRow:
    """A signal or the fusion before and after calibration, on rows that were not fitted on."""

    name: str
    n_rows: int
    accuracy_after: float
    ece_after: float
    accuracy_before: float | None = None  # a category has no "before"
    ece_before: float | None = None
    f1_after: float | None = None  # with `multi_label`, where the others count each yes or no
    f1_before: float | None = None


@dataclass(eq=False)
class FitReport:
    """What `fit` found and chose.

    Attributes
    ----------
    n_rows : labelled rows fitted on; 0 for an uncalibrated artifact
    chosen : by signal, and under "fusion" and "early exit", what was chosen, in words
    fingerprint : uint32, hashes of a few fit rows, by which `evaluate` knows them again
    signal_rows : by signal, the labelled rows that it had
    refit_of : the id of the artifact that it was fitted `--from`
    """

    n_rows: int = 0
    data: str = ""
    chosen: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    summary: tuple[SummaryRow, ...] = ()
    fingerprint: np.ndarray | None = None
    signal_rows: dict[str, int] = field(default_factory=dict)
    refit_of: str | None = None


@dataclass(eq=False)
class Correction:
    """A recalibration for one site and task; "" stands for any.

    Attributes
    ----------
    weights, offset : (classes, classes) or a diagonal, and (classes,), as for `Fuser.compose`
    rules : the renewed decision rules, by task
    id : a name that outlives `enroll`, by which the monitor knows that a site has not changed
    """

    site: str
    task: str
    weights: np.ndarray
    offset: np.ndarray
    rules: dict[str, Rule]
    n_rows: int = 0
    id: str = ""

    def __post_init__(self) -> None:
        self.id = self.id or f"{zlib.crc32(self.weights.tobytes() + self.offset.tobytes()):08x}"


class _Scoped(Protocol):
    site: str
    task: str


Scoped = TypeVar("Scoped", bound=_Scoped)


def most_specific(corrections: Iterable[Scoped], site: str, task: str) -> Scoped | None:
    """Return the correction that applies at a site for a task."""
    by_scope = {(c.site, c.task): c for c in corrections}
    scopes = ((site, task), (site, ""), ("", task), ("", ""))
    return next((by_scope[scope] for scope in scopes if scope in by_scope), None)
