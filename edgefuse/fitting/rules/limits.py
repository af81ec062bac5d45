"""`max_error` and `max_miss`, as a list of limits on one rate each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.fusion.rule import NEVER
from edgefuse.fusion.softmax import NO, YES


@dataclass(frozen=True)
class Limit:
    """A limit on the mistakes that concern some `classes` of one `head`.

    `max_error` limits the share of actions on those classes that are wrong, and is met by a
    threshold. `max_miss` limits the share of their positives that are acted on as none of them,
    and is met by a guard. The methods take labels and truths as int (rows, heads), -1 for none.

    Attributes
    ----------
    name, answer : for messages. The class, or "" for several; and with `multi_label`, "yes" or "no"
    """

    key: str
    max_rate: float
    head: int
    classes: tuple[int, ...]
    name: str
    answer: str = ""

    @property
    def is_miss(self) -> bool:
        return self.key == "max_miss"

    @property
    def always_asking(self) -> float:
        """The guard or threshold that meets it by never acting."""
        return 0.0 if self.is_miss else NEVER

    def includes(self, labels: np.ndarray) -> np.ndarray:
        """Return bool (rows,): where the label is one of its classes."""
        return np.isin(labels[:, self.head], self.classes)

    def outcomes(self, acted_on: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return bool (rows,) twice: the rows that its rate is taken over, and its mistakes."""
        label = acted_on[:, self.head]
        if self.is_miss:
            return self.includes(truth), (label >= 0) & ~self.includes(acted_on)
        return self.includes(acted_on) & (truth[:, self.head] >= 0), label != truth[:, self.head]


def limits_of(config: Config, spec: DecisionSpec) -> list[Limit]:
    """Return a rule's limits, those about misses first.

    With `multi_label`, a class's yeses and noes are limited apart. Counted together, a rare class's
    many easy noes would hide any number of wrong yeses.
    """
    index = {name: k for k, name in enumerate(config.classes)}
    limits = []
    for name, own, max_rate in spec.miss_limits(config.classes):
        if config.multi_label:
            limits.append(Limit("max_miss", max_rate, own[0], (YES,), name))
        else:
            limits.append(Limit("max_miss", max_rate, 0, tuple(own), name))
    for name, max_rate in max_errors(spec).items():
        classes = (index[name],) if name else tuple(index.values())
        if config.multi_label:
            limits += [
                Limit("max_error", max_rate, k, (own,), config.classes[k], answer)
                for k in classes
                for own, answer in ((NO, "no"), (YES, "yes"))
            ]
        else:
            limits.append(Limit("max_error", max_rate, 0, classes, name))
    return limits


def max_errors(spec: DecisionSpec) -> dict[str, float]:
    """Return `max_error` by class; "" stands for all."""
    if isinstance(spec.max_error, dict):
        return spec.max_error
    return {} if spec.max_error is None else {"": spec.max_error}
