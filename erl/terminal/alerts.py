"""The report's warnings, said in the log as the run goes, each once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from erl.errors import warn_once
from erl.report.analysis.findings import findings
from erl.report.analysis.runs import History


class Alerts:
    def __init__(self, folder: Path, settings: dict[str, Any], earlier: Iterable[Mapping[str, Any]]) -> None:
        """`settings` have dotted keys, and `earlier` are the metrics of the steps before a resume."""
        self._folder = folder
        self._settings = settings
        self._history = History(earlier)

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._history.add(metrics)
        self._say(patient=True)

    def finish(self) -> None:
        """Says what a short run gave too little evidence for on the way."""
        self._say(patient=False)

    def _say(self, patient: bool) -> None:
        run = self._history.as_run(self._folder, self._folder.name, self._settings)
        for finding in findings(run, patient=patient):
            if finding.warning:
                warn_once(f"{finding.title}. {finding.text}", topic=(finding.title, finding.remedy))
