"""Retrying from the mistake."""

import asyncio
import dataclasses

import pytest
import transformers

import erl
from erl.agents.agent import Actor
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.cli.play import what_follows
from erl.config.schema import SourceConfig
from erl.credit.terms import assign_credit, make_rows
from erl.envs.runtime.checks import WrongType, checked_step
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.experience.episode import Experience
from erl.experience.memory import Memory
from erl.experience.mistakes import replay_metrics
from erl.experience.prompts import Prompts
from erl.report.page.excerpts import excerpt_of
from erl.runs.episodes import episode_records
from erl.runs.history import read_metrics
from erl.types import Task
from tests import made
from tests.echo import Echo
from tests.experience.test_episode import Scripted

MISTAKE = "algorithm.retry_from=mistake"
FEEDBACK = "algorithm.reflection=feedback"


class Stairs(erl.Env):
    """Won by `a`, `b`, `c`. The first step earns a quarter."""

    def reset(self, task):
        self.task = task
        self.said = []
        return erl.Start("Climb.", "Stairs.", tools=[self.climb] if task.get("tools") else [])

    def climb(self, word: str):
        """Take a step."""
        return self.step(word)

    def step(self, text):
        self.said.append(text)
        count = self.task["count"]()
        turn = len(self.said)
        if turn < 3:
            return erl.Step(f"Step {count if self.task.get('drifts') else turn}.", 0.25 * (turn == 1))
        wrong = [number for number, word in enumerate(self.said, 1) if word != "abc"[number - 1]]
        blamed = wrong[0] if wrong and self.task.get("blames", True) else None
        return erl.Step("Top.", 0 if wrong else 0.75, True, feedback="Mind the order.", mistake=blamed)


class StairsSuite(Suite):
    def make(self):
        return Stairs()


@pytest.fixture(scope="module")
def chat():
    return Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def play(chat):
    def run(replies, *overrides, context=2000, **data):
        steps = []

        def count():
            steps.append(1)
            return len(steps)

        config = made.config(MISTAKE, *overrides)
        sampler = Scripted(chat.tokenizer, replies)
        pool = EnvPool({"stairs": StairsSuite("stairs", SourceConfig(max_turns=3), "env", 0)})
        actor = Actor.for_training(sampler, chat, context, config.rollout)
        experience = Experience(actor, EnvAgent(pool), Prompts(config.algorithm), config)
        episode = asyncio.run(experience.episode(Task("t", "stairs", data | {"count": count}), 1, 0, 0, Memory()))
        return episode, sampler, len(steps)

    return run


def test_by_hand_three_steps_four_sampled_tokens_and_four_targets(play):
    episode, sampler, steps = play("axcbc", FEEDBACK)
    assert (episode.first.sampled_tokens, steps - 3, episode.rounds[0].retry.sampled_tokens) == (6, 3, 4)
    assert (episode.rounds[0].retry.reward, episode.rounds[0].retry.success) == (1, True)
    config = made.config(MISTAKE, FEEDBACK)
    samples = assign_credit([episode], make_rows([episode], config, 2000), config)
    first, second, distilled = samples
    assert [each.advantages.tolist() for each in (second, distilled)] == [[0.75] * 4] * 2
    assert distilled.term == "distill"

    before_mistake = sampler.requests[1].prompt_ids
    assert distilled.ids[: distilled.positions[0]] == before_mistake
    assert second.ids[: second.positions[0]] == sampler.requests[3].prompt_ids
    assert second.ids[: first.positions[1] + 1] == first.ids[: first.positions[1] + 1]
    assert sampler.prompt(3).index("Step 1.") < sampler.prompt(3).index("Mind the order.")
    assert replay_metrics([episode], made.config(MISTAKE).algorithm) == {
        "replay/turns": 1,
        "replay/tokens": 2,
        "replay/unnamed": 0,
        "replay/abandoned": 0,
    }
    (record,) = episode_records([episode], samples, samples)
    turns = record["second"]["turns"]
    assert (record["mistake"], [turn.get("replayed") for turn in turns]) == (2, [True, None, None])
    assert turns[0]["observation"].endswith("Mind the order.")
    (round_,) = excerpt_of(record, {})["rounds"]
    assert [turn.get("replayed") for turn in round_["retry"]["turns"]] == [True, None, None]
    shown = what_follows(episode.first, Prompts(config.algorithm), config)["retry"]
    assert shown[-1]["content"] == turns[0]["observation"]


def test_tool_calls_are_replayed_and_the_lesson_follows_the_result(play):
    calls = [f'<tool_call>\n{{"name": "climb", "arguments": {{"word": "{word}"}}}}\n</tool_call>' for word in "abxc"]
    episode, sampler, steps = play(calls, FEEDBACK, tools=True)
    assert (steps, len(episode.rounds[0].retry.replayed), episode.rounds[0].retry.success) == (6, 2, True)
    assert episode.rounds[0].retry.metrics["tool_calls"] == 3
    assert episode.rounds[0].retry.calls[0].lessonless_ids == sampler.requests[2].prompt_ids
    assert sampler.prompt(3).index("Step 2.") < sampler.prompt(3).index("Mind the order.")


@pytest.mark.parametrize("line", ["Mistake: turn 2", "**Mistake:** 2.", "MISTAKE: Turn 2\n"])
def test_the_reflection_names_the_turn_where_the_environment_does_not(play, line):
    episode, sampler, _ = play([*"axc", f"Say b.\n{line}", *"bc"], blames=False)
    assert all(part in sampler.prompt(3) for part in ("[turn 2] x", "Mistake: turn N"))
    assert (episode.rounds[0].lesson, len(episode.rounds[0].retry.replayed), episode.rounds[0].retry.success) == (
        "Say b.",
        1,
        True,
    )


def test_the_environments_word_comes_first(play):
    episode, sampler, _ = play([*"axc", "Say b.\nMistake: turn 3", *"bc"])
    assert (episode.rounds[0].mistake, "turn N" in sampler.prompt(3)) == (2, False)


@pytest.mark.parametrize(
    ("reflection", "data", "counted"),
    [
        ("Say b.", {"blames": False}, "unnamed"),
        ("Say b.\nMistake: turn 4", {"blames": False}, "unnamed"),
        ("Say b.\nMistake: turn 0", {"blames": False}, "unnamed"),
        ("Say b.", {"drifts": True}, "abandoned"),
    ],
)
def test_otherwise_the_retry_begins_afresh_and_is_counted(play, reflection, data, counted):
    episode, _, _ = play([*"axc", reflection, *"abc"], **data)
    assert (episode.rounds[0].retry.replayed, episode.rounds[0].retry.success) == ((), True)
    assert episode.rounds[0].retry.system.endswith("Say b.")
    assert [key for key, value in replay_metrics([episode], made.config(MISTAKE).algorithm).items() if value] == [
        f"replay/{counted}"
    ]


def test_a_chain_moves_on_with_all_lessons_at_the_latest_mistake(play):
    episode, sampler, _ = play([*"axc", "One.", *"bx", "Two.", "c"], "algorithm.retries=2")
    assert [len(round_.retry.replayed) for round_ in episode.rounds] == [1, 2]
    assert all(part in sampler.prompt(6) for part in ("You: a", "One.", "You: x"))
    assert (sampler.prompt(7).count("One."), episode.rounds[1].reward) == (1, 1)
    assert sampler.prompt(7).index("Step 2.") < sampler.prompt(7).index("One.\nTwo.")


def test_a_plain_retry_resumes_with_nothing_added(play):
    _, sampler, _ = play("axcbc", "algorithm.reflection=none")
    assert sampler.requests[3].prompt_ids == sampler.requests[1].prompt_ids


class BlamesTheSecondTurn(Echo):
    def step(self, text):
        return dataclasses.replace(super().step(text), mistake=2)


def test_in_a_run_a_resumed_retry_is_trained_as_it_was_sampled(settings_for):
    settings = [MISTAKE, f"env.name={__name__}:BlamesTheSecondTurn", "env.options.dense=true", "train.steps=1"]
    (metrics,) = read_metrics(erl.train(erl.load_config(None, settings_for(*settings, "algorithm.estimator=gigpo"))))
    assert (metrics["replay/turns"], metrics["replay/abandoned"]) == (1, 0)
    assert metrics["loss/second"] != 0
    assert metrics["sampler/mismatch"] < 1e-4


@pytest.mark.parametrize("mistake", [0, -1, True, 1.5, "2"])
def test_a_mistake_must_be_a_turns_number(mistake):
    with pytest.raises(WrongType, match="counted from 1"):
        checked_step(erl.Step(mistake=mistake))


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("algorithm.lesson=replace", "after the replayed turns"),
        ("algorithm.weights.on_policy=1", "Turn one of them off"),
        ("env.name=agent", "no sequence of turns"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(setting, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(MISTAKE, setting)
