"""The user's config with some models in cheaper forms, and the order in which those are tried."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgefuse.config.loading import load_config
from edgefuse.errors import EdgefuseError
from edgefuse.fitting.pipeline import uncalibrated
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.setup import Setup, open_setup
from edgefuse.profiling.loops import Workload, signal_loops
from edgefuse.runtime import Progress, Runtime
from edgefuse.runtime.models import Overrides
from edgefuse.tuning.forms import ModelForms, forms_of
from edgefuse.tuning.quality import Refit
from edgefuse.tuning.result import Attempt, Form, Harm, Setting
from edgefuse.tuning.rewrite import with_form
from edgefuse.tuning.sample import TuningRows
from edgefuse.tuning.settings import CLEARLY_LESS, CPU, thriftiest, with_settings
from edgefuse.tuning.timing import Stopwatch

_TIMED_ROWS = 24
_FEW_CALLS, _BRIEF_S = 4, 0.1  # enough for a mean, though not for a tail or a power meter
# A model that takes less time than this is not worth any risk.
_LEAST_MS = 0.3
_LEAST_SHARE = 0.05  # of all the models' time


@dataclass(eq=False)
class Variant:
    """A config as a user would write it, and once it has been run, its outputs on the sample."""

    config: dict[str, Any]
    forms: dict[str, Form]  # by model; none for those that are as given
    setup: Setup
    rows: Rows = field(init=False)
    _refits: dict[object, Refit] = field(default_factory=dict)

    def refit(
        self,
        signals: Collection[str],
        early_exit: float | None = None,
        costs_ms: dict[str, float] | None = None,
    ) -> Refit:
        """Return a fit of some of its signals, which is made only once."""
        if (key := (frozenset(signals), early_exit)) not in self._refits:
            self._refits[key] = Refit(self.setup, self.rows, signals, early_exit, costs_ms)
        return self._refits[key]


@dataclass
class VariantRunner:
    """All that is needed to open, time and run any variant of one config."""

    folder: Path
    sample: TuningRows
    stopwatch: Stopwatch
    overrides: Overrides
    progress: Progress
    scratch: Path
    notes: list[str] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)

    @contextmanager
    def opened(self, config: dict[str, Any], forms: dict[str, Form]) -> Iterator[Variant]:
        """Open its models just as `fit` will. What has been run outlasts them."""
        loaded = load_config(config)[0]
        with open_setup(loaded, self.folder, self.sample.data.columns) as setup:
            yield Variant(config, forms, setup)

    def changed(
        self, start: Variant, changes: Sequence[tuple[ModelForms, Form]]
    ) -> AbstractContextManager[Variant]:
        """Return `opened` for a variant with some more of its models in these forms."""
        config = start.config
        forms = dict(start.forms)
        for model_forms, form in changes:
            if form != Form():
                config = with_form(config, model_forms.names, form, model_forms.known)
                forms |= dict.fromkeys(model_forms.names, form)
        return self.opened(config, forms)

    def run(self, variant: Variant) -> None:
        """Fill in its `rows`. A model that an earlier variant had is not run again."""
        forms = "".join(f", {form}" for form in dict.fromkeys(variant.forms.values()))
        variant.rows = variant.setup.rows_of(
            self.sample.data, lambda step, share: self.progress(step + forms, share), self.scratch
        )

    def shrinkable(
        self, setup: Setup, settings: dict[str, list[Setting]], folder: Path
    ) -> list[ModelForms]:
        """Return the forms of each model that has any, the slowest model first."""
        sharing: dict[object, list[str]] = {}
        for name, model in setup.models.items():
            sharing.setdefault(model, []).append(name)
        costs = [(thriftiest(settings[names[0]]).p50_ms, names) for names in sharing.values()]
        least_ms = max(_LEAST_MS, _LEAST_SHARE * sum(ms for ms, _ in costs))
        found = []
        for i, (ms, names) in enumerate(sorted(costs, reverse=True)):
            self.progress(f"making cheaper forms of {names[0]}", i / len(costs))
            if ms < least_ms:
                why = f"it takes only {ms:.2g} ms" if ms else "the rows hold no reading for it"
                self.notes.append(f"{names[0]} is kept as it is: {why}.")
            else:
                found.append(forms_of(setup, names, self.sample.data, folder / f"{i}", self.notes))
        return [
            model_forms
            for model_forms in found
            if model_forms and (model_forms.int8 or model_forms.sizes[1:])
        ]

    @contextmanager
    def loops(
        self, variants: Sequence[Variant], names: Collection[str], settings: dict[str, Setting]
    ) -> Iterator[list[Workload]]:
        """Yield a loop for each variant's named models, in their places and with no fallback."""
        only = {name: Setting(own.place[:1], own.threads) for name, own in settings.items()}
        with ExitStack() as stack:
            found = []
            for variant in variants:
                artifact = with_settings(uncalibrated(variant.setup), only)
                runtime = stack.enter_context(Runtime(artifact, self.overrides))
                loops = signal_loops(runtime, self.sample.readings[:_TIMED_ROWS])
                found += [loops[loops[name].shares or name] for name in names]
            yield found

    def cheapest_within(
        self,
        start: Variant,
        model_forms: ModelForms,
        settings: dict[str, Setting],
        harm_of: Callable[[Variant, float], Harm],
        limit: float,
        chance: float,
    ) -> Variant:
        """Step down the sizes in int8, and then on in float, each until a form is over the limit.

        `harm_of` bounds a variant's harm, with some chance of being wrong. That chance is halved
        after each form that fails, so however many are tried, the chance that a harmful one passes
        is under twice the first. It extends fixed-sequence testing to go on past a near miss.
        """
        best = start
        first = 1
        name = model_forms.names[0]
        for is_int8 in (True, False) if model_forms.int8 else (False,):
            for step in range(0 if is_int8 else first, len(model_forms.sizes)):
                attempt = Attempt(name, form := model_forms.form(step, is_int8))
                self.progress(f"timing {name}, {form}", step / len(model_forms.sizes))
                try:
                    with self.changed(start, [(model_forms, form)]) as variant:
                        attempt.ms, best_ms = self._costs_ms([variant, best], name, settings)
                        if attempt.ms < CLEARLY_LESS * best_ms:
                            self.run(variant)
                            attempt.harm = harm_of(variant, chance)
                except EdgefuseError as error:
                    self.notes.append(f"{name} does not work as {form}: {error}")
                    break
                self.attempts.append(attempt)
                if (harm := attempt.harm) is None:
                    if not step:  # int8 that gains nothing here will not at another size
                        break
                elif harm.bound <= limit:
                    best = variant
                    first = step + 1
                else:
                    chance /= 2
                    if harm.share > limit:
                        break
        return best

    def _costs_ms(
        self, variants: Sequence[Variant], name: str, settings: dict[str, Setting]
    ) -> list[float]:
        """Return one model's CPU time in each variant; on an accelerator, its latency."""
        with self.loops(variants, [name], settings) as loops:
            timings = self.stopwatch.in_turns(loops, _FEW_CALLS, seconds=_BRIEF_S)
        return [own.cpu_ms if settings[name].place[0] == CPU else own.p50_ms for own in timings]
