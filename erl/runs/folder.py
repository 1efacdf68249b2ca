"""The one owner of a run folder: whatever training puts there or takes away goes through `RunFolder`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import filelock

from erl import __version__, migrations
from erl.config.load import to_yaml
from erl.config.schema import Config, command_of
from erl.errors import InputError, RunError
from erl.models.weights.shards import StoredTensors, write_shards
from erl.runs import history
from erl.runs.branching import Branch
from erl.runs.checkpoints import Checkpoint, Checkpoints, Contents, Damaged, read_checkpoint
from erl.runs.endings import Tally
from erl.runs.episodes import episode_records, evaluation_records
from erl.runs.history import CONFIG, EPISODES, EVALUATIONS, FACTS, MEMORY, METRICS, SFT_STAGE, Record
from erl.runs.ownership import Listing, checksum, file_names, make_room, set_aside
from erl.runs.scores import best_is_comparable, marked_if_changed
from erl.runs.settings import LOCK, check_resumable, has_trained, stored_config
from erl.runs.weights import BEST, MODEL, our_files, whole_export
from erl.system.files import PARTIAL, begin_folder, flush, publish_folder, write_atomically
from erl.system.given import is_unnamed
from erl.system.processes.ranks import Ranks
from erl.system.progress import report_progress
from erl.system.user_code import file_digest
from erl.types import Attempt, Episode, Remembered, Sample, Task

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


def _on_first(method: Callable[Concatenate[RunFolder, P], T]) -> Callable[Concatenate[RunFolder, P], T]:
    """Rank 0 does the work, and every rank gets the result or the failure. So no such method may call another."""

    @functools.wraps(method)
    def shared(folder: RunFolder, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return folder.ranks.on_first(lambda: method(folder, *arguments, **keywords))

    return shared


class RunFolder:
    """Every rank makes the same calls in the same order. Rank 0 holds the lock, which ends with its process."""

    def __init__(self, config: Config, ranks: Ranks, fingerprints: Mapping[str, str], eval_digest: int | None) -> None:
        self.path = Path(config.run.dir)
        self.ranks = ranks
        self._config = config
        self._eval_digest = eval_digest
        self._checkpoints = Checkpoints(self.path)
        # The rest is of use on rank 0 alone.
        self._lock = filelock.FileLock(self.path / LOCK, thread_local=False)
        self._facts: Record = {"format": history.FORMAT, "version": __version__}
        self._unedited: dict[str, str] = {}
        self._best_success: float | None = None
        self._best_is_of_other_tasks = False
        self._open(fingerprints)

    # Starting and ending

    @_on_first
    def _open(self, fingerprints: Mapping[str, str]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"run.dir: another erl-train is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from error
        try:
            check_resumable(self._config, fingerprints)
            self._note(**{"fingerprints": fingerprints} | self._lasting_facts())
            self._mark_other_evaluations(self.path)
            write_atomically(self.path / CONFIG, to_yaml(self._config))
        except BaseException:
            self.close()
            raise

    def _lasting_facts(self) -> Record:
        if has_trained(self.path):
            return history.check_run(self.path)
        facts: Record = {"recipe": command_of(self._config).recipe}
        if history.is_run(self.path):
            # A best/ from before the first step is still ours to replace, but it may be of other settings: of no step.
            exports = history.check_run(self.path).get("exports", {})
            facts["exports"] = {name: entry | {"step": None} for name, entry in exports.items()}
        return facts

    @_on_first
    def rewind(self) -> Checkpoint | None:
        """The checkpoint to continue from. Records newer than it, and half-written files, are dropped."""
        checkpoint = self._checkpoints.latest()
        if checkpoint is None and "exported_step" in self._facts:
            raise InputError(
                f"run.dir: {self.path} holds a finished run, but no checkpoint to go on from. To train its model "
                f"further, set model.name={self.path} and another run.dir."
            )
        last = -1 if checkpoint is None else checkpoint.step
        self._copy_history(self.path, last)
        for part in (EPISODES, EVALUATIONS):
            for step in history.episode_steps(self.path, part):
                if step > last:
                    history.episodes_path(self.path, step, part).unlink()
        for leftover in (*self.path.glob(f"*{PARTIAL}"), *self.path.glob(f"checkpoints/*{PARTIAL}")):
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
        return checkpoint

    @_on_first
    def adopt(self, branch: Branch) -> Checkpoint:
        """Give a new run its parent's history, and return the checkpoint to go on from."""
        try:
            checkpoint = read_checkpoint(branch.checkpoint)
        except Damaged as problem:
            raise InputError(f"run.start_from: {problem}. Name another checkpoint.") from problem
        origin = history.check_run(branch.parent).get("model")
        self._note(started_from={"run": str(branch.parent), "step": branch.step}, model=origin)
        self._copy_history(branch.parent, branch.step)
        self._mark_other_evaluations(branch.parent)
        if not branch.keeps_memory:
            history.rewrite(self.path / MEMORY, [])
            checkpoint = dataclasses.replace(checkpoint, memory=None)
        if self._config.sft.steps and not (self.path / SFT_STAGE).exists():
            self._copy_sft_stage(branch.parent / SFT_STAGE)
        return checkpoint

    def _copy_history(self, run: Path, last: int) -> None:
        """Make the metrics and the memory's changes those that `run` has up to step `last`."""
        for name, read in ((METRICS, history.read_metrics), (MEMORY, history.read_memory)):
            history.rewrite(self.path / name, [record for record in read(run) if record["step"] <= last])

    def _mark_other_evaluations(self, run: Path) -> None:
        """Among the metrics that were made under the stored settings of `run`."""
        metrics = history.read_metrics(self.path)
        if any(map(migrations.lacks_digest, metrics)):
            history.rewrite(self.path / METRICS, marked_if_changed(metrics, stored_config(run), self._config))

    def _copy_sft_stage(self, stage: Path) -> None:
        """Its model is the reference and the base of an adapter, so the new run needs it for as long as it lasts."""
        report_progress("copying the SFT stage's model")
        partial = begin_folder(self.path / SFT_STAGE)
        shutil.copytree(stage / MODEL, partial / MODEL, copy_function=shutil.copyfile)
        for name in (FACTS, CONFIG, METRICS):
            shutil.copyfile(stage / name, partial / name)
        publish_folder(partial, self.path / SFT_STAGE)

    @_on_first
    def bind_template(self, digest: str, resuming: bool) -> None:
        """The model's own chat template may change too. A run that stored no digest is not held to one."""
        if not resuming:
            self._note(chat_template=digest)
        elif self._facts.get("chat_template", digest) != digest:
            raise InputError(
                f"model.name: its chat template has changed since the run in {self.path} began. Put it back, or "
                "for a new run, set run.dir."
            )

    @_on_first
    def bind_model(self, origin: str, checkpoint: Checkpoint | None) -> None:
        """The reference and a LoRA base are loaded anew on every start, so they must be what they were."""
        if checkpoint is not None and self._facts.get("model") != origin:
            model = self.path / SFT_STAGE if self._config.sft.steps else "model.name"
            run = checkpoint.folder.parent.parent
            raise InputError(f"{model}: its weights have changed since the run in {run} began.")
        self._note(model=origin, ending=None)

    def note_ending(self, reason: str, step: int, message: str = "") -> None:
        """It waits for no rank and fails in silence, since whatever ended the run matters more."""
        if self.ranks.rank == 0:
            with contextlib.suppress(OSError):
                self._note(ending={"reason": reason, "step": step, "message": message})

    def _note(self, **facts: Any) -> None:
        self._facts |= facts
        history.write_facts(self.path, self._facts)

    def close(self) -> None:
        if self.ranks.rank == 0:
            self._lock.release()

    # The user's code

    @_on_first
    def note_code(self, code: Mapping[str, str], step: int) -> None:
        """Name the user's files that differ from those of the last start. One that has only moved does not."""
        before = {(Path(path).name, digest) for path, digest in self._facts.get("code", {}).items()}
        names = {name for name, _ in before}
        edited = [path for path in code if Path(path).name in names and (Path(path).name, code[path]) not in before]
        if edited:
            log.warning(f"Edited since the last start: {', '.join(edited)}. The new code runs from step {step + 1} on.")
            self._note_edit(edited, step, while_running=False)
        self._note(code=code)
        self._unedited = {path: digest for path, digest in code.items() if not is_unnamed(path)}

    @_on_first
    def note_edits(self, step: int) -> None:
        """Name, once each, the user's files that have been edited since this start. `step` has just been played."""
        edited = [path for path, digest in self._unedited.items() if file_digest(Path(path)) != digest]
        for path in edited:
            del self._unedited[path]
        if edited:
            log.warning(
                f"Edited during step {step}: {', '.join(edited)}. Processes that start from now on run the new "
                "code, and the others the old. Stop the run and resume it, so that all run the same."
            )
            self._note_edit(edited, step - 1, while_running=True)

    def _note_edit(self, files: Sequence[str], step: int, *, while_running: bool) -> None:
        edit = {"step": step, "files": files, "while_running": while_running}
        self._note(code_edits=[*self._facts.get("code_edits", []), edit])

    # Records

    @_on_first
    def record_experience(
        self,
        step: int,
        episodes: Sequence[Episode],
        samples: Sequence[Sample],
        trained: Sequence[Sample],
        remembered: Sequence[Remembered],
    ) -> None:
        every = self._config.run.episodes_every
        if every and step % every == 0:
            history.write_episodes(self.path, step, episode_records(episodes, samples, trained), EPISODES)
        if remembered:
            history.append(self.path / MEMORY, [{"step": step, **dataclasses.asdict(each)} for each in remembered])

    @_on_first
    def record_evaluation(self, step: int, played: Sequence[tuple[Task, Sequence[Attempt]]]) -> None:
        if self._config.run.episodes_every:
            report_progress("recording")
            history.write_episodes(self.path, step, evaluation_records(played), EVALUATIONS)

    @_on_first
    def record_metrics(self, metrics: Record) -> None:
        history.append(self.path / METRICS, [metrics])

    @_on_first
    def amend_metrics(self, metrics: Record) -> None:
        """Replace those of the newest step."""
        history.rewrite(self.path / METRICS, [*history.read_metrics(self.path)[:-1], metrics])

    @_on_first
    def last_metrics(self) -> Record:
        """Those of the newest step, or none."""
        return (history.read_metrics(self.path) or [{}])[-1]

    @_on_first
    def tally(self) -> Tally:
        """With the scores of the tasks that this start evaluates."""
        branched_at = (self._facts.get("started_from") or {}).get("step", 0)
        return Tally.of(history.read_metrics(self.path), self._eval_digest, branched_at)

    # Weights

    def write_checkpoint(self, contents: Contents, ranks: Ranks, abandoned: threading.Event) -> None:
        """Each rank writes its own shards. This runs in a thread, whose `ranks` must be a group of its own."""
        what = f"the checkpoint of step {contents.step}"

        def write_own() -> Listing:
            files = {}
            for stem, shards in contents.shards.items():
                for path in write_shards(partial, stem, shards, ranks):
                    if abandoned.is_set():
                        raise RunError(f"Stopped at once, without {what}.")
                    flush(path)
                    files[path.name] = checksum(path)
            return files

        def commit() -> None:
            for stem in contents.shards:
                StoredTensors(partial, stem).check_whole()
            for name in (METRICS, MEMORY):  # a checkpoint is never newer than its records
                flush(self.path / name)
            self._checkpoints.commit(partial, contents, files, self._config.run.keep_checkpoints)

        with self._filling(self._checkpoints.folder_of(contents.step), what, ranks) as partial:
            files = _joined(ranks.on_each(write_own))
            ranks.on_first(commit)

    def export(self, name: str, write: Callable[[Path], None], **facts: Any) -> None:
        """Every rank calls `write` with the same empty folder, which then takes the place of the last of its name."""
        report_progress(f"writing {name}/")
        ranks = self.ranks
        with self._filling(self.path / name, f"{name}/", ranks) as partial:
            write(partial)
            report_progress("checking the weights")
            own = ranks.on_first(lambda: file_names(partial))[ranks.rank :: ranks.size]
            files = _joined(ranks.on_each(lambda: {file: checksum(partial / file) for file in own}))
            self._publish(name, partial, facts | {"files": files})

    @_on_first
    def _publish(self, name: str, partial: Path, entry: Record) -> None:
        """At every moment run.json lists what is ours in there."""
        make_room(self.path / name, our_files(self.path, self._facts, name, entry["files"]), entry["files"])
        self._note(exports=self._facts.get("exports", {}) | {name: entry})
        publish_folder(partial, self.path / name)

    @_on_first
    def note_exported(self, step: int) -> None:
        """Once all the exports of a run's last step are in place."""
        self._note(exported_step=step)

    @_on_first
    def find_best(self) -> None:
        """What an earlier start left in best/. It reads the weights, so it is done once."""
        best = whole_export(self.path, self._facts, BEST)
        if best is not None and best_is_comparable(best, history.read_metrics(self.path), self._eval_digest):
            self._best_success = best["success"]
        elif best is not None:
            self._best_is_of_other_tasks = True

    def export_if_best(self, write: Callable[[Path], None], step: int, success: float) -> None:
        """Of equal scores the first is kept."""
        if self._gives_way_to(success):
            self.export(BEST, write, step=step, success=success, digest=self._eval_digest)
            self._best_success = success

    @_on_first
    def _gives_way_to(self, success: float) -> bool:
        """A best/ of other tasks becomes the user's: its score cannot be compared, and its weights may be only here."""
        if self._best_is_of_other_tasks and (self.path / BEST).exists():
            aside = set_aside(self.path / BEST, "kept")
            self._note(exports={name: entry for name, entry in self._facts["exports"].items() if name != BEST})
            log.warning(f"{BEST}/ was chosen on other tasks, or with other sampling or code. Moved it to {aside.name}.")
        self._best_is_of_other_tasks = False
        return self._best_success is None or success > self._best_success

    @contextlib.contextmanager
    def _filling(self, final: Path, what: str, ranks: Ranks) -> Iterator[Path]:
        """An empty folder for all ranks to fill. If that fails, it is removed."""
        try:
            partial = ranks.on_first(lambda: begin_folder(final))
            try:
                yield partial
            except (OSError, RunError):
                if ranks.rank == 0:
                    shutil.rmtree(partial, ignore_errors=True)
                raise
        except OSError as error:
            raise RunError(
                f"Could not write {what} in {self.path}: {error}. Earlier checkpoints are whole, and once there "
                "is room the same command resumes from the last."
            ) from error


def _joined(listings: Sequence[Listing]) -> Listing:
    return dict(sorted(entry for listing in listings for entry in listing.items()))
