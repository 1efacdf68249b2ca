"""A plugin for `vllm serve --tool-parser-plugin`. It imports nothing of erl, so it can be copied to another machine."""

from vllm.tool_parsers import ToolParserManager
from vllm.tool_parsers.granite4_tool_parser import Granite4ToolParser


class ForcedInOwnFormat(Granite4ToolParser):
    """Under vLLM's own, a forced call is a JSON list, which the model was never trained to write."""

    structural_tag_model = "hermes"


ToolParserManager.register_module("granite4", module=ForcedInOwnFormat)
