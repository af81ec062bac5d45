"""Turns a reading into one input of a model: checked, shaped, normalised and quantised."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from edgefuse.config.spec import FLOAT_BITS, InputSpec
from edgefuse.config.values import as_numbers, shown
from edgefuse.errors import ModelError, ReadingError, UnusableReading
from edgefuse.models.engine import Shape, Tensor, integer_range, show_shape

_LARGEST = 1e30  # leaves room to normalise and quantise in float32
_LARGEST_FLOAT16 = 65504.0
_PIXEL_VALUES = np.arange(256, dtype=np.uint8)
_PICTURE_CHANNELS = (1, 3, 4)


def channel_axis(shape: Shape, layout: str) -> int | None:
    """Return -1 or -3 if the shape is that of a picture, and it is clear where its channels are."""
    if len(shape) not in (3, 4):
        return None
    if layout != "auto":
        return -1 if layout == "nhwc" else -3
    last, first = shape[-1] in _PICTURE_CHANNELS, shape[-3] in _PICTURE_CHANNELS
    return None if last == first else -1 if last else -3


def side_axes(channel_axis: int | None) -> slice:
    """Return where a picture's height and width are in its shape."""
    return slice(-3, -1) if channel_axis == -1 else slice(-2, None)


class Preparer:
    """Prepares one reading for one input. `shape` is the input's, for a single row."""

    def __init__(
        self, signal: str, reading: str, tensor: Tensor, shape: Shape, spec: InputSpec
    ) -> None:
        self.signal = signal
        self.reading = reading
        self.tensor = tensor
        self.shape = shape
        self.spec = spec
        self.key = (reading, shape, tensor.units, repr(spec))
        self.channel_axis = channel_axis(shape, spec.layout)
        self.mean = self._per_channel("mean", 0)
        self.std = self._per_channel("std", 1)
        self._dtype = np.dtype(tensor.dtype)
        self._has_mean = self.mean.any()
        self._normalises = self._has_mean or (self.std != 1).any()
        if spec.quantised and (self._dtype.kind == "f" or self._normalises):
            raise ModelError(
                f"`quantised: true` needs an integer input and no mean or std; "
                f"input {tensor.name!r} is {tensor.dtype}."
            )
        # Nothing says whether whole numbers are real values or the model's own integers.
        self._units_unknown = tensor.scale and spec.quantised is None and not self._normalises
        self._is_image = self.channel_axis is not None and len(shape) == 4
        self.takes_pixels = self._units_unknown and self._is_image and self._dtype == np.uint8
        largest_input = _LARGEST_FLOAT16 if tensor.dtype == "float16" else _LARGEST
        largest = largest_input * float(np.abs(self.std).min()) - float(np.abs(self.mean).max())
        self._largest = min(largest, _LARGEST)
        # numpy is several times slower to broadcast three values than a whole row of pixels.
        row = (shape[-2] or 1, 1) if self.channel_axis == -1 else 1
        self._row_mean, self._row_std = (
            np.tile(v, row) if v.ndim == 1 else v for v in (self.mean, self.std)
        )
        self._for_pixels = None
        # A uint8 input is quantised so as to undo the scaling that its metadata lists.
        if spec.pixel_std and not spec.quantised and (self._normalises or self._dtype != np.uint8):
            scaled = replace(spec, mean=spec.pixel_mean, std=spec.pixel_std, pixel_std=None)
            self._for_pixels = Preparer(signal, reading, tensor, shape, scaled)

    def _per_channel(self, key: str, default: float) -> np.ndarray:
        values = np.array(getattr(self.spec, key) or default, np.float32).squeeze()
        if not values.ndim:
            return values
        axes = [axis for axis in range(-len(self.shape), 0) if self.shape[axis] == len(values)]
        if self.channel_axis and self.shape[self.channel_axis] in (None, len(values)):
            axes = [self.channel_axis]
        if len(axes) != 1:
            raise ModelError(
                f"`input.{key}` has {len(values)} values, which must match exactly one axis of "
                f"input {self.tensor.name!r} {show_shape(self.shape)}. Give one value, or one per "
                "channel, with `input.layout` if two axes have that size."
            )
        return values.reshape((-1,) + (1,) * (-1 - axes[0]))

    def one(self, reading: Any) -> np.ndarray:
        """Return the input for one reading. It may share memory with the reading."""
        return self.many(self.to_array(reading)[None])[0, ...]

    def many(self, readings: np.ndarray) -> np.ndarray:
        """Turn readings (rows, ...) into contiguous inputs (rows, *shape), or raise for any one."""
        rows = self.arranged(readings)
        if rows.dtype.kind == "f" and not self._are_usable(rows):
            is_finite = np.isfinite(rows).all()
            raise UnusableReading("too large for the model" if is_finite else "not finite")
        # This also puts big-endian numbers right, which both libraries would misread.
        return np.ascontiguousarray(self._converted(rows), self._dtype)

    def arranged(self, readings: np.ndarray) -> np.ndarray:
        """Return readings (rows, ...) as (rows, *shape), but still in their own type and units."""
        if readings.dtype.kind not in "biuf":
            raise self.error(f"holds {readings.dtype.name}; expected numbers.")
        rows = self.reshaped(readings)
        if rows is None or not rows.size:
            if readings.ndim == 1 and np.isnan(readings).all():
                raise UnusableReading("absent")
            raise self.error(
                f"has shape {show_shape(readings.shape[1:])}; the model's input "
                f"{self.tensor.name!r} takes {show_shape(self.shape)}. Only pictures are resized, "
                "and only sounds are cut into windows."
            )
        return rows

    def reshaped(self, rows: np.ndarray) -> np.ndarray | None:
        """Add or drop axes of size 1, or move a picture's channels; None if that will not do."""
        shape = _matched_shape(rows.shape[1:], self.shape)
        if shape is None and self.channel_axis and (first := rows[0].squeeze()).ndim == 3:
            order = (0, 2, 3, 1) if self.channel_axis == -1 else (0, 3, 1, 2)
            rows = rows.reshape(len(rows), *first.shape).transpose(order)
            shape = _matched_shape(rows.shape[1:], self.shape)
        return None if shape is None else rows.reshape((len(rows), *shape))

    def error(self, problem: str) -> ReadingError:
        return ReadingError(f"signal {self.signal!r}: reading {self.reading!r} {problem}")

    def to_array(self, reading: Any) -> np.ndarray:
        if reading is None:
            raise UnusableReading("absent")
        if (array := as_numbers(reading)) is None:
            raise self.error(
                f"is {shown(reading)}; expected a regular array of numbers, of shape "
                f"{show_shape(self.shape)}, or a file as a pathlib.Path."
            )
        return array

    def _are_usable(self, rows: np.ndarray) -> bool:
        larger = np.fmax if self.spec.takes_nan else np.maximum  # fmax ignores NaN
        return float(larger.reduce(np.abs(rows), None, initial=0)) <= self._largest

    def _converted(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers that the model takes for these readings."""
        if self.spec.bits == FLOAT_BITS and rows.dtype == np.int16:
            rows = rows / np.float32(32768)
        is_whole = rows.dtype.kind in "iu"
        if self._for_pixels and is_whole:
            return self._for_pixels._converted(rows)
        if self._dtype.kind == "f":
            return self._normalised(rows)
        is_own_type = (
            self._units_unknown and is_whole and rows.dtype.newbyteorder("=") == self._dtype
        )
        is_pixels = self.takes_pixels and is_whole
        if self.spec.quantised or not self.tensor.scale or is_own_type or is_pixels:
            return self._checked_integers(self._normalised(rows))
        if rows.dtype == np.uint8 and self._only_shifts_pixels:
            return (rows ^ 128).view(np.int8)
        # A single reading that starts with a fraction is surely in real units.
        if self._units_unknown and (len(rows) > 1 or not rows.item(0) % 1):
            self._refuse_unclear_units(rows)
        return self.tensor.quantise(self._normalised(rows))

    @cached_property
    def _only_shifts_pixels(self) -> bool:
        """Whether 0 to 255 become -128 to 127, as for most int8 models, so no floats are needed."""
        if self._dtype != np.int8 or self.mean.ndim or self.std.ndim:
            return False
        quantised = self.tensor.quantise(self._normalised(_PIXEL_VALUES))
        return np.array_equal(quantised, np.arange(-128, 128))

    def _normalised(self, rows: np.ndarray) -> np.ndarray:
        if not self._normalises:
            return rows
        scaled = rows.astype(np.promote_types(rows.dtype, np.float32), order="C")
        if self._has_mean:
            scaled -= self._row_mean
        scaled /= self._row_std
        return scaled

    def _checked_integers(self, rows: np.ndarray) -> np.ndarray:
        if np.can_cast(rows.dtype, self._dtype):
            return rows
        low, high = integer_range(self.tensor.dtype)
        least, most = rows.min().item(), rows.max().item()
        if least < low or most > high or (rows.dtype.kind == "f" and (rows % 1).any()):
            raise self.error(
                f"holds {rows.dtype.name} values from {least:g} to {most:g}; the model's input "
                f"{self.tensor.name!r} takes whole numbers from {low} to {high}."
            )
        return rows

    def _refuse_unclear_units(self, rows: np.ndarray) -> None:
        """Refuse whole numbers that may be pixels or already quantised, and not real values."""
        scale = self.tensor.scale
        flat = rows.reshape(len(rows), -1)
        if (scale, self.tensor.zero_point) == (1, 0) or rows.dtype.kind == "b":
            return
        if rows.dtype.kind == "f":
            # A few floats, or many equal ones, can be whole by chance.
            if flat.shape[1] < 32:
                return
            flat = flat[(flat == np.rint(flat)).all(axis=1) & (flat != flat[:, :1]).any(axis=1)]
        low, high = integer_range(self.tensor.dtype)
        real_low, real_high = self.tensor.dequantise(np.array([low, high])).tolist()
        margin = (real_high - real_low) / 10
        least, most = np.array([flat.min(axis=1), flat.max(axis=1)], float)
        could_be_quantised = (least >= low) & (most <= high)
        could_be_pixels = (least >= 0) & (most <= 255) & (self._is_image or rows.dtype == np.uint8)
        would_clip = (least < real_low - margin) | (most > real_high + margin)
        unclear = would_clip & (could_be_quantised | could_be_pixels)
        # Where the two ranges overlap, lists of quantised numbers would never be seen to clip.
        overlap = min(high, real_high + margin) - max(low, real_low - margin)
        if rows.dtype.kind == "i" and rows.itemsize >= 4 and scale != 1:
            unclear |= could_be_quantised & (overlap > 0.75 * (high - low))
        if unclear.any():
            row = unclear.argmax()
            raise self.error(
                f"holds whole numbers from {least[row]:g} to {most[row]:g}, and their units are "
                f"unclear: the model's {self.tensor.dtype} input stands for real values from "
                f"{real_low:.4g} to {real_high:.4g}. Under the signal's `input:`, give `mean` and "
                "`std` to scale them, `quantised: true` if they are already the model's integers, "
                "or `quantised: false` if they are real values."
            )


@lru_cache(256)
def _matched_shape(have: tuple[int, ...], want: Shape) -> tuple[int, ...] | None:
    """Return `want` with its open axes filled, if only axes of size 1 differ from `have`."""
    if len(have) == len(want) and all(w in (None, h) for h, w in zip(have, want, strict=True)):
        return have
    sizes = [size for size in have if size != 1]
    spare = sum(size != 1 for size in want) - len(sizes)  # open axes that must be 1
    shape = []
    for size in want:
        if size is None and spare > 0:
            spare -= 1
            shape.append(1)
        elif size == 1:
            shape.append(1)
        elif sizes and size in (None, sizes[0]):
            shape.append(sizes.pop(0))
        else:
            return None
    return None if sizes else tuple(shape)
