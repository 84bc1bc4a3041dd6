"""Fits a tabular model with a loss, and compares it with the optimum."""

import dataclasses
import functools
import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl_lm.errors import UserError, did_you_mean
from jaxrl_lm.exact._expectation import ExpectedGradient
from jaxrl_lm.exact._fixed_point import descend
from jaxrl_lm.exact._games import solve_game
from jaxrl_lm.exact._problem import Solution, TokenMDP, random_mdp, solve
from jaxrl_lm.exact._tabular import TabularLoss, name_of
from jaxrl_lm.signatures import split_signature

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOLERANCE = 1e-6
Functions = Mapping[str, Callable[..., Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Where a loss took a tabular model. A notebook shows it as its plot."""

    name: str
    mdp: TokenMDP
    optimum: Solution
    logits: np.ndarray  # [S, V] of the fitted policy
    value: np.ndarray  # [S] of the value head
    q: np.ndarray  # [S, V] of the first Q head
    loss: float  # Its expectation at the end.
    converged: bool  # Whether the expected gradient vanished.
    kl_history: list[float]  # From the reference on.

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
        from jaxrl_lm.exact._plot import plot  # Matplotlib is loaded only for this.

        probabilities = (self.logits, self.mdp.ref_logits, self.optimum.logits)
        return plot(
            repr(self), self.kl_history, _TOLERANCE, *(np.exp(self.mdp.log_probabilities(x)) for x in probabilities)
        )

    def _repr_png_(self) -> bytes:
        self.plot().savefig(image := io.BytesIO(), format="png")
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
    stages: Functions | None = None,
    vocabulary: Functions | None = None,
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

    >>> from jaxrl_lm.losses import dpo
    >>> check(dpo).optimal
    True
    """
    mdp, name = mdp or random_mdp(), name_of(loss)
    known = split_signature(loss, name)[1]
    for key in hyperparameters.keys() - known.keys():
        raise UserError(f"{name} has no hyperparameter {key}.{did_you_mean(key, known)}")
    if not beta > 0 or group_size < 1:
        raise UserError(f"beta must be above 0 and group_size at least 1, not {beta} and {group_size}.")
    for role, logits in (roles or {}).items():
        if role == "ref" or np.shape(logits) != mdp.reward.shape:
            raise UserError(
                f"roles[{role!r}] must be logits of the shape {list(mdp.reward.shape)}, for a role but ref."
            )
    bound = functools.partial(loss, **hyperparameters, **({"beta": beta} if "beta" in known else {}))
    if preference is None:
        optimum = solve(mdp, beta=beta, reference=reference)
    elif group_size != 2 or not reference:
        raise UserError("A game is played in pairs and with the reference. Remove group_size and reference.")
    else:
        optimum = solve_game(mdp, preference, beta=beta)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):  # A TPU has no float64.
        gradient = ExpectedGradient(
            TabularLoss(mdp, bound, stages or {}, vocabulary or {}, roles or {}, on_policy, preference), group_size
        )
        path, converged = descend(gradient, gradient.start)
        history = [mdp.kl(gradient.tables(entries)["logits"], optimum.logits) for entries in path]
        end, value = gradient.tables(path[-1]), gradient.loss(path[-1])
    return Report(name, mdp, optimum, end["logits"], end["value"], end["q"], value, converged, history)
