import logging
import random
from pathlib import Path

import pytest

import erl
from erl.report.analysis.findings import Alerts, findings
from erl.report.analysis.runs import load_runs
from tests.report.folders import steps, write_run

WORTH = {"gain/first": 2, "cost/first": 1000, "cost/retry": 4000}


def found(tmp_path, metrics, settings=None):
    (run,) = load_runs([write_run(tmp_path / "run", metrics, settings=settings)])
    return findings(run)


def until(last, before, after):
    return lambda step: before if step <= last else after


@pytest.mark.parametrize(
    ("changes", "title", "words"),
    [
        ({"success/first": until(10, 0.75, 0.125)}, "Collapse", "from 75% in steps 1 to 10 to 12% in steps 31 to 40"),
        (
            {
                "eval/success": until(20, 0.8, 0.2),
                "eval/success_low": until(20, 0.7, 0.1),
                "eval/success_high": until(20, 0.9, 0.3),
            },
            "Collapse",
            "Evaluation success fell from 80% at step 1 to 20% at step 40",
        ),
        ({"entropy": until(20, 2.0, 0.01), "success/first": 0.1}, "Entropy collapse", "from 2 to 0.01 nats"),
        ({"no_signal/first": 0.95, "success/first": 0, "success/retry": None}, "Groups with no signal", "95% of"),
        (WORTH | {"gain/retry": until(3, 1, 0)}, "Retries do not pay", "80% of the run's cost"),
        ({"truncated/replies": 0.4}, "Heavy truncation", "rollout.max_turn_tokens"),
        ({"truncated/reflections": 0.4}, "Heavy truncation", "rollout.max_reflection_tokens"),
        ({"truncated/context": 0.4}, "Heavy truncation", "40% of attempts ran out of context"),
        ({"truncated/turns": 1.0}, "Heavy truncation", "env.max_turns"),
        ({"sampler/mismatch": until(1, 0.3, 0.02)}, "Sampler mismatch", "1 of 40 steps, and 0.3 apart at step 1"),
        ({"reflection/malformed": 8}, "Malformed reflections", "80% of reflections"),
        ({"updates/non_finite": until(3, 1, 0)}, "Gradients that were not finite", "3, the last at step 3"),
        ({"episodes/errors": until(2, 4, 0)}, "Faults", "8, the last at step 2"),
        ({"eval/errors": until(2, 1, 0)}, "Faults in evaluation", "2, the last at step 2"),
    ],
)
def test_each_trouble_is_warned_of_in_words(tmp_path, changes, title, words):
    (finding,) = found(tmp_path, steps(40, changes))
    assert (finding.title, finding.warning) == (title, True)
    assert words in finding.text


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"success/first": lambda step: 0.1 if 15 < step < 25 else 0.8},
        {"entropy": until(20, 2.0, 0.01), "success/first": 0.95},
        {"entropy": until(20, 2.0, 0.01), "success/first": lambda step: max(step - 30, 0) * 0.08},
        {"entropy": until(20, 2.0, 0.01), "success/first": 0.4, "eval/success": 0.9},
        {"truncated/replies": until(20, 0.9, 0.0)},
        {"truncated/reflections": until(20, 0.9, None)},
        {"sampler/mismatch": 0.02},
        {"reflection/malformed": 8, "episodes/rounds": 3},
        {"eval/success": until(20, 0.5, 0.0), "eval/success_low": until(20, 0.1, 0.0), "eval/success_high": 0.6},
    ],
    ids=[
        "healthy",
        "recovered",
        "mastered",
        "rising",
        "good when evaluated",
        "mended",
        "no retries left",
        "bfloat16",
        "chains",
        "few tasks",
    ],
)
def test_a_run_that_is_well_gets_no_warning(tmp_path, changes):
    assert found(tmp_path, steps(40, changes)) == []


def test_the_noise_of_small_batches_is_no_collapse(tmp_path):
    chance = random.Random(0)
    for number in range(20):
        metrics = steps(100, {"success/first": lambda _: sum(chance.random() < 0.2 for _ in range(4)) / 4})
        assert found(tmp_path / str(number), metrics, {"train.tasks_per_step": 2}) == []


@pytest.mark.parametrize(("success", "title"), [(0.98, "Little left to learn"), (0.0, "Learning from retries")])
def test_no_signal_is_only_a_note_when_tasks_are_solved_or_retries_teach(tmp_path, success, title):
    (finding,) = found(tmp_path, steps(20, {"no_signal/first": 0.95, "success/first": success}))
    assert (finding.title, finding.warning) == (title, False)


def test_float32_is_held_to_a_closer_match(tmp_path):
    (finding,) = found(tmp_path, steps(2, {"sampler/mismatch": 0.02}), {"model.dtype": "float32"})
    assert finding.title == "Sampler mismatch"


@pytest.mark.parametrize(("bits", "words"), [(32, "4 of 4 steps"), (until(3, 16, 32), "1 of 4 steps"), (16, None)])
def test_the_limit_of_the_mismatch_follows_the_arithmetic_that_auto_chose_in_each_step(tmp_path, bits, words):
    said = found(tmp_path, steps(4, {"sampler/mismatch": 0.003, "model/bits": bits}), {"model.dtype": "auto"})
    assert [words in finding.text for finding in said] == ([True] if words else [])


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def said_by_step(caplog, metrics, earlier=()):
    alerts = Alerts(Path("run"), {}, earlier)
    told = {}
    for record in metrics:
        caplog.clear()
        alerts.step(record)
        if said(caplog):
            told[record["step"]] = said(caplog)
    return told


def test_each_warning_is_said_once_with_its_remedy_at_the_step_that_shows_it(caplog):
    changes = {"updates/non_finite": lambda step: int(step >= 3), "truncated/replies": 0.5, "truncated/context": 0.5}
    told = said_by_step(caplog, steps(30, changes | {"episodes/total": 64}))
    assert list(told) == [3, 4]  # shares wait for 256 episodes
    assert "Updates dropped: 1, the last at step 3. Look for huge rewards" in told[3][0]
    assert [message.split()[-1] for message in told[4]] == ["rollout.max_turn_tokens.", "rollout.max_context_tokens."]


def test_a_bad_start_of_a_few_episodes_is_not_warned_of_and_nor_is_a_note(caplog):
    changes = {"episodes/total": 8, "success/first": 0, "no_signal/first": 1.0}
    assert said_by_step(caplog, steps(20, changes | {"success/retry": lambda step: 0.1 * (step % 4 == 0)})) == {}


def test_a_short_run_is_judged_at_its_end(caplog):
    alerts = Alerts(Path("run"), {}, [])
    alerts.step(steps(1, {"no_signal/first": 1.0, "success/first": 0, "success/retry": 0})[0])
    assert said(caplog) == []
    alerts.finish()
    (message,) = said(caplog)
    assert message.startswith("Groups with no signal.")


def test_a_collapse_is_seen_across_a_resume(caplog):
    metrics = steps(30, {"success/first": lambda step: 0.9 if step <= 15 else 0.0})
    (message,) = [message for told in said_by_step(caplog, metrics[15:], metrics[:15]).values() for message in told]
    assert message.startswith("Collapse. First-attempt success fell from 90%")


def test_a_run_whose_updates_are_dropped_says_so(settings_for, tmp_path, caplog):
    (tmp_path / "huge.py").write_text(
        "import itertools, erl\n"
        "rewards = itertools.cycle([1.0, -1e30])\n"
        "class Huge(erl.Env):\n"
        "    def reset(self, task): return erl.Start('echo', 'sun')\n"
        "    def step(self, text): return erl.Step('over', next(rewards), True)\n"
    )
    changes = [f"env.name={tmp_path}/huge.py:Huge", "algorithm.name=rl", "algorithm.estimator=rloo", "train.steps=2"]
    erl.train(erl.load_config(None, settings_for(*changes, "sampler.deterministic=true")))
    assert sum("Updates dropped" in message for message in said(caplog)) == 1


@pytest.mark.parametrize(
    ("count", "changes"),
    [
        (2, {"gain/retry": 0}),  # too soon to tell
        (40, {"gain/retry": 3}),
        (40, {"gain/retry": 0, "gain/first": 0}),  # nothing else would pay either
    ],
)
def test_retries_are_blamed_only_where_they_clearly_do_not_pay(tmp_path, count, changes):
    assert not found(tmp_path, steps(count, WORTH | changes))
