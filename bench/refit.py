"""Swapping one model of a fitted artifact, and fitting on a large gallery."""

import time
import tracemalloc
import warnings

import numpy as np
import yaml

import edgefuse
from bench.common import duration, public_data, table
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


def run(folder):
    warnings.simplefilter("ignore", edgefuse.FitWarning)
    _gallery(folder, 100, 10, 100)  # for its imports
    sizes = ((2000, 1), (20_000, 1), (2000, 20), (20_000, 200))
    rows = (_gallery(folder, *size) for size in sizes)
    table("Fitting 2,000 rows on a gallery", ["Examples", "People", "CPU", "Peak memory"], rows)
    if data := public_data():
        headings = ["Refitted on", "Accuracy", "Log loss", "`compare`", "The reverse"]
        table(
            "`cameras`, with one model replaced", headings, _swap(data / "problems/cameras", folder)
        )
