"""Shortlisting sets of signals, and fitting and timing each, for any variant of the config."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import ConfigError, DataError
from edgefuse.fitting.model_costs import RunCosts
from edgefuse.fitting.pipeline import uncalibrated
from edgefuse.profiling.loops import decision_loop
from edgefuse.profiling.rig import ENOUGH_CALLS
from edgefuse.runtime import Runtime
from edgefuse.tuning.choosing import SAFE_SHARE
from edgefuse.tuning.quality import Refit
from edgefuse.tuning.result import Budget, Choice, Setting
from edgefuse.tuning.search import WITHIN_REACH, CostAndLoss, Names, promising_sets
from edgefuse.tuning.settings import Settings, fastest, thriftiest, time_settings, with_settings
from edgefuse.tuning.timing import ROUNDS
from edgefuse.tuning.variants import Variant, VariantRunner

_EARLY_EXITS = (0.01, 0.03)
_NOISE = 1.3  # how much too slow a choice may look when it is timed briefly
_FINALISTS = 3
_CALLS_FOR_A_MEAN = 10


class Origin(NamedTuple):
    """What a choice was made from. Without labels it has no `refit`."""

    variant: Variant
    artifact: Artifact
    refit: Refit | None


@dataclass
class Tuner:
    """The choices that have been fitted and timed so far."""

    runner: VariantRunner
    budget: Budget
    origins: dict[Choice, Origin] = field(default_factory=dict)
    _worst_shares: dict[Choice, float] = field(default_factory=dict)  # of those timed at length

    @property
    def choices(self) -> list[Choice]:
        """Cheapest first."""
        return sorted(self.origins, key=lambda choice: (self.share(choice), choice.p95_ms))

    def timed(self, variant: Variant, settings: Settings) -> Settings:
        """Return these places and thread counts, with what the variant's models take in them."""
        runner = self.runner
        runner.progress("timing the models", 0)
        fresh = {name: list(map(replace, own)) for name, own in settings.items()}
        artifact = uncalibrated(variant.setup)
        rows = runner.sample.readings
        time_settings(fresh, artifact, rows, runner.stopwatch, runner.overrides)
        return fresh

    def try_sets(self, variant: Variant, settings: Settings, *also: Names) -> None:
        """Fit and time the most promising sets of signals, and any that are given."""
        sets = list(dict.fromkeys((*self._shortlist(variant, settings), *also)))
        for i, signals in enumerate(sets):
            self.runner.progress("fitting and timing", i / len(sets))
            self._try_set(variant, settings, signals)

    def try_settings(self, origin: Origin, settings: Settings) -> list[Choice]:
        """Time a choice with its thriftiest settings and, if that is too slow, its quickest."""
        names = origin.artifact.config.model_specs
        thrifty, quick = ({n: pick(settings[n]) for n in names} for pick in (thriftiest, fastest))
        tried = [self._add(origin, thrifty)]
        if quick != thrifty and tried[0].p95_ms > SAFE_SHARE * (self.budget.max_ms or np.inf):
            tried.append(self._add(origin, quick))
        return tried

    def best(
        self,
        among: Collection[Choice],
        pick: Callable[[dict[Choice, float]], Choice],
        given: Choice,
    ) -> Choice:
        """Time the favourites in turns, and for longer, until the favourite has been so timed.

        `pick` takes each choice's share of the budget. `given` is timed too, for comparison.
        """
        while True:
            # One brief timing may have been disturbed, which raises its tail most.
            shares = {
                c: self._worst_shares.get(c, self.budget.share(c.p50_ms, c.energy_mj) / _NOISE)
                for c in self.choices
                if c in among
            }
            if (best := pick(shares)) in self._worst_shares:
                break
            finalists = [given]
            for _ in range(min(_FINALISTS, len(shares))):
                finalists.append(pick(shares))
                del shares[finalists[-1]]
            self.runner.progress("timing the best again", len(self._worst_shares) / len(among))
            self._time(list(dict.fromkeys(finalists)), ROUNDS)
        if shares[best] > 1:  # none met it in every round, but one may have in most
            best = min(self._worst_shares.keys() & among, key=self.share)
        if self.share(best) == np.inf:
            raise ConfigError(
                "--max-mj: no meter measured these decisions. Raise --seconds, or give "
                "--watts-per-core to estimate energy from CPU time."
            )
        if self.share(best) > 1:
            busy = " The machine was busy, too: try again when it is not."
            raise ConfigError(
                f"nothing meets {self.budget}. The nearest is {best}."
                + busy * self.runner.stopwatch.was_busy
                + "".join(f"\n{note}" for note in self.runner.notes)
            )
        return best

    def share(self, choice: Choice) -> float:
        return self.budget.share(choice.p95_ms, choice.energy_mj)

    def _shortlist(self, variant: Variant, settings: Settings) -> list[Names]:
        """Return the sets of signals worth fitting, ranked by hiding signals from a fit of all."""
        config = variant.setup.config
        specs = config.signals
        # Only for which signals share which runs; the times are replaced.
        runs = RunCosts.of(config, variant.setup.models, dict.fromkeys(settings, 1.0))
        groups: dict[bytes, set[str]] = {}
        for (name, spec), needs in zip(specs.items(), runs.needs & (runs.ms > 0), strict=True):
            is_fixed = spec.required or not needs.any()
            groups.setdefault(b"" if is_fixed else needs.tobytes(), set()).add(name)
        fixed = frozenset(groups.pop(b"", ()))

        def price(name: str) -> tuple[float, float]:
            """Return a run's least milliseconds and millijoules, so as to err towards trying."""
            if (own := settings.get(name)) is None:
                return specs[name].cost.ms or 0, 0
            return fastest(own).p50_ms, thriftiest(own).energy_mj or 0

        prices = np.array([price(names[0]) for names in runs.names])
        whole = variant.refit(specs)

        def score(signals: Names) -> CostAndLoss:
            used = runs.needs[[name in signals for name in specs]].any(axis=0)
            ms, mj = prices[used].sum(axis=0)
            # With no budget every set is within it, and its time still ranks it.
            cost = ms / 1e9 if self.budget == Budget() else self.budget.share(ms, mj)
            return CostAndLoss(cost, whole.loss_with(signals))

        def is_valid(signals: Names) -> bool:
            evidence = [s for s in signals if specs[s].is_evidence]
            return len(evidence) >= max(config.fusion.min_signals, 1)

        return promising_sets(fixed, list(map(frozenset, groups.values())), score, is_valid)

    def _try_set(self, variant: Variant, settings: Settings, signals: Names) -> None:
        """Fit and time a set. If it is over the budget, try quicker settings and early exit."""
        models = variant.setup.only(signals).models
        if variant.forms and variant.forms.keys().isdisjoint(models):
            return  # it has been tried as given
        costs_ms = {name: thriftiest(settings[name]).p50_ms for name in models}
        has_stages = len(set(models.values())) > 1
        given = variant.setup.config.fusion.early_exit
        exits = (given,) if given else _EARLY_EXITS
        for early_exit in (None, *exits) if has_stages else (None,):
            try:
                refit = variant.refit(signals, early_exit, costs_ms)
            except (ConfigError, DataError):
                return
            if early_exit and not refit.can_exit_early:
                continue
            tried = self.try_settings(Origin(variant, refit.artifact, refit), settings)
            least = min(self.budget.share(c.p50_ms, c.energy_mj) for c in tried)
            share = min(map(self.share, tried))
            if 0 < share <= SAFE_SHARE / _NOISE or least > WITHIN_REACH * _NOISE:
                return

    def _add(self, origin: Origin, settings: dict[str, Setting]) -> Choice:
        config = origin.artifact.config
        quality = origin.refit.quality if origin.refit else None
        choice = Choice(tuple(config.signals), config.fusion.early_exit, settings, quality)
        choice.forms = {n: form for n, form in origin.variant.forms.items() if n in settings}
        self.origins[choice] = origin
        self._time([choice], rounds=1)
        return choice

    def _time(self, choices: Sequence[Choice], rounds: int) -> None:
        """Time whole decisions in turns, each round on other rows."""
        readings = self.runner.sample.readings
        calls = _CALLS_FOR_A_MEAN
        if self.budget != Budget():
            calls = max(ENOUGH_CALLS, len(readings) // ROUNDS if rounds > 1 else 0)
        with ExitStack() as stack:
            loops = []
            for choice in choices:
                artifact = with_settings(self.origins[choice].artifact, choice.settings)
                names = {*artifact.config.readings, *artifact.config.checks}
                rows = [{name: x for name, x in row.items() if name in names} for row in readings]
                runtime = stack.enter_context(Runtime(artifact, self.runner.overrides))
                loops.append(decision_loop(runtime, rows))
            timings = self.runner.stopwatch.in_turns(loops, calls, rounds)
        for choice, timing in zip(choices, timings, strict=True):
            specs = self.origins[choice].artifact.config.signals.values()
            declared_ms = sum(spec.cost.ms or 0 for spec in specs if not spec.model)
            choice.p50_ms = timing.p50_ms + declared_ms
            choice.p95_ms = timing.p95_ms + declared_ms
            choice.cpu_ms = timing.cpu_ms + declared_ms
            choice.energy_mj = timing.energy_mj
            choice.energy = timing.energy
            if rounds > 1:
                worst_ms = timing.worst_p95_ms + declared_ms
                self._worst_shares[choice] = self.budget.share(worst_ms, timing.energy_mj)
