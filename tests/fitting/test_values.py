"""`kind: value`: one number, for any number of classes."""

import numpy as np
import pytest

import edgefuse
from tests.helpers import loss_on, one_signal, runtime_of, softmax

CLASSES, SHARES, GRAMS = ["under", "ok", "over"], [0.1, 0.8, 0.1], np.array([46.0, 50.0, 54.0])
VIALS = one_signal("value", CLASSES)


def vials(n_rows, seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n_rows, p=SHARES)
    return {"x": rng.normal(GRAMS[labels]), "label": labels}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return edgefuse.fit(VIALS, vials(800, 0)).save(tmp_path_factory.mktemp("vials") / "a.efz")


def test_it_comes_near_the_true_posterior_for_a_row_and_a_batch(artifact):
    runtime, test = edgefuse.load(artifact, watch=False), vials(4000, 1)
    truth = softmax(np.log(SHARES) - (test["x"][:, None] - GRAMS) ** 2 / 2)
    assert loss_on(runtime, test) < edgefuse.metrics.log_loss(truth, test["label"]) + 0.01
    rows = [runtime.decide({"x": x}).probabilities for x in test["x"][:50].tolist()]
    np.testing.assert_allclose(rows, runtime.decide_batch(test).probabilities[:50], atol=1e-5)


def test_too_low_and_too_high_both_count_however_far_out():
    rows = vials(800, 0)
    runtime = runtime_of(
        one_signal("value", ["ok", "bad"]), rows | {"label": abs(rows["label"] - 1)}
    )
    low, right, high = (runtime.decide({"x": x}) for x in (45, 50, 55))
    assert [(d.label, d.action) for d in (low, right, high)] == [
        (label, "act") for label in ("bad", "ok", "bad")
    ]
    for far in (runtime.decide({"x": x}) for x in (0, 40, 60, 500)):
        assert (far.label, far.action) != ("ok", "act")


def test_its_units_do_not_matter(artifact):
    rows, x = vials(800, 0), np.linspace(44, 56, 50)
    other = runtime_of(VIALS, rows | {"x": 1000 * rows["x"] + 1e6}).decide_batch
    found = edgefuse.load(artifact).decide_batch({"x": x}).probabilities
    np.testing.assert_allclose(other({"x": 1000 * x + 1e6}).probabilities, found, atol=0.002)


def test_it_adds_to_another_signal_and_a_constant_adds_nothing():
    def rows(seed):
        given, rng = vials(500, seed), np.random.default_rng(seed + 10)
        camera = 2 * np.eye(3)[given["label"]] + rng.normal(size=(500, 3))
        return given | {"camera": camera, "stuck": np.full(500, 7.0)}

    config = VIALS | {"signals": {"x": "value", "camera": "logits", "stuck": "value"}}
    runtime, test = runtime_of(config, rows(0)), rows(1)
    alone = [loss_on(runtime, {n: test[n] for n in (name, "label")}) for name in config["signals"]]
    assert loss_on(runtime, test) < 0.8 * min(alone)
    np.testing.assert_allclose(runtime.decide({"stuck": 7}).probabilities, SHARES, atol=0.04)


def test_unfitted_it_says_nothing_and_takes_one_number_only():
    runtime = runtime_of(VIALS)
    np.testing.assert_allclose(runtime.decide({"x": 46.0}).probabilities, 1 / 3)
    with pytest.raises(edgefuse.ReadingError, match="expected 1 number"):
        runtime.decide({"x": [1.0, 2.0, 3.0]})
    with pytest.raises(edgefuse.EdgefuseError, match="1 number"):
        edgefuse.fit(VIALS, {"x": np.ones((9, 3)), "label": [0, 1, 2] * 3})
