"""Reads the column `answer`."""

import math
import numbers
from typing import Any

from jaxrl_lm.answers._final import MAX_CHARACTERS, marked_answer
from jaxrl_lm.answers._formulas import without_delimiters
from jaxrl_lm.answers._text import after_reasoning
from jaxrl_lm.errors import UserError


class LabelError(UserError):
    """A label that a checker cannot read. Scoring against it would call every answer wrong."""


def unreadable(label: Any, cause: str) -> LabelError:
    return LabelError(f"the answer {label!r:.80} {cause}")


def read_label(label: Any) -> str:
    """The answer that a label marks, as a completion would, or else the whole label."""
    if isinstance(label, bool) or not isinstance(label, str | numbers.Number):
        raise unreadable(label, "must be a text or a number. Name one with data.columns.answer=COLUMN or COLUMN.KEY")
    if isinstance(label, float) and not math.isfinite(label):
        raise unreadable(label, "is not finite")
    if isinstance(label, float) and not label.is_integer():
        return f"{label:.15g}"  # Without the noise of binary fractions, as in 0.1 + 0.2.
    text = after_reasoning(str(label))
    answer = marked_answer(text)
    if answer is None:
        answer = without_delimiters(text)
    if not answer:
        raise unreadable(label, "is empty or unfinished")
    if len(answer) > MAX_CHARACTERS:
        raise unreadable(label, r"is too long. Give the answer alone, or put it in \boxed{}")
    return answer
