"""What a config expects of the data, and which of a file's columns supply it."""

from __future__ import annotations

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from edgefuse.config.features import are_words, feature_order, in_fitted_order, names_a_class
from edgefuse.config.spec import OUTPUT_SUFFIX, Config
from edgefuse.config.values import CellError, shown
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError, choices

Role = Literal["input", "output", "category", "check", "quality", "row"]

_WORD_BREAKS = re.compile(r"[\s_]+|(?<=[^\W\d])-(?=[^\W\d])")


@dataclass(frozen=True)
class Field:
    """One value that a row may hold: a model's input, an output given as it is, and so on."""

    name: str
    role: Role
    classes: tuple[str, ...] = ()  # its column order, if it holds a number per class
    missing_value: str | None = None
    is_pair: bool = False  # of two classes that exclude each other, so one number may do
    is_of_model: bool = False  # it is `SIGNAL.output`, whose width only the model knows
    is_sparse: bool = False  # it is a detector's: by name, it lists only the labels that it found
    # `Config.features` itself: by reading, the names of its columns.
    features: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    learns: bool = False  # the first column names that it is given are added to `features`

    def learn(self, names: Iterable[Any]) -> None:
        """Record these as its features' names, if it `learns` and has none yet."""
        is_new = self.learns and self.name not in self.features
        if is_new and not names_a_class(names, self.classes):
            self.features[self.name] = tuple(map(str, names))

    def in_fitted_order(self, value: Any) -> Any:
        """Return a frame or Series of features as an array, and any other value as it is."""
        if hasattr(value, "iloc") and (value.ndim == 2 or are_words(value.index)):
            self.learn(value.keys())
        return in_fitted_order(value, self.features.get(self.name), self.classes)

    @property
    def is_numeric(self) -> bool:
        return self.role in ("input", "output")

    @property
    def takes_files(self) -> bool:
        """Whether a picture or a sound may stand for its numbers."""
        return self.role == "input"

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """How many numbers a row may hold; empty if only a model or a gallery knows."""
        if self.is_of_model or not self.classes:
            return ()
        return (2, 1) if self.is_pair else (len(self.classes),)


def normalise(name: str) -> str:
    """Drop the differences that people ignore in a heading: case, and spaces for underscores."""
    return _WORD_BREAKS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())


class NameIndex:
    """Finds a name as it is spelt, or else once normalised, unless that makes two names alike."""

    def __init__(self, names: Iterable[str], key: Callable[[str], str] = normalise) -> None:
        self._exact = set(names)
        self._key = key
        self._by_key: dict[str, str | None] = {}
        for name in self._exact:
            plain = key(name)
            self._by_key[plain] = None if plain in self._by_key else name

    def find(self, text: str) -> str | None:
        if text in self._exact:
            return text
        text = text.strip()
        return text if text in self._exact else self._by_key.get(self._key(text))


class Match(NamedTuple):
    """The field that a column belongs to, and its part if the column is `NAME.PART`."""

    field: Field
    part: str | None = None


class Fields:
    """The fields of a table. Those in `needed` are what make it worth reading."""

    def __init__(self, fields: Iterable[Field], needed: Sequence[str]) -> None:
        self.by_name = {field.name: field for field in fields}
        self.needed = tuple(needed)
        self._names = NameIndex(self.by_name)
        self._most_dots = max(name.count(".") for name in self.by_name)

    @classmethod
    def of(cls, config: Config, learns: bool = False) -> Fields:
        """Return the fields of a config's data. With `learns`, they add to `config.features`."""
        fields = []
        # Later fields win: a signal with no model says more about a reading that it shares.
        for name, signal in sorted(config.signals.items(), key=lambda item: not item[1].model):
            traits = signal.traits
            readings = config.readings_of(name)
            classes = config.columns_of(name) if traits.per_class else ()
            output = Field(name + OUTPUT_SUFFIX, "output", classes, is_sparse=traits.has_boxes)
            if isinstance(signal.reads, tuple):
                form = Field(name, "output")
            elif signal.model:
                form = Field(name, "input")
            else:
                role: Role = "category" if traits.is_category else "output"
                is_pair = len(classes) == 2 and not (config.multi_label or signal.map)
                form = replace(output, role=role, is_pair=is_pair)
            fields += [replace(form, name=x, missing_value=signal.missing_value) for x in readings]
            if signal.model:
                fields.append(replace(output, is_of_model=True))
        # A detector lists only what it found, so its names are never features.
        fields = [
            replace(x, features=config.features, learns=learns and not x.is_sparse) for x in fields
        ]
        fields += [Field(name, "check") for name in config.checks]
        fields += [Field(name, "quality") for name in config.quality_keys]
        fields += [Field(name, "row") for name in config.row_columns]
        if config.multi_label:
            fields.append(Field("label", "row", config.classes))
        return cls(fields, config.readings)

    def find(self, column: str) -> Match | None:
        """Return what a column's name stands for, or None if the config has no use for it."""
        if name := self._names.find(column):
            return Match(self.by_name[name])
        pieces = column.split(".", self._most_dots + 1)
        for cut in range(len(pieces) - 1, 0, -1):
            name = self._names.find(".".join(pieces[:cut]))
            if name and ((field := self.by_name[name]).is_numeric or field.classes):
                return Match(field, ".".join(pieces[cut:]))
        return None

    def named_in(self, columns: Iterable[str]) -> set[str]:
        """Return the fields that these columns belong to."""
        return {match.field.name for match in map(self.find, columns) if match}

    def arrange(self, source: str, columns: Sequence[str]) -> dict[str, int | list[int]]:
        """Return the index of each field's column, or in order those of its parts."""
        found: dict[str, dict[int, Any]] = {}
        for index, column in enumerate(columns):
            if match := self.find(column):
                found.setdefault(match.field.name, {})[index] = match.part
        arranged: dict[str, int | list[int]] = {}
        for name, part_of in found.items():
            indexes = list(part_of)
            parts = list(part_of.values())
            try:
                if parts == [None]:
                    arranged[name] = indexes[0]
                elif None in parts or len(set(parts)) < len(parts):
                    twice = listed(columns[index] for index in indexes)
                    raise CellError(f"it is given twice, in {twice}. Remove one.")
                else:
                    arranged[name] = [indexes[i] for i in order_parts(self.by_name[name], parts)]
            except CellError as error:
                raise DataError(f"{source}, column {shown(name)}: {error}") from None
        return arranged

    def are_useful(self, names: Iterable[str]) -> bool:
        """Whether any of these fields is a reading, or stands for one."""
        return any(name in self.needed or self.by_name[name].is_of_model for name in names)

    def check_key(self, key: str) -> None:
        """Refuse a message's key that is no field: a misspelt reading would pass for absent."""
        if not self.find(key) and normalise(key) != "id":
            raise CellError(f"unknown key {shown(key)}. {choices(key, self.by_name)}")

    def check_names(self, source: str, columns: Sequence[str]) -> None:
        """Refuse columns that hold no reading, or that misspell one which would count as absent."""
        found = self.named_in(columns)
        spare = [column for column in columns if not self.find(column)]
        for name, field in self.by_name.items():
            if name in found or field.role == "row":
                continue
            for column in spare:
                if _resembles(column, field):
                    forms = f" (or {name}.0, {name}.1, ...)" if field.is_numeric else ""
                    raise DataError(
                        f"{source} has a column {shown(column)} but none called {name!r}{forms}. "
                        f"Rename it to that, or to something less alike if it is not {name!r}."
                    )
        if not self.are_useful(found):
            raise DataError(
                f"{source} has none of the expected columns: {listed(self.needed, 64)}. "
                f"Found: {listed(columns)}. Name the columns as expected."
            )


def _resembles(column: str, field: Field) -> bool:
    """Say whether a column looks meant for a field: `radr`, `radar_0`, `Radar (dB)`."""
    text, name = normalise(column[:200]), normalise(field.name)
    if re.sub(r"[\W_]", "", text) == re.sub(r"[\W_]", "", name):
        return True
    if field.role == "quality" or field.is_of_model:  # a.quality and b.quality look alike anyway
        return False
    if text.startswith(name) and re.match(r"_?(\d+$|[(\[])", text[len(name) :]):
        return True
    return bool(difflib.get_close_matches(name, [text, text.rpartition(".")[0]], cutoff=0.8))


def order_parts(field: Field, parts: Sequence[str]) -> list[int]:
    """Return the order in which `NAME.PART` columns, or an object's keys, make up a vector."""
    # A column per class must be named after it, unless a frame has given the names before.
    if not field.classes and are_words(parts):
        field.learn(parts)
    known = field.features.get(field.name)
    if known and (found := feature_order(parts, known, field.classes)):
        return list(found)
    classes = NameIndex(field.classes)
    index_of = {classes.find(part): index for index, part in enumerate(parts)}
    if len(index_of) == len(parts) == len(field.classes) and None not in index_of:
        return [index_of[name] for name in field.classes]
    if len(parts) == 1 and field.is_pair and field.classes[1] in index_of:
        return [0]
    by_number = {part.strip(): index for index, part in enumerate(parts)}
    order = [by_number.get(str(number), -1) for number in range(len(parts))]
    if -1 not in order and field.widths[:1] in ((), (len(parts),)):
        return order
    if field.classes:
        lacking = [name for name in field.classes if name not in index_of]
        raise CellError(
            f"expected a value for each of {len(field.classes)} classes, by name or numbered "
            f"from 0, but found {len(parts)}: {listed(parts)}. There is none for {listed(lacking)}."
        )
    raise CellError(f"expected parts numbered 0, 1, 2, ... with no gap, not {listed(parts)}.")
