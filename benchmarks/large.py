"""The peak memory of a rank under ZeRO-3, with LoRA on a random Llama of 3 GB in float32.

Four ranks load it, take a step of SFT, save and export. Three go on from there. Then `erl-export` runs.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from workload import SMALL, hardware, measure

import erl
from erl.models.weights.shards import write_tensors
from erl.planning.preflight import read_for_training

SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
CHAT = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue."}]


def save_model(folder):
    """Returns its size in GB."""
    config = transformers.AutoConfig.from_pretrained(SMALL, **SIZES)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in transformers.LlamaForCausalLM(config).named_parameters()}
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    weights = ((name, torch.rand(shape).sub_(0.5).mul_(0.05).add_(len(shape) == 1)) for name, shape in shapes.items())
    write_tensors(folder, "model", weights)
    return 4 * sum(shape.numel() for shape in shapes.values()) / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--make", type=Path, help="only write the model to this folder")
    if folder := parser.parse_args().make:
        print(f"{save_model(folder):.2f}")
        return
    commands = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        size, _ = measure([sys.executable, __file__, "--make", folder / "model"])  # a child starts at its parent's peak
        print(f"{hardware()}; a model of {size.strip()} GB", flush=True)
        (folder / "chats.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 4)
        settings = [
            f"model={{name: '{folder}/model', dtype: float32, lora_rank: 8}}",
            "env.name=frozenlake",
            "algorithm.name=sft",
            f"sft.data={folder}/chats.jsonl",
            "rollout.max_context_tokens=64",
            "train={tasks_per_step: 4, micro_batch_tokens: 64, zero_stage: 3}",
            "eval.every=0",
            f"run.dir={folder}/run",
        ]
        for steps, ranks in ((1, 4), (2, 3)):
            leg = [*settings, f"train={{steps: {steps}, ranks: {ranks}}}"]
            planned = read_for_training(erl.load_config(None, leg)).plan.peak / 2**30
            _, peak = measure([commands / "erl-train", *leg])
            print(f"{ranks} ranks: the largest peak is {peak:.2f} GB, and the plan's {planned:.2f}", flush=True)
        shutil.rmtree(folder / "run" / "model")  # or it would only be copied
        _, peak = measure([commands / "erl-export", folder / "run", folder / "exported"])
        print(f"erl-export: {peak:.2f} GB")


if __name__ == "__main__":
    main()
