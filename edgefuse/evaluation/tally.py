"""What some decisions came to: the work left to a person, and the mistakes that nobody sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from edgefuse.evaluation.answers import Answers
from edgefuse.evaluation.result import Tally
from edgefuse.runtime import Batch

_MISTAKES = ("wrong_rows", "acted_wrongly", "escaped")


def tally(answers: Answers, batch: Batch, interest: list[int]) -> Tally:
    """Count up some of a batch's answers. With several labels and no `interest`, all count."""
    truth = answers.truth
    resampler = truth.resampler
    rows, starts = np.unique(truth.rows, return_index=True)
    by_row = resampler.take(starts)
    is_positive = np.isin(truth.classes, interest)
    if truth.columns is not None:
        by_row = replace(by_row, weights=truth.row_weights[rows])
        is_positive = is_positive if interest else truth.classes >= 0
    rates = {
        "accuracy": resampler.rate(answers.right),
        "acted": resampler.rate(answers.acted),
        "acted_wrongly": resampler.rate(answers.acted_wrongly),
        "to_person": by_row.rate(batch.actions[rows] != "act"),
        "wrong_rows": by_row.rate(np.logical_or.reduceat(answers.acted_wrongly, starts)),
    }
    if is_positive.any():
        is_flagged = np.isin(answers.classes, interest)
        rates["escaped"] = resampler.rate(answers.misdirected & ~is_flagged, is_positive)
        rates["unlabelled"] = resampler.rate(~(answers.right | is_flagged), is_positive)
    values = {name: rate for name, (rate, _) in rates.items()}
    return Tally(
        n_rows=len(rows),
        confidence=resampler.average(answers.confidence * (answers.labels >= 0)),
        log_loss=resampler.average(answers.log_loss),
        intervals={name: interval for name, (_, interval) in rates.items()},
        worst={name: values[name] for name in _MISTAKES if name in values},
        **values,
    )


def mean_tally(tries: Sequence[Tally]) -> Tally:
    """Return the mean of several tries, with the worst, and intervals that take in every try."""
    first = tries[0]
    ends = {name: [end for t in tries for end in t.intervals[name]] for name in first.intervals}
    figures = [name for name, value in vars(first).items() if isinstance(value, float)]
    return replace(
        first,
        intervals={name: (min(own), max(own)) for name, own in ends.items()},
        worst={name: max(t.worst[name] for t in tries) for name in first.worst},
        **{name: fmean(getattr(t, name) for t in tries) for name in figures},  # type: ignore[arg-type]
    )
