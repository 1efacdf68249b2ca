"""Digests of what a run is trained on. A run resumes only while those that it stored are unchanged."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.config.schema import Config
from erl.envs.catalog import Source
from erl.rollout.chat_files import fingerprint, whole_fingerprint
from erl.rollout.demonstrations import Demonstration
from erl.system.text import read_text

# What decides a reward, and is left out where a suite says which tasks are the same task.
_GOLD = ("answers", "queue", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS")


def fingerprints(config: Config, sources: Mapping[str, Source], chats: Sequence[Demonstration]) -> dict[str, str]:
    """Each under a config key, with a colon and a noun where it is not simply that key's data."""
    found = {}
    for source in sources.values():
        key = f"{source.suite.key}.train"
        found[key] = source.fingerprint
        gold = [[task.data[name] for name in _GOLD if name in task.data] for task in source.train]
        found[f"{key}:gold answer of a task"] = digest(gold)
    if chats:
        found["sft.data"] = fingerprint(chats)
        found["sft.data:reasoning or tools of a chat"] = whole_fingerprint(chats)
    files = {"algorithm.prompts": config.algorithm.prompts_file, "model.chat_template": config.model.chat_template}
    for key, path in files.items():
        if path is not None:
            found[f"{key}:file"] = digest(read_text(Path(path)).rstrip())
    return found


def template_digest(template: Any) -> str:
    """Of a tokenizer's chat template, which may be several by name."""
    return digest(template.rstrip() if isinstance(template, str) else template)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
