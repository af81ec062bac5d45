"""An evaluation in a few plain sentences."""

from __future__ import annotations

from collections.abc import Iterator

from edgefuse.data.dataset import listed
from edgefuse.evaluation.result import ENOUGH_ROWS, MOSTLY, Evaluation
from edgefuse.evaluation.sensors import ABSENT, WORKING
from edgefuse.report.tables import percent, ranged

# How each state of a sensor is put, after its name.
STATES = {
    "absent": "is absent",
    "frozen": "is frozen",
    "zero": "reads zero",
    "shuffled": "reads at random",
    "x10": "reads 10x too high",
}
_MOST_PROMISES = 3
_WRONG_POINTS, _ESCAPE_POINTS = 0.05, 0.15  # the harm from a broken sensor that is worth a line


def conclude(result: Evaluation) -> list[str]:
    """Return sentences, the most pressing first."""
    return [*_doubts(result), *_confidence(result), *_actions(result), *_advice(result)]


def case_name(result: Evaluation) -> str:
    """Name what is looked for, to follow "of"."""
    if result.multi_label:
        return "a label"
    return repr(result.interest[0]) if len(result.interest) == 1 else "any case"


def _doubts(result: Evaluation) -> Iterator[str]:
    if result.fitted_on_these_rows:
        yield (
            "These rows include those that the artifact was fitted on, so every figure flatters "
            "it. Evaluate on other rows."
        )
    if not result.calibrated:
        yield "The artifact is not calibrated: these are the models' own claims."
    if (share := result.actions.shares["abstain"]) >= MOSTLY:
        yield f"It abstains on {percent(share)} of the rows, for want of usable readings."
    if result.untested:
        yield f"There is no row of {listed(result.untested, 8)}, so finding that is untested."
    for problem in dict.fromkeys(result.health.values()):
        yield f"A sensor looks broken in these rows: {problem}."
    broken = sorted((p for p in result.actions.promises if p.broken), key=lambda p: bool(p.site))
    for p in broken[:_MOST_PROMISES]:
        yield (
            f"A limit is exceeded{f' at {p.site!r}' * bool(p.site)}: it is {percent(p.limit)} on "
            f"{p.name}, and these rows show {ranged(p.observed, p.interval)}."
        )


def _confidence(result: Evaluation) -> Iterator[str]:
    fused, band = result.fused, result.too_sure
    scope = "the yes-or-no answers in " * result.multi_label
    figures = (
        f"it claims {percent(fused.confidence)} and is right on {percent(fused.accuracy)} of "
        f"{scope}{fused.n_rows:,} rows. Band by band, the gap (ECE) averages "
        f"{percent(fused.ece)}, where chance alone would give about "
        f"{percent(fused.ece_if_calibrated)}."
    )
    if not fused.holds:
        gap = fused.confidence - fused.accuracy
        way = "too high" if gap > 0 else "too low"
        way = "off in some bands" if abs(gap) < fused.ece / 2 else way
        yield f"Confidence is {way}: {figures} `edgefuse recalibrate` can correct it."
    elif band is not None:
        yield (
            f"Confidence is too high: where it puts the probability of {case_name(result)} at "
            f"{percent(band.claimed)}, it is really {percent(band.observed)}. Check the sensors; "
            "`edgefuse recalibrate` can correct it."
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
        wrong = f"{percent(actions.error)} of those are" if actions.error else "none of those is"
        yield f"The rule acts on {percent(actions.shares['act'])} of {unit}, and {wrong} wrong."
    if found and found.caught is not None:
        yield (
            f"Of {found.n_positive:,} real cases ({listed(result.interest, 4)}), "
            f"{percent(1 - found.caught)} escape: they are acted on as something else."
        )
    if result.reweighted:
        mix = "their own mix of classes to the one expected in use"
        if found is not None:
            mix = (
                f"their {percent(found.n_positive / result.fused.n_rows)} of real cases to the "
                f"{percent(found.prevalence)} expected in use"
            )
        yield f"The rows are reweighted from {mix} (the declared prior)."
        lacking = [name for name, c in result.classes.items() if not c.n_rows]
        if lacking and lacking != result.untested:
            yield f"There is no row of {listed(lacking, 8)}, so the figures leave that out."
    yield from result.notes


def _advice(result: Evaluation) -> Iterator[str]:
    if line := max(_sensor_risks(result), default=None):
        yield line[1]
    if cut := [name for name, lift in result.lift.items() if lift.verdict == "cut"]:
        yield f"With the other signals present, {listed(cut)} could be cut."


def _sensor_risks(result: Evaluation) -> Iterator[tuple[float, str]]:
    """Yield the faults that do clearly more harm than an absence: how much, and in words."""
    for name, states in result.sensors.items():
        usual = (states[WORKING], states[ABSENT])
        for state, t in states.items():
            start = f"The worst sensor fault tried: if {name!r} {STATES.get(state)},"
            if (more := t.acted_wrongly - max(u.acted_wrongly for u in usual)) > _WRONG_POINTS:
                yield more, f"{start} {percent(t.acted_wrongly)} of rows are acted on wrongly."
            if (more := (t.escaped or 0) - max(u.escaped or 0 for u in usual)) > _ESCAPE_POINTS:
                yield more, f"{start} {percent(t.escaped)} of real cases escape."
