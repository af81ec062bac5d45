"""A sound in any form: decoded once, resampled, and cut into the windows that a model takes."""

from __future__ import annotations

import io
import re
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.errors import ReadingError, import_extra
from edgefuse.limits import MAX_SAMPLE_RATE_HZ, MAX_SOUND_SAMPLES, MAX_SOUND_WINDOWS
from edgefuse.media.files import read_bytes

_MOST_CHANNELS = 64
_WAV_HEADER_BYTES = 4096  # at most
_OGG_HEADER_BYTES = 27  # of a page (RFC 3533)
_ALIKE = 0.1  # a channel that differs from the mix by at most this share of its power is in it
_SILENT_PEAK = 0.005  # an input with nothing plugged in, which would only dilute a softmax
_STREAM_STARTS = {"FLAC": b'fLaC\0\0\0"', "OGG": b"OggS\0\2"}  # a file has one of these
_MP3_FRAME = re.compile(b"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # at least every 1,441 bytes
_MP3_LENGTH_TAG = re.compile(b"(Xing|Info)\0\0\0[\1-\x0f]")  # or else the length is a guess
_MP3_SLACK_SAMPLES = 2 * 1152  # encoders differ on whether the first and last frames count


class Sound:
    """Samples and their rate: floats from -1 to 1, or int16. Shape (n,) or (n, channels).

    Attributes
    ----------
    samples : float32 (n, channels)
    rate_hz : None for the model's own
    """

    def __init__(self, samples: Any, rate_hz: float | None = None) -> None:
        if rate_hz is not None and not 1 <= rate_hz <= MAX_SAMPLE_RATE_HZ:
            raise ReadingError(f"a rate must be 1 to {MAX_SAMPLE_RATE_HZ} Hz, not {rate_hz}.")
        try:
            self.samples = _as_floats(np.asarray(samples))
        except ValueError as error:
            raise ReadingError(f"these samples are not a sound: {error}.") from None
        self.rate_hz = rate_hz
        self._resampled: dict[tuple[float | None, int], np.ndarray] = {}

    @classmethod
    def read(cls, source: Any) -> Sound:
        """Decode a WAV, FLAC, Ogg or MP3 file, or its bytes."""
        soundfile = import_extra("soundfile", "media")
        data = _with_length(read_bytes(source))
        try:
            with soundfile.SoundFile(stream := io.BytesIO(data)) as file:
                _check_length(file.frames * file.channels)
                sound = cls(file.read(file.frames, "float32", always_2d=True), file.samplerate)
                _refuse_unread_sound(data, file.format, stream.tell())
                _refuse_cut_file(data, file, len(sound.samples))
                return sound
        except soundfile.LibsndfileError as error:
            cause = error.error_string.rstrip(".")
            raise ValueError(f"it is not a whole WAV, FLAC, Ogg or MP3 file ({cause})") from None

    @property
    def has_gaps(self) -> bool:
        """Whether any sample is NaN or infinite."""
        return not np.isfinite(self.samples).all()

    @cached_property
    def distinct_channels(self) -> list[Sound]:
        """Each channel that is not silent, since a mix could mask it; none, if all are alike."""
        # Returning [self] would be a cycle, and hold the samples until a garbage collection.
        if self.samples.shape[1] == 1 or self.has_gaps:
            return []
        mix = self.at(None)
        if ((self.samples - mix) ** 2).mean(axis=0).max() <= _ALIKE * (mix**2).mean():
            return []
        peaks = np.abs(self.samples).max(axis=0)
        is_live = peaks >= min(_SILENT_PEAK, peaks.max() / 10)
        return [Sound(self.samples[:, [k]], self.rate_hz) for k in np.flatnonzero(is_live)]

    def each_channel_at(self, rate_hz: float | None) -> list[np.ndarray]:
        """Return float32 (n, 1) at this rate for each distinct channel, or else for their mix."""
        channels = self.distinct_channels or [self]
        _check_length(len(channels) * len(channels[0].at(rate_hz)))
        return [channel.at(rate_hz) for channel in channels]

    def copy(self) -> Sound:
        return Sound(self.samples.copy(), self.rate_hz)

    def at(self, rate_hz: float | None, channels: int = 1) -> np.ndarray:
        """Return float32 (n, channels) at this rate. Another number of channels is mixed down."""
        if (samples := self._resampled.get((rate_hz, channels))) is None:
            samples = self.samples
            if samples.shape[1] != channels:
                n_given = samples.shape[1]
                samples = samples @ np.full((n_given, 1), 1 / n_given, np.float32)
            if rate_hz and self.rate_hz not in (None, rate_hz):
                _check_length(samples.size * rate_hz / self.rate_hz)
                samples = import_extra("soxr", "media").resample(samples, self.rate_hz, rate_hz)
            if samples.shape[1] != channels:
                samples = samples.repeat(channels, axis=1)
            self._resampled[rate_hz, channels] = samples
        return samples


def windows(samples: np.ndarray, length: int, hop: int) -> list[np.ndarray]:
    """Cut samples (n, channels) into windows. The last ends with them; a short one is padded."""
    spare = len(samples) - length
    if spare <= 0:
        return [np.pad(samples, ((0, -spare), (0, 0))) if spare else samples]
    if spare / hop > MAX_SOUND_WINDOWS:
        raise ValueError(f"it makes over {MAX_SOUND_WINDOWS:,} windows; raise `window.hop_s`")
    starts = list(range(0, spare, hop))
    if len(starts) > 1 and spare - starts[-1] <= min(hop // 2, length - hop):
        starts.pop()  # moving the last window a little leaves no sample out
    starts.append(spare)
    return [samples[start : start + length] for start in starts]


def _refuse_cut_file(data: bytes, file: Any, n_samples: int) -> None:
    """Refuse an MP3 or Ogg file whose end is lost. `file` is its `soundfile.SoundFile`."""
    if file.format == "MP3":
        is_cut = file.frames - n_samples > _MP3_SLACK_SAMPLES and _MP3_LENGTH_TAG.search(data)
    else:
        is_cut = file.format == "OGG" and _end_of_last_page(data) > len(data)
    if is_cut:
        raise ValueError(
            "it is cut short, as by a copy that did not finish. Copy it again, or keep what "
            "there is: ffmpeg -i FILE part.flac"
        )


def _end_of_last_page(ogg: bytes) -> int:
    """Return where it should be: a page's header ends with how many segment lengths follow."""
    header_end = ogg.rfind(b"OggS\0") + _OGG_HEADER_BYTES
    n_segments = sum(ogg[header_end - 1 : header_end])  # 0 if even the header is cut
    return header_end + n_segments + sum(ogg[header_end : header_end + n_segments])


def _refuse_unread_sound(data: bytes, file_format: str, n_read_bytes: int) -> None:
    """Refuse a file of which the decoder has silently read only the start."""
    if file_format == "MP3":  # the rest may be a tag, whose picture has a few such bytes by chance
        rest = data[n_read_bytes:]
        has_more = len(_MP3_FRAME.findall(rest)) > 4 + len(rest) / 3000
    else:
        has_more = file_format in _STREAM_STARTS and data.count(_STREAM_STARTS[file_format]) > 1
    if has_more:
        raise ValueError(
            "it holds more sound than its header says, as when files are joined or written "
            "through a pipe. Convert it first: ffmpeg -i FILE whole.flac"
        )


def _with_length(data: bytes) -> bytes:
    """Have a WAV file read to its end if its recorder was cut off before it wrote the length."""
    at = data.find(b"data", 12, _WAV_HEADER_BYTES) + 4
    if data[8:12] != b"WAVE" or data[at : at + 4] != bytes(4):
        return data
    is_whole = int.from_bytes(data[4:8], "little") == len(data) - 8  # and truly has no samples
    return data if is_whole else data[:at] + b"\xff" * 4 + data[at + 4 :]


def _as_floats(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind not in "iuf":
        raise ValueError(f"they are {samples.dtype.name}, not numbers")
    _check_length(samples.size)
    shaped = samples.squeeze() if samples.ndim > 2 else samples
    shaped = shaped[:, None] if shaped.ndim == 1 else shaped
    if shaped.ndim == 2 and 0 < len(shaped) <= _MOST_CHANNELS < shaped.shape[1]:
        shaped = shaped.T  # channels first, as librosa and torchaudio give them
    if shaped.ndim != 2 or not 0 < shaped.shape[1] <= _MOST_CHANNELS:
        raise ValueError(
            f"their shape is {samples.shape}; expected (n,) or (n, channels), with at most "
            f"{_MOST_CHANNELS} channels"
        )
    if shaped.dtype.kind == "f":
        with np.errstate(over="ignore"):
            return shaped.astype(np.float32, copy=False)
    if shaped.dtype == np.uint8:
        return shaped / np.float32(128) - 1
    # Lists, as from JSON, have no type of their own, and hold 16-bit samples.
    bits = 16 if shaped.itemsize == 8 else 8 * shaped.itemsize
    if shaped.dtype.kind == "u" or (shaped.itemsize == 8 and np.abs(shaped).max(initial=0) > 32768):
        raise ValueError(f"the full scale of {samples.dtype.name} is unclear; give floats or int16")
    return np.divide(shaped, 2 ** (bits - 1), dtype=np.float32)


def _check_length(n_samples: float) -> None:
    if n_samples > MAX_SOUND_SAMPLES:
        raise ValueError(f"it is over the limit of {MAX_SOUND_SAMPLES:,} samples; cut it up")
