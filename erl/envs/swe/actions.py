"""The agent's tools: their options, how a reply names one, what each does, and the reference patch in their terms."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass
from typing import Literal

from erl.config.fields import Code, setting
from erl.envs.replies import CutOff, without_thoughts
from erl.envs.swe.records import FileDiff, split_files
from erl.envs.swe.sandbox import Outcome, Refusal, Sandbox
from erl.system.text import cut_middle

SYSTEM = """\
Fix the issue in the repository at /testbed. There is no network and no git history. Hidden tests judge your \
change; edits to tests do not count. End each reply with one action:
view: PATH [LINE]
search: TEXT
edit: PATH <old>exact text</old> <new>its replacement</new>
shell: COMMAND
submit
An edit without <old> writes the whole file. Put a command of several lines in a ``` block after shell:"""
NO_ACTION = "No action found. Start a line with view:, search:, edit: or shell:, or write submit."
VIEW_LINES = 80

_ACTION = re.compile(
    r"^[ \t*`-]{0,8}(?:action\**:\** )?(?:(view|search|edit|shell)\**:(?:\*\*)?[ \t]*|submit[ \t*`.:\r]*$)",
    re.IGNORECASE | re.MULTILINE,
)

_TAGS = ("<old>", "</old>", "<new>", "</new>")


@dataclass(frozen=True)
class SweOptions:
    reward: Literal["binary", "share", "judge"] = setting(
        "share", "`share` is the share of `FAIL_TO_PASS` tests fixed, and 0 if a `PASS_TO_PASS` test breaks."
    )
    judge: str | Code | None = setting(None, "For `reward: judge`: `file.py:function` or `module:function`.")
    repositories: str | None = setting(None, "For bubblewrap: a folder of `INSTANCE_ID/repo` and `INSTANCE_ID/venv`.")
    container: str | None = setting(None, "A command that starts a task's image, to use in place of bubblewrap.")
    command_seconds: float = setting(60.0, "Time limit of one command of the model's.", above=0)
    test_seconds: float = setting(200.0, "Time limit of the hidden tests. Past it, the attempt earns 0.", above=0)
    memory_mb: int = setting(4096, "Limit on a command's memory, and on each writable folder's size.", at_least=64)
    output_characters: int = setting(4000, "Longer observations are cut in the middle.", at_least=100)
    issue_characters: int = setting(12000, "A longer issue is cut in the middle.", at_least=100)
    system: str | None = setting(None, "A system prompt to use in place of the built-in one.")


@dataclass(frozen=True)
class Action:
    name: str
    rest: str  # of the reply

    @property
    def line(self) -> str:
        line = self.rest.partition("\n")[0].strip()
        # A lone backtick closes the code span that the whole action stood in.
        return line.strip("`") if line.startswith("`") or line.count("`") == 1 else line


def parse_action(reply: str) -> Action | None:
    """The first action after the model's thoughts. None if the length limit fell inside it."""
    answer = without_thoughts(reply)
    match = _ACTION.search(answer)
    if match is None:
        return None
    action = Action((match[1] or "submit").lower(), answer[match.end() :])
    if isinstance(reply, CutOff) and not _is_whole(action, alone=not answer[: match.start()]):
        return None
    return action


def _is_whole(action: Action, *, alone: bool) -> bool:
    """Half of a command may do what the whole would not, so one counts only if something follows it."""
    if action.name == "edit":
        return "</new>" in action.rest
    if action.name != "shell":
        return alone or "\n" in action.rest
    if action.rest.lstrip().startswith("```"):
        return action.rest.count("```") > 1
    return "\n" in action.rest and not _continues(action.line)


def perform(action: Action, sandbox: Sandbox, options: SweOptions) -> str:
    """Carry out any action but `submit`, and return the observation."""
    tool = {"view": _view, "search": _search, "edit": _edit, "shell": _shell}[action.name]
    try:
        observation = tool(action, sandbox, options)
    except Refusal as refusal:
        observation = f"The {action.name} failed: {refusal}."
    return shorten(observation, options.output_characters)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters that a tokenizer can encode, from the text's two ends."""
    if len(text) > limit:
        gap = "\n[... cut ...]\n"
        text = cut_middle(text, limit - len(gap), gap)
    return text.encode(errors="replace").decode()


def _view(action: Action, sandbox: Sandbox, options: SweOptions) -> str:
    numbered = re.search(r"[ :]\[?(\d{1,9})(?:[-:, ]\d{1,9})?\]?$", action.line[:4096])
    path = (action.line[: numbered.start()] if numbered else action.line).strip(" '\"") or "."
    listing = sandbox.run(f"cd -- {shlex.quote(path)} && ls -p", options.command_seconds)
    if listing.status == 0:
        return listing.output.rstrip() or "The folder is empty."
    lines = sandbox.read(path).removesuffix("\n").split("\n")
    first = min(max(int(numbered[1]), 1), len(lines)) if numbered else 1
    shown: list[str] = []
    room = options.output_characters - len(path) - 40
    for number, line in enumerate(lines[first - 1 : first - 1 + VIEW_LINES], first):
        room -= len(entry := f"{number}|{line}") + 1
        if room < 0 and shown:
            break
        shown.append(entry)
    return "\n".join([f"{path}, lines {first} to {first + len(shown) - 1} of {len(lines)}:", *shown])


def _search(action: Action, sandbox: Sandbox, options: SweOptions) -> str:
    text = action.line
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if not text:
        raise Refusal("give the text to look for")
    command = f"grep -rnIFs -e {shlex.quote(text)} | LC_ALL=C sort -t: -k1,1 -k2,2n | cut -c-200"
    outcome = sandbox.run(command, options.command_seconds, keep=4 * options.output_characters)
    return _describe(outcome, options) if outcome.output or outcome.limit else "No file holds that text."


def _edit(action: Action, sandbox: Sandbox, options: SweOptions) -> str:
    path = re.split(r"<old>|<new>", action.line)[0].strip(" `'\"")
    old, new = _tagged(action.rest, "old"), _tagged(action.rest, "new")
    if not path or new is None or (old is None and "<old>" in action.rest):
        raise Refusal("write it as edit: PATH <old>exact text</old> <new>its replacement</new>")
    if old is None:
        sandbox.write(path, new + "\n")
        return f"Wrote {path}."
    text = sandbox.read(path)
    if "\r\n" in text and old not in text:
        old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
    if not old or old not in text:
        raise Refusal(f"the old text is not in {path}; copy it exactly, without line numbers")
    if (count := text.count(old)) > 1:
        raise Refusal(f"the old text occurs {count} times in {path}; add lines around it")
    sandbox.write(path, text.replace(old, new))
    line = text.count("\n", 0, text.index(old)) + 1
    return f"Edited {path} at line {line}."


def _tagged(text: str, tag: str) -> str | None:
    content, closed, _ = text.partition(f"<{tag}>")[2].partition(f"</{tag}>")
    return content.removeprefix("\n").removesuffix("\n") if closed else None


def _shell(action: Action, sandbox: Sandbox, options: SweOptions) -> str:
    first, _, later = action.rest.lstrip().partition("\n")
    if first.startswith("```") and first.count("```") == 1:
        command = later.partition("\n```")[0]
    else:
        command = action.rest if _continues(action.line) else action.line
    if not command.strip():
        raise Refusal("give a command")
    return _describe(sandbox.run(command, options.command_seconds, keep=4 * options.output_characters), options)


def _continues(line: str) -> bool:
    """Whether a command goes on past this line: a here-document, an open quote or a final backslash."""
    try:
        shlex.split(line[:10_000])
    except ValueError:
        return True
    return "<<" in line or not line


def _describe(outcome: Outcome, options: SweOptions) -> str:
    limits = {
        "time": f"[stopped after {options.command_seconds:g} seconds]",
        "memory": f"[stopped: more than {options.memory_mb} MB of memory]",
        "process": "[stopped: too many processes]",
    }
    ending = limits.get(outcome.limit) or (f"[exit status {outcome.status}]" if outcome.status else "")
    return f"{outcome.output.rstrip()}\n{ending}".strip("\n") or "[no output]"


def expert_replies(patch: str, sandbox: Sandbox, max_turns: int) -> list[str]:
    """A view and an edit for each hunk, or fewer and larger actions where the turns do not allow that."""
    viewed = [reply for diff in split_files(patch) for reply in _edits(diff, sandbox) or [_apply(diff.text)]]
    unviewed = [reply for reply in viewed if not reply.startswith("view:")]
    replies = next((plan for plan in (viewed, unviewed) if len(plan) < max_turns), [_apply(patch)])
    return [*replies, "submit"][:max_turns]


def _edits(diff: FileDiff, sandbox: Sandbox) -> list[str]:
    """Empty where the edit action cannot say what the diff does."""
    try:
        text = sandbox.read(diff.path)
    except Refusal:
        return []
    replies = []
    for old, new in diff.hunks():
        if not old or text.count(old) != 1 or any(tag in old + new for tag in _TAGS):
            return []
        line = text.count("\n", 0, text.index(old)) + 1
        replies += [f"view: {diff.path} {line}", f"edit: {diff.path}\n<old>\n{old}\n</old>\n<new>\n{new}\n</new>"]
        text = text.replace(old, new)
    return replies


def _apply(patch: str) -> str:
    return f"shell: git apply <<'END_OF_PATCH'\n{patch}END_OF_PATCH"
