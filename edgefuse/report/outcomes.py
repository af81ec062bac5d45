"""What the decisions came to, in the terms of a clinic or a plant."""

from __future__ import annotations

from edgefuse.data.dataset import listed
from edgefuse.evaluation.result import Detection, Evaluation, Interval
from edgefuse.report.figures import BLUE, ORANGE
from edgefuse.report.tables import Table, number, percent, ranged

_MOST_CLASSES, _MOST_CURVES, _MOST_IN_A_MATRIX = 100, 24, 20
# By field of `Detection`: its heading, its format, and what it means.
_QUALITY = {
    "sensitivity": ("Sensitivity", ".1%", "of real cases, those labelled so"),
    "specificity": ("Specificity", ".1%", "of the others, those labelled as others"),
    "ppv": ("PPV", ".1%", "positive predictive value: of flags, those that are right"),
    "npv": ("NPV", ".1%", "negative predictive value: of clearances, those that are right"),
    "auroc": ("AUROC", ".3f", "the chance that a real case scores above another row"),
    "average_precision": ("Average precision", ".3f", "the area under precision and recall"),
}
_PER_1000 = {
    "escapes_per_1000": ("Escapes", ".2f", "real cases acted on as something else"),
    "false_rejects_per_1000": ("False rejects", ".2f", "others acted on as real cases"),
    "questions_per_1000": ("Questions", ".1f", "rows left to a person, whatever their label"),
}


def span(interval: Interval | None, form: str = ".1%") -> str:
    return "" if interval is None else " to ".join(number(end, form) for end in interval)


def cards(result: Evaluation) -> list[tuple[str, str, str]]:
    if (found := result.of_interest) is None:
        return []
    shown = {"caught": ("of real cases caught", ".1%")} | {
        key: (f"{heading.lower()} per 1,000", form) for key, (heading, form, _) in _PER_1000.items()
    }
    return [
        (number(getattr(found, key), form), words, span(found.intervals[key], form))
        for key, (words, form) in shown.items()
        if key in found.intervals
    ]


def curves(result: Evaluation) -> dict[str, Detection]:
    """Return those to draw: the classes of interest, or else the commonest."""
    found = _shown(result, result.detection, result.of_interest)
    ranked = sorted(found, key=lambda name: (name not in result.interest, -found[name].n_positive))
    return {name: d for name, d in found.items() if d.curve and name in ranked[:_MOST_CURVES]}


def detection_tables(result: Evaluation) -> list[Table]:
    """Return how well each class that matters is found, overall and by site."""
    shown = _shown(result, result.detection, result.of_interest)
    mix = "at the declared prior" if result.reweighted else "in the mix of these rows"
    by_site = {
        site if len(shown) == 1 else f"{name} at {site}": found
        for site, part in (result.sites if len(result.sites) > 1 else {}).items()
        for name, found in _shown(result, part.detection, part.of_interest).items()
    }
    tables = []
    if len(shown) == 1 and (found := result.of_interest):
        rows = [
            [f"{heading}{' per 1,000' * (key in _PER_1000)}", meaning, _cell(found, key)]
            for key, (heading, _, meaning) in (_QUALITY | _PER_1000).items()
        ]
        note = (
            f"{found.n_positive:,} real cases and {found.n_negative:,} others. Figures are {mix}, "
            f"where {found.prevalence:.2%} are real cases. Brackets hold 95% intervals."
        )
        title = f"Finding {listed(result.interest)}"
        tables.append(Table(title, ["Measure", "Meaning", "Value"], rows, note, n_names=2))
        shown = {}
    for where, heading, each in (("", "Class", shown), (", by site", "Site", by_site)):
        for title, columns in (
            (f"Cases found{where}", _QUALITY),
            (f"Per 1,000 rows{where}", _PER_1000),
        ):
            rows = [
                [name, f"{found.n_positive:,}", *(_cell(found, key) for key in columns)]
                for name, found in list(each.items())[:_MOST_CLASSES]
            ]
            note = " ".join(f"{name}: {meaning}." for name, _, meaning in columns.values())
            note = f"{note * (not where)} Figures are {mix}. Brackets hold 95% intervals.".strip()
            note += f" The JSON has all {len(each)}." * (len(each) > _MOST_CLASSES)
            headings = [heading, "Cases", *(name for name, _, _ in columns.values())]
            tables.append(Table(title, headings, rows, note))
    return tables


def promise_table(result: Evaluation) -> Table:
    rows = [
        [
            p.name,
            percent(p.limit),
            ranged(p.observed, p.interval),
            "broken" if p.broken else "kept" if p.observed <= p.limit else "within chance",
        ]
        for p in result.actions.promises
    ]
    note = (
        "max_error limits the share of actions that are wrong, and max_miss the share of a class "
        "that is acted on as something else."
    )
    return Table("The rule's promises", ["Promise", "Limit", "Here", "Verdict"], rows, note)


def confusion_table(result: Evaluation) -> Table:
    """Return the whole matrix; with many classes, its largest mistakes."""
    names, counts = [*result.classes, "(none)"], result.confusion or []
    if len(counts) > _MOST_IN_A_MATRIX:
        cells = [
            (n, i, j) for i, row in enumerate(counts) for j, n in enumerate(row) if n and i != j
        ]
        worst = sorted(cells, reverse=True)[:_MOST_IN_A_MATRIX]
        rows = [[names[i], names[j], f"{n:,}"] for n, i, j in worst]
        return Table("The commonest confusions", ["Really", "Labelled", "Rows"], rows, n_names=2)
    width = len(counts) + any(row[-1] for row in counts)
    shades = [
        ["", *(_shade(n / max(sum(row), 1), i == j) for j, n in enumerate(row))]
        for i, row in enumerate(counts)
    ]
    rows = [[names[i], *(f"{n:,}" for n in row[:width])] for i, row in enumerate(counts)]
    for i, row in enumerate(result.confusion_when_acting or []):
        for j, n_acted in enumerate(row):
            if n_acted and i != j:
                rows[i][j + 1] += f" ({n_acted:,})"
    note = (
        "Counts of these rows: the truth down the side, and the label along the top. In brackets, "
        "the mistakes that were acted on; the others went to a person."
    )
    return Table("Confusion matrix", ["Really", *names[:width]], rows, note, shades=shades)


def mistake_table(result: Evaluation) -> Table:
    rows = [
        [
            m.row + (f", at {m.site}" if m.site else ""),
            f"{m.true} taken for {m.label}"
            + (
                ""
                if len(m.misled_by) in (0, len(result.signals))
                else f", by {', '.join(m.misled_by)}"
            ),
            m.action,
            percent(m.confidence),
        ]
        for m in result.mistakes
    ]
    note = (
        "Those acted on come first; then the dearest, the escapes and the surest. Where only some "
        "signals made the mistake, they are named."
    )
    return Table("The worst mistakes", ["Where", "Mistake", "Action", "Sure"], rows, note, 3)


def sensor_table(result: Evaluation) -> Table:
    rows = [
        [
            "all working" if state == "working" else f"{name} {state}",
            *map(percent, (t.acted, t.acted_wrongly, t.accuracy, t.confidence, t.noticed)),
        ]
        for i, (name, states) in enumerate(result.sensors.items())
        for state, t in states.items()
        if state != "working" or not i
    ]
    headings = ["Sensor", "Acts on", "Acts wrongly", "Right", "Claims", "Noticed"]
    note = (
        "Shares of all rows. A broken sensor goes on reporting; at best it does no more harm than "
        "an absent one. 'Noticed' is how often it was named as suspect."
    )
    return Table("When a sensor is absent, or breaks", headings, rows, note)


def _shown(
    result: Evaluation, each: dict[str, Detection], together: Detection | None
) -> dict[str, Detection]:
    if together is None:
        return each if result.multi_label else {}
    if len(result.interest) == 1:
        return {result.interest[0]: together}
    return {"(any of these)": together} | {n: each[n] for n in result.interest if n in each}


def _cell(found: Detection, key: str) -> str:
    return ranged(getattr(found, key), found.intervals.get(key), (_QUALITY | _PER_1000)[key][1])


def _shade(share: float, is_right: bool) -> str:
    return f"{BLUE if is_right else ORANGE}{round(130 * share**0.5):02x}"
