"""Checks a loss on the exact problem.

A tabular model gives the loss the arrays that the trainer would. `check` follows the loss's exact expected gradient
until it vanishes, and compares the resulting policy with the optimum.
"""

import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrl_lm import values, vocabulary
from jaxrl_lm.errors import UserError, describe_failure, did_you_mean
from jaxrl_lm.exact._problem import Solution, TokenMDP, random_mdp, solve, solve_game
from jaxrl_lm.mdp import at_last_action, masked_sum
from jaxrl_lm.rewards import bradley_terry
from jaxrl_lm.signatures import EMPTY, checked_indices, split_signature

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Tables = dict[str, Any]  # The tabular model's parameters, by name.
_Functions = Mapping[str, Callable[..., Any]]
_LazyArrays = dict[str, Callable[[], Any]]  # Functions, so that only the arrays which are asked for are traced.

_TOLERANCE = 1e-6  # The KL below which a policy counts as optimal.
_MAX_WORK = 5_000_000  # Groups times table entries.
_MAX_STEPS = 80
_FINITE_DIFFERENCE = 1e-6
_FAST_COMPILE = {"xla_backend_optimization_level": 0}  # The programs are tiny, so compiling takes most of the time.
_VOCABULARY = {name: getattr(vocabulary, name) for name in vocabulary.__all__}
# Arrays that some runs have. Here they keep their default.
_OPTIONAL = ("advantage", "returns", "kind", "key", "pair_weight", "data_label", *values.__all__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The result of `check`: the fitted model and its distance from the optimum. A notebook shows its plot."""

    name: str
    mdp: TokenMDP
    optimum: Solution
    logits: np.ndarray  # [S, V] of the fitted policy
    value: np.ndarray  # [S] of the value head
    q: np.ndarray  # [S, V] of the first Q head
    loss: float  # Its expectation at the end.
    converged: bool  # Whether the expected gradient vanished.
    kl_history: list[float]  # Of each iterate, starting at the reference.

    @property
    def kl(self) -> float:
        """`KL(pi || pi*)` over whole sequences, in nats."""
        return self.kl_history[-1]

    @property
    def optimal(self) -> bool:
        """Whether `kl` is below 1e-6."""
        return self.kl < _TOLERANCE

    def __repr__(self) -> str:
        miss = "settles on another policy than the optimal one" if self.converged else "did not settle"
        verdict = "reaches the optimal policy" if self.optimal else miss
        return f"{self.name} {verdict}: KL {self.kl:.1e}, from {self.kl_history[0]:.1e} at the reference."

    def plot(self) -> "Figure":
        """A Matplotlib figure of the KL during the fit, and of each sequence's probability against the optimal one."""
        from matplotlib.figure import Figure  # Matplotlib is loaded only for this.
        from matplotlib.ticker import MaxNLocator

        policies = (self.logits, self.mdp.ref_logits, self.optimum.logits)
        fitted, start, optimal = (np.exp(self.mdp.log_probabilities(x)) for x in policies)
        figure = Figure(figsize=(8.5, 3.3), layout="constrained")
        figure.suptitle(repr(self), fontsize=10, parse_math=False)
        curve, points = figure.subplots(1, 2)
        curve.semilogy(np.maximum(self.kl_history, 1e-16), "o-", color="#2563eb", markersize=3)
        curve.axhline(_TOLERANCE, color="gray", linestyle="--", linewidth=1)
        curve.xaxis.set_major_locator(MaxNLocator(integer=True))
        curve.set(xlabel="solver step", ylabel="KL to the optimal policy (nats)")
        diagonal = [optimal.min(), optimal.max()]
        points.loglog(diagonal, diagonal, color="gray", linewidth=1)
        points.loglog(optimal, start, "x", color="#d9730d", label="reference")
        points.loglog(optimal, fitted, "o", color="#2563eb", markersize=4, label="fitted")
        points.set(xlabel="optimal probability of a sequence", ylabel="its probability")
        points.legend()
        return figure

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.plot().savefig(image, format="png")
        return image.getvalue()


def check(
    loss: Callable[..., Any],
    mdp: TokenMDP | None = None,
    *,
    beta: float = 1.0,
    group_size: int = 2,
    on_policy: bool = False,
    reference: bool = True,
    preference: np.ndarray | None = None,
    stages: _Functions | None = None,
    vocabulary: _Functions | None = None,
    roles: Mapping[str, np.ndarray] | None = None,
    **hyperparameters: Any,
) -> Report:
    """Minimises the exact expectation of a loss over a tabular model, in float64, and measures the KL to the optimum.

    Args:
      loss: a function by the convention of `jaxrl_lm.losses`. One with `stop_gradient` is taken to its fixed point.
      mdp: the problem; by default `random_mdp()`.
      beta: the KL strength of the optimum, and the loss's `beta` if it has one.
      group_size: episodes per group. They are ranked at random by their rewards, as Bradley-Terry raters would.
      on_policy: draw episodes from the current policy, not from the reference.
      reference: false compares with the maximum-entropy optimum.
      preference: `[N, N]` chances that one sequence beats another. They replace the rewards and rank each pair, and the
        optimum is the regularised Nash policy.
      stages: functions by the name of the array that each makes, in the order in which they run.
      vocabulary: likewise, for functions of logits.
      roles: `[S, V]` logits of fixed models by name. `old`, `previous` and `target` are otherwise the current one.
      **hyperparameters: the loss's other settings.

    Returns:
      A `Report` with the fitted tables and `KL(pi || pi*)`.

    >>> from jaxrl_lm.losses import dpo
    >>> check(dpo).optimal
    True
    """
    mdp, name = mdp or random_mdp(), _name_of(loss)
    known = split_signature(loss, name)[1]
    if unknown := hyperparameters.keys() - known.keys():
        key = min(unknown)
        raise UserError(f"{name} has no hyperparameter {key}.{did_you_mean(key, known)}")
    if not beta > 0 or group_size < 1:
        raise UserError(f"beta must be above 0 and group_size at least 1, not {beta} and {group_size}.")
    for role, logits in (roles or {}).items():
        if role == "ref" or np.shape(logits) != mdp.reward.shape:
            raise UserError(
                f"roles[{role!r}] must be logits of the shape {list(mdp.reward.shape)}, for a role but ref."
            )
    if "beta" in known:
        hyperparameters["beta"] = beta
    bound = functools.partial(loss, **hyperparameters)
    if preference is None:
        optimum = solve(mdp, beta=beta, reference=reference)
    elif group_size != 2 or not reference:
        raise UserError("A game is played in pairs and with the reference. Remove group_size and reference.")
    else:
        optimum = solve_game(mdp, preference, beta=beta)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):  # A TPU has no float64.
        tabular = _TabularLoss(mdp, bound, stages or {}, vocabulary or {}, roles or {}, on_policy, preference)
        gradient = _ExpectedGradient(tabular, group_size)
        path, converged = _descend(gradient, gradient.start)
        history = [mdp.kl(gradient.tables(entries)["logits"], optimum.logits) for entries in path]
        end, value = gradient.tables(path[-1]), gradient.loss(path[-1])
    return Report(name, mdp, optimum, end["logits"], end["value"], end["q"], value, converged, history)


def _initial_tables(mdp: TokenMDP) -> _Tables:
    """The reference's logits, and heads at 0. `final` is the value after an action that ends an episode."""
    zeros = np.zeros_like(mdp.reward)
    return {"logits": mdp.ref_logits, "value": zeros[:, 0], "final": zeros, "q": zeros, "q2": zeros}


@dataclasses.dataclass(frozen=True, eq=False)
class _TabularLoss:
    """A loss with its stages, as a function of the tabular model."""

    mdp: TokenMDP
    loss: Callable[..., Any]
    stages: _Functions
    vocabulary: _Functions
    roles: Mapping[str, np.ndarray]  # Fixed logits.
    on_policy: bool
    game: np.ndarray | None  # [N, N] preferences, in place of the rewards

    def __post_init__(self) -> None:
        functions = [*(_VOCABULARY | dict(self.vocabulary)).items(), *self.stages.items()]
        taken = set(_inputs(self.loss))
        for _ in functions:  # No chain of dependencies is longer than this.
            taken |= {key for name, fn in functions if name in taken for key in _inputs(fn)}
        unused = [name for name in (*self.stages, *self.vocabulary) if name not in taken]
        unused += [role for role in self.roles if not any(key.startswith(f"{role}_") for key in taken)]
        if unused:
            raise UserError(
                f"{unused[0]} is given, but the loss does not depend on it.{did_you_mean(unused[0], taken)}"
            )

    def __call__(self, tables: _Tables, groups: Any) -> jax.Array:
        """The loss of a batch, given as the `[B, G]` indices of its sequences."""
        arrays = self._arrays(tables, groups)
        for name, fn in (_VOCABULARY | dict(self.vocabulary)).items():
            arrays[name] = functools.partial(_per_action, fn, arrays)
        for name, stage in self.stages.items():  # A stage sees what came before it, and so the array that it replaces.
            arrays = arrays | {name: functools.partial(jax.lax.stop_gradient, _call(stage, arrays))}
        value = _call(self.loss, arrays)
        if jnp.shape(value) != ():
            raise UserError(f"The loss must return one scalar, not the shape {list(jnp.shape(value))}.")
        return value

    def _arrays(self, tables: _Tables, groups: jax.Array) -> _LazyArrays:
        """The arrays of a batch, by name."""
        mdp = self.mdp
        states, actions, mask = (jnp.asarray(x)[groups] for x in (mdp.states, mdp.actions, mdp.mask))
        reward = jnp.asarray(mdp.along(mdp.reward))[groups]
        fixed = jax.lax.stop_gradient(tables)
        by_prefix = {"": tables, "critic_": tables, "ref_": {"logits": mdp.ref_logits}}
        by_prefix |= dict.fromkeys(("old_", "previous_", "target_"), fixed)
        by_prefix |= {f"{role}_": {"logits": logits} for role, logits in self.roles.items()}
        arrays: _LazyArrays = {}
        for prefix, own in by_prefix.items():
            readouts = _readouts(mdp, jax.tree.map(jnp.asarray, own), states, actions, mask)
            arrays |= {prefix + name: make for name, make in readouts.items()}
        if self.game is None:
            arrays |= {"reward": lambda: reward, "preference": lambda: bradley_terry(reward, mask)}
        else:
            arrays["preference"] = lambda: jnp.asarray(self.game)[groups[:, :, None], groups[:, None, :]]
        sampler = _readouts(mdp, fixed, states, actions, mask)["logp"] if self.on_policy else arrays["ref_logp"]
        return arrays | {
            "mask": lambda: mask,
            "action": lambda: actions,
            "sampler_logp": sampler,
            "terminated": lambda: jnp.ones(groups.shape, bool),
            "turn": lambda: jnp.zeros(mask.shape, int),
            "prompt_id": lambda: jnp.zeros(len(groups), int),
            "step": lambda: jnp.zeros((), int),
        }

    def log_sampling_weights(self, tables: _Tables, groups: Any) -> jax.Array:
        """`[B]`, how likely each group is to be drawn and then ranked in its order, by the game or by Plackett-Luce."""
        arrays = self._arrays(tables, groups)
        mask = arrays["mask"]()
        drawn = masked_sum(arrays["sampler_logp"](), mask).sum(-1)
        if self.game is not None:
            return drawn + jnp.log(jnp.maximum(arrays["preference"]()[:, 0, 1], 1e-300))
        rewards = masked_sum(arrays["reward"](), mask)
        return drawn + (rewards - jax.lax.cumlogsumexp(rewards, 1, True)).sum(-1)


def _readouts(mdp: TokenMDP, tables: _Tables, states: Any, actions: Any, mask: Any) -> _LazyArrays:
    """The arrays that a role with these tables gives for a batch."""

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


def _per_action(fn: Callable[..., Any], arrays: _LazyArrays) -> jax.Array:
    return jnp.where(arrays["mask"](), _call(fn, arrays), 0)


def _name_of(fn: Callable[..., Any]) -> str:
    return getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "The function")


def _inputs(fn: Callable[..., Any]) -> Mapping[str, Any]:
    return split_signature(fn, _name_of(fn))[0]


def _call(fn: Callable[..., Any], arrays: _LazyArrays) -> Any:
    """Calls a function on the arrays that its parameters name."""
    name, inputs = _name_of(fn), _inputs(fn)
    for key, default in inputs.items():
        if key not in arrays and (default is EMPTY or key not in _OPTIONAL):
            hint = "Give a stage that makes it in `stages`, or another model's logits in `roles`."
            raise UserError(
                f"{name} takes {key}, which the exact problem does not have.{did_you_mean(key, arrays)} "
                + (hint if default is EMPTY or default is None else "If it is a hyperparameter, put a * before it.")
            )
    positional = [arrays[key]() if key in arrays else default for key, default in inputs.items()]
    try:
        return fn(*positional)
    except Exception as error:
        shape = list(arrays["mask"]().shape)
        raise UserError(f"{name} raised {describe_failure(error)}. Its arrays had the shape {shape}.") from error


class _ExpectedGradient:
    """The exact expected gradient of a loss: the limit of its gradient on ever larger batches.

    It is a function of the table entries that the loss trains, as one vector, and needs float64 switched on. Losses
    take no sample weights, so each possible group is a batch of its own, and the weights are applied outside.
    """

    def __init__(self, loss: _TabularLoss, group_size: int) -> None:
        mdp, self._loss = loss.mdp, loss
        if group_size > 32 or len(mdp.sequences) ** group_size * mdp.reward.size > _MAX_WORK:
            raise UserError(
                "This problem has too many groups to enumerate. Lower group_size, the horizon or the tokens."
            )
        self._groups = np.array(list(itertools.product(range(len(mdp.sequences)), repeat=group_size)))
        start, self._unravel = ravel_pytree(_initial_tables(mdp))
        self._all = np.asarray(start)

        def expected(entries: jax.Array, weights: jax.Array, sampled: jax.Array) -> jax.Array:
            tables = self._unravel(entries)
            weights *= jnp.exp(sampled * loss.log_sampling_weights(tables, self._groups))
            return weights @ jax.vmap(lambda group: loss(tables, group[None]))(self._groups) / weights.sum()

        self._gradient = jax.jit(jax.value_and_grad(expected), compiler_options=_FAST_COMPILE)
        random_point = self._all + np.random.default_rng(0).normal(0, 0.3, len(self._all))
        with checked_indices():
            self._weights = self._reduction_weights(random_point)
        gradients = self._unravel(self._gradient(random_point, self._weights, 1.0)[1])
        trained = {name: np.full(x.shape, name == "logits" or np.any(np.asarray(x))) for name, x in gradients.items()}
        self._trained = np.flatnonzero(ravel_pytree(trained)[0])
        self.start = self._all[self._trained]

    def __call__(self, entries: np.ndarray) -> np.ndarray:
        return np.asarray(self._gradient(self._fill(entries), self._weights, 1.0)[1])[self._trained]

    def loss(self, entries: np.ndarray) -> float:
        return float(self._gradient(self._fill(entries), self._weights, 1.0)[0])

    def tables(self, entries: np.ndarray) -> _Tables:
        return jax.tree.map(np.asarray, self._unravel(jnp.asarray(self._fill(entries))))

    def _fill(self, entries: np.ndarray) -> np.ndarray:
        filled = self._all.copy()
        filled[self._trained] = entries
        return filled

    def _reduction_weights(self, entries: np.ndarray) -> np.ndarray:
        """Finds each group's weight in a batch: 1 in a mean over groups or episodes, its length in a token mean.

        The gradient of a real batch tells which. It also shows coupling behind a `stop_gradient`, as the value may not.
        """
        count = len(self._groups)
        batch = np.random.default_rng(1).permutation(count)[:32]
        together = jax.value_and_grad(lambda x: self._loss(self._unravel(x), self._groups[batch]))
        value, wanted = jax.device_get(jax.jit(together, compiler_options=_FAST_COMPILE)(entries))
        if not np.isfinite([value, *wanted]).all():
            raise UserError("The loss or its gradient is not finite. Look for a division by zero under a false mask.")
        tokens = self._loss.mdp.mask.sum(-1)[self._groups].sum(-1)
        for weights in (np.ones(count), tokens.astype(float)):
            apart = np.asarray(self._gradient(entries, weights * np.isin(np.arange(count), batch), 0.0)[1])
            tolerance = 1e-8 * abs(apart @ wanted)
            if np.allclose(apart * np.linalg.norm(wanted), wanted * np.linalg.norm(apart), rtol=0, atol=tolerance):
                return weights
        raise UserError(
            "The loss of a batch is no mean over its groups, so it has no exact expectation here. It couples "
            "groups (through a batch mean, say), or it adds a mean over tokens to a mean over episodes."
        )


def _descend(gradient: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> tuple[list[np.ndarray], bool]:
    """Finds where gradient descent comes to rest. Gives the iterates, and whether the gradient vanished.

    These are implicit Euler steps along the gradient flow that grow into Newton steps. They need no objective, so they
    also find the fixed point of a loss with `stop_gradient`. Its Jacobian comes from differences, because autodiff
    would stop there too.
    """
    path, current = [start], gradient(start)
    first = np.linalg.norm(current)
    damping = None
    for _ in range(_MAX_STEPS):
        if not np.linalg.norm(current) > max(1e-11 * first, 1e-15):
            break
        offsets = _FINITE_DIFFERENCE * np.eye(len(start))
        jacobian = np.stack([gradient(path[-1] + offset) - current for offset in offsets], 1) / _FINITE_DIFFERENCE
        if not np.isfinite(jacobian).all():
            break
        scale = max(np.linalg.norm(jacobian, 2), np.linalg.norm(current))
        damping = max(damping or scale / 4, 1e-7 * scale)
        # Newton steps are drawn to maxima and saddles as well. Enough damping makes these repel, as they do in descent.
        shift = max(damping, -2 * np.linalg.eigvals(jacobian).real.min())
        step = -np.linalg.solve(jacobian + shift * np.eye(len(start)), current)
        path.append(path[-1] + step / max(np.abs(step).max(), 1))
        previous, current = current, gradient(path[-1])
        overshot = current @ step > 0 and np.linalg.norm(current) > np.linalg.norm(previous) / 2
        damping *= 4 if overshot else 1 / 4
    return path, bool(np.linalg.norm(current) <= max(1e-8 * first, 1e-14))
