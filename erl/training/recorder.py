"""Everything that a run writes and shows. Rank 0 does it, and all ranks learn if it failed."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from erl.config.secrets import without_secrets
from erl.errors import InputError, RunError
from erl.learning.learner import Learner
from erl.planning.preflight import Inputs
from erl.report.display import Display
from erl.report.page import write_report
from erl.runs.checkpoints import Checkpoint
from erl.runs.folder import RunFolder
from erl.runs.reading import read_metrics
from erl.runs.records import episode_records
from erl.runs.trackers import Trackers
from erl.system.files import begin_folder, publish_folder
from erl.system.ranks import Ranks
from erl.training.metrics import Metrics
from erl.training.trainer import StepResult

log = logging.getLogger(__name__)

_REPORT_EVERY = 30.0  # seconds


class Recorder:
    def __init__(self, inputs: Inputs, ranks: Ranks) -> None:
        self._config, self._ranks = inputs.config, ranks
        self.path = Path(inputs.config.run.dir)
        self._display: Display | None = None
        self._reported = time.monotonic()
        self._folder: RunFolder
        self._trackers: Trackers
        ranks.on_first(lambda: setattr(self, "_folder", RunFolder(inputs.config, inputs.fingerprints)))

    def rewind(self) -> tuple[Checkpoint | None, Metrics]:
        """The checkpoint to continue from, and the metrics of its step."""
        return self._ranks.on_first(lambda: (self._folder.rewind(), (read_metrics(self.path) or [{}])[-1]))

    def exported_step(self) -> int | None:
        return self._ranks.on_first(
            lambda: self._folder.facts.get("exported_step") if (self.path / "model").is_dir() else None
        )

    def bind_model(self, origin: str, resuming: bool) -> None:
        """The reference and a LoRA base are loaded anew on every start, so they must be what they were."""

        def bind() -> None:
            if resuming and self._folder.facts.get("model") != origin:
                raise InputError(f"model.name: its weights have changed since the run in {self.path} began.")
            self._folder.note(model=origin)

        self._ranks.on_first(bind)

    @contextlib.contextmanager
    def showing(self, first_step: int) -> Iterator[None]:
        config = self._config
        with contextlib.ExitStack() as stack:
            if self._ranks.rank == 0:
                self._trackers = Trackers(config.run.trackers, self.path, without_secrets(dataclasses.asdict(config)))
                stack.callback(self._trackers.close)
                stack.callback(self._report)
                title = f"{config.algorithm.name} on {', '.join(config.env.sources)}"
                self._display = stack.enter_context(Display(config.train.steps, first_step, title))
            yield

    def phase(self, name: str, done: int = 0, total: int = 0) -> None:
        if self._display is not None:
            self._display.phase(name, done, total)

    def record(self, metrics: Metrics, result: StepResult | None = None) -> None:
        def write() -> None:
            step, every, lessons = metrics["step"], self._config.run.episodes_every, []
            if result is not None and self._config.algorithm.name != "sft":
                if every and step % every == 0:
                    self._folder.write_episodes(step, episode_records(result.episodes, result.samples, result.trained))
                if changes := [{"step": step, "source": k, "lesson": v} for k, v in result.remembered.items()]:
                    self._folder.append("memory.jsonl", changes)
                lessons = [*result.remembered.values(), *(e.reflection.lesson for e in result.episodes if e.reflection)]
            self._folder.append("metrics.jsonl", [metrics])
            self._trackers.log(metrics)
            assert self._display is not None
            self._display.step(metrics, next(filter(None, lessons), None))
            if time.monotonic() - self._reported > _REPORT_EVERY:
                self._report()

        self._ranks.on_first(write)

    def amend(self, metrics: Metrics) -> None:
        """Replace the last step's metrics."""
        self._ranks.on_first(lambda: self._folder.rewrite("metrics.jsonl", [*read_metrics(self.path)[:-1], metrics]))

    def save(self, learner: Learner, step: int, memory: dict[str, str]) -> None:
        def commit(partial: Path) -> None:
            self._folder.flush_records()
            self._folder.checkpoints.commit(partial, step, memory, self._config.run.keep_checkpoints)

        self.phase("saving")
        self._write_folder(
            f"the checkpoint of step {step}", lambda: self._folder.checkpoints.begin(step), learner.save, commit
        )

    def export(self, learner: Learner, tokenizer: Any, step: int) -> None:
        exports = {"model": lambda folder: learner.export_model(folder, tokenizer)}
        if self._config.model.lora_rank:
            exports["adapter"] = learner.export_adapter
        for name, fill in exports.items():
            self._write_folder(f"{name}/", lambda name=name: begin_folder(self.path / name), fill, publish_folder)  # type: ignore[misc]
        self._ranks.on_first(lambda: self._folder.note(exported_step=step))

    def close(self) -> None:
        if self._ranks.rank == 0:
            self._folder.close()

    def _write_folder(
        self, what: str, begin: Callable[[], Path], fill: Callable[[Path], None], finish: Callable[[Path], None]
    ) -> None:
        partial = self._ranks.on_first(begin)
        try:
            fill(partial)
            self._ranks.on_first(lambda: finish(partial))
        except OSError as error:
            if self._ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)
            raise RunError(
                f"Could not write {what} in {self.path}: {error}. Earlier checkpoints are whole, and once there is "
                "room the same command resumes from the last."
            ) from error

    def _report(self) -> None:
        try:
            write_report([self.path], self.path / "report.html")
        except (OSError, InputError) as error:
            log.warning(f"report.html was not refreshed: {error}")
        self._reported = time.monotonic()
