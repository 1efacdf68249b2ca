import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from erl.cli import evaluate, train
from erl.runs.history import read_episodes, read_metrics
from tests import naive, needs, tiny


@pytest.mark.parametrize("arguments", [["--help"], ["--dry-run"], ["frozenlake", "--dry-run", "--gpus", "8x80"]])
def test_help_and_a_dry_run_load_no_torch_and_write_nothing(arguments, model, tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    code += "; from erl.cli.train import main; sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments, f"model.name={model}"], capture_output=True, text=True, cwd=tmp_path
    )
    assert (result.returncode, result.stdout.split()[-1], list(tmp_path.iterdir())) == (0, "False", [])
    assert "usage" in result.stdout or ("tasks_per_step" in result.stdout and "peak" in result.stdout)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("env.train=absent.jsonl", "absent.jsonl"),
        ("env.train=empty.jsonl", "empty.jsonl"),
        ("model.name=./absent", "model.name"),
        ("env.name=frozenlak", "Did you mean frozenlake"),
        ("sft={steps: 1, demonstrations: 9}", "there are 9 training tasks"),
    ],
)
def test_wrong_input_exits_2_with_one_message_before_anything_is_made(
    override, named, settings_for, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").touch()
    assert train.main(settings_for(override)) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert named in message
    assert not (tmp_path / "run").exists()


def test_a_folder_whose_name_is_not_utf8_gives_one_message(tmp_path, capsys, monkeypatch):
    folder = tmp_path / os.fsdecode(b"essais-\xe9t\xe9")
    folder.mkdir()
    monkeypatch.chdir(folder)
    assert train.main(["demo", "--dry-run"]) == 2
    assert "run.dir" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ERL_CACHE", str(tmp_path / "file" / "cache"))
    assert train.main(["demo", f"run.dir={tmp_path}/run"]) == 2
    assert "Set ERL_CACHE" in capsys.readouterr().err


def test_a_missing_extra_gives_the_command_that_installs_it(settings_for, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert train.main(settings_for("sampler.backend=vllm")) == 2
    assert 'pip install ".[vllm]"' in capsys.readouterr().err


def test_a_models_own_code_does_not_run_unasked(model, settings_for, tmp_path, capsys):
    folder = shutil.copytree(model, tmp_path / "remote")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    assert train.main(settings_for(f"model.name={folder}")) == 2
    assert "model.trust_remote_code=true" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_running_out_of_memory_names_the_keys_to_change(settings_for, capsys, monkeypatch):
    monkeypatch.setattr("erl.learning.networks.Policy.forward", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert train.main(settings_for()) == 1
    assert "train.micro_batch_tokens" in capsys.readouterr().err


def test_check_reports_and_leaves_nothing(settings_for, tmp_path, capsys):
    assert train.main([*settings_for(), "--check"]) == 0
    printed = capsys.readouterr()
    assert all(
        part in printed.out for part in (f"torch {torch.__version__}", "Mismatch", "Updates      2", "Peak memory")
    )
    assert "after step 1" in printed.err
    assert [path.suffix for path in tmp_path.iterdir()] == [".jsonl"]


def test_evaluating_a_run_repeats_its_last_evaluation(settings_for, tmp_path, capsys):
    assert train.main(settings_for("eval={every: 9, samples: 16, top_k: 8}", "env.options.dense=true")) == 0
    capsys.readouterr()
    assert evaluate.main([str(tmp_path / "run"), "--json", "--probe"]) == 0
    scores, last = json.loads(capsys.readouterr().out), read_metrics(tmp_path / "run")[-1]
    assert scores["eval/reward"] == last["eval/reward"] > 0
    assert scores["eval/success_low"] <= scores["eval/success"] < scores["eval/success_high"]
    assert (scores["probe/helps"], scores["probe/tasks"]) == (False, 9)
    assert evaluate.main([str(tmp_path / "run"), "--probe"]) == 0
    assert "No evidence that reflection helps" in capsys.readouterr().out


def test_an_environments_own_metric_may_be_named_success(settings_for, tmp_path, capsys):
    (tmp_path / "env.py").write_text(
        "import erl\n"
        "class Env(erl.Env):\n"
        "    def reset(self, task): return erl.Start(observation='sun')\n"
        "    def step(self, text): return erl.Step(reward=1, done=True, metrics={'success': 0.5})\n"
    )
    assert evaluate.main(settings_for(f"env.name={tmp_path}/env.py:Env")) == 0
    assert "first-attempt success          100.0%" in capsys.readouterr().out


def test_a_run_folder_alone_starts_no_code_of_its_own(settings_for, tmp_path, capsys):
    train.main(settings_for())
    run = tmp_path / "run"
    (run / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace(f"{needs.ROOT}/tests/echo.py", f"{run}/trap.py")
    )
    assert evaluate.main([str(run)]) == 2
    assert "If you trust it" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@needs.data
@needs.package("vllm")
@needs.package("deepspeed")
def test_a_real_model_on_real_hotpotqa_through_vllm_and_deepspeed(tmp_path):
    short = [
        "train={steps: 2, tasks_per_step: 1}",
        "rollout={group_size: 2, max_turn_tokens: 6, max_reflection_tokens: 6}",
        "env.max_turns=1",
    ]
    backends = ["model.dtype=float32", "sampler.backend=vllm", "train.zero_stage=2", "eval.every=0"]
    tiny.run("erl-train", "hotpotqa", f"env.train={needs.DATA}/hotpotqa/train.json", *backends, *short, cwd=tmp_path)
    run = tmp_path / "runs" / "hotpotqa"
    assert [step["sampler/mismatch"] < 1e-4 for step in read_metrics(run)] == [True, True]
    assert all(episode["reflection"] and episode["second"] for episode in read_episodes(run, 2))
    assert naive.load(run / "model").num_parameters() == 134_515_008
    shutil.rmtree(run)
