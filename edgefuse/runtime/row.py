"""One row on its way through the pipeline."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy import concatenate, ndarray

from edgefuse.errors import ReadingError
from edgefuse.fusion import reasons
from edgefuse.fusion.history import History
from edgefuse.fusion.softmax import capped_softmax
from edgefuse.runtime.decision import Decision
from edgefuse.runtime.nodes import Node, Result, Shared
from edgefuse.runtime.readings import Lazy, as_check, as_quality
from edgefuse.runtime.scheduler import Scheduler, clock_s
from edgefuse.runtime.scope import Scope
from edgefuse.runtime.signals import FLOAT32, Signal

_HISTORY_LOCK = threading.Lock()


class Row:
    """One decision's readings, and the outputs gathered from them so far.

    Attributes
    ----------
    values : by signal index, what the program takes; None until it has that
    missing : {signal index: reason}
    used, skipped : sets of signals, as bits
    quality : float32 (signals,) as passed by the caller, or None if all are 1
    results : what each node has given. A stream fills in those whose readings have not changed
    recalled : each history's evidence. A stream fills it in if history has these readings already
    """

    used = skipped = 0
    quality: np.ndarray | None = None
    results: dict[Node, Result] | None = None
    recalled: dict[int, np.ndarray | None] | None = None
    _shared: Shared | None = None
    _keys: Mapping[int, str] = {}  # of the categories
    _sequence: tuple[float | None, str | None] = (None, None)
    _fused: tuple[int, np.ndarray, np.ndarray] | None = None

    def __init__(
        self,
        readings: Mapping[str, Any],
        scope: Scope,
        signals: Mapping[int, Signal],
        scheduler: Scheduler,
    ) -> None:
        self.readings, self._scope = readings, scope
        self._signals, self._scheduler = signals, scheduler
        self.values: list[Any] = [None] * len(scope.names)
        self.missing: dict[int, str] = {}

    def weigh(self) -> None:
        """Take each signal's quality from the readings."""
        quality = np.ones(len(self.values), np.float32)
        for s, signal in self._signals.items():
            for key in signal.quality_keys:
                quality[s] *= as_quality(key, self.readings.get(key))
            if quality[s] == 0:
                self.missing[s] = reasons.UNTRUSTED
        self.quality = None if quality.min() == 1 else quality

    def fetch(self, signals: Sequence[int]) -> None:
        read, missing, by_index = self.readings.get, self.missing, self._signals
        waiting = []
        for s in signals:
            if s in missing:
                continue
            signal = by_index[s]
            x = read(signal.reading)
            if type(x) is ndarray and x.shape == signal.ready_shape and x.dtype == FLOAT32:
                self.values[s] = x
                self.used |= 1 << s
            elif x is None:
                missing[s] = reasons.ABSENT
            elif signal.model is None and not callable(x):
                self._settle(signal, x, None)
            else:
                waiting.append(signal)
        if waiting:
            self._run_nodes(waiting)

    def so_far(self) -> tuple[np.ndarray, bool]:
        compiled, _, scores = self._fuse()
        return scores, not compiled.rule.shortfall

    def stop(self, settled: Any) -> bool:
        return bool(settled)

    def skip_rest(self) -> None:
        for s, signal in self._signals.items():
            if self.values[s] is None and s not in self.missing:
                reason, x = signal.node.refusal(self.readings), self.readings.get(signal.reading)
                if reason is None and signal.model is None and not callable(x):
                    x, reason = signal.view(x)
                    reason = reason or (self._refusal(s, x) if type(x) is ndarray else None)
                self.missing[s] = reason or reasons.SKIPPED
                self.skipped |= (reason is None) << s

    def recall(self, histories: Mapping[int, History]) -> None:
        scores = self._fuse()[2]
        if self.recalled is None or not self.used:
            time_s, group = self.readings.get("time"), self.readings.get("group")
            if time_s is not None and not isinstance(time_s, int | float | np.number):
                raise ReadingError(f"time: got {time_s!r:.80}; expected a number of seconds.")
            time_s = None if time_s is None else float(time_s)
            self._sequence = time_s, group = time_s, None if group is None else str(group)
            now = capped_softmax(scores, self._scope.fuser.cap) if self.used else None
            with _HISTORY_LOCK:
                at_s = clock_s() if time_s is None else time_s
                self.recalled = {s: past.step(group, at_s, now) for s, past in histories.items()}
        for s, evidence in self.recalled.items():
            if evidence is None:
                self.missing[s] = reasons.ABSENT
            else:
                self.values[s] = evidence
                self.used |= 1 << s

    def decision(self) -> Decision:
        """Fuse, and apply the rule."""
        compiled, joined, scores = self._fuse()
        label, confidence, code = compiled.rule.judge(scores)
        if confidence != confidence:
            raise ReadingError("the readings are too large to weigh; declare each one's `range`.")
        policy = self._scope.policy
        if policy.has_last_word:
            checks = {n: as_check(n, self.readings.get(n)) for n in policy.rule.spec.checks}
            code = policy.final(code, checks, _random)
        given = self.missing, self._keys, self.quality, self._sequence
        return Decision(label, confidence, policy.verdicts[code], compiled, joined, scores, given)

    def _fuse(self) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the compiled program for the usable signals, its input, and the log-odds."""
        compiled = self._scope.compile(self.used, self.skipped, self.quality)
        if self._fused is not None and self._fused[0] == self.used:
            return compiled, *self._fused[1:]
        joined = concatenate(compiled.pick(self.values))  # a copy, as callers reuse their buffers
        if not compiled.program.is_clear(joined):
            refused = {
                s: why
                for s in compiled.program.signals
                if (why := self._refusal(s, self.values[s]))
            }
            if refused:
                self.missing |= refused
                self.used &= ~sum(1 << s for s in refused)
                return self._fuse()
        scores = compiled.log_odds(joined)
        self._fused = self.used, joined, scores
        return compiled, joined, scores

    def _refusal(self, signal: int, x: np.ndarray) -> str | None:
        return self._scope.fuser.maps[signal].screen.reason(x)

    def _run_nodes(self, signals: list[Signal]) -> None:
        if self._shared is None:
            self.readings = {
                name: Lazy(x) if callable(x) and type(x) is not Lazy else x
                for name, x in self.readings.items()
            }
            self._shared = {}
        if self.results is None:
            self.results = {}
        nodes = {signal.node: None for signal in signals if signal.node not in self.results}
        self._scheduler.run(nodes, self.readings, self._shared, self.results)
        for signal in signals:
            self._settle(signal, *self.results[signal.node])

    def _settle(self, signal: Signal, output: Any, reason: str | None) -> None:
        s = signal.index
        if reason is None:
            output, reason = signal.view(output)
            if type(output) is tuple:
                self._keys, output = {**self._keys, s: output[0]}, output[1]
        if reason is None:
            self.values[s] = output
            self.used |= 1 << s
        else:
            self.missing[s] = reason


def _random() -> float:
    return int.from_bytes(os.urandom(4), "little") / 2**32
