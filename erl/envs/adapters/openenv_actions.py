"""How a reply becomes the JSON action of an OpenEnv server."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from erl.envs.replies import CutOff, without_thoughts
from erl.errors import InputError, suggest
from erl.system.nesting import deeper_than

_MAX_OBJECTS = 200  # opening braces tried, from the reply's end
_MAX_DEPTH = 50


@dataclass(frozen=True)
class OneField:
    """The reply is the value of one field. The server turns "3" into a number where it wants one."""

    name: str
    instructions: str

    def read(self, reply: str) -> dict[str, Any] | None:
        text = without_thoughts(reply)
        if not text or (isinstance(reply, CutOff) and len(text.split()) > 1):  # half a sentence is no move
            return None
        return {self.name: text}


@dataclass(frozen=True)
class JsonObject:
    """The action is the reply's last JSON object."""

    instructions: str

    def read(self, reply: str) -> dict[str, Any] | None:
        text = without_thoughts(reply)
        action = None
        end = 0
        for opening in list(re.finditer(r'\{\s*["}]', text))[-_MAX_OBJECTS:]:
            if opening.start() >= end:
                with contextlib.suppress(ValueError, RecursionError):
                    action, end = _DECODER.raw_decode(text, opening.start())
        return None if deeper_than(action, _MAX_DEPTH) else action


Actions = OneField | JsonObject


def actions_for(schema: dict[str, Any], chosen: str | None, key: str) -> Actions:
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    if chosen is not None:
        _check_choice(chosen, fields, schema.get("required", []), key)
        return OneField(chosen, _field_instructions(chosen, fields[chosen]))
    if len(fields) == 1:
        ((name, field),) = fields.items()
        if field.get("type") in ("string", "integer", "number", "boolean"):
            return OneField(name, _field_instructions(name, field))
    shown = {part: schema[part] for part in ("required", "$defs") if part in schema}
    spelled = json.dumps({"properties": fields, **shown}, ensure_ascii=False)
    return JsonObject(f"End your reply with your action, as one JSON object that follows this schema: {spelled}")


def _check_choice(chosen: str, fields: dict[str, Any], required: list[str], key: str) -> None:
    if chosen not in fields:
        raise InputError(f"{key}: the server's action has no field {chosen!r}. {suggest(chosen, fields)}")
    others = [name for name in required if name != chosen]
    if others:
        raise InputError(
            f"{key}: the server's action also needs {others[0]!r}. Leave this out, and the model writes JSON."
        )


def _field_instructions(name: str, field: dict[str, Any]) -> str:
    sentences = [f"Your whole reply is taken as the action's `{name}`.", field.get("description", "")]
    if "enum" in field:
        sentences.append(f"Choose from: {', '.join(map(str, field['enum']))}.")
    return " ".join(filter(None, sentences))


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_constant)
