"""Sound that is already recorded: a file, or a folder such as a wildlife recorder's card.

Nothing has to be waited for, so the runtime is given many windows at a time.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.values import MAX_NAME_CHARS
from edgefuse.errors import DataError
from edgefuse.field.sources import capture
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.roles import Roles, started_at
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.limits import MAX_NESTING, MAX_RECORDINGS
from edgefuse.media import Sound
from edgefuse.runtime import Runtime

if TYPE_CHECKING:
    from edgefuse.field.sources.detections import DetectionTable

Window = tuple[float, Sound]  # seconds from the start of its file, and its samples
# FFmpeg cannot read Song Meter's own .w4v and .wac, but they must be named and not left unseen.
_SUFFIXES = ".wav .flac .ogg .oga .opus .mp3 .m4a .aac .aif .aiff .w64 .w4v .wac"
_BLOCK_S = 20.0  # of sound in memory
_UNKNOWN_LENGTH = 0x7FFF_0000  # and above, as programs that write to a pipe put it


class Recordings:
    """Decides on the recordings of a site whose other sources are clocks and fixed values.

    Attributes
    ----------
    problems : a sentence on each file that could not be read to its end
    """

    def __init__(
        self, runtime: Runtime, site: str, spec: SiteSpec, recorder: Recorder, every_s: float | None
    ) -> None:
        self.problems: list[str] = []
        self._runtime = runtime
        self._site = site
        self._recorder = recorder
        self._roles = Roles(runtime.artifact.config, spec, runtime.task)
        [self._name] = spec.sensors
        self._source = spec.sources[self._name]
        self._needs = needs = runtime.media[self._name]
        self._length = round(max(needs.window_s, every_s or 0) * needs.rate_hz)
        self._hop = max(1, round((every_s or needs.hop_s) * needs.rate_hz))
        self._is_stopped = False
        path = Path(self._source.address)
        self._files = _sound_files(path) if path.is_dir() else [path]

    def run(
        self, table: DetectionTable | None, progress: Callable[[str, float], None] | None
    ) -> None:
        """Decide on each window of each file, until `stop`. Raises `DataError` if none is read."""
        is_any_read = False
        for i, path in enumerate(self._files):
            if progress:
                progress(path.name, i / len(self._files))
            for windows in self._readable(path):
                is_any_read = True
                self._decide(path, windows, table)
                if self._is_stopped:
                    break
            if table:
                table.end_recording()
            if self._is_stopped:
                return
            gc.collect()  # PyAV's converter is in a cycle, and holds blocks of its file's sound
        if not is_any_read:
            raise DataError(self.problems[0])

    def stop(self) -> None:
        """Make `run` return. A signal handler may call it."""
        self._is_stopped = True

    def _decide(self, path: Path, windows: list[Window], table: DetectionTable | None) -> None:
        runtime = self._runtime
        rate_hz = self._needs.rate_hz
        parts: list[dict[str, Any]] = []
        columns: dict[str, list[Any]] = {self._name: [sound for _, sound in windows]}
        started = started_at(path)
        for start_s, sound in windows:
            end_s = round(start_s + len(sound.samples) / rate_hz, 6)
            parts.append({"file": str(path), "start_s": round(start_s, 6), "end_s": end_s})
            readings = dict(self._roles.standing_readings(started, end_s))
            if runtime.artifact.config.is_sequential:  # nothing is remembered from another file
                readings |= {"time": end_s, "group": str(path)[-MAX_NAME_CHARS:]}
            for name, value in readings.items():
                columns.setdefault(name, []).append(value)

        batch = runtime.decide_batch(
            columns, site=self._site, task=self._roles.task, live=True, parts=parts
        )
        if table:
            table.add(batch, parts, rate_hz)
        for record, (_, sound) in zip(batch.records(), windows, strict=True):
            if record["action"] == "ask":
                self._recorder.keep(record.get("id"), self._name, sound, self._needs)
            self._recorder.emit(record | {"time": record["end_s"]})

    def _readable(self, path: Path) -> Iterator[list[Window]]:
        """Yield a file's windows, a block at a time, as far as it can be read."""
        try:
            yield from filter(None, self._blocks(path))
            _check_length(path)
        except (DataError, ValueError, OSError) as error:
            self.problems.append(f"source {self._name!r}: cannot read {path}: {error}.")
            self._recorder.complain(self.problems[-1])

    def _blocks(self, path: Path) -> Iterator[list[Window]]:
        rate_hz = self._needs.rate_hz
        length, hop = self._length, self._hop  # in samples
        chunks = capture.captured(replace(self._source, audio=str(path)), _BLOCK_S)
        # Files that were joined may change their rate or channels on the way.
        for (own_hz, n_channels), alike in groupby(
            chunks, lambda timed: (timed[1].rate_hz, timed[1].samples.shape[1])
        ):
            held = np.zeros((0, n_channels), np.float32)  # from the start of the last window
            first = 0  # where the next window starts in that
            for end_s, chunk in alike:
                held = np.concatenate((held, chunk.samples))
                start_s = max(end_s - len(held) / own_hz, 0.0)
                samples = Sound(held, own_hz).at(rate_hz, n_channels)
                starts = range(first, len(samples) - length + 1, hop)
                yield [
                    (start_s + i / rate_hz, Sound(samples[i : i + length], rate_hz)) for i in starts
                ]
                if starts:
                    held = held[round(starts[-1] * own_hz / rate_hz) :]
                    first = hop
            # The last window ends with the sound. Only a sound shorter than a window is padded.
            if not first or len(held) > length * own_hz / rate_hz + 1:
                last = samples[-length:]
                yield [(max(end_s - len(last) / rate_hz, 0.0), Sound(last, rate_hz))]


def _check_length(path: Path) -> None:
    """Refuse a WAV file that is shorter than its header says. FFmpeg says nothing of that."""
    with open(path, "rb") as file:
        form, n_bytes = file.read(4), int.from_bytes(file.read(4), "little")
    if form == b"RIFF" and path.stat().st_size < n_bytes < _UNKNOWN_LENGTH:
        raise DataError("its end is missing")


def _sound_files(folder: Path) -> list[Path]:
    """Return the recordings at any depth, by name. Links to folders are not followed."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        files += [x for x in paths if x.suffix.lower() in _SUFFIXES.split() and x.is_file()]
        if len(files) > MAX_RECORDINGS or len(Path(parent).relative_to(folder).parts) > MAX_NESTING:
            raise DataError(
                f"{folder} is over the limit of {MAX_RECORDINGS:,} recordings, or of folders "
                f"{MAX_NESTING} deep. Give its subfolders in turn."
            )
    if not files:
        raise DataError(f"{folder} holds no recording. Their names end in one of {_SUFFIXES}.")
    return sorted(files)
