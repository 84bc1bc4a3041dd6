"""The enumerable token MDP and its solution by backward recursion, in NumPy float64."""

import dataclasses
import functools
import itertools

import numpy as np

from jaxrl_lm.errors import UserError

_MAX_ENTRIES = 100_000


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _prefixes(vocab_size: int, horizon: int) -> list[tuple[int, ...]]:
    if vocab_size < 2 or horizon < 1:
        raise UserError("A token MDP needs at least 2 tokens and a horizon of at least 1.")
    if horizon > 64 or vocab_size * sum((vocab_size - 1) ** t for t in range(horizon)) > _MAX_ENTRIES:
        raise UserError(
            f"A token MDP may have a horizon of 64 and {_MAX_ENTRIES:,} state-action pairs. Make it smaller."
        )
    return [prefix for t in range(horizon) for prefix in itertools.product(range(1, vocab_size), repeat=t)]


@dataclasses.dataclass(frozen=True, eq=False)
class TokenMDP:
    """One prompt with S states and V tokens. Token 0 ends an episode, and so does its action number `horizon`.

    A table has a row for each of `prefixes`. The arrays of the N `sequences` are `[N, horizon]`.
    """

    horizon: int
    ref_logits: np.ndarray  # [S, V]
    reward: np.ndarray  # [S, V] for taking each token in each state

    def __post_init__(self) -> None:
        shape = len(self.prefixes), np.shape(self.reward)[-1]
        for name in ("ref_logits", "reward"):
            object.__setattr__(self, name, table := np.asarray(getattr(self, name), np.float64))
            if table.shape != shape or not np.isfinite(table).all():
                raise UserError(f"{name} must be a finite array of the shape {list(shape)}, for [states, tokens].")

    @functools.cached_property
    def prefixes(self) -> list[tuple[int, ...]]:
        """The states, shortest first."""
        return _prefixes(np.shape(self.reward)[-1], self.horizon)

    @functools.cached_property
    def next_state(self) -> np.ndarray:
        """`[S, V]`, with -1 where the episode ends."""
        rows = {prefix: row for row, prefix in enumerate(self.prefixes)}
        return np.array([[rows.get((*x, a), -1) for a in range(self.reward.shape[1])] for x in self.prefixes])

    @functools.cached_property
    def sequences(self) -> list[tuple[int, ...]]:
        """Every whole episode."""
        return [(*self.prefixes[s], int(a)) for s, a in np.argwhere(self.next_state < 0)]

    @functools.cached_property
    def mask(self) -> np.ndarray:
        """True on the actions of each sequence."""
        return np.arange(self.horizon) < np.array([[len(x)] for x in self.sequences])

    @functools.cached_property
    def actions(self) -> np.ndarray:
        """The tokens of each sequence, padded with 0."""
        return np.array([x + (0,) * (self.horizon - len(x)) for x in self.sequences])

    @functools.cached_property
    def states(self) -> np.ndarray:
        """The state before each action, padded with 0."""
        states = np.zeros_like(self.actions)
        for t in range(1, self.horizon):
            states[:, t] = self.next_state[states[:, t - 1], self.actions[:, t - 1]] * self.mask[:, t]
        return states

    def along(self, table: np.ndarray) -> np.ndarray:
        """The entries of an `[S, V]` or `[S]` table along each sequence, padded with 0."""
        table = np.asarray(table)
        return np.where(self.mask, table[self.states, self.actions] if table.ndim == 2 else table[self.states], 0)

    def log_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """`[N]`, of each sequence under the policy with these `[S, V]` logits."""
        return self.along(log_softmax(np.asarray(logits, np.float64))).sum(-1)

    def kl(self, logits: np.ndarray, other_logits: np.ndarray) -> float:
        """The KL divergence of the first policy from the second, over whole sequences."""
        logp, other = self.log_probabilities(logits), self.log_probabilities(other_logits)
        return max(float(np.exp(logp) @ (logp - other)), 0.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The optimum of `E[R] - beta KL(pi || ref)`."""

    q: np.ndarray  # [S, V] the reward plus the next state's value
    value: np.ndarray  # [S]
    logits: np.ndarray  # [S, V] of the optimal policy, normalised


def random_mdp(vocab_size: int = 3, horizon: int = 3, *, seed: int = 0, token_rewards: bool = True) -> TokenMDP:
    """A random reference, and random rewards: on every action or, without `token_rewards`, on the last."""
    rng, shape = np.random.default_rng(seed), (len(_prefixes(vocab_size, horizon)), vocab_size)
    mdp = TokenMDP(horizon, rng.normal(0, 0.5, shape), rng.normal(0, 0.7, shape))
    return mdp if token_rewards else dataclasses.replace(mdp, reward=mdp.reward * (mdp.next_state < 0))


def solve(mdp: TokenMDP, *, beta: float = 1.0, reference: bool = True) -> Solution:
    """Q*, V* and the optimal policy. Without `reference` the objective is `E[R] + beta entropy`.

    At `beta=0` the values are hard maxima, and the policy shares itself among the best sequences as the reference does.

    >>> bandit = TokenMDP(1, ref_logits=np.zeros((1, 2)), reward=np.log([[1.0, 3.0]]))
    >>> np.exp(solve(bandit).logits).round(2).tolist()
    [[0.25, 0.75]]
    """
    if not beta >= 0:
        raise UserError(f"beta must be at least 0, not {beta}.")
    prior = log_softmax(mdp.ref_logits) if reference else np.zeros_like(mdp.ref_logits)
    q, value = np.zeros_like(prior), np.zeros(len(prior) + 1)  # The last value is that of the end, state -1.
    tilt, log_mass = np.zeros_like(q), np.zeros_like(value)  # At beta=0, the prior's mass on the best continuations.
    for s in reversed(range(len(prior))):
        q[s] = mdp.reward[s] + value[mdp.next_state[s]]
        value[s] = beta * np.logaddexp.reduce(prior[s] + q[s] / beta) if beta else q[s].max()
        tilt[s] = q[s] / beta if beta else np.where(q[s] == value[s], log_mass[mdp.next_state[s]], -np.inf)
        log_mass[s] = np.logaddexp.reduce(prior[s] + tilt[s])
    return Solution(q, value[:-1], log_softmax(prior + tilt))
