"""Value targets and advantages that treat a whole turn as one decision. All arrays are `[B, G, T]`."""

import jax
import jax.numpy as jnp

from jaxrl_lm.advantages._critics import lambda_return
from jaxrl_lm.mdp import check_range, ends_turn, next_value, token_mean, turn_sum


def turn_lambda_return(
    reward: jax.Array,
    value: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: float = 0.95,
    lam: float = 0.95,
    bootstrap: bool = False,
) -> jax.Array:
    """`lambda_return` with `gamma` between turns and no discount within one (Wen et al., 2024, arXiv:2405.15821).

    So the worth of a turn does not depend on how many tokens spell it. `lam` still applies at every token.

    >>> reward, turn = jnp.array([[[0.0, 1.0, 0.0, 4.0]]]), jnp.array([[[0, 0, 1, 1]]])
    >>> turn_lambda_return(reward, 0 * reward, turn, turn >= 0, gamma=0.5, lam=1.0).tolist()
    [[[3.0, 3.0, 4.0, 4.0]]]
    """
    check_range(0, 1, gamma=gamma)
    discount = jnp.where(ends_turn(turn, mask), gamma, 1.0)
    return lambda_return(reward, value, mask, terminated, bootstrap_value, gamma=discount, lam=lam, bootstrap=bootstrap)


def empg(
    advantage: jax.Array,
    entropy: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    *,
    k: float = 1.0,
    next_k: float = 1.0,
    zeta: float = 0.05,
) -> jax.Array:
    """Entropy-Modulated Policy Gradients (Wang et al., 2025, arXiv:2509.09265), for `stages.advantage_1`.

    With `n_j` the mean entropy of turn j, scaled to [0, 1] over the batch's turns, that turn gets
    `A exp(-k n_j) / mean exp(-k n) + zeta exp(-next_k n_{j+1})`, less the mean of this over the turns. An episode's
    last turn has no second term.
    """
    check_range(0, k=k, next_k=next_k, zeta=zeta)
    ends, lengths = ends_turn(turn, mask), jnp.maximum(turn_sum(jnp.ones(mask.shape), turn, mask), 1)
    mean = turn_sum(entropy, turn, mask) / lengths
    above = jnp.where(mask, mean - mean.min(where=ends, initial=jnp.inf), 0)
    scaled = above / (above.max() + 1e-8)
    confidence = jnp.exp(-k * scaled)
    bonus = turn_sum(jnp.where(ends, next_value(jnp.exp(-next_k * scaled), mask), 0), turn, mask)
    shaped = jnp.where(mask, advantage * confidence / token_mean(confidence, ends) + zeta * bonus, 0)
    return jnp.where(mask, shaped - token_mean(turn_sum(shaped, turn, mask) / lengths, ends), 0)
