"""How tools, calls and results are written as text, for a chat template that has no way of its own."""

import itertools
import json
from typing import Any

from jaxrl_lm.models._messages import Message, Messages

TOOL_CALL_FORMAT = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
RESULT_TAG = "<tool_response>"


def with_tool_instructions(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """Lists the tools in the system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = f"You can call these tools:\n{listed}\nTo call one, write {TOOL_CALL_FORMAT}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def write_call(call: dict[str, Any]) -> str:
    """A call in the normal form, as `FORMAT` has it."""
    text = json.dumps(call["function"], ensure_ascii=False, default=str)
    text = text.replace("</tool_call>", r"<\/tool_call>")  # The same in JSON, but it does not end the call.
    return f"<tool_call>{text}</tool_call>"


def with_calls_as_text(message: Message) -> Message:
    """Writes the calls of a message after its content, one on each line."""
    if "tool_calls" not in message:
        return message
    lines = filter(None, [message["content"], *map(write_call, message["tool_calls"])])
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(lines)}


def without_tool_role(messages: Messages) -> Messages:
    """Gives each run of results as one message of the user, as such a template may know no other role."""
    found: Messages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"{RESULT_TAG}{message['content']}</tool_response>" for message in run)
            found.append({"role": "user", "content": "\n".join(results)})
        else:
            found += run
    return found
