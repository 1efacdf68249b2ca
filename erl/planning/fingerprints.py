"""Digests of what a run is trained on, of the user's code that it runs, and of what it is scored on."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from erl.config.objects import settings_in
from erl.config.schema import Config, EnvConfig
from erl.envs.catalog import Source
from erl.planning.object_digests import object_digest
from erl.sft.chat_files import fingerprint, whole_fingerprint
from erl.sft.demonstrations import Demonstration
from erl.system.given import GivenCode, is_unnamed
from erl.system.text import read_text
from erl.system.user_code import file_digest, import_graph
from erl.types import Task

# What decides a reward, and is left out where a suite says which tasks are the same task.
_GOLD = ("answers", "queue", "test_patch", "FAIL_TO_PASS", "PASS_TO_PASS")
_MODULE = r"[^\W\d]\w*(?:\.\w+)*"
_REFERENCE = re.compile(rf"(.+\.py|{_MODULE}):[\w./-]+")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")  # a command's other files may be what it writes


def fingerprints(config: Config, sources: Mapping[str, Source], chats: Sequence[Demonstration]) -> dict[str, str]:
    """A run resumes only while those that it stored are unchanged.

    Each is under a config key, with a colon and a noun where it is not simply that key's data.
    """
    found = {}
    for source in sources.values():
        key = f"{source.suite.key}.train"
        found[key] = source.fingerprint
        found[f"{key}:gold answer of a task"] = digest(list(map(_gold, source.train)))
    if chats:
        found["sft.data"] = fingerprint(chats)
        found["sft.data:reasoning or tools of a chat"] = whole_fingerprint(chats)
    files = {"algorithm.prompts": config.algorithm.prompts_file, "model.chat_template": config.model.chat_template}
    for key, path in files.items():
        if path is not None:
            found[f"{key}:file"] = digest(read_text(Path(path)).rstrip())
    return found


def evaluation_digest(config: Config, sources: Mapping[str, Source], tasks: Mapping[str, Sequence[Task]]) -> int:
    """Equal for scores that may be compared: of the same tasks, drawn alike, and judged by the same code.

    It is a number, as all metrics are.
    """
    contents = [
        digest([sources[name].suite.identity(task.data), _gold(task)]) for name in tasks for task in tasks[name]
    ]
    temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
    sampling = [float(temperature), float(config.eval.top_p), config.eval.top_k]
    code = _file_digests(list(_environment_places(config.env))) | _object_digests(config.env)
    return int(digest([sorted(contents), sampling, sorted(code.values())])[:8], 16)


def code_places(config: Config) -> list[str]:
    """The files and modules of the user's that a config names."""
    algorithm = config.algorithm
    extensions = [algorithm.estimator, algorithm.loss, algorithm.memory, config.run.callbacks]
    return [*_environment_places(config.env), *_places(extensions)]


def code_digests(config: Config) -> dict[str, str]:
    """Of each of the user's files by its path, and of each of a program's objects by its name."""
    return _file_digests(code_places(config)) | _object_digests(config)


def given_objects(settings: Config | EnvConfig) -> list[GivenCode]:
    """The functions and classes that no file holds."""
    values = (value for _, value in settings_in(dataclasses.asdict(settings)))
    return [value for value in values if isinstance(value, GivenCode) and is_unnamed(value)]


def _object_digests(settings: Config | EnvConfig) -> dict[str, str]:
    digests: dict[str, str] = {}
    for given in given_objects(settings):
        name = f"{given} of {given.key}"
        digests[name] = digests.get(name, "") + object_digest(given.code)  # callbacks may share a name
    return digests


def _file_digests(places: Sequence[str]) -> dict[str, str]:
    """By path, those of the named files and of the user's files that they import."""
    return {str(module.path): file_digest(module.path) for module in sorted(import_graph(places))}


def _environment_places(env: EnvConfig) -> Iterator[str]:
    for source in env.sources.values():
        yield from _places([source.name, source.options])
        words = source.options.get("command", ()) if source.name == "agent" else ()
        for before, word in itertools.pairwise(["", *map(str, words)]):
            if (before == "-m" and re.fullmatch(_MODULE, word)) or (word.endswith(_SCRIPTS) and word.startswith("/")):
                yield word


def _places(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _places(item)
    elif isinstance(value, str) and (reference := _REFERENCE.fullmatch(value)):
        yield reference[1]


def _gold(task: Task) -> list[Any]:
    return [task.data[name] for name in _GOLD if name in task.data]


def template_digest(template: Any) -> str:
    """Of a tokenizer's chat template, which may be several by name."""
    return digest(template.rstrip() if isinstance(template, str) else template)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
