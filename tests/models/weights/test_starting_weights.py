import pytest
import torch
import transformers

from erl.config.schema import ModelConfig
from erl.models.fast_path import enable_fast_path
from erl.models.weights.starting_weights import starting_weights
from tests import tiny


def both(path):
    return (starting_weights(path, ModelConfig(), torch.float32, whole=whole) for whole in (True, False))


def assert_same_values(whole, skeleton):
    expected = dict(whole.state())
    found = dict(skeleton.state())
    assert list(found) == list(expected)
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
    assert skeleton.fingerprint() == whole.fingerprint()


@pytest.mark.parametrize("kind", [*tiny.KINDS, *tiny.RECENT, *tiny.MULTIMODAL])
def test_a_skeleton_reads_the_whole_models_values_and_takes_its_shortcuts(kind, tmp_path):
    whole, skeleton = both(tiny.save(tmp_path, kind))
    matrices = [each for each in skeleton.model.parameters() if each.ndim > 1]
    assert len({each.untyped_storage().data_ptr() for each in matrices}) == 1
    assert_same_values(whole, skeleton)
    buffers = zip(whole.model.buffers(), skeleton.model.buffers(), strict=True)
    assert all(torch.equal(*pair) for pair in buffers)
    assert enable_fast_path(skeleton.model, "learner") == enable_fast_path(whole.model, "learner")


def test_weights_that_are_stored_in_bfloat16_are_read_alike(tmp_path):
    path = tiny.save(tmp_path, "qwen3_moe")
    tiny.write_tensors(tmp_path, "model", [(name, each.bfloat16()) for name, each in tiny.tensors(path).items()])
    assert_same_values(*both(path))


def test_a_folder_with_other_names_is_loaded_whole(tmp_path):
    path = tiny.save(tmp_path, "gpt2")
    renamed = [(name.removeprefix("transformer."), each) for name, each in tiny.tensors(path).items()]
    tiny.write_tensors(tmp_path, "model", renamed)
    whole, other = both(path)
    assert isinstance(other.model, transformers.GPT2LMHeadModel)
    assert all(map(other.holds, other.model.parameters()))
    assert_same_values(whole, other)
