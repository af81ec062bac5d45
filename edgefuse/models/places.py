"""The back ends that a config or artifact may name, and the options that it may give them.

An artifact is not trusted, so both are allow-lists. No option here names a file or a library.
"""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field, replace

from edgefuse.config.spec import Config, Place
from edgefuse.config.values import shown
from edgefuse.errors import ConfigError, choices

_NUMBER = r"\d{1,20}"
_WORD = r"\w{1,40}"
_FLAG = "true|false|1|0"
_SHAPES = r"[\w.:, ]{1,2000}"


@dataclass(frozen=True)
class Target:
    """A provider or delegate."""

    formats: tuple[str, ...]
    provider: str  # as the library spells it
    options: dict[str, str] = field(default_factory=dict)  # name: pattern of its values
    fix: str = ""  # what to do when it does not work
    package: str = ""  # the Python package that holds its plugin
    library: str = ""  # a delegate's file name, looked for on the system's library path
    flags: tuple[str, str] = ("0", "1")  # how it spells false and true
    needs_build: bool = False  # it takes only models that were compiled for it


_ONNX = ("onnx",)
_TFLITE = ("tflite",)
_NVIDIA = "Install onnxruntime-gpu (on a Jetson, NVIDIA's build) and the {} that it was built for."
_EDGETPU = {"darwin": "libedgetpu.1.dylib", "win32": "edgetpu.dll"}
_VULKAN = "a Vulkan, Metal or Direct3D 12 driver for the GPU"

TARGETS = {
    "cpu": Target(_ONNX + _TFLITE, "CPUExecutionProvider"),
    "xnnpack": Target(
        _ONNX + _TFLITE,
        "XnnpackExecutionProvider",
        fix="ONNX Runtime has XNNPACK only in its mobile builds; use `cpu`.",
    ),
    "cuda": Target(
        _ONNX,
        "CUDAExecutionProvider",
        {
            "device_id": _NUMBER,
            "gpu_mem_limit": _NUMBER,
            "arena_extend_strategy": "kNextPowerOfTwo|kSameAsRequested",
            "cudnn_conv_algo_search": "EXHAUSTIVE|HEURISTIC|DEFAULT",
            "cudnn_conv_use_max_workspace": _FLAG,
            "use_tf32": _FLAG,
        },
        _NVIDIA.format("CUDA and cuDNN"),
    ),
    "tensorrt": Target(
        _ONNX,
        "TensorrtExecutionProvider",
        {
            "device_id": _NUMBER,
            "trt_fp16_enable": _FLAG,
            "trt_int8_enable": _FLAG,
            "trt_dla_enable": _FLAG,
            "trt_dla_core": _NUMBER,
            "trt_max_workspace_size": _NUMBER,
            "trt_builder_optimization_level": _NUMBER,
            "trt_profile_min_shapes": _SHAPES,
            "trt_profile_opt_shapes": _SHAPES,
            "trt_profile_max_shapes": _SHAPES,
        },
        _NVIDIA.format("CUDA, cuDNN and TensorRT"),
        flags=("False", "True"),
    ),
    "qnn": Target(
        _ONNX,
        "QNNExecutionProvider",
        {
            "backend_type": "htp|gpu",  # the other types write files
            "htp_performance_mode": _WORD,
            "enable_htp_fp16_precision": _FLAG,
            "offload_graph_io_quantization": _FLAG,
            "htp_arch": _NUMBER,
            "soc_model": _NUMBER,
        },
        "On a Qualcomm board, run: pip install onnxruntime-qnn",
        package="onnxruntime_qnn",
    ),
    "openvino": Target(
        _ONNX,
        "OpenVINOExecutionProvider",
        {
            "device_type": r"CPU|GPU|GPU\.\d|NPU",  # any other name is looked up as a library
            "precision": "FP32|FP16|ACCURACY",
            "num_of_threads": _NUMBER,
            "num_streams": _NUMBER,
        },
        "On Intel hardware, install onnxruntime-openvino in place of onnxruntime.",
    ),
    "coreml": Target(
        _ONNX,
        "CoreMLExecutionProvider",
        {
            "MLComputeUnits": "CPUOnly|CPUAndGPU|CPUAndNeuralEngine|ALL",
            "ModelFormat": "MLProgram|NeuralNetwork",
            "RequireStaticInputShapes": _FLAG,
        },
        "Core ML needs macOS or iOS.",
    ),
    "webgpu": Target(
        _ONNX,
        "WebGpuExecutionProvider",
        {"preferredLayout": "NCHW|NHWC", "powerPreference": "high-performance|low-power"},
        f"Install onnxruntime-ep-webgpu and {_VULKAN}.",
        package="onnxruntime_ep_webgpu",
    ),
    "plugin": Target(_ONNX, "plugin", fix="Give its library when loading."),
    "litert-gpu": Target(
        _TFLITE, "LiteRT GPU", {"fp16": _FLAG}, f"Install ai-edge-litert and {_VULKAN}."
    ),
    "litert-npu": Target(
        _TFLITE, "LiteRT NPU", fix="Install ai-edge-litert and the NPU vendor's LiteRT SDK."
    ),
    "edgetpu": Target(
        _TFLITE,
        "Edge TPU",
        {"device": r"(usb|pci)?(:\d{1,2})?"},
        "Plug it in, and install a libedgetpu built for this TFLite runtime. Google's last "
        "release crashes with runtimes from 2.12; github.com/feranick/libedgetpu has newer ones.",
        library=_EDGETPU.get(sys.platform, "libedgetpu.so.1"),
        needs_build=True,
    ),
    "vx": Target(
        _TFLITE,
        "VX",
        {"device_id": _NUMBER},
        "The VX delegate comes with the board's system image (i.MX 8M Plus and others).",
        library="libvx_delegate.so",
    ),
    "ethosu": Target(
        _TFLITE,
        "Ethos-U",
        fix="The delegate comes with the board's system image; its entry needs a `model` "
        "made by Vela.",
        library="libethosu_delegate.so",
        needs_build=True,
    ),
    "hailo": Target(
        ("hef",),
        "Hailo",
        fix="On Pi OS, run: sudo apt install hailo-all (hailo-h10-all for a Hailo-10H), and make "
        "the environment with --system-site-packages.",
        needs_build=True,
    ),
    "delegate": Target(_TFLITE, "external delegate", fix="Give its library when loading."),
}

# What `gpu` and `npu` try, in order. TensorRT must be asked for: it can compile for minutes.
GROUPS = {
    "gpu": (
        Place("cuda"),
        Place("coreml", {"MLComputeUnits": "CPUAndGPU", "ModelFormat": "MLProgram"}),
        Place("openvino", {"device_type": "GPU"}),
        Place("webgpu"),
        Place("webgpu", {"preferredLayout": "NCHW"}),  # its default gets some convolutions wrong
        Place("litert-gpu"),
    ),
    "npu": (
        Place("qnn"),
        Place("coreml", {"MLComputeUnits": "CPUAndNeuralEngine", "ModelFormat": "MLProgram"}),
        Place("openvino", {"device_type": "NPU"}),
        Place("hailo"),
        Place("edgetpu"),
        Place("vx"),
        Place("ethosu"),
        Place("litert-npu"),
    ),
}


def place_name(use: str) -> str:
    """Return our name for a back end, which may be written as ONNX Runtime spells it."""
    return use.lower().removesuffix("executionprovider")


def device_of(place: Place) -> str:
    """Return the kind of device that a provider or delegate uses. Unknown ones count as NPUs."""
    options = " ".join(place.options.values()).lower()
    is_openvino_cpu = place.use == "openvino" and "gpu" not in options and "npu" not in options
    if place.use in ("cpu", "xnnpack") or is_openvino_cpu or "cpuonly" in options:
        return "cpu"
    is_gpu = place.use in ("cuda", "tensorrt", "webgpu", "litert-gpu") or "gpu" in options
    return "gpu" if is_gpu else "npu"


def check_places(config: Config) -> None:
    """Refuse a config that names an unknown back end, or an option that it may not set."""
    for name, signal in config.model_specs.items():
        for place in signal.place:
            try:
                check_place(place, trusted=False)
            except ConfigError as error:
                raise ConfigError(f"signals.{name}.place: {error}") from None


def check_place(place: Place, trusted: bool) -> None:
    """Refuse an unknown back end, and any option or value that an artifact may not carry."""
    name = place_name(place.use)
    if name not in TARGETS and name not in GROUPS:
        raise ConfigError(
            f"unknown back end {shown(place.use)}. {choices(place.use, [*GROUPS, *TARGETS])}"
        )
    if place.options and (name in GROUPS or name == "cpu"):
        raise ConfigError(
            f"back end {name!r} takes no options. Name an exact provider or delegate."
        )
    if trusted:
        return
    for key, value in place.options.items():
        allowed = TARGETS[name].options
        if key not in allowed:
            raise ConfigError(
                f"back end {name!r} has no option {shown(key)} that a config or artifact may set. "
                f"{choices(key, allowed)} Libraries, the cache folder and other options are "
                "given when loading."
            )
        pattern = allowed[key]
        text = str(value)
        if not re.fullmatch(pattern, text.lower() if pattern == _FLAG else text):
            wanted = "a whole number" if pattern == _NUMBER else pattern.replace("|", " or ")
            raise ConfigError(f"back end {name!r}: {key} is {shown(text)}; expected {wanted}.")


def candidates(place: Place, model_format: str) -> list[Place]:
    """Return the providers or delegates that an entry stands for, with options as they want."""
    name = place_name(place.use)
    if name in GROUPS:
        suited = [exact for exact in GROUPS[name] if model_format in TARGETS[exact.use].formats]
        return [replace(exact, model=place.model) for exact in suited or GROUPS[name][:1]]
    target = TARGETS[name]
    options = {key: str(value) for key, value in place.options.items()}
    for key, value in options.items():
        if target.options.get(key) == _FLAG:
            options[key] = target.flags[value.lower() in ("true", "1")]
    return [Place(name, options, place.model)]
