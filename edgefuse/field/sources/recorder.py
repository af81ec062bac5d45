"""Where a loop's results go: the log, the store of pictures and sounds, and the records."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.errors import EdgefuseError, import_extra
from edgefuse.field.sources.visit import Candidate
from edgefuse.media import Needs, Picture, Sound
from edgefuse.runtime import Decision, Runtime

if TYPE_CHECKING:
    from edgefuse.field.review.store import MediaStore

Record = dict[str, Any]
_SUFFIXES = {b"\xff\xd8\xff": ".jpg", b"\x89PN": ".png"}
_logger = logging.getLogger("edgefuse")


@dataclass
class Recorder:
    """Passes each record to `emit`. With a `store`, it keeps the media behind each question.

    As a context, it turns an `EdgefuseError` into an error record: bad input costs only itself.

    Attributes
    ----------
    boxes : whether records hold the detectors' boxes
    store_problem : why the last picture or sound could not be kept, if it could not
    on_problem : takes a site, a source, and why it gives nothing, or None once it is back
    """

    emit: Callable[[Record], None]
    store: MediaStore | None = None
    boxes: bool = False
    store_problem: str | None = None
    on_problem: Callable[[str, str, str | None], None] = lambda site, source, why: None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, MemoryError):
            error = EdgefuseError("there is not enough memory for a reading. Send a smaller one.")
        if is_ours := isinstance(error, EdgefuseError):
            self.complain(str(error))
        return is_ours

    def complain(self, error: str) -> None:
        self.emit({"error": error})

    def note_problem(self, site: str, source: str, why: str | None) -> None:
        where = f"Source {source!r} at {site!r}" if site else f"Source {source!r}"
        if why is None:
            _logger.info("%s is back.", where)
        else:
            _logger.warning("%s is missing: %s.", where, why)
        self.on_problem(site, source, why)

    def record(self, runtime: Runtime, candidate: Candidate, more: Record) -> None:
        """Log a decision, store the pictures and sounds behind it if it asks, and pass it on."""
        decision = candidate.decision
        runtime.record(decision)
        if decision.action == "ask":
            for name, needs in runtime.media.items():
                self.keep(decision.id, name, candidate.media.get(name), needs)
        self.emit_record(decision, candidate.time_s, more)

    def keep(self, decision_id: int | None, name: str, reading: Any, needs: Needs) -> None:
        """Store the picture or sound behind a question, if there is a store."""
        if self.store and decision_id and reading is not None:
            try:
                self.store.keep(decision_id, name, *_encoded(reading, needs))
                self.store_problem = None
            except (EdgefuseError, ValueError, OSError) as error:
                _logger.warning("Cannot keep %s of decision %d: %s", name, decision_id, error)
                cause = getattr(error, "strerror", error)
                self.store_problem = f"a picture or sound cannot be kept: {cause}"

    def emit_record(self, decision: Decision, time_s: float | None, more: Record) -> None:
        """Pass on a decision's record, with `more` keys. Nothing is logged or stored."""
        record = decision.to_dict(self.boxes)
        if time_s is not None:
            record["time"] = round(time_s, 6)
        self.emit(record | more)


def _encoded(reading: Any, needs: Needs) -> tuple[bytes, str]:
    """Return a reading as a file that a browser shows, and that file's suffix."""
    file = io.BytesIO()
    reading = reading() if callable(reading) else reading
    reading = np.asarray(reading) if isinstance(reading, list) else reading
    if needs.kind == "sound":
        if not isinstance(reading, Sound):
            reading = Sound(reading) if isinstance(reading, np.ndarray) else Sound.read(reading)
        rate_hz = round(reading.rate_hz or needs.rate_hz)
        import_extra("soundfile", "media").write(file, reading.samples, rate_hz, format="WAV")
        return file.getvalue(), ".wav"
    if isinstance(reading, bytes) and reading[:3] in _SUFFIXES:
        return reading, _SUFFIXES[reading[:3]]
    pixels = Picture(reading).pixels[..., :3]
    if pixels.dtype != np.uint8:  # spread whatever range it has over 8 bits
        pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).astype(np.uint8)
    image = import_extra("PIL.Image", "media").fromarray(pixels.squeeze())
    image.save(file, "JPEG", quality=92)
    return file.getvalue(), ".jpg"
