"""The examples of a gallery, through their signal's model, less any that are unsafe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError, ReadingError
from edgefuse.fusion import reasons
from edgefuse.fusion.gallery import Gallery, is_unrecognisable
from edgefuse.media import Picture
from edgefuse.media.resize import shrunk
from edgefuse.runtime.nodes import STREAM, Node
from edgefuse.runtime.signals import Signal

_CLOSE_UP = 0.5  # of the picture's width or height
_TINY_SIDES = (4, 6, 8)  # pixels across, at which no one can be recognised
_MOST_SHRUNK = 24  # examples
# Some examples must lie this far from the shrunk ones, or the model does not set those apart.
_SHARP_COSINE = 0.25
# Why an example is left out.
NOTHING = "nothing was detected"
BLURRED = "it is too small, blurred or dark to recognise"
BYSTANDER = "it shows someone else too"


class Embedded(NamedTuple):
    """Examples as embeddings.

    Attributes
    ----------
    embeddings : (kept, dimensions)
    left_out : {example index: why}
    unrecognisable : as in `Gallery`
    """

    embeddings: np.ndarray
    left_out: dict[int, str]
    unrecognisable: np.ndarray | None = None


def embed(
    signal: Signal, examples: np.ndarray, owners: Sequence[str] = (), gallery: Gallery | None = None
) -> Embedded:
    """Embed examples for a new gallery, or to add to `gallery`.

    Examples are embeddings, or inputs of the signal's model; `owners` names each one's class.
    One that is of no use is left out, so long as its class has another.
    """
    unrecognisable = gallery.unrecognisable if gallery else None
    if signal.model is None:
        embeddings = signal.view(examples)[0]
        return Embedded(np.zeros((0, 0)) if embeddings is None else embeddings, {})
    is_numbers = examples.dtype != object and examples[0].size == signal.model.width
    try:
        if is_numbers and signal.reading in signal.node.feeder.needs:
            raise ReadingError("too few numbers for a picture or a sound")
        found, tiny = zip(*(_run(signal, i, x) for i, x in enumerate(examples)), strict=True)
    except ReadingError:
        if not is_numbers:
            raise
        found = tuple(examples.reshape(len(examples), 1, -1))
        tiny = ()
    if gallery is None:
        unrecognisable = _unrecognisable(signal.node, found, tiny)

    left_out = {}
    for i, embeddings in enumerate(found):
        if not len(embeddings):
            left_out[i] = NOTHING
            continue
        is_usable = ~is_unrecognisable(embeddings, unrecognisable)
        if not is_usable[0]:
            left_out[i] = BLURRED
        elif is_usable[1:].any():
            left_out[i] = BYSTANDER
    kept = [i for i in range(len(found)) if i not in left_out]
    owners = [f" of {name!r}" for name in owners] or [""] * len(found)
    for owner in set(owners).difference(owners[i] for i in kept):
        causes = {why for i, why in left_out.items() if owners[i] == owner}
        problem = f"no example{owner} can be used: {'; '.join(sorted(causes))}"
        if causes == {NOTHING}:
            problem = f"its crop's detector finds nothing in any example{owner}"
        raise DataError(f"signal {signal.name!r}: {problem}. Add a sharp picture of them alone.")
    return Embedded(np.array([found[i][0] for i in kept]), left_out, unrecognisable)


def gallery_notes(
    name: str, gallery: Gallery, config: Config, examples: np.ndarray, left_out: dict[int, str]
) -> Iterator[str]:
    """Warn of examples that `embed` left out, and of classes that the gallery cannot tell apart."""
    for why in sorted(set(left_out.values())):
        shown = [
            Path(x).name if isinstance(x := examples[i], str | Path) else f"{i + 1}"
            for i in left_out
            if left_out[i] == why
        ]
        yield f"Signal {name!r}: left out of the gallery, as {why}: {listed(shown)}."
    owners: dict[bytes, int] = {}
    for vector, k in zip(gallery.vectors, gallery.classes.tolist(), strict=True):
        if (other := owners.setdefault(np.rint(vector * 1000).astype(np.int16).tobytes(), k)) != k:
            yield (
                f"Signal {name!r}: {config.classes[other]!r} and {config.classes[k]!r} have an "
                "example with the same embedding, so one could pass as the other. One file may be "
                "under both names, or the model may need its `input: {mean, std}`."
            )
            return


def _run(signal: Signal, index: int, example: Any) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return an example's embeddings (boxes, dimensions), the largest box first.

    Second come tiny copies of what the model saw there, if that is a picture.
    """
    node = signal.node
    name = signal.reading

    def run(reading: Any) -> Any:
        output, reason, _ = node.run({name: reading}, {STREAM: object()})  # with no earlier state
        if reason not in (None, reasons.NOTHING_FOUND):
            raise DataError(
                f"signal {signal.name!r}: example {index + 1} gave no embedding: {reason}."
            )
        return output

    reading = node.feeder.decode({name: example}, {})[name]
    output = run(reading)
    if not isinstance(reading, Picture):
        return output[None], []
    pixels = reading.pixels
    if node.crop is None:
        return output[None], [shrunk(pixels, side) for side in _TINY_SIDES]

    boxes = np.reshape(list(output or ()), (-1, 2, 2))
    if not len(boxes) or (np.ptp(boxes[0], axis=0) > _CLOSE_UP * np.flip(reading.size)).any():
        # Try again with a margin: a detector misses or misplaces what fills the picture.
        margins = [(side // 2, side // 2) for side in pixels.shape[:2]]
        step = -(-max(pixels.shape) // 2000)  # keeps the larger picture within the limit
        wider = np.pad(pixels, (*margins, (0, 0)), "mean")[::step, ::step]
        if again := run(wider):
            output = again
            pixels = wider
    if not output:
        return np.zeros((0, 0)), []
    largest_first = sorted(output, key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))
    left, top, right, bottom = map(int, largest_first[0])
    seen = pixels[top : bottom + 1, left : right + 1]
    return np.array([output[box] for box in largest_first]), [shrunk(seen, n) for n in _TINY_SIDES]


def _unrecognisable(
    node: Node, found: Sequence[np.ndarray], tiny: Sequence[list[np.ndarray]]
) -> np.ndarray | None:
    """Return the direction in which the model puts what it cannot recognise (Deng et al. 2021).

    That is the mean embedding of the tiny copies. None for a model that has no such direction.
    """
    some = [pixels for copies in tiny[:: 1 + len(tiny) // _MOST_SHRUNK] for pixels in copies]
    if not some:
        return None
    copies = np.array([node.run_whole(Picture(pixels)) for pixels in some])
    with np.errstate(all="ignore"):
        direction = np.nansum(copies / np.linalg.norm(copies, axis=1, keepdims=True), axis=0)
        direction /= np.linalg.norm(direction)
    firsts = np.array([embeddings[0] for embeddings in found if len(embeddings)])
    has_sharp = np.mean(is_unrecognisable(firsts, direction, _SHARP_COSINE)) <= 0.75
    return direction if has_sharp and np.mean(is_unrecognisable(copies, direction)) > 0.5 else None
