"""erl-export, erl-eval --step, run.keep_best, run.start_from, stored evaluations and callbacks."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import erl
from erl.cli import evaluate, export
from erl.config.load import read_stored_config, to_yaml
from erl.runs.checkpoints import Checkpoints
from erl.runs.history import EVALUATIONS, check_run, episode_steps, read_episodes, read_memory, read_metrics
from erl.terminal.ending import show_ending
from tests import tiny

BUSY = [
    "env.options.dense=true",
    "sampler.deterministic=true",
    "train={learning_rate: 0.01, guard: false}",
    "run={checkpoint_every: 1, keep_checkpoints: 9}",
]
EVALUATED = "eval={every: 1, samples: 4}"


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*BUSY, *more, run=run)))


@pytest.fixture
def score(capsys):
    def score(*arguments):
        capsys.readouterr()
        assert evaluate.main([*map(str, arguments), "--json"]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out)["eval/reward"], printed.err

    return score


@pytest.fixture
def callback(tmp_path):
    def callback(body):
        (tmp_path / "mine.py").write_text(f"def after(finished):\n    {body}\n")
        return f"run.callbacks=[{tmp_path}/mine.py:after]"

    return callback


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "variant", ["algorithm.estimator=ppo", "model.lora_rank=4", "sft={steps: 2, demonstrations: 3}"]
)
def test_exporting_step_2_of_a_longer_run_gives_the_model_of_a_run_that_ended_there(train, variant, tmp_path):
    short = train(variant, "train.steps=2", run="short")
    long = train(variant, "train.steps=4")
    assert export.main([str(long), str(tmp_path / "second"), "--step", "2"]) == 0
    assert export.main([str(long), str(tmp_path / "newest")]) == 0
    second = contents(tmp_path / "second")
    assert second.keys() == contents(short / "model").keys()
    assert second["model.safetensors"] == contents(short / "model")["model.safetensors"]
    assert contents(tmp_path / "newest") == contents(long / "model")
    assert second["model.safetensors"] != contents(long / "model")["model.safetensors"]


def test_a_run_and_an_export_print_the_command_that_serves_them(train, tmp_path, capsys):
    run = train("model.lora_rank=4", "train.steps=1")
    capsys.readouterr()
    show_ending(run, read_stored_config(run / "config.yaml"))
    assert export.main([str(run), str(tmp_path / "out")]) == 0
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if "vllm serve" in line]
    merged, adapter, exported = (words[words.index("serve") + 1 :] for words in lines)
    assert (Path(merged[0]).resolve(), exported[0]) == (run / "model", str(tmp_path / "out"))
    assert Path(json.loads(adapter[adapter.index("--lora-modules") + 1])["path"]).resolve() == run / "adapter"
    assert Path(exported[exported.index("--chat-template") + 1]).is_file()


def test_an_export_refuses_what_it_cannot_do_and_leaves_nothing(train, tmp_path, capsys):
    base = tiny.save(tmp_path / "base")
    run = str(train(f"model.name={base}", "model.lora_rank=4"))
    out = tmp_path / "out"

    def refusal(*arguments):
        capsys.readouterr()
        assert export.main([run, *map(str, arguments)]) == 2
        assert not out.exists()
        return capsys.readouterr().err

    assert "not an empty folder" in refusal(base)
    assert "Its saved steps: 1, 2" in refusal(out, "--step", 7)
    assert "no evaluation" in refusal(out, "--step", "best")
    shutil.move(base, tmp_path / "elsewhere")
    assert "model.name=..." in refusal(out, "--step", 1)
    tiny.save(tmp_path / "base", seed=1)
    assert "not the model that the run" in refusal(out, "--step", 1)
    assert export.main([run, str(out), "--step", "1", f"model.name={tmp_path}/elsewhere"]) == 0


def test_a_run_that_went_past_its_model_is_scored_by_its_newest_weights(train, score, callback, settings_for, caplog):
    run = train(EVALUATED, "train.steps=1")
    with pytest.raises(erl.RunError, match=r"mine\.py, line 2.*ZeroDivisionError"):
        train(EVALUATED, "train.steps=9", callback("1 / (3 - finished.step)"))
    rewards = [record["eval/reward"] for record in read_metrics(run)]
    assert len(set(rewards[1:])) == 3
    assert score(run) == (rewards[3], f"Using the weights of step 3, from {run}/checkpoints/step-000003.\n")
    assert score(run, "--step", 1)[0] == rewards[1]
    assert erl.evaluate(erl.load_config(None, settings_for(*BUSY, f"model.name={run}")))["eval/reward"] == rewards[3]

    (run / "checkpoints" / "step-000003" / "policy.safetensors").write_text("")
    reward, said = score(run)
    assert reward == rewards[2]
    assert "has reached step 3, but its newest saved weights are those of step 2" in said
    train(f"model.name={run}", "train.steps=1", run="further")
    assert "holds step 1, and that run has reached step 3" in caplog.text


def test_best_holds_the_first_of_the_highest_scores_across_a_resume(train, monkeypatch, tmp_path):
    scores = iter([0.1, 0.3, 0.6, 0.6, 0.2])
    monkeypatch.setattr("erl.training.run.summarise", lambda *_: {"eval/success": next(scores)})
    settings = ["eval={every: 1, samples: 1, tasks: 1}", "run={keep_best: true, keep_checkpoints: 1}"]
    second = contents(train(*settings, "train.steps=2") / "model")
    run = train(*settings, "train.steps=4")
    assert contents(run / "best") == second != contents(run / "model")
    assert export.main([str(run), str(tmp_path / "out"), "--step", "best"]) == 0
    assert contents(tmp_path / "out") == second
    with pytest.raises(erl.InputError, match=r"run\.keep_best needs evaluation"):
        train("run.keep_best=true", run="other")


def test_lessons_are_put_in_the_prompt_only_when_asked_for(train, score, monkeypatch, tmp_path, capsys):
    from erl.evaluation.scores import summarise

    run = train(f"env.train={tiny.task_file(tmp_path, 1)}", "rollout.group_size=8")
    lesson = read_memory(run)[-1]["lesson"]
    systems = []

    def watching(played, config):
        systems.append({attempt.system for _, attempts in played for attempt in attempts})
        return summarise(played, config)

    monkeypatch.setattr("erl.jobs.summarise", watching)
    score(run, "eval.samples=1")
    score(run, "eval.samples=1", "--lessons")
    assert systems == [{"echo"}, {lesson}]  # the bare prompts show a retry nothing else
    assert evaluate.main([str(train("algorithm.name=rl", "train.steps=1", run="plain")), "--lessons"]) == 2
    assert "remembered no lesson" in capsys.readouterr().err


def test_opening_a_run_loads_none_of_the_code_that_only_training_calls(train, score, tmp_path):
    run = train("train.steps=1")
    trap = f"{run}/trap.py:anything"
    (run / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = [f"algorithm={{estimator: '{trap}', loss: '{trap}', memory: '{trap}'}}", f"run.callbacks=['{trap}']"]
    (run / "config.yaml").write_text(to_yaml(read_stored_config(run / "config.yaml", changes)))
    shutil.rmtree(run / "model")
    score(run, "--probe", "eval={samples: 1, tasks: 2}")
    assert export.main([str(run), str(tmp_path / "out")]) == 0
    assert not (tmp_path / "ran").exists()


def test_an_evaluations_episodes_are_stored_and_give_its_score(train):
    run = train(EVALUATED)
    assert episode_steps(run, EVALUATIONS) == [0, 1, 2]
    episodes = read_episodes(run, 2, EVALUATIONS)
    assert len({(episode["task"], episode["member"]) for episode in episodes}) == 9 * 4
    mean = sum(episode["first"]["reward"] for episode in episodes) / len(episodes)
    assert mean == pytest.approx(read_metrics(run)[2]["eval/reward"])


@pytest.mark.parametrize("variant", ["algorithm.estimator=ppo", "sft={steps: 2, demonstrations: 3}"])
def test_a_branch_with_the_same_settings_is_the_same_run_and_outlives_its_parent(train, variant, tmp_path):
    settings = [variant, f"env.train={tiny.task_file(tmp_path, 1 if 'ppo' in variant else 2)}", "rollout.group_size=8"]
    parent = train(*settings, "train.steps=4")
    expected = tiny.outcome(parent)
    branching = [*settings, f"run.start_from={parent}/checkpoints/step-000002", "run.checkpoint_every=0"]
    train(*branching, "train.steps=3", run="branch")
    assert tiny.outcome(parent) == expected
    shutil.rmtree(parent)
    assert tiny.outcome(train(*branching, "train.steps=4", run="branch")) == expected | {
        "episodes": expected["episodes"][2:]
    }
    assert expected["memory"] or "ppo" not in variant


def test_a_branch_takes_other_settings_but_not_other_weights(train, tmp_path):
    parent = train()
    branching = [f"run.start_from={parent}", "train.steps=3"]
    for setting, problem in [
        ("train.steps=2", "Steps count from the start"),
        ("model.lora_rank=4", r"cannot change model\.lora_rank"),
        ("algorithm.estimator=ppo", "has no critic"),
        (f"run.start_from={parent}/checkpoints/step-000007", "no checkpoint at"),
        (f"run.start_from={tmp_path}", "neither a run folder nor a checkpoint"),
        (f"model.name={tiny.save(tmp_path / 'other', seed=1)}", "its weights have changed"),
    ]:
        with pytest.raises(erl.InputError, match=problem):
            train(*branching, setting, run="branch")
    branch = train(*branching, "train.learning_rate=0.5", run="branch")
    assert [record["learning_rate"] for record in read_metrics(branch)] == [0.01, 0.01, 0.5]
    assert check_run(branch)["started_from"] == {"run": str(parent), "step": 2}
    with pytest.raises(erl.InputError, match=r"run\.start_from \(was None"):
        train(f"run.start_from={branch}", "train.steps=4")


def test_a_callback_sees_each_step_after_it_is_saved_and_can_end_the_run(train, callback, capsys):
    line = "finished.step, len(finished.episodes), 'eval/success' in finished.metrics"
    saved = "len(list(finished.folder.glob('checkpoints/*')))"
    run = train(EVALUATED, "train.steps=9", callback(f"print('seen', {line}, {saved}); return finished.step == 2"))
    assert [line for line in capsys.readouterr().out.splitlines() if "seen" in line] == [
        "seen 1 16 True 1",
        "seen 2 16 True 2",
    ]
    facts = check_run(run)
    assert (Checkpoints(run).latest().step, facts["exported_step"], facts["ending"]["reason"]) == (2, 2, "callback")


@pytest.mark.parametrize("code", ["def after(): pass", "async def after(finished): pass", "after = 3", "other = 3"])
def test_a_callback_that_cannot_be_called_is_refused_before_anything_is_made(train, code, tmp_path):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(erl.InputError, match=r"run\.callbacks"):
        train(f"run.callbacks=[{tmp_path}/mine.py:after]")
    assert not (tmp_path / "run").exists()
