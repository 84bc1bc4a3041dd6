"""Another model's per-token credit as a reward."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import check_range, implicit_reward


def dpo_credit(
    reward: jax.Array,
    teacher_logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.05,
    clip: float = 0.05,
) -> jax.Array:
    """RTO's reward (Zhong et al., 2024, arXiv:2404.18922): adds `beta (log teacher - log ref)`, clipped to ±`clip`.

    The teacher is a model that DPO trained from the reference.
    """
    check_range(0, clip=clip)
    credit = jnp.clip(implicit_reward(teacher_logp, ref_logp, mask, beta=beta), -clip, clip)
    return jnp.where(mask, reward, 0) + credit
