"""The exceptions. Every error that a user can cause is an `EdgefuseError`."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterable
from types import ModuleType


class EdgefuseError(Exception):
    """Something that the user can put right; the message says what and how."""


class ConfigError(EdgefuseError):
    """A config has a wrong key or value."""


class DataError(EdgefuseError):
    """A data file or table cannot be read, or cannot be used for the job."""


class ReadingError(DataError):
    """A reading has the wrong name, shape or type."""


class UnusableReading(EdgefuseError):
    """A well-formed reading that holds no usable numbers. Its signal counts as missing."""


class ModelError(EdgefuseError):
    """A model cannot be loaded or run on its back end."""


class ArtifactError(EdgefuseError):
    """An artifact is damaged, too new, or no longer matches its models."""


class LogError(EdgefuseError):
    """An audit log cannot be opened, read or written."""


class FitWarning(UserWarning):
    """A doubt about the rows that were fitted on, or something that the fit had to leave out."""


def choices(wrong: object, valid: Iterable[object], most: int = 30) -> str:
    """Return a sentence that lists the valid names, led by the one nearest to `wrong`."""
    import difflib

    names = [str(name) for name in valid]
    near = difflib.get_close_matches(str(wrong)[:100].lower(), names, n=1)
    listed = ", ".join(names[:most]) + (", ..." if len(names) > most else "")
    return (f"Did you mean {near[0]!r}? " if near else "") + f"Valid choices: {listed or 'none'}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise EdgefuseError(
            f"this needs {module.partition('.')[0]}, from the {extra!r} extra. "
            f'In the edgefuse folder, run: pip install ".[{extra}]"'
        ) from error


def without_addresses(text: str) -> str:
    """Blank whatever could be part of an address that holds a password, even with no scheme."""
    sign = r"(\w\w:/|:\S*@|\?\w|(pwd?|pass\w*|token)=)"
    return re.sub(rf"(?i)'[^'\s]*{sign}[^']*'\S*|(?<!\S)\S*{sign}\S*", "(an address)", text)
