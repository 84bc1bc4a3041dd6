"""How `generate` and `evaluate` get from rows to responses."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxrl_lm.api._arguments import check
from jaxrl_lm.api._raters import as_list, check_plan, load_critics
from jaxrl_lm.config import COUNT, IDS, LENGTH, NATURAL, NOT_NEGATIVE, Kind, is_number
from jaxrl_lm.data import DataRow, Example, Table, encode, read_table
from jaxrl_lm.errors import UserError, say
from jaxrl_lm.runtime import Model, check_context, check_stop_ids, on_cpu, power_of_two, round_up
from jaxrl_lm.sampling import DrawSettings, Engine, Request, Sample, check_allowed
from jaxrl_lm.search import Search, Searcher, without_trace_cache

TOP_P = Kind("above 0 and at most 1", lambda x: is_number(x) and 0 < x <= 1)
_STRINGS = Kind(
    "a list of strings that are not empty",
    lambda x: isinstance(x, list | tuple) and all(isinstance(text, str) and text for text in x),
)
_KEY = Kind("one JAX random key, as jax.random.key(0) gives", lambda x: _is_key(x))
BATCH_SIZE = 16
_SHORTEST_LIMIT = 256  # Engines are compiled for limits that are powers of two, from this one on.
# From a batch's rows, the place of each response's row and the responses' tokens, to `[responses, objectives]`.
Rate = Callable[[Sequence[DataRow], Sequence[int], Sequence[Sequence[int]]], np.ndarray]


class Decoded(NamedTuple):
    """The responses to a batch of examples."""

    examples: Sequence[Example]
    samples: list[list[Sample]]
    scores: np.ndarray | None = None  # A search's.


@dataclasses.dataclass(frozen=True)
class DecodingOptions:
    """The arguments of `generate` of the same names, and the limit on a prompt with its response."""

    samples: int = 1
    max_new_tokens: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    stop_ids: Sequence[int] | None = None
    seed: int = 0
    batch_size: int | None = None
    search: Search | None = None
    guide: Callable[..., Any] | None = None
    critic: Any = None
    max_length: int | None = None
    stop: Sequence[str] = ()
    allowed: Sequence[int] | None = None
    key: jax.Array | None = None

    @property
    def truncates(self) -> bool:
        return self.top_k is not None or self.top_p is not None

    def prompts_at_once(self, model: Model, prompts: int) -> int:
        """`batch_size`. By default an accelerator is offered all the prompts, and its memory bounds the slots."""
        is_plain = not (self.search or self.guide or on_cpu(model.mesh))
        return self.batch_size or (power_of_two(prompts, BATCH_SIZE) if is_plain else BATCH_SIZE)

    def check(self, rewards: Sequence[Any]) -> None:
        """`rewards` are those that the search or the guide will get."""
        check(COUNT, **{name: getattr(self, name) for name in ("samples", "max_new_tokens", "top_k", "batch_size")})
        check(LENGTH, max_length=self.max_length)
        check(NOT_NEGATIVE, temperature=self.temperature)
        check(TOP_P, top_p=self.top_p)
        check(NATURAL, seed=self.seed)
        check(IDS, stop_ids=self.stop_ids)
        check(_STRINGS, stop=self.stop)
        check(_KEY, key=self.key)
        if self.key is not None and self.seed:
            raise UserError("seed would have no effect beside key. Remove one of them.")
        if self.stop and (self.search or rewards):
            raise UserError(
                "stop cannot be combined with a search or a reward, which rate whole responses. Use stop_ids."
            )
        critics, greedy = as_list(self.critic), self.temperature == 0
        check_plan(self.search, self.guide, critics, rewards, truncates=self.truncates, greedy=greedy)

    def encode(self, table: Table, model: Model) -> list[Example]:
        examples = encode(table, model.tokenizer, self.room(model), group_size=0)
        if table.truncated or table.dropped or table.left_out:
            say(table.summary())
        return examples

    def batches(
        self, model: Model, examples: Sequence[Example], rate: Rate | None, repeats: int = 1
    ) -> Iterator[Decoded]:
        """The responses in order. Each batch comes `repeats` times, with new random numbers.

        An example's responses do not depend on the others.
        """
        check_allowed(self.allowed, model.decoder.config.vocab_size)
        width = min(round_up(max(len(example.group.prompt) for example in examples), 16), self.room(model))
        critics = load_critics(as_list(self.critic), model, width + self.max_new_tokens)
        guide, critics = without_trace_cache(self.guide), list(map(without_trace_cache, critics))
        root = self._root_key()
        keys = [root, *(jax.random.fold_in(root, 2**31 + i) for i in range(1, repeats))]
        # A guide is shown its prompts in order, each with its samples. Only stop strings need the scheduler.
        if self.search or (guide is not None and not self.stop):
            return self._search(model, guide, critics, examples, keys, width, rate)
        engine = self._engine(model, guide, critics, len(examples), width)
        return (Decoded(examples, self._sample(engine, examples, key)) for key in keys)

    def _engine(self, model: Model, guide: Any, critics: Sequence[Any], prompts: int, width: int) -> Engine:
        max_length = min(
            power_of_two(width + self.max_new_tokens, _SHORTEST_LIMIT), model.decoder.config.context_length
        )
        # A CPU gains little from more than a few groups at once.
        size = self.prompts_at_once(model, prompts)
        wanted = max(size, self.samples * (1 if self.batch_size else 4)) if on_cpu(model.mesh) else size * self.samples
        if guide is not None:  # A guide may multiply the work of every slot.
            wanted = min(wanted, power_of_two(prompts * self.samples, 1))
        return Engine(
            model,
            sequences=wanted,
            max_length=max_length,
            stop_ids=check_stop_ids(model, self.stop_ids),
            guide=guide,
            critics=critics,
            max_new_tokens=self.max_new_tokens,
        )

    def _sample(self, engine: Engine, examples: Sequence[Example], key: jax.Array) -> list[list[Sample]]:
        options = self.max_new_tokens, self.temperature, self.top_k, self.top_p, self.stop, self.allowed
        for number, example in enumerate(examples):
            high, low = jax.random.key_data(jax.random.fold_in(key, number)).tolist()
            engine.submit(number, Request(example.group.prompt, (high, low), self.samples, *options))
        done: dict[Any, list[Sample]] = {}
        with tqdm(total=len(examples), unit="prompt", delay=5, leave=False) as progress:
            while engine.busy:
                finished = engine.tick()
                done.update(finished)
                progress.update(len(finished))
        return [done[number] for number in range(len(examples))]

    def _search(
        self,
        model: Model,
        guide: Any,
        critics: Sequence[Any],
        examples: Sequence[Example],
        keys: Sequence[jax.Array],
        width: int,
        rate: Rate | None,
    ) -> Iterator[Decoded]:
        size = min(self.prompts_at_once(model, len(examples)), len(examples))
        searcher = Searcher(
            model,
            self.search,
            guide,
            critics,
            DrawSettings.of(model.decoder.config.vocab_size, self.temperature, self.top_k, self.top_p, self.allowed),
            shape=(size, width),
            samples=self.samples,
            max_new_tokens=self.max_new_tokens,
            stop_ids=check_stop_ids(model, self.stop_ids),
            has_reward=rate is not None,
        )
        for first in tqdm(range(0, len(examples), size), unit="batch", delay=5, leave=False):
            chunk = examples[first : first + size]
            prompts = [x.group.prompt for x in chunk]
            reward = functools.partial(rate, [x.row for x in chunk]) if rate else None
            for key in keys:
                yield Decoded(chunk, *searcher(prompts, key, first, reward))

    def _root_key(self) -> jax.Array:
        """The key as a threefry key, which is what the engine takes."""
        key = jax.random.key(self.seed) if self.key is None else self.key
        data = jax.random.key_data(key)
        if data.shape != (2,):
            data = jax.random.bits(key, (2,), np.uint32)
        return jax.random.wrap_key_data(jax.device_get(data), impl="threefry2x32")

    def room(self, model: Model) -> int:
        """The most tokens that a prompt may have."""
        limit = check_context(model, self.max_length, default=model.decoder.config.context_length)
        if limit <= self.max_new_tokens:
            bound = f"max_length={limit}" if self.max_length else f"the model's context of {limit} tokens"
            raise UserError(f"max_new_tokens must be below {bound}.")
        return limit - self.max_new_tokens


def _is_key(x: Any) -> bool:
    if not isinstance(x, jax.Array):
        return False
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.shape == ()
    return x.shape == (2,) and x.dtype == np.uint32


def read_prompts(data: Any, columns: Mapping[str, str] | None, chat: bool | None) -> Table:
    """Reads a data set by its name, or a list of texts, of conversations or of rows."""
    if not isinstance(data, str | os.PathLike):
        data = [x if isinstance(x, Mapping) else {"prompt": x} for x in data]
    return read_table(data, "prompts", columns, chat=chat, sampling=True)
