"""An environment in which the model may call Python functions before it answers."""

import inspect
import json
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.data import show
from jaxrl_lm.envs._calls import Call, find_calls, typed, without_reasoning
from jaxrl_lm.envs._instances import resolve
from jaxrl_lm.envs._interface import CutOff
from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.models import TOOL_CALL_FORMAT, Messages, Text, import_transformers

_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class Tools:
    """Puts a question, runs the model's calls, and ends at its first message without one.

    A call that is malformed, or whose tool raises, is answered with an error message for the model to read. What
    the model writes while it reasons is neither run nor graded.

    Args:
      tools: functions, sync or async, with type hints and a docstring that describes each argument under `Args:`.
      max_calls: how many calls of one message are run.
      max_characters: where a tool's result is cut off.
    """

    def __init__(self, tools: Sequence[Callable[..., Any]], *, max_calls: int = 8, max_characters: int = 2000) -> None:
        if not isinstance(tools, list | tuple):
            raise UserError(f"tools must be a list of functions, not {show(tools)}.")
        for name, limit in {"max_calls": max_calls, "max_characters": max_characters}.items():
            if not isinstance(limit, numbers.Real) or limit < 0:
                raise UserError(f"{name} must be a number that is not negative, not {show(limit)}.")
        self._schemas = [_schema(tool) for tool in tools]
        self._tools = {x["function"]["name"]: (tool, x) for tool, x in zip(tools, self._schemas, strict=True)}
        if len(self._tools) < len(tools):
            raise UserError("Two tools have the same name. Rename one.")
        self._max_calls, self._max_characters = max_calls, max_characters

    def question(self, seed: int, options: dict[str, Any]) -> Text:
        """The first observation: by default the row's prompt."""
        if not options.get("prompt"):
            raise UserError("there is no prompt. Set data.path to rows that have one, or override question()")
        return options["prompt"]

    def grade(self, answer: str) -> float:
        """The reward of the final message, less its reasoning. By default 0, which leaves the judging to `reward.fn`.

        A model that runs out of tokens or of turns has given the empty answer.
        """
        return 0.0

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Text, dict[str, Any]]:
        self._calls = self._failures = 0
        return resolve(self.question(seed, options)), {"tools": self._schemas, "runs_calls": True}

    def step(self, action: str) -> tuple[Messages, float, bool, bool, dict[str, Any]]:
        text = without_reasoning(action)
        calls = find_calls(text, self._tools)
        results = [self._answer(call) for call in calls[: self._max_calls]]
        if len(calls) > self._max_calls:
            results.append(f"Error: only the first {self._max_calls} calls of a message are run.")
        messages = []
        for number, (call, result) in enumerate(zip(calls, results, strict=False), self._calls + 1):
            # Mistral's templates take only ids of nine letters and digits.
            call_id = call.id if call.id and re.fullmatch(r"[\w-]{1,64}", call.id, re.ASCII) else f"call{number:05d}"
            name = {"name": call.name} if call.name in self._tools else {}
            messages.append({"role": "tool", "content": result, "tool_call_id": call_id} | name)
        self._calls += len(calls)
        info = {"called": self._calls > 0, "calls": self._calls, "failed_calls": self._failures}
        if calls:
            return messages, 0.0, False, False, info
        answer = text if text == action else text.lstrip()
        return [], resolve(self.grade("" if isinstance(action, CutOff) else answer)), True, False, info

    def out_of_turns(self) -> float:
        """Calling tools to the end escapes no penalty for a wrong answer."""
        return resolve(self.grade(""))

    def _answer(self, call: Call) -> str:
        try:
            tool, arguments = self._bind(call)
            result = resolve(tool(**arguments))
            text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
        except Exception as error:
            self._failures += 1
            text = f"Error: {error if isinstance(error, _Malformed) else summarize(error)}"
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        text = text.encode(errors="replace").decode()
        return text if len(text) <= self._max_characters else f"{text[: self._max_characters]}..."

    def _bind(self, call: Call) -> tuple[Callable[..., Any], dict[str, Any]]:
        name, arguments = call.name, call.arguments
        if name is None:
            raise _Malformed(f"write a call as {TOOL_CALL_FORMAT}")
        if name not in self._tools:
            raise _Malformed(f"there is no tool {show(name)}. The tools are: {', '.join(self._tools) or 'none'}.")
        tool, schema = self._tools[name]
        declared = schema["function"]["parameters"]
        known = declared["properties"]
        if not isinstance(arguments, dict) or not {*declared.get("required", ())} <= {*arguments} <= {*known}:
            raise _Malformed(f"the arguments of {name} are: {', '.join(known) or 'none'}.")
        if not call.is_typed:
            arguments = {key: _as_declared(text, known[key]) for key, text in arguments.items()}
        for key, value in arguments.items():
            if not _fits(value, known[key]):
                wanted = {x: known[key][x] for x in known[key] if x != "description"}
                raise _Malformed(f"{key} must fit {json.dumps(wanted)}.")
        return tool, arguments


class _Malformed(Exception):
    """A call that reaches no tool."""


def _schema(tool: Any) -> dict[str, Any]:
    if not inspect.isroutine(tool):
        raise UserError(f"A tool must be a function or a method, not {show(tool)}.")
    try:
        return import_transformers().utils.get_json_schema(tool)
    except Exception as error:
        raise UserError(f"The tool {tool.__name__} needs type hints and a docstring ({summarize(error)}).") from error


def _as_declared(text: str, schema: dict[str, Any]) -> Any:
    """An argument that a format gives as text. It stays text if it may be, unless it spells an allowed null."""
    if text in ("null", "None") and schema.get("nullable"):
        return None
    return text if _fits(text, schema) else typed(text)


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    """Checks the type and the choices that `get_json_schema` gives an argument, and the items of a list."""
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, x) for x in schema["anyOf"])
    kinds = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    if kinds and not any(
        isinstance(value, _TYPES.get(x, ())) and isinstance(value, bool) == (x == "boolean") for x in kinds
    ):
        return False
    if isinstance(value, list) and not all(_fits(x, schema.get("items", {})) for x in value):
        return False
    return value in schema.get("enum", [value])


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
