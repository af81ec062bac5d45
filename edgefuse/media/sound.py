"""A sound in any form: decoded once, resampled, and cut into the windows that a model takes."""

from __future__ import annotations

import io
import re
from typing import Any

import numpy as np

from edgefuse.errors import ReadingError, import_extra
from edgefuse.limits import MAX_SAMPLE_RATE_HZ, MAX_SOUND_SAMPLES, MAX_SOUND_WINDOWS
from edgefuse.media.files import read_bytes

_MOST_CHANNELS = 64
_WAV_HEADER_BYTES = 4096  # at most
_OGG_COUNT_OFFSET = 26  # of the count of segments, in a page (RFC 3533)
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
                sound = cls(file.read(file.frames, "float32"), file.samplerate)
                _check_whole(data, file, len(sound.samples), stream.read())
                return sound
        except soundfile.LibsndfileError as error:
            cause = error.error_string.rstrip(".")
            raise ValueError(f"it is not a whole WAV, FLAC, Ogg or MP3 file ({cause})") from None

    @property
    def has_gaps(self) -> bool:
        """Whether any sample is NaN or infinite."""
        return not np.isfinite(self.samples).all()

    def each_channel_at(self, rate_hz: float | None) -> list[np.ndarray]:
        """Return float32 (n, 1) at this rate for each channel that is not silent.

        A mix could mask or cancel one of them, so it stands for them only if they are all alike.
        """
        n_channels = self.samples.shape[1]
        if n_channels == 1 or self.has_gaps:
            return [self.at(rate_hz)]
        mix = self.at(None)
        if ((self.samples - mix) ** 2).mean(axis=0).max() <= _ALIKE * (mix**2).mean():
            return [self.at(rate_hz)]
        peaks = np.abs(self.samples).max(axis=0)
        is_live = peaks >= min(_SILENT_PEAK, peaks.max() / 10)
        return [self.at(rate_hz, n_channels)[:, k, None] for k in np.flatnonzero(is_live)]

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


def _check_whole(data: bytes, file: Any, n_samples: int, unread: bytes) -> None:
    """Refuse a file that the decoder has silently read only in part.

    `file` is its `soundfile.SoundFile`, which gave `n_samples` and left the bytes `unread`.
    """
    if file.format == "MP3":
        is_cut = file.frames - n_samples > _MP3_SLACK_SAMPLES and _MP3_LENGTH_TAG.search(data)
        # The rest may be a tag, whose picture has a few such bytes by chance.
        has_more = len(_MP3_FRAME.findall(unread)) > 4 + len(unread) / 3000
    else:
        is_cut = file.format == "OGG" and _ends_inside_a_page(data)
        has_more = file.format in _STREAM_STARTS and data.count(_STREAM_STARTS[file.format]) > 1
    if has_more:
        raise ValueError(
            "it holds more sound than its header says, as when files are joined or written "
            "through a pipe. Convert it first: ffmpeg -i FILE whole.flac"
        )
    if is_cut:
        raise ValueError(
            "it is cut short, as by a copy that did not finish. Copy it again, or keep what "
            "there is: ffmpeg -i FILE part.flac"
        )


def _ends_inside_a_page(ogg: bytes) -> bool:
    """A page's header ends with a count of segments. Their lengths follow, and then they do."""
    rest = ogg[ogg.rfind(b"OggS\0") + _OGG_COUNT_OFFSET :]
    return not rest or len(rest) <= rest[0] + sum(rest[1 : 1 + rest[0]])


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
