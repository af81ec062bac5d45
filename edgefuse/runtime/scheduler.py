"""Running one row's nodes: inline or side by side, within their timeouts."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.runtime.nodes import STREAM, Node, NodeOutputs, Result, Shared
from edgefuse.runtime.readings import Lazy

_FAILURES_BEFORE_REST = 5
_FIRST_REST_S = 0.5  # it doubles with each further failure
_LONGEST_REST_S = 30.0
_WORTH_A_THREAD_S = 500e-6  # handing work to a thread and back takes a good part of this
_CANCEL_WAIT_S = 0.002  # for a run that has just been cancelled to end
_CLOSE_WAIT_S = 0.5  # likewise, on closing
# With no `timeout_ms`, a guarded model gets a multiple of its last run's time, within bounds.
_TIMEOUT_FACTOR = 4
_SHORTEST_TIMEOUT_S = 3.0
_LONGEST_TIMEOUT_S = 30.0


def clock_s() -> float:
    """Seconds on a clock that setting the date does not move, and that counts time asleep."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def count_cores() -> int:
    """Return how many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class RowRunner:
    """Runs nodes on a block of one row. `results` may already hold those that need no new run."""

    def __init__(
        self,
        scheduler: Scheduler,
        readings: Mapping[str, Any],
        stream: Hashable,
        results: dict[Node, Result],
    ) -> None:
        self.ran: dict[Node, NodeOutputs] = {}
        self.functions = {name for name, x in readings.items() if isinstance(x, Lazy)}
        self._scheduler = scheduler
        self._readings = readings
        self._shared: Shared = {STREAM: stream}
        self._results = results

    def run(self, wanted: Sequence[tuple[Node, np.ndarray]]) -> None:
        """Run each node unless it has run, and add it to `ran`. Detectors go before their crops."""
        self._run([node.detector or node for node, _ in wanted])
        if crops := {node: node.detector for node, _ in wanted if node.detector}:
            for node, detector in crops.items():
                first = self._shared[detector] = self._results[detector]
                if first.reason:  # which is no failure of the later model
                    self._results[node] = first
            self._run(crops)

    def _run(self, nodes: Iterable[Node]) -> None:
        new = [node for node in dict.fromkeys(nodes) if node not in self.ran]
        if due := [node for node in new if node not in self._results]:
            self._scheduler.run(due, self._readings, self._shared, self._results)
        for node in new:
            self.ran[node] = NodeOutputs(np.empty(1, object), np.empty(1, bool))
            self.ran[node].put(0, self._results[node])


class Scheduler:
    """Gets each node's result. Threads start only when a node needs one.

    Attributes
    ----------
    is_guarding : whether every model runs on a thread, so that none can hang the caller
    """

    is_guarding = False

    def __init__(self, parallel: bool | None) -> None:
        self._parallel = False if parallel is None and count_cores() < 2 else parallel
        self._workers: dict[Node, _Worker] = {}
        self._starting = threading.Lock()
        self._fastest_s: dict[Node, float] = {}  # of its runs so far; noise only adds time
        self._failing: dict[Node, tuple[int, float]] = {}  # failures in a row, and its rest's end
        self.close = weakref.finalize(self, _stop_all, self._workers)

    def run(
        self,
        nodes: Iterable[Node],
        readings: Mapping[str, Any],
        shared: Shared,
        results: dict[Node, Result],
    ) -> None:
        """Add each of `nodes` to `results`."""
        start_s = perf_counter()
        inline: list[Node] = []
        threaded: list[Node] = []
        for node in nodes:
            if node in self._failing and start_s < self._failing[node][1]:
                results[node] = Result(reason=reasons.RESTING)
            else:
                (inline if node.spec.timeout_ms is None else threaded).append(node)

        # One of the models that are worth a thread keeps this one busy.
        side_by_side = [node for node in inline if self._is_worth_a_thread(node)][:-1]
        for node in side_by_side:
            inline.remove(node)
            # Reading functions stay on the caller's thread; a camera handle may belong to it.
            for name in node.readings:
                if isinstance(reading := readings.get(name), Lazy):
                    with contextlib.suppress(Exception):  # its node reports it
                        reading()

        work = partial(self._timed, readings, shared)
        jobs = [self._submit(node, work, start_s) for node in threaded + side_by_side]
        for node in inline:
            if self.is_guarding and node.model is not None:
                result = self._submit(node, work, perf_counter()).wait()
            else:
                result = work(node)
            results[node] = self._noted(node, result)
        for job in jobs:
            results[job.node] = self._noted(job.node, job.wait())

    def _is_worth_a_thread(self, node: Node) -> bool:
        if self._parallel is not None:
            return self._parallel
        return node.model is not None and self._fastest_s.get(node, 0) > _WORTH_A_THREAD_S

    def _timed(self, readings: Mapping[str, Any], shared: Shared, node: Node) -> Result:
        start_s = perf_counter()
        result = node.run(readings, shared)
        if result.reason is None:
            took_s = perf_counter() - start_s
            self._fastest_s[node] = min(took_s, self._fastest_s.get(node, math.inf))
        return result

    def _noted(self, node: Node, result: Result) -> Result:
        """Count a node's failures, so that one that keeps failing is rested."""
        if result.reason is None:
            self._failing.pop(node, None)
        elif result.reason.startswith((reasons.ERROR, reasons.TIMEOUT)):
            n_failures = self._failing.get(node, (0,))[0] + 1
            extra = n_failures - _FAILURES_BEFORE_REST
            rest_s = min(_FIRST_REST_S * 2 ** min(extra, 16), _LONGEST_REST_S) if extra >= 0 else 0
            self._failing[node] = n_failures, perf_counter() + rest_s
        return result

    def _submit(self, node: Node, work: Callable[[Node], Result], start_s: float) -> _Job:
        with self._starting:
            worker = self._workers.get(node)
            if worker is None or not worker.is_alive():  # threads do not survive a fork
                worker = self._workers[node] = _Worker(node.name)
        if node.spec.timeout_ms is not None:
            job = _Job(node, work, start_s + node.spec.timeout_ms / 1000)
        elif self.is_guarding:
            # Left to finish, a model that is only slow earns a longer wait for its next run.
            timeout_s = max(_TIMEOUT_FACTOR * worker.took_s, _SHORTEST_TIMEOUT_S)
            cancel_s = start_s + _LONGEST_TIMEOUT_S
            job = _Job(node, work, min(start_s + timeout_s, cancel_s), cancel_s)
        else:
            job = _Job(node, work, None)
        worker.take(job)
        return job


class _Job:
    """One node's work on one row, done by a worker.

    No one waits for it past `deadline_s`. Its model is cancelled then, or from `cancel_s` if given.
    """

    def __init__(
        self,
        node: Node,
        work: Callable[[Node], Result],
        deadline_s: float | None,
        cancel_s: float = 0.0,
    ) -> None:
        self.node = node
        self._work = work
        self._deadline_s = deadline_s
        self._cancel_s = cancel_s
        self.is_taken = False
        self.was_cancelled = False
        self._result = Result(reason=reasons.TIMEOUT)
        self._error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()

    @property
    def time_left_s(self) -> float:
        """As `Lock.acquire` takes it: -1 for no limit."""
        return -1 if self._deadline_s is None else max(self._deadline_s - perf_counter(), 0)

    def run(self) -> None:
        try:
            result = self._work(self.node)
            if self.time_left_s != 0:
                self._result = result
        except Exception as error:  # raised again on the caller's thread
            self._error = error

    def wait(self) -> Result:
        if self.is_taken and not self.done.acquire(timeout=self.time_left_s):
            self.give_up()
            return Result(reason=reasons.TIMEOUT)
        if self._error is not None:
            raise self._error
        return self._result

    def give_up(self) -> None:
        if self.node.model is not None and perf_counter() >= self._cancel_s:
            self.was_cancelled = True
            self.node.model.cancel()


class _Worker(threading.Thread):
    """Does one job at a time and queues none. As a daemon, it cannot hold up exit when stuck.

    Attributes
    ----------
    job : the one that it is doing
    took_s : how long the last one took that ran to its end
    """

    def __init__(self, node: str) -> None:
        super().__init__(name=f"edgefuse {node}", daemon=True)
        self.inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.job: _Job | None = None
        self.took_s = 0.0
        self._free = threading.Lock()
        self.start()

    def take(self, job: _Job) -> None:
        """Start a job. While stuck on an earlier one, leave it to time out at once."""
        if (earlier := self.job) is not None and earlier.time_left_s == 0:
            if not earlier.was_cancelled:
                earlier.give_up()
            job.is_taken = self._free.acquire(timeout=_CANCEL_WAIT_S)
        else:
            job.is_taken = self._free.acquire(timeout=job.time_left_s)
        if job.is_taken:
            self.job = job
            self.inbox.put(job)

    def run(self) -> None:
        while (job := self.inbox.get()) is not None:
            start_s = perf_counter()
            job.run()
            self.job = None
            self.took_s = 0.0 if job.was_cancelled else perf_counter() - start_s
            self._free.release()
            job.done.release()
            del job  # or the last frame would stay in memory until the next


def _stop_all(workers: dict[Node, _Worker]) -> None:
    for worker in workers.values():
        worker.inbox.put(None)
        if (job := worker.job) is not None and job.node.model is not None:
            job.node.model.cancel()
            # A thread that leaves a C++ library while Python exits aborts the process.
            if worker is not threading.current_thread():
                worker.join(_CLOSE_WAIT_S)
    workers.clear()
