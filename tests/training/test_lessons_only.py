"""A run that gathers lessons and trains nothing."""

import json

import pytest

import erl
from erl.cli import evaluate, export, train
from erl.planning.preflight import read_for_training
from erl.runs.history import read_episodes, read_memory, read_metrics
from erl.training import parts
from tests import made, tiny

ONLY = "algorithm.lessons_only=true"


def test_it_loads_no_learner_resumes_and_is_scored_with_its_lessons(settings_for, tmp_path, monkeypatch, capsys):
    def gather(steps, run):
        tasks = tiny.task_file(tmp_path, 1)
        settings = [ONLY, "algorithm={memory: bank, retries: 2}", f"env={{train: {tasks}, eval: {tasks}}}"]
        settings += ["sampler.deterministic=true", f"train={{steps: {steps}, tasks_per_step: 12}}", "eval.every=1"]
        assert not train.main(settings_for(*settings, run=run))
        return tmp_path / run

    monkeypatch.delattr(parts, "Learner")
    gather(1, "resumed")
    run = gather(2, "resumed")
    unbroken = gather(2, "unbroken")
    assert "Lessons: " in capsys.readouterr().out
    assert read_memory(run) == read_memory(unbroken) != []
    assert read_episodes(run, 2) == read_episodes(unbroken, 2)
    assert not list(run.rglob("*.safetensors"))
    assert (run / "report.html").is_file()

    def systems(step):
        lines = (run / "evaluations" / f"step-{step:06d}.jsonl").read_text().splitlines()
        return {json.loads(line)["first"]["system"] for line in lines}

    assert not systems(0) & systems(2)
    before, _, after = read_metrics(run)
    for flags, expected in (([], before), (["--lessons"], after)):
        assert not evaluate.main([str(run), "--json", *flags])
        assert json.loads(capsys.readouterr().out)["eval/reward"] == expected["eval/reward"]

    assert export.main([str(run), str(tmp_path / "out")])
    assert "trained no model" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(erl.InputError, match="no weights to go on from"):
        erl.train(erl.load_config(None, settings_for(f"run.start_from={run}", "train.steps=3", run="branch")))


def test_the_plan_counts_only_the_sampler(settings_for):
    plan = read_for_training(erl.load_config(None, settings_for(ONLY, "train.zero_stage=3"))).plan
    assert (list(plan.resident), plan.updating, plan.zero_stage, plan.disk) == (["runtime"], {}, None, 0)
    assert plan.sampling["sampler"] > 4 * plan.parameters


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("algorithm.name=rl", "needs the retries"),
        ("algorithm.memory=false", "would keep no lesson"),
        ("algorithm.reflection=feedback", "would keep no lesson"),
        ("algorithm.weights.teacher=1", "changes no weights"),
        ("run.keep_best=true", "changes no weights"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(setting, problem):
    with pytest.raises(erl.InputError, match=problem):
        made.config(ONLY, setting)
