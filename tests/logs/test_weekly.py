"""What examples/weekly.sh does with the verdict of `erl-eval`. `studies/logs wrong` runs it with the real commands."""

import os
import subprocess

import psutil

from tests import needs
from tests.processes import wait_until

STAND_INS = {
    "erl-data": "",
    "erl-train": 'mkdir -p "${4#run.dir=}/model"',
    "erl-eval": 'echo "$@"; exit "$VERDICT"',
    "erl-export": 'mkdir -p "$2"; printf "Serve it with:\\n  A=1 vllm serve %q --tool-call-parser hermes\\n" "$2"',
    "date": 'echo "$WEEK"',
    "vllm": 'echo "$@"; while sleep 0.05; do :; done',
}


def test_only_a_better_model_replaces_the_live_one_and_its_server(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    agent = tmp_path / "my agent"
    servers = []

    def week(name, verdict):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "AGENT": agent, "WEEK": name, "VERDICT": verdict}
        command = [needs.ROOT / "examples" / "weekly.sh", "logs.jsonl", "env.eval=known.jsonl"]
        status = subprocess.run(command, env=variables | {"MODEL": "start"}, timeout=60).returncode
        if not status:
            servers.append(psutil.Process(int((agent / "server.pid").read_text())))
            served = f"serve {agent}/models/{name} --tool-call-parser hermes --served-model-name agent"
            wait_until(lambda: (agent / "server.log").read_text().startswith(served), seconds=60)
        return status, (agent / "runs" / name / "gate.json").read_text()

    def is_serving(server):
        return server.is_running() and server.status() != psutil.STATUS_ZOMBIE

    try:
        status, asked = week("one", verdict="1")
        assert (status, (agent / "live").exists()) == (1, False)
        assert "env.eval=known.jsonl --against start --min-gain 0.05" in asked
        assert week("two", verdict="0")[0] == 0
        status, asked = week("three", verdict="1")
        assert f"--against {agent}/live" in asked
        assert (status, (agent / "live").resolve().name, is_serving(servers[0])) == (1, "two", True)
        assert week("four", verdict="0")[0] == 0
        assert ((agent / "live").resolve().name, list(map(is_serving, servers))) == ("four", [False, True])
    finally:
        for server in filter(is_serving, servers):
            server.kill()
