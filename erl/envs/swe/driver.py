"""The program inside the sandbox: one JSON request a line in, one JSON answer a line out.

Its source is passed to the sandbox's own Python, so it keeps to the standard library of Python 3.7.
File contents travel as UTF-8 text with surrogate escapes, which keeps every byte.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

ROOT = "/testbed"
CANARY = "ERL_OUTSIDE_THE_SANDBOX"
MAX_FILE_BYTES = 4 << 20
MAX_CHANGES = 1000
MAX_PROCESSES = 256
_POLL_SECONDS = 0.05
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36

_original: dict[str, tuple[int, ...]] = {}


def surroundings() -> dict[str, Any]:
    """What tells this process's world from the trainer's."""
    with open("/proc/sys/kernel/random/boot_id") as boot, open("/proc/net/route") as routes:
        kernel = boot.read()
        routed = any(line.split()[0] not in ("Iface", "lo") for line in routes)
    namespaces = {kind: kernel + os.readlink("/proc/self/ns/" + kind) for kind in ("net", "pid", "mnt")}
    return {"namespaces": namespaces, "routed": routed, "first": os.getpid() == 1, "variables": CANARY in os.environ}


def run(command: str, seconds: float, memory: int, keep: int, stdin: str = "") -> dict[str, Any]:
    """Run to its end or to a limit, then end all that it started. Keeps the first and last `keep` bytes of output."""

    def restrain() -> None:
        os.nice(5)  # so that the loop below is not starved by what it watches
        for kind, limit in (resource.RLIMIT_DATA, memory), (resource.RLIMIT_FSIZE, memory), (resource.RLIMIT_CORE, 0):
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)

    reader, writer = os.pipe()
    process = subprocess.Popen(
        ["bash", "-c", command],
        stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
        stdout=writer,
        stderr=writer,
        cwd=ROOT if os.access(ROOT, os.X_OK) else "/",
        start_new_session=True,
        preexec_fn=restrain,
    )
    os.close(writer)
    if process.stdin:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(stdin.encode("utf-8", "surrogateescape"))
    output = bytearray()
    limit = ""
    watched = [reader, 0]
    started = checked = time.monotonic()
    while not limit and process.poll() is None:
        ready = select.select(watched, [], [], _POLL_SECONDS if reader in watched else 0.002)[0]
        if 0 in ready:  # the trainer has gone
            limit = "time"
        elif ready and not _read_into(output, reader, keep):
            watched.remove(reader)
        if not limit and time.monotonic() - checked >= _POLL_SECONDS:
            checked = time.monotonic()
            limit = "time" if checked - started > seconds else _exceeded(memory)
    _end_all(process)
    while select.select([reader], [], [], 0)[0] and _read_into(output, reader, keep):
        pass
    os.close(reader)
    return {"output": output.decode("utf-8", "replace"), "status": process.returncode, "limit": limit}


def _read_into(output: bytearray, reader: int, keep: int) -> bool:
    chunk = os.read(reader, 1 << 16)
    output += chunk
    del output[keep : max(keep, len(output) - keep)]
    return bool(chunk)


def _descendants() -> dict[int, int]:
    """Resident bytes by process id. Orphans are among them, as this process adopts them."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[21]) * resource.getpagesize()))
    found = {}
    parents = [os.getpid()]
    while parents:
        for child, size in children.pop(parents.pop(), []):
            found[child] = size
            parents.append(child)
    return found


def _exceeded(memory: int) -> str:
    sizes = _descendants()
    return "process" if len(sizes) > MAX_PROCESSES else "memory" if sum(sizes.values()) > memory else ""


def _end_all(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    while True:
        survivors = _descendants()
        if not survivors:
            return
        for survivor in survivors:
            with contextlib.suppress(OSError):
                os.kill(survivor, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _inside(path: str) -> str:
    full = os.path.realpath(os.path.join(ROOT, path))
    if not (full + "/").startswith(ROOT + "/"):
        raise ValueError(f"it is outside {ROOT}")
    if os.path.exists(full) and not os.path.isfile(full):
        raise ValueError("it is a folder" if os.path.isdir(full) else "it is not a plain file")
    return full


def read(path: str) -> str:
    with open(_inside(path), "rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MB")
    return content.decode("utf-8", "surrogateescape")


def write(path: str, text: str | None) -> None:
    """None deletes the file."""
    if text is None:
        return os.remove(os.path.join(ROOT, path))
    full = _inside(path)
    content = text.encode("utf-8", "surrogateescape")
    os.makedirs(os.path.dirname(full), exist_ok=True)
    with open(full, "wb") as file:
        file.write(content)
    # Bytecode is trusted by size and whole seconds, which a quick edit may leave as they were.
    folder, name = os.path.split(full)
    with contextlib.suppress(OSError):
        for cached in os.scandir(os.path.join(folder, "__pycache__")):
            if cached.name.startswith(name[:-2]):
                os.remove(cached.path)


def _files() -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__", ".pytest_cache", ".mypy_cache")]
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                found[path[len(ROOT) + 1 :]] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return found


def begin() -> list[str]:
    """Drop the history, whose later commits hold the fix, and note the files as they are. Returns their paths."""
    if os.path.isdir(ROOT + "/.git"):
        shutil.rmtree(ROOT + "/.git")
    _original.update(_files())
    return sorted(_original)


def changes() -> dict[str, bool]:
    """For each path that was touched since `begin`, whether it still exists."""
    now = _files()
    paths = sorted(path for path in {*now, *_original} if now.get(path) != _original.get(path))
    return {path: path in now for path in sorted(paths, key=lambda path: path not in _original)[:MAX_CHANGES]}


def main() -> None:
    report = surroundings()
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # commands cannot open this process's memory or pipes
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a namespace's first process gets only signals that it handles
    print(json.dumps({"result": report}), flush=True)
    operations: dict[str, Any] = {"run": run, "read": read, "write": write, "begin": begin, "changes": changes}
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = {"result": operations[request.pop("operation")](**request)}
        except (OSError, ValueError) as error:
            answer = {"refusal": getattr(error, "strerror", None) or str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
