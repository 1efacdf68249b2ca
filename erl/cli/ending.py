"""What `erl-train` says when a run is done. The demo also tells its story."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from erl.config.schema import DEMO_MODEL, Config
from erl.report.analysis.wording import plural
from erl.runs.history import check_run, episode_steps, read_episodes, read_memory, read_metrics
from erl.runs.scores import TRAINED_ON, best_is_comparable, comparable
from erl.runs.weights import BEST
from erl.system.text import printable
from erl.terminal.transcript import show_episode

_NEXT = """
With a real model:
  erl-train helpdesk                                                   # a small one learns, on this CPU
  erl-eval frozenlake --probe model.name=Qwen/Qwen3-4B-Instruct-2507   # does reflection help it?
  erl-train paper/frozenlake                                           # on GPUs"""


def show_ending(folder: Path, config: Config) -> None:
    demo = config.model.name == DEMO_MODEL
    if demo:
        _show_story(folder)
    _show_scores(folder, config)
    shown = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
    print(printable(f"\nReport: {shlex.quote(f'{shown}/report.html')}"))
    if not config.algorithm.lessons_only:
        print(printable(f"Model:  {shlex.quote(f'{shown}/model')}"))
    elif read_memory(folder):
        print(printable(f"Lessons: {shlex.quote(f'{shown}/memory.jsonl')}"))
    else:
        print("No retry succeeded with a new lesson, so none was kept.")
    best = check_run(folder).get("exports", {}).get(BEST, {})
    if config.run.keep_best and best.get("step") is not None and best_is_comparable(best, read_metrics(folder)):
        print(printable(f"Best:   {shlex.quote(f'{shown}/{BEST}')} ({best['success']:.1%} {_when(best['step'])})"))
    if demo:
        print(_NEXT)


def _show_story(folder: Path) -> None:
    episodes = (episode for step in episode_steps(folder) for episode in read_episodes(folder, step))
    retried = (episode for episode in episodes if episode["reflection"] and episode["second"])
    story = next((episode for episode in retried if episode["second"]["success"]), None)
    if story is not None:
        print("\nAn early failure, the lesson that the model wrote, and its retry:")
        show_episode(story)


def _show_scores(folder: Path, config: Config) -> None:
    metrics = read_metrics(folder)
    scored = comparable(metrics)
    if not scored:
        return
    last = scored[-1]
    trained_on = last.get(TRAINED_ON)
    reading = "the lessons so far" if config.algorithm.lessons_only else "no reflection"
    print(f"\n{'Held-out' if trained_on == 0 else 'Evaluation'} success of first attempts, with {reading}:")
    for record in [scored[0], last] if len(scored) > 1 else scored:
        faults = f" ({plural(record['eval/errors'], 'attempt')} ended by a fault)" if record.get("eval/errors") else ""
        print(f"  {record['eval/success']:6.1%} {_when(record['step'])}{faults}")
    if trained_on:
        print(f"Not held out: the training data has {trained_on:,} of the {plural(last['eval/tasks'], 'task')}.")
    if len(scored) < sum("eval/success" in record for record in metrics):
        print("Scores of other tasks, or with other sampling or code, are left out.")


def _when(step: int) -> str:
    return f"after step {step}" if step else "before training"
