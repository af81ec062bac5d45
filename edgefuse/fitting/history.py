"""Fitting `history`: replaying what the other signals said, and choosing how fast it fades."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.errors import DataError
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.loss import Targets, by_class
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.sample import Sample
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.history import History
from edgefuse.fusion.outputs import any_in_row
from edgefuse.fusion.softmax import capped_softmax

DEFAULT_HALF_LIFE_S = 5.0  # until there are rows
_HALF_LIVES = (1, 2, 4, 8, 16, 64)  # in usual gaps between rows
_CHOICE_ROWS = 20_000


def with_history(
    config: Config, sample: Sample, fuser: Fuser, held: HeldOut
) -> tuple[Config, Sample]:
    """Return the config with each half-life set, and the sample with each history's outputs.

    `fuser` and `held` come from a fit on the sample's labelled rows, without history.
    """
    if sample.time is None or np.isnan(sample.time).all():
        raise DataError(
            f"{sample.source} has no `time` column, which a `history` signal is fitted from."
        )
    time_s, labelled = sample.time, sample.labels >= 0
    scores, used = fuser.scores(sample.outputs)
    scores[labelled] = held.scores(held.rows.outputs)[0]
    now, informed = capped_softmax(scores, fuser.cap), any_in_row(used)
    order = (
        np.argsort(time_s, kind="stable")
        if sample.group is None
        else np.lexsort((time_s, sample.group))
    )

    def replay(half_life_s: float, max_age_s: float | None, rows: np.ndarray | slice) -> np.ndarray:
        history = History(fuser.log_prior, half_life_s, max_age_s)
        groups = None if sample.group is None else sample.group[rows]
        return history.replay(now[rows], informed[rows], time_s[rows], groups)

    def loss(half_life_s: float, max_age_s: float | None) -> float:
        rows = order[:_CHOICE_ROWS]
        past = np.nan_to_num(replay(half_life_s, max_age_s, rows))[labelled[rows]]
        rows = rows[labelled[rows]]
        if not len(rows):
            return 0.0
        targets = Targets(
            sample.labels[rows],
            np.ones(len(rows), np.float32),
            fuser.log_prior,
            1 / (len(rows) + 2),
        )
        patterns = np.array([past.T, (scores[rows] - fuser.log_prior).T])
        return Regression(
            targets, by_class(scores[rows]), patterns, np.ones((1, len(rows)), np.float32)
        ).fit(10, 1)

    gaps_s = np.diff(time_s[order])
    usual_s = float(np.median(gaps_s[gaps_s > 0])) if (gaps_s > 0).any() else DEFAULT_HALF_LIFE_S
    signals, values = dict(config.signals), list(sample.outputs.values)
    for s, (name, spec) in enumerate(config.signals.items()):
        if spec.kind == "history":
            tried = [min(usual_s * n, 1e8) for n in _HALF_LIVES]
            half_life_s = spec.half_life_s or min((loss(h, spec.max_age_s), h) for h in tried)[1]
            signals[name] = replace(spec, half_life_s=half_life_s)
            values[s] = replay(half_life_s, spec.max_age_s, slice(None))
    return replace(config, signals=signals), replace(
        sample, outputs=replace(sample.outputs, values=values)
    )
