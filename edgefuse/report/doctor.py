"""What `doctor` found, as tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from edgefuse.report.tables import TextTable

if TYPE_CHECKING:
    from edgefuse.profiling.doctor import Diagnosis
    from edgefuse.profiling.self_test import SelfTest

_WORKS = {True: "yes", None: "untried", False: "no"}
_DETAIL = "Detail, and how to fix it"


def diagnosis_tables(found: Diagnosis) -> list[TextTable]:
    devices = sorted(found.devices, key=lambda d: list(_WORKS).index(d.works))
    places = [
        [d.place, d.model or f"({d.format} example)", _WORKS[d.works], _told(d.detail, d.fix)]
        for d in devices
    ]
    meters = [
        [m.name, m.status if m.watts is None else f"{m.watts:.2f} W", _told(m.detail, m.fix)]
        for m in found.meters
    ]
    return [
        TextTable("Back ends", ["Back end", "Model", "Works", _DETAIL], places, n_names=4),
        TextTable("Power meters", ["Meter", "State", _DETAIL], meters, n_names=3),
    ]


def self_test_table(tested: SelfTest, path: str) -> TextTable:
    rows = [
        [result.name, "passed" if result.passed else "FAILED", result.detail]
        for result in tested.places + tested.meters
    ]
    note = (
        f"The self-test {'passed' if tested.passed else 'FAILED'}. Wrote {path}, to attach to a "
        "report: it holds no user or host name, folder, serial number or reading."
    )
    return TextTable("Self-test", ["Back end or meter", "Result", "Detail"], rows, note, n_names=3)


def _told(detail: str, fix: str | None) -> str:
    return f"{detail.rstrip('.')}. {fix or ''}"
