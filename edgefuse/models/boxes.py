"""What a detector found, in the picture's own terms: for a crop, and for `boxes`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import CropSpec
from edgefuse.fusion.outputs import Corners

if TYPE_CHECKING:
    from edgefuse.media.resize import Region
    from edgefuse.models.detections import Detections
    from edgefuse.models.feeding import Fed

SHOWN_SCORE = 0.25  # weaker boxes are evidence, but are not listed
MOST_SUBJECTS = 8  # boxes of a crop that are judged on one picture
Box = dict[str, Any]  # label, score, and box: x1 y1 x2 y2 in the picture's own pixels


class Crops(dict[Corners, np.ndarray]):
    """A model's output (width,) on each box of its crop, the detector's best first."""


class Found:
    """A detector's result on one picture.

    Attributes
    ----------
    scores : float32 (labels,), each label's best
    candidates : (n, 6), best first: x1 y1 x2 y2 from 0 to 1 across the picture, score, label
    size : the picture's height and width
    origin : its x and y in any larger picture that it was cut from
    overlaps : several candidates may stand for one object
    """

    def __init__(self, detections: Detections, fed: Fed, min_score: float) -> None:
        self.scores = detections.best
        self.overlaps = detections.overlaps
        self.size = fed.size
        self.origin = fed.origin
        found = detections.candidates(min_score)
        x1, y1, x2, y2 = fed.shown
        found[:, :4] = (found[:, :4] * ([x2 - x1, y2 - y1] * 2) + [x1, y1] * 2).clip(0, 1)
        self.candidates = found[(found[:, 2:4] > found[:, :2]).all(axis=1)]

    def in_pixels(self, rows: np.ndarray) -> list[list[float]]:
        """Return x1 y1 x2 y2 in the whole picture's pixels, for some of the candidates."""
        return (rows[:, :4] * (self.size[::-1] * 2) + self.origin * 2).round(1).tolist()


class Selection:
    """The boxes that a signal has a use for: those of the columns `labels` among `names`."""

    min_score = SHOWN_SCORE

    def __init__(self, names: Sequence[str], labels: Sequence[int]) -> None:
        self._names = names
        self._is_wanted = np.isin(range(len(names)), labels)

    def candidates(self, found: Found) -> np.ndarray:
        """Return some of `found.candidates`, one for each object."""
        from edgefuse.models.detections import suppress

        rows = found.candidates
        rows = rows[self._is_wanted[rows[:, 5].astype(np.intp)] & (rows[:, 4] >= self.min_score)]
        return (suppress(rows) if found.overlaps else rows).astype(np.float64)

    def boxes(self, found: Found) -> list[Box]:
        """Return one box for each object, best first."""
        rows = self.candidates(found)
        corners = found.in_pixels(rows)
        return [
            {"label": self._names[int(label)], "score": round(score, 4), "box": box}
            for (score, label), box in zip(rows[:, 4:].tolist(), corners, strict=True)
        ]


class Crop(Selection):
    """The boxes that a later model sees, one at a time."""

    def __init__(self, spec: CropSpec) -> None:
        from edgefuse.config.matching import LabelIndex

        names = spec.labels or ()
        labels = LabelIndex(names).need(spec.label, "label") if spec.label else range(len(names))
        super().__init__(names, labels)
        self.min_score = spec.min_score or SHOWN_SCORE
        self._pad = spec.pad

    def regions(self, found: Found) -> dict[Corners, Region]:
        """Return {box in pixels: its padded region}, with one over the limit if there are more."""
        rows = self.candidates(found)[: MOST_SUBJECTS + 1]
        margins = self._pad * (rows[:, 2:4] - rows[:, :2])
        padded = np.hstack((rows[:, :2] - margins, rows[:, 2:4] + margins)).tolist()
        return dict(zip(map(tuple, found.in_pixels(rows)), map(tuple, padded), strict=True))
