"""Tiny random models, and short runs of them."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from erl.models.shards import StoredTensors, write_tensors
from tests import needs

SPECIAL = ["<unk>", "<start>", "<end>"]
WORDS = [
    *SPECIAL,
    "system",
    "user",
    "assistant",
    "a",
    "b",
    "c",
    "sun",
    "moon",
    "star",
    "echo",
    "over",
    "wrong",
    "reflect",
]
END = WORDS.index("<end>")
CHATML = (
    "{% for m in messages %}<start> {{ m['role'] }} {{ m['content'] }}<end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "olmo3": WINDOWED,
    "gemma2": {**WINDOWED, "head_dim": 32, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.7},
    "mistral": {"sliding_window": 4},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # its convolutions ignore masks
}


def tokenizer(template=CHATML):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    wrapped.chat_template = template
    return wrapped


def save(folder, kind="llama", seed=0, **sizes):
    from erl.models.checkpoint_format import in_checkpoint_format

    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **KINDS[kind], **sizes})
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in network.parameters():
        if parameter.ndim == 1 and parameter.eq(1).all():  # or a norm's weight could be left out unnoticed
            torch.nn.init.uniform_(parameter, 0.8, 1.2)
    config.architectures = [type(network).__name__]
    config.save_pretrained(folder)
    write_tensors(Path(folder), "model", in_checkpoint_format(network, network.named_parameters()))
    tokenizer().save_pretrained(folder)
    return str(folder)


def task_file(folder, turns=2):
    path = Path(folder) / f"echo-{turns}.jsonl"
    rows = itertools.product(["sun", "moon", "star"], repeat=turns)
    text = "".join(json.dumps({"words": " ".join(words)}) + "\n" for words in rows)
    if not path.exists():
        (partial := path.with_suffix(f".{os.getpid()}")).write_text(text)
        partial.replace(path)
    return path


def overrides(model, run, *more):
    tasks = task_file(Path(run).parent)
    return [
        f"model.name={model}",
        "model.dtype=float32",
        f"env.name={needs.ROOT}/tests/echo.py:Echo",
        f"env.train={tasks}",
        f"env.eval={tasks}",
        "env.run_in=inline",
        "rollout={max_turn_tokens: 2, max_reflection_tokens: 3, max_context_tokens: 128}",
        "algorithm.prompts=bare",
        "sampler.backend=transformers",
        "train={steps: 2, tasks_per_step: 4, learning_rate: 1e-3}",
        "eval.every=0",
        f"run.dir={run}",
        *more,
    ]


# Enough for every estimator to go from chance to over 80%.
LEARN = [
    "train={steps: 400, tasks_per_step: 18}",
    "eval={every: 5, samples: 16, stop_at: 0.85}",
    "rollout.max_turn_tokens=1",
]


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, status=0, **options):
    """Run one of our commands as a user would."""
    result = subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-6000:]
    assert "Traceback" not in result.stderr, result.stderr[-6000:]
    return result


def tensors(folder, stem="model"):
    stored = StoredTensors(Path(folder), stem)
    return {name: stored[name] for name in stored}


def outcome(run):
    """All that a run leaves, timings aside."""
    from erl.runs import reading

    metrics = [
        {key: value for key, value in record.items() if not key.startswith(("time/", "memory/"))}
        for record in reading.read_metrics(run)
    ]
    episodes = [reading.read_episodes(run, step) for step in reading.episode_steps(run)]
    weights = {name: tensor.numpy().tobytes() for name, tensor in tensors(run / "model").items()}
    return {"metrics": metrics, "episodes": episodes, "memory": reading.read_memory(run), "weights": weights}
