"""A broken sensor is not acted on, a healthy one is left alone, and neither lets a defect pass."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import edgefuse
from edgefuse.cli import cli
from edgefuse.cli.starter import EXAMPLE
from tests.helpers import problem, row_of, runtime_of, softmax
from tests.model_makers import onnx_dense
from tests.runtime.test_one_path import as_json

ASKS = "a sensor is suspect, and the others do not settle it"


@functools.cache
def fitted(n_signals=3):
    return edgefuse.fit(*problem(1200, n_signals, strength=3))


def stream(n_rows=400, n_signals=3, seed=1):
    return problem(n_rows, n_signals, seed=seed, strength=3)[1] | {"time": np.arange(n_rows) / 10}


def frozen(x, start=0):
    """Repeat a confident reading from `start` on."""
    x = x.copy()
    x[start:] = x[x[:, 0].argsort()[-len(x) // 20]]
    return x


def wrong(batch, data):
    return (batch.actions == "act") & (batch.label_indexes != data["label"])


def unguarded(artifact):
    return edgefuse.load(replace(artifact, health=None))


@pytest.fixture(scope="module")
def example():
    with np.load(EXAMPLE / "test.npz") as data:
        rows = {name: data[name][::3] for name in ("accel", "gyro", "label")}
    with edgefuse.load(edgefuse.fit(EXAMPLE / "fusion.yaml", EXAMPLE / "fit.npz")) as runtime:
        yield runtime, rows


@pytest.mark.parametrize(
    "fault, readings, said",
    [
        (np.zeros_like, ["accel", "gyro"], "accel is flat"),
        (lambda x: np.full_like(x, 16), ["accel"], "accel is flat"),
        (lambda x: x * 9.81, ["accel"], "accel is far outside"),
        (lambda x: x - np.array([0, 2, 0]), ["accel"], "accel is far outside"),
        (lambda x: x * [1, 0, 1], ["accel"], "accel is flat"),
        (lambda x: x / 9.81, ["accel"], "accel is far outside"),
        (lambda x: x[:, :1].repeat(128, axis=1), ["accel"], "accel is flat"),
        (lambda x: x + np.random.default_rng(0).normal(size=x.shape), ["accel"], "far noisier"),
    ],
)
def test_the_example_does_not_act_on_a_broken_reading(example, fault, readings, said):
    runtime, rows = example
    rows = rows | {name: fault(rows[name]) for name in readings}
    batch = runtime.decide_batch(rows)
    assert ((batch.actions == "act") & (batch.labels != rows["label"])).mean() <= 0.03
    for name in ("accel_stats", "accel_net", "both_net"):
        assert all(why.startswith("suspect: ") for why in batch.missing[name])
    decision = runtime.decide(row_of(rows, 0), site=said + readings[-1])
    assert decision.missing == next(batch.records())["missing"]
    assert said in decision.missing["accel_net"] and "accel_net" in decision.outputs


@pytest.mark.parametrize("fault", [np.negative, lambda x: x[..., [1, 0, 2]]])
def test_the_example_notices_a_sensor_that_is_mounted_wrongly(example, fault):
    runtime, rows = example
    rows = rows | {"accel": fault(rows["accel"])}
    batch = runtime.decide_batch(rows | {"time": np.random.default_rng(0).permutation(195)})
    assert ((batch.actions == "act") & (batch.labels != rows["label"])).mean() < 0.08
    assert batch.health["accel_net"].startswith("suspect: accel ")


def test_a_signal_that_is_wrong_on_half_of_the_rows_is_doubted():
    runtime, data = edgefuse.load(fitted(2)), stream(600, n_signals=2)
    data["s1"][::2] = data["s1"][::2][::-1]
    assert runtime.decide_batch(data).doubted[100:].mean() > 0.9


def test_one_far_output_does_not_outvote_the_rest():
    config, data = problem(1000, 4, 3)
    data = {name: x if name == "label" else (x / 2).clip(-7, 7) for name, x in data.items()}
    runtime, others = edgefuse.load(edgefuse.fit(config, data)), {f"s{s}": [0, 4, 0] for s in "123"}
    decision = runtime.decide(others | {"s0": [50, 0, 0]})
    assert (decision.action, decision.label) != ("act", "c0")
    assert list(decision.outputs["s0"]) == [50, 0, 0] and decision.doubted == ["s0"]
    assert runtime.decide({"s0": [50, 0, 0]}).reason == ASKS
    assert runtime.decide(others | {"s0": [0, 50, 0]}).action == "act"
    assert runtime.decide({"s0": [107, 100, 100]}).action == "act"  # only the gaps count


@pytest.mark.parametrize("kind", ["scores", "value"])
def test_a_score_far_above_any_seen_never_lets_a_defect_pass(kind):
    config, data = problem(1000, 2, 2, strength=4)
    config["signals"]["anomaly"] = {"kind": kind}
    data["anomaly"] = 3 + 3 * data["label"] + np.random.default_rng(0).normal(size=1000)
    runtime, rows = edgefuse.load(edgefuse.fit(config, data)), problem(200, 2, 2, seed=1)[1]
    rows = {"s0": rows["s0"], "s1": rows["s1"], "anomaly": np.full(200, 90.0)}
    batch = runtime.decide_batch(rows | {"time": np.arange(200)})
    assert not ((batch.actions == "act") & (batch.labels == "c0")).any()
    assert list(batch.health) == ["anomaly"]


@pytest.mark.parametrize(
    "fault, said",
    [
        (frozen, "s1 is frozen"),
        (lambda x: x[::-1], "s1 no longer agrees"),
        (lambda x: np.roll(x, 1, axis=1), "s1 no longer agrees"),
        (lambda x: 10 * x[::-1], "s1 keeps giving values far outside"),
    ],
)
def test_a_broken_signal_is_named_set_aside_and_taken_back(fault, said):
    runtime, data = edgefuse.load(fitted()), stream(600)
    data["s1"][:300] = fault(data["s1"][:300])
    decisions = [runtime.decide(row_of(data, i)) for i in range(300)]
    assert list(runtime.health) == ["s1"] and said in runtime.health["s1"]
    last = decisions[-1]
    assert last.missing == last.health == runtime.health
    assert (last.outputs["s1"] == data["s1"][299]).all()
    absent = runtime.decide(row_of(data, 299) | {"s1": None}, site="elsewhere")
    assert last.probabilities == pytest.approx(absent.probabilities) and not absent.health
    decisions += [runtime.decide(row_of(data, i)) for i in range(300, 600)]
    assert not (runtime.health or decisions[-1].missing)

    order = np.random.default_rng(0).permutation(600)  # a batch follows `time`
    batch = runtime.decide_batch({name: x[order] for name, x in data.items()})
    for i, record in zip(order, batch.records(), strict=True):
        one = decisions[i].to_dict()
        assert record == one | {"confidence": pytest.approx(one["confidence"], abs=1e-4)}
    assert wrong(runtime.decide_batch(data), data)[50:].mean() < 0.015


def test_a_file_and_a_pipe_are_watched_like_single_rows(tmp_path):
    path, data = fitted().save(tmp_path / "a.efz"), stream(200)
    data["s1"] = frozen(data["s1"])
    text = "".join(as_json(row_of(data, i)) + "\n" for i in range(200))
    (tmp_path / "rows.jsonl").write_text(text)
    expected = [r["missing"] for r in edgefuse.load(path).decide_batch(data).records()]
    for more in ([], [str(tmp_path / "rows.jsonl")]):
        done = CliRunner().invoke(cli, ["run", str(path), *more], input=text)
        assert [json.loads(line)["missing"] for line in done.stdout.splitlines()] == expected
    assert "frozen" in expected[-1]["s1"]


def test_the_watch_needs_time_in_a_batch_and_can_be_turned_off():
    data = stream()
    data["s1"] = frozen(data["s1"])
    timeless = {name: x for name, x in data.items() if name != "time"}
    assert not edgefuse.load(fitted()).decide_batch(timeless).doubted.any()
    off = edgefuse.load(fitted(), watch=False)
    assert not off.decide_batch(data).doubted.any()
    assert not any(off.decide(row_of(data, i)).missing for i in range(200)) and not off.health
    assert off.decide({"s0": [500, 0, 0, 0]}).reason == ASKS


def test_each_site_has_its_own_watch():
    data = stream(800) | {"site": np.array(["a", "b"] * 400)}
    data["s1"][1::2] = frozen(data["s1"][1::2])
    batch = edgefuse.load(fitted()).decide_batch(data)
    assert not batch.doubted[::2].any() and not batch.health_at("a")
    assert list(batch.health_at("b")) == ["s1"] and batch.health["s1"].endswith("(at b)")


def test_with_two_signals_it_asks_unless_one_shows_itself():
    runtime, data = edgefuse.load(fitted(2)), stream(n_signals=2)
    batch = runtime.decide_batch(data | {"s1": data["s1"][::-1]})
    assert set(batch.actions[50:]) == {"ask"} and "s0 and s1 no longer agree" in batch.health["s0"]
    batch = runtime.decide_batch(data | {"s1": frozen(data["s1"])})
    assert list(batch.health) == ["s1"] and (batch.actions[100:] == "act").mean() > 0.3


def test_a_signal_that_often_repeats_itself_can_still_freeze():
    rng = np.random.default_rng(0)

    def office(n_rows):
        labels = (rng.random(n_rows) < 0.3).astype(int)
        weak = {name: 1.2 * labels + rng.normal(size=n_rows) for name in ("co2", "heat", "noise")}
        return weak | {"light": labels * rng.normal(400, 50, n_rows), "label": labels}

    signals = dict.fromkeys(("co2", "heat", "noise", "light"), "scores")
    artifact = edgefuse.fit({"classes": ["empty", "used"], "signals": signals}, office(1500))
    data = office(600) | {"light": np.full(600, 420.0), "time": np.arange(600)}
    batch = edgefuse.load(artifact).decide_batch(data)
    assert wrong(batch, data)[50:].mean() < 0.03 and "light is frozen" in batch.health["light"]


def test_healthy_signals_are_left_alone_however_they_repeat():
    runtime, data = edgefuse.load(fitted()), stream(3000)
    assert not runtime.decide_batch(data).doubted.any()
    by_class = {name: x[data["label"].argsort()] for name, x in data.items() if name != "time"}
    slow = by_class | {"s1": by_class["s1"][::25].repeat(25, axis=0), "time": data["time"]}
    batch = runtime.decide_batch(slow)
    assert not batch.health and batch.used.mean() > 0.97
    quarrel = {"s0": [9, 0, 0, 0], "s1": [0, 9, 0, 0], "s2": [9, 0, 0, 0]}
    assert len({json.dumps(runtime.decide(quarrel).to_dict()) for _ in range(600)}) == 1


def test_a_reading_that_a_stream_only_keeps_is_no_new_evidence():
    runtime, data = edgefuse.load(fitted()), stream(300)
    runtime.update("s1", [12, 0, 0, 0])
    for i in range(300):
        runtime.update("s0", data["s0"][i])
        runtime.update("s2", data["s2"][i])
        assert not runtime.decide().missing
    assert not runtime.health


def line(n_rows, share, seen_by_all, seed):
    """Parts, of which `share` are defects. The first sensor sees those; the others may not."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(n_rows) < share).astype(int)
    shown = [labels, *[labels * (rng.random(n_rows) < seen_by_all)] * 2]
    signals = {
        f"s{s}": k * x + rng.normal(size=n_rows)
        for s, (k, x) in enumerate(zip((6, 3, 3), shown, strict=True))
    }
    return signals | {"label": labels, "time": np.arange(n_rows)}


@pytest.mark.parametrize("share", [0.05, 0.5])
@pytest.mark.parametrize("seen_by_all", [0, 0.9])
def test_a_run_of_defects_that_one_sensor_sees_ships_no_more(share, seen_by_all):
    config = {"classes": ["good", "defect"], "signals": dict.fromkeys(("s0", "s1", "s2"), "scores")}
    artifact = edgefuse.fit(config, line(1500, share, seen_by_all, 0))
    for in_run in (1, 0.6):
        data = line(1000, in_run, 0, 1)
        ours, today = (r.decide_batch(data) for r in (edgefuse.load(artifact), unguarded(artifact)))
        shipped, before = (wrong(b, data) & (data["label"] == 1) for b in (ours, today))
        assert not (shipped & ~before).any()


def test_a_sensor_frozen_on_good_cannot_pass_parts_by_itself():
    config = {"classes": ["good", "defect"], "signals": dict.fromkeys(("s0", "s1", "s2"), "scores")}
    artifact = edgefuse.fit(config, line(3000, 0.02, 1, 0))
    data = line(6000, 0.005, 1, 1) | {"s0": np.full(6000, -1.5)}
    ours, today = (r.decide_batch(data) for r in (edgefuse.load(artifact), unguarded(artifact)))
    absent = edgefuse.load(artifact).decide_batch(data | {"s0": np.full(6000, np.nan)})
    assert (
        wrong(ours, data)[300:].sum() <= wrong(absent, data)[300:].sum() < wrong(today, data).sum()
    )


def test_a_run_of_strangers_is_let_in_no_more():
    rng, people = np.random.default_rng(0), ["ann", "bob", "cy"]

    def scores(labels):
        return 0.6 * np.eye(4)[labels][:, :3] + rng.normal(0.2, 0.1, (len(labels), 3))

    signals = {name: {"kind": "scores", "classes": people} for name in ("face", "voice", "gait")}
    labels = rng.integers(4, size=800)
    config = {"classes": [*people, "stranger"], "unknown": "stranger", "signals": signals}
    artifact = edgefuse.fit(config, {name: scores(labels) for name in signals} | {"label": labels})
    posing = rng.integers(3, size=500)
    for shift in (0, -5):  # however poor the match, it is never raised to the range
        data = {"face": scores(np.full(500, 3)) + shift, "voice": scores(posing)}
        data |= {"gait": scores(posing), "time": np.arange(500)}
        ours, today = (r.decide_batch(data) for r in (edgefuse.load(artifact), unguarded(artifact)))
        let_in, before = ((b.actions == "act") & (b.labels != "stranger") for b in (ours, today))
        assert not (let_in & ~before).any()


@pytest.mark.parametrize("with_models", [False, True])
def test_early_exit_does_not_hide_a_frozen_first_stage(with_models, tmp_path):
    config, data = problem(1200, strength=3)
    for s, signal in enumerate(config["signals"].values()):
        signal["cost"] = {"ms": 10**s}
        if with_models:
            signal["model"] = onnx_dense(tmp_path / "m.onnx", np.eye(4))
    runtime = edgefuse.load(edgefuse.fit(config | {"fusion": {"early_exit": 0.02}}, data))
    data = stream(700)
    data["s0"] = frozen(data["s0"], start=100)
    batch = runtime.decide_batch(data)
    assert wrong(unguarded(runtime.artifact).decide_batch(data), data)[100:].mean() > 0.5
    assert wrong(batch, data)[400:].mean() < 0.02 and list(batch.health) == ["s0"]
    assert batch.skipped[:100].mean() > 0.3
    for i, record in enumerate(batch.records()):
        one = runtime.decide(row_of(data, i)).to_dict()
        assert record == one | {"confidence": pytest.approx(one["confidence"], abs=1e-4)}


def several(n_rows, seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random((n_rows, 4)) < 0.25).astype(np.float32)
    signals = {f"s{s}": 5 * labels - 3 + 1.5 * rng.normal(size=labels.shape) for s in range(3)}
    return signals | {"label": labels, "time": np.arange(n_rows)}


@functools.cache
def fitted_on_several():
    config = problem()[0] | {"multi_label": True}
    return edgefuse.fit(config, several(800, 0))


def test_with_several_labels_a_broken_signal_is_named_and_may_still_object():
    runtime, data = edgefuse.load(fitted_on_several()), several(300, 1)
    assert not runtime.decide_batch(data).doubted.any()
    data["s1"] = np.tile([6.0, -6, -6, -6], (300, 1))
    batch, today = runtime.decide_batch(data), unguarded(runtime.artifact).decide_batch(data)
    errors = [(b.acted & (b.label_matrix != data["label"]))[50:].mean() for b in (batch, today)]
    assert errors[0] < min(0.01, errors[1]) and "s1 is frozen" in batch.health["s1"]
    denied, before = ((b.acted & ~b.label_matrix)[:, 0] for b in (batch, today))
    assert not (denied & ~before).any() and batch.acted[50:, 1:].mean() > 0.7
    for i, record in enumerate(batch.records()):
        one = runtime.decide(row_of(data, i)).to_dict()
        assert record == one | {"confidence": pytest.approx(one["confidence"], abs=1e-4)}


def test_with_several_labels_a_far_output_stops_only_the_classes_that_it_contradicts():
    sure = {"s0": [4, -5, -5, -5], "s2": [4, -5, -5, -5]}
    decision = edgefuse.load(fitted_on_several()).decide(sure | {"s1": [4, 90, -5, -5]})
    assert list(decision.actions.values()) == ["act", "ask", "act", "act"]


def test_something_that_stays_in_view_and_out_of_earshot_is_one_piece_of_evidence():
    rng = np.random.default_rng(0)
    data = {f"s{s}": rng.normal(-4, 0.7, (2000, 4)) for s in range(3)} | {"time": np.arange(2000)}
    data["s0"][:, 0] += 9
    assert not edgefuse.load(fitted_on_several()).decide_batch(data).doubted.any()


def test_health_is_saved_and_holds_no_row(tmp_path):
    config, data = problem(500)
    config["signals"]["s2"] = {"kind": "probabilities"}
    artifact = edgefuse.fit(config, data | {"s2": softmax(data["s2"])})
    norms = edgefuse.load(artifact.save(tmp_path / "a.efz")).artifact.health.signals
    assert norms["s2"].outputs is None and norms["s0"].outputs.slack > 0
    assert not np.isin(
        np.float32([norms["s0"].outputs.low, norms["s0"].outputs.high]), data["s0"]
    ).any()


def test_passing_sites_do_not_wipe_what_is_known_of_a_busy_one(monkeypatch):
    monkeypatch.setattr("edgefuse.runtime.stream._MOST_SITES", 4)
    config, data = problem(600, 3, 4, strength=3)
    runtime = runtime_of(config, data)
    for i in range(200):
        runtime.decide(row_of(data, i) | {"s0": data["s0"][0]}, site="busy")
        runtime.decide(row_of(data, i), site=f"passing {i}")
    assert "is frozen" in runtime.health_at("busy")["s0"]
