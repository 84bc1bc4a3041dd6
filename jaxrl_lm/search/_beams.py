"""Searches that hold several sequences at once. Each gives its finished sequences with their scores, best first."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl_lm.errors import UserError
from jaxrl_lm.sampling import Continuations, Decoding, fold_each, while_loop
from jaxrl_lm.search._ranking import Ranking, empty_ranking, keep_best, spoil
from jaxrl_lm.search._settings import check_numbers

_State = tuple[
    Continuations, jax.Array, Ranking, jax.Array
]  # Prefixes, their scores, the finished ones, and `spoil`'s flags.
_AGGREGATES: dict[str, tuple[float, Callable[..., jax.Array]]] = {
    "last": (0.0, lambda _, x: x),
    "min": (jnp.inf, jnp.minimum),
    "product": (1.0, jnp.multiply),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class BestOfN:
    """Draws `n` responses and ranks them by the reward or the critic. Of equal scores, the first drawn wins."""

    n: int = 8

    def __post_init__(self) -> None:
        check_numbers(self)

    def _run(self, decoding: Decoding) -> Ranking:
        walk = decoding.sample(decoding.start(self.n), fold_each(decoding.keys, self.n), decoding.max_new_tokens)
        scores, order = jax.lax.top_k(decoding.scores(walk), self.n)
        return walk.bare().select(order), scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Beam:
    """Beam search. A response's score is its summed log-probability over `length ** length_penalty`.

    It stops only when no beam can still win, as transformers does with `early_stopping="never"`.
    """

    width: int = 4
    length_penalty: float = 0.0

    def __post_init__(self) -> None:
        check_numbers(self)

    def _run(self, decoding: Decoding) -> Ranking:
        start = decoding.start(self.width)

        def normalized(total: jax.Array, length: jax.Array | int) -> jax.Array:
            return total / jnp.float32(length) ** self.length_penalty

        def can_improve(state: _State) -> jax.Array:
            walk, totals, (_, best), _ = state
            bound = jnp.maximum(normalized(totals, walk.lengths + 1), normalized(totals, decoding.max_new_tokens))
            # A guide may add to a score, so then nothing bounds it.
            return (bound[:, 0] > (best[:, -1] if decoding.guide is None else -jnp.inf)).any()

        def step(state: _State) -> _State:
            walk, totals, ranking, broken = state
            logp, memory = decoding.log_probabilities(walk)
            broken |= (jnp.isnan(logp).any(-1) & (totals > -jnp.inf)).any(1)
            size, flat = logp.shape[-1], jnp.nan_to_num(totals[..., None] + logp, nan=-jnp.inf, neginf=-jnp.inf)
            # So many that `width` are left even if every stop token of every beam is among them.
            totals, index = jax.lax.top_k(
                flat.reshape(len(flat), -1), self.width * min(1 + len(decoding.stop_ids), size)
            )
            chosen = jnp.take_along_axis(logp.reshape(len(flat), -1), index, 1)
            grown = decoding.append(walk.bare().select(index // size), index % size, chosen, index >= 0)
            counts = grown.finished & (jnp.arange(index.shape[1]) < self.width)
            ranking = keep_best(ranking, grown, jnp.where(counts, normalized(totals, grown.lengths), -jnp.inf))
            totals, kept = jax.lax.top_k(jnp.where(grown.finished, -jnp.inf, totals), self.width)
            index, chosen = (jnp.take_along_axis(x, kept, 1) for x in (index, chosen))
            walk = walk._replace(memory=memory).select(index // size)
            return decoding.append(walk, index % size, chosen, index >= 0), totals, ranking, broken

        totals = jnp.where((jnp.arange(self.width) == 0) & ~start.stopped, jnp.float32(0), -jnp.inf)
        return spoil(
            *while_loop(can_improve, step, (start, totals, empty_ranking(start), jnp.zeros(len(totals), bool)))[2:]
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValueBeam:
    """Value-guided beam search (Snell et al., 2024, arXiv:2408.03314).

    Each of `width` prefixes is sampled one step further and rated. Finished ones are set aside, and the best
    `width / branch` of the others are copied `branch` times. A step has `block` tokens, or ends earlier at a token
    whose text contains `separator`. A prefix's score is the `last` of its steps' values, their `min` or their
    `product`, for which they must not be negative.
    """

    width: int = 16
    branch: int = 4
    block: int = 8
    separator: str | None = None
    aggregate: str = "last"

    def __post_init__(self) -> None:
        check_numbers(self)
        if self.width % self.branch:
            raise UserError(f"branch={self.branch} must divide width={self.width}.")
        if self.aggregate not in _AGGREGATES:
            raise UserError(f"aggregate must be one of {', '.join(_AGGREGATES)}, not {self.aggregate!r}.")
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise UserError(f"separator must be some text, not {self.separator!r}.")

    def _run(self, decoding: Decoding) -> Ranking:
        start, (first, combine) = decoding.start(self.width), _AGGREGATES[self.aggregate]

        def step(state: tuple[_State, jax.Array]) -> tuple[_State, jax.Array]:
            (before, scores, ranking, broken), number = state
            # Steps of uneven length can bring a slot back to a position, so each round then gets new random numbers.
            keys = jax.vmap(jax.random.fold_in, (0, None))(decoding.keys, number) if self.separator else decoding.keys
            walk = decoding.sample(before, fold_each(keys, self.width), self.block)
            new = decoding.scores(walk)
            unfit = jnp.isnan(new) | ((self.aggregate == "product") & (new < 0) & (new > -jnp.inf))
            broken |= (unfit & ~before.finished).any(1)
            scores = jnp.where(new == -jnp.inf, new, combine(scores, new))
            ranking = keep_best(ranking, walk, jnp.where(walk.finished & ~before.finished, scores, -jnp.inf))
            order = jnp.lexsort((-scores, walk.finished))
            left = jnp.maximum((~walk.finished).sum(1, keepdims=True), 1)
            index = jnp.take_along_axis(order, (jnp.arange(self.width) // self.branch) % left, 1)
            return (walk.select(index), jnp.take_along_axis(scores, index, 1), ranking, broken), number + 1

        scores = jnp.full(start.lengths.shape, first, jnp.float32)
        state = start, scores, empty_ranking(start), jnp.zeros(len(scores), bool)
        return spoil(*while_loop(lambda state: ~state[0][0].finished.all(), step, (state, jnp.int32(0)))[0][2:])
