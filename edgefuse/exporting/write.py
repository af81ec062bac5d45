"""`export`: what a graph can hold of an artifact, and writing it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from edgefuse.artifact import Artifact
from edgefuse.artifact.container import write_by_rename
from edgefuse.errors import ArtifactError, ConfigError, choices
from edgefuse.exporting.examples import checked_examples
from edgefuse.exporting.ports import CategoryPort, Port
from edgefuse.exporting.recording import ACTIONS, DRAW, OUTPUTS, quality_inputs, record, rule_inputs
from edgefuse.runtime.graph import open_signals
from edgefuse.runtime.scope import Scope, Scopes


@dataclass(frozen=True)
class Export:
    """The files that were written, and what the graph leaves out or holds, in words."""

    graph: Path
    examples: Path
    notes: tuple[str, ...]
    names: Path


def export_graph(artifact: Artifact, path: Path, site: str = "", task: str = "") -> Export:
    """Write the fusion as one ONNX graph, and beside it its names and a few examples."""
    config = artifact.config
    if path.suffix.lower() != ".onnx":
        raise ConfigError(
            f"{path}: `export` writes an artifact only as an ONNX graph. End its name in .onnx."
        )
    if path.resolve() in (Path(model.path).resolve() for model in artifact.models.values()):
        raise ConfigError(f"{path} is one of the artifact's models. Choose another name.")
    task = config.task_named(task)
    for what, name, known in (
        ("site", site, artifact.sites),
        ("task", task, config.decision.tasks),
    ):
        if name and known and name not in known:
            raise ConfigError(f"the artifact has no {what} {name!r}. {choices(name, known)}")
    scopes = Scopes(artifact)
    scope = scopes.get(site, task)
    for name in OUTPUTS:
        if name in (*config.signals, *scope.policy.rule.spec.checks):
            raise ConfigError(f"{name!r} is an output of the graph; rename that signal or check.")
    notes = _notes(artifact, scope)
    ports = _ports(artifact, scope)
    origin = {"artifact": artifact.id, "site": site, "task": task}
    names = {
        "classes": config.classes,
        "actions": ACTIONS,
        "multi_label": config.multi_label,
        "signals": {port.name: port.description() for port in ports},
        "required": rule_inputs(scope.policy.rule.spec),
        "optional": quality_inputs(config),
    }
    metadata = origin | {key: json.dumps(value, ensure_ascii=False) for key, value in names.items()}
    graph = record(scope, ports).model(metadata).SerializeToString()
    examples = ",\n".join(map(json.dumps, checked_examples(graph, scopes, site, task, ports)))
    written = Export(
        path, path.with_suffix(".examples.json"), tuple(notes), path.with_suffix(".names.json")
    )
    write_by_rename(written.examples, f"[\n{examples}\n]\n".encode())
    write_by_rename(written.names, json.dumps(origin | names, indent=1).encode())
    write_by_rename(path, graph)
    return written


def _ports(artifact: Artifact, scope: Scope) -> list[Port]:
    widths = {name: reference.width for name, reference in artifact.references.items()}
    return [
        (CategoryPort if signal.spec.traits.is_category else Port)(
            signal, scope.fuser.maps[signal.index], scope.ranges.get(signal.index)
        )
        for signal in open_signals(artifact.config, widths, artifact.galleries, scope.fuser.maps)
    ]


def _notes(artifact: Artifact, scope: Scope) -> list[str]:
    """Return notes on the graph. Raise an error if a limit depends on what it leaves out."""
    config = artifact.config
    spec = scope.policy.rule.spec
    histories = [name for name, signal in config.signals.items() if signal.traits.is_memory]
    left_out = {f"the history signal {name!r}": config.signals[name].required for name in histories}
    if artifact.early_exit:
        left_out["early exit"] = False
    for part, is_required in left_out.items():
        if is_required or (spec.has_limits and artifact.calibrated):
            why = "it is required" if is_required else "`max_error` or `max_miss` depends on it"
            raise ArtifactError(
                f"a graph cannot hold {part}, and {why}. Fit again without it, and export that."
            )
    notes = [
        "Left out: fault detection over time, and the checks on model inputs. A sensor that breaks "
        "yet gives ordinary outputs goes unnoticed."
    ]
    notes += [f"Left out: {part}. The graph decides as if it were not there." for part in left_out]
    if spec.spot_check:
        notes.append(f"Give {DRAW!r} a fresh random number from 0 to 1 on every row.")
    if artifact.galleries:
        notes.append("The graph and its examples hold enrolled embeddings: keep them private.")
    return notes
