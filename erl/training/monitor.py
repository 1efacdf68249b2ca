"""Shows a run as it goes: in the terminal, to trackers, and in report.html. Only rank 0 has one."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from pathlib import Path

from erl.config.schema import Config
from erl.errors import InputError
from erl.report.analysis.findings import Alerts
from erl.report.page.writing import write_report
from erl.runs.history import read_metrics, shareable_settings
from erl.runs.trackers import Trackers
from erl.system.progress import report_progress
from erl.system.secrets import without_secrets
from erl.terminal.display import Display, Goal
from erl.training.step.metrics import Metrics
from erl.training.step.trainer import StepResult

log = logging.getLogger(__name__)

_REPORT_EVERY = 30.0  # seconds


class Monitor:
    def __init__(self, config: Config, first_step: int, stack: contextlib.ExitStack) -> None:
        """It shows the run until `stack` is closed."""
        self._path = Path(config.run.dir)
        self._reported = time.monotonic()
        settings = dataclasses.asdict(config)
        self._trackers = Trackers(config.run.trackers, self._path, without_secrets(settings))
        stack.callback(self._trackers.close)
        stack.callback(self._report)
        earlier = read_metrics(self._path)
        chats = config.sft.data if config.algorithm.supervised else None
        title = f"{config.algorithm.name} on {Path(chats).name if chats else ', '.join(config.env.sources)}"
        self._display = stack.enter_context(Display(config.train.steps, first_step, title, _goal(config), earlier))
        self._alerts = Alerts(self._path, shareable_settings(settings), earlier)
        stack.callback(self._alerts.finish)

    def show(self, metrics: Metrics, result: StepResult | None) -> None:
        self._trackers.log(metrics)
        self._display.step(metrics, None if result is None else _lesson_to_show(result))
        self._alerts.step(metrics)
        if time.monotonic() - self._reported > _REPORT_EVERY:
            self._report()

    def _report(self) -> None:
        report_progress("writing the report")
        try:
            write_report([self._path], self._path / "report.html")
        except (OSError, InputError) as error:
            log.warning(f"report.html was not refreshed: {error}")
        self._reported = time.monotonic()


def _goal(config: Config) -> Goal | None:
    if config.eval.stop_at is None or not config.eval.every:
        return None
    return Goal(config.eval.stop_at, config.eval.every)


def _lesson_to_show(result: StepResult) -> str | None:
    remembered = [each.lesson for each in result.remembered]
    read = [round_.lesson for episode in result.episodes for round_ in episode.rounds]
    return next(filter(None, [*remembered, *read]), None)
