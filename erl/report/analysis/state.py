"""Whether a run is finished, and why."""

from __future__ import annotations

from dataclasses import dataclass

from erl.report.analysis.runs import Run
from erl.report.analysis.wording import one_line, percent
from erl.system.secrets import without_secrets

# The reason that run.json gives: a word for it, and what follows that word.
_ENDINGS = {
    "steps": ("Finished", "It ran all of its {planned:,} steps."),
    "goal": ("Finished", "Evaluation reached eval.stop_at ({goal}) at step {step:,} of at most {planned:,}."),
    "callback": ("Finished", "A callback ended it after step {step:,} of {planned:,}."),
    "stopped": ("Stopped", "It was asked to, after step {step:,} of {planned:,}. The same command resumes."),
    "failed": ("Failed", "It ended after step {step:,} of {planned:,}. {message}"),
}
_NO_ENDING = ("Not finished", "It was at step {step:,} of {planned:,}, and is either running or was cut short.")


@dataclass(frozen=True)
class State:
    word: str
    why: str

    @property
    def finished(self) -> bool:
        return self.word == "Finished"


def state_of(run: Run) -> State:
    ending = run.section("ending")
    word, why = _ENDINGS.get(str(ending.get("reason") or _reason_by_export(run)), _NO_ENDING)
    facts = {
        "step": run.last_step,
        "planned": run.settings["train.steps"],
        "goal": percent(run.settings["eval.stop_at"] or 0),
        "message": one_line(without_secrets(str(ending.get("message") or "")), 600),
    }
    return State(word, " ".join([why.format(**facts).strip(), *_remarks(run)]))


def _reason_by_export(run: Run) -> str | None:
    """The first release recorded no ending, but exported a model only when it had finished."""
    if run.facts.get("exported_step") != run.last_step:
        return None
    if run.last_step >= run.settings["train.steps"]:
        return "steps"
    goal = run.settings["eval.stop_at"]
    _, success = run.measured("eval/success")
    return "goal" if goal and len(success) and success[-1] >= goal else None


def _remarks(run: Run) -> list[str]:
    remarks = []
    parent = run.section("started_from")
    if parent:
        remarks.append(f"It branched from {parent.get('run')} after step {parent.get('step')}.")
    best = run.section("exports", "best")
    if best:
        remarks.append(f"best/ holds step {best.get('step')}.")
    return remarks
