"""Fitting `history`: replaying what the other signals said, and choosing how fast it fades."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.errors import DataError
from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.regression import Regression, constant_inputs
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.history import History
from edgefuse.runtime.readings import UNNAMED, Names, split

DEFAULT_HALF_LIFE_S = 5.0  # until there are rows
_HALF_LIVES = (1, 2, 4, 8, 16, 64)  # in usual gaps between rows
_CHOICE_ROWS = 20_000
_OFFSET_PENALTY = 10.0


def with_history(config: Config, rows: Rows, fuser: Fuser, held: HeldOut) -> tuple[Config, Rows]:
    """Return the config with each half-life set, and the rows with each history's outputs.

    `fuser` and `held` come from a fit on those that have labels, without history.
    """
    if rows.time is None or np.isnan(rows.time).all():
        raise DataError(
            f"{rows.source} has no `time` column, which a `history` signal is fitted from."
        )
    time_s = rows.time
    labelled = rows.has_label
    streams = rows.streams
    scores, used = fuser.scores(rows.outputs)
    scores[labelled] = held.scores(held.rows.outputs)[0]
    now = fuser.probabilities(scores)
    informed = np.any(used, axis=1)
    order = np.lexsort((time_s,) if streams is None else (time_s, streams))
    groups = UNNAMED if streams is None else Names.of(streams)

    def replay(half_life_s: float, max_age_s: float | None, some: np.ndarray) -> np.ndarray:
        """`some` are row indexes, in order of time within each stream."""
        history = History(fuser, half_life_s, max_age_s)
        evidence = np.full_like(now, np.nan)
        for stream, own in split(some[~np.isnan(time_s[some])], groups):
            evidence[own] = history.follow(stream, time_s[own], now[own], informed[own])
        return evidence

    def fitted_loss(half_life_s: float, max_age_s: float | None) -> float:
        some = order[:_CHOICE_ROWS]
        past = replay(half_life_s, max_age_s, some)
        some = some[labelled[some]]
        past = np.nan_to_num(past[some])
        if not len(some):
            return 0.0
        loss = LogLoss.of(rows.take(some), fuser.log_prior, scores[some])
        patterns = loss.pick(np.array([past, scores[some] - fuser.log_prior]))
        regression = Regression(loss, loss.pick(scores[some]), patterns, constant_inputs(loss))
        return loss.with_gradient(regression.fit(_OFFSET_PENALTY).scores())[0]

    gaps_s = np.diff(time_s[order])
    usual_s = float(np.median(gaps_s[gaps_s > 0])) if (gaps_s > 0).any() else DEFAULT_HALF_LIFE_S
    signals = dict(config.signals)
    values = list(rows.outputs.values)
    for s, (name, spec) in enumerate(config.signals.items()):
        if spec.traits.is_memory:
            tried = [min(usual_s * n, 1e8) for n in _HALF_LIVES]
            half_life_s = (
                spec.half_life_s or min((fitted_loss(h, spec.max_age_s), h) for h in tried)[1]
            )
            signals[name] = replace(spec, half_life_s=half_life_s)
            values[s] = replay(half_life_s, spec.max_age_s, order)
    outputs = replace(rows.outputs, values=values)
    return replace(config, signals=signals), replace(rows, outputs=outputs)
