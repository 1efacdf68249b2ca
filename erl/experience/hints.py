"""What a teacher knows of a failed first attempt that its student did not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from erl.chat.chat import Chat
from erl.credit.leaks import holds_answer
from erl.credit.rows import group_of, shared_ending
from erl.experience.episode import Experience, deserves_retry
from erl.experience.prompts import characters_that_fit, distinct_lines
from erl.types import Attempt, Episode, Hint, Ids


def with_hints(episodes: Sequence[Episode], experience: Experience) -> list[Episode]:
    """A model that teaches itself knows better only by these."""
    algorithm = experience.config.algorithm
    if not algorithm.weights.teacher or algorithm.teacher_is_named:
        return list(episodes)
    successes = {group_of(episode): episode.first for episode in reversed(episodes) if episode.first.success}
    return [
        replace(episode, hint=_hint(episode, successes.get(group_of(episode)), experience))
        if deserves_retry(episode.first) and not episode.first.logged
        else episode
        for episode in episodes
    ]


def _hint(episode: Episode, sibling: Attempt | None, experience: Experience) -> Hint | None:
    """The feedback, and the lessons that led to a success or else a sibling's success. None if there is nothing."""
    prompts = experience.prompts
    chat = experience.actor.chat
    first = episode.first
    lessons = ""
    if episode.rounds and episode.rounds[-1].succeeded:
        lessons = prompts.joined([round_.lesson for round_ in episode.rounds])

    def note(keep: int) -> str:
        parts = [prompts.feedback(first, keep), lessons or (prompts.example(sibling, keep) if sibling else "")]
        if experience.config.algorithm.leak_guard:
            parts = [part for part in parts if not holds_answer(part, first.gold)]
        return distinct_lines(parts)

    openings = {call.row: call.added_ids for call in reversed(first.calls)}
    room = (experience.actor.context - max(map(len, openings.values()))) // 2
    text = note(characters_that_fit(lambda keep: _encoded(chat, note(keep)), room))
    if not text:
        return None
    if list(openings.values()) == [chat.prompt(first.system, first.observation)]:
        return Hint(text, {0: chat.prompt(prompts.appended(first.system, text), first.observation)})
    note_ids = _encoded(chat, prompts.appended("", text))
    return Hint(text, {row: _in_last_message(chat, ids, note_ids) for row, ids in openings.items()})


def _encoded(chat: Chat, text: str) -> Ids:
    """As a further paragraph of a user's message, which the template keeps from spelling special tokens."""
    ending = len(_after_message(chat))
    marked = chat.prompt("", f"a\n\n{text}")
    return marked[len(chat.prompt("", "a")) - ending : len(marked) - ending]


def _in_last_message(chat: Chat, prompt_ids: Ids, note_ids: Ids) -> Ids:
    """For a prompt that cannot be written anew from an attempt: one with tools or earlier turns, or an agent's."""
    place = len(prompt_ids) - shared_ending(prompt_ids, _after_message(chat))
    return prompt_ids[:place] + note_ids + prompt_ids[place:]


def _after_message(chat: Chat) -> Ids:
    """The ids between a user's message and the reply."""
    one_word = chat.prompt("", "a")
    return one_word[len(one_word) - shared_ending(one_word, chat.prompt("", "0")) :]
