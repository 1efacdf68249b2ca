import pytest
import torch
import transformers

import erl
from erl.config.load import recipe_names
from erl.models.shape import Shape
from erl.planning.hardware import Hardware
from erl.planning.plan import GB, make_plan
from tests import made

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


@pytest.mark.parametrize(("kind", "sizes"), [("qwen3", QWEN3_4B), ("olmo3", OLMO3_7B)])
def test_parameters_are_counted_from_the_config_alone(kind, sizes):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    assert Shape.of(sizes).parameters == pytest.approx(model.num_parameters(), rel=1e-3)


@pytest.mark.parametrize("sizes", [QWEN3_4B, OLMO3_7B], ids=["4B", "7B"])
@pytest.mark.parametrize("recipe", [name for name in recipe_names() if name.startswith("paper/")])
def test_each_paper_recipe_fits_eight_cards(recipe, sizes):
    plan = make_plan(erl.load_config(recipe), sizes, NODE)
    assert (plan.fits, plan.backend) == (True, "vllm")


def test_auto_is_the_lowest_stage_that_fits():
    stages = [
        make_plan(made.config("model.dtype=auto"), QWEN3_4B, Hardware(8, gb * GB, True)).zero_stage
        for gb in (400, 80, 56, 40)
    ]
    assert stages == [0, 1, 2, 3]
    assert make_plan(made.config(), QWEN3_4B, Hardware(1, 400 * GB, False)).zero_stage is None


def test_a_plan_that_does_not_fit_names_the_keys_to_change():
    assert (
        "DOES NOT FIT. To need less, lower train.micro_batch_tokens"
        in make_plan(made.config(), OLMO3_7B, Hardware(1, 24 * GB, True)).describe()
    )
