"""Reading `fusion.yaml`, or a dict of the same form, into a checked `Config`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from edgefuse.config.checks import check_config, check_thresholds
from edgefuse.config.label_files import (
    KNOWN_LABELS,
    names_in,
    numbered_apart,
    parse_labels,
    parse_literal,
)
from edgefuse.config.schema import from_plain
from edgefuse.config.spec import Config
from edgefuse.errors import ConfigError
from edgefuse.limits import MAX_CONFIG_BYTES, MAX_NESTING

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
_MAX_VALUES = 2_000_000  # after aliases are expanded


def load_config(source: ConfigSource, *checks: Callable[[Config], None]) -> tuple[Config, Path]:
    """Return the config and the folder that its paths are relative to.

    `checks` are those of higher layers, such as which back ends exist.
    """
    name = source if isinstance(source, str | os.PathLike) else "config"
    path = Path(name).absolute()
    try:
        data: Any = read_yaml(path) if name is source else source
        config = from_plain(Config, _with_names_read(data, path.parent))
        if config.removed:
            raise ConfigError("removed: only `edgefuse enroll` sets this key; take it out.")
        for check in (check_config, check_thresholds, *checks):
            check(config)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    return config, path.parent


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path.name}: {error}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path.name} is over the limit of {MAX_CONFIG_BYTES >> 20} MB.")
    return content


def _with_names_read(block: Any, folder: Path, key: str = "") -> Any:
    """Replace each file that `classes` or `labels` names with the list that it holds."""
    if not isinstance(block, Mapping):
        return block
    block = dict(block)
    option = "labels" if key else "classes"
    if isinstance(block.get(option), str | os.PathLike):
        block[option] = read_label_file(folder / block[option], key + option)
    if "crop" in block:
        block["crop"] = _with_names_read(block["crop"], folder, key + "crop.")
    if not key and isinstance(signals := block.get("signals"), Mapping):
        block["signals"] = {
            name: _with_names_read(spec, folder, f"signals.{name}.")
            for name, spec in signals.items()
        }
    return block


def read_label_file(path: Path, key: str) -> tuple[str, ...]:
    """Return the names in the file that a config gives under `key`."""
    if path.name in KNOWN_LABELS and not path.exists():
        return KNOWN_LABELS[path.name]
    try:
        text = _read(path).decode("utf-8-sig")
    except (ConfigError, UnicodeDecodeError) as error:
        raise ConfigError(f"{key}: give a list, or a UTF-8 text file of names; {error}") from None
    names = names_in(parse_literal(text)) if path.suffix == ".json" else parse_labels(text)
    if not names:
        raise ConfigError(
            f"{key}: {path.name} is empty, or is no list of names. Put one name on each line, or "
            'in a .json file write ["cat", "dog"] or {"0": "cat", "1": "dog"}.'
        )
    return numbered_apart(names) if key == "classes" else names


def read_yaml(path: Path) -> Any:
    """Parse a file with every scalar left as text, so that `no` and `007` can be class names."""
    content = _read(path)
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        depth = 0
        # The C parser recurses without a limit once it builds nodes, so look at the events first.
        for event in yaml.parse(content, loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise ConfigError(f"nested more than {MAX_NESTING} levels deep.")
        root = yaml.compose(content, loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise ConfigError(f"not valid YAML: {cause}") from None
    return None if root is None else _plain(root, 0, [_MAX_VALUES])


def _plain(node: yaml.Node, depth: int, budget: list[int], in_list: bool = False) -> Any:
    """Return a node as dicts, lists and text. `budget[0]` is how many more values may be made."""
    budget[0] -= 1
    if depth > MAX_NESTING or budget[0] < 0:
        raise ConfigError("its aliases expand to too many values; write the values out.")
    if isinstance(node, yaml.ScalarNode):
        is_null = not node.style and not in_list and node.value in ("", "~", "null")
        return None if is_null else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, depth + 1, budget, in_list=True) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, item in node.value:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"line {line}: a key must be plain text.")
        if key.value in mapping:
            raise ConfigError(f"line {line}: the key {key.value!r} is given twice; keep one.")
        mapping[key.value] = _plain(item, depth + 1, budget)
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise ConfigError(f"line {node.start_mark.line + 1}: `<<` must name a mapping.")
        mapping = {**defaults, **mapping}
    return mapping
