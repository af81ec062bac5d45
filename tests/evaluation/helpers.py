"""A line with a rare defect, and several findings on one picture."""

import numpy as np

LINE = {
    "classes": ["good", "defect"],
    "prior": {"good": 0.995, "defect": 0.005},
    "signals": {"camera": "logits", "xray": "logits"},
}
FINDINGS = {
    "classes": ["mass", "fluid", "break"],
    "multi_label": True,
    "signals": {"front": "logits", "side": "logits"},
}


def line_rows(n_rows, share, seed, strengths=(3.0, 2.0)):
    rng = np.random.default_rng(seed)
    labels = (rng.random(n_rows) < share).astype(int)
    rows = {"label": np.array(LINE["classes"])[labels]}
    for name, strength in zip(LINE["signals"], strengths, strict=True):
        rows[name] = np.eye(2)[labels] * strength + rng.normal(size=(n_rows, 2))
    return rows


def finding_rows(n_rows, seed, strength=2.0):
    rng = np.random.default_rng(seed)
    labels = (rng.random((n_rows, 3)) < [0.3, 0.2, 0.08]).astype(float)
    front, side = (labels - 0.5) * strength + rng.normal(size=(2, n_rows, 3))
    return {"front": front, "side": side, "label": labels}
