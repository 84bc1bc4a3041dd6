"""The enumerable token MDP with its optimal policy and its Nash policy, in NumPy float64."""

import dataclasses
import functools
import itertools

import numpy as np

from jaxrl_lm.errors import UserError

_MAX_ENTRIES = 100_000  # Of a table of states and tokens.
_MIN_BETA = 0.01  # Of a game, whose solver takes steps of the size beta^2.


def _log_softmax(logits: np.ndarray) -> np.ndarray:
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
            table = np.asarray(getattr(self, name), np.float64)
            object.__setattr__(self, name, table)
            if table.shape != shape or not np.isfinite(table).all():
                raise UserError(f"{name} must be a finite array of the shape {list(shape)}, for [states, tokens].")

    @functools.cached_property
    def prefixes(self) -> list[tuple[int, ...]]:
        """The states, shortest first."""
        return _prefixes(np.shape(self.reward)[-1], self.horizon)

    @functools.cached_property
    def next_state(self) -> np.ndarray:
        """`[S, V]`, the state that each token leads to, with -1 where the episode ends."""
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
        """`[N]`, the log-probability of each sequence under the policy with these `[S, V]` logits."""
        return self.along(_log_softmax(np.asarray(logits, np.float64))).sum(-1)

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
    """Makes a token MDP with a random reference and random rewards.

    Args:
      vocab_size, horizon: the number of tokens, and the most actions in an episode.
      seed: of the random numbers.
      token_rewards: reward every action. Otherwise only an episode's last one has a reward.

    Returns:
      A `TokenMDP` with normal logits and rewards, of the standard deviations 0.5 and 0.7.
    """
    rng = np.random.default_rng(seed)
    shape = (len(_prefixes(vocab_size, horizon)), vocab_size)
    mdp = TokenMDP(horizon, rng.normal(0, 0.5, shape), rng.normal(0, 0.7, shape))
    return mdp if token_rewards else dataclasses.replace(mdp, reward=mdp.reward * (mdp.next_state < 0))


def solve(mdp: TokenMDP, *, beta: float = 1.0, reference: bool = True) -> Solution:
    """Maximises `E[R] - beta KL(pi || ref)` by backward recursion.

    Args:
      mdp: the problem.
      beta: the KL strength. At 0 the values are hard maxima, and the best sequences keep their odds under `ref`.
      reference: without it, the objective is `E[R] + beta entropy`.

    Returns:
      `Q = r + V(next state)`, `V = beta log sum_a ref(a) exp(Q(a) / beta)`, and the policy `ref exp((Q - V) / beta)`.

    >>> bandit = TokenMDP(1, ref_logits=np.zeros((1, 2)), reward=np.log([[1.0, 3.0]]))
    >>> np.exp(solve(bandit).logits).round(2).tolist()
    [[0.25, 0.75]]
    """
    if not beta >= 0:
        raise UserError(f"beta must be at least 0, not {beta}.")
    prior = _log_softmax(mdp.ref_logits) if reference else np.zeros_like(mdp.ref_logits)
    q, value = np.zeros_like(prior), np.zeros(len(prior) + 1)  # The last value is that of the end, state -1.
    tilt, log_mass = np.zeros_like(q), np.zeros_like(value)  # At beta=0, the prior's mass on the best continuations.
    for s in reversed(range(len(prior))):
        q[s] = mdp.reward[s] + value[mdp.next_state[s]]
        value[s] = beta * np.logaddexp.reduce(prior[s] + q[s] / beta) if beta else q[s].max()
        tilt[s] = q[s] / beta if beta else np.where(q[s] == value[s], log_mass[mdp.next_state[s]], -np.inf)
        log_mass[s] = np.logaddexp.reduce(prior[s] + tilt[s])
    return Solution(q, value[:-1], _log_softmax(prior + tilt))


def cyclic_preference(mdp: TokenMDP) -> np.ndarray:
    """Makes a preference that no reward can express: the sequences are rock, paper and scissors in turn.

    Args:
      mdp: the problem, with N `sequences`.

    Returns:
      `[N, N]`, where `P_ij` is 0.5, 0.95 or 0.05 if `(i - j) mod 3` is 0, 1 or 2.
    """
    hands = np.arange(len(mdp.sequences))
    return np.array([0.5, 0.95, 0.05])[(hands[:, None] - hands) % 3]


def solve_game(mdp: TokenMDP, preference: np.ndarray, *, beta: float = 1.0) -> Solution:
    """Finds the regularised Nash policy of a preference game (Munos et al., 2023, arXiv:2312.00886).

    Args:
      mdp: the problem, with N `sequences`. Its rewards play no part.
      preference: `[N, N]`, the probability that sequence i beats sequence j.
      beta: the KL strength, at least 0.01.

    Returns:
      The one `pi` that is proportional to `ref exp(P(y beats pi) / beta)`, with Q and V of the reward `P(y beats pi)`.
    """
    size = len(mdp.sequences)
    game = np.asarray(preference, np.float64)
    if game.shape != (size, size) or not (np.allclose(game + game.T, 1) and game.min() >= 0):
        raise UserError(f"preference must be [{size}, {size}] probabilities with P[i, j] + P[j, i] = 1.")
    if not beta >= _MIN_BETA:
        raise UserError(f"A game needs a beta of at least {_MIN_BETA}, not {beta}.")
    # Mirror descent on both players. At this step size it contracts, since |P - 1/2| is at most 1/2.
    step_size = min(beta**2, 0.5)
    logp = ref = mdp.log_probabilities(mdp.ref_logits)
    while abs((best := _log_softmax(ref + game @ np.exp(logp) / beta)) - logp).max() > 1e-9:
        logp = _log_softmax(logp + step_size * (best - logp))
    reward = np.zeros_like(mdp.reward)
    reward[mdp.next_state < 0] = game @ np.exp(logp)
    return solve(dataclasses.replace(mdp, reward=reward), beta=beta)
