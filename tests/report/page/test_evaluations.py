import pytest

from erl.errors import InputError
from erl.report.page.evaluations import evaluations_of
from erl.report.page.excerpts import embedded
from tests.report.folders import attempt, evaluated, loaded, uneven_evaluations, write_lines


def scored(*steps, digest=1):
    return [{"step": step, "eval/success": 0.5, "eval/digest": digest} for step in steps]


def tasks_by_step(shown):
    held = {}
    for episode in shown:
        held.setdefault(episode["step"], []).append((episode["task"], episode["member"]))
    return held


@pytest.mark.parametrize("room", [30_000, 300_000, 4_000_000])
def test_any_room_holds_the_first_and_last_evaluation_and_the_same_tasks_at_each_step(tmp_path, room):
    steps = range(0, 351, 5)
    run = loaded(tmp_path, scored(*steps), evaluations=uneven_evaluations(steps, tasks=30, samples=2))
    page = evaluations_of(run, room)
    held = tasks_by_step(page["shown"])
    assert held[0]
    assert all(tasks == held[350] for tasks in held.values())
    assert len(embedded(page).encode()) <= room
    assert (page["changes"]["won"]["count"], page["changes"]["lost"]["count"]) == (18, 3)


def test_huge_episodes_between_the_ends_cost_steps_and_not_tasks(tmp_path):
    evaluations = {
        step: [evaluated(slot, **attempt("x" * (5000 if 0 < step < 8 else 1), turns=5)) for slot in range(20)]
        for step in range(9)
    }
    held = tasks_by_step(evaluations_of(loaded(tmp_path, scored(*range(9)), evaluations=evaluations), 500_000)["shown"])
    assert {step: len(tasks) for step, tasks in held.items()} == {0: 20, 8: 20}


def test_the_sample_that_is_held_is_one_that_changed_as_its_task_did(tmp_path):
    evaluations = {
        step: [evaluated(0, **attempt("x" * 2000, sample in solved)) | {"member": sample} for sample in range(4)]
        for step, solved in {0: {0}, 1: {2, 3}}.items()
    }
    shown = evaluations_of(loaded(tmp_path, scored(0, 1), evaluations=evaluations), 15_000)["shown"]
    assert [(each["member"], each["first"]["success"], each["score"]) for each in shown] == [
        (2, False, [1, 4]),
        (2, True, [2, 4]),
    ]


def test_an_evaluation_of_other_tasks_or_one_that_is_being_written_is_not_compared(tmp_path):
    evaluations = {step: [evaluated(0, success=step == 2)] for step in range(4)}
    evaluations[1] = [evaluated(0, end="error", observation="", turns=[])]
    page = evaluations_of(loaded(tmp_path, scored(0) + scored(1, 2, digest=2), evaluations=evaluations), 100_000)
    assert (page["changes"]["from"], page["changes"]["to"]) == (1, 2)
    (won,) = page["changes"]["won"]["shown"]
    assert (won["before"], won["after"], won["faults"], won["opening"]) == ([0, 1], [1, 1], 1, "Go.")


def test_a_task_is_listed_by_what_tells_it_from_the_others_and_as_its_file_now_is(tmp_path):
    def evaluation(success):
        return [evaluated(slot, success=success, observation=f"The schema.\nRiver {slot}?\n") for slot in range(2)]

    run = loaded(tmp_path, scored(0, 1), evaluations={0: evaluation(False), 1: evaluation(True)})
    won = evaluations_of(run, 100_000)["changes"]["won"]
    assert {each["opening"] for each in won["shown"]} == {"River 0?", "River 1?"}
    write_lines(run.folder / "evaluations/step-000001.jsonl", evaluation(False))
    assert evaluations_of(run, 100_000)["changes"]["won"]["count"] == 0


def test_a_line_that_is_no_episode_names_its_file(tmp_path):
    with pytest.raises(InputError, match=r"evaluations/step-000000\.jsonl"):
        evaluations_of(loaded(tmp_path, scored(0), evaluations={0: [{"task": "a", "first": 3}]}), 100_000)
