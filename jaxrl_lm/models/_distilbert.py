"""DistilBERT with a sequence-classification head."""

import dataclasses
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxrl_lm.errors import UserError
from jaxrl_lm.models._config import check_activation
from jaxrl_lm.models._decoder import Params
from jaxrl_lm.models._hub import read_json
from jaxrl_lm.models._layers import ACTIVATIONS, Linear, attention
from jaxrl_lm.models._scoring import read_labels
from jaxrl_lm.models._tensors import Tensors


@dataclasses.dataclass(frozen=True)
class ClassifierConfig:
    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    context_length: int
    activation: str
    labels: tuple[str, ...]
    exclusive: bool  # Whether the labels' probabilities sum to 1.


class DistilBert(nn.Module):
    """Maps right-padded tokens `[texts, tokens]` to logits `[texts, labels]`. Modules have the checkpoint's names."""

    config: ClassifierConfig

    @nn.compact
    def __call__(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        c, positions = self.config, jnp.arange(tokens.shape[1])
        visible = positions < lengths[:, None, None]

        def norm(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(1e-12, use_fast_variance=False, name=name)(x)

        x = nn.Embed(c.vocab_size, c.width, name="embeddings.word_embeddings")(tokens)
        x += nn.Embed(c.context_length, c.width, name="embeddings.position_embeddings")(positions)
        x = norm("embeddings.LayerNorm", x)
        for i in range(c.num_layers):
            layer = f"transformer.layer.{i}"
            context = x
            if i == c.num_layers - 1:
                x = x[:, :1]  # The classifier reads the first token alone.
            query, key, value = (
                Linear(c.width, name=f"{layer}.attention.{part}_lin")(y).reshape(*y.shape[:2], c.num_heads, -1)
                for part, y in (("q", x), ("k", context), ("v", context))
            )
            h = attention(query[:, :, :, None] * query.shape[-1] ** -0.5, key, value, visible, jnp.float32)
            h = Linear(c.width, name=f"{layer}.attention.out_lin")(h.reshape(x.shape))
            x = norm(f"{layer}.sa_layer_norm", x + h)
            h = ACTIVATIONS[c.activation](Linear(c.mlp_width, name=f"{layer}.ffn.lin1")(x))
            x = norm(f"{layer}.output_layer_norm", x + Linear(c.width, name=f"{layer}.ffn.lin2")(h))
        pooled = jax.nn.relu(Linear(c.width, name="pre_classifier")(x))
        return Linear(len(c.labels), name="classifier")(pooled)[:, 0]


def read_classifier_config(folder: Path) -> ClassifierConfig:
    path = folder / "config.json"
    hf = read_json(path)
    try:
        if hf.get("model_type") != "distilbert":
            raise ValueError(
                f"the classifier type {hf.get('model_type')!r} is not supported. Use distilbert or a decoder"
            )
        check_activation(activation := hf.get("activation", "gelu"))
        labels, exclusive = read_labels(hf)
        return ClassifierConfig(
            vocab_size=hf["vocab_size"],
            width=hf["dim"],
            mlp_width=hf["hidden_dim"],
            num_layers=hf["n_layers"],
            num_heads=hf["n_heads"],
            context_length=hf["max_position_embeddings"],
            activation=activation,
            labels=labels,
            exclusive=exclusive,
        )
    except KeyError as error:
        raise UserError(f"{path}: the setting {error} is missing.") from error
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error


def load_classifier_params(folder: Path, model: DistilBert) -> Params:
    """The classifier's parameters as float32 NumPy arrays."""
    tensors = Tensors(folder, "distilbert.")
    abstract = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int), jnp.ones(1, int))["params"]
    params = {}
    for (module, leaf), spec in flatten_dict(abstract).items():
        name = f"{module}.{'bias' if leaf == 'bias' else 'weight'}"
        tensors.check(name, spec.shape[::-1] if leaf == "kernel" else spec.shape)
        params[module, leaf] = tensors.read(name).T if leaf == "kernel" else tensors.read(name)
    return unflatten_dict(params)
