"""A built-in term takes one module and one entry, beside its weight in the schema. This file is such a module."""

from pytest import approx

import erl
from erl.config.schema import WeightsConfig
from erl.credit.protocol import Term
from erl.credit.rows import attempt_rows, with_weight
from erl.credit.terms import TERMS
from erl.training.step.trainer import Trainer
from tests import naive, tiny


class Imitation(Term):
    """Cross-entropy on first attempts, weighted by their reward."""

    def rows(self, episode, group, context):
        return attempt_rows(episode.first, self.config.rollout.temperature, context)

    def weigh(self, episodes, rows):
        return [with_weight(row, self.weight * episodes[row.episode].first.reward) for row in self.own(rows)]


def test_it_is_trained_and_reported_beside_the_others(model, settings_for, monkeypatch):
    monkeypatch.setitem(TERMS, "imitation", Imitation)
    monkeypatch.setattr(WeightsConfig, "imitation", 0.5, raising=False)
    results, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: results.append(step(*given)) or results[-1])
    settings = ["env.options.dense=true", "algorithm={name: rl, kl: 0}", "train={steps: 1, max_grad_norm: 0}"]
    run = erl.train(erl.load_config(None, settings_for(*settings)))

    (result,) = results
    policy = naive.load(model)
    firsts = [episode.first for episode in result.episodes]
    imitation = 0
    for first in firsts:
        ids = ()
        for call in first.calls:
            start = len(ids) + len(call.added_ids)
            ids += call.added_ids + call.completion.ids
            imitation -= 0.5 * first.reward * naive.logprobs(policy, ids, range(start, len(ids)), 0.7).sum()
    imitation /= sum(first.sampled_tokens for first in firsts)
    loss = imitation + naive.erl_loss(policy, policy, result.episodes, {"first": 1}, 0, 0.7)

    stored = tiny.tensors(run / "checkpoints" / "step-000001", "policy")
    moments = {name.removeprefix("model."): each for name, each in stored.items() if name.endswith(".exp_avg")}
    found = {name.removesuffix(".exp_avg"): 10 * each for name, each in moments.items()}  # a tenth of the gradient
    assert naive.gap(found, naive.gradient(policy, loss)) < 1e-5
    assert result.metrics["loss/imitation"] == approx(imitation.item(), abs=1e-5)
    assert result.metrics["no_signal/imitation"] < 1
