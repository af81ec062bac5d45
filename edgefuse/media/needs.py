"""What the models that share a reading need of it."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Canvas(NamedTuple):
    """What one model takes of a picture."""

    height: int | None  # None: the picture's own
    width: int | None
    channels: int = 3
    resize: str = "stretch"
    fill: int | None = None
    is_bgr: bool = False
    bits: int | None = None  # None: deep pictures keep their values
    resample: str | None = None  # the name of one of Pillow's filters
    crop_share: float | None = None

    def scale(self, height: int, width: int) -> float:
        """Return how much of a picture's resolution it uses."""
        if self.resample or self.crop_share:  # as in training, where every pixel counted
            return 1.0
        down = (self.height or height) / height
        across = (self.width or width) / width
        return min(down, across) if self.resize == "letterbox" else max(down, across)


class Needs(NamedTuple):
    """For a picture, each model's canvas; for a sound, their highest rate and longest window."""

    kind: Literal["picture", "sound"]
    canvases: tuple[Canvas, ...] = ()
    rate_hz: int = 0  # 0: it is not known
    window_s: float = 0.0
    hop_s: float = 0.0

    def scale(self, height: int, width: int) -> float:
        """Return the factor, at most 1, to which a picture may be shrunk with no loss to them."""
        return min(1.0, max((canvas.scale(height, width) for canvas in self.canvases), default=1))

    def joined(self, other: Needs) -> Needs:
        """Return what serves both."""
        return Needs(
            self.kind,
            tuple(dict.fromkeys(self.canvases + other.canvases)),
            max(self.rate_hz, other.rate_hz),
            max(self.window_s, other.window_s),
            min(self.hop_s, other.hop_s),
        )
