"""What keeps a stranger from being acted on as one of the enrolled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.rows import HeldOut, Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.outputs import Outputs, any_in_row
from edgefuse.fusion.rule import Rule
from edgefuse.fusion.softmax import softmax

_ENOUGH_STRANGERS = 30
_MOST_LET_IN = 0.002  # of the made-up strangers, which leaves room under 1% of real ones
_FEWEST_COPIES, _MOST_VALUES = 1000, 4_000_000


def with_strangers(
    config: Config, galleries: Mapping[str, Gallery], rows: Rows, share: float
) -> Rows:
    """Return labelled rows in which the `unknown` class has at least `share` of the weight.

    Where strangers are few, others are made from the enrolled, as in open-set identification:
    a row whose own class is left out of the gallery matches only people that it is not.
    """
    if config.unknown is None or config.multi_label:
        return rows
    stranger, owners = config.classes.index(config.unknown), _owners(config, galleries)
    is_stranger = rows.labels == stranger
    sources = np.flatnonzero(~is_stranger & any_in_row(rows.outputs.present[:, list(owners)]))
    if is_stranger.sum() >= _ENOUGH_STRANGERS or not len(sources):
        return rows
    rng = np.random.default_rng(4)
    n_copies = min(_FEWEST_COPIES, _MOST_VALUES // sum(map(len, owners.values())))
    copies = rows.take(np.resize(rng.permutation(sources), max(n_copies, 100)))
    values: list[np.ndarray | None] = []
    for s, (spec, x) in enumerate(zip(config.signals.values(), copies.outputs.values, strict=True)):
        if x is not None and s in owners:
            is_own = owners[s] == copies.labels[:, None]
            others = x[~is_own & np.isfinite(x)]
            drawn = rng.choice(others, x.shape) if len(others) else np.nan
            x = np.where(is_own & np.isfinite(x), drawn, x).astype(np.float32)
        elif x is not None and x.ndim > 1 and (x.shape[1] > 1 or spec.traits.holds_prior):
            x = None  # it would still name the person
        values.append(x)
    weight = (
        share / (1 - share) * rows.weights[~is_stranger].sum() - rows.weights[is_stranger].sum()
    )
    copies = replace(
        copies,
        outputs=Outputs(values, len(copies), copies.outputs.quality),
        labels=np.full(len(copies), stranger),
        weights=np.full(len(copies), max(weight, 1) / len(copies), np.float32),
        made_up=np.ones(len(copies), bool),
    )
    copies = copies.take(any_in_row(copies.outputs.present[:, list(owners)]))
    return Rows.concatenate([rows, copies]) if len(copies) else rows


def guarding_identities(config: Config, rule: Rule, fuser: Fuser, held: HeldOut) -> Rule:
    """Return the rule with what it takes to act on an identity, if the classes are people."""
    pairs = list(enumerate(zip(config.signals.values(), fuser.maps, strict=True)))
    is_enrolled = np.zeros(fuser.n_classes, bool)
    for _, (spec, signal_map) in pairs:
        if spec.traits.has_gallery:
            is_enrolled |= True if signal_map.take is None else signal_map.take >= 0
    if config.multi_label or (not is_enrolled.any() and config.unknown is None):
        return rule
    anonymous = np.array(config.classes)[~is_enrolled].tolist() if is_enrolled.any() else []
    rule = replace(
        rule,
        identifiers=tuple(
            s
            for s, (spec, m) in pairs
            if spec.traits.has_gallery
            or (
                spec.traits.per_class
                and not spec.context
                and (m.width > 1 or spec.traits.holds_prior)
            )
        ),
        anonymous=tuple(dict.fromkeys([*anonymous, *filter(None, [config.unknown])])),
    )
    if held.rows.is_real.all() or config.unknown is None or rule.spec.costs is not None:
        return rule
    # How often strangers come is unknown, so their probability cannot be taken at its word.
    held, stranger, lowest = held.take(~held.rows.is_real), config.classes.index(config.unknown), []
    matchers = [s for s in rule.identifiers if held.rows.outputs.present[:, s].any()]
    for hidden in [(), *(set(matchers) - {s} for s in matchers if len(matchers) > 1)]:
        scores, used = held.scores(held.rows.outputs.only(~np.isin(range(len(pairs)), [*hidden])))
        found = softmax(scores)[any_in_row(used[:, matchers]), stranger]
        lowest.append(np.quantile(found, _MOST_LET_IN))
    return replace(
        rule,
        guard_classes=np.append(rule.guard_classes, np.int32(stranger)),
        guards=np.hstack((rule.guards, [[min(lowest)]])),
        summary=f"{rule.summary} Asks about a match that a stranger could reach.",
    )


def _owners(config: Config, galleries: Mapping[str, Gallery]) -> dict[int, np.ndarray]:
    """Return the class of each column, for the signals that know a stranger by a poor match."""
    index, owners = {name: k for k, name in enumerate(config.classes)}, {}
    for s, (name, spec) in enumerate(config.signals.items()):
        if name in galleries:
            owners[s] = galleries[name].classes
        elif spec.traits.can_match:
            owners[s] = np.array([index.get(own, -1) for own in config.classes_of(name)])
    return {s: own for s, own in owners.items() if index[str(config.unknown)] not in own}
