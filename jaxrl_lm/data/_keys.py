"""The keys that mean something in a row, how they may be spelt, and the user's own names for them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any

from jaxrl_lm.data import _scores
from jaxrl_lm.data._json import parse_json
from jaxrl_lm.data._parts import BLANK
from jaxrl_lm.errors import UserError

Record = dict[str, Any]

STANDARD = ("prompt", "chosen", "rejected", "completion", "responses", "messages", "text")
_OPENAI = ("preferred_output", "non_preferred_output")
# A row of any layout has one of these.
LEADING = {*STANDARD, *_OPENAI, "conversations", "instruction", "question"}
# What a key holds. In CSV, that decides how its cells are read.
LISTS = {"responses", "messages", "conversations", "completions", "scores", "rewards", "turn_rewards", *_OPENAI}
TEXTS = LEADING - LISTS | {"input", "output", "answer", "system"}
NUMBERS = _scores.KEYS - LISTS
TEMPLATE_FIELDS = ("system", "tools", "functions", "chat_template_kwargs")  # These need a prompt that is messages.
KNOWN = TEXTS | LISTS | NUMBERS | {*TEMPLATE_FIELDS, "history", "label", "labels", "kto_tag", "ranks", "terminated"}
RESPONSES = {"chosen", "rejected", "completion", "responses"}

CONTEXTS = ("context", "contexts", "passage", "paragraph", "article", "story", "document", "documents", "body")
CHOICES = ("choices", "options")
# Keys that only some dialects give a meaning. In any other row they are ordinary columns, and keep their spelling.
FOREIGN_LEADING = {"problem", "query", "context", "conversation", "human_ref_a", "output"}
_FOREIGN_TEXTS = {*CONTEXTS, "problem", "query", "response", "solution", "system_prompt"}
_FOREIGN_RESPONSES = {"response1", "response2", "chosen_response", "rejected_response", "human_ref_a", "human_ref_b"}
_FOREIGN_OTHERS = {*CHOICES, "conversation", "answers", "rejected_messages", "overall_preference", "score_a", "score_b"}
FOREIGN = _FOREIGN_TEXTS | _FOREIGN_RESPONSES | _FOREIGN_OTHERS

HOW_TO_MAP = "Name your own columns with --columns.NAME=YOURS in inspect, or --config.data.columns.NAME=YOURS in train"


@functools.lru_cache(maxsize=1024)
def spelling(key: str) -> str:
    return re.sub("[ -]", "_", key.strip(BLANK).lower())


def tidy_keys(record: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Gives known keys their usual spelling, whatever their case and padding. A null counts as absent."""
    tidy: dict[str, Any] = {}
    for key, value in record.items():
        name = spelling(str(key))
        if name not in known:
            tidy[key] = value
        elif value is not None:
            if name in tidy and tidy[name] != value:
                raise ValueError(f"the key {name!r} appears twice with different values")
            tidy[name] = value
    return tidy


def check_mapping(columns: object) -> dict[str, str]:
    """`columns` maps our names to the data's."""
    if not isinstance(columns, Mapping) or not all(
        isinstance(ours, str) and ours.isidentifier() and isinstance(theirs, str) and theirs
        for ours, theirs in columns.items()
    ):
        raise UserError(f"columns must map names to the data's own, as in prompt=query, not {columns!r:.80}.")
    return {_usual(ours): theirs for ours, theirs in columns.items()}


def rename(record: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Gives the mapped columns our names. A column that had such a name gives way.

    A name such as `info.answers.0` picks a value out of a nested column, which stays as it is.
    """
    renamed, taken = {}, set()
    for ours, theirs in columns.items():
        if (key := find_key(record, theirs)) is not None:
            renamed[ours] = record[key]
            taken.add(key)
        elif (value := nested_value(record, theirs)) is not None:
            renamed[ours] = value
    return {key: x for key, x in record.items() if key not in taken and _usual(key) not in columns} | renamed


def find_key(record: Mapping[str, Any], name: str) -> str | None:
    """The record's own spelling of `name`, if it has such a key."""
    found = [name] if name in record else [key for key in record if spelling(str(key)) == spelling(name)]
    if len(found) > 1:
        raise ValueError(f"the column {name!r} could be any of {names(found)}")
    return found[0] if found else None


def nested_value(value: Any, path: str) -> Any:
    """What a dotted path names in objects, lists and JSON text, or None."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            value = parse_json(value)
    if isinstance(value, list):
        value = {str(index): item for index, item in enumerate(value)}
    if not isinstance(value, Mapping):
        return None
    if (key := find_key(value, path)) is not None:
        return value[key]
    first, _, rest = path.partition(".")
    key = find_key(value, first)
    return None if key is None else nested_value(value[key], rest)


def paths(record: Mapping[str, Any]) -> list[str]:
    """The record's keys, and then the dotted names of what its objects hold."""
    inner = [f"{key}.{path}" for key, x in record.items() if isinstance(x, Mapping) for path in paths(x)]
    return [*map(str, record), *inner]


def how_to_set_aside(column: str) -> str:
    return f"set it aside under another name, as with columns.unused_{column}={column}"


def meanings(key: str, columns: Mapping[str, str]) -> set[str]:
    """The names that a column has once it is renamed and tidied."""
    return {ours for ours, theirs in columns.items() if spelling(theirs) == spelling(key)} or {_usual(key)}


def text_columns(header: Collection[str]) -> set[str]:
    """Those of a table's columns that hold prompts and responses, and so are text even where they spell a number."""
    spelt = {spelling(name) for name in header}
    texts = TEXTS | _FOREIGN_RESPONSES
    if "rejected_response" in spelt:
        texts.add("response")
    if not spelt & {"prompt", "messages", "text"}:
        texts |= _FOREIGN_TEXTS
    if "human_ref_a" in spelt:
        texts.add("history")
    return {name for name in header if spelling(name) in texts}


def names(keys: Collection[str]) -> str:
    return ", ".join(repr(key)[:40] for key in itertools.islice(keys, 12)) or "nothing"


def _usual(key: str) -> str:
    return name if (name := spelling(str(key))) in KNOWN else key
