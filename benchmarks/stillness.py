"""For how long each command leaves a terminal unchanged.

Every command runs on a pseudo-terminal, from an empty cache. The exit status is 1 if any stood still for over 5 s.
"""

import argparse
import os
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.terminals import Terminal

LIMIT = 5.0  # seconds

_SHORT = "train.steps=2 eval.tasks=8"
_REAL = (
    "frozenlake model.name={model} train.steps=1 train.tasks_per_step=4 rollout.max_turn_tokens=16 "
    "rollout.max_reflection_tokens=32 env.max_turns=2 eval.tasks=4 eval.samples=1"
)
# In order: some read the run that an earlier one leaves.
COMMANDS = {
    "demo": "erl-train demo run.dir=tiny",
    "redirected": f"bash -c 'erl-train demo {_SHORT} run.dir=redirected > log'",
    "ranks": f"erl-train demo {_SHORT} train.ranks=2 train.zero_stage=1 run.dir=ranks",
    "dry-run": "erl-train demo --dry-run",
    "check": "erl-train demo --check",
    "eval": "erl-eval tiny --probe",
    "json": "erl-eval tiny --json",
    "export": "erl-export tiny exported",
    "report": "erl-report tiny redirected ranks",
    "data": "erl-data generate sokoban --out sokoban",
    "play": "bash -c 'echo Left | erl-play frozenlake'",
    "real": f"erl-train {_REAL} run.dir=real",  # whose passes are long
    "probe": "erl-eval real --probe",
}


@dataclass(frozen=True)
class Watch:
    status: int
    seconds: float
    stillest: float  # the longest time for which the screen stayed the same
    showing: str  # its last line during that time


def watch(command: list[str], folder: Path) -> Watch:
    """From the moment that Enter is pressed until the command has exited."""
    started = changed = time.monotonic()
    seen = ""
    stillest = (0.0, "")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Terminal(command, cwd=folder, variables={"ERL_CACHE": str(folder / "cache"), "PATH": path}) as terminal:
        running = True
        while running:
            running = terminal.read(patience=3600)
            now = time.monotonic()
            if terminal.seen != seen or not running:
                stillest = max(stillest, (now - changed, seen.rpartition("\n")[2]))
                seen = terminal.seen
                changed = now
        status = terminal.finish()
    if status:
        print(seen, file=sys.stderr)
    return Watch(status, changed - started, *stillest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {' '.join(COMMANDS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for `real` and `probe`")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(COMMANDS)
    if unknown:
        parser.error(f"no such command: {', '.join(sorted(unknown))}")

    passed = True
    print("| command | status | seconds | longest stillness | while showing |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or COMMANDS:
            line = COMMANDS[name].format(model=shlex.quote(arguments.model))
            result = watch(shlex.split(line), Path(folder))
            cells = [name, result.status, f"{result.seconds:.0f}", f"{result.stillest:.1f} s", result.showing[:60]]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            passed = passed and result.status == 0 and result.stillest <= LIMIT
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
