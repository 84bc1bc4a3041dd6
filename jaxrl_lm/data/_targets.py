"""Reward-augmented pairs (Zhang et al., 2024, arXiv:2410.08067): the prompt asks for a score, and the response that
has it is the chosen one."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxrl_lm.data._scores import is_finite, margin
from jaxrl_lm.data._store import Lazy
from jaxrl_lm.data._table import Row, Table
from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Text

_FIELD = re.compile(r"\{(prompt|score)\}")


def is_template(x: Any) -> bool:
    return isinstance(x, str) and set(_FIELD.findall(x)) == {"prompt", "score"}


def add_targets(table: Table, template: str) -> None:
    """Makes two pairs of each: one that asks for the chosen response's score, and one for the rejected one's."""
    if table.layout != "preference pairs":
        raise UserError(f"data.target_template needs preference pairs with scores. {table.name} holds {table.layout}.")
    table.drop_identical(keep_tied=True)
    try:
        for row in table.specimens:
            table.scores(row)
    except UserError as error:
        raise UserError(f"data.target_template needs a score for each response. {error}") from error
    table.drop_tied(lambda row: "equal scores would give contradictory pairs" if margin(row.columns) == 0 else None)
    given = table.rows
    doubled = Lazy(lambda i: _asking(table, given[i // 2], template, i % 2), np.arange(2 * len(given)))
    table.rows, table.maybe_tied = doubled if table.digest else doubled[:], ()
    table.notes.append("each row that is kept gives two pairs, one for the score of each response")


def _asking(table: Table, row: Row, template: str, g: int) -> Row:
    try:
        prompts = [_with_target(row.prompt, template, score) for score in table.scores(row)]
    except ValueError as error:
        raise table.error(row, error) from error
    asking = dataclasses.replace(row, prompt=prompts[g], given_prompt=row.prompt, twin_prompt=prompts[1 - g])
    if not g:
        return asking
    columns = {key: _swapped(key, row.columns) for key in row.columns}
    return dataclasses.replace(asking, responses=row.responses[::-1], columns=columns, logged=row.logged[::-1])


def _with_target(prompt: Text, template: str, score: float) -> Text:
    """Of messages, the user's last one takes the target."""
    if isinstance(prompt, str):
        fields = {"prompt": prompt, "score": repr(score).removesuffix(".0")}
        return _FIELD.sub(lambda found: fields[found[1]], template)
    if (last := max((i for i, x in enumerate(prompt) if x["role"] == "user"), default=None)) is None:
        raise ValueError("the prompt has no message with the role 'user' to write the target score into")
    asking = prompt[last] | {"content": _with_target(prompt[last]["content"], template, score)}
    return [*prompt[:last], asking, *prompt[last + 1 :]]


def _swapped(key: Any, columns: dict[str, Any]) -> Any:
    """A column's value once chosen and rejected have changed places."""
    other = re.sub("chosen|rejected", lambda found: "chosen" if found[0] == "rejected" else "rejected", str(key))
    value = columns[key]
    if other != key and other in columns:
        return columns[other]
    is_per_response = isinstance(value, list) and len(value) == 2 and all(map(is_finite, value))
    return value[::-1] if is_per_response else value
