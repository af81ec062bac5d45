"""The drift alarm beside MAPIE's risk monitor, and recalibration on months of real drift."""

import numpy as np

import edgefuse
from bench.common import public_data, table
from edgefuse.field.monitor.claims import ConfidenceTest


def labels_until_alarm(confidence, right):
    """Return how many labels the alarm took; None if it stayed quiet."""
    alarm = ConfidenceTest().add(np.arange(len(right)) + 1, confidence, right)
    return alarm and alarm.at_id


def healthy(n_labels, seed, gap=0.0):
    rng = np.random.default_rng(seed)
    confidence = 0.4 + 0.6 * rng.beta(4, 1, n_labels)
    return confidence, rng.random(n_labels) < confidence - gap


def jump(seed):
    """3,000 labels at 3% error and then 20%, all claimed at 97%."""
    errors = np.repeat([0.03, 0.2], [3000, 5000])
    return np.full(len(errors), 0.97), np.random.default_rng(seed).random(len(errors)) > errors


def recalibrated(folder, site, seed):
    """Return ECE on the rest of a batch of the gas sensors, before and after 200 of its labels."""
    artifact, data = (
        edgefuse.fit(folder / "fusion.yaml", folder / "fit.npz"),
        dict(np.load(folder / "test.npz")),
    )
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(data["site"] == site))
    labelled, rest = ({name: x[part] for name, x in data.items()} for part in np.split(rows, [200]))
    after = edgefuse.recalibrate(artifact, labelled).artifact
    found = (edgefuse.load(one).decide_batch(rest).probabilities for one in (artifact, after))
    return [edgefuse.metrics.ece(probabilities, rest["label"]) for probabilities in found]


def _mapie_delay(right):
    from mapie.exchangeability_testing import RiskMonitoring

    monitor = RiskMonitoring(risk="accuracy", threshold=0.06, warn=False)  # our tolerance: 3 points
    monitor.update(np.ones(len(right), int), right.astype(int))
    passed = np.flatnonzero(monitor.online_risk_lower_bound_sequence_history > monitor.threshold)
    return passed[0] + 1 - 3000 if len(passed) else np.inf


def run(folder):
    ours = [labels_until_alarm(*jump(seed)) - 3000 for seed in range(20)]
    theirs = [_mapie_delay(jump(seed)[1]) for seed in range(20)]
    rows = [
        (name, f"{np.median(x):.0f}", max(x))
        for name, x in (("edgefuse", ours), ("MAPIE RiskMonitoring", theirs))
    ]
    table(
        "Labels to catch errors jumping from 3% to 20%, 20 runs",
        ["Monitor", "Median", "Worst"],
        rows,
    )
    rows = (
        (
            f"{100 * gap:g} points",
            sum(
                labels_until_alarm(*healthy(100_000, seed, gap)) is not None for seed in range(100)
            ),
        )
        for gap in (0, 0.03)
    )
    table("False alarms in 100 runs of 100,000 labels", ["True gap", "Alarms"], rows)
    if (data := public_data()) is not None:
        found = {
            s: np.array([recalibrated(data / "problems/gas", s, seed) for seed in range(10)]).T
            for s in ("batch3", "batch6", "batch8")
        }
        rows = [
            (s, f"{a.mean():.3f}", f"{b.mean():.3f}", f"{(b / a).max():.2f}")
            for s, (a, b) in found.items()
        ]
        table(
            "Recalibrating `gas` on 200 labels, 10 draws",
            ["Batch", "ECE before", "After", "Worst after / before"],
            rows,
        )
