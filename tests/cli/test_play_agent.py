"""erl-play and `erl-data check --play`, on a user's own agent."""

import io
import json
import sys

import pytest

from erl.cli import data, play
from tests.agents.endpoint.playing import LOOK, chat
from tests.envs.playing import write_lines

AGENT = f"""
import json, os, sys, types, urllib.request

def solve(task, llm):
    messages = [{{"role": "user", "content": task["question"]}}]
    while True:
        body = json.dumps({{"model": llm.model, "messages": messages, "tools": [{LOOK!r}]}}).encode()
        request = urllib.request.Request(
            llm.base_url + "/chat/completions", body, {{"Authorization": "Bearer " + llm.api_key}}
        )
        message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        if not message.get("tool_calls"):
            return float(int(message["content"]) == 7)
        result = {{"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "seven"}}
        messages += [message, result, {{"role": "system", "content": "Answer."}}]

if __name__ == "__main__":
    given = [os.environ["OPENAI_" + name] for name in ("BASE_URL", "API_KEY", "MODEL")]
    print(solve(json.load(sys.stdin), types.SimpleNamespace(**dict(zip(("base_url", "api_key", "model"), given)))))
"""
FUNCTION = "env.options.function=agent.py:solve"
FIRST_INPUT = f"<s>tools:{json.dumps([LOOK])}<e><s>user:How many?<e><s>assistant:"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    chat().tokenizer.save_pretrained("model")
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "agent.py").write_text(AGENT)
    write_lines(tmp_path / "tasks.jsonl", [{"question": "How many?"}])

    def run(command, *words, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = command.main([*words, "env.name=agent", "env.train=tasks.jsonl", "model.name=./model"])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", [FUNCTION, f"env.options.command=[{sys.executable}, agent.py]"])
def test_each_call_shows_the_models_whole_input_and_takes_a_typed_reply(run, form):
    status, out, _ = run(play, "--json", form, typed='look {"at": "sky"}\n7\n')
    first, second, last = map(json.loads, out.splitlines())
    assert (status, first["input"], first["tools"]) == (0, FIRST_INPUT, [LOOK])
    assert second["input"].startswith(FIRST_INPUT + '<tool_call>\n{"name": "look", "arguments": {"at": "sky"}}')
    assert second["input"].endswith("<s>tool:seven<e><s>system:Answer.<e><s>assistant:")
    assert (last["turn"], last["reward"], last["success"]) == (2, 1, True)


def test_a_crash_is_shown_with_the_prompts_that_would_follow(run):
    status, out, _ = run(play, "--prompts", FUNCTION, typed="look\nmany\n")
    assert (status, out.count(FIRST_INPUT)) == (0, 1)
    assert "Failure at turn 2" in out
    assert "invalid literal" in out.partition("What the reflector is shown")[2]


def test_the_end_of_the_input_ends_the_play(run):
    status, out, _ = run(play, FUNCTION)
    assert (status, out.splitlines()[-1]) == (0, FIRST_INPUT)


def test_check_runs_the_agent_and_shows_its_first_input(run):
    status, out, _ = run(data, "check", "--play", "1", FUNCTION)
    assert (status, FIRST_INPUT in out, "crashed in 1: ValueError" in out) == (0, True, True)


def test_check_names_the_row_on_which_the_agent_never_calls(run, tmp_path):
    (tmp_path / "agent.py").write_text("def solve(task, llm):\n    return 0")
    status, _, err = run(data, "check", "--play", "1", FUNCTION)
    assert (status, "tasks.jsonl" in err, "without calling the model" in err) == (2, True, True)
