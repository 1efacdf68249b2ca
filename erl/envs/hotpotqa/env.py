"""One attempt at one question: the options, and a class for each value of `env.options.actions`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from erl.config.fields import setting
from erl.envs.answers import answer_reward, exact_match, normalize
from erl.envs.protocol import Env, Start, Step
from erl.envs.replies import Action, finished_text, parse_action
from erl.envs.runtime.checks import EnvFault, located
from erl.envs.search.passages import Passage, Search, tidy
from erl.errors import RunError

_TASK = "Answer the question. You can search an encyclopedia first, and you may need facts from more than one article."
_BREVITY = "Keep the answer as short as you can: a name, a date, a number, yes or no."
_MAX_QUERY_CHARACTERS = 500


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
