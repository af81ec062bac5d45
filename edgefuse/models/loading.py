"""Opens a signal's model on the first of its back ends that works."""

from __future__ import annotations

import logging
from collections.abc import Callable

from edgefuse.artifact.reference import Reference
from edgefuse.artifact.source import ModelSource, model_format
from edgefuse.config.checks import check_model_keys
from edgefuse.config.spec import Place, SignalSpec
from edgefuse.errors import ModelError
from edgefuse.models import litert, onnx_runtime
from edgefuse.models.agreement import check_reference
from edgefuse.models.engine import Engine, LoadOptions
from edgefuse.models.hailo import HailoEngine
from edgefuse.models.model import Model
from edgefuse.models.places import TARGETS, candidates, check_place, device_of, place_name

_LEAST_SHARE = 1 / 3  # of a model's nodes; with fewer, the CPU does the work
_HEF_HINT = (
    "Write `place: [{use: hailo, model: FILE.hef}]`, and keep the model that it was compiled "
    "from as the signal's `model`."
)
_logger = logging.getLogger("edgefuse")


def open_model(
    name: str,
    spec: SignalSpec,
    find: Callable[[str], ModelSource],
    *,
    options: LoadOptions | None = None,
    reference: Reference | None = None,
) -> Model:
    """Try `spec.place` in order. `find` turns the name of a model file into its source.

    A back end works if the model loads and runs there, the device takes a fair share of its nodes,
    and the outputs agree with `reference`. Each one that is skipped is logged.
    """
    options = options or LoadOptions()
    assert spec.model is not None
    check_model_keys(spec, f"signals.{name}")  # the loader may have changed them
    for place in spec.place:
        check_place(place, options.trusted)

    rejected: dict[str, str] = {}
    for number, place in enumerate(spec.place, 1):
        label = place_name(place.use)
        source = find(place.model or spec.model)
        reasons = []
        for exact in candidates(place, model_format(source.path)):
            try:
                model = open_in(exact, name, spec, source, options, reference)
            except ModelError as error:
                reasons.append(str(error) if exact.use == label else f"{exact.use}: {error}")
            else:
                model.placement.place, model.placement.rejected = label, rejected
                model.placement.device = device_of(exact)
                for skipped, reason in rejected.items():
                    _logger.warning("%r runs on %s, not on %s: %s", name, label, skipped, reason)
                return model
        entry = f"{label} #{number}" if label in rejected else label
        rejected[entry] = "; ".join(dict.fromkeys(reasons))

    if list(rejected) == ["cpu"]:
        raise ModelError(f"signal {name!r}: {rejected['cpu']}")
    listed = "".join(f"\n  {label}: {reason}" for label, reason in rejected.items())
    hint = "" if "cpu" in rejected else "Add `cpu` to `place` to fall back on it. "
    raise ModelError(
        f"signal {name!r} works on none of the back ends in its `place`:{listed}\n"
        f"{hint}`edgefuse doctor` shows what works here, and how to fix the rest."
    )


def open_in(
    place: Place,
    name: str,
    spec: SignalSpec,
    source: ModelSource,
    options: LoadOptions,
    reference: Reference | None = None,
) -> Model:
    """Open the model on one provider or delegate, or raise `ModelError` with the reason."""
    engine = start_engine(source, place, spec.threads, options)
    try:
        model = Model(name, engine.adapt(spec), engine, place.use)
        if place.use != "cpu":
            _check_share(model.placement.nodes, engine.provider, place)
        if reference is not None:
            check_reference(model, reference, as_fitted=place == Place("cpu"))
    except BaseException:
        engine.close()
        raise
    return model


def _check_share(nodes: dict[str, int], provider: str, place: Place) -> None:
    taken = nodes.get(provider, 0)
    total = sum(nodes.values())
    if not taken:
        raise ModelError(f"{provider} took none of the model's nodes")
    # In a compiled file one node stands for all that the device runs.
    off_cpu = sum(count for name, count in nodes.items() if "CPU" not in name)
    if off_cpu < _LEAST_SHARE * total and not TARGETS[place.use].needs_build:
        raise ModelError(
            f"{provider} took only {taken} of the model's {total} nodes. Export the model with "
            "fixed shapes, and with operators that it supports"
        )


def start_engine(source: ModelSource, place: Place, threads: int, options: LoadOptions) -> Engine:
    kind = model_format(source.path)
    if kind not in TARGETS[place.use].formats:
        hint = f". {_HEF_HINT}" if kind == "hef" or place.use == "hailo" else ""
        raise ModelError(f"it cannot run {source.path.suffix} models{hint}")
    if kind == "onnx":
        return onnx_runtime.OnnxEngine(source, place, threads, options)
    if kind == "hef":
        return HailoEngine(source)
    if place.use.startswith("litert-"):
        from edgefuse.models.litert_compiled import CompiledEngine

        return CompiledEngine(source, place)
    return litert.LiteEngine(source, place, threads, options)


def import_library(model: str) -> None:
    """Import the inference library that a model needs, without opening the model."""
    (onnx_runtime if model_format(model) == "onnx" else litert).library()
