"""How long `evaluate` and `compare` take, and how often `compare` holds back a refit."""

import time
import warnings

import numpy as np

import edgefuse
from bench.common import duration, logits_problem, table


def run(folder):
    warnings.simplefilter("ignore", edgefuse.FitWarning)
    sizes = ((10_000, 4, 10), (1_000_000, 4, 10), (5000, 3, 1000))
    table(
        "Evaluating, CPU time",
        ["Rows, signals, classes", "`evaluate`", "`compare`"],
        map(_times, sizes),
    )
    changes = {"None: a refit on other rows": 0, "One signal of four is lost": 1}
    rows = ([change, f"{_n_held_back(n_lost)} of 30"] for change, n_lost in changes.items())
    table("`compare` on 2,000 rows at 5 sites", ["Change", "Called worse"], rows)


def _problem(n_rows, n_signals, n_classes, seed):
    config, data, labels = logits_problem(n_rows, n_signals, n_classes, seed)
    return config, data | {"label": labels}


def _times(size):
    old, new = (edgefuse.fit(*_problem(2000, *size[1:], seed)) for seed in (0, 1))
    rows, cells = _problem(*size, 2)[1], [" x ".join(f"{n:,}" for n in size)]
    edgefuse.evaluate(old, _problem(50, *size[1:], 3)[1])  # so that imports are not timed
    for job in (lambda: edgefuse.evaluate(new, rows), lambda: edgefuse.compare(old, new, rows)):
        start_s = time.process_time()
        job()
        cells.append(duration(time.process_time() - start_s))
    return cells


def _n_held_back(n_lost):
    n_worse = 0
    for seed in range(0, 90, 3):
        old, (config, rows) = (
            edgefuse.fit(*_problem(1000, 4, 10, seed)),
            _problem(1000, 4, 10, seed + 1),
        )
        config["signals"] = dict(list(config["signals"].items())[n_lost:])
        test = _problem(2000, 4, 10, seed + 2)[1] | {"site": np.arange(2000) % 5}
        n_worse += edgefuse.compare(old, edgefuse.fit(config, rows), test).worse
    return n_worse
