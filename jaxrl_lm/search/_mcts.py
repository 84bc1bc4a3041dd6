"""Monte Carlo tree search over sampled tokens or blocks, on mctx."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import mctx

from jaxrl_lm.errors import UserError
from jaxrl_lm.sampling import Continuations, Decoding, fold_each, while_loop
from jaxrl_lm.search._ranking import spoil
from jaxrl_lm.search._settings import check_numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class MCTS:
    """Sampled MuZero's search (Hubert et al., 2021, arXiv:2104.06303), with the language model as the dynamics.

    A new node draws `actions` continuations of `block` tokens, and their counts are its prior. The critic rates it, and
    at a finished node the critic's value stands for the reward. After `simulations` visits to the root's children, the
    most visited one is played. `exploration` is the constant of the PUCT rule.

    A node's value is the `mean` of those below it, as in MuZero. That evens out a critic's noise, but it is the value
    of the search's own exploring, so even an exact critic may not lead to the best response. With `backup="max"` it is
    the maximum of these and of its own rating, so an overestimate stays, and the child with the highest is played.
    Values must be finite.
    """

    simulations: int = 32
    actions: int = 8
    block: int = 1
    exploration: float = 1.25
    backup: str = "mean"

    def __post_init__(self) -> None:
        check_numbers(self)
        if self.backup not in ("mean", "max"):
            raise UserError(f"backup must be mean or max, not {self.backup!r}.")

    def _run(self, decoding: Decoding) -> tuple[Continuations, jax.Array]:
        if decoding.rewards is not None or hasattr(decoding.guide, "init"):
            raise UserError("MCTS is compiled whole, so it takes a critic but no reward, and no guide with a memory.")

        def move(state: tuple[Continuations, jax.Array, jax.Array]) -> tuple[Continuations, jax.Array, jax.Array]:
            walk, broken, number = state
            tree, children = self._search(decoding, walk, jax.random.fold_in(jax.random.key(0), number))
            summary = tree.summary()
            ranks = jnp.where(summary.visit_counts > 0, -summary.qvalues, jnp.inf), -summary.visit_counts
            best = jnp.lexsort(ranks if self.backup == "mean" else ranks[::-1])[:, :1]
            broken |= ~jnp.isfinite(tree.raw_values).all(1) & ~walk.finished[:, 0]
            return _follow(decoding, walk, children.select(best)), broken, number + 1

        start = decoding.start(1), jnp.zeros(len(decoding.prompts), bool), jnp.int32(0)
        walk, broken, _ = while_loop(lambda state: ~state[0].finished.all(), move, start)
        return spoil((walk.bare(), decoding.scores(walk)), broken)

    def _search(self, decoding: Decoding, walk: Continuations, key: jax.Array) -> tuple[mctx.Tree, Continuations]:
        """The tree below one sequence per prompt, and the root's children."""

        def node(walk: Continuations, key: jax.Array) -> tuple[dict[str, jax.Array], Any]:
            # Randomness comes from each prompt's own key, so that the rest of the batch does not matter.
            keys = jax.vmap(jax.random.fold_in, (0, None))(decoding.keys, jax.random.bits(key, dtype=jnp.uint32))
            parent = walk._replace(tails=()) if self.block == 1 and decoding.guide is None else walk
            children = decoding.sample(parent.repeat(self.actions), fold_each(keys, self.actions), self.block).bare()
            outputs = {"prior_logits": _count_prior(children), "value": decoding.values(walk).sum(-1)[:, 0]}
            return outputs, (walk, children)

        def expand(_: None, key: jax.Array, action: jax.Array, embedding: Any) -> tuple[mctx.RecurrentFnOutput, Any]:
            # A finished node is its own only child, so its value passes up unchanged.
            parent, children = embedding
            outputs, embedding = node(_follow(decoding, parent, children.select(action[:, None])), key)
            zeros = jnp.zeros_like(outputs["value"])
            return mctx.RecurrentFnOutput(reward=zeros, discount=zeros + 1, **outputs), embedding

        def select(_: jax.Array, tree: mctx.Tree, index: jax.Array, depth: Any = 0) -> jax.Array:
            return mctx.muzero_action_selection(key, tree, index, depth, pb_c_init=self.exploration)

        outputs, embedding = node(walk, key)
        tree = mctx.search(
            None,
            key,
            root=mctx.RootFnOutput(embedding=embedding, **outputs),
            recurrent_fn=expand,
            root_action_selection_fn=select,
            interior_action_selection_fn=select,
            num_simulations=self.simulations,
            max_depth=-(-decoding.max_new_tokens // self.block),
            loop_fn=jax.lax.fori_loop if self.backup == "mean" else _loop_with_maxima,
            invalid_actions=jnp.isinf(outputs["prior_logits"]),
        )
        return tree, embedding[1]


def _loop_with_maxima(lower: int, upper: int, simulate: Any, state: Any) -> Any:
    """Runs mctx's simulations, and after each replaces the means that it backed up by maxima."""

    def step(number: jax.Array, state: tuple[jax.Array, mctx.Tree]) -> tuple[jax.Array, mctx.Tree]:
        old, (key, new) = state[1], simulate(number, state)
        leaf = jnp.where(new.node_visits[:, number + 1] > 0, new.raw_values[:, number + 1], -jnp.inf)[:, None]
        values = jnp.where(old.node_visits > 0, old.node_values, new.raw_values)
        values = jnp.where(new.node_visits > old.node_visits, jnp.maximum(values, leaf), values)
        children = jnp.where(new.children_visits > 0, jax.vmap(jnp.take)(values, new.children_index), 0)
        return key, new.replace(node_values=values, children_values=children)

    return jax.lax.fori_loop(lower, upper, step, state)


def _count_prior(children: Continuations) -> jax.Array:
    """`[B, K]` logits. The first of equal continuations gets their count, and the others, like dead ends, get none."""
    same = (children.tokens[:, :, None] == children.tokens[:, None]).all(-1)
    same &= children.lengths[:, :, None] == children.lengths[:, None]
    alive = jnp.isfinite(children.logp).all(-1)
    counts = (same.argmax(-1) == jnp.arange(same.shape[-1])) & (alive | ~alive.any(-1, keepdims=True))
    return jnp.log(jnp.where(counts, same.sum(-1), 0).astype(jnp.float32))


def _follow(decoding: Decoding, walk: Continuations, child: Continuations) -> Continuations:
    """Has the models read the tokens by which `child` is longer."""

    def step(walk: Continuations) -> Continuations:
        token, logp = (jnp.take_along_axis(x, walk.lengths[..., None], -1, mode="clip")[..., 0] for x in child[:2])
        return decoding.append(walk, token, logp, walk.lengths < child.lengths)

    return while_loop(lambda walk: (walk.lengths < child.lengths).any(), step, walk)
