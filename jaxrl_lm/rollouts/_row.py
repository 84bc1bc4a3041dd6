"""Rows of the data as programs see them, and the way from their text to tokens."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxrl_lm.data import as_text, tokenizer_for
from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.judges import prompt_text
from jaxrl_lm.models import Text, Tokenizer
from jaxrl_lm.runtime import Model

if TYPE_CHECKING:
    from jaxrl_lm.rollouts._episode import Episode

Context: TypeAlias = Text | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class RoleTokenizer:
    """A role's way between text and tokens."""

    role: str
    tokenizer: Tokenizer
    stop_ids: tuple[int, ...]
    vocab_size: int
    vocabulary: str  # The first role whose token ids mean the same.
    encodes_rows: bool  # Whether the rows' own ids are from this tokenizer.

    def for_row(self, row: "Row | None") -> Tokenizer:
        """The tokenizer whose chat template is given the row's tools and variables."""
        return tokenizer_for(self.tokenizer, row._columns) if row and self.encodes_rows else self.tokenizer

    def can_read(self, episode: "Episode") -> bool:
        """Whether an episode's token ids mean the same here."""
        return episode._codec.vocabulary == self.vocabulary

    def parse(self, context: Any) -> Text | tuple[int, ...]:
        """Text as it is, messages in their normal form, or checked token ids."""
        if isinstance(context, str):
            return context
        items = context.tolist() if hasattr(context, "tolist") else context
        if not isinstance(items, list | tuple):
            raise UserError(f"Expected text, a list of messages or a list of token ids, not {context!r:.60}.")
        if set(map(type, items)) == {int} and min(items) >= 0 and max(items) < self.vocab_size:
            return tuple(items)  # The usual ids, checked without a step of Python for each.
        if any(isinstance(item, Mapping) for item in items):
            try:
                return as_text(list(items), "messages")
            except ValueError as error:
                raise UserError(str(error)) from error
        for item in items:
            if not (isinstance(item, int | np.integer) and 0 <= item < self.vocab_size):
                raise UserError(f"Token ids must be integers from 0 to {self.vocab_size - 1}, not {item!r:.40}.")
        return tuple(map(int, items))

    def encode(self, context: Context, row: "Row | None") -> tuple[Text, tuple[int, ...]]:
        """A context as text and as ids. The row's own prompt has the ids that it was cut to."""
        if row and row._prompt_ids and self.encodes_rows and isinstance(context, str | list) and context == row._prompt:
            return row._prompt, row._prompt_ids
        parsed = self.parse(context)
        if not isinstance(parsed, tuple):
            return parsed, tuple(self.for_row(row).encode_prompt(parsed))
        if not parsed:
            raise UserError("A context given as token ids needs at least one.")
        return self.tokenizer.decode(parsed, ()), parsed


@dataclasses.dataclass(frozen=True, repr=False)
class Row:
    """A row of the data. `row.prompt` is its text or messages, and `row["NAME"]` a column. Both are copies.

    Attributes:
      number: its line in the file or its place in the list, from 1.
      id: its `prompt_id`, which also tells held-out rows from the others.
    """

    number: int
    id: int
    _prompt: Text
    _columns: Mapping[str, Any]
    _prompt_ids: tuple[int, ...] = ()
    _episodes: tuple["Episode", ...] = ()
    _other: "Episode | None" = None

    @property
    def prompt(self) -> Text:
        """Text, or a list of messages."""
        return handed_out(self._prompt)

    @property
    def columns(self) -> dict[str, Any]:
        """All columns but the prompt."""
        return copy.deepcopy(dict(self._columns))

    @property
    def episodes(self) -> list["Episode"]:
        """With `source=data`, the row's own responses, best first."""
        return [x.replace(row=self) for x in self._episodes]

    @property
    def other_response(self) -> "Episode | None":
        """With `auxiliary=mismatched`, a response that was written for another prompt."""
        return self._other and self._other.replace(row=self)

    def __getitem__(self, name: str) -> Any:
        if name == "prompt":
            return self.prompt
        if name not in self._columns:
            known = ", ".join(["prompt", *map(str, self._columns)])
            raise KeyError(f"no column {name}.{did_you_mean(str(name), map(str, self._columns))} The row has: {known}")
        return copy.deepcopy(self._columns[name])

    def __contains__(self, name: str) -> bool:
        return name == "prompt" or name in self._columns

    __iter__ = None  # `__getitem__` would otherwise make a row seem a sequence.

    def get(self, name: str, default: Any = None) -> Any:
        """The column `name`, or `default` if the row has none."""
        return self[name] if self.__contains__(name) else default

    def replace(self, **columns: Any) -> "Row":
        """A row with another `prompt`, or other columns."""
        row = (
            dataclasses.replace(self, _prompt=taken_in(columns.pop("prompt")), _prompt_ids=())
            if "prompt" in columns
            else self
        )
        return dataclasses.replace(row, _columns={**self._columns, **columns})

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"Row({self.number}, prompt={self._prompt!r:.60})"


class _Conversation(list[dict[str, Any]]):
    """Messages to which text can be added, as to a plain prompt. It joins the last message."""

    def __add__(self, other: Any) -> Any:
        return self._with_last(self[-1]["content"] + other) if isinstance(other, str) else super().__add__(other)

    def __radd__(self, other: Any) -> Any:
        return self._with_last(other + self[-1]["content"]) if isinstance(other, str) else NotImplemented

    def __iadd__(self, other: Any) -> Any:
        return self + other

    def __format__(self, spec: str) -> str:
        """In a template, the text of the messages on separate lines."""
        return format(prompt_text(self), spec)

    def _with_last(self, content: str) -> "_Conversation":
        return _Conversation([*self[:-1], self[-1] | {"content": content}])


def handed_out(prompt: Text) -> Text:
    """A copy of a prompt for a program."""
    return prompt if isinstance(prompt, str) else _Conversation(copy.deepcopy(prompt))


def taken_in(text: Text) -> Text:
    """A plain copy of a program's text or messages."""
    return text if isinstance(text, str) else copy.deepcopy(list(text))


def make_role_tokenizers(models: Mapping[str, Model], stop_ids: tuple[int, ...] | None) -> dict[str, RoleTokenizer]:
    """By role. Those that have the first one's tokenizer share its codec."""
    codecs: dict[str, RoleTokenizer] = {}
    for role, model in models.items():
        tokenizer, first = model.tokenizer, next(iter(codecs.values()), None)
        if first and tokenizer is first.tokenizer:
            codecs[role] = first
            continue
        vocabulary = next((x.vocabulary for x in codecs.values() if _have_same_ids(x.tokenizer, tokenizer)), role)
        own_stop_ids = tokenizer.stop_ids if first or stop_ids is None else stop_ids
        codecs[role] = RoleTokenizer(
            role, tokenizer, own_stop_ids, model.decoder.config.vocab_size, vocabulary, not first
        )
    return codecs


@functools.lru_cache(32)
def _have_same_ids(first: Any, second: Any) -> bool:
    return bool(first.has_same_ids(second))
