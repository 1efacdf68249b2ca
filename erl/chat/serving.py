"""serving.json, in which a model folder says how it is served, and the `vllm serve` command that follows from it."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from erl.errors import InputError
from erl.sampling.vllm.limits import max_lora_rank
from erl.system.hardware import gpu_memory
from erl.system.secrets import without_secrets
from erl.system.text import read_text

SERVING = "serving.json"
TOOLS_TEMPLATE = "tools_template.jinja"

_FORMAT = 1
_GRANITE4_PLUGIN = Path(__file__).resolve().parent.parent / "sampling" / "vllm" / "granite4_parser.py"
_CPU_VARIABLES = ("VLLM_TARGET_DEVICE=cpu", "VLLM_CPU_OMP_THREADS_BIND=nobind", "TORCHDYNAMO_DISABLE=1")
_CPU_FLAGS = (
    "--enforce-eager",
    *("--kv-cache-memory-bytes", "2G", "--gpu-memory-utilization", "0.05"),  # or it wants most of the machine's memory
)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    base: str
    rank: int


@dataclass(frozen=True)
class Serving:
    tool_call_parser: str | None  # by vLLM's names
    reasoning_parser: str | None
    needs_reasoning_parser: bool  # otherwise only if the model does think, which its template does not tell
    plain_tools: bool  # they are written by TOOLS_TEMPLATE
    template_options: Mapping[str, Any]
    takes_parts: bool  # the template that is served takes no strings as content
    float32: bool = False  # as it was trained. vLLM would round it to 16 bits, and with it small changes away

    def save(self, folder: Path) -> None:
        shareable = {"template_options": without_secrets(dict(self.template_options))}
        text = json.dumps({"format": _FORMAT} | dataclasses.asdict(self) | shareable, indent=2)
        (folder / SERVING).write_text(f"{text}\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Serving | None:
        """None for the folder of an earlier release."""
        path = folder / SERVING
        if not path.is_file():
            return None
        try:
            stored = json.loads(read_text(path))
            return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not as erl wrote it. Delete it, and export the model again.") from error

    def command(self, folder: Path, adapter: Adapter | None = None) -> str:
        """For a shell on this machine. With `adapter`, `folder` gives only the tokenizer, template and stop tokens."""
        words = ["vllm", "serve", _argument(folder if adapter is None else adapter.base)]
        if adapter is not None:
            words += ["--enable-lora", "--max-lora-rank", str(max_lora_rank(adapter.rank) or adapter.rank)]
            words += ["--lora-modules", json.dumps({"name": "adapter", "path": str(adapter.folder)})]
            words += ["--tokenizer", _argument(folder), "--generation-config", _argument(folder)]
        words += ["--host", "127.0.0.1", "--max-model-len", "auto"]
        if self.tool_call_parser:
            words += ["--enable-auto-tool-choice", "--tool-call-parser", str(self.tool_call_parser)]
        if self.tool_call_parser == "granite4":
            words += ["--tool-parser-plugin", str(_GRANITE4_PLUGIN)]
        if self.reasoning_parser and self.needs_reasoning_parser:
            words += ["--reasoning-parser", str(self.reasoning_parser)]
        if self.plain_tools:
            words += ["--chat-template", _argument(folder / TOOLS_TEMPLATE)]
        if not self.takes_parts:  # so that a message's parts are joined as in training, and not in the template's way
            words += ["--chat-template-content-format", "string"]
        if self.template_options:
            words += ["--default-chat-template-kwargs", json.dumps(self.template_options)]
        if any(folder.glob("*.py")):
            words.append("--trust-remote-code")
        if self.float32 or not gpu_memory():
            words += ["--dtype", "float32"]
        return shlex.join(words if gpu_memory() else [*_CPU_VARIABLES, *words, *_CPU_FLAGS])

    def advice(self, folder: Path, adapter: Adapter | None = None) -> list[str]:
        """Lines for the user."""
        lines = ["Serve it with:", f"  {self.command(folder)}"]
        if adapter is not None:
            lines += ["Or its adapter, which clients name `adapter`, with:", f"  {self.command(folder, adapter)}"]
        if self.reasoning_parser and not self.needs_reasoning_parser:
            lines.append(f"If its replies begin with a thought, add --reasoning-parser {self.reasoning_parser}.")
        if not self.tool_call_parser:
            lines.append("For tools, add --enable-auto-tool-choice and the --tool-call-parser that its makers name.")
        return lines


def _argument(path: Path | str) -> str:
    """So that no name is read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
