"""Builds the example's database, its questions, and chats for a warm start.

python examples/sql/make_data.py data/sql
"""

import contextlib
import itertools
import json
import random
import sqlite3
import sys
from pathlib import Path

from agent import QUERY
from shop import SYSTEM, run_sql

PRODUCTS = ["lamp", "desk", "sofa", "rug", "vase", "clock", "mirror", "bench"]
CUSTOMERS = 30
WORDINGS = [
    "What is the {kind} of the {product}?",
    "Tell me the {kind} of the {product}.",
    "Find the {kind} of the {product}.",
]
QUERIES = {  # by the kind of question
    "price": "SELECT price FROM products WHERE name = '{}'",
    "stock": "SELECT stock FROM products WHERE name = '{}'",
    "volume": "SELECT sum(quantity) FROM orders WHERE product = '{}'",
}


def make_data(folder):
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    database = str(folder.absolute() / "shop.db")
    make_database(database, rng)
    train = []
    held_out = []
    for product, (kind, sql) in itertools.product(PRODUCTS, QUERIES.items()):
        task = {
            "answer": run_sql(database, sql.format(product)),
            "kind": kind,
            "product": product,
            "database": database,
        }
        tasks = [{"question": wording.format(**task), **task} for wording in WORDINGS]
        rng.shuffle(tasks)
        held_out.append(tasks.pop())
        train += tasks
    write_rows(folder / "train.jsonl", train)
    write_rows(folder / "eval.jsonl", held_out)
    # Each question comes with every query, right or wrong: the chats teach how to call the tool, and not what to ask.
    chats = [chat(task, sql.format(task["product"])) for task in train for sql in QUERIES.values()]
    write_rows(folder / "chats.jsonl", chats)


def make_database(database, rng):
    Path(database).unlink(missing_ok=True)
    products = [(name, rng.randrange(60, 100), rng.randrange(40, 60)) for name in PRODUCTS]
    orders = [(rng.choice(PRODUCTS), f"c{rng.randrange(CUSTOMERS)}", rng.randrange(2, 5)) for _ in range(64)]
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TABLE products(name TEXT PRIMARY KEY, price INTEGER, stock INTEGER)")
        connection.execute("CREATE TABLE orders(product TEXT, customer TEXT, quantity INTEGER)")
        connection.executemany("INSERT INTO products VALUES (?, ?, ?)", products)
        connection.executemany("INSERT INTO orders VALUES (?, ?, ?)", orders)


def chat(task, sql):
    sql = f"/* {task['kind']} */ {sql}"  # a note of what was asked, for a model too small to look far back
    rows = run_sql(task["database"], sql)
    call = {"id": "call00000", "type": "function", "function": {"name": "query", "arguments": {"sql": sql}}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": rows},
        {"role": "assistant", "content": rows},
    ]
    return {"messages": messages, "tools": [QUERY]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
