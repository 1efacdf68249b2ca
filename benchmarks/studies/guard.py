"""What `train.guard` saves at a fatal rate, and what it costs where it has nothing to do."""

import argparse

from runner import ROOT, curves, table

from erl.runs.history import read_metrics

FATAL_RATE = 3e-4
HEALTHY = ("demo", "paint", "helpdesk")


def rescue(arguments):
    """Plain GRPO on GeoQuery, with small steps, scored on the dev questions."""
    settings = [
        *arguments.settings,
        "env.options.eval_split=dev",
        "algorithm={name: rl, length_penalty: 0, divide_by_std: true}",
        "rollout={group_size: 4, temperature: 0.8}",
        f"train={{steps: 30, tasks_per_step: 8, learning_rate: {FATAL_RATE}, task_order: shuffled}}",
        "train={warmup_steps: 0, schedule: constant}",
        "eval.every=30",
    ]
    jobs = {on: (f"guard/geoquery-{on}", "geoquery", [*settings, f"train.guard={on}"]) for on in (True, False)}
    rows = []
    for on, (start, *_, end) in curves(jobs).items():
        steps = read_metrics(ROOT / jobs[on][0])
        taken_back = [step["step"] for step in steps if step.get("guard/taken_back")]
        rows.append([on, f"{start.success:.1%}", f"{end.success:.1%}", taken_back, f"{steps[-1]['learning_rate']:.3g}"])
    table(["guard", "before", "after", "steps taken back", "last rate"], rows)


def cost(arguments):
    """Until it takes something back, the guard changes no number. So its share of one run is all that it costs."""
    rows = []
    for recipe, points in curves({each: (f"guard/{each}", each, arguments.settings) for each in HEALTHY}).items():
        steps = read_metrics(ROOT / "guard" / recipe)
        own = sum(step.get("time/guard", 0) for step in steps)
        fall = max(step.get("guard/fall", 0) for step in steps)
        taken_back = sum(step.get("guard/taken_back", 0) for step in steps)
        end = points[-1]
        rows.append(
            [recipe, end.step, f"{end.success:.0%}", f"{fall:.2f}", taken_back, f"{own / (end.seconds - own):.1%}"]
        )
    table(["recipe", "steps", "success", "largest fall", "taken back", "more time"], rows)


def main():
    studies = {"rescue": rescue, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as env.train=FOLDER")
    arguments = parser.parse_args()
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
