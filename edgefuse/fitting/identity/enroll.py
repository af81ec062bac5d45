"""Adding an identity to an artifact, or removing one, without refitting."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact, Correction
from edgefuse.config.checks import check_config
from edgefuse.config.matching import folded
from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.config.values import read_name
from edgefuse.data.dataset import listed
from edgefuse.data.fields import Fields
from edgefuse.data.files import read_table
from edgefuse.data.tidy import to_dataset
from edgefuse.errors import ConfigError, DataError, choices
from edgefuse.fitting.identity.embedding import BYSTANDER, embed
from edgefuse.fitting.identity.strangers import check_examples
from edgefuse.fusion.classes import with_class, with_examples, without_class
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.rule import DEFAULT_THRESHOLD, NEVER, Rule
from edgefuse.fusion.stack import dense
from edgefuse.runtime.graph import open_signals
from edgefuse.runtime.models import Overrides, open_signal_model

# Every version's note starts like this, which keeps an older artifact from getting a second one.
_CHANGED = "The classes have changed since fitting"
REFIT_NOTE = f"{_CHANGED}, so any max_error or max_miss limit needs a refit to be validated."


def enroll(artifact: Artifact, name: str, data: Any, force: bool = False) -> Artifact:
    """Return the artifact with `name` as a new class, or with more examples if it is enrolled."""
    if not artifact.galleries:
        raise ConfigError(
            "this artifact has no `embedding` signal, so there is nothing to enrol into."
        )
    examples = _examples(artifact, data)
    before = _by_index(artifact)
    classes = artifact.config.classes
    index = np.arange(len(classes))
    if name not in classes:  # `Ann` is `ann`, as it is among labels
        name = next((own for own in classes if folded(own) == folded(name)), name)
    if name in classes:
        if any(classes.index(name) not in before[s].classes for s in examples):
            raise ConfigError(
                f"{name!r} is a class, but not an enrolled one. Choose another name, or fit again."
            )
        fuser, galleries = with_examples(artifact.fuser, before, examples, classes.index(name))
    else:
        fuser, galleries = with_class(artifact.fuser, before, examples)
        classes = (*classes, name)
        index = np.append(index, -1)
    if not force:
        for s, embeddings in examples.items():
            check_examples(artifact, s, embeddings, name)
    return _rebuilt(artifact, classes, index, fuser, galleries)


def remove(artifact: Artifact, name: str) -> Artifact:
    """Return the artifact without the class `name` or its examples."""
    classes = artifact.config.classes
    if name not in classes:
        raise ConfigError(f"{name!r} is not a class. {choices(name, classes)}")
    if name == artifact.config.unknown or len(classes) == 2:
        raise ConfigError(
            f"{name!r} must stay: an artifact needs two classes, and its `unknown` one."
        )
    index = np.delete(np.arange(len(classes)), classes.index(name))
    fuser, galleries = without_class(artifact.fuser, _by_index(artifact), classes.index(name))
    return _rebuilt(artifact, tuple(classes[k] for k in index), index, fuser, galleries)


def with_classes(old: Config, classes: tuple[str, ...], peers: set[str]) -> Config:
    """Return the config without some classes, or with one more that is treated like its `peers`."""
    prior = old.prior
    if prior is not None and prior != "flat":
        shares = prior if isinstance(prior, dict) else dict(zip(old.classes, prior, strict=True))
        even = sum(shares.values()) / len(shares)
        total = 1 if old.multi_label else sum(shares.get(name, even) for name in classes)
        prior = {name: shares.get(name, even) / total for name in classes}
    signals = {
        name: replace(spec, classes=old.classes_of(name)) if spec.traits.per_class else spec
        for name, spec in old.signals.items()
    }
    return replace(
        old,
        classes=classes,
        signals=signals,
        prior=prior,
        decision=_settings(old.decision, old.classes, classes, peers),
        removed=tuple(sorted({*old.removed, *set(old.classes).difference(classes)})),
    )


def _settings(
    spec: DecisionSpec, old: tuple[str, ...], classes: tuple[str, ...], peers: set[str]
) -> DecisionSpec:
    if classes[-1] in old:
        return _without(spec, set(old).difference(classes))
    return _inherited(spec, classes[-1], peers)


def _by_index(artifact: Artifact) -> dict[int, Gallery]:
    return {
        s: artifact.galleries[n]
        for s, n in enumerate(artifact.config.signals)
        if n in artifact.galleries
    }


def _examples(artifact: Artifact, data: Any) -> dict[int, np.ndarray]:
    """Return embeddings by signal index, for each embedding signal whose reading is in `data`."""
    config = artifact.config
    only = replace(config, signals={name: config.signals[name] for name in artifact.galleries})
    fields = Fields.of(only)
    table = read_table(data, fields)
    dataset = to_dataset(table, fields, only, labelled=False)
    examples = {}
    labels = table.columns.get("label", [])
    if len(named := {read_name(label) for label in labels} - {""}) > 1:
        raise DataError(
            f"{dataset.source} holds examples of {listed(sorted(named))}. Enrol one at a time."
        )
    for name, gallery in artifact.galleries.items():
        if (column := dataset.columns.get(only.readings_of(name)[0])) is None:
            continue
        if column.shape == gallery.vectors.shape[1:] and column.dtype.kind == "f":
            column = column[None]  # one embedding, not a list of them
        alone = replace(config, signals={name: config.signals[name]})
        opener = partial(open_signal_model, artifact, overrides=Overrides(place="cpu"))
        (signal,) = open_signals(alone, opener)
        with closing(signal.nodes[0]), closing(signal.node):
            column = column[[not signal.node.refusal({signal.reading: x}) for x in column]]
            if len(column):
                found = embed(signal, column, gallery=gallery)
                if crowded := [i + 1 for i, why in found.left_out.items() if why == BYSTANDER]:
                    raise DataError(
                        f"signal {name!r}: example {crowded[0]} shows more than one person, "
                        "so a bystander could be let in. Crop it to the one who is meant."
                    )
                examples[list(config.signals).index(name)] = found.embeddings
    if not examples:
        raise DataError(f"{dataset.source} holds no example under {', '.join(only.readings)}.")
    return examples


def _rebuilt(
    artifact: Artifact,
    classes: tuple[str, ...],
    index: np.ndarray,
    fuser: Fuser,
    galleries: dict[int, Gallery],
) -> Artifact:
    """Carry everything over to new classes. `index` holds each one's old index, or -1."""
    old = artifact.config
    maps = list(fuser.maps)
    new_index = np.full(len(old.classes) + 1, -1, np.int32)  # the last entry keeps -1 as it is
    new_index[index[index >= 0]] = np.flatnonzero(index >= 0)
    for s, spec in enumerate(old.signals.values()):
        if spec.traits.is_memory:  # its columns are the classes, whatever those are now
            take = maps[s].take
            maps[s] = replace(
                maps[s], width=len(classes), take=new_index[slice(-1) if take is None else take]
            )
    enrolled = {k for gallery in artifact.galleries.values() for k in gallery.classes.tolist()}
    peers = {old.classes[k] for k in enrolled}
    config = with_classes(old, classes, peers)
    check_config(config)

    def rules_of(rules: dict[str, Rule]) -> dict[str, Rule]:
        return {
            name: replace(
                _carried(rule, index, enrolled, old.multi_label),
                spec=_settings(rule.spec, old.classes, classes, peers),
                sites=rules_of(rule.sites),
            )
            for name, rule in rules.items()
        }

    def carried(correction: Correction) -> Correction:
        weights = np.pad(correction.weights, (0, 1))[index]
        typical = dense(correction.weights).diagonal().mean() * (index < 0)
        weights = weights + typical if weights.ndim == 1 else weights[:, index] + np.diag(typical)
        offset = np.append(correction.offset, correction.offset.mean())[index]
        return replace(correction, weights=weights, offset=offset, rules=rules_of(correction.rules))

    plan = artifact.early_exit
    warnings = artifact.report.warnings
    if plan is not None:
        plan = replace(plan, class_weights=np.append(plan.class_weights, np.float32(1))[index])
    has_limits = any(rule.spec.has_limits for rule in artifact.rules.values())
    if has_limits and _CHANGED not in " ".join(warnings):
        warnings = (*warnings, REFIT_NOTE)
    return artifact.amended(
        config=config,
        fuser=replace(fuser, maps=tuple(maps)),
        rules=rules_of(artifact.rules),
        report=replace(artifact.report, warnings=warnings),
        galleries={name: galleries[s] for s, name in enumerate(old.signals) if s in galleries},
        early_exit=plan,
        corrections=tuple(map(carried, artifact.corrections)),
    )


def _carried(rule: Rule, index: np.ndarray, enrolled: set[int], multi_label: bool) -> Rule:
    """Return the rule for new classes. Class k was `index[k]`, or is new if that is -1."""
    axis = 1 if multi_label else 2
    peers = list(enrolled) or list(range(rule.thresholds.shape[axis]))
    # A new class asks wherever one of the enrolled would. A guard on one label is that label's own.
    threshold = rule.thresholds.take(peers, axis).max(axis, keepdims=True)
    guard = rule.guards.take(peers, axis).min(axis, keepdims=True)
    thresholds = np.append(rule.thresholds, threshold, axis)
    guards = np.append(rule.guards, np.where(multi_label, guard, NEVER), axis)
    is_stale = rule.spec.has_limits and _CHANGED not in rule.summary
    return replace(
        rule,
        thresholds=thresholds.take(index, axis),
        guards=guards.take(index, axis),
        summary=f"{REFIT_NOTE} As fitted: {rule.summary}" if is_stale else rule.summary,
    )


def _inherited(spec: DecisionSpec, name: str, peers: set[str]) -> DecisionSpec:
    """Give a new class the strictest of each setting that the enrolled classes have."""

    def strictest(setting: Any, pick: Callable[..., float], default: float | None = None) -> Any:
        if not isinstance(setting, dict) or peers.isdisjoint(setting):
            return setting
        found = (setting.get(peer, default) for peer in peers)
        return setting | {name: pick(value for value in found if value is not None)}

    costs = spec.costs
    if costs is not None:
        mistakes = {true: strictest(row, max, costs.other) for true, row in costs.mistakes.items()}
        own: dict[str, float] = {}
        for peer in sorted(peers & costs.mistakes.keys()):
            own |= {
                taken: max(cost, own.get(taken, 0)) for taken, cost in costs.mistakes[peer].items()
            }
        costs = replace(costs, mistakes=mistakes | ({name: own} if own else {}))
    return replace(
        spec,
        threshold=strictest(spec.threshold, max, DEFAULT_THRESHOLD),
        costs=costs,
        max_error=strictest(spec.max_error, min),
        tasks={task: _inherited(rule, name, peers) for task, rule in spec.tasks.items()},
    )


def _without(spec: DecisionSpec, gone: set[str]) -> DecisionSpec:
    """Drop the settings for classes that are gone."""

    def kept(setting: Any) -> Any:
        if not isinstance(setting, dict):
            return setting
        return {name: kept(value) for name, value in setting.items() if name not in gone}

    return replace(
        spec,
        threshold=kept(spec.threshold),
        costs=spec.costs and replace(spec.costs, mistakes=kept(spec.costs.mistakes)),
        max_error=kept(spec.max_error),
        max_miss=kept(spec.max_miss),
        normal=None if spec.normal in gone else spec.normal,
        tasks={task: _without(own, gone) for task, own in spec.tasks.items()},
    )
