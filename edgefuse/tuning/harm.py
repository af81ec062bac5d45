"""How much worse a cheaper choice is than another, and the most that may be on other rows."""

from __future__ import annotations

import math
from itertools import compress

import numpy as np
from scipy import stats

from edgefuse.data.dataset import listed
from edgefuse.fitting.rows import group_indexes
from edgefuse.fitting.setup import Setup
from edgefuse.tuning.quality import Refit
from edgefuse.tuning.result import Harm
from edgefuse.tuning.sample import TuningRows

CHANCE = 0.1  # that a first test passes a choice that is just over the limit
_BATCHES = 30  # of neighbouring rows, whose answers change together (the method of batch means)
_MOST_UNSEEN = 0.1  # of the classes
_FEWEST_LABELLED_FINDS = 20


def rise_in_loss(new: Refit, old: Refit, chance: float) -> Harm:
    """Compare held-out losses row by row, both as recorded and with failing sensors."""
    cluster = np.arange(len(old.losses)) if old.cluster is None else old.cluster
    index = np.unique(cluster, return_inverse=True)[1]
    rises = []
    bounds = []
    for ours, theirs in zip(new.losses.T, old.losses.T, strict=True):
        total = max(theirs.sum(), 1e-12)
        rises.append((ours - theirs).sum() / total)
        residuals = np.bincount(index, ours - (1 + rises[-1]) * theirs)
        error = residuals.std(ddof=1) * math.sqrt(len(residuals)) / total
        bounds.append(rises[-1] + stats.t.isf(chance, len(residuals) - 1) * error)
    return Harm(float(max(rises)), None, float(max(bounds)), len(index))


def changed_answers(
    new: np.ndarray, old: np.ndarray, is_find: np.ndarray, sample: TuningRows, chance: float
) -> Harm:
    """Compare answers, bool (rows, classes). `is_find` (classes,) marks the classes to be found."""
    finds = old & is_find
    changed, changed_bound = _share((new != old).any(axis=1), np.ones(len(old)), sample, chance)
    lost, lost_bound = _share((finds & ~new).sum(axis=1), finds.sum(axis=1), sample, chance)
    return Harm(changed, lost, max(changed_bound, lost_bound), len(old))


def _share(
    counts: np.ndarray, totals: np.ndarray, sample: TuningRows, chance: float
) -> tuple[float, float]:
    """Return the share that `counts` (rows,) make of `totals`, and an upper bound on it.

    The bound is Clopper and Pearson's, for as many independent rows as would vary as much as
    these do from batch to batch (Korn and Graubard 1998).
    """
    weights = sample.weights / (sample.weights @ totals)
    share = float(weights @ counts)
    n_rows = float(np.count_nonzero(totals))
    batch = group_indexes(sample.data.group)
    if batch is None:
        batch = np.arange(len(totals)) * _BATCHES // len(totals)
    if variance := np.square(np.bincount(batch, weights * (counts - share * totals))).sum():
        n_rows = min(n_rows, share * (1 - share) / variance)
    hits = share * n_rows
    return share, float(stats.beta.isf(chance, max(hits, 0) + 1, max(n_rows - hits, 1e-9)))


def find_classes(setup: Setup, answers: np.ndarray) -> np.ndarray:
    """Return bool (classes,): all but the one for "nothing", given answers (rows, classes).

    That is the commonest class that no detector or gallery looks for. Several labels have none.
    """
    config = setup.config
    maps = [spec.map or {} for spec in config.signals.values() if spec.traits.has_boxes]
    is_sought = np.array([any(own.get(name) for own in maps) for name in config.classes])
    for gallery in setup.galleries.values():
        is_sought[gallery.classes] = True
    is_find = np.ones_like(is_sought)
    if not (config.multi_label or is_sought.all()):
        is_find[np.where(is_sought, -1, answers.sum(axis=0)).argmax()] = False
    return is_find


def too_little(
    setup: Setup, answers: np.ndarray, max_changed: float | None, chance: float
) -> str | None:
    """Say why too little happens in these answers, or labels, to show what a model would lose."""
    is_find = find_classes(setup, answers)
    unseen = list(compress(setup.config.classes, is_find & ~answers.any(axis=0)))
    n_finds = np.count_nonzero(answers[:, is_find].any(axis=1))
    needed = _FEWEST_LABELLED_FINDS
    if max_changed:
        needed = math.ceil(math.log(chance) / math.log1p(-max_changed))
        if len(unseen) > _MOST_UNSEEN * is_find.sum():
            return (
                f"these classes never appear: {listed(unseen)}. Tune on rows that show them, or "
                "take them out of `classes`"
            )
    if n_finds < needed:
        return (
            f"something is found in only {n_finds} different rows, and this limit needs at least "
            f"{needed}. Tune on more rows, in which more happens"
        )
    return None
