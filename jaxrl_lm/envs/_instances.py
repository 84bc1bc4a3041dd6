"""Runs each instance of an environment in a thread of its own, with a time limit on every call."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from jaxrl_lm.envs._interface import ResetArgs, ResetResult, StepResult, as_reset_result, as_reward, as_step_result
from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.timeouts import WATCHDOG, abandon_hung_code, run_on_loop

_AFTER_A_FAILURE = 2.0  # Seconds for an instance that is busy to return, so that it can be closed.


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """The user's class or factory, with the name that errors call it by."""

    make: Callable[[], Any]
    name: str
    timeout: float | None
    live: set["EnvWorker"] = dataclasses.field(default_factory=set, compare=False)  # Neither closed nor given up.


class EnvWorker:
    """One episode's environment. It stays in one thread, as a database connection must.

    `abort` ends the run from any thread. A call that is overdue needs it, since an async method may block the loop on
    which that call is awaited.
    """

    def __init__(self, maker: EnvFactory, problem: ResetArgs, abort: Callable[[BaseException], None]) -> None:
        self._maker, self._problem, self._abort = maker, problem, abort
        self._env: Any = None
        self._calls: queue.SimpleQueue[tuple[str, Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._deadline: int | None = None
        self.is_busy = False  # With a call other than `close`.
        self.closed: Future[None] = Future()
        maker.live.add(self)
        threading.Thread(target=self._serve, daemon=True).start()

    async def reset(self) -> ResetResult:
        """Makes the environment, and begins its episode."""
        await self._call("its constructor", self._make)
        for name in ("reset", "step"):
            if not callable(getattr(self._env, name, None)):
                raise UserError(f"The environment {self._maker.name} has no method {name}. See docs/environments.md.")
        seed, options = self._problem
        reset = functools.partial(self._env.reset, seed=seed, options=copy.deepcopy(dict(options)))
        opening: ResetResult = await self._call("reset", reset, as_reset_result)
        return opening

    async def step(self, action: str, is_last: bool = False) -> StepResult:
        """Answers a turn. If the last one leaves the episode unfinished, `out_of_turns` adds to its reward."""
        outcome: StepResult = await self._call("step", functools.partial(self._env.step, action), as_step_result)
        if is_last and not (outcome.terminated or outcome.truncated) and hasattr(self._env, "out_of_turns"):
            extra = await self._call("out_of_turns", self._env.out_of_turns, as_reward)
            return outcome._replace(reward=outcome.reward + extra)
        return outcome

    def close(self) -> None:
        """Has the thread close the environment, once it is free, and end. Any thread may ask, and more than once."""
        self._calls.put(None)

    def give_up(self) -> None:
        """Stops waiting for the call that is under way."""
        if self._deadline is not None:
            WATCHDOG.stop(self._deadline)
        self._maker.live.discard(self)
        abandon_hung_code()

    def error(self, what: str) -> UserError:
        """An error that names the environment and the seed."""
        return UserError(f"The environment {self._maker.name}, with seed {self._problem.seed}, {what}")

    async def _call(self, method: str, call: Callable[[], Any], check: Callable[[Any], Any] = lambda x: x) -> Any:
        future: Future[Any] = Future()
        self._calls.put((method, call, future))
        result = await asyncio.wrap_future(future)
        try:
            return check(result)
        except ValueError as error:
            raise self.error(f"gave a bad result from {method}: {error}.") from error

    def _make(self) -> None:
        self._env = resolve(self._maker.make())

    def _serve(self) -> None:
        for method, call, future in iter(self._calls.get, None):
            self.is_busy = True
            self._run(method, call, future)
            self.is_busy = False
        self._run("close", lambda: self._env.close() if hasattr(self._env, "close") else None, self.closed)
        self._maker.live.discard(self)

    def _run(self, method: str, call: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            with self._time_limit(method):
                result = resolve(call())
        except BaseException as error:
            cause = error if isinstance(error, UserError) else describe_failure(error)
            failure = self.error(f"failed in {method}: {cause}")
            failure.__cause__ = error
            future.set_exception(failure)
        else:
            future.set_result(result)

    @contextlib.contextmanager
    def _time_limit(self, method: str) -> Iterator[None]:
        if self._maker.timeout:
            self._deadline = WATCHDOG.start(self._maker.timeout, functools.partial(self._on_overdue, method))
        try:
            yield
        finally:
            if self._deadline is not None:
                WATCHDOG.stop(self._deadline)

    def _on_overdue(self, method: str) -> None:
        limit = f"{self._maker.timeout:g} seconds"
        self._abort(self.error(f"did not return from {method} within {limit}. If it needs longer, raise env.timeout."))
        self.give_up()
        for other in list(self._maker.live):  # If the loop is blocked, their programs cannot close them.
            other.close()


@contextlib.asynccontextmanager
async def open_workers(
    maker: EnvFactory, problem: ResetArgs, count: int, abort: Callable[[BaseException], None]
) -> AsyncIterator[list[EnvWorker]]:
    """`count` instances for one problem, which are closed however the block ends."""
    group = [EnvWorker(maker, problem, abort) for _ in range(count)]
    try:
        yield group
        for instance in group:
            instance.close()
        for instance in group:
            await asyncio.shield(asyncio.wrap_future(instance.closed))
    except BaseException:
        await _close_after_failure(maker, group)
        raise


async def _close_after_failure(maker: EnvFactory, group: Sequence[EnvWorker]) -> None:
    """Waits for those that can be closed. Their own failures are ignored, as the first is the one to report."""
    for instance in group:
        instance.close()
    patience = time.monotonic() + _AFTER_A_FAILURE
    for instance in group:
        while instance in maker.live:
            if instance.is_busy and time.monotonic() > patience:
                instance.give_up()
            with contextlib.suppress(asyncio.CancelledError):  # A run that ends may cancel a task several times.
                await asyncio.sleep(0.005)


def resolve(result: Any) -> Any:
    """The result of a function that may be async. This blocks, so it is for an environment's own thread."""
    return run_on_loop(result).result() if inspect.isawaitable(result) else result
