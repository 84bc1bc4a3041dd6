"""Runs a search, or a guide that calls a reward function, on a batch of prompts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl_lm.errors import UserError
from jaxrl_lm.hosts import fetch, place
from jaxrl_lm.models import Decoder
from jaxrl_lm.runtime import Deduplicated, Model, round_up, row_shards, sharding
from jaxrl_lm.sampling import Continuations, Decoding, DrawSettings, Guidance, Sample, fold_each, prefill_prompts
from jaxrl_lm.search._beams import Beam, BestOfN, ValueBeam
from jaxrl_lm.search._fitness import check_for_search
from jaxrl_lm.search._guides import ILQL, RMOD, VAS, DeAL, Mixture
from jaxrl_lm.search._mcts import MCTS

Search = BestOfN | Beam | ValueBeam | MCTS
# Scores responses on the host, from the index of each one's prompt and its tokens: `[responses, objectives]`.
Reward = Callable[[Sequence[int], Sequence[tuple[int, ...]]], np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Program:
    """Everything that shapes a compiled search."""

    decoders: tuple[Decoder, ...]
    mesh: Mesh
    search: Search | None
    guidance: Guidance
    samples: int
    max_new_tokens: int
    stop_ids: tuple[int, ...]


class _Uncached:
    """A user's function under a new identity, so that no trace of it is reused: what it reads may have changed."""

    def __init__(self, fn: Any) -> None:
        self._fn = fn
        if hasattr(fn, "init"):
            self.init = fn.init

    def __call__(self, *arguments: Any) -> Any:
        return self._fn(*arguments)


def without_trace_cache(x: Any) -> Any:
    """A guide or a critic in a form that is compiled again if it holds a user's code."""
    is_ours = x is None or isinstance(x, Model) or type(x) in (VAS, ILQL, DeAL, RMOD, Mixture)
    return x if is_ours else _Uncached(x)


class Searcher:
    """Finds the best `samples` sequences for each prompt. Batches are padded to `shape`, in prompts and tokens."""

    def __init__(
        self,
        policy: Model,
        search: Search | None,
        guide: Any,
        critics: Sequence[Any],
        settings: DrawSettings,
        *,
        shape: tuple[int, int],
        samples: int,
        max_new_tokens: int,
        stop_ids: tuple[int, ...],
        has_reward: bool,
    ) -> None:
        kept = {BestOfN: "n", Beam: "width", ValueBeam: "width"}.get(type(search))
        if search and samples > (most := getattr(search, kept) if kept else 1):
            raise UserError(f"samples={samples} is more than the {most} that this search keeps.")
        check_for_search(search, critics, has_reward)
        guidance, models = Guidance.of(policy, guide, critics, has_reward)
        decoders = tuple(x.decoder for x in models)
        self._program = _Program(decoders, policy.mesh, search, guidance, samples, max_new_tokens, stop_ids)
        self._params = Deduplicated.of(tuple(model.params for model in models))
        self._settings = settings
        self._shape = round_up(shape[0], row_shards(policy.mesh)), shape[1]
        self._step_ends = _tokens_with(policy, text) if (text := getattr(search, "separator", None)) else None

    def __call__(
        self, prompts: Sequence[Sequence[int]], key: jax.Array, first: int, reward: Reward | None
    ) -> tuple[list[list[Sample]], np.ndarray]:
        """Each prompt's sequences, which may be fewer than `samples`, and their `[B, samples]` scores.

        A prompt's randomness comes from `key` and its index, counted from `first`.
        """
        program = self._program
        run: Any = functools.partial(_run, rewards=_on_host(reward)) if reward else _jitted_run
        walk, scores = fetch(
            run(program, self._params, self._settings, *self._pad(prompts, first), key, self._step_ends)
        )
        walk, scores = jax.tree.map(lambda x: x[: len(prompts), : program.samples], (walk, scores))
        found = scores != -np.inf
        if not (found[:, 0].all() and np.isfinite(walk.logp[found]).all() and np.isfinite(scores[found]).all()):
            raise UserError(
                "Decoding reached a dead end: the guide allowed no token, a logit or value was not finite, "
                "or aggregate=product met a negative value."
            )

        def sample(b: int, n: int) -> Sample:
            length, reason = walk.lengths[b, n], "token" if walk.stopped[b, n] else "length"
            return Sample(walk.tokens[b, n, :length], walk.logp[b, n, :length], reason)

        return [[sample(b, n) for n in range(own.sum())] for b, own in enumerate(found)], scores

    def _pad(self, prompts: Sequence[Sequence[int]], first: int) -> list[jax.Array]:
        """The padded prompts, their lengths and their indices, on the mesh."""
        padded = np.zeros(self._shape, np.int32)
        lengths = np.zeros(len(padded), np.int32)
        for b, prompt in enumerate(prompts):
            padded[b, : len(prompt)] = prompt
            lengths[b] = len(prompt)
        indices = first + np.arange(len(padded), dtype=np.int32)
        return place([padded, lengths, indices], sharding(self._program.mesh, lengths.shape, ("rows",)))


def _run(
    program: _Program,
    params: Deduplicated,  # Of each model. With LoRA they share a base.
    settings: DrawSettings,
    prompts: jax.Array,
    lengths: jax.Array,
    indices: jax.Array,
    key: jax.Array,
    step_ends: Any,
    rewards: Any = None,
) -> tuple[Continuations, jax.Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, indices)
    pairs = zip(program.decoders, params.tree, strict=True)
    models = tuple(prefill_prompts(decoder, program.mesh, own, prompts, lengths) for decoder, own in pairs)
    decoding = Decoding(
        models,
        prompts,
        keys,
        settings,
        program.max_new_tokens,
        program.stop_ids,
        program.guidance,
        rewards,
        step_ends=step_ends,
    )
    if program.search is not None:
        return program.search._run(decoding)
    walk = decoding.sample(decoding.start(program.samples), fold_each(keys, program.samples), program.max_new_tokens)
    return walk.bare(), jnp.zeros(walk.lengths.shape)


_jitted_run = functools.partial(jax.jit, static_argnums=0)(_run)


def _on_host(reward: Reward) -> Callable[[Continuations, jax.Array], jax.Array]:
    """Scores each distinct sequence of a batch once."""
    known: dict[tuple[int, tuple[int, ...]], np.ndarray] = {}

    def score(walk: Continuations, where: jax.Array) -> jax.Array:
        tokens, lengths, wanted = fetch((walk.tokens, walk.lengths, where & (walk.lengths > 0)))
        places = {(b, n): (b, tuple(tokens[b, n, : lengths[b, n]].tolist())) for b, n in np.argwhere(wanted).tolist()}
        if new := [x for x in dict.fromkeys(places.values()) if x not in known]:
            known.update(zip(new, reward(*zip(*new, strict=True)), strict=True))
        scores = np.zeros((*lengths.shape, len(next(iter(known.values()), [0]))), np.float32)
        for index, sequence in places.items():
            scores[index] = known[sequence]
        return jnp.asarray(scores)

    return score


def _tokens_with(policy: Model, text: str) -> np.ndarray:
    found = np.zeros(policy.decoder.config.vocab_size, bool)
    found[: policy.tokenizer.size] = [text in policy.tokenizer.pieces([i])[0] for i in range(policy.tokenizer.size)]
    if not found.any():
        raise UserError(f"No token of this model contains the separator {text!r}. Use a shorter one.")
    return found
