"""Made-up rows with the runtime's answers: to check the graph, here and in the user's app."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgefuse.errors import ArtifactError
from edgefuse.exporting.ports import Port
from edgefuse.exporting.recording import ACTIONS, DRAW, OUTPUTS
from edgefuse.fusion.outputs import Outputs
from edgefuse.models.onnx_runtime import library
from edgefuse.runtime.batch import Batch
from edgefuse.runtime.pipeline import replay
from edgefuse.runtime.readings import RowMetadata
from edgefuse.runtime.scope import Scopes

_N_ROWS = 300
_N_KEPT = 8
_TOLERANCE = 1e-4
_MOST_TIES = 3  # rows on which rounding may tip a confidence over its threshold


def checked_examples(
    graph: bytes, scopes: Scopes, site: str, task: str, ports: Sequence[Port]
) -> list[dict[str, Any]]:
    """Return a few rows as JSON-ready data. Raise an error unless the graph agrees on all."""
    rng = np.random.default_rng(0)
    feed = {}
    for port in ports:
        feed[port.name] = port.drawn(rng, _N_ROWS).astype(np.float32)
        feed[port.name][rng.random(_N_ROWS) < 0.2] = np.nan
        feed[port.name][0] = np.nan
    spec = scopes.get(site, task).policy.rule.spec
    checks = {name: (rng.random(_N_ROWS) < 0.9).astype(np.float32) for name in spec.checks}
    viewed = {p.signal.index: p.signal.view(p.column(feed[p.name]))[0] for p in ports}
    config = scopes.artifact.config
    outputs = Outputs([viewed.get(s) for s in range(len(config.signals))], _N_ROWS)
    metadata = RowMetadata.read(checks, _N_ROWS, config, site, task)
    expected = _answers(replay(scopes, outputs, metadata, early_exit=False, watch=False))
    feed |= {name: passed[:, None] for name, passed in checks.items()}
    if spec.spot_check:
        feed[DRAW] = np.ones((_N_ROWS, 1), np.float32)  # which picks no row
    found = _run(graph, feed)
    gap = np.abs(found[0] - expected[0]).max()
    differs = np.c_[found[1] != expected[1], found[2] != expected[2]].any(axis=1)
    if not gap <= _TOLERANCE or differs.sum() > _MOST_TIES:
        raise ArtifactError(
            f"the graph does not decide as the artifact does (probabilities differ by {gap:.1e}, "
            f"and answers on {differs.sum()} of {_N_ROWS} rows), so it was not written. Use "
            "`load(models=False)` instead, and report this with `edgefuse inspect`'s output."
        )
    return [
        {
            "inputs": {name: _listed(x[row]) for name, x in feed.items()},
            **{name: _listed(x[row]) for name, x in zip(OUTPUTS, expected, strict=True)},
        }
        for row in _varied(expected[2].reshape(_N_ROWS, -1)[:, 0], differs)
    ]


def _answers(batch: Batch) -> list[np.ndarray]:
    codes = np.array([ACTIONS.index(action) for action, _ in batch.verdict_names])
    if batch.multi_label:
        return [batch.probabilities, batch.label_matrix.astype(int), codes[batch.class_verdicts]]
    return [batch.probabilities, batch.label_indexes, codes[batch.verdicts]]


def _run(graph: bytes, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # it would remark on each input that has a default
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return session.run(OUTPUTS, feed)


def _varied(actions: np.ndarray, is_tie: np.ndarray) -> list[int]:
    """Return a few rows, taking each action in turn."""
    turn = np.cumsum(actions[:, None] == np.arange(len(ACTIONS)), axis=0)[range(_N_ROWS), actions]
    return np.argsort(turn + _N_ROWS * is_tie, kind="stable")[:_N_KEPT].tolist()


def _listed(x: np.ndarray) -> Any:
    """JSON has no NaN, so null stands for it. Nine digits keep every float32."""
    if x.dtype.kind != "f":
        return x.tolist()
    return [None if np.isnan(value) else float(f"{value:.9g}") for value in x.tolist()]
