"""What a fit must not depend on, and what it must leave as it is."""

import numpy as np
import pytest

from tests.helpers import one_signal, runtime_of


@pytest.mark.parametrize("holds_prior", [0, 1])
@pytest.mark.parametrize("final", ["temperature", "platt"])
def test_a_final_step_on_an_uncalibrated_signal_keeps_the_class_frequencies(final, holds_prior):
    rng, prior = np.random.default_rng(0), np.array([0.6, 0.3, 0.1])
    labels = rng.choice(3, 4000, p=prior)
    logits = np.eye(3)[labels] + rng.normal(size=(4000, 3)) + holds_prior * np.log(prior)
    data = {"x": 3 * logits, "label": labels}
    config = one_signal("logits", "abc", calibrator="none") | {"fusion": {"final": final}}
    mean = runtime_of(config, data).decide_batch(data).probabilities.mean(axis=0)
    np.testing.assert_allclose(mean, prior, atol=0.015)


@pytest.mark.parametrize("seed", range(4))
def test_the_units_of_a_raw_score_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=500)
    x = rng.normal(size=500) + 1.5 * labels
    plain, *others = (
        runtime_of(one_signal("scores"), {"x": unit * x, "label": labels})
        .decide_batch({"x": unit * np.linspace(-4, 6, 200)})
        .probabilities
        for unit in (1, 1000, 1e-3)
    )
    np.testing.assert_allclose(others, [plain, plain], atol=0.002)
