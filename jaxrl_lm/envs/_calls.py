"""Reads calls of tools from a model's text, in the formats that chat templates write."""

import ast
import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxrl_lm.answers import after_reasoning

_DEEPSEEK, _DEEPSEEK_SEPARATOR, _DEEPSEEK_END = (
    f"<\uff5ctool\u2581{name}\uff5c>" for name in ("call\u2581begin", "sep", "call\u2581end")
)
# What opens calls, with what closes them. Without that, they last until the next opening or the end.
_BLOCKS = {
    "<tool_call>": "</tool_call>",
    "<function=": "</function>",
    "<function_calls>": "</function_calls>",
    "<|tool_call_start|>": "<|tool_call_end|>",
    _DEEPSEEK: _DEEPSEEK_END,
    "[TOOL_CALLS]": None,
    "<|python_tag|>": None,
}
# What the formats are made of. Some tokenizers have these as control tokens, which decoding would drop.
MARKS = {*_BLOCKS, *filter(None, _BLOCKS.values()), _DEEPSEEK_SEPARATOR, "[CALL_ID]", "[ARGS]"}
MARKS |= {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<think>", "</think>", "[THINK]", "[/THINK]"}
_OPENING = re.compile("|".join(map(re.escape, _BLOCKS)))
_BARE_JSON = re.compile(r'(?:\[\s*)?\{\s*"(?:name|type|function|arguments|parameters)"\s*:')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:')
_PYTHON = re.compile(r"\[?\s*([\w.]+)\(")
_NAME = re.compile(r"[\w.-]+")
_SEPARATOR = re.compile(r"[\s;,]*")
_FENCE = re.compile(r"```(?:json)?")
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str | None = None  # None if the call cannot be read.
    arguments: Any = None
    id: str | None = None
    is_typed: bool = True  # False if the format gives every argument as text, whatever its type.


def find_calls(text: str, tools: Collection[str] = ()) -> list[Call]:
    """The calls in a message that has no reasoning. One that cannot be read is there too, without a name.

    A message that is nothing but JSON calls, or a Python list of calls of `tools`, needs no tags.
    """
    text = text.strip()
    blocks = [("", text)] if _needs_no_tags(text, tools) else _blocks(text)
    calls = []
    for opening, body in blocks:
        try:
            calls += _read(opening, body.strip()) or [Call()]
        except _UNREADABLE:
            calls.append(Call())
    return calls


def _needs_no_tags(text: str, tools: Collection[str]) -> bool:
    """An answer such as `{"name": "Ada"}` or `[sum(x)]` is no call, unless it names a tool or gives arguments."""
    if python := _PYTHON.match(text):
        return text.startswith("[") and python[1] in tools
    if not _BARE_JSON.match(text):
        return False
    return bool(_ARGUMENTS.search(text)) or any(json.dumps(name) in text for name in tools)


def without_reasoning(text: str) -> str:
    """What follows the model's reasoning. A tag in the arguments of a call neither opens nor closes any."""
    starts = [0, *(match.start() for match in _OPENING.finditer(text)), len(text)]
    masked = "".join(_mask_call(text[start:end]) for start, end in itertools.pairwise(starts))
    return text[len(text) - len(after_reasoning(masked)) :]


def _mask_call(text: str) -> str:
    """Blanks out the call with which a text begins, if that is complete and can be read."""
    match, end = _OPENING.match(text), len(text)
    if match and (closing := _BLOCKS[match[0]]):
        end = max(text.find(closing), 0)
    calls = find_calls(text[:end])
    return " " * end + text[end:] if calls and all(call.name for call in calls) else text


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    position = 0
    while match := _OPENING.search(text, position):
        opening, closing = match[0], _BLOCKS[match[0]]
        end = text.find(closing or opening, match.end())
        position = len(text) if end < 0 else end
        yield opening, text[match.end() : position]


def _read(opening: str, body: str) -> list[Call]:
    if opening == "<function=":
        return [_function(body)]
    if body.startswith("<function="):
        return [_function(x.partition("</function>")[0]) for x in body.split("<function=")[1:]]
    if opening == _DEEPSEEK:
        return [_deepseek(body)]
    if _PYTHON.match(body):
        return _python(body)
    if not _NAME.match(body):
        return [_from_json(x) for x in _json_values(body)]
    if opening == "[TOOL_CALLS]":
        return [_mistral(body)]
    return [_glm(body)]


def _json_values(text: str) -> list[Any]:
    """Values one after another, as Llama writes several calls. A list counts as its items."""
    values, position = [], 0
    while position < len(text):
        value, end = json.JSONDecoder().raw_decode(text, position)
        values += value if isinstance(value, list) else [value]
        position = _SEPARATOR.match(text, end).end()  # type: ignore[union-attr]
    return values


def _from_json(value: Any) -> Call:
    if not isinstance(value, dict):
        return Call()
    call = value["function"] if isinstance(value.get("function"), dict) else value
    if not isinstance(call.get("name"), str):
        return Call()
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return Call(call["name"], arguments, value["id"] if isinstance(value.get("id"), str) else None)


def _function(body: str) -> Call:
    """`NAME>`, and then Qwen's `<parameter=KEY>VALUE</parameter>` for each argument, or Llama's JSON object."""
    name, _, rest = body.partition(">")
    before, *parameters = rest.split("<parameter=")
    if before.strip():
        return Call(name.strip(), json.loads(rest))
    arguments = {}
    for parameter in parameters:
        key, _, rest = parameter.partition(">")
        value, closing, _ = rest.rpartition("</parameter>")
        if not closing:
            return Call()
        arguments[key.strip()] = value.removeprefix("\n").removesuffix("\n")
    return Call(name.strip(), arguments, is_typed=False)


def _glm(body: str) -> Call:
    """`NAME`, and then `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each argument."""
    name, *pairs = body.split("<arg_key>")
    if not _NAME.fullmatch(name.strip()):
        return Call()
    arguments = {}
    for pair in pairs:
        key, _, rest = pair.partition("</arg_key>")
        value, closing, _ = rest.partition("<arg_value>")[2].rpartition("</arg_value>")
        if not closing:
            return Call()
        arguments[key.strip()] = value
    return Call(name.strip(), arguments, is_typed=False)


def _mistral(body: str) -> Call:
    """`NAME[ARGS]{...}`, perhaps with `[CALL_ID]ID` after the name."""
    head, _, arguments = body.partition("[ARGS]")
    name, _, call_id = head.partition("[CALL_ID]")
    return Call(name.strip(), json.loads(arguments), call_id.strip() or None)


def _deepseek(body: str) -> Call:
    """`NAME`, the separator and JSON; or `function`, the separator, `NAME` and JSON in a code fence."""
    name, _, arguments = body.partition(_DEEPSEEK_SEPARATOR)
    if fence := _FENCE.search(arguments.partition("{")[0]):
        name, arguments = arguments[: fence.start()], arguments[fence.end() :].removesuffix("```")
    return Call(name.strip(), json.loads(arguments))


def _python(body: str) -> list[Call]:
    """Calls such as `f(x=1)`, in a list or one on each line. They are parsed and never run."""
    calls = []
    for statement in ast.parse(body).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for node in value.elts if isinstance(value, ast.List) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(x.arg for x in node.keywords):
                return [Call()]
            calls.append(Call(ast.unparse(node.func), {x.arg: _literal(x.value) for x in node.keywords}))
    return calls


def _literal(node: ast.expr) -> Any:
    """Templates mix JSON's `true`, `false` and `null` into Python."""
    try:
        return json.loads(json.dumps(ast.literal_eval(node)))
    except ValueError:
        constants = {"true": True, "false": False, "null": None}
        if isinstance(node, ast.Name) and node.id in constants:
            return constants[node.id]
        raise


def typed(text: str) -> Any:
    """The value that an argument spells in JSON or in Python, or else the text."""
    for parse in (json.loads, lambda x: _literal(ast.parse(x.strip(), mode="eval").body)):
        try:
            return parse(text)
        except _UNREADABLE:
            continue
    return text
