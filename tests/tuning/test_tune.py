"""Costs here are declared, or differ a hundredfold, so that no result rests on a close timing."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import edgefuse
from edgefuse.config.loading import load_config
from edgefuse.profiling.rig import Rig
from edgefuse.runtime.models import Overrides
from edgefuse.tuning import settings, tune
from edgefuse.tuning.choosing import favourite
from edgefuse.tuning.result import Budget, Choice, Quality, Setting, Tolerance
from edgefuse.tuning.rewrite import tuned_config
from edgefuse.tuning.search import CostAndLoss, promising_sets
from tests.helpers import cli
from tests.model_makers import onnx_dense
from tests.profiling.boards import ina219

QUICK = {"seconds": 0.005}


def sensors(strengths, n_rows=200, shares=(0.5, 0.5)):
    """Return rows of two-class logits; a strength may be given for each class."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(shares), n_rows, p=shares)
    truth = np.eye(len(shares))[labels]
    rows = {name: truth * by + rng.normal(size=truth.shape) for name, by in strengths.items()}
    return rows | {"label": labels}


def priced(classes="ab", **costs_ms):
    signals = {name: {"kind": "logits", "cost": {"ms": ms}} for name, ms in costs_ms.items()}
    return {"classes": list(classes), "signals": signals}


@pytest.mark.parametrize(("max_ms", "expected"), [(3500, "fair"), (5000, "weak fair")])
def test_the_best_set_within_the_budget_is_chosen(max_ms, expected):
    rows = sensors({"weak": 0.8, "fair": 1.3, "strong": 2.6})
    found = edgefuse.tune(priced(weak=1000, fair=3000, strong=8000), rows, max_ms=max_ms, **QUICK)
    assert list(found.config["signals"]) == expected.split() and found.best.p95_ms <= max_ms


def test_the_cheapest_set_within_a_share_of_the_best_loss_is_chosen():
    rows = sensors({"idle": 0, "weak": 0.8, "strong": 2}, 600)
    config = priced(idle=4000, weak=1000, strong=2000)
    found = edgefuse.tune(config, rows, max_worse=0.5, **QUICK)
    assert found.best.signals == ("strong",) and found.best.harm.bound <= 0.5
    assert edgefuse.tune(config, rows, max_worse=0.03, **QUICK).best.signals == ("weak", "strong")


def test_a_budget_that_nothing_meets_names_the_nearest():
    config = priced(cheap=1000, dear=5000)
    with pytest.raises(edgefuse.ConfigError, match=r"nothing meets 10 ms\. The nearest is cheap,"):
        edgefuse.tune(config, sensors({"cheap": 1, "dear": 2}), max_ms=10, **QUICK)
    config["signals"]["dear"]["required"] = True
    with pytest.raises(edgefuse.ConfigError, match="The nearest is dear,"):
        edgefuse.tune(config, sensors({"cheap": 1, "dear": 2}), max_ms=2000, **QUICK)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), "5"])
def test_a_budget_must_be_a_positive_number(limit):
    with pytest.raises(edgefuse.ConfigError, match="max_ms: got"):
        edgefuse.tune(priced(x=1), sensors({"x": 1}), max_ms=limit)


def test_the_rule_in_force_decides_between_signals():
    """One tells the common classes apart; only the other sees the rare one."""
    rows = sensors({"common": (4, 0, 0), "rare": (0, 0, 6)}, 300, (0.47, 0.47, 0.06))
    config = priced(["ok", "odd", "crack"], common=1000, rare=1000)
    assert edgefuse.tune(config, rows, max_ms=1500, **QUICK).best.signals == ("common",)
    config["decision"] = {"costs": {"mistakes": {"ok": {"odd": 0.1}, "odd": {"ok": 0.1}}}}
    found = edgefuse.tune(config, rows, max_ms=1500, **QUICK)
    assert (found.best.signals, found.measure) == (("rare",), "the rule's mean cost")


def test_the_loss_counts_absent_and_broken_sensors():
    rows, config = sensors({"x": 3}), priced(x=1000)
    (alone,) = edgefuse.tune(config, rows, **QUICK).choices
    assert alone.quality.loss > 1.1 * alone.quality.log_loss


def test_several_labels_are_tuned_too(tmp_path):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(200, 3))
    rows = {n: by * (labels - 0.5) + rng.normal(size=(200, 3)) for n, by in (("a", 1), ("b", 3))}
    config = priced("xyz", a=1000, b=1000) | {"multi_label": True}
    found = edgefuse.tune(config, rows | {"label": labels}, max_ms=1500, **QUICK)
    assert found.best.signals == ("b",)
    assert "Choices" in found.report(tmp_path / "page.html").read_text()


def test_energy_is_measured_or_a_labelled_estimate_or_refused(tmp_path):
    def tuned(**keys):
        rig = Rig(root=tmp_path, **keys)
        given = priced(x=1), sensors({"x": 2}), Budget(max_mj=1e5)
        return tune.tune(*given, rig, Overrides(), lambda *_: None, Tolerance()).best

    with pytest.raises(edgefuse.ConfigError, match="--watts-per-core"):
        tuned()
    assert "mJ (estimate)" in str(tuned(watts_per_core=2, **QUICK))
    ina219(tmp_path, 5, 2000, name="ina226")
    assert tuned(seconds=0.5).energy == "measured"


def test_the_search_finds_a_good_set_of_24_without_trying_them_all():
    rng, scored = np.random.default_rng(0), []
    gains, costs = rng.random((2, 24))

    def score(names):
        scored.append(own := [int(name) for name in names])
        return CostAndLoss(costs[own].sum() / 3, 1 / (1 + gains[own].sum()))

    groups = [frozenset([str(i)]) for i in range(24)]
    sets = promising_sets(frozenset(), groups, score, bool)
    assert len(scored) < 6 * 24**2 and len(sets) <= 13
    most = np.zeros(3001)  # the knapsack's exact answer, in thousandths of cost
    for gain, cost in zip(gains, np.ceil(1000 * costs).astype(int), strict=True):
        most[cost:] = np.maximum(most[cost:], most[:-cost] + gain)
    assert min(s.loss for s in map(score, sets) if s.cost <= 1) < 1.05 / (1 + most[-1])


def test_more_threads_or_another_device_must_clearly_gain():
    def setting(p95_ms, cpu_ms, energy_mj=None):
        return Setting((), 1, p95_ms, p95_ms, cpu_ms, energy_mj)

    one, two, four, npu = setting(9, 9), setting(5, 10), setting(4.8, 12), setting(6, 1)
    assert settings.fastest([one, two, four, npu]) is two
    assert settings.thriftiest([one, two, four, npu]) is npu
    assert settings.thriftiest([one, setting(30, 1)]) is one
    assert settings.thriftiest([known := setting(9, 9, 18), npu]) is known


def test_early_exit_is_tried_and_written_with_this_boards_times(tmp_path):
    config = {"classes": ["a", "b"], "signals": {}, "fusion": {"early_exit": 0.05}}
    for name in "xy":
        model = onnx_dense(tmp_path / f"{name}.onnx", np.eye(2))
        config["signals"][name] = {"kind": "logits", "model": model}
    rows = sensors({"x": 2, "y": 2})
    (exits,) = [c for c in edgefuse.tune(config, rows, **QUICK).choices if c.early_exit]
    written = tuned_config(config, exits, {})
    ms = exits.settings["x"].p50_ms
    assert written["signals"]["x"]["cost"]["ms"] == pytest.approx(ms, rel=0.01)
    assert len(edgefuse.fit(written, rows).early_exit.stages) == 2


@pytest.mark.parametrize(
    ("by_fold", "stays"),
    [((0.3, 0.3, 0.3), False), ((0.4, 0.4, 0.4), False), ((0.2, 0.5, 0.25), True)],
)
def test_a_signal_that_fits_the_budget_goes_only_on_evidence(by_fold, stays):
    def choice(signals, by_fold):
        quality = Quality(np.mean(by_fold), by_fold, np.mean(by_fold), 0.9, 0.8, 0)
        return Choice(signals, None, {}, quality, 1, 1, None, "not measured")

    lean, rich = choice(("a",), (0.3, 0.3, 0.3)), choice(("a", "b"), by_fold)
    assert favourite({lean: 0.2, rich: 0.9}) is (rich if stays else lean)
    assert favourite({lean: 0.2, rich: 1.1}) is lean


def test_the_written_config_fits_from_its_own_folder(tmp_path):
    (given := tmp_path / "given").mkdir()
    (tmp_path / "out").mkdir()
    onnx_dense(given / "m.onnx", np.eye(2))
    (given / "names.txt").write_text("no\n007\n")
    (given / "fusion.yaml").write_text(
        "classes: names.txt\nsignals:\n"
        "  model: {kind: logits, model: m.onnx, reads: x, place: [tensorrt, cpu], threads: 64}\n"
        "  twin: {kind: logits, model: m.onnx, reads: x, place: [tensorrt, cpu], threads: 64}\n"
        "  dear: {kind: logits, cost: {ms: 90000}}\n"
        "  door: category\n"
        "decision: {threshold: {'no': 0.8, '007': 0.9}}\n"
    )
    rows = sensors({"x": 2, "dear": 3})
    rows |= {"door": rows["label"] * 0, "label": np.array(["no", "007"])[rows["label"]]}
    np.savez(data := tmp_path / "rows.npz", **rows)
    tuned, plot = tmp_path / "out/tuned.yaml", tmp_path / "plot.svg"
    options = "--max-ms", 5000, "--seconds", 0.005, "--plot", plot, "--json", "-o", tuned
    found = json.loads(cli("tune", given / "fusion.yaml", data, *options).stdout)
    assert "model does not run on tensorrt: not installed" in found["notes"]
    assert "dear" in found["notes"][-1] and "Chosen" in plot.read_text()
    assert found["settings"]["model"] == found["settings"]["twin"]
    written = yaml.safe_load(tuned.read_text())["signals"]
    assert list(written) == ["model", "twin", "door"]
    assert Path(written["model"]["model"]) == Path("../given/m.onnx")
    assert load_config(tuned)[0].decision.threshold == {"no": 0.8, "007": 0.9}
    assert edgefuse.load(edgefuse.fit(tuned, data)).decide({"x": [0, 9]}).label == "007"
    assert "overwritten" in cli("tune", tuned, data, "-o", tuned, status=2).stderr
