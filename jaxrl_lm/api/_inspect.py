"""Shows data as training would read it."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxrl_lm.data import Data, read_table
from jaxrl_lm.errors import say


def inspect(data: Data, *, columns: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    """Each usable row as `prompt`, `responses` (best first) and its other columns.

    The layout that was found and the counts of rows go to standard error.

    Args:
      data: a file, a glob, `hf:NAME`, `tfds:NAME`, or a list of dictionaries.
      columns: the data's own name for each column that it calls otherwise, as in `{"prompt": "query"}`.
    """
    return list(inspected_rows(data, columns))


def inspected_rows(data: Data, columns: Mapping[str, str] | None) -> Iterator[dict[str, Any]]:
    """One at a time, so that a large file is never in memory. All are checked before the first is given."""
    table = read_table(data, columns=columns, stream=None)
    table.drop_identical(keep_tied=True)
    say(table.summary())
    return table.as_records()
