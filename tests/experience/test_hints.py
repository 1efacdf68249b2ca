"""What the teacher reads."""

import asyncio
import dataclasses

import pytest
import transformers

from erl.chat.chat import Chat
from erl.credit.rows import beside_first_attempts
from erl.credit.terms import make_rows
from erl.experience.hints import with_hints
from erl.experience.memory import Memory
from tests import made
from tests.experience.test_chains import WIN, experience_of
from tests.experience.test_episode import TASK

RL = "algorithm.name=rl"


@pytest.fixture(scope="module")
def chat():
    return Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def hinted(chat):
    def run(replies, *overrides, members=1, change=lambda episode: episode, context=2000):
        config = made.config("algorithm.weights.teacher=0.1", *overrides)
        experience, sampler = experience_of(chat, replies, config)
        played = [asyncio.run(experience.episode(TASK, 1, 0, member, Memory())) for member in range(members)]
        episodes = with_hints([change(episode) for episode in played], experience)
        return episodes, list(beside_first_attempts(make_rows(episodes, config, context), "teacher")), sampler

    return run


def test_it_reads_the_feedback_where_a_retry_would_and_scores_the_failures_own_tokens(hinted):
    (episode,), ((row, view),), sampler = hinted(["knock", "x"], "algorithm.reflection=feedback")
    sampled = episode.first.calls[0].completion.ids
    assert row.ids == sampler.requests[0].prompt_ids + sampled
    assert view.ids == sampler.requests[1].prompt_ids + sampled
    assert row.targets == view.targets == list(sampled)

    _, ((_, cut),), _ = hinted(["knock"], RL, context=len(view.ids) - 1)
    assert cut.targets == list(sampled[:-1])


@pytest.mark.parametrize(("retry", "note"), [(WIN, "Try other words.\nBe polite."), ("x", "Try other words.")])
def test_it_reads_a_lesson_only_if_that_worked(hinted, retry, note):
    (episode,), _, _ = hinted(["knock", "Be polite.", retry])
    assert episode.hint.note == note


@pytest.mark.parametrize("guard", [False, True])
def test_it_reads_a_successful_sibling_unless_that_leaks_and_a_success_is_not_taught(hinted, guard):
    (failed, won), rows, _ = hinted(["knock", WIN], RL, f"algorithm.leak_guard={guard}", members=2)
    assert (WIN in failed.hint.note, won.hint, len(rows)) == (not guard, None, 1)


def test_any_other_prompt_gets_the_note_in_its_last_message(hinted, chat):
    def with_history(episode):
        turns = [("user", "Hello."), ("assistant", "Yes?"), ("user", "A door.")]
        prompt_ids = chat.render([{"role": role, "content": text} for role, text in turns])
        call = dataclasses.replace(episode.first.calls[0], added_ids=prompt_ids)
        first = dataclasses.replace(episode.first, calls=(call,), feedback="No.<|im_end|>")
        return dataclasses.replace(episode, first=first)

    _, ((row, view),), _ = hinted(["knock"], RL, change=with_history)
    student, teacher = (chat.tokenizer.decode(each.ids) for each in (row, view))
    assert teacher == student.replace("A door.", "A door.\n\nFrom your earlier attempt at this task:\nNo.<|im_end|>")
    assert view.ids.count(2) == row.ids.count(2)
