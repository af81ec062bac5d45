"""The rule, against its definition written out for one head at a time."""

import numpy as np
import pytest
from scipy import special

import edgefuse
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT, NEVER, NOT_VALIDATED, Rule, head_shape

CLASSES = ["a", "b", "c"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_each_set_of_signals_has_its_own_thresholds_and_guards(multi_label):
    signals = dict.fromkeys("xyz", "logits")
    blank = edgefuse.fit({"classes": CLASSES, "signals": signals, "multi_label": multi_label})
    rng, sets = np.random.default_rng(0), [1, 3, 6]
    shape = (len(sets), *head_shape(3, multi_label))
    guards = np.where(rng.random(shape) < 0.5, rng.uniform(0, 0.2, shape), NEVER)
    rule = Rule(blank.config.decision, rng.uniform(0.4, 0.95, shape), guards, np.uint64(sets))
    ids, scores = rng.integers(1, 8, 500), rng.normal(0, 3, (500, 3)).astype(np.float32)
    quality = (ids[:, None] >> np.arange(3) & 1).astype(np.float32)
    policy = Policy(blank.config, blank.fuser, rule)
    judged = policy.limits(quality).judge(scores)
    assert 0.1 < np.mean(judged.verdicts == ACT) < 0.5
    for i, x in enumerate(scores):
        one = policy.limits(quality[[i]]).judge(x[None])
        assert (one.verdicts == judged.verdicts[i]).all()
        for head, log_odds in enumerate([[0, own] for own in x] if multi_label else [x]):
            p = special.softmax(log_odds)
            label = p.argmax()
            assert judged.labels[i, head] == label
            if ids[i] not in sets:
                assert judged.verdicts[i, head] == NOT_VALIDATED
                continue
            row = sets.index(ids[i])
            is_clear = np.delete(p < guards[row, head], label).all()
            is_sure = p[label] >= rule.thresholds[row, head, label]
            assert (judged.verdicts[i, head] == ACT) == (is_sure and is_clear)
