"""One running sandbox, seen from the trainer."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.endings import killing_signal
from erl.envs.swe import driver
from erl.envs.swe.launch import Launch
from erl.errors import InputError
from erl.system.processes.keeper import kill_group

_START = 'exec "$(command -v /usr/bin/python3 || command -v python3)" -I -S -c "$0"'
_GRACE_SECONDS = 20.0
_MAX_ANSWER_BYTES = 64 << 20


class SandboxLost(Exception):
    """The sandbox did not start, has died, or has stopped answering."""


class Refusal(Exception):
    """One operation failed, such as reading a file that is not there. The sandbox lives on."""


@dataclass(frozen=True)
class Outcome:
    output: str
    status: int
    limit: str  # the one that stopped the command: time, memory or process; else empty


class Sandbox:
    """A private copy of a repository at /testbed, which is gone once this is closed or the trainer dies."""

    def __init__(self, launch: Launch, *, setup: str, memory: int, start_seconds: float) -> None:
        self._preamble = f"{launch.activate}\n{setup}\n"
        self._memory = memory
        self._out_of_reach: bool | None = None  # of the model's commands; None until it has started
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (lives until `close`)
        # Its own session keeps Ctrl-C and the terminal away from it. It ends when its input closes.
        self._process = subprocess.Popen(
            [*launch.words, "bash", "-c", _START, Path(driver.__file__).read_text()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=launch.variables,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        self._requests = self._process.stdin
        self._answers = self._process.stdout
        try:
            inside = self._receive(start_seconds)
            _require_isolation(inside, launch.words[0])
            self._out_of_reach = inside["first"]  # a namespace's first process gets no signal from within
            if (filled := self.run(launch.fill, start_seconds)).status:
                raise SandboxLost(f"the repository is not at {driver.ROOT}: {filled.output.strip()[-500:]}")
        except BaseException:
            self.close()
            raise

    def run(self, command: str, seconds: float, *, keep: int = 1 << 16, stdin: str = "") -> Outcome:
        """Run a shell command in /testbed. Of its output, the first and the last `keep` bytes are kept."""
        arguments = {"command": self._preamble + command, "seconds": seconds, "keep": keep, "stdin": stdin}
        return Outcome(**self._ask("run", seconds, memory=self._memory, **arguments))

    def read(self, path: str) -> str:
        return self._ask("read", path=path)

    def write(self, path: str, text: str | None) -> None:
        """None deletes the file."""
        self._ask("write", path=path, text=text)

    def begin(self) -> list[str]:
        """Remove the history and start to track changes. Returns the repository's files."""
        return self._ask("begin", 60)

    def changes(self) -> dict[str, bool]:
        """For each path that was touched since `begin`, whether it still exists."""
        return self._ask("changes", 60)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._requests.close()
        self._answers.close()
        try:
            self._process.wait(timeout=_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            kill_group(self._process.pid)
            self._process.wait()
        self._errors.close()

    def _ask(self, operation: str, wait: float = 0, /, **arguments: Any) -> Any:
        try:
            self._requests.write(json.dumps({"operation": operation, **arguments}).encode() + b"\n")
            self._requests.flush()
        except BrokenPipeError as error:
            raise self._death() from error
        return self._receive(wait + _GRACE_SECONDS)

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        line = bytearray()
        poller = select.poll()  # `select` fails on descriptors past 1023, which hundreds of attempts reach
        poller.register(self._answers, select.POLLIN)
        while not line.endswith(b"\n"):
            if len(line) > _MAX_ANSWER_BYTES or not poller.poll(1000 * max(0, deadline - time.monotonic())):
                raise SandboxLost(f"no answer in {seconds:g} seconds")
            if not (chunk := os.read(self._answers.fileno(), 1 << 20)):
                raise self._death()
            line += chunk
        try:
            answer = json.loads(line)
            if "refusal" in answer:
                raise Refusal(answer["refusal"])
            return answer["result"]
        except (ValueError, TypeError, KeyError) as error:
            raise SandboxLost(f"it wrote {bytes(line[:200])!r} in place of an answer") from error

    def _death(self) -> EnvFault | SandboxLost:
        """A kill that the model's commands cannot have dealt is a fault."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(_GRACE_SECONDS)
            if self._out_of_reach is not None and (status < 0 or self._out_of_reach) and killing_signal(status):
                return EnvFault(f"The sandbox was killed by signal {killing_signal(status)}.")
        self._errors.seek(max(0, os.fstat(self._errors.fileno()).st_size - 500))
        return SandboxLost(self._errors.read().decode(errors="replace").strip() or "it ended without a word")


def _require_isolation(inside: dict[str, Any], program: str) -> None:
    ours = driver.surroundings()["namespaces"] if sys.platform == "linux" else {}
    shared = {kind for kind, namespace in inside["namespaces"].items() if namespace == ours.get(kind)}
    leaks = {
        "a network": "net" in shared or inside["routed"],
        "your processes": "pid" in shared,
        "your files": "mnt" in shared,
        "your environment variables": inside["variables"],
    }
    if found := [name for name, leaking in leaks.items() if leaking]:
        raise InputError(
            f"The container command ({program} ...) is no sandbox: it would give the model {' and '.join(found)}. "
            "For Docker or Podman use `run --rm -i --network none IMAGE`."
        )
