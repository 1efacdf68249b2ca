"""Checking, writing out and indexing the task sets of a config."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import get_args

from erl.agents.endpoint.requests import ChatRequest
from erl.config.schema import Config
from erl.envs.catalog import Source, load_sources, open_suites
from erl.envs.hotpotqa import HotpotSuite
from erl.envs.programs.suite import AgentSuite
from erl.envs.runtime.checks import EnvFault
from erl.envs.runtime.pool import EnvPool, play_expert
from erl.envs.suite import Split
from erl.errors import InputError
from erl.logs.reading import ReadingOptions, read_logs
from erl.logs.summary import summary
from erl.system.files import write_atomically
from erl.system.progress import report_progress
from erl.types import End, Reply, Task

_STAND_IN = "I do not know."


def check(config: Config, play: int = 0) -> Iterator[str]:
    """A line on each split. The first `play` tasks of each are also played, by its expert or its agent."""
    yield from _log_summaries(config)  # first, since logs with nothing to train on are refused as they are loaded
    sources = load_sources(config.env, config.seed)
    with contextlib.closing(EnvPool({name: source.suite for name, source in sources.items()})) as pool:
        for source, split, tasks in _splits(sources):
            kinds = sorted(Counter(task.kind for task in tasks if task.kind).items())
            by_kind = f" ({', '.join(f'{kind} {count:,}' for kind, count in kinds[:20])})" if kinds else ""
            yield f"{source.suite.key}.{split}: {len(tasks):,} tasks{by_kind}"
            if tasks[:play] and isinstance(source.suite, AgentSuite):
                yield from _rehearsed(config, source.suite, tasks[:play])
            elif tasks[:play]:
                source.suite.prepare(tasks[:play])
                yield _played(pool, tasks[:play])


def generate(config: Config, folder: Path | None) -> Iterator[str]:
    """Do each source's slow preparation, and write its tasks as JSON Lines in `folder`."""
    sources = load_sources(config.env, config.seed)
    files = {}
    for source, split, tasks in _splits(sources):
        if tasks and folder is not None:
            prefix = re.sub(r"[^\w-]", "_", source.suite.name) + "-" if config.env.mix else ""
            path = folder / f"{prefix}{split}.jsonl"
            text = "".join(json.dumps(dict(task.data), default=str) + "\n" for task in tasks)
            if path in files or (path.exists() and not (path.is_file() and path.read_bytes() == text.encode())):
                raise InputError(f"{path} exists and holds something else. Remove it, or name another folder.")
            files[path] = text
    for source in sources.values():
        report_progress(f"preparing the tasks of {source.suite.name}")
        with contextlib.closing(source.suite):
            source.suite.prepare([*source.train, *source.eval])
        yield f"{source.suite.key}: {len(source.train):,} training and {len(source.eval):,} evaluation tasks are ready"
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error
        yield f"Wrote {path}"


def index(config: Config) -> Iterator[str]:
    """Build the search index of each HotpotQA source."""
    suites = [suite for suite in open_suites(config.env, config.seed).values() if isinstance(suite, HotpotSuite)]
    if not suites:
        raise InputError("env.name: only hotpotqa has a search index.")
    for suite in suites:
        if (corpus := suite.corpus()) is None:
            raise InputError(
                f"{suite.key} has no passages here to index. Set {suite.key}.options.corpus, or name task files "
                "with paragraphs (`erl-data download hotpotqa` fetches them), and leave out any url."
            )
        with contextlib.closing(suite):
            suite.search()
        yield f"{suite.key}: {len(corpus.store):,} passages, indexed for {suite.options.search} in {corpus.folder}"


def _log_summaries(config: Config) -> Iterator[str]:
    if all(source.name != "logs" for source in config.env.sources.values()):
        return
    for suite in open_suites(config.env, config.seed).values():
        for split in get_args(Split):
            if isinstance(suite.options, ReadingOptions) and (path := suite.path(split)) is not None:
                yield from summary(read_logs(path, suite.options, suite.key, suite.encoding), f"{suite.key}.{split}")


def _splits(sources: Mapping[str, Source]) -> Iterator[tuple[Source, Split, list[Task]]]:
    for source in sources.values():
        yield source, "train", source.train
        yield source, "eval", source.eval


def _rehearsed(config: Config, suite: AgentSuite, tasks: list[Task]) -> Iterator[str]:
    """An agent has no expert, so every call gets one fixed reply. The first call's input is shown."""
    from erl.agents.endpoint.rehearsal import Rehearsal  # transformers and the HTTP server are slow to import

    inputs = []

    def reply_to(request: ChatRequest, text: str) -> Reply:
        inputs.append(text)
        return Reply(_STAND_IN)

    rehearsal = Rehearsal(config, suite)
    attempts = []
    for number, task in enumerate(tasks):
        report_progress("the agent is playing", number, len(tasks))
        attempt = rehearsal.play(task, reply_to)
        if attempt.end is End.ERROR:
            raise InputError(f"{getattr(task.data, 'where', task.id)}: the agent failed: {attempt.feedback}")
        attempts.append(attempt)
    won = sum(attempt.success for attempt in attempts)
    full = sum(attempt.end is End.CONTEXT for attempt in attempts)
    crashes = [attempt.crash.reason for attempt in attempts if attempt.crash is not None]
    yield (
        f"  {len(tasks)} started; with {_STAND_IN!r} as the reply to every call ({len(inputs)} in all), the agent won "
        f"{won}, filled the context in {full} and crashed in {len(crashes)}{f': {crashes[0]}' if crashes else ''}"
    )
    if inputs:
        yield f"  The model's whole input in the first call:\n{inputs[0]}"


def _played(pool: EnvPool, tasks: list[Task]) -> str:
    won = 0
    lost = []
    for number, task in enumerate(tasks):
        report_progress("the expert is playing", number, len(tasks))
        try:
            attempt = asyncio.run(play_expert(pool, task))
        except EnvFault as fault:
            raise InputError(f"{getattr(task.data, 'where', task.id)}: the environment failed: {fault}") from fault
        if attempt is not None and attempt.success:
            won += 1
        elif attempt is not None:
            lost.append(task.id)
    which = f" ({', '.join(lost[:5])})" if lost else ""
    unplanned = len(tasks) - won - len(lost)
    return f"  {len(tasks)} started; the expert won {won}, lost {len(lost)}{which} and had no plan for {unplanned}"
