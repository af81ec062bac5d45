"""The calibration and the rule for one site and task, applied to a block of outputs."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import choices
from edgefuse.fusion.arrays import BySignalSet, RowIndex, blocks, may_have_any
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT
from edgefuse.health.conflict import ConflictCheck
from edgefuse.health.ranges import OutputRange, pulled_in
from edgefuse.health.veto import DROPPED, WEIGHTS, Fusion, Veto, weighted
from edgefuse.runtime.readings import RowMetadata, split

_MOST_SCOPES = 256  # that are kept ready
_MOST_WARNINGS = 100


class Scope:
    """A fuser and its policy.

    Its methods take `doubts`: int (rows, signals), the watch's degrees of doubt, or None for none.
    """

    def __init__(
        self,
        policy: Policy,
        general: Fuser,
        ranges: dict[int, OutputRange],
        conflict: ConflictCheck | None,
    ) -> None:
        self.policy = policy
        self.fuser = policy.fuser
        self.limits = BySignalSet(policy.limits)
        self.ranges = ranges
        self._general = general
        self._conflict = conflict
        self._no_doubt = np.zeros((1, len(general.maps)), np.int16)

    def fuse(self, outputs: Outputs, doubts: np.ndarray | None) -> tuple[np.ndarray, ...]:
        """Return the log-odds and qualities, as `Fuser.fuse` does, and the degrees of doubt."""
        pulled, degrees = self._doubted(outputs, doubts)
        if degrees is None:
            return *self.fuser.fuse(outputs), self._no_doubt
        return *self.fuser.fuse(weighted(pulled, degrees, WEIGHTS)), degrees

    def judge(
        self, outputs: Outputs, doubts: np.ndarray | None, skipped: np.ndarray | None
    ) -> tuple[np.ndarray, ...]:
        """Return the qualities, the degrees of doubt, and then the parts of a `Judgement`."""

        def judged(outputs: Outputs) -> Fusion:
            features, quality = self.fuser.screened(outputs)
            scores = self.fuser.log_odds(features, quality)
            available = () if skipped is None else ((quality > 0) | skipped,)
            return Fusion(scores, quality, self.limits(quality, *available).judge(scores), features)

        found = judged(outputs)
        pulled, degrees = self._doubted(outputs, doubts)
        if degrees is None:
            degrees = self._no_doubt
        else:
            degrees = degrees * (found.quality > 0)
            found = self._veto.apply(pulled, degrees, found, judged)
        *answer, verdicts = found.judgement
        if self._conflict and len(outputs.given) > 1 and may_have_any(verdicts == ACT):
            # A correction acts on the sum, so the signals compare alike at every site.
            screened = found.features, found.quality
            if self.fuser is not self._general:
                screened = self._general.screened(pulled)
            verdicts = self._conflict.apply(self._general.each_alone(*screened), found)
        return found.quality, degrees, *answer, verdicts

    def _doubted(
        self, outputs: Outputs, doubts: np.ndarray | None
    ) -> tuple[Outputs, np.ndarray | None]:
        """Return the outputs with far ones pulled in, and the degrees of doubt if there is any."""
        pulled = pulled_in(outputs, self.ranges)
        if pulled.odd is not None:
            own = np.minimum(pulled.odd, DROPPED)
            doubts = own if doubts is None else np.maximum(doubts, own)
        return pulled, doubts if doubts is not None and may_have_any(doubts) else None

    @cached_property
    def _veto(self) -> Veto:
        return Veto(self.policy, self._general)


class Scopes:
    """An artifact's scopes. Sites and tasks with the same correction and rule share one.

    Attributes
    ----------
    get : returns the scope for a site and a task
    labels : object (classes + 1,), each class's name, and last None
    verdicts : object (codes, 2), each verdict's action and reason
    """

    def __init__(self, artifact: Artifact, warns: bool = False) -> None:
        """With `warns`, it says once of each site that the artifact has nothing of its own."""
        self.artifact = artifact
        self.get = lru_cache(_MOST_SCOPES)(self._find)
        self.ranges = artifact.health.output_ranges(artifact.config) if artifact.health else {}
        self._conflict = None
        if artifact.health and artifact.health.conflicts:
            self._conflict = ConflictCheck(artifact.config, artifact.health)
        self._known_sites = set(artifact.sites) if warns else set()
        self._warned = {""}
        self._shared: WeakValueDictionary[Any, Scope] = WeakValueDictionary()
        self.signals = tuple(artifact.config.signals)
        self.has_crop = any(spec.crop for spec in artifact.config.signals.values())
        self.labels = np.array([*artifact.config.classes, None], object)
        self.verdicts = np.array(self.get("", "").policy.verdicts, object)

    def parts(self, metadata: RowMetadata) -> list[tuple[RowIndex, Scope]]:
        """Cut rows into blocks that each have one scope, and are small enough to work on."""
        sites = metadata.site
        tasks = metadata.task
        size = self.artifact.fuser.values_per_row
        scope = self.get(sites.distinct[0], tasks.distinct[0])
        if sites.index is not None or tasks.index is not None:
            by_scope: dict[Scope, list[np.ndarray]] = {}
            for names, rows in split(np.arange(metadata.n_rows), sites, tasks):
                by_scope.setdefault(self.get(*names), []).append(rows)
            if len(by_scope) > 1:
                joined = {scope: np.concatenate(rows) for scope, rows in by_scope.items()}
                return [
                    (rows[block], scope)
                    for scope, rows in joined.items()
                    for block in blocks(len(rows), size)
                ]
        return [(block, scope) for block in blocks(metadata.n_rows, size)]

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled `Batch` needs the calibration, but no model and no enrolled example.
        return Scopes, (replace(self.artifact, models={}, references={}, galleries={}),)

    def _find(self, site: str, task: str) -> Scope:
        artifact = self.artifact
        if self._known_sites and site not in self._known_sites:
            self._warn(site)
        fuser, rule = artifact.calibration(site, task)
        policy = Policy(artifact.config, fuser, rule, artifact.calibrated, task)
        key = artifact.correction(site, task), rule, policy.is_listed
        scope = Scope(policy, artifact.fuser, self.ranges, self._conflict)
        return self._shared.setdefault(key, scope)

    def _warn(self, site: str) -> None:
        if site not in self._warned and len(self._warned) <= _MOST_WARNINGS:
            import logging

            self._warned.add(site)
            logging.getLogger("edgefuse").warning(
                "the site %.100r has no calibration of its own, so it gets the general one. %s",
                site,
                choices(site, sorted(self._known_sites)),
            )
