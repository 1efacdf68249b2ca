"""erl-play --prompts: the messages that would follow an attempt in training."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from erl.agents.agent import Replay
from erl.chat.messages import reply_message
from erl.config.schema import Config
from erl.envs.runtime.turns import opening
from erl.experience.lessons import is_one_chat
from erl.experience.mistakes import resumption
from erl.experience.prompts import Prompts
from erl.types import Attempt, Call, Message

log = logging.getLogger(__name__)

_CHARACTERS_PER_TOKEN = 4  # no tokenizer is loaded, so a long attempt is shortened only about as training would
_WRITTEN = "(the lesson that the reflector writes)"


def what_follows(attempt: Attempt | None, prompts: Prompts, config: Config) -> dict[str, list[Message]]:
    """The chat of the reflector, where there is one, and that of the retry. If there are none, it logs why."""
    reason = _why_nothing_follows(attempt, config)
    if attempt is None or reason:
        log.warning(f"No prompts follow, as {reason}.")
        return {}
    kind = config.algorithm.reflection
    keep = config.rollout.max_context_tokens * _CHARACTERS_PER_TOKEN
    chats = {}
    if kind == "model":
        chats["reflector"] = _reflectors_chat(attempt, prompts, keep, config)
    lessons = {
        "model": _WRITTEN,
        "transcript": prompts.transcript(attempt, keep),
        "feedback": prompts.feedback(attempt, keep),
    }
    lesson = prompts.joined([lessons.get(kind)])
    _, replay = resumption(attempt, None, prompts)
    if replay is not None:
        chats["retry"] = opening(attempt.system, attempt.history, attempt.observation) + _replayed(replay, lesson)
        return chats
    system = prompts.with_lesson(attempt.system, lesson) if lesson else attempt.system
    chats["retry"] = opening(system, attempt.history, attempt.observation)
    return chats


def _reflectors_chat(attempt: Attempt, prompts: Prompts, keep: int, config: Config) -> list[Message]:
    continues = config.algorithm.reflect_in == "attempt" and not prompts.needs_transcript(attempt)
    if not (continues and is_one_chat(attempt)):
        return opening(prompts.system, (), prompts.reflection(attempt, "", keep))
    messages = opening(attempt.system, attempt.history, attempt.observation) + _turns(attempt.calls)
    messages[-1]["content"] = prompts.follow_up(attempt, "", keep)
    return messages


def _turns(calls: Sequence[Call]) -> list[Message]:
    """The results of one reply's tool calls are shown as one message."""
    messages = []
    for call in calls:
        role = "tool" if call.reply.tool_calls else "user"
        messages += [reply_message(call.reply), Message(role=role, content=call.observation)]
    return messages


def _replayed(replay: Replay, lesson: str) -> list[Message]:
    messages = _turns(replay.calls)
    if lesson:
        messages[-1]["content"] = replay.placement(messages[-1]["content"], lesson)
    return messages


def _why_nothing_follows(attempt: Attempt | None, config: Config) -> str:
    if attempt is None:
        return "the input ended before the attempt did"
    if attempt.success:
        return "a success is not retried"
    if config.algorithm.name != "erl":
        return f"algorithm.name={config.algorithm.name} retries nothing"
    return ""
