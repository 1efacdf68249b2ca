"""Any agent of this folder as a command: for erl, from a virtual environment of its own, or against a server.

head -1 data/sql/eval.jsonl | OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none OPENAI_MODEL=NAME \
    python examples/frameworks/command.py on_pydantic_ai:solve
"""

import asyncio
import inspect
import json
import os
import pkgutil
import sys
from types import SimpleNamespace

llm = SimpleNamespace(
    base_url=os.environ["OPENAI_BASE_URL"],
    anthropic_base_url=os.environ["OPENAI_BASE_URL"].removesuffix("/v1"),
    api_key=os.environ["OPENAI_API_KEY"],
    model=os.environ["OPENAI_MODEL"],
)
result = pkgutil.resolve_name(sys.argv[1])(json.load(sys.stdin), llm)
reward, feedback = asyncio.run(result) if inspect.iscoroutine(result) else result
print(json.dumps({"reward": reward, "feedback": feedback}))
