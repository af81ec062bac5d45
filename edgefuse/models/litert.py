"""The TFLite back end: the `Interpreter` of LiteRT or tflite-runtime, and external delegates."""

from __future__ import annotations

import ctypes
import functools
import importlib
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

import numpy as np

from edgefuse.artifact.model_formats import tflite_operators
from edgefuse.artifact.source import LIBRARIES, ModelSource
from edgefuse.config.spec import Place
from edgefuse.errors import ModelError
from edgefuse.models.child import Child, Crash
from edgefuse.models.engine import Engine, LoadOptions, Tensor, brief
from edgefuse.models.places import TARGETS
from edgefuse.models.quiet import captured_lines

CPU = "TFLite CPU"
_LOG_LINE = rb"^(INFO|VERBOSE|WARNING|ERROR): .*(TensorFlow Lite|[Dd]elegate|XNNPACK|Node number)"
_VAR_HANDLE = 142
_TRIAL_S = 60
# Those that worked in a child. None is tried twice: the device takes one process at a time.
_tried_delegates: set[str] = set()
_COMPILED_FOR = {"edgetpu-custom-op": "edgetpu", "ethos-u": "ethosu"}


@functools.cache
def library() -> Any:
    """Import the `interpreter` module of LiteRT, or else of tflite-runtime."""
    package = next((name for name in LIBRARIES["tflite"] if find_spec(name)), "ai_edge_litert")
    if package == "tflite_runtime" and not np.__version__.startswith("1."):
        raise ModelError('tflite-runtime cannot use numpy 2. Run: pip install "numpy<2"')
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about Python 3.10
            return importlib.import_module(package + ".interpreter")
    except (ImportError, OSError) as error:
        raise ModelError(
            f"TFLite models need LiteRT ({brief(error)}). Run: pip install ai-edge-litert "
            "(on 32-bit Arm, tflite-runtime)."
        ) from error


class TfliteFile(Engine):
    """A TFLite model's bytes and interface. Reading these runs none of its operators."""

    def __init__(self, source: ModelSource) -> None:
        self.path = source.path
        self.data = source.read()
        try:
            self.operators = tflite_operators(self.data)
        except ValueError as error:
            raise source.damaged(error) from error
        self.custom_ops = sorted(name for name in self.operators if isinstance(name, str))
        try:
            plain = library().Interpreter(model_content=self.data)
            # Tensor names and order are the converter's; the signature has the author's.
            signature: dict[str, Any] = next(iter(plain._get_full_signature_list().values()), {})
            self.inputs, self._input_index = _tensors(
                plain.get_input_details(), signature.get("inputs", {})
            )
            self.outputs, self._output_index = _tensors(
                plain.get_output_details(), signature.get("outputs", {})
            )
            dtypes = {detail["dtype"] for detail in plain.get_tensor_details()}
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"cannot load {self.path}: {brief(error)}") from error
        self.is_quantised = bool(dtypes & {np.int8, np.uint8})
        self.node_count = len(plain._get_ops_details())
        self._lock = threading.Lock()

    def refuse_tensorflow_ops(self) -> None:
        """With TensorFlow in the process these would run, and some of them write files."""
        for name in self.custom_ops:
            if name.startswith("Flex"):
                raise ModelError(
                    f"{self.path} uses the TensorFlow operator {name}. "
                    "Convert it again with built-in operators only."
                )


class LiteEngine(TfliteFile):
    """An interpreter, on the CPU or with an external delegate; see `Engine`."""

    def __init__(
        self, source: ModelSource, place: Place, threads: int, options: LoadOptions
    ) -> None:
        super().__init__(source)
        self.refuse_tensorflow_ops()
        self._threads = threads
        self._is_resizable = any(None in (tensor.shape or ()) for tensor in self.inputs)
        self._delegates = []
        self.provider = "XNNPACK" if place.use == "xnnpack" else CPU
        if place.use not in ("cpu", "xnnpack"):
            path = str(options.libraries.get(place.use) or TARGETS[place.use].library)
            if place.use == "edgetpu":
                _try_in_child(path, place.options, self.data)
            self._delegates = [_delegate(path, place.options)]
            self.provider = TARGETS[place.use].provider
        try:
            with captured_lines(_LOG_LINE):
                self._interpreter = self._start()
        except (ValueError, RuntimeError) as error:
            raise ModelError(self._explain(error, place)) from error

    def _start(self) -> Any:
        kinds = library().OpResolverType
        interpreter = library().Interpreter(
            model_content=self.data,
            num_threads=self._threads,
            experimental_delegates=self._delegates,
            # Beside another delegate, XNNPACK's share could not be told apart from its share.
            experimental_op_resolver_type=(
                kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES if self._delegates else kinds.AUTO
            ),
        )
        interpreter.allocate_tensors()
        self._shapes: list[tuple[int, ...]] = []
        return interpreter

    def _explain(self, error: Exception, place: Place) -> str:
        path = self.path
        for name in self.custom_ops:
            if f"custom op: {name}." in str(error):
                needs = _COMPILED_FOR.get(name)
                if needs and needs != place.use:
                    return (
                        f"{path} is compiled for the {TARGETS[needs].provider} (custom op {name}). "
                        f"Name it in `place: [{{use: {needs}, model: {path.name}}}, cpu]`, "
                        "with the uncompiled model as the signal's `model`."
                    )
                return (
                    f"{path} uses the custom op {name}, which this runtime does not have. "
                    "Convert it again with built-in operators only."
                )
        return f"cannot load {path}: {brief(error)}"

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            if not self._keep_state:
                self._reset()
            interpreter = self._interpreter
            if self._is_resizable and (shapes := [a.shape for a in arrays]) != self._shapes:
                self._shapes = []  # in case the new ones fail
                for name, array in zip(self._input_names, arrays, strict=True):
                    interpreter.resize_tensor_input(
                        self._input_index[name], array.shape, strict=True
                    )
                interpreter.allocate_tensors()
                self._shapes = shapes
            for i, name in enumerate(self._input_names):
                interpreter.set_tensor(self._input_index[name], arrays[i])
            interpreter.invoke()
            return [interpreter.get_tensor(self._output_index[n]) for n in self._output_names]

    def _reset(self) -> None:
        if _VAR_HANDLE in self.operators:  # resource variables outlive `reset_all_variables`
            self._interpreter = self._start()
        else:
            self._interpreter.reset_all_variables()

    def count_nodes(self) -> dict[str, int]:
        # The list keeps every original operator, and gains one entry per delegated partition.
        operators = self._interpreter._get_ops_details()
        original = operators[: self.node_count]
        producer = {tensor: op for op in original for tensor in op["outputs"]}
        taken = set()
        for partition in operators[self.node_count :]:
            todo = list(partition["outputs"])
            edge = set(partition["inputs"])
            while todo:
                op = None if (tensor := todo.pop()) in edge else producer.get(tensor)
                if op and op["index"] not in taken:
                    taken.add(op["index"])
                    todo.extend(op["inputs"])
        if self.provider == CPU and taken:
            self.provider = "XNNPACK"
        return dict(Counter(self.provider if op["index"] in taken else CPU for op in original))

    def reset(self) -> None:
        with self._lock:
            self._reset()

    def close(self) -> None:
        self._interpreter = None  # a run in progress holds its own reference


def _tensors(
    details: list[dict[str, Any]], signature: dict[str, int]
) -> tuple[list[Tensor], dict[str, int]]:
    """Describe inputs or outputs, and give each one's index in the graph by its name."""
    names = {index: name for name, index in signature.items()}
    if set(names) != {detail["index"] for detail in details}:  # it is another subgraph's
        names = {}
    tensors = []
    indexes = {}
    for detail in details:
        dtype = np.dtype(detail["dtype"])
        name = names.get(detail["index"], detail["name"])
        if len(detail["quantization_parameters"]["scales"]) > 1:
            raise ValueError(f"{name!r} is quantised per channel, which only weights may be")
        scale, zero_point = detail["quantization"] if dtype.kind in "iu" else (0.0, 0)
        shape = tuple(None if size < 0 else int(size) for size in detail["shape_signature"])
        tensors.append(Tensor(name, shape, dtype.name, scale, zero_point))
        indexes[name] = detail["index"]
    return tensors, indexes


def _delegate(path: str, options: dict[str, str]) -> Any:
    if not path:
        raise ModelError("no library was given")
    try:
        # Checked first, because `load_delegate` prints a traceback when either step fails.
        ctypes.CDLL(path).tflite_plugin_create_delegate  # noqa: B018
        return library().load_delegate(path, options)
    except OSError as error:
        raise ModelError(f"not installed ({brief(error)})") from error
    except AttributeError as error:
        raise ModelError(f"{path} is not a TFLite delegate") from error
    except ValueError as error:
        raise ModelError(f"the delegate found no device ({brief(error)})") from error


def _try_in_child(path: str, options: dict[str, str], model: bytes) -> None:
    """A libedgetpu built for another runtime crashes the process, so a child runs it first."""
    if path not in _tried_delegates:
        with closing(Child(_TRIAL_S)) as child:
            try:
                child.call(_run_once, path, options, model)
            except Crash:
                fix = TARGETS["edgetpu"].fix
                raise ModelError(f"{path} crashed a trial process, or hung. {fix}") from None
        _tried_delegates.add(path)


def _run_once(path: str, options: dict[str, str], model: bytes) -> None:
    delegates = [_delegate(path, options)]
    interpreter = library().Interpreter(model_content=model, experimental_delegates=delegates)
    interpreter.allocate_tensors()
    interpreter.invoke()
