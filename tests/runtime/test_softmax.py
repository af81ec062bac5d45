"""The cap and the floor."""

import numpy as np
import pytest

from edgefuse.fusion.softmax import capped_softmax


@pytest.mark.parametrize("n_classes", [2, 3, 16])
@pytest.mark.parametrize(("cap", "floor"), [(0.999, 0), (0.9995, 1e-5), (0.9, 1e-3), (0.5, 1e-3)])
def test_one_row_gets_what_a_table_does(n_classes, cap, floor):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(200, n_classes)) * rng.choice([0.1, 3, 10, 200], (200, 1))
    rows = np.array([capped_softmax(row, cap, floor=floor) for row in table])
    assert rows == pytest.approx(capped_softmax(table, cap, floor=floor), rel=1e-9, abs=0)
