"""HotpotQA: search a corpus over several turns, then answer."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from erl.config.fields import setting
from erl.envs.answers import answer_reward, exact_match, normalize
from erl.envs.hotpotqa.files import DOWNLOADED, paragraphs, pooled_paragraphs, question_data, question_rows
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import Action, parse_action, without_thoughts
from erl.envs.search.index import Corpus
from erl.envs.search.passages import Passage, Search, read_corpus, tidy
from erl.envs.suite import Split, Suite
from erl.errors import InputError, require_extra
from erl.system.cache import cache_folder
from erl.system.text import warn_once
from erl.tasks.files import matching_files
from erl.tasks.row_tasks import as_row
from erl.types import Task

SYSTEM = """\
Answer the question. You can search an encyclopedia first, and you may need facts from more than one article.
You have {turns} turns. End each reply with one action, on a line of its own:
search: words to look up
answer: your final answer
Keep the answer as short as you can: a name, a date, a number, yes or no."""
_MAX_QUERY_CHARACTERS = 500
_opening = threading.Lock()


@dataclass(frozen=True)
class HotpotOptions:
    search: Literal["bm25", "dense"] = setting("bm25", "Match words, or meaning. `dense` needs the `dense` extra.")
    corpus: str | None = setting(None, "A file of passages to search; null pools the paragraphs of the task files.")
    passages: int = setting(5, "Passages that a search returns.", at_least=1, at_most=100)
    passage_words: int = setting(200, "A longer passage is shown up to this many words.", at_least=1)
    encoder: str = setting("intfloat/e5-base-v2", "The E5 model of dense search: a hub id or a folder.")
    probes: int = setting(128, "Clusters that dense search reads, in a corpus of over 200,000 passages.", at_least=1)
    url: str | None = setting(None, "A Search-R1 `/retrieve` server, to use in place of `search` and `corpus`.")
    timeout: float = setting(30.0, "Seconds to wait for that server.", above=0)
    retries: int = setting(4, "Further tries of a failed call to it.", at_least=0)


class HotpotEnv(Env):
    def __init__(self, search: Search, options: HotpotOptions, max_turns: int) -> None:
        self._search, self._options, self._max_turns = search, options, max_turns

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._task = task
        self._turns = 0
        self._queries: list[str] = []
        return Start(SYSTEM.format(turns=self._max_turns), f"Question: {task['question']}", tuple(task["answers"]))

    def step(self, text: str) -> Step:
        self._turns += 1
        action = parse_action(text) or self._bare_answer(without_thoughts(text))
        if action is not None and action.verb == "answer":
            return self._score(action.text)
        if action is None:
            observation = 'That was not an action. Write "search: words" or "answer: text".'
        else:
            self._queries.append(tidy(action.text[:_MAX_QUERY_CHARACTERS]))
            observation = self._show(self._search.find(self._queries[-1], self._options.passages))
        if self._turns == self._max_turns - 1:
            observation += "\nOne turn is left: answer now."
        return Step(observation, feedback=f"The attempt ended before an answer was given. {self._conduct()}")

    def expert(self) -> Sequence[str] | None:
        question = normalize(self._task["question"])
        # An article that the question names comes first: it is what leads to the other.
        titles = sorted(
            self._task["supporting_facts"], key=lambda title: normalize(title.split(" (")[0]) not in question
        )
        searches = [f"search: {title}" for title in titles[: self._max_turns - 1]]
        return [*searches, f"answer: {tidy(self._task['answers'][0])}"] if titles else None

    def _bare_answer(self, text: str) -> Action | None:
        """Text with no action counts as the answer where it can be nothing else."""
        if normalize(text) in ("yes", "no") or (text and self._turns >= self._max_turns):
            return Action("answer", text)
        return None

    def _score(self, answer: str) -> Step:
        reward = answer_reward(answer, self._task["answers"])
        exact = any(exact_match(answer, gold) for gold in self._task["answers"])
        if exact:
            verdict = "The answer is correct."
        elif reward:
            verdict = f"The answer is partly right (word overlap {reward:.2f}): its words differ from those expected."
        else:
            verdict = "The answer is wrong, or much longer than expected."
        return Step(verdict, reward, done=True, success=exact, feedback=f"{verdict} {self._conduct()}")

    def _conduct(self) -> str:
        """How the turns were spent. It draws on the agent's own actions only."""
        repeats = len(self._queries) - len(set(map(normalize, self._queries)))
        repeated = f", {repeats} of them repeated" if repeats else ""
        return f"Turns used: {self._turns} of {self._max_turns}. Searches: {len(self._queries)}{repeated}."

    def _show(self, passages: list[Passage]) -> str:
        lines, limit = [], self._options.passage_words
        for rank, (title, text) in enumerate(passages, 1):
            words = text.split()
            lines.append(
                f"[{rank}] {title}{': ' * bool(title)}{' '.join(words[:limit])}{' ...' * (len(words) > limit)}"
            )
        return "\n".join(lines) or "Nothing was found. Try other words."


class HotpotSuite(Suite[HotpotOptions]):
    options_type = HotpotOptions
    run_in = "thread"
    _search: Search | None = None

    def read_options(self) -> HotpotOptions:
        options: HotpotOptions = super().read_options()
        key = f"{self.key}.options"
        if options.url is not None:
            _check_url(options.url, f"{key}.url")
            if options.corpus is not None:
                raise InputError(f"The server at {key}.url has its own corpus: drop {key}.corpus.")
        elif options.search == "dense":
            require_extra("faiss", "dense", f"{key}.search=dense")
        if options.corpus is not None:
            matching_files(Path(options.corpus).expanduser())
        return options

    def path(self, split: Split) -> Path | None:
        """The downloaded file stands in for a missing one, but a user's training file is not paired with it."""
        given = super().path(split)
        return given if given or self.source.train else cache_folder() / "hotpotqa" / DOWNLOADED[split]

    def tasks(self, split: Split) -> list[Task]:
        if (path := self.path(split)) is None:
            return []
        if super().path(split) is None and not path.exists():
            raise InputError(
                f"HotpotQA is not in {path.parent}. Run `erl-data download hotpotqa`, or set {self.key}.{split}."
            )
        pooled = self.options.corpus is None and self.options.url is None
        tasks: dict[str, Task] = {}
        bare = 0
        for row in question_rows(path):
            data = as_row(question_data(row), row.where)
            name = str(row.find("_id", "id") or f"{split}-{row.number}")
            name = f"{name}#{row.number}" if name in tasks else name
            tasks[name] = Task(name, self.name, data, str(row.find("type") or ""))
            bare += pooled and not paragraphs(row)
        if bare:
            warn_once(
                f"{bare} of the {len(tasks)} questions in {path} come without paragraphs, so a search may find nothing "
                f"on them. Set {self.key}.options.corpus or {self.key}.options.url."
            )
        return list(tasks.values())

    def identity(self, data: Mapping[str, Any]) -> Any:
        return " ".join(data["question"].casefold().split())

    def prepare(self, tasks: Sequence[Task]) -> None:
        self.search()

    def make(self) -> Env:
        return HotpotEnv(self.search(), self.options, self.source.max_turns)

    def close(self) -> None:
        if self._search is not None:
            self._search.close()
            self._search = None

    def search(self) -> Search:
        with _opening:
            if self._search is None:
                self._search = self._open_search()
            return self._search

    def corpus(self) -> Corpus | None:
        """What is searched, or None where there are no passages here. It is the same whichever split is played."""
        if self.options.url is not None:
            return None
        if self.options.corpus is not None:
            path = Path(self.options.corpus).expanduser()
            return Corpus("corpus", matching_files(path), lambda: read_corpus(path))
        files = []
        for split in ("train", "eval"):
            if (named := self.path(split)) is not None and (super().path(split) or named.exists()):
                files += matching_files(named)
        if next(pooled_paragraphs(files), None) is None:
            return None
        return Corpus("pooled", files, lambda: pooled_paragraphs(files))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_search": None}  # a worker maps the index itself

    def _open_search(self) -> Search:
        options = self.options
        if options.url is not None:
            from erl.envs.search.server import ServerSearch

            server = ServerSearch(options.url, options.timeout, options.retries)
            server.check()
            return server
        if (corpus := self.corpus()) is None:
            return _NothingToSearch()
        return corpus.dense(options.encoder, options.probes) if options.search == "dense" else corpus.bm25()


class _NothingToSearch(Search):
    def find(self, query: str, count: int) -> list[Passage]:
        return []


def _check_url(url: str, key: str) -> None:
    try:
        address = urlsplit(url)
        valid = address.scheme in ("http", "https") and address.hostname and address.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise InputError(f"{key} must look like http://HOST:PORT/retrieve.")
    if address.username or address.password or address.query:
        raise InputError(f"{key} is written to the run folder, so it must hold no password or key.")
