import errno
import json
import shutil
from pathlib import Path

import pytest

import erl
from erl.runs.folder import RunFolder
from erl.runs.history import read_metrics
from erl.system.processes.ranks import join_ranks
from tests import needs, tiny

BUSY = [
    "env.options.dense=true",
    "sampler.deterministic=true",
    "train.warmup_steps=3",
    "eval={every: 2, samples: 1}",
    "algorithm.kl=0.1",
]


@pytest.fixture
def train(settings_for):
    return lambda *more, run="run": erl.train(erl.load_config(None, settings_for(*BUSY, *more, run=run)))


@pytest.mark.parametrize(
    "variant",
    [
        "env.run_in=thread",
        "algorithm.estimator=ppo",
        "model.lora_rank=4",
        "algorithm.name=sft",
        "sft={steps: 2, demonstrations: 3}",
    ],
)
def test_a_resumed_run_is_the_same_run_bit_for_bit(train, variant, tmp_path):
    settings = [
        variant,
        f"env.train={tiny.task_file(tmp_path, 1 if 'thread' in variant else 2)}",
        "rollout.group_size=8",
    ]
    unbroken = tiny.outcome(train(*settings, "train.steps=4", run="unbroken"))
    train(*settings, "train.steps=2")
    assert tiny.outcome(train(*settings, "train.steps=4")) == unbroken
    assert unbroken["memory"] or "thread" not in variant


def test_a_truncated_checkpoint_falls_back_to_the_one_before_and_newer_records_go(train, caplog):
    unbroken = tiny.outcome(run := train("train.steps=4", "run.checkpoint_every=2"))
    newest = run / "checkpoints" / "step-000004" / "policy.safetensors"
    newest.write_bytes(newest.read_bytes()[:1000])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "hal')
    assert tiny.outcome(train("train.steps=4", "run.checkpoint_every=2")) == unbroken
    assert "step-000004 is damaged" in caplog.text


def test_with_every_checkpoint_damaged_nothing_is_overwritten(train):
    before = tiny.outcome(run := train())
    (run / "checkpoints" / "step-000002" / "state.json").write_text("")
    with pytest.raises(erl.RunError, match="no whole one"):
        train("train.steps=3")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(erl.InputError, match="no checkpoint"):
        train("train.steps=3")
    assert tiny.outcome(run) == before


def test_a_full_disk_leaves_the_only_checkpoint_resumable(train, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train("run.keep_checkpoints=1")
    with monkeypatch.context() as patch:
        patch.setattr("erl.models.weights.shards.save_file", fill)
        with pytest.raises(erl.RunError, match=r"checkpoint of step 4.*No space left"):
            train("run.keep_checkpoints=1", "train.steps=4")
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000002"]
    assert tiny.outcome(train("run.keep_checkpoints=1", "train.steps=4")) == tiny.outcome(
        train("train.steps=4", run="b")
    )


def test_a_changed_config_is_refused_by_key_but_speed_settings_may_change(train):
    train()
    with pytest.raises(erl.InputError, match=r"seed \(was 0, now 1\).*env\.options\.dense.*train\.learning_rate"):
        train("train.learning_rate=0.5", "seed=1", "env.options.dense=false")
    run = train(
        "train={steps: 3, micro_batch_tokens: 50, gradient_checkpointing: true}",
        "eval.samples=2",
        "run.keep_checkpoints=1",
    )
    assert read_metrics(run)[-1]["step"] == 3


def test_changed_tasks_or_base_weights_are_refused(train, tmp_path):
    base = tiny.save(tmp_path / "base")
    train(f"model.name={base}")
    tiny.save(tmp_path / "base", seed=1)
    with pytest.raises(erl.InputError, match=r"model\.name: its weights have changed"):
        train(f"model.name={base}", "train.steps=3")
    tiny.task_file(tmp_path).write_text('{"words": "sun"}')
    with pytest.raises(erl.InputError, match=r"env\.train: the data has changed"):
        train(f"model.name={base}", "train.steps=3")


def test_a_changed_gold_answer_prompts_file_or_chat_template_is_refused(settings_for, tmp_path):
    base = Path(tiny.save(tmp_path / "base"))
    files = {
        tmp_path / "table.jsonl": ('{"prompt": "sun", "answer": "a"}', '"a"', r"env\.train: the gold answer"),
        tmp_path / "prompt.txt": ("reflect a {{ transcript }}", " a ", r"algorithm\.prompts: the file has changed"),
        tmp_path / "chat.jinja": (tiny.CHATML + "{# a #}", " a ", r"model\.chat_template: the file has changed"),
    }
    for path, (text, _, _) in files.items():
        path.write_text(text)
    table, prompt, template = files

    def train(*more, run="run"):
        settings = [f"model.name={base}", f"env={{name: table, train: {table}}}", f"algorithm.prompts={prompt}", *more]
        return erl.train(erl.load_config(None, settings_for(*settings, run=run)))

    run = train(f"model.chat_template={template}", "train.steps=1")
    for path, (text, part, refusal) in files.items():
        path.write_text(text.replace(part, part.replace("a", "b")))
        with pytest.raises(erl.InputError, match=refusal):
            train(f"model.chat_template={template}")
        path.write_bytes(b"\xef\xbb\xbf" + text.encode() + b"\r\n")  # saved again, and no change
    assert read_metrics(train(f"model.chat_template={template}"))[-1]["step"] == 2

    facts = json.loads((run / "run.json").read_text())
    as_first_released = facts | {"fingerprints": {"env.train": facts["fingerprints"]["env.train"]}}
    (run / "run.json").write_text(json.dumps(as_first_released))
    table.write_text('{"prompt": "sun", "answer": "b"}')
    assert read_metrics(train(f"model.chat_template={template}", "train.steps=3"))[-1]["step"] == 3

    train("train.steps=1", run="own-template")
    (base / "chat_template.jinja").write_text(tiny.CHATML + "{# b #}")
    with pytest.raises(erl.InputError, match="its chat template has changed"):
        train(run="own-template")


@pytest.mark.parametrize("run", ["run", "../on-another-disk"])
def test_a_run_moves_with_its_project(settings_for, tmp_path, monkeypatch, run):
    from erl.cli import evaluate

    project = tmp_path / "old"
    tiny.save(project / "base")
    shutil.copy(needs.ROOT / "tests" / "echo.py", project)
    tasks = tiny.task_file(project).name
    settings = ["model.name=base", f"env={{name: echo.py:Echo, train: {tasks}, eval: {tasks}}}", f"run.dir={run}"]
    settings = settings_for(*settings, "sft={steps: 1, demonstrations: 3}", "run.checkpoint_every=1")
    monkeypatch.chdir(project)
    erl.train(erl.load_config(None, settings))
    monkeypatch.chdir(project.rename(tmp_path / "new"))
    if run == "run":
        assert evaluate.main([run, "--step", "1", "eval.samples=1"]) == 0
    assert read_metrics(erl.train(erl.load_config(None, [*settings, "train.steps=3"])))[-1]["step"] == 3
    Path("other").mkdir()
    Path("other/echo.py").write_text(Path("echo.py").read_text().replace('"wrong"', '"over"'))
    with pytest.raises(erl.InputError, match=r"other settings: env\.name"):
        erl.train(erl.load_config(None, [*settings, "env.name=other/echo.py:Echo"]))


def test_rl_resumes_without_the_checkpoints_of_its_sft_stage(train):
    stage = "sft={steps: 1, demonstrations: 3}"
    shutil.rmtree(train(stage) / "sft" / "checkpoints")
    assert read_metrics(train(stage, "train.steps=3"))[-1]["step"] == 3


def test_a_finished_run_is_left_as_it_is(train, monkeypatch):
    before = tiny.outcome(train())
    monkeypatch.delattr("erl.training.parts.Learner")
    assert tiny.outcome(train()) == before


def test_a_run_that_failed_before_its_first_step_takes_corrected_settings(train):
    with pytest.raises(erl.RunError):
        train("env.options.fail_on=all")
    assert len(read_metrics(train())) == 3


def test_a_folder_of_other_files_and_a_folder_in_use_are_refused(train, settings_for, tmp_path):
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.tex").touch()
    with pytest.raises(erl.InputError, match="left alone"):
        train(run="papers")
    assert [path.name for path in (tmp_path / "papers").iterdir()] == ["thesis.tex"]
    held = RunFolder(erl.load_config(None, settings_for()), join_ranks(), {}, None)
    with pytest.raises(erl.InputError, match="another erl-train"):
        train()
    held.close()


def test_a_run_folder_holds_no_secret_and_nothing_pickled(train, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijklmnop")
    settings = [
        "model.template_options={who: '${oc.env:HF_TOKEN}', api_key: hunter2}",
        "env.options.fail_on=http://me:hunter2@host",
    ]
    train(*settings)
    files = [path for path in train(*settings, "train.steps=3").rglob("*") if path.is_file()]
    assert not [path for path in files if b"hf_abcdef" in path.read_bytes() or b"hunter2" in path.read_bytes()]
    assert {path.suffix for path in files} == {"", ".json", ".jsonl", ".yaml", ".html", ".jinja", ".safetensors"}


def test_a_newer_format_is_refused(train):
    run = train()
    (run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(erl.InputError, match="Upgrade erl"):
        train("train.steps=3")


def test_a_run_folder_of_format_1_still_resumes_evaluates_and_reports(tmp_path):
    """The fixture is never made again: every later version must open it as it is."""
    from erl.cli import evaluate, report, train

    shutil.copytree(needs.ROOT / "tests" / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    run = tmp_path / "run"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("/fixture", str(tmp_path)))
    stored = read_metrics(run)
    assert evaluate.main([str(run), "--json"]) == report.main([str(run), "--output", str(tmp_path / "page.html")]) == 0
    assert train.main([str(run / "config.yaml"), "train.steps=3"]) == 0
    assert read_metrics(run)[:-1] == stored
    assert read_metrics(run)[-1]["sampler/mismatch"] < 1e-4
    state = json.loads((run / "checkpoints" / "step-000003" / "optimizers.json").read_text())
    assert state == {"policy": 3, "critic": 3}
