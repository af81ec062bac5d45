"""Devices that FFmpeg's wheel cannot read: a Pi's ribbon camera, and microphones.

The wheel has an ALSA of its own, which finds neither the system's settings nor PipeWire.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from functools import partial
from time import monotonic
from typing import Any

from edgefuse.errors import DataError, import_extra
from edgefuse.field.sources.microphone import Chunk
from edgefuse.field.sources.spec import SourceSpec

_PICAMERA_WIDTH = 1280
_BUFFER_S = 1.0  # sound that the driver holds while this thread waits for its turn
_portaudio_lock = threading.Lock()
_listening: set[object] = set()


def library_for(source: SourceSpec) -> Any:
    """Import what reads a source, or say how to install it."""
    if source.is_microphone:
        try:
            return import_extra("sounddevice", "capture")
        except OSError:
            raise DataError("microphones need PortAudio: sudo apt install libportaudio2") from None
    av = import_extra("av", "capture")
    if not source.is_picamera:
        return av
    try:
        import picamera2
    except (ImportError, ValueError):  # the second, if it was built for another numpy
        raise DataError(
            "`picamera` needs picamera2. Run: sudo apt install python3-picamera2, and make the "
            'environment with --system-site-packages. On Bookworm, also: pip install "numpy<2".'
        ) from None
    return picamera2


def picamera_frames(source: SourceSpec) -> Iterator[tuple[float, Any]]:
    """Yield the time, and an `av.VideoFrame`."""
    av = import_extra("av", "capture")
    number = int(source.address.partition(":")[2] or 0)
    with library_for(source).Picamera2(number) as camera:
        size = (source.options or {}).get("video_size")
        width, *height = map(int, size.split("x")) if size else [_PICAMERA_WIDTH]
        # Left to itself, picamera2 picks a sensor mode by its shape, and some modes are crops.
        mode = max(camera.sensor_modes, key=partial(_mode_rank, width))
        across, down = mode["size"]
        # It names a format from its last byte to its first.
        main = {"format": "BGR888", "size": (width, *(height or [width * down // across // 2 * 2]))}
        sensor = {"output_size": mode["size"], "bit_depth": mode["bit_depth"]}
        camera.configure(camera.create_video_configuration(main=main, sensor=sensor))
        camera.start()
        while True:
            pixels = camera.capture_array(wait=source.stall_s)
            yield monotonic(), av.VideoFrame.from_ndarray(pixels, format="rgb24")


def _mode_rank(width: int, mode: dict[str, Any]) -> tuple[int, int, int]:
    """Rank a sensor mode: the whole field first, then enough pixels, and then the fewest."""
    if "crop_limits" not in mode:
        raise DataError("that is not a ribbon camera. Give a USB camera as /dev/video0")
    return math.prod(mode["crop_limits"][2:]), min(mode["size"][0], width), -mode["size"][0]


def microphone_chunks(source: SourceSpec, chunk_s: float) -> Iterator[tuple[float, Chunk]]:
    """Yield the time, and sound at the device's own rate."""
    sounddevice = library_for(source)
    own = object()
    options = source.options or {}
    name = source.address
    try:
        with _portaudio_lock:
            if not _listening:  # PortAudio lists the devices only as it starts
                sounddevice._terminate()
                sounddevice._initialize()
            _listening.add(own)
        with sounddevice.InputStream(
            device=None if name == "default" else int(name) if name.isdecimal() else name,
            samplerate=int(options.get("sample_rate", 0)) or None,
            channels=int(options.get("channels", 1)),
            latency=_BUFFER_S,
        ) as stream:
            rate_hz = round(stream.samplerate)
            while True:
                samples, _ = stream.read(max(round(chunk_s * rate_hz), 1))
                yield monotonic(), Chunk(samples, rate_hz)
    except (sounddevice.PortAudioError, ValueError) as error:
        raise DataError(f"{error}; `python -m sounddevice` lists the devices") from None
    finally:
        _listening.discard(own)
