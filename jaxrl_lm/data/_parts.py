"""What all readers share: where a record came from, and the limits on its size."""

import array
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, TextIO

from jaxrl_lm.errors import UserError

MAX_CHARACTERS = 16 * 2**20
MAX_DEPTH = 32
TOO_LONG = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_DEPTH} levels"
NOT_TEXT = "the text is not valid UTF-8, nor UTF-16. Save the file as UTF-8"
BLANK = " \t\n\r\ufeff\x1a\xa0\u200b"
# Bytes that cannot be decoded are read as one of these, so that the error can name their line.
SURROGATE = re.compile("[\ud800-\udfff]")

Records = Iterator[tuple[int, Any]]  # Each with its number, from 1.


@dataclasses.dataclass(eq=False)
class Part:
    """One file, data set or list. Its reader fills in `unit`, `lines` and `notes`."""

    name: str
    unit: str = "row"  # What the numbers of its records count.
    lines: Any = dataclasses.field(default_factory=lambda: array.array("q"))  # Where the rows of a JSON file begin.
    notes: list[str] = dataclasses.field(default_factory=list)
    offset: int = 0  # The last number of the parts before it.

    def error(self, number: int, cause: object) -> UserError:
        place = (
            f"line {self.lines[number - 1]} (row {number})" if number <= len(self.lines) else f"{self.unit} {number}"
        )
        return UserError(f"{self.name}, {place}: {cause}.")


def read_lines(file: TextIO, part: Part) -> Iterator[str]:
    """Only LF, CR and CRLF end a line. `str.splitlines` would also split at U+2028, which strings may hold."""
    part.unit = "line"
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 3), ""), 1):
        if len(line) > MAX_CHARACTERS and len(line.rstrip("\r\n")) > MAX_CHARACTERS:
            raise part.error(number, TOO_LONG)
        if _has_surrogate(line):
            raise part.error(number, NOT_TEXT)
        yield line


def check_value(value: Any, depth: int = 1) -> int:
    """The size of `value`. Raises ValueError if it is too large or deep, or holds a string that is not Unicode text."""
    if isinstance(value, str):
        if _has_surrogate(value):
            raise ValueError("a string holds half of a surrogate pair, which is not text")
        return len(value)
    size = len(value) if isinstance(value, bytes) else 1
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            size += check_value(item, depth + 1) or 1
            if size > MAX_CHARACTERS:
                raise ValueError(TOO_LONG)
    return size


def _has_surrogate(text: str) -> bool:
    """Many times faster than a search for one."""
    try:
        return not (text.isascii() or text.encode())
    except UnicodeEncodeError:
        return True
