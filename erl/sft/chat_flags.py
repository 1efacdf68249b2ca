"""The flags by which a file of chats marks a row, a reply or a part of one as bad or switched off."""

from __future__ import annotations

import contextlib

from erl.errors import InputError
from erl.tasks.files import Row

# As OpenAI, ms-swift, slime, axolotl, LLaMA-Factory, TRL and published logs of agents name them.
_FLAGS = (
    *("weight", "loss", "loss_mask", "step_loss_mask", "loss_scale", "loss_weight"),
    *("train", "training", "trainable", "train_detail", "train_details"),
    *("reward", "kto_tag", "success", "resolved", "is_correct"),
)
_LABELS = ("label", "correct")  # these may hold a class or an answer instead
_GOOD = ("true", "yes", "good", "chosen", "correct", "desirable", "thumbs_up")
_BAD = ("false", "bad", "rejected", "incorrect", "wrong", "undesirable", "thumbs_down", "fail", "failed")


def is_wanted(row: Row) -> bool:
    """Whether it may be imitated. A flag that says neither yes nor no, such as a weight of 0.5, is refused."""
    for name in _LABELS:
        label = row.find(name)
        if _said(label) in (*_BAD, -1):
            return False
        if _said(label) in (0, "no", "negative"):
            raise InputError(
                f"{row.where}: `{name}` is {label!r}, which may mark it as bad or be its class. "
                "Write true and false for good and bad, or rename the column."
            )
    is_masked = _is_set(row, "masked")  # torchtune's flag
    return not is_masked and all(_is_set(row, name) is not False for name in _FLAGS)


def _is_set(row: Row, name: str) -> bool | None:
    value = row.find(name)
    if value is None:
        return None
    said = _said(value)
    if said in (*_GOOD, 1):
        return True
    if said in (*_BAD, "no") or (isinstance(said, float) and said <= 0):
        return False
    raise InputError(
        f"{row.where}: `{name}` is {value!r:.60}, but a reply is either imitated or not. "
        "Make it 1 or 0, or drop it to imitate every reply."
    )


def _said(value: object) -> float | str:
    """The same for a value in JSON and for its text in a CSV cell."""
    text = str(value).strip().lower()
    with contextlib.suppress(ValueError):
        return float(text)
    return text
