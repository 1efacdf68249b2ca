"""What the teacher reads."""

import asyncio
import dataclasses

import pytest
import transformers

from erl.chat.chat import Chat
from erl.credit.rows import make_rows
from erl.experience.briefings import with_briefings
from erl.experience.memory import NoMemory
from erl.types import Term
from tests import made
from tests.experience.test_chains import WIN, experience_of
from tests.experience.test_episode import TASK

RL = "algorithm.name=rl"


@pytest.fixture(scope="module")
def chat():
    return Chat(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def briefed(chat):
    def run(replies, *overrides, members=1, change=lambda episode: episode, context=2000):
        config = made.config("algorithm.weights.teacher=0.1", *overrides)
        experience, sampler = experience_of(chat, replies, config)
        played = [asyncio.run(experience.episode(TASK, 1, 0, member, NoMemory())) for member in range(members)]
        episodes = with_briefings([change(episode) for episode in played], experience)
        return episodes, [row for row in make_rows(episodes, config, context) if row.term is Term.TEACHER], sampler

    return run


def test_it_reads_the_feedback_where_a_retry_would_and_scores_the_failures_own_tokens(briefed):
    (episode,), (row,), sampler = briefed(["knock", "x"], "algorithm.reflection=feedback")
    sampled = episode.first.calls[0].completion.ids
    assert row.ids == sampler.requests[0].prompt_ids + sampled
    assert row.teacher_view.ids == sampler.requests[1].prompt_ids + sampled
    assert row.targets == row.teacher_view.targets == list(sampled)

    _, (cut,), _ = briefed(["knock"], RL, context=len(row.teacher_view.ids) - 1)
    assert cut.targets == cut.teacher_view.targets == list(sampled[:-1])


@pytest.mark.parametrize(("retry", "note"), [(WIN, "Try other words.\nBe polite."), ("x", "Try other words.")])
def test_it_reads_a_lesson_only_if_that_worked(briefed, retry, note):
    (episode,), _, _ = briefed(["knock", "Be polite.", retry])
    assert episode.briefing.note == note


@pytest.mark.parametrize("guard", [False, True])
def test_it_reads_a_successful_sibling_unless_that_leaks_and_a_success_is_not_taught(briefed, guard):
    (failed, won), rows, _ = briefed(["knock", WIN], RL, f"algorithm.leak_guard={guard}", members=2)
    assert (WIN in failed.briefing.note, won.briefing, len(rows)) == (not guard, None, 1)


def test_any_other_prompt_gets_the_note_in_its_last_message(briefed, chat):
    def with_history(episode):
        turns = [("user", "Hello."), ("assistant", "Yes?"), ("user", "A door.")]
        prompt_ids = chat.render([{"role": role, "content": text} for role, text in turns])
        call = dataclasses.replace(episode.first.calls[0], added_ids=prompt_ids)
        first = dataclasses.replace(episode.first, calls=(call,), feedback="No.<|im_end|>")
        return dataclasses.replace(episode, first=first)

    _, (row,), _ = briefed(["knock"], RL, change=with_history)
    student, teacher = (chat.tokenizer.decode(each.ids) for each in (row, row.teacher_view))
    assert teacher == student.replace("A door.", "A door.\n\nFrom your earlier attempt at this task:\nNo.<|im_end|>")
    assert row.teacher_view.ids.count(2) == row.ids.count(2)
