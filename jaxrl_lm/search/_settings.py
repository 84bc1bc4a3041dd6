"""Checks the settings of a search or a guide."""

import dataclasses
import math
import numbers
from typing import Any

from jaxrl_lm.errors import UserError


def check_numbers(settings: Any, may_be_zero: tuple[str, ...] = ()) -> None:
    """A field of type `int` is a count of at least 1, and one of type `float` a finite number."""
    for field in dataclasses.fields(settings):
        value, least = getattr(settings, field.name), int(field.name not in may_be_zero)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        name = f"{field.name} of {type(settings).__name__}"
        if field.type is int and not (is_number and isinstance(value, numbers.Integral) and int(value) >= least):
            raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        if field.type is float and not is_number:
            raise UserError(f"{name} must be a number, not {value!r}.")
