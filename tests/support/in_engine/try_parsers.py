"""Names each of these tool parsers that would change a request without tools, or its reply.

It also names each reasoning parser that takes a plain answer for thinking.
"""

import contextlib
import sys

from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
deepseeks = [f"<\uff5ctool\u2581{call}\u2581{end}\uff5c>" for call in ("call", "calls") for end in ("begin", "end")]
tokenizer.add_tokens(["<|python_tag|>", "<tool_call>", "</tool_call>", *deepseeks])
for name in sys.argv[2:]:
    parser = ToolParserManager.get_tool_parser(name)
    request = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}])
    before = request.model_dump()
    # vLLM passes every reply through a parser of its own engine, and others only the replies to requests with tools.
    if parser.engine_based_streaming or parser(tokenizer).adjust_request(request).model_dump() != before:
        print("CHANGES", name)

tokenizer.add_tokens(["<think>", "</think>", "<seed:think>", "</seed:think>", "<response>", "</response>"])
for name in ReasoningParserManager.list_registered():
    with contextlib.suppress(Exception):  # it needs other tokens, and so would not start
        if not ReasoningParserManager.get_reasoning_parser(name)(tokenizer).extract_reasoning("Paris.", request)[1]:
            print("TAKES ALL", name)
