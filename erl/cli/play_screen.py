"""What erl-play prints and reads, as text or as JSON."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from erl.envs.runtime.checks import CheckedStart
from erl.envs.runtime.turns import Answer, Outcome
from erl.system.progress import progress_hidden
from erl.system.text import printable
from erl.types import End, Message, Reply, ToolCall

_CALL = re.compile(r"\s*(?P<name>\w+)\s*(?P<arguments>\{.*)?")
_HOW_TO_CALL = 'Tools. To call one, type its name and a JSON object: name {"argument": "value"}'


class Screen:
    def __init__(self, output: TextIO, as_json: bool) -> None:
        self._output = output
        self._as_json = as_json

    def show_start(self, start: CheckedStart) -> None:
        record = {"turn": 0, "system": start.system, "observation": start.observation, "reward": 0.0, "done": False}
        parts = [start.system]
        if start.tools:
            record["tools"] = start.tools
            parts.append("\n".join([_HOW_TO_CALL, *(json.dumps(tool["function"]) for tool in start.tools)]))
        if start.messages:
            record["messages"] = start.messages
            parts += map(_message_text, start.messages)
        self._show(record, "\n\n".join([*parts, start.observation]).lstrip("\n"))

    def show_turn(self, answer: Answer, outcome: Outcome, end: End | None) -> None:
        done = end is not None
        record = {"turn": outcome.turns, "observation": answer.observation, "reward": answer.reward, "done": done}
        text = answer.observation
        if answer.reward:
            text += f"\n[reward {answer.reward:g}]"
        if done:
            record |= {"success": outcome.success, "feedback": outcome.feedback}
            text += f"\n\n{_verdict(outcome, end)} at turn {outcome.turns}, with reward {outcome.reward:g}."
        if done and outcome.feedback:
            text += f"\nFeedback: {outcome.feedback}"
        if done and outcome.metrics:
            record["metrics"] = outcome.metrics
            text += "\nMetrics: " + ", ".join(f"{name} {value:g}" for name, value in outcome.metrics.items())
        self._show(record, text)

    def show_prompts(self, chats: Mapping[str, list[Message]]) -> None:
        for reader, messages in chats.items():
            text = "\n\n".join(map(_message_text, messages))
            self._show({"prompt": reader, "messages": messages}, f"\n=== What the {reader} is shown ===\n{text}")

    def ask(self, start: CheckedStart) -> Reply | None:
        """The next line, or None at the end of input."""
        prompting = not self._as_json
        typed = sys.stdin.isatty()
        with progress_hidden():
            if prompting and typed:
                print("\n> ", end="", file=self._output, flush=True)
            line = sys.stdin.readline()
        if not line:
            return None
        text = line.rstrip("\r\n").removeprefix("\ufeff")
        if prompting and not typed:
            print(f"\n> {printable(text)}", file=self._output)
        return _reply(text, [tool["function"]["name"] for tool in start.tools])

    def _show(self, record: dict[str, Any], text: str) -> None:
        print(json.dumps(record) if self._as_json else printable(text), file=self._output, flush=True)


def _reply(text: str, tools: list[str]) -> Reply:
    call = _CALL.fullmatch(text)
    if call is None or call["name"] not in tools:
        return Reply(text)
    try:
        arguments = json.loads(call["arguments"] or "{}")
    except (ValueError, RecursionError):
        arguments = call["arguments"]
    return Reply("", tool_calls=(ToolCall(call["name"], arguments),))


def _message_text(message: Message) -> str:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{function['name']} {json.dumps(function['arguments'])}" for function in functions]
    return "\n".join(filter(None, [f"[{message['role']}]", message["content"], *calls]))


def _verdict(outcome: Outcome, end: End | None) -> str:
    if outcome.success:
        return "Success"
    return "Failure" if end is End.DONE else "Out of turns"
