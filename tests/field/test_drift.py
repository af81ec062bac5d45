import json

import numpy as np
import pytest

import edgefuse
from bench import drift
from edgefuse.field.live import LiveMonitor
from tests.field.helpers import everyone, live
from tests.helpers import cli, loss_on, problem, row_of


def knocked(n_rows, seed):
    """Rows from a site where the sensor s1 has begun to mistake each class for the next."""
    data = problem(n_rows, seed=seed)[1]
    return data | {"s1": 2 * np.roll(data["s1"], 1, axis=1)}


def test_a_jump_in_errors_is_caught_early():
    delays = [drift.labels_until_alarm(*drift.jump(seed)) - 3000 for seed in range(10)]
    assert min(delays) > 0 and max(delays) < 855 / 2


@pytest.mark.parametrize("gap", [0, 0.03])
def test_healthy_labels_and_a_small_gap_raise_no_alarm(gap):
    assert not any(drift.labels_until_alarm(*drift.healthy(20_000, s, gap)) for s in range(5))


def test_a_fleet_names_the_site_the_band_and_the_signal(fitted, tmp_path):
    logs = [tmp_path / "a.db", tmp_path / "b.db"]
    live(fitted, logs[0], problem(2000, seed=1)[1], site="good")
    live(fitted, logs[1], knocked(2000, 2), site="bad", task="sort")
    assert "No drift" in cli("monitor", logs[0]).stdout
    sites = json.loads(cli("monitor", *logs, "--json", "--band", 5, status=1).stdout)["sites"]
    assert (sites["good"]["drifting"], sites["bad"]["drifting"]) == (False, True)
    (alarm,) = sites["bad"]["tasks"]["sort"]["alarms"]
    assert alarm["signal"] == "s1" and alarm["observed"] < alarm["claimed"] - 0.1
    assert alarm["band"][1] - alarm["band"][0] == pytest.approx(0.05)
    assert sites["good"]["ece"] < 0.04 and len(sites["good"]["periods"]) > 1
    assert "'s1' moved most" in cli("monitor", *logs, status=1).stdout


@pytest.mark.parametrize("spot_check", [0, 0.2])
def test_reporting_only_the_wrong_actions_raises_no_alarm(log, spot_check):
    config, data = problem(3000)
    artifact = edgefuse.fit(config | {"decision": {"spot_check": spot_check}}, data)
    live(artifact, log, problem(10_000, seed=1)[1], lambda asked, right: asked | ~right)
    site = edgefuse.monitor(log).sites["default"]
    assert not site.drifting and site.ece < 0.04
    assert site.counts["volunteered"] == site.counts["volunteered_wrong"] > 50


def test_no_outcome_and_unchallenged_are_not_counted_as_right(fitted, log):
    batch = live(fitted, log, problem(300)[1], lambda asked, right: asked & False)
    for id in batch.ids[:100]:
        edgefuse.feedback(log, id, "unchallenged")
    site = edgefuse.monitor(log).sites["default"]
    assert [site.counts[key] for key in ("checked", "unchallenged", "no_outcome")] == [0, 100, 200]
    assert site.ece is None and not site.bands


def test_shifts_show_with_no_labels(fitted, log):
    data = problem(1000, seed=1)[1]
    data["s0"][::2] = np.nan
    live(fitted, log, data | {"s2": data["s2"] / 5}, lambda asked, right: asked & False)
    missing, shifted = edgefuse.monitor(log).sites["default"].warnings
    assert "'s0' is missing from 50%" in missing and "'s2' have shifted" in shifted


@pytest.mark.parametrize(("watch", "test"), [(False, "confidence"), (True, "sensor")])
def test_the_alarm_runs_live(fitted, log, watch, test):
    data, monitor, alarms = knocked(600, 1), LiveMonitor(log), []
    # s1 is blind too. Under some other draws of the spot checks, that alarm comes first.
    with edgefuse.load(fitted, log=log, watch=watch, seed=1) as runtime:
        for i, label in enumerate(data["label"]):
            if (decision := runtime.decide(row_of(data, i))).action == "ask":
                alarms.append(monitor.feedback(decision.id, "corrected", f"c{label}"))
    assert [(alarm.test, alarm.signal) for alarm in alarms if alarm] == [(test, "s1")]


def test_recalibrating_corrects_only_the_site_that_drifted(fitted, log, tmp_path):
    data = problem(5000, seed=1)[1]
    live(fitted, log, data, site="good")
    live(fitted, log, data | {n: 3 * data[n] for n in ("s0", "s1", "s2")}, site="bright")
    assert edgefuse.monitor(log).sites["bright"].drifting
    assert "New corrections: 1" in cli("recalibrate", fitted, log, "-o", tmp_path / "b.efz").stdout
    test = problem(3000, seed=2)[1]
    bright = test | {n: 3 * test[n] for n in ("s0", "s1", "s2")}
    old, new = edgefuse.load(fitted), edgefuse.load(tmp_path / "b.efz", site="bright")
    assert loss_on(new, bright) < 1.1 * loss_on(old, test) < 0.8 * loss_on(old, bright)
    for site in ("good", "never heard of"):
        row = row_of(test, 0)
        assert new.decide(row, site=site).confidence == old.decide(row).confidence
    live(tmp_path / "b.efz", log, bright, site="bright")
    assert not edgefuse.monitor(log).drifting


def test_recalibrating_renews_a_promise():
    config, data = problem(2000)
    artifact = edgefuse.fit(config | {"decision": {"max_error": 0.05}}, data)
    after = edgefuse.recalibrate(artifact, problem(2000, seed=1, strength=1.2)[1], site="fog")
    test, errors = problem(20_000, seed=2, strength=1.2)[1], []
    for one in (artifact, after.artifact):
        batch = edgefuse.load(one, site="fog").decide_batch(test)
        errors.append((batch.label_indexes != test["label"])[batch.actions == "act"].mean())
    assert errors[0] > 0.15 and errors[1] < 0.06


def test_too_few_rows_change_nothing(fitted):
    result = edgefuse.recalibrate(fitted, knocked(10, 0))
    assert not result.artifact.corrections and "at least 20" in result.outcomes[0].warnings[0]


def test_gas_sensors_drift(shared_data, log):
    folder = shared_data / "problems/gas"
    artifact = edgefuse.fit(folder / "fusion.yaml", folder / "fit.npz")
    live(artifact, log, dict(np.load(folder / "test.npz")), everyone)
    sites = edgefuse.monitor(log).sites
    for site in ("batch3", "batch6", "batch8"):
        before, after = drift.recalibrated(folder, site, seed=0)
        assert sites[site].drifting and after <= before / 2
