"""Papers' losses that are a surrogate with other defaults, or with a regulariser. The recipe supplies the advantage."""

import functools

import jax

from jaxrl_lm.losses._regularizers import clamped_entropy_bonus, kl_loss, success_sft
from jaxrl_lm.losses._surrogates import ppo, reinforce, variant
from jaxrl_lm.mdp import (
    REPLAYED,
    Aggregate,
    Comparison,
    budget_mean,
    importance_ratio,
    kl_k3,
    length_mean,
    length_ratio,
    of_kind,
    token_mean,
)


def grpo(
    logp: jax.Array,
    old_logp: jax.Array,
    ref_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    beta: float = 0.04,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = None,
    ratio: Comparison = importance_ratio,
    estimator: Comparison = kl_k3,
    weigh_by_ratio: bool = False,
    aggregate: Aggregate = length_mean,
) -> jax.Array:
    """Group Relative Policy Optimization (Shao et al., 2024, arXiv:2402.03300): `ppo` plus `kl_loss`."""
    clipped = functools.partial(ppo, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip, ratio=ratio)
    penalty = functools.partial(kl_loss, beta=beta, estimator=estimator, weigh_by_ratio=weigh_by_ratio)
    surrogate = clipped(logp, old_logp, advantage, mask, aggregate=aggregate)
    return surrogate + penalty(logp, old_logp, ref_logp, mask, aggregate=aggregate)


def repo(
    logp: jax.Array,
    old_logp: jax.Array,
    sampler_logp: jax.Array,
    ref_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    kind: jax.Array,
    *,
    beta: float = 0.04,
    replay_weight: float = 1.0,
    kl_on_replayed: bool = False,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    aggregate: Aggregate = length_mean,
) -> jax.Array:
    """Replay-Enhanced Policy Optimization (Li et al., 2025, arXiv:2506.09340), for `advantages.repo`.

    `grpo` on the fresh episodes, plus `replay_weight` times `ppo` on the replayed ones, whose ratios are against the
    `sampler_logp` that was stored with them. Each part has its own denominator. Replayed episodes do not estimate the
    present policy's KL, so as in the authors' code they have no KL term, unless `kl_on_replayed`.
    """
    part = functools.partial(grpo, clip_low=clip_low, clip_high=clip_high, aggregate=aggregate)
    fresh = part(logp, old_logp, ref_logp, advantage, of_kind(mask, kind), beta=beta)
    replayed_beta = beta if kl_on_replayed else 0.0
    replayed = part(logp, sampler_logp, ref_logp, advantage, of_kind(mask, kind, REPLAYED), beta=replayed_beta)
    return fresh + replay_weight * replayed


def vapo(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    *,
    sft_weight: float = 0.1,
    threshold: float = 0.5,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """The policy's loss in VAPO (Yue et al., 2025, arXiv:2504.05118): `ppo` plus `sft_weight` times `success_sft`."""
    surrogate = ppo(logp, old_logp, advantage, mask, clip_low=clip_low, clip_high=clip_high, aggregate=aggregate)
    return surrogate + sft_weight * success_sft(logp, reward, mask, threshold=threshold)


def aent(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    clamped_entropy: jax.Array,
    entropy_weight: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    aggregate: Aggregate = token_mean,
) -> jax.Array:
    """AEnt (Shen, 2025, arXiv:2509.03493): `ppo` plus `clamped_entropy_bonus`."""
    surrogate = ppo(logp, old_logp, advantage, mask, clip_low=clip_low, clip_high=clip_high, aggregate=aggregate)
    return surrogate + clamped_entropy_bonus(clamped_entropy, entropy_weight, mask, aggregate=aggregate)


rloo = variant("rloo", reinforce, "`reinforce`, for `advantages.rloo`.")
remax = variant("remax", reinforce, "`reinforce`, for `advantages.remax`.")
reinforce_plus_plus = variant("reinforce_plus_plus", ppo, "`ppo`, for whitened returns.")
ppo_max = variant("ppo_max", ppo, "`ppo`, for rewards that are normalised by their running moments.")
rto = variant("rto", ppo, "`ppo`, for the dense reward `rewards.dpo_credit`.")
lite_ppo = variant("lite_ppo", ppo, "`ppo`, for `advantages.lite_ppo`.")
dr_grpo = variant("dr_grpo", ppo, "`ppo` with a constant denominator.", aggregate=budget_mean)
canon = variant("canon", dr_grpo, "`dr_grpo`, for `advantages.canon`.")
seed_grpo = variant("seed_grpo", dr_grpo, "`dr_grpo`, for `advantages.seed_grpo`.")
dapo = variant("dapo", ppo, "`ppo` with a higher upper clip.", clip_high=0.28)
high_entropy = variant("high_entropy", dapo, "`dapo`, for `advantages.high_entropy`.")
qae = variant("qae", dapo, "`dapo`, for `advantages.qae`.")
ttrl = variant("ttrl", ppo, "`grpo` without its KL term, for `rewards.majority_vote`.", aggregate=length_mean)
unlikeliness = variant("unlikeliness", grpo, "`grpo` with a stronger KL term, for `rewards.unlikeliness`.", beta=0.1)
gspo = variant(
    "gspo",
    ppo,
    "`ppo` with one ratio for each episode, the geometric mean of its actions', and a far narrower clip.",
    clip_low=3e-4,
    clip_high=4e-4,
    ratio=length_ratio,
    aggregate=length_mean,
)
