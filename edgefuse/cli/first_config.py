"""Writes a config that works for the user's own models, from what they say and do."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from edgefuse.artifact.source import ModelSource
from edgefuse.config.label_files import KNOWN_LABELS, UNUSED
from edgefuse.config.loading import read_label_file
from edgefuse.config.matching import folded
from edgefuse.config.spec import ROW_COLUMNS, InputSpec, SignalSpec
from edgefuse.errors import ConfigError, ModelError
from edgefuse.models.describe import probe_detector, read_interface, start_on_cpu
from edgefuse.models.engine import Tensor, show_shape
from edgefuse.models.families import count_labels
from edgefuse.models.hugging_face import metadata_of
from edgefuse.models.loading import open_model
from edgefuse.models.model_inputs import may_be_sound
from edgefuse.models.pretrained import bake_model, looks_like

_CLASS_FILE = "classes.txt"
_MOST_LISTED = 24
_SHARED_READINGS = {"picture": "frame", "sound": "audio"}
_KINDS = {
    "softmax": "probabilities  # check this: it looks like a softmax",
    "sigmoid": "scores  # check this: it looks like a sigmoid for each class",
    "one sigmoid": "probabilities  # check this: it looks like a sigmoid, for the second class",
    "logits": "logits  # check this: or probabilities, scores, or embedding with a `gallery:`",
    "detector": "detections",
    "birdnet": "logits  # BirdNET gives one for each species",
    "location": "probabilities  # of meeting each species at a location, in a week from 1 to 48",
}
# BirdNET 2.4's two models say nothing of themselves but their numbers of inputs and of species.
_BIRDNET: dict[tuple[int | None, ...], str] = {(144_000, 6522): "birdnet", (3, 6522): "location"}


@dataclass
class _Guess:
    """What one model seems to be. `keys` are the lines that it needs besides the usual ones."""

    ending: str  # a key of `_KINDS`
    labels: tuple[str, ...]
    is_named: bool  # whether the labels are real names, and not numbers
    input: InputSpec
    tensors: list[Tensor]  # its inputs
    keys: list[str]


def config_files(folder: Path, models: Sequence[Path], config_name: str) -> dict[str, str]:
    """Return the text of the config, and of its class names if they are many, by file name."""
    guesses = [_guess(model, folder) for model in models]
    for guess in guesses:  # a model with no names is taken to share those of one of its width
        twins = [g for g in guesses if g.is_named and len(g.labels) == len(guess.labels)]
        if twins and not guess.is_named:
            guess.labels = twins[0].labels
    spellings: dict[str, str] = {}
    for guess in guesses:
        for label in guess.labels:
            spellings.setdefault(folded(label), label)
    classes = [label for name, label in spellings.items() if name not in ("", UNUSED)]
    has_several = any(
        g.is_named and g.ending in ("detector", "sigmoid", "birdnet") for g in guesses
    )

    files = {}
    lines = ["# Paths are relative to this file.", ""]
    if any(guess.is_named for guess in guesses):
        lines += [
            "# The models' own labels. Keep those that you need, or name classes of your own",
            "# and give each signal a `map`, such as {pet: [cat, dog]}.",
        ]
    else:
        lines += ["# Name the classes in the order of the models' outputs, or give a text file."]
    if len(classes) > _MOST_LISTED:
        files[_CLASS_FILE] = "".join(" ".join(name.split()) + "\n" for name in classes)
        lines += [f"classes: {_CLASS_FILE}"]
    else:
        lines += [f"classes: {_listed([*classes, 'nothing'] if len(classes) == 1 else classes)}"]
    if has_several and len(classes) > 1:
        lines += ["multi_label: true  # any number of them may be true at once"]
    lines += ["", "signals:"]

    taken = {*ROW_COLUMNS, "id"}
    media = [guess.input.media for guess in guesses]
    for model, guess in zip(models, guesses, strict=True):
        name = re.sub(r"\W+", "_", model.stem)
        while name in taken:
            name += "_2"
        taken.add(name)
        medium = guess.input.media
        reading = _SHARED_READINGS[medium] if medium and media.count(medium) > 1 else name
        keys = [f"model: {_relative(model, folder)}", f"kind: {_KINDS[guess.ending]}"]
        if guess.ending == "location":
            keys += ["reads: [latitude, longitude, week]", "context: true", *guess.keys]
        else:
            keys += _reads("audio" if guess.ending == "birdnet" else reading, guess) + guess.keys
        if not guess.is_named and list(guess.labels) != classes:
            own = "classes" if len(set(guess.labels)) == len(guess.labels) else "labels"
            keys += [f"{own}: {_listed(guess.labels)}  # those of its columns"]
        rate_hz = guess.input.sample_rate_hz
        if guess.ending == "birdnet":
            keys += [f"input: {{sample_rate_hz: {rate_hz}}}"]
        elif not (rate_hz or medium) and may_be_sound(guess.tensors[0].shape or ()):
            keys += ["input: {sample_rate_hz: null}  # check this: sound files need its rate"]
        elif not guess.input.pixel_std and medium != "sound":
            keys += ["# input: {mean: 0, std: 255}  # the model gets (reading - mean) / std"]
        lines += [
            f"  {_quoted(name)}:",
            *(f"    {key}" for key in keys),
            "    # place: [npu, gpu, cpu]  # the back ends to try, in order",
            "",
        ]
    lines += ["# decision: {max_error: 0.02}  # by default it acts at 90% confidence", ""]
    return {config_name: "\n".join(lines), **files}


def _guess(path: Path, folder: Path) -> _Guess:
    source = ModelSource(path)
    engine = read_interface(path)
    for tensor in engine.inputs:
        if not tensor.is_numeric:
            raise ModelError(f"{path}: input {tensor.name!r} takes text, which is unsupported.")
    with suppress(ModelError):
        if guess := _as_detector(source):
            return guess
    output = min(engine.outputs, key=lambda tensor: tensor.is_label)
    keys = [f"output: {_quoted(output.name)}"] if len(engine.outputs) > 1 else []
    reads = {tensor.name: tensor.name for tensor in engine.inputs}
    known = _BIRDNET.get((*engine.inputs[0].single_shape[-1:], *output.single_shape[-1:]))
    given = InputSpec(sample_rate_hz=48_000 if known == "birdnet" else None)
    spec = SignalSpec("logits", str(path), reads, given, output=output.name)
    try:
        # Given as many classes as the last axis has, a table of frames is seen to be one.
        last = _numbered(math.prod(output.single_shape[-1:]))
        spec, labels = bake_model(path.name, spec, source, last, {})
        with closing(open_model(path.name, spec, lambda _: source)) as model:
            width = model.width
            ending = known or looks_like(model)
    except ModelError:  # it may need a device that is not here
        width = math.prod(output.single_shape)
        ending = "logits"
        labels = ()
    if width == 1:
        ending = ending.replace("sigmoid", "one sigmoid")
        labels = ()
        width = 2
    elif not labels and len(files := _label_files(path.parent, width)) == 1:
        file, labels = files.popitem()
        keys += [f"labels: {_relative(file, folder)}  # check this: it is beside the model"]
    if ending == "sigmoid" and not labels:
        keys += ["sigmoid: true"]
    return _Guess(ending, labels or _numbered(width), bool(labels), spec.input, engine.inputs, keys)


def _label_files(folder: Path, width: int) -> dict[Path, tuple[str, ...]]:
    """Return the label files that have a name for each of a model's columns."""
    found = {}
    for file in folder.glob("*[Ll]abel*.txt"):
        with suppress(ConfigError):
            if len(names := read_label_file(file, "labels")) == width:
                found[file] = names
    return found


def _relative(file: Path, folder: Path) -> str:
    # The file itself may be a link to one with no suffix, as in Hugging Face's cache.
    path = os.path.relpath(file.parent.resolve() / file.name, folder.resolve())
    return _quoted(Path(path).as_posix())


def _as_detector(source: ModelSource) -> _Guess | None:
    with closing(start_on_cpu(source)) as engine:
        metadata = metadata_of(source, engine)
        labels = metadata.first_labels
        found = probe_detector(engine, metadata, InputSpec(), len(labels) or None)
    if not found.formats:
        return None
    layout = found.formats[0]
    keys = []
    if not found.is_certain:
        others = " or ".join(found.formats[1:]) or "another family with its layout"
        keys += [f"# format: {layout}  # say which: it may be {others}, so `fit` needs this key"]
    count = count_labels(layout, found.shapes)
    if not labels and (layout, count) != ("ultraface", 1):
        usual = {len(names): key for key, names in KNOWN_LABELS.items()}
        key = usual.get(count or (90 if layout == "ssd" else 80))
        labels = KNOWN_LABELS[key] if key else _numbered(count or 1)
        keys += [f"labels: {key or _listed(labels)}  # check this: the model does not name them"]
    spec = SignalSpec("detections", str(source.path), labels=labels or None, format=layout)
    spec, labels = bake_model(source.path.name, spec, source, (), {})
    return _Guess("detector", labels, True, spec.input, engine.inputs[:1], keys)


def _reads(reading: str, guess: _Guess) -> list[str]:
    forms = {tensor.name: f"{tensor.dtype} {show_shape(tensor.shape)}" for tensor in guess.tensors}
    if len(forms) == 1:
        form = f"a {guess.input.media} of any size" if guess.input.media else forms.popitem()[1]
        return [f"reads: {_quoted(reading)}  # {form}; signals may share a reading"]
    pairs = [
        f"  {_quoted(name)}: {_quoted(f'{reading}_{i}')}  # {forms[name]}"
        for i, name in enumerate(forms)
    ]
    return ["reads:  # move an input that is no reading to `constants:` or `state:`", *pairs]


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"class_{k}" for k in range(count))


def _listed(names: Sequence[str]) -> str:
    return f"[{', '.join(map(_quoted, names))}]"


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./]+", text) and text != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
