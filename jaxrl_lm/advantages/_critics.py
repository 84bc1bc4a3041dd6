"""Advantages and value targets from a critic. A stage reads `value` before the step's first update."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl_lm.mdp import check_range, episode_mean, lambda_returns, masked_sum, spread, unit_of


def lambda_return(
    reward: jax.Array,
    value: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: ArrayLike = 1.0,
    lam: ArrayLike = 0.95,
    bootstrap: bool = False,
) -> jax.Array:
    """The critic's target, `gae` plus the value, for `stages.returns`.

    With `bootstrap`, an episode that was cut off goes on with `bootstrap_value`. Use that only if its reward does not
    already judge the whole response.
    """
    check_range(0, 1, gamma=gamma, lam=lam)
    if bootstrap and terminated is None:
        raise ValueError("bootstrap needs terminated and bootstrap_value")
    ending = (terminated, bootstrap_value) if bootstrap else ()
    return lambda_returns(reward, value, mask, *ending, gamma=gamma, lam=lam)


def critic_baseline(value: jax.Array, mask: jax.Array) -> jax.Array:
    """The value as it is before the step's updates, for `stages.baseline`. `losses.value_loss` clips around it."""
    return jnp.where(mask, value, 0)


def critic_advantage(returns: jax.Array, value: jax.Array, mask: jax.Array) -> jax.Array:
    """`returns - value`. On `lambda_return` it is GAE, and policy and critic cannot disagree on `gamma` or `lam`."""
    return jnp.where(mask, returns - value, 0)


def gae(
    reward: jax.Array,
    value: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: ArrayLike = 1.0,
    lam: ArrayLike = 0.95,
    bootstrap: bool | None = None,
) -> jax.Array:
    """Generalised advantage estimation (Schulman et al., 2015, arXiv:1506.02438).

    `A_t = r_t + gamma V_{t+1} - V_t + gamma lam A_{t+1}`. The value after the last action is 0, unless `bootstrap`,
    which is as in `lambda_return`. By default a direct call bootstraps if it is given `terminated` and
    `bootstrap_value`. A stage is always given them, so there the default is not to.

    >>> gae(jnp.array([[[0.0, 1.0]]]), jnp.array([[[0.25, 0.5]]]), jnp.ones((1, 1, 2), bool), lam=0.5).tolist()
    [[[0.5, 0.5]]]
    """
    if bootstrap is None:
        bootstrap = terminated is not None or bootstrap_value is not None
    returns = lambda_return(reward, value, mask, terminated, bootstrap_value, gamma=gamma, lam=lam, bootstrap=bootstrap)
    return critic_advantage(returns, value, mask)


def vapo(reward: jax.Array, value: jax.Array, mask: jax.Array, *, gamma: float = 1.0, alpha: float = 0.05) -> jax.Array:
    """GAE with `lam = max(0, 1 - 1 / (alpha L))` for an episode of L actions (Yue et al., 2025, arXiv:2504.05118)."""
    check_range(0, alpha=alpha)
    return gae(reward, value, mask, gamma=gamma, lam=spread(1 - 1 / jnp.maximum(alpha * mask.sum(-1), 1), mask))


def a_lol(reward: jax.Array, value: jax.Array, mask: jax.Array, *, prioritize: bool = True) -> jax.Array:
    """`A = max(0, R - V(prompt))`, from a frozen critic of the reference (Baheti et al., 2023, arXiv:2305.14718).

    The paper draws examples in proportion to A. `prioritize` weights them so instead, by A over its mean in the batch.
    """
    gain = jnp.maximum(masked_sum(reward, mask) - value[..., 0], 0)
    if not prioritize:
        return spread(gain, mask)
    size = gain / unit_of(gain, jnp.any(mask, -1))
    mean = episode_mean(size, mask)
    return spread(gain * (size / jnp.where(mean == 0, 1, mean)), mask)
