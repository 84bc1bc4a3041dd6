"""Calls a reward function by TRL's convention, and checks what comes back."""

import contextlib
import copy
import inspect
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np

from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.hosts import is_sharing
from jaxrl_lm.judges._services import RewardContext
from jaxrl_lm.judges._shares import GROUP, start_share
from jaxrl_lm.judges._texts import completion_text, prompt_text
from jaxrl_lm.timeouts import TimeLimitExceeded, call_with_timeout, run_on_loop

TRL_KEYWORDS = ("prompts", "completions", "completion_ids")
TEXT_KEYWORDS = ("texts", "prompt_texts")
REWARD_KEYWORDS = (*TRL_KEYWORDS, *TEXT_KEYWORDS, "cut_off", "in_reasoning")
_SERVICES = ("trainer_state", "log_metric", "log_extra")


class Row(Protocol):
    prompt: Any
    columns: dict[str, Any]


class RewardFunction:
    """A reward function with the name that errors call it by. Its signature may ask for the data's `columns`.

    Each host calls it with its share of the groups, unless it is a model `on_mesh`, which they must run together.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        columns: Collection[str],
        data: str = "the data",
        *,
        timeout: float | None = None,
        given: Sequence[str] = REWARD_KEYWORDS,
        on_mesh: bool = False,
    ) -> None:
        self._fn, self.name, self._timeout, self.on_mesh = fn, name, timeout, on_mesh
        parameters = inspect.signature(fn).parameters.values()
        available = list(dict.fromkeys([*given, *columns, *_SERVICES]))
        for p in parameters:
            if p.name in given and p.name in columns and p.name not in TRL_KEYWORDS:
                raise self.error(f"takes {p.name}, which is both a keyword and a column of {data}. Rename the column.")
            if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in available:
                raise self.error(
                    f"takes {p.name}, which is not a column of {data}. It can take: {', '.join(available)}."
                )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.inputs = [key for key in available if takes_all or any(p.name == key for p in parameters)]
        self.offered_columns = set(columns) - set(given)
        self.columns = [p.name for p in parameters if p.name in self.offered_columns]
        self.is_async = inspect.iscoroutinefunction(fn)
        self._takes_groups = on_mesh and any(p.name == "groups" for p in parameters)

    def error(self, what: str) -> UserError:
        return UserError(f"The reward function {self.name} {what}")

    def score(
        self, rows: Sequence[Row], completions: Sequence[Any], ids: Sequence[Sequence[int]], **others: list[Any]
    ) -> np.ndarray:
        """Scores one completion of each row. `others` are further keywords, such as `cut_off`."""
        return self(self.arguments(rows, completions, ids) | others)

    def arguments(
        self,
        rows: Sequence[Row],
        completions: Sequence[Any],
        ids: Sequence[Sequence[int]],
        groups: Sequence[int] | None = None,
    ) -> dict[str, list[Any]]:
        """Text that answers messages becomes an assistant's message. By default a row's completions are a group."""
        inputs: dict[str, list[Any]] = {name: [row.columns.get(name) for row in rows] for name in self.inputs}
        inputs["prompts"], inputs["completion_ids"] = [row.prompt for row in rows], [list(x) for x in ids]
        inputs[GROUP] = list(groups or map(id, rows))
        inputs["texts"] = [completion_text(x) for x in completions]
        inputs["prompt_texts"] = []
        for prompt, run in itertools.groupby(inputs["prompts"]):
            inputs["prompt_texts"] += [prompt_text(prompt)] * len(list(run))
        inputs["cut_off"], inputs["in_reasoning"] = [False] * len(rows), [False] * len(rows)
        inputs["completions"] = [
            [{"role": "assistant", "content": x}] if isinstance(x, str) and not isinstance(row.prompt, str) else x
            for row, x in zip(rows, completions, strict=True)
        ]
        return inputs

    def __call__(self, inputs: Mapping[str, list[Any]], services: RewardContext | None = None) -> np.ndarray:
        """One float per completion, with NaN for a score that is missing."""
        return self.numbers(self.start(inputs, services or RewardContext())())

    def start(self, inputs: Mapping[str, list[Any]], services: RewardContext) -> Callable[[], list[Any]]:
        """Calls the function, and gives a way to wait for its list. An async one runs on meanwhile."""
        if self.on_mesh or not is_sharing():
            return self._start(inputs, services)
        return start_share(self._start, inputs, services)

    def _start(self, inputs: Mapping[str, list[Any]], services: RewardContext) -> Callable[[], list[Any]]:
        # Copies, so that a function which edits its arguments does not edit the data or the samples.
        keywords = {
            key: getattr(services, key) if key in _SERVICES else _copies(key, inputs[key])
            for key in self.inputs
            if key in inputs or key in _SERVICES
        }
        if self.on_mesh:
            keywords = {key: x for key, x in keywords.items() if key not in _SERVICES}
        if self._takes_groups:
            keywords["groups"] = inputs[GROUP]

        def wait() -> list[Any]:
            result = started
            if isinstance(result, Future):
                left = self._timeout and max(self._timeout - (time.monotonic() - begun), 0.1)
                with self._named():
                    try:
                        result = call_with_timeout(started.result, left)
                    finally:
                        started.cancel()
            try:
                if isinstance(result, str | Mapping):
                    raise TypeError
                result = list(result)
            except TypeError as error:
                raise self.error(f"must return a list, one entry per completion, not {result!r:.80}.") from error
            if len(result) != (count := len(inputs["completions"])):
                raise self.error(f"returned {len(result)} scores for {count} completions.")
            return result

        started = services.dispatch(self, keywords)
        begun = time.monotonic()
        return wait

    def call(self, keywords: Mapping[str, Any]) -> Any:
        """The function's result or, if that is awaitable, a future of it."""

        def call() -> Any:
            result = self._fn(**keywords)
            if inspect.isawaitable(result):
                return run_on_loop(result)
            return list(result) if isinstance(result, Iterator) else result

        with self._named():
            return call_with_timeout(call, self._timeout)

    def call_together(self, calls: Sequence[Mapping[str, list[Any]]]) -> list[list[Any]]:
        """The results of several calls of a model, which is given all their completions at once."""
        keywords = {key: [x for call in calls for x in call[key]] for key in calls[0]}
        if self._takes_groups:
            keywords["groups"] = [(i, group) for i, call in enumerate(calls) for group in call["groups"]]
        results = iter(self.call(keywords))
        return [list(itertools.islice(results, len(call["completions"]))) for call in calls]

    def numbers(self, result: Sequence[Any]) -> np.ndarray:
        try:
            if any(isinstance(x, str) for x in result):
                raise TypeError
            scores = np.array([np.nan if x is None else float(x) for x in result])
        except (TypeError, ValueError, OverflowError) as error:
            raise self.error(f"must return a list of numbers or None, not {result!r:.80}.") from error
        if (np.abs(scores) > np.finfo(np.float32).max).any():
            raise self.error("returned an infinite score. Use None for no score.")
        return scores.astype(np.float32)

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except TimeLimitExceeded as error:
            raise self.error(
                f"did not return within {self._timeout:g} seconds. If it is only slow, raise reward.timeout."
            ) from error
        except (Exception, SystemExit) as error:
            raise self.error(f"raised {describe_failure(error)}") from error


def _copies(key: str, values: Sequence[Any]) -> list[Any]:
    """Lists of ids are flat, and a deep copy would visit each token."""
    return list(map(list if key in ("completion_ids", "opponent_ids") else _copy, values))


def _copy(value: Any) -> Any:
    """A deep copy that is quick for messages."""
    if type(value) is list:
        return list(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(x) for key, x in value.items()}
    return value if type(value) in (str, int, float, bool) else copy.deepcopy(value)
