"""`max_miss` as one number, over every class but the normal one; and the cut-offs in force."""

import numpy as np
import pytest

import edgefuse
from bench import rules as simulated
from tests.exporting.test_export import assert_agrees, with_gaps
from tests.field.helpers import everyone, live
from tests.helpers import cli, one_signal

CLASSES = ["good", "dent", "crack"]


def parts(n_rows, seed, shares=(0.7, 0.15, 0.15)):
    """The camera finds defects well, and cannot tell a dent from a crack."""
    rng = np.random.default_rng(seed)
    label = rng.choice(3, n_rows, p=shares)
    return {
        "x": rng.standard_normal((n_rows, 3)) + 2.5 * (label > 0)[:, None] * [0, 1, 1],
        "label": label,
    }


def line(classes=CLASSES, **decision):
    return one_signal("logits", classes) | {
        "decision": {"threshold": 0.3, "max_miss": 0.02} | decision
    }


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return edgefuse.fit(line(), parts(3000, 0)).save(tmp_path_factory.mktemp("line") / "a.efz")


@pytest.mark.parametrize("seed", range(2))
def test_on_rare_defects_it_asks_less_than_one_threshold_that_ships_as_many(seed):
    config, rows, _ = simulated.three_defects(50_000, seed)
    _, test, chance = simulated.three_defects(100_000, 99_999)
    artifact = edgefuse.fit(config | {"decision": {"max_miss": 0.02}}, rows)
    batch = edgefuse.load(artifact).decide_batch(test)
    shipped = chance[(batch.actions == "act") & (batch.labels == "good")].sum()
    order = np.argsort(batch.probabilities[:, 1:].sum(axis=1))
    passed = np.mean(chance[order].cumsum() <= shipped)
    assert shipped < 0.02 * chance.sum()
    assert np.mean(batch.actions != "act") < min(1 - passed, 0.25)


def test_one_cut_off_on_all_defects_stops_only_the_normal_class(fitted, tmp_path):
    artifact, test = edgefuse.Artifact.read(fitted), parts(20_000, 1)
    (cut_offs,) = artifact.describe()["cut_offs"]
    cut_off = cut_offs["ask_from"]["dent"]
    assert cut_offs["together"] and cut_offs["ask_from"] == {"dent": cut_off, "crack": cut_off}
    batch = assert_agrees(artifact, with_gaps(test), tmp_path)
    is_stopped = (batch.labels == "good") & (batch.probabilities[:, 1:].sum(axis=1) >= cut_off)
    assert is_stopped.any() and (is_stopped == (batch.actions == "ask")).all()
    batch = edgefuse.load(artifact).decide_batch(test)
    assert (
        0.005
        < ((batch.actions == "act") & (batch.labels == "good"))[test["label"] > 0].mean()
        < 0.02
    )
    assert (
        f"miss 'dent', 'crack', from {100 * cut_off:.3g}% in all" in cli("inspect", fitted).stdout
    )


@pytest.mark.parametrize("n_hidden", [0, 40])
def test_the_report_and_the_monitor_count_only_what_was_passed(fitted, n_hidden, tmp_path):
    rows, log = parts(2000, 2), tmp_path / "audit.db"
    rows["x"][np.flatnonzero(rows["label"])[::12][:n_hidden], 1:] = -2
    batch = live(fitted, log, rows, everyone)
    passed = ((batch.actions == "act") & (batch.labels == "good"))[rows["label"] > 0].mean()
    (promise,) = edgefuse.evaluate(fitted, rows).actions.promises
    assert promise.observed == pytest.approx(passed) and promise.broken == bool(n_hidden)
    alarms = [a for a in edgefuse.monitor(log).sites["default"].alarms if a.test == "max_miss"]
    assert ["labelled positives were missed" in str(alarm) for alarm in alarms] == [True] * bool(
        n_hidden
    )


def test_the_normal_class_is_found_by_name_or_share_and_outlives_a_correction():
    names = ["fine", "dent", "crack"]
    with pytest.raises(edgefuse.ConfigError, match=r"max_miss.*`decision.normal`"):
        edgefuse.fit(line(names), parts(1000, 0))
    assert edgefuse.fit(line(names, normal="fine"), parts(1000, 0)).rules[""].spec.normal == "fine"
    artifact = edgefuse.fit(line(names, threshold=0.95), parts(3000, 0, (0.9, 0.05, 0.05)))
    corrected = edgefuse.recalibrate(artifact, parts(1000, 1, (0.1, 0.85, 0.05)), site="b").artifact
    assert corrected.corrections[0].rules[""].spec.normal == "fine"
    assert [own["site"] for own in corrected.cut_offs()] == ["", "b"]


@pytest.mark.parametrize("keys", [{"multi_label": True}, {"unknown": "dent"}])
def test_with_no_normal_class_it_is_refused(keys):
    with pytest.raises(edgefuse.ConfigError, match="one number needs a normal class"):
        edgefuse.fit(line(threshold=0.9) | keys)


def test_a_task_may_have_one_limit_where_the_rest_go_by_class():
    config = line(max_miss={"dent": 0.5}, tasks={"final": {"max_miss": 0.001}})
    artifact = edgefuse.fit(config, parts(1000, 0))
    assert "task 'final': max_miss could not be validated" in artifact.report.warnings[-1]
    batch = edgefuse.load(artifact, task="final").decide_batch(parts(500, 1))
    assert ((batch.actions == "ask") == (batch.labels == "good")).all()


@pytest.mark.parametrize(
    ("multi_label", "rule"),
    [
        (False, {"threshold": {"a": 0.7}, "max_miss": {"b": 0.05}}),
        (False, {"max_error": 0.05}),
        (False, {"costs": {"ask": 0.3, "mistakes": {"b": {"a": 5}}}}),
        (False, {"costs": {"mistakes": {"a": {"b": 3}}}}),
        (False, {"costs": {"mistakes": {"a": {"b": 3}}}, "block_below": 0.7}),
        (False, {"threshold": 0.6, "block_below": 0.8}),
        (True, {"threshold": 0.6, "block_below": 0.8}),
        (True, {"max_error": 0.1, "max_miss": {"a": 0.05}}),
        (True, {"costs": {"ask": 0.3, "mistakes": {"b": {"miss": 5, "false_alarm": 2}}}}),
    ],
)
def test_the_cut_offs_shown_are_those_that_decide(multi_label, rule):
    def rows(seed):
        rng = np.random.default_rng(seed)
        label = (
            rng.random((2000, 2)) < 0.4 if multi_label else np.eye(2)[rng.integers(2, size=2000)]
        )
        x = 2 * label + rng.standard_normal((2000, 2))
        return {"x": x, "label": label if multi_label else label.argmax(axis=1)}

    config = one_signal("logits") | {"multi_label": multi_label, "decision": rule}
    artifact = edgefuse.fit(config, rows(0))
    (shown,) = artifact.cut_offs()
    batch = edgefuse.load(artifact).decide_batch(rows(1))
    p = batch.probabilities
    is_sure = p >= [shown["act_from"][name] for name in "ab"]
    is_clear = p < [shown["ask_from"].get(name, 1) for name in "ab"]
    if multi_label:
        assert ((batch.acted & ~batch.label_matrix) == is_clear).all()
    else:
        is_sure &= is_clear[:, ::-1]
    assert is_sure.any() and ((batch.acted & batch.label_matrix) == is_sure).all()
