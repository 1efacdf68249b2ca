"""Training and evaluating on logs, with a tiny model."""

import contextlib
import http.server
import json
import re
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import erl
from erl.cli import evaluate, play
from erl.credit.terms import assign_credit, make_rows
from erl.envs.catalog import load_sources
from erl.learning.learner import Learner
from erl.logs.suite import LoggedTask
from erl.planning.preflight import read_for_training
from erl.runs.history import read_episodes, read_metrics
from erl.types import Hint
from tests import made, needs, tiny
from tests.chat import published
from tests.envs.playing import write_lines

RIGHT = {"sun": "a", "moon": "b", "star": "c"}
WRONG = {"sun": "b", "moon": "c", "star": "a"}
TOOLS = [{"type": "function", "function": {"name": "route", "parameters": {"type": "object"}}}]


def chat(*texts, **columns):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **columns}


def complaints():
    """Two replies that drew a complaint with the right word in it, and one that went well."""
    failures = [chat(word, WRONG[word], f"wrong {RIGHT[word]}", label=False) for word in ("sun", "moon")]
    return [*failures, chat("star", "c", label=True)]


def is_right(reply, task):
    return float(reply.strip() == RIGHT[task["prompt"].split()[0]])


def is_short(reply, task):
    return float(len(reply.split()) < 4), "over"


def following_the_lesson(request):
    return {"content": request["messages"][-1]["content"].split()[-1]}


@pytest.fixture
def serve(monkeypatch):
    """The URL of a server that answers with a function of the request, and its requests."""
    monkeypatch.setattr("erl.system.http.FIRST_PAUSE", 0)
    servers = contextlib.ExitStack()

    def start(answer):
        requests = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                requests.append(request | {"key": self.headers["authorization"]})
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"choices": [{"message": answer(request)}]}).encode())

            def log_message(self, *arguments):
                pass

        server = servers.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/v1", requests

    with servers:
        yield start


@pytest.fixture
def settings(model, tmp_path):
    def of(chats, *overrides, run="run"):
        return [
            f"model={{name: '{model}', dtype: float32}}",
            f"env.train={write_lines(tmp_path / 'logs.jsonl', chats)}",
            "env.options.held_out=0",
            "algorithm.prompts=bare",
            "rollout={temperature: 1, max_turn_tokens: 24, max_reflection_tokens: 3, max_context_tokens: 128}",
            "train={steps: 2, tasks_per_step: 3, learning_rate: 3e-3, schedule: constant, warmup_steps: 0}",
            "train={minibatches: 1, updates_per_step: 1}",
            f"run.dir={tmp_path / run}",
            *overrides,
        ]

    return of


@pytest.fixture
def train(settings):
    return lambda *arguments, **options: erl.train(erl.load_config("logs", settings(*arguments, **options)))


@pytest.fixture
def trained_rows(monkeypatch):
    rows = []
    update = Learner.update

    def recording(self, samples, *arguments):
        rows.extend(samples)
        return update(self, samples, *arguments)

    monkeypatch.setattr(Learner, "update", recording)
    return rows


def words(ids):
    return " ".join(tiny.WORDS[each] for each in ids)


def likelihood(folder, question, reply):
    prompt = tiny.tokenizer().encode(f"<start> user {question} <end> <start> assistant")
    ids = torch.tensor([*prompt, tiny.WORDS.index(reply), tiny.END])
    logprobs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids[None]).logits[0].log_softmax(-1)
    return (logprobs[-3, ids[-2]] + logprobs[-2, ids[-1]]).exp().item()


def test_complaints_are_learned_from_and_no_bad_reply_becomes_likelier(train, serve, model, monkeypatch, capsys):
    monkeypatch.setenv("ERL_REFLECTOR_API_KEY", "the-key-of-another-server")
    url, requests = serve(following_the_lesson)
    run = train(complaints(), f"algorithm.reviser={url}", "train.steps=30")
    for word in RIGHT:
        assert likelihood(run / "model", word, RIGHT[word]) > 0.8
    for word in ("sun", "moon"):
        assert likelihood(run / "model", word, WRONG[word]) < likelihood(model, word, WRONG[word])
    assert {request["key"] for request in requests} == {None}

    metrics = read_metrics(run)
    assert {(step["logs/failed"], step["logs/revisions_kept"]) for step in metrics} == {(2 / 3, 1)}
    assert not [key for step in metrics for key in step if "success" in key and step[key] is not None]
    (episode,) = [each for each in read_episodes(run, 1) if each["first"]["observation"] == "sun"]
    assert (episode["first"]["logged"], episode["first"]["trained"]) == (True, False)
    assert (episode["second"]["unchecked"], episode["second"]["success"], episode["distilled"]) == (True, False, True)
    assert evaluate.main([str(run)])
    assert "env.options.judge" in capsys.readouterr().err


@pytest.mark.parametrize("lesson", ["feedback", "transcript", "model"])
def test_no_trained_row_holds_the_feedback_or_the_lesson(train, trained_rows, lesson):
    run = train(complaints(), f"algorithm.reflection={lesson}", "rollout.group_size=4", "algorithm.weights.hindsight=1")
    assert {row.term for row in trained_rows} >= {"distill", "keep"}
    assert all(each["lesson"] for each in read_episodes(run, 1) if each["second"])
    for row in trained_rows:
        prompt, reply = words(row.ids[: row.positions[0]]), words(row.targets)
        question = re.fullmatch("<start> user (sun|moon|star) <end> <start> assistant", prompt)[1]
        assert row.sampler_logprobs is None
        assert reply.endswith("<end>")
        assert row.advantages.sum() < 0 or reply != f"{WRONG[question]} <end>"


def test_the_starting_model_revises_however_far_the_policy_has_moved(train):
    def revisions(rate):
        run = train(complaints(), f"train.learning_rate={rate}", "rollout.group_size=4", run=str(rate))
        return [each["second"]["turns"][0]["text"] for each in read_episodes(run, 2) if each["second"]]

    assert revisions(1e-9) == revisions(0.1) != []


def test_a_reply_that_was_marked_bad_is_imitated_neither_as_a_revision_nor_as_a_good_reply(train, serve, trained_rows):
    url, requests = serve(lambda request: {"content": " b\n"})
    chats = [chat("sun", "b", "wrong", label=False), chat("sun", "c", "wrong", label=False), chat("sun", "c", label=1)]
    run = train(chats, f"algorithm.reviser={url}")
    assert len(requests) > 2
    assert not trained_rows
    assert read_metrics(run)[0]["logs/revisions_kept"] == 0


def test_a_bare_thumb_is_revised_only_where_something_can_tell_a_better_reply(train):
    chats = [chat("sun", "b", label=False)]
    assert not any(each["second"] for each in read_episodes(train(chats), 1))
    graded = train(chats, f"env.options.reward={__file__}:is_short", run="graded")
    assert all(each["second"] for each in read_episodes(graded, 1))


def test_only_revisions_that_pass_are_kept_and_a_chain_goes_on_until_one_does(train, trained_rows):
    grading = [f"env.options.reward={__file__}:is_short", "algorithm.retries=3", "rollout.group_size=8"]
    run = train(complaints(), *grading, "algorithm.weights.keep=0")
    assert trained_rows
    assert all(len([each for each in row.targets if each >= len(tiny.SPECIAL)]) < 4 for row in trained_rows)
    assert 0 < read_metrics(run)[0]["logs/revisions_kept"] < 1
    assert any(each.get("later_rounds") for each in read_episodes(run, 1))


def test_unmarked_logs_are_refused_with_the_ways_out(train):
    with pytest.raises(erl.InputError, match=r"next question.*`reward` or a `label`.*options\.rewrite.*judge\.url"):
        train([chat("sun", "b", "moon")], f"env.options.reward={__file__}:is_right")


def test_a_judge_tells_a_complaint_from_a_next_question(train, serve, trained_rows):
    def verdict(request):
        instructions, material = (message["content"] for message in request["messages"])
        failed = re.search(r"<what-followed-the-reply-\w+>\nwrong", material)
        return {"content": f"echo\n{re.search(r'SCORE-[0-9a-f]+', instructions)[0]}: {0 if failed else 1}"}

    judge, judged = serve(verdict)
    reviser, _ = serve(lambda request: {"content": "a"})
    chats = [chat("sun", "b", "wrong a"), chat("moon", "b", "star")]
    servers = [f"env.options.judge={{url: '{judge}', model: wise}}", f"algorithm.reviser={reviser}"]
    run = train(chats, *servers, "train={steps: 1, tasks_per_step: 2}")
    assert {(row.term, words(row.ids[2:3]), words(row.targets)) for row in trained_rows} == {
        ("distill", "sun", "a <end>"),
        ("keep", "moon", "b <end>"),
    }
    assert {each["lesson"] for each in read_episodes(run, 1)} == {"wrong a\necho", None}
    assert sum("what-followed-the-other-reply" in str(request) for request in judged) == 1


def test_held_out_prompts_and_a_real_environment_are_scored_before_and_after(settings, serve, tmp_path):
    url, _ = serve(following_the_lesson)
    endings = [f"{one} {other}" for one in tiny.WORDS[9:15] for other in tiny.WORDS[9:15]]
    chats = [chat(f"sun {ending}", "b", "wrong a", label=False) for ending in endings]
    logs = {"name": "logs", "train": str(tmp_path / "logs.jsonl")}
    logs["options"] = {"held_out": 0.3, "reward": f"{__file__}:is_right"}
    echo = {"name": f"{needs.ROOT}/tests/echo.py:Echo", "eval": str(tiny.task_file(tmp_path)), "weight": 0}
    mix = ["env.train=null", f"env.mix={json.dumps({'logs': logs, 'echo': echo})}"]
    run = erl.train(erl.load_config("logs", settings(chats, *mix, f"algorithm.reviser={url}", "train.steps=12")))
    before, *_, after = read_metrics(run)
    assert (before["eval/logs/success"], after["eval/logs/success"]) == (0, 1)
    assert after["eval/trained_on"] == 0
    assert "eval/echo/success" in before.keys() & after.keys()


def test_whole_conversations_are_held_out_and_stay_so_as_the_logs_grow(settings):
    def split(count, seed):
        chats = [chat(f"question {number}", "a", "again", "b") for number in range(count)]
        chats += [chat("hello", f"hello {number}") for number in range(count)]
        for each in chats:
            for reply in each["messages"][1::2]:
                reply["label"] = True
        grading = [f"env.options={{held_out: 0.3, reward: '{__file__}:is_right'}}"]
        source = load_sources(erl.load_config("logs", settings(chats, *grading)).env, seed)["logs"]
        return [[LoggedTask.of(task).prompt[0]["content"] for task in tasks] for tasks in (source.train, source.eval)]

    trained, evaluated = split(40, seed=0)
    assert 4 < len(evaluated) == len(set(evaluated)) < 20
    assert set(trained).isdisjoint(evaluated)
    assert len(trained) - trained.count("hello") == 2 * (40 - len(evaluated))
    assert set(evaluated) < set(split(80, seed=1)[1])


@pytest.mark.parametrize(("informed", "weights"), [([-0.5, -4.0], [[1.0, -2.0]]), ([-0.5, -1.25], [])])
def test_hindsight_weighs_each_token_by_what_the_feedback_changes_but_never_favours_the_reply(informed, weights):
    config = erl.load_config("logs", ["algorithm.weights.hindsight=2"])
    first = replace(made.attempt(0, replies=[(6, 2)]), logged=True)
    episodes = [replace(made.episode(first), hint=Hint("wrong", {0: (1, 14, 3)}))]
    rows = make_rows(episodes, config, context=64)
    scores = {(1, 3, 6, 2): [-1.0, -1.0], (1, 14, 3, 6, 2): informed}
    samples = assign_credit(episodes, [replace(row, old_logprobs=np.array(scores[row.ids])) for row in rows], config)
    assert [sample.advantages.tolist() for sample in samples] == weights
    assert all((sample.ids, sample.targets) == ((1, 3, 6, 2), [6, 2]) for sample in samples)


def test_a_tools_error_is_mended_with_a_thought_and_a_call_under_lora(train, serve, trained_rows, tmp_path):
    def call(arguments):
        return [{"id": "x1", "type": "function", "function": {"name": "route", "arguments": arguments}}]

    tokenizer = published.tokenizer(published.source("qwen3"))
    folder = tiny.save(tmp_path / "thinker", vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    messages = [
        {"role": "user", "content": "Route it. <|im_end|>"},
        {"role": "assistant", "tool_calls": call('{"look": true}'), "label": True},
        {"role": "tool", "tool_call_id": "x1", "content": "A printer."},
        {"role": "assistant", "tool_calls": call('{"to": amber'), "label": False},
        {"role": "tool", "tool_call_id": "x1", "content": "Error: bad JSON"},
    ]
    url, requests = serve(lambda request: {"reasoning_content": "Quotes.", "tool_calls": call('{"to": "amber"}')})
    model = f"model={{name: '{folder}', lora_rank: 2}}"
    shape = ["rollout.max_context_tokens=2048", "train={steps: 1, tasks_per_step: 2}"]
    train([{"messages": messages, "tools": TOOLS}], model, *shape, f"algorithm.reviser={url}")

    assert requests[-1]["tools"] == TOOLS
    asked, called, result = requests[-1]["messages"]
    assert "<|im_end|>" not in asked["content"]
    (earlier,) = called["tool_calls"]
    assert earlier["function"] == {"name": "route", "arguments": '{"look": true}'}
    assert result == {"role": "tool", "tool_call_id": earlier["id"], "content": "A printer. Error: bad JSON"}
    rows = {row.term: row for row in trained_rows}
    assert '{"look": true}' in tokenizer.decode(rows["keep"].targets)
    assert re.search(r'(?s)Quotes\..*</think>.*"to": "amber"', tokenizer.decode(rows["distill"].targets))
    assert "bad JSON" not in tokenizer.decode(rows["distill"].ids)
    assert "<tools>" in tokenizer.decode(rows["distill"].ids)


def test_a_prompt_that_fills_the_context_is_passed_over(train, trained_rows):
    run = train([*complaints(), chat("sun " * 200, "a", label=True)], "train.tasks_per_step=4")
    assert sum(each["first"]["end"] == "context" for each in read_episodes(run, 1)) == 1
    assert all(len(row.ids) < 40 for row in trained_rows)


def test_a_resumed_run_is_the_same_run_and_other_logs_are_refused(train):
    shape = ["rollout.group_size=4", "algorithm.weights.hindsight=1"]
    whole = train(complaints(), *shape, "train.steps=3", run="whole")
    train(complaints(), *shape, "train.steps=1")
    assert tiny.outcome(train(complaints(), *shape, "train.steps=3")) == tiny.outcome(whole)
    changed = [chat("sun", "b", "wrong c", label=False), *complaints()[1:]]
    with pytest.raises(erl.InputError, match=r"env\.train"):
        train(changed, *shape, "train.steps=4")


def test_a_run_makes_one_pass_over_the_logs_unless_it_is_given_its_steps(settings):
    given = [each for each in settings(complaints() * 3) if "{steps" not in each] + ["train.tasks_per_step=2"]
    run = erl.train(erl.load_config("logs", given))
    assert len(read_metrics(run)) == 5
    assert len({each["task"] for step in range(1, 6) for each in read_episodes(run, step)}) == 9
    assert len(read_metrics(erl.train(erl.load_config("logs", given)))) == 5
    longer = erl.load_config("logs", [*given, "train.steps=100"])
    assert read_for_training(longer, resuming=False).config.train.steps == 100


def test_logs_cannot_be_played(settings, capsys):
    assert play.main(["logs", *settings(complaints())])
    assert "no environment to play" in capsys.readouterr().err


def test_two_ranks_train_what_one_does(train, settings, tmp_path):
    needs.package("deepspeed")
    shape = ["rollout.group_size=4", "algorithm.weights.hindsight=1"]
    alone = read_metrics(train(complaints(), *shape))
    tiny.run("erl-train", "logs", *settings(complaints(), *shape, "train.ranks=2", run="two"))
    for one, two in zip(alone, read_metrics(tmp_path / "two"), strict=True):
        assert (two["loss"], two["grad_norm"]) == pytest.approx((one["loss"], one["grad_norm"]), rel=1e-3)


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("algorithm.name=rl", "logs have none"),
        ("algorithm.name=sft", r"sft\.data"),
        ("algorithm.weights.teacher=1", "hindsight"),
        ("algorithm.weights={distill: 0, keep: 0}", "nothing would be trained"),
        ("algorithm.reviser=policy", "frozen or http"),
        ("env.options.reward=exact", "no gold answers"),
        ("env.options.reward=judge", r"judge\.url"),
        ("env.train=null", "name the file of logs"),
    ],
)
def test_settings_that_cannot_work_on_logs_are_refused(train, override, problem):
    with pytest.raises(erl.InputError, match=problem):
        train(complaints(), override)
