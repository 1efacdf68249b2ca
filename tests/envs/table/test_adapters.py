"""Reward functions that were written for TRL and for verl."""

import asyncio
import contextlib

import pytest

import erl
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.types import Reply
from tests import needs
from tests.envs.playing import load, play

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Half of one? "}]
VERL_ROW = {
    "prompt": CHAT,
    "data_source": "halves",
    "reward_model": {"style": "rule", "ground_truth": "1/2"},
    "extra_info": {"index": 7},
}


def table(rows, **options):
    return load(name="table", train=rows, options=options)


def answered(source, replies, serial=False):
    """The step or the error of each of these attempts, which are open together. A reply is (Reply, ids) or None."""

    async def attempt(pool, number, reply):
        async with pool.open(source.train[number % len(source.train)]) as env:
            await env.reset()
            await asyncio.sleep(0.01 * (len(replies) - number))  # the last is ready first
            return reply and (await env.answer(*reply)).steps[0]

    async def together(pool):
        return await asyncio.gather(*(attempt(pool, *each) for each in enumerate(replies)), return_exceptions=True)

    with contextlib.closing(EnvPool({source.suite.name: source.suite}, serial=serial)) as pool:
        return asyncio.run(together(pool))


def texts(*replies):
    return [(Reply(text), ()) for text in replies]


@pytest.mark.parametrize("serial", [False, True])
def test_a_trl_function_gets_one_batch_with_the_rows_as_they_were_given(serial):
    calls = []

    async def reward(prompts, completions, completion_ids, answers, level, log_metric, **others):
        calls.append((prompts, completions, completion_ids, answers, level))
        log_metric("size", len(prompts))
        return [0.25, 1]

    rows = [{"prompt": CHAT, "answers": 0.5}, {"question": "Two? ", "answers": [2], "level": 3}]
    source = table([rows[0] | {"level": None}, rows[1]], reward=reward, adapter="trl")
    thoughtful = Reply("half", reasoning="Hm.", decoded="<think>Hm.</think>half")
    first, second, given_up = answered(source, [(thoughtful, (5, 6)), (Reply("2"), (7,)), None], serial)
    completions = [[{"role": "assistant", "content": "<think>Hm.</think>half"}], "2"]
    assert calls == [([CHAT, "Two? "], completions, [[5, 6], [7]], [0.5, [2]], [None, 3])]
    assert (first.reward, second.reward, given_up) == (0.25, 1, None)
    assert first.metrics == {"size": 2}


@needs.package("trl")
def test_trls_own_rewards_give_what_they_give_when_called_directly():
    from trl import rewards

    overlong = rewards.get_soft_overlong_punishment(max_completion_len=4, soft_punish_cache=2)
    named = {"format": {"function": rewards.think_format_reward}, "length": {"function": overlong, "required": False}}
    source = table([{"prompt": CHAT}], rewards=named, adapter="trl")
    said = ["<think>So.</think>1/2", "1/2"]
    ids = [(1, 2, 3), (1,)]
    steps = answered(source, [(Reply("1/2", decoded=text), each) for text, each in zip(said, ids, strict=True)])
    formats = rewards.think_format_reward([[{"content": text}] for text in said])
    assert [step.metrics["format"] for step in steps] == formats == [1, 0]
    assert [step.metrics["length"] for step in steps] == overlong(ids) == [-0.5, 0]
    assert [step.success for step in steps] == [True, False]


def test_none_leaves_a_reward_out_and_is_never_a_success_or_a_zero():
    def applies_to(letter):
        return lambda completions, **others: [1.0 if letter in text else None for text in completions]

    named = {"a": {"function": applies_to("a")}, "b": {"function": applies_to("b"), "weight": 2, "required": False}}
    both, bonus, neither = answered(table([{"prompt": "Go."}], rewards=named, adapter="trl"), texts("ab", "b", "c"))
    assert [(step.reward, step.success) for step in (both, bonus)] == [(3, True), (2, False)]
    assert isinstance(neither, EnvFault)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda completions, **others: [1 / 0], EnvFault, "ZeroDivisionError"),
        (lambda completions, **others: [1.0], erl.InputError, "a reward for each of 2 completions"),
        (lambda trainer_state, **others: trainer_state.global_step, erl.InputError, "trainer_state.global_step"),
    ],
)
def test_a_batch_that_fails_fails_for_all_its_attempts(function, kind, message):
    for error in answered(table([{"prompt": "Go."}], reward=function, adapter="trl"), texts("a", "b")):
        assert isinstance(error, kind)
        assert message in str(error)


def test_a_batch_is_scored_in_a_worker_process_too():
    options = {"reward": lambda completions, **others: [len(completions)] * len(completions), "adapter": "trl"}
    source = load(name="table", train=[{"prompt": "Go."}], options=options, run_in="process", workers=2)
    assert [step.reward for step in answered(source, texts("a", "b", "c"))] == [3, 3, 3]


def test_a_verl_function_gets_its_four_arguments_and_its_figures_are_logged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("halves", {"index": 7})
        right = solution_str == f"<think>So.</think>{ground_truth}"
        return {"score": 1.0 if right else -1.0, "acc": right, "pred": solution_str}

    source = table([VERL_ROW], reward=compute_score, adapter="verl")
    right, wrong = answered(source, [(Reply("1/2", decoded="<think>So.</think>1/2"), ()), *texts("2")])
    assert [(step.reward, step.metrics) for step in (right, wrong)] == [(1, {"acc": 1}), (-1, {"acc": 0})]


def test_each_of_several_rewards_may_have_an_adapter_of_its_own_and_a_lone_reply_is_a_batch():
    named = {
        "ours": {"function": "exact"},
        "trl": {"function": lambda completions, **others: [0.5 * len(completions)], "adapter": "trl"},
        "verl": {"function": lambda solution_str, ground_truth, **others: solution_str == ground_truth},
    }
    _, step = play(table([VERL_ROW], rewards=named, adapter="verl"), "1/2")
    assert step.metrics == {"ours": 1, "trl": 0.5, "verl": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda prompts, completions, **others: []}, "Set env.options.adapter=trl"),
        (
            {"rewards": {"a": {"function": lambda solution_str, ground_truth: 0}}},
            "Set env.options.rewards.a.adapter=verl",
        ),
        ({"reward": lambda completions, solution, **others: [], "adapter": "trl"}, "missing .*'solution'"),
        ({"reward": lambda **arguments: 0, "adapter": "verl"}, r"env.train\[0\]: no value for ground_truth"),
        ({"adapter": "trl"}, "adapter is for a function of your own"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_with_the_tasks(options, message):
    with pytest.raises(erl.InputError, match=message):
        table([{"prompt": "Go."}], **options)
