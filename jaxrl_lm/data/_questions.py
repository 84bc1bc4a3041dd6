"""Makes a prompt of a question or an instruction and of the fields that go with it.

`join_context`, `alpaca` and `question` are dialects, as `_dialects` describes them.
"""

from typing import Any

from jaxrl_lm.data._keys import CHOICES, CONTEXTS, HOW_TO_MAP, RESPONSES, Record, how_to_set_aside
from jaxrl_lm.data._messages import as_string, as_text, show
from jaxrl_lm.data._prompt_fields import contains
from jaxrl_lm.data._scores import is_finite
from jaxrl_lm.models import Messages

_REPLIES = ("response", "output", "solution", "answer")


def join_context(record: Record) -> bool:
    """Writes passages before a question or after an instruction, unless they are already in it."""
    key = _prompt_key(record)
    if key is None:
        return False
    for name in CHOICES:
        # How the choices are numbered decides what the answer means, so they cannot be written in here.
        if name in record and not contains(record[key], record[name]):
            raise ValueError(f"{key!r} lacks its {name!r}. Write them into it, or {how_to_set_aside(name)}")
    if key == "instruction":
        order = [key, "problem", "query", *CONTEXTS]
    else:
        order = list(dict.fromkeys([*CONTEXTS, key, "input"]))
    added = [name for name in order if name != key and name in record and _is_new(record[name], record[key])]
    added = [name for name in added if not (name in CONTEXTS and _is_reply(record[name], record))]
    if added:
        passages = [_passage(record.pop(name), name) for name in order if name == key or name in added]
        record[key] = "\n".join(dict.fromkeys(filter(None, passages)))
    return bool(added)


def alpaca(record: Record) -> bool:
    if _prompt_key(record) != "instruction":
        return False
    request = "\n".join(filter(None, (as_string(record.pop(key, ""), key) for key in ("instruction", "input"))))
    record["prompt"] = [*_history(record), {"role": "user", "content": request}]
    if "output" in record and not record.keys() & RESPONSES:
        if isinstance(output := record.pop("output"), list) and output:
            record["responses"] = [as_string(text, "output") for text in output]
        else:
            record["completion"] = as_string(output, "output")
    return True


def question(record: Record) -> bool:
    """`answer` stays, as a reward function needs it."""
    key = _prompt_key(record)
    if key is None:
        return False
    prompt, earlier = as_text(record.pop(key), key), _history(record)
    if isinstance(prompt, str) and (earlier or "system" in record):
        prompt = [{"role": "user", "content": prompt}]
    record["prompt"] = prompt if isinstance(prompt, str) else [*earlier, *prompt]
    if isinstance(record.get("answer"), float) and not is_finite(record["answer"]):
        raise ValueError(f"'answer' is {record['answer']}")
    if key == "question" and isinstance(record.get("answer"), str | int | float) and not _has_responses(record):
        record["completion"] = str(record["answer"])
    return True


def reply(record: Record) -> Any:
    """The completion of a question or instruction that has none yet, or None. An empty one is the last resort."""
    if _has_responses(record):
        return None
    found = [record[key] for key in _REPLIES if key in record]
    found = [str(x) if is_finite(x) else x for x in found]
    found = [x for x in found if isinstance(x, str) or _is_messages(x)]
    return next(filter(None, found), found[0] if found else None)


def _prompt_key(record: Record) -> str | None:
    """The key that holds the row's request. None if such keys are only columns beside whole texts or conversations."""
    if record.keys() & {"prompt", "messages"}:
        return None
    found: list[str] = [key for key in ("instruction", "question") if key in record]
    if not found and "text" not in record:
        found = [key for key in ("problem", "query") if key in record]
        if not found and "input" in record and "output" in record:
            found = ["input"]
        if not found and "context" in record and record.keys() & {*RESPONSES, "response"}:
            found = ["context"]
    if not found or _is_conversation(record.get("chosen")):
        return None
    if len(found) > 1:
        raise ValueError(f"either {found[0]!r} or {found[1]!r} could be the prompt. {HOW_TO_MAP}")
    own_response = "output" if found[0] == "instruction" else "answer"
    return found[0] if "text" not in record or record.keys() & {*RESPONSES, own_response} else None


def _has_responses(record: Record) -> bool:
    return bool(record.keys() & RESPONSES) or {"completions", "labels"} <= record.keys()


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "role" in x for x in value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and as_text(value, "chosen")[0]["role"] != "assistant"  # type: ignore[index]


def _is_new(passage: Any, request: Any) -> bool:
    """Whether a request lacks a passage. A short one, such as a number, may be in it by chance."""
    is_short = 0 < len(str(passage or "").strip()) < 20
    return is_short or not contains(request, passage)


def _is_reply(passage: Any, record: Record) -> bool:
    """A `story` or an `article` may be a copy of what was asked for."""
    return any(record.get(key) == passage for key in ("output", "response", "completion", "chosen"))


def _passage(value: Any, key: str) -> str:
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) or is_finite(text) for text in texts):
        raise ValueError(
            f"{key!r} belongs in the prompt, so it must be text or a list of texts, not {show(value)}. "
            f"Name the part to read, as in columns.{key}={key}.KEY, or {how_to_set_aside(key)}"
        )
    return "\n".join(map(str, texts))


def _history(record: Record) -> Messages:
    """Takes the earlier turns out of the record. They are pairs of texts, or messages."""
    history = record.pop("history", None) or []
    if _is_messages(history):
        return as_text(history, "history")  # type: ignore[return-value]
    if not isinstance(history, list) or not all(isinstance(x, list) and len(x) == 2 for x in history):
        raise ValueError(f"'history' must be a list of [instruction, response] pairs, not {show(history)}")
    return [
        {"role": role, "content": as_string(text, "history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
