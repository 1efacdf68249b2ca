import numpy as np
import pytest
import torch

from erl.models.fast_path import enable_fast_path
from erl.models.kernels.efficient_layers import use_efficient_layers
from erl.models.tree.attention import TreeLayout, run_tree
from erl.models.tree.chains import Chain
from tests import naive, tiny


@pytest.mark.parametrize(("kind", "replaced"), [("llama", 12), ("qwen3", 16), ("gemma2", 2), ("gpt2", 0)])
def test_only_layers_that_give_the_same_numbers_are_replaced(kind, replaced, tmp_path):
    """Gemma's norms add 1 to their weight, and its MLPs use GELU. The gradients are checked with the learner's."""
    use_efficient_layers(model := naive.load(tiny.save(tmp_path, kind)))
    assert sum("forward" in vars(module) for module in model.modules()) == replaced


def test_the_last_mlp_runs_on_the_wanted_tokens_alone_and_leaves_their_states_as_they_are(tmp_path):
    model = naive.load(tiny.save(tmp_path, "llama"))
    ids, wanted, heights = torch.arange(9), torch.tensor([7, 2, 7]), []
    expected = model.base_model(ids[None])[0][0, wanted]
    enable_fast_path(model, "learner")
    for layer in model.base_model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: heights.append(output.shape[1]))
    states = run_tree(model, ids, TreeLayout([Chain(np.arange(9), 9)], 9, ids.device), wanted)
    assert heights == [9, 2]
    assert torch.allclose(states, expected, atol=1e-5)
