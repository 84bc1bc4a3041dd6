"""A rollout program with its hyperparameters, and checks of what it takes and returns."""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import inspect
import itertools
import struct
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.errors import UserError, describe_failure, did_you_mean, is_library, summarize
from jaxrl_lm.rollouts._episode import Episode, Group
from jaxrl_lm.rollouts._row import Row
from jaxrl_lm.rollouts._state import Draft
from jaxrl_lm.signatures import EMPTY, split_signature

if TYPE_CHECKING:
    from jaxrl_lm.rollouts._lm import LM, SampleDefaults
    from jaxrl_lm.rollouts._session import Session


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


Key = tuple[int, int]  # The data of a threefry key.
_AT_ONCE = 64
_fold_each = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def as_key(key: jax.Array) -> Key:
    first, second = np.asarray(jax.random.key_data(key)).tolist()[-2:]
    return first, second


def row_keys(key: Key, first: int, count: int) -> list[Key]:
    """`jax.random.fold_in` of `count` indices from `first` on."""
    root = jax.random.wrap_key_data(jnp.array(key, np.uint32), impl="threefry2x32")
    keys: list[Key] = []
    for start in range(first, first + count, _AT_ONCE):
        folded = _fold_each(root, np.arange(start, start + _AT_ONCE, dtype=np.uint32))
        keys += map(tuple, np.asarray(jax.random.key_data(folded)).tolist())
    return keys[:count]


def derive(key: Key, *labels: str | int) -> Key:
    """An independent key for each list of labels."""
    return struct.unpack("<II", hashlib.blake2b(repr((key, labels)).encode(), digest_size=8).digest())


class Place:
    """A task's key, and its counts of the calls and tasks that it has made."""

    def __init__(self, key: Key, is_fixed: bool = True) -> None:
        self.key, self.is_fixed = key, is_fixed
        self._counts: collections.Counter[str] = collections.Counter()

    def take(self, kind: str, count: int = 1) -> int:
        """The number of the next call of a kind, from 0."""
        self._counts[kind] += count
        return self._counts[kind] - count

    def next_key(self, kind: str) -> Key:
        """The key of the next call of a kind. The first sample has the task's own, as in `generate`."""
        number = self.take(kind)
        return self.key if (kind, number) == ("sample", 0) else derive(self.key, kind, number)


_PLACE: contextvars.ContextVar[Place] = contextvars.ContextVar("place")


def current_place() -> Place:
    place = _PLACE.get()
    if not place.is_fixed:
        raise UserError(
            "asyncio.as_completed starts coroutines in an order that varies, so their samples would vary too. "
            "Give it tasks from asyncio.create_task, or use asyncio.gather."
        )
    return place


@contextlib.contextmanager
def at_place(key: Key) -> Iterator[None]:
    token = _PLACE.set(Place(key))
    try:
        yield
    finally:
        _PLACE.reset(token)


def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A task factory that gives each task of a program a place below its parent's.

    Tasks are counted by the name of their function. Those that an HTTP client starts now and then thus shift no others.
    """
    if (parent := _PLACE.get(None)) is not None:
        context = (options.get("context") or contextvars.copy_context()).copy()
        key = parent.next_key(f"task {getattr(coroutine, '__name__', '')}")
        context.run(_PLACE.set, Place(key, parent.is_fixed and not _is_called_by_as_completed()))
        options["context"] = context
    return asyncio.Task(coroutine, loop=loop, **options)


def _is_called_by_as_completed() -> bool:
    """It puts its coroutines into a set, which orders them by their addresses."""
    frames = itertools.islice(traceback.walk_stack(None), 7)
    return any(frame.f_code.co_qualname.startswith(("as_completed", "_AsCompletedIterator")) for frame, _ in frames)


T = TypeVar("T")
_HOW_TO_END = "A loop must stop at an episode whose stop_reason is token. If it does end, raise rollout.max_calls."


class ProgramError(UserError):
    """A failure whose message names the program and the row."""


class Job:
    """Runs on the programs' event loop. `order` is its place among the jobs of a step."""

    def __init__(self, session: "Session", program: Program, subject: Row | list[Row], key: Key, order: int) -> None:
        self.session, self.program, self.key, self.order = session, program, key, order
        self._subject = subject
        self.row = subject if isinstance(subject, Row) else None
        self.rows: list[Row] = []
        self._rows_by_text: dict[str, list[Row]] = collections.defaultdict(list)
        self.add_rows([subject] if isinstance(subject, Row) else subject)
        self._size = max(len(self.rows), 1)
        self.lacks_judge = False  # Whether it called `lm.score` in a run without a reward.
        self.draft: Draft | None = None
        self.is_running = True
        self._pending: set[object] = set()  # What it is waiting for from `lm`.
        self._last_active = time.monotonic()
        self._calls = 0
        self._user_program = next((x for x in program.parts() if x.label), None)

    async def run(self, lm: "LM", check: Callable[[Any], T]) -> T:
        """Runs the job's program under the job's key, and returns `check` of its result."""
        self.session.track(self)
        try:
            with at_place(self.key):
                return await self.call(self.program, lm, self._subject, check)
        finally:
            self.is_running = False

    async def call(self, program: Program, lm: "LM", subject: Row | list[Row], check: Callable[[Any], T]) -> T:
        """Calls a program within this job."""
        try:
            arguments = [self._argument(name, lm, subject) for name in program.inputs]
            result = program.fn(*arguments, **program.hyperparameters(self.session.inputs.step))
            result = await result if inspect.isawaitable(result) else result
            try:
                return check(result)
            except UserError as error:
                raise self.error(f"gave a bad result: {error}", program) from error
        except ProgramError:
            raise
        except UserError as error:
            if not program.label:
                raise
            raise self.error(f"failed: {error}{_line_of(error)}", program) from error
        except (Exception, SystemExit) as error:
            hint = (
                ". The run has no reward, so lm.score gave none." if self.lacks_judge and "None" in str(error) else ""
            )
            raise self.error(f"raised {describe_failure(error)}{hint}", program) from error

    def row_with_prompt(self, prompt: Any) -> Row | None:
        """The one row of this job that has this prompt."""
        alike = self._rows_by_text.get(_last_text(prompt), []) if isinstance(prompt, str | list) else []
        found = [row for row in alike if row._prompt == prompt]
        return found[0] if len(found) == 1 else None

    def add_rows(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        for row in rows:
            self._rows_by_text[_last_text(row._prompt)].append(row)

    def _argument(self, name: str, lm: "LM", subject: Row | list[Row]) -> Any:
        inputs = self.session.inputs
        if name == "rng":
            return np.random.default_rng(current_place().next_key("rng"))
        if name == "state":
            self.draft = Draft(inputs.state) if self.draft is None else self.draft
            return self.draft
        if name == "memory":
            return jax.tree.map(np.asarray, inputs.memory)
        if name == "rows":
            return list(subject)  # type: ignore[arg-type]
        return {"row": subject, "lm": lm, "step": inputs.step, "held_out": inputs.held_out}[name]

    def count_call(self) -> None:
        """Stops a program that calls `lm` without end."""
        self.session.track(self)
        self._calls += 1
        limit = self.session.settings.max_calls * self._size
        if self._user_program and self._calls > limit:
            error = self.error(f"has called lm {limit} times. {_HOW_TO_END}")
            self.session.fail(error)  # The program's loop may catch every exception.
            raise error

    async def wait(self, future: Future[T]) -> T:
        """Awaits work that the session does. Meanwhile the program does not count as hanging."""
        self.count_call()
        self._pending.add(future)
        future.add_done_callback(self._finish_waiting)
        return await asyncio.wrap_future(future)

    def _finish_waiting(self, work: object) -> None:
        self._last_active = time.monotonic()
        self._pending.discard(work)

    async def spawn(self, program: Program, rows: Sequence[Row], defaults: "SampleDefaults") -> list[list[Group]]:
        """Runs a program for each row as a job of its own, on any host."""
        place = current_place()
        first = place.take("rows", len(rows))
        keys = row_keys(place.key if self.row is None else derive(place.key, "rows"), first, len(rows))
        futures = [
            self.session.start(program, row, key, order, defaults)
            for order, (row, key) in enumerate(zip(rows, keys, strict=True), first)
        ]
        return await asyncio.gather(*map(self.wait, futures))

    def is_hanging(self, now: float) -> bool:
        """Whether a user's program has gone too long without a call of `lm`."""
        timeout = self.session.settings.timeout
        is_idle = self.is_running and not self._pending
        return bool(self._user_program and timeout and is_idle and now - self._last_active > timeout)

    def error(self, what: str, program: Program | None = None) -> ProgramError:
        numbers = [str(x.number) for x in self.rows]
        rows = f"row {numbers[0]}" if len(numbers) == 1 else f"rows {', '.join(numbers[:8])}"
        more = " and more" if len(numbers) > 8 else ""
        when = " in an evaluation" if self.session.inputs.held_out else ""
        return ProgramError(f"{program or self._user_program or self.program}, on {rows}{more}{when}, {what}")


def _last_text(prompt: str | list[Any]) -> str:
    """A text that equal prompts share, and few others."""
    if isinstance(prompt, str):
        return prompt
    return str(prompt[-1].get("content")) if prompt and isinstance(prompt[-1], dict) else ""


def _line_of(error: BaseException) -> str:
    """The place in the user's code where an error arose, in brackets."""
    return describe_failure(error).removeprefix(summarize(error))
