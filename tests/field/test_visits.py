"""Who is reported, and when, on small made-up videos; and what of a video is seen."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import edgefuse
from bench import dependent_rows as simulated
from edgefuse.cli import cli
from edgefuse.field.sources.presence import Presence
from tests.field.mosquitto import Peer, serving
from tests.field.sensors import GREY, Rig, fitted_on_outputs, picture, write_video
from tests.field.test_devices import MOTION, UNSURE, VISITS, A, B, actions, pair
from tests.media import makers, test_subjects
from tests.model_makers import onnx_graph

pytest.importorskip("av")
CLASSES = ["person", "cat", "car"]
MAN, CAT, CAR, FAINT_MAN = (235, 0, 0), (0, 235, 0), (0, 0, 235), (180, 0, 0)
SHADOW = (60, 60, 60)
CAMERA = {"frame": {"video": "/dev/video0"}}
BELL = {"mqtt": "zigbee2mqtt/bell", "field": "action"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """A detector with a box for each of 4 by 4 cells. Red is a person, green a cat, blue a car."""
    nodes = [
        ("AveragePool", ["x"], ["means"], {"kernel_shape": [8, 8], "strides": [8, 8]}),
        ("Reshape", ["means", "shape"], ["flat"]),
        ("HardSigmoid", ["flat"], ["scores"], {"alpha": 2.0, "beta": -1.0}),
        ("Concat", ["boxes", "scores"], ["y"], {"axis": 1}),
    ]
    boxes = np.float32([[8 * x + 4, 8 * y + 4, 8, 8] for y in range(4) for x in range(4)])
    constants = {"shape": np.array([1, 3, 16]), "boxes": boxes.T[None]}
    path = tmp_path_factory.mktemp("yard") / "cells.onnx"
    model = onnx_graph(path, nodes, {"x": [1, 3, 32, 32]}, {"y": [1, 7, 16]}, constants)
    seen = {"model": str(model), "kind": "detections", "format": "yolov8", "labels": CLASSES}
    return {"classes": CLASSES, "multi_label": True, "signals": {"frame": seen}}


@pytest.fixture(scope="module")
def artifact(config):
    rng = np.random.default_rng(0)
    label = rng.random((600, 3)) < 0.4
    scores = np.where(label, rng.uniform(0.3, 0.9, label.shape), rng.uniform(0, 0.1, label.shape))
    return edgefuse.fit(config, {"label": label, "frame.output": scores * (scores > 0.05)})


def scene(things=(), size=(64, 64)):
    """Paint {cell: colour} on grey."""
    pixels, (down, across) = picture(GREY, size), (size[0] // 4, size[1] // 4)
    for cell, colour in dict(things).items():
        top, left = cell // 4 * down, cell % 4 * across
        pixels[top : top + down, left : left + across] = colour
    return pixels


def video(*parts):
    """Return ten frames a second for (seconds, {cell: colour}) in turn."""
    return [scene(things) for seconds, things in parts for _ in range(round(10 * seconds))]


def walk(colour, beside):
    return [(0.5, beside | {cell: colour}) for cell in (12, 13, 14, 15)]


@pytest.fixture
def watch(artifact, tmp_path):
    def run(frames, *options, artifact=artifact, **keys):
        write_video(tmp_path / "v.mkv", frames)
        sources = {"frame": {"video": "v.mkv", **keys}}
        text = json.dumps({"sources": sources, "event": {"opens": "frame", "quiet_s": 2}})
        (file := tmp_path / "s.yaml").write_text(text)
        arguments = ["run", artifact.save(tmp_path / "a.efz"), "--sources", file, *options]
        done = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return list(map(json.loads, done.stdout.splitlines()))

    return run


def news(records):
    return [(record["action"], *record["new"]) for record in records if record["labels"]]


def test_a_cat_and_then_a_man_are_each_reported(watch):
    records = watch(video((1, {}), (2, {0: CAT}), (2, {0: CAT, 5: MAN}), (3, {})))
    assert news(records) == [("act", "cat"), ("act", "person")]
    assert [record["time"] for record in records] == pytest.approx([1, 3], abs=0.25)
    assert records[1]["labels"] == ["person", "cat"]


@pytest.mark.parametrize("options", [(), ("--every-frame",)])
def test_each_man_who_passes_a_parked_car_is_reported_and_the_car_once(watch, options):
    car = {0: CAR}
    frames = video((1, {}), (4, car), *walk(MAN, car), (4, car), *walk(MAN, car), (1, car))
    assert news(watch(frames, *options)) == [("act", "car"), ("act", "person"), ("act", "person")]


@pytest.mark.parametrize("figure", [MAN, FAINT_MAN])
def test_a_still_figure_is_reported_once_and_hides_no_one(watch, figure):
    still = {0: figure}
    shadows = [(3.5, still), (0.3, still | {15: SHADOW})] * 5
    records = watch(video(*shadows, *[(4, still), *walk(MAN, still)] * 2))
    assert news(records) == [("act", "person")] * 3 and len(records) == 3
    assert [record["time"] for record in records] == pytest.approx([3.5, 23, 29], abs=0.25)


def test_someone_who_lingers_or_is_briefly_missed_is_reported_once(watch):
    lingering = walk(MAN, {}) * 6 + [(5, {5: MAN}), (1.5, {}), (1, {5: MAN, 0: FAINT_MAN})]
    lingering += [(1, {0: MAN})]  # onto the stray box
    records = watch(video((1, {}), *lingering, (2.5, {}), (1, {5: MAN})))
    assert news(records) == [("act", "person")] * 2


def test_boxes_smeared_across_one_person_are_one_visitor(tmp_path):
    rows = np.zeros((1, 300, 6), np.float32)
    rows[0, :3, :5] = [[30, 0, 46, 60, 0.7], [22, 0, 44, 60, 0.6], [18, 0, 36, 60, 0.55]]
    model = makers.fixed_detector(tmp_path / "m.onnx", {"y": rows})
    seen = {"model": model, "kind": "detections", "format": "end2end", "labels": CLASSES}
    config = {"classes": CLASSES, "multi_label": True, "signals": {"frame": seen}}
    decision = edgefuse.load(edgefuse.fit(config)).decide({"frame": scene()})
    (presence := Presence(2, ())).see(decision, 0)
    assert len(decision.boxes["frame"]) == 3 and len(presence.visitors) == 1


def test_with_no_fit_each_visitor_is_one_question(watch, config):
    car = {0: CAR}
    frames = video((1, {}), (4, car), *[*walk(MAN, car) * 7, (4, car)] * 2)
    records = watch(frames, artifact=edgefuse.fit(config))
    assert news(records) == [("ask", "car"), ("ask", "person"), ("ask", "person")]
    assert len(records) == 3


def test_a_dim_scene_opens_a_visit_and_its_noise_does_not(watch):
    assert watch([frame // 10 for frame in video((1, {}), (1, {5: SHADOW}))])
    noise = np.random.default_rng(0).normal(20, 8, (30, 128, 128, 1))
    assert watch(noise.clip(0).astype(np.uint8).repeat(3, axis=3)) == []


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
def test_only_the_region_is_seen_and_boxes_match_the_kept_picture(
    watch, config, tmp_path, log, rotate
):
    def stored(inside, outside=GREY):
        whole = picture(outside, (128, 256))
        whole[32:96, 128:192] = scene(inside)
        return [np.ascontiguousarray(np.rot90(whole, rotate // 90))] * 10

    view = {"rotate": rotate, "region": [0.5, 0.25, 0.75, 0.75], "mask": [[0, 0, 0.625, 0.5]]}
    unseen = stored({}) + stored({}, CAR) + stored({0: CAT, 5: CAT})
    options = "--boxes", "--log", log, "--keep-asked", tmp_path / "kept"
    frames = unseen + stored({0: CAT, 11: MAN}, CAR)
    [asked] = watch(frames, *options, artifact=edgefuse.fit(config), **view)
    assert asked["time"] >= 3
    assert [(x["label"], x["box"]) for x in asked["boxes"]["frame"]] == [
        ("person", [176, 64, 192, 80])
    ]
    [path] = (tmp_path / "kept").iterdir()
    kept = np.asarray(pytest.importorskip("PIL.Image").open(path))
    assert kept.shape == (128, 256, 3) and np.abs(kept[72, 184] - np.array(MAN)).max() < 20
    assert kept[40, 136].max() < 10 and abs(int(kept[120, 240, 2]) - CAR[2] // 2) < 10


people = test_subjects.door


def test_each_face_is_reported_and_a_stranger_who_looks_away_lets_no_one_in(people, watch):
    red, green, blue = makers.RED, makers.GREEN, makers.BLUE
    groups = [
        (red,),
        (red, green),
        (red, green, blue),
        (),
        (),
        (),
        (red, blue),
        (red,),
        (red, blue),
    ]
    frames = []
    for colours in [(), *groups]:
        frames += [whole := picture((0, 0, 0), (32, 64))] * 10
        whole[:, 32:] = test_subjects.picture(*colours)
    artifact = edgefuse.fit(people, test_subjects.colour_rows(["red", "green", "stranger"]))
    records = [x for x in watch(frames, artifact=artifact, region=[0.5, 0, 1, 1]) if x["new"]]
    assert [(record["action"], *sorted(record["new"])) for record in records] == [
        ("act", "red"),
        ("act", "green"),
        ("ask", "stranger"),
        ("ask", "red", "stranger"),
    ]
    assert [subject["box"] for subject in records[0]["subjects"]] == [[32, 0, 48, 16]]


def test_a_camera_tells_that_someone_left_while_the_motion_sensor_was_off(
    artifact, tmp_path, monkeypatch
):
    sources = {"sources": CAMERA | {"motion": MOTION}, "event": {"opens": "motion", "quiet_s": 2}}
    made = Rig(edgefuse.load(artifact), sources, tmp_path, monkeypatch)

    def visit(*afterwards):
        records = [x for on in (True, False) for x in made.say(MOTION["mqtt"], {"occupancy": on})]
        frames = video((3, {5: MAN}), *afterwards)
        return news(records + [x for frame in frames for x in made.show(frame)])

    assert [len(visit(*then)) for then in ([], [(4, {})], [])] == [1, 0, 1]


def counting_decisions(runtime, monkeypatch):
    calls, decide = [], runtime.decide_latest
    monkeypatch.setattr(runtime, "decide_latest", lambda *x: calls.append(x) or decide(*x))
    return calls


@pytest.mark.parametrize("action", ["act", "ask"])
def test_someone_who_keeps_moving_costs_few_decisions(
    artifact, config, tmp_path, monkeypatch, action
):
    runtime = edgefuse.load(artifact if action == "act" else edgefuse.fit(config))
    decisions = counting_decisions(runtime, monkeypatch)
    made = Rig(runtime, {"sources": CAMERA, "event": {"opens": "frame"}}, tmp_path, monkeypatch)
    records = [x for i in range(60) for x in made.show(scene({i % 16: MAN}))]
    assert len(decisions) < 25
    assert news(records + made.wait(10)) == [(action, "person")]


def test_a_reused_frame_costs_no_decision(artifact, tmp_path, monkeypatch):
    runtime = edgefuse.load(artifact)
    decisions = counting_decisions(runtime, monkeypatch)
    made = Rig(runtime, {"sources": CAMERA}, tmp_path, monkeypatch)
    records = [x for frame in video((2, {}), (1, {5: MAN})) for x in made.show(frame)]
    assert [record["labels"] for record in records] == [[]] * 20 + [["person"]] * 10
    assert len(decisions) == sum("reused" not in record for record in records) == 3


@pytest.fixture
def door(tmp_path, monkeypatch):
    def make(sources, artifact=None):
        runtime = edgefuse.load(artifact or fitted_on_outputs(pair()), watch=False)
        return Rig(runtime, sources, tmp_path, monkeypatch)

    return make


@pytest.mark.parametrize("on_change", [False, True])
def test_each_press_gets_a_record_on_its_own_readings(door, on_change):
    sources = {"bell": BELL | {"on_change": on_change}, "face": {"mqtt": "face"}}
    made = door({"sources": sources, "event": {"opens": "bell"}})

    def ring(face):
        records = [
            x for word in ("single", "") * 2 for x in made.say(BELL["mqtt"], {"action": word})
        ]
        return records + (made.say("face", face) if face else []) + made.wait(3)

    records = [x for face in (A, B, B, UNSURE, None, A) for x in ring(face)] + made.wait(60)
    found = [record["action"] for record in records]
    assert found == ["act", "act", "act", "ask", "abstain", "act"]
    assert [record["label"] for record in records[:3]] == ["a", "b", "b"]


def test_someone_who_comes_while_the_motion_sensor_stays_on_is_reported(door):
    made = door(VISITS)
    records = made.say(MOTION["mqtt"], {"occupancy": True})
    for face in [A] * 25 + [None] * 30 + [A, B]:
        records += made.wait(1) + (made.say("face", face) if face else [])
    assert actions(records) == [("act", "a"), ("act", "a"), ("act", "b")]


def test_each_record_of_a_visit_is_an_event_in_home_assistant(broker, tmp_path):
    (file := tmp_path / "s.yaml").write_text(json.dumps(VISITS))
    saved = fitted_on_outputs(pair()).save(tmp_path / "a.efz")
    with serving(broker, saved, "--home-assistant", "--sources", file):
        peer = Peer(broker)
        peer.send(MOTION["mqtt"], {"occupancy": True}, "")
        for face, name in ((A, "a"), (B, "b")):
            peer.send("face", face, "")
            event = peer.next("home/event")
            assert (event["event_type"], event["new"]) == ("act", [name])


@pytest.fixture(scope="module")
def promising():
    return fitted_on_outputs(pair(decision={"max_error": 0.1}), 2000, noise=4, is_grouped=True)


@pytest.mark.parametrize("version", [2, 3])
def test_under_a_promise_only_what_was_certified_acts_and_the_rest_asks(door, promising, version):
    rule = promising.rules[""]
    assert rule.visit_looks == 4 and rule.visit_acts_again
    artifact = replace(promising, rules={"": replace(rule, visit_acts_again=version == 3)})
    made = door(VISITS, artifact)

    def look(reading):
        return made.say("readings", {"face": reading, "voice": reading}) + made.wait(1.6)

    a, b = [9, -9], [-9, 9]
    records = made.say(MOTION["mqtt"], {"occupancy": True}) + look(a) + look(b) + made.wait(20)
    assert actions(records) == [("act", "a"), ("act" if version == 3 else "ask", "b")]
    assert actions(look(a) + made.wait(20)) == [("ask", "a")]  # its looks are used up


def test_a_promise_holds_for_visits_as_they_are_run():
    artifact = simulated.fitted(simulated.CONFIG, simulated.events(400, 8, 0, jitter=0.7))
    rows = simulated.events(300, 8, 1, jitter=0.7)
    live = simulated.live_actions(artifact, rows, 8)
    assert (live == simulated.replayed_actions(artifact, rows, 8)[0]).all()
    assert live.any(axis=1).mean() > 0.6
