"""The state of N continuations of each of B contexts, and control flow that works under `jit` and on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


class Continuations(NamedTuple):
    """Every array in it starts with the axes `[B, N]`."""

    tokens: Any  # [B, N, T] with 0 past each length
    logp: Any  # [B, N, T] under the distribution that each token was chosen from
    lengths: Any
    stopped: Any  # By a stop token. Filler rows are stopped from the start.
    limits: Any  # The most tokens that each may have.
    hidden: tuple[Any, ...] = ()  # For each model, `[B, N, width]` after the last token.
    tails: tuple[Any, ...] = ()  # For each model, the keys and values of the tokens.
    memory: Any = None  # The guide's.

    @property
    def finished(self) -> jax.Array:
        return self.stopped | (self.lengths >= self.limits)

    def bare(self) -> "Continuations":
        """Just the sequences."""
        return self._replace(hidden=(), tails=(), memory=None)

    def select(self, index: jax.Array) -> "Continuations":
        """The continuations at `[B, M]` indices."""

        def take(x: jax.Array) -> jax.Array:
            return jnp.take_along_axis(x, index.reshape(*index.shape, *[1] * (x.ndim - 2)), 1, mode="clip")

        return jax.tree.map(take, self)

    def repeat(self, count: int) -> "Continuations":
        """Each continuation `count` times in a row."""
        rows, size = self.lengths.shape
        return self.select(jnp.broadcast_to(jnp.arange(size * count) // count, (rows, size * count)))


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def while_loop(condition: Callable[[T], Any], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` under `jit`. Outside it, a Python loop, whose body may call a reward function on text."""
    if _is_traced(go_on := condition(state)):
        return jax.lax.while_loop(condition, body, state)
    while go_on:
        go_on = condition(state := body(state))
    return state


def cond(condition: Any, compute: Callable[[], T], otherwise: T) -> T:
    """`lax.cond`, likewise."""
    if _is_traced(condition):
        return jax.lax.cond(condition, compute, lambda: otherwise)
    return compute() if condition else otherwise
