"""Frames and sound from files, devices and the network, mostly through FFmpeg (PyAV)."""

from __future__ import annotations

import errno
import logging
import math
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from time import monotonic
from typing import Any

from edgefuse.errors import DataError, import_extra, without_addresses
from edgefuse.field.sources import hardware
from edgefuse.field.sources.microphone import Chunk
from edgefuse.field.sources.spec import SourceSpec
from edgefuse.limits import MAX_PICTURE_PIXELS

Timed = Iterator[tuple[float, Any]]  # seconds on the source's clock, and a frame or a `Chunk`
STALLED = "it has stalled"
_IF_SELF_SIGNED = (
    ". If the camera signs its own certificate, give it as `options: {ca_file: camera.pem}`, or "
    "trust any with `options: {tls_verify: 0}`"
)
_OPEN_S = 10.0
_GAP_S = 0.2  # Vorbis stamps may be out by a block, which is shorter
_DEBIAN_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_LIMITS = {"max_pixels": str(MAX_PICTURE_PIXELS)}
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 4.0
_logger = logging.getLogger("edgefuse")


def captured(source: SourceSpec, chunk_s: float = 0.0) -> Timed:
    """Yield a source's frames (`av.VideoFrame`) or chunks of sound. Raises `DataError`."""
    av = import_extra("av", "capture")
    try:
        if source.is_microphone:
            items = hardware.microphone_chunks(source, chunk_s)
        elif source.is_picamera:
            items = hardware.picamera_frames(source)
        else:
            items = _chunks(av, source, chunk_s) if source.audio else _frames(av, source)
        period_s = 1 / (source.fps or math.inf)
        due_s = -math.inf
        for time_s, item in items:
            if time_s >= due_s - period_s / 100:
                due_s = period_s + (due_s if time_s < due_s + period_s else time_s)
                yield time_s, item
    except (av.ExitError, TimeoutError):
        raise DataError(STALLED) from None
    except av.FFmpegError as error:
        # Its full text holds the address. FFmpeg has no error of its own for a bad certificate.
        is_tls = source.address.startswith(("https:", "rtsps:")) and error.errno == errno.EIO
        raise DataError(f"{error.strerror}{_IF_SELF_SIGNED * is_tls}") from None
    except (OSError, RuntimeError, ValueError, IndexError) as error:
        raise DataError(without_addresses(str(error))) from None


def followed(source: SourceSpec, chunk_s: float, stopping: threading.Event) -> Iterator[Any]:
    """Yield what a live source gives until `stopping`. If it is lost, yield why and retry."""
    delay_s = _FIRST_RETRY_S
    while not stopping.is_set():
        try:
            for _, item in captured(source, chunk_s):
                if stopping.is_set():
                    return
                yield item
                delay_s = _FIRST_RETRY_S
            yield "it has ended"
        except DataError as error:
            yield str(error)
        stopping.wait(delay_s)
        delay_s = min(2 * delay_s, _LONGEST_RETRY_S)


@contextmanager
def _opened(av: Any, source: SourceSpec) -> Iterator[tuple[Any, Any]]:
    options = dict(_LIMITS)
    if "://" in source.address:
        # FFmpeg would otherwise study the stream for 5 s, and trust any certificate.
        options |= {"rtsp_transport": "tcp", "analyzeduration": "500000", "tls_verify": "1"}
        # The wheel's own FFmpeg looks for authorities where the system that built it kept them.
        options["ca_file"] = ssl.get_default_verify_paths().cafile or _DEBIAN_AUTHORITIES
    # Before version 19, which needs Python 3.12, PyAV refuses a tag that is not UTF-8 by default.
    tags = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    with av.open(
        source.address,
        format="v4l2" if source.is_device else None,
        options=options | (source.options or {}),
        timeout=(_OPEN_S, source.stall_s) if source.is_live else None,
        **tags,
    ) as container:
        if (stream := container.streams.best(source.kind)) is None or not stream.codec_context:
            raise DataError(f"it holds no {source.kind} that FFmpeg can decode")
        decoder = stream.codec_context
        # This one would fill the rest of a cut frame from an older one, and not mark it as damaged.
        decoder.options = _LIMITS | ({"err_detect": "explode"} if decoder.name == "mjpeg" else {})
        yield container, stream


def _decoded(av: Any, container: Any, stream: Any, source: SourceSpec) -> Iterator[Any]:
    is_empty = True
    is_damaged = False
    n_damaged = 0
    stall_s = source.stall_s if source.is_live else math.inf
    due_s = monotonic() + _OPEN_S + stall_s
    # A camera's other streams may go on after this one has stopped, which no timeout would catch.
    for packet in container.demux() if source.is_live else container.demux(stream):
        try:
            frames = packet.decode() if packet.stream is stream else []
        except av.FFmpegError:
            frames = []
            is_damaged = True
            n_damaged += 1
        for frame in frames:
            # Each picture up to the next key frame is built on the damaged one, and is not marked.
            is_built_on = is_damaged and source.kind == "video" and not frame.key_frame
            is_damaged = frame.is_corrupt or is_built_on
            n_damaged += is_damaged
            if not is_damaged:
                is_empty = False
                yield frame
                due_s = monotonic() + stall_s
        if monotonic() > due_s:
            raise DataError("its frames are damaged" if is_damaged else STALLED)
    if is_empty:
        too_large = f", or it is over {MAX_PICTURE_PIXELS:,} pixels" if source.video else ""
        raise DataError(f"it is empty or cannot be decoded{too_large}")
    if n_damaged and source.is_recording:
        _logger.warning("%s: %d damaged frames were passed over.", source.address, n_damaged)


def _frames(av: Any, source: SourceSpec) -> Timed:
    with _opened(av, source) as (container, stream):
        start_s = (container.start_time or 0) / av.time_base
        period_s = 1 / (stream.guessed_rate or 25)
        last_s = -math.inf
        for frame in _decoded(av, container, stream, source):
            if source.is_live:  # many cameras stamp frames wrongly, or not at all
                last_s = monotonic()
            elif frame.time is not None and frame.time - start_s > last_s:
                last_s = frame.time - start_s
            else:
                last_s = max(last_s + period_s, 0.0)
            yield last_s, frame


def _chunks(av: Any, source: SourceSpec, chunk_s: float) -> Timed:
    """Yield float samples at the source's own rate, each timed at its end."""
    end_s = 0.0
    with _opened(av, source) as (container, stream):
        size = max(1, round(chunk_s * stream.codec_context.sample_rate))
        frames = _decoded(av, container, stream, source)
        if source.is_recording and container.format.name in ("flac", "ogg"):
            frames = _until_gap(frames)
        for block in _blocks(av, frames, size):
            end_s += block.samples / block.rate
            yield end_s, Chunk(block.to_ndarray().reshape(block.samples, -1), block.rate)


def _until_gap(frames: Iterator[Any]) -> Iterator[Any]:
    """Stop where exact time stamps show that sound is lost: all later times would be early."""
    due_s = math.inf
    for frame in frames:
        if frame.time is not None:
            if frame.time > due_s + _GAP_S:
                raise DataError(f"it is damaged after {due_s:.1f} s")
            due_s = frame.time + frame.samples / frame.rate
        yield frame


def _blocks(av: Any, frames: Iterator[Any], size: int) -> Iterator[Any]:
    """Regroup sound as floats, `size` samples at a time. Joined files may change their form."""
    for _, alike in groupby(frames, lambda x: (x.rate, x.layout.name, x.format.name)):
        converter = av.AudioResampler("flt", frame_size=size)
        try:
            for frame in alike:
                frame.pts = None  # samples are counted, so a jump in their stamps drops none
                yield from converter.resample(frame)
        except (av.FFmpegError, DataError):  # what came before the damage is still heard
            yield from converter.resample(None)
            raise
        yield from converter.resample(None)
