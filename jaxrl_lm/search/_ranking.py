"""The best finished sequences that a search has found for each prompt."""

import jax
import jax.numpy as jnp

from jaxrl_lm.sampling import Continuations

Ranking = tuple[Continuations, jax.Array]  # Sequences and their `[B, N]` scores, best first.


def keep_best(ranked: Ranking, new: Continuations, scores: jax.Array) -> Ranking:
    """Merges sequences into a ranking of fixed size. Of equal scores, the earlier comes first."""
    both = jax.tree.map(lambda *x: jnp.concatenate(x, 1), ranked[0], new.bare())
    scores, index = jax.lax.top_k(jnp.concatenate([ranked[1], scores], 1), ranked[1].shape[1])
    return both.select(index), scores


def spoil(ranked: Ranking, broken: jax.Array) -> Ranking:
    """Makes the best score NaN for the `[B]` prompts whose search met a bad number, which a ranking would hide."""
    return ranked[0], jnp.where(broken[:, None], jnp.nan, ranked[1])


def empty_ranking(walk: Continuations) -> Ranking:
    return walk.bare(), jnp.full(walk.lengths.shape, -jnp.inf, jnp.float32)
