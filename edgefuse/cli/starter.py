"""Starting points: the built-in example, and a first config for the user's own models."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact.source import ModelSource, runtime_available
from edgefuse.backends.describe import describe_model
from edgefuse.backends.engine import show_shape
from edgefuse.backends.loading import open_model
from edgefuse.config.loading import load_config
from edgefuse.config.spec import ROW_COLUMNS, Config, SignalSpec
from edgefuse.errors import ConfigError, ModelError

EXAMPLE = Path(__file__).parents[1] / "example"
_CONFIG = "fusion.yaml"


def example_config() -> tuple[Config, list[str]]:
    """Return the example with the signals that can run here, and the names of the rest."""
    config, _ = load_config(EXAMPLE / _CONFIG)
    signals = {
        n: replace(s, model=str(EXAMPLE / s.model))
        for n, s in config.signals.items()
        if s.model and runtime_available(s.model)
    }
    if not signals:
        raise ModelError(
            "the example needs a runtime for its models. Run: pip install onnxruntime "
            "ai-edge-litert"
        )
    return replace(config, signals=signals), [
        name for name in config.signals if name not in signals
    ]


def write_starter(folder: Path, models: Sequence[Path]) -> Path:
    """Write a config for `models`, or without any a copy of the example. Nothing is overwritten."""
    copies = [] if models else [file for file in EXAMPLE.iterdir() if file.is_file()]
    text = _config_text(folder, models) if models else None
    for name in (_CONFIG, *(file.name for file in copies)):
        if os.path.lexists(folder / name):
            raise ConfigError(
                f"{folder / name} already exists. Choose another folder, or move it away."
            )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in copies:
            shutil.copyfile(file, folder / file.name)
        if text is not None:
            (folder / _CONFIG).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}.") from None
    return folder / _CONFIG


def _config_text(folder: Path, models: Sequence[Path]) -> str:
    described = [describe_model(model) for model in models]
    outputs = [
        next(
            (
                t
                for t in d["outputs"]
                if t["quantisation"] or not t["dtype"].startswith(("int", "uint", "str"))
            ),
            d["outputs"][0],
        )
        for d in described
    ]
    trials = [_trial(model, output) for model, output in zip(models, outputs, strict=True)]
    n_classes = max(2, min(width for width, _ in trials))
    names = [f"class_{k}" for k in range(n_classes)]
    lines = [
        "# Paths are relative to this file.",
        "",
        "# Name the classes in the order of the models' outputs, or give a text file with one a "
        "line.",
        f"classes: [{', '.join(names)}]",
        "",
        "signals:",
    ]
    taken = {*ROW_COLUMNS, "id"}
    for model, description, output, (width, is_softmax) in zip(
        models, described, outputs, trials, strict=True
    ):
        name = stem = re.sub(r"\W+", "_", model.stem)
        while name in taken:
            name = f"{stem}_{len(taken)}" if name == stem else f"{name}_"
        taken.add(name)
        kind, why = (
            ("probabilities", "it looks like a softmax")
            if is_softmax
            else ("logits", "or probabilities, scores, or embedding with a `gallery:`")
        )
        lines += [
            f"  {_quoted(name)}:",
            "    model: "
            f"{_quoted(Path(os.path.relpath(model.resolve(), folder.resolve())).as_posix())}",
            f"    kind: {kind}  # check this: {why}",
            *_input_lines(name, description["inputs"]),
        ]
        if len(description["outputs"]) > 1:
            lines.append(f"    output: {_quoted(output['name'])}")
        if width not in (1, n_classes):
            lines.append(
                f"    # It gives {width} numbers. If they are classes, list them under its own "
                "`classes:`."
            )
        lines += [
            "    # input: {mean: 0, std: 255}  # the model gets (reading - mean) / std",
            "    # place: [npu, gpu, cpu]",
            "",
        ]
    return "\n".join(
        [*lines, "# decision: {max_error: 0.02}  # by default it acts at 90% confidence", ""]
    )


def _input_lines(name: str, inputs: list[dict[str, Any]]) -> list[str]:
    forms = [f"{tensor['dtype']} {show_shape(tensor['shape'])}" for tensor in inputs]
    if len(inputs) == 1:
        return [f"    reads: {_quoted(name)}  # {forms[0]}; signals may share a reading"]
    pairs = [
        f"      {_quoted(t['name'])}: {_quoted(name + '_' + str(i))}  # {form}"
        for i, (t, form) in enumerate(zip(inputs, forms, strict=True))
    ]
    return ["    reads:  # move an input that is no reading to `constants:` or `state:`", *pairs]


def _trial(path: Path, output: dict[str, Any]) -> tuple[int, bool]:
    """Return the output's width and whether it looks like a softmax, by running it if it can."""
    try:
        model = open_model(
            path.name,
            SignalSpec("scores", str(path), output=output["name"]),
            lambda _: ModelSource(path),
        )
    except ModelError:
        return math.prod(size or 1 for size in output["shape"] or ()), False
    x = np.array([model.run(model.prepare(model.synthetic_readings(seed))) for seed in range(3)])
    # Quantising turns most of a wide softmax into zeros, so its sum can be well short of 1.
    least, most = (0.01, 1.3) if output["quantisation"] else (0.98, 1.02)
    sums = x.sum(axis=1)
    return model.width, bool(
        x.min() >= 0 and model.width > 1 and least < sums.min() <= sums.max() < most
    )


def _quoted(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[\w./]+", text) and text != "null"
        else json.dumps(text, ensure_ascii=False)
    )
