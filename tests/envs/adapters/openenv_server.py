"""Real OpenEnv servers, run by the Python of another virtual environment. Prints its port."""

import random
import socket
from typing import Literal

import uvicorn
from fastapi import FastAPI
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic import Field, field_validator


class Say(Action):
    word: str = Field(description="The word to say.")


class Move(Action):
    way: Literal["left", "right"]
    steps: int

    @field_validator("steps")
    @classmethod
    def not_thirteen(cls, steps):
        if steps == 13:
            raise ValueError("unlucky")
        return steps


class Seen(Observation):
    text: str
    ticket: float | None = None


class Parrot(Environment):
    """Two turns, won by saying the word. Like most servers, it takes one client."""

    def reset(self, seed=None, words="a b", **_):
        self.word = random.Random(seed).choice(words.split())
        self.turns = 0
        return Seen(text=self.word)

    def step(self, action, **_):
        if action.word == "crash":
            raise RuntimeError("the parrot fell")
        self.turns += 1
        won = action.word.split()[0] == self.word
        said = {"feedback": "Say it back.", "success": won}
        return Seen(text="yes" if won else "no", reward=0.5 * won, done=won or self.turns == 2, metadata=said)

    @property
    def state(self):
        return State()


class Walk(Parrot):
    """It takes no seed."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self):
        return Seen(text="Go two right.", ticket=random.random())

    def step(self, action):
        return Seen(text="There.", reward=(action.way, action.steps) == ("right", 2), done=True)


app = FastAPI()
app.mount("/parrot", create_fastapi_app(Parrot, Say, Seen))
app.mount("/walk", create_fastapi_app(Walk, Move, Seen, max_concurrent_envs=4))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
