"""The decision rules in simulations whose truth is known, beside MAPIE's risk control."""

import warnings

import numpy as np
from scipy.special import softmax
from scipy.stats import binom

import edgefuse
from bench.common import logits_problem, table
from bench.dependent_rows import fitted
from edgefuse.fitting.rules.cut_offs import lowest_threshold
from edgefuse.fitting.rules.sample_size import Sample

MAX_ERROR = 0.05
COSTS = {"ask": 1, "mistakes": {"defect": {"good": 500}, "good": {"defect": 2}}}


def max_error_trials(n_fits, n_rows=1000):
    """Yield, for each fit, its runtime; and first the rows that stand for the whole population."""
    _, population, truth = logits_problem(50_000, 3, 4, seed=10_000)
    yield population, truth
    for seed in range(n_fits):
        config, data, labels = logits_problem(n_rows, 3, 4, seed)
        yield edgefuse.load(
            edgefuse.fit(config | {"decision": {"max_error": MAX_ERROR}}, {**data, "label": labels})
        )


def acted_and_wrong(acted, right):
    return acted.mean(), 1 - right[acted].mean() if acted.any() else 0.0


def inspection_line(n_rows, seed):
    """Return a config, rows with 0.5% defects, and each row's true chance of a defect."""
    rng = np.random.default_rng(seed)
    defect = rng.random(n_rows) < 0.005
    gaps = {"camera": 3.0, "sound": 2.0, "weight": 1.0}
    data = {name: rng.standard_normal(n_rows) + gap * defect for name, gap in gaps.items()}
    log_odds = np.log(0.005 / 0.995) + sum(
        gap * data[name] - gap**2 / 2 for name, gap in gaps.items()
    )
    config = {"classes": ["good", "defect"], "signals": {name: {"kind": "scores"} for name in gaps}}
    return config, {**data, "label": defect.astype(int)}, 1 / (1 + np.exp(-log_odds))


def cost_over_lowest(seed, n_rows=20_000):
    """Return the expected cost of a fit under `costs`, over that of knowing every chance."""
    config, data, _ = inspection_line(n_rows, seed)
    _, test, chance = inspection_line(400_000, 999)
    batch = edgefuse.load(edgefuse.fit(config | {"decision": {"costs": COSTS}}, data)).decide_batch(
        test
    )
    options = np.array([500 * chance, 2 * (1 - chance), np.ones_like(chance)])
    taken = np.where(batch.actions == "act", batch.label_indexes, 2)
    return options[taken, np.arange(len(chance))].mean() / options.min(axis=0).mean()


def share_missed(seed, n_rows=20_000):
    """Return the share of defects shipped, and of rows acted on, under `max_miss` of 5%."""
    config, data, _ = inspection_line(n_rows, seed)
    _, test, chance = inspection_line(400_000, 999)
    artifact = edgefuse.fit(config | {"decision": {"max_miss": {"defect": 0.05}}}, data)
    batch = edgefuse.load(artifact).decide_batch(test)
    acted = batch.actions == "act"
    return chance[acted & (batch.labels == "good")].sum() / chance.sum(), acted.mean()


DEFECTS = {"dent": 0.0025, "scratch": 0.0015, "crack": 0.001}
ONE_LIMIT = 0.02


def three_defects(n_rows, seed):
    """Return a config, rows with 0.5% defects of three kinds, and each row's true chance of one."""
    rng, prior = np.random.default_rng(seed), np.array([0.995, *DEFECTS.values()])
    label = rng.choice(4, n_rows, p=prior)
    # Each kind raises its own score, and the others' a little. The microphone hears mostly cracks.
    camera = np.array([[0, 0, 0, 0], [0, 5.5, 1, 1], [0, 1, 5.5, 1], [0, 1, 1, 4.5]])
    sound = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0.5, 0], [0, 0, 0, 2.5]])
    rows, log_odds = {"label": label}, np.log(prior)
    for name, means in (("camera", camera), ("sound", sound)):
        rows[name] = means[label] + rng.standard_normal((n_rows, 4))
        log_odds = log_odds + rows[name] @ means.T - (means**2).sum(axis=1) / 2
    config = {
        "classes": ["good", *DEFECTS],
        "signals": dict.fromkeys(("camera", "sound"), "logits"),
    }
    return config, rows, 1 - softmax(log_odds, axis=1)[:, 0]


def one_limit(seed, n_rows=50_000, n_test=100_000):
    """Return the shares of defects shipped and of parts sent to a person, for each of three rules.

    The first is `max_miss` as one number. The others pass a part under one threshold on the same
    fit's chance of a defect, set by an exact binomial test: on as many fresh rows, or on the fit's.
    """
    config, rows, _ = three_defects(n_rows, seed)
    _, fresh, _ = three_defects(n_rows, 10_000 + seed)
    _, test, chance = three_defects(n_test, 99_999)
    artifact = fitted(config | {"decision": {"max_miss": ONE_LIMIT}}, rows)
    runtime = edgefuse.load(artifact, watch=False)
    batch = runtime.decide_batch(test)
    shipped = (batch.actions == "act") & (batch.label_indexes == 0)
    found = [(chance[shipped].sum() / chance.sum(), np.mean(batch.actions != "act"))]
    for own in (fresh, rows):
        defects = runtime.decide_batch({n: x[own["label"] > 0] for n, x in own.items()})
        ranked = np.sort(defects.probabilities[:, 1:].sum(axis=1))
        n_passed = np.sum(binom.cdf(range(len(ranked)), len(ranked), ONE_LIMIT) <= 0.1)
        passed = batch.probabilities[:, 1:].sum(axis=1) < np.append(0, ranked)[n_passed]
        found.append((chance[passed].sum() / chance.sum(), np.mean(~passed)))
    return found


def _one_limit(n_fits=60):
    found = np.array([one_limit(seed) for seed in range(n_fits)]).transpose(1, 2, 0)
    names = "`max_miss: 0.02`", "One threshold, from fresh rows", "One threshold, from the fit rows"
    for name, (missed, asked) in zip(names, found, strict=True):
        shares = missed.mean(), np.mean(missed > ONE_LIMIT), asked.mean(), np.median(asked)
        yield name, *(f"{share:.1%}" for share in shares)


def _mapie_threshold(confidence, right, method):
    from mapie.risk_control import BinaryClassificationController

    # Acting is the positive class, so the error among acted rows is one minus precision.
    controller = BinaryClassificationController(
        lambda x: np.c_[1 - x, x], "precision", 1 - MAX_ERROR, 0.9, fwer_method=method
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return controller.calibrate(confidence, right.astype(int)).best_predict_param or 2.0


def _max_error(n_fits=200):
    trials = max_error_trials(n_fits)
    population, truth = next(trials)
    found = {}
    for seed, runtime in enumerate(trials):
        _, fresh, labels = logits_problem(1000, 3, 4, 5000 + seed)
        for name, keys in (("all signals", list(population)), ("one signal", ["s0"])):
            batch, held = (
                runtime.decide_batch({k: rows[k] for k in keys}) for rows in (population, fresh)
            )
            right = held.label_indexes == labels
            thresholds = {
                "edgefuse's test": lowest_threshold(
                    held.confidences, ~right, Sample(np.ones(1000)), MAX_ERROR
                ),
                "MAPIE, Holm": _mapie_threshold(held.confidences, right, "bonferroni_holm"),
                "MAPIE, fixed sequence": _mapie_threshold(
                    held.confidences, right, "fixed_sequence"
                ),
            }
            acted = {"`fit`, end to end": batch.actions == "act"} | {
                r: batch.confidences >= t for r, t in thresholds.items()
            }
            for rule, rows in acted.items():
                found.setdefault((name, rule), []).append(
                    acted_and_wrong(rows, batch.label_indexes == truth)
                )
    for key, results in found.items():
        shares, errors = np.array(results).T
        yield *key, f"{shares.mean():.1%}", f"{np.mean(errors > MAX_ERROR):.1%}"


def run(folder):
    table(
        "`max_error: 0.05`, 200 fits on 1,000 rows",
        ["Present", "Rule", "Acts on", "Fits over the limit"],
        _max_error(),
    )
    costs, (missed, acted) = (
        [cost_over_lowest(s) for s in range(60)],
        np.array([share_missed(s) for s in range(60)]).T,
    )
    rows = [
        (
            "`costs`: expected cost over the lowest possible",
            f"{np.mean(costs):.3f}",
            f"{max(costs):.3f}",
        ),
        ("`max_miss` of 5%: defects shipped", f"{missed.mean():.1%}", f"{missed.max():.1%}"),
        ("the same: fits over the limit", f"{np.mean(missed > 0.05):.0%}", ""),
        ("the same: rows acted on", f"{acted.mean():.1%}", f"{acted.min():.1%}"),
    ]
    table(
        "An inspection line with 0.5% defects, 60 fits on 20,000 rows", ["", "Mean", "Worst"], rows
    )
    table(
        "Three defects at 0.5% in all, 60 fits on 50,000 rows",
        ["Rule", "Defects shipped", "Fits over the limit", "Sent to a person", "The median"],
        _one_limit(),
    )
