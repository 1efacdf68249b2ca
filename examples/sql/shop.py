"""What both forms of the SQL agent share: the prompt, the database and the grader."""

import contextlib
import re
import sqlite3
import time
from pathlib import Path

SYSTEM = """\
Answer the question from the shop's SQLite database. End with the number.
products(name, price, stock)
orders(product, customer, quantity)
Volume means units sold."""

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}


def run_sql(database, sql):
    """The first rows as text, or the error. The model wrote the query, so it may only read, and not for long."""
    deadline = time.thread_time() + 1
    with contextlib.closing(sqlite3.connect(f"{Path(database).absolute().as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.thread_time() > deadline, 10_000)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        try:
            rows = connection.execute(sql).fetchmany(20)
        except sqlite3.Error as error:
            return f"Error: {error}"
    return "\n".join(" | ".join(map(str, row)) for row in rows) or "No rows."


def grade(reply, task):
    """The reward and the feedback. The feedback does not give the answer away."""
    numbers = re.findall(r"\d+(?:\.\d+)?", reply.replace(",", ""))
    if not numbers:
        return 0.0, "The reply holds no number."
    if float(numbers[-1]) != float(task["answer"]):
        return 0.0, f"{numbers[-1]} is wrong."
    return 1.0, ""
