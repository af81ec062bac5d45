"""What the rule does where the config is silent, for one label or several."""

from __future__ import annotations

import numpy as np

from edgefuse.fusion.spread import CLEAR_EVIDENCE

DEFAULT_THRESHOLD = 0.9


def clearly_favoured(prior: np.ndarray) -> np.ndarray:
    """Return the probability of each class once the evidence has tripled its odds."""
    return CLEAR_EVIDENCE * prior / (CLEAR_EVIDENCE * prior + 1 - prior)
