"""Data frames: named features, lists of readings, single rows, and a frame of decisions."""

import io
import json

import numpy as np
import pandas
import pytest

import edgefuse
from edgefuse.data import read_stream
from tests.helpers import cli, one_signal
from tests.media.makers import with_properties
from tests.model_makers import onnx_dense

NAMES = ["temp", "vib", "amps"]
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=300)
TABLE = pandas.DataFrame(3 * np.eye(3)[LABELS] + RNG.normal(size=(300, 3)), columns=NAMES)
SWAPPED = TABLE[["vib", "temp", "amps"]]


@pytest.fixture
def model(tmp_path):
    return onnx_dense(tmp_path / "m.onnx", np.eye(3, dtype=np.float32))


@pytest.fixture(params=["a model", "logits", "an embedding"])
def config(request, model):
    if request.param == "an embedding":
        np.savez(gallery := model.with_name("g.npz"), x=np.eye(3), label=[0, 1, 2])
        return one_signal("embedding", "abc", gallery=gallery)
    return one_signal("logits", "abc", **{"model": model} if request.param == "a model" else {})


def test_features_are_matched_by_name_in_every_interface(config, tmp_path):
    path = edgefuse.fit(config, {"x": TABLE, "label": LABELS}).save(tmp_path / "a.efz")
    runtime = edgefuse.load(path, watch=False)
    expected = runtime.decide_batch({"x": TABLE.to_numpy()}).probabilities
    assert np.mean(expected.argmax(axis=1) == LABELS) > 0.9

    rows, parts = [row for _, row in SWAPPED.iterrows()], SWAPPED.add_prefix("x.")
    parts.to_csv(tmp_path / "a.csv", index=False)
    lines = "".join(json.dumps({"x": dict(row)}) + "\n" for row in rows)
    (tmp_path / "a.jsonl").write_text(lines)
    batches = [{"x": x} for x in (SWAPPED, SWAPPED.assign(id="a"), rows, list(map(dict, rows)))]
    for batch in (*batches, parts, tmp_path / "a.csv", tmp_path / "a.jsonl"):
        np.testing.assert_allclose(runtime.decide_batch(batch).probabilities, expected, atol=1e-5)

    row = rows[0]
    singles = [{"x": x} for x in (row, dict(row), SWAPPED[:1], lambda: row, row.rename(str.upper))]
    singles += [
        parts.iloc[0],
        next(read_stream(io.BytesIO(lines.encode()), runtime.artifact.config))[0],
    ]
    runtime.update("x", row)
    for readings in (*singles, None):
        np.testing.assert_allclose(runtime.decide(readings).probabilities, expected[0], atol=1e-5)


def test_a_feature_that_is_lacking_is_named(config):
    runtime = edgefuse.load(edgefuse.fit(config, {"x": TABLE, "label": LABELS}))
    other = TABLE.rename(columns={"vib": "hum"})
    for call in (
        lambda: runtime.decide({"x": other.iloc[0]}),
        lambda: runtime.update("x", other.iloc[0]),
        lambda: runtime.decide_batch({"x": other}),
        lambda: runtime.decide_batch({"x": pandas.concat([TABLE, TABLE.vib], axis=1)}),
    ):
        with pytest.raises(edgefuse.DataError, match="needs one called 'vib'"):
            call()


def test_names_hold_for_later_files_refits_and_logs(model, tmp_path):
    config, swapped = one_signal("logits", "abc", model=model), {"x": SWAPPED, "label": LABELS}
    TABLE.add_prefix("x.").assign(label=LABELS).to_csv(tmp_path / "a.csv", index=False)
    first = edgefuse.fit(config, tmp_path / "a.csv", swapped)
    asking = edgefuse.fit(config | {"decision": {"spot_check": 1}}, tmp_path / "a.csv")
    with edgefuse.load(asking, log=(log := tmp_path / "audit.db")) as runtime:
        ids = runtime.decide_batch({"x": SWAPPED}).ids
    answers = pandas.DataFrame(
        {"id": ids, "outcome": "corrected", "label": np.array([*"abc"])[LABELS]}
    )
    answers.to_csv(tmp_path / "answers.csv", index=False)
    cli("feedback", log, tmp_path / "answers.csv")
    for artifact in (first, edgefuse.fit(config, swapped, from_=first), edgefuse.fit(config, log)):
        assert artifact.config.features == {"x": tuple(NAMES)}
        assert np.mean(edgefuse.load(artifact).decide_batch(swapped).label_indexes == LABELS) > 0.9
    assert "features" not in config
    onnx_dense(model, np.eye(3, dtype=np.float32)[[1, 0, 2]])  # trained anew, on the other order
    assert edgefuse.fit(config, swapped, from_=first).config.features == {"x": tuple(SWAPPED)}


def test_a_models_output_as_a_frame_goes_by_its_labels(model):
    with_properties(model, names=NAMES)
    config = one_signal("logits", "abc", model=model, map=dict(zip("abc", NAMES, strict=True)))
    artifact = edgefuse.fit(config, {"x.output": SWAPPED, "label": LABELS})
    found = edgefuse.load(artifact).decide_batch({"x": TABLE.to_numpy()})
    assert artifact.config.features == {} and np.mean(found.label_indexes == LABELS) > 0.9


def test_a_series_by_class_is_read_by_name_in_a_batch():
    runtime = edgefuse.load(edgefuse.fit(one_signal("logits", "abc")))
    assert runtime.decide_batch({"x": [pandas.Series({"c": 9, "a": 0, "b": 0})]}).labels[0] == "c"


@pytest.mark.parametrize("has_model", [True, False])
def test_a_list_of_readings_is_one_input(model, has_model, tmp_path):
    keys = {"model": model, "input": {"mean": [1, 2, 3], "std": 2}} if has_model else {}
    frame = SWAPPED.assign(label=LABELS, note="ignored")
    listed = edgefuse.fit(one_signal("logits", "abc", reads=NAMES, **keys), frame)
    runtime = edgefuse.load(listed.save(tmp_path / "a.efz"), watch=False)
    whole = {"x": TABLE.to_numpy(), "label": LABELS}
    plain = edgefuse.load(edgefuse.fit(one_signal("logits", "abc", **keys), whole))
    expected = plain.decide_batch(whole).probabilities
    np.testing.assert_allclose(runtime.decide_batch(frame).probabilities, expected, atol=1e-4)

    row = dict(TABLE.iloc[0])
    for name in NAMES:
        runtime.update(name, row[name])
    for readings in (row, row | {"vib": lambda: row["vib"]}, frame.iloc[0], frame[:1], None):
        np.testing.assert_allclose(runtime.decide(readings).probabilities, expected[0], atol=1e-4)
    for gap in (row | {"vib": None}, row | {"vib": np.nan}, {"temp": 1.0, "amps": 2.0}):
        assert runtime.decide(gap).missing == {"x": "absent"}
        assert runtime.decide_batch(pandas.DataFrame([gap])).missing["x"].tolist() == ["absent"]
    assert edgefuse.evaluate(listed, frame).fused.accuracy > 0.9
    assert edgefuse.profile(listed, seconds=0.05).decision.calls > 0


def test_a_listed_reading_may_be_a_vector(model):
    config = one_signal("logits", "abc", model=model, reads=["pair", "amps"])
    with pytest.raises(edgefuse.ModelError, match=r"2 numbers in all.*takes \(1, 3\).*size"):
        edgefuse.fit(config)
    rows = {"pair": TABLE.to_numpy()[:, :2], "amps": TABLE.amps, "label": LABELS}
    runtime = edgefuse.load(edgefuse.fit(config, rows))
    assert runtime.decide({"pair": [1, 2], "amps": 3}).outputs["x"].tolist() == [1, 2, 3]


def test_a_list_of_readings_has_a_limit(model):
    with pytest.raises(edgefuse.ConfigError, match="reads: give 1 to 1000; found 1001"):
        edgefuse.fit(one_signal("logits", "abc", model=model, reads=list(range(1001))))


def test_a_row_of_a_frame_is_decided_as_the_frame_is():
    signals = {"lux": "value", "room": "category"}
    config = {"classes": ["a", "b", "c"], "signals": signals, "decision": {"checks": ["shut"]}}
    frame = pandas.DataFrame({"lux": TABLE.temp, "label": LABELS, "note": "x", "site": 1})
    frame["room"] = pandas.array(np.where(LABELS == 1, "hall", None), "string")
    frame["shut"] = RNG.random(300) < 0.8
    frame["time"] = pandas.date_range("2024-03-31", periods=300, freq="s")
    runtime = edgefuse.load(edgefuse.fit(config, frame), watch=False)
    expected = list(runtime.decide_batch(frame[:20]).records())
    found = [runtime.decide(row).to_dict() for _, row in frame[:20].iterrows()]
    assert found == [row | {"confidence": pytest.approx(row["confidence"])} for row in expected]
    with pytest.raises(edgefuse.ReadingError, match="frame of 2 rows"):
        runtime.decide(frame[:2])


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_batch_gives_a_frame_on_the_same_index(multi_label):
    classes = ["a", "b", "action"]
    config = one_signal("logits", classes, reads=NAMES) | {"multi_label": multi_label}
    runtime, frame = edgefuse.load(edgefuse.fit(config)), TABLE[::-7].rename(index="part {}".format)
    batch = runtime.decide_batch(frame)
    found = batch.to_frame()
    assert [*found] == ["label", "confidence", "action", "a", "b", "action (probability)"]
    assert found.label.tolist() == batch.labels.tolist() and set(found.action) == {"ask"}
    np.testing.assert_array_equal(found.iloc[:, 3:], batch.probabilities)
    for other in (batch, batch.without("x"), runtime.decide_batch(dict(frame))):
        assert other.to_frame().index.equals(frame.index)
    assert runtime.decide_batch({n: [1.0, 2.0] for n in NAMES}).to_frame().index.tolist() == [0, 1]


@pytest.mark.parametrize("step", [1, 1 / 24])
@pytest.mark.parametrize("signals", [{}, {"past": "history"}])
def test_day_numbers_are_never_taken_for_seconds(step, signals, tmp_path):
    config = {"classes": ["a", "b", "c"], "signals": {"temp": "value"} | signals}
    frame = TABLE.assign(label=LABELS, time=np.arange(300) * step)
    artifact, days = edgefuse.fit(config, frame), frame.assign(time=frame.time + 45382)
    days.to_csv(tmp_path / "a.csv", index=False)
    for source in (days, days[:3], tmp_path / "a.csv"):
        with pytest.raises(edgefuse.DataError, match="day numbers"):
            edgefuse.load(artifact).decide_batch(source)
    with pytest.raises(edgefuse.DataError, match="day numbers"):
        edgefuse.fit(config, dict(days))
    if signals:
        with pytest.raises(edgefuse.DataError, match="day numbers"):
            next(read_stream(io.BytesIO(days.to_csv().encode()), artifact.config))
    uptime = {"temp": [0.0, 1.0], "time": [45382.0, 45383.0]}
    assert len(edgefuse.load(artifact).decide_batch(uptime, live=True)) == 2


@pytest.mark.parametrize(("start", "unit"), [(20240301, "20240331"), (1.7e12, "milliseconds")])
def test_history_refuses_other_units_too(start, unit):
    config = {"classes": ["a", "b", "c"], "signals": {"temp": "value"}}
    frame = TABLE.assign(label=LABELS, time=start + np.arange(300))
    edgefuse.fit(config, frame)  # only their order counts
    with pytest.raises(edgefuse.DataError, match=unit):
        edgefuse.fit(config | {"signals": {"temp": "value", "past": "history"}}, frame)


@pytest.mark.parametrize("names", [["a", "b", "c"], [450, 550, 650], [0, 1, 2]])
def test_features_may_be_named_as_classes_are_or_by_numbers(model, names):
    table = TABLE.set_axis(names, axis=1)
    config = one_signal("logits", "abc", model=model)
    runtime = edgefuse.load(edgefuse.fit(config, {"x": table, "label": LABELS}))
    swapped, expected = table.iloc[:, ::-1], np.float32(table)
    np.testing.assert_array_equal(runtime.decide_batch({"x": swapped}).outputs.values[0], expected)
    for row in (swapped.iloc[0], pandas.Series(expected[0]), expected[0]):
        np.testing.assert_array_equal(runtime.decide({"x": row}).outputs["x"], expected[0])


def test_the_times_of_a_series_are_no_features(model):
    times = pandas.date_range("2024-03-31", periods=900, freq="s")
    windows = [pandas.Series(x, times[3 * i : 3 * i + 3]) for i, x in enumerate(TABLE.to_numpy())]
    config = one_signal("logits", "abc", model=model)
    assert edgefuse.fit(config, {"x": windows, "label": LABELS}).config.features == {}
