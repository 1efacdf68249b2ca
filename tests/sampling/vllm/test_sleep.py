"""vLLM's sleep does nothing on a CPU, so the order of sleep, wake, load and reset is held to a strict double."""

from types import SimpleNamespace

import pytest
import torch

import erl
from erl.errors import RunError
from erl.planning.preflight import read_for_training
from erl.runs.history import read_metrics
from erl.sampling.vllm.engine import VllmSampler
from erl.training.run import run
from erl.types import Completion, Stop
from tests import made, naive


class StrictEngine:
    """It is also its own worker."""

    device = torch.device("cpu")
    model_config = SimpleNamespace(hf_config=SimpleNamespace(model_type="llama"))

    def __init__(self, path):
        self.network, self.asleep, self.stale, self.resets = naive.load(path), set(), False, True

    def sleep(self, level):
        assert not self.asleep, "asked to sleep twice"
        self.asleep = {"weights", "kv_cache"}
        for parameter in self.network.parameters():
            parameter.data.fill_(torch.nan)

    def wake_up(self, tags):
        self.asleep.remove(*tags)

    def collective_rpc(self, method, args):
        return [method(self, *args)]

    def get_model(self):
        return self.network

    def reload_weights(self, weights_iterator):
        assert self.asleep == {"kv_cache"}, "weights must be awake, and the cache not yet, while weights load"
        self.network.load_state_dict(dict(weights_iterator), strict=False)
        self.stale = True

    def reset_prefix_cache(self):
        self.stale = not self.resets
        return self.resets

    def complete(self, request, version):
        assert not self.asleep, "sampling while asleep"
        assert not self.stale, "sampling from an old prefix cache"
        ids = (*request.prompt_ids, 6 + request.seed % 3)
        logprobs = naive.logprobs(self.network, ids, [len(ids) - 1], request.temperature)
        return Completion(ids[-1:], tuple(logprobs.tolist()), Stop.LENGTH, version)


class Sampler(VllmSampler):
    """The real sleeping and syncing. Requests, which real vLLM serves in other tests, go to the double."""

    async def sample(self, request):
        return self._engine.complete(request, self._version)


def test_every_step_and_evaluation_finds_the_engine_awake_with_new_weights(model, settings_for, tmp_path):
    sampler = Sampler(StrictEngine(model))
    for steps in (2, 3):  # the second is a resume
        sampler.sleep()
        config = erl.load_config(
            None,
            settings_for(
                f"train.steps={steps}", "eval={every: 2, samples: 1}", "train={learning_rate: 0.03, guard: false}"
            ),
        )
        run(read_for_training(config), made.ALONE, sampler)
    assert [step["sampler/mismatch"] < 1e-4 for step in read_metrics(tmp_path / "run")[1:]] == [True] * 3


def test_a_sync_that_loads_nothing_stops_the_run_at_step_one(model, settings_for, monkeypatch):
    monkeypatch.setattr(StrictEngine, "reload_weights", lambda *_, **__: None)
    (sampler := Sampler(StrictEngine(model))).sleep()
    with pytest.raises(RunError, match="weight sync"):
        run(read_for_training(erl.load_config(None, settings_for("algorithm.kl=0"))), made.ALONE, sampler)


def test_a_prefix_cache_that_is_not_reset_is_an_error(model):
    engine = StrictEngine(model)
    engine.resets = False
    (sampler := Sampler(engine)).sleep()
    with pytest.raises(RunError, match="prefix cache"):
        sampler.load_weights([], 1)
