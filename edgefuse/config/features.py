"""Readings whose columns have names: a data frame, a Series, a dict, or columns `NAME.PART`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgefuse.config.matching import LabelIndex
from edgefuse.config.values import CellError, shown


def names_a_class(names: Iterable[Any], classes: Collection[str]) -> bool:
    return any(map(LabelIndex(list(map(str, names))).find, classes))


def are_words(names: Iterable[Any]) -> bool:
    """Whether these name features, and not positions or the times of a Series."""
    return any(isinstance(name, str) and not name.strip().isdigit() for name in names)


def feature_order(
    names: Sequence[Any], features: Sequence[str], classes: Collection[str]
) -> Sequence[int]:
    """Return where among `names` each feature is; nothing, if they are positions or classes."""
    texts = list(map(str, names))
    position = {text: k for k, text in enumerate(texts)}
    if len(position) == len(texts):
        with suppress(KeyError):
            return [position[feature] for feature in features]
    index = LabelIndex(texts)  # which overlooks letter case, and is much slower
    are_others = not are_words(names) or names_a_class(names, classes)
    if are_others and not any(map(index.find, features)):
        return ()
    for feature in features:
        if len(index.find(feature)) != 1:
            raise CellError(
                f"it was fitted with the columns {shown(list(features))}, and needs one called "
                f"{feature!r}. Found: {shown(list(names))}."
            )
    return [index.find(feature)[0] for feature in features]


def in_fitted_order(reading: Any, features: Sequence[str] | None, classes: Collection[str]) -> Any:
    """Return a reading that names its features as an array (..., features); any other as it is."""
    if not (features and hasattr(reading, "keys")):
        return reading
    if not (order := feature_order(list(reading.keys()), features, classes)):
        return reading
    values = [value for _, value in reading.items()]
    try:
        return np.moveaxis(np.array([values[k] for k in order]), 0, -1)
    except ValueError:
        raise CellError("its features are not all of one shape.") from None
