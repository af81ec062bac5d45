"""What the decisions came to, in the terms of a clinic or a plant."""

from __future__ import annotations

from edgefuse.evaluation.result import Detection, Evaluation, Part, Tally
from edgefuse.evaluation.sensors import ABSENT, WORKING
from edgefuse.report.figures import BLUE, ORANGE
from edgefuse.report.tables import PER_1000, TextTable, percent, ranged
from edgefuse.report.verdict import limits_worst_first

_MOST_CURVES = 12
_MOST_IN_A_MATRIX = 20
_FEW_SENSORS = 3
_ANY = "any of these"
# How each state of a sensor is put, after its name.
_STATES = {
    ABSENT: "is absent",
    "frozen": "is frozen",
    "zero": "reads zero",
    "shuffled": "reads at random",
    "x10": "reads 10x too high",
}
# By field: its heading, its format, and what it means.
_ACTIONS = {
    "caught": ("Sensitivity", ".1%", "positives that are flagged, or left to a person"),
    "escapes_per_1000": ("Misses per 1,000", PER_1000, "positives cleared with no person asked"),
    "false_rejects_per_1000": (
        "False rejects per 1,000",
        PER_1000,
        "negatives flagged with no person asked",
    ),
    "questions_per_1000": ("Questions per 1,000", PER_1000, "rows left to a person"),
}
_LABELS = {
    "sensitivity": ("Recall", ".1%", "positives that get the label"),
    "specificity": ("Specificity", ".1%", "negatives that do not"),
    "ppv": ("PPV", ".1%", "rows with the label that are positive"),
    "npv": ("NPV", ".1%", "rows without the label that are negative"),
    "auroc": ("AUROC", ".3f", "the chance that a positive scores above a negative"),
}
_TALLIES = {
    "to_person": "Need a person",
    "wrong_rows": "Decided wrongly",
    "escaped": "Positives missed",
}


def worst_rate(own: Tally) -> float:
    """Return the largest share of rows, or of positives, that went wrong with no person asked."""
    return max(own.worst.values())


def figure_cell(own: Tally | Detection, name: str, form: str = ".1%") -> str:
    """Return one figure with its interval."""
    return ranged(getattr(own, name), own.intervals.get(name), form)


def curves(result: Evaluation) -> list[tuple[str, Detection]]:
    """Return those to draw: the classes of interest, then the commonest."""
    drawn = [(name, found) for name, found in _detections(result).items() if found.curve]
    return drawn[:_MOST_CURVES]


def limit_table(result: Evaluation) -> TextTable:
    rows = [
        [
            p.name + (f", at {p.site}" if p.site else ""),
            p.verdict,
            percent(p.limit),
            ranged(p.observed, p.interval),
        ]
        for p in limits_worst_first(result)
    ]
    note = (
        "Wrong actions are a share of the actions taken, and misses a share of the class. A limit "
        "is met if the whole range is within it. A site is listed only if it is over the limit."
    )
    return TextTable("Your limits", ["Limit on", "Verdict", "Limit", "Here"], rows, note, n_names=2)


def detection_tables(result: Evaluation) -> list[TextTable]:
    """Return what becomes of each class that matters, and how good its label is."""
    each = _detections(result)
    actions = _detection_table("What becomes of the positives", each, _ACTIONS)
    actions.headings += ["Cleared up to", "Flagged from"]
    actions.note += (
        " The last two columns are cut-offs on the class's probability, while every sensor works."
    )
    for name, row in zip(each, actions.rows, strict=True):
        cuts = result.cut_offs.get(name)
        row += ["never" if x is None else percent(x) for x in cuts] if cuts else ["-", "-"]
    for site, part in result.sites.items() if len(result.sites) > 1 else ():
        own = {next(iter(each)): part.of_interest} if part.of_interest else part.detection
        each |= {f"{name}, at {site}": found for name, found in own.items()}
    return [actions, _detection_table("The label alone, whatever the action", each, _LABELS)]


def part_table(kind: str, parts: dict[str, Part]) -> TextTable:
    rows = [
        [name, f"{p.fused.n_rows:,}", percent(p.outcome.accuracy), *_tally_cells(p.outcome)]
        for name, p in parts.items()
    ]
    return TextTable(
        f"By {kind}", [kind.title(), "Rows", "Answers right", *_TALLIES.values()], rows
    )


def confusion_table(result: Evaluation) -> TextTable:
    """Return the whole matrix; with many classes, its largest mistakes."""
    if result.multi_label:
        return _confusion_by_label(result)
    names = [*result.classes, "(none)"]
    counts = result.confusion or []
    if len(counts) > _MOST_IN_A_MATRIX:
        cells = [
            (n, i, j) for i, row in enumerate(counts) for j, n in enumerate(row) if n and i != j
        ]
        worst = sorted(cells, reverse=True)[:_MOST_IN_A_MATRIX]
        rows = [[names[i], names[j], f"{n:,}"] for n, i, j in worst]
        return TextTable(
            "The commonest confusions", ["True class", "Labelled", "Rows"], rows, n_names=2
        )
    width = len(counts) + any(row[-1] for row in counts)
    shades = [
        ["", *(_shade(n / max(sum(row), 1), i == j) for j, n in enumerate(row))]
        for i, row in enumerate(counts)
    ]
    rows = [[names[i], *(f"{n:,}" for n in row[:width])] for i, row in enumerate(counts)]
    for i, row in enumerate(result.confusion_when_acting or []):
        for j, n_acted in enumerate(row):
            if n_acted and i != j:
                rows[i][j + 1] += f" ({n_acted:,} acted)"
    note = (
        "For each true class, the number of rows that got each label. A "
        "mistake went to a person unless it is marked as acted on."
    )
    return TextTable("Confusion matrix", ["True class", *names[:width]], rows, note, shades=shades)


def _confusion_by_label(result: Evaluation) -> TextTable:
    rows = []
    for name, d in _detections(result).items():
        hits = d.n_true_positive
        false_flags = d.n_false_positive
        counts = (hits, d.n_positive - hits, false_flags, d.n_negative - false_flags)
        rows.append([name, *(f"{n:,}" for n in counts)])
    headings = ["Class", "Rightly flagged", "Missed", "Wrongly flagged", "Rightly cleared"]
    note = "Counts of these rows, whether they were acted on or went to a person."
    return TextTable("Confusion matrix", headings, rows, note)


def mistake_table(result: Evaluation) -> TextTable:
    rows = []
    for m in result.mistakes:
        mistake = f"{m.true} taken for {m.label}"
        if result.multi_label:
            mistake = f"{m.true} missed" if m.label == f"no {m.true}" else f"false {m.label}"
        if 0 < len(m.misled_by) < len(result.signals):
            mistake += f", by {', '.join(m.misled_by)}"
        rows.append(
            [
                m.row + (f", at {m.site}" if m.site else ""),
                mistake,
                f"{m.action} ({percent(m.confidence)} sure)",
            ]
        )
    note = (
        "Those acted on come first; then the costliest, the misses and the most confident. Where "
        "only some signals made the mistake, they are named."
    )
    return TextTable("The worst mistakes", ["Where", "Mistake", "Action"], rows, note, 2)


def sensor_states(result: Evaluation) -> dict[str, Tally]:
    """Return the outcomes with all sensors working, then with each fault, named in words.

    Where there are many sensors, only each one's absence and its worst fault are given.
    """
    found = {"all work": result.outcome}
    for name, states in result.sensors.items():
        shown = [state for state in states if state != WORKING]
        if len(result.sensors) > _FEW_SENSORS:
            shown = [ABSENT, max(shown, key=lambda state: worst_rate(states[state]))]
        found |= {f"{name} {_STATES[state]}": states[state] for state in shown}
    return found


def sensor_table(result: Evaluation) -> TextTable:
    states = sensor_states(result)
    rows = [
        [name, *_tally_cells(t), _worst(t, "wrong_rows"), _worst(t, "escaped"), percent(t.noticed)]
        for name, t in states.items()
    ]
    note = (
        f"Each fault was tried on {min(t.n_rows for t in states.values()):,} rows, as they would "
        "arrive in use, so the figures include the time taken to detect it. A frozen sensor was "
        "tried at several stuck values: shown are their mean, a range that covers them all, and "
        "the worst. A rarer value can do worse still. Detected: the share of rows on which the "
        "sensor was doubted or set aside."
    )
    note += (
        " Only each sensor's worst fault is shown." if len(result.sensors) > _FEW_SENSORS else ""
    )
    headings = ["Sensors", *_TALLIES.values(), "Wrongly, at worst", "Missed, at worst", "Detected"]
    return TextTable("When a sensor is absent, or breaks", headings, rows, note)


def _detections(result: Evaluation) -> dict[str, Detection]:
    """Return the classes of interest, as one and then apart, then any others by their positives."""
    found = result.detection
    names = sorted(found, key=lambda name: (name not in result.interest, -found[name].n_positive))
    each = {name: found[name] for name in names}
    return {_ANY: result.of_interest} | each if result.of_interest and len(each) > 1 else each


def _detection_table(
    title: str, each: dict[str, Detection], columns: dict[str, tuple[str, str, str]]
) -> TextTable:
    rows = [
        [
            name,
            f"{d.n_positive:,}",
            *(figure_cell(d, key, form) for key, (_, form, _) in columns.items()),
        ]
        for name, d in each.items()
    ]
    headings = ["Class", "Positives", *(name for name, _, _ in columns.values())]
    note = " ".join(f"{name}: {meaning}." for name, _, meaning in columns.values())
    return TextTable(title, headings, rows, note)


def _worst(own: Tally, key: str) -> str:
    return "-" if own.worst.get(key) == getattr(own, key) else percent(own.worst[key])


def _tally_cells(own: Tally) -> list[str]:
    return [figure_cell(own, key) for key in _TALLIES]


def _shade(share: float, is_right: bool) -> str:
    return f"{BLUE if is_right else ORANGE}{round(130 * share**0.5):02x}"
