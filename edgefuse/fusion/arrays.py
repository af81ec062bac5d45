"""Array steps that the export can trace."""

from __future__ import annotations

from typing import Any

import numpy as np


def rows_of(table: np.ndarray, index: Any) -> Any:
    """Return `table[index]`. numpy would not pass that on to the export's traced arrays."""
    return table.take(index, axis=0) if type(index) is np.ndarray else index.rows_of(table)
