"""What fitting keeps about healthy sensors, and what it costs a signal to be doubted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import reasons
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.ranges import INPUT_PROBLEMS, InputRange, OutputRange
from edgefuse.fusion.rule import Rule
from edgefuse.fusion.shapes import need
from edgefuse.fusion.softmax import log_softmax

# Degrees of doubt. Where two apply, the higher does.
TRUSTED = 0
FAR = 1  # this output counts as if it were at the edge of its range
SUSPECT = 2  # it is discounted
DROPPED = 3  # it is missing, but may still object on behalf of a protected class
OBJECTING = 4  # it is missing, but may still object on behalf of any class
WEIGHTS = np.array([1, 1, 0.25, 0, 0], np.float32)  # of a signal's quality, by degree
IF_TRUSTED = np.array([1, 0, 0, 0, 0], np.float32)
# Why a reading is odd: 0 if it is not, this for a far output, and higher for a model's input.
FAR_CODE = 1
_RARE = 0.5  # of the commonest class's prior


@dataclass(eq=False)
class Norms:
    """How one signal behaved on the fit rows.

    Attributes
    ----------
    outputs : None where any value is possible, as for probabilities and similarities
    step : the mean squared distance between its evidence on two rows of one class
    repeats : whether it often gives exactly the same output, as a category does
    blind : the classes that it could not tell
    leniency : the watch divides the evidence against it by this, so that the fit rows pass
    """

    step: float
    repeats: bool
    outputs: OutputRange | None = None
    blind: tuple[str, ...] = ()
    leniency: float = 1.0


@dataclass(eq=False)
class Health:
    """Rounded summaries of the fit rows, by name, so that they outlast a change of classes."""

    signals: dict[str, Norms]
    inputs: dict[str, InputRange] = field(default_factory=dict)  # by reading

    @property
    def input_problems(self) -> dict[int, tuple[str, str]]:
        """{code: the reading, and the reason that its signals are missing}."""
        found = [(r, reasons.suspect(r, what)) for r in self.inputs for what in INPUT_PROBLEMS]
        return dict(enumerate(found, FAR_CODE + 1))

    def codes_in(self, reason: str, config: Config) -> dict[int, int]:
        """Return {signal index: code}, for each that takes a reading which `reason` names."""
        return {
            s: code
            for code, (reading, problem) in self.input_problems.items()
            if problem in reason
            for s, name in enumerate(config.signals)
            if reading in config.readings_of(name)
        }

    def check(self, config: Config, fuser: Fuser) -> None:
        """Raise a ValueError unless it fits the artifact."""
        maps = dict(zip(config.signals, fuser.maps, strict=True))
        for name, norms in self.signals.items():
            need(name in maps and norms.step > 1e-20 and norms.leniency >= 1, "a signal's norms")
            if norms.outputs is not None:
                norms.outputs.check(maps[name].width)
        for reading, limits in self.inputs.items():
            is_taken = limits.signal in maps and reading in config.readings_of(limits.signal)
            need(is_taken, "an input's range")
            limits.check()


class Protection:
    """The classes that must not slip through because a signal was set aside.

    Those are the costly ones, those under `max_miss`, the `unknown` one, and any that is rare.
    """

    def __init__(self, config: Config, rule: Rule, log_priors: Sequence[np.ndarray]) -> None:
        costs, declared = rule.spec.costs, {config.unknown, *rule.spec.max_miss}
        for name, by_action in costs.mistakes.items() if costs else ():
            if costs and max(by_action.values(), default=0) >= costs.other:
                declared.add(name)
        self._declared = np.array([name in declared for name in config.classes])
        self._rare = np.any([own <= own.max() + np.log(_RARE) for own in log_priors], axis=0)
        self._log_prior = np.min(log_priors, axis=0)

    def objects(self, labels: Any, scores: np.ndarray, face_scores: np.ndarray) -> np.ndarray:
        """Return bool (rows,): where the dropped signals speak for such a class against the label.

        `scores` (rows, classes) are the log-odds without them, and `face_scores` with them.
        """
        own = np.arange(len(labels)), labels
        gain = face_scores - scores
        raised = gain > gain[own][:, None]
        face = log_softmax(face_scores)
        face[own] = -np.inf
        # A rare class must also matter: noise raises one or another of them on every row.
        matters = (face >= self._log_prior) | (face == face.max(axis=1, keepdims=True))
        return (raised & (self._declared | (self._rare & matters))).any(axis=1)
