"""An evaluation in a few plain sentences."""

from __future__ import annotations

from edgefuse.data.dataset import listed
from edgefuse.evaluation.result import ENOUGH_ROWS, Evaluation


def conclude(result: Evaluation) -> list[str]:
    fused, lines = result.fused, []
    if result.fitted_on_these_rows:
        lines.append(
            "These rows include those that the artifact was fitted on, so every figure flatters "
            "it. Evaluate on other rows."
        )
    if not result.calibrated:
        lines.append("The artifact is not calibrated: these are the models' own claims.")
    figures = (
        f"it claims {fused.confidence:.1%} and is right on {fused.accuracy:.1%} of "
        f"{fused.n_rows:,} rows. ECE is {fused.ece:.3f}, where a perfectly calibrated model would "
        f"score about {fused.ece_if_calibrated:.3f}."
    )
    if not fused.holds:
        gap = fused.confidence - fused.accuracy
        way = (
            "is off in some bands"
            if abs(gap) < fused.ece / 2
            else "is too high"
            if gap > 0
            else "is too low"
        )
        lines.append(f"Confidence {way}: {figures} `edgefuse recalibrate` can correct it.")
    elif fused.n_rows < ENOUGH_ROWS:
        lines.append(f"There are too few rows to tell: {figures}")
    else:
        lines.append(f"Confidence holds: {figures}")
    for kind, parts in (("site", result.sites), ("task", result.tasks)):
        if len(parts) > 1 and (
            off := [name for name, part in parts.items() if not part.fused.holds]
        ):
            lines.append(f"By {kind}, it does not hold for {listed(off, 8)}.")
    weak = [
        n
        for n, c in result.classes.items()
        if c.n_rows >= 10 and (c.recall or 0) < min(0.5, fused.accuracy - 0.2)
    ]
    if weak:
        lines.append(f"Under half of the rows of {listed(weak, 8)} get their label.")
    actions = result.actions
    if actions.error is None:
        lines.append("The rule acts on none of the rows.")
    else:
        lines.append(
            f"The rule acts on {actions.shares['act']:.1%} of rows, and {actions.error:.1%} of "
            "those are wrong."
        )
    if cut := [name for name, lift in result.lift.items() if lift.verdict == "cut"]:
        lines.append(f"With the other signals present, {listed(cut)} could be cut.")
    return lines
