"""Runs a chat template, and checks that every part of every message is in what it writes."""

import dataclasses
import datetime
import functools
import inspect
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jinja2

from jaxrl_lm.errors import UserError, summarize
from jaxrl_lm.models._messages import Message, Messages, Tools, strings

MARK = uuid.uuid4().hex  # Stands for a text while a template is rendered. No other text can hold it.
_TOOL_MARK = f"{MARK}_tool"
_MARKED_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_MARK,
        "description": _TOOL_MARK,
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": []},
    },
}
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_OUTLINES_KEPT = 1024


@dataclasses.dataclass
class Template:
    """A model's chat template with all that it is given beside the messages, which must be in the normal form."""

    hf: Any  # The transformers tokenizer.
    escape: Callable[[Any], Any]
    date: datetime.date
    tools: Tools = None
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outlines: dict[str, str | None] = dataclasses.field(default_factory=dict)  # A cache, which copies share.

    def __post_init__(self) -> None:
        if not self.kwargs:
            return
        # These would be taken for options of transformers, and `chat_template` would even be run.
        reserved = {*inspect.signature(self.hf.apply_chat_template).parameters, "messages"} - {"documents"}
        if found := sorted(reserved.intersection(self.kwargs)):
            raise UserError(f"chat_template_kwargs may only set variables of the template, and not {found[0]!r}")

    @property
    def source(self) -> str:
        if not self.hf.chat_template:
            raise UserError("the text is given as messages, but the model has no chat template. Use plain text")
        try:
            return str(self.hf.get_chat_template(tools=self.tools))
        except ValueError as error:
            raise UserError(f"the model has no default chat template ({summarize(error)})") from error

    def apply(self, messages: Messages, add_generation_prompt: bool) -> str:
        """What transformers renders, unchecked."""
        source = self.source
        try:
            text: str = self.hf.apply_chat_template(
                self.escape(messages),
                tools=self.escape(self.tools),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_DATE_CALL.sub(lambda call: repr(self.date.strftime(call[2])), source),
                **self.escape(dict(self.kwargs)),
            )
        except Exception as error:  # A template may raise anything.
            raise UserError(f"the chat template refuses these messages ({summarize(error)})") from error
        return text

    def shows(self, messages: Messages) -> bool:
        """Whether the template takes a conversation of this shape, and has a place for every part of it."""
        is_prompt = messages[-1]["role"] != "assistant"
        outline = self._outline(messages, is_prompt)
        return outline is not None and all(part.mark in outline for part in _parts(messages, 0, is_prompt))

    def shows_tools(self, messages: Messages) -> bool:
        return _TOOL_MARK in (self._outline(messages, True) or "")

    def lost(self, messages: Messages, add_generation_prompt: bool, text: str, first: int = 0) -> str | None:
        """Names the first part of `messages[first:]` that is not in `text`, their rendering, or else a tool that isn't.

        A short text may occur by chance, so a part must also have its place in the outline. That alone would not do,
        as a template may cut a text according to what it says.
        """
        outline = self._outline(messages, add_generation_prompt)
        for part in _parts(messages, first, add_generation_prompt):
            has_place = outline is None or part.mark in outline
            if not has_place or not all(x in text or _occurs(self.escape(x), text) for x in part.texts):
                return part.description
        for tool in self.tools if self.tools and not first else ():
            function = tool.get("function", tool)
            labels = filter(None, (function.get("name"), function.get("description")))
            if not any(_occurs(self.escape(str(label)), text) for label in labels):
                return f"the tool {function.get('name')!r:.40}"
        return None

    def check(self, messages: Messages, add_generation_prompt: bool, text: str, first: int = 0) -> None:
        if lost := self.lost(messages, add_generation_prompt, text, first):
            raise UserError(f"the chat template leaves out {lost}. Remove that, or give the row as formatted text")

    def _outline(self, messages: Messages, add_generation_prompt: bool) -> str | None:
        """The rendering with a mark in place of each part, or None if that is refused. Rows of one shape share it."""
        marked = [_marked(message, i) for i, message in enumerate(messages)]
        key = repr((marked, add_generation_prompt, bool(self.tools), self.kwargs))
        if key in self.outlines:
            return self.outlines.get(key)
        template = dataclasses.replace(self, tools=[_MARKED_TOOL] if self.tools else None)
        try:
            outline = template.apply(marked, add_generation_prompt)
        except UserError:
            outline = None
        if len(self.outlines) >= _OUTLINES_KEPT:
            self.outlines.clear()
        self.outlines[key] = outline
        return outline


@functools.lru_cache(32)
def constants(source: str) -> tuple[frozenset[str], frozenset[int]]:
    """The strings, stripped, and the whole numbers in the code of a template."""
    tokens: list[Any] = list(jinja2.Environment().lexer.tokenize(source))
    texts = frozenset(x.value.strip() or x.value for x in tokens if x.type == "string" and x.value)
    return texts, frozenset(x.value for x in tokens if x.type == "integer")


@dataclasses.dataclass
class _Part:
    mark: str  # What stands for it in an outline.
    texts: list[str]
    description: str


def _mark(index: int, part: str) -> str:
    return f"{MARK}_{index}_{part}_"


def _marked(message: Message, index: int) -> Message:
    marked = dict(message)
    for key in ("content", "reasoning_content"):
        if message.get(key, "").strip():
            marked[key] = _mark(index, key)
    if "tool_calls" in message:
        marked["tool_calls"] = [
            call | {"function": {"name": _TOOL_MARK, "arguments": {"x": _mark(index, f"call{number}")}}}
            for number, call in enumerate(message["tool_calls"])
        ]
    return marked


def _parts(messages: Messages, first: int, is_prompt: bool) -> Iterator[_Part]:
    """All that has to be rendered. A template may drop the reasoning of earlier replies, as its model expects."""
    for index, message in enumerate(messages[first:], first):
        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        is_earlier_reply = role == "assistant" and (is_prompt or index < len(messages) - 1)
        if is_earlier_reply:
            content = content.rpartition("</think>")[2]
        if content.strip():
            beside = " beside its tool calls" if calls else ""
            yield _Part(_mark(index, "content"), [content], f"the {role} message's text {content[:40]!r}{beside}")
        if not is_earlier_reply and (reasoning := message.get("reasoning_content")):
            yield _Part(_mark(index, "reasoning_content"), [reasoning], f"the reasoning {reasoning[:40]!r}")
        for number, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            yield _Part(_mark(index, f"call{number}"), [name, *strings(arguments)], f"the call of {name[:40]!r}")


def _occurs(piece: str, text: str) -> bool:
    """Whether `text` has the piece, as it is or as a JSON string. Templates are free to change whitespace."""
    if piece.strip() in text:
        return True
    spellings = piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1]
    squeezed = "".join(text.split())
    return any("".join(spelling.split()) in squeezed for spelling in spellings)
