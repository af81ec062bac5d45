"""The rows to tune on. Without labels, a frame stands for all those that repeat it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data import Dataset, read_data
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError, EdgefuseError, import_extra
from edgefuse.field.sources.camera import Camera
from edgefuse.field.sources.capture import captured
from edgefuse.field.sources.spec import SourceSpec
from edgefuse.fitting.baking import bake_config
from edgefuse.media import Picture
from edgefuse.profiling.loops import MOST_ROWS, Readings
from edgefuse.runtime import Progress

_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mpg", ".h264", ".mjpeg")
_MOST_FPS = 10  # closer frames would only look like more evidence
_TIMED_FRAMES = 32  # these are held decoded, as a camera gives them
_TIMED_BYTES = 100 << 20  # or fewer are: 32 frames of 4K video would take 800 MB
_ALLOWED_CHANGES = 12  # rows are kept until the limit allows this many: more gain little
_FEWEST_ROWS = 200
_THUMBNAIL = (96, 64)
_LEAST_CHANGE = 10  # of 255, which a camera's noise stays under in a thumbnail


class TuningRows(NamedTuple):
    """Rows to score on, how many rows (rows,) each stands for, and some to time, shuffled."""

    data: Dataset
    weights: np.ndarray
    readings: list[Readings]


def labelled_sample(source: Any, config: Config) -> TuningRows:
    if _is_video(source):
        raise DataError(f"{source} is a video, which has no labels. Give --max-changed.")
    data = read_data(source, config, labelled=True)
    return TuningRows(data, np.ones(data.n_rows), _shuffled(data))


def unlabelled_sample(
    source: Any, config: Config, folder: Path, max_changed: float, scratch: Path, progress: Progress
) -> TuningRows:
    """Read a video, or any data, and keep as many different rows as the limit needs."""
    most = max(round(_ALLOWED_CHANGES / max_changed), _FEWEST_ROWS)
    progress("looking for rows that differ", 0)
    if _is_video(source):
        name = _picture_reading(config, folder)
        rows, weights = _different((_thumbnail(_pixels(x)) for x in _frames(source)), most)
        files = _saved_frames(source, set(rows), scratch, progress)
        data = Dataset(str(source), len(files), {name: np.array(files)})
        timed = _shuffled(data)
        n_timed = min(_TIMED_FRAMES, _TIMED_BYTES // Picture(files[0]).pixels.nbytes + 1)
        readings = [{name: Picture(row[name]).pixels} for row in timed[:n_timed]]
    else:
        data = read_data(source, config)
        by_row = zip(*data.columns.values(), strict=True)
        # A picture says that a row repeats another only if the row holds nothing else.
        thumbnails = (None if others else _thumbnail(cell) for cell, *others in by_row)
        rows, weights = _different(thumbnails, most)
        data = data.take(rows)
        readings = _shuffled(data)
    return TuningRows(replace(data, labels=np.full(data.n_rows, -1)), weights, readings)


def _shuffled(data: Dataset) -> list[Readings]:
    """Files are often sorted by class, and early exit's time depends on the row."""
    if not data.n_rows:
        raise DataError(f"{data.source} has no rows to tune on.")
    order = np.random.default_rng(0).permutation(data.n_rows)[:MOST_ROWS]
    return [{name: column[i] for name, column in data.columns.items()} for i in order]


def _different(thumbnails: Iterable[np.ndarray | None], most: int) -> tuple[list[int], np.ndarray]:
    """Return up to `most` rows that repeat no earlier one, and how many rows each stands for."""
    firsts: list[int] = []  # for each row, the one that stands for it
    seen: dict[int, int] = {}
    last = None
    for row, thumbnail in enumerate(thumbnails):
        if thumbnail is None:
            firsts.append(row)
        elif last is not None and np.abs(thumbnail - last).max() <= _LEAST_CHANGE:
            firsts.append(firsts[-1])
        else:
            last = thumbnail
            firsts.append(seen.setdefault(hash(thumbnail.tobytes()), row))
    rows, weights = np.unique(firsts, return_counts=True)
    kept = np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)
    return rows[kept].tolist(), weights[kept]


def _thumbnail(cell: Any) -> np.ndarray | None:
    """Return int16 (height, width), the mean of each part; None if it is no 8-bit picture."""
    with suppress(ValueError, TypeError, EdgefuseError):  # running the model says what is wrong
        if (pixels := Picture(cell).pixels).dtype == np.uint8:
            cv2 = import_extra("cv2", "media")
            small = cv2.resize(pixels, _THUMBNAIL, interpolation=cv2.INTER_AREA)
            return np.atleast_3d(small).mean(axis=2).astype(np.int16)
    return None


def _is_video(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _VIDEOS


def _picture_reading(config: Config, folder: Path) -> str:
    """Return the reading that a video is for. The others will be absent."""
    baked = bake_config(config, folder, {})[0]
    takers = [name for name, spec in baked.signals.items() if spec.input.media == "picture"]
    names = list(dict.fromkeys(baked.readings_of(name)[0] for name in takers))
    if len(names) != 1:
        raise DataError(
            f"a video is one reading, but the config's pictures are: {listed(names)}. Name each "
            "row's files in a CSV file instead."
        )
    return names[0]


def _frames(video: Any) -> Iterator[Camera]:
    """Yield a camera that holds each frame in turn. It converts a frame only on request."""
    source = SourceSpec(video=os.path.abspath(video), fps=_MOST_FPS)
    camera = Camera(source)
    try:
        for time_s, frame in captured(source):
            camera.show(frame, time_s)
            yield camera
    except DataError as error:
        raise DataError(f"cannot read {video}: {error}.") from None


def _pixels(camera: Camera) -> np.ndarray:
    picture, _ = camera.pictures()
    return picture.pixels


def _saved_frames(video: Any, rows: set[int], folder: Path, progress: Progress) -> list[Path]:
    """Write frames as TIFF: a JPEG file would be decoded at a smaller scale, unlike a frame."""
    pillow = import_extra("PIL.Image", "media")
    files = []
    for row, camera in enumerate(_frames(video)):
        if row in rows:
            files.append(folder / f"{row}.tif")
            pillow.fromarray(_pixels(camera)).save(files[-1], compression="jpeg", quality=95)
            progress("reading the video", len(files) / len(rows))
    return files
