"""The user's own config, changed only where the best choice differs from it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from edgefuse.config.spec import CROP_SUFFIX, Place
from edgefuse.tuning.result import Choice, Form

_FILE_KEYS = ("model", "gallery", "labels", "classes", "crop")
_USERS_NAMES = (
    "map",
    "reads",
    "inputs",
    "constants",
    "state",
    "decision",
    "prior",
    "trained_prior",
)


def with_form(
    given: dict[str, Any], names: Sequence[str], form: Form, known: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a config in which the named signals and crops, which share a model, take a form."""
    config = with_paths(given, str)
    blocks = [_model_block(config, name) for name in names]
    # A crop takes what a signal says of the same detector, but only while it says nothing itself.
    shared: dict[str, Any] = next((block["input"] for block in blocks if block.get("input")), {})
    if form.int8:
        blocks[0].update({key: value for key, value in known.items() if value})
        shared = known.get("input", shared)
    for block in blocks:
        block["model"] = form.int8 or block["model"]
        _set(block, "input", shared | ({"size": list(form.size)} if form.size else {}), {})
    return config


def tuned_config(given: dict[str, Any], best: Choice, files: Mapping[str, str]) -> dict[str, Any]:
    """Return a config with the choice made. `files` has each build's path."""
    config = with_paths(given, str)
    config["signals"] = {name: config["signals"][name] for name in best.signals}
    for name, setting in best.settings.items():
        block = _model_block(config, name)
        places = [_plain_place(place, files) for place in setting.place]
        _set(block, "place", places, ["cpu"])
        _set(block, "threads", setting.threads, 1)
        if best.early_exit:  # so that a fit elsewhere plans with this board's times
            block["cost"] = {"ms": float(f"{setting.p50_ms:.3g}"), **(block.get("cost") or {})}
    fusion = config.get("fusion") or {}
    _set(fusion, "early_exit", best.early_exit, None)
    _set(config, "fusion", fusion, {})
    return config


def as_yaml(config: Mapping[str, Any], folder: Path) -> str:
    """Write it for a file in `folder`, with relative paths to the files near that."""
    is_linked = folder.resolve() != folder  # then `..` may lead elsewhere

    def shortened(path: str) -> str:
        is_near = Path(path).parts[:2] == folder.parts[:2] and not is_linked
        return os.path.relpath(path, folder) if is_near else path

    near = with_paths(config, shortened)
    return yaml.dump(
        near, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


class _Dumper(yaml.SafeDumper):
    """Configs are read with every scalar as text, so `0.9` and `no` need no quotes."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_text = kind is yaml.ScalarNode and value not in ("", "~", "null")
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)

    def represent_data(self, data: Any) -> Any:
        return super().represent_data(str(data) if isinstance(data, int | float) else data)


def with_paths(data: Any, change: Callable[[str], str]) -> Any:
    """Copy a config, or any part of one, with each file's path changed."""
    if isinstance(data, list):
        return [with_paths(item, change) for item in data]
    if not isinstance(data, Mapping):
        return data
    copy = dict(data)
    for key, value in data.items():
        if key in _FILE_KEYS and isinstance(value, str | os.PathLike):
            copy[key] = change(os.fspath(value))
        elif key == "signals":
            copy[key] = {name: with_paths(spec, change) for name, spec in value.items()}
        elif key not in _USERS_NAMES:
            copy[key] = with_paths(value, change)
    return copy


def _model_block(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the keys of a signal with a model, or of `SIGNAL.crop`, which may be only a path."""
    if name in config["signals"]:
        return config["signals"][name]
    owner = config["signals"][name.removesuffix(CROP_SUFFIX)]
    if not isinstance(owner["crop"], dict):
        owner["crop"] = {"model": owner["crop"]}
    return owner["crop"]


def _plain_place(place: Place, files: Mapping[str, str]) -> Any:
    block = {"use": place.use, "options": place.options, "model": files.get(place.model or "")}
    block = {key: value for key, value in block.items() if value}
    return block if len(block) > 1 else place.use


def _set(block: dict[str, Any], key: str, value: Any, default: Any) -> None:
    block[key] = value
    if value == default:
        del block[key]
