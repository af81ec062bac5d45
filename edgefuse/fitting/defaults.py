"""What the rule does where the config is silent, for one label or several."""

from __future__ import annotations

import numpy as np

DEFAULT_THRESHOLD = 0.9
_CLEAR_EVIDENCE = 3.0  # the likelihood ratio at which the default rule asks about a rare class


def clearly_favoured(prior: np.ndarray) -> np.ndarray:
    """Return the probability of each class once the evidence has tripled its odds."""
    return _CLEAR_EVIDENCE * prior / (_CLEAR_EVIDENCE * prior + 1 - prior)
