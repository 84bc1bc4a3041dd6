"""From parameters and a packed batch to `[B, G, T]` readouts, without ever holding the logits of all tokens."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.models import Q_HEADS, Decoder, Params, action_values, state_values, straight_through, unembedding
from jaxrl_lm.runtime._attention import tree_attention
from jaxrl_lm.runtime._compiler import compiler_options
from jaxrl_lm.runtime._mesh import GATHERED, TRAINING, constrain, gather_layer, gather_rounded, on_cpu, row_shards
from jaxrl_lm.runtime._packing import Batch, by_episode
from jaxrl_lm.runtime._queue import sum_results
from jaxrl_lm.vocabulary import EXCLUDED

# Actions per device whose logits exist at one time, on a CPU and elsewhere.
_CHUNK = {True: 128, False: 512}
# A CPU is short of time and not of memory. It keeps up to this many logits for the backward pass.
_MOST_KEPT = 2**26


def _chosen(logits: jax.Array, action: jax.Array) -> jax.Array:
    # A masked sum, unlike a gather, needs no communication when the vocabulary is sharded.
    return jnp.where(jnp.arange(logits.shape[-1]) == action[..., None], logits, 0).sum(-1)


def _logp(logits: jax.Array, action: jax.Array) -> jax.Array:
    return _chosen(logits, action) - jax.nn.logsumexp(logits, -1)


def _entropy(logits: jax.Array, action: jax.Array) -> jax.Array:
    log_probs = jax.nn.log_softmax(logits)
    return -(jnp.exp(log_probs) * log_probs).sum(-1)


def _log_partition(logits: jax.Array, action: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(logits, -1)


def _mean_logp(logits: jax.Array, action: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
    return logits.mean(-1, where=allowed) - jax.nn.logsumexp(logits, -1)


# The outputs that have an entry for every token, each with the head that it needs.
WIDE_OUTPUTS: dict[str, str | None] = {"logits": None} | {f"{head}_logits": head for head in Q_HEADS}
# Readouts that reduce one of those.
_REDUCTIONS: dict[str, tuple[str, Callable[[jax.Array, jax.Array], jax.Array]]] = {
    "logp": ("logits", _logp),
    "entropy": ("logits", _entropy),
    "log_partition": ("logits", _log_partition),
    "mean_logp": ("logits", _mean_logp),
    **{head: (f"{head}_logits", _chosen) for head in Q_HEADS},
    **{f"{head}_logp": (f"{head}_logits", _logp) for head in Q_HEADS},
}
_VALUES = ("value", "value_after", "value_ahead")  # The last is what bootstrap values are taken from.
# Every readout, with the head that it needs. Each is one number per action, but `hidden` is a vector.
READOUTS = {name: WIDE_OUTPUTS[wide] for name, (wide, _) in _REDUCTIONS.items()} | dict.fromkeys(_VALUES, "value")
READOUTS["hidden"] = None

Readouts = dict[str, jax.Array]
# From the wide outputs of several models, by model and name, and the actions, to one number per action, by name.
Joint = Callable[[Mapping[str, Mapping[str, jax.Array]], jax.Array], Readouts]


def check_readouts(params: Params, names: Sequence[str], temperature: Any) -> None:
    """Refuses names that a model with these parameters cannot give, and a temperature that is not positive."""
    known = [name for name, head in READOUTS.items() if head is None or head in params.get("heads", ())]
    if unknown := sorted(set(names) - set(known)):
        raise UserError(f"Unknown readouts {unknown}. For this model, give a list with any of: {', '.join(known)}.")
    if isinstance(temperature, int | float) and not temperature > 0:
        raise UserError(f"The temperature of a readout must be above 0, not {temperature}.")


@functools.partial(jax.jit, static_argnames=("decoder", "mesh", "names"))
def readouts(
    decoder: Decoder, mesh: Mesh, params: Params, batch: Batch, names: tuple[str, ...], temperature: Any = 1.0
) -> Readouts:
    """The named readouts as float32 `[B, G, T]` arrays (`hidden` is `[B, G, T, width]`), 0 outside its actions."""
    return read_together({"": decoder}, mesh, {"": params}, batch, {"": names}, temperature)[0][""]


def read_together(
    decoders: Mapping[str, Decoder],
    mesh: Mesh,
    params: Mapping[str, Params],
    batch: Batch,
    names: Mapping[str, Sequence[str]],
    temperature: Any,
    joint: Joint = lambda *_: {},
) -> tuple[dict[str, Readouts], Readouts]:
    """The readouts of several models, and what `joint` makes of those wide outputs that `names` lists.

    Where an action was chosen from a set, every wide output is `EXCLUDED` outside it.
    """
    hidden = {key: _hidden_states(decoders[key], mesh, params[key], batch) for key in names}
    wide = {key: _wide_outputs(decoders[key], mesh, params[key], temperature, len(batch.tokens)) for key in names}

    def read(states: dict[str, jax.Array], sets: Any, action: jax.Array) -> tuple[dict[str, Readouts], Readouts]:
        outputs, reduced = {}, {}
        for key in names:
            allowed = None if sets is None else _is_allowed(batch.allowed, sets, decoders[key].config.vocab_size)
            outputs[key] = functools.cache(functools.partial(wide[key], states[key], allowed))
            reductions = _REDUCTIONS | {"mean_logp": ("logits", functools.partial(_mean_logp, allowed=allowed))}
            reduced[key] = {
                name: fn(outputs[key](x), action) for name, (x, fn) in reductions.items() if name in names[key]
            }
        return reduced, joint(
            {key: {x: outputs[key](x) for x in WIDE_OUTPUTS if x in names[key]} for key in names}, action
        )

    rows_per_device = -(-len(batch.tokens) // row_shards(mesh))
    chunk = max(_CHUNK[on_cpu(mesh)] // rows_per_device, 1)
    states = {key: jnp.take_along_axis(x, batch.states[:, :, None], 1) for key, x in hidden.items()}
    logits = batch.tokens.size * max(decoders[key].config.vocab_size for key in names)
    keep = on_cpu(mesh) and logits <= _MOST_KEPT and not any(decoders[key].remat for key in names)
    own, joined = _map_chunks(read, (states, batch.sets, batch.actions), chunk, batch.num_actions.max(), keep)

    def of_tokens(by_slot: jax.Array) -> jax.Array:
        return jax.vmap(lambda row, slots: row[slots])(by_slot, batch.slots)

    gather = functools.partial(by_episode, mesh, batch)
    own, joined = jax.tree.map(lambda x: gather(of_tokens(x)), (own, joined))
    for key in names:
        if "hidden" in names[key]:
            own[key]["hidden"] = gather(of_tokens(states[key]))
        for name in (name for name in _VALUES if name in names[key]):
            values = state_values(params[key], hidden[key])
            if name == "value":
                values = of_tokens(jnp.take_along_axis(values, batch.states, 1))
            own[key][name] = gather(values, ahead=name == "value_ahead")
    return own, joined


def read_all(
    decoder: Decoder,
    mesh: Mesh,
    params: Params,
    batches: Sequence[Batch],
    names: tuple[str, ...],
    temperature: float = 1.0,
) -> dict[str, jax.Array]:
    """The readouts of one or more microbatches together. Each is 0 outside its own actions, so they add up."""
    program = outermost_readouts(mesh)
    return sum_results(mesh, lambda batch: program(decoder, mesh, params, batch, names, temperature), batches)


@functools.cache
def outermost_readouts(mesh: Mesh) -> Callable[..., Readouts]:
    static = ("decoder", "mesh", "names")
    return jax.jit(inspect.unwrap(readouts), static_argnames=static, compiler_options=compiler_options(mesh))


def _hidden_states(decoder: Decoder, mesh: Mesh, params: Params, batch: Batch) -> jax.Array:
    """`[R, L, width]`, after each token."""
    attention = tree_attention(mesh, batch.end, batch.positions, decoder)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, _: None, **layer: Any) -> tuple[jax.Array, None]:
        return attention(query, key, value, **layer), None

    rules = GATHERED if decoder.config.width % mesh.shape["fsdp"] else TRAINING  # A width that stays whole.
    if not decoder.remat:
        layout = functools.partial(constrain, mesh, rules=rules)
        return decoder.run(params, batch.tokens, batch.positions, attend, None, layout)[0]
    # Only each layer's input is kept, so the tensor axis can split it, and gathered matrices do not pile up.
    layout = functools.partial(constrain, mesh, rules={**rules, "kept_tokens": ("tensor",)})
    gather = functools.partial(gather_layer, mesh, decoder.dtype)
    return decoder.run(params, batch.tokens, batch.positions, attend, None, layout, gather)[0]


def _is_allowed(table: jax.Array, sets: jax.Array, vocab_size: int) -> jax.Array:
    """`[R, N, vocabulary]`, from each row's table of sets and `[R, N]` indices into it. -1 allows every token."""
    packed = jnp.take_along_axis(table, sets[..., None], 1)
    return jnp.unpackbits(packed, -1, count=vocab_size).astype(bool) | (sets[..., None] < 0)


def _wide_outputs(
    decoder: Decoder, mesh: Mesh, params: Params, temperature: Any, rows: int
) -> Callable[..., jax.Array]:
    """A function from hidden states, the allowed tokens (or None) and a name in WIDE to that output.

    Its matrices are gathered here, once, and each shard of the rows has a copy of its own. Their gradients are then
    added up once, and not after every chunk.
    """
    shards = 1 if rows % row_shards(mesh) else row_shards(mesh)

    def product(fn: Callable[[jax.Array, jax.Array], jax.Array], matrix: jax.Array) -> Callable[..., jax.Array]:
        whole = constrain(mesh, matrix, ("vocab", "width"), GATHERED)
        if mesh.size == 1 and on_cpu(mesh):
            return lambda hidden: fn(hidden, whole)

        @functools.partial(jax.checkpoint, prevent_cse=False)  # Or each chunk would keep a float32 copy.
        def apply(hidden: jax.Array, rounded: jax.Array, whole: jax.Array) -> jax.Array:
            return fn(hidden, straight_through(rounded, whole))

        both = [gather_rounded(mesh, matrix, ("vocab", "width"), decoder.dtype), whole]
        if shards == 1:
            return lambda hidden: apply(hidden, *both)
        copies = [constrain(mesh, jnp.broadcast_to(x, (shards, *x.shape)), ("rows", "vocab")) for x in both]
        return lambda x: jax.lax.collapse(jax.vmap(apply)(x.reshape(shards, -1, *x.shape[1:]), *copies), 0, 2)

    def values(head: Params, hidden: jax.Array, matrix: jax.Array) -> jax.Array:
        return action_values(head | {"unembedding": matrix}, hidden, decoder.dtype)

    heads = {name: x for name, x in params.get("heads", {}).items() if name in Q_HEADS}
    products = {name: product(functools.partial(values, x), x["unembedding"]) for name, x in heads.items()}
    logits = product(decoder.logits, unembedding(params))

    def output(hidden: jax.Array, allowed: jax.Array | None, name: str) -> jax.Array:
        result = products[head](hidden) if (head := WIDE_OUTPUTS[name]) else logits(hidden) / temperature
        if allowed is not None:
            result = jnp.where(allowed, result, EXCLUDED)
        return constrain(mesh, result, ("rows", None, "vocab"))

    return output


def _map_chunks(fn: Callable[..., Any], inputs: tuple[Any, ...], chunk: int, used: jax.Array, keep: bool) -> Any:
    """Applies `fn` to `[R, chunk, ...]` pieces of `[R, L, ...]` inputs.

    The backward pass applies it again, except for its matrix products if `keep` is true.
    Pieces past the first `used` columns are skipped and give zeros, so one program serves any number of actions.
    """
    rows, length = inputs[-1].shape[:2]
    chunk = min(chunk, length)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % chunk), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(rows, -1, chunk, *x.shape[2:]).swapaxes(0, 1)

    def skip(*piece: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn, *piece))

    policy = jax.checkpoint_policies.dots_saveable if keep else None

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def apply(entry: tuple[Any, ...]) -> Any:
        start, *piece = entry
        return jax.lax.cond(start < used, fn, skip, *piece)

    pieces = jax.lax.map(apply, (jnp.arange(0, length, chunk), *jax.tree.map(split, inputs)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, -1)[:, :length], pieces)
