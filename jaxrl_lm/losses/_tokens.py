"""Losses on chosen tokens, on chosen parts of the vocabulary, and on hidden states."""

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm import mdp
from jaxrl_lm.losses._policy_gradients import masked_constant, ppo, reinforce, success_sft, value_loss
from jaxrl_lm.losses._preference import mean_over_pairs
from jaxrl_lm.signatures import check_range, check_shapes

__all__ = ["aria", "copo", "goal_reward", "nlpo", "otr", "spine", "t_ppo"]


@check_shapes
def copo(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    global_advantage: jax.Array,
    local_weight: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = 3.0,
    aggregate: mdp.Aggregate = mdp.length_mean,
) -> jax.Array:
    """Consistency-Aware Policy Optimization (Han et al., 2025, arXiv:2508.04138).

    Args:
      logp, old_logp, advantage, mask, clip_low, clip_high, dual_clip, aggregate: as in `ppo`.
      global_advantage, local_weight: `[B, G, T]`, from the stages of those names in `jaxrl_lm.advantages`.

    Returns:
      The aggregate of `w PPO(rho, advantage) + (1 - w) PPO(rho, global_advantage)`, where w is `local_weight`.
    """

    def surrogate(x: jax.Array) -> jax.Array:
        return ppo(
            logp, old_logp, x, mask, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip, aggregate=aggregate
        )

    weight = masked_constant(local_weight, mask)
    local, across = masked_constant(advantage, mask), masked_constant(global_advantage, mask)
    return surrogate(weight * local) + surrogate((1 - weight) * across)


@check_shapes
def spine(
    logp: jax.Array,
    old_logp: jax.Array,
    entropy: jax.Array,
    ref_kl: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    beta: float,
    low_weight: float,
    high_weight: float,
    share: float = 0.2,
    low_quantile: float = 0.1,
    high_quantile: float = 0.5,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> jax.Array:
    """SPINE (Wu et al., 2025, arXiv:2511.17938), which trains only F, each response's tokens of highest entropy.

    Args:
      logp, old_logp, advantage, mask, clip_low, clip_high: as in `ppo`.
      entropy, ref_kl: `[B, G, T]`, the policy's entropy H and `KL(pi || ref)` at each state.
      beta: the strength of the KL penalty.
      low_weight, high_weight: of the penalties for an entropy below and above the band.
      share: the share of a response's tokens that is in F, rounded up.
      low_quantile, high_quantile: the quantiles of H in a response's F that bound the band, without gradient.

    Returns:
      The sum over F of `PPO(rho, A) + low_weight max(0, low - H) + high_weight max(0, H - high)`, over the number of
      all actions, plus `beta` times the mean KL in F.
    """
    check_range(0, 1, share=share, low_quantile=low_quantile, high_quantile=high_quantile)
    entropy = jnp.where(mask, entropy, 0)
    rank = jnp.argsort(jnp.argsort(jnp.where(mask, -entropy, jnp.inf)))
    forks = mask & (rank < mdp.share_of(share, mask.sum(-1, keepdims=True), round_up=True))
    chosen = stop_gradient(jnp.where(forks, entropy, jnp.nan))
    bounds = jnp.nanquantile(chosen, jnp.array([low_quantile, high_quantile]), -1, keepdims=True)
    low, high = jnp.nan_to_num(bounds)
    band = low_weight * jax.nn.relu(low - entropy) + high_weight * jax.nn.relu(entropy - high)
    surrogate = ppo(logp, old_logp, jnp.where(forks, advantage, 0), mask, clip_low=clip_low, clip_high=clip_high)
    return surrogate + mdp.token_mean(band * forks, mask) + beta * mdp.token_mean(ref_kl, forks)


@check_shapes
def otr(one_token_rollout: jax.Array, mask: jax.Array, *, aggregate: mdp.Aggregate = mdp.length_mean) -> jax.Array:
    """One-Token Rollout (Ming et al., 2025, arXiv:2509.26313): a policy gradient at each token of a demonstration.

    Args:
      one_token_rollout, mask: `[B, G, T]`, `vocabulary.one_token_rollout` at each state, and whether it is real.
      aggregate: reduces the actions' losses to a scalar, such as `mdp.token_mean` or `mdp.length_mean`.

    Returns:
      The aggregate of `-one_token_rollout`.
    """
    return -aggregate(one_token_rollout, mask)


@check_shapes
def nlpo(
    nucleus_logp: jax.Array,
    old_nucleus_logp: jax.Array,
    advantage: jax.Array,
    mask: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> jax.Array:
    """Natural Language Policy Optimization (Ramamurthy et al., 2022, arXiv:2210.01241), for `programs.nlpo`.

    Args:
      nucleus_logp, old_nucleus_logp: `[B, G, T]`, `vocabulary.nucleus_logp` now and before the step's first update.
      advantage, mask, clip_low, clip_high: as in `ppo`.

    Returns:
      `ppo` with the ratio of those two.
    """
    return ppo(nucleus_logp, old_nucleus_logp, advantage, mask, clip_low=clip_low, clip_high=clip_high)


@check_shapes
def t_ppo(
    logp: jax.Array,
    old_logp: jax.Array,
    advantage: jax.Array,
    reward: jax.Array,
    value: jax.Array,
    baseline: jax.Array,
    returns: jax.Array,
    mask: jax.Array,
    lag: jax.Array | None = None,
    kind: jax.Array | None = None,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.28,
    dual_clip: float | None = 10.0,
    value_clip: float | None = 0.5,
    sft_weight: float = 0.1,
    threshold: float = 0.5,
) -> jax.Array:
    """Truncated PPO (Fan et al., 2025, arXiv:2506.15050), for the episodes of `programs.t_ppo`.

    Args:
      logp, old_logp, advantage, mask, clip_low, clip_high, dual_clip: as in `ppo`.
      reward, threshold: as in `success_sft`.
      value, baseline, returns: as in `value_loss`.
      lag: `[B, G, T]`, how many steps ago each action was drawn.
      kind: `[B, G]`, not 0 on an unfinished episode.
      value_clip, sft_weight: the `clip` of `value_loss`, and the weight of `success_sft`.

    Returns:
      `ppo + sft_weight success_sft` on the actions with a lag of 0, plus `value_loss` on the whole finished episodes,
      with a mean within each.
    """
    fresh, finished = mask if lag is None else mask & (lag == 0), mdp.of_kind(mask, kind)
    surrogate = ppo(logp, old_logp, advantage, fresh, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip)
    imitation = success_sft(logp, reward, fresh & finished, threshold=threshold)
    critic = value_loss(value, baseline, returns, finished, clip=value_clip, aggregate=mdp.length_mean)
    return surrogate + sft_weight * imitation + critic


@check_shapes
def aria(logp: jax.Array, advantage: jax.Array, turn: jax.Array, mask: jax.Array) -> jax.Array:
    """ARIA's offline REINFORCE (Yang et al., 2025, arXiv:2506.00539), in which each turn is a sample.

    Args:
      logp, mask: `[B, G, T]` log-probabilities of the actions under the policy, and whether the action is real.
      advantage, turn: `[B, G, T]`, the value Q of each action's turn, as `programs.aria` sets it, and its number.

    Returns:
      The mean over the batch's turns of `-Q sum_t log pi`.
    """
    turns = jnp.maximum(mdp.ends_turn(turn, mask).sum(), 1)
    return reinforce(logp, advantage, mask, aggregate=lambda x, _: x.sum() / turns)


@check_shapes
def goal_reward(hidden: jax.Array, mask: jax.Array, key: jax.Array, *, samples: int = 16) -> jax.Array:
    """The contrastive term of goal-conditioned reward models (Nath et al., 2024, arXiv:2407.13887).

    A state is the one after a random token of a response. The earlier of two from the chosen response is a source, and
    the later a goal. Further states of the chosen response are compared with states of the rejected one.

    Args:
      hidden: `[B, 2, T, width]` last hidden states, the chosen episode first.
      mask: `[B, 2, T]`, true on real actions. A pair counts only if both of its episodes have one.
      key: a random key, for the positions.
      samples: how many states of each of the four sorts are drawn. Each meets all those of the other sort.

    Returns:
      The mean over pairs of `-log mean sigmoid(cos(source, goal)) - log(1 - mean sigmoid(cos(chosen, rejected)))`.
    """
    chex.assert_shape(mask, (None, 2, None))

    def states(episode: int, place: jax.Array) -> jax.Array:
        last = jnp.maximum(mask[:, episode].sum(-1, keepdims=True) - 1, 0)
        index = jnp.minimum(1 + (place * last).astype(int), last)  # The state at 0 has seen only the prompt.
        drawn = jnp.where(mask[:, episode, :1, None], jnp.take_along_axis(hidden[:, episode], index[..., None], 1), 0)
        return drawn * jax.lax.rsqrt((drawn**2).sum(-1, keepdims=True) + 1e-12)

    def similarity(first: jax.Array, second: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(jnp.einsum("bid,bjd->bij", first, second, precision="highest")).mean((1, 2))

    one, other, chosen, rejected = jnp.unstack(jax.random.uniform(key, (len(mask), 4, samples)), axis=1)
    near = similarity(states(0, jnp.minimum(one, other)), states(0, jnp.maximum(one, other)))
    far = similarity(states(0, chosen), states(1, rejected))
    return mean_over_pairs(-jnp.log(near) - jnp.log1p(-far), mask)
