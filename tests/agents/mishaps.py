"""Five kinds of user code, each of which meets the mishap that its task names. Run as a program, it is the command."""

import json
import os
import signal
import socket
import sys
import time
import urllib.request

import erl

TOO_LONG = "x" * 2000


def meet(task, reply):
    """The reward, if it comes to one."""
    match task["mishap"]:
        case "unreadable":
            return float(reply)
        case "bug":
            raise RuntimeError("something broke")
        case "outage":
            with socket.socket() as unheard:  # bound and not listening
                unheard.bind(("127.0.0.1", 0))
                try:
                    socket.create_connection(unheard.getsockname())
                except OSError as error:
                    raise ExceptionGroup("tools", [LookupError("no rows")]) from error
        case "kill":
            os.kill(os.getpid(), signal.SIGTERM)
        case "hang":
            time.sleep(30)
        case "nan":
            return float("nan")
        case "no reward":
            return "well done"
    return 0.5


class Game(erl.Env):
    def reset(self, task):
        self.task = task
        return erl.Start("", "Go.")

    def step(self, text):
        if self.task["mishap"] == "context":
            return erl.Step(TOO_LONG)
        return erl.Step(reward=meet(self.task, text), done=True)


class GameWithTool(Game):
    def reset(self, task):
        self.task = task
        return erl.Start("", "Go.", tools=[self.look])

    def look(self, at: str):
        return super().step(at)

    def step(self, text):
        return erl.Step(done=True)


def reward(reply, task):
    return meet(task, reply)


def solve(task, llm):
    return _act(task, llm.base_url, llm.api_key)


def _act(task, url, key):
    def ask(text):
        body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
        request = urllib.request.Request(f"{url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
        with urllib.request.build_opener().open(request, timeout=task.get("patience")) as answer:
            return json.load(answer)["choices"][0]["message"]["content"]

    try:
        reply = ask("Go.")
    except TimeoutError:
        return 0.0
    if task["mishap"] == "context":
        ask(TOO_LONG)
    return meet(task, reply)


if __name__ == "__main__":
    print(json.dumps(_act(json.load(sys.stdin), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"])))
