"""Seconds a step and peak memory, beside TRL at the same precision. Run nothing else meanwhile."""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import real_job
from workload import SMALL, SYSTEM_TOKENS, TASK_TOKENS, WORKLOADS, hardware, measure, train, workload

from erl.models.locate import read_model_config
from erl.models.shape import Shape
from erl.system.hardware import cpu_has_bfloat16, gpu_memory

NARROW = bool(gpu_memory()) or cpu_has_bfloat16()
PARTS = ("real", "single", "multi", "samplers", "sokoban", "alfworld")


def matmul_peak(narrow=NARROW):
    """Floating-point operations a second, at the best of enough large products to outlast a slow spell."""
    import torch

    size, device = (8192, "cuda") if gpu_memory() else (2048, "cpu")
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16 if narrow else torch.float32)
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=100))


def memory_peak():
    """Bytes a second, at the best of many sums over more than any cache holds."""
    import torch

    values = torch.ones(1 << 27, device="cuda" if gpu_memory() else "cpu")
    return values.nbytes / min(timeit.repeat(lambda: values.sum().item(), number=1, repeat=100))


def dtype(arguments):
    return ["model.dtype=float32"] if arguments.float32 else []


def phases(ours):
    return " + ".join(f"{ours[f'time/{phase}']:.2f} {phase}" for phase in ("sync", "collect", "score", "update"))


def against_trl(name, folder, arguments):
    group, turns, reply_tokens = WORKLOADS[name]
    settings = workload(folder, arguments.model, WORKLOADS[name], arguments.tasks, arguments.steps + 1)
    ours = train(folder / "run", *settings, *dtype(arguments))
    sampled = arguments.tasks * group * turns * reply_tokens
    length = SYSTEM_TOKENS + TASK_TOKENS + turns * reply_tokens + (turns - 1) * 40
    assert ours["tokens/sampled"] == ours["tokens/trained"] == sampled, ours
    assert ours["tokens/total"] == arguments.tasks * group * (length - 1), ours
    shape = Shape.of(read_model_config(arguments.model))
    operations = 8 * (shape.layers * shape.layer * ours["tokens/distinct"] + shape.embedding * sampled)
    show(name, ours, operations / matmul_peak(arguments.narrow))
    if not arguments.no_trl:
        flags = ["--steps", arguments.steps, "--model", arguments.model, "--tasks", arguments.tasks]
        flags += [
            "--precision",
            "mixed" if arguments.narrow else "fp32",
            *(["--gpu", "--micro-batch", 16] if gpu_memory() else []),
        ]
        beside_trl(name, ours, flags)


def real(folder, arguments):
    """Steps differ in their work, so times are means. Under LoRA nothing is lost if TRL's base is in bfloat16 too."""
    settings = real_job.overrides(arguments.geoquery, real_job.TASKS, arguments.real_steps + 1)
    ours = train(folder / "run", *settings, *dtype(arguments), typical=statistics.mean)
    numbers_read = memory_peak() / (2 if arguments.narrow else 4)
    show("real", ours, real_job.floor(folder / "run", matmul_peak(arguments.narrow), numbers_read))
    if not arguments.no_trl:
        flags = ["--steps", arguments.real_steps, "--model", real_job.MODEL, "--tasks", real_job.TASKS]
        flags += ["--geoquery", arguments.geoquery] if arguments.geoquery else []
        flags += ["--precision", "bf16" if arguments.narrow else "fp32", "--micro-batch", 32 if gpu_memory() else 4]
        beside_trl("real", ours, [*flags, "--gpu" if gpu_memory() else "--continuous-batching"])


def show(name, ours, floor):
    sampled = f"{ours['tokens/sampled']:.0f} sampled tokens"
    print(f"{name}: erl {ours['time/step']:.2f} s ({phases(ours)}), {sampled}, {ours['peak_gb']:.2f} GB")
    print(f"{name}: floor {floor:.2f} s; erl is at {ours['time/step'] / floor:.2f} times it", flush=True)


def beside_trl(name, ours, flags):
    output, resident = measure(
        [sys.executable, Path(__file__).with_name("trl_baseline.py"), "--workload", name, *flags]
    )
    trl = json.loads(output.splitlines()[-1])
    seconds, peak = trl["seconds_per_step"], trl["peak_gpu_gb"] or resident
    sampled = f"{trl['tokens_sampled']:.0f} sampled tokens"
    print(f"{name}: TRL {seconds:.2f} s (generation {trl['generate_seconds']}), {sampled}, {peak:.2f} GB")
    print(
        f"{name}: {seconds / ours['time/step']:.2f} times as fast as TRL, in {ours['peak_gb'] / peak:.2f} of its memory"
    )


def samplers(folder, arguments):
    if importlib.util.find_spec("vllm") is None:
        print("samplers: left out, as vLLM is not installed")
        return
    settings = workload(folder, arguments.model, WORKLOADS["multi"], arguments.tasks, 2) + dtype(arguments)
    for backend in ("transformers", "vllm"):
        ours = train(folder / backend, *settings, f"sampler.backend={backend}")
        print(f"samplers: {backend} collects `multi` in {ours['time/collect']:.2f} s (sync {ours['time/sync']:.2f})")


def shared_against_unshared(name, folder, arguments):
    """One real ERL step, with the same episodes on both sides. The bonus gives a gradient where nothing succeeds."""
    settings = [name, f"model.name={arguments.model}", "eval.every=0", "sampler.deterministic=true", "train.steps=1"]
    settings += [f"train={{tasks_per_step: {max(1, arguments.tasks // 2)}, ranks: 1}}", "env.max_turns=3"]
    settings += ["algorithm={kl: 0.001, entropy_bonus: 0.001}", *dtype(arguments)]
    settings += ["rollout={group_size: 4, max_turn_tokens: 12, max_reflection_tokens: 24}"]
    if name == "alfworld":
        if arguments.alfworld is None:
            print("alfworld: left out; name a folder of games with --alfworld")
            return
        settings.append(f"env.train={arguments.alfworld}")
    runs = [train(folder / flag, *settings, f"train.share_prefixes={flag}", warm_up=0) for flag in ("true", "false")]
    for label, ours in zip(("shared", "unshared"), runs, strict=True):
        tokens = f"{ours['tokens/distinct']:.0f} of {ours['tokens/total']:.0f} tokens"
        print(f"{name}: {label} {ours['time/step']:.1f} s ({phases(ours)}), {tokens}, {ours['peak_gb']:.2f} GB")
    ratio = runs[1]["time/step"] / runs[0]["time/step"]
    print(f"{name}: sharing in the learner makes the step {ratio:.2f} times as fast")


def main():
    gigabytes = min(gpu_memory(), default=0) >> 30
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=7, help="timed steps, after one to warm up")
    parser.add_argument("--model", default="Qwen/Qwen2.5-1.5B-Instruct" if gigabytes > 60 else SMALL)
    parser.add_argument("--tasks", type=int, default=32 if gigabytes else 2, help="tasks a step")
    parser.add_argument("--real-steps", type=int, default=6, help="timed steps of `real`, whose work varies")
    parser.add_argument("--geoquery", help="its folder, if not the one that erl-data download makes")
    parser.add_argument("--alfworld", help="a folder of ALFWorld games")
    parser.add_argument("--no-trl", action="store_true", help="leave out the baseline")
    parser.add_argument("--float32", action="store_true", help="also where bfloat16 is the default")
    arguments = parser.parse_args()
    arguments.narrow = NARROW and not arguments.float32
    print(f"{hardware()}; {arguments.model} in {'bfloat16' if arguments.narrow else 'float32'}", flush=True)
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            if part in ("real", "samplers"):
                (real if part == "real" else samplers)(Path(scratch), arguments)
            else:
                (against_trl if part in WORKLOADS else shared_against_unshared)(part, Path(scratch), arguments)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
