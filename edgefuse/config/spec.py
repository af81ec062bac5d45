"""Plain dataclasses that describe the signals and the decision. Field names are the YAML keys."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from edgefuse.config.kinds import KINDS, SIGMOID_SCORES, Kind, Traits
from edgefuse.errors import ReadingError

Calibrator = Literal["auto", "none", "temperature", "platt", "isotonic", "matrix"]
# In the order in which Pillow numbers them.
Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Format = Literal[
    "ssd",
    "yolov5",
    "yolov8",
    "yolox",
    "yolo_nas",
    "obb",
    "end2end",
    "rtdetr",
    "rtdetr_scores",
    "rtdetr_logits",
    "detr",
    "rfdetr",
    "deim",
    "ultraface",
]

# Columns of a data file that are not readings.
ROW_COLUMNS = ("label", "group", "site", "task", "time")
QUALITY_SUFFIX = ".quality"
NORMAL_NAMES = ("good", "ok", "pass", "normal", "healthy", "benign", "negative")
NORMAL_SHARE = 0.8  # of the prior, from which a class is the normal one whatever its name
MISTAKES = ("miss", "false_alarm")  # of each class in `costs`, with `multi_label`
OUTPUT_SUFFIX = ".output"
CROP_SUFFIX = ".crop"
FLOAT_BITS = 32  # as `input.bits`: samples from -1 to 1


@dataclass
class InputSpec:
    """How a reading becomes a model's input: (x - mean) / std, then shaped and quantised.

    `fit` fills in what is None from the model's metadata, its family and the fit rows.
    """

    mean: tuple[float, ...] | None = None  # one value, or one per channel
    std: tuple[float, ...] | None = None
    channels: Literal["rgb", "bgr"] | None = None  # the order that the model wants from a picture
    layout: Literal["auto", "nhwc", "nchw"] = "auto"  # the model's
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    size: tuple[int, ...] = ()  # of the axes that the model leaves open
    stride: int | None = None  # a letterbox pads each side only to a multiple of this; 0: to `size`
    sample_rate_hz: int | None = None  # sound at another rate is resampled
    quantised: bool | None = None  # readings are already in the model's integer units
    media: Literal["picture", "sound"] | None = None  # None: arrays reach the model as they are
    bits: int | None = None  # 8, 16 or 32: the depth of pixels or samples that the scaling expects
    pixel_mean: tuple[float, ...] | None = None  # in place of `mean` and `std`, for 8-bit pixels
    pixel_std: tuple[float, ...] | None = None
    fill: int | None = None  # the grey of a letterbox's bars
    takes_nan: bool | None = None  # the model fills in missing features itself
    resample: Resample | None = None  # Pillow's filter, in place of OpenCV's bilinear
    crop_share: float | None = None  # the middle part of each side that is kept
    needs_rate: bool | None = None  # sound with a rate is refused while the model's is unknown
    mix: bool | None = None  # False: a one-channel model runs on each channel of a sound


@dataclass
class WindowSpec:
    """How a sound that is longer than the model takes is cut up, and the outputs joined."""

    hop_s: float | None = None  # default: half a window
    pool: Literal["mean", "max"] | None = None  # default: max with `multi_label`, else mean

    def join(self, outputs: Any) -> np.ndarray:
        """Pool outputs (windows, width) into (width,)."""
        return np.max(outputs, axis=0) if self.pool == "max" else np.mean(outputs, axis=0)


@dataclass
class Place:
    """One back end to try a model on. In YAML a bare name stands for `{use: NAME}`."""

    use: str  # cpu, gpu, npu, or a known provider or delegate
    options: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # a build of the model for this back end only, as for an Edge TPU


@dataclass
class SignalCost:
    """What a signal costs, as declared by the user."""

    ms: float | None = None  # time per reading, for early exit; replaces the measured time
    permission: str | None = None
    personal_data: bool = False


@dataclass
class CropSpec:
    """A detector whose boxes a signal's model sees, one at a time. Most keys are `SignalSpec`'s."""

    model: str
    label: tuple[str, ...] | None = None  # the labels that count; default: all
    min_score: float | None = None  # default: its family's
    pad: float = 0.0  # added on each side, as a share of the box
    labels: tuple[str, ...] | None = None
    format: Format | None = None
    input: InputSpec = field(default_factory=InputSpec)
    constants: dict[str, tuple[float, ...]] = field(default_factory=dict)
    place: tuple[Place, ...] = (Place("cpu"),)
    threads: int = 1
    timeout_ms: float | None = None
    cost: SignalCost = field(default_factory=SignalCost)

    def detector(self, reading: str) -> SignalSpec:
        """Return the signal that this detector would be on its own."""
        return SignalSpec("detections", reads=reading, **_detector_keys(self))

    def with_detector(self, spec: SignalSpec) -> CropSpec:
        """Return this crop with a changed `detector`."""
        return replace(self, **_detector_keys(spec))


def _detector_keys(spec: CropSpec | SignalSpec) -> dict[str, Any]:
    crop_only = ("label", "min_score", "pad")
    return {
        key.name: getattr(spec, key.name) for key in fields(CropSpec) if key.name not in crop_only
    }


@dataclass
class SignalSpec:
    """One source of evidence. Its name is its key in `Config.signals`."""

    kind: Kind
    model: str | None = None
    # A reading; {model input: reading}; or readings that lie side by side in one input.
    reads: str | dict[str, str] | tuple[str, ...] | None = None
    input: InputSpec = field(default_factory=InputSpec)
    inputs: dict[str, InputSpec] = field(default_factory=dict)  # by model input, over `input`
    constants: dict[str, tuple[float, ...]] = field(default_factory=dict)  # by model input
    state: dict[str, str] = field(default_factory=dict)  # {model input: output that feeds it}
    keep_state: bool = False  # carry state from one reading to the next; default: reset it
    output: str | None = None
    place: tuple[Place, ...] = (Place("cpu"),)
    threads: int = 1
    timeout_ms: float | None = None
    max_age_s: float | None = None
    classes: tuple[str, ...] | None = None  # its own column order, or only some classes
    gallery: str | None = None
    period: float | None = None
    half_life_s: float | None = None  # for `history`; default: fitted
    missing_value: str | None = None  # text, so that it serves categories and numbers alike
    range: tuple[float, ...] | None = None
    quality: float = 1.0
    context: bool = False
    required: bool = False
    calibrator: Calibrator = "auto"
    trained_prior: Literal["flat"] | dict[str, float] | tuple[float, ...] | None = None
    cost: SignalCost = field(default_factory=SignalCost)
    labels: tuple[str, ...] | None = None  # the names of its columns, which need not be classes
    map: dict[str, tuple[str, ...]] | None = None  # {class: labels}; `fit` makes it complete
    sigmoid: bool | None = None  # each of its `scores` is a probability of its own
    format: Format | None = None
    crop: CropSpec | None = None
    window: WindowSpec | None = None

    @property
    def traits(self) -> Traits:
        return SIGMOID_SCORES if self.sigmoid else KINDS[self.kind]

    @property
    def is_evidence(self) -> bool:
        """Whether it can support a decision alone, as context and history cannot."""
        return not (self.context or self.traits.is_memory)


@dataclass
class FusionSpec:
    """How evidence is pooled."""

    cap: float | None = None  # default (n + 1) / (n + 2) for n fit rows
    min_signals: int = 1
    min_quality: float = 0.0  # the least total quality of the usable signals
    early_exit: float | None = None
    pool: Literal["log", "linear"] = "log"
    final: Literal["none", "temperature", "platt"] = "none"


@dataclass
class Costs:
    """The cost of asking, and of each mistake as {true class: {class acted on: cost}}."""

    ask: float | None = None  # None: never ask
    mistakes: dict[str, dict[str, float]] = field(default_factory=dict)
    other: float = 1.0  # any mistake that is not listed


@dataclass
class DecisionSpec:
    """When to act, ask or block. With no rule given, the threshold is 0.9."""

    threshold: float | dict[str, float] | None = None  # for all classes, or by class
    costs: Costs | None = None
    max_error: float | dict[str, float] | None = None  # for all classes, or by class acted on
    max_miss: float | dict[str, float] = field(default_factory=dict)  # as `miss_limits` says
    block_below: float | None = None
    checks: tuple[str, ...] = ()
    spot_check: float | None = None
    tasks: dict[str, DecisionSpec] = field(default_factory=dict)
    normal: str | None = None  # `fit` fills it in where `max_miss` is one number

    @property
    def has_limits(self) -> bool:
        """Whether it sets `max_error` or `max_miss`."""
        return self.max_error is not None or bool(self.max_miss)

    def miss_limits(self, classes: Sequence[str]) -> list[tuple[str, list[int], float]]:
        """Return each `max_miss` as (name, indexes of the classes that it covers, limit).

        One number covers all classes but the normal one, taken together, and its name is "".
        """
        if isinstance(self.max_miss, dict):
            return [(name, [classes.index(name)], limit) for name, limit in self.max_miss.items()]
        others = [k for k, name in enumerate(classes) if name != self.normal]
        return [("", others, self.max_miss)] if self.normal else []


@dataclass
class Config:
    """A whole `fusion.yaml`."""

    classes: tuple[str, ...]
    signals: dict[str, SignalSpec]
    prior: Literal["flat"] | dict[str, float] | tuple[float, ...] | None = None
    unknown: str | None = None
    fusion: FusionSpec = field(default_factory=FusionSpec)
    decision: DecisionSpec = field(default_factory=DecisionSpec)
    removed: tuple[str, ...] = ()  # set by `enroll`: classes that it has dropped
    multi_label: bool = False  # each class is its own yes or no
    # By reading, the names of its columns in the order in which it is taken. `fit` adds to these.
    features: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def readings_of(self, name: str) -> tuple[str, ...]:
        """Return the readings that a signal takes; none for `history`."""
        signal = self.signals[name]
        if signal.traits.is_memory:
            return ()
        if isinstance(signal.reads, dict):
            return tuple(signal.reads.values())
        return signal.reads if isinstance(signal.reads, tuple) else (signal.reads or name,)

    def classes_of(self, name: str) -> tuple[str, ...]:
        """Return the classes that a signal's columns stand for, in its own order."""
        return self.signals[name].classes or self.classes

    def columns_of(self, name: str) -> tuple[str, ...]:
        """Return the names of a signal's columns as its model or reading gives them."""
        return self.signals[name].labels or self.classes_of(name)

    @property
    def model_specs(self) -> dict[str, SignalSpec]:
        """Every signal with a model, each after the detector of its crop, named `NAME.crop`."""
        specs = {}
        for name, signal in self.signals.items():
            if signal.crop is not None:
                specs[name + CROP_SUFFIX] = signal.crop.detector(self.readings_of(name)[0])
            if signal.model is not None:
                specs[name] = signal
        return specs

    @property
    def output_keys(self) -> tuple[str, ...]:
        """Every `SIGNAL.output` that a caller may pass in place of running a model."""
        return tuple(name + OUTPUT_SUFFIX for name, signal in self.signals.items() if signal.model)

    def normal_class(self, prior: Iterable[float]) -> str | None:
        """Return the class that stands for nothing being wrong, if there is one."""
        if self.multi_label or self.unknown is not None:
            return None
        named = [name for name in self.classes if name.casefold() in NORMAL_NAMES]
        shares = zip(self.classes, prior, strict=True)
        found = named if len(named) == 1 else [n for n, share in shares if share >= NORMAL_SHARE]
        return self.decision.normal or next(iter(found), None)

    def task_named(self, given: str) -> str:
        """Return a task as the config spells it. A near miss is refused: it would skip the rule."""
        if not given or not self.decision.tasks or given in self.decision.tasks:
            return given
        import difflib

        declared = {task.casefold(): task for task in self.decision.tasks}
        folded = given.strip().casefold()
        for near in difflib.get_close_matches(folded[:100], declared, n=1, cutoff=0.8):
            if near == folded:
                return declared[near]
            if near.rstrip("0123456789") != folded.rstrip("0123456789"):
                raise ReadingError(
                    f"there is no task {given!r}. Did you mean {declared[near]!r}? If not, list "
                    "it under `decision.tasks`, as {} for the general rule."
                )
        return given

    @property
    def has_history(self) -> bool:
        return any(signal.traits.is_memory for signal in self.signals.values())

    @cached_property
    def readings(self) -> tuple[str, ...]:
        """Every reading that some signal takes, each once."""
        return tuple(dict.fromkeys(r for name in self.signals for r in self.readings_of(name)))

    @cached_property
    def checks(self) -> tuple[str, ...]:
        """Every boolean reading that the rule of some task checks, each once."""
        rules = (self.decision, *self.decision.tasks.values())
        return tuple(dict.fromkeys(name for rule in rules for name in rule.checks))

    @cached_property
    def weighted_by(self) -> dict[str, list[int]]:
        """{`NAME.quality`: the signals that it weighs}, where NAME is a signal or a reading."""
        found: dict[str, list[int]] = {}
        for s, name in enumerate(self.signals):
            readings = self.readings_of(name)
            for stem in dict.fromkeys((name, *readings)):
                weighs = found.setdefault(stem + QUALITY_SUFFIX, [])
                if readings:  # a `history` has none, and no quality
                    weighs.append(s)
        return found

    @property
    def quality_keys(self) -> tuple[str, ...]:
        """Every `NAME.quality` that a caller may pass."""
        return tuple(self.weighted_by)

    @cached_property
    def is_sequential(self) -> bool:
        """Whether a signal's output depends on the rows before it."""
        return self.has_history or any(signal.keep_state for signal in self.signals.values())

    @cached_property
    def row_columns(self) -> tuple[str, ...]:
        """The columns that describe a row. A reading or check that is named `ref` stays one."""
        return ROW_COLUMNS if "ref" in (*self.readings, *self.checks) else (*ROW_COLUMNS, "ref")

    def takers(self, reading: str) -> list[int]:
        """Return the indexes of the signals that take a reading."""
        return [s for s, name in enumerate(self.signals) if reading in self.readings_of(name)]
