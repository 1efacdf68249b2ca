"""Run folders written by hand, in the documented format."""

import dataclasses
import json
import random

import yaml

from erl.config.schema import Config
from erl.report.analysis.runs import load_runs

HOSTILE = (
    '</script><script>window.broken=1</script><img src=x onerror="window.broken=1"><!-- '
    "{{ 7*7 }} {% raw %} ${x} [bold red]loud[/] [/nothing] :smile: \x1b[31mred\x1b]0;title\x07 \ud800"
)
HOSTILE_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\x07", "\\x07").replace("\ud800", "\\ud800")


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder, metrics=(), episodes=None, memory=(), settings=None, evaluations=None, facts=None):
    """`episodes` and `evaluations` are by step, `settings` has dotted keys, and `facts` go in run.json."""
    config = json.loads(json.dumps(dataclasses.asdict(Config())))
    for key, value in {"run.dir": str(folder), **(settings or {})}.items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = section[part]
        section[name] = value
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": 1, **(facts or {})}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    write_lines(folder / "metrics.jsonl", metrics)
    write_lines(folder / "memory.jsonl", memory)
    for part, by_step in {"episodes": episodes, "evaluations": evaluations}.items():
        for step, stored in (by_step or {}).items():
            write_lines(folder / part / f"step-{step:06d}.jsonl", stored)
    return folder


def loaded(tmp_path, metrics, **more):
    return load_runs([write_run(tmp_path / "run", metrics, **more)])[0]


def seeds(tmp_path, *goal_steps):
    return load_runs(
        [
            write_run(tmp_path / f"s{seed}", reaching(step), settings={"seed": seed})
            for seed, step in enumerate(goal_steps)
        ]
    )


def steps(count, changes=None):
    """Healthy steps of 100 tokens and 2 seconds. A change is a value, or a function of the step."""
    healthy = {
        "success/first": 0.5,
        "success/retry": 0.25,
        "reward/first": 0.5,
        "episodes/retried": 10,
        "episodes/errors": 0,
        "reflection/malformed": 0,
        "no_signal/first": 0.3,
        "truncated/replies": 0.01,
        "loss": 0.1,
        "kl": 0.01,
        "entropy": 1.0,
        "grad_norm": 1.0,
        "sampler/mismatch": 1e-6,
        "tokens/sampled": 60,
        "tokens/trained": 40,
        "tokens/total": 400,
        "tokens/distinct": 250,
        "time/step": 2.0,
        "time/collect": 1.5,
        "time/update": 0.5,
    } | (changes or {})
    return [
        {"step": step} | {key: value(step) if callable(value) else value for key, value in healthy.items()}
        for step in range(1, count + 1)
    ]


def attempt(text="Left", success=False, turns=1, **changes):
    turn = {"text": text, "token_ids": [5, 2], "stop": "eos", "observation": f"saw {text}", "reward": 0.0}
    return {
        "system": "Play.",
        "observation": "Go.",
        "turns": [turn] * turns,
        "reward": float(success),
        "success": success,
        "end": "done",
        "feedback": "You won." if success else "You fell.",
        "trained": True,
        "advantage": 0.5,
    } | changes


def reflection(text="Go right.", **changes):
    reply = {"text": text, "token_ids": [7, 8, 2], "stop": "eos"}
    return reply | {"lesson": text, "leaked": False, "trained": True, "advantage": 1.0} | changes


def episode(slot=0, **changes):
    """A failure that its retry makes good, unless changed."""
    return {
        "task": f"task-{slot}",
        "source": "frozenlake",
        "slot": slot,
        "member": 0,
        "first": attempt(),
        "reflection": reflection(),
        "second": attempt("Right", success=True),
        "distilled": True,
    } | changes


def evaluated(slot=0, **changes):
    first = attempt(trained=False, advantage=None) | changes
    return episode(slot, kind="small", first=first, lesson=None, reflection=None, second=None, distilled=False)


def uneven_evaluations(steps, tasks, samples):
    """By step. Replies vary in length and grow. A task whose number ends in 0 is lost, and one in 1 to 6 is won."""
    chance = random.Random(0)

    def played(step, slot, sample):
        late = step > steps[-1] * (0.2 + 0.15 * sample)
        success = (not late if slot % 10 == 0 else late) if slot % 10 < 7 else slot % 10 == 7
        text = "word " * min(int(chance.paretovariate(1.2) * (2 + step / 25)), 1000)
        first = attempt(text, success, turns=chance.randint(1, 4), observation=f"Question {slot}?")
        return evaluated(slot, **first) | {"member": sample}

    return {step: [played(step, slot, sample) for slot in range(tasks) for sample in range(samples)] for step in steps}


def reaching(goal_step):
    """Forty steps whose evaluation, at every tenth, rises from 25% to 75% at `goal_step`."""
    success = {"eval/success": lambda step: None if step % 10 else 0.25 + 0.5 * (step >= goal_step)}
    return [{"step": 0, "eval/success": 0.25}, *steps(40, success)]


def hostile_episode():
    both = attempt(HOSTILE, system=HOSTILE, observation=HOSTILE, feedback=HOSTILE, metrics={HOSTILE: 1})
    both["history"] = [{"role": "user", "content": HOSTILE}]
    both["turns"][0] |= {"reasoning": HOSTILE, "tool_calls": [{"name": HOSTILE, "arguments": HOSTILE}]}
    return episode(task=HOSTILE, source=HOSTILE, first=both, reflection=reflection(HOSTILE), second=both)


def wide_episode(slot=0):
    """With every key that the first release lacked: earlier turns, thoughts, tools, two rows and two rounds."""
    turn = {"text": "<think>markup", "answer": "", "token_ids": [5, 2], "stop": "eos", "observation": "", "reward": 0.0}
    opening = {"reasoning": "Perhaps the drawer.", "tool_calls": [{"name": "open", "arguments": {"what": "drawer"}}]}
    looking = {"type": "function", "function": {"name": "look", "arguments": {"room": 1}}}
    first = attempt(metrics={"tidy": 0.5}) | {
        "history": [
            {"role": "user", "content": "Where is the key?"},
            {"role": "assistant", "content": "", "tool_calls": [looking]},
        ],
        "turns": [
            turn | opening | {"observation": "It is empty."},
            turn | {"reasoning": "Or else the", "stop": "length", "cut": "thought", "row": 1},
        ],
    }
    last = {
        "lesson": "Try the vase.",
        "reflection": reflection("So: Try the vase.", lesson="Try the vase."),
        "second": attempt("Vase", success=True, trained=False, advantage=None),
        "distilled": True,
    }
    early = {"lesson": "The transcript, as it was.", "reflection": None, "second": attempt("Mat"), "distilled": False}
    return episode(slot, first=first, later_rounds=[last], **early)
