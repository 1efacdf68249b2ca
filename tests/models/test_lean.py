import pytest

from erl.models.lean import make_lean
from tests import naive, tiny


@pytest.mark.parametrize(("kind", "replaced"), [("llama", 7), ("qwen3", 11), ("gemma2", 0), ("gpt2", 0)])
def test_only_layers_that_give_the_same_numbers_are_replaced(kind, replaced, tmp_path):
    """Gemma's norms add 1 to their weight, and its MLPs use GELU. The gradients are checked with the learner's."""
    make_lean(model := naive.load(tiny.save(tmp_path, kind)))
    assert sum("forward" in vars(module) for module in model.modules()) == replaced
