"""An evaluation as people read it: what a customer asks first, then what an engineer does."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from typing import Any

from edgefuse.evaluation.result import Evaluation
from edgefuse.report import diagrams, outcomes, scores, summary
from edgefuse.report.page import Card, FigureSection, Level, Report
from edgefuse.report.tables import TextTable
from edgefuse.report.verdict import findings


class EvaluationReport(Report, Evaluation):
    """What `edgefuse.evaluate` returns."""

    @property
    def verdict(self) -> list[str]:
        """A few plain sentences, the worst finding first."""
        return [text for _, text in findings(self)]

    @property
    def trustworthy(self) -> bool:
        """Whether the verdict is green: these rows show nothing wrong, and are enough to tell."""
        return self.heading()[1] == "good"

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "trustworthy": self.trustworthy, **asdict(self)}

    def heading(self) -> tuple[str, Level, list[str]]:
        level, _ = findings(self)[0]
        return f"Test on {self.fused.n_rows:,} rows of {self.data}", level, self.verdict

    def cards(self) -> list[Card]:
        return summary.cards(self)

    def sections(self) -> list[TextTable | FigureSection]:
        stages = (("before", self.uncalibrated), ("after", self.fused))
        fused, *_ = diagrams.reliability_panels(self)
        return [
            outcomes.limit_table(self),
            outcomes.part_table("site", self.sites),
            outcomes.part_table("task", self.tasks),
            outcomes.sensor_table(self),
            *outcomes.detection_tables(self),
            FigureSection(
                "Does 90% mean 90%?",
                [
                    partial(diagrams.reliability_figure, self, [fused]),
                    partial(diagrams.threshold_figure, self),
                ],
                "It does where the dots lie on the dashed line. Larger dots hold more rows, and "
                "bars are 95% intervals. Recalibrating corrects dots that do not.",
                [diagrams.text_diagram(f"Reliability {n} calibration", s) for n, s in stages if s],
            ),
            outcomes.confusion_table(self),
            outcomes.mistake_table(self),
            scores.lift_table(self),
            self._sources(),
        ]

    def details(self) -> list[TextTable | FigureSection]:
        return [
            scores.class_table(self),
            scores.threshold_table(self),
            FigureSection(
                "Finding more, against false alarms",
                [partial(diagrams.detection_figure, *item) for item in outcomes.curves(self)],
                "Each curve shows what any threshold would give, and its dot the label in use. "
                "Precision is the best at that recall or more.",
            ),
            scores.change_table(self),
            FigureSection(
                "Each signal alone",
                [
                    partial(diagrams.reliability_figure, self, [panel])
                    for panel in diagrams.reliability_panels(self)[1:]
                ],
            ),
            scores.score_table(self),
            scores.rival_table(self),
        ]

    def _figure(self) -> Any:
        return diagrams.reliability_figure(self, diagrams.reliability_panels(self))

    def _sources(self) -> TextTable:
        unit = "rows" if self.n_groups is None else f"{self.n_groups:,} groups"
        rows = [
            ["Data", f"{self.data}, {self.fused.n_rows:,} rows"],
            ["Ranges", f"95% intervals, from resampling {unit}"],
            ["Rule", self.actions.rule],
            ["Artifact", f"{self.artifact_id}, fitted on {self.fitted_on}"],
            *([name, f"SHA-256 {digest}"] for name, digest in self.models.items()),
        ]
        return TextTable("Where this came from", ["", ""], rows, n_names=2)
