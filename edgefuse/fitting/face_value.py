"""What the config alone says about each signal, and the fuser that follows from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.config.spec import Config, FusionSpec, SignalSpec
from edgefuse.errors import ConfigError
from edgefuse.fitting.prior import declared_log_prior
from edgefuse.fusion.classes import columns_by_class, comparing, subsets_for
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.stack import Term

FACE_ZERO = 1e-9  # keeps a probability of 0 from being infinite in log-odds
CUT_ZERO = 1e-2  # a detector's 0 means only "below its cut"
# Until there are rows, 0.1 of cosine is worth 2 in log-odds, and a match starts at 0.5.
_COSINE_SCALE = 20.0
_COSINE_MATCH = 0.5
# With several labels, a score too says yes from 0.5, as steeply as a probability does there.
_SCORE_SCALE = 4.0
# Context may rule a label out, but being common at a site does not make a faint sound a bird.
_ONLY_LOWERS = np.array([[-100, 0], [-100, 0]], np.float32)
_UNFITTED_CAP = 0.999
_SILENCE = -1e-3  # log-odds just under even, so that a class is not a label until something says so


@dataclass
class UnfittedSignal:
    """A signal before any fitting.

    Attributes
    ----------
    map : gives one feature per class, 0 for a class that the signal has no column for
    knows : bool (classes,), the classes that it gives evidence about
    stranger : the `unknown` class, if this signal speaks for it by matching no other
    log_trained_prior : (classes,), as declared; 0 outside `knows`
    multi_label : each class has its own log-odds, and so has any prior
    """

    index: int
    spec: SignalSpec
    map: SignalMap
    knows: np.ndarray
    stranger: int | None
    log_trained_prior: np.ndarray | None
    multi_label: bool = False

    @property
    def has_column(self) -> np.ndarray:
        """Bool (classes,): those that it knows, and that have a column of its output."""
        return self.knows if self.map.take is None else self.knows & (self.map.take >= 0)

    @property
    def holds_prior(self) -> bool:
        """Whether its output is a belief, with some prior already inside it."""
        return self.spec.traits.holds_prior or (self.multi_label and self.map.odds)

    def face_value(self, log_prior: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the scale and offset (classes,) that take the features at their word."""
        offset = np.zeros(len(log_prior), np.float32)
        if self.holds_prior:
            inside = log_prior if self.log_trained_prior is None else self.log_trained_prior
            offset -= inside * self.knows
        scale = _COSINE_SCALE if self.spec.traits.has_gallery else 1.0
        if self.multi_label and self.spec.traits.can_match and not self.holds_prior:
            scale = max(scale, _SCORE_SCALE)
            offset -= (scale * _COSINE_MATCH + log_prior) * self.knows
        if self.stranger is not None and not self.map.odds:
            offset[self.stranger] = scale * _COSINE_MATCH
        return scale, offset


def uncalibrated_fuser(
    config: Config, widths: Sequence[int], galleries: Mapping[str, Gallery]
) -> Fuser:
    """Return the fuser before fitting: outputs at face value, unit weights and no overlap.

    `widths` holds the numbers in each signal's output: 0 for a category, and for an embedding
    the size of its gallery.
    """
    signals = describe(config, widths, galleries)
    log_prior = declared_log_prior(config.prior or "flat", config.classes, config.multi_label)
    maps = [signal.map for signal in signals]
    if config.multi_label and config.prior is None:
        log_prior += _SILENCE
        maps = [
            replace(own, curve=_ONLY_LOWERS) if s.spec.context and s.holds_prior else own
            for s, own in zip(signals, _without_vetoes(signals), strict=True)
        ]
    no_overlap = np.zeros(len(signals), np.float32)
    terms = [
        Term(np.full_like(log_prior, scale), offset, no_overlap)
        for scale, offset in (signal.face_value(log_prior) for signal in signals)
    ]
    return build_fuser(config, signals, log_prior, maps, terms)


def raw_fuser(config: Config, widths: Sequence[int], galleries: Mapping[str, Gallery]) -> Fuser:
    """Return the fuser under which each signal alone says exactly what its output says."""
    signals = {n: replace(s, trained_prior=None, quality=1.0) for n, s in config.signals.items()}
    return uncalibrated_fuser(
        replace(config, signals=signals, prior="flat", fusion=FusionSpec()), widths, galleries
    )


def has_face_value(config: Config, raw: Fuser) -> list[bool]:
    """Return whether each signal, then their product, claims anything before it is fitted."""
    each = []
    has_raw_score = False
    for spec, own in zip(config.signals.values(), raw.maps, strict=True):
        traits = spec.traits
        is_raw = own.width == 1 and not (traits.holds_prior or config.multi_label)
        each.append(traits.has_gallery or (traits.per_class and not is_raw))
        has_raw_score |= traits.per_class and is_raw
    return [*each, any(each) and not has_raw_score]


def _without_vetoes(signals: Sequence[UnfittedSignal]) -> list[SignalMap]:
    """Let one detector's yes outweigh the others' noes, since each can miss what is there."""
    detectors = [signal for signal in signals if signal.spec.traits.is_chance]
    n_others = int(np.max(sum(signal.knows for signal in detectors))) - 1
    curve = np.array([[-1, -1e-3, 0, 20], [-1, -1e-3, n_others + 0.01, n_others + 20]], np.float32)
    return [
        replace(s.map, curve=curve) if n_others > 0 and s.spec.traits.is_chance else s.map
        for s in signals
    ]


def build_fuser(
    config: Config,
    signals: Sequence[UnfittedSignal],
    log_prior: np.ndarray,
    maps: Sequence[SignalMap],
    terms: Sequence[Term],
) -> Fuser:
    """Return a fuser with these parameters, and the rest as the config declares them."""
    return Fuser(
        log_prior,
        tuple(maps),
        tuple(terms),
        quality=np.array([signal.spec.quality for signal in signals], np.float32),
        cap=config.fusion.cap or _UNFITTED_CAP,
        subsets=subsets_for(np.array([signal.knows for signal in signals])),
        sharpness=np.ones(2, np.float32) if config.fusion.pool == "linear" else None,
        multi_label=config.multi_label,
    )


def describe(
    config: Config, widths: Sequence[int], galleries: Mapping[str, Gallery]
) -> list[UnfittedSignal]:
    """Return each signal's columns and declared prior, laid out by the config's classes."""
    index = {name: k for k, name in enumerate(config.classes)}
    return [
        _describe(config, s, name, widths[s], galleries.get(name), index)
        for s, name in enumerate(config.signals)
    ]


def _describe(
    config: Config, s: int, name: str, width: int, gallery: Gallery | None, index: dict[str, int]
) -> UnfittedSignal:
    spec = config.signals[name]
    n_classes = len(index)
    multi_label = config.multi_label
    if spec.traits.is_learnt:
        # With no rows to learn from, a category is unseen and a value's curves are level.
        level = np.zeros((1, n_classes), np.float32)
        signal_map = SignalMap(0, table=level[:0])
        if spec.traits.is_value:
            signal_map = SignalMap(1, knots=np.zeros(1, np.float32), heights=level)
        return UnfittedSignal(
            s, spec, signal_map, np.ones(n_classes, bool), None, None, multi_label
        )

    names = config.classes_of(name)
    columns = np.array([index.get(own, -1) for own in names])  # -1 for a removed class
    if gallery is not None:
        signal_map = comparing(SignalMap(width), gallery, n_classes)
        columns = np.unique(gallery.classes)
    elif width == len(names) or ((width, len(names)) == (1, 2) and not multi_label):
        odds = spec.traits.is_chance or (multi_label and spec.traits.is_probability)
        zero = FACE_ZERO if spec.traits.is_probability else CUT_ZERO if odds else None
        speaks_for = columns[-width:] if zero is None or odds else columns
        signal_map = SignalMap(width, zero=zero, odds=odds)
        if not np.array_equal(speaks_for, range(n_classes)):
            signal_map.take = columns_by_class(speaks_for, n_classes)
    else:
        raise ConfigError(
            f"signals.{name}: its output holds {width} numbers, but it has {len(names)} classes. "
            "List the classes of its columns under its own `classes`."
        )

    knows = columns_by_class(columns, n_classes) >= 0
    stranger = None
    if spec.traits.can_match and config.unknown and not knows[index[config.unknown]]:
        stranger = index[config.unknown]
        knows[stranger] = True
    if spec.traits.can_match and spec.map is not None and not multi_label:
        knows[:] = True  # finding none of its labels speaks for the classes that have none
    inside = None
    if spec.trained_prior is not None:
        inside = np.zeros(n_classes, np.float32)
        declared = declared_log_prior(spec.trained_prior, names, multi_label)
        inside[columns[columns >= 0]] = declared[columns >= 0]
    elif spec.calibrator == "none" and config.prior is not None:
        # An uncalibrated output is taken at its word under the prior that will apply.
        inside = declared_log_prior(config.prior, config.classes, multi_label) * knows
    return UnfittedSignal(s, spec, signal_map, knows, stranger, inside, multi_label)
