"""Recognises the layout of a record with standard keys, and splits the record into a prompt and responses.

It also reads the rewards of single turns, and finds the fields that belong in a prompt but did not reach it.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxrl_lm.data import _records
from jaxrl_lm.data._records import HOW_TO_MAP, Record, has_numbers, list_keys, parse_string, parse_text, short_repr
from jaxrl_lm.data._table import DataRow
from jaxrl_lm.models import Messages, Text, is_prefill, is_trained, without_training_flags

STEPS = "steps"  # TRL's stepwise layout: a prompt, `completions`, and `labels` that say which of them are right.
STEP_SEPARATOR = "\n"
# A record has the first of these layouts of which it has any key.
_LAYOUTS = {
    "preference pairs": ("chosen", "rejected"),
    "ranked responses": ("responses",),
    "completions": ("completion",),
    "conversations": ("messages",),
    "prompts": ("prompt",),
    "plain text": ("text",),
}
LAYOUT_KEYS = _LAYOUTS | {STEPS: ("completions", "labels")}

_TRANSCRIPT_START = re.compile(r"\s*Human:")
_TRANSCRIPT_REPLY = "\n\nAssistant:"
_TOOL_NAME = re.compile(r"""["']name["']: ?["']([^"']+)""")
_MEDIA_KEY = re.compile(r"((chosen|rejected|input)_)?(image|img|video|audio)s?(_?(url|path|file|base64|\d+)s?)?")


class NoSharedPromptError(ValueError):
    """The two sides of a pair answer different prompts, so it states no preference."""


def parse_layout(record: Record, needs_prompt: bool) -> tuple[str, Text, list[Text]]:
    """The layout, the prompt and the responses of a record."""
    layout = next((name for name, keys in _LAYOUTS.items() if any(key in record for key in keys)), None)
    if layout is None and not needs_prompt:
        return "prompts", "", []
    if layout is None:
        raise ValueError(
            f"no layout has the keys {list_keys(record)}. A row needs prompt, chosen and rejected; prompt and "
            "completion; prompt and responses; messages; text; a prompt alone; or another layout of docs/data.md. "
            f"{HOW_TO_MAP}"
        )
    for key in _LAYOUTS[layout]:
        if key not in record:
            raise ValueError(f"{key!r} is missing or null. The row has {list_keys(record)}")
    if layout == "plain text":
        return layout, "", [parse_string(record["text"], "text")]
    prompt = parse_text(record["prompt"], "prompt") if "prompt" in record else None
    if layout == "ranked responses":
        if not isinstance(record["responses"], list) or not record["responses"]:
            raise ValueError(f"'responses' must be a list of responses, not {short_repr(record['responses'])}")
        texts = [parse_text(x, "responses") for x in record["responses"]]
    else:
        texts = [parse_text(record[key], key) for key in _LAYOUTS[layout]]
    first = texts[0]
    if layout == "prompts" and _has_steps(record):
        return STEPS, _with_system(first, record), [STEP_SEPARATOR.join(record["completions"])]
    if layout == "prompts" or (layout == "conversations" and prompt is None and _is_unanswered(first)):
        return "prompts", _with_system(first, record), []
    is_reply = isinstance(first, str) or first[0]["role"] == "assistant"
    if prompt is None and layout != "conversations" and "messages" in record and is_reply:
        prompt = parse_text(record["messages"], "messages")
        if isinstance(prompt, str) or prompt[-1]["role"] == "assistant":
            raise ValueError("the conversation is the prompt of these responses, so it must end before a reply")
    prompt, responses = _split_off_prompt(prompt, texts)
    return layout, _with_system(prompt, record), responses


def as_chat(prompt: Text, record: Mapping[str, Any]) -> Text:
    """A text prompt as the user's message. Messages stay as they are."""
    return _with_system([{"role": "user", "content": prompt}], record) if isinstance(prompt, str) else prompt


def _is_unanswered(text: Text) -> bool:
    return not isinstance(text, str) and all(message["role"] != "assistant" for message in text)


def _with_system(prompt: Text, record: Mapping[str, Any]) -> Text:
    """Puts the column `system` at the start of a prompt that is given as messages."""
    system = record.get("system")
    if isinstance(prompt, str) or not isinstance(system, str | list) or not system:
        return prompt
    if isinstance(system, list):  # Text parts.
        system = parse_text({"role": "system", "content": system}, "system")[0]["content"]  # type: ignore[index]
    if prompt[0]["role"] != "system":
        return [{"role": "system", "content": system}, *prompt]
    if prompt[0]["content"].strip() != system.strip():
        raise ValueError("'system' differs from the conversation's own system message. Remove one of the two")
    return prompt


def _split_off_prompt(prompt: Text | None, responses: list[Text]) -> tuple[Text, list[Text]]:
    """Takes the prompt out of responses that are whole conversations, and checks it against the given `prompt`."""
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
    if isinstance(prompt, list) and all(x[: len(prompt)] == prompt and x != prompt for x in conversations):
        rests = [x[len(prompt) :] for x in conversations]
        if all(x[0]["role"] == "assistant" for x in rests):
            return _split_off_prompt(prompt, [*rests])
    shared = conversations[0][: _prompt_length(conversations)]
    if not shared:
        kind = NoSharedPromptError if prompt is None and len(conversations) > 1 else ValueError
        raise kind("the conversation must have a prompt before an assistant's message, the same for all responses")
    contents = {message["content"].strip() for message in shared}
    if given is not None and not all(message["content"].strip() in contents for message in given):
        raise ValueError(
            "the responses are whole conversations, but 'prompt' is not part of them. Remove one of the two"
        )
    return shared, [x[len(shared) :] for x in conversations]


def _prompt_length(conversations: list[Messages]) -> int:
    """The number of messages before one conversation's first reply, or before several's last with a shared context."""
    replies = []
    for i, messages in enumerate(zip(*conversations, strict=False)):
        # A prompt that ended with the assistant's message would be continued, so two in a row stay together.
        if i and all(x["role"] == "assistant" for x in messages) and conversations[0][i - 1]["role"] != "assistant":
            replies.append(i)
        if any(without_training_flags(a) != without_training_flags(b) for a, b in itertools.pairwise(messages)):
            break
    if not replies:
        return 0
    return replies[0] if len(conversations) == 1 else replies[-1]


def split_transcripts(record: Record) -> bool:
    """Splits a pair of HH transcripts after the last `Assistant:` that both share. False if the record has none."""
    texts = _whole_texts(record)
    if not texts or not all(map(_TRANSCRIPT_START.match, texts)):
        return False
    start = os.path.commonprefix(texts).rfind(_TRANSCRIPT_REPLY)  # noqa: RUF071 (by character is what is meant)
    if start < 0:
        raise NoSharedPromptError(f"the two transcripts must be the same up to a {_TRANSCRIPT_REPLY!r}")
    _split_pair_at(record, start + len(_TRANSCRIPT_REPLY))
    return True


def split_texts(record: Record) -> bool:
    """Splits a pair of whole texts after the words that both begin with. False if the record has no such pair."""
    texts = _whole_texts(record)
    if not texts:
        return False
    if keys := [key for key in ("input", "query", "problem", "context") if record.get(key)]:
        raise ValueError(f"'prompt' is missing or null, and {keys[0]!r} may hold it. {HOW_TO_MAP}")
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    end = len(shared)
    if not all(text[end : end + 1].isspace() or len(text) == end for text in texts):
        # Go back to the start of the word. Scripts from Thai (U+0E00) on may have no spaces, and are cut anywhere.
        while end and "!" <= shared[end - 1] < "\u0e00" and not shared[end - 1].isspace():
            end -= 1
    if not shared[:end].strip() and texts[0] != texts[1]:
        raise NoSharedPromptError(f"'prompt' is missing or null, and the two texts do not begin alike. {HOW_TO_MAP}")
    _split_pair_at(record, len(shared[:end].rstrip(" ")))
    return True


def _whole_texts(record: Record) -> list[str]:
    texts = [] if "prompt" in record or "messages" in record else [record.get("chosen"), record.get("rejected")]
    return texts if all(isinstance(x, str) for x in texts) else []  # type: ignore[return-value]


def _split_pair_at(record: Record, end: int) -> None:
    record |= {"prompt": record["chosen"][:end], "chosen": record["chosen"][end:], "rejected": record["rejected"][end:]}


def _has_steps(record: Record) -> bool:
    """Whether a record with no other responses has labelled steps. Raises ValueError if the labels do not fit."""
    steps, labels = record.get("completions"), record.get("labels")
    if labels is None or not isinstance(steps, list) or not all(isinstance(x, str) for x in steps):
        return False
    if not _has_flags(labels, len(steps)):
        wanted = f"true or false for each of the {len(steps)} step(s)"
        raise ValueError(f"'labels' must have {wanted}, not {short_repr(labels)}")
    return True


def _has_flags(value: Any, count: int) -> bool:
    return has_numbers(value, count) and all(x in (0, 1) for x in value)


def read_turn_rewards(
    layout: str, prompt: Text, responses: Sequence[Text], columns: Record
) -> list[tuple[list[float], bool]]:
    """For each response, the rewards of its turns and whether it terminated. Empty if the row gives none."""
    if layout == STEPS:
        return [([float(x) for x in columns["labels"]], True)]
    given, terminated, count = columns.get("turn_rewards"), columns.get("terminated", True), len(responses)
    if not responses or given is None:
        return []
    lists = given if isinstance(given, list) and given and isinstance(given[0], list) else [given]
    if len(lists) != count:
        raise ValueError(f"'turn_rewards' must have a list for each of the {count} response(s): {short_repr(given)}")
    flags = terminated if isinstance(terminated, list) else [terminated] * count
    if not _has_flags(flags, count):
        wanted = "true or false, or a list with one for each response"
        raise ValueError(f"'terminated' must be {wanted}, not {short_repr(terminated)}")
    in_prompt = 0 if isinstance(prompt, str) else sum(x["role"] == "assistant" for x in prompt) - is_prefill(prompt)
    found = []
    for response, rewards, flag in zip(responses, lists, flags, strict=True):
        turns = 1 if isinstance(response, str) else sum(map(is_trained, response))
        if not has_numbers(rewards, turns) and not has_numbers(rewards, in_prompt + turns):
            wanted = f"a finite number for each of the {turns} trained assistant turn(s)"
            raise ValueError(f"'turn_rewards' must have {wanted}, not {short_repr(rewards)}")
        found.append(([float(x) for x in rewards[len(rewards) - turns :]], bool(flag)))
    return found


def missing_from_prompt(row: DataRow, record: Record) -> Iterator[str]:
    """Yields the keys of the row's converted `record` that belong in its prompt, but whose text is not in the row."""
    for key in (*_records.CONTEXT_KEYS, *_records.CHOICE_KEYS, "instruction", "input", "history", "system_prompt"):
        if key not in record or record[key] == record.get("system"):
            continue
        later = [x for reply in row.responses if not isinstance(reply, str) for x in reply if x["role"] != "assistant"]
        is_response = any(_texts_in(response) == _texts_in(record[key]) for response in row.responses)
        if not is_response and not contains([row.prompt, *later], record[key]):
            yield key
    if not isinstance(row.prompt, str):
        return
    if isinstance(record.get("system"), str | list) and not contains(row.prompt, record["system"]):
        yield "system"
    for key in ("tools", "functions"):
        if key in record and not contains(row.prompt, _TOOL_NAME.findall(str(record[key]))):
            yield key
    if record.get("chat_template_kwargs"):
        yield "chat_template_kwargs"


def contains(whole: Any, part: Any) -> bool:
    """Whether each text in `part` occurs in `whole`, however the two are spaced."""
    pieces = _texts_in(part)
    text = " ".join(_texts_in(whole)) if any(pieces) else ""
    return all(piece in text for piece in pieces)


def _texts_in(value: Any) -> list[str]:
    """The texts in a string, a number, a list, a message or another object, with single spaces."""
    if isinstance(value, dict):
        value = value.get("content") or value.get("text") or list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    return [] if value is None else [" ".join(str(value).split())]


def refuse_media(record: Record) -> None:
    """Raises ValueError if the record has images, video or audio, without which its text would be another task."""
    for key, value in record.items():
        items = value if isinstance(value, list) else [value]
        if _MEDIA_KEY.fullmatch(_records.normalize_key(str(key))):
            has_media = any(not isinstance(x, int | float) and (hasattr(x, "shape") or bool(x)) for x in items)
        else:  # This is how Hugging Face stores media, under any name.
            has_media = bool(items) and isinstance(items[0], dict) and isinstance(items[0].get("bytes"), bytes)
        if has_media:
            raise ValueError(
                f"{key!r} holds images, video or audio, but models are given only text. If the text stands on its "
                f"own, remove the column or {_records.how_to_set_aside(key)}"
            )
