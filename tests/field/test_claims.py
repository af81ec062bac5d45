"""The monitor's tests of promises and classes, its warnings, and several labels in a log."""

import csv
import io
import json

import numpy as np
import pytest

import edgefuse
from bench.drift import BLIND, LINE, RULES, defects_until_alarm, fitted_line, monitored, parts
from edgefuse.field.live import LiveMonitor
from edgefuse.field.log.export import export_csv
from edgefuse.field.log.feedback import Outcome, record_outcomes
from edgefuse.field.log.labelled import read_sample
from tests.field.helpers import everyone, live, nobody, rows_of
from tests.helpers import cli, one_signal, problem, row_of


def alarms_in(log, site="default"):
    return [(alarm.test, alarm.label) for alarm in edgefuse.monitor(log).sites[site].alarms]


@pytest.fixture(scope="module")
def lines():
    return {rule: fitted_line(rule, 0) for rule in RULES}


@pytest.mark.parametrize("rule", RULES)
def test_a_camera_that_calls_every_part_good_is_caught_within_20_defects(lines, rule, log):
    assert 0 < defects_until_alarm(lines[rule], 0, log, "like good parts") <= 20
    assert ("max_miss" if rule == "max_miss" else "missed", "defect") in alarms_in(log)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("blind", list(BLIND)[1:])
def test_so_is_one_that_is_blind_in_any_other_way(lines, rule, blind, log):
    assert defects_until_alarm(lines[rule], 0, log, blind, n_healthy=100) <= 20
    alarms = edgefuse.monitor(log).sites["default"].alarms
    assert {alarm.signal for alarm in alarms} == {"camera"}


def test_monitor_says_what_a_camera_that_says_nothing_either_way_has_done(lines, log):
    monitored(lines["default"], parts(7000, 1, blind_from=0, blind="stuck midway"), log)
    printed = cli("monitor", log, status=1).stdout
    assert (
        "labelled positives of 'defect' were missed" in printed and "'camera' moved most" in printed
    )
    assert "'camera' no longer tells the classes apart" in printed


def test_a_blind_signal_is_named_as_feedback_arrives(lines, log):
    rows = parts(600, 1, 0.05, blind_from=100, blind="flickering past midway")
    with edgefuse.load(lines["costs"], log=log) as runtime:
        ids = runtime.decide_batch(rows).ids
    outcomes = list(map(Outcome, ids, ["corrected"] * 600, np.take(runtime.classes, rows["label"])))
    monitor = LiveMonitor(log)
    found = [one for i in range(0, 600, 20) for one in monitor.record(outcomes[i : i + 20])]
    assert ("blind", "camera") in [(alarm.test, alarm.signal) for _, _, alarm in found]


def test_a_signal_is_not_blind_when_only_classes_that_it_always_confused_come(log):
    def rows(shares, seed):
        rng = np.random.default_rng(seed)
        label = rng.choice(3, 2000, p=shares)
        x = 5 * np.array([[1, 0, 0], [0, 1, 1], [0, 1, 1]])[label] + rng.normal(size=(2000, 3))
        return {"x": x, "label": label}

    artifact = edgefuse.fit(one_signal("logits", "abc"), rows([0.9, 0.05, 0.05], 0))
    live(artifact, log, rows([0, 0.5, 0.5], 1), everyone)
    assert ("blind", None) not in alarms_in(log)


def test_a_healthy_line_at_its_declared_prior_has_no_alarm_and_no_shift(log, tmp_path):
    artifact = fitted_line("max_miss", 0)
    site = monitored(artifact, parts(8000, 1), log)
    assert not (site.alarms or site.warnings or site.sensors)
    assert "shifted" in monitored(artifact, parts(2000, 1, 0.5), tmp_path / "b.db").warnings[0]


def test_a_promise_is_tested_though_the_confidence_is_within_its_tolerance(log):
    config, data = problem(4000, strength=3)
    artifact = edgefuse.fit(config | {"decision": {"max_error": 0.01}}, data)
    rows = problem(3000, seed=1, strength=3)[1]
    rows["label"][::40] = (rows["label"][::40] + 1) % 4
    live(artifact, log, rows, everyone)
    assert alarms_in(log) == [("max_error", None)]


def test_labels_on_the_shipped_parts_alone_do_not_make_every_defect_a_miss(log):
    live(fitted_line("max_miss", 0), log, parts(6000, 1, 0.3), lambda asked, right: ~asked)
    assert ("max_miss", "defect") not in alarms_in(log)


def test_spot_checks_are_enough_to_catch_a_miss_as_feedback_arrives(log):
    config = LINE | {"prior": [0.9, 0.1]}
    config["decision"] = {"spot_check": 0.2, **RULES["max_miss"]}
    rows, monitor = parts(4000, 1, 0.1, blind_from=1000), LiveMonitor(log)
    with edgefuse.load(edgefuse.fit(config, parts(1000, 0, 0.3)), log=log) as runtime:
        batch = runtime.decide_batch(rows)
    asked = np.flatnonzero(batch.actions == "ask")
    outcomes = [Outcome(batch.ids[i], "corrected", batch.classes[rows["label"][i]]) for i in asked]
    found = [one for i in range(0, len(asked), 25) for one in monitor.record(outcomes[i : i + 25])]
    assert ("max_miss", "defect") in [(alarm.test, alarm.label) for _, _, alarm in found]


def test_frames_of_one_event_count_as_one_label(fitted, log):
    rng, events = np.random.default_rng(0), problem(400, seed=1)[1]
    frames = {name: x.repeat(12, axis=0) for name, x in events.items()}
    for name in ("s0", "s1", "s2"):
        frames[name] += rng.normal(0, 0.05, frames[name].shape)
    live(fitted, log, frames, everyone)
    assert not alarms_in(log)
    live(fitted, log, frames | {"label": (frames["label"] + 1) % 4}, everyone)
    assert alarms_in(log) == [("confidence", None)]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_broken_sensor_is_named_logged_and_not_fitted_on(fitted, log, one_by_one):
    data = problem(400, seed=1)[1] | {"time": np.arange(400.0)}
    data["s1"][100:] = data["s1"][100]
    with edgefuse.load(fitted, log=log, site="dock") as runtime:
        if one_by_one:
            ids = [runtime.decide(row_of(data, i)).id for i in range(400)]
        else:
            ids = runtime.decide_batch(data).ids
    assert list(edgefuse.monitor(log).sites["dock"].sensors) == ["s1"]
    assert "Broken sensor at dock: s1 is frozen" in cli("monitor", log, status=1).stdout
    last = rows_of(log)[-1]
    assert json.loads(last["missing"])["s1"].startswith("suspect")
    assert np.frombuffer(last["outputs"], "<f4")[4:8] == pytest.approx(data["s1"][100])
    record_outcomes(log, map(Outcome, ids, ["corrected"] * 400, map("c{}".format, data["label"])))
    present = read_sample(log, runtime.artifact).outputs.present
    assert present[:100].all() and present[-200:].tolist() == [[True, False, True]] * 200
    live(fitted, log, problem(50, seed=2)[1], nobody, site="dock")
    assert not edgefuse.monitor(log).sites["dock"].sensors


def test_an_alarm_stands_until_its_own_site_is_corrected(fitted, log):
    data = problem(1500, seed=1)[1]
    bright = data | {name: 3 * data[name] for name in ("s0", "s1", "s2")}
    for site in ("a", "b"):
        live(fitted, log, bright, everyone, site=site)
    artifact = fitted
    for corrected, expected in (("a", [False, True]), ("c", [False, True]), ("b", [False, False])):
        artifact = edgefuse.recalibrate(artifact, bright, site=corrected).artifact
        for site in ("a", "b"):
            live(artifact, log, {name: x[:5] for name, x in bright.items()}, nobody, site=site)
        assert [bool(alarms_in(log, site)) for site in ("a", "b")] == expected


def test_rows_outlive_an_enrolment_and_a_removal(log, tmp_path):
    rng = np.random.default_rng(0)
    centres, label = rng.normal(size=(5, 16)), np.arange(200) % 4
    np.savez(tmp_path / "g.npz", x=centres[:3], label=[0, 1, 2])
    config = one_signal("embedding", "abcz", gallery=tmp_path / "g.npz") | {"unknown": "z"}
    data = {"x": centres[label] + 0.3 * rng.normal(size=(200, 16)), "label": label}
    live(first := edgefuse.fit(config, data), log, data, everyone)
    later = edgefuse.enroll(edgefuse.enroll(first, "d", {"x": centres[4:]}), "a", remove=True)
    before, after = (read_sample(log, one) for one in (first, later))
    assert after.outputs.present.all() and not after.outdated.any()
    assert (after.outputs.values[0][:, :2] == before.outputs.values[0][:, 1:]).all()
    assert (after.outputs.values[0].argmax(axis=1) != 2).all()
    assert after.labels.tolist() == (label - 1).tolist() and "50 labelled rows" in after.notes[0]


def test_rows_still_train_the_signals_that_did_not_change(fitted, log):
    config, data = problem(100)
    live(fitted, log, data, everyone)
    config["signals"]["s1"]["kind"], config["signals"]["s3"] = "scores", {"kind": "logits"}
    rows = read_sample(log, edgefuse.fit(config), strict=False)
    assert rows.outdated.tolist() == [[False, True, False, True]] * 100
    assert (rows.outputs.present == ~rows.outdated).all() and "but 's1'" in rows.notes[0]


YARD = {"classes": ["person", "pet", "a;b"], "signals": {"x": "logits"}, "multi_label": True}


def yard(n_rows, seed):
    rng = np.random.default_rng(seed)
    label = (rng.random((n_rows, 3)) < [0.4, 0.3, 0.05]).astype(np.float32)
    return {"x": 8 * label - 4 + 2 * rng.normal(size=label.shape), "label": label}


def answered(artifact, log, data):
    with edgefuse.load(artifact, log=log) as runtime:
        ids = runtime.decide_batch(data).ids
    record_outcomes(log, map(Outcome, ids, ["corrected"] * len(ids), data["label"]))


def test_several_labels_through_the_log_feedback_and_export(log):
    x = np.array([[9, -9, 9], [9, 0.1, -9], [-9, -9, -9], [np.nan] * 3])
    with edgefuse.load(edgefuse.fit(YARD, yard(500, 0)), log=log) as runtime:
        decisions = [runtime.decide({"x": row}) for row in x]
        runtime.decide_batch({"x": x})
    rows = rows_of(log, "label, action, missing, outputs, extras")
    assert rows[:4] == rows[4:] and rows[3]["label"] is None
    assert [json.loads(row["label"]) for row in rows[:3]] == [d.labels for d in decisions[:3]]
    text = "id,outcome,label\n1,confirmed,\n2,corrected,pet;PERSON\n3,corrected,[]\n"
    cli("feedback", log, "-", stdin=text)
    edgefuse.feedback(log, 4, "corrected", {"pet": 1})
    with pytest.raises(edgefuse.DataError, match="not a class"):
        edgefuse.feedback(log, 5, "corrected", ["cat"])
    export_csv(log, exported := io.StringIO())
    rows = list(csv.DictReader(exported.getvalue().splitlines()))
    truth = [json.loads(row["true_label"]) for row in rows[:4]]
    assert truth == [["person", "a;b"], ["person", "pet"], [], {"pet": 1}]
    assert json.loads(rows[1]["probabilities"]) == pytest.approx(decisions[1].probabilities)


def test_several_labels_are_fitted_from_a_log_and_monitored_by_class(log):
    data = yard(600, 0)
    data["label"][::3, 1] = np.nan
    answered(edgefuse.fit(YARD), log, data)
    found, direct = (edgefuse.fit(YARD, source) for source in (log, data))
    test = yard(2000, 1)
    probabilities = [edgefuse.load(one).decide_batch(test).probabilities for one in (found, direct)]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-3)
    answered(found, log, test)
    site = edgefuse.monitor(log).sites["default"]
    assert not site.alarms and site.ece < 0.03
    blind = yard(400, 2)
    blind["x"][:, 2] -= 8 * blind["label"][:, 2]
    answered(found, log, blind)
    assert alarms_in(log) == [("missed", "a;b")]
