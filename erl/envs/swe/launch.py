"""The command that starts a task's sandbox: bubblewrap's, or the user's container command."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from erl.envs.swe.driver import CANARY, ROOT
from erl.errors import InputError, suggest

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs")
_NOBODY = "65534"
_CAP_SYS_ADMIN = 21
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_FILL = f"""\
echo '127.0.0.1 localhost testbed' > /tmp/.hosts
echo "agent:x:$(id -u):$(id -g)::/tmp:/bin/bash" > /tmp/.passwd
shopt -s dotglob extglob
cp -RP --preserve=timestamps /original/!(.git) {ROOT} && chmod -R u+w {ROOT}/*"""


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
