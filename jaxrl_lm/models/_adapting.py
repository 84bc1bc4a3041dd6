"""Rewrites what a chat template has no place for into what it has one for.

Each rule asks the template about a small conversation of its own. So a prompt is rewritten in the same way whatever
follows it, and a conversation that the template can show is left as it is.
"""

import dataclasses
import hashlib
import itertools

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._messages import SYSTEM_ROLES, Message, Messages
from jaxrl_lm.models._template import MARK, Template
from jaxrl_lm.models._tool_text import with_calls_as_text, with_tool_instructions, without_tool_role

QUESTION = {"role": "user", "content": "?"}
_SYSTEM = {"role": "system", "content": "!"}
_REASONED = {"role": "assistant", "content": "!", "reasoning_content": "!"}
_FUNCTION = {"name": "f", "arguments": {}}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "!"}
_ID_LENGTH = 9  # Mistral's templates insist on it.


def adapt(template: Template, messages: Messages) -> tuple[Template, Messages]:
    """The messages as the template is to get them, and the template without its tools if the messages list those."""
    _check_speakers(template, messages)
    roles = {message["role"] for message in messages}
    if "developer" in roles and not template.shows([_SYSTEM | {"role": "developer"}, QUESTION]):
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    if template.tools or "tool" in roles or any("tool_calls" in message for message in messages):
        template, messages = _adapt_tools(template, messages)
    if any("reasoning_content" in message for message in messages) and not template.shows([QUESTION, _REASONED]):
        if "think>" not in template.source:
            raise UserError(
                "the chat template has no place for reasoning_content. Remove that, or write it into the content, "
                "as in <think>...</think>"
            )
        messages = [with_reasoning_as_text(message) for message in messages]
    return template, _adapt_system(template, messages)


def with_reasoning_as_text(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    reasoning = message["reasoning_content"].strip("\n")
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}


def split_system(messages: Messages) -> tuple[Messages, Messages]:
    """The system and developer messages that open a conversation, and the rest."""
    system = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return system, messages[len(system) :]


def _check_speakers(template: Template, messages: Messages) -> None:
    """Names must be shown if they tell the speakers of one role apart. A result's name only repeats its call's."""
    first_names: dict[str, object] = {}
    for message in messages:
        role, name = message["role"], message.get("name")
        if not name or role == "tool" or first_names.setdefault(role, name) == name:
            continue
        if MARK in template.apply([QUESTION | {"name": MARK}], True):
            return
        raise UserError(
            f"the chat template leaves out the names that tell {first_names[role]!r:.40} from {name!r:.40}. "
            "Write them into the content, or remove them"
        )


def _adapt_system(template: Template, messages: Messages) -> Messages:
    """Joins system messages if only one is shown. If none is, they open the user's first, as Gemma 3 has it."""
    system, rest = split_system(messages)
    if not system or template.shows([*system, QUESTION]):
        return messages
    text = "\n\n".join(message["content"] for message in system)
    if template.shows([_SYSTEM, QUESTION]):
        return [_SYSTEM | {"content": text}, *rest]
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{text}\n\n{rest[0]['content']}"}, *rest[1:]]
    return messages


def _adapt_tools(template: Template, messages: Messages) -> tuple[Template, Messages]:
    if template.tools and not template.shows_tools([QUESTION]):
        messages = with_tool_instructions(messages, template.tools)
        return dataclasses.replace(template, tools=None), without_tool_role(list(map(with_calls_as_text, messages)))
    exchange = [QUESTION, _CALL, _RESULT]
    if template.shows(exchange):
        return template, messages
    if template.shows(_with_call_ids(exchange)):
        return template, _with_call_ids(messages)
    has_calls = any("tool_calls" in message for message in messages)
    messages = list(map(with_calls_as_text, messages))
    shows_results = template.shows([QUESTION, with_calls_as_text(_CALL), _RESULT])
    if shows_results and (template.tools or not has_calls):
        return template, messages
    return template, without_tool_role(messages)


def _with_call_ids(messages: Messages) -> Messages:
    """Gives calls and results ids of nine letters and digits. A result without one answers the next open call."""
    found: Messages = []
    open_calls: list[str] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [x | {"id": _call_id(x.get("id", (index, i)))} for i, x in enumerate(message["tool_calls"])]
            open_calls = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            answered = _call_id(message.get("tool_call_id", open_calls[0] if open_calls else index))
            open_calls = [x for x in open_calls if x != answered]
            message = message | {"tool_call_id": answered}
        found.append(message)
    return found


def _call_id(given: object) -> str:
    if isinstance(given, str) and len(given) == _ID_LENGTH and given.isalnum():
        return given
    return hashlib.sha256(repr(given).encode()).hexdigest()[:_ID_LENGTH]
