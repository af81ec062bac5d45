"""What keeps a stranger from being acted on as one of the enrolled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.config.spec import Config
from edgefuse.errors import DataError
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.rule import Rule
from edgefuse.fusion.softmax import softmax

_ENOUGH_STRANGERS = 30  # real ones among the fit rows
_CLEARLY = 0.03  # a probability under this counts as a clear no
_MOST_ASKED = 0.25  # of the enrolled: two look-alikes among them must not lock everyone out
_MOST_LET_IN = 0.005  # of the simulated strangers, which leaves room under 1% of real ones
# Two photos count as one person from this share of the way between the usual best match with
# someone else and that with oneself. Lower, look-alikes are refused; higher, one is enrolled twice.
_SAME_PERSON = 0.45
_MOST_COMPARED = 200  # examples of a gallery, to find those matches
_N_COPIES = 1000  # simulated strangers, unless their matches would pass `_MOST_VALUES` numbers
_MOST_VALUES = 4_000_000


def with_strangers(
    config: Config, galleries: Mapping[str, Gallery], rows: Rows, share: float
) -> Rows:
    """Return labelled rows in which the `unknown` class has at least `share` of the weight.

    Where strangers are few, others are made from the enrolled, as in open-set identification:
    a row whose own class is left out of the gallery matches only people that it is not.
    """
    if config.unknown is None or config.multi_label:
        return rows
    stranger = config.classes.index(config.unknown)
    owners = _owners(config, galleries)
    is_stranger = rows.labels == stranger
    sources = np.flatnonzero(~is_stranger & rows.outputs.present[:, list(owners)].any(axis=1))
    has_enough = is_stranger.sum() >= _ENOUGH_STRANGERS
    # However many there are, none may have come at a resident's hour and through their door.
    has_telling_context = any(
        x is not None and given.any() and _depends_on(x[given].ravel(), rows.labels[given])
        for spec, x, given in zip(
            config.signals.values(), rows.outputs.values, rows.outputs.present.T, strict=True
        )
        if spec.traits.is_category or spec.traits.is_value
    )
    # Simulated strangers also set the rule's guard, until real ones could show so rare a mistake.
    needs_guard = is_stranger.sum() < 1 / _MOST_LET_IN
    is_needed = not has_enough or (galleries and (has_telling_context or needs_guard))
    if not is_needed or not len(sources):
        return rows
    rng = np.random.default_rng(4)
    n_copies = min(_N_COPIES, _MOST_VALUES // sum(map(len, owners.values())))
    copies = rows.take(np.resize(rng.permutation(sources), max(n_copies, 100)))
    values: list[np.ndarray | None] = []
    for s, (spec, x) in enumerate(zip(config.signals.values(), copies.outputs.values, strict=True)):
        if x is not None and s in owners:
            x = _as_strangers(x, owners[s], copies.labels, rng)
        elif x is not None and x.ndim > 1 and (x.shape[1] > 1 or spec.traits.holds_prior):
            x = None  # it would still name the person
        values.append(x)
    wanted = share / (1 - share) * rows.weights[~is_stranger].sum()
    weight = 0 if has_enough else wanted - rows.weights[is_stranger].sum()
    copies = replace(
        copies,
        outputs=Outputs(values, len(copies), copies.outputs.quality),
        labels=np.full(len(copies), stranger),
        weights=np.full(len(copies), max(weight, 1) / len(copies), np.float32),
        simulated=np.ones(len(copies), bool),
    )
    copies = copies.take(np.any(copies.outputs.present[:, list(owners)], axis=1))
    return Rows.concatenate([rows, copies]) if len(copies) else rows


def _depends_on(x: np.ndarray, labels: np.ndarray) -> bool:
    """Whether names or numbers (rows,) clearly go with the labels, by Pearson's chi-squared."""
    if x.dtype.kind == "f":
        x = np.searchsorted(np.quantile(x, [0.2, 0.4, 0.6, 0.8]), x)
    _, i, n_i = np.unique(x, return_inverse=True, return_counts=True)
    _, k, n_k = np.unique(labels, return_inverse=True, return_counts=True)
    cells, counts = np.unique(i * len(n_k) + k, return_counts=True)
    ratio = np.sum(counts**2 / (n_i[cells // len(n_k)] * n_k[cells % len(n_k)]))
    freedom = (len(n_i) - 1) * (len(n_k) - 1)
    return bool(len(x) * (ratio - 1) > freedom + 4 * np.sqrt(2 * freedom) + 1)


def _as_strangers(
    x: np.ndarray, owners: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Redraw matches (rows, columns) from how well each row matches the people that it is not."""
    people, person = np.unique(owners, return_inverse=True)
    best = SignalMap(len(person), owners=person).features(x)
    others = best[(people != labels[:, None]) & np.isfinite(best)]
    if not len(others):
        return np.full_like(x, np.nan)
    # A household has few pairs of people, who may happen to be unlike each other.
    n_pairs = max(len(people) * (len(people) - 1) / 2, 1)
    noise = rng.normal(0, others.std() * np.sqrt(2 / n_pairs + 0.1), best.shape)
    drawn = np.where(np.isfinite(best), rng.choice(others, best.shape) + noise, np.nan)
    return drawn.astype(np.float32)[:, person]


def guarding_identities(config: Config, rule: Rule, fuser: Fuser, rows: Rows) -> Rule:
    """Return the rule with what it takes to act on an identity, if the classes are people."""
    specs = list(config.signals.values())
    has_column = np.ones((len(specs), fuser.n_classes), bool)
    for s, own in enumerate(fuser.maps):
        if own.take is not None:
            has_column[s] = own.take >= 0
    is_enrolled = has_column[[spec.traits.has_gallery for spec in specs]].any(axis=0)
    if config.multi_label or (not is_enrolled.any() and config.unknown is None):
        return rule
    classes = np.array(config.classes)
    is_anonymous = (~is_enrolled & is_enrolled.any()) | (classes == str(config.unknown))
    identifiers = [
        s
        for s, (spec, own) in enumerate(zip(specs, fuser.maps, strict=True))
        if spec.traits.has_gallery
        or (
            spec.traits.per_class
            and not spec.context
            and (own.width > 1 or spec.traits.holds_prior)
            and (has_column[s] & ~is_anonymous).any()
        )
    ]
    anonymous = tuple(classes[is_anonymous].tolist())
    rule = replace(rule, identifiers=tuple(identifiers), anonymous=anonymous)
    if rows.is_real.all() or config.unknown is None or rule.spec.costs is not None:
        return rule

    # How often strangers come is unknown, so their probability alone cannot be trusted.
    stranger = config.classes.index(config.unknown)
    matchers = [s for s in identifiers if rows.outputs.present[~rows.is_real, s].any()]
    lowest = []
    for shown in {tuple(matchers), *((s,) for s in matchers)}:
        is_hidden = np.isin(range(len(specs)), [s for s in matchers if s not in shown])
        scores, used = fuser.scores(rows.outputs.only(~is_hidden))
        p_stranger = softmax(scores)[:, stranger]
        is_given = used[:, shown].any(axis=1)
        keeps_out = np.quantile(p_stranger[is_given & ~rows.is_real], _MOST_LET_IN)
        lets_in = np.quantile(p_stranger[is_given & (rows.labels != stranger)], 1 - _MOST_ASKED)
        lowest.append(max(keeps_out, lets_in))
    guards = rule.guards.copy()
    guards[..., stranger] = np.minimum(guards[..., stranger], min(lowest))
    return replace(
        rule,
        guards=guards,
        summary=f"{rule.summary} Asks when a match is weak enough to be a stranger's.",
    )


def check_examples(artifact: Artifact, signal: int, embeddings: np.ndarray, name: str) -> None:
    """Refuse embeddings (examples, dimensions) that would let someone pass as another."""
    config = artifact.config
    fuser = artifact.fuser
    key = list(config.signals)[signal]
    gallery = artifact.galleries[key]
    values: list[np.ndarray | None] = [None] * len(config.signals)
    values[signal] = similarities = gallery.similarity(embeddings).astype(np.float32)
    evidence = fuser.alone(Outputs(values, len(embeddings)))[0][signal]
    # Who the examples are does not depend on how often each person comes.
    likely = softmax(np.where(fuser.sees[signal], evidence, -np.inf))
    if name in config.classes:
        k = config.classes.index(name)
        is_odd = likely[:, k] < (_CLEARLY if np.median(likely[:, k]) >= 0.5 else 0.5)
        if config.unknown is None or not artifact.calibrated:  # no level has been fitted
            own = gallery.classes == k
            is_odd |= similarities[:, own].max(axis=1) < _match_level(gallery, own)
        problem = f"example {is_odd.argmax() + 1} does not match those that {name!r} already has"
    else:
        k = gallery.classes[similarities.mean(axis=0).argmax()]
        if (level := _same_person_level(gallery)) is not None:
            is_odd = similarities[:, gallery.classes == k].max(axis=1).mean(keepdims=True) > level
        else:
            is_odd = (likely[:, k].mean(keepdims=True) > 0.5) & (config.unknown is not None)
        problem = f"these examples are already recognised as {config.classes[k]!r}"
    if is_odd.any():
        raise DataError(
            f"signal {key!r}: {problem}, so one person could pass as another. Check the name. To "
            "enrol them all the same, use --force (in Python, force=True)."
        )


def _match_level(gallery: Gallery, own: np.ndarray) -> float:
    """Return a cosine between how like each other the `own` examples are, and how like others."""
    cosines = gallery.vectors[own] @ gallery.vectors.T
    others = cosines[:, ~own]
    same = cosines[:, own][~np.eye(own.sum(), dtype=bool)]
    low = others.mean() if others.size else 0
    high = same.mean() if same.size else 0.6
    return float(low + 2 * high) / 3


def _same_person_level(gallery: Gallery) -> float | None:
    """Return the cosine from which a newcomer is taken for someone who is enrolled.

    It lies between the examples' best matches with others, which rise as the gallery grows, and
    those with their own class. None unless the gallery has both.
    """
    some = np.arange(0, len(gallery.classes), 1 + len(gallery.classes) // _MOST_COMPARED)
    cosines = gallery.vectors[some] @ gallery.vectors.T
    cosines[np.arange(len(some)), some] = -1
    is_own = gallery.classes[some, None] == gallery.classes
    own, others = (cosines.max(axis=1, initial=-1, where=x) for x in (is_own, ~is_own))
    if own.max() == -1 or others.max() == -1:
        return None
    return float(others.mean() + _SAME_PERSON * (own[own > -1].mean() - others.mean()))


def _owners(config: Config, galleries: Mapping[str, Gallery]) -> dict[int, np.ndarray]:
    """Return the class of each column, for the signals that know a stranger by a poor match."""
    index = {name: k for k, name in enumerate(config.classes)}
    owners = {}
    for s, (name, spec) in enumerate(config.signals.items()):
        if name in galleries:
            owners[s] = galleries[name].classes
        elif spec.traits.can_match:
            owners[s] = np.array([index.get(own, -1) for own in config.classes_of(name)])
    return {s: own for s, own in owners.items() if index[str(config.unknown)] not in own}
