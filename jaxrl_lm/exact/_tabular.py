"""A tabular model on the exact problem: gives a loss the arrays that the trainer would."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_lm import values, vocabulary
from jaxrl_lm.errors import UserError, describe_failure, did_you_mean
from jaxrl_lm.exact._problem import TokenMDP
from jaxrl_lm.mdp import at_last_action, masked_sum
from jaxrl_lm.rewards import bradley_terry
from jaxrl_lm.signatures import EMPTY, split_signature

Tables = dict[str, Any]
_BUILT_IN = {name: getattr(vocabulary, name) for name in vocabulary.__all__}
# Arrays that some runs have. Here they keep their default.
_OPTIONAL = ("advantage", "returns", "kind", "key", "pair_weight", "data_label", *values.__all__)


def first_tables(mdp: TokenMDP) -> Tables:
    """The reference's logits, and heads at 0. `final` is the value after an action that ends an episode."""
    zeros = np.zeros_like(mdp.reward)
    return {"logits": mdp.ref_logits, "value": zeros[:, 0], "final": zeros, "q": zeros, "q2": zeros}


@dataclasses.dataclass(frozen=True, eq=False)
class TabularLoss:
    mdp: TokenMDP
    loss: Callable[..., Any]
    stages: Mapping[str, Callable[..., Any]]
    vocabulary: Mapping[str, Callable[..., Any]]
    roles: Mapping[str, np.ndarray]  # Fixed logits.
    on_policy: bool
    game: np.ndarray | None  # [N, N] preferences, in place of the rewards

    def __post_init__(self) -> None:
        functions, taken = [*(_BUILT_IN | dict(self.vocabulary)).items(), *self.stages.items()], set(_inputs(self.loss))
        for _ in functions:
            taken |= {key for name, fn in functions if name in taken for key in _inputs(fn)}
        unused = [name for name in (*self.stages, *self.vocabulary) if name not in taken]
        for name in unused + [role for role in self.roles if not any(key.startswith(f"{role}_") for key in taken)]:
            raise UserError(f"{name} is given, but the loss does not depend on it.{did_you_mean(name, taken)}")

    def __call__(self, tables: Tables, groups: Any) -> jax.Array:
        """The loss of a batch, given as the `[B, G]` indices of its sequences."""
        makers = self._makers(tables, groups)
        for name, fn in (_BUILT_IN | dict(self.vocabulary)).items():
            makers[name] = functools.partial(_per_action, fn, makers)
        for name, stage in self.stages.items():  # A stage sees what came before it, and so the array that it replaces.
            makers = makers | {name: functools.partial(jax.lax.stop_gradient, _call(stage, makers))}
        value = _call(self.loss, makers)
        if jnp.shape(value) != ():
            raise UserError(f"The loss must return one scalar, not the shape {list(jnp.shape(value))}.")
        return value

    def _makers(self, tables: Tables, groups: jax.Array) -> dict[str, Callable[[], Any]]:
        """A function for each array, so that only those which are asked for are traced."""
        mdp = self.mdp
        states, actions, mask = (jnp.asarray(x)[groups] for x in (mdp.states, mdp.actions, mdp.mask))
        reward, fixed = jnp.asarray(mdp.along(mdp.reward))[groups], jax.lax.stop_gradient(tables)
        holders = {"": tables, "critic_": tables, "ref_": {"logits": mdp.ref_logits}}
        holders |= dict.fromkeys(("old_", "previous_", "target_"), fixed)
        holders |= {f"{role}_": {"logits": logits} for role, logits in self.roles.items()}
        makers: dict[str, Callable[[], Any]] = {}
        for prefix, own in holders.items():
            readouts = _readouts(mdp, jax.tree.map(jnp.asarray, own), states, actions, mask)
            makers |= {prefix + name: make for name, make in readouts.items()}
        if self.game is None:
            makers |= {"reward": lambda: reward, "preference": lambda: bradley_terry(reward, mask)}
        else:
            makers["preference"] = lambda: jnp.asarray(self.game)[groups[:, :, None], groups[:, None, :]]
        return makers | {
            "mask": lambda: mask,
            "action": lambda: actions,
            "sampler_logp": _readouts(mdp, fixed, states, actions, mask)["logp"]
            if self.on_policy
            else makers["ref_logp"],
            "terminated": lambda: jnp.ones(groups.shape, bool),
            "turn": lambda: jnp.zeros(mask.shape, int),
            "prompt_id": lambda: jnp.zeros(len(groups), int),
            "step": lambda: jnp.zeros((), int),
        }

    def log_sampling_weights(self, tables: Tables, groups: Any) -> jax.Array:
        """`[B]`, how likely each group is to be drawn and then ranked in its order, by the game or by Plackett-Luce."""
        makers = self._makers(tables, groups)
        mask = makers["mask"]()
        drawn = masked_sum(makers["sampler_logp"](), mask).sum(-1)
        if self.game is not None:
            return drawn + jnp.log(jnp.maximum(makers["preference"]()[:, 0, 1], 1e-300))
        rewards = masked_sum(makers["reward"](), mask)
        return drawn + (rewards - jax.lax.cumlogsumexp(rewards, 1, True)).sum(-1)


def _readouts(mdp: TokenMDP, tables: Tables, states: Any, actions: Any, mask: Any) -> dict[str, Callable[[], Any]]:
    def read(table: jax.Array) -> jax.Array:
        return jnp.where(mask, table[states, actions] if table.ndim == 2 else table[states], 0)

    def value_after() -> jax.Array:
        return read(jnp.where(mdp.next_state < 0, tables["final"], tables["value"][mdp.next_state]))

    logits = tables["logits"]
    readouts = {
        "logits": lambda: logits[states],
        "logp": lambda: read(jax.nn.log_softmax(logits)),
        "entropy": lambda: read(-(jax.nn.softmax(logits) * jax.nn.log_softmax(logits)).sum(-1)),
        "log_partition": lambda: read(jax.nn.logsumexp(logits, -1)),
        "mean_logp": lambda: read(jax.nn.log_softmax(logits).mean(-1)),
    }
    heads = {
        "value": lambda: read(tables["value"]),
        "value_after": value_after,
        "bootstrap_value": lambda: at_last_action(value_after(), mask),
        "q": lambda: read(tables["q"]),
        "q2": lambda: read(tables["q2"]),
        "q_logp": lambda: read(jax.nn.log_softmax(tables["q"])),
        "q2_logp": lambda: read(jax.nn.log_softmax(tables["q2"])),
        "q_logits": lambda: tables["q"][states],
        "q2_logits": lambda: tables["q2"][states],
    }
    return readouts | heads if "value" in tables else readouts


def _per_action(fn: Callable[..., Any], makers: Mapping[str, Callable[[], Any]]) -> jax.Array:
    return jnp.where(makers["mask"](), _call(fn, makers), 0)


def name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "The function")


def _inputs(fn: Callable[..., Any]) -> Mapping[str, Any]:
    return split_signature(fn, name_of(fn))[0]


def _call(fn: Callable[..., Any], makers: Mapping[str, Callable[[], Any]]) -> Any:
    name, inputs = name_of(fn), _inputs(fn)
    for key, default in inputs.items():
        if key not in makers and (default is EMPTY or key not in _OPTIONAL):
            hint = "Give a stage that makes it in `stages`, or another model's logits in `roles`."
            raise UserError(
                f"{name} takes {key}, which the exact problem does not have.{did_you_mean(key, makers)} "
                + (hint if default is EMPTY or default is None else "If it is a hyperparameter, put a * before it.")
            )
    arrays = [makers[key]() if key in makers else default for key, default in inputs.items()]
    try:
        return fn(*arrays)
    except Exception as error:
        shape = list(makers["mask"]().shape)
        raise UserError(f"{name} raised {describe_failure(error)}. Its arrays had the shape {shape}.") from error
