"""On-device fusion of ONNX and TFLite models into one calibrated decision."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from edgefuse.api import (
    compare,
    enroll,
    evaluate,
    export,
    feedback,
    fit,
    load,
    monitor,
    profile,
    recalibrate,
    tune,
)
from edgefuse.errors import (
    ArtifactError,
    ConfigError,
    DataError,
    EdgefuseError,
    FitWarning,
    LogError,
    ModelError,
    ReadingError,
)
from edgefuse.version import __version__

if TYPE_CHECKING:
    from edgefuse import metrics
    from edgefuse.artifact import Artifact
    from edgefuse.media import Sound
    from edgefuse.runtime import Batch, Decision, Runtime

__all__ = [
    "Artifact",
    "ArtifactError",
    "Batch",
    "ConfigError",
    "DataError",
    "Decision",
    "EdgefuseError",
    "FitWarning",
    "LogError",
    "ModelError",
    "ReadingError",
    "Runtime",
    "Sound",
    "__version__",
    "compare",
    "enroll",
    "evaluate",
    "export",
    "feedback",
    "fit",
    "load",
    "metrics",
    "monitor",
    "profile",
    "recalibrate",
    "tune",
]
_HOMES = {"Artifact": "artifact", "Sound": "media"}
_HOMES |= dict.fromkeys(("Batch", "Decision", "Runtime"), "runtime")


def __getattr__(name: str) -> Any:
    """Import the classes on first use, so that `import edgefuse` costs almost nothing."""
    from importlib import import_module

    if name == "metrics":
        return import_module("edgefuse.metrics")
    if name in _HOMES:
        return getattr(import_module(f"edgefuse.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'edgefuse' has no attribute {name!r}")
