"""Feedback alone, chains of retries and the bank, with a sampler that says what it is told to."""

import dataclasses
import math

import pytest
import torch
import transformers
from pytest import approx

import erl
from erl.agents.agent import Actor
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.collection.collector import Collector
from erl.collection.feed import Feed
from erl.collection.groups import TaskGroups
from erl.collection.schedule import Schedule
from erl.config.schema import AlgorithmConfig, SourceConfig
from erl.credit.rows import first_attempt_tokens
from erl.credit.terms import TERMS, assign_credit, has_gradient, make_rows
from erl.envs.runtime.pool import EnvPool
from erl.evaluation.probe import probe
from erl.experience.episode import Experience
from erl.experience.memory import Bank, BankEntry, open_memory
from erl.experience.prompts import Prompts
from erl.learning.batch import make_batch
from erl.learning.losses import policy_loss
from erl.learning.packing import Packing, assign_passes
from erl.runs.history import read_episodes, read_memory, read_metrics
from erl.training.step.trainer import Trainer
from erl.types import Remembered, Round, Task
from tests import made, naive, tiny
from tests.experience.test_episode import TASK, LockSuite, Scripted

WIN = "open sesame"
PER_TASK = ["algorithm={retries: 3, retry_per: task}", "rollout.group_size=2"]


@pytest.fixture(scope="module")
def chat():
    return Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


def experience_of(chat, replies, config):
    sampler = Scripted(chat.tokenizer, replies)
    pool = EnvPool({"lock": LockSuite("lock", SourceConfig(max_turns=1), "env", 0)})
    actor = Actor.for_training(sampler, chat, 2000, config.rollout)
    return Experience(actor, EnvAgent(pool), Prompts(config.algorithm), config), sampler


@pytest.fixture
def step(chat):
    """One task's episodes. One attempt runs at a time, so the replies are given in order."""

    def run(replies, *overrides, memory=None, task=TASK):
        config = made.config("rollout.group_size=1", *overrides)
        experience, sampler = experience_of(chat, replies, config)
        with Collector(made.ALONE, concurrency=1) as collector:
            feed = Feed(Schedule({"lock": [task]}, {}, 1, 0), TaskGroups(experience), collector, config)
            return feed.episodes(1, memory or open_memory(config.algorithm)), sampler

    return run


def test_under_feedback_the_retry_reads_that_and_not_its_own_failure(step):
    (episode,), sampler = step(["knock", WIN], "algorithm.reflection=feedback")
    assert (episode.rounds[0].lesson, episode.rounds[0].reflection, len(sampler.requests)) == (
        "Try other words.",
        None,
        2,
    )
    assert "Try other words." in sampler.prompt(1)
    assert "knock" not in sampler.prompt(1)


def test_with_no_feedback_the_last_observation_stands_for_it():
    assert Prompts(AlgorithmConfig()).feedback(made.attempt(0, 0, seen=["warm", "cold"]), 100) == "cold"


def test_a_chain_for_a_task_by_hand(step):
    """Two failures of three tokens, and retries that would score 0, 1, 1."""
    replies = [[105, 106], [107, 108], "Lesson one.", [109, 110], "Lesson two.", WIN, "Lesson three.", WIN]
    episodes, sampler = step(replies, *PER_TASK, task=Task("t", "lock", {"code": WIN}))
    assert [len(episode.rounds) for episode in episodes] == [2, 0]
    assert [round_.lesson for round_ in episodes[0].rounds] == ["Lesson one.", "Lesson two."]
    assert "Attempt 2, which failed" in sampler.prompt(2)
    assert "Lesson one.\nLesson two." in sampler.prompt(5)
    assert len({request.seed for request in sampler.requests}) == len(sampler.requests) == 6

    winner = made.attempt(1, replies=[(5, 6, 2)], prompt=(1, 7, 3), lessonless=(1, 3))
    rounds = (episodes[0].rounds[0], dataclasses.replace(episodes[0].rounds[1], retry=winner))
    first = dataclasses.replace(episodes[0].first, observation=winner.observation)
    episodes[0] = dataclasses.replace(episodes[0], first=first, rounds=rounds)
    config = made.config(*PER_TASK, "algorithm={kl: 0, weights: {reflection: 0, second: 0}}")
    samples = assign_credit(episodes, make_rows(episodes, config, 2000), config)
    (row,) = [sample for sample in samples if has_gradient(sample, config.algorithm)]
    batch = make_batch(
        assign_passes([row], Packing.SHARED, 99, 1).passes[0], [row], Packing.SHARED, torch.device("cpu")
    )
    halves = torch.full([3], math.log(0.5))
    loss = policy_loss(batch, config.algorithm, halves, halves).total / first_attempt_tokens(episodes)
    assert (row.term, row.ids, loss.item()) == ("distill", (1, 3, 5, 6, 2), approx(0.3466, abs=1e-4))


def test_links_are_judged_against_first_attempts_and_only_the_best_is_distilled():
    def link(reward):
        return made.episode(0, reward).rounds[0]

    episodes = [dataclasses.replace(made.episode(0), rounds=(link(0), link(0.75), link(0.5))), made.episode(0.5)]
    config = made.config("algorithm.retries=3")
    samples = assign_credit(episodes, make_rows(episodes, config, 99), config)
    found = {term: [(each.round, each.advantages[0]) for each in samples if each.term == term] for term in TERMS}
    assert found["second"] == found["reflection"] == [(0, -0.25), (1, 0.5), (2, 0.25)]
    assert found["distill"] == [(1, 0.5)]


@pytest.mark.parametrize(("firsts", "retried"), [([WIN, "a"], False), (["a", WIN, "b"], True), ([WIN] * 3, False)])
def test_a_task_is_retried_if_under_half_succeeded_with_a_success_for_contrast(step, firsts, retried):
    episodes, sampler = step([*firsts, "Lesson.", WIN], *PER_TASK, f"rollout.group_size={len(firsts)}")
    assert [episode.member for episode in episodes] == list(range(len(firsts)))
    assert sum(len(episode.rounds) for episode in episodes) == retried
    assert (f"An attempt that succeeded\nYou: {WIN}" in sampler.prompt(-2)) == retried


def test_a_fault_ends_the_chain_and_a_malformed_reflection_does_not(step):
    calls = []

    def fail_second():
        calls.append(1)
        assert len(calls) < 2

    task = Task("t", "lock", {"code": WIN, "on_step": fail_second})
    (episode,), _ = step(["knock", " ", "Lesson.", "x"], "algorithm.retries=5", task=task)
    assert [round_.reward for round_ in episode.rounds] == [0, None]


def test_a_leak_early_in_a_chain_keeps_its_later_success_from_being_distilled(step):
    settings = ["algorithm={retries: 2, leak_guard: true}"]
    episodes, _ = step(["knock", f"Say {WIN}.", "no", "Say it.", WIN], *settings)
    assert episodes[0].rounds[1].succeeded
    assert not [row for row in make_rows(episodes, made.config(*settings), 2000) if row.term == "distill"]


def test_the_banks_scores_by_hand():
    entries = [BankEntry(1, 0.75), BankEntry(3, 0.75), BankEntry(0, 0)]
    assert [entry.score(4) for entry in entries] == approx([0.8235, 0.5047, 0.6343], abs=1e-4)


def test_the_bank_admits_what_worked_and_the_next_first_retry_reads_it_without_reflecting(step):
    settings = "algorithm={memory: bank, retries: 2}"
    memory = open_memory(made.config(settings).algorithm)
    failed, _ = step(["knock", "Useless.", "x", "Worse.", "y"], settings, memory=memory)
    assert memory.update(failed) == []
    won, _ = step(["knock", "Be polite.", WIN], settings, memory=memory)
    assert memory.update(won) == [Remembered("lock", "Be polite.")]

    memory = open_memory(made.config(settings).algorithm, memory.state())
    (episode,), sampler = step(["knock", WIN], settings, memory=memory)
    assert (episode.rounds[0].reflection, episode.rounds[0].recalled) == (None, ("Be polite.",))
    assert ["Be polite." in sampler.prompt(index) for index in range(2)] == [False, True]
    assert memory.update([episode]) == []
    assert memory.state()["lessons"] == [{"source": "lock", "lesson": "Be polite.", "uses": 1, "gain": 1.0}]


def test_a_full_bank_drops_its_lowest_and_gives_the_best_three(monkeypatch):
    monkeypatch.setattr("erl.experience.memory.BANK_CAPACITY", 4)
    stored = {"poor": (9, 0), "good": (1, 0.75), "fair": (3, 0.75), "untried": (0, 0)}
    lessons = [{"source": "env", "lesson": name, "uses": uses, "gain": gain} for name, (uses, gain) in stored.items()]
    memory = Bank(AlgorithmConfig(), {"lessons": lessons})
    won = dataclasses.replace(made.episode(0), rounds=(Round("new", None, made.attempt(1)),))
    memory.update([won])
    assert [each["lesson"] for each in memory.state()["lessons"]] == ["good", "fair", "untried", "new"]
    assert memory.for_retry(won.task) == ["good", "untried", "new"]


def test_a_run_with_a_chain_and_a_bank_resumes_bit_for_bit(settings_for, tmp_path):
    def train(steps, run):
        settings = [*PER_TASK, "algorithm.memory=bank", f"env.train={tiny.task_file(tmp_path, 1)}"]
        settings += ["sampler.deterministic=true", f"train={{steps: {steps}, tasks_per_step: 24}}"]
        return erl.train(erl.load_config(None, settings_for(*settings, run=run)))

    train(1, "resumed")
    run = train(3, "resumed")
    assert tiny.outcome(run) == tiny.outcome(train(3, "unbroken"))
    assert read_memory(run)
    assert all(step["episodes/rounds"] > 1 and step["sampler/mismatch"] < 1e-4 for step in read_metrics(run))
    assert any(episode.get("recalled") and episode.get("later_rounds") for episode in read_episodes(run, 3))


def test_a_frozen_reflector_stays_the_starting_model_and_is_not_trained(settings_for, model, monkeypatch):
    results, take_step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: results.append(take_step(*given)) or results[-1])
    settings = ["algorithm.reflector=frozen", "env.options.dense=true", "train={learning_rate: 0.01, guard: false}"]
    erl.train(erl.load_config(None, settings_for(*settings)))
    reflection = next(each for episode in results[1].episodes for each in episode.reflections)
    ids = reflection.prompt_ids + reflection.completion.ids
    expected = naive.logprobs(naive.load(model), ids, range(len(reflection.prompt_ids), len(ids)), 0.7)
    assert reflection.completion.logprobs == approx(expected.tolist(), abs=1e-4)
    assert results[1].metrics["kl"] > 1e-3
    assert "reflection" not in {sample.term for sample in results[1].samples}


def test_the_probes_placebo_is_another_tasks_lesson(chat):
    tasks = [Task(name, "lock", {"code": WIN}) for name in "AB"]
    replies = ["x", "x", "x", "Lesson A.", WIN, "x", "x", "x", "x", "Lesson B.", WIN, "x"]
    experience, sampler = experience_of(chat, replies, made.config())
    failed = dataclasses.replace(made.attempt(0), feedback="Wrong words.")
    with Collector(made.ALONE, concurrency=1) as collector:
        metrics = probe(experience, collector, [(task, [failed]) for task in tasks]).metrics
    assert [metrics[f"probe/{arm}"] for arm in ("reflection", "feedback", "placebo", "plain")] == [1, 0, 0, 0]
    assert "Wrong words." in sampler.prompt(0)
    assert "Lesson B." in sampler.prompt(12)
    assert "Lesson A." in sampler.prompt(13)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("memory: bank", "retries of 2 or more"),
        ("memory: bank, retries: 2, reflection: none", "would stay empty"),
        ("memory: bank, retries: 2, lesson: replace", "several lessons"),
        ("reflector: frozen, reflection: feedback", "nothing to write"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(settings, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(f"algorithm={{{settings}}}")
