"""Changing a fuser's classes without refitting: enrolling, removing and reordering them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgefuse.errors import DataError
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery, make_gallery
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.pooling import Subset
from edgefuse.fusion.softmax import log_softmax
from edgefuse.fusion.stack import Term


def with_class(
    fuser: Fuser, galleries: Mapping[int, Gallery], examples: Mapping[int, np.ndarray]
) -> tuple[Fuser, dict[int, Gallery]]:
    """Enrol a new last class from embeddings (examples, dimensions), keyed by signal index.

    It takes an even share of the prior. The signals that it has examples for treat it as a typical
    enrolled class, and the others give no evidence for or against it.
    """
    new = fuser.n_classes
    grown = select_classes(fuser, np.append(np.arange(new), -1))
    sees = grown.sees.copy()
    for s in examples:
        sees[s, new] = True
        enrolled = np.unique(galleries[s].classes)
        for by_class in (grown.terms[s].weights, grown.terms[s].offset):
            by_class[new] = by_class[enrolled].mean()
    return with_examples(replace(grown, subsets=subsets_for(sees)), galleries, examples, new)


def with_examples(
    fuser: Fuser, galleries: Mapping[int, Gallery], examples: Mapping[int, np.ndarray], index: int
) -> tuple[Fuser, dict[int, Gallery]]:
    """Add examples of the class `index` to the galleries of signals that know it."""
    maps = list(fuser.maps)
    enlarged = dict(galleries)
    for s, embeddings in examples.items():
        old = galleries[s]
        added = make_gallery(embeddings, np.full(len(embeddings), index))
        if added.vectors.shape[1] != old.vectors.shape[1]:
            raise DataError(
                f"the examples have {added.vectors.shape[1]} numbers each, but the enrolled ones "
                f"have {old.vectors.shape[1]}. Make them with the same model."
            )
        enlarged[s] = replace(
            old,
            vectors=np.vstack((old.vectors, added.vectors)),
            classes=np.append(old.classes, added.classes),
            n_enrolled=old.n_enrolled + len(embeddings) if old.n_enrolled >= 0 else -1,
        )
        maps[s] = comparing(maps[s], enlarged[s], fuser.n_classes)
    return replace(fuser, maps=tuple(maps)), enlarged


def without_class(
    fuser: Fuser, galleries: Mapping[int, Gallery], index: int
) -> tuple[Fuser, dict[int, Gallery]]:
    """Drop a class and its enrolled examples. The others share its prior in proportion."""
    shrunk = select_classes(fuser, np.delete(np.arange(fuser.n_classes), index))
    maps = list(shrunk.maps)
    remaining = {}
    for s, gallery in galleries.items():
        kept = gallery.classes != index
        if not kept.any():
            raise DataError("that is the last class in a gallery. Enrol another one first.")
        classes = gallery.classes[kept]
        n_enrolled = gallery.n_enrolled
        if n_enrolled > 0:
            n_enrolled = int(kept[-n_enrolled:].sum())
        remaining[s] = Gallery(
            gallery.vectors[kept], classes - (classes > index), n_enrolled, gallery.unrecognisable
        )
        maps[s] = comparing(maps[s], remaining[s], shrunk.n_classes)
    return replace(shrunk, maps=tuple(maps)), remaining


def comparing(signal_map: SignalMap, gallery: Gallery, n_classes: int) -> SignalMap:
    """Return the map that gives each class its best similarity to `gallery`, 0 if not enrolled."""
    enrolled, owners = np.unique(gallery.classes, return_inverse=True)
    take = columns_by_class(enrolled, n_classes)
    return replace(signal_map, width=len(owners), owners=owners.astype(np.int32), take=take)


def columns_by_class(classes: np.ndarray, n_classes: int) -> np.ndarray:
    """Return each class's column, or -1, given each column's class, or -1."""
    take = np.full(n_classes, -1, np.int32)
    take[classes[classes >= 0]] = np.flatnonzero(classes >= 0)
    return take


def subsets_for(sees: np.ndarray) -> tuple[Subset, ...]:
    """Group the signals that lack some class by those they know, from bool (signals, classes)."""
    alike: dict[tuple[int, ...], list[int]] = {}
    for s in np.flatnonzero(~sees.all(axis=1)).tolist():
        alike.setdefault(tuple(np.flatnonzero(sees[s])), []).append(s)
    return tuple(Subset(tuple(own), np.array(known, np.int32)) for known, own in alike.items())


def select_classes(fuser: Fuser, index: np.ndarray) -> Fuser:
    """Return a fuser whose class k is the old class `index[k]`, or a blank one where that is -1."""

    def pick(array: np.ndarray, blank: float = 0) -> np.ndarray:
        return np.where(index < 0, blank, array[..., index]).astype(array.dtype)

    def pick_prior(log_prior: np.ndarray) -> np.ndarray:
        if fuser.multi_label:
            return pick(log_prior, float(np.median(log_prior)))
        return log_softmax(pick(log_prior, -np.log(len(log_prior))))

    # A matrix goes on reading every column of its signal; a diagonal's features follow the classes.
    maps = tuple(
        m if term.weights.ndim == 2 else replace(m, take=pick(_take(m), -1))
        for m, term in zip(fuser.maps, fuser.terms, strict=True)
    )
    terms = tuple(
        Term(pick(t.weights), pick(t.offset), t.overlap, None if t.joint is None else pick(t.joint))
        for t in fuser.terms
    )
    sees = pick(fuser.sees)
    if not sees.any(axis=1).all():
        raise DataError("that is the last class that one of the signals knows, so it must stay.")
    after = fuser.after
    if after is not None and after.ndim == 1:
        after = pick(after, after.mean())
    elif after is not None:
        after = pick(pick(after).T).T + np.diag(index < 0) * after.diagonal().mean()
    return replace(
        fuser,
        log_prior=pick_prior(fuser.log_prior),
        maps=maps,
        terms=terms,
        offset=None if fuser.offset is None else pick(fuser.offset),
        subsets=subsets_for(sees),
        pool_prior=None if fuser.pool_prior is None else pick_prior(fuser.pool_prior),
        after=after,
    )


def _take(signal_map: SignalMap) -> np.ndarray:
    unchanged = np.arange(signal_map.n_columns, dtype=np.int32)
    return unchanged if signal_map.take is None else signal_map.take
