"""A step of ERL with reflections and a KL term, beside the first release. Run nothing else meanwhile.

Every attempt fails and earns something, so each episode has a reflection, a retry and a distilled row.
"""

import argparse
import tempfile
from pathlib import Path

from release import RELEASE, ROOT, step_of, unpack_release
from speed import NARROW, phases
from workload import SMALL, hardware, workload

EPISODES, TURNS, REPLY_TOKENS, REFLECTION_TOKENS = 4, 3, 8, 24
ERL = ["algorithm={name: erl, kl: 0.001}", f"rollout.max_reflection_tokens={REFLECTION_TOKENS}"]
EVERY_RETRY = "algorithm.distill_when=rewarded"  # as in the first release, so that both train the same rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--tasks", type=int, default=1, help="tasks a step")
    parser.add_argument("--release", type=Path, help=f"a folder with the source of {RELEASE}; by default, from git")
    arguments = parser.parse_args()
    print(f"{hardware()}; {arguments.model} in {'bfloat16' if NARROW else 'float32'}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        release = (arguments.release or unpack_release(folder / "release")).resolve()
        shape = (EPISODES, TURNS, REPLY_TOKENS)
        settings = [*workload(folder, arguments.model, shape, arguments.tasks, arguments.steps + 1), *ERL]
        variants = {
            RELEASE: (release, []),
            "defaults": (ROOT, [EVERY_RETRY]),
            "reflect_in": (ROOT, [EVERY_RETRY, "algorithm.reflect_in=attempt"]),
        }
        steps = {}
        for name, (tree, more) in variants.items():
            step = steps[name] = step_of(tree, folder / name, [*settings, *more])
            for tokens in ("tokens/sampled", "tokens/trained"):
                assert step[tokens] == steps[RELEASE][tokens], (tokens, steps)
            ratio = steps[RELEASE]["time/step"] / step["time/step"]
            figures = (
                f"{step['tokens/distinct']:.0f} distinct tokens, {step['peak_gb']:.2f} GB, {ratio:.2f} times as fast"
            )
            print(f"{name}: {step['time/step']:.2f} s ({phases(step)}), {figures}", flush=True)


if __name__ == "__main__":
    main()
