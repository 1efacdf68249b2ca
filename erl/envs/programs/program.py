"""A user's agent, as a Python function or a command: what it is given, how it is run, and what comes back."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import IO, Any

from erl.envs.protocol import Step
from erl.envs.runtime.checks import EnvFault, WrongType, checked_reward, checked_step, copied_task, shortened
from erl.envs.runtime.endings import PASSED_ON, crash_of, crash_of_process, picklable
from erl.errors import InputError
from erl.system.loops import submit
from erl.system.processes.keeper import kept, python_calling
from erl.system.processes.signal_use import SignalUse, refusing_signals
from erl.system.user_code import Extension, load_object
from erl.types import Crash

HOST = "127.0.0.1"
_MAX_CHARACTERS = 50_000  # of each text that an agent returns
_FIELDS = {"reward", "feedback", "success", "metrics", "fault"}
_KEPT_BYTES = 2**20  # of the end of each output
_CONFIGURED_ELSEWHERE = ("dspy.settings can only be changed by", "dspy.configure(...) can only be called from")


@dataclass(frozen=True)
class Llm:
    """How to reach the policy during one attempt."""

    base_url: str
    api_key: str = field(repr=False)
    model: str  # differs for each attempt, so that no client answers one from another's cached replies

    @property
    def anthropic_base_url(self) -> str:
        """Anthropic's client adds the `/v1` itself."""
        return self.base_url.removesuffix("/v1")


@dataclass(frozen=True)
class AgentFunction:
    """`solve(task, llm)`, on a thread or in a process. It is held by name, so that a process imports it afresh."""

    reference: str
    source_key: str  # `env` or `env.mix.NAME`

    @property
    def key(self) -> str:
        return f"{self.source_key}.options.function"

    def check(self) -> None:
        Extension(self.key, self.reference).load_taking(2, "must be a function of two arguments, (task, llm)")

    def on_thread(self, task: Mapping[str, Any], llm: Llm, left: Future[None]) -> Step | Crash:
        """`left` cancels an async function. A plain one cannot be stopped, and runs on with a dead key."""

        def on_lasting_loop(awaitable: Awaitable[Any]) -> Any:
            future = submit(awaitable)
            wait([future, left], return_when=FIRST_COMPLETED)
            future.cancel()
            return future.result()

        return self.call(copied_task(task), llm, on_lasting_loop)

    def in_process(self, task: Mapping[str, Any], llm: Llm, left: Future[None]) -> Step | Crash:
        finished = _run(
            python_calling(__name__, "main()"), pickle.dumps((self, task, llm)), _openai_variables(llm), left
        )
        if finished.returncode or not finished.stdout:
            return crash_of_process(finished.returncode, finished.stderr)
        result = pickle.loads(finished.stdout)
        if isinstance(result, Exception):
            raise result
        return result

    def call(self, task: Mapping[str, Any], llm: Llm, resolve: Callable[[Any], Any]) -> Step | Crash:
        """Raises only EnvFault, InputError and RunError. `resolve` gives the result of an awaitable."""
        function = load_object(self.reference, self.key)
        try:
            with refusing_signals():
                result = function(task, llm)
                if inspect.isawaitable(result):
                    result = resolve(result)
        except SignalUse as error:
            raise InputError(f"{self.key}: {error}. Set {self.source_key}.run_in=process.") from None
        except BaseException as error:
            if isinstance(error, RuntimeError) and str(error).startswith(_CONFIGURED_ELSEWHERE):
                raise InputError(
                    f"{self.key}: dspy.configure sets one model for the whole process, and each attempt has its own. "
                    f"Use `with dspy.context(lm=...)`, or set {self.source_key}.run_in=process."
                ) from None
            return crash_of(error)
        return checked_reward(result, f"{self.key}: {self.reference}", _MAX_CHARACTERS)


def main() -> None:
    """The other process: its job comes on standard input, and its result leaves on standard output."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    function, task, llm = pickle.load(sys.stdin.buffer)
    result: Step | Crash | Exception
    try:
        result = function.call(task, llm, asyncio.run)
    except PASSED_ON as error:
        result = picklable(error)
    pickle.dump(result, results)
    results.close()
    os._exit(0)  # without waiting for threads that the function left


@dataclass(frozen=True)
class AgentCommand:
    """It reads its task as JSON, and prints its reward as its last line."""

    words: tuple[str, ...]
    key: str

    def check(self) -> None:
        if shutil.which(self.words[0]) is None:
            raise InputError(
                f"{self.key}: {self.words[0]!r} is no program on PATH, and no executable file. "
                "Give the command as a list of words, such as [node, agent.js]."
            )

    def in_process(self, task: Mapping[str, Any], llm: Llm, left: Future[None]) -> Step | Crash:
        variables = _openai_variables(llm) | _anthropic_variables(llm)
        finished = _run(self.words, f"{json.dumps(task, default=str)}\n".encode(), variables, left)
        line = finished.stdout.decode("utf-8-sig", errors="replace").rstrip().rpartition("\n")[2]
        printed = _parsed(line)
        _raise_if_fault(printed)
        if finished.returncode:
            return crash_of_process(finished.returncode, finished.stderr)
        try:
            return checked_step(_as_step(printed), _MAX_CHARACTERS)
        except (OverflowError, WrongType) as error:
            raise InputError(
                f"{self.key}: the last line that it prints must be a number, or a JSON object with `reward` and any of "
                f"`feedback`, `success` and `metrics`. It was {shortened(line, 200)!r}."
            ) from error


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _raise_if_fault(printed: Any) -> None:
    """A program that prints all its fields has an empty `fault` beside its reward."""
    fault = printed.get("fault") if isinstance(printed, dict) else None
    if fault or (fault == "" and printed.get("reward") is None):
        raise EnvFault(shortened(str(fault), _MAX_CHARACTERS))


def _as_step(printed: Any) -> Step:
    if not isinstance(printed, dict):
        return Step(reward=printed)
    if "reward" not in printed or printed.keys() - _FIELDS:
        raise WrongType("a reward", printed)
    given = {name: printed[name] for name in _FIELDS - {"fault"} if printed.get(name) is not None}
    return Step(**{"reward": printed["reward"]} | given)


def _openai_variables(llm: Llm) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": llm.base_url,
        "OPENAI_API_BASE": llm.base_url,  # its older name, which LlamaIndex reads and LangChain prefers
        "OPENAI_API_KEY": llm.api_key,
        "OPENAI_MODEL": llm.model,
    }


def _anthropic_variables(llm: Llm) -> dict[str, str]:
    models = [
        "MODEL",
        "DEFAULT_OPUS_MODEL",
        "DEFAULT_SONNET_MODEL",
        "DEFAULT_HAIKU_MODEL",
    ]  # Claude Code's sub-agents too
    return {
        "ANTHROPIC_BASE_URL": llm.anthropic_base_url,
        "ANTHROPIC_API_KEY": llm.api_key,
        "ANTHROPIC_AUTH_TOKEN": llm.api_key,
        **{f"ANTHROPIC_{name}": llm.model for name in models},
    }


def _run(
    words: Sequence[str], given: bytes, variables: Mapping[str, str], left: Future[None]
) -> subprocess.CompletedProcess[Any]:
    """`given` is its standard input. `left` ends the process and all that it started. Its `stderr` is text.

    Files stand in for pipes, which a process that the agent leaves running would hold open.
    """
    try:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(given)
            stdin.seek(0)
            keeper = subprocess.Popen(
                kept(words, daemons=True),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # Ctrl-C is for the trainer, which may want to finish its step
                env={"OMP_NUM_THREADS": "1", **os.environ, **variables},
            )
            left.add_done_callback(lambda _: keeper.terminate())
            status = keeper.wait()
            return subprocess.CompletedProcess(words, status, _end_of(stdout), _end_of(stderr).decode(errors="replace"))
    except OSError as error:
        raise EnvFault(f"The agent's process could not start: {error}") from error


def _end_of(file: IO[bytes]) -> bytes:
    file.seek(max(file.seek(0, os.SEEK_END) - _KEPT_BYTES, 0))
    return file.read()
