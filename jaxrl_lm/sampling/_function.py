"""Sampling as a pure function of arrays, for a training loop of one's own."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Decoder, Params
from jaxrl_lm.runtime import Model, check_stop_ids, constrain, row_shards
from jaxrl_lm.sampling._cache import prefill_prompts
from jaxrl_lm.sampling._decoding import Decoding
from jaxrl_lm.sampling._draw import DrawSettings, check_allowed, fold_each


def sample(
    model: Model,
    params: Params,
    prompts: jax.typing.ArrayLike,
    lengths: jax.typing.ArrayLike,
    key: jax.Array,
    *,
    max_new_tokens: int,
    samples: int = 1,
    temperature: float | jax.Array = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_ids: Sequence[int] | None = None,
    allowed: Sequence[int] | None = None,
) -> dict[str, jax.Array]:
    """Samples responses to token ids. It is pure, to `jit` and shard like `Model.readouts`, and has no gradient.

    It draws the tokens that `generate` draws with the same key.

    Args:
      model: from `load_model`. Its own `params` are not read.
      params: parameters with the structure of `model.params`.
      prompts: `[B, P]` token ids, padded on the right.
      lengths: `[B]`, the number of tokens in each prompt. A row with 0 is filler, and gets no tokens.
      key: a JAX random key.
      max_new_tokens: T, where a response is cut off.
      samples: G, how many responses each prompt gets.
      temperature: divides the logits; 0 is greedy. It may be traced.
      top_k: keep only this many of the likeliest tokens.
      top_p: then keep only the likeliest tokens that make up this share of the probability.
      stop_ids: the tokens that end a response; by default the model's EOS tokens.
      allowed: the token ids to choose among.

    Returns:
      `tokens`, `logp` (under the distribution sampled from) and `mask`, each `[B, G, T]` and 0 past a response's end,
      and `terminated`, `[B, G]`. Broken weights give a `logp` of NaN, and so do traced prompts that are out of range.
    """
    config, prompts, lengths = model.decoder.config, jnp.asarray(prompts), jnp.asarray(lengths)
    are_integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (prompts, lengths))
    if not are_integers or prompts.ndim != 2 or lengths.shape != prompts.shape[:1] or not prompts.size:
        raise UserError(f"prompts must be [B, P] integers and lengths [B], not {prompts.shape} and {lengths.shape}.")
    for name, count in (
        ("max_new_tokens", max_new_tokens),
        ("samples", samples),
        ("top_k", 1 if top_k is None else top_k),
    ):
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise UserError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise UserError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if not isinstance(temperature, jax.core.Tracer) and not 0 <= temperature < np.inf:
        raise UserError(f"temperature must be a number of at least 0, not {temperature!r}.")
    check_allowed(allowed, config.vocab_size)

    longest = min(prompts.shape[1], config.context_length - max_new_tokens)
    prompts = jnp.where(jnp.arange(prompts.shape[1]) < lengths[:, None], prompts, 0)
    is_valid = (lengths >= 0) & (lengths <= longest) & ((prompts >= 0) & (prompts < config.vocab_size)).all(1)
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
        raise UserError(
            f"Token ids must be from 0 to {config.vocab_size - 1}, and lengths from 0 to {longest}: the width of "
            f"prompts, or what max_new_tokens leaves of the model's context of {config.context_length}."
        )
    settings = DrawSettings.of(config.vocab_size, 1.0, top_k, top_p, allowed)
    settings = settings._replace(temperature=jnp.float32(temperature))
    static = model.decoder, model.mesh, samples, max_new_tokens, check_stop_ids(model, stop_ids)
    drawn = _sample(*static, *jax.lax.stop_gradient((params, settings)), prompts, lengths, key)
    return drawn | {"logp": jnp.where(is_valid[:, None, None], drawn["logp"], jnp.nan)}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _sample(
    decoder: Decoder,
    mesh: Mesh,
    samples: int,
    max_new_tokens: int,
    stop_ids: tuple[int, ...],
    params: Params,
    settings: DrawSettings,
    prompts: jax.Array,
    lengths: jax.Array,
    key: Any,
) -> dict[str, jax.Array]:
    size, filler = len(prompts), -len(prompts) % row_shards(mesh)
    prompts = constrain(mesh, jnp.pad(prompts, ((0, filler), (0, 0))), ("rows",))
    lengths = constrain(mesh, jnp.pad(lengths, (0, filler)), ("rows",))
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    keys = fold_each(key, len(prompts))
    policy = prefill_prompts(decoder, mesh, params, prompts, lengths)
    decoding = Decoding((policy,), prompts, keys, settings, max_new_tokens, stop_ids)
    walk = decoding.sample(decoding.start(samples), fold_each(keys, samples), max_new_tokens)
    mask = jnp.arange(max_new_tokens) < walk.lengths[..., None]
    drawn = {"tokens": walk.tokens, "logp": walk.logp, "mask": mask, "terminated": walk.stopped}
    return {name: x[:size] for name, x in drawn.items()}
