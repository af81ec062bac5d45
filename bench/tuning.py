"""`tune` against fitting and timing every subset of the signals, for five budgets."""

import itertools
import time

import numpy as np

import edgefuse
from bench.common import public_data, table
from edgefuse.cli.starter import EXAMPLE
from edgefuse.config.loading import read_yaml
from edgefuse.data import read_data

WATTS_PER_CORE = 2
# Each budget lies this far, on a log scale, from the cheapest subset's cost to the dearest's.
BUDGETS = (("ms", 0.15), ("mJ", 0.35), ("ms", 0.55), ("mJ", 0.8), ("ms", 1.15))


def _measured(config, problem):
    """Fit a config; return its test log loss, and its costs on the test rows."""
    test = dict(np.load(problem / "test.npz"))
    with edgefuse.load(edgefuse.fit(config, problem / "fit.npz")) as runtime:
        columns = {name: test[name] for name in runtime.artifact.config.readings}
        labels = read_data(test, runtime.artifact.config, labelled=True).labels
        loss = edgefuse.metrics.log_loss(runtime.decide_batch(columns).probabilities, labels)
        order = np.random.default_rng(1).permutation(len(labels))[:500]
        times_s, cpu_start_s = [], time.process_time()
        for row in [{name: x[i] for name, x in columns.items()} for i in order]:
            start_s = time.perf_counter()
            runtime.decide(row)
            times_s.append(time.perf_counter() - start_s)
        cpu_ms = 1000 * (time.process_time() - cpu_start_s) / len(order)
    return {"loss": loss, "ms": 1000 * np.percentile(times_s, 95), "mJ": WATTS_PER_CORE * cpu_ms}


def _rows(name, problem):
    config = read_yaml(problem / "fusion.yaml")
    signals = {n: s | {"model": problem / s["model"]} for n, s in config["signals"].items()}
    subsets = {
        names: _measured(config | {"signals": {n: signals[n] for n in names}}, problem)
        for size in range(1, len(signals) + 1)
        for names in itertools.combinations(signals, size)
    }
    for unit, position in BUDGETS:
        costs = [found[unit] for found in subsets.values()]
        limit = min(costs) * (max(costs) / min(costs)) ** position
        try:
            tuned = edgefuse.tune(
                problem / "fusion.yaml",
                problem / "fit.npz",
                seconds=0.1,
                watts_per_core=WATTS_PER_CORE,
                **{f"max_{unit.lower()}": limit},
            )
        except edgefuse.ConfigError as error:  # a busy machine slows even the cheapest
            yield [name, f"{limit:.3g} {unit}", error, *"----"]
            continue
        found = _measured(tuned.config, problem)
        best = min(other["loss"] for other in subsets.values() if other[unit] <= limit)
        yield [
            name,
            f"{limit:.3g} {unit}",
            " + ".join(tuned.best.signals) + ", early exit" * bool(tuned.best.early_exit),
            f"{found[unit]:.3g} {unit}",
            f"{found['loss']:.3f}",
            f"{best:.3f}",
            f"{found['loss'] / best:.2f}",
        ]


def run(folder):
    problems = {"demo": EXAMPLE}
    if data := public_data():
        problems["cameras"] = data / "problems/cameras"
    table(
        "Tuning to a budget",
        ["Problem", "Budget", "Chosen", "Measured again", "Test log loss", "Best subset", "Ratio"],
        (row for name, problem in problems.items() for row in _rows(name, problem)),
    )
