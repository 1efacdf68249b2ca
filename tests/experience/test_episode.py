"""The ERL loop, with a sampler that says what it is told to and a real tokenizer."""

import asyncio
import contextlib
import subprocess
import sys
import threading

import pytest
import transformers

import erl
from erl.agents.agent import Actor
from erl.agents.env_agent import EnvAgent
from erl.chat.chat import Chat
from erl.collection.collector import Collector
from erl.config.schema import SourceConfig
from erl.credit.terms import make_rows
from erl.envs.runtime.pool import EnvPool
from erl.envs.suite import Suite
from erl.errors import InputError
from erl.experience.episode import Experience
from erl.experience.memory import LatestLesson, Memory
from erl.experience.prompts import Prompts
from erl.system.seeds import stable_seed
from erl.types import Completion, End, Stop, Task
from tests import made

TASK = Task("secret-file-name", "lock", {"code": "open sesame"})


class Lock(erl.Env):
    answer = "Still shut."

    def reset(self, task):
        self.task = task
        return erl.Start("Open the lock.", "A door.", gold=(task["code"],))

    def step(self, text):
        self.task.get("on_step", lambda: None)()
        won = text == self.task["code"]
        return erl.Step(self.answer, self.task.get("reward", float(won)), won, feedback="Try other words.")


class LockSuite(Suite):
    def make(self):
        return Lock()


class Scripted:
    """Gives its replies in turn, and the last one for ever."""

    def __init__(self, tokenizer, replies):
        self.tokenizer, self.replies, self.requests = tokenizer, list(replies), []

    def session(self):
        return contextlib.nullcontext()

    async def sample(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        ids = (*(self.tokenizer.encode(reply) if isinstance(reply, str) else reply), 2)[: request.max_tokens]
        return Completion(ids, (-1.0,) * len(ids), Stop.EOS if ids[-1] == 2 else Stop.LENGTH, 0)

    def prompt(self, index):
        return self.tokenizer.decode(self.requests[index].prompt_ids)


@pytest.fixture(scope="module")
def chat():
    return Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def play(chat):
    def run(replies, *overrides, turns=1, context=2000, memory="", task=TASK):
        config, sampler = made.config(*overrides), Scripted(chat.tokenizer, replies)
        pool = EnvPool({"lock": LockSuite("lock", SourceConfig(max_turns=turns), "env", 0)})
        experience = Experience(
            Actor.for_training(sampler, chat, context, config.rollout),
            EnvAgent(pool),
            Prompts(config.algorithm),
            config,
        )
        return asyncio.run(experience.episode(task, 1, 0, 0, LatestLesson(config.algorithm, {"lock": memory}))), sampler

    return run


def test_a_success_is_not_reflected_on(play):
    episode, sampler = play(["open sesame"])
    assert (episode.first.success, episode.rounds, len(sampler.requests)) == (True, (), 1)


def test_plain_rl_never_retries(play):
    assert len(play(["knock"], "algorithm.name=rl")[1].requests) == 1


def test_the_reflector_sees_the_transcript_feedback_and_memory_and_the_retry_sees_the_lesson(play):
    episode, sampler = play(
        ["knock", "Speak, friend.", "open sesame"], "rollout.reflection_temperature=0.3", memory="An old lesson."
    )
    first, reflector, retry = map(sampler.prompt, range(3))
    assert all(
        part in reflector
        for part in ("Open the lock.", "A door.", "knock", "Still shut.", "Try other words.", "An old lesson.")
    )
    assert not any(secret in reflector for secret in ("sesame", "secret-file-name"))
    assert "An old lesson." not in first + retry
    assert "knock" not in retry
    assert episode.rounds[0].retry.system.startswith("Open the lock.")
    assert episode.rounds[0].retry.system.endswith("Speak, friend.")
    assert (episode.rounds[0].reward, episode.rounds[0].reflection.leaked) == (1, False)
    rows = make_rows([episode], made.config("rollout.reflection_temperature=0.3"), 2000)
    assert (
        [row.temperature for row in rows]
        == [*(request.temperature for request in sampler.requests), 0.7]
        == [0.7, 0.3, 0.7, 0.7]
    )


@pytest.mark.parametrize("kind", ["model", "feedback", "transcript"])
def test_neither_a_reflector_nor_a_retry_reads_a_secret(play, monkeypatch, kind):
    key = "sk-test-5f2c9a41d07be83c"
    monkeypatch.setenv("LOCK_API_KEY", key)
    monkeypatch.setattr(Lock, "step", lambda *_: erl.Step(f"Not {key}.", done=True, feedback=f"It refused {key}."))
    episode, sampler = play(["knock", f"Use {key}."], f"algorithm.reflection={kind}")
    assert "(hidden)" in episode.rounds[0].lesson
    assert not any(key in sampler.prompt(index) for index in range(len(sampler.requests)))


def test_a_lesson_in_tags_can_replace_the_system_prompt(play):
    episode, _ = play(
        ["knock", "I put it in <prompt> tags. <prompt> Say the words. </prompt>", "x"], "algorithm.lesson=replace"
    )
    assert episode.rounds[0].retry.system == "Say the words."


@pytest.mark.parametrize(
    ("text", "mode"), [("No tags here.", "replace"), ("<prompt></prompt>", "replace"), (" \n", "append")]
)
def test_a_malformed_reflection_is_a_failed_retry(play, text, mode):
    episode, _ = play(["knock", text, "open sesame"], f"algorithm.lesson={mode}")
    assert (episode.rounds[0].reflection.lesson, episode.rounds[0].retry, episode.rounds[0].reward) == (None, None, 0)


def test_the_ablations_retry_with_the_transcript_or_with_nothing(play):
    episode, sampler = play(["knock"], "algorithm.reflection=transcript")
    assert not episode.reflections
    assert "knock" in sampler.prompt(1)
    _, sampler = play(["knock"], "algorithm.reflection=none")
    assert sampler.prompt(0) == sampler.prompt(1)
    assert sampler.requests[0].seed != sampler.requests[1].seed


@pytest.mark.parametrize(("text", "leaked"), [("Say: Open, Sesame!", True), ("reopen sesames", False)])
def test_a_reflection_that_holds_the_answer_is_marked(play, text, leaked):
    assert play(["knock", text, "x"])[0].rounds[0].reflection.leaked == leaked


def test_a_word_split_in_an_unusual_way_is_trained_as_it_was_sampled(play, chat):
    letters = [chat.tokenizer.convert_tokens_to_ids(letter) for letter in "knock"]
    assert letters != chat.tokenizer.encode("knock")
    episode, sampler = play([letters], "algorithm.name=rl", turns=3)
    (row,) = make_rows([episode], made.config(), 2000)
    assert [row.ids[position] for position in row.positions] == [*letters, 2] * 3
    assert [row.ids[:start] for start in row.positions[::6]] == [request.prompt_ids for request in sampler.requests]
    assert (episode.first.end, row.term) == (End.TURNS, "first")


@pytest.mark.parametrize(("room", "turns"), [(4, 1), (0, 0)])
def test_running_out_of_context_is_a_truncation(play, chat, room, turns):
    context = len(chat.prompt("Open the lock.", "A door.")) + room
    episode, _ = play(["a long reply that cannot fit"], turns=5, context=context)
    assert (episode.first.end, len(episode.first.calls), episode.first.sampled_tokens) == (End.CONTEXT, turns, room)
    assert not episode.reflections


@pytest.mark.parametrize(
    ("reply", "task", "end"),
    [("open sesame", TASK, End.DONE), ("x", Task("t", "lock", {"code": "", "reward": 1}), End.CONTEXT)],
)
def test_a_reward_is_kept_when_a_huge_observation_follows(play, monkeypatch, reply, task, end):
    monkeypatch.setattr(Lock, "answer", "word " * 200_000)
    episode, _ = play([reply], turns=5, context=100, task=task)
    assert (episode.first.reward, episode.first.success, episode.first.end) == (1, True, end)


@pytest.mark.parametrize("mode", ["model", "transcript"])
def test_a_long_transcript_is_shortened_in_the_middle(play, mode):
    replies = [f"guess number {number} " + "and so on " * 3 for number in range(20)]
    episode, sampler = play(
        [*replies, "x"], "rollout.max_reflection_tokens=330", f"algorithm.reflection={mode}", turns=20, context=700
    )
    assert len(episode.first.calls) == 20
    shown = sampler.prompt(20)
    assert len(sampler.requests[20].prompt_ids) <= 370
    assert all(part in shown for part in ("Open the lock.", "A door.", "number 0 ", "[...]", "number 19 "))
    assert "number 10 " not in shown


def test_a_reward_that_is_no_number_is_a_fault(play):
    episode, sampler = play(["x"], task=Task("t", "lock", {"code": "", "reward": float("nan")}))
    assert (episode.first.end, len(sampler.requests)) == (End.ERROR, 1)


def test_a_users_prompt_file_replaces_the_default_and_model_text_stays_text(play, tmp_path):
    (tmp_path / "mine.txt").write_text("Why? {{ transcript }}")
    _, sampler = play(["{{ 7 * 7 }}"], f"algorithm.prompts={tmp_path}/mine.txt")
    assert "Why? You: {{ 7 * 7 }}" in sampler.prompt(1)
    assert "49" not in sampler.prompt(2)
    (tmp_path / "mine.txt").write_bytes(b"Why? {{ transcript }} \r\n\r\n")
    assert play(["{{ 7 * 7 }}"], f"algorithm.prompts={tmp_path}/mine.txt")[1].prompt(1) == sampler.prompt(1)


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("p.txt", "{{ transcrpt }}", "Did you mean transcript"),
        ("p.txt", "ok\n{% if %}", "line 2"),
        ("p.txt", "Reflect on {transcript}.", "would see nothing"),
        ("p.yaml", "lessons: x", "Did you mean lesson"),
    ],
)
def test_a_bad_prompt_file_is_refused(name, text, problem, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{problem}"):
        Prompts(made.config(f"algorithm.prompts={tmp_path / name}").algorithm)


def test_a_stuck_episode_holds_up_no_other_episodes_retry(chat):
    """The slow episode's step ends only once the quick one has stepped in its retry."""
    retried, steps, waited = threading.Event(), [], []

    def quick():
        steps.append(1)
        len(steps) == 2 and retried.set()

    config, sampler = made.config(), Scripted(chat.tokenizer, ["x"])
    pool = EnvPool({"lock": LockSuite("lock", SourceConfig(max_turns=1, run_in="thread"), "env", 0)})
    experience = Experience(
        Actor.for_training(sampler, chat, 2000, config.rollout), EnvAgent(pool), Prompts(config.algorithm), config
    )
    tasks = [
        Task("t", "lock", {"code": "", "on_step": step}) for step in (lambda: waited.append(retried.wait(30)), quick)
    ]
    with Collector(made.ALONE, [sampler]) as collector:
        collector.run("test", [[lambda task=task: experience.episode(task, 1, 0, 0, Memory())] for task in tasks])
    pool.close()
    assert waited == [True, True]


def test_seeds_do_not_depend_on_pythons_hash_seed():
    code = "from erl.system.seeds import stable_seed; print(stable_seed(0, 1, 2, 3, 'first', 0))"
    printed = {subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"}
    assert {int(each) for each in printed} == {stable_seed(0, 1, 2, 3, "first", 0)}


def test_a_reflection_in_the_attempts_chat_continues_its_very_ids(play):
    replies = ["knock", "knock twice", "Speak, friend.", "open sesame"]
    episode, sampler = play(replies, "algorithm.reflect_in=attempt", turns=2, memory="An old lesson.")
    attempt = sampler.requests[1].prompt_ids + episode.first.calls[1].completion.ids
    assert episode.rounds[0].reflection.prompt_ids[: len(attempt)] == attempt
    asked = sampler.tokenizer.decode(episode.rounds[0].reflection.prompt_ids[len(attempt) :])
    assert all(part in asked for part in ("Still shut.", "Try other words.", "An old lesson."))
    assert "Speak, friend." in sampler.prompt(3)
    assert episode.rounds[0].retry.success


def test_an_attempt_that_fills_the_context_is_quoted_in_a_new_chat(play):
    settings = ["algorithm.reflect_in=attempt", "rollout.max_reflection_tokens=20"]
    episode, sampler = play(["knock"], *settings, turns=99, context=220)
    assert episode.first.end is End.CONTEXT
    assert "What happened" in sampler.tokenizer.decode(episode.rounds[0].reflection.prompt_ids)
