"""Chat messages: their one normal form, whichever tool wrote them, their parts as plain text, and shortening them.

A message has a `role` (system, developer, user, assistant or tool) and a string as its `content`. An assistant's may
also have `reasoning_content`, `tool_calls` with dictionaries as their arguments, and `weight` 0 if it is only context.
Other keys, such as `tool_call_id` and `name`, stay as they are. The functions here raise UserError with the cause.
"""

import bisect
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxrl_lm.errors import UserError

Message = dict[str, Any]
Messages = list[Message]
Text = str | Messages
Tools = list[dict[str, Any]] | None  # JSON schemas, as chat templates take them.

SYSTEM_ROLES = ("system", "developer")
_ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # The content of such a message is a call, if it is JSON.
_ROLE_ALIASES = {"human": "user", "gpt": "assistant"}
_ROLE_ALIASES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_ROLE_ALIASES |= dict.fromkeys(("function", "ipython", "observation", "tool_response"), "tool")

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
_PART_TEXT_KEYS = ("text", "value", "content", "refusal", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# The keys by which other tools mark a reply for training, each with the value that means "train on it".
_TRAINING_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 1)
_TRAINING_FLAGS |= dict.fromkeys(("train", "training", "trainable"), 1) | {"masked": 0}
# Keys whose content no chat template here is given, so that it would be lost.
_UNSUPPORTED_KEYS = ["image", "images", "audio", "video", "videos", "tools", "functions", "function_calls"]
_UNSUPPORTED_KEYS += ["tool_responses", "reasoning_details", "thinking_blocks"]

# The keys that `normalize_messages` reads in a content part and in a message.
PART_KEYS = {"type", *_PART_TEXT_KEYS}
MESSAGE_KEYS = {"role", "content", "from", "value", "tool_calls", "function_call", "tool_call_id"}
MESSAGE_KEYS |= {*_REASONING_KEYS, *_TRAINING_FLAGS}

# How calls and results are written as text, for a chat template that has no way of its own.
TOOL_CALL_FORMAT = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
_RESULT_TAG = "<tool_response>"

_Fits = Callable[[Messages], bool]


class TooLongError(UserError):
    """A conversation cannot be shortened enough, since the chat template's own text exceeds the limit."""


def normalize_messages(messages: Sequence[Any], name: str = "the conversation") -> Messages:
    """Converts messages to the normal form, without changing the given ones. Errors call them by `name`."""
    found: Messages = []
    for number, given in enumerate(messages, 1):
        for piece in _without_tool_parts(given):
            message, is_call = _read_message(piece, f"message {number} of {name}")
            if is_call and found and found[-1]["role"] == "assistant" and is_trained(found[-1]) == is_trained(message):
                found[-1]["tool_calls"] = [*found[-1].get("tool_calls", ()), *message["tool_calls"]]
            else:
                found.append(message)
    return found


def without_training_flags(message: Message) -> Message:
    """The message without the keys that say whether it is trained."""
    return {key: value for key, value in message.items() if key not in _TRAINING_FLAGS}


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


def json_strings(value: Any) -> Iterator[str]:
    """The keys and strings of a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from json_strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from json_strings(item)


def parse_json_field(value: Any, name: str) -> Any:
    """Parses a field that may hold JSON as a string. A blank string gives None, and other types stay as they are."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.strip() else None
        "".join(json_strings(parsed)).encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} must be JSON, not {value!r:.40}") from error
    return parsed


def _without_tool_parts(given: Any) -> list[Any]:
    """Turns calls and results that are content parts, as in Anthropic's format, into `tool_calls` and tool messages."""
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


def _read_message(given: Any, name: str) -> tuple[Message, bool]:
    """Normalises one message. Also returns whether it is only a call that was given under a role of its own."""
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
    role = _ROLE_ALIASES.get(spelling, spelling)
    if role not in _ROLES:  # A misspelt assistant would silently become context.
        raise UserError(f"{name} has the role {role!r:.40}, which is none of {', '.join(_ROLES)}")
    del message["role"]

    is_json = str(message.get("content")).lstrip().startswith(("{", "["))
    is_call = spelling in _CALLING_ROLES and is_json and "tool_calls" not in message
    if is_call:
        message["tool_calls"] = message.pop("content")
    calls = _pop_calls(message, name)
    content, reasoning = _pop_texts(message, role, name)
    if content is None and not calls and not reasoning:
        raise UserError(f"{name} needs a string as its content. {has}")
    if role != "assistant" and (calls or reasoning):
        raise UserError(f"{name} has {'tool calls' if calls else 'reasoning'}, which only an assistant's may have")
    if message.get("train_detail") or message.get("training_detail"):  # Axolotl's ranges of characters.
        raise UserError(f"parts of {name} are marked for training. Only a whole message can be")
    if unsupported := [key for key in _UNSUPPORTED_KEYS if message.get(key)]:
        raise UserError(f"{name} has {unsupported[0]!r}, which cannot be given to the model. Remove or rewrite it")

    message = {"role": role, "content": content or "", **message}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if role == "assistant" and not _is_marked_for_training(message, name):
        message["weight"] = 0
    return message, is_call and bool(calls) and not reasoning


def _pop_texts(message: Message, role: str, name: str) -> tuple[str | None, str]:
    """Removes the content and the reasoning from the message, and returns them. Content that is no text is None."""
    thoughts = [message.pop(key) for key in _REASONING_KEYS if key in message]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise UserError(f"the reasoning of {name} must be a string")
    content = message.pop("content", None)
    if role == "tool" and content is not None and not isinstance(content, str) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        parts = [_read_part(part, role, name) for part in content]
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
    kinds = (*_TEXT_PART_TYPES, "image", "image_url", "input_image", "audio", "input_audio", "file")
    return isinstance(content, list) and any(
        isinstance(part, Mapping) and (part.get("type") in kinds or part.keys() == {"text"}) for part in content
    )


def _read_part(part: Any, role: str, name: str) -> tuple[str, bool]:
    """The text of a content part, and whether it is reasoning."""
    fields = part if isinstance(part, Mapping) else {}
    kind = fields.get("type") or "text"
    texts = [fields[key] for key in _PART_TEXT_KEYS if fields.get(key) is not None]
    is_text = texts and all(isinstance(text, str) and text == texts[0] for text in texts)
    if kind not in (*_TEXT_PART_TYPES, *_REASONING_KEYS) or not is_text:
        raise UserError(f"the content of {name} may hold only text, not {part!r:.40}")
    if role == "assistant" and not _is_marked_for_training(fields, name):
        raise UserError(f"a part of {name} is marked as not trained. Only a whole message can be")
    return texts[0], kind in _REASONING_KEYS


def _pop_calls(message: Message, name: str) -> list[dict[str, Any]]:
    """Removes the calls from the message, in either of OpenAI's spellings, and returns them."""
    given = [
        parse_json_field(message.pop(key, None), f"the calls of {name}") for key in ("tool_calls", "function_call")
    ]
    lists = [[_read_call(call, name) for call in (x if isinstance(x, list) else [x])] for x in given if x]
    if len(lists) == 2 and [call["function"] for call in lists[0]] != [call["function"] for call in lists[1]]:
        raise UserError(f"{name} has 'tool_calls' and a different 'function_call'. Remove one of the two")
    return lists[0] if lists else []


def _read_call(given: Any, name: str) -> dict[str, Any]:
    call = parse_json_field(given, f"a call in {name}")
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"a call in {name} needs the name of its function, but is {given!r:.40}")
    of_call = f"the arguments of {function['name']!r:.40} in {name}"
    arguments = parse_json_field(
        next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None), of_call
    )
    if arguments is not None and not isinstance(arguments, Mapping):
        raise UserError(f"{of_call} must be a JSON object, not {arguments!r:.40}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}


def _is_marked_for_training(fields: Mapping[str, Any], name: str) -> bool:
    flags = {key: fields[key] for key in _TRAINING_FLAGS if fields.get(key) is not None}
    for key, flag in flags.items():
        if flag not in (0, 1):
            raise UserError(f"{key!r} of {name} must be 0, 1, false or true, not {flag!r:.40}")
    return all(flag == _TRAINING_FLAGS[key] for key, flag in flags.items())


def with_tool_instructions(messages: Messages, tools: list[dict[str, Any]]) -> Messages:
    """Lists the tools in the system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    text = f"You can call these tools:\n{listed}\nTo call one, write {TOOL_CALL_FORMAT}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_text(message: Message) -> Message:
    """Writes the calls of a message after its content, one on each line, in `TOOL_CALL_FORMAT`."""
    if "tool_calls" not in message:
        return message
    lines = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        text = json.dumps(call["function"], ensure_ascii=False, default=str)
        text = text.replace("</tool_call>", r"<\/tool_call>")  # The same in JSON, but it does not end the call.
        lines.append(f"<tool_call>{text}</tool_call>")
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(lines)}


def without_tool_role(messages: Messages) -> Messages:
    """Turns each run of tool results into one message of the user, for a template that has no tool role."""
    found: Messages = []
    for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"{_RESULT_TAG}{message['content']}</tool_response>" for message in run)
            found.append({"role": "user", "content": "\n".join(results)})
        else:
            found += run
    return found


def with_reasoning_as_text(message: Message) -> Message:
    """Writes the reasoning of a message before its content, in a thinking block."""
    if "reasoning_content" not in message:
        return message
    reasoning = message["reasoning_content"].strip("\n")
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}


def message_text(message: Message) -> str:
    """All that a message says, with its reasoning and its calls, for a reader that has no chat template."""
    [message] = normalize_messages([message])
    return str(with_reasoning_as_text(with_calls_as_text(message))["content"])


def encode_within(messages: Messages, encode: Callable[[Messages], list[int]], limit: int) -> list[int]:
    """Encodes a conversation in at most `limit` ids, for a judge that has to score it however long it is.

    It drops whole early turns, and then the middles of the longest texts. Cutting tokens would cut the template's text.
    """
    if len(ids := encode(messages)) <= limit:
        return ids

    def fits(shorter: Messages) -> bool:
        return len(encode(shorter)) <= limit

    kept = without_early_turns(normalize_messages(messages), fits)
    shortened = kept if fits(kept) else _without_middles(kept, fits)
    if shortened is None:
        raise TooLongError(f"a conversation does not fit the judge's {limit} tokens, even with its texts cut short")
    return encode(shortened)


def without_early_turns(messages: Messages, fits: _Fits) -> Messages:
    """Drops the fewest early turns that make the messages fit, or all but the last if none do.

    A turn is a request of the user and all that follows it up to the next one. System messages always stay.
    """
    starts = [
        i
        for i, message in enumerate(messages)
        if message["role"] == "user"
        and not message["content"].startswith(_RESULT_TAG)
        and (i == 0 or messages[i - 1]["role"] != "user")
    ]
    if not starts or fits(messages):
        return messages

    def from_turn(start: int) -> Messages:
        return [message for i, message in enumerate(messages) if i >= start or message["role"] in SYSTEM_ROLES]

    first_that_fits = bisect.bisect_left(starts[:-1], True, key=lambda start: fits(from_turn(start)))
    return from_turn(starts[first_that_fits])


def _without_middles(messages: Messages, fits: _Fits) -> Messages | None:
    """The messages with the middles of their longest texts left out, or None if no such cut makes them fit."""
    keys = "content", "reasoning_content"

    def cut(characters: int) -> Messages:
        return [x | {key: without_middle(x[key], characters) for key in keys if key in x} for x in messages]

    longest = max(len(message.get(key, "")) for message in messages for key in keys)
    characters = bisect.bisect_left(range(1, longest + 1), True, key=lambda count: not fits(cut(count)))
    return cut(characters) if characters else None


def without_middle(text: str, characters: int) -> str:
    """Keeps at most so many characters of the text, from its two ends, with an ellipsis between them."""
    if len(text) <= characters:
        return text
    return f"{text[: (characters + 1) // 2]}...{text[len(text) - characters // 2 :]}"
