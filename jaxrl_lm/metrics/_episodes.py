"""What any batch of episodes, and any batch of samples, has to show."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import (
    episode_mean,
    episode_sum,
    of_kind,
    token_mean,
)


def episodes(
    mask: jax.Array,
    terminated: jax.Array,
    logp: jax.Array | None = None,
    reward: jax.Array | None = None,
    kind: jax.Array | None = None,
    raw_reward: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """The mean `length` of an episode, the share that was `cut_off`, `logp_per_token` and the mean total `reward`.

    Auxiliary episodes are left out. The reward is the source's, before any stage, if the source gives one.
    """
    mask = of_kind(mask, kind)
    result = {"length": episode_mean(mask.sum(-1), mask), "cut_off": episode_mean(~terminated, mask)}
    if logp is not None:
        result["logp_per_token"] = token_mean(logp, mask)
    if (reward := reward if raw_reward is None else raw_reward) is not None:
        result["reward"] = episode_sum(reward, mask)
    return result


def on_policy(
    logp: jax.Array,
    sampler_logp: jax.Array,
    mask: jax.Array,
    ref_logp: jax.Array | None = None,
    old_logp: jax.Array | None = None,
    kind: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """For episodes drawn from the policy: `sampler_gap` and, with a reference, `kl`.

    `sampler_gap` is the mean absolute difference per token between the sampler's and the trainer's log-probability.
    `kl` is the mean summed log-ratio, an unbiased estimate of KL(pi || ref) over whole sequences, in nats.
    Both are about the policy that drew the samples, so a step with several updates reads `old_logp` for them.
    Auxiliary episodes are left out.
    """
    logp, mask = logp if old_logp is None else old_logp, of_kind(mask, kind)
    result = {"sampler_gap": token_mean(jnp.abs(logp - sampler_logp), mask)}
    if ref_logp is not None:
        result["kl"] = episode_sum(logp - ref_logp, mask)
    return result


def log_ratios(
    logp: jax.Array,
    sampler_logp: jax.Array,
    mask: jax.Array,
    ref_logp: jax.Array | None = None,
    old_logp: jax.Array | None = None,
    kind: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Measures what `on_policy` does, for episodes that may have been chosen, attached or given.

    Args:
      logp: `[B, G, T]`, used if there is no `old_logp`.
      sampler_logp: `[B, G, T]`, and 0 on actions that were given.
      mask: `[B, G, T]`.
      ref_logp: `[B, G, T]`, if the method reads a reference.
      old_logp: `[B, G, T]`, from before the step's first update.
      kind: `[B, G]`. Auxiliary episodes are left out.

    Returns:
      `sampler_gap` over the actions that were sampled and, with a reference, `log_ratio`: the mean over episodes of the
      summed `logp - ref_logp`. That estimates the KL only if they are all of the role's samples, in their own context.
    """
    logp, mask = logp if old_logp is None else old_logp, of_kind(mask, kind)
    result = {"sampler_gap": token_mean(jnp.abs(logp - sampler_logp), mask & (sampler_logp != 0))}
    if ref_logp is not None:
        result["log_ratio"] = episode_sum(logp - ref_logp, mask)
    return result


def stale_samples(
    logp: jax.Array,
    sampler_logp: jax.Array,
    lag: jax.Array,
    mask: jax.Array,
    ref_logp: jax.Array | None = None,
    old_logp: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Measures what `on_policy` does, for episodes that were begun in earlier steps.

    Args:
      logp: `[B, G, T]`, used if there is no `old_logp`.
      sampler_logp: `[B, G, T]`.
      lag: `[B, G, T]`, how many steps ago each action was drawn.
      mask: `[B, G, T]`.
      ref_logp: `[B, G, T]`, if the method reads a reference.
      old_logp: `[B, G, T]`, from before the step's first update.

    Returns:
      `sampler_gap` over the actions of this step, where it is only rounding, and `stale_gap` over the others, where it
      also shows how far the policy has moved. Either is NaN without such actions. With a reference there is `kl`, an
      unbiased estimate for the policies that drew the samples, and not for the present one.
    """
    logp, is_stale = logp if old_logp is None else old_logp, lag > 0
    gap, parts = jnp.abs(logp - sampler_logp), {"sampler_gap": mask & ~is_stale, "stale_gap": mask & is_stale}
    result = {name: jnp.where(where.any(), token_mean(gap, where), jnp.nan) for name, where in parts.items()}
    if ref_logp is not None:
        result["kl"] = episode_sum(jnp.where(is_stale, sampler_logp, logp) - ref_logp, mask)
    return result


def lags(lag: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """How many steps ago the actions were drawn: the mean as `lag`, and the most as `max_lag`."""
    return {"lag": token_mean(lag, mask), "max_lag": jnp.where(mask, lag, 0).max()}
