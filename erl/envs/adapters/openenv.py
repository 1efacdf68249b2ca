"""An environment that runs on an OpenEnv server."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from erl.config.fields import setting
from erl.envs.adapters.openenv_actions import Actions, actions_for
from erl.envs.adapters.openenv_client import ServerError, Session, action_schema
from erl.envs.protocol import Env, Start, Step
from erl.envs.suite import Split, Suite
from erl.errors import InputError, RunError, suggest
from erl.system.addresses import check_url
from erl.system.progress import report_progress
from erl.system.seeds import stable_seed
from erl.tasks.files import Row, column_name, stream_rows
from erl.types import Task

_TASKS_TRIED = 3  # for whether a reset can be repeated
_SPLIT_SEEDS = 1 << 20  # each split's own range


@dataclass(frozen=True)
class OpenEnvOptions:
    url: str | None = setting(None, "The server, such as `http://localhost:8000`.")
    sessions: int = setting(
        1, "Attempts at once on a rank: the server's `max_concurrent_envs` over the ranks.", at_least=1
    )
    system: str = setting("", "The system prompt. How to write an action is added to it.")
    action: str | None = setting(None, "The action's field that takes the reply. Null: its only one, or else JSON.")
    observation: tuple[str, ...] = setting((), "The observation's fields to show; empty shows all but `metadata`.")
    train_tasks: int = setting(1000, "Seeds to train on, without a task file.", at_least=1, at_most=1_000_000)
    eval_tasks: int = setting(100, "Other seeds to evaluate on, likewise.", at_least=0, at_most=1_000_000)


class OpenEnvEnv(Env):
    def __init__(self, session: Session, actions: Actions, options: OpenEnvOptions) -> None:
        self._session = session
        self._actions = actions
        self._options = options

    def reset(self, task: Mapping[str, Any]) -> Start:
        observation = self._session.reset(dict(task))["observation"]
        system = f"{self._options.system}\n{self._actions.instructions}".strip()
        return Start(system, _shown(observation, self._options.observation))

    def step(self, text: str) -> Step:
        action = self._actions.read(text)
        if action is None:
            return _mistake(f"That was not an action. {self._actions.instructions}".strip())
        try:
            result = self._session.step(action)
        except ServerError as error:
            if error.code == "VALIDATION_ERROR":
                return _mistake(f"That action is not valid. {_problems(error)}")
            # The server cannot report the error of an action's own validator, and ends the session.
            if error.code == "SESSION_ERROR" and "Unable to serialize unknown type" in str(error):
                return _mistake("That action is not valid.", done=True)
            raise
        return self._as_step(result)

    def close(self) -> None:
        self._session.close()

    def _as_step(self, result: dict[str, Any]) -> Step:
        observation = result["observation"]
        reward = float(result.get("reward") or 0)
        done = bool(result.get("done"))
        said = (result.get("metadata") or {}) | observation
        success = said.get("success") if done and isinstance(said.get("success"), bool) else None
        state = "ended" if done else "had not ended"
        feedback = str(said.get("feedback") or f"The last action earned {reward:g}, and the episode {state}.")
        return Step(_shown(observation, self._options.observation), reward, done, success, feedback)


class OpenEnvSuite(Suite[OpenEnvOptions]):
    options_type = OpenEnvOptions
    run_in = "thread"
    _actions: Actions | None = None

    def read_options(self) -> OpenEnvOptions:
        options: OpenEnvOptions = super().read_options()
        self._url = options.url or ""
        check_url(self._url, f"{self.key}.options.url", "http://HOST:PORT", ("http", "https", "ws", "wss"))
        self.max_at_once = options.sessions
        return options

    def tasks(self, split: Split) -> list[Task]:
        """Each task is the arguments of a reset."""
        path = self.path(split)
        if path is not None:
            return [
                Task(f"{split}-{row.number}", self.name, _arguments(row))
                for row in stream_rows(path, ["seed"], self.encoding)
            ]
        if self.source.train is not None:  # seeds alone are no evaluation of a file's tasks
            return []
        first = stable_seed(self.seed, "openenv") % 1024 * 2 * _SPLIT_SEEDS
        count = self.options.train_tasks
        if split == "eval":
            first += _SPLIT_SEEDS
            count = self.options.eval_tasks
        return [Task(f"{split}-{number}", self.name, {"seed": first + number}) for number in range(count)]

    def prepare(self, tasks: Sequence[Task]) -> None:
        """A server drops a seed that its environment does not take, and says nothing."""
        report_progress("trying the OpenEnv server")
        self._known_actions()
        for task in tasks[:_TASKS_TRIED]:
            first = self._first_observation(task)
            if first != self._first_observation(task):
                raise InputError(
                    f"{self.key}: two resets with {json.dumps(task.data, default=str):.200} gave different "
                    "observations, so a retry would get another task. Have the environment's reset take `seed`, "
                    f"or list in {self.key}.options.observation only the fields that do not vary."
                )

    def make(self) -> Env:
        return OpenEnvEnv(Session(self._url, self.source.timeout), self._known_actions(), self.options)

    def _known_actions(self) -> Actions:
        if self._actions is None:
            schema = action_schema(self._url, self.source.timeout)
            self._actions = actions_for(schema, self.options.action, f"{self.key}.options.action")
        return self._actions

    def _first_observation(self, task: Task) -> str:
        from websockets import WebSocketException

        try:
            with contextlib.closing(Session(self._url, self.source.timeout)) as session:
                observation = session.reset(dict(task.data))["observation"]
        except (ServerError, WebSocketException, OSError) as error:
            raise RunError(f"The OpenEnv server at {self._url} cannot start {task.id}: {error}") from error
        fields = self.options.observation
        if fields and not observation.keys() & set(fields):
            advice = suggest(fields[0], observation)
            raise InputError(f"{self.key}.options.observation: a first observation has no {fields[0]!r}. {advice}")
        return _shown(observation, fields)


def _arguments(row: Row) -> dict[str, Any]:
    arguments = {key: value for key, value in row.values.items() if column_name(key) != "seed"}
    seed = str(row.find("seed") or 0)
    if not re.fullmatch(r"[0-9]{1,20}(\.0)?", seed):
        raise InputError(f"{row.where}: seed must be a whole number from 0, not {seed!r:.60}.")
    return arguments | {"seed": int(seed.removesuffix(".0"))}


def _shown(observation: Mapping[str, Any], fields: Sequence[str]) -> str:
    """One field by itself, and several each after its name."""
    names = fields or [name for name in observation if name != "metadata"]
    texts = {name: _as_text(observation[name]) for name in names if observation.get(name) not in (None, "")}
    if len(names) == 1:
        return "".join(texts.values())
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _problems(error: ServerError) -> str:
    problems = error.data.get("errors") or ()
    return " ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}." for problem in problems)


def _mistake(text: str, *, done: bool = False) -> Step:
    """The model's own, so it uses up a turn and is no fault."""
    return Step(text, done=done, feedback=text)
