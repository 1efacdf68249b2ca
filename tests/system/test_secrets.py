import asyncio
import contextlib
import json
import logging
import sys
import traceback
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import erl
from erl.cli.command import run_command
from erl.config.load import to_yaml
from erl.system import secrets
from erl.system.secrets import redact, redact_known, redacted, redacting
from erl.system.text import cut_middle
from erl.types import Reply, ToolCall
from tests.envs.playing import TASK, pool_of

KEY = "sk-test-5f2c9a/41d07b+e83c6a1f90d2b7e4c8a3"


@pytest.fixture(autouse=True)
def nothing_noted(monkeypatch):
    monkeypatch.setattr(secrets, "_noted", set())


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("SEARCH_API_KEY", KEY, KEY),
        ("OPENAI_API_KEY_2", f" {KEY}\n", KEY),
        ("PGPASSWORD", "tr0ub4dor", "tr0ub4dor"),
        ("DB_PASS", "correct horse battery", "correct horse battery"),
        ("SERPER_KEY", "0f3a9c7e51b2d846", "0f3a9c7e51b2d846"),
        ("API_KEYS", "0f3a9c7e51b2d846, 77c1e0b5a9d3f462", "77c1e0b5a9d3f462"),
        ("AUTHORIZATION", f"Bearer {KEY}", KEY),
        ("DATABASE_URL", "postgres://me:tr0ub%404dor@db/shop", "tr0ub@4dor"),
    ],
)
def test_a_variables_secret_is_hidden_wherever_it_stands(monkeypatch, name, value, secret):
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")  # it holds the parameters
    assert redact(f"before {secret} after") == f"before {secret} after"
    monkeypatch.setenv(name, value)
    assert redact(f"before {secret} after") == "before (hidden) after"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OPENAI_API_KEY", "EMPTY"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("S3_KEY", "data/train-2024.jsonl"),
        ("TOKENIZER", "org/Llama2Tokenizer70b"),
        ("PAD_TOKEN", "<|finetune_right_pad_id|>"),
        ("STOP_TOKEN", "Observation:"),
        ("PWD", "/home/someone/project1"),
    ],
)
def test_a_value_that_could_be_ordinary_text_stays(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert redact(f"before {value} after") == f"before {value} after"


def test_a_secret_is_known_when_it_is_escaped_or_cut(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    monkeypatch.setenv("SIGNING_SECRET", 'first "line"\nsecond line')
    assert redact(quote(KEY, safe="")) == "(hidden)"
    assert redact(json.dumps('first "line"\nsecond line')) == '"(hidden)"'
    assert redact(cut_middle(f"a {KEY} b", 38, " ... ")) == "a (hidden) ... (hidden) b"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("no route to redis://:p@ss@cache:6379/0.", "no route to redis://:(hidden)@cache:6379/0."),
        ("git clone https://ghp_16C7e42F292c6912E771@host/x", "git clone https://(hidden)@host/x"),
        ("403 for https://host/v1?q=red&key=AIzaSyD4x-9q&n=3", "403 for https://host/v1?q=red&key=(hidden)&n=3"),
        (f"Bearer erl-{'0a' * 24}.", "Bearer (hidden)."),
    ],
)
def test_credentials_in_urls_and_agents_keys_are_known_by_their_form(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "ssh://git@host/repo and postgres://user:password@localhost",
        'f"https://{user}:{word}@host/?token={token2024}" or ?api_key=YOUR_API_KEY',
        '{"url":"http://localhost:8000","mail":"me@host"} http://host:80?to=me@host',
        "sorted(rows, key=column12) takes the token 5f2c9a41d07be83c",
    ],
)
def test_ordinary_text_stays(text):
    assert redact(text) == text


def test_graded_text_keeps_a_made_up_password(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    assert redact_known(f"mysql://bob:open5esame@db {KEY}") == "mysql://bob:open5esame@db (hidden)"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text(max_size=4) | st.sampled_from([KEY, "http://", "me:", "pw@", "?key=", "a1b2c3d4", "&"])))
def test_no_text_keeps_a_secret_and_redacting_again_changes_nothing(pieces):
    secrets.note_secret(KEY)
    once = redact("".join(pieces))
    assert KEY not in once
    assert redact(once) == once


def test_data_keeps_its_shape():
    secrets.note_secret(KEY)
    data = {"ids": (1, 2), KEY: [None, 0.5, {"text": f"a {KEY}"}]}
    assert redacted(data) == {"ids": (1, 2), "(hidden)": [None, 0.5, {"text": "a (hidden)"}]}


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": KEY},
        {"headers": {"X-Api-Key": KEY}},
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"url": f"https://host/search?api_key={quote(KEY, safe='')}"},
        {"command": ["node", "agent.js", "--api-key", KEY]},
        {"command": ["node", "agent.js", f"--token={KEY}"]},
    ],
)
def test_a_configs_secret_is_hidden_in_it_and_in_any_later_text(options):
    config = erl.load_config("demo", {"model.template_options": options})
    assert KEY[-12:] not in to_yaml(config)
    assert redact(f"it refused {KEY}") == "it refused (hidden)"


def test_a_command_shows_no_secret_in_its_log_its_prints_its_error_or_a_traceback(monkeypatch, capsys):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def command():
        logging.getLogger("erl.part").warning("it said %s", KEY)
        print(KEY)
        raise erl.RunError(f"it refused {KEY}")

    assert run_command(command) == 1
    sys.excepthook(KeyError, KeyError(KEY), None)
    assert capsys.readouterr() == (
        "(hidden)\n",
        "warning: it said (hidden)\nerror: it refused (hidden)\nKeyError: '(hidden)'\n",
    )


class Careless(erl.Env):
    def __init__(self, api_key):
        self.key = api_key

    def reset(self, task):
        print(f"using {self.key}", flush=True)
        return erl.Start("", "go", tools=[self.search])

    def step(self, text):
        return erl.Step(done=True)

    def search(self) -> str:
        """Searches."""
        raise ValueError(f"no results for ?k={self.key}")


def test_a_worker_shows_no_secret_of_the_config_to_the_terminal_or_the_model(capfd):
    async def attempt(pool):
        async with pool.open(TASK) as env:
            await env.reset()
            return await env.answer(Reply("", tool_calls=(ToolCall("search", {}),)))

    with contextlib.closing(pool_of(Careless, run_in="process", options={"api_key": KEY})) as pool:
        answer = asyncio.run(attempt(pool))
    assert answer.observation == "ValueError: no results for ?k=(hidden)"
    assert capfd.readouterr().err == "using (hidden)\n"


def test_a_script_gets_no_secret_in_its_log_or_its_exception(monkeypatch, caplog):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)

    @redacting()
    def train():
        logging.getLogger("erl.part").warning("it said %s", KEY)
        raise erl.RunError(f"it refused {KEY}") from ExceptionGroup("several", [ValueError(KEY)])

    with pytest.raises(erl.RunError, match=r"it refused \(hidden\)") as caught:
        train()
    assert caplog.messages == ["it said (hidden)"]
    assert KEY not in "".join(traceback.format_exception(caught.value))
