"""erl-play: play one task from the keyboard, as the model would see it."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from erl.agents.agent import Replay
from erl.agents.endpoint.requests import ChatRequest
from erl.chat.call_formats import Tools
from erl.chat.messages import reply_message
from erl.cli.command import config_parser, parse_config_arguments, run_command
from erl.config.load import load_config
from erl.config.schema import Config
from erl.envs.catalog import load_sources
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.checks import CheckedStart, EnvFault
from erl.envs.runtime.pool import EnvPool
from erl.envs.runtime.turns import Answer, Outcome, opening
from erl.envs.suite import Suite
from erl.errors import InputError, RunError
from erl.experience.lessons import is_one_chat
from erl.experience.mistakes import resumption
from erl.experience.prompts import Prompts
from erl.system.loops import run_to_end
from erl.system.progress import progress_hidden, report_progress
from erl.system.text import printable
from erl.types import Attempt, Call, Completion, End, Message, Reply, Stop, Task, ToolCall

log = logging.getLogger(__name__)

_TYPED = Completion((), (), Stop.EOS, version=0)  # a person's reply has no ids
_WAITING = "waiting for the environment"
_CALL = re.compile(r"\s*(?P<name>\w+)\s*(?P<arguments>\{.*)?")
_HOW_TO_CALL = 'Tools. To call one, type its name and a JSON object: name {"argument": "value"}'
_CHARACTERS_PER_TOKEN = 4  # no tokenizer is loaded, so a long attempt is shortened only about as training would
_FAILURES = {End.DONE: "Failure", End.TURNS: "Out of turns", End.CONTEXT: "Out of context"}
_WRITTEN = "(the lesson that the reflector writes)"


def main(argv: Sequence[str] | None = None) -> int:
    parser = config_parser("erl-play", "Play a training task with no model, one action a line from standard input.")
    parser.add_argument("--task", type=int, default=0, metavar="N", help="which task of env.train, from 0 (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object for the start and for each turn")
    parser.add_argument(
        "--prompts", action="store_true", help="after a failure, print what the reflector and the retry would be shown"
    )
    arguments = parse_config_arguments(parser, argv)
    return run_command(lambda: _play_task(arguments))


def _play_task(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)
    number = arguments.task
    dialogue = _Dialogue(sys.stdout, arguments.json)
    prompts = Prompts(config.algorithm) if arguments.prompts else None
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    with contextlib.redirect_stdout(sys.stderr):  # an environment's own prints stay out of the transcript
        sources = load_sources(config.env, config.seed, evaluation=False)
        tasks = [task for source in sources.values() for task in source.train]
        if not 0 <= number < len(tasks):
            raise InputError(f"--task must be from 0 to {len(tasks) - 1}, not {number}.")
        task = tasks[number]
        suite = sources[task.source].suite
        if isinstance(suite, AgentSuite):
            attempt = _play_agent(config, suite, task, dialogue)
        else:
            attempt = _play_env(config, suite, task, dialogue)
    if prompts is not None:
        dialogue.show_prompts(what_follows(attempt, prompts, config))


def _play_agent(config: Config, suite: AgentSuite, task: Task, dialogue: _Dialogue) -> Attempt | None:
    """None if the input ends first."""
    from erl.agents.endpoint.rehearsal import Rehearsal  # transformers and the HTTP server are slow to import

    def reply_to(request: ChatRequest, text: str) -> Reply:
        _let_ctrl_c_through()
        dialogue.show_call(request, text)
        reply = dialogue.ask(request.tools)
        if reply is None:
            raise EOFError
        report_progress("waiting for the agent")
        return reply

    rehearsal = Rehearsal(config, suite)
    try:
        attempt = rehearsal.play(task, reply_to)
    except EOFError:
        return None
    if attempt.end is End.ERROR:
        raise RunError(f"The agent failed: {attempt.feedback}")
    dialogue.show_ending(attempt)
    return attempt


def _play_env(config: Config, suite: Suite[Any], task: Task, dialogue: _Dialogue) -> Attempt | None:
    """None if the input ends first."""
    pool = EnvPool({task.source: suite}, serial=True, context=config.rollout.max_context_tokens)
    with contextlib.closing(pool):
        suite.prepare([task])
        try:
            return run_to_end(_play(pool, task, dialogue))
        except EnvFault as fault:
            raise RunError(f"The environment failed: {fault}") from fault


def _let_ctrl_c_through() -> None:
    """asyncio's own handler waits for an `await`, and so would sit out a Ctrl-C at the prompt."""
    with contextlib.suppress(ValueError):  # raised off the main thread, which no signal reaches
        signal.signal(signal.SIGINT, signal.default_int_handler)


async def _play(pool: EnvPool, task: Task, dialogue: _Dialogue) -> Attempt | None:
    _let_ctrl_c_through()
    async with pool.open(task) as env:
        report_progress(_WAITING)
        start = await env.reset()
        dialogue.show_start(start)
        calls: list[Call] = []
        end = None
        while end is None:
            reply = dialogue.ask(start.tools)
            if reply is None:
                return None
            report_progress(_WAITING)
            answer = await env.answer(reply)
            calls.append(Call(0, (), _TYPED, reply, answer.observation, answer.reward))
            end = env.outcome.end
            dialogue.show_turn(answer, env.outcome, end)
    return env.outcome.attempt(start.system, tuple(calls), end)


class _Dialogue:
    """What is printed and read, as text or as JSON."""

    def __init__(self, output: TextIO, as_json: bool) -> None:
        self._output = output
        self._as_json = as_json
        self._calls = 0  # of an agent
        self._last_input = ""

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
        record = {"turn": len(outcome.turns), "observation": answer.observation, "reward": answer.reward, "done": done}
        text = answer.observation
        if answer.reward:
            text += f"\n[reward {answer.reward:g}]"
        if end is not None:
            record |= _ending_record(outcome)
            text += f"\n\n{_ending_text(outcome, end)}"
        self._show(record, text)

    def show_call(self, request: ChatRequest, text: str) -> None:
        """An agent's request, as the model reads it. On the screen, what the last one showed is not repeated."""
        record = {"turn": self._calls, "messages": request.messages, "tools": request.tools, "input": text}
        self._calls += 1
        if self._last_input and text.startswith(self._last_input):
            shown = f"\n=== Call {self._calls}: all of the above, and then ===\n{text.removeprefix(self._last_input)}"
        else:
            shown = f"\n=== Call {self._calls}: the model's whole input ===\n{text}"
        if request.tools and not self._last_input:
            shown = f"{_HOW_TO_CALL}\n{shown}"
        self._last_input = text
        self._show(record | {"reward": 0.0, "done": False}, shown)

    def show_ending(self, attempt: Attempt) -> None:
        """Of an agent's attempt."""
        observation = attempt.calls[-1].observation if attempt.calls else ""
        record = {"turn": len(attempt.turns), "observation": observation, "reward": attempt.reward, "done": True}
        text = _ending_text(attempt, attempt.end)
        if attempt.crash is not None:
            text = f"{attempt.crash.traceback.rstrip()}\n\n{text}"
        self._show(record | _ending_record(attempt), f"\n{text}")

    def show_prompts(self, chats: Mapping[str, list[Message]]) -> None:
        for reader, messages in chats.items():
            text = "\n\n".join(map(_message_text, messages))
            self._show({"prompt": reader, "messages": messages}, f"\n=== What the {reader} is shown ===\n{text}")

    def ask(self, tools: Tools) -> Reply | None:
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
        return _reply(text, [tool["function"]["name"] for tool in tools])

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


def _ending_record(outcome: Outcome | Attempt) -> dict[str, Any]:
    record = {"success": outcome.success, "feedback": outcome.feedback}
    return record | {"metrics": outcome.metrics} if outcome.metrics else record


def _ending_text(outcome: Outcome | Attempt, end: End) -> str:
    verdict = "Success" if outcome.success else _FAILURES[end]
    text = f"{verdict} at turn {len(outcome.turns)}, with reward {outcome.reward:g}."
    if outcome.feedback:
        text += f"\nFeedback: {outcome.feedback}"
    if outcome.metrics:
        text += "\nMetrics: " + ", ".join(f"{name} {value:g}" for name, value in outcome.metrics.items())
    return text


def what_follows(attempt: Attempt | None, prompts: Prompts, config: Config) -> dict[str, list[Message]]:
    """The chats that training would have next: the reflector's, if any, and the retry's. With none, it logs why."""
    reason = _why_nothing_follows(attempt, config)
    if attempt is None or reason:
        log.warning(f"No prompts follow, as {reason}.")
        return {}
    kind = "model" if config.algorithm.may_reflect else config.algorithm.reflection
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
    if config.algorithm.retry_from == "end":
        chats["retry"] = opening(attempt.system, attempt.history, attempt.observation) + _turns(attempt.calls)
        chats["retry"][-1]["content"] = prompts.next_turn(attempt, lesson)
        return chats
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
