"""What running some of the signals costs, with each model that they share counted once."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from edgefuse.config.spec import CROP_SUFFIX, Config
from edgefuse.models.model import Model


@dataclass
class RunCosts:
    """The cost of each run: that of a model, or of taking a reading that needs none.

    Attributes
    ----------
    ms : float (runs,)
    needs : bool (signals, runs)
    is_gate : bool (runs,), a crop's detector. It runs even where its signal ends up missing
    names : by run, the signals and crops that share it
    """

    ms: np.ndarray
    needs: np.ndarray
    is_gate: np.ndarray
    names: list[list[str]]

    @classmethod
    def of(
        cls, config: Config, models: Mapping[str, Model], profiled: Mapping[str, float]
    ) -> RunCosts:
        """Take each cost as declared, else as profiled, else as timed here, else 0.

        `models` and `profiled` go by the names in `config.model_specs`.
        """
        specs = config.signals | config.model_specs
        users: dict[Model | str, list[str]] = {}
        for name in specs:
            users.setdefault(models.get(name, name), []).append(name)
        ms = []
        for run, names in users.items():
            declared = [x for name in names if (x := specs[name].cost.ms) is not None]
            known = declared or [profiled[n] for n in names if n in profiled and n in models]
            ms.append(max(known) if known else time_ms(run) if isinstance(run, Model) else 0.0)
        needs = [
            [not {name, name + CROP_SUFFIX}.isdisjoint(names) for names in users.values()]
            for name in config.signals
        ]
        is_gate = [not config.signals.keys() >= set(names) for names in users.values()]
        return cls(np.array(ms), np.array(needs), np.array(is_gate), list(users.values()))

    def spent(self, present: np.ndarray, signals: Collection[int]) -> np.ndarray:
        """Return ms (rows,) for these signals, given where each is `present` (rows, signals)."""
        own = list(signals)
        ran = (present[:, own] @ self.needs[own]) | (self.is_gate & self.needs[own].any(axis=0))
        return ran @ self.ms

    def free_after(self, signals: Collection[int]) -> np.ndarray:
        """Return bool (signals,): those that cost nothing more once these have run."""
        is_left = (self.ms > 0) & ~self.needs[list(signals)].any(axis=0)
        return ~(self.needs & is_left).any(axis=1)


def time_ms(model: Model) -> float:
    """Return the median time of a few runs on synthetic readings."""
    readings = model.synthetic_readings(0)
    times_s: list[float] = []
    deadline_s = time.perf_counter() + 0.5
    while len(times_s) < 3 or (len(times_s) < 30 and time.perf_counter() < deadline_s):
        start_s = time.perf_counter()
        model.run(model.prepare(readings))
        times_s.append(time.perf_counter() - start_s)
    return 1000 * float(np.median(times_s))
