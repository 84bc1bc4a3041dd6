"""One call of a program, for a row or a step: its arguments, its limits, and the words for its failures."""

import asyncio
import collections
import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from jaxrl_lm.errors import UserError, describe_failure, summarize
from jaxrl_lm.rollouts._episode import Group
from jaxrl_lm.rollouts._lm import LM, SampleDefaults
from jaxrl_lm.rollouts._program import Program
from jaxrl_lm.rollouts._randomness import Key, at_place, current_place, derive, row_keys
from jaxrl_lm.rollouts._row import Row
from jaxrl_lm.rollouts._state import Draft

if TYPE_CHECKING:
    from jaxrl_lm.rollouts._session import Session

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

    async def run(self, defaults: SampleDefaults, check: Callable[[Any], T]) -> T:
        """What `check` makes of the program's result."""
        self.session.track(self)
        try:
            with at_place(self.key):
                return await self.call(self.program, LM(self, self.row, defaults), self._subject, check)
        finally:
            self.is_running = False

    async def call(self, program: Program, lm: LM, subject: Row | list[Row], check: Callable[[Any], T]) -> T:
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

    def _argument(self, name: str, lm: LM, subject: Row | list[Row]) -> Any:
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

    async def spawn(self, program: Program, rows: Sequence[Row], defaults: SampleDefaults) -> list[list[Group]]:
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
