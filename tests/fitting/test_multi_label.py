"""Fitting where each class is its own yes or no."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

import edgefuse
from bench.label_stacks import log_loss
from tests.helpers import one_signal, row_of, runtime_of

RATES = np.array([0.4, 0.2, 0.1, 0.02])
CLASSES = ["cat", "dog", "owl", "fox"]


def config_of(signals=None, classes=CLASSES, **keys):
    signals = signals or dict.fromkeys("ab", "logits")
    return {"multi_label": True, "classes": classes, "signals": signals, **keys}


def rows_of(n_rows, seed=0, rates=RATES, strength=2.5):
    """Two overconfident signals that share half of their noise."""
    rng = np.random.default_rng(seed)
    labels = rng.random((n_rows, len(rates))) < rates
    shared, *own = rng.normal(0, 0.5**0.5, (3, *labels.shape))
    a, b = (6 * (strength * labels + shared + noise) - 9 for noise in own)
    return {"a": a, "b": b, "label": labels}


def best_loss(rows, names, rates=RATES, strength=2.5):
    x, variance = (np.mean([rows[n] for n in names], axis=0) + 9) / 6, 0.5 + 0.5 / len(names)
    return log_loss(expit(logit(rates) + strength * (x - strength / 2) / variance), rows["label"])


def loss_on(runtime, rows, names="ab"):
    return log_loss(runtime.decide_batch({n: rows[n] for n in names}).probabilities, rows["label"])


@pytest.fixture(scope="module")
def runtime():
    return runtime_of(config_of(), rows_of(800))


@pytest.mark.parametrize("names", ["ab", "a", "b"])
def test_every_set_of_signals_comes_near_the_true_posterior(runtime, names):
    test = rows_of(4000, seed=1)
    assert loss_on(runtime, test, names) < 1.04 * best_loss(test, names)


def test_with_no_signal_each_class_keeps_its_rate(runtime):
    decision = runtime.decide({})
    assert (decision.action, decision.labels) == ("abstain", [])
    np.testing.assert_allclose(decision.probabilities, RATES, atol=0.03)


def test_the_default_rule_asks_when_the_evidence_favours_a_rare_class(runtime):
    batch = runtime.decide_batch(rows_of(4000, seed=1))
    is_slight = (batch.probabilities > 0.09) & (batch.probabilities < 0.1)
    assert batch.acted[is_slight[:, 0], 0].all() and is_slight[:, 3].any()
    assert not batch.acted[is_slight[:, 3], 3].any()


def test_the_order_of_classes_and_signals_does_not_matter(runtime):
    def backwards(rows):
        return {name: x[:, ::-1] for name, x in rows.items()}

    other = runtime_of(
        config_of(dict.fromkeys("ba", "logits"), CLASSES[::-1]), backwards(rows_of(800))
    )
    test = rows_of(200, seed=1)
    found = other.decide_batch(backwards(test)).probabilities[:, ::-1]
    np.testing.assert_allclose(found, runtime.decide_batch(test).probabilities, atol=0.005)


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("probabilities", lambda x: expit(x / 3)),
        ("probabilities", lambda x: expit(x / 3) * (x > -6)),  # a detector's cut
        ("scores", lambda x: 5000 - 100 * x),
    ],
)
def test_a_class_with_no_positives_borrows_its_calibration(kind, output):
    rows, test = rows_of(300, strength=4), rows_of(4000, seed=1, strength=4)
    rows = {name: x[~rows["label"][:, 3]] for name, x in rows.items()}
    artifact = edgefuse.fit(
        config_of({"a": kind}), {"a": output(rows["a"]), "label": rows["label"]}
    )
    assert "true on no fit row: 'fox'" in artifact.report.warnings[0]
    batch = edgefuse.load(artifact).decide_batch({"a": output(test["a"])})
    fox = test["label"][:, 3]
    assert log_loss(batch.probabilities[:, 3], fox) < 0.5 * log_loss(np.full(4000, 0.02), fox)
    assert (batch.acted & ~batch.label_matrix)[fox, 3].mean() < 0.2


def test_with_no_positives_at_all_it_asks():
    rows = {"a": np.random.default_rng(0).beta(1, 9, 400), "label": ["[]"] * 400}
    runtime = runtime_of(config_of({"a": "scores"}, ["defect"]), rows)
    assert runtime.decide({"a": 0.99}).action == "ask"


def test_many_rare_classes_are_calibrated_together():
    rates = 0.2 / np.arange(1, 301)
    config = config_of(classes=[f"c{k}" for k in range(300)])
    runtime, test = runtime_of(config, rows_of(100, 0, rates)), rows_of(1000, 1, rates)
    assert loss_on(runtime, test) < 1.15 * best_loss(test, "ab", rates)


def test_unknown_labels_are_neither_yes_nor_no():
    rows, test = rows_of(1500), rows_of(4000, seed=1)
    labels = np.where(np.random.default_rng(2).random((1500, 4)) < 0.4, np.nan, rows["label"])
    artifact = edgefuse.fit(config_of(), rows | {"label": labels})
    assert f"{np.isnan(labels).all(axis=1).sum()} of 1,500 rows" in artifact.report.warnings[0]
    assert "label cells are empty" in artifact.report.warnings[1]
    assert loss_on(edgefuse.load(artifact), test) < 1.04 * best_loss(test, "ab")


def test_a_declared_prior_moves_each_class_by_its_own_odds(runtime):
    prior = np.array([0.1, 0.6, 0.7, 0.01])
    other, row = runtime_of(config_of(prior=prior.tolist()), rows_of(800)), {"a": [-2.0] * 4}
    moved = logit(other.decide(row).probabilities) - logit(runtime.decide(row).probabilities)
    np.testing.assert_allclose(moved, logit(prior) - logit(runtime.decide({}).probabilities), 1e-3)


def test_a_value_a_category_and_a_partial_signal_each_speak_for_their_classes():
    def mixed(seed):
        rows, rng = rows_of(800, seed), np.random.default_rng(seed + 9)
        cat, dog = rows["label"].T[:2]
        weight = rng.normal(10 + 6 * cat * rng.choice([-1, 1], 800))
        room = np.where(dog ^ (rng.random(800) < 0.1), "yard", "hall")
        return {"a": rows["a"][:, [3, 2]], "w": weight, "room": room, "label": rows["label"]}

    signals = {"a": {"kind": "logits", "classes": ["fox", "owl"]}, "w": "value", "room": "category"}
    runtime, test = runtime_of(config_of(signals), mixed(0)), mixed(1)
    batch, truth = runtime.decide_batch(test), test["label"]
    for k, p in enumerate(batch.probabilities.T):
        assert log_loss(p, truth[:, k]) < 0.6 * log_loss(np.full(800, RATES[k]), truth[:, k])
    one = runtime.decide(row_of(test, 0)).probabilities
    np.testing.assert_allclose(one, batch.probabilities[0], atol=1e-5)
    alone = runtime.decide({"a": [14.0, 14.0]})
    np.testing.assert_allclose(alone.probabilities[:2], runtime.decide({}).probabilities[:2])
    assert (alone.actions["cat"], alone.actions["owl"]) == ("ask", "act")


def test_history_helps_where_labels_last():
    def lasting(seed):
        rows = rows_of(1000, seed, strength=0)
        labels = np.repeat(rows["label"][:50], 20, axis=0)
        return {"a": rows["a"] + 9 * labels, "label": labels, "time": np.arange(1000.0)}

    test = lasting(1)
    alone, both = (
        loss_on(runtime_of(config_of({"a": "logits", **more}), lasting(0)), test, ("a", "time"))
        for more in ({}, {"past": "history"})
    )
    assert both < 0.75 * alone


def test_unfitted_it_takes_outputs_at_their_word_and_never_acts():
    runtime = runtime_of(config_of({"a": "probabilities", "b": "scores", "w": "value"}))
    said = [0.9, 0.6, 0.4, 0.01]
    np.testing.assert_allclose(runtime.decide({"a": said}).probabilities, said, atol=1e-3)
    for row, labels in (({"a": said}, CLASSES[:2]), ({"b": said}, CLASSES[:2]), ({"w": 3.0}, [])):
        assert (runtime.decide(row).labels, runtime.decide(row).action) == (labels, "ask")


def test_unfitted_a_silent_microphone_does_not_veto_the_camera():
    signals = {"scene": "detections", "sound": {"kind": "scores", "sigmoid": True}}
    row = {"scene": [0.6, 0.0, 0.4, 0.0], "sound": [0.001, 0.7, 0.4, 0.0]}
    assert runtime_of(config_of(signals)).decide(row).labels == ["cat", "dog"]


def test_thresholds_and_costs_are_by_class():
    costs = {"ask": 0.3, "mistakes": {"fox": {"miss": 50}, "cat": {"false_alarm": 6}}}
    decision = {"threshold": {"cat": 0.99, "fox": 0.8}, "tasks": {"pay": {"costs": costs}}}
    artifact, test = edgefuse.fit(config_of(decision=decision), rows_of(800)), rows_of(2000, 1)
    artifact = replace(artifact, health=None)  # the rule alone, with no check on conflict
    batch = edgefuse.load(artifact).decide_batch(test)
    p = batch.probabilities
    assert (batch.acted == (np.maximum(p, 1 - p) >= [0.99, 0.9, 0.9, 0.8])).all()
    batch = edgefuse.load(artifact, task="pay").decide_batch(test)
    of_no, of_yes = p * [1, 1, 1, 50], (1 - p) * [6, 1, 1, 1]
    assert (batch.label_matrix == (of_yes <= of_no)).all()
    assert (batch.acted == (np.minimum(of_no, of_yes) <= 0.3)).all()


def test_promises_hold_for_each_class_and_answer():
    config = config_of(decision={"max_error": 0.1, "max_miss": {"owl": 0.1}})
    test, broken, acted = rows_of(20_000, seed=99), [], []
    truth = test["label"]
    for seed in range(8):
        batch = runtime_of(config, rows_of(800, seed), watch=False).decide_batch(test)
        yes, no = batch.acted & batch.label_matrix, batch.acted & ~batch.label_matrix
        broken += [
            *((yes & ~truth).sum(0) > 0.1 * yes.sum(0)),
            *((no & truth).sum(0) > 0.1 * no.sum(0)),
        ]
        broken.append(no[truth[:, 2], 2].mean() > 0.1)
        acted.append([yes[truth[:, 0], 0].mean(), batch.acted.mean()])
    assert np.mean(broken) <= 0.1 and np.min(acted) > 0.7


def test_a_promise_that_the_rows_cannot_show_asks_and_says_so():
    artifact = edgefuse.fit(config_of(decision={"max_miss": {"fox": 0.05}}), rows_of(300))
    assert "max_miss for 'fox' could not be validated" in artifact.report.warnings[0]
    actions = edgefuse.load(artifact).decide({"a": [-15.0] * 4, "b": [-15.0] * 4}).actions
    assert actions == {"cat": "act", "dog": "act", "owl": "act", "fox": "ask"}


def test_a_promise_holds_at_a_site_that_scores_lower():
    def sited(n_rows, seed):
        rows, is_dim = rows_of(n_rows, seed), np.arange(n_rows) % 10 == 0
        dimmed = {n: rows[n] - 8 * (is_dim[:, None] & rows["label"]) for n in "ab"}
        return rows | dimmed | {"site": np.where(is_dim, "dim", "bright")}

    runtime = runtime_of(config_of(decision={"max_miss": {"cat": 0.05}}), sited(3000, 0))
    test = sited(20_000, 1)
    batch, own = runtime.decide_batch(test), test["label"][:, 0] & (test["site"] == "dim")
    assert 0 < (batch.acted & ~batch.label_matrix)[own, 0].mean() < 0.06


def test_early_exit_skips_signals_and_keeps_the_labels():
    artifact = edgefuse.fit(config_of(fusion={"early_exit": 0.02}), rows_of(1000, strength=4))
    test = rows_of(3000, seed=1, strength=4)
    quick, whole = (edgefuse.load(artifact, early_exit=x).decide_batch(test) for x in (True, False))
    assert quick.skipped.any(axis=1).mean() > 0.3
    assert (quick.label_matrix != whole.label_matrix).any(axis=1).mean() < 0.03


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"unknown": "fox"}, "unknown: with `multi_label`"),
        ({"prior": [1, 2, 3, 4]}, "share of rows"),
        ({"decision": {"costs": {"mistakes": {"cat": {"dog": 3}}}}}, "miss: 10"),
    ],
)
def test_keys_that_mean_one_label_are_refused(keys, message):
    with pytest.raises(edgefuse.ConfigError, match=message):
        edgefuse.fit(config_of(**keys))


@pytest.mark.parametrize("classes_of_b", [CLASSES, CLASSES[:3]])
def test_a_site_is_corrected_class_by_class_and_a_sound_one_left_alone(classes_of_b, tmp_path):
    def at(site, n_rows, seed):
        rows, drift = rows_of(n_rows, seed), np.array([6, -6, 0, 0]) * (site == "shed")
        readings = {"a": rows["a"] + drift, "b": (rows["b"] + drift)[:, : len(classes_of_b)]}
        return rows | readings | {"site": [site] * n_rows}

    signals = {"a": "logits", "b": {"kind": "logits", "classes": classes_of_b}}
    old = edgefuse.fit(config_of(signals, decision={"max_miss": {"dog": 0.1}}), at("hall", 800, 0))
    found = edgefuse.recalibrate(old, at("hall", 400, 1), at("shed", 400, 2))
    assert [(o.site, o.kept) for o in found.outcomes] == [("hall", False), ("shed", True)]
    runtime, test = edgefuse.load(found.save(tmp_path / "a.efz"), site="shed"), at("shed", 4000, 3)
    assert loss_on(runtime, test) < 1.1 * loss_on(edgefuse.load(old), at("hall", 4000, 3))
    batch = runtime.decide_batch(test)
    assert 0 < (batch.acted & ~batch.label_matrix)[test["label"][:, 1], 1].mean() < 0.1


def test_an_enriched_file_does_not_replace_a_declared_prior():
    old = edgefuse.fit(config_of(prior=RATES.tolist()), rows_of(800))
    assert not edgefuse.recalibrate(old, rows_of(800, 1, np.full(4, 0.5))).outcomes[0].kept


def test_a_voice_is_enrolled_beside_the_others_and_survives_a_refit(tmp_path):
    rng, voices = np.random.default_rng(0), np.eye(5, 32)
    np.savez(tmp_path / "voices.npz", x=voices[:4], label=CLASSES)
    labels = rng.random((400, 4)) < 0.25
    rows = {"x": labels @ voices[:4] + rng.normal(0, 0.08, (400, 32)), "label": labels}
    signals = {"x": {"kind": "embedding", "gallery": str(tmp_path / "voices.npz")}}
    costs = {"ask": 0.2, "mistakes": {"dog": {"miss": 2}}}
    config = config_of(signals, decision={"costs": costs})
    grown = edgefuse.enroll(edgefuse.fit(config, rows), "bat", {"x": voices[4:]})
    shrunk = edgefuse.enroll(grown, "owl", remove=True)
    assert shrunk.config.decision.costs.mistakes["dog"] == {"miss": 2}
    for artifact in (grown, shrunk, edgefuse.fit(config, rows, from_=shrunk)):
        runtime = edgefuse.load(artifact.save(tmp_path / "a.efz"), watch=False)
        decision = runtime.decide({"x": voices[0] + voices[4]})
        assert (decision.labels, decision.action) == (["cat", "bat"], "act")


@pytest.mark.parametrize("kind", ["logits", "scores"])
def test_one_wild_reading_does_not_spoil_a_calibration(kind):
    rows, test = rows_of(300), rows_of(2000, seed=1)
    rows["a"][7] = -9999
    assert loss_on(runtime_of(config_of({"a": kind}), rows), test, "a") < 1.08 * best_loss(
        test, "a"
    )


def test_a_promise_is_certified_for_visits():
    def visits(n_visits, seed):
        """Eight looks at each, which share their labels and half of their noise."""
        rng = np.random.default_rng(seed)
        labels = (rng.random((n_visits, 1, 3)) < [0.5, 0.4, 0.01]).repeat(8, axis=1)
        noise = rng.normal(0, 0.7, (n_visits, 1, 3)) + rng.normal(0, 0.7, labels.shape)
        a = (2.5 + np.array([0, 0, 2])) * labels + noise
        return {"a": a.reshape(-1, 3), "label": labels.reshape(-1, 3)}

    config = config_of({"a": "logits"}, CLASSES[:3], decision={"max_error": 0.05})
    artifact = edgefuse.fit(config, visits(1000, 0) | {"group": np.arange(8000) // 8})
    rule, test = artifact.rules[""], visits(5000, 1)
    assert rule.visit_looks == 8
    batch = edgefuse.load(artifact, watch=False).decide_batch(test)
    is_sure = (batch.actions == "act").reshape(-1, 8)
    labels = batch.label_matrix.reshape(-1, 8, 3)
    acts = rule.acts_in_visit(is_sure, batch.confidences.reshape(-1, 8), labels)
    assert acts.any(axis=1).mean() > is_sure[:, 0].mean()
    said, truth = labels[acts], test["label"][acts.ravel()]
    for answer in (said, ~said):
        assert ((answer & (said != truth)).sum(axis=0) <= 0.05 * answer.sum(axis=0)).all()


def test_a_fit_on_many_labels_holds_one_fold_at_a_time():
    rng = np.random.default_rng(0)
    labels = rng.random((500, 3000)) < 0.01
    data = {f"s{s}": np.float32(3 * labels + rng.normal(size=labels.shape)) for s in range(3)}
    config = {
        "classes": [f"c{k}" for k in range(3000)],
        "multi_label": True,
        "signals": {name: {"kind": "logits", "calibrator": "platt"} for name in data},
    }
    tracemalloc.start()
    try:
        edgefuse.fit(config, data | {"label": labels})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12 * sum(x.nbytes for x in data.values())


def test_a_common_class_among_thousands_is_not_taken_to_be_true_everywhere():
    """It has more positives than the rows that are sampled for each class."""
    rng, n_classes = np.random.default_rng(0), 5000
    config = one_signal("logits", [f"c{k}" for k in range(n_classes)]) | {"multi_label": True}
    label = np.zeros((200, n_classes))
    label[:80, 0] = 1
    x = rng.normal(np.where(label, -2, -12), 2.5)
    x[:, 0] += 2
    runtime = runtime_of(config, {"x": x, "label": label})
    p = runtime.decide_batch({"x": x}).probabilities[:, 0]
    assert p[80:].mean() < 0.1 and p[:80].mean() > 0.8
