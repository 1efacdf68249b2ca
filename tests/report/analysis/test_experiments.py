import pytest
import yaml

from erl.report.analysis.experiments import differing_keys, group_runs
from erl.report.analysis.runs import load_runs
from erl.report.page.writing import page_of
from tests.report.folders import steps, write_run


def grouped(tmp_path, settings):
    folders = [write_run(tmp_path / name, steps(1), settings=changes) for name, changes in settings.items()]
    return {group.label: [run.name for run in group.runs] for group in group_runs(load_runs(folders))}


def test_seeds_are_one_group_labelled_by_their_names(tmp_path):
    settings = {
        "a": {},
        "b": {"algorithm.name": "rl", "algorithm.memory": False},
        "c": {"seed": 1, "train.steps": 7, "run.checkpoint_every": 3},
    }
    assert grouped(tmp_path, settings) == {"a, c": ["a", "c"], "b": ["b"]}


def test_numbered_runs_have_a_short_label(tmp_path):
    settings = {f"erl-{seed}": {"seed": seed} for seed in (1, 10, 11)}
    settings |= {f"rl/s{seed}": {"algorithm.name": "rl"} for seed in range(7)}
    assert list(grouped(tmp_path, settings)) == ["erl-{1,10,11}", "rl/s{0,1,2,3,4,…}"]


def test_an_option_that_only_one_run_has_sets_it_apart(tmp_path):
    assert list(grouped(tmp_path, {"a": {}, "b": {"env.options": {"side": 4}}})) == ["a", "b"]


def test_under_a_falling_rate_the_length_of_a_run_sets_it_apart(tmp_path):
    falling = {"train.schedule": "cosine"}
    assert list(grouped(tmp_path, {"a": falling, "b": falling | {"train.steps": 7}})) == ["a", "b"]


def test_a_run_from_before_a_setting_existed_has_its_default(tmp_path):
    folders = [write_run(tmp_path / name) for name in ("old", "new")]
    config = yaml.safe_load((folders[0] / "config.yaml").read_text())
    del config["train"]["schedule"], config["run"]["callbacks"]
    (folders[0] / "config.yaml").write_text(yaml.safe_dump(config))
    assert differing_keys(load_runs(folders)) == []


def test_a_branch_is_no_seed_of_its_parent(tmp_path):
    folders = [write_run(tmp_path / "parent", steps(4))]
    for name in ("a", "b"):
        folders.append(write_run(tmp_path / name, steps(4), facts={"started_from": {"run": "parent", "step": 2}}))
    assert [group.label for group in group_runs(load_runs(folders))] == ["parent", "a, b"]


@pytest.mark.parametrize(("digests", "warned"), [((1, 2), False), ((3, 4), True), ((None, None), False)])
def test_an_overlay_warns_of_groups_that_share_no_evaluation(tmp_path, digests, warned):
    folders = [
        write_run(
            tmp_path / f"{name}-{seed}",
            steps(2, {"eval/success": 0.5, "eval/digest": digest}),
            settings={"algorithm.name": name, "seed": seed},
        )
        for name, by_seed in {"erl": (1, 2), "rl": digests}.items()
        for seed, digest in enumerate(by_seed)
    ]
    assert ("Scores that cannot be compared" in page_of(load_runs(folders))) == warned
