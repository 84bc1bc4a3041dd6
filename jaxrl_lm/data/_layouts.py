"""Recognises a row's layout by its keys, and turns it into a prompt with responses, best first.

The functions here raise ValueError with the cause; the caller adds the file and line.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from jaxrl_lm.data._implicit import NoSharedPromptError
from jaxrl_lm.data._keys import HOW_TO_MAP, names
from jaxrl_lm.data._messages import as_string, as_text, show
from jaxrl_lm.data._turns import SEPARATOR, STEPS, is_stepwise
from jaxrl_lm.models import Messages, Text, without_training_flags

# Each layout with the keys that hold its responses. The first that a row has a key of is the row's layout.
LAYOUTS = {
    "preference pairs": ("chosen", "rejected"),
    "ranked responses": ("responses",),
    "completions": ("completion",),
    "conversations": ("messages",),
    "prompts": ("prompt",),
    "plain text": ("text",),
}
KEYS = LAYOUTS | {STEPS: ("completions", "labels")}


def parse(record: Mapping[str, Any], needs_prompt: bool = True) -> tuple[str, Text, list[Text]]:
    """The layout, the prompt and the responses of a record with standard keys."""
    layout = next((name for name, keys in LAYOUTS.items() if any(key in record for key in keys)), None)
    if layout is None and not needs_prompt:
        return "prompts", "", []
    if layout is None:
        raise ValueError(
            f"no layout has the keys {names(record)}. A row needs prompt, chosen and rejected; prompt and completion; "
            f"prompt and responses; messages; text; a prompt alone; or another layout of docs/data.md. {HOW_TO_MAP}"
        )
    for key in LAYOUTS[layout]:
        if key not in record:
            raise ValueError(f"{key!r} is missing or null. The row has {names(record)}")
    if layout == "plain text":
        return layout, "", [as_string(record["text"], "text")]
    prompt = as_text(record["prompt"], "prompt") if "prompt" in record else None
    if layout == "ranked responses":
        if not isinstance(record["responses"], list) or not record["responses"]:
            raise ValueError(f"'responses' must be a list of responses, not {show(record['responses'])}")
        responses = [as_text(x, "responses") for x in record["responses"]]
    else:
        responses = [as_text(record[key], key) for key in LAYOUTS[layout]]
    first = responses[0]
    if layout == "prompts" and is_stepwise(record):
        return STEPS, _with_system(first, record), [SEPARATOR.join(record["completions"])]
    if layout == "prompts" or (layout == "conversations" and prompt is None and _is_unanswered(first)):
        return "prompts", _with_system(first, record), []
    is_reply = isinstance(first, str) or first[0]["role"] == "assistant"
    if prompt is None and layout != "conversations" and "messages" in record and is_reply:
        prompt = as_text(record["messages"], "messages")
        if isinstance(prompt, str) or prompt[-1]["role"] == "assistant":
            raise ValueError("the conversation is the prompt of these responses, so it must end before a reply")
    prompt, responses = _separate(prompt, responses)
    return layout, _with_system(prompt, record), responses


def as_chat(prompt: Text, record: Mapping[str, Any]) -> Text:
    """A text prompt as the user's message."""
    return _with_system([{"role": "user", "content": prompt}], record) if isinstance(prompt, str) else prompt


def _is_unanswered(text: Text) -> bool:
    return not isinstance(text, str) and all(message["role"] != "assistant" for message in text)


def _with_system(prompt: Text, record: Mapping[str, Any]) -> Text:
    """The column `system` opens a prompt that is given as messages."""
    system = record.get("system")
    if isinstance(prompt, str) or not isinstance(system, str | list) or not system:
        return prompt
    if isinstance(system, list):  # Text parts.
        system = as_text({"role": "system", "content": system}, "system")[0]["content"]  # type: ignore[index]
    if prompt[0]["role"] != "system":
        return [{"role": "system", "content": system}, *prompt]
    if prompt[0]["content"].strip() != system.strip():
        raise ValueError("'system' differs from the conversation's own system message. Remove one of the two")
    return prompt


def _separate(prompt: Text | None, responses: list[Text]) -> tuple[Text, list[Text]]:
    """Takes the prompt out of responses that are whole conversations."""
    conversations = [x for x in responses if not isinstance(x, str)]
    if not conversations:
        if prompt is None:
            raise ValueError("'prompt' is missing or null. Responses given as text need one")
        return prompt, responses
    if len(conversations) < len(responses):
        raise ValueError("one response is text and another is a list of messages. Give them in the same form")
    if any(map(_is_unanswered, conversations)):
        raise ValueError("a response has no message with the role 'assistant'")

    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if given is not None and all(x[0]["role"] == "assistant" for x in conversations):
        return given, responses
    if isinstance(prompt, list) and all(x[: len(prompt)] == prompt != x for x in conversations):
        rests = [x[len(prompt) :] for x in conversations]
        if all(x[0]["role"] == "assistant" for x in rests):
            return _separate(prompt, [*rests])
    shared = conversations[0][: _prompt_length(conversations)]
    if not shared:
        raise (NoSharedPromptError if prompt is None and len(conversations) > 1 else ValueError)(
            "the conversation must have a prompt before an assistant's message, the same for all responses"
        )
    contents = {message["content"].strip() for message in shared}
    if given is not None and not all(message["content"].strip() in contents for message in given):
        raise ValueError(
            "the responses are whole conversations, but 'prompt' is not part of them. Remove one of the two"
        )
    return shared, [x[len(shared) :] for x in conversations]


def _prompt_length(conversations: list[Messages]) -> int:
    """One conversation is cut before its first reply. Several are cut before the last reply with a shared context."""
    replies = []
    for i, messages in enumerate(zip(*conversations, strict=False)):
        # A prompt that ended with the assistant's message would be continued, so two in a row stay together.
        if i and all(x["role"] == "assistant" for x in messages) and conversations[0][i - 1]["role"] != "assistant":
            replies.append(i)
        if any(without_training_flags(a) != without_training_flags(b) for a, b in itertools.pairwise(messages)):
            break
    return (replies or [0])[0 if len(conversations) == 1 else -1]
