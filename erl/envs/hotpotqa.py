"""HotpotQA: an attempt for each value of `env.options.actions`, the questions as they are published, and the corpus."""

from __future__ import annotations

import dataclasses
import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from erl.config.fields import setting
from erl.envs.answers import answer_reward, exact_match, gold_answers, nested, normalize
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import Action, finished_text, parse_action
from erl.envs.runtime.checks import EnvFault, located
from erl.envs.search.index import Corpus
from erl.envs.search.passages import Passage, Search, make_passage, read_corpus, tidy
from erl.envs.suite import Split, Suite
from erl.errors import InputError, RunError, require_extra, warn_once
from erl.system.addresses import check_url
from erl.system.progress import report_progress
from erl.tasks.downloads import DOWNLOADED, default_folder
from erl.tasks.files import Row, as_row, matching_files
from erl.tasks.hub import local_path
from erl.types import Task

_TASK = "Answer the question. You can search an encyclopedia first, and you may need facts from more than one article."
_BREVITY = "Keep the answer as short as you can: a name, a date, a number, yes or no."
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
    actions: Literal["text", "tools"] = setting("text", "Search by a line `search: words`, or by native tool call.")
    system: str | None = setting(None, "A system prompt to use in place of the built-in one.")


class _Question(Env):
    how_to_act: str  # the middle of the system prompt

    def __init__(self, search: Search, options: HotpotOptions, max_turns: int) -> None:
        self._search = search
        self._options = options
        self._max_turns = max_turns

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._task = task
        self._queries: list[str] = []
        system = self._options.system
        if system is None:
            system = f"{_TASK}\nYou have {self._max_turns} turns. {self.how_to_act}\n{_BREVITY}"
        return Start(system, f"Question: {task['question']}", tuple(task["answers"]))

    def expert(self) -> Sequence[str | Mapping[str, Any]] | None:
        question = normalize(self._task["question"])
        # An article that the question names comes first: it is what leads to the other.
        titles = sorted(
            self._task["supporting_facts"], key=lambda title: normalize(title.split(" (")[0]) not in question
        )
        searches = [self._search_action(title) for title in titles[: self._max_turns - 1]]
        return [*searches, f"answer: {tidy(self._task['answers'][0])}"] if titles else None

    def _search_action(self, query: str) -> str | Mapping[str, Any]:
        raise NotImplementedError

    def _results(self, query: str) -> str:
        self._queries.append(tidy(query[:_MAX_QUERY_CHARACTERS]))
        passages = self._search.find(self._queries[-1], self._options.passages)
        lines = [f"[{rank}] {self._shown(passage)}" for rank, passage in enumerate(passages, 1)]
        return "\n".join(lines) or "Nothing was found. Try other words."

    def _shown(self, passage: Passage) -> str:
        title, text = passage
        words = text.split()
        shown = " ".join(words[: self._options.passage_words])
        if len(words) > self._options.passage_words:
            shown += " ..."
        return f"{title}: {shown}" if title else shown

    def _unanswered(self, observation: str) -> Step:
        return Step(observation, feedback=f"The attempt ended before an answer was given. {self._conduct()}")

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
        """How the attempt was spent. It draws on the agent's own actions only."""
        repeats = len(self._queries) - len(set(map(normalize, self._queries)))
        repeated = f", {repeats} of them repeated" if repeats else ""
        return f"Searches: {len(self._queries)}{repeated}."


class TextSearch(_Question):
    how_to_act = (
        "End each reply with one action, on a line of its own:\nsearch: words to look up\nanswer: your final answer"
    )

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._turns = 0
        return super().reset(task)

    def step(self, text: str) -> Step:
        self._turns += 1
        action = parse_action(text) or self._bare_answer(text)
        if action is None:
            observation = 'That was not an action. Write "search: words" or "answer: text".'
        elif action.verb == "answer":
            return self._score(action.text)
        else:
            observation = self._results(action.text)
        if self._turns == self._max_turns - 1:
            observation += "\nOne turn is left: answer now."
        return self._unanswered(observation)

    def _bare_answer(self, text: str) -> Action | None:
        """Text with no action counts as the answer where it can be nothing else."""
        answer = finished_text(text)
        if normalize(answer) in ("yes", "no") or (answer and self._turns >= self._max_turns):
            return Action("answer", answer)
        return None

    def _search_action(self, query: str) -> str:
        return f"search: {query}"

    def _conduct(self) -> str:
        return f"Turns used: {self._turns} of {self._max_turns}. {super()._conduct()}"


class ToolSearch(_Question):
    how_to_act = "In each, either call the search tool, or end your reply with this line:\nanswer: your final answer"

    def reset(self, task: Mapping[str, Any]) -> Start:
        return dataclasses.replace(super().reset(task), tools=[self.search])

    def search(self, query: str) -> Step:
        """Search the encyclopedia, and return the passages that match best.

        Args:
            query: The words to look up.
        """
        try:
            return self._unanswered(self._results(query))
        except RunError:
            raise
        except Exception as error:  # any query is a legal one, so this is not the model's mistake
            raise EnvFault(located(error)) from error

    def step(self, text: str) -> Step:
        """A reply that calls no tool is the answer."""
        action = parse_action(text) or Action("answer", finished_text(text))
        if action.verb == "answer" and action.text:
            return self._score(action.text)
        return self._unanswered('That was not an action. Call the search tool, or write "answer: text".')

    def _search_action(self, query: str) -> Mapping[str, Any]:
        return {"name": "search", "arguments": {"query": query}}


ENVS = {"text": TextSearch, "tools": ToolSearch}


class HotpotSuite(Suite[HotpotOptions]):
    options_type = HotpotOptions
    columns = ("question", "query")
    run_in = "thread"
    _search: Search | None = None

    def check(self) -> None:
        options = self.options
        key = f"{self.key}.options"
        if options.url is not None:
            check_url(options.url, f"{key}.url", "http://HOST:PORT/retrieve")
            if options.corpus is not None:
                raise InputError(f"The server at {key}.url has its own corpus: drop {key}.corpus.")
        elif options.search == "dense":
            require_extra("faiss", "dense", f"{key}.search=dense")
        if options.corpus is not None:
            matching_files(local_path(options.corpus))

    def path(self, split: Split) -> Path | None:
        """The downloaded file stands in for a missing one, but a user's training file is not paired with it."""
        given = super().path(split)
        return given if given or self.source.train else default_folder("hotpotqa") / DOWNLOADED[split]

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
        for row in self.rows(path):
            data = as_row(_question_data(row), row.where)
            name = str(row.find("_id", "id") or f"{split}-{row.number}")
            name = f"{name}#{row.number}" if name in tasks else name
            tasks[name] = Task(name, self.name, data, str(row.find("type") or ""))
            if pooled and not _paragraphs(row):
                bare += 1
            report_progress("reading the questions", len(tasks))
        if bare:
            warn_once(
                f"{bare} of the {len(tasks)} questions in {path} come without paragraphs, so a search may find nothing "
                f"on them. Set {self.key}.options.corpus or {self.key}.options.url."
            )
        return list(tasks.values())

    def rows(self, path: Path) -> Iterator[Row]:
        for row in super().rows(path):
            metadata = row.values.get("metadata")
            if isinstance(metadata, dict):  # FlashRAG
                row = Row(metadata | row.values, row.where, row.number)
            yield row

    def identity(self, data: Mapping[str, Any]) -> Any:
        return " ".join(data["question"].casefold().split())

    def prepare(self, tasks: Sequence[Task]) -> None:
        report_progress("opening the search index")
        self.search()

    def make(self) -> Env:
        return ENVS[self.options.actions](self.search(), self.options, self.source.max_turns)

    def close(self) -> None:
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
        read_as = f"-{quote(self.source.encoding, safe='')}" if self.source.encoding else ""  # gets an index of its own
        if self.options.corpus is not None:
            path = local_path(self.options.corpus)
            return Corpus(f"corpus{read_as}", matching_files(path), lambda: read_corpus(path, self.encoding))
        files = []
        for split in ("train", "eval"):
            named = self.path(split)
            if named is not None and (super().path(split) or named.exists()):
                files += matching_files(named)
        if next(self._pooled_paragraphs(files), None) is None:
            return None
        return Corpus(f"pooled{read_as}", files, lambda: self._pooled_paragraphs(files))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_search": None}  # a worker maps the index itself

    def _pooled_paragraphs(self, files: Sequence[Path]) -> Iterator[Passage]:
        """Each distinct paragraph of the files."""
        seen = set()
        for file in files:
            for row in self.rows(file):
                for title, text in _paragraphs(row):
                    passage = make_passage(title, text)
                    # Copies of the data differ in the spaces between sentences.
                    digest = hashlib.blake2b("\t".join(passage).replace(" ", "").encode(), digest_size=12).digest()
                    if digest not in seen:
                        seen.add(digest)
                        yield passage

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


def _question_data(row: Row) -> dict[str, Any]:
    """What an attempt needs. The paragraphs stay on disk."""
    question = row.need("question", "query")
    if not isinstance(question, str):
        raise InputError(f"{row.where}: the question must be text, not {question!r:.60}.")
    return {"question": question.strip(), "answers": gold_answers(row), "supporting_facts": _supporting_titles(row)}


def _paragraphs(row: Row) -> list[Sequence[Any]]:
    """(title, text or sentences) for each paragraph of the row."""
    context = nested(row.find("context")) or []
    if isinstance(context, dict):  # Hugging Face: a list for each field
        titles = context.get("title")
        texts = context.get("sentences", context.get("content"))
        if isinstance(titles, list) and isinstance(texts, list) and len(titles) == len(texts):
            return list(zip(titles, texts, strict=True))
    elif isinstance(context, list):
        pairs: list[Any] = [
            [item.get("title"), item.get("sentences", item.get("text"))] if isinstance(item, dict) else item
            for item in context
        ]
        if all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], list | str) for pair in pairs):
            return pairs
    elif isinstance(context, str) and not context.startswith(("[", "{")):
        return [(row.find("title") or "", context)]
    raise InputError(f"{row.where}: context must be a JSON list of [title, sentences] pairs, not {context!r:.60}.")


def _supporting_titles(row: Row) -> list[str]:
    facts = nested(row.find("supporting_facts")) or []
    listed = facts.get("title") if isinstance(facts, dict) else facts
    if isinstance(listed, list):
        titles = [fact.get("title") if isinstance(fact, dict) else fact for fact in listed]
        titles = [title[0] if isinstance(title, list) and title else title for title in titles]
        if all(isinstance(title, str) for title in titles):
            return list(dict.fromkeys(map(str, titles)))
    raise InputError(f"{row.where}: supporting_facts must be a list of [title, sentence] pairs, not {facts!r:.60}.")
