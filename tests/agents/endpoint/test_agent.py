"""How an agent is started, and the ways in which it ends."""

import asyncio
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import openai
import psutil
import pytest

import erl
from erl.envs.catalog import open_suites
from erl.types import End
from tests import needs
from tests.agents.endpoint.playing import Scripted, ask, endpoint, observe, play, play_many
from tests.processes import wait_until

ASK = """curl -sS "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \
-d '{"messages": [{"role": "user", "content": "hi"}]}'; echo"""
curl = needs.program("curl")


def returning(result):
    def agent(task, llm):
        ask(llm, "hi")
        if isinstance(result, BaseException):
            raise result
        return result

    return agent


def shell(script):
    return {"command": ["sh", "-c", script]}


def in_file(folder, source):
    (folder / "mine.py").write_text(source)
    return {"function": f"{folder}/mine.py:solve"}


def summary(attempt):
    return attempt.reward, attempt.success, attempt.feedback, attempt.metrics


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (True, (1.0, True, "", {"crashed": 0})),
        ((0.5, "Half."), (0.5, False, "Half.", {"crashed": 0})),
        (erl.Step(reward=0.2, success=True, metrics={"rows": 3}), (0.2, True, "", {"crashed": 0, "rows": 3})),
    ],
)
def test_a_function_returns_a_reward_a_pair_or_a_step(result, expected):
    assert summary(play(returning(result))) == expected


@pytest.mark.parametrize("result", [None, "1", (1, 2), {"reward": 1}])
def test_any_other_result_ends_the_run(result):
    with pytest.raises(erl.InputError, match=r"env\.options\.function: .* must return"):
        play(returning(result))


@pytest.mark.parametrize("error", [KeyError("sql"), SystemExit(3), asyncio.CancelledError()])
def test_a_crash_after_a_reply_is_a_failure_that_the_reflector_can_read(error):
    attempts = play_many(endpoint(returning(error)), Scripted(), [{}, {}])
    for attempt in attempts:
        assert (attempt.end, attempt.reward, len(attempt.calls), attempt.metrics) == (End.DONE, 0, 1, {"crashed": 1})
        assert attempt.feedback.startswith(type(error).__name__)


@pytest.mark.parametrize(
    ("agent", "reason"),
    [
        (lambda task, llm: 1 / 0, "crashed before it called the model: ZeroDivisionError"),
        (lambda task, llm: 1.0, "without calling the model"),
    ],
)
def test_what_the_model_cannot_have_caused_is_a_fault(agent, reason):
    attempt = play(agent)
    assert attempt.end is End.ERROR
    assert reason in attempt.feedback


def test_a_failing_sampler_ends_the_run_and_is_no_crash_of_the_agents():
    async def fail():
        raise erl.RunError("the server went away")

    with pytest.raises(erl.RunError, match="went away"):
        play(returning(1.0), Scripted(before_reply=fail))


def test_an_async_function_keeps_its_loop_and_its_client_between_collections():
    shared = openai.DefaultAsyncHttpxClient(trust_env=False)
    loops = set()

    async def agent(task, llm):
        loops.add(asyncio.get_running_loop())
        client = openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=shared, max_retries=0)
        await client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": "hi"}])
        return 1.0

    assert [play(agent).reward for _ in range(2)] == [1.0, 1.0]
    assert len(loops) == 1


def test_a_hung_async_function_is_cancelled():
    cancelled = threading.Event()

    async def agent(task, llm):
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert "timed out after 1 s" in play(agent, timeout=1).feedback
    assert cancelled.wait(600)


@pytest.mark.parametrize("serial", [False, True])
def test_an_agent_that_is_refused_for_ever_is_timed_out(serial):
    def stubborn(task, llm):
        while True:
            try:
                ask(llm, "x" * 2000)
            except openai.BadRequestError:
                continue

    assert "timed out" in play(stubborn, timeout=0.3, serial=serial).feedback


def test_the_time_that_sampling_takes_is_not_the_agents():
    assert play(returning(1.0), Scripted(before_reply=lambda: asyncio.sleep(4.5)), timeout=4).reward == 1


def test_the_loser_of_a_race_is_not_a_reply_that_the_agent_gave_up_on():
    async def agent(task, llm):
        async with openai.AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
            create = functools.partial(client.chat.completions.create, model=llm.model)
            racing = [asyncio.create_task(create(messages=[{"role": "user", "content": text}])) for text in "xy"]
            _, (loser,) = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            loser.cancel()
            await asyncio.wait([loser])
        return 1.0

    pauses = [600, 0.5]
    assert play(agent, Scripted(before_reply=lambda: asyncio.sleep(pauses.pop()))).reward == 1


@needs.package("agents")
@pytest.mark.parametrize(("chosen", "is_traced"), [(None, False), ("0", True)])
def test_a_framework_traces_nothing_unless_the_user_has_turned_that_on(monkeypatch, chosen, is_traced):
    from agents.tracing.provider import DefaultTraceProvider

    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    if chosen:
        monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", chosen)
    trace, _ = observe(lambda llm: DefaultTraceProvider().create_trace("episode"))  # this provider has no exporter
    assert (trace.export() is not None) == is_traced
    assert play(shell("""echo '{"fault": "'$OPENAI_AGENTS_DISABLE_TRACING'"}'""")).feedback == (chosen or "true")


def test_a_command_of_ours_ends_with_its_status_despite_a_thread_that_never_does():
    program = """
import atexit, concurrent.futures, sys, threading
from erl.cli.command import run_command
from erl.system.processes import signals
signals._EXIT_SECONDS = 1
atexit.register(print, "cleaned up")
sys.exit(run_command(lambda: concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait) and 3))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert (ended.returncode, ended.stdout) == (3, "cleaned up\n")
    assert ended.stderr == "Ending without the threads that were still running after 1 s.\n"


def test_serial_attempts_reach_the_sampler_in_an_order_that_timing_cannot_change():
    def agent(task, llm):
        for turn in "01":
            time.sleep(task["pause"])
            ask(llm, task["name"] + turn)
        return 1.0

    orders = []
    for pauses in ([0.1, 0, 0.05], [0, 0.1, 0]):
        sampler = Scripted(before_reply=lambda: asyncio.sleep(0))
        tasks = [{"name": name, "pause": pause} for name, pause in zip("xyz", pauses, strict=True)]
        play_many(endpoint(agent, serial=True), sampler, tasks)
        orders.append([prompt.removeprefix("<s>user:")[:2] for prompt in sampler.prompts])
    assert orders == [["x0", "y0", "z0", "x1", "y1", "z1"]] * 2


@curl
@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("echo 1; echo", (1.0, True, "", {"crashed": 0})),
        ("cat", (0.5, True, "é\n", {"crashed": 0, "n": 2})),
        ("echo oops >&2; exit 3", (0.0, False, "The agent exited with status 3. oops", {"crashed": 1})),
        ("""echo '{"fault": "No database."}'""", (0.0, False, "No database.", {})),
        ("""echo '{"fault": "No database."}'; exit 1""", (0.0, False, "No database.", {})),
        ("""echo '{"reward": 1, "feedback": null, "fault": null}'""", (1.0, True, "", {"crashed": 0})),
        ("""echo '{"reward": 1, "fault": ""}'""", (1.0, True, "", {"crashed": 0})),
        (
            "kill -9 $$",
            (0.0, False, "The agent's process was killed by signal 9, as happens when memory runs out.", {}),
        ),
    ],
)
def test_a_command_reads_its_task_and_prints_its_reward_last(last, expected):
    task = {"reward": 0.5, "success": True, "feedback": "é\n", "metrics": {"n": 2}}
    assert summary(play(shell(f"{ASK}; {last}"), task=task)) == expected


@pytest.mark.parametrize("line", ["done", "", '{"score": 1}', '{"reward": "1"}'])
def test_a_command_that_prints_no_reward_ends_the_run(line):
    with pytest.raises(erl.InputError, match=r"env\.options\.command: the last line"):
        play(shell(f"echo '{line}'"))


@curl
def test_no_more_commands_run_at_once_than_env_workers(tmp_path):
    alone = f"mkdir {tmp_path}/lock && {{ {ASK}; }} && rmdir {tmp_path}/lock && echo 1"
    attempts = play_many(endpoint(shell(alone), workers=1), Scripted(), [{}] * 4)
    assert [attempt.reward for attempt in attempts] == [1.0] * 4


def leaving_children(folder):
    """A script that starts a child, and one in a session of its own, and writes their ids down with its own."""
    return f"sleep 600 & a=$!; setsid sleep 600 & echo $$ $a $! > {folder}/new; mv {folder}/new {folder}/ids"


def survivors(folder):
    def alive(process):
        try:
            return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(alive, map(int, (folder / "ids").read_text().split())))


@pytest.mark.parametrize(("ending", "reason"), [("wait", "timed out"), ("echo 1", "without calling")])
def test_a_command_leaves_no_process_whether_it_hangs_or_ends(tmp_path, ending, reason):
    assert reason in play(shell(f"{leaving_children(tmp_path)}; {ending}"), timeout=4).feedback
    assert survivors(tmp_path) == []


def test_a_killed_trainer_leaves_no_process(tmp_path):
    words = ("sh", "-c", f"{leaving_children(tmp_path)}; wait")
    program = f"""
from concurrent.futures import Future
from erl.envs.programs.program import AgentCommand, Llm
AgentCommand({words}, "").in_process({{}}, Llm("", "", ""), Future())
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=needs.ROOT) as trainer:
        wait_until((tmp_path / "ids").exists, trainer)
        assert len(survivors(tmp_path)) == 3
        trainer.kill()
    wait_until(lambda: not survivors(tmp_path))


PLAIN_CLIENT = """
import json, os, signal, subprocess, urllib.request

def ask(llm):
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}]}).encode()
    headers = {"Authorization": f"Bearer {llm.api_key}"}
    opener = urllib.request.build_opener()
    opener.open(urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)).read()
"""


def test_a_function_in_a_process_may_use_signals_and_is_ended_with_its_children(tmp_path):
    source = f"""{PLAIN_CLIENT}
def solve(task, llm):
    ask(llm)
    print("noise")
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    subprocess.Popen(["sh", "-c", {leaving_children(tmp_path) + "; wait"!r}])
    while not os.path.exists("{tmp_path}/ids"):
        pass
    return task["reward"], str(os.getpid())
"""
    options = in_file(tmp_path, source)
    with pytest.raises(erl.InputError, match=r"env\.run_in=process"):
        play(options)
    attempt = play(options, run_in="process", task={"reward": 0.5})
    assert attempt.reward == 0.5
    assert int(attempt.feedback) != os.getpid()
    assert survivors(tmp_path) == []
    assert signal.getsignal(signal.SIGALRM) != signal.SIG_IGN


@curl
def test_a_proxy_in_the_environment_is_bypassed(tmp_path, monkeypatch):
    with socket.socket() as refusing:  # bound and not listening
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("NO_PROXY", "inside.example")
        function = in_file(tmp_path, f"{PLAIN_CLIENT}\ndef solve(task, llm):\n    ask(llm)\n    return 1")
        assert [play(agent).reward for agent in (function, shell(f"{ASK}; echo 1"))] == [1.0, 1.0]
    assert os.environ["no_proxy"] == "inside.example,127.0.0.1"


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({}, {}, "Set one of env.options.function and env.options.command"),
        ({"function": "json:dumps", "command": ["sh"]}, {}, "Set one of"),
        ({"function": "json:dumps"}, {}, r"two arguments, \(task, llm\)"),
        ({"command": "sh agent.sh"}, {}, "list of words"),
        ({"command": ["sh"]}, {"run_in": "inline"}, "env.run_in"),
    ],
)
def test_wrong_options_are_refused_before_a_model_loads(options, env, message):
    with pytest.raises(erl.InputError, match=message):
        endpoint(options, **env)


def test_a_missing_column_names_the_file_and_line(tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "hi"}) + "\n")
    overrides = ["env.name=agent", "env.options.command=[sh]", f"env.train={tmp_path}/tasks.jsonl"]
    (task,) = open_suites(erl.load_config(None, overrides).env, 0)["agent"].tasks("train")
    with pytest.raises(erl.InputError, match=r"tasks\.jsonl.*no column 'question'"):
        play(lambda task, llm: task["question"], task=task.data)
