"""Tiny random models, and short runs of them."""

import copy
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from erl.models.weights.shards import StoredTensors, write_tensors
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
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
KINDS = {  # transformers' model types
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "olmo3": WINDOWED,
    "gemma2": {**WINDOWED, "head_dim": 32, "final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.7},
    "mistral": {"sliding_window": 4},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
    "gpt2": {},
    "qwen3_moe": {"head_dim": 32, "num_experts": 4, **EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # its convolutions ignore masks
}
RECENT = {  # recurrent layers, experts, attention sinks, stored buffers
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": {**DELTA_NET, **EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 32},
    "gemma3_text": {**WINDOWED, "head_dim": 32, "query_pre_attn_scalar": 32},
    "gemma4_text": {
        **WINDOWED,
        "head_dim": 32,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": len(WORDS),
        "final_logit_softcapping": 3.0,
        "pad_token_id": 0,
    },
    "gpt_oss": {
        **WINDOWED,
        "head_dim": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
    },
    "glm4_moe": {"head_dim": 32, "n_routed_experts": 4, "first_k_dense_replace": 1, **EXPERTS},
    "nemotron_h": {
        "num_hidden_layers": 4,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
        **EXPERTS,
    },
    "granitemoehybrid": {  # as granite-4.0-350m, which has neither experts nor recurrent layers
        "layer_types": ["attention", "attention"],
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "phi3": {},
    "phi": {},
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
PATCHES = {"image_size": 28, "patch_size": 14}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
MULTIMODAL = {  # as their makers publish them: the kind of the language model, and the rest of the config
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_VISION}),
    "gemma3": ("gemma3_text", {"vision_config": VISION | PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {"vision_config": VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 4}},
    ),
    "mistral3": ("mistral", {"vision_config": VISION | PATCHES | {"model_type": "pixtral", "head_dim": 32}}),
}


def tokenizer(template=CHATML):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    wrapped.chat_template = template
    return wrapped


def network(kind="llama", seed=0, **sizes):
    """A random model of one of KINDS, RECENT or MULTIMODAL."""
    if kind in MULTIMODAL:
        text_kind, rest = MULTIMODAL[kind]
        text = transformers.AutoConfig.for_model(text_kind, **{**SIZES, **(KINDS | RECENT)[text_kind], **sizes})
        config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), **copy.deepcopy(rest))
        auto = transformers.AutoModelForImageTextToText
    else:
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy({**SIZES, **(KINDS | RECENT)[kind], **sizes}))
        auto = transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model = auto.from_config(config)
    # Away from their starting values, or a norm's weight or a stored buffer could be left out unnoticed.
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a random recurrent layer forgets at once, which would hide a wrong state
            parameter.data = torch.linspace(-5, -1, len(parameter))
        if parameter.ndim == 1 and parameter.eq(1).all():
            torch.nn.init.uniform_(parameter, 0.8, 1.2)
    stored = model.state_dict()
    for name, buffer in model.named_buffers():
        if name in stored and buffer.is_floating_point():
            buffer.uniform_(0.6, 0.9)
    return model.eval()


def save(folder, kind="llama", seed=0, **sizes):
    """As `save_pretrained` would, which spends seconds on importing DeepSpeed."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    model = network(kind, seed, **sizes)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    stored = revert_weight_conversion(model, remove_tied_weights_from_state_dict(model.state_dict(), model))
    write_tensors(Path(folder), "model", stored.items())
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
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout[-2000:]}{result.stderr[-6000:]}"
    assert "Traceback" not in result.stderr, result.stderr[-6000:]
    return result


def sharding_everything(folder):
    """The override by which ZeRO-3 treats tiny tensors as it does large ones: it gathers and frees them on each use."""
    zero = {
        "stage3_param_persistence_threshold": 0,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": 9000,
    }
    path = Path(folder) / f"deepspeed-{os.environ.get('RANK', 0)}.json"
    path.write_text(json.dumps({"zero_optimization": zero}))
    return f"train.deepspeed_config={path}"


def tensors(folder, stem="model"):
    stored = StoredTensors(Path(folder), stem)
    return {name: stored[name] for name in stored}


def outcome(run):
    """All that a run leaves, timings aside."""
    from erl.runs.history import episode_steps, read_episodes, read_memory, read_metrics

    metrics = [
        {key: value for key, value in record.items() if not key.startswith(("time/", "memory/"))}
        for record in read_metrics(run)
    ]
    episodes = [read_episodes(run, step) for step in episode_steps(run)]
    weights = {name: tensor.numpy().tobytes() for name, tensor in tensors(run / "model").items()}
    return {"metrics": metrics, "episodes": episodes, "memory": read_memory(run), "weights": weights}
