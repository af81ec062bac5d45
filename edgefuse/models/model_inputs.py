"""Settles how readings become one input of a model, from all that is known when fitting."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.config.spec import FLOAT_BITS, InputSpec
from edgefuse.errors import ReadingError
from edgefuse.media import Picture, Sound
from edgefuse.media.decoding import decoded
from edgefuse.models.engine import Shape, Tensor
from edgefuse.models.families import Family
from edgefuse.models.inputs import channel_axis
from edgefuse.models.metadata import Metadata

_EXAMPLES = 16
_LEAST_SIDE = 8  # pixels
_LEAST_WAVEFORM = 256  # samples


class _FitSample:
    """What a few of the fit rows hold."""

    def __init__(self, column: Any) -> None:
        self.has_pictures = False
        self.has_sounds = False
        self.dtypes: set[str] = set()  # of pixels, or of plain arrays
        self.largest = 0.0
        cells = [cell for cell in column if cell is not None] if column.dtype == object else column
        for cell in cells[:: max(1, len(cells) // _EXAMPLES)]:
            with suppress(ValueError, ReadingError):  # running the model says which row it is
                self._add(decoded(cell))

    def _add(self, found: Any) -> None:
        if isinstance(found, Picture):
            found = found.pixels
            self.has_pictures = True
        if isinstance(found, Sound):
            self.has_sounds = True
        elif isinstance(found, np.ndarray) and found.dtype.kind in "iuf":
            self.largest = max(self.largest, float(np.fmax.reduce(found, axis=None)))
            self.dtypes.add(found.dtype.name)


def bake_input(
    spec: InputSpec,
    tensor: Tensor,
    described: InputSpec,
    metadata: Metadata,
    family: Family | None,
    column: np.ndarray | None,
) -> InputSpec:
    """Return the spec with its open keys filled in. `described` is what the metadata says."""
    sample = _FitSample(np.zeros(0) if column is None else column)
    shape = tensor.shape or ()
    rate_hz = spec.sample_rate_hz or described.sample_rate_hz
    is_waveform = is_series(shape)
    if is_waveform:  # the rate of a model that takes a spectrogram says nothing of its input
        rate_hz = rate_hz or metadata.sample_rate_hz
    spec = replace(spec, layout=metadata.layout_for(spec))
    axis = channel_axis(shape, spec.layout)
    # Three axes may as well be a batch of series, unless the sizes or the rows say otherwise.
    has_sides = sum((size or 0) >= _LEAST_SIDE for size in shape) == 2
    is_likely = has_sides and (shape[axis or 0] == 3 or sample.dtypes == {"uint8"})
    is_picture = axis is not None and (len(shape) == 4 or described.media or is_likely)
    is_unstated = not spec.media and not rate_hz
    if spec.media == "picture" or (is_unstated and (is_picture or sample.has_pictures)):
        spec = _for_pictures(spec, described, metadata, family, sample)
    elif rate_hz or sample.has_sounds or (spec.media == "sound" and is_waveform):
        # A `std` of thousands is there to bring 16-bit samples down to 1.
        bits = spec.bits or (16 if min(spec.std or (1,)) > 1000 else None)
        spec = replace(spec, media="sound", sample_rate_hz=rate_hz, bits=bits)
    else:
        bits = spec.bits or (_sample_bits(spec, tensor, sample) if may_be_sound(shape) else None)
        spec = replace(spec, media=None, bits=bits)
    if is_waveform or spec.media == "sound":  # any series may be given a sound
        spec = replace(spec, needs_rate=spec.needs_rate is not False, mix=bool(spec.mix))
    return replace(
        spec,
        mean=spec.mean or (0.0,),
        std=spec.std or (1.0,),
        channels=spec.channels or "rgb",
        resize=spec.resize or "stretch",
    )


def is_series(shape: Shape) -> bool:
    """Whether an input has just one long axis, besides any batch."""
    return sum(size is None or size > 8 for size in shape[len(shape) > 1 :]) == 1


def may_be_sound(shape: Shape) -> bool:
    sizes = shape[len(shape) > 1 :]
    return is_series(shape) and any(not size or size >= _LEAST_WAVEFORM for size in sizes)


def _sample_bits(spec: InputSpec, tensor: Tensor, sample: _FitSample) -> int | None:
    """Return the depth that a long series would have, were it sound."""
    if sample.dtypes == {"int16"}:
        return 16
    if sample.dtypes:
        is_unit = all("float" in dtype for dtype in sample.dtypes) and sample.largest <= 1
    else:
        is_unit = not (spec.mean or spec.std or spec.quantised)
    return FLOAT_BITS if is_unit and tensor.is_float else None


def _for_pictures(
    spec: InputSpec,
    described: InputSpec,
    metadata: Metadata,
    family: Family | None,
    sample: _FitSample,
) -> InputSpec:
    mean, std = spec.pixel_mean, spec.pixel_std
    if std is None and spec.mean is None and spec.std is None:
        if described.std:
            mean, std = described.mean, described.std
        elif family is not None:
            mean, std = family.mean, family.std
        elif metadata.is_ultralytics:
            mean, std = (0.0,), (255.0,)
    elif std is None and _is_for_unit_pixels(spec) and not _are_masks(sample):
        mean = tuple(255 * value for value in spec.mean or (0.0,))
        std = tuple(255 * value for value in spec.std or (1.0,))

    if sample.dtypes == {"uint16"}:
        bits: int | None = 8 if std and not (spec.mean or spec.std) else 16
    else:
        bits = (
            8
            if std or "uint8" in sample.dtypes or (sample.dtypes and sample.largest <= 255)
            else None
        )
    is_classifier = metadata.is_ultralytics and metadata.text("task") == "classify"
    usual = family or InputSpec(resize="crop" if is_classifier else None)
    return replace(
        spec,
        media="picture",
        bits=spec.bits or bits,
        pixel_mean=mean,
        pixel_std=std,
        resize=spec.resize or described.resize or usual.resize,
        resample=spec.resample or described.resample,
        crop_share=spec.crop_share or (None if spec.resize else described.crop_share),
        channels=spec.channels or described.channels or usual.channels,
        fill=usual.fill if spec.fill is None else spec.fill,
        size=spec.size or described.size or metadata.picture_size,
    )


def _is_for_unit_pixels(spec: InputSpec) -> bool:
    """Whether `mean` and `std` were written for pixels from 0 to 1, as torchvision's are."""
    mean, std = np.array(spec.mean or 0.0), np.array(spec.std or 1.0)
    return bool(np.abs(mean).max() < 1 and std.max() <= 1 and (mean.any() or std.min() < 1))


def _are_masks(sample: _FitSample) -> bool:
    return not sample.has_pictures and sample.dtypes == {"uint8"} and sample.largest == 1
