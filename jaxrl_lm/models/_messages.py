"""The one normal form of messages, whichever tool wrote them.

A message has a `role` (system, developer, user, assistant or tool) and a string as its `content`. An assistant's may
also have `reasoning_content`, `tool_calls` with dictionaries as their arguments, and `weight` 0 if it is only context.
Other keys, such as `tool_call_id` and `name`, stay as they are. The functions here raise UserError with the cause.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_lm.errors import UserError

Message = dict[str, Any]
Messages = list[Message]
Text = str | Messages
Tools = list[dict[str, Any]] | None  # JSON schemas, as chat templates take them.

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # The content of such a message is a call, if it is JSON.
_OTHER_ROLES = {"human": "user", "gpt": "assistant"}
_OTHER_ROLES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_OTHER_ROLES |= dict.fromkeys(("function", "ipython", "observation", "tool_response"), "tool")

_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PART_TEXT = ("text", "value", "content", "refusal", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
# The keys by which other tools mark a reply for training, each with the value that means "train on it".
_TRAINED = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 1)
_TRAINED |= dict.fromkeys(("train", "training", "trainable"), 1) | {"masked": 0}
# What a message may hold that no chat template here is given.
_MEDIA = ("image", "images", "audio", "video", "videos")
_UNSUPPORTED = (
    *_MEDIA,
    "tools",
    "functions",
    "function_calls",
    "tool_responses",
    "reasoning_details",
    "thinking_blocks",
)

PART_KEYS = {"type", *_PART_TEXT}
MESSAGE_KEYS = {"role", "content", "from", "value", "tool_calls", "function_call", "tool_call_id"}
MESSAGE_KEYS |= {*_REASONING, *_TRAINED}


def normalize_messages(messages: Sequence[Any], name: str = "the conversation") -> Messages:
    """New messages in the normal form. Those that are in it already come back equal."""
    found: Messages = []
    for number, given in enumerate(messages, 1):
        for piece in _without_tool_parts(given):
            message, is_call = _message(piece, f"message {number} of {name}")
            if is_call and found and found[-1]["role"] == "assistant" and is_trained(found[-1]) == is_trained(message):
                found[-1]["tool_calls"] = [*found[-1].get("tool_calls", ()), *message["tool_calls"]]
            else:
                found.append(message)
    return found


def without_training_flags(message: Message) -> Message:
    """The message without the keys that say whether it is trained."""
    return {key: value for key, value in message.items() if key not in _TRAINED}


def is_trained(message: Message) -> bool:
    """Whether the message is a reply whose tokens are actions."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def is_prefill(prompt: Text) -> bool:
    """Whether the prompt ends with the opening of the assistant's message, which a response continues."""
    return not isinstance(prompt, str) and bool(prompt) and prompt[-1]["role"] == "assistant"


def to_conversation(prompt: Text, response: Text) -> Messages:
    """A prompt and its response as one list of messages. A prefill and what continues it are one message."""
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else normalize_messages(prompt)
    response = (
        [{"role": "assistant", "content": response}] if isinstance(response, str) else normalize_messages(response)
    )
    if not (is_prefill(prompt) and response and response[0]["role"] == "assistant"):
        return [*prompt, *response]
    opening, rest = prompt[-1], response[0]
    texts = {key: opening[key] + rest.get(key, "") for key in ("content", "reasoning_content") if key in opening}
    return [*prompt[:-1], rest | texts, *response[1:]]


def strings(value: Any) -> Iterator[str]:
    """The keys and strings of a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)


def parse_json_field(value: Any, name: str) -> Any:
    """The value that a string spells in JSON. A blank string is None, and any other value stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.strip() else None
        "".join(strings(parsed)).encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} must be JSON, not {value!r:.40}") from error
    return parsed


def _without_tool_parts(given: Any) -> list[Any]:
    """Anthropic gives calls and results as parts of the content. They become `tool_calls` and messages of a tool."""
    parts = given.get("content") if isinstance(given, Mapping) else None
    if not isinstance(parts, list) or not all(isinstance(part, Mapping) for part in parts):
        return [given]
    calls = [part for part in parts if part.get("type") == "tool_use"]
    results = [part for part in parts if part.get("type") == "tool_result"]
    others = [part for part in parts if part.get("type") not in ("tool_use", "tool_result")]
    if calls and not results and not given.get("tool_calls"):
        return [{**given, "content": others, "tool_calls": calls}]
    if results and not calls and given.get("role") == "user":
        tools = [
            {"role": "tool", "content": x.get("content") or "", "tool_call_id": x.get("tool_use_id")} for x in results
        ]
        return [*tools, {**given, "content": others}] if others else tools
    return [given]


def _message(given: Any, name: str) -> tuple[Message, bool]:
    """The message, and whether it is only a call that was given under a role of its own."""
    if not isinstance(given, Mapping):
        raise UserError(f"{name} must be an object with role and content, not {given!r:.40}")
    message = {key: value for key, value in given.items() if value is not None}
    has = f"It has {', '.join(repr(key)[:40] for key in list(message)[:12]) or 'nothing'}"
    for ours, theirs in (("role", "from"), ("content", "value")):
        if ours not in message and theirs in message:
            message[ours] = message.pop(theirs)
    if not isinstance(message.get("role"), str):
        raise UserError(f"{name} needs a string as its role. {has}")
    spelling = message["role"].strip().lower()
    role = _OTHER_ROLES.get(spelling, spelling)
    if role not in _ROLES:  # A misspelt assistant would silently become context.
        raise UserError(f"{name} has the role {role!r:.40}, which is none of {', '.join(_ROLES)}")
    del message["role"]

    is_json = str(message.get("content")).lstrip().startswith(("{", "["))
    is_call = spelling in _CALLING_ROLES and is_json and "tool_calls" not in message
    if is_call:
        message["tool_calls"] = message.pop("content")
    calls = _take_calls(message, name)
    content, reasoning = _take_texts(message, role, name)
    if content is None and not calls and not reasoning:
        raise UserError(f"{name} needs a string as its content. {has}")
    if role != "assistant" and (calls or reasoning):
        raise UserError(f"{name} has {'tool calls' if calls else 'reasoning'}, which only an assistant's may have")
    if message.get("train_detail") or message.get("training_detail"):  # Axolotl's ranges of characters.
        raise UserError(f"parts of {name} are marked for training. Only a whole message can be")
    if unsupported := [key for key in _UNSUPPORTED if message.get(key)]:
        raise UserError(f"{name} has {unsupported[0]!r}, which cannot be given to the model. Remove or rewrite it")

    message = {"role": role, "content": content or "", **message}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and not _is_marked_for_training(message, name):
        message["weight"] = 0
    return message, is_call and bool(calls) and not reasoning


def _take_texts(message: Message, role: str, name: str) -> tuple[str | None, str]:
    """Removes the content and the reasoning from the message, and returns them. Content that is no text is None."""
    thoughts = [message.pop(key) for key in _REASONING if key in message]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise UserError(f"the reasoning of {name} must be a string")
    content = message.pop("content", None)
    if role == "tool" and content is not None and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [_part(part, role, name) for part in content]
        content = "".join(text for text, is_thought in parts if not is_thought)
        thoughts.append("".join(text for text, is_thought in parts if is_thought))
    elif content is not None and not isinstance(content, str):
        raise UserError(f"{name} needs a string as its content, not {content!r:.40}")
    if isinstance(message.get("refusal"), str) and message["refusal"]:
        content = "\n".join(filter(None, (content, message.pop("refusal"))))
    distinct = {thought for thought in thoughts if thought.strip()}
    if len(distinct) > 1:
        raise UserError(f"{name} gives its reasoning twice, with different texts")
    return content, "".join(distinct)


def _is_parts(content: Any) -> bool:
    """Whether the result of a tool is a list of content parts, as opposed to a JSON value."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "file")
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and (part.get("type") in kinds or part.keys() == {"text"}) for part in content
    )


def _part(part: Any, role: str, name: str) -> tuple[str, bool]:
    """The text of a content part, and whether it is reasoning."""
    fields = part if isinstance(part, Mapping) else {}
    kind = fields.get("type") or "text"
    texts = [fields[key] for key in _PART_TEXT if fields.get(key) is not None]
    is_text = texts and all(isinstance(text, str) and text == texts[0] for text in texts)
    if kind not in (*_TEXT_PARTS, *_REASONING) or not is_text:
        raise UserError(f"the content of {name} may hold only text, not {part!r:.40}")
    if role == "assistant" and not _is_marked_for_training(fields, name):
        raise UserError(f"a part of {name} is marked as not trained. Only a whole message can be")
    return texts[0], kind in _REASONING


def _take_calls(message: Message, name: str) -> list[dict[str, Any]]:
    """Removes the calls from the message, in either of OpenAI's spellings, and returns them."""
    given = [
        parse_json_field(message.pop(key, None), f"the calls of {name}") for key in ("tool_calls", "function_call")
    ]
    lists = [[_call(call, name) for call in (x if isinstance(x, list) else [x])] for x in given if x]
    if len(lists) == 2 and [call["function"] for call in lists[0]] != [call["function"] for call in lists[1]]:
        raise UserError(f"{name} has 'tool_calls' and a different 'function_call'. Remove one of the two")
    return lists[0] if lists else []


def _call(given: Any, name: str) -> dict[str, Any]:
    call = parse_json_field(given, f"a call in {name}")
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"a call in {name} needs the name of its function, but is {given!r:.40}")
    of_call = f"the arguments of {function['name']!r:.40} in {name}"
    arguments = parse_json_field(
        next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None), of_call
    )
    if arguments is not None and not isinstance(arguments, Mapping):
        raise UserError(f"{of_call} must be a JSON object, not {arguments!r:.40}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}


def _is_marked_for_training(fields: Mapping[str, Any], name: str) -> bool:
    flags = {key: fields[key] for key in _TRAINED if fields.get(key) is not None}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise UserError(f"{key!r} of {name} must be 0, 1, false or true, not {flag!r:.40}")
    return all(flag == _TRAINED[key] for key, flag in flags.items())
