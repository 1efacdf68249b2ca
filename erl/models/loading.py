"""Loading models and tokenizers, and choosing the type of the arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from erl.config.schema import ModelConfig
from erl.errors import InputError
from erl.system.hardware import cpu_has_bfloat16


def arithmetic_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return torch.float32 if config.dtype == "float32" else torch.bfloat16
    native = torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else cpu_has_bfloat16()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def load_model(path: str, config: ModelConfig) -> Any:
    """A causal language model in float32 on the CPU, without dropout."""
    with _loading(path):
        architecture = load_architecture(path, config)
        # transformers' default attention silently leaves out the cap on attention scores.
        capped = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
        return transformers.AutoModelForCausalLM.from_pretrained(
            path,
            config=architecture,
            dtype=torch.float32,
            attn_implementation="eager" if capped else None,
            trust_remote_code=config.trust_remote_code,
        ).eval()


def load_architecture(path: str, config: ModelConfig) -> Any:
    with _loading(path):
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=config.trust_remote_code)


def load_tokenizer(path: str, config: ModelConfig) -> Any:
    with _loading(path):
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=config.trust_remote_code)


def checkpoint_stop_ids(path: str, architecture: Any) -> set[int]:
    """The ids at which the model's makers end generation."""
    try:
        ids = transformers.GenerationConfig.from_pretrained(path).eos_token_id
    except OSError:
        ids = getattr(architecture.get_text_config(), "eos_token_id", None)
    return set() if ids is None else {ids} if isinstance(ids, int) else set(ids)


def freeze(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Ready a model that is never trained. Its linear layers are stored as autocast would cast them anyway.

    Everything else stays in float32, so it gives the numbers of the trained model under autocast.
    """
    model.requires_grad_(False)
    if dtype != torch.float32:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight = torch.nn.Parameter(module.weight.to(dtype), requires_grad=False)


@contextlib.contextmanager
def _loading(path: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: {path} comes with its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise InputError(f"model.name: cannot load {path}: {str(error).strip().splitlines()[0]}") from error
