"""What was measured of a row's inputs to a model. `inspector.py` measures it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from edgefuse.health.ranges import ExtremesByInput, include


@dataclass
class Inspection:
    """What was seen of one row's inputs.

    Attributes
    ----------
    odd : {signal index: health's code for what is wrong with its reading}
    digests : by index in `Config.readings`, as `digests_of` gives them
    extremes : for the log to keep, so that a fit on it knows the inputs' ranges
    """

    odd: dict[int, int] = field(default_factory=dict)
    digests: dict[int, int] = field(default_factory=dict)
    extremes: ExtremesByInput = field(default_factory=dict)


# Takes each of a model's inputs as (rows, ...). For one row it may also get, by reading, the
# pictures and sounds that they were made from. Returns what it saw on the rows that have anything.
Inspector = Callable[[Sequence[np.ndarray], Mapping[str, Any]], Mapping[int, Inspection]]


def of_windows(windows: Sequence[Inspection]) -> Inspection:
    """Join those of one channel of a sound. A few silent windows are a pause, and no fault."""
    failed = [window for window in windows if window.odd]
    passed = [window for window in windows if not window.odd]
    return _joined(windows, failed[0] if len(failed) > len(passed) else passed[0])


def of_channels(channels: Sequence[Inspection]) -> Inspection:
    """Join those of a sound's channels. One that works is enough."""
    return _joined(channels, min(channels, key=lambda channel: len(channel.odd)))


def _joined(parts: Sequence[Inspection], chosen: Inspection) -> Inspection:
    whole = Inspection(chosen.odd, chosen.digests)
    for part in parts:
        include(whole.extremes, part.extremes)
    return whole
