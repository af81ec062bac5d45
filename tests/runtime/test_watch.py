"""Each special case and tuned constant of the watch, with a stream that goes wrong without it.

The watch is given evidence directly: signals with known log-likelihoods, in any order of classes.
"""

import functools

import numpy as np
import pytest

import edgefuse
from edgefuse.fusion.outputs import Outputs
from edgefuse.health.veto import DROPPED, FAR, OBJECTING
from edgefuse.health.watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore:.*as if it was trained on them")


def logits(rng, labels, strength=3, n_classes=4):
    noise = rng.normal(size=(len(labels), n_classes))
    return strength * (strength * np.eye(n_classes)[labels] + noise)


def signals(labels, strengths=(3, 3, 3), seed=1, n_classes=4):
    rng = np.random.default_rng(seed)
    return {f"s{s}": logits(rng, labels, own, n_classes) for s, own in enumerate(strengths)}


def classes(n_rows, run=1, seed=1, n_classes=4):
    """Return labels that are drawn afresh every `run` rows."""
    return np.random.default_rng([seed, 1]).integers(n_classes, size=n_rows).repeat(run)[:n_rows]


def fit(data, labels, **keys):
    config = {
        "classes": [f"c{k}" for k in range(labels.max() + 1)],
        "signals": {name: {"kind": "logits", **keys} for name in data},
    }
    return edgefuse.fit(config, data | {"label": labels})


@functools.cache
def fitted(strengths=(3, 3, 3), n_classes=4):
    labels = classes(1000, seed=0, n_classes=n_classes)
    return fit(signals(labels, strengths, 0, n_classes), labels)


def states(artifact, data, odd=None, cuts=()):
    """Return the state that is in force on each row. The watch gets them in pieces, at `cuts`."""
    values = [np.float32(x).reshape(len(x), -1) for x in data.values()]
    evidence, quality = artifact.fuser.alone(Outputs(values, len(values[0])))
    watch = Watch(artifact.config, artifact.fuser, artifact.health)
    found = []
    for rows in np.split(np.arange(len(quality)), cuts):
        promised = [watch.state] * min(watch.rows_until_update, len(rows))
        codes = None if odd is None else odd[rows]
        runs = watch.observe(evidence[:, rows], quality[rows] > 0, codes)
        own = [state for n_rows, state in runs for _ in range(n_rows)]
        assert len(own) == len(rows) and own[: len(promised)] == promised
        found += own
    return found


def share(found, field):
    return np.mean([bool(getattr(state, field)) for state in found])


def first(found, field):
    return next((row for row, state in enumerate(found) if getattr(state, field)), np.inf)


def slow(x, every):
    return x[::every].repeat(every, axis=0)[: len(x)]


def shuffled(x):
    return np.random.default_rng(2).permutation(x)


@pytest.mark.parametrize("seed", range(6))
def test_it_does_not_matter_how_the_rows_are_cut_up(seed):
    rng = np.random.default_rng(seed)
    data = signals(classes(7000, run=seed + 1, seed=seed), seed=seed)
    odd = np.zeros((7000, 3), int)
    faults = [shuffled, lambda x: slow(x, 7000), lambda x: slow(x, 40), lambda x: x * np.nan]
    for fault in faults * 2:
        x, start = data[f"s{rng.integers(3)}"], rng.integers(6500)
        x[start : start + 400] = fault(x[start : start + 400])
        odd[rng.integers(6900) + np.arange(rng.integers(60)), rng.integers(3)] = FAR
    whole = states(fitted(), data, odd)
    assert 0.05 < share(whole, "doubts") < 0.8
    for cuts in (np.sort(rng.integers(7000, size=20)), np.arange(0, 7000, 7)):
        assert states(fitted(), data, odd, cuts) == whole


def test_a_slow_sensor_that_lags_each_change_a_little_is_trusted():
    data = signals(classes(1500, run=13), (3, 3))
    data["s1"] = slow(data["s1"], 8)
    assert share(states(fitted((3, 3)), data), "doubts") < 0.03


def test_a_sensor_too_slow_for_its_world_is_doubted_but_not_called_broken():
    data = signals(classes(1500, run=11))
    data["s1"] = slow(data["s1"], 40)
    found = states(fitted(), data)[200:]
    assert share(found, "doubts") > 0.5 and not share(found, "alarms")


def test_a_slow_sensor_has_no_alarm_while_it_waits_for_its_second_reading():
    data = signals(classes(110))
    data["s1"] = slow(data["s1"], 110)
    found = states(fitted(), data)
    assert share(found, "problems") and not share(found, "alarms")


def test_one_outage_does_not_excuse_the_next():
    data = signals(classes(1600))
    data["s1"][:400] = data["s1"][0]
    data["s1"][1300:] = data["s1"][0]
    assert "is frozen" in states(fitted(), data)[-1].alarms["s1"]


def test_a_signal_cannot_contradict_a_class_that_it_could_not_tell_in_fitting():
    def rows(labels):  # two of three take the last class for the first
        return signals(np.where(labels == 3, 0, labels)) | signals(labels, (4,), seed=2)

    labels = np.random.default_rng(0).choice(4, 600, p=[0.5, 0.2, 0.2, 0.1])
    artifact = fit(rows(labels), labels, calibrator="temperature")
    assert not share(states(artifact, rows(np.full(500, 3))), "doubts")


def wrong_in_spells(n_rows, length, every, seed):
    labels = classes(n_rows, seed=seed)
    data = signals(labels, seed=seed)
    in_spell = np.arange(n_rows) % every < length
    data["s0"][in_spell] = shuffled(data["s0"])[in_spell]
    return data, labels


def test_spells_of_error_that_fitting_saw_raise_no_alarm():
    artifact = fit(*wrong_in_spells(2000, 32, 320, seed=0))
    assert not share(states(artifact, wrong_in_spells(2000, 32, 320, seed=1)[0]), "alarms")


def test_a_long_fault_among_the_fit_rows_does_not_switch_the_watch_off():
    artifact = fit(*wrong_in_spells(6000, 800, 6000, seed=0))
    assert first(states(artifact, wrong_in_spells(400, 400, 400, seed=1)[0]), "alarms") < 200


def test_when_every_signal_is_broken_none_is_believed():
    data = signals(classes(600), (4, 3, 2.5))
    data = {name: np.roll(x, 7 * s, axis=0) for s, (name, x) in enumerate(data.items())}
    found = states(fitted((4, 3, 2.5)), data)[50:]
    assert all(len(state.doubts) == 3 and not state.problems for state in found)


def test_one_wild_row_is_no_fault():
    data = signals(classes(400), (6, 6, 6))
    data["s1"][::96] = np.roll(data["s1"][::96], 1, axis=1)
    assert not share(states(fitted((6, 6, 6)), data), "doubts")


def test_chance_never_adds_up_against_signals_that_say_little():
    strengths = (0.4, 0.4, 0.4)
    assert not share(states(fitted(strengths), signals(classes(20_000), strengths)), "doubts")


def test_a_frozen_signal_is_found_though_rounding_moves_it_a_little():
    data = signals(classes(300))
    data["s0"] = data["s0"][0] * np.random.default_rng(0).normal(1, 1e-6, (300, 4))
    assert "is frozen" in states(fitted(), data)[-1].alarms["s0"]


def test_a_slow_sensor_whose_waits_vary_is_not_frozen():
    data = signals(classes(2000))
    rows = np.arange(2000)
    data["s1"] = data["s1"][np.where(rows % 256 < 24, rows, rows // 256 * 256 + 24)]
    assert not share(states(fitted(), data)[300:], "alarms")


def test_a_fault_among_weak_signals_is_looked_into_before_it_is_sure():
    delays = []
    for seed in range(24):
        data = signals(classes(900, seed=seed), (1, 1, 1), seed)
        start = 480 + 2 * seed
        data["s1"][start:] = shuffled(data["s1"])[start:]
        delays.append(first(states(fitted((1, 1, 1)), data), "doubts") - start)
    assert np.mean(delays) < 125


def test_a_quarrel_that_only_jitters_is_one_piece_of_evidence():
    rng = np.random.default_rng(0)
    data = {f"s{s}": 9 * np.eye(4)[s % 2] + rng.normal(0, 0.02, (2000, 4)) for s in range(3)}
    assert not share(states(fitted(), data), "doubts")


def test_a_fault_is_found_at_once_whether_it_is_there_from_the_start_or_comes_later():
    for start, within in ((0, 32), (48, 48), *((row, 80) for row in range(480, 528, 8))):
        data = signals(classes(700))
        data["s1"][start:] = shuffled(data["s1"])[start:]
        found = states(fitted(), data)
        assert start < first(found, "doubts") <= start + within - 16
        assert first(found, "alarms") <= start + within


def test_recovery_takes_no_longer_after_a_long_fault():
    data = signals(classes(3100))
    data["s1"][:3000] = shuffled(data["s1"])[:3000]
    found = states(fitted(), data)
    assert found[2999].alarms and found[-1].is_calm


def test_a_brief_fault_is_doubted_without_an_alarm():
    data = signals(classes(96))
    data["s1"][:16] = shuffled(data["s1"])[:16]
    found = states(fitted(), data)
    assert share(found, "doubts") and not share(found, "alarms")


def test_two_that_disagree_are_both_doubted_though_one_fitted_less_well():
    data = signals(classes(300), (3, 2))
    data["s1"] = shuffled(data["s1"])
    found = states(fitted((3, 2)), data)[50:]
    assert all(len(state.doubts) == 2 and not state.problems for state in found)


def test_a_run_of_one_class_that_one_signal_alone_sees_raises_no_alarm():
    for strengths in ((3, 3), (3, 3, 3)):
        data = signals(np.zeros(600, int), strengths) | signals(np.ones(600, int), (3,), seed=2)
        found = states(fitted(strengths), data)
        assert share(found, "doubts") > 0.9 and not share(found, "alarms")


def test_a_long_run_of_one_class_does_not_hide_the_fault_behind_it():
    labels = np.r_[np.zeros(3000, int), classes(600)]
    data = signals(labels) | signals((labels + 1) % 4, (3,), seed=2)
    assert states(fitted(), data)[-1].doubts == {0: DROPPED}


def test_a_frozen_signal_keeps_its_veto_while_the_others_mostly_name_one_class():
    mostly_one = np.random.default_rng(0).choice(4, 400, p=[0.85, 0.05, 0.05, 0.05])
    for labels, degree in ((mostly_one, OBJECTING), (classes(400), DROPPED)):
        data = signals(labels) | {"s0": np.tile([0.0, 9, 0, 0], (400, 1))}
        assert states(fitted(), data)[-1].doubts == {0: degree}


def test_a_signal_that_never_repeated_itself_is_unconfirmed_after_a_long_wait():
    data = signals(np.zeros(400, int))
    data["s1"][:] = [9, 0, 0, 0]
    assert 256 <= first(states(fitted(), data), "doubts") <= 320


def test_a_signal_that_rested_at_one_value_in_fitting_may_do_so_for_long():
    def rows(labels):
        data = signals(labels)
        data["s1"][labels == 0] = [9, 0, 0, 0]
        return data

    labels = classes(1000)
    assert not share(states(fit(rows(labels), labels), rows(np.zeros(800, int))), "doubts")


@pytest.mark.parametrize(
    "rows, has_alarm",
    [(slice(None, None, 8), False), (slice(192, 208), False), (slice(None, None, 3), True)],
)
def test_odd_readings_raise_an_alarm_only_if_they_are_common_and_last(rows, has_alarm):
    odd = np.zeros((400, 3), int)
    odd[rows, 1] = FAR
    odd[80:96, 1] |= rows.step is None
    assert bool(share(states(fitted(), signals(classes(400)), odd), "alarms")) == has_alarm


def test_weak_signals_with_nothing_to_go_on_are_not_doubted():
    noise = {f"s{s}": np.random.default_rng(s).normal(0, 0.4, (20_000, 4)) for s in range(3)}
    assert not share(states(fitted((0.4, 0.4, 0.4)), noise), "doubts")
