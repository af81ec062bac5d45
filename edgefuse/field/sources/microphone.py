"""An audio source's samples, handed on a whole window or hop at a time."""

from __future__ import annotations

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

    def __init__(self, needs: Needs, every_s: float | None) -> None:
        self.needs = needs
        # A question's clip has all that was heard for it.
        self._clip_s = max(_CLIP_S, every_s or 0) + needs.window_s
        self.clear()

    def clear(self) -> None:
        self._rate_hz = self._n_given = 0
        self._samples = np.zeros((0, 0))  # the last that were handed on, then those that wait

    def push(self, chunk: Chunk | None) -> Sound | None:
        """Add a chunk, or None at the end of a recording; return the sound that is ready."""
        if chunk:
            if (chunk.rate_hz, chunk.samples.shape[1]) != (self._rate_hz, self._samples.shape[1]):
                self._samples = chunk.samples[:0]
                self._rate_hz = chunk.rate_hz
                self._n_given = 0
            self._samples = np.concatenate((self._samples, chunk.samples))
        needs = self.needs
        rate_hz = self._rate_hz
        start, end = self._n_given, len(self._samples)  # of the samples that wait
        if chunk:  # a whole window first, and then whole hops
            hop = max(1, round(min(needs.hop_s, needs.window_s) * rate_hz))
            least = start + hop if start else round(needs.window_s * rate_hz)
            end = start if end < least else end - (end - least) % hop
        if end == start:
            return None
        ready = self._samples[start:end]
        self._n_given = min(end, round(self._clip_s * rate_hz))
        self._samples = self._samples[end - self._n_given :]
        return Sound(ready, rate_hz)

    def clip(self) -> Sound:
        """Return the last few seconds that the models were given."""
        return Sound(self._samples[: self._n_given], self._rate_hz)
