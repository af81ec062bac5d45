from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from edgefuse.cli import options, show
from edgefuse.report.tables import TextTable, number, percent

if TYPE_CHECKING:
    from edgefuse.artifact import Artifact


@click.command("inspect")
@click.argument("file")
@options.as_json
def command(file: str, as_json: bool) -> None:
    """Describe an artifact or a model."""
    from edgefuse.artifact import Artifact
    from edgefuse.models.describe import describe_model

    if file.lower().endswith((".onnx", ".tflite", ".lite")):
        show_model = show.as_json if as_json else _show_model
        show_model(describe_model(file))
    elif as_json:
        show.as_json(Artifact.read(file).describe())
    else:
        _show_artifact(Artifact.read(file))


def show_rules(artifact: Artifact) -> None:
    """Print each task's rule, its cut-offs, and the early-exit plan if there is one."""
    from edgefuse.report.cut_offs import cut_off_lines

    for task, rule in artifact.rules.items():
        show.say(f"Rule for {task}: {rule.summary}" if task else f"Rule: {rule.summary}")
    for line in cut_off_lines(artifact):
        show.say(line)
    if plan := artifact.report.chosen.get("early exit"):
        show.say(f"Early exit: {plan}.")


def summary_table(artifact: Artifact) -> TextTable:
    """Return the before-and-after table that fitting left in the artifact."""
    report = artifact.report
    multi_label = artifact.config.multi_label
    rows = [
        [
            row.name,
            f"{report.signal_rows.get(row.name, report.n_rows):,}",
            f"{number(row.f1_before)} > {number(row.f1_after)}"
            if multi_label
            else f"{percent(row.accuracy_before)} > {percent(row.accuracy_after)}",
            f"{percent(row.ece_before)} > {percent(row.ece_after)}",
        ]
        for row in report.summary
    ]
    note = "Off by: the average gap between how sure it says it is and how often it is right."
    note += " Score: 1 with no miss and no false alarm (F1)." if multi_label else ""
    headings = ["Signal", "Rows", "Score" if multi_label else "Right", "Confidence is off by"]
    return TextTable("Before > after, on held-out rows", headings, rows, note)


def _show_artifact(artifact: Artifact) -> None:
    from edgefuse.data.dataset import listed

    config = artifact.config
    report = artifact.report
    fitted = (
        f"fitted on {report.n_rows:,} rows of {report.data}"
        if artifact.calibrated
        else "not calibrated"
    )
    show.say(
        f"Artifact {artifact.id}, {fitted}; confidence is capped at "
        f"{100 * artifact.fuser.cap:.6g}%."
    )
    several = ", of which any number may be true" if config.multi_label else ""
    show.say(f"{len(config.classes):,} classes{several}: {listed(config.classes)}")
    show_rules(artifact)
    for name, gallery in artifact.galleries.items():
        if gallery.unrecognisable is None and config.signals[name].input.media != "sound":
            show.say(
                f"Signal {name!r}: the guard against unrecognisable pictures is off. It needs a "
                "gallery of picture files, a model that sets tiny ones apart, and `edgefuse fit`."
            )
    for c in artifact.corrections:
        show.say(
            f"Corrected for site {c.site or '(any)'}, task {c.task or '(any)'}, on {c.n_rows:,} "
            "rows."
        )
    rows = [
        [
            name,
            s["kind"],
            ", ".join(s["reads"]),
            s["model"] or "-",
            ", ".join(s["place"]) or "-",
            f"{s['weight_with_all']:.2f}",
        ]
        for name, s in artifact.describe()["signals"].items()
    ]
    note = "Weight: how much a signal counts when all are present. Alone, it counts 1."
    show.table(
        TextTable(
            "Signals",
            ["Signal", "Kind", "Reads", "Model", "Back end", "Weight"],
            rows,
            note,
            n_names=5,
        )
    )
    if report.summary:
        show.table(summary_table(artifact))
        chosen = [list(item) for item in report.chosen.items()]
        show.table(TextTable("What fitting chose", ["For", "Method"], chosen, n_names=2))
    show.warn(report.warnings)


def _show_model(model: dict[str, Any]) -> None:
    from edgefuse.models.engine import show_shape

    rows = [
        [
            side[:-1],
            t["name"],
            t["dtype"],
            show_shape(t["shape"]),
            "scale {scale:.4g}, zero point {zero_point}".format(**t["quantisation"])
            if t["quantisation"]
            else "",
        ]
        for side in ("inputs", "outputs")
        for t in model[side]
    ]
    note = f"Custom operators: {', '.join(model['custom_ops'])}." if model["custom_ops"] else ""
    title = f"{model['format']} model, {model['size_bytes'] / 1000:,.1f} kB"
    show.table(
        TextTable(title, ["", "Name", "Type", "Shape", "Quantisation"], rows, note, n_names=5)
    )
