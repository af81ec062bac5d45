"""The families of detectors: what each takes, and how to know one by its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from edgefuse.config.spec import Format
from edgefuse.errors import ModelError
from edgefuse.models import detections
from edgefuse.models.detections import STRIDES, Arrays, Detections, Scored, Size
from edgefuse.models.engine import Tensor

Shapes = Sequence[tuple[int, ...]]


class Family(NamedTuple):
    """How to read a family's outputs, and the pictures that it was trained on."""

    read: Callable[[Arrays, int, Size], Scored]
    resize: Literal["stretch", "letterbox"]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (255.0,)
    channels: Literal["rgb", "bgr"] = "rgb"
    fill: int | None = None
    min_score: float = 0.5  # for a crop


_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
FAMILIES: dict[Format, Family] = {
    "ssd": Family(detections.ssd, "stretch", (127.5,), (127.5,)),
    "yolov5": Family(detections.yolov5, "letterbox"),
    "yolov8": Family(detections.yolov8, "letterbox"),
    "yolox": Family(detections.yolox, "letterbox", std=(1.0,), channels="bgr"),
    "yolo_nas": Family(detections.yolo_nas, "letterbox"),
    "obb": Family(detections.obb, "letterbox"),
    "end2end": Family(detections.end2end, "letterbox"),
    "rtdetr": Family(detections.rtdetr, "stretch"),
    "rtdetr_scores": Family(detections.rtdetr_scores, "stretch"),
    "rtdetr_logits": Family(detections.rtdetr_logits, "stretch"),
    "detr": Family(detections.detr, "stretch", *_IMAGENET),
    "rfdetr": Family(detections.rtdetr_logits, "stretch", *_IMAGENET),
    "deim": Family(detections.deim, "letterbox", fill=0),
    "ultraface": Family(detections.ultraface, "stretch", (127.0,), (128.0,), min_score=0.7),
}
# In these, many boxes may stand for one object.
_NEED_SUPPRESSION = ("yolov5", "yolov8", "yolox", "yolo_nas", "obb", "ultraface")
_LARGEST_OFFSET = 8  # YOLOX's undecoded box values stay under this; pixels do not


def in_reading_order(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Put two or three outputs in the order that their readers take: scores, boxes, labels."""

    def rank(tensor: Tensor) -> int:
        name = tensor.name.lower()
        # Of two outputs, one called `labels` holds RF-DETR's logits.
        if tensor.is_label or ("label" in name and len(outputs) == 3):
            return 3
        return 2 if "box" in name or name == "dets" else int(tensor.single_shape[-1:] == (4,))

    return sorted(outputs, key=rank) if len(outputs) in (2, 3) else list(outputs)


def best_scores(name: Format, outputs: Sequence[Any], n_labels: int) -> np.ndarray:
    """Return each label's best score (labels,), from the real-valued outputs of a run elsewhere."""
    arrays = [np.asarray(x) for x in outputs]
    tensors = [Tensor(str(i), x.shape, x.dtype.name) for i, x in enumerate(arrays)]
    ordered = [arrays[int(tensor.name)].astype(np.float32) for tensor in in_reading_order(tensors)]
    # YOLOX's scores are read as YOLOv5's are; its boxes would need the size of its input.
    return read_detections("yolov5" if name == "yolox" else name, ordered, n_labels, (1, 1)).best


def read_detections(name: Format, arrays: Arrays, n_labels: int, size: Size) -> Detections:
    """Read real-valued outputs, `in_reading_order`. Raises ValueError if they do not fit."""
    scores, corners = FAMILIES[name].read(arrays, n_labels, size)
    if scores.shape[1] != n_labels:
        raise ValueError(f"it scores {scores.shape[1]} labels, not {n_labels}")
    return Detections(scores, corners, size, overlaps=name in _NEED_SUPPRESSION)


def possible_formats(
    outputs: Sequence[Tensor], arrays: Arrays, size: Size, n_labels: int | None, hints: str
) -> list[Format]:
    """Return the formats that nothing rules out, the likeliest first; none if it is no detector.

    `arrays` are the real values of one run, `in_reading_order`. `hints` is text from the metadata.
    """
    shapes = [array.shape for array in arrays]
    ranks = sorted(map(len, shapes))
    # Each of the three strides has a grid of cells; large models add a fourth.
    grids = [(size[0] // stride) * (size[1] // stride) for stride in (*STRIDES, 64)]
    cells = (sum(grids[:3]), sum(grids))
    if ranks == [1, 2, 2, 3] and max(shapes, key=len)[-1] == 4:
        return ["ssd"]
    if len(shapes) == 3 and shapes[0] == shapes[2] and shapes[1] == (*shapes[0], 4):
        return ["deim"]
    if ranks == [3, 3] and shapes[1] == (*shapes[0][:2], 4):
        return _of_scores_and_boxes([tensor.name for tensor in outputs], arrays[0][0], cells)
    if ranks in ([3], [3, 4]) and min((table := min(arrays, key=np.ndim)[0]).shape) > 1:
        return _of_one_table(table, cells, n_labels, hints)
    return []


def _of_scores_and_boxes(names: list[str], scores: np.ndarray, cells: Size) -> list[Format]:
    if names == ["labels", "dets"]:
        return ["rfdetr"]
    if len(scores) in cells:
        return ["yolo_nas"]
    if "logit" in names[0].lower():
        # On a blank picture a softmax favours its last column, "nothing"; sigmoids favour none.
        favours_last = np.mean(scores[:, -1] > scores[:, :-1].max(axis=1, initial=-np.inf)) > 0.5
        if not favours_last or scores.shape[1] == 1:
            return ["rtdetr_logits"]
        return ["detr"] if np.median(scores[:, -1]) >= 0 else ["rtdetr_logits", "detr"]
    is_softmax = scores.min() >= 0 and abs(scores.sum(axis=1).max() - 1) < 0.02
    return ["ultraface"] if is_softmax else ["rtdetr_logits", "detr", "rfdetr", "yolo_nas"]


def _of_one_table(table: np.ndarray, cells: Size, n_labels: int | None, hints: str) -> list[Format]:
    rows, columns = table.shape
    if "obb" in hints.split():
        return ["obb"]
    if "rtdetr" in hints.replace("-", ""):
        if columns != 6:
            return ["rtdetr_scores"]
        return ["rtdetr", "rtdetr_scores"] if n_labels == 2 else ["rtdetr"]
    if (columns in cells and rows > 4) or (rows in cells and columns - 4 == n_labels):
        return ["yolov8"]
    if rows / 3 in cells and columns > 5:
        return ["yolov5"]
    if rows in cells and columns > 4:
        # Boxes from 0 to 1, or in pixels, are decoded. YOLOX's may be too, but YOLOv6 has no use
        # for objectness, and fills it with ones.
        if 2 < np.abs(table[:, :4]).max() < _LARGEST_OFFSET:
            return ["yolox"]
        return ["yolov5"] if (table[:, 4] == 1).all() else ["yolov5", "yolox"]
    is_raw = n_labels is not None and 4 + n_labels <= rows < columns
    if "yolo" in hints and is_raw and "end2end" not in hints:
        return ["yolov8"]
    if "end2end" in hints or ("yolo" in hints and columns == 6):
        return ["end2end"]
    has_objectness = columns - 5 == n_labels if n_labels else 6 < columns < rows
    has_scores = columns - 4 == n_labels if n_labels else 6 < columns < rows
    are_shares = 0 < table.max() <= 1
    fits: dict[Format, bool] = {
        "end2end": columns == 6,
        "rtdetr": columns == 6,
        "obb": columns == 7 and not are_shares,
        "yolov8": rows - 4 == n_labels if n_labels else 4 < rows < columns,
        "yolov5": has_objectness,
        "yolox": has_objectness,
        "rtdetr_scores": has_scores and are_shares,
    }
    return [name for name in fits if fits[name]]


def is_certain(formats: Sequence[Format], hints: str) -> bool:
    """Whether `possible_formats` has settled it.

    PP-YOLOE and DAMO-YOLO share YOLO-NAS's layout but scale their pixels otherwise, and seven
    columns could be many things.
    """
    return len(formats) == 1 and (formats[0] not in ("yolo_nas", "obb") or "obb" in hints.split())


def count_labels(name: Format, shapes: Shapes) -> int | None:
    """Return how many labels the outputs have room for; None if they list labels by number."""
    if name in ("ssd", "end2end", "rtdetr", "deim") or (name, shapes[0][-1]) == ("obb", 7):
        return None
    if name in ("rtdetr_logits", "rfdetr", "yolo_nas", "detr", "ultraface"):
        return shapes[0][-1] - (name in ("detr", "ultraface"))
    table = min(shapes, key=len)
    if len(table) < 2:
        raise ModelError(f"its output of shape {table} is not in the format {name}.")
    n_others = 4 if name in ("yolov8", "rtdetr_scores") else 5
    return table[-2 if name in ("yolov8", "obb") else -1] - n_others
