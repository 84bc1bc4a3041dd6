"""What can be told only from all rows together: whether `label` is a verdict, and which columns go with responses.

Rows pass by once and are not kept. Those of one shape answer such questions alike, so the first stands for all.
"""

import array
import bisect
import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

from jaxrl_lm.data import _scores
from jaxrl_lm.data._dialects import QUESTIONS
from jaxrl_lm.data._messages import show
from jaxrl_lm.data._oddities import EMPTY_PROMPT, TEXT_PROMPT, oddities
from jaxrl_lm.data._scores import is_finite
from jaxrl_lm.data._table import Row, Table, row_numbers
from jaxrl_lm.models import is_trained

_VERDICTS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False, "1.0": True, "0.0": False}
_LABELLED = ("completions", "conversations")


class Review:
    """Is shown every row, then `conclude`s, and from then on can `finish` any row."""

    def __init__(self, table: Table, needs_prompt: bool) -> None:
        self._table, self._needs_prompt = table, needs_prompt
        self.firsts: dict[Hashable, Row] = {}  # By shape.
        self.maybe_tied = array.array("q")
        self.count, self._odd = 0, row_numbers()
        self._verdicts, self._labels = collections.Counter[bool | None](), dict[str, None]()
        self._along: list[str] = []
        self._has_verdicts = False

    def add(self, row: Row) -> None:
        """Raises ValueError with the cause."""
        layout, label = self._table.layout, row.columns.get("label")
        verdict, size = _verdict(label), len(row.responses)
        self.firsts.setdefault((size, verdict, *[(key, _kind(x, size)) for key, x in row.columns.items()]), row)
        self._verdicts[verdict] += 1
        if label is not None and len(self._labels) < 5:
            self._labels[show(label)] = None
        row = self._finished(row, verdict is not None)
        if size > 1 and (row.responses[0] == row.responses[1] or not row.ranks[1]):
            self.maybe_tied.append(self.count)
        for remark, applies in oddities(layout, row):
            numbers = self._odd[remark]
            if applies:
                numbers.append(row.number)
        self.count += 1

    def conclude(self) -> None:
        table, rows = self._table, list(self.firsts.values())
        if any(self._sorting_scores(row) for row in rows):
            self._along = _scores.per_response_columns([row.columns for row in rows])
            self._along = [key for key in self._along if key != "turn_rewards"]
            if others := [key for key in self._along if key not in {*_scores.KEYS, "ranks"}]:
                table.notes.append(f"sorted by score along with the responses: {', '.join(others)}")
        self._has_verdicts = table.layout in _LABELLED and self._read_labels(rows)
        if len(self._odd[TEXT_PROMPT]) == self.count or not self._needs_prompt:
            del self._odd[TEXT_PROMPT]
        if not self._needs_prompt:
            del self._odd[EMPTY_PROMPT]
        for remark, numbers in self._odd.items():
            table.note(numbers, remark)

    def finish(self, row: Row) -> Row:
        return self._finished(row, self._has_verdicts)

    def _finished(self, row: Row, has_verdict: bool) -> Row:
        if scores := self._sorting_scores(row):
            return _sorted(row, scores, self._along)
        if self._table.layout == "preference pairs" and _scores.margin(row.columns) == 0:
            return dataclasses.replace(row, tied_ranks=[0, 0])
        is_judged = has_verdict and self._table.layout in _LABELLED and row.responses
        return _judged(row, self._table.layout) if is_judged else row

    def _sorting_scores(self, row: Row) -> list[float]:
        if self._table.layout != "ranked responses":
            return []
        if "scores" in row.columns or "rewards" in row.columns:
            return _scores.scores(self._table.layout, row.columns)
        if isinstance(ranks := row.columns.get("ranks"), list):
            if len(ranks) != len(row.responses) or not all(map(is_finite, ranks)):
                raise ValueError(f"'ranks' must have a finite number for each response, not {show(ranks)}")
            return [-float(rank) for rank in ranks]
        return [sum(rewards) for rewards, _ in row.logged]

    def _read_labels(self, rows: list[Row]) -> bool:
        """Labels of single responses are true or false, unless they are other numbers or all name classes."""
        table, labels = self._table, [row.columns.get("label") for row in rows]
        verdicts = list(map(_verdict, labels))
        has_words = any(x is not None and isinstance(y, str | bool) for y, x in zip(labels, verdicts, strict=True))
        is_graded = any(is_finite(label) and x is None for label, x in zip(labels, verdicts, strict=True))
        # The label of a question is its answer, as in yes, no or maybe, more often than a verdict.
        is_class = QUESTIONS in table.dialects and all(isinstance(label, str) for label in labels)
        if all(x is None for x in verdicts) or (is_graded and not has_words) or is_class:
            if self._labels:
                table.notes.append(f"label is not read as true or false. It holds {', '.join(self._labels)}")
            return False
        for row, label, verdict in zip(rows, labels, verdicts, strict=True):
            if verdict is None:
                found = "missing or null" if label is None else show(label)
                raise table.error(row, f"'label' must be true or false, as in other rows, but is {found}")
        table.dialects.append("unpaired labels")
        table.notes.append(f"label is true in {self._verdicts[True]} and false in {self._verdicts[False]}")
        return True


def _kind(value: Any, responses: int) -> Hashable:
    if isinstance(value, list):
        return list, len(value) == responses and all(map(is_finite, value))
    return value is None, isinstance(value, str), isinstance(value, bool), _scores.as_number(value) is None


def _verdict(label: Any) -> bool | None:
    if is_finite(label):
        return bool(label) if label in (0, 1) else None
    return _VERDICTS.get(label.strip().lower()) if isinstance(label, str) else None


def _sorted(row: Row, scores: list[float], along: list[str]) -> Row:
    """Best first, and with them the columns `along`."""
    order = sorted(range(len(scores)), key=lambda i: -scores[i])
    ordered = [-scores[i] for i in order]
    keys = {"responses", *along, *(("turn_rewards", "terminated") if len(row.logged) > 1 else ())}
    columns = {
        key: [x[i] for i in order] if key in keys and isinstance(x, list) else x for key, x in row.columns.items()
    }
    ranks, logged = [bisect.bisect_left(ordered, x) for x in ordered], [row.logged[i] for i in order if row.logged]
    responses = [row.responses[i] for i in order]
    return dataclasses.replace(row, responses=responses, columns=columns, tied_ranks=ranks, logged=logged)


def _judged(row: Row, layout: str) -> Row:
    """The label of a conversation is about its last reply, so the turns before that become the prompt."""
    row = dataclasses.replace(row, columns=row.columns | {"label": _verdict(row.columns["label"])})
    prompt, response = row.prompt, row.responses[0]
    if layout == "conversations" and not isinstance(prompt, str) and not isinstance(response, str):
        last = max(i for i, message in enumerate(response) if message["role"] == "assistant")
        while last and response[last - 1]["role"] == "assistant":  # In the prompt, it would be a prefill.
            last -= 1
        row.prompt, row.responses = prompt + response[:last], [response[last:]]
        earlier = sum(map(is_trained, response[:last]))
        row.logged = [(rewards[earlier:], ended) for rewards, ended in row.logged]
    return row
