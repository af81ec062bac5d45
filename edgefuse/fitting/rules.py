"""Baking each task's decision rule, and certifying its promises for each set of signals."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.config.checks import check_under_cap
from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.errors import ConfigError
from edgefuse.fitting.certify import CONFIDENCE, highest_guard, lowest_threshold, rows_needed
from edgefuse.fitting.multi_label.bands import plain_bands
from edgefuse.fitting.rows import HeldOut, worst_group
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import any_in_row
from edgefuse.fusion.rule import ACT, NEVER, DecisionPolicy, Rule, set_ids
from edgefuse.fusion.softmax import capped_softmax, sigmoid, softmax

DEFAULT_THRESHOLD = 0.9
_CLEAR_EVIDENCE = 3.0  # the likelihood ratio at which the default rule asks about a rare class
_DOMINANT = 2 / 3  # a prior from which one class can hide the others
_FEW_SIGNALS, _MOST_SEEN_SETS, _MOST_VALUES = 6, 256, 2_000_000


def task_specs(config: Config) -> dict[str, DecisionSpec]:
    """Return each task's settings, filled in from the general ones, which are under ""."""
    general = replace(config.decision, tasks={})
    specs = {"": general}
    for task, own in config.decision.tasks.items():
        given = {key: value for key, value in vars(own).items() if value not in (None, {}, ())}
        cleared: dict[str, Any] = dict.fromkeys(("threshold", "costs", "max_error"))
        specs[task] = replace(general, **(cleared if cleared.keys() & given.keys() else {}) | given)
    return specs


def has_promise(spec: DecisionSpec) -> bool:
    """Whether the rule needs held-out rows."""
    return spec.max_error is not None or bool(spec.max_miss)


def check_rules(config: Config, fuser: Fuser) -> None:
    """Refuse a written rule that no decision could reach, or that the prior alone satisfies."""
    common = int(fuser.log_prior.argmax())
    name, share = config.classes[common], float(np.exp(fuser.log_prior[common]))
    for task, spec in task_specs(config).items():
        key = f"decision.tasks.{task}" if task else "decision"
        written = spec.threshold.values() if isinstance(spec.threshold, dict) else [spec.threshold]
        for option, value in (
            *(("threshold", v) for v in written),
            ("block_below", spec.block_below),
        ):
            check_under_cap(value or 0, fuser.cap, f"{key}.{option}")
        if config.multi_label:
            continue
        threshold, max_error = (
            x.get(name) if isinstance(x, dict) else x for x in (spec.threshold, spec.max_error)
        )
        least = threshold if max_error is None else 1 - max_error
        if least is not None and share >= max(least, _DOMINANT) and not spec.max_miss:
            raise ConfigError(
                f"{key}: {name!r} makes up {share:.1%} of cases, so always acting on it would meet "
                f"this {'threshold' if max_error is None else 'max_error'} and miss every other "
                "class. Say what a miss costs with `costs`, or limit the misses with `max_miss`."
            )


def plain_rule(config: Config, spec: DecisionSpec, log_prior: np.ndarray) -> Rule:
    """Return the part of a rule that needs no rows."""
    if config.multi_label:
        return plain_bands(config, spec, DEFAULT_THRESHOLD, _clearly_favoured(sigmoid(log_prior)))
    thresholds = np.full((1, 1), DEFAULT_THRESHOLD)
    summary = f"Acts at {DEFAULT_THRESHOLD:.0%} confidence."
    if spec.costs is not None:
        thresholds[:], summary = 0, "Takes the label and action of least expected cost."
    elif isinstance(spec.threshold, dict):
        thresholds = np.array([[spec.threshold.get(c, DEFAULT_THRESHOLD) for c in config.classes]])
        summary = "Acts at each class's own threshold."
    elif spec.threshold is not None:
        thresholds[:], summary = spec.threshold, f"Acts at {100 * spec.threshold:g}% confidence."
    guarded, prior = np.zeros(0, np.int32), np.exp(log_prior.astype(np.float64))
    common = int(prior.argmax())
    is_written = (
        spec.costs is not None
        or spec.max_miss
        or any(
            config.classes[common] in x if isinstance(x, dict) else x is not None
            for x in (spec.threshold, spec.max_error)
        )
    )
    if not is_written and prior[common] >= _DOMINANT:
        # The classes that could be clearly favoured while the common one still passes.
        guarded = np.flatnonzero(_clearly_favoured(prior) < 1 - DEFAULT_THRESHOLD).astype(np.int32)
        guarded = (
            guarded if len(guarded) <= 32 or prior[common] >= DEFAULT_THRESHOLD else guarded[:0]
        )
        summary += " Asks when the evidence clearly favours a rare class." * bool(len(guarded))
    return Rule(spec, thresholds, guarded, _clearly_favoured(prior)[None, guarded], None, summary)


def fit_rules(
    config: Config, fuser: Fuser, held: HeldOut, plan: ExitPlan | None = None
) -> tuple[dict[str, Rule], list[str]]:
    """Return each task's rule, and warnings about promises that the rows cannot support."""
    rules, warnings = {}, []
    for task, spec in task_specs(config).items():
        rules[task] = plain_rule(config, spec, fuser.log_prior)
        if has_promise(spec):
            is_own = np.asarray(held.rows.task == task)
            own = held.take(is_own) if task and is_own.any() else held
            own = own.at_most(max(20_000, _MOST_VALUES // fuser.n_classes))
            rules[task], found = _Certifier(config, rules[task], fuser, own, plan).rule()
            warnings += [f"task {task!r}: {warning}" if task else warning for warning in found]
    return rules, warnings


def _clearly_favoured(prior: np.ndarray) -> np.ndarray:
    return _CLEAR_EVIDENCE * prior / (_CLEAR_EVIDENCE * prior + 1 - prior)


@dataclass
class _Certified:
    """One set of signals: its limits, and how the rows that have it fare under them."""

    thresholds: np.ndarray
    guards: np.ndarray
    rows: np.ndarray
    acted: np.ndarray
    wrong: np.ndarray


class _Certifier:
    def __init__(
        self, config: Config, plain: Rule, fuser: Fuser, held: HeldOut, plan: ExitPlan | None
    ) -> None:
        self._plain, self._held, self._plan, self._cap = plain, held, plan, fuser.cap
        spec, rows = plain.spec, held.rows
        self._index = {name: k for k, name in enumerate(config.classes)}
        self._missed = [self._index[name] for name in spec.max_miss]
        thresholds = plain.thresholds
        if isinstance(spec.max_error, dict):
            thresholds = np.array(
                [[0.0 if c in spec.max_error else DEFAULT_THRESHOLD for c in config.classes]]
            )
        elif spec.max_error is not None:
            thresholds = np.zeros((1, 1))
        self._policy = DecisionPolicy(config, replace(plain, thresholds=thresholds))
        self._available = held.scores(rows.outputs)[1]
        if rows.skipped is not None:
            self._available |= rows.skipped
        self._weights = rows.weights
        if config.prior is not None:  # errors are to be counted as they will occur
            totals = np.bincount(rows.labels, rows.weights, fuser.n_classes)
            self._weights = (
                rows.weights * np.exp(fuser.log_prior)[rows.labels] / totals[rows.labels]
            )

    def rule(self) -> tuple[Rule, list[str]]:
        sets = self._sets()
        found = [self._certify(signals) for signals in sets]
        kept = [i for i, one in enumerate(found) if one.acted.any()]
        order = np.array(kept, int)[np.argsort(set_ids(sets[kept]))]
        rule = replace(
            self._plain,
            thresholds=np.array([one.thresholds for one in found])[order],
            guard_classes=np.array([*self._plain.guard_classes, *self._missed], np.int32),
            guards=np.array([one.guards for one in found])[order],
            sets=set_ids(sets[order]),
        )
        usual = max(
            zip(sets, found, strict=True),
            key=lambda pair: (self._available == pair[0]).all(axis=1).sum(),
        )[1]
        rule.summary = self._summary(usual, len(kept), len(sets))
        return rule, self._warnings(usual)

    def _sets(self) -> np.ndarray:
        """Return bool (sets, signals): all that could act, or the usual and nearly full ones."""
        n = self._available.shape[1]
        seen, counts = np.unique(self._available, axis=0, return_counts=True)
        sets = [seen[np.argsort(-counts, kind="stable")[:_MOST_SEEN_SETS]]]
        for size in range(n + 1 if n <= _FEW_SIGNALS else 3):
            lacking = itertools.combinations(range(n), size)
            sets.append(np.array([~np.isin(range(n), some) for some in lacking]))
        every = np.unique(np.vstack(sets), axis=0)
        enough = self._policy.shortfall(every) == 0
        return every[enough] if enough.any() else every[-1:]

    def _certify(self, signals: np.ndarray) -> _Certified:
        has_all = ~any_in_row(~self._available[:, signals])
        held, spec = self._held.take(has_all), self._plain.spec
        outputs, truth = held.rows.outputs.only(signals), held.rows.labels
        weights = self._weights[has_all]
        if self._plan is not None:
            outputs = outputs.only(~self._plan.skipped(outputs, held.scores, self._policy))
        scores, used = held.scores(outputs)
        labels, confidence, codes = self._policy.judge(
            capped_softmax(scores, self._cap), scores, outputs.trust(used)
        )
        acted, wrong, guards = codes == ACT, labels != truth, list(self._plain.guards[0])
        uncapped, would_act = softmax(scores), acted.copy()
        for k, limit in zip(self._missed, spec.max_miss.values(), strict=True):
            own = truth == k
            guards.append(
                highest_guard(uncapped[own, k], (would_act & wrong)[own], weights[own], limit)
            )
            acted &= (labels == k) | (uncapped[:, k] < guards[-1])
        thresholds = self._policy.rule.thresholds[0].copy()
        limits = spec.max_error if isinstance(spec.max_error, dict) else {"": spec.max_error}
        for name, max_error in limits.items():
            if max_error is not None:
                own = acted & (labels == self._index[name]) if name else acted.copy()
                threshold = lowest_threshold(confidence[own], wrong[own], weights[own], max_error)
                thresholds[self._index[name] if name else 0] = threshold
                acted &= ~own | (confidence >= threshold)
        return _Certified(thresholds, np.array(guards), has_all, acted, wrong)

    def _summary(self, usual: _Certified, n_kept: int, n_sets: int) -> str:
        spec, promises = self._plain.spec, []
        if isinstance(spec.max_error, dict):
            promises += [
                f"at most {100 * v:g}% of actions on {c!r} are wrong"
                for c, v in spec.max_error.items()
            ]
        elif spec.max_error is not None:
            promises.append(f"at most {100 * spec.max_error:g}% of actions are wrong")
        promises += [
            f"at most {100 * v:g}% of {c!r} is acted on as another class"
            for c, v in spec.max_miss.items()
        ]
        text = "" if spec.max_error is not None else self._plain.summary + " "
        text += f"With {CONFIDENCE:.0%} confidence, {', and '.join(promises)}. "
        text += f"Certified for {n_kept} of {n_sets} sets of signals; any other asks."
        if usual.acted.any():
            text += f" The usual set acts on {usual.acted.mean():.1%} of held-out rows, "
            text += f"{usual.wrong[usual.acted].mean():.1%} of them wrongly"
            if (groups := self._held.rows.group) is not None:
                name, rate = worst_group(groups[usual.rows][usual.acted], usual.wrong[usual.acted])
                text += f" (worst group: {name!r}, {rate:.1%})"
            text += "."
        return text + (
            " This assumes that rows are independent, that later ones are like them, and that a "
            "sensor's absence says nothing about the class."
        )

    def _warnings(self, usual: _Certified) -> list[str]:
        spec, truth, warnings = self._plain.spec, self._held.rows.labels[usual.rows], []
        for name, limit in spec.max_miss.items():
            if usual.guards[len(self._plain.guard_classes) + list(spec.max_miss).index(name)] == 0:
                warnings.append(
                    f"max_miss for {name!r} needs at least {rows_needed(limit)} rows of that "
                    f"class, and has {np.count_nonzero(truth == self._index[name])}. Until then it "
                    "acts on no other class."
                )
        limits = spec.max_error if isinstance(spec.max_error, dict) else {"": spec.max_error}
        for name, max_error in limits.items():
            if (
                max_error is not None
                and usual.thresholds[self._index[name] if name else 0] == NEVER
            ):
                warnings.append(
                    f"max_error {max_error:g}{f' for {name!r}' if name else ''} could not be "
                    f"certified on {len(truth)} rows, so it asks instead. It needs at least "
                    f"{rows_needed(max_error)} confident rows with none wrong, and more for each "
                    "that is."
                )
        return warnings
