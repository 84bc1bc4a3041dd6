"""Reads a row's prompts and responses, and what else it has for the chat template. Bad values raise ValueError."""

from collections.abc import Mapping
from typing import Any

from jaxrl_lm.data._keys import how_to_set_aside, tidy_keys
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import MESSAGE_KEYS, PART_KEYS, Text, Tokenizer, Tools, normalize_messages, parse_json_field


def as_text(value: Any, key: str) -> Text:
    """A string as it is, or a list of messages in the normal form."""
    if isinstance(value, str):
        return value
    messages = [value] if isinstance(value, dict) else value
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{key!r} must be a string or a list of messages, not {show(value)}")
    try:
        return normalize_messages([_with_tidy_keys(message) for message in messages], repr(key))
    except UserError as error:
        raise ValueError(str(error)) from error


def as_string(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be a string, not {show(value)}")
    return value


def show(value: Any) -> str:
    return repr(value) if len(repr(value)) <= 40 else f"{repr(value)[:40]}..."


def tokenizer_for(tokenizer: Tokenizer, columns: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer whose chat template is given a row's tools and variables. Raises UserError."""
    return tokenizer.with_template_inputs(_tools(columns), template_kwargs(columns))


def template_kwargs(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A row's variables for the chat template, of which a null counts as absent. Raises UserError."""
    kwargs = parse_json_field(columns.get("chat_template_kwargs"), "'chat_template_kwargs'") or {}
    if not isinstance(kwargs, Mapping):
        raise UserError(f"'chat_template_kwargs' must be an object, not {show(kwargs)}")
    return {name: value for name, value in kwargs.items() if value is not None}


def _tools(columns: Mapping[str, Any]) -> Tools:
    key = "tools" if columns.get("tools") else "functions"
    given = parse_json_field(columns.get(key), repr(key)) or []
    tools = [parse_json_field(tool, f"each of {key!r}") for tool in (given if isinstance(given, list) else [given])]
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError(
                f"each of {key!r} must be the JSON schema of a function, with its name, not {show(tool)}. "
                f"If the column is not for the model, {how_to_set_aside(key)}"
            )
    if key == "functions":  # OpenAI's older key holds the functions bare.
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools or None


def _with_tidy_keys(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    message = tidy_keys(message, MESSAGE_KEYS)
    if isinstance(parts := message.get("content"), list) and message.get("role") != "tool":
        message["content"] = [tidy_keys(part, PART_KEYS) if isinstance(part, dict) else part for part in parts]
    return message
