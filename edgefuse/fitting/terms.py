"""All signals' terms on one set of rows: a calibration each, then their overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.calibrate import Form, calibrate
from edgefuse.fitting.face_value import Signal, assemble
from edgefuse.fitting.loss import Targets
from edgefuse.fitting.overlap import fit_overlap
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import Rows, SignalDropout, smoothed_log_prior
from edgefuse.fitting.tables import Counts
from edgefuse.fusion.fuser import Fuser, Term
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.outputs import Outputs

# Rows are thinned until a step's arrays hold about this many numbers.
_SIGNAL_VALUES, _JOINT_VALUES = 4_000_000, 4_000_000
_MOST_CASES, _LEAST_ROWS = 40_000, 1200


class TermFit:
    """The fit on one set of rows. Its fuser, `simple`, has one weight per signal."""

    def __init__(
        self,
        config: Config,
        signals: Sequence[Signal],
        forms: Sequence[Form],
        rows: Rows,
        like: TermFit | None = None,
    ) -> None:
        """`like` is a fit on similar rows, to start from."""
        self._config, self.signals, self._forms, self._rows = config, signals, forms, rows
        n_classes, n_signals = len(config.classes), len(signals)
        self.log_prior = log_prior = smoothed_log_prior(rows.labels, rows.weights, n_classes)
        some = rows.thinned(max(2000, _SIGNAL_VALUES // n_classes))
        self.calibrations = [
            calibrate(signal, s, form, some, log_prior)
            for s, (signal, form) in enumerate(zip(signals, forms, strict=True))
        ]
        no_overlap = np.zeros(n_signals, np.float32)
        terms = [
            Term(np.full_like(log_prior, c.scale), c.offset, no_overlap) for c in self.calibrations
        ]
        maps = [c.map for c in self.calibrations]
        self.simple = assemble(config, signals, log_prior, maps, terms, 0.999)
        self._gates: tuple[np.ndarray, np.ndarray] | None = None
        if config.fusion.pool == "linear":
            self._fit_sharpness()
            return
        # The config's qualities scale the fitted weights, so the fit must not make up for them.
        self.simple.quality = np.ones(n_signals, np.float32)
        if n_signals > 1:
            self._fit_gates(like._gates if like else None)

    def cases(self, values_per_case: int) -> tuple[SignalDropout, Targets, Outputs, Fuser]:
        """Return cases to fit on, their rows' features, and `simple` as it applies to features."""
        most = min(_JOINT_VALUES // values_per_case, _MOST_CASES)
        rows = self._rows.thinned(max(most // min(2, len(self.signals)), _LEAST_ROWS))
        features: list[np.ndarray | None] = []
        for x, signal, form, fitted in zip(
            rows.outputs.values, self.signals, self._forms, self.calibrations, strict=True
        ):
            if x is not None and form.smoothing is not None:
                counts = Counts(x, rows, len(self.log_prior), signal.spec.period)
                features.append(counts.held_out(form.smoothing))
            else:
                with np.errstate(all="ignore"):
                    features.append(None if x is None else fitted.map.features(x))
        hiding = SignalDropout.of(len(rows), list(self._config.signals), most)
        targets = Targets.of(rows, self.log_prior).take(hiding.rows, hiding.share)
        plain = replace(self.simple, maps=(SignalMap(len(self.log_prior)),) * len(features))
        return hiding, targets, Outputs(features, len(rows), rows.outputs.quality), plain

    def _fit_gates(self, start: tuple[np.ndarray, np.ndarray] | None) -> None:
        hiding, targets, features, plain = self.cases(len(self.signals) * len(self.log_prior))
        alone, quality = plain.alone(features)
        evidence = (alone - alone.mean(axis=2, keepdims=True)).swapaxes(1, 2).take(hiding.rows, 2)
        quality = np.ascontiguousarray((quality[hiding.rows] * hiding.keep).T)
        is_fixed = np.array([form.name == "none" for form in self._forms])
        self._gates = gain, overlap = fit_overlap(evidence, quality, targets, is_fixed, start)
        terms = zip(self.simple.terms, gain, overlap, strict=True)
        self.simple = replace(
            self.simple, terms=tuple(Term(g * t.weights, g * t.offset, o) for t, g, o in terms)
        )

    def _fit_sharpness(self) -> None:
        hiding, targets, features, plain = self.cases(len(self.signals) * len(self.log_prior))
        cases = features.take(hiding.rows).only(hiding.keep)
        patterns = np.array(
            [
                (replace(plain, sharpness=unit).scores(cases)[0] - self.log_prior).T
                for unit in np.eye(2, dtype=np.float32)
            ]
        )
        base = patterns.sum(axis=0) + self.log_prior[:, None]
        regression = Regression(targets, base, patterns, np.ones((1, cases.n_rows), np.float32))
        regression.fit(6.0, 0.1, np.full(2, -0.99))
        self.simple = replace(
            self.simple, sharpness=1 + regression.amounts, offset=regression.weights[:, 0].copy()
        )
