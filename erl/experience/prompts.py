"""The words put before the reflector and the retry."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
import jinja2.sandbox

from erl.chat.messages import reply_message, with_calls_as_text
from erl.config.load import read_yaml
from erl.config.schema import AlgorithmConfig
from erl.errors import InputError, suggest
from erl.system.text import cut_middle, read_text
from erl.types import Attempt, End, Ids

_ATTEMPT = ("system", "observation", "task", "turns", "feedback", "reward", "ending")
_VARIABLES = {
    "system": ("replace",),
    "reflection": (*_ATTEMPT, "transcript", "memory", "replace", "resumes"),
    "follow_up": (*_ATTEMPT, "memory", "replace"),
    "transcript": _ATTEMPT,
    "pooled": ("failures", "success"),
    "feedback": _ATTEMPT,
    "lesson": ("system", "lesson"),
    "replaced": ("lesson",),
    "example": ("transcript",),
    "mistake": ("pooled",),
    "resumed": ("observation", "lesson"),
    "next_turn": ("observation", "lesson"),
    "revision": ("observation", "lesson"),
}
_ENDINGS = {End.DONE: "", End.TURNS: "You ran out of turns.", End.CONTEXT: "The conversation grew too long."}
_SPEAKERS = {"assistant": "You", "user": "User"}
_CHARACTERS_PER_TOKEN = 32  # more than any text has on average
_GAP = "[...]"
_TAGGED = re.compile(r"<prompt>((?:(?!<prompt>).)*?)</prompt>", re.DOTALL | re.IGNORECASE)
_MISTAKE = re.compile(r"[*_`]*\bmistake[*_` ]*:[*_` ]*(?:turn *)?(\d{1,6})[*_`. ]*$", re.IGNORECASE | re.MULTILINE)


class Shown(NamedTuple):
    """All that a template sees of a turn."""

    text: str
    observation: str


class _Template(NamedTuple):
    jinja: jinja2.Template
    variables: set[str]  # those that it uses


class Prompts:
    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._replace = config.lesson == "replace"
        self.resumes = config.retry_from == "mistake"
        self._templates = _compile(Path(__file__).with_suffix(".yaml"))
        if config.prompts is not None:
            named = Path(__file__).with_name(f"{Path(config.prompts).name}_prompts.yaml")
            self._templates |= _compile(Path(config.prompts_file or named))
        self.system = self._render("system", replace=self._replace)

    def why_memory_is_unseen(self) -> str | None:
        """A warning, if training fills a memory that its prompts leave out."""
        config = self._config
        if not config.memory or config.supervised or config.lessons_only:  # the last shows it in evaluation
            return None
        reflects = config.name == "erl" and config.may_reflect
        if config.memory == "bank":
            variable = "lesson"
            templates = ["lesson"] if config.name == "erl" else []
        elif reflects:
            variable = "memory"
            templates = ["reflection", "follow_up"] if config.reflect_in == "attempt" else ["reflection"]
        elif config.memory is True:  # it takes only reflections, and so stays empty
            return None
        else:
            return (
                "algorithm.memory is filled, but only a reflector is shown it, and this run has none. "
                "That takes algorithm.name=erl and algorithm.reflection=model."
            )
        lacking = [name for name in templates if variable not in self._templates[name].variables]
        if not lacking:
            return None
        return (
            f"algorithm.memory is filled, but the template `{lacking[0]}` of algorithm.prompts={config.prompts} never "
            f"shows it. Use prompts that have {{{{ {variable} }}}} there, or start a run with algorithm.memory=false."
        )

    def reflection(self, attempt: Attempt, memory: str, keep: int, siblings: Sequence[Attempt] = ()) -> str:
        """The reflector's message, with about `keep` characters of the turns. The task is never shortened."""
        question = ""
        if self.needs_transcript(attempt):
            question = self._render("mistake", pooled=bool(siblings))
        shown = self._pooled(attempt, keep, siblings, numbered=bool(question))
        settings = {"replace": self._replace, "resumes": self.resumes}
        message = self._render("reflection", **shown, memory=_clip(memory, keep), **settings)
        return f"{message}\n{question}".strip()

    def follow_up(self, attempt: Attempt, memory: str, keep: int) -> str:
        """The message that asks for a lesson at the end of the attempt's own chat."""
        return self._render("follow_up", **_show(attempt, keep), memory=_clip(memory, keep), replace=self._replace)

    def needs_transcript(self, attempt: Attempt) -> bool:
        """Whether the reflector must blame a turn, for which it is shown their numbers."""
        return self.resumes and attempt.mistake is None

    def transcript(self, attempt: Attempt, keep: int, siblings: Sequence[Attempt] = ()) -> str:
        shown = self._pooled(attempt, keep, siblings)
        return f"{shown['transcript']}\n{shown['feedback']}".strip()

    def feedback(self, attempt: Attempt, keep: int, siblings: Sequence[Attempt] = ()) -> str:
        """What the environment said of each failure, and nothing that the model did."""
        failures = [each for each in (attempt, *siblings) if not each.success]
        return distinct_lines(self._render("feedback", **_show(each, keep // len(failures))) for each in failures)

    def joined(self, lessons: Sequence[str | None]) -> str:
        """What a retry reads of a chain's lessons. A prompt that replaces another was written with that in view."""
        return distinct_lines(lessons[-1:] if self._replace else lessons)

    def lesson_in(self, reflection: str) -> str | None:
        """The lesson that a reflection holds, or None if it is malformed."""
        if self._replace:
            reflection = "".join(_TAGGED.findall(reflection)[-1:])
        if self.resumes:
            reflection = _MISTAKE.sub("", reflection)
        return reflection.strip() or None

    def mistake_in(self, reflection: str) -> int | None:
        """The turn that a reflection blames."""
        named = _MISTAKE.findall(reflection)
        return int(named[-1]) if named else None

    def after_replay(self, observation: str, lesson: str) -> str:
        """The answer to a retry's last replayed turn, with the lesson."""
        return self._render("resumed", observation=observation, lesson=lesson)

    def next_turn(self, failed: Attempt, lesson: str) -> str:
        """The message that asks for a retry at the end of the failed attempt's own chat."""
        observation = failed.observation if len(failed.turns) > 1 else ""  # after one turn it is still in view
        return self._render("next_turn", observation=observation, lesson=lesson)

    def for_revision(self, observation: str, lesson: str) -> str:
        """The last message of a logged prompt, with the lesson."""
        return self._render("revision", observation=observation, lesson=lesson)

    def with_lesson(self, system: str, lesson: str) -> str:
        """The retry's system prompt. An added lesson goes last, so that the part before it stays a shared prefix."""
        return self._render("replaced", lesson=lesson) if self._replace else self.appended(system, lesson)

    def appended(self, system: str, lesson: str) -> str:
        return self._render("lesson", system=system, lesson=lesson)

    def example(self, success: Attempt, keep: int) -> str:
        """A successful attempt, for the teacher of one that failed."""
        return self._render("example", transcript=self._render("transcript", **_show(success, keep)))

    def _pooled(
        self, attempt: Attempt, keep: int, siblings: Sequence[Attempt], numbered: bool = False
    ) -> dict[str, Any]:
        """The attempt's variables, with the siblings' transcripts and feedback in with its own."""
        attempts = [attempt, *siblings]
        shown = [_show(each, keep // len(attempts), numbered) for each in attempts]
        transcripts = [self._render("transcript", **each) for each in shown]
        if not siblings:
            return shown[0] | {"transcript": transcripts[0]}
        failed = [index for index, each in enumerate(attempts) if not each.success]
        failures = list(dict.fromkeys(transcripts[index] for index in failed))
        success = next((text for text, each in zip(transcripts, attempts, strict=True) if each.success), "")
        return shown[0] | {
            "transcript": self._render("pooled", failures=failures, success=success),
            "feedback": distinct_lines(shown[index]["feedback"] for index in failed),
        }

    def _render(self, name: str, **variables: Any) -> str:
        try:
            return self._templates[name].jinja.render(variables).strip()
        except jinja2.TemplateError as error:
            raise InputError(f"algorithm.prompts: the template `{name}` failed: {error}") from error


def characters_that_fit(prompt: Callable[[int], Ids], limit: int) -> int:
    """Nearly the most characters to keep for the prompt to have at most `limit` tokens, or 0."""
    keep = max(limit, 0) * _CHARACTERS_PER_TOKEN
    while keep:
        tokens = len(prompt(keep))
        if tokens <= limit:
            break
        keep = int(keep * min(0.8, limit / tokens))
    return keep


def distinct_lines(texts: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(text for text in texts if text))


def _compile(path: Path) -> dict[str, _Template]:
    several = path.suffix.lower() in (".yaml", ".yml")
    sources = read_yaml(path) if several else {"reflection": read_text(path).rstrip()}
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
    templates = {}
    for name, source in sources.items():
        if name not in _VARIABLES:
            raise InputError(f"{path}: unknown key {name}. {suggest(str(name), _VARIABLES)}")
        source = str(source or "")
        try:
            used = jinja2.meta.find_undeclared_variables(jinja.parse(source))
            template = jinja.from_string(source)
            template.globals = dict(jinja.globals)  # Jinja's chained ones are slow to copy for every render
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{path}, line {error.lineno} of `{name}`: {error.message}") from error
        for variable in sorted(used - set(_VARIABLES[name])):
            raise InputError(f"{path}: `{name}` has no variable {variable}. {suggest(variable, _VARIABLES[name])}")
        if name == "reflection" and not used:
            raise InputError(f"{path}: the reflector would see nothing of the attempt. Put {{{{ transcript }}}} in it.")
        templates[name] = _Template(template, used)
    return templates


def _show(attempt: Attempt, keep: int, numbered: bool = False) -> dict[str, Any]:
    turns = [Shown(with_calls_as_text(reply_message(call.reply)), call.observation) for call in attempt.turns]
    if numbered:
        turns = [Shown(f"[turn {number}] {turn.text}", turn.observation) for number, turn in enumerate(turns, 1)]
    earlier = [f"{_SPEAKERS.get(each['role'], 'Environment')}: {with_calls_as_text(each)}" for each in attempt.history]
    return {
        "system": attempt.system,
        "observation": attempt.observation,
        "task": "\n\n".join([attempt.system, *earlier, attempt.observation]).strip(),
        "turns": _shorten(turns, keep),
        "feedback": _clip(attempt.feedback, max(keep, 200)),
        "reward": f"{attempt.reward:.3g}",
        "ending": _ENDINGS[attempt.end],
    }


def _shorten(turns: Sequence[Shown], keep: int) -> list[Shown]:
    """Cut the middle out of long texts, and then turns out of the middle. The last turn is the last to go."""

    def size(turn: Shown) -> int:
        return len(turn.text) + len(turn.observation) + 1

    if sum(map(size, turns)) <= keep:
        return list(turns)
    kept = [Shown(_clip(turn.text, keep // 4), _clip(turn.observation, keep // 3)) for turn in turns]
    total = sum(map(size, kept))
    fewest = 1 if keep else 0
    while len(kept) > fewest and total > keep:
        total -= size(kept.pop((len(kept) - 1) // 2))
    if len(kept) < len(turns):
        kept.insert(len(kept) // 2, Shown(_GAP, _GAP))
    return kept


def _clip(text: str, keep: int) -> str:
    return cut_middle(text, keep, f" {_GAP} ")
