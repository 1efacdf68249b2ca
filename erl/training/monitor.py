"""Shows a run as it goes: in the terminal, to trackers, and in report.html. Only rank 0 shows anything."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from erl.config.schema import Config
from erl.config.secrets import without_secrets
from erl.errors import InputError
from erl.report.display import Display
from erl.report.page import write_report
from erl.runs.trackers import Trackers
from erl.system.progress import listening
from erl.system.ranks import Ranks
from erl.training.metrics import Metrics
from erl.training.trainer import StepResult

log = logging.getLogger(__name__)

_REPORT_EVERY = 30.0  # seconds


class Monitor:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self._path = Path(config.run.dir)
        self._reported = time.monotonic()
        self._display: Display | None = None
        self._trackers: Trackers | None = None

    @contextlib.contextmanager
    def showing(self, first_step: int) -> Iterator[None]:
        config = self._config
        with contextlib.ExitStack() as stack:
            if self._ranks.rank == 0:
                self._trackers = Trackers(config.run.trackers, self._path, without_secrets(dataclasses.asdict(config)))
                stack.callback(self._trackers.close)
                stack.callback(self._report)
                title = f"{config.algorithm.name} on {', '.join(config.env.sources)}"
                self._display = stack.enter_context(Display(config.train.steps, first_step, title))
                stack.enter_context(listening(self._display.phase))
            yield

    def step(self, metrics: Metrics, result: StepResult | None) -> None:
        self._ranks.on_first(lambda: self._show(metrics, result))

    def _show(self, metrics: Metrics, result: StepResult | None) -> None:
        assert self._trackers is not None
        assert self._display is not None
        self._trackers.log(metrics)
        self._display.step(metrics, None if result is None else _lesson_to_show(result))
        if time.monotonic() - self._reported > _REPORT_EVERY:
            self._report()

    def _report(self) -> None:
        try:
            write_report([self._path], self._path / "report.html")
        except (OSError, InputError) as error:
            log.warning(f"report.html was not refreshed: {error}")
        self._reported = time.monotonic()


def _lesson_to_show(result: StepResult) -> str | None:
    remembered = [each.lesson for each in result.remembered]
    written = [reflection.lesson for episode in result.episodes for reflection in episode.reflections]
    return next(filter(None, [*remembered, *written]), None)
