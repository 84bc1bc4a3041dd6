"""The one decoder that every family is a setting of. The caller supplies attention, and with it the mask and cache."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm.models._layers import ACTIVATIONS, INIT, LORA_A, LORA_B, Linear, Params, Rope, einsum, rotate, soft_cap

Axes = tuple[str | None, ...]  # The logical names of an array's axes, which the runtime maps to those of the mesh.
Constrain = Callable[[jax.Array, Axes], jax.Array]  # Applies a sharding constraint to an activation.

_ROWS = ("rows", None, None)
_KEPT = ("rows", "kept_tokens", None)  # Between layers, where an activation is kept for the backward pass.
_UNLIMITED = 2**30  # The window of a global layer among local ones.
_PARAM_AXES: dict[str, Axes] = {
    "embedding": ("vocab", "width"),
    "unembedding": ("vocab", "width"),
    "positions": (None, "width"),
    "query": ("width", "heads"),
    "key": ("width", "heads"),
    "value": ("width", "heads"),
    "output": ("heads", "width"),
    "gate": ("width", "mlp"),
    "up": ("width", "mlp"),
    "down": ("mlp", "width"),
}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """The task of a decoder that scores text, and the settings with which it was trained for it."""

    REWARD = "reward"  # A sequence classifier.
    PROCESS = "process_reward"  # A token classifier.
    PREFERENCE = "preference"  # A language model that is trained to compare two responses.

    task: str
    labels: tuple[str, ...] = ()
    exclusive: bool = False  # Whether the labels' probabilities sum to 1.
    pad_id: int | None = None  # A sequence classifier is read at the last token that is not this one.
    pad_token: str | None = None
    step_separator: str | None = None
    rubric: str | None = None

    @property
    def is_classifier(self) -> bool:
        return self.task in (self.REWARD, self.PROCESS)

    @property
    def has_one_score(self) -> bool:
        """Whether the classifier amounts to a value head: a reward, or the log-odds of the second of two labels."""
        return (self.task, len(self.labels)) in ((self.REWARD, 1), (self.PROCESS, 2))


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The architecture of a decoder. Dropout is absent on purpose: it would make the policy differ from itself."""

    family: str
    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    activation: str
    norm_eps: float
    tied_embeddings: bool
    gated_mlp: bool = True
    rms_norm: bool = True
    norm_offset: bool = False  # Whether a norm multiplies by 1 plus its weight.
    sandwich_norm: bool = False  # Whether the outputs of attention and the MLP are normalised too.
    qk_norm: bool = False
    attention_bias: bool = False  # Of queries, keys and values.
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    query_scale: float | None = None  # None stands for head_dim ** -0.5.
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    rope: Rope | None = None  # None stands for learned positions.
    local_layers: tuple[int, ...] = ()  # The layers with sliding-window attention.
    window: int | None = None  # How many tokens a local layer sees, counting the current one.
    local_rope: Rope | None = None  # None if local layers use `rope` too.
    scoring: Scoring | None = None  # None for an ordinary language model.

    @property
    def classifier(self) -> Scoring | None:
        return self.scoring if self.scoring and self.scoring.is_classifier else None

    def with_scoring(self, scoring: Scoring | None) -> "DecoderConfig":
        """The same backbone for another task. A classifier has no use for an unembedding of its own."""
        tied = self.tied_embeddings or bool(scoring and scoring.is_classifier)
        return dataclasses.replace(self, scoring=scoring, tied_embeddings=tied)


class Attend(Protocol):
    """An attention function. It returns its output, with the shapes of `attention`, and the layer's new cache.

    A token sees those that are less than `window` positions before it. The window is traced if the layers differ.
    """

    def __call__(
        self, query: jax.Array, key: jax.Array, value: jax.Array, cache: Any, /, *, window: Any, softcap: float | None
    ) -> tuple[jax.Array, Any]: ...


class Decoder(nn.Module):
    """Maps tokens to final hidden states. Logits are left to the caller, who needs only a few at a time.

    The layers' parameters are stacked along a leading axis. With `unroll` they may also be a list, one per layer.
    `remat` needs the scan: in unrolled layers XLA merges the recomputation with the forward pass again.
    """

    config: DecoderConfig
    dtype: Any = jnp.float32
    remat: bool = False
    unroll: bool = False
    head_shards: int = 1  # Among how many devices the attention heads are split.

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        attend: Attend,
        cache: Any = None,
        constrain: Constrain = lambda x, _: x,
        gather: Callable[[Params], Params] = lambda params: params,
    ) -> tuple[jax.Array, Any]:
        """Returns hidden states `[rows, tokens, width]`, and each layer's new cache, stacked or listed like `cache`.

        `gather` all-gathers a layer's parameters just before they are used.
        """
        c = self.config
        block = _Block(c, self.dtype, self.head_shards, parent=None)
        x = self.param("embedding", INIT, (c.vocab_size, c.width))[constrain(tokens, ("lookups",))]
        x = constrain(constrain(x, ("lookups", None, "width")), _ROWS).astype(jnp.float32) * c.embedding_scale
        if not c.tied_embeddings and self.is_initializing():
            self.param("unembedding", INIT, (c.vocab_size, c.width))
        if c.rope is None:
            x += self.param("positions", INIT, (c.context_length, c.width))[positions]
        rotation_and_window = _rotation_and_window(c, positions)
        are_local = np.isin(range(c.num_layers), c.local_layers)

        def init_layers() -> Params:
            keys = jax.random.split(self.make_rng("params"), c.num_layers)
            return jax.vmap(lambda key: block.init(key, x, None, None, attend, None, constrain)["params"])(keys)

        def layer(x: jax.Array, inputs: tuple[Params, Any, Any]) -> Any:
            params, cache, is_local = inputs
            # Constrained at both ends, or XLA may shard a cotangent like the weights, and then gather the whole batch.
            x = constrain(constrain(x, _KEPT), _ROWS)
            variables = {"params": gather(params)}
            x, cache = block.apply(variables, x, *rotation_and_window(is_local), attend, cache, constrain)
            return constrain(constrain(x, _ROWS), _KEPT), cache

        layers = self.variable("params", "layers", init_layers).value
        step = jax.checkpoint(layer, prevent_cse=False) if self.remat else layer
        if self.unroll:
            step = jax.jit(step)  # The layer is then traced and differentiated once, and not once per layer.
            caches, new_cache = [None] * c.num_layers if cache is None else cache, []
            for inputs in zip(unstack(layers), caches, are_local, strict=True):
                x, layer_cache = step(x, inputs)
                new_cache.append(layer_cache)
        else:
            x, new_cache = jax.lax.scan(step, x, (layers, cache, are_local))
        return constrain(_norm(c, "final_norm")(x), _ROWS), new_cache

    @nn.nowrap
    def run(self, params: Params, *args: Any) -> Any:
        """`__call__` as a pure function of the parameters."""
        return self.apply({"params": params}, *args)

    @nn.nowrap
    def logits(self, hidden: jax.Array, matrix: jax.Array) -> jax.Array:
        """Maps `[B, N, width]` to `[B, N, vocabulary]`, given the `unembedding` matrix."""
        logits = einsum("td,vd->tv", jax.lax.collapse(hidden, 0, 2), matrix, self.dtype)
        return soft_cap(logits.reshape(*hidden.shape[:2], -1), self.config.logit_softcap)

    @nn.nowrap
    def abstract_params(self) -> Params:
        """The shapes and dtypes of the parameters."""
        tokens = jax.ShapeDtypeStruct((1, 1), jnp.int32)
        init = functools.partial(self.init, attend=lambda query, *_, **__: (query, None))
        return jax.eval_shape(lambda t: init(jax.random.key(0), t, t)["params"], tokens)


class _Block(nn.Module):
    """One transformer layer. The names of its modules are those of the parameters in checkpoints."""

    config: DecoderConfig
    dtype: Any
    head_shards: int

    @nn.compact
    def __call__(
        self, x: jax.Array, rotation: Any, window: Any, attend: Attend, cache: Any, constrain: Constrain
    ) -> tuple[jax.Array, Any]:
        c = self.config
        h, cache = self._attention(_norm(c, "attention_norm")(x), rotation, window, attend, cache, constrain)
        x += _norm(c, "attention_output_norm")(h) if c.sandwich_norm else h
        h = self._mlp(_norm(c, "mlp_norm")(x), constrain)
        x += _norm(c, "mlp_output_norm")(h) if c.sandwich_norm else h
        return x, cache

    def _attention(
        self, x: jax.Array, rotation: Any, window: Any, attend: Attend, cache: Any, constrain: Constrain
    ) -> tuple[jax.Array, Any]:
        c, lead = self.config, x.shape[:2]
        query, key, value = (
            Linear(heads * c.head_dim, c.attention_bias, self.dtype, name=name)(x).reshape(*lead, heads, c.head_dim)
            for name, heads in (("query", c.num_heads), ("key", c.num_kv_heads), ("value", c.num_kv_heads))
        )
        if c.qk_norm:
            query, key = _norm(c, "query_norm")(query), _norm(c, "key_norm")(key)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        query = query.reshape(*lead, c.num_kv_heads, -1, c.head_dim) * (c.query_scale or c.head_dim**-0.5)
        q, k, v = (constrain(y, ("rows", None, "heads")) for y in _repeat_kv(query, key, value, self.head_shards))
        h, cache = attend(q, k, v, cache, window=window, softcap=c.attention_softcap)
        h = h.reshape(*lead, c.num_kv_heads, -1, c.head_dim)[:, :, :, : query.shape[3]]  # Drops padded queries.
        return Linear(c.width, c.output_bias, self.dtype, name="output")(h.reshape(*lead, -1)), cache

    def _mlp(self, x: jax.Array, constrain: Constrain) -> jax.Array:
        c = self.config
        up = Linear(c.mlp_width, c.mlp_bias, self.dtype, name="up")(x)
        if c.gated_mlp:
            h = ACTIVATIONS[c.activation](Linear(c.mlp_width, c.mlp_bias, self.dtype, name="gate")(x)) * up
        else:
            h = ACTIVATIONS[c.activation](up)
        return Linear(c.width, c.mlp_bias, self.dtype, name="down")(constrain(h, ("rows", None, "mlp")))


class _OffsetRMSNorm(nn.Module):
    """Gemma's RMSNorm, which multiplies by 1 plus its weight."""

    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = 1 + self.param("scale", nn.initializers.zeros, x.shape[-1:])
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * scale


def _norm(config: DecoderConfig, name: str) -> nn.Module:
    if config.norm_offset:
        return _OffsetRMSNorm(config.norm_eps, name=name)
    return (nn.RMSNorm if config.rms_norm else nn.LayerNorm)(config.norm_eps, use_fast_variance=False, name=name)


def _rotation_and_window(config: DecoderConfig, positions: jax.Array) -> Callable[[jax.Array], tuple[Any, Any]]:
    """A function from whether a layer is local to its rotation and its window. What all layers share is not traced."""
    rotation, local_rotation = (rope and rope.at(positions) for rope in (config.rope, config.local_rope))
    window = config.window if config.local_layers else None

    def pick(is_local: jax.Array, local: Any, other: Any) -> Any:
        if local is None or len(config.local_layers) == config.num_layers:
            return other if local is None else local
        return jax.tree.map(lambda a, b: jnp.where(is_local, a, b), local, _UNLIMITED if other is None else other)

    return lambda is_local: (pick(is_local, local_rotation, rotation), pick(is_local, window, None))


def _repeat_kv(query: jax.Array, key: jax.Array, value: jax.Array, shards: int) -> tuple[jax.Array, ...]:
    """Copies KV heads until they divide among `shards` devices. The copies split the queries, padded if need be."""
    *lead, heads, group, head_dim = query.shape
    copies = shards // math.gcd(heads, shards)
    query = jnp.pad(query, [(0, 0), (0, 0), (0, 0), (0, -group % copies), (0, 0)])
    return query.reshape(*lead, heads * copies, -1, head_dim), key.repeat(copies, 2), value.repeat(copies, 2)


def param_axes(path: tuple[str, ...], ndim: int) -> Axes:
    """The logical names of a parameter's axes. Vectors have none."""
    axes = _PARAM_AXES.get(path[-2] if path[-1] in ("kernel", LORA_A, LORA_B) else path[-1], ())
    axes = {LORA_A: (*axes[:1], None), LORA_B: (None, *axes[1:])}.get(path[-1], axes)  # The rank is never sharded.
    return (None,) * (ndim - len(axes)) + axes


def unstack(layers: Params | list[Params]) -> list[Params]:
    """One parameter tree per layer."""
    if isinstance(layers, list):
        return layers
    leaves, structure = jax.tree.flatten(layers)
    return [jax.tree.unflatten(structure, layer) for layer in zip(*map(jnp.unstack, leaves), strict=True)]


def unembedding(params: Params) -> jax.Array:
    """The `[vocabulary, width]` matrix that turns hidden states into logits."""
    return params["unembedding" if "unembedding" in params else "embedding"]


def cast_matrices(params: Params, dtype: Any) -> Params:
    """Rounds the weights that are only ever read in `dtype`, so the model's outputs do not change.

    The embedding is left alone, because its rows are added in float32.
    """
    layers = jax.tree.map_with_path(lambda p, x: x.astype(dtype) if p[-1].key == "kernel" else x, params["layers"])
    cast = {**params, "layers": layers}
    if "unembedding" in params:
        cast["unembedding"] = params["unembedding"].astype(dtype)
    return cast
