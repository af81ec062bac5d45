"""The figures on a report's first screen. They use no term that a plant manager would not know."""

from __future__ import annotations

from edgefuse.data.dataset import listed
from edgefuse.evaluation.result import Evaluation, LimitCheck, Tally
from edgefuse.report.outcomes import figure_cell, sensor_states, worst_rate
from edgefuse.report.page import Card, Level
from edgefuse.report.tables import percent, ranged
from edgefuse.report.verdict import limits_worst_first

_MOST_LIMITS = 3
_MARKED_RISE = 0.05  # the rise in mistakes at which a broken sensor's card is marked
_LEVELS: dict[str, Level] = {"met": "good", "not met": "bad"}


def cards(result: Evaluation) -> list[Card]:
    return [
        *_limits(result),
        Card("Need a person", figure_cell(result.outcome, "to_person"), "of the rows"),
        _missed(result),
        _worst_site(result),
        _worst_sensor(result),
    ]


def _limits(result: Evaluation) -> list[Card]:
    limits = limits_worst_first(result)
    if not limits:
        return [Card("Your limits", "None set", is_wide=True)]
    shown = [_limit(p) for p in limits[:_MOST_LIMITS]]
    if rest := limits[_MOST_LIMITS:]:
        n_met = sum(p.verdict == "met" for p in rest)
        shown.append(Card(f"{len(rest)} more limits", f"{n_met} met", is_wide=True))
    return shown


def _limit(p: LimitCheck) -> Card:
    return Card(
        f"Limit of {percent(p.limit)} on {p.name}" + (f" at {p.site}" if p.site else ""),
        p.verdict.capitalize(),
        f"here {ranged(p.observed, p.interval)}",
        _LEVELS.get(p.verdict, "unsure"),
        is_wide=True,
    )


def _missed(result: Evaluation) -> Card:
    outcome = result.outcome
    if outcome.escaped is None:
        shares = {name: c.missed_by_acting or 0 for name, c in result.classes.items()}
        name = max(shares, key=shares.__getitem__)
        most = f". Most often {name!r}: {percent(shares[name])}" if shares[name] else ""
        detail = f"of the rows are decided wrongly, with no person asked{most}"
        return Card("Missed", figure_cell(outcome, "wrong_rows"), detail)
    names = f" ({listed(result.interest)})" if len(result.interest) in (1, 2) else ""
    detail = f"of positives{names}, with no person asked"
    return Card("Missed", figure_cell(outcome, "escaped"), detail)


def _worst_site(result: Evaluation) -> Card:
    if len(result.sites) < 2:
        return Card("Worst site", "n/a", "as the rows do not come from several sites")
    sites = {name: part.outcome for name, part in result.sites.items()}
    name = max(sites, key=lambda name: worst_rate(sites[name]) - sites[name].accuracy)
    own = sites[name]
    return Card(
        f"Worst site: {name}",
        figure_cell(own, "wrong_rows"),
        f"of its {own.n_rows:,} rows are decided wrongly{_misses(own)}. "
        f"{percent(own.accuracy)} of its answers are right",
    )


def _worst_sensor(result: Evaluation) -> Card:
    _, *faults = sensor_states(result).items()
    if not faults:
        return Card("Worst broken sensor", "n/a", "as no fault could be tried")
    name, own = max(faults, key=lambda fault: worst_rate(fault[1]))
    worst = own.worst["wrong_rows"]
    return Card(
        f"Worst broken sensor: if {name}",
        figure_cell(own, "wrong_rows"),
        "of the rows are decided wrongly"
        + (f" ({percent(worst)} at worst)" if worst > own.wrong_rows else "")
        + f", against {percent(result.outcome.wrong_rows)} now"
        + _misses(own),
        "unsure" if worst_rate(own) > worst_rate(result.outcome) + _MARKED_RISE else "",
    )


def _misses(own: Tally) -> str:
    return "" if own.escaped is None else f". {percent(own.escaped)} of positives are missed"
