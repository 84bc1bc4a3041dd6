"""Rewards that prefer fewer tokens or fewer tool calls."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_lm.mdp import at_last_action, check_range, masked_sum
from jaxrl_lm.rewards._outcomes import on_last_action, scaled

_NEVER = jnp.iinfo(jnp.int32).max


def overlong(
    reward: jax.Array, mask: jax.Array, *, limit: int | None = None, buffer: float = 0.2, weight: float = 1.0
) -> jax.Array:
    """DAPO's penalty, which grows from 0 to `weight` over the last share `buffer` of `limit` actions.

    `limit` is by default T, which for samples of one turn is `max_new_tokens` (Yu et al., 2025, arXiv:2503.14476).
    """
    check_range(1, limit=limit)
    check_range(0, 1, buffer=buffer)
    limit = mask.shape[-1] if limit is None else limit
    left, room = limit - mask.sum(-1), buffer * limit
    penalty = jnp.where(left <= 0, 1, jnp.maximum(1 - left / room, 0))
    return jnp.where(mask, reward, 0) - on_last_action(weight * penalty, mask)


def _no_lengths(prompts: int) -> jax.Array:
    return jnp.zeros(prompts, jnp.int32)


def hapo(
    reward: jax.Array,
    mask: jax.Array,
    prompt_id: jax.Array,
    state: Any = _no_lengths,
    *,
    weight: float = 1.0,
    floor: float = -0.7,
    threshold: float = 0.5,
) -> tuple[jax.Array, jax.Array]:
    """Adds `weight cos(min(pi L / 2h, pi))` for the length L (Huang et al., 2025, arXiv:2505.11225).

    `state` holds h for each prompt id: the shortest correct length in earlier batches, or 0, and then nothing is added.
    An episode with a total above `threshold` is correct. Its cosine is at least `floor`, and a wrong one's at most 0.
    """
    length, shortest = mask.sum(-1), jnp.asarray(state)[prompt_id][:, None]
    correct = (length > 0) & (masked_sum(reward, mask) > threshold)
    # As a sine, it is exactly 0 at L = h.
    cosine = jnp.sin(jnp.pi / 2 * jnp.maximum(1 - length / jnp.maximum(shortest, 1), -1))
    bonus = jnp.where(shortest > 0, jnp.where(correct, jnp.maximum(cosine, floor), jnp.minimum(cosine, 0)), 0)
    found = jnp.where(correct, length, _NEVER).min(-1).astype(state.dtype)
    record = jnp.where(state > 0, state, _NEVER).at[prompt_id].min(found)
    return jnp.where(mask, reward, 0) + on_last_action(weight * bonus, mask), jnp.where(record < _NEVER, record, 0)


def otc(
    reward: jax.Array,
    turn: jax.Array,
    mask: jax.Array,
    tool_calls: jax.Array | None = None,
    *,
    alpha: float = 1.0,
    smoothing: float = 1.0,
    use_group: bool = True,
    threshold: float = 0.5,
) -> jax.Array:
    """Scales rewards by `alpha u`, where u falls with the number k of tool calls (Wang et al., 2025, arXiv:2504.14870).

    k is `tool_calls` (`[B, G]`), and at least one for every turn but the last. With n the fewest calls of the group's
    correct episodes, those with a total above `threshold`, `u = sin(pi k / (k + n))`. If n is 0, or there is none, or
    `use_group` is false, `u = cos(pi k / (2 k + smoothing))`. It is for rewards that are not negative.
    """
    check_range(0, smoothing=smoothing)
    calls = at_last_action(turn, mask)
    if tool_calls is not None:
        calls = jnp.maximum(calls, tool_calls)
    correct = jnp.any(mask, -1) & (masked_sum(reward, mask) > threshold)
    fewest = jnp.where(correct.any(-1) & use_group, jnp.where(correct, calls, _NEVER).min(-1), 0)[:, None]
    alone = jnp.where(calls > 0, jnp.cos(jnp.pi * calls / (2 * calls + smoothing)), 1)
    compared = jnp.sin(jnp.pi * calls / jnp.maximum(calls + fewest, 1))
    return scaled(reward, alpha * jnp.where(fewest > 0, compared, alone), mask)
