"""An office's help desk, made up on the spot. Twelve queues have private names, which only feedback reveals."""

from __future__ import annotations

import random

from erl.envs.suite import Split
from erl.system.seeds import stable_seed

_NAMES = ("amber", "cedar", "delta", "eagle", "harbor", "iris", "lemon", "maple", "ocean", "pearl", "tiger", "violet")
_THINGS = (
    ("printer", "scanner", "photocopier"),
    ("password", "login", "user account"),
    ("wifi", "network cable", "internet connection"),
    ("inbox", "email", "spam filter"),
    ("salary", "payslip", "bonus payment"),
    ("chair", "desk", "bookshelf"),
    ("heating", "air conditioning", "radiator"),
    ("parking space", "company car", "garage permit"),
    ("flight", "hotel booking", "train ticket"),
    ("lunch order", "canteen meal", "coffee machine"),
    ("phone", "voicemail", "headset"),
    ("door key", "entry badge", "locker"),
)
_COMPLAINTS = (
    "There is a problem with my {}.",
    "Can someone look at my {} today?",
    "I need help with my {}.",
    "Something is wrong with the {} again.",
    "Who do I ask about the {}?",
    "My {} has been giving me trouble.",
    "I have a question about my {}.",
    "Please sort out my {} soon.",
    "The {} is still not right.",
    "I would like to change my {}.",
    "Nobody has answered me about the {}.",
    "Could you check the {} for me?",
    "I am unhappy with the {}.",
    "What happened to my {}?",
    "We need to talk about the {}.",
    "Any news on my {}?",
)
_HELD_OUT = 4  # of the complaints: evaluation never uses a sentence that training does


def generated_tickets(seed: int, split: Split) -> list[dict[str, str]]:
    """Which queue has which name is drawn from the seed."""
    rng = random.Random(stable_seed(seed, "queues"))
    names = rng.sample(_NAMES, len(_NAMES))
    complaints = rng.sample(_COMPLAINTS, len(_COMPLAINTS))
    return [
        {"message": complaint.format(thing), "queue": name}
        for complaint in (complaints[:_HELD_OUT] if split == "eval" else complaints[_HELD_OUT:])
        for name, things in zip(names, _THINGS, strict=True)
        for thing in things
    ]
