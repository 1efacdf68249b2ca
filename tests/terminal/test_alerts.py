import logging
from pathlib import Path

import erl
from erl.terminal.alerts import Alerts
from tests.report.folders import steps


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
