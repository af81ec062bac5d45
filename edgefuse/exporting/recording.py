"""Runs the runtime's own screen, sum, rule and veto on traced arrays, to record them as a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.exporting.graph import Graph
from edgefuse.exporting.ports import ROWS, Port
from edgefuse.exporting.tracing import Traced
from edgefuse.fusion.outputs import Outputs
from edgefuse.runtime.scope import Scope

ACTIONS = ("act", "ask", "block", "abstain")  # by their codes in the output `action`
OUTPUTS = ("probabilities", "label", "action")
DRAW = "spot_check.draw"


def record(scope: Scope, ports: Sequence[Port]) -> Graph:
    """Return the graph of one site's calibration and one task's rule."""
    graph = Graph()
    policy = scope.policy
    config = policy.config
    spec = policy.rule.spec
    with np.errstate(all="ignore"):
        given = {port.signal.index: port.traced(graph) for port in ports}
        # Android and the web cannot feed an input that has a default, so only qualities have one.
        defaults = dict.fromkeys(quality_inputs(config), 1.0) | dict.fromkeys(rule_inputs(spec))
        others = {
            name: Traced.input(graph, name, f"rows or 1, of {name}", 1, default)
            for name, default in defaults.items()
        }
        quality: Any = np.ones((1, len(config.signals)), np.float32)
        for key in quality_inputs(config):
            is_weighed = np.isin(range(len(config.signals)), config.weighted_by[key])
            # As in `decide`, NaN stands for no quality given.
            is_stated = is_weighed & ~np.isnan(others[key])
            quality = quality * np.where(is_stated, others[key].clip(0, 1), 1)
        values = [given.get(s) for s in range(len(config.signals))]
        judged = scope.judge(Outputs(values, 1, quality), None, None)
        *_, probabilities, labels, _, verdicts = judged
        checks = {name: others[name][:, 0] for name in spec.checks}
        verdicts = policy.final(verdicts, checks, others[DRAW][:, 0] if spec.spot_check else None)
        codes = np.array([[ACTIONS.index(action) for action, _ in policy.verdicts]])
        actions = np.take_along_axis(codes, verdicts, 1)
    if not config.multi_label:
        labels, actions = labels[:, 0], actions[:, 0]
    outputs: list[Any] = [probabilities, labels.astype(int), actions]
    for name, x in zip(OUTPUTS, outputs, strict=True):
        graph.output(name, x.name, x.dtype, (ROWS, *x.shape[1:]))
    return graph


def quality_inputs(config: Config) -> list[str]:
    """Return the names of the inputs that may be left out."""
    return [key for key, signals in config.weighted_by.items() if signals]


def rule_inputs(spec: DecisionSpec) -> list[str]:
    """Return the names of the inputs that the rule needs, beside the signals."""
    return [*spec.checks, DRAW] if spec.spot_check else [*spec.checks]
