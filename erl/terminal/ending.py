"""What `erl-train` says when a run is done. The demo also tells its story."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from rich.table import Table
from rich.text import Text

from erl.chat.serving import Adapter, Serving
from erl.config.schema import DEMO_MODEL, Config
from erl.models.locate import read_adapter_config
from erl.report.analysis.wording import one_line, plural
from erl.report.page.excerpts import excerpt_of
from erl.runs.episodes import Stored
from erl.runs.history import check_run, episode_steps, read_episodes, read_memory, read_metrics
from erl.runs.scores import TRAINED_ON, best_is_comparable, comparable
from erl.runs.weights import ADAPTER, BEST, MODEL
from erl.system.text import printable
from erl.terminal.screen import grid, print_plainly

_SHOWN_TURNS = 8
_SHOWN_HISTORY = 4  # messages, the latest
_CUTS = {"thought": "cut off while thinking", "text": "cut off"}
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
    elif not config.algorithm.lessons_only:
        _show_serving(Path(shown))


def _show_serving(run: Path) -> None:
    serving = Serving.read(run / MODEL)
    if serving is None:
        return
    adapter = None
    if ADAPTER in check_run(run).get("exports", {}) and (run / ADAPTER).is_dir():
        stored = read_adapter_config(str(run / ADAPTER))
        base = stored["base_model_name_or_path"]
        if not (Path(base) / "adapter_config.json").exists():  # vLLM puts no adapter on another
            adapter = Adapter(run / ADAPTER, base, stored["r"])
    print()
    for line in serving.advice(run / MODEL, adapter):
        print(printable(line))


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


def show_episode(episode: Stored) -> None:
    """Print the first attempt and its feedback, and then each lesson and its retry."""
    excerpt = excerpt_of(episode, {})
    rounds = excerpt["rounds"]
    rows = grid(2)
    rows.add_row("task", one_line(excerpt["task"], 200))
    _add_attempt(rows, "first attempt", excerpt["first"], with_feedback=True)
    for number, round_ in enumerate(rounds, 1):
        if round_["lesson"]:
            rows.add_row("recalled" if round_["recalled"] else "lesson", _text(round_["lesson"], 600, "italic yellow"))
        elif round_["reflection"]:
            rows.add_row("no lesson in", _text(round_["reflection"]["text"], 600, "italic yellow"))
        if round_["retry"]:
            label = f"retry {number}" if len(rounds) > 1 else "retry"
            _add_attempt(rows, label, round_["retry"], with_feedback=number < len(rounds))
    print_plainly(lambda _: rows)


def _add_attempt(rows: Table, label: str, attempt: Stored, with_feedback: bool) -> None:
    verdict = ("succeeded", "green") if attempt["success"] else ("failed", "red")
    figures = [("reward", attempt["reward"]), *attempt["metrics"]]
    listed = "".join(f", {one_line(name, 40)} {value}" for name, value in figures)
    rows.add_row(label, Text.assemble(verdict, listed, no_wrap=False))
    if attempt["messages"] > _SHOWN_HISTORY:
        rows.add_row("", Text(f"({attempt['messages'] - _SHOWN_HISTORY} earlier messages)", "dim"))
    for message in attempt["history"][-_SHOWN_HISTORY:]:
        rows.add_row("", _text(f"{message['role']}: {message['text']}", 160, "dim"))
    rows.add_row("", _text(attempt["observation"], 160, "dim"))

    turns = attempt["turns"]
    lines = [_turn(turn, index > 0 and turn["row"] != turns[index - 1]["row"]) for index, turn in enumerate(turns)]
    if len(lines) > _SHOWN_TURNS + 1:
        left_out = turns[-1]["number"] - _SHOWN_TURNS
        lines[_SHOWN_TURNS // 2 : -_SHOWN_TURNS // 2] = [Text(f"({left_out} more turns)", "dim")]
    for line in lines:
        rows.add_row("", line)
    if with_feedback and attempt["feedback"]:
        rows.add_row("feedback", _text(attempt["feedback"], 400))


def _turn(turn: Stored, changes_context: bool) -> Text:
    line = Text(no_wrap=False)
    if changes_context:
        line.append(f"(context {turn['row'] + 1})\n", "dim")
    if turn.get("reasoning"):
        line.append(f"thinks: {one_line(turn['reasoning'], 120)}\n", "dim italic")
    calls = [one_line(call, 80) for call in turn.get("calls", "").splitlines()]
    line.append(" ".join(filter(None, [">", one_line(turn["text"], 80), *calls])), "bold")
    if turn.get("replayed"):
        line.append(" (replayed)", "dim")
    if turn.get("cut") and turn["tokens"] > 1:  # a limit of one token is meant to be reached
        line.append(f" ({_CUTS[turn['cut']]})", "red")
    line.append(f"  {one_line(turn['observation'], 120)}", "dim")
    return line


def _text(text: str, width: int, style: str = "") -> Text:
    return Text(one_line(text, width), style, no_wrap=False)
