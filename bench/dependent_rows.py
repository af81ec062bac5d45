"""Whether error limits hold on rows that are not independent: events, people and visits."""

import warnings
from dataclasses import replace

import numpy as np

import edgefuse
from bench.common import table
from edgefuse.field.sources.spec import EventSpec
from edgefuse.field.sources.visit import Candidate, Visit

MAX_ERROR = 0.05
CONFIG = {
    "classes": ["a", "b", "c"],
    "signals": {"s0": {"kind": "logits"}, "s1": {"kind": "logits"}},
    "decision": {"max_error": MAX_ERROR},
}


def events(n_events, n_frames, seed, jitter=0.05, strength=1.6):
    """Return rows in recorded order. The frames of one event differ by `jitter` of its noise."""
    rng = np.random.default_rng(seed)
    event = np.repeat(np.arange(n_events), n_frames)
    labels = rng.integers(3, size=n_events)[event]
    strength = np.broadcast_to(strength, n_events)[event, None]
    rows = {
        name: strength * np.eye(3)[labels]
        + np.sqrt(1 - jitter**2) * rng.standard_normal((n_events, 3))[event]
        + jitter * rng.standard_normal((len(event), 3))
        for name in CONFIG["signals"]
    }
    return rows | {"label": labels, "group": event}


def people(n_people, n_rows, seed):
    """Return independent rows from people, some of whom are much harder than others."""
    strength = np.random.default_rng(seed).normal(1.8, 0.5, n_people).repeat(n_rows)
    rows = events(n_people * n_rows, 1, seed, strength=strength)
    return rows | {"group": rows["group"] // n_rows}


def ungrouped(rows):
    return {name: column for name, column in rows.items() if name != "group"}


def fitted(config, rows):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return edgefuse.fit(config, rows)


def outcome(artifact, rows):
    """Return the share of rows that are acted on, and of those that are wrong."""
    batch = edgefuse.load(artifact, watch=False).decide_batch(rows)
    acted = batch.actions == "act"
    return acted.mean(), (acted & (batch.label_indexes != rows["label"])).sum() / max(
        acted.sum(), 1
    )


def replayed_actions(artifact, rows, n_frames, is_bounded=True):
    """Return bool (visits, frames) twice: the decisions that act, and the wrong labels."""
    batch = edgefuse.load(artifact, watch=False).decide_batch(rows)
    rule, shape = artifact.rules[""], (-1, n_frames)
    if not is_bounded:
        rule = replace(rule, visit_looks=n_frames, visit_confidence=0, visit_acts_again=True)
    is_sure, labels = (batch.actions == "act").reshape(shape), batch.label_matrix
    confidences = batch.confidences.reshape(shape)
    acts = rule.acts_in_visit(is_sure, confidences, labels.reshape(*is_sure.shape, -1))
    return acts, (batch.label_indexes != rows["label"]).reshape(shape)


def live_actions(artifact, rows, n_frames):
    """Return bool (visits, frames): the decisions that act in a running service's own `Visit`."""
    runtime, acts = edgefuse.load(artifact, watch=False), []
    for row in range(len(rows["label"])):
        if row % n_frames == 0:
            visit = Visit(EventSpec(()))
            visit.trigger("motion", True, True, 0.0)
            visit.open((), artifact.rules[""], 0.0)
        decision = runtime.decide({name: rows[name][row] for name in CONFIG["signals"]})
        look = visit.offer(Candidate(decision, None, {}), 0.1 * (row % n_frames))
        acts.append(look is not None and look.decision.action == "act")
    return np.reshape(acts, (-1, n_frames))


def visit_outcome(artifact, rows, n_frames, is_bounded=True):
    """Return the share of visits that act, and of all their actions that are wrong."""
    acts, is_wrong = replayed_actions(artifact, rows, n_frames, is_bounded)
    return acts.any(axis=1).mean(), (acts & is_wrong).sum() / max(acts.sum(), 1)


def visit_misses(artifact, rows, n_frames, is_bounded=True):
    """Return the share of visits that act, and of class a's in which any action is wrong."""
    acts, is_wrong = replayed_actions(artifact, rows, n_frames, is_bounded)
    is_missed = (acts & is_wrong).any(axis=1)
    return acts.any(axis=1).mean(), is_missed[rows["label"][::n_frames] == 0].mean()


def _line(name, results):
    shares, errors = np.array(results).T
    return name, len(results), f"{shares.mean():.1%}", f"{np.mean(errors > MAX_ERROR):.1%}"


def _lines(n_fits):
    frames, anyone = ungrouped(events(30_000, 1, 10_000)), ungrouped(people(30_000, 1, 10_000))
    for name, make, population in (
        ("200 events, one frame each", lambda s: ungrouped(events(200, 1, s)), frames),
        ("200 events of 12 frames, with `group`", lambda s: events(200, 12, s), frames),
        ("the same, without", lambda s: ungrouped(events(200, 12, s)), frames),
        ("30 people of 50 rows; tried on new people", lambda s: people(30, 50, s), anyone),
    ):
        yield _line(name, [outcome(fitted(CONFIG, make(s)), population) for s in range(n_fits)])
    yield from visit_lines(n_fits // 4)


def visit_lines(n_fits):
    visits = events(15_000, 8, 10_000, jitter=0.7)
    missing = CONFIG | {"decision": {"max_miss": {"a": MAX_ERROR}, "threshold": 0.6}}
    for key, config, score in (
        ("", CONFIG, visit_outcome),
        (", `max_miss`", missing, visit_misses),
    ):
        artifacts = [fitted(config, events(400, 8, s, jitter=0.7)) for s in range(n_fits)]
        for name, is_bounded in (("as validated", True), ("if any might act", False)):
            results = [score(artifact, visits, 8, is_bounded) for artifact in artifacts]
            yield _line(f"400 visits of 8 decisions{key}, {name}", results)


def run(folder, n_fits=200):
    headings = ["Fit rows", "Fits", "Acts on", "Fits over the limit"]
    table("`max_error: 0.05` on rows that are not independent", headings, _lines(n_fits))
