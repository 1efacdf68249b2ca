"""Experience where nothing can be reset: a logged reply is the first attempt, and a revision is the retry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from erl.agents.agent import Actor, Key, Lesson
from erl.experience.arms import Arm
from erl.experience.episode import Experience, deserves_retry
from erl.experience.lessons import Failure, quoted
from erl.logs.agent import LogAgent, Writer
from erl.types import Attempt, Episode, Hint, Round, Task


@dataclass(frozen=True, kw_only=True)
class LoggedExperience(Experience):
    """The policy never revises, since distilling wears away its skill of following a lesson."""

    logs: LogAgent
    reviser: Actor  # the starting model
    served_reviser: Writer | None = None  # in its place

    async def first_attempt(self, task: Task, key: Key) -> Attempt:
        return await self.logs.logged(self.actor, task)

    async def reflect_and_retry(
        self, task: Task, failure: Failure, banked: Sequence[str], key: Key, arm: Arm | None = None
    ) -> tuple[Round, ...]:
        """With no feedback, no grader and no other model, a revision would only be another throw of the dice."""
        can_do_better = failure.attempt.feedback or self.logs.can_grade(task) or self.served_reviser
        if not (self.config.revises and can_do_better):
            return ()
        return await super().reflect_and_retry(task, failure, banked, key, arm)

    async def play_again(self, task: Task, key: Key, lesson: Lesson | None) -> Attempt:
        return await self.logs.revision(self.reviser, task, key, lesson, self.served_reviser)

    def with_hindsight(self, episode: Episode) -> Episode:
        """A logged failure gets its prompt with the feedback in it, for `algorithm.weights.hindsight`."""
        first = episode.first
        if not (self.config.algorithm.weights.hindsight and first.logged and first.feedback and deserves_retry(first)):
            return episode
        note = quoted(self.prompts.feedback, Failure(first), self.prompts, self.actor)
        prompt_ids = self.logs.informed(self.actor.chat, episode.task, Lesson(note, self.prompts.appended))
        return replace(episode, hint=Hint(note, {0: prompt_ids}))
