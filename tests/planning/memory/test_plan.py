import re
from dataclasses import replace

import pytest
import torch
import transformers

import erl
from erl.config.load import recipe_names
from erl.models.shape import Shape
from erl.planning.memory.job import Hardware, Job
from erl.planning.memory.plan import GB, plan_of
from erl.planning.memory.remedies import advice
from tests import made, tiny

NODE = Hardware(8, 80 * 10**9, gpu=True)
# The sizes of the paper's two models.
QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
OLMO3_7B = {
    "vocab_size": 100278,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "tie_word_embeddings": False,
}
UNTIED = QWEN3_4B | {"tie_word_embeddings": False}
QWEN3_8B = UNTIED | {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_32B = UNTIED | {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
}
QWEN3_30B_A3B = UNTIED | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN2_5_1_5B = QWEN3_4B | {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN2_5_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2}
MODELS = {
    "Qwen/Qwen3-4B-Instruct-2507": QWEN3_4B,
    "Qwen/Qwen3-8B": QWEN3_8B,
    "Qwen/Qwen2.5-1.5B-Instruct": QWEN2_5_1_5B,
}


def plan_for(config, sizes, hardware):
    return plan_of(Job(config, Shape.of(sizes), hardware))


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if "/" in name])
def test_each_recipe_for_gpus_fits_eight_cards_as_it_is(recipe):
    config = erl.load_config(recipe)
    assert plan_for(config, MODELS[config.model.name], NODE).fits


@pytest.mark.parametrize("kind", [*tiny.RECENT, "qwen3_moe"])
def test_the_parameters_of_experts_and_recurrent_layers_are_counted(kind):
    model = tiny.network(kind)
    assert Shape.of(model.config.to_dict()).parameters == pytest.approx(model.num_parameters(), rel=0.25)


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3", QWEN3_4B), ("olmo3", OLMO3_7B), ("qwen3_moe", QWEN3_30B_A3B)])
def test_parameters_are_counted_from_the_config_alone(kind, sizes):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    assert Shape.of(sizes).parameters == pytest.approx(model.num_parameters(), rel=1e-3)


@pytest.mark.parametrize("sizes", [QWEN3_4B, OLMO3_7B], ids=["4B", "7B"])
@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name.startswith("paper/")])
def test_each_paper_recipe_fits_eight_cards(recipe, sizes):
    plan = plan_for(erl.load_config(recipe), sizes, NODE)
    assert (plan.fits, plan.backend) == (True, "vllm")


def test_auto_is_the_lowest_stage_that_fits_and_there_the_fewest_layers_to_recompute():
    config = made.config("model.dtype=auto")
    plans = [plan_for(config, QWEN3_4B, Hardware(8, gb * GB, True)) for gb in (400, 80, 56, 36)]
    assert [plan.zero_stage for plan in plans] == [0, 1, 2, 3]
    assert plans[0].recomputed_layers == 0 < plans[1].recomputed_layers < 36
    assert plan_for(made.config(), QWEN3_4B, Hardware(1, 400 * GB, False)).zero_stage is None


@pytest.mark.parametrize("sizes", [QWEN3_32B, QWEN3_30B_A3B], ids=["32B", "30B-A3B"])
def test_the_largest_models_fit_eight_cards_with_a_server_and_offload_if_the_host_has_room(sizes):
    config = erl.load_config("paper/sokoban", ["sampler.url=http://127.0.0.1:8000", "train.offload=true"])
    plan = plan_for(config, sizes, NODE)
    assert (plan.fits, plan.zero_stage) == (True, 3)
    assert 60 * GB < plan.host_peak < 128 * GB
    assert not plan_for(config, sizes, replace(NODE, host_memory=32 * GB)).fits


@pytest.mark.parametrize(("sizes", "cards"), [(OLMO3_7B, Hardware(1, 80 * GB, True)), (QWEN3_32B, NODE)])
def test_the_advice_is_settings_that_fit_and_none_of_them_is_idle(sizes, cards):
    def plan(changes):
        return plan_for(erl.load_config("paper/sokoban", changes), sizes, cards)

    assert "DOES NOT FIT" in plan([]).describe()
    changes = re.search("`(.*)`", advice(plan([])))[1].split()
    assert plan(changes).fits
    assert not any(plan([other for other in changes if other != change]).fits for change in changes)


def test_advice_after_running_out_of_memory_names_nothing_that_is_already_so():
    config = erl.load_config("paper/sokoban", ["model.lora_rank=16", "train.gradient_checkpointing=true"])
    said = advice(plan_for(config, QWEN3_4B, NODE))
    assert "max_context_tokens" in said
    assert "lora_rank" not in said
    assert "checkpointing" not in said


def test_an_evaluation_leaves_no_room_for_a_learner():
    plan = plan_of(Job(erl.load_config("paper/sokoban"), Shape.of(QWEN3_4B), NODE, evaluating=True))
    assert plan.sampling["cache"] > 40 * GB
    assert not plan.updating
