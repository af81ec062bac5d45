"""An audio source's samples, handed on a whole window or hop at a time."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from edgefuse.media import Needs, Sound

_CLIP_S = 3.0


class Chunk(NamedTuple):
    """What a source gave in one go, however short."""

    samples: np.ndarray  # float32 (n, channels)
    rate_hz: int

    def last(self, seconds: float) -> Chunk:
        start = max(len(self.samples) - round(seconds * self.rate_hz), 0)
        return Chunk(self.samples[start:], self.rate_hz)


class Microphone:
    """Holds sound back until there is enough, so that no model hears a window of mostly padding."""

    def __init__(self, every_s: float | None = None) -> None:
        self._clip_s = max(_CLIP_S, every_s or 0)  # a question's clip has all that was heard for it
        self._form = (0, 0)  # rate and channels
        self.clear()

    def clear(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._given: deque[np.ndarray] = deque()
        self._n_waiting = self._n_given = 0

    def push(self, chunk: Chunk, needs: Needs) -> Sound | None:
        """Add a chunk; return the sound that is ready, if any is."""
        if (form := (chunk.rate_hz, chunk.samples.shape[1])) != self._form:
            self._form = form
            self.clear()
        self._chunks.append(chunk.samples)
        self._n_waiting += len(chunk.samples)
        least, hop = self._lengths(needs)
        if self._n_waiting < least:
            return None
        return self._give(least + (self._n_waiting - least) // hop * hop, needs)

    def flush(self, needs: Needs) -> Sound | None:
        """Return the rest of a recording."""
        return self._give(self._n_waiting, needs) if self._n_waiting else None

    def clip(self) -> Sound | None:
        """Return the last few seconds that the models were given."""
        return Sound(np.concatenate(self._given), self._form[0]) if self._given else None

    def _lengths(self, needs: Needs) -> tuple[int, int]:
        """Return the fewest samples worth handing on, and those of a hop."""
        rate_hz = self._form[0]
        hop = max(1, round(min(needs.hop_s, needs.window_s) * rate_hz))
        return hop if self._given else round(needs.window_s * rate_hz), hop

    def _give(self, n_samples: int, needs: Needs) -> Sound:
        rate_hz = self._form[0]
        samples = self._chunks[0] if len(self._chunks) == 1 else np.concatenate(self._chunks)
        ready, rest = samples[:n_samples], samples[n_samples:]
        self._chunks, self._n_waiting = [rest] if len(rest) else [], len(rest)
        self._given.append(ready)
        self._n_given += n_samples
        while self._n_given - len(self._given[0]) >= max(self._clip_s, needs.window_s) * rate_hz:
            self._n_given -= len(self._given.popleft())
        return Sound(ready, rate_hz)
