"""The interface of an environment, the checks of what it returns, and the worker that runs it under a time limit."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import math
import numbers
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl_lm.data import parse_text, short_repr
from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.models import Text, Tools
from jaxrl_lm.timeouts import Deadline, abandon_hung_code, run_on_loop

_CLOSE_GRACE_SECONDS = 2.0  # After a failure, the wait for a busy environment to return so that it can be closed.


class Environment(Protocol):
    """A text environment. Any class with these two methods is one; each episode gets an instance of its own.

    An observation is text or a list of `{role, content}` messages. The methods may be async. A method `close()`, if
    there is one, is called when its group has ended. A method `out_of_turns()`, if there is one, is called when
    `max_turns` cuts the episode off, and gives a reward to add to the last turn's.
    """

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[Text, dict[str, Any]]:
        """The first observation and `info`, which depend on the arguments alone.

        `options` has the columns of the data's row, and `held_out`. `info["tools"]` may list JSON schemas of tools.
        """

    def step(self, action: str) -> tuple[Text, float, bool, bool, dict[str, Any]]:
        """The next observation, the reward, `terminated`, `truncated` and `info`."""


class ResetArgs(NamedTuple):
    """The arguments of `reset`."""

    seed: int
    options: Mapping[str, Any]


def reset_args(row: Any, held_out: bool) -> ResetArgs:
    """Returns the arguments of `reset` for a row of the data. Without a column `seed`, rows count from seed 0."""
    columns, prompt = row.columns, row.prompt
    seed = row.number - 1 if columns.get("seed") is None else columns["seed"]
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**31:
        expected = "a whole number from 0 to 2**31 - 1"
        raise UserError(f"Row {row.number}: an environment's seed must be {expected}, not {seed!r:.40}.")
    return ResetArgs(int(seed), columns | ({"prompt": prompt} if prompt else {}) | {"held_out": held_out})


class ResetResult(NamedTuple):
    """The checked result of `reset`."""

    observation: Text
    tools: Tools
    runs_calls: bool = False  # Whether the environment parses tool calls with `find_calls`, as `Tools` does.


class TruncatedText(str):
    """The text of a turn that reached `max_new_tokens` before its stop token."""


class StepResult(NamedTuple):
    """The checked result of `step`."""

    observation: Text
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def numbers(self) -> dict[str, float]:
        """The entries of `info` that can be averaged."""
        return {name: float(x) for name, x in self.info.items() if _is_finite_number(x)}


def as_reset_result(result: Any) -> ResetResult:
    """Checks what `reset` returned. Like the other checks here, it raises ValueError with the cause."""
    observation, info = _unpack(result, "observation", "info")
    tools = info.get("tools")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)):
        raise ValueError(f"info['tools'] must be a list of JSON schemas, not {short_repr(tools)}")
    return ResetResult(_as_observation(observation), tools or None, bool(info.get("runs_calls")))


def _as_step_result(result: Any) -> StepResult:
    observation, reward, terminated, truncated, info = _unpack(result, *StepResult._fields)
    reward = _as_reward(reward)
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not isinstance(flag, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {short_repr(flag)}")
    is_absent = observation is None or (isinstance(observation, list) and not observation)
    observation = "" if terminated and is_absent else _as_observation(observation)
    return StepResult(observation, reward, bool(terminated), bool(truncated), dict(info))


def _as_reward(reward: Any) -> float:
    if not _is_finite_number(reward) or abs(reward) > float(np.finfo(np.float32).max):
        raise ValueError(f"the reward must be a finite number, not {short_repr(reward)}")
    return float(reward)


def _is_finite_number(x: Any) -> bool:
    """Returns whether `x` is a finite number or a boolean."""
    return isinstance(x, numbers.Real | np.bool_) and math.isfinite(x)


def _as_observation(value: Any) -> Text:
    observation = parse_text(value, "observation")
    for text in [observation] if isinstance(observation, str) else [x["content"] for x in observation]:
        text.encode()  # Half of a surrogate pair is no text to a tokenizer.
    return observation


def _unpack(result: Any, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ValueError(f"it must return ({', '.join(names)}), not {short_repr(result)}")
    if not isinstance(result[-1], Mapping):
        raise ValueError(f"info must be a dictionary, not {short_repr(result[-1])}")
    return result


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """The user's class or function that makes an environment, with its name for errors and the limit on each call."""

    make: Callable[[], Any]
    name: str
    timeout: float | None
    live: set["EnvWorker"] = dataclasses.field(default_factory=set, compare=False)  # Neither closed nor given up.


class EnvWorker:
    """Runs one episode's environment in a thread of its own, where it stays, as a database connection must.

    `abort` ends the run from any thread. A call that passes its time limit needs it, since an async method may block
    the loop on which that call is awaited.
    """

    def __init__(self, factory: EnvFactory, args: ResetArgs, abort: Callable[[BaseException], None]) -> None:
        self._factory, self._args, self._abort = factory, args, abort
        self._env: Any = None
        self._calls: queue.SimpleQueue[tuple[str, Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._deadline: Deadline | None = None
        self.is_busy = False  # Whether a call other than `close` is under way.
        self.closed: Future[None] = Future()
        factory.live.add(self)
        threading.Thread(target=self._serve, daemon=True).start()

    async def reset(self) -> ResetResult:
        """Makes the environment, and begins its episode."""
        await self._call("its constructor", self._make)
        for name in ("reset", "step"):
            if not callable(getattr(self._env, name, None)):
                raise UserError(f"The environment {self._factory.name} has no method {name}. See docs/environments.md.")
        seed, options = self._args
        reset = functools.partial(self._env.reset, seed=seed, options=copy.deepcopy(dict(options)))
        reset_result: ResetResult = await self._call("reset", reset, as_reset_result)
        return reset_result

    async def step(self, action: str, is_last: bool = False) -> StepResult:
        """Plays a turn. If the last one leaves the episode unfinished, `out_of_turns` adds to its reward."""
        result: StepResult = await self._call("step", functools.partial(self._env.step, action), _as_step_result)
        if is_last and not (result.terminated or result.truncated) and hasattr(self._env, "out_of_turns"):
            extra = await self._call("out_of_turns", self._env.out_of_turns, _as_reward)
            return result._replace(reward=result.reward + extra)
        return result

    def close(self) -> None:
        """Has the thread close the environment, once it is free, and end. Any thread may ask, and more than once."""
        self._calls.put(None)

    def give_up(self) -> None:
        """Stops waiting for the call that is under way."""
        self._cancel_deadline()
        self._factory.live.discard(self)
        abandon_hung_code()

    def error(self, what: str) -> UserError:
        """Returns an error that names the environment and the seed."""
        return UserError(f"The environment {self._factory.name}, with seed {self._args.seed}, {what}")

    async def _call(self, method: str, call: Callable[[], Any], check: Callable[[Any], Any] = lambda x: x) -> Any:
        future: Future[Any] = Future()
        self._calls.put((method, call, future))
        result = await asyncio.wrap_future(future)
        try:
            return check(result)
        except ValueError as error:
            raise self.error(f"gave a bad result from {method}: {error}.") from error

    def _make(self) -> None:
        self._env = await_if_needed(self._factory.make())

    def _serve(self) -> None:
        for method, call, future in iter(self._calls.get, None):
            self.is_busy = True
            self._run(method, call, future)
            self.is_busy = False
        self._run("close", lambda: self._env.close() if hasattr(self._env, "close") else None, self.closed)
        self._factory.live.discard(self)

    def _run(self, method: str, call: Callable[[], Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        if self._factory.timeout:
            self._deadline = Deadline(self._factory.timeout, functools.partial(self._on_timeout, method))
        try:
            future.set_result(await_if_needed(call()))
        except BaseException as error:
            cause = error if isinstance(error, UserError) else describe_failure(error)
            failure = self.error(f"failed in {method}: {cause}")
            failure.__cause__ = error
            future.set_exception(failure)
        finally:
            self._cancel_deadline()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()

    def _on_timeout(self, method: str) -> None:
        limit = f"{self._factory.timeout:g} seconds"
        self._abort(self.error(f"did not return from {method} within {limit}. If it needs longer, raise env.timeout."))
        self.give_up()
        for other in list(self._factory.live):  # If the loop is blocked, their programs cannot close them.
            other.close()


@contextlib.asynccontextmanager
async def open_workers(
    factory: EnvFactory, args: ResetArgs, count: int, abort: Callable[[BaseException], None]
) -> AsyncIterator[list[EnvWorker]]:
    """Starts `count` workers for one problem, and closes them however the block ends."""
    group = [EnvWorker(factory, args, abort) for _ in range(count)]
    try:
        yield group
        for worker in group:
            worker.close()
        for worker in group:
            await asyncio.shield(asyncio.wrap_future(worker.closed))
    except BaseException:
        await _close_after_failure(factory, group)
        raise


async def _close_after_failure(factory: EnvFactory, group: Sequence[EnvWorker]) -> None:
    """Closes the workers, and waits for those that are not stuck. Only the first failure is reported, not theirs."""
    for worker in group:
        worker.close()
    give_up_at = time.monotonic() + _CLOSE_GRACE_SECONDS
    for worker in group:
        while worker in factory.live:
            if worker.is_busy and time.monotonic() > give_up_at:
                worker.give_up()
            with contextlib.suppress(asyncio.CancelledError):  # A run that ends may cancel a task several times.
                await asyncio.sleep(0.005)


def await_if_needed(result: Any) -> Any:
    """Returns `result`, or waits for it if it is awaitable. This blocks, so it is for an environment's own thread."""
    return run_on_loop(result).result() if inspect.isawaitable(result) else result
