"""Matching a model's own labels with a config's classes, by name. `fit` stores the result."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from edgefuse.config.label_files import UNUSED, numbered_apart
from edgefuse.config.spec import Config, SignalSpec
from edgefuse.config.values import CellError
from edgefuse.errors import ConfigError, choices

# Classes that say by their name that they are what is left when no label applies.
_LEFTOVER = re.compile(
    r"(no|not|non|nothing|none|without)( .+)?|empty|nobody|noone|background|others?|unknown|else"
    r"|something else|neither|negative|absent|vacant|unoccupied|clear|idle|quiet|silence|normal"
)


def match_labels(config: Config, name: str, spec: SignalSpec, found: Sequence[str]) -> SignalSpec:
    """Return the spec with `labels`, `map` and `classes` as the runtime needs them.

    `found` holds the names that the model carries, one per column; it may be empty.
    """
    key = f"signals.{name}"
    classes = spec.classes or config.classes
    labels = spec.labels or tuple(found)
    if not labels:
        if spec.map is not None:
            raise ConfigError(f"{key}.map: its columns have no names. List them under `labels`.")
        return spec
    index = LabelIndex(labels)
    is_one_for_two = len(labels) == 1 and len(classes) == 2  # the number is for the second class
    if spec.map is None and spec.labels is None and not spec.traits.has_boxes:
        if len(labels) == len(classes):
            return spec if spec.classes else _in_model_order(key, spec, labels, classes)
        if is_one_for_two:
            is_for_first = not spec.classes and index.find(classes[0])
            return replace(spec, classes=classes[::-1]) if is_for_first else spec

    groups = {class_name: index.find(class_name) for class_name in classes}
    for class_name, listed in (spec.map or {}).items():
        if class_name not in groups:
            raise ConfigError(
                f"{key}.map: {class_name!r} is not among its `classes`. Add it there."
            )
        groups[class_name] = (*groups[class_name], *index.need(listed, f"{key}.map.{class_name}"))
    columns = {
        class_name: tuple(dict.fromkeys(group)) for class_name, group in groups.items() if group
    }
    if not columns:
        raise ConfigError(
            f"{key}: none of its labels is a class. Say which go with which, as in "
            f"`map: {{{classes[0]}: [LABEL, ...]}}`. {index.choices(classes[0])}"
        )
    is_softmax = spec.traits.holds_prior and not config.multi_label
    if is_softmax and is_one_for_two:
        in_order = classes[::-1] if classes[0] in columns else classes
        return replace(spec, classes=in_order, labels=None, map=None)
    if len(set().union(*columns.values())) == len(labels):
        signal_classes = tuple(sorted(columns, key=columns.__getitem__))
    else:  # a softmax's unused labels count for the classes that have none
        signal_classes = classes if is_softmax else tuple(columns)
    baked = {
        class_name: tuple(index.names[column] for column in group)
        for class_name, group in columns.items()
    }
    baked |= {class_name: () for class_name in spec.map or () if class_name not in baked}
    return replace(spec, labels=labels, map=baked, classes=signal_classes)


def _in_model_order(
    key: str, spec: SignalSpec, labels: Sequence[str], classes: Sequence[str]
) -> SignalSpec:
    """Order a column per class by the names that the model gives them, if it has them all."""
    index = LabelIndex(labels)
    class_at = {
        column: class_name for class_name in classes for column in index.exact(class_name)[:1]
    }
    if all(classes[column] == class_name for column, class_name in class_at.items()):
        return spec
    matched = set(class_at.values())
    for class_name in classes:
        if class_name not in matched:
            spare = [label for column, label in enumerate(labels) if column not in class_at]
            raise ConfigError(
                f"{key}: the model names its columns in another order than `classes`, and has no "
                f"{class_name!r}. Say which it is, as in `map: {{{class_name}: [{spare[0]}]}}`. "
                + choices(class_name, spare)
            )
    return replace(spec, classes=tuple(class_at[column] for column in sorted(class_at)))


def values_by_name(
    reading: Any, columns: Sequence[str], is_sparse: bool, is_of_model: bool
) -> list[Any]:
    """Return the values of a mapping or a Series in the order of a signal's columns.

    If no name matches, they stay in their own order; if only some do, it raises CellError.
    A reading that `is_sparse`, as a detector's is, lists only what was found, and the rest is 0.
    It may hold other names too, unless it `is_of_model`, whose labels are all known.
    """
    names = list(map(str, reading.keys()))
    values = [value for _, value in reading.items()]
    index = LabelIndex(names)
    order = [next(iter(index.exact(class_name)), -1) for class_name in numbered_apart(columns)]
    if is_sparse and names != list(map(str, range(len(columns)))):
        if is_of_model and (unknown := sorted(set(range(len(names))) - set(order))):
            name = names[unknown[0]]
            raise CellError(f"its model has no label {name!r}. {LabelIndex(columns).choices(name)}")
        return [values[k] if k >= 0 else 0.0 for k in order]
    if min(order) >= 0:
        return [values[k] for k in order]
    is_second_of_two = len(names) == 1 and order == [-1, 0]
    is_in_order = len(names) == len(columns) and all(k in (-1, i) for i, k in enumerate(order))
    if is_second_of_two or is_in_order:
        return values
    lacking = columns[order.index(-1)]
    raise CellError(
        f"its values are named, but none is {lacking!r}. Give all {len(columns):,}. "
        + index.choices(lacking)
    )


def check_classes_are_seen(config: Config) -> None:
    """Refuse a class that is no signal's label: most likely it is misspelt, or `map` is missing."""
    seen = {config.unknown}
    mapped = {name: spec for name, spec in config.signals.items() if spec.map is not None}
    for name, spec in config.signals.items():
        if not spec.traits.is_memory:
            seen.update(config.classes_of(name) if spec.map is None else spec.map)
    for class_name in config.classes if mapped else ():
        if class_name in seen or (
            not config.multi_label and _LEFTOVER.fullmatch(folded(class_name))
        ):
            continue
        index = LabelIndex([label for spec in mapped.values() for label in spec.labels or ()])
        leftover = (
            "" if config.multi_label else f", or `{class_name}: []` if it means none of the others"
        )
        raise ConfigError(
            f"classes: no signal can see {class_name!r}. Under a signal's `map`, write "
            f"`{class_name}: [LABEL, ...]`{leftover}. {index.choices(class_name)}"
        )


class LabelIndex:
    """Finds a model's columns by name.

    Attributes
    ----------
    names : one for each column, with those that repeat numbered apart
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.names = numbered_apart(labels)
        self._labels = labels
        self._column_of = {name: column for column, name in enumerate(self.names)}
        self._folded: dict[str, list[int]] = {}
        for column, label in enumerate(labels):
            self._folded.setdefault(folded(label), []).append(column)

    def exact(self, name: str) -> tuple[int, ...]:
        """Return the one column that is spelt so, or else as `find`."""
        return (self._column_of[name],) if name in self._column_of else self.find(name)

    def find(self, name: str) -> tuple[int, ...]:
        """Return the columns of this name, in any letter case unless that tells labels apart."""
        columns = self._folded.get(folded(name), [])
        spelt_so = [column for column in columns if self._labels[column] == name]
        return tuple(
            spelt_so or columns or ([self._column_of[name]] if name in self._column_of else [])
        )

    def need(self, names: Sequence[str], key: str) -> tuple[int, ...]:
        """Return the columns of all these names, or raise a ConfigError about `key`."""
        for name in names:
            if not self.find(name):
                raise ConfigError(f"{key}: the model has no label {name!r}. {self.choices(name)}")
        return tuple(column for name in names for column in self.find(name))

    def choices(self, wrong: str) -> str:
        """List the labels, with those most like `wrong` first, since there may be thousands."""
        import difflib

        plain = folded(wrong[:100])
        spelling = {folded(label): label for label in self._labels if label != UNUSED}
        near = difflib.get_close_matches(plain, spelling, n=3)
        near += [name for name in spelling if plain in name]
        ordered = [spelling[name] for name in dict.fromkeys([*near, *spelling])]
        return choices(wrong, ordered)


def folded(name: str) -> str:
    """Drop the differences that do not matter between two labels."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())
