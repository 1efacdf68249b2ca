"""Loading models and tokenizers, and choosing the type of the arithmetic."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn

from erl.config.schema import ModelConfig
from erl.errors import InputError
from erl.models.locate import base_model, lineage, model_file, read_adapter_config
from erl.system.hardware import cpu_has_bfloat16

log = logging.getLogger(__name__)


_WAY_OUT = "Save it again with save_pretrained, with any adapter merged, and without quantisation."

_ADAPTER = "default"
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def arithmetic_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return torch.float32 if config.dtype == "float32" else torch.bfloat16
    native = torch.cuda.is_bf16_supported(including_emulation=False) if device.type == "cuda" else cpu_has_bfloat16()
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> contextlib.AbstractContextManager[Any]:
    """Without its cache, which would hold a copy of every weight until the pass ends, under ZeRO-3 too."""
    if dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)


def load_model(path: str, config: ModelConfig) -> Any:
    """A causal language model in float32 on the CPU, without dropout. An adapter comes merged into its base."""
    base, *adapters = lineage(path)
    model = load_whole(base, config)
    for adapter in adapters:
        with _loading(adapter):
            model = merge_adapter(model, adapter)
    return model


def load_whole(path: str, config: ModelConfig, device_map: str | None = None) -> Any:
    """A model that is no adapter. On the meta device, the stored names and shapes are checked, and no values read."""
    architecture = load_architecture(path, config)
    # transformers' default attention silently leaves out the cap on attention scores.
    capped = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    with _loading(path), _without_load_report():
        model, report = _auto_class(architecture).from_pretrained(
            path,
            config=architecture,
            dtype=torch.float32,
            device_map=device_map,
            attn_implementation="eager" if capped else None,
            trust_remote_code=config.trust_remote_code,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
    check_loaded(path, model, report)
    return model.eval()


def _auto_class(architecture: Any) -> Any:
    """Some multimodal models, such as Mistral 3, are not listed as causal language models."""
    kind = type(architecture)
    multimodal = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not architecture.is_encoder_decoder
    if multimodal and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_architecture(path: str, config: ModelConfig) -> Any:
    base = base_model(path)
    with _loading(base):
        return transformers.AutoConfig.from_pretrained(base, trust_remote_code=config.trust_remote_code)


def tokenizer_source(path: str) -> str:
    """An adapter has its own tokenizer, if it was saved with one."""
    source, *adapters = lineage(path)
    for adapter in adapters:
        if model_file(adapter, "tokenizer_config.json"):
            source = adapter
    return source


def load_tokenizer(path: str, config: ModelConfig) -> Any:
    source = tokenizer_source(path)
    with _loading(source):
        return transformers.AutoTokenizer.from_pretrained(
            source,
            config=load_architecture(path, config),
            trust_remote_code=config.trust_remote_code,
            mistral_format=False,  # or a tekken.json selects mistral-common's tokenizer, which has no chat template
        )


def checkpoint_stop_ids(path: str, architecture: Any) -> set[int]:
    """The ids at which the model's makers end generation."""
    try:
        ids = transformers.GenerationConfig.from_pretrained(base_model(path)).eos_token_id
    except OSError:
        ids = getattr(architecture.get_text_config(), "eos_token_id", None)
    return {ids} if isinstance(ids, int) else set(ids or ())


def language_modules(model: Any) -> list[tuple[str, torch.nn.Module]]:
    """The named modules that text passes through: of a multimodal model, all but its towers and their projections."""
    if model.config.get_text_config() is model.config:
        return list(model.named_modules())
    used = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return [(name, module) for name, module in model.named_modules() if module in used]


def freeze_towers(model: Any) -> None:
    """They get no gradient from text, but would cost an optimiser's state, and shrink by its weight decay."""
    used = {parameter for _, module in language_modules(model) for parameter in module.parameters(recurse=False)}
    for parameter in set(model.parameters()) - used:
        parameter.requires_grad_(False)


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
def _without_load_report() -> Iterator[None]:
    """transformers' table says that missing weights were made anew, where we refuse them."""

    def other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(other)
    try:
        yield
    finally:
        logger.removeFilter(other)


@contextlib.contextmanager
def _loading(path: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise InputError(
            f"model.name: {path} lacks some of the weights that are joined on loading, such as a layer's experts, "
            "or stores them in other shapes than its config.json asks for."
        ) from error
    except (OSError, ValueError, ImportError, SafetensorError, StrictDataclassError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.name: {path} comes with its own code. If you trust it, set model.trust_remote_code=true."
            ) from error
        raise InputError(f"model.name: cannot load {path}: {str(error).strip().splitlines()[0]}") from error


def check_loaded(path: str, model: nn.Module, report: Mapping[str, Any]) -> None:
    """transformers fills any gap with random weights. `report` is what it gives with `output_loading_info`."""
    kind = type(model).__name__
    unused = report["unexpected_keys"]
    if report["missing_keys"]:
        missing = some_of(report["missing_keys"])
        instead = f" It has others, {some_of(unused)}." if unused else ""
        raise InputError(f"model.name: {path} lacks weights that {kind} needs: {missing}.{instead} {_WAY_OUT}")
    if report["mismatched_keys"]:
        name, stored, needed = min(report["mismatched_keys"])
        raise InputError(
            f"model.name: {path} stores {name} with the shape {list(stored)}, but its config.json asks for "
            f"{list(needed)}. Use the config.json that was saved with these weights."
        )
    # A scale, a bias or an adapter beside a weight changes what that weight means.
    linear = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.Linear))
    if misread := [name for name in unused if name.startswith(linear)]:
        raise InputError(f"model.name: {path} has weights that {kind} would ignore: {some_of(misread)}. {_WAY_OUT}")
    if unused:
        log.warning(f"{path} has weights that {kind} does not use: {some_of(unused)}.")


def some_of(names: Collection[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def merge_adapter(base: Any, path: str) -> Any:
    """`base` with the adapter at `path` in its weights. peft alone would only warn of tensors that it cannot place."""
    import peft

    stored = read_adapter_config(path)
    if stored.get("peft_type") not in list(peft.PeftType):
        raise InputError(f"model.name: the adapter_config.json of {path} has no peft_type that peft knows.")
    if not any(model_file(path, name) for name in _ADAPTER_FILES):
        raise InputError(f"model.name: the adapter in {path} has no {_ADAPTER_FILES[0]}.")
    try:
        settings = peft.PeftConfig.from_peft_type(**stored)
        if settings.is_prompt_learning:
            raise ValueError("it adds tokens to the prompt, and changes no weights")
        settings.inference_mode = True
        adapted = peft.PeftModel(base, settings, _ADAPTER)
        found = adapted.load_adapter(path, _ADAPTER, torch_device="cpu")
        if found.unexpected_keys:
            raise ValueError(f"the base has no place for {some_of(found.unexpected_keys)}")
        if found.missing_keys:
            raise ValueError(f"it lacks {some_of(found.missing_keys)}")
        return adapted.merge_and_unload().requires_grad_(True).eval()
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"model.name: the adapter in {path} cannot be merged into its base, {base.name_or_path}: {reason}. "
            "Correct base_model_name_or_path in its adapter_config.json, or merge it where it was trained "
            "and name the result."
        ) from error
