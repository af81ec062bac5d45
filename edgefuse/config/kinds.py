"""The table of kinds. Code asks what a signal's output is like, and never which kind it is."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal[
    "logits", "probabilities", "scores", "detections", "embedding", "value", "category", "history"
]


class Traits(NamedTuple):
    """What sets one kind of signal apart."""

    keys: tuple[str, ...]  # the config keys that it takes, among those that not every kind does
    per_class: bool = False  # its output has a column per class, in an order of its own
    holds_prior: bool = False  # it is a posterior, so it already includes some prior
    is_probability: bool = False  # it lies from 0 to 1, and is calibrated through its logarithm
    is_log_odds: bool = False  # only the differences between its columns mean anything
    is_chance: bool = False  # each column is a probability of its own, and 0 only "below the cut"
    has_boxes: bool = False  # it is each label's best score among a detector's boxes
    can_match: bool = False  # low values for every class are evidence for the `unknown` one
    is_category: bool = False  # it is a name, not numbers
    is_value: bool = False  # it is one number, however many classes there are
    has_gallery: bool = False  # it is a vector, replaced by its similarity to enrolled examples
    is_memory: bool = False  # it takes no reading: it recalls what the other signals said

    @property
    def is_learnt(self) -> bool:
        """Whether only labelled rows can show which class its values favour."""
        return self.is_category or self.is_value


_MODEL = ("model", "crop", "window")
_NAMES = ("classes", "labels", "map")
_POSTERIOR = (*_MODEL, *_NAMES, "trained_prior")
KINDS: dict[Kind, Traits] = {
    "logits": Traits(_POSTERIOR, per_class=True, holds_prior=True, is_log_odds=True),
    "probabilities": Traits(_POSTERIOR, per_class=True, holds_prior=True, is_probability=True),
    "scores": Traits((*_MODEL, *_NAMES, "sigmoid"), per_class=True, can_match=True),
    "detections": Traits(
        ("model", "crop", *_NAMES, "format"),
        per_class=True,
        is_chance=True,
        has_boxes=True,
        can_match=True,
    ),
    "embedding": Traits((*_MODEL, "gallery"), can_match=True, has_gallery=True),
    "value": Traits(_MODEL, is_value=True),
    "category": Traits(("period",), is_category=True),
    "history": Traits(("half_life_s",), is_log_odds=True, is_memory=True),
}
SIGMOID_SCORES = KINDS["scores"]._replace(is_chance=True)
