"""The decode loop, and the moves that searches and guides are made of: append a token, look ahead, rate a prefix."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError, describe_failure
from jaxrl_lm.models import Q_HEADS, action_values, state_values
from jaxrl_lm.runtime import constrain, on_cpu, row_shards
from jaxrl_lm.sampling._cache import CachedModel
from jaxrl_lm.sampling._critics import Guidance
from jaxrl_lm.sampling._draw import DrawSettings, draw, fold_each
from jaxrl_lm.sampling._sizes import sizes_for
from jaxrl_lm.sampling._walk import Continuations, cond, while_loop
from jaxrl_lm.sampling._weights import spread_rows

_LOOK_AHEAD = 2**31 - 1  # Folded into a key, and no position is as large.


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=("max_new_tokens", "stop_ids", "guidance", "rewards"),
    data_fields=("models", "prompts", "keys", "settings", "drawn", "step_ends", "given"),
)
@dataclasses.dataclass(frozen=True)
class Decoding:
    """All that stays the same while B contexts are continued."""

    models: tuple[CachedModel, ...]  # The policy first.
    prompts: Any  # [B, P] the contexts. Only guides and critics read them.
    keys: jax.Array  # [B]
    settings: DrawSettings
    max_new_tokens: int  # The room in a walk.
    stop_ids: tuple[int, ...]
    guidance: Guidance = dataclasses.field(default_factory=Guidance)
    # Scores sequences on the host, where a mask is true: `[B, N, objectives]`. With it, nothing above it is jitted.
    rewards: Callable[[Continuations, jax.Array], jax.Array] | None = None
    drawn: Any = 0  # [B, 1] how many of each context's tokens were drawn with the same key before
    step_ends: jax.Array | None = None  # [vocabulary] true on the tokens at which `sample` pauses
    given: Any = None  # [B, N, T] tokens that `sample` takes in place of those that it draws, or -1

    @property
    def guide(self) -> Any:
        return self.guidance.guide

    def start(self, count: int, limits: jax.Array | None = None) -> Continuations:
        """`count` empty continuations of each context. `[B]` `limits` take the place of `max_new_tokens`."""
        context_lengths = self.models[0].table.lengths
        zeros = jnp.zeros((len(context_lengths), count, self.max_new_tokens), jnp.int32)
        lengths = zeros[:, :, 0]
        walk = Continuations(
            tokens=zeros,
            logp=zeros.astype(jnp.float32),
            lengths=lengths,
            stopped=jnp.broadcast_to(context_lengths[:, None] == 0, lengths.shape),
            limits=lengths + (self.max_new_tokens if limits is None else limits[:, None]),
            hidden=tuple(model.last_hidden().repeat(count, 1) for model in self.models),
            tails=tuple(model.empty_tail(count, self.max_new_tokens) for model in self.models),
        )
        return walk._replace(memory=self.guide.init(Prefixes(self, walk))) if hasattr(self.guide, "init") else walk

    def sample(self, walk: Continuations, keys: jax.Array, steps: int) -> Continuations:
        """Continues each unfinished sequence by up to `steps` tokens. `keys` is `[B, N]`, and is folded by position."""
        if self.guide is None or self.rewards is None:
            return _jitted_decode(dataclasses.replace(self, rewards=None), walk, keys, steps)
        return _decode(self, walk, keys, steps)

    def next_tokens(self, walk: Continuations, keys: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        """Draws a token for each sequence. Gives the tokens, their log-probabilities and the guide's new memory."""
        settings, memory = self.settings, None
        if self.guide is None:
            logits = self.models[0].weights.logits(walk.hidden[0], spread=True)
        else:
            logits, memory = self.log_probabilities(walk, keys)
            settings = settings._replace(temperature=jnp.sign(settings.temperature))  # They are tempered already.
        tokens, logp = _draw_at(self.models[0].weights.mesh, logits, keys, self.drawn + walk.lengths, settings)
        return tokens, logp, memory

    def log_probabilities(self, walk: Continuations, keys: jax.Array | None = None) -> tuple[jax.Array, Any]:
        """`[B, N, vocabulary]` for the next token, tempered and then guided, and the guide's new memory."""
        logp = self.unguided_logp(0, walk)
        if self.guide is None:
            return logp, None
        arguments = logp, Prefixes(self, walk, keys)
        if walk.memory is None:
            guided, memory = _call("The guide", self.guide, *arguments), None
        else:
            guided, memory = _call("The guide", self.guide, *arguments, walk.memory)
        if getattr(guided, "shape", None) != logp.shape:
            raise UserError(f"The guide must return an array of the shape that it was given, {list(logp.shape)}.")
        return self.settings.restrict(guided), memory

    def unguided_logp(self, model: int, walk: Continuations) -> jax.Array:
        """A model's tempered log-probabilities `[B, N, vocabulary]`, among the allowed tokens of the policy."""
        logits = self.models[model].weights.logits(walk.hidden[model])[..., : self.models[0].weights.vocabulary]
        return jax.nn.log_softmax(self.settings.temper(self.settings.restrict(logits)))

    def append(self, walk: Continuations, tokens: jax.Array, logp: jax.Array, where: jax.Array) -> Continuations:
        """Adds a token where `where` is true. The models read it, unless the walk has no tails."""
        walk = _write_tokens(self.stop_ids, walk, tokens, logp, where)
        return _feed_last(self.models, walk) if walk.tails else walk

    def values(self, walk: Continuations, from_models: dict[int, jax.Array] | None = None) -> jax.Array:
        """`[B, N, objectives]`: the rewards of finished sequences and the critics' values of others, if both exist."""
        critics = self.guidance.critics
        if not critics and self.rewards is None:
            raise UserError("This search or guide rates responses, so it needs a critic or a reward.")
        if not critics:
            return self.rewards(walk, jnp.ones_like(walk.stopped))  # type: ignore[misc]
        from_models = from_models or {i: self.state_values(i, x) for i, x in enumerate(walk.hidden) if i in critics}
        values = [
            from_models[x] if isinstance(x, int) else _call("The critic", x, Prefixes(self, walk)) for x in critics
        ]
        if any(jnp.shape(x) != walk.lengths.shape for x in values):
            raise UserError(f"A critic function must return one value per prefix, {list(walk.lengths.shape)}.")
        stacked = jnp.stack(values, -1).astype(jnp.float32)
        if self.rewards is None:
            return stacked
        return jnp.where(walk.finished[..., None], self.rewards(walk, walk.finished), stacked)

    def scores(self, walk: Continuations) -> jax.Array:
        """`[B, N]`, the objectives added up. A sequence that ran into a dead end of the guide is the worst."""
        return jnp.where(jnp.isfinite(walk.logp).all(-1), self.values(walk).sum(-1), -jnp.inf)

    def state_values(self, model: int, hidden: jax.Array) -> jax.Array:
        params = self.models[model].weights.params
        if "heads" not in params:
            raise UserError("The critic has no heads. A run keeps its critic in the folder roles/critic.")
        if "value" not in params["heads"]:
            raise UserError("The critic has no value head. One with only Q heads goes with the guide ilql.")
        return state_values(params, hidden)


def _decode(decoding: Decoding, start: Continuations, keys: jax.Array, steps: int) -> Continuations:
    """The decode loop."""
    # Only a critic reads a model's state after the last token. An accelerator might copy the cache for the branch.
    has_critic = any(isinstance(x, int) for x in decoding.guidance.critics)
    mesh = decoding.models[0].weights.mesh
    may_skip_last = on_cpu(mesh) and row_shards(mesh) == 1 and not has_critic

    def step(state: tuple[Continuations, jax.Array]) -> tuple[Continuations, jax.Array]:
        walk, active = state
        tokens, logp, memory = decoding.next_tokens(walk, keys)
        if decoding.given is not None:
            given = jnp.take_along_axis(decoding.given, walk.lengths[..., None], -1, mode="clip")[..., 0]
            tokens = jnp.where(given >= 0, given, tokens)
        memory = jax.tree.map(lambda new, old: jnp.where(active.T, new.T, old.T).T, memory, walk.memory)
        walk = _write_tokens(decoding.stop_ids, walk._replace(memory=memory), tokens, logp, active)
        if walk.tails:
            feed = functools.partial(_feed_last, decoding.models, walk)
            walk = cond(~walk.finished.all(), feed, walk) if may_skip_last else feed()
        active &= ~walk.finished & (walk.lengths < start.lengths + steps)
        return walk, active if decoding.step_ends is None else active & ~decoding.step_ends[tokens]

    def page_of_steps(state: tuple[Continuations, jax.Array]) -> tuple[Continuations, jax.Array]:
        walk, active = state
        left = jnp.where(active, jnp.minimum(walk.limits, start.lengths + steps) - walk.lengths, 0).max()
        return jax.lax.fori_loop(0, jnp.minimum(left, sizes_for(mesh).page), lambda _, state: step(state), state)

    # Shards ask each other whether to go on only once a page, as that question may cross a slow network.
    in_pages = row_shards(mesh) > 1 and decoding.rewards is None and decoding.step_ends is None
    first = start, ~start.finished & (steps > 0)
    return while_loop(lambda state: state[1].any(), page_of_steps if in_pages else step, first)[0]


_jitted_decode = jax.jit(_decode, static_argnums=3)
_peek = jax.jit(CachedModel.peek)


@functools.partial(jax.jit, static_argnums=0)
def _draw_at(
    mesh: Mesh, logits: jax.Array, keys: jax.Array, positions: jax.Array, settings: DrawSettings
) -> tuple[jax.Array, jax.Array]:
    """Each device draws for its own rows, and so decides alone whether any of them needs top-k or top-p."""
    keys = jax.vmap(jax.vmap(jax.random.fold_in))(keys, positions)
    if mesh.size == 1:
        return draw(logits, keys, settings)
    rows = spread_rows(mesh, len(logits)).spec
    on_each = jax.shard_map(draw, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    drawn = on_each(logits, keys, settings.for_rows(len(logits)))
    return jax.tree.map(lambda x: constrain(mesh, x, ("rows",)), drawn)


@functools.partial(jax.jit, static_argnums=0)
def _write_tokens(
    stop_ids: tuple[int, ...], walk: Continuations, tokens: jax.Array, logp: jax.Array, where: jax.Array
) -> Continuations:
    here = where[..., None] & (jnp.arange(walk.tokens.shape[-1]) == walk.lengths[..., None])
    return walk._replace(
        tokens=jnp.where(here, tokens[..., None].astype(jnp.int32), walk.tokens),
        logp=jnp.where(here, logp[..., None].astype(jnp.float32), walk.logp),
        lengths=walk.lengths + where,
        stopped=walk.stopped | (where & (jnp.isin(tokens, jnp.array(stop_ids, int)) | ~jnp.isfinite(logp))),
    )


@jax.jit
def _feed_last(models: tuple[CachedModel, ...], walk: Continuations) -> Continuations:
    """Has the models read each sequence's last token. For one that did not grow, reading it again changes nothing."""
    place = jnp.maximum(walk.lengths - 1, 0)
    last = jnp.take_along_axis(walk.tokens, place[..., None], -1)[..., 0]
    fed = [model.feed(tail, last, place) for model, tail in zip(models, walk.tails, strict=True)]
    return walk._replace(hidden=tuple(hidden for hidden, _ in fed), tails=tuple(tail for _, tail in fed))


@dataclasses.dataclass(frozen=True, eq=False)
class Prefixes:
    """What a guide or a critic function sees: N continuations of each of B prompts, some of which may be filler."""

    _decoding: Decoding
    _walk: Continuations
    _keys: jax.Array | None = None

    @property
    def tokens(self) -> jax.Array:
        """`[B, N, max_new_tokens]`, with 0 past `lengths`."""
        return self._walk.tokens

    @property
    def lengths(self) -> jax.Array:
        """`[B, N]`."""
        return self._walk.lengths

    @property
    def finished(self) -> jax.Array:
        """`[B, N]`, true after a stop token and at the length limit."""
        return self._walk.finished

    @property
    def prompt_tokens(self) -> jax.Array:
        """`[B, P]`, with 0 past `prompt_lengths`."""
        return self._decoding.prompts

    @property
    def prompt_lengths(self) -> jax.Array:
        """`[B]`, and 0 for filler."""
        return self._decoding.models[0].table.lengths

    def values(self) -> jax.Array:
        """`[B, N, objectives]`, with one objective for each critic or reward."""
        self._check_may_read("values")
        return self._decoding.values(self._walk)

    def values_after(self, tokens: jax.Array) -> jax.Array:
        """`[B, N, K, objectives]`, after each of `[B, N, K]` next tokens. No cache is copied."""
        self._check_may_read("values")
        decoding, walk, flat = self._decoding, self._walk, tokens.reshape(len(tokens), -1)
        places = [x for x in decoding.guidance.critics if isinstance(x, int)]
        known = {
            i: decoding.state_values(i, _peek(decoding.models[i], walk.tails[i], tokens, walk.lengths)) for i in places
        }
        after = walk.bare().repeat(tokens.shape[-1])
        after = decoding.append(after, flat, jnp.zeros(flat.shape), ~after.finished)
        return decoding.values(after, known).reshape(*tokens.shape, -1)

    def q_values(self) -> jax.Array:
        """`[B, N, vocabulary, critics]`: for each critic, the smallest of its Q heads."""
        self._check_may_read("q_values")
        decoding, columns = self._decoding, []
        for i in decoding.guidance.critics:
            heads = decoding.models[i].weights.params.get("heads", {}) if isinstance(i, int) else {}
            if isinstance(i, int) and (own := [heads[name] for name in Q_HEADS if name in heads]):
                each = [
                    action_values(head, self._walk.hidden[i], decoding.models[i].weights.decoder.dtype) for head in own
                ]
                columns.append(jnp.stack(each).min(0)[..., : decoding.models[0].weights.vocabulary])
        if not columns or len(columns) < len(decoding.guidance.critics):
            raise UserError(
                "This guide needs a critic with a Q head, as the recipes ilql and monte_carlo_returns make."
            )
        return jnp.stack(columns, -1)

    def critic_logp(self) -> jax.Array:
        """`[B, N, vocabulary]`: the first critic's log-probabilities of the next token, tempered as the policy's."""
        critics = self._decoding.guidance.critics
        if not critics or not isinstance(critics[0], int):
            raise UserError("This guide reads the logits of a second model. Give that model as the first critic.")
        return self._decoding.unguided_logp(critics[0], self._walk)

    def look_ahead(self, steps: int, first: jax.Array | int, *, greedy: bool = False) -> "Prefixes":
        """K unguided continuations of each prefix, as `[B, N * K]` prefixes.

        `first` is K, or `[B, N, K]` tokens to begin with. Up to `steps` more are then drawn, or chosen greedily.
        """
        settings = self._decoding.settings._replace(temperature=0.0) if greedy else self._decoding.settings
        unguided = dataclasses.replace(self._decoding.guidance, guide=None)
        decoding = dataclasses.replace(self._decoding, settings=settings, guidance=unguided, step_ends=None, given=None)
        count = first if isinstance(first, int) else first.shape[-1]
        walk = self._walk._replace(memory=None).repeat(count)
        if not isinstance(first, int):
            walk = decoding.append(
                walk, first.reshape(walk.lengths.shape), jnp.zeros(walk.lengths.shape), ~walk.finished
            )
        keys = fold_each(decoding.keys, self.lengths.shape[1]) if self._keys is None else self._keys
        keys = jax.vmap(jax.vmap(lambda key: jax.random.fold_in(key, _LOOK_AHEAD)))(keys)
        return Prefixes(decoding, decoding.sample(walk, fold_each(keys, count).reshape(walk.lengths.shape), steps))

    def _check_may_read(self, name: str) -> None:
        if objection := dict(self._decoding.guidance.objections).get(name):
            raise UserError(objection)


def _call(name: str, fn: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return fn(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name} raised {describe_failure(error)}") from error
