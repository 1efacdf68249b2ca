"""What `erl-train` says when a run is done. The demo also tells its story."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from erl.config.schema import DEMO_MODEL, Config
from erl.report.display import show_episode
from erl.runs.reading import episode_steps, read_episodes, read_metrics
from erl.system.text import printable

_NEXT = """
With a real model:
  erl-eval frozenlake --probe model.name=Qwen/Qwen3-4B-Instruct-2507   # does reflection help it?
  erl-train paper/frozenlake                                           # on GPUs
  erl-train frozenlake                                                 # a small model, on this CPU"""


def show_ending(folder: Path, config: Config) -> None:
    demo = config.model.name == DEMO_MODEL
    episodes = (episode for step in episode_steps(folder) if demo for episode in read_episodes(folder, step))
    if story := next((e for e in episodes if e["reflection"] and e["second"] and e["second"]["success"]), None):
        print("\nAn early failure, the lesson that the model wrote, and its retry:")
        show_episode(story)
    if scores := [record for record in read_metrics(folder) if record.get("eval/success") is not None]:
        print("\nHeld-out success of first attempts, with no reflection:")
        for record in {each["step"]: each for each in (scores[0], scores[-1])}.values():
            print(
                f"  {record['eval/success']:6.1%} "
                + (f"after step {record['step']}" if record["step"] else "before training")
            )
    shown = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
    print(printable(f"\nReport: {shlex.quote(f'{shown}/report.html')}\nModel:  {shlex.quote(f'{shown}/model')}"))
    if demo:
        print(_NEXT)
