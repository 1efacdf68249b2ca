import pytest

from erl.errors import InputError
from erl.report.analysis.runs import load_runs, state_of
from tests import needs
from tests.report.folders import loaded, reaching, write_run


def test_runs_are_named_apart_and_counted_once(tmp_path):
    first, second = write_run(tmp_path / "x" / "run"), write_run(tmp_path / "y" / "run")
    (tmp_path / "link").symlink_to(first)
    assert [run.name for run in load_runs([first, second, tmp_path / "link"])] == ["x/run", "y/run"]


def test_a_config_that_was_edited_into_nonsense_is_named(tmp_path):
    with pytest.raises(InputError, match=r"config\.yaml: train\.steps must be a number"):
        load_runs([write_run(tmp_path / "run", settings={"train.steps": "many"})])


@pytest.mark.parametrize(
    ("facts", "settings", "said"),
    [
        ({"ending": {"reason": "steps"}}, {"train.steps": 40}, "Finished: It ran all of its 40 steps."),
        (
            {"ending": {"reason": "goal"}},
            {"eval.stop_at": 0.7},
            "Finished: Evaluation reached eval.stop_at (70%) at step 40",
        ),
        ({"ending": {"reason": "callback"}}, {}, "Finished: A callback ended it after step 40 of 100."),
        ({"ending": {"reason": "stopped"}}, {}, "Stopped: It was asked to, after step 40 of 100."),
        ({"ending": {"reason": "failed", "message": "http://me:pw@x {is} down"}}, {}, "of 100. http://x {is} down"),
        ({"ending": None}, {}, "Not finished: It was at step 40 of 100"),
        ({"exported_step": 40}, {"eval.stop_at": 0.7}, "Finished: Evaluation reached"),
        ({"exported_step": 40}, {}, "Not finished"),  # train.steps has been raised since
        ({}, {"train.steps": 40}, "Not finished"),  # killed before its model was written
        (
            {"started_from": {"run": "a", "step": 3}, "exports": {"best": {"step": 20}}},
            {},
            "step 3. best/ holds step 20.",
        ),
    ],
)
def test_the_state_says_whether_a_run_is_finished_and_why(tmp_path, facts, settings, said):
    state = state_of(loaded(tmp_path, reaching(40), facts=facts, settings=settings))
    assert said in f"{state.word}: {state.why}"


def test_a_finished_run_of_the_first_release_is_known_as_such():
    (run,) = load_runs([needs.ROOT / "tests" / "fixtures" / "format-1" / "run"])
    assert state_of(run).why == "It ran all of its 2 steps."
