"""Timeouts, resting, and deciding over the latest readings."""

import asyncio
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import count

import numpy as np
import pytest

import edgefuse
from edgefuse.runtime import latest, scheduler
from tests.helpers import runtime_of
from tests.model_makers import onnx_dense, onnx_slow

READING = np.array([3, 0], np.float32)


def pair(**slow):
    return {
        "classes": ["a", "b"],
        "signals": {"slow": {"kind": "logits", **slow}, "quick": {"kind": "logits"}},
    }


def test_a_stuck_reading_times_out_and_builds_no_queue():
    release, calls = threading.Event(), []

    def stuck():
        calls.append(1)
        release.wait(30)

    with runtime_of(pair(timeout_ms=20)) as runtime:
        decisions = [runtime.decide({"slow": stuck, "quick": READING}) for _ in range(8)]
    assert [d.missing["slow"] for d in decisions] == ["timeout"] * 5 + ["resting"] * 3
    assert {d.label for d in decisions} == {"a"} and len(calls) == 1
    release.set()


def test_a_slow_model_is_cancelled(tmp_path):
    with runtime_of(pair(model=onnx_slow(tmp_path / "m.onnx", 2, 2, 200), timeout_ms=2)) as runtime:
        assert runtime.decide({"slow": READING, "quick": READING}).missing == {"slow": "timeout"}


def test_a_stuck_worker_is_not_waited_for_again(monkeypatch):
    release, now_s = threading.Event(), time.perf_counter()
    with runtime_of(pair(timeout_ms=20)) as runtime:
        assert runtime.decide({"slow": release.wait}).missing["slow"] == "timeout"
        runtime.nodes[0].spec.timeout_ms = 3_600_000
        monkeypatch.setattr(scheduler, "perf_counter", lambda: now_s + 10)
        assert runtime.decide({"slow": lambda: READING}).missing["slow"] == "timeout"
    release.set()


def test_a_guarded_model_that_is_only_slow_earns_a_longer_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_SHORTEST_TIMEOUT_S", 1e-4)
    with runtime_of(pair(model=onnx_slow(tmp_path / "m.onnx", 2, 2, 200))) as runtime:
        runtime.guard_against_hangs()
        assert runtime.decide({"slow": READING}).missing["slow"] == "timeout"
        while "slow" in runtime.decide({"slow": READING}).missing:
            time.sleep(0.05)


def test_streams_share_a_runtime_and_keep_their_own_readings_and_clocks():
    runtime, now_s = runtime_of(pair(max_age_s=2)), 0.0
    played, live = (
        latest.Latest(runtime.artifact.config, runtime.signals, clock)
        for clock in (lambda: now_s, None)
    )
    played.update("slow", READING)
    played.update("quick", [0, 1], max_age_s=100)
    live.update("slow", READING)
    now_s = 90.0
    assert runtime.decide_latest(played).missing == {"slow": "expired"}
    assert runtime.decide_latest(live).missing == {"quick": "absent"}
    live.forget()
    assert runtime.decide_latest(live).action == runtime.decide().action == "abstain"


def test_a_stuck_signal_does_not_hold_up_exit():
    code = f"""import time, edgefuse
runtime = edgefuse.load(edgefuse.fit({pair(timeout_ms=10)!r}))
print(runtime.decide({{"slow": lambda: time.sleep(600)}}).missing["slow"])"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "timeout\n"
    )


def test_a_failing_signal_is_rested_and_retried(monkeypatch):
    runtime, now_s = runtime_of(pair()), time.perf_counter()
    monkeypatch.setattr(scheduler, "perf_counter", lambda: now_s)
    for _ in range(5):
        assert runtime.decide({"slow": lambda: 1 / 0}).missing["slow"].startswith("error")
    assert runtime.decide({"slow": lambda: READING}).missing["slow"] == "resting"
    now_s += 1
    assert runtime.decide({"slow": lambda: READING}).label == "a"


@pytest.mark.parametrize(("took_s", "n_threads"), [(1e-5, 1), (1e-2, 2)])
def test_models_go_side_by_side_only_once_they_are_known_to_be_slow(
    took_s, n_threads, tmp_path, monkeypatch
):
    monkeypatch.setattr(scheduler, "count_cores", lambda: 2)
    monkeypatch.setattr(scheduler, "perf_counter", partial(next, count(0, took_s)))
    models = {name: onnx_dense(tmp_path / f"{name}.onnx", np.eye(2)) for name in "xy"}
    signals = {name: {"kind": "logits", "model": model} for name, model in models.items()}
    with runtime_of({"classes": ["a", "b"], "signals": signals}) as runtime:
        threads = []
        for node in runtime.nodes:
            node.inspect = lambda *inputs: threads.append(threading.get_ident()) or {}
        for _ in range(2):
            assert runtime.decide({"x": READING, "y": READING}).label == "a"
    assert (len(set(threads[:2])), len(set(threads[2:]))) == (1, n_threads)


def test_readings_are_run_once_and_expire(monkeypatch):
    runtime, calls, now_s = runtime_of(pair(max_age_s=2)), [], 100.0
    monkeypatch.setattr(latest, "clock_s", lambda: now_s)
    runtime.update("slow", lambda: calls.append(1) or READING)
    runtime.update("quick", [0, 1])
    assert [runtime.decide().label for _ in range(3)] == ["a"] * 3 and len(calls) == 1
    now_s += 3
    decision = runtime.decide()
    assert (decision.label, decision.missing) == ("b", {"slow": "expired"})
    now_s += latest.DEFAULT_MAX_AGE_S
    assert runtime.decide().action == "abstain"


def test_setting_the_date_does_no_harm(monkeypatch):
    runtime = runtime_of(pair(max_age_s=60))
    runtime.update("slow", READING)
    monkeypatch.setattr(time, "time", lambda: 4e9)
    assert runtime.decide().label == "a"


def test_a_wrong_update_is_refused_and_the_last_one_stays():
    runtime, buffer = runtime_of(pair()), READING.copy()
    runtime.update("slow", buffer)
    buffer[1] = 9
    for name, reading in (("slow", [1, 2, 3]), ("slew", READING)):
        with pytest.raises(edgefuse.ReadingError, match=name):
            runtime.update(name, reading)
    assert runtime.decide().label == "a"


def test_the_event_loop_goes_on_while_deciding():
    runtime, ticked = runtime_of(pair()), threading.Event()

    async def main():
        asyncio.get_running_loop().call_later(0.01, ticked.set)
        return await runtime.decide_async({"slow": lambda: READING if ticked.wait(10) else None})

    assert asyncio.run(main()).label == "a"
