"""ERL steps of each agent of examples/frameworks, on the pinned frameworks of a virtual environment of their own."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from erl.models.weights.shards import write_tensors
from erl.runs.history import episode_steps, read_episodes, read_metrics
from tests import needs, tiny

HERE = Path(__file__).parent
EXAMPLES = needs.ROOT / "examples" / "frameworks"
FRAMEWORKS = needs.ROOT / ".venv" / "agents"

pytestmark = pytest.mark.skipif(not FRAMEWORKS.exists(), reason=f"{FRAMEWORKS}, which .ci/run makes, is missing")

TEMPLATE = """\
{% if tools %}<start>tools
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<end>{% endif %}
{% for message in messages %}<start>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>
{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
</tool_call>{% endfor %}<end>{% endfor %}
{% if add_generation_prompt %}<start>assistant
{% endif %}"""
SQL = "SELECT price FROM products"
PRICE, WRONG = 7391, 5
PROSE = "Let me think."  # on which an agent that asked for a form would crash


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def forced(name, **arguments):
    """The end of a call. The model cannot begin one, so only the grammar makes a call of this."""
    return call(name, **arguments).partition('"name": "')[2]


def fields(**values):
    """As DSPy asks for them."""
    return "\n\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in values.items())


def react(name, **arguments):
    return fields(next_thought="So.", tool_calls=json.dumps({"tool_calls": [{"name": name, "args": arguments}]}))


def answers(form):
    return [form(PRICE), form(WRONG)]


def example(name):
    return {"env.options.function": f"{EXAMPLES}/{name}"}


QUERY = call("query", sql=SQL)
FORCED_QUERY = forced("query", sql=SQL)
IN_TEXT = [QUERY, *answers("It is {}.".format)]
LONGER = {"train.steps": 4}  # until a retry wins, and so is distilled
AGENTS = {  # how each is run, and the replies from which its model draws
    "langchain": (example("on_langchain.py:solve"), IN_TEXT),
    "langchain-by-tool": (
        example("on_langchain.py:solve_by_tool") | LONGER,
        [FORCED_QUERY, PROSE, *answers(lambda number: forced("Answer", number=number))],
    ),
    "langchain-by-provider": (
        example("on_langchain.py:solve_by_provider"),
        [QUERY, PROSE, *answers(lambda number: json.dumps({"number": number}))],
    ),
    "smolagents-tools": (
        example("on_smolagents.py:solve") | LONGER,
        [FORCED_QUERY, PROSE, *answers(lambda number: forced("final_answer", answer=str(number)))],
    ),
    "smolagents-code": (
        example("on_smolagents.py:solve_in_code"),
        [f"<code>print(query({SQL!r}))</code>", *answers("<code>final_answer({})</code>".format)],
    ),
    "pydantic-ai": (
        example("on_pydantic_ai.py:solve") | LONGER,
        [FORCED_QUERY, PROSE, *answers(lambda number: forced("final_result", number=number))],
    ),
    "openai-agents": (example("on_openai_agents.py:solve"), IN_TEXT),
    "openai-agents-mcp": (example("on_openai_agents.py:solve_with_mcp") | {"train.steps": 1}, IN_TEXT),
    "dspy": (
        example("on_dspy.py:solve"),
        [react("query", sql=SQL), *answers(lambda number: react("submit", answer=str(number)))],
    ),
    "anthropic": (example("on_anthropic.py:solve"), IN_TEXT),
    "command": (
        {"env.options.command": ["alone/bin/python", f"{EXAMPLES}/command.py", "on_openai_agents:solve"]}
        | {"train.steps": 1},
        IN_TEXT,
    ),
}
REWRITE_HISTORY = ("smolagents", "dspy")  # the others' attempts are one row each
CONFIGURING = {"env.options.function": f"{HERE}/configuring_dspy.py:solve", "train.steps": 1}
CONFIGURED = answers(lambda number: fields(answer=number))
RUNS = AGENTS | {
    "configure-in-a-process": (CONFIGURING | {"env.run_in": "process"}, CONFIGURED),
    "configure-on-threads": (CONFIGURING, CONFIGURED),
}


def words():
    """A vocabulary of English, which makes the frameworks' long prompts a third as long as bytes would."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(topics.values(), trainer)  # Python's own help
    return json.loads(core.to_str())["model"]


def save_model(folder, vocabulary, replies):
    """Whatever it reads, it says one of the replies, each of which is a token, and then ends its turn."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = [*tiny.SPECIAL, *(spell.pre_tokenize_str(reply)[0][0] for reply in replies), *vocabulary["vocab"]]
    merges = [tuple(pair) for pair in vocabulary["merges"]]
    core = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(tiny.SPECIAL)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"vocab_size": len(tokens), "max_position_embeddings": 8192, "tie_word_embeddings": False}
    tiny.save(folder, **sizes)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)

    weights = {name: torch.zeros_like(weight) for name, weight in tiny.tensors(folder).items()}
    said = slice(len(tiny.SPECIAL), len(tiny.SPECIAL) + len(replies))
    weights["model.norm.weight"] += 1
    weights["model.embed_tokens.weight"][:, 0] = 1
    weights["model.embed_tokens.weight"][said] = torch.eye(16)[1]
    weights["lm_head.weight"][said, 0] = 6
    weights["lm_head.weight"][tiny.END, 1] = 6
    write_tensors(folder, "model", weights.items())


def guarded_python(folder, *paths):
    """A Python that has the frameworks and these paths. It stays on loopback, even if started with no variables."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": ""}).lstrip("/"))
    guard = f"import loopback_only; loopback_only.install({str(folder.parent / 'beyond-loopback')!r})"
    lines = [FRAMEWORKS / packages, *paths, HERE, guard]
    (folder / packages / "frameworks.pth").write_text("".join(f"{line}\n" for line in lines))
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of all the runs. Only erl's own defaults keep the frameworks from calling their makers."""
    folder = tmp_path_factory.mktemp("frameworks")
    with contextlib.closing(sqlite3.connect(folder / "shop.db")) as connection:
        connection.execute(f"CREATE TABLE products AS SELECT {PRICE} AS price")
    task = {"question": "What is the price?", "answer": str(PRICE), "database": str(folder / "shop.db")}
    (folder / "tasks.jsonl").write_text(json.dumps(task) + "\n")
    common = {
        "model.dtype": "float32",
        "env": {"name": "agent", "train": "tasks.jsonl", "max_turns": 8, "timeout": 600},
        "rollout": {"group_size": 4, "max_turn_tokens": 32, "max_reflection_tokens": 2},
        "algorithm": {"name": "erl", "reflection": "model"},
        "sampler.backend": "transformers",
        "train": {"steps": 2, "tasks_per_step": 1, "learning_rate": 1e-3},
        "eval.every": 0,
    }
    vocabulary = words()
    jobs = []
    for name, (settings, replies) in RUNS.items():
        save_model(folder / "models" / name, vocabulary, replies)
        jobs.append(common | settings | {"model.name": f"models/{name}", "run.dir": name})

    guarded_python(folder / "alone")
    python = guarded_python(folder / "beside-erl", needs.ROOT, *(path for path in sys.path if "-packages" in path))
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "OMP_NUM_THREADS": "1", "OPENAI_API_KEY": "mine"}
    ended = subprocess.run(
        [python, HERE / "train_each.py"],
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
        cwd=folder,
        env=variables,
        timeout=1800,
    )
    (folder / "output").write_text(ended.stdout + ended.stderr)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return folder


def error_of(run):
    path = run.with_suffix(".error")
    return path.read_text() if path.exists() else ""


def episodes_of(run):
    assert not error_of(run), error_of(run)
    return [episode for step in episode_steps(run) for episode in read_episodes(run, step)]


@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_completes_erl_steps(runs, name):
    episodes = episodes_of(runs / name)
    retries = [episode["second"] for episode in episodes if episode["second"]]
    attempts = [episode["first"] for episode in episodes] + retries
    steps = read_metrics(runs / name)
    assert len(episodes) == 4 * len(steps)
    # All have the same task, so a client's cache would leave an attempt with no turn, as a fault.
    assert {(attempt["end"], attempt["feedback"]) for attempt in attempts} == {
        ("done", ""),
        ("done", f"{WRONG} is wrong."),
    }
    assert any(str(PRICE) in turn["observation"] for attempt in attempts for turn in attempt["turns"])
    if not name.startswith(REWRITE_HISTORY):
        assert not any("row" in turn for attempt in attempts for turn in attempt["turns"])
    for episode in episodes:
        assert episode["first"]["success"] or episode["lesson"] in episode["second"]["system"]
    for step in steps:
        assert step["env/crashed"] == 0
        assert step["sampler/mismatch"] < 1e-4
    assert any(step["updates/done"] and step["loss/distill"] > 0 for step in steps)


def test_dspy_may_be_configured_in_a_process_and_on_threads_the_error_says_so(runs):
    assert {episode["first"]["end"] for episode in episodes_of(runs / "configure-in-a-process")} == {"done"}
    assert "or set env.run_in=process" in error_of(runs / "configure-on-threads")


def test_nothing_goes_beyond_loopback(runs):
    log = runs / "beyond-loopback"
    assert not log.exists(), log.read_text()


def test_a_connection_beyond_loopback_would_be_noticed(tmp_path):
    event = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 443))"  # the event alone, with no socket
    ended = subprocess.run([guarded_python(tmp_path / "python"), "-c", event], capture_output=True, text=True, env={})
    assert "PermissionError" in ended.stderr
    assert (tmp_path / "beyond-loopback").read_text() == "socket.connect 192.0.2.1\n"
