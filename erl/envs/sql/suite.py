"""The `sql` environment: the user's own database and questions, or GeoQuery."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from erl.config.fields import setting
from erl.envs.protocol import Env, Start, Step
from erl.envs.runtime.checks import EnvFault
from erl.envs.sql.database import Database, QueryFailed, Result, Rows, TooSlow
from erl.envs.sql.feedback import feedback, meanings, outline
from erl.envs.sql.geoquery import geoquery_rows
from erl.envs.sql.grading import is_blank, is_ordered, query_in, same_rows, sorted_rows
from erl.envs.suite import Split, Suite
from erl.errors import InputError, warn_once
from erl.system.progress import report_progress
from erl.tasks.downloads import GEOQUERY, default_folder
from erl.tasks.files import Row, as_row
from erl.tasks.hub import local_path
from erl.types import Task

_QUESTION_COLUMNS = ("question", "prompt")
_QUERY_COLUMNS = ("query", "sql", "gold_sql", "answer")
_NO_QUERY = "The reply holds no whole query. Write one SELECT, and end it with a semicolon."


@dataclass(frozen=True)
class SqlOptions:
    database: str | None = setting(None, "A SQLite file; null is GeoQuery's.")
    glossary: dict[str, str] = setting({}, "What terms mean. Feedback gives those that the question uses.")
    glossary_in_prompt: bool = setting(False, "Also put the whole glossary in the system prompt.")
    tries: int = setting(1, "Queries in an attempt. Each after the first has read the feedback.", at_least=1)
    distinct: bool = setting(False, "Compare the rows without their repeats.")
    seconds: float = setting(2.0, "Processor time for one query.", above=0)
    max_rows: int = setting(10_000, "A query that gives more rows fails.", at_least=1)
    system: str = setting(
        "Reply with one SQL query that answers the question, and nothing else.", "The system prompt, after the tables."
    )
    eval_split: Literal["test", "dev", "train"] = setting("test", "The questions of GeoQuery to evaluate on.")


class Question(Env):
    def __init__(self, database: Database, options: SqlOptions) -> None:
        self._database = database
        self._options = options

    def reset(self, task: Mapping[str, Any]) -> Start:
        self._question = task["question"]
        self._gold = task["query"]
        self._tries = 0
        lines = [
            "A SQLite database has these tables:",
            *(outline(self._database, name) for name in self._database.tables),
        ]
        if self._options.glossary_in_prompt:
            lines += meanings(self._options.glossary)
        return Start("\n".join([*lines, self._options.system]), self._question, gold=(self._gold,))

    def step(self, text: str) -> Step:
        self._tries += 1
        query = query_in(text)
        outcome = None if query is None else self._run(query)
        is_right = isinstance(outcome, Result) and self._is_right(outcome)
        metrics = {"query_ran": float(isinstance(outcome, Result))}
        if self._tries == 1 < self._options.tries:
            metrics["first_try"] = float(is_right)
        if is_right:
            return Step("The rows are right.", reward=1.0, done=True, metrics=metrics)
        said = _NO_QUERY
        if query is not None and outcome is not None:
            said = feedback(self._database, self._options.glossary, self._question, query, outcome)
        return Step(said, done=self._tries >= self._options.tries, feedback=said, metrics=metrics)

    def expert(self) -> Sequence[str]:
        return [self._gold if query_in(self._gold) == self._gold else f"```sql\n{self._gold}\n```"]

    def _run(self, query: str) -> Result | QueryFailed:
        try:
            return self._database.run(query)
        except QueryFailed as failure:
            return failure

    def _is_right(self, result: Result) -> bool:
        """An answer from the model's own memory, as in SELECT 'austin', is no query of the database."""
        gold = self._run(self._gold)
        if isinstance(gold, QueryFailed):
            raise EnvFault(f"the gold query failed: {gold}")
        same = same_rows(result.rows, gold.rows, ordered=is_ordered(self._gold), distinct=self._options.distinct)
        return same and result.reads_table and not is_blank(gold.rows)


class SqlSuite(Suite[SqlOptions]):
    options_type = SqlOptions
    columns = _QUESTION_COLUMNS
    run_in = "process"  # so that the cap on memory is a query's own, and `env.timeout` can end one long function call

    def check(self) -> None:
        if self.options.tries > self.source.max_turns:
            raise InputError(f"{self.key}.options.tries is more than {self.key}.max_turns. Raise that too.")

    def tasks(self, split: Split) -> list[Task]:
        """Those that rows can grade."""
        kept = []
        left_out = []
        for number, row in enumerate(self._questions(split)):
            report_progress("running the gold queries", number)
            data = {"question": _text(row, _QUESTION_COLUMNS), "query": _text(row, _QUERY_COLUMNS)}
            try:
                data["rows_digest"] = _digest(self._gold_rows(data["query"]))
            except TooSlow as failure:  # to leave it out would give a slower machine other tasks
                raise InputError(
                    f"{row.where}: {failure} to run its query. Raise {self.key}.options.seconds."
                ) from None
            except QueryFailed as failure:
                left_out.append(f"{row.where}: {failure}")
            else:
                kept.append(as_row(data | {"kind": str(row.find("kind") or "")}, row.where))
        if left_out and not kept:
            raise InputError(
                f"{self.key}.{split}: no gold query gives rows from {self._database.path} ({left_out[0]})."
            )
        if left_out:
            warn_once(
                f"Left out {len(left_out)} of the {len(left_out) + len(kept)} questions of {self.key}.{split}, as "
                f"their gold queries fail or find nothing (the first is {left_out[0]})."
            )
        return self.numbered(split, kept)

    def kind(self, data: Mapping[str, Any]) -> str:
        return str(data["kind"])

    def identity(self, data: Mapping[str, Any]) -> Any:
        """With the rows, so that a run does not resume on a database that gives other answers."""
        return [" ".join(data["question"].casefold().split()), data["query"], data["rows_digest"]]

    def make(self) -> Env:
        return Question(self._for_the_model, self.options)

    def _gold_rows(self, query: str) -> Rows:
        result = self._database.run(query)
        if not result.reads_table:
            raise QueryFailed("it reads no table")
        if is_blank(result.rows):
            raise QueryFailed("any query that matches nothing gives the same")
        return result.rows

    def _questions(self, split: Split) -> Iterable[Row]:
        """GeoQuery's folder serves both splits, whichever names it."""
        path = self.path(split) or self._geoquery
        if path is None:
            return ()
        if path.is_dir():
            return geoquery_rows(path / GEOQUERY["questions"], "train" if split == "train" else self.options.eval_split)
        return self.rows(path)

    @functools.cached_property
    def _geoquery(self) -> Path | None:
        named = [path for path in (self.path("train"), self.path("eval")) if path is not None]
        if named or self.options.database:
            folder = next(filter(Path.is_dir, named), None)
        else:
            folder = default_folder("geoquery")
        if folder is not None and not all((folder / name).is_file() for name in GEOQUERY.values()):
            raise InputError(
                f"GeoQuery's {' and '.join(GEOQUERY.values())} are not in {folder}. Run `erl-data download geoquery`, "
                f"or name files of your own with {self.key}.train and {self.key}.options.database."
            )
        return folder

    @functools.cached_property
    def _database(self) -> Database:
        key = f"{self.key}.options.database"
        if self.options.database is not None:
            path = local_path(self.options.database)
        elif self._geoquery is not None:
            path = self._geoquery / GEOQUERY["database"]
        else:
            raise InputError(f"Set {key} to the SQLite file that the questions are about.")
        if not path.is_file():
            raise InputError(f"{key}: no such file: {path}")
        database = Database(path, self.options.seconds, self.options.max_rows)
        if not database.tables:
            raise InputError(f"{key}: {path} has no tables.")
        return database

    @functools.cached_property
    def _for_the_model(self) -> Database:
        return replace(self._database, caps_memory=True)


def _text(row: Row, columns: Sequence[str]) -> str:
    value = row.need(*columns)
    if not isinstance(value, str):
        raise InputError(f"{row.where}: the {columns[0]} must be text, not {value!r:.60}.")
    return value.strip()


def _digest(rows: Rows) -> str:
    """Releases of SQLite differ in the last digits of a sum."""
    rounded = [tuple(f"{value:.6g}" if isinstance(value, float) else value for value in row) for row in rows]
    return hashlib.sha256(repr(sorted_rows(rounded)).encode()).hexdigest()[:16]
