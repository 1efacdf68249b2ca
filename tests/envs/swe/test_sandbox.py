import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from erl.envs.runtime.checks import EnvFault
from erl.envs.swe import sandbox
from erl.errors import InputError
from tests import needs

pytestmark = needs.program("bwrap")


def shell(env, command):
    return env.step(f"shell:\n```\n{command}\n```").observation


def container(repositories, *extra, shared=()):
    """A container command of the kind a user names: the repository is already at /testbed, history and all."""
    folder = repositories / "acme__calc-1"
    words = ["bwrap", "--unshare-all", *(f"--share-{kind}" for kind in shared), "--proc", "/proc", "--dev", "/dev"]
    words += ["--tmpfs", "/tmp", "--tmpfs", "/testbed", "--ro-bind", f"{repositories}/{{instance_id}}/repo", "/image"]
    for path in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):
        words += ["--ro-bind-try", path, path]
    words += ["--ro-bind", str(folder / "venv"), "/venv", *extra, "--setenv", "PATH", "/venv/bin:/usr/bin:/bin"]
    return shlex.join([*words, "sh", "-c", 'cp -R /image/. /testbed && exec "$@"', "sh"])


def test_a_listener_on_this_machine_cannot_be_reached(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"exec 3<>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert subprocess.run(["bash", "-c", connect]).returncode == 0
        assert "Connection refused" in shell(start(), connect)


def test_the_users_files_and_variables_the_history_and_the_answers_are_out_of_sight(start, tmp_path, monkeypatch):
    monkeypatch.setenv("USER_SECRET", "marigold")
    (tmp_path / "notes.txt").write_text("marigold")
    env = start()
    assert "marigold" not in shell(env, f"env; cat /proc/*/environ {tmp_path}/notes.txt")
    for path in (tmp_path / "tasks.jsonl", needs.ROOT / "setup.cfg", "/testbed/.git"):
        assert shell(env, f"test -e {path}") == "[exit status 1]"
    assert shell(env, "grep -rlE 'a \\+ b|test_hidden' /testbed /original") == "[exit status 1]"
    assert "/original/calc/__init__.py" in shell(env, "grep -rl 'a - b' /original")


def test_only_the_sandboxs_own_folders_can_be_written(start, repositories):
    env = start()
    places = "/ /usr /venv /original /dev /proc/sys/kernel/hostname /tmp /dev/shm /testbed"
    assert shell(env, f"for p in {places}; do test -w $p && echo $p; done") == "/tmp\n/dev/shm\n/testbed"
    assert shell(env, "grep CapEff /proc/self/status").endswith("0" * 16)
    assert shell(env, "rm -r calc tests; ls") == "setup.cfg"
    assert (repositories / "acme__calc-1/repo/calc/__init__.py").exists()


def test_a_slow_command_is_stopped_and_leaves_no_process(start):
    env = start(command_seconds=1)
    assert shell(env, "echo begun; setsid sleep 60 & sleep 60") == "begun\n[stopped after 1 seconds]"
    assert shell(env, "sleep 60 & echo done") == "done"
    assert "sleep" not in shell(env, "cat /proc/[0-9]*/comm")


def test_endless_output_is_cut_to_its_ends(start):
    env = start(output_characters=200, command_seconds=0.5)
    assert len(shell(env, "yes")) <= 200
    counted = shell(start(output_characters=200), "seq 100000")
    assert counted.startswith("1\n2\n")
    assert counted.endswith("\n100000")


def test_memory_files_and_processes_are_limited(start):
    env = start(memory_mb=64)
    assert "MemoryError" in shell(env, "python -c 'bytearray(100 << 20)'")
    several = "for n in 1 2 3; do python -c 'import time; held = b\"x\" * (30 << 20); time.sleep(30)' & done; wait"
    assert shell(env, several) == "[stopped: more than 64 MB of memory]"
    assert "No space left" in shell(env, "for n in 1 2; do head -c 40M /dev/zero > /tmp/$n; done")
    assert shell(start(), "for n in $(seq 300); do sleep 30 & done; wait").endswith("[stopped: too many processes]")


def test_a_command_cannot_end_the_program_that_runs_it(start):
    env = start()
    shell(env, "kill -INT $PPID; kill -KILL $PPID")
    assert shell(env, "echo alive") == "alive"


def test_the_sandbox_ends_with_a_killed_trainer(repositories):
    program = f"""
import pathlib
from erl.envs.swe import sandbox
box = sandbox.Sandbox(sandbox.bubblewrap(pathlib.Path({str(repositories)!r}) / "acme__calc-1", 1 << 28),
                      setup="", memory=1 << 28, start_seconds=60)
print(box._process.pid, flush=True)
box.run("sleep 60", 60)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        status = Path(f"/proc/{int(trainer.stdout.readline())}/cmdline")
        assert b"bwrap" in status.read_bytes()
        trainer.kill()
    deadline = time.monotonic() + 20
    while subprocess.run(["grep", "-qs", "bwrap", status]).returncode == 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_user_who_is_not_root_gets_a_working_sandbox(start, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "--unshare-user" in sandbox._identity()[0]
    env = start()
    assert shell(env, "test -w /proc/sys/kernel/hostname") == "[exit status 1]"
    assert sum(env.step(reply).reward for reply in env.expert()) == 1


def test_a_container_command_takes_the_place_of_bubblewrap(start, repositories):
    env = start(container=container(repositories, "--clearenv"))
    assert shell(env, "ls -A") == "calc\nsetup.cfg\ntests"
    assert sum(env.step(reply).reward for reply in env.expert()) == 1


def test_losing_the_sandbox_is_a_loss_and_not_a_fault(start, repositories):
    last = start(container=container(repositories, "--clearenv")).step("shell: kill -KILL $PPID")
    assert (last.done, last.reward, last.success) == (True, 0, False)


def test_a_sandbox_that_is_killed_from_outside_is_a_fault(start):
    env = start()
    (driver,) = psutil.Process(env._sandbox._process.pid).children()
    driver.kill()
    with pytest.raises(EnvFault, match="killed by signal 9"):
        env.step("shell: ls")


def test_a_container_command_that_isolates_too_little_is_refused(start, repositories, tmp_path):
    cases = {
        "a network and your processes and your files": "env",
        "give the model a network\\.": container(repositories, "--clearenv", shared=["net"]),
        "give the model your environment variables": container(repositories),
        "can see .*tasks.jsonl": container(repositories, "--clearenv", "--ro-bind", str(tmp_path), str(tmp_path)),
        "did not start: no such image": "sh -c 'echo no such image >&2'",
        "'no-such-engine' is not on PATH": "no-such-engine run {swe_gym_image}",
        "no placeholder {image}": "env {image}",
    }
    for message, command in cases.items():
        with pytest.raises(InputError, match=message):
            start(prepare=True, container=command)


def test_without_a_sandbox_nothing_starts(make_suite, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"only in a sandbox.*apt install bubblewrap"):
        make_suite().tasks("train")


def test_a_bubblewrap_that_may_not_run_is_refused_with_its_reason(start, monkeypatch, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="did not start: No permissions"):
        start(prepare=True)
