"""Multi-label log loss beside what a user would otherwise build, and a fit of 6,000 labels."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy.special import expit, softmax

import edgefuse
from bench.common import duration, public_data, table
from bench.label_stacks import Rivals, log_loss

# The best rival's log loss on `test` and `dropped`, as recorded with the data: one more rival.
RECORDED_BEST = {"objects": (0.0549, 0.0662), "chest": (0.2591, 0.2672), "ecg": (0.0152, 0.0153)}
# Single-label outputs that are made into multi-label problems, and how many rows to fit on.
MIXED = {
    "problems/phone/test.npz": 400,
    "problems/gas/test.npz": 150,
    "problems/digits/test.npz": 200,
    "published/cifar100_resnet-20.npz": 300,
    "published/agnews_gpt2.npz": 1000,
}


def _config(rows):
    signals = {name: "probabilities" for name in rows if name != "label"}
    classes = [f"c{k}" for k in range(rows["label"].shape[1])]
    return {"multi_label": True, "classes": classes, "signals": signals}


def _mixed(path, n_fit):
    """Return fit, test and dropped rows. Each joins one to three of the file's by their maximum."""
    data, rng = dict(np.load(path)), np.random.default_rng(0)
    names = [name for name, x in data.items() if x.ndim == 2][:3]
    tables = {name: softmax(data[name], axis=1) for name in names}
    whole = rng.permutation(np.flatnonzero(np.isfinite(sum(tables.values())).all(axis=1)))
    tables["label"] = np.eye(data[names[0]].shape[1], dtype=int)[data["label"]]
    parts = []
    for pool, n_rows in zip(np.array_split(whole, 2), (n_fit, 2000), strict=True):
        picks = rng.choice(pool, (n_rows, 3))
        picks = np.where(rng.random(picks.shape) < 0.5, picks[:, :1], picks)
        parts.append({name: x[picks].max(axis=1) for name, x in tables.items()})
    draws = rng.random((len(names), 2000, 1))
    is_kept = (draws < 0.5) | (draws == draws.min(axis=0))
    dropped = {
        n: np.where(kept, parts[1][n], np.nan) for n, kept in zip(names, is_kept, strict=True)
    }
    return parts + [parts[1] | dropped] * (len(names) > 1)


def _compare(title, problems):
    rows, ratios = [], []
    for name, (fit, *tests) in problems.items():
        runtime, rivals = edgefuse.load(edgefuse.fit(_config(fit), fit)), Rivals(fit)
        for i, test in enumerate(tests):
            found = [log_loss(p, test["label"]) for p in rivals.probabilities(test).values()]
            found += RECORDED_BEST.get(name, ())[i : i + 1]
            own = log_loss(runtime.decide_batch(test).probabilities, test["label"])
            ratios.append(own / min(found))
            losses = (f"{x:.4f}" for x in (*found, own))
            rows.append((f"{name}, {('test', 'dropped')[i]}", *losses, f"{ratios[-1]:.3f}"))
    rivals = ["Average", "Shared stack", "Stack per class", "Recorded best"][: len(found)]
    table(title, ["Problem", *rivals, "edgefuse", "Over the best rival"], rows)
    print(f"\nGeometric mean {np.exp(np.log(ratios).mean()):.3f}; worst {max(ratios):.3f}.")


def _many_labels(n_classes=6000, n_rows=500, n_signals=3):
    rng, shape = np.random.default_rng(0), (n_rows, n_classes)
    labels = rng.random(shape, np.float32) < 0.3 / np.arange(1, n_classes + 1) ** 0.7
    shared = np.float32(3) * labels + 0.7 * rng.standard_normal(shape, np.float32)
    rows = {
        f"s{s}": expit(2 * (shared + rng.standard_normal(shape, np.float32)) - 7)
        for s in range(n_signals)
    } | {"label": labels}
    start = time.process_time()
    edgefuse.fit(_config(rows), rows)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return n_classes, n_rows, n_signals, duration(time.process_time() - start), f"{peak_mb:.0f} MB"


def run(folder):
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that the peak is its own
        found = fresh.submit(_many_labels).result()
    table("Fitting many labels", ["Labels", "Rows", "Signals", "CPU time", "Peak memory"], [found])
    if (data := public_data()) is None:
        return
    parts = ("fit", "test", "dropped")
    public = {
        name: [dict(np.load(data / "problems" / name / f"{part}.npz")) for part in parts]
        for name in RECORDED_BEST
    }
    _compare("Log loss with several labels", public)
    mixed = {
        path.split("/")[1].split("_")[0]: _mixed(data / path, n_fit)
        for path, n_fit in MIXED.items()
    }
    _compare("Log loss on mixtures of single-label rows", mixed)
