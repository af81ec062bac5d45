"""Opening a config's signals on as few nodes as they need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from edgefuse.config.spec import CROP_SUFFIX, Config, SignalSpec
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.maps import SignalMap
from edgefuse.models.boxes import Crop
from edgefuse.runtime.nodes import Node, node_key
from edgefuse.runtime.signals import CategorySignal, GivenSignal, NumericSignal, Signal

if TYPE_CHECKING:
    from edgefuse.media import Needs
    from edgefuse.models.model import Model


def open_signals(
    config: Config,
    open_model: Callable[[str], Model] | Mapping[str, int],
    galleries: Mapping[str, Gallery] | None = None,
    maps: Sequence[SignalMap] | None = None,
    spec_of: Callable[[str], SignalSpec] | None = None,
) -> list[Signal]:
    """Return the signals that take readings, opening each distinct model once.

    `open_model` takes a name in `config.model_specs`. To open none, give each model's width
    instead. `spec_of` gives a spec as it is to be loaded, if that is not the config's.
    """
    nodes: dict[Hashable, Node] = {}
    specs = config.model_specs
    signals: list[Signal] = []

    def node_of(name: str, readings: tuple[str, ...]) -> Node:
        assert callable(open_model)
        spec = spec_of(name) if spec_of else specs[name]
        if (key := node_key(spec, readings)) not in nodes:
            detector = spec.crop and node_of(name + CROP_SUFFIX, readings)
            nodes[key] = Node(name, spec, readings, partial(open_model, name))
            opened.callback(nodes[key].close)
            if detector and spec.crop:
                nodes[key].follow(detector, Crop(spec.crop))
        return nodes[key]

    with ExitStack() as opened:
        # Signals first, so that a detector that a crop shares goes by its signal's name.
        for name, spec in config.signals.items():
            if spec.model and not spec.crop and callable(open_model):
                node_of(name, config.readings_of(name))
        for s, (name, spec) in enumerate(config.signals.items()):
            if not (readings := config.readings_of(name)):
                continue
            fitted = (galleries or {}).get(name), maps[s] if maps else None
            if not spec.model:
                view = CategorySignal if spec.traits.is_category else NumericSignal
                signals.append(view(config, name, Node(name, spec, readings), *fitted))
            elif callable(open_model):
                signals.append(NumericSignal(config, name, node_of(name, readings), *fitted))
            else:
                signals.append(GivenSignal(config, name, open_model[name], *fitted))
        opened.pop_all()
    needs = media_needs(list(nodes.values()))
    for node in nodes.values():
        node.feeder.needs = {name: needs[name] for name in node.feeder.needs}
    return signals


def nodes_of(signals: Sequence[Signal]) -> list[Node]:
    """Return each of the signals' nodes once, each after any that it waits for."""
    return list(dict.fromkeys(node for signal in signals for node in signal.nodes))


def models_of(signals: Sequence[Signal]) -> dict[str, Model]:
    """Return the open models by their names in `Config.model_specs`. Names may share one."""
    return {
        signal.name + suffix: node.model
        for signal in signals
        for node, suffix in ((signal.node.detector, CROP_SUFFIX), (signal.node, ""))
        if node and node.model
    }


def media_needs(nodes: Sequence[Node]) -> dict[str, Needs]:
    """Return, for each reading that is a picture or a sound, what its models need of it."""
    joined: dict[str, Needs] = {}
    for node in nodes:
        for name, needs in node.feeder.needs.items() if node.model else ():
            joined[name] = joined[name].joined(needs) if name in joined else needs
    return joined
