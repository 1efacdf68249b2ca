import asyncio
import contextlib
import dataclasses
import datetime
import enum
import functools
import json
import os
import sqlite3
import sys
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from transformers.utils import get_json_schema

import erl
from erl.envs.runtime.checks import EnvFault, WrongType
from erl.envs.runtime.pool import play_expert
from erl.envs.runtime.tools import BadCall, Tool, Toolbox, result_text
from erl.types import Reply, ToolCall
from tests.envs.playing import TASK, pool_of

SHOP = "tests.envs.runtime.shop:Shop"


def find(query: str, limit: int = 5, tags: list[str] | None = None, order: Literal["up", "down"] = "up"):
    """Find things.

    Args:
        query: What to look
            for.
        limit: At most this many.
        tags: All of these.
        order: Which way.
    """


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Box:
    title: str
    size: Size


def pack(box: Box, count: int, anything=None, **rest):
    return box, count


def answers(pool, *replies):
    async def attempt():
        async with pool.open(TASK) as env:
            return await env.reset(), [await env.answer(reply) for reply in replies]

    with contextlib.closing(pool):
        return asyncio.run(attempt())


def calling(*calls):
    return Reply("", tool_calls=tuple(ToolCall(*call) for call in calls))


def test_a_schema_is_the_one_that_transformers_writes():
    assert Tool(find).schema == get_json_schema(find)


def test_nested_types_are_spelled_out_and_arguments_arrive_as_them():
    tool = Tool(pack)
    properties = tool.schema["function"]["parameters"]["properties"]
    assert list(properties) == ["box", "count", "anything"]
    assert properties["box"]["properties"] == {
        "title": {"type": "string"},
        "size": {"type": "string", "enum": ["small"]},
    }
    assert tool.bound_to({"box": {"title": "a", "size": "small"}, "count": "2"})() == (Box("a", Size.SMALL), 2)


class Train(pydantic.BaseModel):
    kind: Literal["train"]
    title: Size


class Ferry(pydantic.BaseModel, strict=True):
    kind: Literal["ferry"]
    day: datetime.date
    cargo: list[Box] = []
    spare: Box | None = None


class Route(pydantic.BaseModel):
    stop: str
    then: "Route | None" = None


def parameters(function):
    return Tool(function).schema["function"]["parameters"]


def test_each_choice_of_a_tagged_union_is_spelled_out_and_a_mistake_is_named_by_its_path():
    def book(leg: Annotated[Train | Ferry, pydantic.Field(discriminator="kind")], back: Ferry | None = None):
        return leg

    train, ferry = parameters(book)["properties"]["leg"]["oneOf"]
    assert train["properties"]["title"] == {"type": "string", "enum": ["small"]}
    assert parameters(book)["properties"]["back"] == ferry | {"nullable": True}
    assert "$" not in json.dumps(parameters(book))
    assert Tool(book).bound_to({"leg": {"kind": "ferry", "day": "2024-02-29"}})().day == datetime.date(2024, 2, 29)
    with pytest.raises(BadCall, match=r"leg\.ferry\.day: Field required"):
        Tool(book).bound_to({"leg": {"kind": "ferry"}})


def test_a_type_that_holds_itself_keeps_its_definition():
    def follow(route: Route):
        return route.then.stop

    assert parameters(follow)["$defs"]["Route"]["properties"]["then"]["$ref"] == "#/$defs/Route"
    assert Tool(follow).bound_to({"route": {"stop": "a", "then": {"stop": "b"}}})() == "b"


def test_a_field_gives_its_default_its_bounds_its_alias_and_its_description():
    def rows(
        start: int = pydantic.Field(alias="from"),
        count: int = pydantic.Field(3, le=9, description="How many."),
        seen: list[int] = pydantic.Field(default_factory=list),  # noqa: B008
    ):
        return start, count, seen

    assert parameters(rows)["required"] == ["from"]
    count = {"type": "integer", "maximum": 9, "default": 3, "description": "How many."}
    assert parameters(rows)["properties"]["count"] == count
    assert Tool(rows).bound_to({"from": 1})() == (1, 3, [])
    with pytest.raises(BadCall, match="count: Input should be less than or equal to 9"):
        Tool(rows).bound_to({"from": 1, "count": 10})


def test_a_plain_default_is_the_functions_own_object_and_any_name_is_an_arguments():
    basket = []

    def put(json: str, _id: int, model_config=basket):
        model_config.append((json, _id))

    Tool(put).bound_to({"json": "a", "_id": "1"})()
    assert basket == [("a", 1)]


@pytest.mark.parametrize(
    "docstring",
    [
        "Counts.\n\nArgs:\n    item (str): Its\n        name.\n\nReturns:\n    How many.",
        "Counts.\n\nParameters\n----------\nitem : str\n    Its name.",
        "Counts.\n\n:param item: Its name.\n:return: How many.",
    ],
    ids=["Google", "NumPy", "Sphinx"],
)
def test_a_docstring_in_any_style_describes_the_arguments(docstring):
    def count(item: str): ...

    count.__doc__ = docstring
    assert Tool(count).schema["function"]["description"] == "Counts."
    assert parameters(count)["properties"] == {"item": {"type": "string", "description": "Its name."}}


def test_a_result_is_shown_as_json_whatever_holds_it():
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("SELECT 1 AS berths").fetchone()
    ferry = Ferry(kind="ferry", day=datetime.date(2024, 2, 29), cargo=[Box("é", Size.SMALL)])
    assert result_text([ferry, row, {Size.SMALL: {2}}, np.int64(3), np.ones(1), None]) == (
        '[{"kind": "ferry", "day": "2024-02-29", "cargo": [{"title": "é", "size": "small"}], "spare": null}, '
        '{"berths": 1}, {"small": [2]}, 3, [1.0], null]'
    )
    assert result_text(enum.Enum("Tide", {"HIGH": "high"}, type=str).HIGH) == "high"
    assert result_text(b"\xff") == "b'\\xff'"


def test_what_a_partial_binds_is_neither_shown_to_the_model_nor_open_to_it():
    start, (answer,) = answers(pool_of(SHOP), calling(("where", {"folder": "/"}), ("where", {})))
    assert start.tools[-1]["function"]["parameters"]["properties"] == {}
    assert answer.texts == ("Error: where has no argument 'folder'. It takes: none.", "the shop")


def takes_a_stream(stream: os.PathLike, lock: asyncio.Lock): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (find, "a list of functions"),
        ([find, find], "names differ"),
        ([lambda: 1], "made with `def`"),
        ([{"type": "function"}], "made with `def`"),
        ([functools.partial(takes_a_stream, stream="")], "types of JSON"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(tools, message):
    with pytest.raises(WrongType, match=message):
        Toolbox(tools)


@pytest.mark.parametrize("run_in", ["inline", "thread", "process"])
def test_calls_are_answered_in_order_and_mistakes_are_observations(run_in):
    mistakes = [
        ("add", '{"item": '),
        ("ad", {}),
        ("add", {}),
        ("add", {"item": "tea", "count": [2]}),
        ("price", {"item": "gold"}),
    ]
    replies = [
        calling(("add", {"item": "tea", "count": 2}), ("price", {"item": "tea"})),
        calling(*mistakes),
        Reply("done"),
    ]
    _, (good, bad, last) = answers(pool_of(SHOP, run_in=run_in), *replies)
    assert good.texts == ('{"tea": 2}', "3")
    assert bad.texts == (
        "Error: The call could not be read. Name a tool, and give its arguments as a JSON object.",
        "Error: There is no tool 'ad'. Did you mean add?",
        "Error: add needs: item.",
        "Error: The arguments of add are wrong. count: Input should be a valid integer.",
        "KeyError: 'gold'",
    )
    assert (bad.reward, bad.steps) == (0, ())
    assert last.observation == f"done, torch: {run_in != 'process' and 'torch' in sys.modules}"


def test_a_tool_that_returns_a_step_can_end_the_attempt_before_later_calls():
    _, (answer,) = answers(pool_of(SHOP), calling(("add", {"item": "tea"}), ("pay", {}), ("add", {"item": "tea"})))
    assert (answer.texts, answer.reward, answer.steps[-1].done) == (('{"tea": 1}', "Paid."), 1, True)


def test_a_tool_may_end_the_run_and_one_that_hangs_is_a_fault():
    with pytest.raises(erl.RunError, match="The till is broken"):
        answers(pool_of(SHOP), calling(("price", {"item": "till"})))
    with pytest.raises(EnvFault, match=r"A tool timed out after 0.05 s"):
        answers(pool_of(SHOP, run_in="inline", timeout=0.05), calling(("price", {"item": "patience"})))


def test_an_expert_may_call_tools():
    played = asyncio.run(play_expert(pool_of(SHOP), TASK))
    assert [reply for reply, _ in played.turns] == [calling(("add", {"item": "tea"})), calling(("pay", {}))]
    assert played.success
