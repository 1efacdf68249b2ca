"""An environment that runs on an OpenEnv server, and how a reply becomes its JSON action."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx
from websockets import ConnectionClosed, WebSocketException
from websockets.sync.client import connect

from erl.config.fields import setting
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import finished_text, without_thoughts
from erl.envs.suite import SeedOptions, Split, Suite, read_seed
from erl.errors import InputError, RunError, suggest
from erl.system.addresses import check_url, is_local
from erl.system.nesting import deeper_than
from erl.system.progress import report_progress
from erl.tasks.files import Row, column_name
from erl.types import Task

_TASKS_TRIED = 3  # for whether a reset can be repeated

_MAX_OBJECTS = 200  # opening braces tried, from the reply's end
_MAX_DEPTH = 50

_MAX_MESSAGE_BYTES = 64 << 20
_CLOSE_SECONDS = 2.0
_LONGEST_PAUSE = 1.0


@dataclass(frozen=True)
class OpenEnvOptions(SeedOptions):
    url: str | None = setting(None, "The server, such as `http://localhost:8000`.")
    sessions: int = setting(
        1, "Attempts at once on a rank: the server's `max_concurrent_envs` over the ranks.", at_least=1
    )
    system: str = setting("", "The system prompt. How to write an action is added to it.")
    action: str | None = setting(None, "The action's field that takes the reply. Null: its only one, or else JSON.")
    observation: tuple[str, ...] = setting((), "The observation's fields to show; empty shows all but `metadata`.")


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
    columns = ("seed",)
    run_in = "thread"
    _actions: Actions | None = None

    def check(self) -> None:
        self._url = self.options.url or ""
        check_url(self._url, f"{self.key}.options.url", "http://HOST:PORT", ("http", "https", "ws", "wss"))
        self.max_at_once = self.options.sessions

    def generate(self, split: Split) -> list[dict[str, int]]:
        if self.source.train is not None:  # seeds alone are no evaluation of a file's tasks
            return []
        return [{"seed": seed} for seed in self.options.seeds(split, self.seed, "openenv")]

    def read_row(self, row: Row) -> dict[str, Any]:
        """The arguments of a reset."""
        arguments = {key: value for key, value in row.values.items() if column_name(key) != "seed"}
        return arguments | {"seed": read_seed(row.find("seed") or 0, row.where)}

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


@dataclass(frozen=True)
class Actions:
    """How a reply becomes an action: as the value of one field, or else by its last JSON object."""

    instructions: str
    field: str | None = None  # the server turns "3" into a number where it wants one

    def read(self, reply: str) -> dict[str, Any] | None:
        if self.field is None:
            return _last_object(without_thoughts(reply))
        text = finished_text(reply)
        return {self.field: text} if text else None


def _last_object(text: str) -> dict[str, Any] | None:
    found = None
    end = 0
    for opening in list(re.finditer(r'\{\s*["}]', text))[-_MAX_OBJECTS:]:
        if opening.start() >= end:
            with contextlib.suppress(ValueError, RecursionError):
                found, end = _DECODER.raw_decode(text, opening.start())
    return None if deeper_than(found, _MAX_DEPTH) else found


def actions_for(schema: dict[str, Any], chosen: str | None, key: str) -> Actions:
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    if chosen is not None:
        _check_choice(chosen, fields, schema.get("required", []), key)
        return _one_field(chosen, fields[chosen])
    if len(fields) == 1:
        ((name, field),) = fields.items()
        if field.get("type") in ("string", "integer", "number", "boolean"):
            return _one_field(name, field)
    shown = {part: schema[part] for part in ("required", "$defs") if part in schema}
    spelled = json.dumps({"properties": fields, **shown}, ensure_ascii=False)
    return Actions(f"End your reply with your action, as one JSON object that follows this schema: {spelled}")


def _check_choice(chosen: str, fields: dict[str, Any], required: list[str], key: str) -> None:
    if chosen not in fields:
        raise InputError(f"{key}: the server's action has no field {chosen!r}. {suggest(chosen, fields)}")
    others = [name for name in required if name != chosen]
    if others:
        raise InputError(
            f"{key}: the server's action also needs {others[0]!r}. Leave this out, and the model writes JSON."
        )


def _one_field(name: str, field: dict[str, Any]) -> Actions:
    sentences = [f"Your whole reply is taken as the action's `{name}`.", field.get("description", "")]
    if "enum" in field:
        sentences.append(f"Choose from: {', '.join(map(str, field['enum']))}.")
    return Actions(" ".join(filter(None, sentences)), name)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_constant)


class ServerError(Exception):
    """The server answered with an error."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"{data.get('code')}: {data.get('message')}")
        self.code = data.get("code")
        self.data = data


class Session:
    """A WebSocket connection, with an environment of its own on the server."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._closing = contextlib.ExitStack()
        self._socket: Any = None

    def reset(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Connects. A full server is waited for: another rank, or a session that is still closing, has the place."""
        deadline = time.monotonic() + self._timeout / 2
        pause = 0.02
        while True:
            self.close()
            self._connect()
            try:
                return self._exchange("reset", arguments)
            except ServerError as error:
                if error.code != "CAPACITY_REACHED":
                    raise
                if time.monotonic() > deadline:
                    raise RunError(
                        f"The OpenEnv server at {self._url} stays full: it takes {error.data.get('max_sessions')} "
                        "session(s). Raise its max_concurrent_envs, or lower the option `sessions`."
                    ) from error
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        return self._exchange("step", action)

    def close(self) -> None:
        """The server hangs up once it has freed the place."""
        if self._socket is not None:
            with self._closing, contextlib.suppress(ConnectionClosed, TimeoutError):
                self._socket.send(json.dumps({"type": "close"}))
                self._socket.recv(_CLOSE_SECONDS)
            self._socket = None

    def _connect(self) -> None:
        connection = connect(
            re.sub("^http", "ws", _root(self._url)) + "/ws",
            proxy=None if is_local(self._url) else True,
            open_timeout=self._timeout,
            close_timeout=_CLOSE_SECONDS,
            ping_interval=None,  # a server that is busy in a step may not answer a ping
            max_size=_MAX_MESSAGE_BYTES,
        )
        self._socket = self._closing.enter_context(connection)

    def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(ConnectionClosed):  # a server that has hung up has said why
            self._socket.send(json.dumps({"type": kind, "data": data}, default=str))
        answer = json.loads(self._socket.recv(self._timeout))
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return dict(answer["data"])


def action_schema(url: str, timeout: float) -> dict[str, Any]:
    """The JSON schema of the server's actions."""
    address = re.sub("^ws", "http", _root(url)) + "/schema"
    try:
        answer = httpx.get(address, timeout=timeout, trust_env=not is_local(url), follow_redirects=True)
        return dict(answer.raise_for_status().json()["action"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise RunError(f"No OpenEnv server answers at {url} ({cause}). Start it, or correct the url.") from error


def _root(url: str) -> str:
    return url.rstrip("/").removesuffix("/ws")
