"""What an export holds besides the trained weights, which tests/test_families.py compares for every family."""

import json
import shutil

import pytest
import torch
import transformers

from erl.chat.chat import Chat
from erl.cli import train
from erl.models.weights import export, shards
from tests import made, naive, tiny
from tests.models.test_loading import rewrite_json, rewrite_tensors, with_extra


def exported(path, folder, chat=None):
    learner = made.learner(str(path))
    learner.update(made.varied_samples(), 1, 1e-2)
    folder.mkdir()
    learner.export_model(folder, chat or Chat(tiny.tokenizer()))
    return learner


def test_it_stops_at_the_makers_ids_and_at_those_of_the_chat(tmp_path):
    tiny.save(tmp_path / "base", eos_token_id=7)
    exported(tmp_path / "base", tmp_path / "out", Chat(tiny.tokenizer(), [7, 0]))
    assert naive.load(tmp_path / "out").generation_config.eos_token_id == [7, 0, tiny.END]


def test_it_names_its_architecture_whatever_the_start_said(tmp_path):
    tiny.save(tmp_path / "base")
    rewrite_json(tmp_path / "base" / "config.json", architectures=None)
    exported(tmp_path / "base", tmp_path / "out")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == ["LlamaForCausalLM"]


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_keeps_its_processor_but_not_an_older_template(kind, tmp_path):
    tiny.save(tmp_path / "base", kind)
    for name in ("preprocessor_config.json", "processor_config.json", "chat_template.json"):
        (tmp_path / "base" / name).write_text(json.dumps({"from": name}))
    exported(tmp_path / "base", tmp_path / "out")
    kept = {path.name for path in (tmp_path / "out").glob("*.json") if '"from"' in path.read_text()}
    assert kept == {"preprocessor_config.json", "processor_config.json"}


def test_tensors_that_transformers_does_not_load_reach_the_export_and_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    tiny.save(tmp_path / "whole", "qwen3_5")
    tensors = with_extra("mtp.norm.weight")(tiny.tensors(tmp_path / "whole"))
    shutil.copytree(tmp_path / "whole", tmp_path / "base", ignore=shutil.ignore_patterns("model*"))
    shards.write_tensors(tmp_path / "base", "model", tensors.items())
    learner = exported(tmp_path / "base", tmp_path / "out")
    found = tiny.tensors(tmp_path / "out")
    sent = dict(learner.weights(checkpoint_format=True))
    assert found.keys() == sent.keys() == tensors.keys()
    assert all(torch.equal(sent[name], tensor) for name, tensor in found.items())
    assert torch.equal(found["mtp.norm.weight"], torch.ones(3))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("llama", lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}),
        ("gpt2", lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()}),
    ],
)
def test_no_untrained_twin_of_a_trained_tensor_is_carried_over(kind, change, tmp_path):
    rewrite_tensors(tiny.save(tmp_path / "base", kind), change)
    exported(tmp_path / "base", tmp_path / "out")
    start = tiny.tensors(tmp_path / "base").values()
    assert not any(torch.equal(tensor, old) for tensor in tiny.tensors(tmp_path / "out").values() for old in start)


def scaled(model, state):
    return ((name, tensor * 1.05) for name, tensor in state)


def lacking(model, state):
    return ((name, tensor) for name, tensor in state if "norm" not in name)


@pytest.mark.parametrize(
    ("name", "fault", "finding"),
    [
        ("in_checkpoint_format", scaled, "from the learner's"),
        ("in_checkpoint_format", lacking, "does not load"),
        ("_with_stops", lambda *_: 0, f"would not stop at the ids [{tiny.END}]"),
    ],
)
def test_check_fails_on_an_export_that_is_not_the_trained_model(
    name, fault, finding, settings_for, monkeypatch, capsys
):
    monkeypatch.setattr(export, name, fault)
    assert train.main([*settings_for(), "--check"]) == 1
    assert finding in capsys.readouterr().err


def test_check_compares_the_export_after_an_sft_stage_and_with_an_adapter(settings_for, capsys):
    settings = settings_for("sft={steps: 1, demonstrations: 3, learning_rate: 0.01}", "model.lora_rank=2")
    assert train.main([*settings, "--check"]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Export")]
    assert float(line.split()[1]) < 1e-5
