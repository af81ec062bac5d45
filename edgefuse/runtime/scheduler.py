"""Running one row's nodes: inline or side by side, within their timeouts."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from time import perf_counter
from typing import Any

from edgefuse.fusion import reasons
from edgefuse.runtime.nodes import Node, Result, Shared
from edgefuse.runtime.readings import Lazy

_FAILURES_BEFORE_REST = 5
_FIRST_REST_S, _LONGEST_REST_S = 0.5, 30.0
_TRIAL_DECISIONS = 7  # timed each way
_DECISIONS_BETWEEN_TRIALS = 5000
_WORTH_A_THREAD_S = 200e-6  # handing work to a thread and back takes a good part of this
_CLEARLY_FASTER = 0.85
_UNWINDING_S, _LAST_WAIT_S = 0.002, 0.5  # for a run that has just been cancelled
# With no `timeout_ms`, a guarded model gets a multiple of its last run's time, within these bounds.
_PATIENCE, _LEAST_PATIENCE_S, _MOST_PATIENCE_S = 4, 3.0, 30.0


def clock_s() -> float:
    """Seconds on a clock that setting the date does not move, and that counts time asleep."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


def count_cores() -> int:
    """Return how many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
        self._trials: dict[tuple[Node, ...], _Trial] = {}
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
        start_s, trial = perf_counter(), None
        inline: list[Node] = []
        jobs: list[_Job] = []

        def submit(node: Node) -> None:
            jobs.append(self._submit(node, partial(node.run, readings, shared), start_s))

        for node in nodes:
            if node in self._failing and start_s < self._failing[node][1]:
                results[node] = None, node.refusal(readings) or reasons.RESTING
            elif node.spec.timeout_ms is None:
                inline.append(node)
            else:
                submit(node)
        if len(inline) > 1 and self._parallel is not False:
            trial = self._trial(inline) if self._parallel is None else None
            if trial is None or trial.is_parallel:
                # Reading functions stay on the caller's thread; a camera handle may belong to it.
                for reading in (readings.get(name) for node in inline for name in node.readings):
                    if type(reading) is Lazy:
                        with contextlib.suppress(Exception):  # its node reports it
                            reading()
                while len(inline) > 1:
                    submit(inline.pop(0))
        ends_s = [perf_counter()]
        for node in inline:
            if self.is_guarding and node.model is not None:
                work = partial(node.run, readings, shared)
                results[node] = self._noted(node, self._submit(node, work, perf_counter()).wait())
            else:
                results[node] = self._noted(node, node.run(readings, shared))
            ends_s.append(perf_counter())
        for job in jobs:
            results[job.node] = self._noted(job.node, job.wait())
        if trial is not None:
            trial.note(perf_counter() - start_s, ends_s)

    def _noted(self, node: Node, result: Result) -> Result:
        if result[1] is None:
            self._failing.pop(node, None)
        elif result[1].startswith((reasons.ERROR, reasons.TIMEOUT)):
            n_failures = self._failing.get(node, (0,))[0] + 1
            extra = n_failures - _FAILURES_BEFORE_REST
            rest_s = min(_FIRST_REST_S * 2 ** min(extra, 16), _LONGEST_REST_S) if extra >= 0 else 0
            self._failing[node] = n_failures, perf_counter() + rest_s
        return result

    def _submit(self, node: Node, work: Callable[[], Result], start_s: float) -> _Job:
        with self._starting:
            worker = self._workers.get(node)
            if worker is None or not worker.is_alive():  # threads do not survive a fork
                worker = self._workers[node] = _Worker(node.name)
        if node.spec.timeout_ms is not None:
            job = _Job(node, work, start_s + node.spec.timeout_ms / 1000)
        elif self.is_guarding:
            # Left to finish, a model that is only slow earns a longer wait for its next run.
            patience_s = min(max(_PATIENCE * worker.took_s, _LEAST_PATIENCE_S), _MOST_PATIENCE_S)
            job = _Job(node, work, start_s + patience_s, start_s + _MOST_PATIENCE_S)
        else:
            job = _Job(node, work, None)
        worker.take(job)
        return job

    def _trial(self, nodes: list[Node]) -> _Trial:
        key = tuple(nodes)
        if key not in self._trials and len(self._trials) > 1000:
            self._trials.clear()
        return self._trials.get(key) or self._trials.setdefault(key, _Trial())


class _Trial:
    """Times real decisions inline, then side by side, keeps the faster way, and repeats."""

    def __init__(self) -> None:
        self.is_parallel = False
        self._times_s: list[float] = []
        self._savings_s: list[float] = []  # for each thread
        self._until_next = 0

    def note(self, time_s: float, ends_s: list[float]) -> None:
        """Take a decision's time, and the clock before and after each node that ran inline."""
        if self._until_next:
            self._until_next -= 1
            self.is_parallel &= self._until_next > 0
            return
        times_s, n = self._times_s, _TRIAL_DECISIONS
        times_s.append(time_s)
        if len(times_s) <= n:  # threads can save no more than the time of all but the slowest
            each_s = sorted(end - start for start, end in pairwise(ends_s))[:-1]
            self._savings_s = [*self._savings_s[1 - n :], sum(each_s) / max(len(each_s), 1)]
        if len(times_s) < n:
            return
        inline_s = sorted(times_s[:n])[n // 2]
        self.is_parallel = min(self._savings_s) > _WORTH_A_THREAD_S  # noise only adds time
        if self.is_parallel and len(times_s) >= 2 * n:
            self.is_parallel = sorted(times_s[n:])[n // 2] < _CLEARLY_FASTER * inline_s
        elif self.is_parallel:
            return
        self._times_s, self._until_next = [], _DECISIONS_BETWEEN_TRIALS


class _Job:
    """One node's work on one row, done by a worker.

    No one waits for it past `deadline_s`. Its model is cancelled then, or from `cancel_s` if given.
    """

    def __init__(
        self,
        node: Node,
        work: Callable[[], Result],
        deadline_s: float | None,
        cancel_s: float = 0.0,
    ) -> None:
        self.node, self._work, self._deadline_s, self._cancel_s = node, work, deadline_s, cancel_s
        self.is_taken = self.was_cancelled = False
        self._result: Result = (None, reasons.TIMEOUT)
        self._error: Exception | None = None
        self.done = threading.Lock()
        self.done.acquire()

    @property
    def time_left_s(self) -> float:
        """As `Lock.acquire` takes it: -1 for no limit."""
        return -1 if self._deadline_s is None else max(self._deadline_s - perf_counter(), 0)

    def run(self) -> None:
        try:
            result = self._work()
            if self.time_left_s != 0:
                self._result = result
        except Exception as error:  # raised again on the caller's thread
            self._error = error

    def wait(self) -> Result:
        if self.is_taken and not self.done.acquire(timeout=self.time_left_s):
            self.give_up()
            return None, reasons.TIMEOUT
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
            job.is_taken = self._free.acquire(timeout=_UNWINDING_S)
        else:
            job.is_taken = self._free.acquire(timeout=job.time_left_s)
        if job.is_taken:
            self.job = job
            self.inbox.put(job)

    def run(self) -> None:
        while (job := self.inbox.get()) is not None:
            start_s = perf_counter()
            job.run()
            self.job, self.took_s = None, 0.0 if job.was_cancelled else perf_counter() - start_s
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
                worker.join(_LAST_WAIT_S)
    workers.clear()
