"""The arithmetic of a model, from its shape. XLA's own count takes a loop's body only once."""

import jax

from jaxrl_lm.models import Q_HEADS
from jaxrl_lm.runtime._model import Model


def layer_weights(model: Model) -> int:
    return sum(x.size for x in jax.tree.leaves(model.params["layers"]) if x.ndim == 3)


def output_weights(model: Model) -> int:
    config = model.decoder.config
    return config.vocab_size * config.width * (1 + len(model.params.get("heads", {}).keys() & Q_HEADS))


def attention_flops(model: Model, seen: float) -> float:
    """Of the forward pass, in all layers, for a token that has so many to attend to."""
    config = model.decoder.config
    local = len(config.local_layers)
    keys = (config.num_layers - local) * seen + local * min(seen, config.window or seen)
    return 4 * config.num_heads * config.head_dim * keys
