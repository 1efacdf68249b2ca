"""Attempts whose calls do not all continue one another."""

import dataclasses

import numpy as np
import pytest
from pytest import approx

from erl.agents.agent import CallLog
from erl.credit.rows import first_attempt_tokens
from erl.credit.shared_tokens import repair
from erl.credit.terms import assign_credit, make_rows, score
from erl.runs.episodes import episode_records
from erl.types import Attempt, Completion, End, Reply, Stop
from tests import made, naive

SUMMARISED = [((1, 3, 9), (6, 2)), ((1, 3, 12), (7, 8, 2))]  # the second prompt holds nothing of the first reply
WITH_SUB_AGENT = [((1, 3), (6, 2)), ((1, 12), (7,)), ((1, 3, 6, 2, 4), (8, 2))]


def attempt(calls, reward, lesson=()):
    """The reward comes with the last call. A lesson goes after the first token of every prompt."""
    log = CallLog()
    for prompt, ids in calls:
        completion = Completion(ids, tuple(-0.1 * id_ - 2 for id_ in ids), Stop.EOS, 0)
        index = log.add(prompt[:1] + lesson + prompt[1:], completion, Reply("reply"), prompt)
    log.answer(index, "over", reward)
    return Attempt("system", "start", log.calls, End.DONE, reward >= 1, "")


def targets(row):
    return [row.ids[position] for position in row.positions]


def test_a_call_that_is_no_continuation_gives_two_rows_one_advantage_and_the_naive_gradient(model):
    episodes = [made.episode(attempt(SUMMARISED, 1)), made.episode(0), made.episode(0)]
    settings = ["algorithm.kl=0", "algorithm.name=rl"]
    config, learner = made.config(*settings), made.learner(model, *settings)
    rows = make_rows(episodes, config, 99)
    samples = assign_credit(episodes, score(rows, learner, config), config)
    own = [sample for sample in samples if sample.episode == 0]
    assert [sample.ids for sample in own] == [prompt + ids for prompt, ids in SUMMARISED]
    # One win among three attempts. Counting rows would make it two among four, and give 0.866.
    assert np.concatenate([sample.advantages for sample in own]) == approx([2 / 3**0.5] * 5, abs=1e-5)

    learner.update(samples, first_attempt_tokens(episodes), 1e-3)
    policy = naive.load(model)
    loss = naive.erl_loss(policy, policy, episodes, {"first": 1}, 0, config.rollout.temperature)
    assert naive.gap(made.first_gradient(learner), naive.gradient(policy, loss)) < 1e-5
    (stored, *_) = episode_records(episodes, samples, samples)
    assert [turn.get("row", 0) for turn in stored["first"]["turns"]] == [0, 1]
    assert stored["first"]["advantage"] == approx(2 / 3**0.5, abs=1e-5)


def test_a_row_goes_on_after_another_has_had_a_turn_and_each_reply_is_trained_once():
    main, other = make_rows([made.episode(attempt(WITH_SUB_AGENT, 1))], made.config(), 99)
    assert (main.ids, targets(main), targets(other)) == ((1, 3, 6, 2, 4, 8, 2), [6, 2, 8, 2], [7])
    assert main.sampler_logprobs == approx([-2.6, -2.2, -2.8, -2.2])


def test_returns_follow_the_order_of_the_calls_and_not_of_the_rows():
    episodes = [made.episode(attempt(WITH_SUB_AGENT, 1))]
    config = made.config("algorithm={estimator: ppo, gamma: 0.5, kl: 0}")
    rows = [dataclasses.replace(row, values=np.zeros(len(row.positions))) for row in make_rows(episodes, config, 99)]
    main, other = assign_credit(episodes, rows, config)
    assert (main.returns.tolist(), other.returns.tolist()) == ([1 / 16, 1 / 8, 1 / 2, 1], [1 / 4])


def test_every_row_of_a_retry_is_distilled_without_the_lesson():
    episodes = [made.episode(0, attempt(WITH_SUB_AGENT, 1, lesson=(13, 14)))]
    rows = make_rows(episodes, made.config(), 99)
    assert [row.ids for row in rows if row.term == "second"] == [(1, 13, 14, 3, 6, 2, 4, 8, 2), (1, 13, 14, 12, 7)]
    assert [row.ids for row in rows if row.term == "distill"] == [(1, 3, 6, 2, 4, 8, 2), (1, 12, 7)]


@pytest.mark.parametrize("name", ["min", "project"])
def test_a_repair_gives_all_rows_of_an_attempt_one_weight(name):
    episodes = [made.episode(attempt(SUMMARISED, 1)), made.episode(0)]
    config = made.config("train.updates_per_step=2", f"algorithm={{ratio: sequence, repair: {name}}}")
    rows = [dataclasses.replace(row, old_logprobs=row.sampler_logprobs) for row in make_rows(episodes, config, 99)]
    samples = assign_credit(episodes, rows, config)
    now = [row.old_logprobs + shift for row, shift in zip(rows, (0.2, -0.1, 0.1), strict=True)]
    one, other, loser = (sample.advantages[0] for sample in repair(episodes, samples, now, config.algorithm))
    assert one == other == approx(-loser)
