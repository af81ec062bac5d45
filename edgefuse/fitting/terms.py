"""The plain fit on one set of rows: a calibration for each signal, then the pool's few weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.calibrate import Form, calibrate
from edgefuse.fitting.dropout import SignalDropout
from edgefuse.fitting.face_value import UnfittedSignal, build_fuser
from edgefuse.fitting.loss import LogLoss
from edgefuse.fitting.overlap import fit_overlap
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import Rows, rows_within, smoothed_log_prior
from edgefuse.fitting.values import counts_of
from edgefuse.fusion.fuser import Fuser, Term
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.outputs import Outputs

_MOST_VALUES = 4_000_000  # rows are thinned until a step's arrays hold about this many numbers
_MOST_COPIES, _LEAST_ROWS = 40_000, 1200


@dataclass(eq=False)
class PlainFit:
    """A fit with one weight per signal. Each of its parts is worked out once, when first asked for.

    Attributes
    ----------
    like : a fit on similar rows, to start from
    """

    config: Config
    signals: Sequence[UnfittedSignal]
    forms: Sequence[Form]
    rows: Rows
    like: PlainFit | None = None

    def __post_init__(self) -> None:
        self.log_prior = smoothed_log_prior(self.rows, len(self.config.classes))
        rows = self.rows.thinned(rows_within(_MOST_VALUES, len(self.log_prior), least=2000))
        self.calibrations = [
            calibrate(signal, form, rows, self.log_prior)
            for signal, form in zip(self.signals, self.forms, strict=True)
        ]

    @cached_property
    def fuser(self) -> Fuser:
        if self.config.fusion.pool == "linear":
            return self._pooled(*self._gates, **self._fit_linear_pool())
        return self._pooled(*self._gates)

    def with_dropout(self, values_per_copy: int) -> tuple[SignalDropout, LogLoss, Outputs]:
        """Return copies of the rows to fit on, the loss on them, and the rows' features."""
        most = min(_MOST_VALUES // values_per_copy, _MOST_COPIES)
        rows = self.rows.thinned(max(most // min(2, len(self.signals)), _LEAST_ROWS))
        features: list[np.ndarray | None] = []
        for signal, form, fitted in zip(self.signals, self.forms, self.calibrations, strict=True):
            x = rows.outputs.values[signal.index]
            if x is not None and form.smoothing is not None:
                features.append(counts_of(signal, rows).held_out(form.smoothing))
            else:
                with np.errstate(all="ignore"):
                    features.append(None if x is None else fitted.map.features(x))
        dropout = SignalDropout.of(len(rows), list(self.config.signals), most)
        loss = LogLoss.of(rows.labels, rows.weights, self.log_prior).take(
            dropout.rows, dropout.weights
        )
        return dropout, loss, Outputs(features, len(rows), rows.outputs.quality)

    def _pooled(self, gain: np.ndarray, overlap: np.ndarray, **pool: np.ndarray) -> Fuser:
        terms = [
            Term(np.full_like(self.log_prior, g * c.scale), g * c.offset, o)
            for c, g, o in zip(self.calibrations, gain, overlap, strict=True)
        ]
        maps = [c.map for c in self.calibrations]
        # In log-odds the config's qualities scale the fitted weights, so the fit must not see them.
        if self.config.fusion.pool == "log":
            pool["quality"] = np.ones(len(maps), np.float32)
        return build_fuser(self.config, self.signals, self.log_prior, maps, terms, **pool)

    @cached_property
    def _gates(self) -> tuple[np.ndarray, np.ndarray]:
        n = len(self.signals)
        independent = np.ones(n, np.float32), np.zeros((n, n), np.float32)
        if n == 1 or self.config.fusion.pool == "linear":
            return independent
        dropout, loss, features = self.with_dropout(n * len(self.log_prior))
        alone, quality = on_features(self._pooled(*independent)).alone(features)
        evidence = (alone - alone.mean(axis=2, keepdims=True)).swapaxes(1, 2).take(dropout.rows, 2)
        quality = np.ascontiguousarray((quality[dropout.rows] * dropout.keep).T)
        is_fixed = np.array([form.name == "none" for form in self.forms])
        return fit_overlap(
            evidence, quality, loss, is_fixed, self.like._gates if self.like else None
        )

    def _fit_linear_pool(self) -> dict[str, np.ndarray]:
        dropout, loss, features = self.with_dropout(len(self.signals) * len(self.log_prior))
        copies = features.take(dropout.rows).only(dropout.keep)
        pools = (self._pooled(*self._gates, sharpness=unit) for unit in np.eye(2, dtype=np.float32))
        patterns = np.array([(on_features(p).scores(copies)[0] - self.log_prior).T for p in pools])
        regression = Regression(loss, patterns.sum(axis=0) + self.log_prior[:, None], patterns)
        regression.fit(6.0, 0.1, np.full(2, -0.99))
        return {"sharpness": 1 + regression.amounts, "offset": regression.weights[:, 0].copy()}


def on_features(fuser: Fuser) -> Fuser:
    """Return the fuser as it applies to features that its maps have already made."""
    return replace(fuser, maps=(SignalMap(fuser.n_classes),) * len(fuser.maps))
