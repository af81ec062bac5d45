"""Turns an entry of `place` into ONNX Runtime's execution providers, built in or plugged in."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgefuse.config.spec import Place
from edgefuse.errors import ModelError
from edgefuse.models.engine import LoadOptions, brief
from edgefuse.models.places import TARGETS, device_of

_CPU = "CPUExecutionProvider"
_CACHE_OPTION = {
    "tensorrt": "trt_engine_cache_path",
    "openvino": "cache_dir",
    "coreml": "ModelCacheDirectory",
}
_DEVICES = Path("/sys/bus/platform/devices")
_LOCK = threading.Lock()
_plugins: dict[str, set[str]] = {}  # library path: the providers that it added


def configure(
    ort: Any,
    settings: Any,
    place: Place,
    threads: int,
    options: LoadOptions,
    files: Sequence[bytes],
) -> tuple[str, list[Any] | None]:
    """Return the provider's name and the session's `providers`; a plugin goes into `settings`."""
    if place.use == "cpu":
        return _CPU, [_CPU]
    target = TARGETS[place.use]
    chosen = dict(place.options)
    if place.use == "qnn" and "backend_path" not in chosen:
        chosen.setdefault("backend_type", "htp")
    if place.use == "xnnpack":
        chosen.setdefault("intra_op_num_threads", str(threads))

    path = options.libraries.get(place.use)
    if not path and target.package and find_spec(target.package):
        path = importlib.import_module(target.package).get_library_path()
    if not path and target.provider not in ort.get_available_providers():
        raise ModelError("not installed" if place.use != "plugin" else "no library was given")
    if place.use in ("cuda", "tensorrt"):
        _preload_cuda(ort)
    if chosen.get("trt_dla_enable") == "True":
        _check_dla(chosen)
    chosen = {**_cache_options(ort, place, options, files), **chosen}
    if path:
        device = _plugin_device(ort, str(path), None if place.use == "plugin" else target.provider)
        settings.add_provider_for_devices([device], chosen)
        return device.ep_name, None
    providers: list[Any] = [(target.provider, chosen), _CPU]
    if place.use == "tensorrt":  # the nodes that it leaves can still stay on the GPU
        providers.insert(1, ("CUDAExecutionProvider", {"device_id": chosen.get("device_id", "0")}))
    return target.provider, providers


def needs_fixed_shapes(place: Place) -> bool:
    """Whether the provider leaves to the CPU every node that has an open axis."""
    return place.use in ("qnn", "coreml") or device_of(place) == "npu"


@functools.cache
def _preload_cuda(ort: Any) -> None:
    """Load CUDA and cuDNN from pip's packages, which are not on the system's library path."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints, and stdout may carry decisions
        ort.preload_dlls()


def _check_dla(options: dict[str, str]) -> None:
    """In each of these cases TensorRT would run elsewhere, and only its log would say so."""
    if "True" not in (options.get("trt_fp16_enable"), options.get("trt_int8_enable")):
        raise ModelError("a DLA needs `trt_fp16_enable` or `trt_int8_enable`")
    cores = len(list(_DEVICES.glob("*.nvdla*")))
    wanted = int(options.get("trt_dla_core", 0))
    if wanted >= cores:
        raise ModelError(
            f"this board has no DLA core {wanted} (it has {cores}). For the GPU, leave out "
            "`trt_dla_enable`"
        )


def _plugin_device(ort: Any, path: str, provider: str | None) -> Any:
    def offered() -> set[str]:
        return {device.ep_name for device in ort.get_ep_devices()}

    with _LOCK:
        # Registering a library twice crashes the next session, and the app may have done it.
        before = offered()
        if path not in _plugins and provider not in before:
            try:
                ort.register_execution_provider_library(provider or f"plugin{len(_plugins)}", path)
            except Exception as error:
                raise ModelError(f"cannot load {path}: {brief(error)}") from error
            _plugins[path] = offered() - before
    wanted = {provider} if provider else _plugins[path]
    devices = [device for device in ort.get_ep_devices() if device.ep_name in wanted]
    if not devices:
        raise ModelError("the plugin found no device")
    return min(devices, key=lambda device: device.device.type == ort.OrtHardwareDeviceType.CPU)


def _cache_options(
    ort: Any, place: Place, options: LoadOptions, files: Sequence[bytes]
) -> dict[str, str]:
    if options.cache_dir is None or place.use not in _CACHE_OPTION:
        return {}
    import hashlib

    # TensorRT would reuse an engine built from other weights, options or versions.
    digest = hashlib.sha256(repr((ort.__version__, sorted(place.options.items()))).encode())
    for data in files:
        digest.update(data)
    folder = options.cache_dir / f"{place.use}-{digest.hexdigest()[:16]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot make the cache folder {folder}: {error.strerror}") from error
    switches = {"trt_engine_cache_enable": "True"} if place.use == "tensorrt" else {}
    return {_CACHE_OPTION[place.use]: str(folder), **switches}
