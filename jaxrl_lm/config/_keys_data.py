"""The config keys that docs/data.md describes."""

import os
from collections.abc import Mapping
from typing import Any

from jaxrl_lm.config._kinds import FLAG, Key, Kind
from jaxrl_lm.data import is_template

_TEMPLATE = Kind("text with {prompt} and {score} in it", is_template, is_text=True)
_FOLDER = Kind("a folder, run or off", lambda x: isinstance(x, str | os.PathLike) and x != "", is_text=True)

KEYS = {
    "data.chat": Key(None, FLAG),
    "data.drop_ties": Key(True, FLAG),
    "data.keep_pair_order": Key(False, FLAG),
    # A run cannot in fact switch: the fingerprint of its rows would differ.
    "data.stream": Key(None, FLAG, may_change=True),
    "data.target_template": Key(None, _TEMPLATE),
    "reference_cache": Key(None, _FOLDER, may_change=True),
}
# `data.chat_template_kwargs.NAME` is the value of the chat template's variable NAME.
_TEMPLATE_KWARGS = "data.chat_template_kwargs."
_VARIABLE = Key(None, Kind("true, false, a number, text or a list", lambda x: isinstance(x, str | int | float | list)))


def template_key(name: str) -> Key | None:
    """The key of this name, if it sets a variable of the chat template."""
    is_variable = name.startswith(_TEMPLATE_KWARGS) and name.removeprefix(_TEMPLATE_KWARGS).isidentifier()
    return _VARIABLE if is_variable else None


def template_variables(data: Mapping[str, Any]) -> dict[str, Any]:
    """What the section `data` of a config sets in the chat template."""
    return {name: value for name, value in (data.get("chat_template_kwargs") or {}).items() if value is not None}
