"""What must hold between the values of a config, whether it came from YAML or an artifact."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable

from edgefuse.config.kinds import KINDS
from edgefuse.config.spec import (
    CROP_SUFFIX,
    MISTAKES,
    OUTPUT_SUFFIX,
    QUALITY_SUFFIX,
    ROW_COLUMNS,
    Config,
    DecisionSpec,
    InputSpec,
    SignalSpec,
)
from edgefuse.errors import ConfigError, choices
from edgefuse.limits import MAX_CLASSES, MAX_LINE_LISTS, MAX_SAMPLE_RATE_HZ, MAX_SIGNALS

_MODEL_KEYS = (
    "inputs",
    "constants",
    "state",
    "keep_state",
    "output",
    "place",
    "threads",
    "format",
    "crop",
    "window",
)
_NO_SCALING = (InputSpec(), InputSpec((0.0,), (1.0,), "rgb", resize="stretch"))
_KIND_KEYS = sorted({key for traits in KINDS.values() for key in traits.keys})
MAX_THREADS = 256
_MAX_LISTED_READINGS = 1000  # each is prepared and checked alone; a vector of features is quicker


def check_config(config: Config) -> None:
    """Raise a ConfigError that names the first key whose value cannot be right."""
    n_signals = len(config.signals)
    _names(config.classes, 1 if config.multi_label else 2, MAX_CLASSES, "classes")
    _count(config.signals, 1, MAX_SIGNALS, "signals")
    classes = dict.fromkeys(config.classes)
    _shares(config.prior, classes, config.multi_label, "prior")
    if config.unknown is not None:
        _known([config.unknown], classes, "unknown")
    for name, signal in config.signals.items():
        _check_signal(config, name, signal, classes)
    for reading, names in config.features.items():
        is_reading = reading in (*config.readings, *config.output_keys)
        _need(is_reading, "features", f"{reading!r} is no reading")
        _names(names, 1, MAX_LINE_LISTS, f"features.{reading}")
    if not any(signal.is_evidence for signal in config.signals.values()):
        raise ConfigError(
            "signals: all are `context` or `history`, so it could only abstain. Add a sensor."
        )

    fusion = config.fusion
    _need(fusion.cap is None or 0.5 <= fusion.cap < 1, "fusion.cap", "must be from 0.5 to below 1")
    _within(fusion.min_signals, 1, n_signals, "fusion.min_signals")
    _within(fusion.min_quality, 0, n_signals, "fusion.min_quality")
    if config.multi_label:
        _check_multi_label(config)
    _share(fusion.early_exit, "fusion.early_exit")
    _check_decision(config, config.decision, "decision", classes)
    for task, rule in config.decision.tasks.items():
        _need(not rule.tasks, f"decision.tasks.{task}.tasks", "tasks cannot be nested")
        _check_decision(config, rule, f"decision.tasks.{task}", classes)


def _check_multi_label(config: Config) -> None:
    unused = "with `multi_label` each class is its own yes or no; remove this"
    _need(config.unknown is None, "unknown", unused)
    _need(config.fusion.pool == "log", "fusion.pool", unused)
    _need(config.fusion.final == "none", "fusion.final", unused)
    for name, signal in config.signals.items():
        _need(signal.calibrator != "matrix", f"signals.{name}.calibrator", unused)


def _check_signal(config: Config, name: str, signal: SignalSpec, classes: Collection[str]) -> None:
    key = f"signals.{name}"
    traits = signal.traits
    readings = config.readings_of(name)
    _need(name.strip(), "signals", "a signal's name cannot be empty")
    for reading in readings:
        has_suffix = reading.endswith((QUALITY_SUFFIX, OUTPUT_SUFFIX))
        free = not has_suffix and reading not in (*ROW_COLUMNS, "id")
        _need(free, key, f"the name {reading!r} is reserved for another column; choose another")
    for option in _KIND_KEYS:
        if getattr(signal, option) is not None and option not in traits.keys:
            kinds = ", ".join(kind for kind in KINDS if option in KINDS[kind].keys)
            raise ConfigError(f"{key}.{option}: applies only to the kinds {kinds}.")
    if signal.model is None:
        needs_model = "applies only to a signal that has a `model`"
        _need(signal.input in _NO_SCALING, f"{key}.input", needs_model)
        plain = SignalSpec(signal.kind)
        for option in _MODEL_KEYS:
            _need(getattr(signal, option) == getattr(plain, option), f"{key}.{option}", needs_model)
        _need(not isinstance(signal.reads, dict), f"{key}.reads", "inputs by name need a `model`")
    if isinstance(signal.reads, tuple):
        _names(signal.reads, 1, _MAX_LISTED_READINGS, f"{key}.reads")
        is_special = traits.is_category or traits.has_boxes or signal.crop or signal.window
        _need(not is_special, f"{key}.reads", "only plain numbers can be listed; name one reading")
    ok = not traits.has_gallery or signal.gallery is not None
    _need(ok, f"{key}.gallery", "an embedding needs a file or folder of enrolled examples")
    if signal.classes is not None:
        fewest = 1 if config.multi_label or signal.map or signal.labels else 2
        _names(signal.classes, fewest, MAX_CLASSES, f"{key}.classes")
    known = dict.fromkeys((*classes, *config.removed)) if config.removed else classes
    for option in ("classes", "map"):
        _known(getattr(signal, option) or (), known, f"{key}.{option}")
    _shares(
        signal.trained_prior, signal.classes or classes, config.multi_label, f"{key}.trained_prior"
    )
    _need(0 < signal.quality <= 1, f"{key}.quality", "must be above 0 and at most 1")
    if signal.range is not None:
        ok = len(signal.range) == 2 and signal.range[0] < signal.range[1]
        _need(ok, f"{key}.range", "must be [lowest, highest]")
    if signal.missing_value is not None and not traits.is_category:
        try:
            float(signal.missing_value)
        except ValueError:
            raise ConfigError(f"{key}.missing_value: must be a number for this kind.") from None
    check_model_keys(signal, key)
    if crop := signal.crop:
        key += CROP_SUFFIX
        _need(name + CROP_SUFFIX not in config.signals, key, "a signal has this name; rename it")
        _need(len(readings) == 1, key, "needs a model that takes one reading, the picture")
        _need(0 <= crop.pad < 5, f"{key}.pad", "must be a share of the box, as in 0.1")
        _share(crop.min_score, f"{key}.min_score")
        check_model_keys(crop.detector(readings[0]), key)


def check_model_keys(signal: SignalSpec, key: str) -> None:
    """Check the keys that a signal shares with a crop's detector."""
    _within(signal.threads, 1, MAX_THREADS, f"{key}.threads")
    _need(signal.place, f"{key}.place", "list at least one back end, such as cpu")
    for option in ("max_age_s", "period", "half_life_s", "timeout_ms"):
        value = getattr(signal, option)
        _need(value is None or 0 < value < 1e9, f"{key}.{option}", "must be above 0 and below 1e9")
    _within(signal.cost.ms, 0, math.inf, f"{key}.cost.ms")
    if signal.labels is not None:
        _count(signal.labels, 1, MAX_CLASSES, f"{key}.labels")
    if signal.window is not None:
        _within(signal.window.hop_s, 0.001, 3600, f"{key}.window.hop_s")
    for spec in (signal.input, *signal.inputs.values()):
        check_input(spec, f"{key}.input")


def check_input(spec: InputSpec, key: str) -> None:
    """Check the keys under `input`, from a config or from the files beside a model."""
    for std in (spec.std, spec.pixel_std):
        _need(std is None or (std and all(std)), f"{key}.std", "cannot be 0")
    _within(spec.sample_rate_hz, 1, MAX_SAMPLE_RATE_HZ, f"{key}.sample_rate_hz")
    _need(spec.bits in (None, 8, 16, 32), f"{key}.bits", "must be 8, 16 or 32")
    _within(spec.crop_share, 0.1, 1, f"{key}.crop_share")
    _within(spec.fill, 0, 255, f"{key}.fill")
    _within(spec.stride, 0, 1024, f"{key}.stride")
    _need(min(spec.size, default=1) > 0, f"{key}.size", "must be above 0")


def _check_decision(config: Config, rule: DecisionSpec, key: str, classes: Collection[str]) -> None:
    given = [
        name for name in ("threshold", "costs", "max_error") if getattr(rule, name) is not None
    ]
    _need(len(given) <= 1, key, f"{' and '.join(given)} each set the threshold; keep one")
    for name in ("threshold", "block_below", "max_error", "max_miss"):
        value = getattr(rule, name)
        if isinstance(value, dict):
            _known(value, classes, f"{key}.{name}")
        for number in _numbers_in(value):
            if name.startswith("max_"):
                _share(number, f"{key}.{name}")
            else:
                _need(0 <= number < 1, f"{key}.{name}", "must be from 0 to below 1, as in 0.9")
                check_under_cap(number, config.fusion.cap, f"{key}.{name}")
    if isinstance(rule.max_miss, float) and (config.multi_label or config.unknown is not None):
        raise ConfigError(
            f"{key}.max_miss: one number needs a normal class, and with `multi_label` or `unknown` "
            "there is none. Give a limit for each class, as in {CLASS: 0.02}."
        )
    if rule.normal:
        _known([rule.normal], classes, f"{key}.normal")
    _within(rule.spot_check, 0, 1, f"{key}.spot_check")
    _count(rule.checks, 0, MAX_SIGNALS, f"{key}.checks")
    for name in rule.checks:
        free = name not in (*ROW_COLUMNS, *config.readings)
        _need(free, f"{key}.checks", f"{name!r} already names a signal's reading or a column")
    if rule.costs is not None:
        _known(rule.costs.mistakes, classes, f"{key}.costs.mistakes")
        amounts = [rule.costs.ask or 0.0, rule.costs.other]
        for true_class, by_action in rule.costs.mistakes.items():
            class_key = f"{key}.costs.mistakes.{true_class}"
            if config.multi_label:
                ok = by_action.keys() <= set(MISTAKES)
                _need(ok, class_key, "with `multi_label`, write it as {miss: 10, false_alarm: 2}")
            else:
                _known(by_action, classes, class_key)
                _need(not by_action.get(true_class), f"{key}.costs", "a right answer costs nothing")
            amounts += by_action.values()
        _need(min(amounts) >= 0, f"{key}.costs", "a cost cannot be negative")


def check_thresholds(config: Config) -> None:
    """Refuse a threshold under 0.5 for a yes or no: it acts on every row, and misses no fewer.

    An artifact that was fitted with one is not checked, and still opens.
    """
    if len(config.classes) > 2 and not config.multi_label:
        return
    for task, rule in {"": config.decision, **config.decision.tasks}.items():
        for threshold in _numbers_in(rule.threshold):
            if 0 < threshold < 0.5:
                raise ConfigError(
                    f"decision{f'.tasks.{task}' if task else ''}.threshold: {threshold:g} would "
                    "act on every row, with the answer still cut at 0.5: it is the confidence "
                    "needed either way. To miss less of a class, write `max_miss: {CLASS: 0.05}`, "
                    "or give a miss its cost in `costs`. To act on every row, write 0.5."
                )


def check_under_cap(confidence: float, cap: float | None, key: str) -> None:
    """Refuse a confidence that no decision could reach."""
    if cap is not None and confidence > cap:
        raise ConfigError(
            f"{key}: {confidence:g} is above the cap of {cap:.4g}, so no decision could reach it. "
            "Lower it, fit on more rows, or raise `fusion.cap`."
        )


def _numbers_in(value: float | dict[str, float] | None) -> Iterable[float]:
    """Return the numbers of a key that takes one for all classes, or one for each."""
    if isinstance(value, dict):
        return value.values()
    return () if value is None else (value,)


def _need(ok: object, key: str, remedy: str) -> None:
    if not ok:
        raise ConfigError(f"{key}: {remedy}.")


def _within(value: float | None, least: float, most: float, key: str) -> None:
    _need(value is None or least <= value <= most, key, f"must be from {least} to {most}")


def _count(items: Collection[str], least: int, most: int, key: str) -> None:
    _need(least <= len(items) <= most, key, f"give {least} to {most}; found {len(items)}")


def _share(value: float | None, key: str) -> None:
    _need(value is None or 0 < value < 1, key, "must be a share between 0 and 1, as in 0.01")


def _known(names: Iterable[str], classes: Collection[str], key: str) -> None:
    for name in names:
        if name not in classes:
            raise ConfigError(f"{key}: {name!r} is not a class. {choices(name, classes)}")


def _names(names: Collection[str], least: int, most: int, key: str) -> None:
    """Check how many there are, and that each is different and not empty."""
    _count(names, least, most, key)
    name, count = Counter(names).most_common(1)[0]
    _need(count == 1, key, f"{name!r} is listed {count} times; make each name different")
    _need(all(map(str.strip, names)), key, "a name cannot be empty")


def _shares(shares: object, classes: Collection[str], multi_label: bool, key: str) -> None:
    if isinstance(shares, dict):
        _known(shares, classes, key)
        shares = tuple(shares.values())
    if isinstance(shares, tuple):
        _need(len(shares) == len(classes), key, f"give a share for all {len(classes)} classes")
        _need(min(shares) > 0, key, "every share must be above 0, or its class could never win")
        ok = not multi_label or max(shares) < 1
        _need(ok, key, "with `multi_label`, give the share of rows on which each class is true")
