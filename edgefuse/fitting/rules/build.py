"""Building each task's decision rule."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.config.checks import check_under_cap
from edgefuse.config.spec import NORMAL_NAMES, NORMAL_SHARE, Config, DecisionSpec
from edgefuse.data.dataset import listed
from edgefuse.errors import ConfigError
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.identity.strangers import guarding_identities
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.validation import validated_rule
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.rule import DEFAULT_THRESHOLD, NEVER, Rule, head_shape
from edgefuse.fusion.softmax import NO, YES, by_class, sigmoid
from edgefuse.fusion.spread import CLEAR_EVIDENCE

_DOMINANT = 2 / 3  # a prior from which one class can hide the others
_MOST_GUARDED = 32  # among more rare classes, noise would favour one of them on nearly every row
_ASKED_BY_CHANCE = 0.05  # of rows, may ask because noise favours a class with no positives
_MOST_VALUES = 2_000_000  # rows times classes, to validate on


def task_specs(config: Config) -> dict[str, DecisionSpec]:
    """Return each task's settings, filled in from the general ones, which are under ""."""
    general = replace(config.decision, tasks={})
    specs = {"": general}
    for task, own in config.decision.tasks.items():
        given = {key: value for key, value in vars(own).items() if value not in (None, {}, ())}
        # Each of these sets the threshold, so a task that gives one inherits none of them.
        cleared: dict[str, Any] = dict.fromkeys(("threshold", "costs", "max_error"))
        specs[task] = replace(general, **(cleared if cleared.keys() & given.keys() else {}) | given)
    return specs


def check_rules(config: Config, fuser: Fuser) -> None:
    """Refuse a written rule that no decision could reach, or that the prior alone satisfies."""
    common = fuser.prior.argmax()
    share = fuser.prior[common]
    for task, spec in task_specs(config).items():
        key = f"decision.tasks.{task}" if task else "decision"
        thresholds = _per_class(spec.threshold, config)
        check_under_cap(np.nan_to_num(thresholds).max(), fuser.cap, f"{key}.threshold")
        check_under_cap(spec.block_below or 0, fuser.cap, f"{key}.block_below")
        needed = np.fmin(thresholds, 1 - _per_class(spec.max_error, config))[common]
        if share >= needed and share >= _DOMINANT and not (spec.max_miss or config.multi_label):
            raise ConfigError(
                f"{key}: {config.classes[common]!r} makes up {share:.1%} of rows, so always "
                f"acting on it would meet this {'max_error' if spec.max_error else 'threshold'} "
                "and miss every other class. Say what a miss costs with `costs`, or limit the "
                "misses with `max_miss`."
            )


def plain_rule(config: Config, spec: DecisionSpec, prior: np.ndarray) -> Rule:
    """Return the part of a rule that needs no rows, for each class's `prior` (classes,)."""
    n_heads, n_per_head = head_shape(len(prior), config.multi_label)
    thresholds = np.zeros((1, n_heads, n_per_head))
    guards = np.full_like(thresholds, NEVER)
    if spec.costs is not None:
        summary = "Takes the answer and action of least expected cost."
        return Rule(spec, thresholds, guards, summary=summary)

    written = np.nan_to_num(_per_class(spec.threshold, config), nan=DEFAULT_THRESHOLD)
    thresholds[:] = written.reshape(n_heads, -1)
    level = "each class's own threshold" if np.ptp(written) else f"{100 * written[0]:g}% confidence"
    summary = f"Acts on each yes or no at {level}." if config.multi_label else f"Acts at {level}."

    # Each class's probability once the evidence has tripled its odds.
    favoured = CLEAR_EVIDENCE * prior / (CLEAR_EVIDENCE * prior + 1 - prior)
    is_guarded = _needs_guard(config, spec, prior, is_rare=favoured < 1 - DEFAULT_THRESHOLD)
    if is_guarded.any():
        by_class(guards, config.multi_label)[:, is_guarded] = favoured[is_guarded]
        summary += " Asks when the evidence clearly favours a rare class."
    return Rule(spec, thresholds, guards, summary=summary)


def fit_rules(
    config: Config, fuser: Fuser, held: HeldOut, plan: ExitPlan | None = None
) -> tuple[dict[str, Rule], list[str]]:
    """Return each task's rule, and warnings about limits that the rows cannot show to hold."""
    rules = {}
    warnings = []
    real = held.take(held.rows.is_real)
    for task, spec in task_specs(_with_normal_class(config, fuser.prior)).items():
        rule = guarding_identities(config, plain_rule(config, spec, fuser.prior), fuser, held.rows)
        if config.multi_label:
            rule = _guarding_classes_without_positives(rule, held)
            rule = _asking_about_untested_classes(config, rule, fuser, held.rows)
        if has_one_class(config, held.rows):
            summary = "Never acts, since its fit rows are all of one class."
            no_sets = np.zeros(0, np.uint64)
            rule = Rule(spec, rule.thresholds[:0], rule.guards[:0], no_sets, summary)
        elif spec.has_limits:
            is_own = np.asarray(real.rows.task == task)
            own = real.take(is_own) if task and is_own.any() else real
            own = own.at_most(max(20_000, _MOST_VALUES // fuser.n_classes))
            rule, found = validated_rule(config, rule, fuser, own, plan)
            warnings += [f"task {task!r}: {warning}" if task else warning for warning in found]
        rules[task] = rule
    return rules, warnings


def has_one_class(config: Config, rows: Rows) -> bool:
    """Whether the rows are all of one class, and so cannot show what any output means."""
    is_fitted = any(spec.calibrator != "none" for spec in config.signals.values())
    return is_fitted and np.nanmin(rows.labels) == np.nanmax(rows.labels)


def _with_normal_class(config: Config, prior: np.ndarray) -> Config:
    """Name the normal class, if some `max_miss` is one number and so needs it."""
    specs = task_specs(config).values()
    if all(isinstance(spec.max_miss, dict) or spec.normal for spec in specs):
        return config
    if (normal := config.normal_class(prior)) is None:
        raise ConfigError(
            "decision.max_miss: one number limits what is acted on as the normal class, but no one "
            f"class is named {listed(NORMAL_NAMES)} or makes up {NORMAL_SHARE:.0%} of rows. Name "
            "it with `decision.normal`, or give a limit for each class, as in {CLASS: 0.02}."
        )
    return replace(config, decision=replace(config.decision, normal=normal))


def _per_class(setting: float | dict[str, float] | None, config: Config) -> np.ndarray:
    """Return a setting for each class, (classes,); NaN where none is written."""
    by_name = setting if isinstance(setting, dict) else dict.fromkeys(config.classes, setting)
    return np.array([by_name.get(name) for name in config.classes], float)


def _needs_guard(
    config: Config, spec: DecisionSpec, prior: np.ndarray, is_rare: np.ndarray
) -> np.ndarray:
    """Return bool (classes,): the rare classes that the written rule leaves unprotected."""
    max_error = _per_class(spec.max_error, config)
    is_unwritten = np.isnan(_per_class(spec.threshold, config)) & np.isnan(max_error)
    if config.multi_label:
        # Where always saying no would keep `max_error`, it says nothing about misses.
        is_exposed = (is_rare & is_unwritten) | (prior <= max_error)
        return is_exposed & np.isnan(_per_class(spec.max_miss, config))
    least_prior = _DOMINANT if is_rare.sum() <= _MOST_GUARDED else DEFAULT_THRESHOLD
    hides_others = is_unwritten & (prior >= least_prior)
    return is_rare & (hides_others.any() and not spec.max_miss)


def _guarding_classes_without_positives(rule: Rule, held: HeldOut) -> Rule:
    """Keep noise from causing a question, or an action, among many classes with no positives.

    Noise triples the odds of one of thousands on nearly every row. So their guards rise together,
    until few held-out rows reach any (Westfall and Young's maximum statistic). A yes always asks.
    """
    is_unseen = ~(held.rows.labels == 1).any(axis=0) & (rule.guards[0, :, YES] <= 1)
    if is_unseen.sum() <= _MOST_GUARDED:
        return rule
    guards = rule.guards.copy()
    own = guards[0, is_unseen, YES]
    held = held.at_most(max(1000, _MOST_VALUES // len(is_unseen)))
    scores = held.scores(held.rows.outputs)[0][:, is_unseen]
    ratios = (sigmoid(scores) / own).max(axis=1)
    order = ratios.argsort()
    shares = held.rows.weights[order].cumsum() / held.rows.weights.sum()
    raised = own * max(ratios[order[shares.searchsorted(1 - _ASKED_BY_CHANCE)]], 1)
    guards[0, is_unseen, YES] = np.maximum(own, raised.clip(max=1 - DEFAULT_THRESHOLD))
    guards[0, is_unseen, NO] = 0
    words = (
        f" It never acts on a yes for the {len(own):,} classes with no positives, and asks when "
        "one scores unusually high."
    )
    return replace(rule, guards=guards, summary=rule.summary + words)


def _asking_about_untested_classes(config: Config, rule: Rule, fuser: Fuser, rows: Rows) -> Rule:
    """Never act on a class whose rows are all yes or all no, unless it shares a calibration."""
    has_yes = (rows.labels == 1).any(axis=0)
    has_no = (rows.labels == 0).any(axis=0)
    is_tested = has_yes & has_no
    for sees, spec in zip(fuser.sees, config.signals.values(), strict=True):
        is_shared = has_yes[sees].any() and has_no[sees].any()
        if (spec.traits.per_class or spec.traits.has_gallery) and not spec.context:
            is_tested |= sees & (is_shared or spec.calibrator == "none")
    if is_tested.all():
        return rule
    names = listed(np.array(config.classes)[~is_tested].tolist(), 10)
    words = f" Always asks about {names}, for lack of both positives and negatives to fit on."
    return replace(rule, guards=rule.guards * is_tested[:, None], summary=rule.summary + words)
