"""Swapping one model of a fitted artifact, gating that with `compare`, and a large gallery."""

import time
import tracemalloc
import warnings

import numpy as np
import yaml

import edgefuse
from bench.common import duration, logits_problem, public_data, table
from edgefuse.field.log.feedback import Outcome, record_outcomes

N_NEW = 120


def _swap(cameras, folder):
    """Fit two models on a log of answers, then replace one, with a few new pictures."""
    config = yaml.safe_load((cameras / "fusion.yaml").read_text())
    small, other, large = (s | {"model": cameras / s["model"]} for s in config["signals"].values())
    before, after = (config | {"signals": {"a": small, "b": b}} for b in (other, large))
    logged, rest = (dict(np.load(cameras / f"{name}.npz")) for name in ("fit", "test"))
    few, test = ({n: x[part] for n, x in rest.items()} for part in np.s_[:N_NEW, N_NEW:])
    with edgefuse.load(edgefuse.fit(before), log=(log := folder / "audit.db")) as runtime:
        ids = runtime.decide_batch(logged).ids
    truth = [config["classes"][k] for k in logged["label"]]
    record_outcomes(log, [Outcome(i, "corrected", t) for i, t in zip(ids, truth, strict=True)])
    old = edgefuse.fit(before, log)
    for name, new in (
        (f"the log and {N_NEW} pictures", edgefuse.fit(after, log, few, from_=old)),
        (f"{N_NEW} pictures alone", edgefuse.fit(after, few)),
    ):
        found, reverse = edgefuse.compare(old, new, test), edgefuse.compare(new, old, test)
        changes = found.overall.accuracy, found.overall.log_loss
        verdicts = ("fails" if one.worse else "passes" for one in (found, reverse))
        yield name, *(f"{one.old:.3f} > {one.new:.3f}" for one in changes), *verdicts


def _gallery(folder, n_examples, per_person, n_rows=2000):
    rng, n_people = np.random.default_rng(0), n_examples // per_person
    centres = rng.standard_normal((n_people, 64), np.float32)

    def faces(people):
        noise = rng.standard_normal((len(people), 64), np.float32)
        return {"face": centres[people] + noise, "label": people}

    np.savez(folder / "gallery.npz", **faces(np.arange(n_examples) % n_people))
    signals = {"face": {"kind": "embedding", "gallery": folder / "gallery.npz"}}
    config = {"classes": [f"p{k}" for k in range(n_people)], "signals": signals}
    data = faces(rng.integers(n_people, size=n_rows))
    tracemalloc.start()
    start_s = time.process_time()
    edgefuse.fit(config, data)
    spent_s, peak = time.process_time() - start_s, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{n_examples:,}", f"{n_people:,}", duration(spent_s), f"{peak / 1e6:.0f} MB"


def _held_back(n_lost):
    """Count the refits on other rows, less some signals, that `compare` calls worse."""

    def problem(n_rows, seed):
        config, data, labels = logits_problem(n_rows, 4, 10, seed)
        return config, data | {"label": labels}

    n_worse = 0
    for seed in range(0, 90, 3):
        old, (config, rows) = edgefuse.fit(*problem(1000, seed)), problem(1000, seed + 1)
        config["signals"] = dict(list(config["signals"].items())[n_lost:])
        test = problem(2000, seed + 2)[1] | {"site": np.arange(2000) % 5}
        n_worse += edgefuse.compare(old, edgefuse.fit(config, rows), test).worse
    return f"{n_worse} of 30"


def run(folder):
    warnings.simplefilter("ignore", edgefuse.FitWarning)
    _gallery(folder, 100, 10, 100)  # for its imports
    sizes = ((2000, 1), (20_000, 1), (2000, 20), (20_000, 200))
    rows = (_gallery(folder, *size) for size in sizes)
    table("Fitting 2,000 rows on a gallery", ["Examples", "People", "CPU", "Peak memory"], rows)
    rows = [("None", _held_back(0)), ("One signal of four is lost", _held_back(1))]
    table("`compare` on 2,000 rows at 5 sites", ["Change", "Called worse"], rows)
    if data := public_data():
        headings = ["Refitted on", "Accuracy", "Log loss", "`compare`", "The reverse"]
        table(
            "`cameras`, with one model replaced", headings, _swap(data / "problems/cameras", folder)
        )
