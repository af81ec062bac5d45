"""The artifact: what `fit` makes and `load` runs, and its file format."""

from edgefuse.artifact.container import FORMAT_VERSION
from edgefuse.artifact.contents import Artifact, ArtifactSource
from edgefuse.artifact.models import ModelRecord
from edgefuse.artifact.records import Correction, FitReport, SummaryRow

__all__ = [
    "FORMAT_VERSION",
    "Artifact",
    "ArtifactSource",
    "Correction",
    "FitReport",
    "ModelRecord",
    "SummaryRow",
]
