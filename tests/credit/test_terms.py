import dataclasses

import numpy as np
import pytest
from pytest import approx

from erl.config.schema import AlgorithmConfig
from erl.credit.rows import first_attempt_tokens
from erl.credit.terms import assign_credit, has_gradient, make_rows, no_signal
from erl.types import End
from tests import made
from tests.made import attempt, episode, reflection


def credit(episodes, *overrides, scores=None, context=100):
    config = made.config("algorithm.divide_by_std=false", "algorithm.kl=0", *overrides)
    rows = [dataclasses.replace(row, **scores(row)) if scores else row for row in make_rows(episodes, config, context)]
    return assign_credit(episodes, rows, config)


def advantages(samples, term):
    return [float(sample.advantages[0]) for sample in samples if sample.term == term]


def test_each_term_has_its_own_group_and_weight():
    episodes = [episode(1), episode(0, 1), episode(0, 0.5), episode(0, 0)]
    samples = credit(episodes, "algorithm={distill_when: rewarded, weights: {reflection: 2, second: 3, distill: 4}}")
    assert advantages(samples, "first") == [0.75, -0.25, -0.25, -0.25]
    assert advantages(samples, "reflection") == [1, 0, -1]
    assert advantages(samples, "second") == [1.5, 0, -1.5]
    assert advantages(samples, "distill") == [4, 2, 0]
    assert first_attempt_tokens(episodes) == 4


def test_a_length_penalty_is_taken_off_attempts_and_not_off_reflections_or_distillation():
    short, long = [(6,)], [(6, 6, 6, 6)]
    episodes = [
        episode(attempt(1, replies=short)),
        episode(attempt(1, replies=long)),
        episode(attempt(0, replies=short), attempt(1, replies=long)),
        episode(attempt(0, 0, replies=short * 2), attempt(1, replies=short)),
    ]
    penalty = ["algorithm.length_penalty=2", "rollout.max_turn_tokens=4"]  # more than a right answer earns
    samples = credit(episodes, *penalty)
    assert advantages(samples, "first") == [1, -0.5, 0, -0.5]  # 0.5, -1, -0.5 and -1, less their mean
    assert advantages(samples, "second") == [-0.75, 0.75]
    assert advantages(samples, "reflection") == [0, 0]
    assert advantages(samples, "distill") == [1, 1]
    samples = credit(episodes, *penalty, "algorithm.retry_baseline=first")
    assert advantages(samples, "second") == [-0.5, 1]
    assert advantages(samples, "distill") == [0.5, 0.5]


@pytest.mark.parametrize("loss", ["cispo", "dppo"])
def test_a_built_in_loss_skips_rows_with_no_advantage(loss):
    assert not any(has_gradient(row, AlgorithmConfig(loss=loss)) for row in credit([episode(1), episode(1)]))


def test_the_distilled_row_is_the_first_prompt_and_the_retrys_own_ids():
    second = attempt(0, 1, replies=[(5, 6, 2), (7, 2)], prompt=(1, 9, 9, 3), lessonless=(1, 3))
    (row,) = [each for each in credit([episode(0, second)], "algorithm.kl=0.1") if each.term == "distill"]
    assert row.ids == (1, 3, 5, 6, 2, 4, 4, 7, 2)
    assert row.positions.tolist() == [2, 3, 4, 7, 8]
    assert (row.temperature, row.clipped, row.kl, row.sampler_logprobs) == (0.7, False, 0, None)


def test_an_end_of_turn_that_is_also_the_padding_id_is_trained():
    reply = attempt(1, replies=[(5, 6, 2)])
    samples = credit([episode(attempt(0, replies=[(5, 6, 2)]), reply)], "algorithm.weights.reflection=0")
    assert [[sample.ids[p] for p in sample.positions] for sample in samples] == [[5, 6, 2]] * 3


def test_a_lone_retry_has_no_advantage_but_is_distilled():
    episodes = [episode(0, 1)]
    samples = credit(episodes)
    assert [sample.term for sample in samples if has_gradient(sample, AlgorithmConfig())] == ["distill"]
    assert no_signal(episodes, samples) == {
        "no_signal/first": 1,
        "no_signal/reflection": 1,
        "no_signal/second": 1,
        "no_signal/distill": 0,
    }


def test_a_row_with_no_advantage_is_kept_for_its_kl_penalty():
    assert all(has_gradient(row, AlgorithmConfig()) for row in credit([episode(0), episode(0)], "algorithm.kl=0.1"))


def test_a_malformed_reflection_earns_nothing():
    samples = credit([episode(0, 1), episode(0, thought=reflection(None))])
    assert advantages(samples, "reflection") == [0.5, -0.5]
    assert len(advantages(samples, "second")) == 1


def test_a_fault_is_no_loss():
    broken = attempt(end=End.ERROR)
    assert advantages(credit([episode(1), episode(0), episode(broken)]), "first") == [0.5, -0.5]
    samples = credit([episode(0, 1), episode(0, 0), episode(0, broken)])
    assert advantages(samples, "reflection") == [0.5, -0.5]
    assert len(advantages(samples, "first")) == 3


def test_one_task_id_in_two_sources_is_two_groups():
    assert advantages(credit([episode(1, source="x"), episode(0, source="y")]), "first") == [0, 0]


@pytest.mark.parametrize("term", ["first", "reflection", "second", "distill"])
def test_a_weight_of_zero_turns_a_term_off_with_its_kl(term):
    samples = credit([episode(0, 1), episode(0, 0)], f"algorithm.weights.{term}=0", "algorithm.kl=0.1")
    assert {sample.term for sample in samples} == {"first", "reflection", "second", "distill"} - {term}


def test_the_first_attempt_baseline_keeps_a_signal_for_a_lone_retry():
    episodes = [episode(1), episode(1), episode(1), episode(0, 1), episode(1, task="B"), episode(0, 0.25, task="B")]
    samples = credit(episodes, "algorithm={retry_baseline: first, divide_by_std: true, distill_when: rewarded}")
    assert advantages(samples, "reflection") == advantages(samples, "second") == [0.25, -0.25]
    assert advantages(samples, "distill") == [0.25, 0]


@pytest.mark.parametrize(
    ("estimator", "in_loss"), [("grpo", 0.1), ("rloo", 0.1), ("gigpo", 0.1), ("ppo", 0), ("reinforce_pp", 0)]
)
def test_kl_is_applied_once(estimator, in_loss):
    def run(gap):
        def scores(row):
            zeros = np.zeros(len(row.positions))
            return {"old_logprobs": zeros, "reference_logprobs": zeros - gap * row.episode, "values": zeros}

        episodes = [episode(0, 1), episode(0, 0), episode(0.5, 0)]
        return credit(episodes, f"algorithm.estimator={estimator}", "algorithm.kl=0.1", scores=scores)

    assert {sample.term: sample.kl for sample in run(0)} == {
        "first": in_loss,
        "second": in_loss,
        "reflection": 0.1,
        "distill": 0,
    }
    assert (advantages(run(0), "first") == advantages(run(2), "first")) == bool(in_loss)
    assert advantages(run(0), "reflection") == advantages(run(2), "reflection")
    assert {sample.term for sample in run(0) if sample.returns is not None} == (
        {"first", "second"} if estimator == "ppo" else set()
    )


def test_on_policy_distillation_weights_the_failed_attempt_by_the_clipped_gap_to_its_teacher():
    def scores(row):
        return {
            "old_logprobs": np.array([-1.5, -9.0] if row.term == "on_policy" else [-2.0, -1.0])[: len(row.positions)]
        }

    failed = attempt(0, replies=[(5, 6)])
    episodes, switch = [episode(failed, 1), episode(failed, 0)], "algorithm.weights.on_policy=2"
    (teacher,) = [row for row in make_rows(episodes, made.config(switch), 100) if row.term == "on_policy"]
    (row,) = [each for each in credit(episodes, switch, scores=scores) if each.term == "on_policy"]
    assert (teacher.ids, row.ids, row.clipped) == ((1, 7, 3, 5, 6), (1, 3, 5, 6), False)
    assert row.advantages == approx([1.0, -2.0])
    (cut,) = [each for each in credit(episodes, switch, scores=scores, context=4) if each.term == "on_policy"]
    assert cut.advantages == approx([1.0])


def test_on_policy_distillation_weighs_lagged_tokens_as_rl_does():
    def scores(row):
        old = np.log([0.1, 0.9, 0.5])[: len(row.positions)]
        if row.term == "on_policy":
            return {"old_logprobs": old + 1}
        return {"old_logprobs": old, "sampler_logprobs": np.log([0.2, 0.1, 0.5])}

    episodes = [episode(attempt(0, replies=[(6, 7, 8)]), 1)]
    settings = ["rollout.max_staleness=1", "algorithm.weights.on_policy=3"]
    (row,) = [each for each in credit(episodes, *settings, scores=scores, context=5) if each.term == "on_policy"]
    assert row.advantages == approx([1.5, 6.0])


@pytest.mark.parametrize(
    ("guard", "seen", "distilled"),
    [
        ("true", ["nothing", "Right: Paris"], False),
        ("true", ["It is in Paris.", "x"], True),
        ("false", ["nothing", "x"], True),
    ],
)
def test_a_leaked_answer_is_distilled_only_if_the_retry_found_it(guard, seen, distilled):
    leaky = episode(0, attempt(0, 1, seen=seen, gold=("Paris",)), thought=reflection("say Paris", leaked=True))
    assert bool(advantages(credit([leaky], f"algorithm.leak_guard={guard}"), "distill")) == distilled


def test_a_retry_that_began_otherwise_is_not_distilled():
    assert not advantages(credit([episode(0, dataclasses.replace(attempt(1), observation="another"))]), "distill")


def test_only_a_successful_retry_is_distilled_on_request():
    episodes = [episode(0, 1), episode(0, 0.2)]
    assert advantages(credit(episodes), "distill") == [1, 0.2]
    assert advantages(credit(episodes, "algorithm.distill_when=succeeded"), "distill") == [1]


@pytest.mark.parametrize(
    ("firsts", "retry", "distilled"),
    [
        ([0.9], 0.1, False),
        ([0.1, 0.6], 0.5, False),  # better than its own first attempt only
        ([0.1, 0.5], 0.5, False),
        ([0.3], 0.1 + 0.2, False),
        ([0.1, 0.4], 0.5, True),
        ([0, 2], 1, True),  # it succeeded
    ],
)
def test_a_retry_is_distilled_if_it_succeeded_or_beat_every_first_attempt_at_its_task(firsts, retry, distilled):
    others = [episode(0.95, task="B"), episode(attempt(0.95, end=End.ERROR))]
    episodes = [episode(firsts[0], retry), *map(episode, firsts[1:]), *others]
    assert advantages(credit(episodes), "distill") == [retry] * distilled
    assert advantages(credit(episodes, "algorithm.distill_when=rewarded"), "distill") == [retry]


def test_a_better_retry_that_failed_a_required_reward_is_not_distilled():
    several = "{name: table, options: {rewards: {right: {function: exact}}}}"
    mix = f"env.mix={{several: {several}, one: {{name: table, options: {{reward: f1}}}}}}"
    episodes = [episode(0, 0.2, source="several"), episode(0, 1, source="several"), episode(0, 0.3, source="one")]
    assert advantages(credit(episodes, mix), "distill") == [1, 0.3]


def test_demonstrations_are_cross_entropy_at_temperature_one():
    (row,) = credit([episode(attempt(0, 0))], "algorithm.name=sft", "algorithm.kl=0.1")
    assert (row.temperature, row.advantages.tolist(), row.clipped, row.kl) == (1, [1, 1], False, 0)
