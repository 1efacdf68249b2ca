"""The reference patch, as the replies of an agent."""

from __future__ import annotations

from erl.envs.swe.patches import FileDiff, split_files
from erl.envs.swe.sandbox import Refusal, Sandbox

_TAGS = ("<old>", "</old>", "<new>", "</new>")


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
