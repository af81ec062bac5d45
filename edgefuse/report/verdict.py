"""An evaluation in a few plain sentences."""

from __future__ import annotations

from collections.abc import Iterator

from edgefuse.data.dataset import listed
from edgefuse.evaluation.result import ENOUGH_ROWS, Evaluation
from edgefuse.report.tables import percent, ranged


def conclude(result: Evaluation) -> list[str]:
    """Return sentences, the most pressing first."""
    return [*_doubts(result), *_confidence(result), *_actions(result), *_advice(result)]


def _doubts(result: Evaluation) -> Iterator[str]:
    if result.fitted_on_these_rows:
        yield (
            "These rows include those that the artifact was fitted on, so every figure flatters "
            "it. Evaluate on other rows."
        )
    if not result.calibrated:
        yield "The artifact is not calibrated: these are the models' own claims."
    for problem in dict.fromkeys(result.health.values()):
        yield f"A sensor looks broken in these rows: {problem}."
    for p in result.actions.promises:
        if p.broken:
            yield (
                f"The rule's promise is broken: {p.name} is {p.limit:.1%}, and these rows show "
                f"{ranged(p.observed, p.interval)}."
            )


def _confidence(result: Evaluation) -> Iterator[str]:
    fused, band = result.fused, result.too_sure
    scope = "the yes-or-no answers in " * result.multi_label
    figures = (
        f"it claims {fused.confidence:.1%} and is right on {fused.accuracy:.1%} of {scope}"
        f"{fused.n_rows:,} rows. The average gap (ECE) is {fused.ece:.3f}, where chance alone "
        f"would give about {fused.ece_if_calibrated:.3f}."
    )
    if not fused.holds:
        gap = fused.confidence - fused.accuracy
        way = "too high" if gap > 0 else "too low"
        way = "off in some bands" if abs(gap) < fused.ece / 2 else way
        yield f"Confidence is {way}: {figures} `edgefuse recalibrate` can correct it."
    elif band is not None:
        name = "a label" if result.multi_label else repr(result.interest[0])
        yield (
            f"Confidence is too high: where it gives {name} {band.claimed:.2%}, it is true of "
            f"{band.observed:.2%}. Check the sensors; `edgefuse recalibrate` can correct it."
        )
    elif fused.n_rows < ENOUGH_ROWS:
        yield f"There are too few rows to tell: {figures}"
    else:
        yield f"Confidence holds: {figures}"
    for kind, parts in (("site", result.sites), ("task", result.tasks)):
        off = [
            name
            for name, part in parts.items()
            if not part.fused.holds
            or (result.is_binary and any(b.is_too_sure for b in part.fused.curve))
        ]
        if off and len(parts) > 1:
            yield f"By {kind}, it does not hold for {listed(off, 8)}."
    bar = min(0.5, fused.accuracy - 0.2)
    if weak := [n for n, c in result.classes.items() if c.n_rows >= 10 and (c.recall or 0) < bar]:
        yield f"Under half of the rows of {listed(weak, 8)} get their label."


def _actions(result: Evaluation) -> Iterator[str]:
    actions, found = result.actions, result.of_interest
    unit = "answers" if result.multi_label else "rows"
    if actions.error is None:
        yield f"The rule acts on none of the {unit}."
    else:
        yield (
            f"The rule acts on {actions.shares['act']:.1%} of {unit}, and "
            f"{percent(actions.error)} of those are wrong."
        )
    if found and found.caught is not None:
        yield (
            f"Of {found.n_positive:,} rows of {listed(result.interest, 4)}, "
            f"{percent(1 - found.caught)} escape: they are acted on as something else."
        )
    if result.reweighted:
        yield "Figures are reweighted from these rows' own mix of classes to the declared prior."
        if lacking := [name for name, c in result.classes.items() if not c.n_rows]:
            yield f"There is no row of {listed(lacking, 8)}, so they leave that out."
    yield from result.notes


def _advice(result: Evaluation) -> Iterator[str]:
    if cut := [name for name, lift in result.lift.items() if lift.verdict == "cut"]:
        yield f"With the other signals present, {listed(cut)} could be cut."
