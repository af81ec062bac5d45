"""A video source's newest frame, and whether the scene has changed enough to run its models."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from edgefuse.errors import DataError, import_extra
from edgefuse.field.sources.spec import SourceSpec
from edgefuse.health.frozen import LONGEST_S, Run
from edgefuse.media import Picture

_MOST_CELLS_ACROSS = 240
_PLANAR = ("yuv420p", "yuvj420p")
# Changes in a cell's mean brightness or colour, of 255. A cell's own threshold is what a line one
# pixel wide would make of `_LINE_CONTRAST`; a sensor's noise shrinks with the cell in the same way.
_LINE_CONTRAST = 80
_LEAST_CHANGE = 10
# Under this mean level above black, changes count for more, as they would at full brightness.
_DIM_LEVEL = 64
_BLACK = 16
_NOISE_MEDIANS = 5  # but a change must be this many times the median, or night noise would be one
_LARGE_SHARE = 0.03  # of the cells: such a change is run even where the picture keeps moving
_MOTION_SHARE = 0.003  # of the cells: such a change opens a visit
_MOTION_SPAN_S = 0.5  # over which it is measured, or slow movement would never add up to it
# A cell keeps moving if changes near it come this close together, in seconds and in cells.
_RESTLESS_S, _RESTLESS_CELLS = 2.0, 8
_SHARE_OF_STEADY_TIME = 0.25  # outputs stand for this share of the time that the answer has
_FROZEN_PERIOD_S = 1.0  # between the frames that are tested for a freeze, to save CPU time


class Camera:
    """Compares each frame with the one that was last run, on a grid of small cells.

    One changed cell is enough, so a crack or a far figure is seen at once. Cells that keep changing
    while the answer stays the same, as with leaves or a clock, count only as part of a large
    change. An answer that has just changed is trusted for less time, as a cache trusts a page that
    has just changed (the adaptive time to live of Cate 1992).

    Attributes
    ----------
    frame : the newest `av.VideoFrame`
    has_new_frame : whether the models have yet to see that frame
    longest_reuse_s : for how long the outputs for one frame may stand
    """

    def __init__(self, source: SourceSpec) -> None:
        self._source = source
        self._av = import_extra("av", "capture")
        self._reformatters: dict[str, Any] = defaultdict(
            self._av.video.reformatter.VideoReformatter
        )
        self._cv2 = import_extra("cv2", "capture")
        self._change = _LEAST_CHANGE  # over which a cell counts as changed
        self.longest_reuse_s = 0.0
        self._repeats = Run()
        self._motion_cells = np.zeros(0, np.uint8)
        self._motion_s = -math.inf
        self.clear()

    def clear(self) -> None:
        """Forget the scene, so that the next frame is run."""
        self.has_new_frame = False
        self._time_s = self._run_s = self._answer_s = -math.inf
        self._answer: object = None
        self._cells: np.ndarray | None = None
        self._run_cells = self._changed_s = self._restless_s = np.zeros(0)

    def end_reuse(self) -> None:
        """Have the next frame run, whatever it shows."""
        self._run_s = -math.inf

    def show(self, frame: Any, time_s: float) -> None:
        """Take the newest frame, at seconds on its source's clock."""
        self.frame = frame
        self.has_new_frame = True
        self._time_s = time_s
        self._cells = None

    def pictures(self) -> tuple[Picture, Callable[[], np.ndarray]]:
        """Return what the models see of the frame, and a function that gives the picture to keep.

        That one is whole, so that boxes match it, and is darker outside the region.
        """
        whole = self._masked(self._converted("rgb24").to_ndarray())
        rows, columns = region = _slices(whole, self._source.region)

        def kept() -> np.ndarray:
            pixels = whole // 2
            pixels[region] = whole[region]
            return pixels

        return Picture(whole[region], origin=(columns.start, rows.start)), kept

    def is_frozen(self) -> bool:
        """Say whether the frames have been exactly the same for too long."""
        is_soon = 0 <= self._time_s - self._repeats.last_s < _FROZEN_PERIOD_S
        if self._repeats.length_s > LONGEST_S or not is_soon:
            self._repeats = self._repeats.then(zlib.crc32(self._grid().data), self._time_s)
        return self._repeats.length_s > LONGEST_S

    def is_unchanged(self) -> bool:
        """Say whether the outputs for the frame last run may stand for this one."""
        age_s = self._time_s - self._run_s
        if not 0 <= age_s < self.longest_reuse_s - 1e-6:
            return False
        if (difference := self._difference(self._run_cells)) is None:
            return False
        if not difference.any():
            return True
        if age_s > _SHARE_OF_STEADY_TIME * (self._run_s - self._answer_s):
            return False
        if np.count_nonzero(difference > _LEAST_CHANGE) > _LARGE_SHARE * difference.size:
            return False
        return bool(
            (self._restless_s[difference > self._change] > self._time_s - _RESTLESS_S).all()
        )

    def has_changed(self) -> bool:
        """Say whether the scene differs from that last run, at most once in the time of a reuse."""
        if 0 <= self._time_s - self._run_s < self.longest_reuse_s:
            return False
        difference = self._difference(self._run_cells)
        return difference is None or bool((difference > self._change).any())

    def note_run(self, answer: object) -> None:
        """Remember that the newest frame was run, and what came of it."""
        self.has_new_frame = False
        if not self.longest_reuse_s:
            return
        now_s = self._time_s
        difference = self._difference(self._run_cells)
        if difference is None or answer != self._answer:
            self._answer = answer
            self._answer_s = -math.inf if difference is None else now_s
            self._changed_s, self._restless_s = np.full((2, *self._grid().shape[1:]), -math.inf)
        elif (changed := difference > self._change).any():
            near = self._cv2.dilate(changed.view(np.uint8), None, iterations=_RESTLESS_CELLS) > 0
            self._restless_s[near & (self._changed_s > now_s - _RESTLESS_S)] = now_s
            self._changed_s[near] = now_s
        self._run_cells, self._run_s = self._grid(), now_s

    def sees_motion(self) -> bool:
        """Say whether the scene differs from that of a moment ago, for opening a visit."""
        difference = self._difference(self._motion_cells)
        if not 0 <= self._time_s - self._motion_s < _MOTION_SPAN_S:
            self._motion_cells, self._motion_s = self._grid(), self._time_s
        return difference is not None and bool((difference > self._change).mean() > _MOTION_SHARE)

    def _converted(self, format: str) -> Any:
        try:  # with threads, FFmpeg takes four times the CPU for this
            return self._reformatters[format].reformat(self.frame, format=format, threads=1)
        except self._av.FFmpegError as error:
            self.clear()
            raise DataError(f"a frame cannot be converted: {error.strerror}.") from None

    def _grid(self) -> np.ndarray:
        """Return each cell's mean Y, U and V, uint8 (3, rows, columns)."""
        if self._cells is None:
            frame = self.frame
            if frame.format.name not in _PLANAR:
                frame = self._converted(_PLANAR[0])
            planes = [self._in_view(plane) for plane in frame.planes]
            height, width = planes[0].shape
            side = 4  # of a cell, in pixels
            while max(height, width) > side * _MOST_CELLS_ACROSS:
                side *= 2
            rows, columns = max(height // side, 1), max(width // side, 1)
            self._cells = np.stack([self._shrunk(plane, rows, columns) for plane in planes])
            self._change = max(_LINE_CONTRAST // side, _LEAST_CHANGE)
        return self._cells

    @property
    def _turns(self) -> int:
        """Quarter turns anticlockwise that make the frame upright."""
        return round((self.frame.rotation - self._source.rotate) / 90)

    def _masked(self, values: np.ndarray) -> np.ndarray:
        """Return (height, width, ...) upright, with 0 under the mask."""
        values = np.rot90(values.copy() if self._source.mask else values, self._turns)
        for rectangle in self._source.mask:
            values[_slices(values, rectangle)] = 0
        return values

    def _in_view(self, plane: Any) -> np.ndarray:
        """Return a plane's region. It is turned back, since resizing would otherwise copy it."""
        stored = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        upright = self._masked(stored)
        return np.rot90(upright[_slices(upright, self._source.region)], -self._turns)

    def _shrunk(self, values: np.ndarray, rows: int, columns: int) -> np.ndarray:
        """Average by halving, for which bilinear resizing is exact and 10 times as fast as AREA."""
        while values.shape != (rows, columns):
            height, width = values.shape
            size = max(width // 2, columns), max(height // 2, rows)
            values = self._cv2.resize(values, size)
        return values

    def _difference(self, other: np.ndarray) -> np.ndarray | None:
        """Return each cell's largest change (rows, columns); None if the sizes differ."""
        if (cells := self._grid()).shape != other.shape:
            return None
        difference = (np.maximum(cells, other) - np.minimum(cells, other)).max(axis=0)
        level = cells[0].sum() / max(np.count_nonzero(cells[0]), 1) - _BLACK  # of what is unmasked
        if level >= _DIM_LEVEL:
            return difference
        noise = _NOISE_MEDIANS * (np.median(difference) + 0.5)  # the half is lost to rounding
        return difference / np.clip(level / _DIM_LEVEL, min(noise / self._change, 1), 1)


def _slices(values: np.ndarray, rectangle: tuple[float, ...]) -> tuple[slice, slice]:
    """Return the rows and columns that x1, y1, x2, y2 touch, given as shares of the picture."""
    x1, y1, x2, y2 = rectangle
    height, width = values.shape[:2]
    return (
        slice(int(y1 * height), math.ceil(y2 * height)),
        slice(int(x1 * width), math.ceil(x2 * width)),
    )
