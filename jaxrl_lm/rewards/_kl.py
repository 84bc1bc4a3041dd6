"""The KL to the reference as a reward for each token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl_lm.mdp import Comparison, check_range, kl_k1, masked_sum, mean_where
from jaxrl_lm.rewards._outcomes import own_samples

_MAX_ERROR = 0.2


class _Controller(NamedTuple):
    factor: ArrayLike = 1.0  # Multiplies the hyperparameter `beta` in the next step.
    beta: ArrayLike = 0.0  # What the last step used. It is here to be logged.


_START = _Controller()


def kl_penalty(
    reward: jax.Array,
    old_logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    *,
    beta: ArrayLike = 0.05,
    estimator: Comparison = kl_k1,
) -> jax.Array:
    """`r_t - beta (log old - log ref)`. Without a discount, its policy gradient is that of `E[R] - beta KL`.

    Another `estimator`, such as `mdp.kl_k3`, gives a biased gradient.
    """
    return exact_kl_penalty(reward, estimator(old_logp, ref_logp, mask), mask, beta=beta)


def exact_kl_penalty(reward: jax.Array, ref_kl: jax.Array, mask: jax.Array, *, beta: ArrayLike = 0.05) -> jax.Array:
    """`r_t - beta KL(pi || ref)` at the action's state, over the whole vocabulary.

    No action changes the KL at its own state, so this charges only for the states that it leads to. The gradient of
    `E[R] - beta KL` needs `ref_kl` in the loss as well.
    """
    check_range(0, beta=beta)
    return jnp.where(mask, reward - beta * ref_kl, 0)


def adaptive_kl(
    reward: jax.Array,
    old_logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    kind: jax.Array | None = None,
    state: _Controller = _START,
    *,
    beta: float = 0.05,
    target: float = 6.0,
    rate: float = 0.1,
) -> tuple[jax.Array, _Controller]:
    """`kl_penalty` with a strength that starts at `beta` and steers the KL to `target`, in nats per episode.

    After each step the strength is multiplied by `1 + rate clip(KL / target - 1, -0.2, 0.2)`
    (Ziegler et al., 2019, arXiv:1909.08593).
    """
    check_range(0, beta=beta)
    check_range(1e-12, target=target)
    check_range(0, 1, rate=rate)
    own, strength = own_samples(mask, kind), jnp.asarray(beta * state.factor)
    kl = mean_where(masked_sum(kl_k1(old_logp, ref_logp, mask), mask), own)
    error = jnp.where(own.any(), jnp.clip(kl / target - 1, -_MAX_ERROR, _MAX_ERROR), 0)
    result = kl_penalty(reward, old_logp, ref_logp, mask, beta=strength)
    return result, _Controller(state.factor * (1 + rate * error), strength)
