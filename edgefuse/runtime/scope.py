"""What is worked out once for a site and task, and once for each set of present signals."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.fusion.row_rule import RowRule
from edgefuse.fusion.rule import DecisionPolicy

_CACHE_BYTES = 8 << 20
_BYTES_PER_ENTRY = 16 << 10  # the Python objects around its arrays


class Scopes:
    """The calibrations in use, by site and task. All share one budget of cached bytes."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._scopes: dict[tuple[str, str], Scope] = {}
        self._n_bytes = 0

    def get(self, site: str, task: str) -> Scope:
        scope = self._scopes.get((site, task))
        if scope is None:
            scope = Scope(self.artifact, site, self.artifact.config.task_named(task), self._charge)
            self._charge(sum(term.weights.nbytes for term in scope.fuser.terms))
            self._scopes[site, task] = scope
        return scope

    def clear(self) -> None:
        """Drop everything but the first scope, which is the runtime's own."""
        self._n_bytes, scopes = 0, list(self._scopes.values())
        self._scopes = {(scope.site, scope.task): scope for scope in scopes[:1]}
        for scope in scopes:
            scope.compiled.clear()

    def _charge(self, n_bytes: int) -> None:
        """Count a new entry, and drop all the others once they pass the budget."""
        self._n_bytes += n_bytes + _BYTES_PER_ENTRY
        if self._n_bytes > _CACHE_BYTES:
            self.clear()


class Scope:
    """The fuser and the policy for one site and task."""

    def __init__(
        self, artifact: Artifact, site: str, task: str, charge: Callable[[int], None]
    ) -> None:
        self.site, self.task, self._charge = site, task, charge
        self.names, self.classes = tuple(artifact.config.signals), artifact.config.classes
        self.fuser, rule = artifact.calibration(site, task)
        self.policy = DecisionPolicy(artifact.config, rule, artifact.calibrated)
        self.compiled: dict[Hashable, Compiled] = {}

    def compile(self, used: int, skipped: int, quality: np.ndarray | None) -> Compiled:
        """Return the program and rule for sets of signals given as bits, and their qualities."""
        key = (used, skipped) if quality is None else (used, skipped, quality.tobytes())
        if (found := self.compiled.get(key)) is None:
            found = Compiled(self, used, skipped, quality)
            self._charge(2 * found.program.n_bytes + 8 * len(self.classes))
            self.compiled[key] = found
        return found


class Compiled:
    """The program and the rule, with all that depends only on which signals are present done.

    Attributes
    ----------
    quality : float32, of the program's signals
    pick : takes every signal's output to those that are joined
    """

    def __init__(self, scope: Scope, used: int, skipped: int, quality: np.ndarray | None) -> None:
        is_used, is_skipped = (
            np.array([bits >> s & 1 for s in range(len(scope.names))], bool)
            for bits in (used, skipped)
        )
        trust = is_used * (np.float32(1) if quality is None else quality)
        self.program = program = scope.fuser.program(
            tuple(np.flatnonzero(is_used).tolist()), one_row=True
        )
        self.scope, self.quality = scope, trust[list(program.signals)].astype(np.float32)
        self.log_odds = program.log_odds(self.quality)
        self.rule = RowRule(scope.policy, scope.fuser.cap, trust, is_used | is_skipped)
        self.pick: Callable[[list[Any]], Any] = lambda values: (
            [values[s] for s in program.signals] or [np.zeros(0, np.float32)]
        )
        if len(program.signals) > 1:
            self.pick = itemgetter(*program.signals)
