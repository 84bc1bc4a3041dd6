"""Puts each episode's total reward on a known scale. The result sits on the last action."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl_lm.mdp import check_range, masked_sum, mean_where, unit_of
from jaxrl_lm.rewards._outcomes import on_last_action, own_samples


class _Moments(NamedTuple):
    episodes: ArrayLike = 0
    mean: ArrayLike = 0.0
    std: ArrayLike = 0.0


_START = _Moments()
_SWAMPED = 1e6  # By how much a deviation has to exceed all rewards for float32 to lose their differences.


def running_normalize(
    reward: jax.Array, mask: jax.Array, kind: jax.Array | None = None, state: _Moments = _START, *, clip: float = 10.0
) -> tuple[jax.Array, _Moments]:
    """PPO-max's `(R - mean) / std`, clipped to `[-clip, clip]` (Zheng et al., 2023, arXiv:2307.04964).

    The moments are those of all episodes so far, with this batch's. While all rewards are equal, the result is 0.
    One huge reward would give all later episodes the same result. So the moments start afresh if their deviation is
    above a million, and above a million times the batch's largest reward.
    """
    check_range(0, clip=clip)
    total, own = masked_sum(reward, mask), own_samples(mask, kind)
    largest = jnp.where(own, jnp.abs(total), 0).max()
    swamped = own.any() & (state.std / _SWAMPED > jnp.maximum(largest, 1))
    state = _Moments(*(jnp.where(swamped, 0, x) for x in state))
    unit = unit_of(jnp.stack([largest, state.mean, state.std]), jnp.array(True))[0]
    total, old_mean, old_std = total / unit, state.mean / unit, state.std / unit
    count = state.episodes + own.sum()
    # Distances from a reward that was seen are exactly 0 for equal rewards, so no rounding error is scaled up.
    pivot = jnp.where((state.episodes == 0) & own.any(), jnp.where(own, total, -jnp.inf).max(), old_mean)
    shift = jnp.where(own, total - pivot, 0).sum() / jnp.maximum(count, 1)
    deviation = total - pivot - shift
    earlier = jnp.maximum(state.episodes - 1, 0) * old_std**2 + state.episodes * shift**2
    std = jnp.sqrt((earlier + jnp.where(own, deviation**2, 0).sum()) / jnp.maximum(count - 1, 1))
    normalized = jnp.clip(deviation / jnp.where(std > 0, std, jnp.inf), -clip, clip)
    return on_last_action(normalized, mask), _Moments(count, (pivot + shift) * unit, std * unit)


def par(reward: jax.Array, ref_rewards: jax.Array, mask: jax.Array) -> jax.Array:
    """Preference as reward: `mean_j sigmoid(R - R_j)` over the reference's samples (Fu et al., 2025, arXiv:2502.18770).

    It is the Bradley-Terry chance of beating the reference. A prompt whose `ref_rewards` are all missing gets 1/2.
    """
    return on_last_action(_mean_win(jax.nn.sigmoid(_leads(reward, ref_rewards, mask)), ref_rewards), mask)


def infalign(reward: jax.Array, ref_rewards: jax.Array, mask: jax.Array, *, tilt: float = 10.0) -> jax.Array:
    """InfAlign's `sign(tilt) exp(tilt C)`, or `C` if `tilt` is 0 (Balashankar et al., 2024, arXiv:2412.19792).

    C is the share of the reference's samples that the episode beats, with a tie as half, and 1/2 if all are missing.
    A positive `tilt` prepares the policy for best-of-N decoding, and a negative one for worst-of-N.
    """
    check_range(-40, 40, tilt=tilt)  # Beyond that, the square of a reward overflows.
    quantile = _mean_win((1 + jnp.sign(_leads(reward, ref_rewards, mask))) / 2, ref_rewards)
    return on_last_action(jnp.where(tilt == 0, quantile, jnp.sign(tilt) * jnp.exp(tilt * quantile)), mask)


def _leads(reward: jax.Array, ref_rewards: jax.Array, mask: jax.Array) -> jax.Array:
    """`[B, G, N]`, each episode's total less each of the reference's."""
    chex.assert_shape(ref_rewards, (len(mask), None))
    return masked_sum(reward, mask)[..., None] - ref_rewards[:, None]


def _mean_win(wins: jax.Array, ref_rewards: jax.Array) -> jax.Array:
    known = jnp.broadcast_to(~jnp.isnan(ref_rewards)[:, None], wins.shape)
    return jnp.where(known.any(-1), mean_where(wins, known, -1), 0.5)
