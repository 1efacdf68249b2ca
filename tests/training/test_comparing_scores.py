"""Only scores of the same tasks are compared, what was trained on is not called held out, and edits are named."""

import json

import pytest

import erl
from erl.planning.fingerprints import code_digests
from erl.planning.preflight import read_for_training
from erl.runs.history import check_run, read_metrics
from erl.runs.weights import choose_weights
from erl.terminal.ending import show_ending
from tests.envs.playing import write_lines

# The easy tasks are solved from the start, and one more of the hard ones with each step.
REWARD = """
import os
def reward(reply, task):
    steps = len(os.listdir({episodes!r})) if os.path.isdir({episodes!r}) else 0
    return float(task["level"] <= steps)
"""


@pytest.fixture
def settings(settings_for, tmp_path):
    (tmp_path / "levels.py").write_text(REWARD.format(episodes=str(tmp_path / "run" / "episodes")))
    for name, levels in {"train": [0, 9], "easy": [0, 0, 0, 0], "hard": [2, 3, 9, 9]}.items():
        rows = [{"prompt": f"{name} {number}", "level": level} for number, level in enumerate(levels)]
        write_lines(tmp_path / f"{name}.jsonl", rows)
    base = [
        f"env={{name: table, train: {tmp_path}/train.jsonl, options: {{reward: '{tmp_path}/levels.py:reward'}}}}",
        "algorithm.name=rl",
        "eval={every: 1, samples: 1}",
        "train.tasks_per_step=2",
    ]
    return lambda tasks, *more, **run: erl.load_config(
        None, settings_for(*base, f"env.eval={tmp_path}/{tasks}.jsonl", *more, **run)
    )


@pytest.fixture
def closing(capsys):
    def closing(config):
        run = erl.train(config)
        capsys.readouterr()
        show_ending(run, config)
        return capsys.readouterr().out

    return closing


def as_an_earlier_release_wrote_it(run, **changes):
    new = ("eval/digest", "eval/trained_on")
    rows = [{key: value for key, value in row.items() if key not in new} | changes for row in read_metrics(run)]
    write_lines(run / "metrics.jsonl", rows)
    facts = check_run(run)
    del facts["code"], facts["exports"]["best"]["digest"]
    (run / "run.json").write_text(json.dumps(facts))


@pytest.mark.parametrize("earlier_release", [False, True])
def test_after_the_tasks_change_nothing_goes_by_the_old_scores(settings, closing, earlier_release):
    both = ["run.keep_best=true", "eval.stop_at=0.9", "train.steps=4"]
    run = erl.train(settings("easy", *both))
    old_best = (run / "best" / "model.safetensors").read_bytes()
    if earlier_release:
        as_an_earlier_release_wrote_it(run)
    said = closing(settings("hard", *both))
    assert [row["eval/success"] for row in read_metrics(run)] == [1, 1, 0, 0.25, 0.5]
    assert check_run(run)["exports"]["best"]["step"] == choose_weights(run, "best").step == 4
    assert (run / "best.kept" / "model.safetensors").read_bytes() == old_best
    assert (
        "Held-out success of first attempts, with no reflection:\n    0.0% after step 2\n   50.0% after step 4" in said
    )
    page = (run / "report.html").read_text()
    assert "The scores of steps 0 to 1 are of other tasks" in page
    assert "Evaluation before" not in page


@pytest.mark.parametrize(("faults", "last_step"), [(0, 1), (2, 2)])
def test_an_earlier_releases_score_stands_unless_it_left_out_faults(settings, faults, last_step):
    config = settings("easy", "run.keep_best=true", "eval.stop_at=0.9")
    run = erl.train(config)
    as_an_earlier_release_wrote_it(run, **{"eval/errors": faults})
    erl.train(config)
    assert (read_metrics(run)[-1]["step"], (run / "best.kept").exists()) == (last_step, bool(faults))


def test_a_branch_on_other_tasks_is_not_ended_by_its_parents_score_nor_called_held_out(settings, closing):
    parent = erl.train(settings("easy", "eval.stop_at=0.9", run="parent"))
    said = closing(settings("hard", "eval.stop_at=0.9", f"run.start_from={parent}"))
    assert "Evaluation success of first attempts, with no reflection:\n    0.0% after step 2\n" in said


def test_the_digest_follows_what_decides_a_score(settings, tmp_path):
    def digest(*arguments):
        return read_for_training(settings(*arguments)).eval_digest

    (tmp_path / "copy.jsonl").write_text("".join(reversed((tmp_path / "hard.jsonl").read_text().splitlines(True))))
    first = digest("hard")
    assert first == digest("copy") == digest("hard", "eval.samples=3", "eval.every=2", "eval.temperature=0.7")
    others = [digest("easy"), digest("hard", "eval.tasks=2"), digest("hard", "eval.temperature=0")]
    (tmp_path / "levels.py").write_text("def reward(reply, task): return 1")
    assert len({first, *others, digest("hard")}) == 5


def test_a_score_on_some_training_tasks_is_not_called_held_out(settings, closing, tmp_path):
    write_lines(tmp_path / "mixed.jsonl", [{"prompt": "Train  1", "level": 0}, {"prompt": "new", "level": 0}])
    said = closing(settings("mixed", "train.steps=1"))
    assert "Held-out" not in said
    assert "Not held out: the training data has 1 of the 2 tasks." in said
    assert "The training data has 1 of the 2 evaluation tasks" in (tmp_path / "run" / "report.html").read_text()


def test_sft_data_is_training_data(settings, settings_for, tmp_path, caplog):
    chat = [{"role": "user", "content": "easy 2"}, {"role": "assistant", "content": "a"}]
    sft = f"sft={{steps: 1, data: {write_lines(tmp_path / 'chats.jsonl', [{'messages': chat}])}}}"
    assert [read_for_training(settings(tasks, sft)).trained_on for tasks in ("easy", "hard")] == [1, 0]
    assert "1 of the 4 tasks of env.eval are also in sft.data" in caplog.text
    boards = settings_for(sft, "env={name: frozenlake, train: null, eval: null}", "eval.every=1")
    assert read_for_training(erl.load_config(None, boards)).trained_on is None


def test_tasks_that_are_only_seeds_are_not_known_to_be_held_out(settings_for, tmp_path):
    files = [
        f"env.{split}={write_lines(tmp_path / f'{split}.jsonl', [{'seed': split}])}" for split in ("train", "eval")
    ]
    assert read_for_training(erl.load_config(None, settings_for(*files, "eval.every=1"))).trained_on is None


def test_a_resume_runs_and_names_an_edited_helper_once(settings, tmp_path, caplog):
    helper = tmp_path / "levels_helper.py"
    (tmp_path / "levels.py").write_text("from levels_helper import PAY\ndef reward(reply, task): return PAY")
    for steps, pay in enumerate([0.25, 0.75, 0.75], 1):
        helper.write_text(f"PAY = {pay}")
        run = erl.train(settings("easy", f"train.steps={steps}", "eval.every=0"))
    assert [row["reward/first"] for row in read_metrics(run)] == [0.25, 0.75, 0.75]
    assert caplog.text.count(f"Edited since the last start: {helper}. The new code runs from step 2 on.") == 1
    assert check_run(run)["code_edits"] == [{"step": 1, "files": [str(helper)], "while_running": False}]
    assert f"After step 1, before a resume: {helper}" in (run / "report.html").read_text()


def test_an_edit_while_the_run_goes_on_is_named_once(settings, tmp_path, caplog):
    reward = tmp_path / "levels.py"
    (tmp_path / "editor.py").write_text(
        f"def edit(finished):\n    print('#', file=open({str(reward)!r}, 'a'), flush=True)"
    )
    run = erl.train(settings("easy", "train.steps=3", "eval.every=0", f"run.callbacks=[{tmp_path}/editor.py:edit]"))
    assert caplog.text.count(f"Edited during step 2: {reward}.") == 1
    assert check_run(run)["code_edits"] == [{"step": 1, "files": [str(reward)], "while_running": True}]


@pytest.mark.parametrize(
    ("command", "files"),
    [("[node, agent.js, out.log]", {"agent.js"}), ("[python, -m, looping]", {"looping.py", "tools.py"})],
)
def test_the_script_of_a_command_is_code_and_its_log_is_not(tmp_path, monkeypatch, command, files):
    monkeypatch.chdir(tmp_path)
    for name, text in {"agent.js": "", "out.log": "", "looping.py": "import tools", "tools.py": ""}.items():
        (tmp_path / name).write_text(text)
    config = erl.load_config(None, ["env.name=agent", f"env.options.command={command}"])
    assert set(code_digests(config)) == {str(tmp_path / name) for name in files}
