"""Quantities that need the whole vocabulary. Each maps `[..., vocabulary]` logits to one number per action.

A loss that takes one of these names gets it as `[B, G, T]`. The trainer calls the function on a few actions at a time,
so the logits of all tokens never exist together. Where an action was chosen from a set of allowed tokens, the logits
outside the set are `EXCLUDED`.
"""

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from jaxrl_lm.mdp import check_range, share_of

__all__ = [
    "adaptive_kl",
    "clamped_entropy",
    "collision_entropy",
    "extrapolated_kl",
    "extrapolated_logp",
    "forward_kl",
    "ref_forward_kl",
    "ref_kl",
    "reverse_kl",
]

# The logit of a token that is not allowed. Its probability is 0, and its powers stay finite, so `0 * x**2` is no NaN.
EXCLUDED = -1e9


def _kl(logits: jax.Array, other_logits: jax.Array) -> jax.Array:
    logp = jax.nn.log_softmax(logits)
    return (jnp.exp(logp) * (logp - jax.nn.log_softmax(other_logits))).sum(-1)


def _extrapolate(strong: jax.Array, weak: jax.Array, alpha: jax.Array | float) -> jax.Array:
    return stop_gradient(alpha * strong + (1 - alpha) * weak)


def ref_kl(logits: jax.Array, ref_logits: jax.Array) -> jax.Array:
    """`KL(pi || ref)` at the state."""
    return _kl(logits, ref_logits)


def ref_forward_kl(logits: jax.Array, ref_logits: jax.Array) -> jax.Array:
    """`KL(ref || pi)` at the state."""
    return _kl(ref_logits, logits)


def collision_entropy(logits: jax.Array) -> jax.Array:
    """`-log sum_v pi(v)^2` at the state."""
    return -jax.nn.logsumexp(2 * jax.nn.log_softmax(logits), -1)


def _lowest(logits: jax.Array, count: jax.Array) -> jax.Array:
    """True on the `count` lowest logits. It finds the threshold bit by bit, as sorting a vocabulary is far slower."""
    bits, sign = jax.lax.bitcast_convert_type(stop_gradient(logits).astype(jnp.float32), jnp.uint32), jnp.uint32(2**31)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)  # These integers have the order of the floats.

    def refine(threshold: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        trial = threshold | bit
        return jnp.where((keys < trial).sum(-1, keepdims=True) <= count, trial, threshold), None

    threshold = jax.lax.scan(refine, jnp.zeros_like(keys[..., :1]), sign >> jnp.arange(32, dtype=jnp.uint32))[0]
    below, tied = keys < threshold, keys == threshold
    return below | (tied & (below.sum(-1, keepdims=True) + tied.cumsum(-1) <= count))


def clamped_entropy(logits: jax.Array, *, share: float = 0.4) -> jax.Array:
    """AEnt's entropy of the softmax without the lowest `share` of the allowed tokens. The likeliest always stays."""
    check_range(0, 1, share=share)
    excluded = (logits == EXCLUDED).sum(-1, keepdims=True)
    size = logits.shape[-1] - excluded
    kept = ~_lowest(logits, excluded + jnp.minimum(share_of(share, size), size - 1)) & (logits != -jnp.inf)
    logp = jnp.where(kept, jax.nn.log_softmax(jnp.where(kept, logits, -jnp.inf)), 0)
    return -(jnp.exp(logp) * logp).sum(-1)


def forward_kl(logits: jax.Array, teacher_logits: jax.Array) -> jax.Array:
    """`KL(teacher || pi)` at the state."""
    return _kl(teacher_logits, logits)


def reverse_kl(logits: jax.Array, teacher_logits: jax.Array) -> jax.Array:
    """`KL(pi || teacher)` at the state."""
    return _kl(logits, teacher_logits)


def extrapolated_logp(
    teacher_logits: jax.Array, ref_logits: jax.Array, action: jax.Array, *, alpha: float = 1.2
) -> jax.Array:
    """The action's log-probability under `softmax(alpha teacher + (1 - alpha) ref)`."""
    logp = jax.nn.log_softmax(_extrapolate(teacher_logits, ref_logits, alpha))
    return jnp.where(jnp.arange(logp.shape[-1]) == action[..., None], logp, 0).sum(-1)


def extrapolated_kl(
    logits: jax.Array, teacher_logits: jax.Array, ref_logits: jax.Array, *, alpha: float = 1.2
) -> jax.Array:
    """`KL(pi || softmax(alpha teacher + (1 - alpha) ref)) / alpha`: AlignDistil's simple form of `adaptive_kl`."""
    return _kl(logits, _extrapolate(teacher_logits, ref_logits, alpha)) / alpha


def adaptive_kl(
    logits: jax.Array, teacher_logits: jax.Array, swapped_logits: jax.Array, *, scale: float = 15.0
) -> jax.Array:
    """AlignDistil's `KL(pi || softmax(teacher + w (teacher - swapped))) / w`.

    The teacher is a DPO model, and `swapped` one trained on swapped labels. `w` is 0.001 plus `scale` times the L1
    distance between their distributions, so the target goes furthest where they disagree most.
    """
    distance = jnp.abs(jax.nn.softmax(teacher_logits) - jax.nn.softmax(swapped_logits)).sum(-1)
    weight = stop_gradient(scale * distance + 1e-3)
    return _kl(logits, _extrapolate(teacher_logits, swapped_logits, 1 + weight[..., None])) / weight
