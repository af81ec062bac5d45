"""Log loss beside what a user would otherwise build, and ECE beside published figures."""

import numpy as np
import yaml

import edgefuse
from bench.common import public_data, table
from bench.stacks import Rivals, log_loss

# The best rival's log loss on `test` and `dropped`, as recorded with the data. Its stack was tuned
# on a finer grid than the one here, so it counts as one more rival.
RECORDED_BEST = {
    "digits": (0.0616, 0.1793),
    "scenes": (0.6099, 0.9228),
    "ensemble": (0.1233, 0.1663),
    "birds": (0.3279, 0.5234),
    "office": (0.0459, 0.2387),
    "phone": (0.8446, 0.9932),
}
# The best cross-validated ECE in Ferrer and Ramos, TMLR 2025, in points.
PUBLISHED = {
    "cifar10_resnet-20": 0.8,
    "cifar100_resnet-20": 1.6,
    "agnews_gpt2": 3.7,
    "sst2_gpt2": 1.4,
    "pneumoniamnist_resnet50": 2.0,
}


def cross_validated_ece(path):
    """Return the ECE of default fits on five folds, in points."""
    with np.load(path) as data:
        logits, labels = data["logits"], data["label"]
    config = {
        "classes": [f"c{k}" for k in range(logits.shape[1])],
        "signals": {"x": {"kind": "logits"}},
    }
    folds, found = np.random.default_rng(0).permutation(len(labels)) % 5, np.empty(logits.shape)
    for own in (folds == fold for fold in range(5)):
        artifact = edgefuse.fit(config, {"x": logits[~own], "label": labels[~own]})
        found[own] = edgefuse.load(artifact).decide_batch({"x": logits[own]}).probabilities
    return 100 * edgefuse.metrics.ece(found, labels)


def _problem(folder, losses):
    config = yaml.safe_load((folder / "fusion.yaml").read_text())
    fit, *tests = (dict(np.load(folder / f"{name}.npz")) for name in ("fit", "test", "dropped"))
    runtime = edgefuse.load(edgefuse.fit(config, fit))
    rivals = Rivals({name: signal["kind"] for name, signal in config["signals"].items()}, fit)
    for name, test, best in zip(
        ("test", "dropped"), tests, RECORDED_BEST[folder.name], strict=True
    ):
        found = {
            rival: log_loss(p, test["label"]) for rival, p in rivals.probabilities(test).items()
        }
        found["recorded best"] = best
        own = log_loss(runtime.decide_batch(test).probabilities, test["label"])
        losses.append((f"{folder.name}, {name}", found, own, own / min(found.values())))


def run(folder):
    if (data := public_data()) is None:
        return
    losses = []
    for name in RECORDED_BEST:
        _problem(data / "problems" / name, losses)
    rows = [
        (name, *(f"{x:.4f}" for x in (*found.values(), own)), f"{ratio:.3f}")
        for name, found, own, ratio in losses
    ]
    table("Log loss", ["Problem", *losses[0][1], "edgefuse", "Over the best rival"], rows)
    ratios = [ratio for *_, ratio in losses]
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.3f}; worst {max(ratios):.3f}.")
    rows = (
        (n, f"{cross_validated_ece(data / 'published' / f'{n}.npz'):.1f}", best)
        for n, best in PUBLISHED.items()
    )
    table("Cross-validated ECE, in points", ["Outputs", "edgefuse", "Best published"], rows)
