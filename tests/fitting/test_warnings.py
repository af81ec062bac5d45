"""What `fit` warns of, and what it must not."""

import numpy as np
import pytest

import edgefuse
from tests.helpers import one_signal, problem


def warnings_on(n_defects, gap, lean=0.0, seed=0, n_rows=6000, n_missed=0):
    """Fit logits that set defects `gap` deviations apart, and `lean` towards them on every row."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(n_rows) < n_defects
    log_odds = abs(gap) * (gap * (labels - 0.5) + rng.normal(size=n_rows)) + lean
    log_odds[np.flatnonzero(labels)[:n_missed]] = -1
    data = {"x": np.c_[0 * log_odds, log_odds], "label": labels.astype(int)}
    return " ".join(edgefuse.fit(one_signal("logits", ("good", "defect")), data).report.warnings)


@pytest.mark.parametrize("n_defects", [30, 3000])
def test_reversed_classes_are_named_however_rare_one_is(n_defects):
    assert "worse than chance" in warnings_on(n_defects, gap=-3)


@pytest.mark.parametrize("lean", [8, 30])
def test_a_model_that_leans_towards_rare_defects_is_not_called_reversed(lean):
    assert not warnings_on(30, gap=3, lean=lean, n_missed=1)


def test_a_model_that_misses_half_of_rare_defects_does_not_seem_trained_on_them():
    assert not warnings_on(12, gap=3, lean=-5)


def test_luck_on_a_few_defects_is_not_taken_for_a_reversed_model():
    found = [warnings_on(3, gap=0.1, seed=seed, n_rows=600) for seed in range(30)]
    assert not any("worse than chance" in warnings for warnings in found)


def test_context_that_never_changed_is_not_blamed_on_its_sensor():
    config, data = problem(300, 1)
    config["signals"]["week"] = {"kind": "category", "context": True}
    (warning,) = edgefuse.fit(config, data | {"week": ["18"] * 300}).report.warnings
    assert "Add rows from other sites or times" in warning


def test_a_cap_near_certainty_is_shown_with_enough_digits():
    rng = np.random.default_rng(0)
    labels = rng.random((50, 100)) < 0.1
    config = one_signal("logits", [f"c{k}" for k in range(100)]) | {"multi_label": True}
    data = {"x": 2 * labels + rng.normal(size=labels.shape), "label": labels}
    assert "capped at 99.98%" in edgefuse.fit(config, data).report.warnings[0]


@pytest.mark.parametrize("enrolled", [["ann"], ["ann", "bo"]])
def test_a_person_who_is_in_no_gallery_is_named(enrolled, tmp_path):
    np.savez(tmp_path / "people.npz", **dict(zip(enrolled, np.eye(8)[:, None], strict=False)))
    config = one_signal("embedding", ["ann", "bo", "stranger"], gallery=tmp_path / "people.npz")
    warnings = " ".join(edgefuse.fit(config | {"unknown": "stranger"}).report.warnings)
    assert ("No gallery has an example of 'bo', so" in warnings) == ("bo" not in enrolled)
    assert "stranger" not in warnings
