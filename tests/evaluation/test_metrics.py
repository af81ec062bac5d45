import numpy as np
import pandas
import pytest
import sklearn.calibration
import sklearn.metrics
from pytest import approx

import edgefuse
from edgefuse import metrics
from tests.helpers import softmax


@pytest.mark.parametrize("n_classes", [2, 7])
def test_they_agree_with_scikit_learn(n_classes):
    rng = np.random.default_rng(n_classes)
    p, labels = softmax(rng.normal(0, 2, (500, n_classes))), rng.integers(n_classes, size=500)
    for weights in (None, rng.random(500)):
        for ours, theirs, given in (
            (metrics.log_loss, sklearn.metrics.log_loss, p),
            (metrics.brier, sklearn.metrics.brier_score_loss, p),
            (metrics.accuracy, sklearn.metrics.accuracy_score, p.argmax(axis=1)),
        ):
            assert ours(p, labels, weights) == approx(theirs(labels, given, sample_weight=weights))


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_the_bins_agree_with_scikit_learn(strategy):
    p, draws = np.random.default_rng(0).random((2, 900))
    observed, claimed = sklearn.calibration.calibration_curve(
        draws < p**2, p, n_bins=15, strategy=strategy
    )
    table = metrics.reliability(p, draws < p**2, equal_mass=strategy == "quantile")
    np.testing.assert_allclose([table.observed, table.claimed], [observed, claimed])
    assert table.mce == approx(np.abs(observed - claimed).max())


@pytest.mark.parametrize(
    ("name", "percent"),
    [
        ("cifar10_resnet-20", 3.9),
        ("cifar100_resnet-20", 10.3),
        ("agnews_gpt2", 18.4),
        ("sst2_gpt2", 20.0),
        ("pneumoniamnist_resnet50", 7.7),
    ],
)
def test_published_raw_ece(shared_data, name, percent):
    data = np.load(shared_data / f"published/{name}.npz")
    classes = list(range(data["logits"].shape[1]))
    artifact = edgefuse.fit({"classes": classes, "signals": {"logits": {"kind": "logits"}}})
    assert round(100 * edgefuse.evaluate(artifact, data).signals["logits"].raw.ece, 1) == percent


def test_published_top_class_ece(shared_data):
    table = pandas.read_csv(shared_data / "published/resnet110_cifar100_top1.csv")
    right = table["true_label"] == table["pred_label"]
    assert 100 * metrics.ece(table["confidence"], right) == approx(18.4805, abs=5e-5)


@pytest.mark.parametrize(
    ("p", "labels", "cause"),
    [([[2, -1]], [0], "softmax"), ([[0.5, 0.5]], [2], "label 2"), ([0.5], [0, 1], "shape")],
)
def test_wrong_arrays_are_refused(p, labels, cause):
    with pytest.raises(edgefuse.DataError, match=cause):
        metrics.ece(p, labels)


def test_the_areas_agree_with_scikit_learn_on_tied_and_weighted_rows():
    rng = np.random.default_rng(0)
    p = rng.random(400).round(1)
    labels = rng.random(400) < p
    for weights in (None, rng.random(400)):
        for ours, theirs in (
            (metrics.auroc, sklearn.metrics.roc_auc_score),
            (metrics.average_precision, sklearn.metrics.average_precision_score),
        ):
            assert ours(p, labels, weights) == approx(theirs(labels, p, sample_weight=weights))
    with pytest.raises(edgefuse.DataError, match="rows of both"):
        metrics.auroc(p, np.ones(400))
