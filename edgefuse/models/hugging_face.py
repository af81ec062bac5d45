"""The files that Hugging Face keeps with an exported model: its labels, and how it takes pictures.

The rules are those of the image processors in transformers.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import numpy as np

from edgefuse.artifact.source import ModelSource
from edgefuse.config.checks import check_input
from edgefuse.config.label_files import names_in
from edgefuse.config.spec import InputSpec, Resample
from edgefuse.errors import ConfigError, ModelError
from edgefuse.limits import MAX_METADATA_BYTES
from edgefuse.models.engine import Engine
from edgefuse.models.inputs import channel_axis
from edgefuse.models.metadata import Metadata, read_metadata

_PREPROCESSOR = "preprocessor_config.json"
_LARGEST_SCALING = 1e9  # a mean or std past this is a mistake, and may not fit in float32
_STRETCHED_FROM = 384  # ConvNeXt's processor stretches a picture of this size or more


def metadata_of(source: ModelSource, engine: Engine) -> Metadata:
    """Return what a model says of itself; if it names no labels, also what its folder says."""
    metadata = read_metadata(source.read())
    folder = source.path.absolute().parent
    config = _read("config.json", folder)
    labels = names_in(config.get("id2label"))
    picture = engine.inputs[0]
    # A folder may hold other models too.
    widths = [tensor.single_shape[-1:] for tensor in engine.outputs]
    is_its_own = picture.name == "pixel_values" or (labels and (len(labels),) in widths)
    if metadata.labels or not is_its_own:
        return metadata
    if labels:
        metadata.labels[None] = labels
    if len(shape := picture.shape or ()) == 4:
        metadata.layout = "auto" if channel_axis(shape, "auto") else "nchw"
        if settings := _read(_PREPROCESSOR, folder):
            try:
                metadata.inputs[0] = _picture_input(settings, str(config.get("model_type")))
                check_input(metadata.inputs[0], "input")
            except (LookupError, TypeError, ValueError, ArithmeticError, ConfigError) as error:
                raise ModelError(
                    f"cannot use its {_PREPROCESSOR} ({error!r}). Move that file away, and "
                    "describe the pictures under `input`."
                ) from None
    return metadata


def _read(name: str, folder: Path) -> dict[str, Any]:
    """Return a JSON file in the model's folder or the one above; {} if there is none."""
    for path in (folder / name, folder.parent / name):
        if not path.is_file():
            continue
        with path.open("rb") as file, suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(file.read(MAX_METADATA_BYTES)), dict):
                return found
        if name == _PREPROCESSOR:  # any program may have a config.json, but not this file
            raise ModelError(
                f"{path} is not valid JSON, or is over {MAX_METADATA_BYTES >> 20} MB. "
                "Download it again."
            )
    return {}


def _picture_input(settings: dict[str, Any], model_type: str) -> InputSpec:
    get = {key: value for key, value in settings.items() if value is not None}.get
    processor = str(
        get("image_processor_type") or get("feature_extractor_type") or model_type
    ).lower()
    full_scale = 1 / get("rescale_factor", 1 / 255) if get("do_rescale", True) else 1
    mean, std = np.zeros(1), np.ones(1)
    if get("do_normalize", "image_mean" in settings):
        mean, std = (np.array(settings[key], float, ndmin=1) for key in ("image_mean", "image_std"))
    if get("include_top"):  # EfficientNet's divides once more
        std = std**2
    mean = (mean + get("rescale_offset", False)) * full_scale
    std = std * full_scale
    are_usable = all(len(x) <= 4 and abs(x).max() < _LARGEST_SCALING for x in (mean, std))
    if not are_usable or std.min() <= 0:
        raise ValueError("`image_mean`, `image_std` or `rescale_factor` is out of range")
    spec = InputSpec(
        mean=tuple(map(float, mean)),
        std=tuple(map(float, std)),
        channels="bgr" if get("do_flip_channel_order") else "rgb",
        media="picture",
    )
    size = get("size")
    if size is None or (isinstance(size, dict) and "longest_edge" in size):
        return spec  # a detector's size follows each picture's

    is_cropped = get("do_center_crop")
    share = get("crop_pct", 0.875 if "levit" in processor else None)
    # Older files give one number: a square, unless a crop follows, but for DeiT and BEiT.
    if isinstance(size, dict):
        is_square = "height" in size
    else:
        is_square = "eit" in processor or not (is_cropped or share)
    resized = _sides(size)
    spec.size = _sides(settings["crop_size"]) if is_cropped and "crop_size" in settings else resized
    if "convnext" in processor and resized[0] >= _STRETCHED_FROM:
        is_square = True
        share = 1.0
    spec.resize = "stretch" if is_square else "crop"
    spec.crop_share = min(share or spec.size[0] / resized[0], 1.0)
    usual_filter = 2 if processor.startswith(("vit", "mobilenet")) else 3  # bilinear, or bicubic
    spec.resample = get_args(Resample)[get("resample", usual_filter)]
    return spec


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict) and "height" in size:
        return int(size["height"]), int(size["width"])
    side = int(size["shortest_edge"] if isinstance(size, dict) else size)
    return side, side
