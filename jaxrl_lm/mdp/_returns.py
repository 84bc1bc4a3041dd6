"""Values along an episode: next values, returns, turns, and the soft Bellman equation.

One rule holds throughout. The value after an episode's last action is 0, unless `terminated` is given and false: then
it is `bootstrap_value`. So an episode that was cut off counts as finished unless you pass both.
"""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl_lm.mdp._ratios import implicit_reward


def _shift(x: jax.Array) -> jax.Array:
    """Moves entry t + 1 to t, with 0 at the end."""
    return jnp.concatenate([x[..., 1:], jnp.zeros_like(x[..., :1])], -1)


def is_last(mask: jax.Array) -> jax.Array:
    """True on each episode's last action."""
    mask = jnp.asarray(mask, bool)
    return mask & ~_shift(mask)


def at_last_action(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Reads each episode's last entry.

    Args:
      x, mask: `[B, G, T]`, a number for each action, and whether the action is real.

    Returns:
      `[B, G]`, `x[length - 1]`, and 0 for filler.
    """
    chex.assert_equal_shape([x, mask])
    return jnp.where(is_last(mask), x, 0).sum(-1)


def next_value(
    value: jax.Array, mask: jax.Array, terminated: jax.Array | None = None, bootstrap_value: jax.Array | None = None
) -> jax.Array:
    """The value of the state after each action.

    Args:
      value, mask: `[B, G, T]`, the value of the state before each action, and whether the action is real.
      terminated, bootstrap_value: `[B, G]`, both or neither. The value after the last action is 0, unless `terminated`
        is given and false: then it is `bootstrap_value`.

    Returns:
      `[B, G, T]`, `V(s_{t+1})`.

    >>> next_value(jnp.array([[[5.0, 7.0, 9.0]]]), jnp.array([[[True, True, False]]])).tolist()
    [[[7.0, 0.0, 0.0]]]
    """
    chex.assert_equal_shape([value, mask])
    following = _shift(jnp.where(mask, value, 0))
    if terminated is None and bootstrap_value is None:
        return following
    if terminated is None or bootstrap_value is None:
        raise ValueError("give both terminated and bootstrap_value, or neither")
    chex.assert_shape([terminated, bootstrap_value], mask.shape[:-1])
    return jnp.where(is_last(mask), jnp.where(terminated, 0, bootstrap_value)[..., None], following)


def lambda_returns(
    reward: jax.Array,
    value: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: ArrayLike = 1.0,
    lam: ArrayLike = 1.0,
) -> jax.Array:
    """The returns of TD(lambda). Gradients pass through.

    Args:
      reward, value, mask: `[B, G, T]`, each action's reward, the value before it, and whether it is real.
      terminated, bootstrap_value: `[B, G]`, as in `next_value`.
      gamma: a number, or `[B, G, T]` whose entry t discounts all that comes after action t.
      lam: a number or `[B, G, T]`, from 0 for one-step targets to 1 for Monte Carlo returns.

    Returns:
      `[B, G, T]`, `Y_t = r_t + gamma_t ((1 - lam) V_{t+1} + lam Y_{t+1})`.
    """
    chex.assert_equal_shape([reward, value, mask])
    discount = jnp.where(mask, gamma, 0)
    trace = jnp.where(_shift(mask), lam, 0)
    own = jnp.where(mask, reward, 0) + discount * (1 - trace) * next_value(value, mask, terminated, bootstrap_value)

    def backward(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        one_step, decay = step
        now = one_step + decay * later
        return now, now

    steps = jnp.moveaxis(own, -1, 0), jnp.moveaxis(discount * trace, -1, 0).astype(own.dtype)
    _, returns = jax.lax.scan(backward, jnp.zeros_like(own[..., 0]), steps, reverse=True)
    return jnp.moveaxis(returns, 0, -1)


def discounted_returns(
    reward: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: ArrayLike = 1.0,
) -> jax.Array:
    """The discounted return from each action on. Gradients pass through.

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      terminated, bootstrap_value: `[B, G]`, as in `next_value`.
      gamma: a number, or `[B, G, T]` whose entry t discounts all that comes after action t.

    Returns:
      `[B, G, T]`, `G_t = r_t + gamma_t G_{t+1}`.

    >>> discounted_returns(jnp.array([[[0.0, 1.0]]]), jnp.ones((1, 1, 2), bool), gamma=0.5).tolist()
    [[[0.5, 1.0]]]
    """
    zeros = jnp.zeros(mask.shape, jnp.result_type(reward, float))
    return lambda_returns(reward, zeros, mask, terminated, bootstrap_value, gamma=gamma)


def td_target(
    reward: jax.Array,
    value: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    gamma: ArrayLike = 1.0,
) -> jax.Array:
    """The one-step temporal-difference target, without gradient.

    Args:
      reward, value, mask: `[B, G, T]`, each action's reward, the value before it, and whether it is real.
      terminated, bootstrap_value: `[B, G]`, as in `next_value`.
      gamma: a number, or `[B, G, T]` whose entry t discounts all that comes after action t.

    Returns:
      `[B, G, T]`, `r_t + gamma V(s_{t+1})`, and 0 under a false mask.
    """
    chex.assert_equal_shape([reward, value, mask])
    target = reward + gamma * next_value(value, mask, terminated, bootstrap_value)
    return jax.lax.stop_gradient(jnp.where(mask, target, 0))


def potential_shaping(reward: jax.Array, potential: jax.Array, mask: jax.Array, *, gamma: ArrayLike = 1.0) -> jax.Array:
    """Shapes rewards by a potential. The optimal policy stays, and `V*` falls by the potential.

    Args:
      reward, mask: `[B, G, T]`, each action's reward, and whether the action is real.
      potential: `[B, G, T]`, Phi at the state before each action. After the last action it is 0.
      gamma: a number, or `[B, G, T]` whose entry t discounts all that comes after action t.

    Returns:
      `[B, G, T]`, `r_t + gamma Phi(s_{t+1}) - Phi(s_t)`.
    """
    chex.assert_equal_shape([reward, potential, mask])
    return jnp.where(mask, reward + gamma * next_value(potential, mask) - potential, 0)


def starts_turn(turn: jax.Array, mask: jax.Array) -> jax.Array:
    """True on each turn's first action. A turn is a run of actions with the same `turn`."""
    return jnp.logical_and(mask, jnp.diff(turn, prepend=turn[..., :1] - 1) != 0)


def ends_turn(turn: jax.Array, mask: jax.Array) -> jax.Array:
    """True on each turn's last action."""
    return is_last(mask) | jnp.logical_and(mask, jnp.diff(turn, append=turn[..., -1:]) != 0)


def turn_sum(x: jax.Array, turn: jax.Array, mask: jax.Array) -> jax.Array:
    """Each turn's sum, on all its actions."""
    first = jax.lax.cummax(jnp.where(starts_turn(turn, mask), jnp.arange(mask.shape[-1]), 0), mask.ndim - 1)
    tails = discounted_returns(x, mask, gamma=~ends_turn(turn, mask))
    return jnp.where(mask, jnp.take_along_axis(tails, first, -1), 0)


def soft_value(log_partition: jax.Array, *, beta: float) -> jax.Array:
    """The model's soft value (Rafailov et al., 2024, "From r to Q*", arXiv:2404.12358). See `soft_q`.

    Args:
      log_partition: the logsumexp of a state's logits, of any shape.
      beta: the strength of the KL penalty.

    Returns:
      `V(s_t) = beta logsumexp(logits)`, of the same shape.
    """
    return beta * log_partition


def soft_advantage(logp: jax.Array, *, beta: float) -> jax.Array:
    """The model's soft advantage. `implicit_reward` is the same with the reference taken out of Q. See `soft_q`.

    Args:
      logp: the action's log-probability, of any shape.
      beta: the strength of the KL penalty.

    Returns:
      `Q - V = beta log pi`, of the same shape.
    """
    return beta * logp


def soft_q(logp: jax.Array, log_partition: jax.Array, *, beta: float) -> jax.Array:
    """The model as a soft Q-function (Rafailov et al., 2024, "From r to Q*", arXiv:2404.12358).

    `beta` times the logits is a Q-function whose soft-greedy policy is the model. Adding a constant to the logits of a
    state moves Q and V and keeps the policy, so they estimate returns only after a loss has trained that constant.

    Args:
      logp, log_partition: the action's log-probability, and the logsumexp of its state's logits, of one shape.
      beta: the strength of the KL penalty.

    Returns:
      `Q(s_t, a_t) = beta logits[a_t]`, of the same shape.
    """
    chex.assert_equal_shape([logp, log_partition])
    return soft_advantage(logp, beta=beta) + soft_value(log_partition, beta=beta)


def soft_backup(q: jax.Array, ref_logits: jax.Array | None = None, *, beta: float) -> jax.Array:
    """The soft maximum of the Q-values of all tokens.

    Args:
      q, ref_logits: `[..., vocabulary]`. Without a reference, each action weighs 1. `soft_q` already holds
        `beta log ref`, so it goes without `ref_logits`. The Q of `exact.solve` does not.
      beta: the strength of the KL penalty.

    Returns:
      `[...]`, `V = beta log sum_a ref(a) exp(Q(a) / beta)`.
    """
    if ref_logits is not None:
        chex.assert_equal_shape_suffix([q, ref_logits], 1)
    prior = 0 if ref_logits is None else jax.nn.log_softmax(ref_logits)
    return beta * jax.nn.logsumexp(prior + q / beta, -1)


def bellman_residual(
    logp: jax.Array,
    ref_logp: jax.Array,
    value: jax.Array,
    reward: jax.Array,
    mask: jax.Array,
    terminated: jax.Array | None = None,
    bootstrap_value: jax.Array | None = None,
    *,
    beta: float,
    gamma: ArrayLike = 1.0,
) -> jax.Array:
    """The residual of the soft Bellman equation, which is 0 at the optimal policy and value.

    Gradients pass through both values, which is unbiased only where the next state is not random.

    Args:
      logp, ref_logp: `[B, G, T]` log-probabilities of the actions under the policy and the reference.
      reward, value, mask: `[B, G, T]`, each action's reward, the value before it, and whether it is real.
      terminated, bootstrap_value: `[B, G]`, as in `next_value`.
      beta: the strength of the KL penalty.
      gamma: a number, or `[B, G, T]` whose entry t discounts all that comes after action t.

    Returns:
      `[B, G, T]`, `V(s_t) + beta (log pi - log ref) - r_t - gamma V(s_{t+1})`.
    """
    chex.assert_equal_shape([logp, value, reward, mask])
    q = value + implicit_reward(logp, ref_logp, mask, beta=beta)
    return jnp.where(mask, q - reward - gamma * next_value(value, mask, terminated, bootstrap_value), 0)
