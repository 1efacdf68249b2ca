"""What earlier releases stored in another way than this one does. The readers of a run folder ask here.

Stored names are spelled out, since they stay what they were whatever becomes of today's.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

Stored = Mapping[str, Any]

# A key that a run did not store takes its default. These are the keys whose default is not what such a run did.
SETTINGS_BEFORE_THEIR_KEYS = {
    "algorithm": {"distill_when": "rewarded"},
    "model": {"history": "sampled"},
    "train": {"guard": False},
}

_UNKNOWN_DIGEST = 0
_UNLISTED_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?")


def exports_of(facts: Stored) -> dict[str, Any]:
    """The exports in run.json, by name. The first release wrote model/ and adapter/, and listed no files."""
    unlisted = ("model", "adapter") if "exported_step" in facts else ()
    return {name: {"step": facts["exported_step"], "files": {}} for name in unlisted} | facts.get("exports", {})


def model_is_outdated(facts: Stored) -> bool:
    """The first release's model/ is better written anew from a checkpoint than copied."""
    return "exports" not in facts


def ours_if_unlisted(present: Sequence[str], coming: Collection[str]) -> list[str]:
    """The files that the first release wrote in such a folder: its weights, and what we are about to write again."""
    return [file for file in present if file in coming or _UNLISTED_WEIGHTS.fullmatch(file)]


def lesson_if_unstored(round_: Stored) -> str | None:
    """The first release kept what a retry read only in the reflection, or else in the retry's system prompt."""
    if round_.get("reflection"):
        return round_["reflection"]["lesson"]
    return round_["second"]["system"].removeprefix(round_["first"]["system"]).strip() or None


def lacks_prompts(attempt: Stored) -> bool:
    """Before attempts held their `tools`, only a chat with no calls and no branches was stored whole."""
    return "tools" not in attempt and any(turn.get("tool_calls") or turn.get("row") for turn in attempt["turns"])


def digest_if_unstored(evaluation: Stored, first_digest: int) -> int | None:
    """An evaluation with no digest goes with the first that has one, unless faults were left out of its score."""
    return None if evaluation.get("eval/errors") else first_digest


def best_without_digest_is_among(best: Stored, evaluations: Sequence[Stored]) -> bool:
    """Only its step says on which tasks such a best/ was chosen."""
    return any(record["step"] == best["step"] for record in evaluations)


def lacks_digest(record: Stored) -> bool:
    return "eval/success" in record and "eval/digest" not in record


def with_unknown_digests(metrics: Sequence[Stored]) -> list[Stored]:
    """Evaluations with no digest get one that no other has, for when the settings for them have changed."""
    return [{**record, "eval/digest": _UNKNOWN_DIGEST} if lacks_digest(record) else record for record in metrics]
