"""The ONNX Runtime back end."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact.source import ModelSource
from edgefuse.config.spec import Place
from edgefuse.errors import ModelError
from edgefuse.models import onnx_providers
from edgefuse.models.engine import Engine, LoadOptions, Tensor, brief
from edgefuse.models.quiet import STDOUT, captured_lines

_LOG_LINE = rb"\[[VIWEF]:onnxruntime|^(Warning|Error): "  # the second kind is WebGPU's
_QNN_LINE = rb"LIBNATIVE|^(Starting|Completed) stage|^\[#* *\] +\d+%|DDR bandwidth|^\w+_bytes=\d"
_FATAL = 4
_DTYPES = {"float": "float32", "double": "float64"}


@functools.cache
def library() -> Any:
    """Import ONNX Runtime with its telemetry off, which only works before the first import."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        with captured_lines(_LOG_LINE):
            import onnxruntime
    except ImportError as error:
        raise ModelError(
            f"ONNX models need ONNX Runtime ({brief(error)}). Run: pip install onnxruntime "
            "(on a Jetson, install NVIDIA's onnxruntime-gpu instead)."
        ) from error
    # Older versions ignore `enable_fallback`, and some cannot take external weights.
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 23):
        raise ModelError(
            f"ONNX Runtime {onnxruntime.__version__} is too old. Install 1.23 or later "
            "(on a Jetson, NVIDIA's onnxruntime-gpu for your JetPack)."
        )
    return onnxruntime


class OnnxEngine(Engine):
    """An ONNX Runtime session; see `Engine`."""

    takes_batches = True

    def __init__(
        self, source: ModelSource, place: Place, threads: int, options: LoadOptions
    ) -> None:
        ort = library()
        data = source.read()
        contents = source.scan_onnx(data)
        if "EPContext" in contents.op_types and not options.trusted:
            raise ModelError(
                f"{source.path} holds a compiled engine, which is native code. "
                "To allow that, give the signal's `place` when loading (--place)."
            )
        self._node_count = contents.op_types.total()
        self.is_quantised = any(
            "Quant" in op or "QLinear" in op or op.endswith(("Integer", "NBits"))
            for op in contents.op_types
        )

        weights = {name: source.read(name) for name in sorted(contents.weight_files)}
        self._weights = weights  # some versions use them without a copy
        needs_fixed_shapes = onnx_providers.needs_fixed_shapes(place)
        fixed = _batch_axes(data, source, weights) if needs_fixed_shapes else ()
        # QNN reports on its compiler to stdout, where `run` writes its decisions.
        quiet = (
            captured_lines(_QNN_LINE, STDOUT) if place.use == "qnn" else contextlib.nullcontext()
        )
        with captured_lines(_LOG_LINE) as log, quiet, _settings(source, weights) as settings:
            settings.intra_op_num_threads = threads
            settings.inter_op_num_threads = 1
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
            settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            for axis in fixed:
                settings.add_free_dimension_override_by_name(axis, 1)
            self.provider, providers = onnx_providers.configure(
                ort, settings, place, threads, options, [data, *weights.values()]
            )
            self._profile_dir = _start_profile(ort, settings) if place.use != "cpu" else None
            try:
                session = ort.InferenceSession(
                    data, settings, providers, enable_fallback=False, read_config_from_model=False
                )
            except Exception as error:  # its own errors share no other base class
                raise ModelError(f"cannot load {source.path}: {brief(error)}") from error
        if self.provider not in session.get_providers():
            why = brief(" ".join(line.rpartition("] ")[2] for line in log) or "no reason given")
            raise ModelError(f"{self.provider} did not start: {why}")
        session.disable_fallback()
        session._model_bytes = None  # a second copy of the weights, kept only for falling back
        self._session = session
        self._run_options = _run_options()
        self.inputs = [_tensor(value) for value in session.get_inputs()]
        self.outputs = [_tensor(value) for value in session.get_outputs()]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        feed = dict(zip(self._input_names, arrays, strict=True))
        return self._session.run(self._output_names, feed, self._run_options)

    def count_nodes(self) -> dict[str, int]:
        nodes: Counter[str] = Counter()
        if self._profile_dir is not None:
            with self._profile_dir, open(self._session.end_profiling(), "rb") as file:
                events = json.load(file)
            ran = {e["name"]: e["args"].get("provider") for e in events if e.get("cat") == "Node"}
            nodes.update(filter(None, ran.values()))
            if any(name.startswith(self.provider) for name in ran):  # it compiled its share
                nodes[self.provider] += max(self._node_count - nodes.total(), 0)
        elif hasattr(self._session, "get_provider_graph_assignment_info"):
            for part in self._session.get_provider_graph_assignment_info():
                nodes[part.ep_name] += len(part.get_nodes())
        return dict(nodes) or {"CPUExecutionProvider": self._node_count}

    def cancel(self) -> None:
        # The flag is checked between nodes, so a graph compiled into one node runs to its end.
        # It stays set, so later runs get options of their own.
        running = self._run_options
        self._run_options = _run_options()
        running.terminate = True

    def close(self) -> None:
        self.cancel()
        self._session = None  # a run in progress holds its own reference


@contextlib.contextmanager
def _settings(source: ModelSource, weights: dict[str, bytes]) -> Iterator[Any]:
    """Yield session options with any external weights: in memory, or for 1.23 as a folder."""
    settings = library().SessionOptions()
    settings.log_severity_level = _FATAL  # errors reach us as exceptions
    folder_key = "session.model_external_initializers_file_folder_path"
    with contextlib.ExitStack() as stack:
        if weights and hasattr(settings, "add_external_initializers_from_files_in_memory"):
            buffers = [np.frombuffer(blob, np.uint8) for blob in weights.values()]
            settings.add_external_initializers_from_files_in_memory(
                list(weights), buffers, [len(buffer) for buffer in buffers]
            )
        elif weights and source.embedded is None:
            settings.add_session_config_entry(folder_key, str(source.path.absolute().parent))
        elif weights:
            import tempfile

            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="edgefuse-")))
            for name, blob in weights.items():  # `scan_onnx` has kept each name inside its folder
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(blob)
            settings.add_session_config_entry(folder_key, str(folder))
        yield settings


def _batch_axes(data: bytes, source: ModelSource, weights: dict[str, bytes]) -> set[str]:
    """Name the open first axes of a model's inputs, unless its outputs show them to be time."""
    ort = library()
    # The real session says what is wrong.
    with contextlib.suppress(Exception), _settings(source, weights) as settings:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.intra_op_num_threads = 1
        plain = ort.InferenceSession(data, settings, ["CPUExecutionProvider"])
        if any(not out.shape or not isinstance(out.shape[0], int) for out in plain.get_outputs()):
            firsts = [value.shape[0] for value in plain.get_inputs() if value.shape[1:]]
            return {first for first in firsts if isinstance(first, str)}
    return set()


def _run_options() -> Any:
    options = library().RunOptions()
    options.log_severity_level = _FATAL
    return options


def _start_profile(ort: Any, settings: Any) -> Any:
    """Older versions tell where nodes ran only in a profile, which must go through a file."""
    if hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        return None
    import tempfile

    folder = tempfile.TemporaryDirectory(prefix="edgefuse-")
    settings.enable_profiling = True
    settings.profile_file_prefix = os.path.join(folder.name, "nodes")
    return folder


def _tensor(value: Any) -> Tensor:
    if value.type.startswith("seq(map("):
        return Tensor(value.name, None, "map")
    element = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape)
    return Tensor(value.name, shape, _DTYPES.get(element, element))
