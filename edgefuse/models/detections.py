"""Reads each family's detector outputs as one kind of result."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from edgefuse.fusion.softmax import softmax

Size = tuple[int, int]  # the height and width of the model's input
Arrays = Sequence[np.ndarray]
Scored = tuple[np.ndarray, np.ndarray]  # the `scores` and `corners` of `Detections`

MOST_BOXES = 300
_MOST_CANDIDATES = 3000  # bounds the time that suppression takes
_SAME_OBJECT_IOU = 0.45  # intersection over union
_LEAST_OBJECTNESS = 1e-3
_LARGEST_RELATIVE = 4.0  # a coordinate past this is in pixels; the shape does not tell
STRIDES = (8, 16, 32)


class Detections:
    """What a detector found in one picture.

    Attributes
    ----------
    scores : float32 (candidates, labels)
    corners : (candidates, 4): x1 y1 x2 y2, from 0 to 1 or in pixels of `size`
    overlaps : many candidates stand for one object, so they need non-maximum suppression
    best : float32 (labels,): each label's highest score; 0 for one that no candidate has
    """

    def __init__(self, scores: np.ndarray, corners: np.ndarray, size: Size, overlaps: bool) -> None:
        self.scores = scores
        self.corners = corners
        self.size = size
        self.overlaps = overlaps
        self.best = np.minimum(scores.max(axis=0, initial=0), 1, dtype=np.float32)

    def candidates(self, min_score: float) -> np.ndarray:
        """Return (n, 6), best first: corners from 0 to 1 across the input, score, label."""
        present = np.flatnonzero(self.best >= min_score)  # usually few, which saves time
        rows, columns = np.nonzero(self.scores[:, present] >= min_score)
        labels = present[columns]
        scores = self.scores[rows, labels]
        order = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
        corners = self.corners[rows[order]]
        if np.abs(corners).max(initial=0) > _LARGEST_RELATIVE:
            corners = corners / (self.size[::-1] * 2)
        boxes = np.column_stack([corners, scores[order].clip(max=1), labels[order]])
        return boxes[np.isfinite(boxes).all(axis=1)].astype(np.float32)


def suppress(boxes: np.ndarray) -> np.ndarray:
    """Greedy non-maximum suppression of `candidates`, by label (Neubeck and Van Gool 2006)."""
    kept: list[np.ndarray] = []
    while len(boxes) and len(kept) < MOST_BOXES:
        top, boxes = boxes[0], boxes[1:]
        kept.append(top)
        sides = np.minimum(boxes[:, 2:4], top[2:4]) - np.maximum(boxes[:, :2], top[:2])
        shared = sides.clip(min=0).prod(axis=1)
        union = (boxes[:, 2:4] - boxes[:, :2]).prod(axis=1) + (top[2:4] - top[:2]).prod() - shared
        boxes = boxes[(shared <= _SAME_OBJECT_IOU * union) | (boxes[:, 5] != top[5])]
    return np.array(kept).reshape(-1, 6)


def _from_centres(boxes: np.ndarray) -> np.ndarray:
    """Turn rows that start with cx cy w h into x1 y1 x2 y2."""
    centres = boxes[:, :2]
    halves = boxes[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def _matrix(*arrays: np.ndarray) -> np.ndarray:
    """Return an output without its batch axis; of several, not the masks that a YOLO may add."""
    table = min(arrays, key=np.ndim)
    return table.reshape(table.shape[-2:])


def _by_label(scores: np.ndarray, labels: np.ndarray, n_labels: int) -> np.ndarray:
    """Turn one score and one label for each box into scores (boxes, labels)."""
    rows = np.flatnonzero((scores > 0) | np.isnan(scores))
    columns = np.rint(np.nan_to_num(labels[rows])).astype(np.intp)
    if len(rows) and not 0 <= columns.min() <= columns.max() < n_labels:
        raise ValueError(
            f"it found label number {columns[np.abs(columns).argmax()]}, but has only "
            f"{n_labels} labels. Check `labels`"
        )
    table = np.zeros((len(scores), n_labels), np.float32)
    table[rows, columns] = scores[rows]
    return table


def ssd(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """TFLite's post-process operator: boxes as y1 x1 y2 x2, labels, scores and their count."""
    count, *lists, boxes = sorted(arrays, key=lambda array: (array.ndim, array.size))
    # TensorFlow 1 exports put the boxes first and labels before scores; those of 2 do neither.
    labels, scores = (array.ravel() for array in (lists if arrays[0] is boxes else lists[::-1]))
    n = int(count.item())  # the rest may never have been written
    if (labels[:n] % 1).any() or scores[:n].max(initial=0) > 1:
        labels, scores = scores, labels
    return _by_label(scores[:n], labels[:n], n_labels), boxes.reshape(-1, 4)[:n, [1, 0, 3, 2]]


def yolov5(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Rows of cx cy w h, objectness, and a score for each label."""
    table = _matrix(*arrays)
    table = table[~(table[:, 4] < _LEAST_OBJECTNESS)]  # NaN is kept, to be noticed
    return table[:, 5 : 5 + n_labels] * table[:, 4:5], _from_centres(table)


def yolox(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """As YOLOv5, but with each box still relative to its cell, unless the export decodes it."""
    table = _matrix(*arrays)
    cells = _grid(*size)
    boxes = table[:, :4]
    if boxes[-1, 0] < size[1] / 2:  # decoded, the last cell's centre is at the right edge
        offsets, sides = boxes[:, :2], np.exp(boxes[:, 2:].clip(max=20))
        boxes = np.hstack([offsets + cells[:, :2], sides]) * cells[:, 2:]
    return table[:, 5 : 5 + n_labels] * table[:, 4:5], _from_centres(boxes)


@functools.lru_cache(8)
def _grid(height: int, width: int) -> np.ndarray:
    """Return each cell's column, row and stride."""
    return np.array([(x, y, s) for s in STRIDES for y, x in np.ndindex(height // s, width // s)])


def yolov8(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Columns of cx cy w h and a score for each label; some exports turn them into rows."""
    table = _matrix(*arrays)
    if table.shape[1] != 4 + n_labels or len(table) == 4 + n_labels:
        table = table.T
    return table[:, 4 : 4 + n_labels], _from_centres(table)


def end2end(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Rows of x1 y1 x2 y2, score, label."""
    table = _matrix(*arrays)
    return _by_label(table[:, 4], table[:, 5], n_labels), table[:, :4]


def obb(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """As YOLOv8, or rows of cx cy w h, score, label; then an angle. The box is the upright one."""
    table = _matrix(*arrays)
    if table.shape[1] == 7:
        scores, _ = end2end(arrays, n_labels, size)
    else:
        table = table.T
        scores = table[:, 4:-1]
    sides = table[:, 2:4]
    angles = table[:, -1:]
    upright = sides * np.abs(np.cos(angles)) + sides[:, ::-1] * np.abs(np.sin(angles))
    return scores, _from_centres(np.hstack([table[:, :2], upright]))


def yolo_nas(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """A score for each label, then boxes as x1 y1 x2 y2 in pixels."""
    scores, boxes = map(_matrix, arrays)
    return (boxes, scores) if scores.max() > 1 else (scores, boxes)  # four labels look like boxes


def rtdetr(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Rows of cx cy w h, score, label."""
    scores, boxes = end2end(arrays, n_labels, size)
    return scores, _from_centres(boxes)


def rtdetr_scores(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Rows of cx cy w h and a score for each label, with one row for each object."""
    table = _matrix(*arrays)
    return table[:, 4:], _from_centres(table)


def rtdetr_logits(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Logits before a sigmoid, then boxes as cx cy w h."""
    logits, boxes = map(_matrix, arrays)
    return 0.5 + 0.5 * np.tanh(logits / 2), _from_centres(boxes)


def detr(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Logits before a softmax whose last column is "nothing", then boxes as cx cy w h."""
    logits, boxes = map(_matrix, arrays)
    return softmax(logits)[:, :-1], _from_centres(boxes)


def deim(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """Scores, boxes as x1 y1 x2 y2, and labels, as RT-DETR's, D-FINE's and DEIM's exports give."""
    scores, boxes, labels = arrays
    return _by_label(scores.ravel(), labels.ravel(), n_labels), boxes.reshape(-1, 4)


def ultraface(arrays: Arrays, n_labels: int, size: Size) -> Scored:
    """A softmax that may lead with the background, then boxes as x1 y1 x2 y2."""
    scores, boxes = map(_matrix, arrays)
    objects = scores[:, -n_labels:]
    if n_labels == scores.shape[1]:  # the background has a label too, and is no object
        objects = objects * (np.arange(n_labels) > 0)
    return objects, boxes
