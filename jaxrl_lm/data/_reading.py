"""Reads a data set into a `Table`, checking every record, and decides whether text prompts become messages."""

import array
import bisect
import collections
import dataclasses
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxrl_lm.data import _layouts, _records, _schemas
from jaxrl_lm.data._records import Record, Source, has_numbers, is_finite, list_keys, score_margin, short_repr
from jaxrl_lm.data._sources import Data, open_sources
from jaxrl_lm.data._table import DataRow, LazySequence, RecordStore, Table, row_numbers
from jaxrl_lm.errors import UserError, did_you_mean, say
from jaxrl_lm.models import Text, is_trained

_NO_SHARED_PROMPT = "the two sides share no prompt"
# The warnings that do not apply to every use of a table, and so may be withdrawn.
_EMPTY_PROMPT = "have an empty prompt"
_TRAILING_MESSAGES = "end with messages after the last reply, which are not trained on"
_TEXT_PROMPT = "have text as their prompt, while the others have messages"
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}


def read_table(
    data: Data,
    name: str = "the data",
    columns: Mapping[str, str] | None = None,
    *,
    stream: bool | None = False,
    needs_prompt: bool = True,
    chat: bool | None = None,
    sampling: bool = False,
) -> Table:
    """Reads and checks all rows, which must have one layout.

    Args:
      data: a file, a glob, `hf:NAME`, `tfds:NAME`, or a list of dictionaries.
      name: what errors call such a list.
      columns: maps our names to the data's.
      stream: whether to keep the rows on disk. None does so if there are many, and they are not in memory already.
      needs_prompt: if false, a row of no layout has an empty prompt, as an environment's problem may.
      chat: whether text prompts become messages. None leaves that to `resolve_chat`.
      sampling: whether a conversation's prompt is all that comes before the reply which is to be sampled.
    """
    columns = _checked_mapping({} if columns is None else columns)
    if isinstance(data, str | os.PathLike):
        name = os.fspath(data)
    else:
        stream = bool(stream)
    builder = _TableBuilder(name, columns, stream, needs_prompt)
    for source, records in open_sources(data, name, columns):
        with tqdm(records, f"Reading {source.name}", unit="row", delay=5, leave=False, disable=None) as progress:
            builder.add_source(source, progress)
    table = builder.build()
    if sampling and table.layout == "conversations":
        table.change_rows(_for_sampling)
        table.notes = [note for note in table.notes if _TRAILING_MESSAGES not in note]
    if chat:
        _use_chat(table)
    return table


def resolve_chat(chat: bool | None, tables: Sequence[Table], has_template: bool) -> bool:
    """Decides whether text prompts become messages, for tables that were read with `chat=None`, and applies that.

    The first table decides for all, so that held-out prompts are asked as the training prompts are. It chooses the
    template if it holds questions or conversations, or fields that only a template can show.
    """
    if chat is not None:
        return chat
    first = tables[0]
    fields = [name for name in _records.TEMPLATE_FIELDS if name in first.left_out]
    if fields and not has_template:
        raise first.error_at(
            first.left_out[fields[0]][0],
            f"{fields[0]!r} reaches the model through a chat template, and this model has none. Write it into the "
            "prompt, or leave it out with data.chat=false (--no-chat outside training)",
        )
    is_wanted = _schemas.QUESTIONS in first.schemas or bool(fields) or not first.has_text_prompts
    if not is_wanted or not has_template or any(table.layout == "plain text" for table in tables):
        return False
    for table in tables:
        _use_chat(table)
    return True


def _use_chat(table: Table) -> None:
    """Makes each text prompt the user's message."""
    if table.layout == "plain text":
        cause = "plain text has no prompt to make a message of. Set data.chat=false"
        raise table.error(table.representatives[0], cause)
    if not table.has_text_prompts:
        return
    table.change_rows(lambda row: dataclasses.replace(row, prompt=_layouts.as_chat(row.prompt, row.columns)))
    table.has_text_prompts = False
    for name in _records.TEMPLATE_FIELDS:
        table.left_out.pop(name, None)
    table.notes = [note for note in table.notes if _TEXT_PROMPT not in note]
    table.notes.append("text prompts go through the chat template, as the user's message")


def _for_sampling(row: DataRow) -> DataRow:
    """Extends the prompt to a whole conversation that awaits a reply, or else up to its first trained reply."""
    rest = row.responses[0] if row.responses else ""
    if isinstance(row.prompt, str) or isinstance(rest, str) or row.logged:
        return row
    if rest[-1]["role"] != "assistant":
        return dataclasses.replace(row, prompt=[*row.prompt, *rest], responses=[])
    start = next((i for i, message in enumerate(rest) if is_trained(message)), 0)
    return dataclasses.replace(row, prompt=[*row.prompt, *rest[:start]], responses=[rest[start:]])


def _checked_mapping(columns: object) -> dict[str, str]:
    if not isinstance(columns, Mapping) or not all(
        isinstance(ours, str) and ours.isidentifier() and isinstance(theirs, str) and theirs
        for ours, theirs in columns.items()
    ):
        raise UserError(f"columns must map names to the data's own, as in prompt=query, not {columns!r:.80}.")
    return {_records.normalize_if_known(ours): theirs for ours, theirs in columns.items()}


class _TableBuilder:
    """Checks each record on its way into the store, and then builds the table, whose rows are parsed from there."""

    def __init__(self, name: str, columns: Mapping[str, str], stream: bool | None, needs_prompt: bool) -> None:
        self._columns, self._needs_prompt = columns, needs_prompt
        self._table = Table(name)
        self._store = RecordStore(name, stream)
        self._statistics = _RowStatistics(self._table)
        self._last_number = 0
        self._implicit_prompts = 0  # How many rows had their prompt taken out of their responses.
        self._first_unshared: UserError | None = None  # The error of the first pair that shares no prompt.

    def add_source(self, source: Source, records: Iterable[tuple[int, Any]]) -> None:
        table = self._table
        table.sources.append(source)
        source.offset = self._last_number
        unmatched = dict(self._columns)  # The mapped columns that no record has had so far.
        seen_keys, count = dict[str, None](), 0
        for number, record in records:
            count += 1
            self._last_number = source.offset + number
            try:
                if not isinstance(record, Mapping):
                    raise ValueError(f"each {source.unit} must hold one JSON object, not a {type(record).__name__}")
                size = _records.checked_size(dict(record))
                renamed = _records.rename_columns(record, self._columns) if self._columns else record
            except ValueError as error:
                raise source.error(number, error) from error
            unmatched = {ours: theirs for ours, theirs in unmatched.items() if ours not in renamed}
            if unmatched:
                seen_keys |= dict.fromkeys(_key_paths(record))
            try:
                self._add(self._last_number, _records.normalize_keys(renamed, _records.KNOWN_KEYS), size)
            except ValueError as error:
                refusal = source.error(number, _no_such_column(unmatched, seen_keys) if unmatched else error)
                if not isinstance(error, _layouts.NoSharedPromptError):
                    raise refusal from error
                table.dropped[_NO_SHARED_PROMPT].append(self._last_number)
                self._first_unshared = self._first_unshared or refusal
                if self._statistics.count and not self._implicit_prompts:
                    self._check_shared_prompts()
        if not count:
            raise UserError(f"{source.name} has no rows.")
        if unmatched:
            raise UserError(f"{source.name}: {_no_such_column(unmatched, seen_keys)}.")
        table.count += count
        if source.name == table.name:
            table.notes += source.notes
        else:
            table.notes += [f"{source.name}: {note}" for note in (f"{count} rows", *source.notes)]

    def build(self) -> Table:
        table, statistics = self._table, self._statistics
        self._check_shared_prompts()
        if not statistics.count:
            raise UserError(f"No usable row is left. {table.summary()}")
        statistics.conclude(self._needs_prompt)
        rows = LazySequence(lambda i: statistics.finish(self._parse(*self._store[i])[-1]), np.arange(statistics.count))
        table.digest = self._store.digest
        table.rows = rows if table.digest else rows[:]
        if table.digest:
            table.first_of_each_shape = [statistics.finish(row) for row in statistics.first_by_shape.values()]
            table.maybe_tied = statistics.maybe_tied
        return table

    def _check_shared_prompts(self) -> None:
        """Refuses data in which most pairs share no prompt: it must be in another column, or have been left out."""
        if self._first_unshared and len(self._table.dropped[_NO_SHARED_PROMPT]) > self._implicit_prompts:
            raise self._first_unshared

    def _parse(self, number: int, record: Record) -> tuple[str, list[str], Record, DataRow]:
        """The layout and schemas of a record with normalised keys, the record with standard ones, and its row."""
        schemas, standard = _schemas.convert(record, self._needs_prompt)
        aliases = _schemas.find_aliases(standard, schemas)
        standard |= aliases
        layout, prompt, responses = _layouts.parse_layout(standard, self._needs_prompt)
        columns = record | {key: value for key, value in standard.items() if key not in _records.SCHEMA_KEYS}
        columns.pop("prompt", None)
        logged = _layouts.read_turn_rewards(layout, prompt, responses, columns)
        row = DataRow(number, prompt, responses, columns, logged=logged, aliases=list(aliases))
        return layout, schemas, standard, row

    def _add(self, number: int, record: Record, size: int) -> None:
        table = self._table
        if self._needs_prompt:
            _layouts.refuse_media(record)
        if why := _schemas.why_empty(record):
            table.dropped[why].append(number)
            return
        layout, schemas, standard, row = self._parse(number, record)
        if {layout, table.layout} == {"prompts", "conversations"} and "messages" in standard:
            layout = table.layout = "conversations"  # Some of them have no reply yet.
        if table.layout and layout != table.layout:
            own, earlier = (f"{x} ({', '.join(_layouts.LAYOUT_KEYS[x])})" for x in (layout, table.layout))
            cause = f"this row has the layout of {own}, but those before it hold {earlier}"
            raise ValueError(f"{cause}. It has {list_keys(record)}")
        is_implicit = _schemas.IMPLICIT in schemas
        if table.layout and is_implicit != (_schemas.IMPLICIT in table.schemas):
            rows = "this row" if is_implicit else "the rows before this"
            raise ValueError(f"'prompt' is missing or null in {rows} only")
        table.layout = layout
        table.schemas += [schema for schema in schemas if schema not in table.schemas]
        removed = record.keys() - standard.keys()
        table.converted |= {key for key in removed if _records.normalize_key(str(key)) not in standard}
        table.has_text_prompts |= isinstance(row.prompt, str)
        if is_implicit or _schemas.TRANSCRIPTS in schemas or not ("prompt" in standard or "messages" in standard):
            self._implicit_prompts += 1
        if self._needs_prompt and layout != "plain text":
            for column in _layouts.missing_from_prompt(row, standard):
                table.left_out[column].append(number)
        self._statistics.add(row)
        self._store.add(number, record, size)


def _key_paths(record: Mapping[str, Any]) -> list[str]:
    """The record's keys, and then the dotted paths into its nested objects."""
    nested = [f"{key}.{path}" for key, x in record.items() if isinstance(x, Mapping) for path in _key_paths(x)]
    return [*map(str, record), *nested]


def _no_such_column(unmatched: Mapping[str, str], keys: Mapping[str, None]) -> str:
    ours, theirs = next(iter(unmatched.items()))
    return f"there is no column {theirs!r} to read as {ours}.{did_you_mean(theirs, keys)} It has {list_keys(keys)}"


class _RowStatistics:
    """Decides what depends on all rows: whether `label` is a boolean, which columns are per response, and the warnings.

    Call `add` for each row, then `conclude`, and from then on `finish` for any row. Rows are not kept, except the first
    of each shape: its number of responses, its label and the types of its columns. That one stands for the others.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.count = 0
        self.first_by_shape: dict[Hashable, DataRow] = {}
        self.maybe_tied = array.array("q")
        self._warnings = row_numbers()
        self._label_counts = collections.Counter[bool | None]()
        self._example_labels: dict[str, None] = {}
        self._per_response_columns: list[str] = []
        self._has_boolean_labels = False

    def add(self, row: DataRow) -> None:
        label, size = row.columns.get("label"), len(row.responses)
        boolean = _as_boolean(label)
        shape = (size, boolean, *[(key, _value_type(x, size)) for key, x in row.columns.items()])
        self.first_by_shape.setdefault(shape, row)
        self._label_counts[boolean] += 1
        if label is not None and len(self._example_labels) < 5:
            self._example_labels[short_repr(label)] = None
        row = self._finish(row, boolean is not None)
        if size > 1 and (row.responses[0] == row.responses[1] or not row.ranks[1]):
            self.maybe_tied.append(self.count)
        for warning, applies in _warnings(self._table.layout, row).items():
            numbers = self._warnings[warning]  # Made even if it stays empty, which fixes the order of the warnings.
            if applies:
                numbers.append(row.number)
        self.count += 1

    def conclude(self, needs_prompt: bool) -> None:
        table, rows = self._table, list(self.first_by_shape.values())
        if any(self._sorting_scores(row) for row in rows):
            self._per_response_columns = [key for key in _per_response_columns(rows) if key != "turn_rewards"]
            if others := [key for key in self._per_response_columns if key not in {*_records.SCORE_KEYS, "ranks"}]:
                table.notes.append(f"sorted by score along with the responses: {', '.join(others)}")
        self._has_boolean_labels = table.layout in ("completions", "conversations") and self._check_labels(rows)
        if len(self._warnings[_TEXT_PROMPT]) == self.count or not needs_prompt:
            del self._warnings[_TEXT_PROMPT]
        if not needs_prompt:
            del self._warnings[_EMPTY_PROMPT]
        for warning, numbers in self._warnings.items():
            if numbers:
                table.notes.append(f"{len(numbers)} {warning} ({table.places(numbers)})")

    def finish(self, row: DataRow) -> DataRow:
        """The row with its responses sorted, its ties marked and its label parsed."""
        return self._finish(row, self._has_boolean_labels)

    def _finish(self, row: DataRow, has_boolean_label: bool) -> DataRow:
        layout = self._table.layout
        if scores := self._sorting_scores(row):
            return _sort_responses(row, scores, self._per_response_columns)
        if layout == "preference pairs" and score_margin(row.columns) == 0:
            return dataclasses.replace(row, tied_ranks=[0, 0])
        if has_boolean_label and layout in ("completions", "conversations") and row.responses:
            return _apply_label(row, layout)
        return row

    def _sorting_scores(self, row: DataRow) -> list[float]:
        """What a row of ranked responses is sorted by: scores, ranks or sums of turn rewards. Empty if it has none."""
        if self._table.layout != "ranked responses":
            return []
        if "scores" in row.columns or "rewards" in row.columns:
            return _records.read_scores(self._table.layout, row.columns)
        if isinstance(ranks := row.columns.get("ranks"), list):
            if not has_numbers(ranks, len(row.responses)):
                raise ValueError(f"'ranks' must have a finite number for each response, not {short_repr(ranks)}")
            return [-float(rank) for rank in ranks]
        return [sum(rewards) for rewards, _ in row.logged]

    def _check_labels(self, rows: list[DataRow]) -> bool:
        """Whether labels are booleans, and not other numbers or names of classes. If so, every row must have one."""
        table = self._table
        labels = [row.columns.get("label") for row in rows]
        booleans = [label for label in labels if _as_boolean(label) is not None]
        has_boolean_words = any(isinstance(label, str | bool) for label in booleans)
        has_other_numbers = any(is_finite(label) and _as_boolean(label) is None for label in labels)
        # The label of a question is more often its answer, as in yes, no or maybe, than a judgement of the response.
        is_answer = _schemas.QUESTIONS in table.schemas and all(isinstance(label, str) for label in labels)
        if not booleans or (has_other_numbers and not has_boolean_words) or is_answer:
            if self._example_labels:
                table.notes.append(f"label is not read as true or false. It holds {', '.join(self._example_labels)}")
            return False
        for row, label in zip(rows, labels, strict=True):
            if _as_boolean(label) is None:
                found = "missing or null" if label is None else short_repr(label)
                raise table.error(row, f"'label' must be true or false, as in other rows, but is {found}")
        table.schemas.append("unpaired labels")
        table.notes.append(f"label is true in {self._label_counts[True]} and false in {self._label_counts[False]}")
        return True


def _value_type(value: Any, responses: int) -> Hashable:
    """All that any check asks about the type of a column's value."""
    if isinstance(value, list):
        return list, has_numbers(value, responses)
    return value is None, isinstance(value, str), isinstance(value, bool), _records.as_number(value) is None


def _as_boolean(label: Any) -> bool | None:
    if is_finite(label):
        return bool(label) if label in (0, 1) else None
    return _BOOLEANS.get(label.strip().lower()) if isinstance(label, str) else None


def _per_response_columns(rows: Sequence[DataRow]) -> list[str]:
    """The columns that hold a number for each response, in every row that has them."""
    fits: dict[str, bool] = {}
    for row in rows:
        for key, value in row.columns.items():
            if value is not None:
                fits[key] = fits.get(key, True) and has_numbers(value, len(row.responses))
    return [key for key, fit in fits.items() if fit]


def _sort_responses(row: DataRow, scores: list[float], per_response_columns: list[str]) -> DataRow:
    """Sorts the responses best first, together with all that the row has for each of them."""
    order = sorted(range(len(scores)), key=lambda i: -scores[i])
    ascending = [-scores[i] for i in order]
    keys = {"responses", *per_response_columns, *(("turn_rewards", "terminated") if len(row.logged) > 1 else ())}
    columns = {k: [x[i] for i in order] if k in keys and isinstance(x, list) else x for k, x in row.columns.items()}
    return dataclasses.replace(
        row,
        responses=[row.responses[i] for i in order],
        columns=columns,
        tied_ranks=[bisect.bisect_left(ascending, x) for x in ascending],
        logged=[row.logged[i] for i in order if row.logged],
    )


def _apply_label(row: DataRow, layout: str) -> DataRow:
    """Parses a boolean label. That of a conversation is about its last reply, so earlier turns become the prompt."""
    row = dataclasses.replace(row, columns=row.columns | {"label": _as_boolean(row.columns["label"])})
    prompt, response = row.prompt, row.responses[0]
    if layout == "conversations" and not isinstance(prompt, str) and not isinstance(response, str):
        last = max(i for i, message in enumerate(response) if message["role"] == "assistant")
        while last and response[last - 1]["role"] == "assistant":  # In the prompt, it would be a prefill.
            last -= 1
        row.prompt, row.responses = prompt + response[:last], [response[last:]]
        earlier = sum(map(is_trained, response[:last]))
        row.logged = [(rewards[earlier:], terminated) for rewards, terminated in row.logged]
    return row


def _warnings(layout: str, row: DataRow) -> dict[str, bool]:
    """Each warning about a row that is kept but may be a mistake, and whether it applies to this row."""
    is_text = isinstance(row.prompt, str)
    margin = score_margin(row.columns) if layout == "preference pairs" else None
    has_alternatives = layout == _layouts.STEPS and _schemas.has_alternative_steps(row.columns)
    ends_untrained = any(not isinstance(x, str) and x[-1]["role"] != "assistant" for x in row.responses)
    return {
        _EMPTY_PROMPT: layout != "plain text" and _is_empty(row.prompt),
        "have an empty response": any(map(_is_empty, row.responses)),
        "have responses that repeat the prompt": _repeats_prompt(row.prompt, row.responses),
        _TRAILING_MESSAGES: not is_text and ends_untrained,
        "score both responses the same": margin == 0,
        "score the rejected response higher, and keep their order": margin is not None and margin < 0,
        "rate alternative steps, which are not trained on": has_alternatives,
        _TEXT_PROMPT: is_text,
    }


def _is_empty(text: Text) -> bool:
    if isinstance(text, str):
        return not text.strip()
    return not any(message["content"].strip() or message.get("tool_calls") for message in text)


def _repeats_prompt(prompt: Text, responses: Sequence[Text]) -> bool:
    if not isinstance(prompt, str) or not prompt.strip() or not responses:
        return False
    return all(isinstance(x, str) and x.startswith(prompt) for x in responses)


def inspect(data: Data, *, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """Reads data as training would, and prints the layout that it found and the counts of rows to standard error.

    Args:
      data: a file, a glob, `hf:NAME`, `tfds:NAME`, or a list of dictionaries.
      columns: the data's own name for each column that it calls otherwise, as in `{"prompt": "query"}`.

    Returns:
      For each usable row, `prompt`, `responses` (best first) and its other columns.
    """
    return list(inspected_rows(data, columns))


def inspected_rows(data: Data, columns: Mapping[str, str] | None) -> Iterator[dict[str, Any]]:
    """The rows of `inspect` one at a time, so that a large file is never in memory. All are checked first."""
    table = read_table(data, columns=columns, stream=None)
    table.drop_identical(keep_tied=True)
    say(table.summary())
    return table.as_records()
