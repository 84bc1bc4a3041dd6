"""Reads a data set into rows: from files, from a catalogue or from memory."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxrl_lm.data import _keys
from jaxrl_lm.data._catalogues import CATALOGUES
from jaxrl_lm.data._chat_prompts import use_chat
from jaxrl_lm.data._files import find_files, read_file
from jaxrl_lm.data._oddities import LOOSE_END
from jaxrl_lm.data._parquet import arrow_records
from jaxrl_lm.data._parts import Part, Records
from jaxrl_lm.data._review import Review
from jaxrl_lm.data._scan import Scan
from jaxrl_lm.data._store import Lazy, Store
from jaxrl_lm.data._table import Row, Table
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import is_trained

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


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
    """Reads a file, a glob, `hf:NAME`, `tfds:NAME`, or a list of dictionaries that errors will call `name`.

    `columns` maps our names to the data's. All rows have one layout. Every row is checked here, but with `stream`, or
    with None if there are many and they are not in memory already, the table fetches each from disk when it is needed.
    Unless it `needs_prompt`, a row of no layout has an empty prompt. With `chat`, text prompts become messages.
    For `sampling`, a conversation's prompt is all that comes before the reply which is to be sampled.
    """
    columns = _keys.check_mapping({} if columns is None else columns)
    is_named = isinstance(data, str | os.PathLike)
    table = Table(os.fspath(data) if isinstance(data, str | os.PathLike) else name)
    store, review = Store(table.name, stream if is_named else bool(stream)), Review(table, needs_prompt)
    scan, offset = Scan(table, store, review, columns, needs_prompt), 0
    for part, records in _open(data, table.name, columns):
        part.offset = offset
        table.parts.append(part)
        with tqdm(records, f"Reading {part.name}", unit="row", delay=5, leave=False, disable=None) as shown:
            count, last = scan.add_part(part, shown)
        offset, table.count = offset + last, table.count + count
        is_whole = part.name == table.name
        table.notes += part.notes if is_whole else [f"{part.name}: {x}" for x in (f"{count} rows", *part.notes)]
    scan.check_prompts()
    if not review.count:
        raise UserError(f"No usable row is left. {table.summary()}")
    review.conclude()
    rows: Lazy[Row] = Lazy(lambda i: review.finish(scan.parse(*store[i])[-1]), np.arange(review.count))
    table.digest = store.digest
    table.rows = rows if table.digest else rows[:]
    if table.digest:
        table.first_of_each_shape, table.maybe_tied = (
            list(map(review.finish, review.firsts.values())),
            review.maybe_tied,
        )
    if sampling and table.layout == "conversations":
        table.change_rows(_for_sampling)
        table.notes = [note for note in table.notes if LOOSE_END not in note]
    if chat:
        use_chat(table)
    return table


def _for_sampling(row: Row) -> Row:
    """A conversation that awaits a reply is asked whole, and any other up to its first reply that is trained."""
    if isinstance(row.prompt, str) or not row.responses or isinstance(rest := row.responses[0], str) or row.logged:
        return row
    if rest[-1]["role"] != "assistant":
        return dataclasses.replace(row, prompt=[*row.prompt, *rest], responses=[])
    start = next((i for i, message in enumerate(rest) if is_trained(message)), 0)
    return dataclasses.replace(row, prompt=[*row.prompt, *rest[:start]], responses=[rest[start:]])


def _open(data: Data, name: str, columns: Mapping[str, str]) -> Iterator[tuple[Part, Records]]:
    scheme, colon, rest = name.partition(":")
    if not isinstance(data, str | os.PathLike):
        yield Part(name), enumerate(arrow_records(data), 1)
    elif colon and scheme in CATALOGUES:
        yield (part := Part(name)), CATALOGUES[scheme](rest, part)
    else:
        yield from ((part, read_file(part, columns)) for part in map(Part, find_files(name)))
