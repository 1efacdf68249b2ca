"""A task's sandbox, seen from the trainer, and what starts it: bubblewrap, or the user's container command."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import shlex
import shutil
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
from erl.envs.swe.driver import CANARY, ROOT
from erl.errors import InputError, suggest
from erl.system.processes.keeper import kill_group

_START = 'exec "$(command -v /usr/bin/python3 || command -v python3)" -I -S -c "$0"'
_GRACE_SECONDS = 20.0
_MAX_ANSWER_BYTES = 64 << 20

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
_NOBODY = "65534"
_CAP_SYS_ADMIN = 21
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_FILL = f"""\
echo '127.0.0.1 localhost testbed' > /tmp/.hosts
echo "agent:x:$(id -u):$(id -g)::/tmp:/bin/bash" > /tmp/.passwd
shopt -s dotglob extglob
cp -RP --preserve=timestamps /original/!(.git) {ROOT} && chmod -R u+w {ROOT}/*"""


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


@dataclass(frozen=True)
class Launch:
    words: tuple[str, ...]  # the program to run inside is added after these
    variables: dict[str, str]  # of the launcher itself
    fill: str  # a shell line that puts the repository at ROOT
    activate: str  # a shell line that comes before every command


def container(command: str, instance_id: str) -> Launch:
    values = _placeholders(instance_id)
    words = [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in shlex.split(command)]
    activate = "if [ -d /opt/miniconda3/envs/testbed ]; then source /opt/miniconda3/bin/activate testbed; fi"
    # The engine's client needs the user's variables. The canary shows whether it passes them on.
    return Launch(tuple(words), {**os.environ, CANARY: "1"}, f"cd {ROOT}", activate)


def _placeholders(instance_id: str) -> dict[str, str]:
    return {
        "instance_id": instance_id,
        "swe_gym_image": f"docker.io/xingyaoww/sweb.eval.x86_64.{instance_id.replace('__', '_s_').lower()}:latest",
        "swe_bench_image": f"docker.io/swebench/sweb.eval.x86_64.{instance_id.replace('__', '_1776_').lower()}:latest",
    }


def require_launcher(command: str | None, key: str) -> None:
    """Refuse at once when the program that would start a sandbox is missing. `key` is that of the options."""
    if command is None:
        if shutil.which("bwrap") is None:
            raise InputError(
                "swe runs the model's commands only in a sandbox, and bwrap is not on PATH. "
                f"Install bubblewrap (apt install bubblewrap), or name a container command in {key}.container."
            )
        return
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"{key}.container: {error}.") from error
    for name in _PLACEHOLDER.findall(command):
        if name not in _placeholders(""):
            raise InputError(f"{key}.container: no placeholder {{{name}}}. {suggest(name, _placeholders(''))}")
    if not words or shutil.which(words[0]) is None:
        raise InputError(
            f"{key}.container: {''.join(words[:1])!r} is not on PATH, and swe runs the model's commands only in a "
            "sandbox. Install it, or set the key to null to use bubblewrap."
        )


def bubblewrap(folder: Path, memory: int) -> Launch:
    """A sandbox of the system's programs, `folder/venv`, and a copy of `folder/repo` that lives in memory."""
    namespaces, prefix = _identity()
    words = [shutil.which("bwrap") or "bwrap", *namespaces, "--as-pid-1", "--hostname", "testbed"]
    for path in _SYSTEM:
        words += _mount(Path(path), Path(path)) if os.path.exists(path) else []
    words += ["--symlink", "/tmp/.hosts", "/etc/hosts", "--symlink", "/tmp/.passwd", "/etc/passwd"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for path in ("/tmp", "/dev/shm", ROOT):
        words += ["--perms", "1777", "--size", str(memory), "--tmpfs", path]
    words += ["--ro-bind", str(folder / "repo"), "/original"]
    if (folder / "repo" / ".git").is_dir():
        words += ["--tmpfs", "/original/.git", "--remount-ro", "/original/.git"]
    for source, target in _python_mounts(folder / "venv"):
        words += _mount(source, target)
    for path in ("/proc", "/dev", "/"):
        words += ["--remount-ro", path]
    variables = {
        "PATH": "/venv/bin:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": f"{ROOT}:{ROOT}/src",
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        "OMP_NUM_THREADS": "1",
    }
    return Launch((*words, "--chdir", "/", *prefix), variables, _FILL, "")


def _mount(source: Path, target: Path) -> list[str]:
    # Parents that bubblewrap makes by itself are closed to every user but their owner.
    parents = [word for parent in reversed(target.parents[:-1]) for word in ("--dir", str(parent))]
    return [*parents, "--ro-bind", str(source), str(target)]


def _identity() -> tuple[list[str], list[str]]:
    """bubblewrap's flags for namespaces and capabilities, and a command to run the inner program through."""
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    if os.geteuid() != 0 or not (capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1):
        return ["--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"], []
    # In a user namespace root would still own the machine's /dev/null and /etc files, so it becomes nobody.
    flags = [f"--unshare-{kind}" for kind in ("ipc", "pid", "net", "uts", "cgroup-try")]
    flags += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return flags, ["setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups", "--inh-caps=-all"]


def _python_mounts(venv: Path) -> list[tuple[Path, Path]]:
    """The virtual environment and the Python that it links to, also at their own paths, which their files name."""
    if not venv.is_dir():
        return []
    python = venv / "bin" / "python"
    if not python.exists():
        raise InputError(f"{python} is missing, or links to a Python that has gone. Make {venv} again.")
    installation = python.resolve().parent.parent
    if Path.home().resolve().is_relative_to(installation):
        raise InputError(f"{python} is installed straight in {installation}, which the sandbox must not see.")
    mounts = {Path("/venv"): venv, venv: venv, venv.resolve(): venv, installation: installation}
    settings = venv / "pyvenv.cfg"
    if settings.is_file() and (home := re.search(r"^home = (.+)$", settings.read_text(), re.MULTILINE)):
        mounts[Path(home[1]).parent] = installation
    return [(source, target) for target, source in mounts.items() if target.parts[1:2] not in ((), ("usr",))]
