"""The health of a policy-gradient run."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import (
    Comparison,
    deviations,
    group_mean,
    importance_ratio,
    is_clipped,
    masked_sum,
    of_kind,
    token_mean,
    unit_of,
)


def policy_gradient(
    logp: jax.Array,
    entropy: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    old_logp: jax.Array | None = None,
    kind: jax.Array | None = None,
    *,
    clip_low: float | None = None,
    clip_high: float | None = None,
    ratio: Comparison = importance_ratio,
) -> dict[str, jax.Array]:
    """The mean `entropy` per action and, if the loss has a clip, `clip_share`. Auxiliary episodes are left out.

    `clip_share` is the share of actions whose ratio is beyond the clip on the side that their advantage favours.
    """
    mask = of_kind(mask, kind)
    result = {"entropy": token_mean(entropy, mask)}
    if old_logp is not None and clip_low is not None and clip_high is not None:
        result["clip_share"] = token_mean(is_clipped(ratio(logp, old_logp, mask), advantage, clip_low, clip_high), mask)
    return result


def groups(
    reward: jax.Array, mask: jax.Array, kind: jax.Array | None = None, raw_reward: jax.Array | None = None
) -> dict[str, jax.Array]:
    """`reward_std`, the mean deviation within a group, and `no_variance`, the share of groups where it is 0.

    The reward is as in `episodes`, and auxiliary episodes are left out.
    """
    mask = of_kind(mask, kind)
    real = jnp.any(mask, -1)
    total = masked_sum(reward if raw_reward is None else raw_reward, mask)
    unit = unit_of(total, real, -1)
    _, variance = deviations(total / unit, real, -1)
    std = (jnp.sqrt(variance) * unit)[:, 0]
    return {"reward_std": group_mean(std, mask), "no_variance": group_mean(std == 0, mask)}


def critic(baseline: jax.Array, returns: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """The mean `value` before the step, and the share of the variance of `returns` that it explains, or 0."""
    unit = unit_of(returns, mask)
    left, total = (deviations(x / unit, mask)[1].sum() for x in (returns - baseline, returns))
    return {"value": token_mean(baseline, mask), "explained_variance": jnp.where(total > 0, 1 - left / total, 0)}
