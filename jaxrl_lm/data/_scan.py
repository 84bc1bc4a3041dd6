"""Checks each record once, on its way into the store."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl_lm.data import _dialects, _keys, _layouts
from jaxrl_lm.data._implicit import NoSharedPromptError
from jaxrl_lm.data._parts import Part, check_value
from jaxrl_lm.data._prompt_fields import left_out, refuse_media
from jaxrl_lm.data._review import Review
from jaxrl_lm.data._store import Store
from jaxrl_lm.data._table import Row, Table
from jaxrl_lm.data._turns import read_turn_rewards
from jaxrl_lm.errors import UserError, did_you_mean

_UNSHARED = "the two sides share no prompt"


@dataclasses.dataclass
class Scan:
    table: Table
    store: Store
    review: Review
    columns: Mapping[str, str]
    needs_prompt: bool
    _implicit: int = 0  # How many rows had their prompt taken out of their responses.
    _first_unshared: UserError | None = None

    def add_part(self, part: Part, records: Iterable[tuple[int, Any]]) -> tuple[int, int]:
        """Returns how many records there were, and the number of the last."""
        unseen, keys, count, number = dict(self.columns), dict[str, None](), 0, 0
        for number, record in records:
            count += 1
            try:
                if not isinstance(record, Mapping):
                    raise ValueError(f"each {part.unit} must hold one JSON object, not a {type(record).__name__}")
                size = check_value(dict(record))
                renamed = _keys.rename(record, self.columns) if self.columns else record
            except ValueError as error:
                raise part.error(number, error) from error
            if unseen := {ours: theirs for ours, theirs in unseen.items() if ours not in renamed}:
                keys |= dict.fromkeys(_keys.paths(record))
            try:
                self._add(part.offset + number, _keys.tidy_keys(renamed, _keys.KNOWN), size)
            except ValueError as error:
                refusal = part.error(number, _missing(unseen, keys) if unseen else error)
                if not isinstance(error, NoSharedPromptError):
                    raise refusal from error
                self.table.dropped[_UNSHARED].append(part.offset + number)
                self._first_unshared = self._first_unshared or refusal
                if self.review.count and not self._implicit:
                    self.check_prompts()
        if not count:
            raise UserError(f"{part.name} has no rows.")
        if unseen:
            raise UserError(f"{part.name}: {_missing(unseen, keys)}.")
        return count, number

    def check_prompts(self) -> None:
        """A few pairs that share no prompt are dropped. If most do, the prompt must be elsewhere, or was left out."""
        if self._first_unshared and len(self.table.dropped[_UNSHARED]) > self._implicit:
            raise self._first_unshared

    def parse(self, number: int, record: dict[str, Any]) -> tuple[str, list[str], dict[str, Any], Row]:
        """The layout and dialects of a record with tidy keys, the record with standard ones, and its row."""
        dialects, standard = _dialects.translate(record, self.needs_prompt)
        copies = _dialects.copies(standard, dialects)
        standard |= copies
        layout, prompt, responses = _layouts.parse(standard, self.needs_prompt)
        columns = record | {key: value for key, value in standard.items() if key not in _keys.FOREIGN}
        columns.pop("prompt", None)
        logged = read_turn_rewards(layout, prompt, responses, columns)
        return layout, dialects, standard, Row(number, prompt, responses, columns, logged=logged, copied=list(copies))

    def _add(self, number: int, record: dict[str, Any], size: int) -> None:
        table = self.table
        if self.needs_prompt:
            refuse_media(record)
        if why := _dialects.why_empty(record):
            table.dropped[why].append(number)
            return
        layout, dialects, standard, row = self.parse(number, record)
        if {layout, table.layout} == {"prompts", "conversations"} and "messages" in standard:
            layout = table.layout = "conversations"  # Of which some have no reply yet.
        if table.layout and layout != table.layout:
            raise ValueError(
                f"this row has the layout of {layout} ({', '.join(_layouts.KEYS[layout])}), but those before it hold "
                f"{table.layout} ({', '.join(_layouts.KEYS[table.layout])}). It has {_keys.names(record)}"
            )
        if table.layout and (implicit := _dialects.IMPLICIT in dialects) != (_dialects.IMPLICIT in table.dialects):
            raise ValueError(
                f"'prompt' is missing or null in {'this row' if implicit else 'the rows before this'} only"
            )
        table.layout = layout
        table.dialects += [dialect for dialect in dialects if dialect not in table.dialects]
        table.translated |= {key for key in record.keys() - standard.keys() if _keys.spelling(str(key)) not in standard}
        is_cut = _dialects.IMPLICIT in dialects or _dialects.TRANSCRIPTS in dialects
        self._implicit += is_cut or not ("prompt" in standard or "messages" in standard)
        table.has_text_prompts |= isinstance(row.prompt, str)
        if self.needs_prompt and layout != "plain text":
            for column in left_out(row, standard):
                table.left_out[column].append(number)
        self.review.add(row)
        self.store.add(number, record, size)


def _missing(unseen: Mapping[str, str], keys: Mapping[str, None]) -> str:
    ours, theirs = next(iter(unseen.items()))
    return f"there is no column {theirs!r} to read as {ours}.{did_you_mean(theirs, keys)} It has {_keys.names(keys)}"
