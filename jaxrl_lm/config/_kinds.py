"""What a config key accepts."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Kind:
    expected: str
    accepts: Callable[[Any], bool]
    is_text: bool = False  # On the command line, such a value is never read as a number.


@dataclasses.dataclass(frozen=True)
class Key:
    default: Any  # A key whose default is None also accepts None.
    kind: Kind
    may_change: bool = False


def is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real) and not isinstance(x, bool) and math.isfinite(x)


def _is_int(x: Any) -> bool:
    return is_number(x) and isinstance(x, numbers.Integral)


def one_of(*choices: str) -> Kind:
    return Kind(" or ".join(choices), lambda x: isinstance(x, str) and x in choices, is_text=True)


FLAG = Kind("true or false", lambda x: isinstance(x, bool))
COUNT = Kind("a whole number of at least 1", lambda x: _is_int(x) and x >= 1)
LENGTH = Kind("a whole number of at least 2", lambda x: _is_int(x) and x >= 2)
NATURAL = Kind("a whole number from 0 to 2**31 - 1", lambda x: _is_int(x) and 0 <= x < 2**31)
AXIS = Kind("a whole number of at least 1, or -1", lambda x: _is_int(x) and (x >= 1 or x == -1))
POSITIVE = Kind("a number above 0", lambda x: is_number(x) and x > 0)
NOT_NEGATIVE = Kind("a number of at least 0", lambda x: is_number(x) and x >= 0)
SHARE = Kind("a number from 0 to 1", lambda x: is_number(x) and 0 <= x <= 1)
AMOUNT = Kind("a whole number of rows, or a share below 1", lambda x: COUNT.accepts(x) or (is_number(x) and 0 < x < 1))
RATE = Kind("a number of at least 0, or a schedule", lambda x: callable(x) or NOT_NEGATIVE.accepts(x))
WEIGHT = Kind("a number or a schedule", lambda x: callable(x) or is_number(x))
SECONDS = Kind("seconds above 0, or None", lambda x: x is None or (POSITIVE.accepts(x) and x < 1e8))
IDS = Kind("a list of token ids", lambda x: isinstance(x, list | tuple) and all(map(NATURAL.accepts, x)))
TEXT = Kind("text", lambda x: isinstance(x, str), is_text=True)
NAME = Kind("a name", lambda x: isinstance(x, str) and x.isidentifier(), is_text=True)
NAMES = Kind(
    "a list of names, or names with commas between them",
    lambda x: isinstance(x, str | list | tuple) and len(x) > 0 and all(isinstance(name, str) for name in x),
    is_text=True,
)
MODEL = Kind("a folder or a hub name", lambda x: isinstance(x, str | os.PathLike) and x != "", is_text=True)
DATA = Kind(
    "a file, a glob, hf:NAME, tfds:NAME or a list of rows",
    lambda x: isinstance(x, os.PathLike | Iterable) and not isinstance(x, Mapping),
    is_text=True,
)
FUNCTION = Kind("FILE.py:NAME, module:NAME or a function", lambda x: isinstance(x, str) or callable(x), is_text=True)
