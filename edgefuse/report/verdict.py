"""An evaluation in plain sentences, for the person who signs it off."""

from __future__ import annotations

from collections.abc import Iterator

from edgefuse.data.dataset import listed
from edgefuse.evaluation.intervals import is_clearly_over
from edgefuse.evaluation.result import Evaluation, LimitCheck, Scores, Tally
from edgefuse.report.page import Level
from edgefuse.report.tables import percent, ranged

Finding = tuple[Level, str]
_ENOUGH_ROWS = 100
_ENOUGH_OF_A_CLASS = 10
_MOST_ABSTAINED = 0.1
_ECE_TOLERANCE = 0.015  # beyond what chance alone would give
_FAR_WORSE = 0.2  # the gap, as a share, at which a site or an upper end is named


def findings(result: Evaluation) -> list[Finding]:
    """Return what is wrong, then what cannot be told, then the rest. The first sets the colour."""
    checks = (_about_the_rows, _limits, _far_worse, _confidence, _lost_classes)
    found = [finding for check in checks for finding in check(result)]
    found.sort(key=lambda finding: finding[0] != "bad")
    outcome = result.outcome
    lead = f"{percent(outcome.to_person)} of rows need a person. " + (
        f"{_figure(outcome, 'wrong_rows')} are decided wrongly with no person asked."
        if outcome.escaped is None
        else f"{_figure(outcome, 'escaped')} of positives are missed with no person asked, and "
        f"{percent(outcome.unlabelled)} if nobody answers."
    )
    if not found:
        met = ", and every limit is met" if result.actions.promises else ""
        lead = f"Confidence holds{met}. {lead}"
    return [*found, *(("good", line) for line in (lead, *_remarks(result)))]


def positive_name(result: Evaluation) -> str:
    """Name what is looked for, to follow "of"."""
    if result.multi_label:
        return "a label"
    return repr(result.interest[0]) if len(result.interest) == 1 else "any positive"


def limits_worst_first(result: Evaluation) -> list[LimitCheck]:
    return sorted(
        result.actions.promises,
        key=lambda p: (not p.broken, p.observed <= p.limit, p.verdict == "met", bool(p.site)),
    )


def _figure(own: Tally, name: str) -> str:
    """Give a rate, with its upper end where the rows leave room for it to be far higher."""
    value = getattr(own, name)
    _, high = own.intervals[name]
    return percent(value) + (
        f" (perhaps up to {percent(high)})" if high > value + _FAR_WORSE else ""
    )


def _about_the_rows(result: Evaluation) -> Iterator[Finding]:
    if result.fitted_on_these_rows:
        yield (
            "unsure",
            "These rows include those that the system was fitted on, so every figure is too good. "
            "Test it on other rows.",
        )
    if not result.calibrated:
        yield (
            "unsure",
            "The system is not calibrated: it has seen no labelled rows, and never acts.",
        )
    if (share := result.actions.shares["abstain"]) >= _MOST_ABSTAINED:
        yield "bad", f"It abstains on {percent(share)} of the rows: they lack usable readings."
    for problem in dict.fromkeys(result.health.values()):
        yield "bad", f"A sensor looks broken in these rows: {problem}."
    if result.unchecked_actions:
        yield (
            "unsure",
            f"Nobody checked a fair sample of this log's {result.unchecked_actions:,} actions, "
            "so there are too few rows to tell what they miss. The figures are of its questions.",
        )
    if result.untested:
        yield "unsure", f"There is no row of {listed(result.untested, 8)}, so that is untested."
    if idle := [name for name, lift in result.lift.items() if lift.verdict == "cannot be judged"]:
        yield (
            "unsure",
            f"{listed(idle, 8)} cannot be judged: absent, stuck or broken in these rows.",
        )


def _limits(result: Evaluation) -> Iterator[Finding]:
    """Yield the worst of the limits that are not shown to be met."""
    if p := next((p for p in limits_worst_first(result) if p.verdict != "met"), None):
        where = f" at {p.site!r}" if p.site else ""
        figures = f"{p.name} come to {ranged(p.observed, p.interval)}, against {percent(p.limit)}"
        if p.broken:
            yield "bad", f"A limit is exceeded{where}: {figures}."
        elif p.observed > p.limit:
            yield "unsure", f"A limit is exceeded{where}, on too few rows to be sure: {figures}."
        else:
            yield "unsure", f"There are too few rows to tell whether a limit is met: {figures}."


def _far_worse(result: Evaluation) -> Iterator[Finding]:
    """Yield the sites and tasks whose failure the average hides."""
    whole = result.outcome
    for name, part in (*result.sites.items(), *result.tasks.items()):
        own = part.outcome
        if (
            own.intervals["accuracy"][1] < whole.accuracy - _FAR_WORSE
            or own.intervals["wrong_rows"][0] > whole.wrong_rows + _FAR_WORSE
        ):
            yield (
                "bad",
                f"It does far worse at {name!r}: {percent(own.accuracy)} of its answers there are "
                f"right, and {percent(own.wrong_rows)} of rows are decided wrongly.",
            )


def _lost_classes(result: Evaluation) -> Iterator[Finding]:
    if lost := [
        name
        for name, c in result.classes.items()
        if c.n_rows >= _ENOUGH_OF_A_CLASS and (c.missed_by_acting or 0) > 0.5
    ]:
        yield "bad", f"Most rows of {listed(lost, 8)} are missed, with no person asked."


def _confidence(result: Evaluation) -> Iterator[Finding]:
    fused = result.fused
    gap = fused.confidence - fused.accuracy
    if not _holds(fused, 1):
        way = "too high" if gap > 0 else "too low"
        if abs(gap) < fused.ece / 2:  # the bins' gaps mostly cancel
            way = "uneven"
        yield (
            "unsure" if way == "too low" else "bad",
            f"Confidence is {way}: it claims to be {percent(fused.confidence)} sure and is right "
            f"{percent(fused.accuracy)} of the time, with a gap of {100 * fused.ece:.1f} points on "
            "average.",
        )
    elif band := next((b for b in fused.curve if result.is_binary and b.is_too_sure), None):
        yield (
            "bad",
            f"Confidence is too high: where it puts the chance of {positive_name(result)} at "
            f"{percent(band.claimed)}, it is really {percent(band.observed)}.",
        )
    elif fused.n_rows < _ENOUGH_ROWS:
        yield "unsure", f"There are too few rows to tell whether confidence holds: {fused.n_rows}."
    for kind, parts in (("site", result.sites), ("task", result.tasks)):
        off = [
            name
            for name, part in parts.items()
            if not _holds(part.fused, len(parts))
            or (result.is_binary and any(b.is_too_sure for b in part.fused.curve))
        ]
        if off and len(parts) > 1:
            yield "bad", f"By {kind}, confidence does not hold for {listed(off, 8)}."


def _holds(scores: Scores, n_tests: int) -> bool:
    """Whether the ECE is near what chance alone would give, in one of so many tests."""
    low = scores.ece - (scores.ece_limit - scores.ece_if_calibrated)
    return not is_clearly_over(scores.ece_if_calibrated + _ECE_TOLERANCE, scores.ece, low, n_tests)


def _remarks(result: Evaluation) -> Iterator[str]:
    bar = min(0.5, result.fused.accuracy - 0.2)
    if weak := [
        name
        for name, c in result.classes.items()
        if c.n_rows >= _ENOUGH_OF_A_CLASS and (c.recall or 0) < bar
    ]:
        yield f"Under half of the rows of {listed(weak, 8)} get the right label."
    if result.multi_label:
        yield "Each label is decided separately: a row may need a person for one, and miss another."
    if result.reweighted:
        yield "The figures are for the mix of classes expected in use, and not that of these rows."
        lacking = [name for name, c in result.classes.items() if not c.n_rows]
        if lacking and lacking != result.untested:
            yield f"There is no row of {listed(lacking, 8)}, so the figures leave that out."
    yield from result.notes
    if result.spare_sensors:
        yield f"As long as the other sensors work, {listed(result.spare_sensors)} could be cut."
