"""A rollout program with its hyperparameters, and checks of what it takes and returns."""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxrl_lm.errors import UserError, did_you_mean, is_library
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.signatures import EMPTY, split_signature

INPUTS = ("row", "rows", "lm", "step", "rng", "held_out", "state", "memory")


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`values` are the hyperparameters that are set. One that is a `Program` can be run on other hosts."""

    fn: Callable[..., Any]
    values: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    label: str | None = None  # What errors call a user's program. A built-in one has none, and no limits.

    def __post_init__(self) -> None:
        for name, default in self.inputs.items():
            if name not in INPUTS:
                hint = (
                    did_you_mean(name, INPUTS) if default is EMPTY else " If it is a hyperparameter, put a * before it."
                )
                raise UserError(f"{self} takes {name}.{hint} A program can take: {', '.join(INPUTS)}.")
        if ("row" in self.inputs) == ("rows" in self.inputs):
            raise UserError(f"{self} must take either row, or rows to see the whole step.")

    def __str__(self) -> str:
        return f"The rollout program {self.label or getattr(self.fn, '__name__', type(self.fn).__name__)}"

    @functools.cached_property
    def _signature(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return split_signature(self.fn, str(self))

    @property
    def inputs(self) -> dict[str, Any]:
        return self._signature[0]

    @property
    def is_by_row(self) -> bool:
        return "row" in self.inputs

    def hyperparameters(self, step: int) -> dict[str, Any]:
        """Their values after `step` steps. A function is a schedule where the default is a number."""
        defaults = self._signature[1]
        return {
            name: float(x(step)) if callable(x) and isinstance(defaults.get(name), int | float) else x
            for name, x in self.values.items()
        }

    def parts(self) -> Iterator["Program"]:
        """This program and those among its hyperparameters, in the same order on every host."""
        yield self
        for value in self.values.values():
            if isinstance(value, Program):
                yield from value.parts()

    @functools.cached_property
    def keywords(self) -> set[str]:
        """The strings in its code, such as the roles that it names."""
        return {x for x in _constants(self.fn) if isinstance(x, str)} | self.keyword_arguments

    @functools.cached_property
    def keyword_arguments(self) -> set[str]:
        """The names by which its code passes arguments, such as the arrays that it sets. Code holds them in tuples."""
        return {x for names in _constants(self.fn) if isinstance(names, tuple) for x in names if isinstance(x, str)}


def _constants(program: Callable[..., Any]) -> Iterator[Any]:
    """The constants in a function's code, and in that of the user's functions that it refers to."""
    function = inspect.unwrap(getattr(program, "func", program))
    functions = [function if inspect.isroutine(function) else type(function).__call__]
    for function in functions:  # The list grows.
        codes = [function.__code__] if hasattr(function, "__code__") else []
        for code in codes:
            yield from code.co_consts
            codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        referred = [function.__globals__.get(name) for code in codes for name in code.co_names]
        with contextlib.suppress(ValueError):  # A cell may not be filled yet.
            referred += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
        own = (x for x in referred if inspect.isfunction(x) and not is_library(x.__code__.co_filename))
        functions += [x for x in dict.fromkeys(own) if x not in functions]


def as_groups(result: Any) -> list[Group]:
    """What a program returned, as a list of groups. An empty one is left out."""
    if _is_group(result):
        result = [result]
    if not (isinstance(result, list | tuple) and all(map(_is_group, result))):
        raise UserError(
            f"It must return a list of episodes, a list of such groups or an empty list, not {result!r:.80}."
            + (" Is an await missing?" if "coroutine object" in f"{result!r:.200}" else "")
        )
    return [x if isinstance(x, Group) else Group(x) for x in result if len(x)]


def _is_group(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, Episode) for x in value)
