"""How a step's cost grows with tasks and with turns, and whether slow environments overlap generation."""

import argparse
import tempfile
from pathlib import Path

import transformers
from workload import SMALL, hardware, train, workload

from erl.models.shape import Shape

# SmolLM2's tokenizer and proportions, at a size that lets ten times the work finish soon.
SIZES = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}


def growth(small, large):
    return (
        f"{small['time/step']:.2f} to {large['time/step']:.2f} s, {large['time/step'] / small['time/step']:.1f} times"
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = transformers.AutoConfig.from_pretrained(SMALL, **SIZES)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder / "model")
        shape = Shape.of(config.to_dict())

        def run(name, tasks, turns, *more, steps=2):
            return train(folder / name, *workload(folder, folder / "model", (4, turns, 8), tasks, steps), *more)

        # The sampler's cache has its own bound, made small here so that it is full in both.
        few, many = (run(f"tasks-{tasks}", tasks, 6, "sampler.cache_gb=0.15") for tasks in (7, 70))
        print(f"7 to 70 tasks: {growth(few, many)}")
        print(f"  peak memory {few['peak_gb']:.2f} to {many['peak_gb']:.2f} GB, the sampler's logits included")

        def operations(ours, turns):
            length = 320 + 48 * turns - 40
            attention = shape.layers * shape.queries * 4 * 2 * (length**2 - 320**2) / 2 * 2  # 8 rows; scores and values
            return (
                shape.layers * shape.layer * ours["tokens/distinct"]
                + shape.embedding * ours["tokens/sampled"]
                + attention
            )

        short, long = (run(f"turns-{turns}", 2, turns, steps=3) for turns in (6, 60))
        need = operations(long, 60) / operations(short, 6)
        print(f"6 to 60 turns: {growth(short, long)}")
        print(f"  its tokens and attention need {need:.1f} times the arithmetic")

        awake, sleepy = (
            run(f"pause-{pause}", 16, 20, f"env.options.pause={pause}")["time/collect"] for pause in (0, 0.2)
        )
        print(f"64 episodes of 20 turns: generation alone {awake:.2f} s, sleeping alone 4.00 s, both {sleepy:.2f} s")
        print(f"  {sleepy / max(awake, 4):.2f} times the longer")


if __name__ == "__main__":
    main()
