import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgefuse
from tests.helpers import one_signal, problem, row_of, runtime_of, softmax
from tests.model_makers import onnx_dense, onnx_throws, tflite_dense

CONFIG, DATA = problem()


@pytest.fixture(scope="module", params=["logits", "probabilities"])
def warm(request):
    """A runtime that has seen a good row, so that its caches are filled; and that row."""
    kind = request.param
    data = DATA | {
        name: softmax(DATA[name]) for name in CONFIG["signals"] if kind == "probabilities"
    }
    runtime = runtime_of(
        CONFIG | {"signals": {name: {"kind": kind} for name in CONFIG["signals"]}}, data
    )
    runtime.decide(row_of(data, 0))
    return runtime, row_of(data, 0)


def test_day_one_is_uncalibrated_and_never_acts():
    runtime = runtime_of(CONFIG)
    decision = runtime.decide({"s0": [50, 0, 0, 0]})
    assert (decision.label, decision.action, decision.calibrated) == ("c0", "ask", False)
    assert set(runtime.decide_batch(DATA).actions) == {"ask"}


def test_abstaining_says_why():
    signals = {
        "s0": {"kind": "logits", "required": True},
        "s1": {"kind": "logits"},
        "s2": {"kind": "logits", "context": True},
    }
    runtime = runtime_of(CONFIG | {"signals": signals, "fusion": {"min_signals": 2}}, DATA)
    for names, why in (((), "required"), (("s1", "s2"), "required"), (("s0", "s2"), "min_signals")):
        decision = runtime.decide({name: DATA[name][0] for name in names})
        assert (decision.label, decision.action, decision.contributions) == (None, "abstain", {})
        assert why in decision.reason
    np.testing.assert_allclose(
        runtime.decide({}).probabilities, np.exp(runtime.artifact.fuser.log_prior), rtol=1e-5
    )
    signals["s0"] = {"kind": "logits"}
    assert (
        "context"
        in runtime_of(CONFIG | {"signals": signals}, DATA).decide({"s2": DATA["s2"][0]}).reason
    )


@pytest.mark.parametrize(
    ("reading", "reason"),
    [
        (None, "absent"),
        (np.full(4, np.nan), "absent"),
        ([np.nan, 0, 0, 1], "not finite"),
        ([np.inf, 0, 0, 0], "not finite"),
        ([-np.inf, 0, 0, 0], "not finite"),
        (lambda: 1 / 0, "error: division by zero"),
    ],
)
def test_an_unusable_reading_is_missing(warm, reading, reason):
    runtime, row = warm
    decision = runtime.decide(row | {"s1": reading})
    assert decision.missing == {"s1": reason}
    assert decision.confidence == pytest.approx(
        runtime.decide({"s0": row["s0"], "s2": row["s2"]}).confidence
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s1": [1, 0, 0]}, r"'s1': got shape \(3,\); expected 4 numbers"),
        ({"s0": [1, 0, 0], "s1": [1, 0, 0, 0, 0]}, "'s0'"),
        ({"s1": np.ones((4, 4))}, r"shape \(4, 4\)"),
        ({"s1": "text"}, "'s1': got 'text'"),
        ({"s1": np.ones(4, complex)}, "'s1'"),
        ({"s11": [1, 0, 0, 0]}, "no reading named 's11'. Did you mean 's1'"),
        ({"s1.quality": 2}, "from 0 to 1"),
    ],
)
def test_a_wrong_call_is_named(warm, change, message):
    with pytest.raises(edgefuse.ReadingError, match=message):
        warm[0].decide(warm[1] | change)


def test_a_wrong_batch_is_named(warm):
    for columns, message in (
        ({"s0": np.ones((5, 3))}, "'s0'"),
        ({"s9": np.ones((5, 4))}, "s9"),
        ({"s0": np.ones((5, 4)), "s1": np.ones((6, 4))}, "rows"),
    ):
        with pytest.raises(edgefuse.DataError, match=message):
            warm[0].decide_batch(columns)
    assert len(warm[0].decide_batch({"s0": np.ones((0, 4))}).labels) == 0


def test_what_is_not_probabilities_is_missing():
    runtime = runtime_of(one_signal("probabilities", "abc"))
    assert [
        runtime.decide({"x": x}).missing for x in ([0.2, 0.3, 0.5], [0.9, 0.9, 0.1], [-1, 1, 1])
    ] == [{}, *[{"x": "not probabilities"}] * 2]


def test_missing_value_and_range():
    runtime = runtime_of(one_signal("scores", missing_value=-1, range=[0, 400]))
    expected = ["absent", "out of range", None]
    assert [runtime.decide({"x": x}).missing.get("x") for x in (-1, 401, 400)] == expected
    assert list(runtime.decide_batch({"x": np.array([-1, 401, 400])}).missing["x"]) == expected


def test_a_decision_outlives_later_calls_and_the_callers_buffer(warm):
    runtime, row = warm
    row = {name: x.copy() for name, x in row.items()}
    expected = runtime.decide(row)
    expected = expected.probabilities.tolist(), expected.contributions
    kept = runtime.decide(row)
    for x in row.values():
        x[:] = 0.25
    runtime.decide(row)
    assert (kept.probabilities.tolist(), kept.contributions) == expected


@pytest.mark.parametrize("parallel", [None, True])
def test_threads_share_one_runtime_with_real_models(tmp_path, parallel):
    models = {
        "a": onnx_dense(tmp_path / "a.onnx", np.eye(4)),
        "b": tflite_dense(tmp_path / "b.tflite", np.eye(4), softmax=True, int8=True),
    }
    signals = {
        "a": {"kind": "logits", "model": models["a"], "reads": "s0"},
        "b": {"kind": "probabilities", "model": models["b"], "reads": "s1"},
    }
    data = {name: DATA[name] for name in ("s0", "s1", "label")}
    with (
        runtime_of(CONFIG | {"signals": signals}, data, parallel=parallel) as runtime,
        ThreadPoolExecutor(4) as pool,
    ):
        found = list(pool.map(lambda i: runtime.decide(row_of(data, i)).probabilities, range(600)))
        np.testing.assert_allclose(found, runtime.decide_batch(data).probabilities, atol=1e-5)
    with pytest.raises(edgefuse.EdgefuseError, match="closed"):
        runtime.decide(row_of(data, 0))


def test_a_model_that_throws_leaves_the_others_to_decide(tmp_path):
    signals = {
        "s0": {"kind": "logits", "model": onnx_throws(tmp_path / "m.onnx", np.eye(4))},
        "s1": {"kind": "logits"},
    }
    runtime = runtime_of(CONFIG | {"signals": signals})
    decision = runtime.decide({"s0": [500, 0, 0, 0], "s1": [0, 5, 0, 0]})
    assert decision.label == "c1" and decision.missing["s0"].startswith("error: ")
    batch = runtime.decide_batch({"s0": np.array([[1.0, 0, 0, 0], [500, 0, 0, 0]])})
    assert list(batch.labels) == ["c0", None] and batch.missing["s0"][1].startswith("error: ")


def test_deciding_imports_numpy_alone(tmp_path):
    path = edgefuse.fit(CONFIG, DATA).save(tmp_path / "a.efz")
    code = f"""import sys, numpy
before = set(sys.modules)
import edgefuse
runtime = edgefuse.load({str(path)!r})
runtime.decide({{"s0": [1, 2, 3, 4]}}).contributions
runtime.decide_batch({{"s0": [[1, 2, 3, 4]]}}).labels
added = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(*added - sys.stdlib_module_names - {{"numpy"}})"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["edgefuse"]


def test_a_masked_reading_is_missing_even_after_plain_ones():
    runtime = runtime_of(one_signal("logits"))
    assert runtime.decide({"x": np.array([5.0, 0])}).label == "a"
    for mask, reason in ((True, "absent"), ([True, False], "not finite")):
        assert runtime.decide({"x": np.ma.array([5.0, 0], mask=mask)}).missing == {"x": reason}


@pytest.mark.parametrize("gap", [None, np.nan, lambda: None, lambda: [1, np.nan]])
def test_a_list_of_readings_is_absent_where_one_is_whatever_its_width(gap):
    runtime = runtime_of(one_signal("logits", "abc", reads=["pair", "third"]))
    assert runtime.decide({"pair": [1, 2], "third": 3}).label == "c"
    assert runtime.decide({"pair": gap, "third": 3}).missing == {"x": "absent"}
    runtime.update("third", 3)
    runtime.update("pair", gap)
    assert runtime.decide().missing == {"x": "absent"}
    assert set(runtime.decide_batch({"pair": [None] * 2, "third": [3, 3]}).actions) == {"abstain"}
    assert not len(runtime.decide_batch({"pair": np.zeros((0, 2)), "third": np.zeros(0)}))


@pytest.mark.parametrize("key", ["site", "task", "group", "time", "ref", "x.quality"])
def test_only_a_reading_or_a_check_may_be_a_function(key):
    with pytest.raises(edgefuse.ReadingError, match=f"{key}: only a reading or a check"):
        runtime_of(one_signal("logits")).decide({"x": [0, 1], key: lambda: 1})


def test_one_long_ref_does_not_multiply_the_memory_of_a_batch():
    runtime = runtime_of(one_signal("logits"))
    refs = ["x" * 256, *(f"part {i}" for i in range(10_000))]
    columns = {"x": np.zeros((len(refs), 2)), "ref": refs}
    runtime.decide_batch({key: column[:1] for key, column in columns.items()})  # for its imports
    tracemalloc.start()
    batch = runtime.decide_batch(columns)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [record["ref"] for record in batch.records()] == refs
    assert peak_bytes < 2.5 * np.array(refs).nbytes
