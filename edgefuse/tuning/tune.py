"""`tune`: the best choice within a budget, or the cheapest within a limit on what is lost."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.config.loading import ConfigSource, load_config, read_yaml
from edgefuse.config.schema import to_plain
from edgefuse.errors import ConfigError, EdgefuseError
from edgefuse.fitting.pipeline import uncalibrated
from edgefuse.models.places import check_places
from edgefuse.profiling.board import detect_board
from edgefuse.profiling.rig import Rig, check_positive
from edgefuse.runtime import Progress
from edgefuse.runtime.models import Overrides
from edgefuse.tuning.choosing import SAFE_SHARE, cheapest, favourite
from edgefuse.tuning.forms import ModelForms
from edgefuse.tuning.harm import CHANCE, changed_answers, find_classes, rise_in_loss, too_little
from edgefuse.tuning.loss import loss_name
from edgefuse.tuning.quality import answers_at_face_value
from edgefuse.tuning.result import Budget, Choice, Harm, Tolerance, Tuning
from edgefuse.tuning.rewrite import tuned_config, with_paths
from edgefuse.tuning.sample import labelled_sample, unlabelled_sample
from edgefuse.tuning.settings import CPU, Settings, fastest, thriftiest, working_settings
from edgefuse.tuning.timing import Stopwatch
from edgefuse.tuning.tuner import Origin, Tuner
from edgefuse.tuning.variants import Variant, VariantRunner

_LEAST_LIMIT = 0.001  # `max_changed` then keeps 12,000 of a video's frames in temporary files
_SMALL_SHARE = 0.2  # of the budget: models that take less cannot make room for much more


def tune(
    config: ConfigSource,
    data: Any,
    budget: Budget,
    rig: Rig,
    overrides: Overrides,
    progress: Progress,
    limit: Tolerance,
) -> Tuning:
    """See `edgefuse.tune`."""
    _check(budget, limit, rig)
    loaded, folder = load_config(config, check_places)
    plain = read_yaml(Path(config)) if isinstance(config, str | os.PathLike) else to_plain(config)
    plain = with_paths(plain, lambda path: str(folder / path) if (folder / path).exists() else path)
    made = Path(tempfile.mkdtemp(prefix="edgefuse-"))  # the result names the models in it
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="edgefuse-") as scratch:
        if limit.max_changed:
            sample = unlabelled_sample(
                data, loaded, folder, limit.max_changed, Path(scratch), progress
            )
        else:
            sample = labelled_sample(data, loaded)
        overrides = replace(overrides, cache_dir=overrides.cache_dir or scratch)
        runner = VariantRunner(folder, sample, Stopwatch(rig), overrides, progress, Path(scratch))
        tuner = Tuner(runner, budget)
        with runner.opened(plain, {}) as start:
            runner.run(start)
            runner.notes += start.rows.notes
            progress("trying each back end", 0)
            working = working_settings(uncalibrated(start.setup), overrides, runner.notes)
            settings = tuner.timed(start, working)
            search = _Search(runner, tuner, start, settings, made)
            if limit.max_changed:
                given, best = search.within_changes(limit.max_changed)
            elif limit.max_worse:
                given, best = search.within_loss(limit.max_worse)
            else:
                given, best = search.within_budget()
    variant = tuner.origins[best].variant
    files = {key: record.path for key, record in variant.setup.records.items()}
    readings = variant.setup.only(best.signals).config.readings
    if unused := [name for name in loaded.readings if name not in readings]:
        runner.notes.append(f"It no longer takes these readings: {', '.join(unused)}.")
    return Tuning(
        board=detect_board(rig.root),
        budget=budget,
        limit=limit,
        measure=loss_name(loaded),
        settings=settings,
        attempts=runner.attempts,
        choices=tuner.choices,
        given=given,
        best=best,
        busy=runner.stopwatch.was_busy,
        config=tuned_config(variant.config, best, files),
        models=[record.path for record in start.setup.records.values()],
        notes=runner.notes,
    )


def _check(budget: Budget, limit: Tolerance, rig: Rig) -> None:
    check_positive(**vars(budget), **vars(limit))
    if limit.max_worse and limit.max_changed:
        raise ConfigError("give --max-worse for labelled rows, or --max-changed; not both.")
    for key, share in vars(limit).items():
        if share and not _LEAST_LIMIT <= share < 1:
            raise ConfigError(
                f"{key}: got {share:g}; expected a share of at least {_LEAST_LIMIT} and under 1, "
                "such as 0.02 for 2%."
            )
    if budget.max_mj and not (rig.meters or rig.watts_per_core):
        raise ConfigError(
            "--max-mj needs a power meter, and none works here (see `edgefuse doctor`). Give "
            "--watts-per-core to estimate energy from CPU time."
        )


@dataclass
class _Search:
    """The three ways to tune. Each returns the choice that is the config as given, and the best.

    `start` is that config, still open, and `made` is the folder for new models.
    """

    runner: VariantRunner
    tuner: Tuner
    start: Variant
    settings: Settings
    made: Path

    def within_budget(self) -> tuple[Choice, Choice]:
        """Take the lowest loss, with cheaper models if all the signals do not fit as they are."""
        given = self._try_given()
        if not self._all_fit(self.start) and (shrinkable := self._shrinkable()):
            if any(model_forms.int8 for model_forms in shrinkable):
                self._shrink_to_budget(shrinkable, is_int8=True)
            self._shrink_to_budget(shrinkable, is_int8=False)
        return given, self.tuner.best(self.tuner.choices, favourite, given)

    def within_loss(self, limit: float) -> tuple[Choice, Choice]:
        """Take the cheapest within `limit` of the best loss with the models as given."""
        tuner = self.tuner
        given = self._try_given()
        best = favourite(dict.fromkeys(tuner.choices, 0.0))
        old = self.start.refit(best.signals)
        labels = self.start.rows.labels
        n_classes = len(self.start.setup.config.classes)
        answers = labels == 1 if labels.ndim > 1 else labels[:, None] == np.arange(n_classes)

        def harm_of(variant: Variant, chance: float) -> Harm:
            return rise_in_loss(variant.refit(best.signals), old, chance)

        last, chance = self._shrink_to_limit(answers, harm_of, Tolerance(max_worse=limit))
        if last is not self.start:
            tuner.try_sets(last, self._settings_for(last), frozenset(best.signals))
        # The rest are tested in no order, so they share the chance of a mistake (Bonferroni).
        n_cheaper = 1 + sum(choice.cost_ms < best.cost_ms for choice in tuner.choices)
        for choice, (_, _, refit) in tuner.origins.items():
            assert refit is not None
            is_tested = choice.signals == best.signals and not choice.early_exit
            choice.harm = rise_in_loss(refit, old, chance if is_tested else CHANCE / n_cheaper)
        within = [c for c in tuner.choices if c.harm and c.harm.bound <= limit]
        return given, tuner.best(within, cheapest, given)

    def within_changes(self, limit: float) -> tuple[Choice, Choice]:
        """Take the cheapest models that change at most `limit` of the answers. All signals stay."""
        tuner = self.tuner
        start = self.start
        old = answers_at_face_value(start.setup, start.rows)
        is_find = find_classes(start.setup, old)

        def harm_of(variant: Variant, chance: float) -> Harm:
            new = answers_at_face_value(variant.setup, variant.rows)
            return changed_answers(new, old, is_find, self.runner.sample, chance)

        last, chance = self._shrink_to_limit(old, harm_of, Tolerance(max_changed=limit))
        given = tuner.try_settings(Origin(start, uncalibrated(start.setup), None), self.settings)[0]
        if last is not start:
            origin = Origin(last, uncalibrated(last.setup), None)
            for choice in tuner.try_settings(origin, self._settings_for(last)):
                choice.harm = harm_of(last, chance)
        return given, tuner.best(tuner.choices, cheapest, given)

    def _try_given(self) -> Choice:
        """Try the sets of signals with the models as they are, and return the one that has all."""
        self.tuner.try_sets(self.start, self.settings)
        return max(self.tuner.origins, key=lambda choice: len(choice.signals))

    def _settings_for(self, variant: Variant) -> Settings:
        """Time a variant on the CPU, and on any other device that won with the given models."""
        kept = {
            name: [s for s in own if s.place[0] == CPU or s in (fastest(own), thriftiest(own))]
            for name, own in self.settings.items()
        }
        return self.tuner.timed(variant, kept)

    def _shrinkable(self) -> list[ModelForms]:
        return self.runner.shrinkable(self.start.setup, self.settings, self.made)

    def _all_fit(self, variant: Variant) -> bool:
        n_signals = len(variant.setup.config.signals)
        return any(
            self.tuner.share(choice) <= SAFE_SHARE
            for choice, origin in self.tuner.origins.items()
            if origin.variant is variant and len(choice.signals) == n_signals
        )

    def _shrink_to_limit(
        self, answers: np.ndarray, harm_of: Callable[[Variant, float], Harm], limit: Tolerance
    ) -> tuple[Variant, float]:
        """Make each model as cheap as the limit allows. Return that, and each test's chance."""
        variant = self.start
        shrinkable = self._shrinkable()
        chance = CHANCE / max(len(shrinkable), 1)
        if shrinkable and (why := too_little(variant.setup, answers, limit.max_changed, chance)):
            self.runner.notes.insert(0, f"The models are kept as they are, since {why}.")
            return variant, chance
        settings = {name: thriftiest(own) for name, own in self.settings.items()}
        for model_forms in shrinkable:
            variant = self.runner.cheapest_within(
                variant, model_forms, settings, harm_of, limit.share, chance
            )
        return variant, chance

    def _shrink_to_budget(self, shrinkable: list[ModelForms], is_int8: bool) -> None:
        """Step all the models down together, and try the sets of signals where they might fit."""
        runner = self.runner
        tuner = self.tuner
        pick = fastest if tuner.budget.max_ms else thriftiest
        settings = {name: pick(own) for name, own in self.settings.items()}
        names = [own.names[0] for own in shrinkable]
        n_steps = max(len(own.sizes) for own in shrinkable)
        for step in range(0 if is_int8 else 1, n_steps):  # step 0 in float is the model as given
            changes = [(model_forms, model_forms.form(step, is_int8)) for model_forms in shrinkable]
            runner.progress("timing cheaper models", step / n_steps)
            try:
                with runner.changed(self.start, changes) as variant:
                    with runner.loops([variant], names, settings) as loops:
                        timings = runner.stopwatch.in_turns(loops, 1, 1)
                    shares = [tuner.budget.share(own.p50_ms, own.energy_mj) for own in timings]
                    if min(shares) > 1 and step < n_steps - 1:
                        continue
                    runner.run(variant)
            except EdgefuseError as error:
                runner.notes.append(f"A cheaper form does not work: {error}")
                return
            tuner.try_sets(variant, self._settings_for(variant))
            if self._all_fit(variant) or sum(shares) < _SMALL_SHARE:
                return
