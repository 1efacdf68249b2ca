"""Reading and writing unified diffs."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass

_FILE = re.compile(r'^diff --git "?a/(.+?)"? "?b/(.+?)"?\r?$', re.MULTILINE)
_HUNK = re.compile(r"^@@ -\d+(?:,\d+)? \+\d+(?:,\d+)? @@.*\n", re.MULTILINE)


@dataclass(frozen=True)
class FileDiff:
    path: str
    text: str

    def hunks(self) -> list[tuple[str, str]]:
        """Each hunk's lines before and after. Empty unless the diff only changes the text of a file that stays."""
        header, *bodies = _HUNK.split(self.text)
        if re.search(r"^(new|deleted|old|rename|copy) ", header, re.MULTILINE) or "\n\\ " in self.text:
            return []
        return [(_side(body, " -"), _side(body, " +")) for body in bodies]


def _side(body: str, signs: str) -> str:
    return "\n".join(line[1:] for line in body.split("\n") if line and line[0] in signs)


def split_files(patch: str) -> list[FileDiff]:
    headers = list(_FILE.finditer(patch))
    ends = [header.start() for header in headers[1:]] + [len(patch)]
    return [FileDiff(header[2], patch[header.start() : end]) for header, end in zip(headers, ends, strict=False)]


def touched_paths(patch: str) -> set[str]:
    return {path for pair in _FILE.findall(patch) for path in pair}


def write_diff(path: str, old: str | None, new: str | None) -> str:
    """None stands for a file that does not exist."""
    lines = difflib.unified_diff(
        (old or "").splitlines(keepends=True),
        (new or "").splitlines(keepends=True),
        "/dev/null" if old is None else f"a/{path}",
        "/dev/null" if new is None else f"b/{path}",
    )
    body = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return f"diff --git a/{path} b/{path}\n{body}"
