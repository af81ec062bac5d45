"""A broken picture, sound or series is missing, by whatever route the artifact was fitted."""

import json
import sqlite3
from dataclasses import replace

import numpy as np
import pytest

import edgefuse
from edgefuse.cli.starter import EXAMPLE
from tests.field.sensors import (
    GREEN,
    RED,
    WINDOW,
    Rig,
    colour_signal,
    fitted_on_outputs,
    peak_signal,
    picture,
    write_video,
)
from tests.field.test_sources import ran
from tests.helpers import problem, row_of
from tests.model_makers import onnx_dense
from tests.runtime.test_health import fitted, frozen, stream

pytestmark = pytest.mark.filterwarnings("ignore::edgefuse.FitWarning")
FLAT = {"black": (0, 0, 0), "grey": (128, 128, 128), "green": (0, 135, 0)}


def scene(label, seed):
    blocks = np.random.default_rng(seed).integers(-50, 50, (12, 16, 3)) + (RED, GREEN)[label]
    return blocks.repeat(8, axis=0).repeat(8, axis=1).astype(np.uint8)


def camera(folder):
    config = {"classes": ["red", "green"], "signals": {"seen": colour_signal(folder)}}
    labels = np.arange(80) % 2
    return config, {"frame": [scene(k, i) for i, k in enumerate(labels)], "label": labels}


def microphone(folder):
    config = {"classes": ["quiet", "loud"], "signals": {"heard": peak_signal(folder)}}
    labels = np.arange(80) % 2
    sounds = np.random.default_rng(0).normal(0, 0.02, (80, 3 * WINDOW)) * (1 + 5 * labels[:, None])
    return config, {"audio": sounds.astype(np.float32), "label": labels}


def watch(folder):
    with np.load(EXAMPLE / "fit.npz") as data:
        return EXAMPLE / "fusion.yaml", {key: data[key][::8] for key in ("accel", "gyro", "label")}


def logged(config, data, log, as_batch=False):
    """Collect the rows with an artifact that is not yet fitted, and answer each."""
    with edgefuse.load(edgefuse.fit(config), log=log) as runtime:
        rows = range(len(data["label"]))
        if as_batch:
            ids = runtime.decide_batch(data).ids.tolist()
        else:
            ids = [runtime.decide(row_of(data, i)).id for i in rows]
    for id, label in zip(ids, data["label"], strict=True):
        name = label if isinstance(label, str) else runtime.classes[label]
        edgefuse.feedback(log, id, "corrected", name)
    return log


def without_summaries(log):
    with sqlite3.connect(log) as connection:
        connection.execute("UPDATE decisions SET extras = NULL")
    connection.close()
    return log


@pytest.mark.parametrize("as_batch", [False, True])
@pytest.mark.parametrize("sensor", [camera, microphone, watch])
def test_a_log_gives_the_same_ranges_as_files(sensor, as_batch, tmp_path):
    config, data = sensor(tmp_path)
    log = logged(config, data, tmp_path / "a.db", as_batch)
    from_log, from_files = (edgefuse.fit(config, rows).health.inputs for rows in (log, data))
    assert from_log.keys() == from_files.keys() == data.keys() - {"label"}
    for reading, limits in from_log.items():
        assert limits.signal == from_files[reading].signal
        np.testing.assert_allclose(limits.limits, from_files[reading].limits)


def test_a_log_holds_no_picture_and_learns_only_from_answered_rows(tmp_path):
    config, data = camera(tmp_path)
    log = logged(config, data, tmp_path / "a.db")
    with edgefuse.load(edgefuse.fit(config), log=log) as runtime:
        runtime.decide({"frame": picture(FLAT["black"])})
    with sqlite3.connect(log) as connection:
        assert connection.execute("SELECT max(length(extras)) FROM decisions").fetchone()[0] < 120
    connection.close()
    runtime = edgefuse.load(edgefuse.fit(config, log))
    smeared = scene(0, 1)[:1, :1] + np.arange(96, dtype=np.uint8)[:, None, None] // 16
    for frame in (*map(picture, FLAT.values()), smeared.repeat(128, axis=1)):
        decision = runtime.decide({"frame": frame})
        assert decision.action == "abstain" and "suspect: frame" in decision.missing["seen"]
    assert runtime.decide({"frame": scene(0, 999)}).action == "act"


def test_a_damaged_summary_is_a_clear_error(tmp_path):
    config, data = camera(tmp_path)
    log = logged(config, data, tmp_path / "a.db", as_batch=True)
    for damage in (["seen", "frame", "AAA", 3, False, 1], ["seen", "frame", "AAAAAA==", 3, 0, 1]):
        with sqlite3.connect(log) as connection:
            connection.execute(
                "UPDATE decisions SET extras = ?", [json.dumps({"inputs": [damage]})]
            )
        connection.close()
        with pytest.raises(edgefuse.EdgefuseError, match="damaged"):
            edgefuse.fit(config, log)


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_without_summaries_a_flat_picture_is_still_caught(resize, tmp_path):
    config, data = camera(tmp_path)
    config["signals"]["seen"]["input"]["resize"] = resize
    artifact = edgefuse.fit(
        config, without_summaries(logged(config, data, tmp_path / "a.db", True))
    )
    runtime = edgefuse.load(artifact.save(tmp_path / "a.efz"))
    behind_a_cap = np.random.default_rng(0).integers(3, 7, (96, 128, 3), dtype=np.uint8)
    frames = [*map(picture, [*FLAT.values(), GREEN]), behind_a_cap]
    assert not artifact.health.inputs and runtime.decide({"frame": scene(0, 9)}).action == "act"
    assert all(
        "frame is flat" in why for why in runtime.decide_batch({"frame": frames}).missing["seen"]
    )
    for _ in range(32):
        assert runtime.decide({"frame": frames[0]}).action == "abstain"
    assert "frame is flat" in runtime.health["seen"]


def test_without_summaries_a_dead_microphone_or_series_is_caught_but_a_pause_is_not(tmp_path):
    for sensor, reading, signal in ((microphone, "audio", "heard"), (watch, "accel", "accel_net")):
        config, data = sensor(tmp_path)
        log = without_summaries(logged(config, data, tmp_path / f"{reading}.db", True))
        runtime, row = edgefuse.load(edgefuse.fit(config, log)), row_of(data, 1)
        assert "is flat" in runtime.decide(row | {reading: 0 * row[reading]}).missing[signal]
        row[reading][len(row[reading]) // 5 :] = 0
        assert not runtime.decide(row).missing


def test_fitted_on_given_outputs_a_dead_camera_is_caught(tmp_path):
    runtime = edgefuse.load(fitted_on_outputs(camera(tmp_path)[0]))
    for colour in (FLAT["black"], FLAT["green"], (16, 16, 16), (0, 0, 255)):
        assert "frame is flat" in runtime.decide({"frame": picture(colour)}).missing["seen"]
    assert runtime.decide({"frame": picture(RED)}).action == "act"


@pytest.mark.parametrize("sensor", [camera, microphone, watch])
def test_a_reading_that_arrives_the_same_for_a_minute_is_missing_until_it_changes(sensor, tmp_path):
    config, data = sensor(tmp_path)
    artifact = edgefuse.fit(config, data)
    rows = {name: np.array(data[name])[[1] * 20 + [3]] for name in data.keys() - {"label"}}
    rows["time"] = np.arange(21) * 5.0
    runtime = edgefuse.load(artifact)
    decisions = [runtime.decide(row_of(rows, i)) for i in range(21)]
    assert [d.action == "abstain" for d in decisions] == [False] * 13 + [True] * 7 + [False]
    assert decisions[13].health == decisions[13].missing and not runtime.health
    assert all("is frozen" in why for why in decisions[13].missing.values())
    assert list(runtime.decide_batch(rows).missing_by_row()) == [d.missing for d in decisions]
    assert not edgefuse.load(artifact, watch=False).decide_batch(rows).missing
    assert not runtime.decide_batch(rows | {"site": np.arange(21) // 10}).missing
    assert not runtime.decide_batch(
        {name: x[:4] for name, x in rows.items()} | {"time": [0, 1e3, 2e3, 3e3]}
    ).missing


def test_one_changed_pixel_a_longer_max_age_or_a_gated_microphone_is_not_frozen(tmp_path):
    config, data = camera(tmp_path)
    frames = np.array([scene(0, 0)[::6, ::8]] * 100)
    rows = {"frame": frames, "time": np.arange(100.0)}
    runtime = edgefuse.load(edgefuse.fit(config, data))
    assert runtime.decide_batch(rows).health
    config["signals"]["seen"]["max_age_s"] = 600
    assert not edgefuse.load(edgefuse.fit(config, data)).decide_batch(rows).health
    frames[::30, 7, 7, 1] += 1
    assert not runtime.decide_batch(rows).missing

    silence = {"audio": np.zeros((100, WINDOW), np.float32), "time": np.arange(100.0)}
    assert (
        not edgefuse.load(fitted_on_outputs(microphone(tmp_path)[0])).decide_batch(silence).missing
    )


def test_with_early_exit_the_others_stand_in_for_a_frozen_camera(tmp_path):
    config, data = camera(tmp_path)
    config["signals"]["seen"]["cost"] = {"ms": 1}
    config["signals"]["other"] = {"kind": "logits", "cost": {"ms": 100}}
    config["fusion"] = {"early_exit": 0.1}
    data = {name: np.tile(x, (5, *[1] * (np.ndim(x) - 1))) for name, x in data.items()}
    data["other"] = 6 * np.eye(2)[data["label"]] + np.random.default_rng(0).normal(size=(400, 2))
    rows = {
        "frame": data["frame"][[0] * 20],
        "other": data["other"][:40:2],
        "time": np.arange(20) * 5,
    }
    batch = edgefuse.load(edgefuse.fit(config, data)).decide_batch(rows)
    assert batch.skipped[:13, 1].all() and batch.used[13:].tolist() == [[False, True]] * 7


@pytest.mark.parametrize("more", [[], ["--every-frame"]])
def test_run_stops_acting_on_a_frozen_video(more, tmp_path):
    path = edgefuse.fit(*camera(tmp_path)).save(tmp_path / "a.efz")
    video = write_video(tmp_path / "v.mkv", [scene(0, 0)] * 140 + [scene(0, 1)], fps=2)
    records = ran(path, "--source", f"frame={video}", *more)
    assert {r["action"] for r in records if r["time"] <= 60} == {"act"} == {records[-1]["action"]}
    assert {r["action"] for r in records[:-1] if r["time"] > 61} == {"abstain"}
    assert "frame is frozen" in records[-2]["missing"]["seen"]


def test_a_camera_that_freezes_between_visits_is_lost_with_an_alarm(tmp_path, monkeypatch):
    sources = {"frame": {"video": "/dev/video0"}, "pir": {"mqtt": "pir"}}
    spec = {"sources": sources, "event": {"opens": "pir", "quiet_s": 1, "max_s": 2}}
    rig = Rig(edgefuse.load(edgefuse.fit(*camera(tmp_path))), spec, tmp_path, monkeypatch)

    def visit(frames):
        records = rig.say("pir", True) + rig.say("pir", False)
        for frame in frames:
            rig.now_s += 0.9
            records += rig.show(frame)
        return [record["action"] for record in records]

    assert visit([scene(0, 0)] * 55) == ["act"] and not rig.problems
    visit([scene(0, 0)] * 10)
    assert "is frozen" in rig.problems[-1][-1] and "act" not in visit([scene(0, 0)] * 10)
    assert visit([scene(0, 1)] * 10) == ["act"] and rig.problems[-1][-1] is None


def test_a_frame_that_is_only_kept_has_not_arrived_again(tmp_path, monkeypatch):
    config, data = camera(tmp_path)
    config["signals"]["other"] = "logits"
    data["other"] = np.random.default_rng(0).normal(size=(80, 2))
    runtime = edgefuse.load(edgefuse.fit(config, data))
    rig = Rig(runtime, monkeypatch=monkeypatch)
    rig.loop.sites.find("").readings.take("frame", scene(0, 0), max_age_s=1e9)
    for i in range(20):
        rig.wait(10)
        assert not rig.say("readings/other", [i / 100, 0])[0]["missing"]


def served(runtime, data, rows):
    rig = runtime if isinstance(runtime, Rig) else Rig(runtime)
    for i in rows:
        row = {name: x.tolist() for name, x in row_of(data, i).items() if name != "time"}
        (record,) = rig.say("readings", row)
    return rig, record


@pytest.mark.parametrize("fault", [frozen, lambda x: x[::-1], lambda x: 50 * x])
@pytest.mark.parametrize("change", ["none", "refit", "added"])
def test_health_outlives_a_reload(fault, change):
    data = stream(700)
    data["s1"][:400] = fault(data["s1"][:400])
    rig, _ = served(edgefuse.load(fitted()), data, range(300))
    alarms = rig.loop.runtime.health
    config, rows = problem(900, 4 if change == "added" else 3, seed=5, strength=3)
    config["signals"] = dict(reversed(config["signals"].items()))
    rig.loop.swap(edgefuse.load(fitted() if change == "none" else edgefuse.fit(config, rows)))
    for i in range(300, 400):
        assert rig.loop.runtime.health == alarms and list(alarms) == ["s1"]
        assert served(rig, data, [i])[1]["missing"]["s1"] == alarms["s1"]
    served(rig, data, range(400, 700))
    assert not rig.loop.runtime.health


def test_a_signal_that_has_changed_starts_afresh():
    data = stream(300)
    rig, _ = served(edgefuse.load(fitted()), data | {"s1": frozen(data["s1"])}, range(300))
    config, rows = problem(900, strength=3)
    config["signals"]["s1"] = "scores"
    rig.loop.swap(edgefuse.load(edgefuse.fit(config, rows)))
    assert not rig.loop.runtime.health and not served(rig, data, [0])[1]["missing"]
    rig.loop.swap(edgefuse.load(replace(fitted(), health=None)))


def test_a_frozen_or_covered_camera_outlives_a_reload(tmp_path, monkeypatch):
    artifact = edgefuse.fit(*camera(tmp_path))
    for frame, said in ((scene(0, 0), "is frozen"), (picture(FLAT["black"]), "is flat")):
        rig = Rig(
            edgefuse.load(artifact),
            {"sources": {"frame": {"video": "/dev/video0"}}},
            tmp_path,
            monkeypatch,
        )
        for _ in range(70):
            rig.now_s += 0.95
            rig.show(frame)
        rig.loop.swap(edgefuse.load(artifact))
        assert said in rig.loop.runtime.health["seen"]
        assert said in rig.show(frame)[0]["missing"]["seen"]


@pytest.mark.parametrize("is_context", [True, False])
def test_only_context_may_move_on_from_the_fitted_range(is_context, tmp_path):
    config, data = problem(300, 1, 2, strength=5)
    model = onnx_dense(tmp_path / "season.onnx", np.array([[0, 0.01]]))
    config["signals"]["week"] = {"kind": "logits", "model": model, "context": is_context}
    data["week"] = 17.0 + np.arange(300)[:, None] % 2
    decision = edgefuse.load(edgefuse.fit(config, data)).decide(row_of(data, 0) | {"week": [30.0]})
    assert ("week" in decision.missing) != is_context
