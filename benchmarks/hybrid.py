"""A step of `multi` on a small Qwen3.5, beside the release that gave it padded rows. Run nothing else meanwhile."""

import argparse
import tempfile
from pathlib import Path

from release import RELEASE, ROOT, step_of, unpack_release
from speed import NARROW, phases
from workload import SMALL, WORKLOADS, hardware, workload


def save_model(folder, layers):
    """Qwen3.5-0.8B at half its width, with random weights. Heads keep their size, and every fourth layer attends."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        num_hidden_layers=layers,
        hidden_size=512,
        intermediate_size=1792,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one to warm up")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tasks", type=int, default=2, help="tasks a step")
    parser.add_argument("--release", type=Path, help=f"a folder with the source of {RELEASE}; by default, from git")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        release = (arguments.release or unpack_release(folder / "release")).resolve()
        parameters = save_model(folder / "model", arguments.layers)
        print(f"{hardware()}; {parameters / 1e6:.0f}M parameters in {'bfloat16' if NARROW else 'float32'}", flush=True)
        settings = workload(folder, str(folder / "model"), WORKLOADS["multi"], arguments.tasks, arguments.steps + 1)
        before = step_of(release, folder / "before", settings)
        now = step_of(ROOT, folder / "now", settings)
    for name in ("tokens/sampled", "tokens/trained", "tokens/total"):
        assert now[name] == before[name], (name, now, before)
    assert now["tokens/distinct"] < before["tokens/distinct"] == before["tokens/total"], (now, before)
    for label, step in ((RELEASE, before), ("now", now)):
        tokens = f"{step['tokens/distinct']:.0f} of {step['tokens/total']:.0f} tokens"
        figures = f"{tokens}, mismatch {step['sampler/mismatch']:.0e}, {step['peak_gb']:.2f} GB"
        print(f"{label}: {step['time/step']:.2f} s ({phases(step)}), {figures}")
    print(f"{before['time/step'] / now['time/step']:.2f} times as fast")


if __name__ == "__main__":
    main()
