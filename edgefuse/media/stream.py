"""Sound that arrives in chunks of any size, gathered so that no sample is skipped."""

from __future__ import annotations

import math
import threading
from collections import deque

import numpy as np

from edgefuse.limits import MAX_SOUND_SAMPLES, MAX_WAITING_SOUND_S
from edgefuse.media.needs import Needs
from edgefuse.media.sound import Sound


class SoundStream:
    """Keeps the sound since the last `take`, and enough before it to fill a window."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._rate_hz: float = needs.rate_hz
        self._lock = threading.Lock()
        self._chunks: deque[tuple[float, np.ndarray]] = deque()  # each with its time
        self._n_new = 0
        self._last_s = -math.inf
        self._tail = np.zeros((0, 1), np.float32)  # the end of what `take` last gave

    def push(self, sound: Sound, at_s: float, max_age_s: float, is_whole: bool = False) -> None:
        """Add a chunk, and drop old ones. One that `is_whole` gets no earlier sound before it."""
        samples = sound.samples
        n_channels = samples.shape[1]
        rate_hz = sound.rate_hz or self._needs.rate_hz
        with self._lock:
            has_changed = (rate_hz, n_channels) != (self._rate_hz, self._tail.shape[1])
            if has_changed:
                waiting = self._joined(self._tail[:0]).at(rate_hz, n_channels)
                self._chunks = deque([(self._last_s, waiting)])
                self._n_new = len(waiting)
                self._rate_hz = rate_hz
            if has_changed or is_whole or at_s - self._last_s > max_age_s:
                self._tail = samples[:0]
            self._chunks.append((at_s, samples))
            self._n_new += len(samples)
            self._last_s = at_s
            most_samples = min(MAX_WAITING_SOUND_S * rate_hz, MAX_SOUND_SAMPLES / n_channels / 4)
            while len(self._chunks) > 1 and (
                self._n_new > most_samples or at_s - self._chunks[0][0] > max_age_s
            ):
                self._n_new -= len(self._chunks.popleft()[1])

    def take(self) -> Sound:
        """Return the new sound. If that is less than a window, earlier sound is put before it."""
        with self._lock:
            length = round(self._needs.window_s * self._rate_hz)
            n_spare = len(self._tail) + self._n_new - length
            sound = self._joined(self._tail[max(n_spare, 0) :])
            self._tail = sound.samples[-length:].copy()
            self._chunks.clear()
            self._n_new = 0
        return sound

    def _joined(self, earlier: np.ndarray) -> Sound:
        return Sound(np.concatenate([earlier, *(x for _, x in self._chunks)]), self._rate_hz)
