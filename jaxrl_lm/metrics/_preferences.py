"""How a policy or a reward model ranks the responses of the data."""

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import (
    OWN,
    at_last_action,
    ends_turn,
    implicit_reward,
    masked_mean,
    masked_sum,
    mean_where,
    real_pairs,
)


def _is_positive(x: jax.Array) -> jax.Array:
    return (1 + jnp.sign(x)) / 2


def pairs(
    logp: jax.Array,
    preference: jax.Array,
    mask: jax.Array,
    ref_logp: jax.Array | None = None,
    *,
    beta: float = 1.0,
    length_normalize: bool = False,
) -> dict[str, jax.Array]:
    """Compares the most preferred episode of each group (chosen) with the least preferred (rejected).

    Gives both summed log-probabilities, because the margin can rise while both fall. With a reference it also gives
    both implicit rewards, their `margin`, and `accuracy`, the share of positive margins with a zero counted as half.
    Groups in which neither is preferred are left out, and their share is `tied`. If no group is left, the rest are NaN.
    """
    real, rows = real_pairs(mask), jnp.arange(len(mask))
    wins = mean_where(preference, real, -1)
    best, worst = (jnp.argmax(jnp.where(real.any(-1), x, -jnp.inf), -1) for x in (wins, -wins))
    compared = real.any((1, 2))
    counted = compared & (best != worst)

    total = masked_sum(logp, mask)
    values = {"chosen_logp": total[rows, best], "rejected_logp": total[rows, worst]}
    if ref_logp is not None:
        reduce = masked_mean if length_normalize else masked_sum
        returns = reduce(implicit_reward(logp, ref_logp, mask, beta=beta), mask)
        chosen, rejected = returns[rows, best], returns[rows, worst]
        values |= {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
        values["accuracy"] = _is_positive(chosen - rejected)
    means = {name: jnp.where(counted.any(), mean_where(x, counted), jnp.nan) for name, x in values.items()}
    return means | {"tied": mean_where(~counted, compared)}


def labels(
    logp: jax.Array,
    ref_logp: jax.Array,
    mask: jax.Array,
    data_label: jax.Array | None = None,
    kind: jax.Array | None = None,
    *,
    beta: float = 1.0,
) -> dict[str, jax.Array]:
    """The mean implicit reward of desirable and of undesirable episodes, and of auxiliary ones if there are any.

    Without labels, each group's first episode is the desirable one. A mean over nothing is 0.
    """
    returns, real = masked_sum(implicit_reward(logp, ref_logp, mask, beta=beta), mask), jnp.any(mask, -1)
    label = jnp.ones((len(mask), 1)) if data_label is None else data_label.reshape(len(mask), -1)
    good = jnp.pad(label > 0, [(0, 0), (0, real.shape[1] - label.shape[1])])
    own = real if kind is None else real & (kind == OWN)
    sets = {"desirable": own & good, "undesirable": own & ~good} | ({} if kind is None else {"auxiliary": real & ~own})
    return {f"{name}_reward": mean_where(returns, where) for name, where in sets.items()}


def reward_model(value_after: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """The mean chosen and rejected scores, their `margin`, and `accuracy`, with a tie as half right."""
    (chosen, rejected), real = at_last_action(value_after, mask)[:, :2].T, jnp.any(mask[:, :2], -1).all(-1)
    values = {"chosen_reward": chosen, "rejected_reward": rejected, "margin": chosen - rejected}
    return {name: mean_where(x, real) for name, x in (values | {"accuracy": _is_positive(chosen - rejected)}).items()}


def preference_model(logp: jax.Array, mask: jax.Array) -> dict[str, jax.Array]:
    """`accuracy` of the verdict averaged over both orders, and `consistency`, the share on which the orders agree."""
    lead, real = logp[:, 0, :2] - logp[:, 1, :2], jnp.all(mask[:, :, :2], (1, 2))
    values = {"accuracy": _is_positive(lead.sum(-1)), "consistency": _is_positive(lead.prod(-1))}
    return {name: mean_where(x, real) for name, x in values.items()}


def process_reward_model(
    value_after: jax.Array, reward: jax.Array, turn: jax.Array, mask: jax.Array
) -> dict[str, jax.Array]:
    """`accuracy` over all steps, and `right_steps`, the share that is labelled right."""
    values = {"accuracy": _is_positive(value_after * (reward - 0.5)), "right_steps": reward}
    return {name: mean_where(x, ends_turn(turn, mask)) for name, x in values.items()}
