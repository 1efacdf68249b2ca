"""One card, with random weights and no network. Run nothing else on it meanwhile.

update  The update's share of the card's peak, at Qwen3-4B's shape.
step    A whole GRPO step at Qwen3-1.7B's shape, beside TRL with the same kind of sampler.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from gpu_models import SHAPES, save_random_model
from speed import NARROW, matmul_peak, phases
from workload import OBSERVATION_TOKENS, SYSTEM_TOKENS, TASK_TOKENS, WORKLOADS, hardware, workload

from erl.models.shape import Shape

UPDATE_WORKLOAD = (4, 8, 32)  # rollouts a task, turns, sampled tokens a turn
TINY_UPDATE_WORKLOAD = (2, 2, 4)
# Dense bfloat16 TFLOP/s, from NVIDIA's data sheets. The first name that a card's own contains counts.
RATED_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def update(folder, arguments):
    model, sizes = make_model(folder, "Qwen3-4B", arguments)
    rollouts = TINY_UPDATE_WORKLOAD if arguments.tiny else UPDATE_WORKLOAD
    ours = erl_steps(folder, model, rollouts, "transformers", arguments)
    tokens, operations = needed_work(sizes, rollouts, arguments.tasks)
    seconds = ours["time/update"]
    rate = operations / seconds
    product = matmul_peak()
    rated = arguments.peak_tflops or rated_peak()
    print(f"update: {ours['plan']}; a step is {phases(ours)}")
    print(f"update: {seconds:.3f} s for {tokens:,} distinct tokens, {ours['memory/peak_gb']:.1f} GB")
    print(f"update: {rate / 1e12:.3g} TFLOP/s, {rate / product:.1%} of a matrix product's {product / 1e12:.3g}")
    if rated:
        print(f"update: {rate / (rated * 1e12):.1%} of the card's rated peak of {rated:g}")
    else:
        print("update: NOT MEASURED against the rated peak, which is not known here. Give it with --peak-tflops")


def needed_work(sizes, rollouts, tasks):
    """The distinct tokens of a step, and the operations of one forward and one backward pass over them.

    Work that is done again does not count: neither recomputed layers, nor a prefix that several passes read.
    """
    shape = Shape.of(sizes)
    group, turns, reply_tokens = rollouts
    rows = tasks * group
    prompt = SYSTEM_TOKENS + TASK_TOKENS
    length = prompt + turns * reply_tokens + (turns - 1) * OBSERVATION_TOKENS - 1  # nothing reads the last token
    stretches = [(1, range(SYSTEM_TOKENS)), (tasks, range(SYSTEM_TOKENS, prompt)), (rows, range(prompt, length))]
    tokens = sum(copies * len(positions) for copies, positions in stretches)
    pairs = sum(copies * (sum(positions) + len(positions)) for copies, positions in stretches)  # of query and key
    targets = rows * turns * reply_tokens
    unread_mlp = (tokens - targets) * 3 * shape.hidden * sizes["intermediate_size"]  # the last layer's
    layers = shape.layers * (tokens * shape.layer + pairs * 2 * shape.queries)
    multiplications = layers - unread_mlp + targets * shape.embedding
    return tokens, 6 * multiplications


def rated_peak():
    name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return next((peak for card, peak in RATED_PEAKS.items() if card in name), None)


def step(folder, arguments):
    model, _ = make_model(folder, "Qwen3-1.7B", arguments)
    name = f"step, {arguments.workload} through {arguments.sampler}"
    ours = erl_steps(folder, model, WORKLOADS[arguments.workload], arguments.sampler, arguments)
    print(f"{name}: erl {ours['time/step']:.2f} s ({phases(ours)}), {ours['memory/peak_gb']:.1f} GB")
    if importlib.util.find_spec("trl") is None:
        print(f"{name}: NOT MEASURED beside TRL, which is not installed")
        return
    trl = trl_steps(model, arguments)
    parts = f"{trl['generate_seconds']:.2f} generate + {trl['update_seconds']:.2f} update"
    peak = trl["peak_gpu_gb"] or trl["peak_rss_mb"] / 1024
    print(f"{name}: TRL {trl['seconds_per_step']:.2f} s ({parts}), {peak:.1f} GB, {trl['micro_batch']} rows a pass")
    print(f"{name}: {trl['seconds_per_step'] / ours['time/step']:.2f} times as fast as TRL")


def make_model(folder, name, arguments):
    sizes = dict(SHAPES["tiny" if arguments.tiny else name])
    if arguments.layers:
        sizes["num_hidden_layers"] = arguments.layers
    save_random_model(folder / "model", sizes)
    return folder / "model", sizes


def erl_steps(folder, model, rollouts, sampler, arguments):
    settings = workload(folder, model, rollouts, arguments.tasks, arguments.steps + 1)
    settings += [f"sampler.backend={sampler}", f"run.dir={folder}/run", *arguments.overrides]
    ours = run_script("gpu_steps.py", *settings, *(["--profile"] if arguments.profile else []))
    if ours is None:
        sys.exit("erl's steps failed.")
    group, turns, reply_tokens = rollouts
    assert ours["tokens/sampled"] == ours["tokens/trained"] == arguments.tasks * group * turns * reply_tokens, ours
    return ours


def trl_steps(model, arguments):
    """With the most rows a pass that fit, and no recomputing."""
    flags = ["--workload", arguments.workload, "--model", model, "--tasks", arguments.tasks, "--steps", arguments.steps]
    flags += ["--precision", "mixed" if NARROW else "fp32"]
    if torch.cuda.is_available():
        flags += ["--gpu", "--sampler", arguments.sampler]
    rows = arguments.tasks * WORKLOADS[arguments.workload][0]
    most = 8 if arguments.sampler == "vllm" else 16  # vLLM stays awake beside TRL's update
    for micro_batch in [size for size in (most, most // 2, most // 4) if rows % size == 0]:
        trl = run_script("trl_baseline.py", *flags, "--micro-batch", micro_batch)
        if trl is not None:
            return trl
        print(f"TRL failed with {micro_batch} rows a pass.")
    sys.exit("TRL's steps failed.")


def run_script(name, *arguments):
    """The JSON line that it ends with, or None if it fails. A process of its own starts with an empty card."""
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    lines = [line for line in result.stdout.splitlines() if line.startswith("{")]
    return None if result.returncode else json.loads(lines[-1])


PARTS = {"update": update, "step": step}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="more settings for erl")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--tiny", action="store_true", help="a size that a CPU runs in a minute, to try the script")
    parser.add_argument("--layers", type=int, help="so many layers, for a card with less than 80 GB")
    parser.add_argument("--tasks", type=int, help="tasks a step; 16, or 1 with --tiny")
    parser.add_argument("--steps", type=int, help="timed steps, after one to warm up; 3, or 1 with --tiny")
    parser.add_argument("--workload", choices=WORKLOADS, default="multi", help="of `step`")
    parser.add_argument("--sampler", choices=["transformers", "vllm"], help="of `step`; vLLM if it is installed")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one more update")
    parser.add_argument("--peak-tflops", type=float, help="the card's rated peak in dense bfloat16")
    arguments = parser.parse_args()
    has_vllm = torch.cuda.is_available() and importlib.util.find_spec("vllm") is not None
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU. --tiny runs without one.")
    if arguments.sampler == "vllm" and not has_vllm:
        parser.error("--sampler vllm needs a GPU, and vLLM installed.")
    if not has_vllm:
        print("NOT MEASURED: sampling through vLLM, which needs a GPU and vLLM installed.")
    arguments.sampler = arguments.sampler or ("vllm" if has_vllm else "transformers")
    arguments.tasks = arguments.tasks or (1 if arguments.tiny else 16)
    arguments.steps = arguments.steps or (1 if arguments.tiny else 3)
    return arguments


def main():
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.stdout.reconfigure(line_buffering=True)
    arguments = parse_arguments()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers"))
    print(f"{hardware()}; {versions}")
    for name in [arguments.only] if arguments.only else PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch), arguments)


if __name__ == "__main__":
    main()
