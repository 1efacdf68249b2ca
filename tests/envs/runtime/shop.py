"""An environment with tools, in a module that imports no torch."""

import asyncio
import functools
import sys

import erl


async def price(item: str):
    """What an item costs."""
    if item == "till":
        raise erl.RunError("The till is broken.")
    await asyncio.sleep(600 if item == "patience" else 0)
    return {"tea": 3}[item]


def where(folder):
    return folder


class Shop(erl.Env):
    def reset(self, task):
        self.basket = {}
        tools = [self.add, price, self.pay, functools.partial(where, folder="the shop")]
        return erl.Start("Shop.", "Buy tea.", tools=tools)

    def add(self, item: str, count: int = 1):
        """Put an item in the basket."""
        self.basket[item] = count
        return self.basket

    def pay(self):
        return erl.Step("Paid.", reward=float("tea" in self.basket), done=True)

    def step(self, text):
        return erl.Step(f"{text}, torch: {'torch' in sys.modules}", done=True)

    def expert(self):
        return [{"name": "add", "arguments": {"item": "tea"}}, {"name": "pay"}]
