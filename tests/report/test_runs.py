from erl.report.runs import group_runs, load_runs
from tests.report.folders import steps, write_run


def grouped(tmp_path, settings):
    folders = [write_run(tmp_path / name, steps(1), settings=changes) for name, changes in settings.items()]
    return {group.label: [run.name for run in group.runs] for group in group_runs(load_runs(folders))}


def test_seeds_are_one_group_labelled_by_what_sets_it_apart(tmp_path):
    settings = {
        "a": {},
        "b": {"algorithm.name": "rl", "algorithm.memory": False},
        "c": {"seed": 1, "train.steps": 7, "run.checkpoint_every": 3},
    }
    assert grouped(tmp_path, settings) == {
        "algorithm.name=erl algorithm.memory=true": ["a", "c"],
        "algorithm.name=rl algorithm.memory=false": ["b"],
    }


def test_an_option_that_only_one_run_has_sets_it_apart(tmp_path):
    groups = grouped(tmp_path, {"a": {}, "b": {"env.options": {"side": 4}}})
    assert groups == {"env.options.side=null": ["a"], "env.options.side=4": ["b"]}


def test_labels_stay_distinct_when_many_keys_differ(tmp_path):
    many = {f"algorithm.weights.{term}": 2 for term in ("first", "reflection", "second", "distill")}
    assert len(grouped(tmp_path, {"a": {}, "b": many, "c": many | {"eval.samples": 1}})) == 3


def test_runs_are_named_apart_and_counted_once(tmp_path):
    first, second = write_run(tmp_path / "x" / "run"), write_run(tmp_path / "y" / "run")
    (tmp_path / "link").symlink_to(first)
    assert [run.name for run in load_runs([first, second, tmp_path / "link"])] == ["x/run", "y/run"]
