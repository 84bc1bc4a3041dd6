"""Advantages that differ among the tokens of a response, or that are blended with one across prompts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl_lm import mdp
from jaxrl_lm.advantages._groups import grpo, whiten
from jaxrl_lm.advantages._returns import gae
from jaxrl_lm.signatures import check_range, check_shapes

__all__ = ["global_advantage", "hipo", "local_weight", "old_nucleus_logp", "t_ppo", "thr", "without_decision"]

_CHUNK = 256  # The actions whose logits `thr` holds at once.


@check_shapes
def global_advantage(reward: jax.Array, mask: jax.Array, *, eps: float = 1e-6) -> jax.Array:
    """COPO's advantage of a prompt over the batch's others (Han et al., 2025, arXiv:2508.04138).

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      eps: added to the standard deviation, which divides by n - 1.

    Returns:
      `[B, G, T]`, `(P - mean P) / (std P + eps)` over the prompts, where P is a group's mean total reward.
    """
    check_range(0, eps=eps)
    real = jnp.any(mask, -1)
    mean = mdp.mean_where(mdp.masked_sum(reward, mask), real, -1)
    return mdp.to_actions(mdp.standardized(mean, real.any(-1), eps=eps)[:, None], mask)


@check_shapes
def local_weight(
    reward: jax.Array,
    answer: jax.Array,
    mask: jax.Array,
    *,
    sharpness: float = 5.0,
    center: float = 1.0,
    by_group: bool = False,
) -> jax.Array:
    """The share of COPO's loss that goes to the advantage within a group (Han et al., 2025, arXiv:2508.04138).

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      answer: `[B, G]`, equal where episodes give the same answer. -1 is no answer, and agrees with no other.
      sharpness, center: of the sigmoid.
      by_group: give 0 only where a whole group has a reward of 0. The authors' code gives it to each such episode.

    Returns:
      `[B, G, T]`, `sigmoid(sharpness (E - center))`, or 0 if R is 0. E is the entropy of a group's answers, in bits.
    """
    real = jnp.any(mask, -1)
    agreeing = ((mdp.pairwise_gaps(answer) == 0) & (real & (answer >= 0))[:, None, :]).sum(-1)
    bits = mdp.mean_where(jnp.log2(real.sum(-1, keepdims=True) / jnp.maximum(agreeing, 1)), real, -1)
    is_rewarded = mdp.masked_sum(reward, mask) != 0
    if by_group:
        is_rewarded = is_rewarded.any(-1, keepdims=True)
    return mdp.to_actions(jax.nn.sigmoid(sharpness * (bits[:, None] - center)) * is_rewarded, mask)


@check_shapes
def without_decision(advantage: jax.Array, decision: jax.Array, mask: jax.Array) -> jax.Array:
    """AdaCoT's selective loss masking (Lou et al., 2025, arXiv:2505.11896).

    Args:
      advantage, mask: `[B, G, T]`, each action's advantage A, and whether the action is real.
      decision: `[B, G, T]`, true on the actions that are not to be trained, as `programs.adacot` marks them.

    Returns:
      `[B, G, T]`, 0 on those actions, and otherwise A.
    """
    return jnp.where(mask & (decision == 0), advantage, 0)


@check_shapes
def hipo(
    reward: jax.Array,
    choice: jax.Array,
    thinking_mode: jax.Array,
    mask: jax.Array,
    *,
    own_weight: float = 0.3,
    bonus: float = 0.01,
    eps: float = 1e-6,
) -> jax.Array:
    """The advantages of Hybrid Policy Optimization (Deng et al., 2025, arXiv:2509.23967), as remembered.

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      choice: `[B, G, T]`, true on the actions that choose the mode.
      thinking_mode: `[B, G]`, 0 for an episode that chose not to think, 1 for one that chose to, and 2 for neither.
      own_weight: how far an episode's own reward counts in its choice, beside its mode's.
      bonus: mode 0 gets this share of mode 1's mean reward, if it trails mode 1 by no more than that.
      eps: added to the standard deviations, which divide by n - 1.

    Returns:
      `[B, G, T]`. With Z the advantage of `grpo`, the choice gets `mean(Z of its mode) + own_weight Z`, and the other
      actions `grpo` within their mode.
    """
    check_range(0, bonus=bonus)
    total = mdp.masked_sum(reward, mask)
    modes = [jnp.any(mask, -1) & (thinking_mode == x) for x in range(3)]
    direct, thought = (mdp.mean_where(total, x, -1)[:, None] for x in modes[:2])
    is_close = (direct <= thought) & (thought - direct <= bonus * thought)
    reward += jnp.where(mdp.is_last(mask), (bonus * thought * is_close * modes[0])[..., None], 0)
    own = grpo(reward, mask, eps=eps)[..., 0]
    of_mode = sum(x * mdp.mean_where(own, x, -1)[:, None] for x in modes)
    within = sum(grpo(reward, mask & x[..., None], eps=eps) for x in modes)
    return jnp.where(choice != 0, mdp.to_actions(of_mode + own_weight * own, mask), within)


def _alignments(
    hidden: jax.Array, action: jax.Array, weight: jax.Array, unembed: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """`<sum_s weight_s g_s, g_t>` for one group's `[G, T]` actions, where `g_t = (onehot(a_t) - pi_t) h_t^T`."""

    def in_chunks(x: jax.Array) -> jax.Array:
        flat, size = jax.lax.collapse(x, 0, 2), min(_CHUNK, action.size)
        return jnp.pad(flat, [(0, -len(flat) % size), *[(0, 0)] * (flat.ndim - 1)]).reshape(-1, size, *flat.shape[1:])

    def errors(states: jax.Array, ids: jax.Array) -> jax.Array:
        logits = unembed(states)
        return jax.nn.one_hot(ids, logits.shape[-1]) - jax.nn.softmax(logits)

    def gradient(states: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.matmul(errors(states, ids).T, weights[:, None] * states, precision="highest")

    def along(total: jax.Array, states: jax.Array, ids: jax.Array) -> jax.Array:
        return (errors(states, ids) * jnp.matmul(states, total.T, precision="highest")).sum(-1)

    chunks = in_chunks(hidden), in_chunks(action), in_chunks(weight)
    zeros = jnp.zeros_like(jax.eval_shape(gradient, *(x[0] for x in chunks)))
    total, _ = jax.lax.scan(lambda total, chunk: (total + gradient(*chunk), None), zeros, chunks)
    products = jax.lax.map(lambda chunk: along(total, *chunk), chunks[:2])
    return products.ravel()[: action.size].reshape(action.shape)


@check_shapes
def thr(
    advantage: jax.Array,
    reward: jax.Array,
    hidden: jax.Array,
    action: jax.Array,
    unembed: Callable[[jax.Array], jax.Array],
    mask: jax.Array,
    *,
    steer: float = 0.1,
    cutoff: float | None = None,
    threshold: float = 0.5,
) -> jax.Array:
    """Reweights an advantage by Token Hidden Reward (Deng et al., 2025, arXiv:2510.03669).

    `g_t = (onehot(a_t) - pi_t) h_t^T` is the gradient of an action's log-probability in the output matrix. M sums its
    mean over each success of a group. THR is `<M, g_t>` on a success, and minus that on a failure. M has the size of
    the output matrix, so the groups take turns.

    Args:
      advantage, reward, mask: `[B, G, T]`, each action's advantage A and reward, and whether the action is real.
      hidden, action: `[B, G, T, width]` last hidden states, and the `[B, G, T]` token ids.
      unembed: the output layer, from hidden states to logits.
      steer: above 0 it favours exploitation, and below 0 exploration.
      cutoff: the size that THR must exceed. By default it is the least mean THR of a group's successes.
      threshold: an episode is a success if its total reward is above this.

    Returns:
      `[B, G, T]`, `A (1 + steer sign(THR))` where `|THR| > cutoff`, and otherwise 0. A group without a success gets 0.
    """
    check_range(-1, 1, steer=steer)
    is_success = jnp.any(mask, -1) & (mdp.masked_sum(reward, mask) > threshold)
    weight = mdp.to_actions(is_success / jnp.maximum(mask.sum(-1), 1), mask)
    groups = jnp.where(mask[..., None], hidden, 0), action, weight
    alignment = jax.lax.map(lambda x: _alignments(x[0], x[1], x[2], unembed), groups)
    score = alignment * jnp.where(is_success, 1, -1)[..., None]
    least = mdp.masked_mean(score, mask).min(-1, where=is_success, initial=jnp.inf)[:, None, None]
    is_kept = mask & is_success.any(-1)[:, None, None] & (jnp.abs(score) > (least if cutoff is None else cutoff))
    return jnp.where(is_kept, advantage * (1 + steer * jnp.sign(score)), 0)


@check_shapes
def t_ppo(
    reward: jax.Array,
    value: jax.Array,
    mask: jax.Array,
    lag: jax.Array | None = None,
    kind: jax.Array | None = None,
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
    alpha: float = 0.05,
    normalize: bool = True,
) -> jax.Array:
    """The extended GAE of Truncated PPO (Fan et al., 2025, arXiv:2506.15050), on the actions of this step.

    Args:
      reward, value, mask: `[B, G, T]`, each action's reward, the value before it, and whether it is real.
      lag: `[B, G, T]`, how many steps ago each action was drawn.
      kind: `[B, G]`, not 0 on an unfinished episode. The value after its last action is taken to be that before it.
      gamma: the discount.
      lam, alpha: GAE's lambda is the larger of `lam` and `1 - 1 / (alpha L)`, for a length L. An unfinished episode
        is taken to go on for half of what this step added.
      normalize: whiten over this step's actions, and clip to 10 in size.

    Returns:
      `[B, G, T]`, `gae` on the actions with a lag of 0, and 0 on the others.
    """
    check_range(0, alpha=alpha)
    fresh = mask if lag is None else mask & (lag == 0)
    is_finished = mdp.of_kind(mask, kind).any(-1)
    length = mask.sum(-1) + jnp.where(is_finished, 0, fresh.sum(-1) // 2)
    trace = mdp.to_actions(jnp.maximum(lam, 1 - 1 / jnp.maximum(alpha * length, 1)), mask)
    advantage = gae(reward, value, mask, is_finished, mdp.at_last_action(value, mask), gamma=gamma, lam=trace)
    return jnp.clip(whiten(advantage, fresh), -10, 10) if normalize else jnp.where(fresh, advantage, 0)


@check_shapes
def old_nucleus_logp(nucleus_logp: jax.Array, mask: jax.Array) -> jax.Array:
    """Keeps `vocabulary.nucleus_logp` from before the step's updates, for the ratio of `losses.nlpo`.

    Args:
      nucleus_logp, mask: `[B, G, T]`, each action's log-probability within its set, and whether the action is real.

    Returns:
      `[B, G, T]`, the same, and 0 under a false mask.
    """
    return jnp.where(mask, nucleus_logp, 0)
