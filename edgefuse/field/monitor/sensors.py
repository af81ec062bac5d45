"""What a site's latest decisions show with no labels: broken sensors, and shifted outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from edgefuse.field.log.entries import Entries
from edgefuse.fusion import reasons
from edgefuse.fusion.spread import shifts, spread_of

RECENT_ROWS = 2000
_LEAST_ROWS = 100
# Shares of the rows, over which there is a warning. Sampling noise is added to the shifts.
_SUSPECT_SHARE = 0.05
_MISSING_SHIFT = 0.15
_OUTPUT_SHIFT = 0.2
_LATEST_ROWS, _MOSTLY = 10, 8  # a sensor is broken if it was suspect on so many of the latest


def broken_sensors(recent: Entries) -> dict[str, str]:
    """Return {signal: what is wrong}: the last health alarms, and what is mostly suspect."""
    found = dict(recent.extras[-1].get("health", {}))
    for name in recent.description.signatures:
        if recent.is_missing(name, reasons.SUSPECT)[-_LATEST_ROWS:].sum() >= _MOSTLY:
            found.setdefault(name, _usual_reason(recent.missing[-_LATEST_ROWS:], name))
    return {str(name): _problem(reason) for name, reason in found.items()}


def shift_warnings(recent: Entries, broken: Container[str]) -> list[str]:
    """Compare the latest outputs with those of fitting."""
    if len(recent) < _LEAST_ROWS:
        return []
    description, outputs = recent.description, recent.outputs
    warnings = []
    for s, name in enumerate(description.signatures):
        if name in broken:
            continue
        if (share := recent.is_missing(name, reasons.SUSPECT).mean()) > _SUSPECT_SHARE:
            problem = _problem(_usual_reason(recent.missing, name, reasons.SUSPECT))
            warnings.append(f"On {share:.0%} of recent decisions, {problem}.")
        before = description.baseline.get(name)
        # Early exit keeps the hard rows for its later signals, so their outputs are not comparable.
        if before is None or recent.is_missing(name, reasons.SKIPPED).any():
            continue
        present = outputs.present[:, s]
        now = spread_of(outputs.values[s], present, before)
        missing, moved = shifts(before, now)
        if abs(missing) > _MISSING_SHIFT + 0.75 / len(recent) ** 0.5:
            why = f" ({_usual_reason(recent.missing, name)})" if missing > 0 else ""
            warnings.append(
                f"{name!r} is missing from {now[0]:.0%} of recent decisions{why}, against "
                f"{before[0]:.0%} in fitting."
            )
        if moved > _OUTPUT_SHIFT + 1.5 / max(present.sum(), 1) ** 0.5:
            warnings.append(
                f"The outputs of {name!r} have shifted: {moved:.0%} of them lie elsewhere than in "
                "fitting."
            )
    return warnings


def _usual_reason(missing: list[dict[str, str]], signal: str, start: str = "") -> str:
    found = Counter(why[signal] for why in missing if signal in why)
    return next((why for why, _ in found.most_common() if why.startswith(start)), reasons.ABSENT)


def _problem(reason: str) -> str:
    return reason.removeprefix(f"{reasons.SUSPECT}: ")
