"""The rows of a data set, with an account of every one that is left out."""

import array
import bisect
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrl_lm.data import _keys, _scores
from jaxrl_lm.data._parts import Part
from jaxrl_lm.data._store import Lazy, select
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Text


@dataclasses.dataclass
class Row:
    number: int  # The line in the file, or the place in the list, from 1. The files of a glob are counted on.
    prompt: Text
    responses: list[Text]  # Best first.
    columns: dict[str, Any]  # Everything as read, but the prompt.
    tied_ranks: list[int] | None = None
    # For each response, the rewards of its turns and whether it ended. Empty if the row has none.
    logged: Sequence[tuple[list[float], bool]] = ()
    # If the prompt asks for a score: the prompt as it was read, and the one under which the other response is chosen.
    given_prompt: Text | None = None
    twin_prompt: Text | None = None
    copied: Sequence[str] = ()  # The columns that only give a standard name to a value held by another.

    @property
    def own_columns(self) -> dict[str, Any]:
        """The columns that identify the row, which are all but the copies."""
        return {name: value for name, value in self.columns.items() if name not in self.copied}

    @property
    def ranks(self) -> list[int]:
        """For each response, how many are better."""
        return self.tied_ranks or list(range(len(self.responses)))


def row_numbers() -> dict[str, Any]:
    """Lists of the numbers of rows, by reason, in eight bytes a number."""
    return collections.defaultdict(lambda: array.array("q"))


@dataclasses.dataclass
class Table:
    name: str
    layout: str = ""
    rows: Sequence[Row] = ()  # Streamed ones are made anew each time, so a change to one is lost.
    count: int = 0  # How many were read.
    parts: list[Part] = dataclasses.field(default_factory=list)
    dialects: list[str] = dataclasses.field(default_factory=list)
    translated: set[str] = dataclasses.field(default_factory=set)  # The columns that became prompts and responses.
    dropped: dict[str, Any] = dataclasses.field(default_factory=row_numbers)
    truncated: dict[str, Any] = dataclasses.field(default_factory=row_numbers)
    notes: list[str] = dataclasses.field(default_factory=list)
    has_text_prompts: bool = False
    # For each column that belongs in the prompt, the rows whose prompt lacks it.
    left_out: dict[str, Any] = dataclasses.field(default_factory=row_numbers)
    # Only of streamed rows: their digest, the first of each shape, and the indices of those that may say nothing.
    digest: str | None = None
    first_of_each_shape: Sequence[Row] = ()
    maybe_tied: Sequence[int] = ()

    def error(self, row: Row, cause: object) -> UserError:
        return self.error_at(row.number, cause)

    def error_at(self, number: int, cause: object) -> UserError:
        part = self._part(number)
        return part.error(number - part.offset, cause)

    def change_rows(self, change: Callable[[Row], Row]) -> None:
        """Replaces each row by `change(row)`. Streamed rows stay on disk, and are changed as they are fetched."""
        if isinstance(rows := self.rows, Lazy):
            self.rows = Lazy(lambda i: change(rows.make(i)), rows.indices)
        else:
            self.rows = [change(row) for row in rows]
        self.first_of_each_shape = [change(row) for row in self.first_of_each_shape]

    def note(self, numbers: Sequence[int], remark: str) -> None:
        """Adds to the summary how many rows there are, if any, and where."""
        if numbers:
            self.notes.append(f"{len(numbers)} {remark} ({self.places(numbers)})")

    @property
    def specimens(self) -> Sequence[Row]:
        """Rows that stand for all in a check of the number of responses, or of what kind of value a column holds."""
        return self.first_of_each_shape or self.rows

    @property
    def columns(self) -> list[str]:
        """The names of the columns that any row has."""
        return list(dict.fromkeys(name for row in self.specimens for name in row.columns))

    def scores(self, row: Row) -> list[float]:
        """One for each of the row's responses."""
        try:
            return _scores.scores(self.layout, row.columns)
        except ValueError as error:
            raise self.error(row, error) from error

    def drop_identical(self, group_size: int | None = None, *, keep_tied: bool = False) -> None:
        """Drops the rows whose first `group_size` responses are several and all the same, or tied: they say nothing."""

        def reason(row: Row) -> str | None:
            responses = row.responses[:group_size]
            if len(responses) > 1 and all(x == responses[0] for x in responses):
                return "the responses are identical"
            if len(responses) > 1 and not any(row.ranks[:group_size]) and not keep_tied:
                return f"the best {len(responses)} responses have the same score"
            return None

        self.drop_tied(reason)

    def drop_tied(self, reason: Callable[[Row], str | None]) -> None:
        """Drops each row for which there is a reason. Only one whose first two responses are alike or tied may have."""
        kept = np.ones(len(self.rows), bool)
        asked = np.isin(self.rows.indices, self.maybe_tied) if isinstance(self.rows, Lazy) else kept
        for i in np.flatnonzero(asked).tolist():
            if why := reason(row := self.rows[i]):
                self.dropped[why].append(row.number)
                kept[i] = False
        self.rows = select(self.rows, kept)

    def summary(self) -> str:
        """The layout and the counts, then a line for each reason why rows were dropped or truncated."""
        dropped, truncated = (len(np.unique(np.concatenate([[], *x.values()]))) for x in (self.dropped, self.truncated))
        layout = self.layout + (f" ({', '.join(self.dialects)})" if self.dialects else "")
        counts = f"{self.count} rows read, {self.count - dropped} kept, {dropped} dropped"
        lines = [f"{self.name}: {layout}; {counts}" + (f", {truncated} truncated" if truncated else "")]
        for verb, reasons in (("dropped", self.dropped), ("truncated", self.truncated)):
            for why, numbers in reasons.items():
                lines.append(f"  {len(distinct := np.unique(numbers))} {verb}: {why} ({self.places(distinct)})")
        for column, numbers in self.left_out.items():
            lines.append(f"  {len(numbers)} have {column!r}, which is not in their prompt ({self.places(numbers)})")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    def as_records(self) -> Iterator[dict[str, Any]]:
        """Each row as `prompt`, `responses` and its other columns."""
        shown = {*_keys.STANDARD, *self.translated}
        for row in self.rows:
            others = {key: value for key, value in row.columns.items() if key not in shown}
            yield {"prompt": row.prompt, "responses": row.responses} | others

    def places(self, numbers: Any) -> str:
        """The first ten."""
        places = [
            ("" if part.name == self.name else f"{part.name}, ")
            + f"{part.unit} {', '.join(str(number - part.offset) for number in own)}"
            for part, own in itertools.groupby(numbers[:10], self._part)
        ]
        return "; ".join(places) + (", ..." if len(numbers) > 10 else "")

    def _part(self, number: int) -> Part:
        return self.parts[bisect.bisect_left(self.parts, number, key=lambda part: part.offset) - 1]
