"""The QC summary: for each sample, what passed, was put right, left out, accepted or stopped."""

from __future__ import annotations

from napari_stx.gui.panels.panel import Panel
from napari_stx.gui.scene.scene import Scene
from napari_stx.gui.widgets import Box, Disclosure, Label, column, scrolling
from napari_stx.gui.wording import for_dock
from napari_stx.report.summary import Findings, by_sample


class SummaryPanel(Panel):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self.findings: dict[str, list[Findings]] = {}
        self._area = scrolling(column())
        self.set_content(self._area)
        self.session.planned.connect(self._invalidate)

    def placeholder(self) -> str:
        return "What each step checked is listed here." * self.session.qc.empty

    def refresh(self) -> None:
        findings = by_sample(self.session.qc)
        if findings != self.findings:
            self.findings = findings
            samples = (
                column(Label(sample, "heading"), *map(_listed, groups))
                for sample, groups in findings.items()
            )
            self._area.setWidget(column(*samples, None, spacing=10))


def _listed(findings: Findings) -> Box:
    lines = column(*(Label(for_dock(line)) for line in findings.lines))
    lines.box.setContentsMargins(12, 0, 0, 0)
    if findings.tone == "good":
        return column(Disclosure(findings.title, lines), lines, spacing=2)
    return column(Label(findings.title, findings.tone), lines, spacing=2)
