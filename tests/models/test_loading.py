"""Starting points: each is read as the model that it holds, or refused with its cause."""

import importlib.util
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

import erl
from erl.config.schema import ModelConfig
from erl.errors import InputError
from erl.models.loading import load_model, load_tokenizer
from erl.models.locate import read_model_config
from erl.planning.preflight import read_for_evaluation, read_for_training
from tests import made, naive, needs, tiny

IDS = torch.arange(3, 15)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def rewrite_tensors(folder, change, stem="model"):
    tensors = {name: tensor.clone() for name, tensor in change(tiny.tensors(folder, stem)).items()}
    save_file(tensors, Path(folder) / f"{stem}.safetensors", {"format": "pt"})


def rewrite_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def with_extra(name):
    return lambda tensors: tensors | {name: torch.ones(3)}


def as_unmerged(tensors):
    return {name.replace("_proj.weight", "_proj.base_layer.weight"): tensor for name, tensor in tensors.items()}


def save_adapter(base, folder, **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(naive.load(base), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("llama", as_unmerged, r"lacks .*down_proj\.weight and 13 more.*base_layer"),
        ("llama", without("layers.1.mlp.up_proj"), r"lacks .*layers\.1\.mlp\.up_proj"),
        ("qwen3", without("lm_head"), r"lacks .*lm_head"),
        ("gemma4_text", without("layer_scalar"), r"lacks .*layer_scalar"),
        ("qwen3_moe", without("layers.0.mlp.experts.2."), "experts"),
        ("qwen3_moe", without("layers.0.mlp.experts.2.up_proj"), "experts"),
        ("llama", lambda tensors: tensors | {"model.norm.weight": torch.ones(3)}, r"norm\.weight with the shape \[3\]"),
        ("llama", with_extra("model.layers.0.mlp.up_proj.weight_scale"), "would ignore: .*weight_scale"),
        ("llama", with_extra("model.layers.0.mlp.up_proj.lora_A.weight"), "would ignore: .*lora_A"),
    ],
)
def test_weights_that_are_not_the_models_are_refused_by_name(kind, change, cause, tmp_path):
    rewrite_tensors(tiny.save(tmp_path, kind), change)
    with pytest.raises(InputError, match=cause):
        load_model(str(tmp_path), ModelConfig())


def test_a_head_of_another_trainer_is_only_mentioned(tmp_path, caplog):
    rewrite_tensors(tiny.save(tmp_path), with_extra("v_head.summary.weight"))
    assert torch.equal(logits(load_model(str(tmp_path), ModelConfig())), logits(tiny.network()))
    assert "does not use: v_head.summary.weight" in caplog.text


@pytest.mark.parametrize(("kind", "method"), [("qwen3", "fp8"), ("gemma3", "awq")])
def test_a_quantised_checkpoint_is_refused_for_training_and_not_for_evaluation(kind, method, tmp_path):
    path = tiny.save(tmp_path / "base", kind)
    rewrite_json(tmp_path / "base" / "config.json", quantization_config={"quant_method": method})
    config = erl.load_config(None, tiny.overrides(path, tmp_path / "run"))
    with pytest.raises(InputError, match=rf"is quantised \({method}\)"):
        read_for_training(config)
    assert read_for_evaluation(config).model == path


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_folder_is_its_base_with_the_adapter_merged(model, settings, tmp_path):
    adapted = save_adapter(model, tmp_path, **settings)
    loaded = load_model(str(tmp_path), ModelConfig())
    assert torch.allclose(logits(loaded), logits(adapted), atol=1e-5)
    assert not torch.allclose(logits(loaded), logits(naive.load(model)), atol=0.01)
    assert all(parameter.requires_grad for parameter in loaded.parameters())


def test_a_run_from_an_adapter_leaves_a_whole_model_and_an_adapter_that_builds_on_it(model, tmp_path):
    adapted = save_adapter(model, tmp_path / "tuned")
    shutil.copy(Path(model) / "config.json", tmp_path / "tuned")  # as some trainers do
    settings = ["model.lora_rank=2", "env.options.dense=true", "train.learning_rate=1e-5"]
    run = erl.train(erl.load_config(None, tiny.overrides(tmp_path / "tuned", tmp_path / "run", *settings)))
    exported = logits(naive.load(run / "model"))
    assert 0 < (exported - logits(adapted)).abs().max() < 0.02
    assert torch.allclose(logits(load_model(str(run / "adapter"), ModelConfig())), exported, atol=1e-5)


def test_an_adapters_own_tokenizer_is_preferred(model, tmp_path):
    save_adapter(model, tmp_path)
    assert load_tokenizer(str(tmp_path), ModelConfig()).chat_template == tiny.CHATML
    tiny.tokenizer("{{ messages }}").save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path), ModelConfig()).chat_template == "{{ messages }}"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("layers.1"), r"lacks .*layers\.1"),
        (
            lambda tensors: {name.replace(".layers.", ".text.layers."): each for name, each in tensors.items()},
            "no place",
        ),
        (lambda tensors: {name: each[:, :3] for name, each in tensors.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base_is_refused(model, change, cause, tmp_path):
    save_adapter(model, tmp_path)
    rewrite_tensors(tmp_path, change, "adapter_model")
    with pytest.raises(InputError, match=cause):
        load_model(str(tmp_path), ModelConfig())


def test_an_adapters_config_may_have_a_byte_order_mark_but_its_weights_must_be_there(model, tmp_path):
    adapted = save_adapter(model, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert torch.allclose(logits(load_model(str(tmp_path), ModelConfig())), logits(adapted), atol=1e-5)
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no adapter_model\.safetensors"):
        load_model(str(tmp_path), ModelConfig())


def test_an_adapter_without_one_clear_base_is_refused(model, tmp_path):
    save_adapter(model, tmp_path)
    for base, cause in ((None, "must name"), (str(tmp_path), "must name"), (f"{tmp_path}/gone", "is not there")):
        rewrite_json(tmp_path / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(InputError, match=cause):
            read_model_config(str(tmp_path))
    rewrite_json(tmp_path / "adapter_config.json", base_model_name_or_path=model)
    tiny.save(tmp_path)
    with pytest.raises(InputError, match="both a model and an adapter"):
        read_model_config(str(tmp_path))


@needs.package("mistral_common")
def test_a_tekken_file_does_not_replace_the_tokenizer_and_its_template(tmp_path):
    path = tiny.save(tmp_path, "mistral")
    data = Path(importlib.util.find_spec("mistral_common").origin).parent / "data"
    shutil.copy(data / "tekken_240911.json", tmp_path / "tekken.json")
    tokenizer = load_tokenizer(path, made.config().model)
    assert tokenizer.chat_template == tiny.CHATML
    assert tokenizer.encode("sun", add_special_tokens=False) == [tiny.WORDS.index("sun")]
