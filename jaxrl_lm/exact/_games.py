"""Preference games on the token MDP, and their regularised Nash policy."""

import dataclasses

import numpy as np

from jaxrl_lm.errors import UserError
from jaxrl_lm.exact._problem import Solution, TokenMDP, log_softmax, solve

_MIN_BETA = 0.01


def cyclic_preference(mdp: TokenMDP) -> np.ndarray:
    """`[N, N]` over `mdp.sequences`: rock, paper and scissors in turn, where the winner wins 19 times in 20."""
    hands = np.arange(len(mdp.sequences))
    return np.array([0.5, 0.95, 0.05])[(hands[:, None] - hands) % 3]


def solve_game(mdp: TokenMDP, preference: np.ndarray, *, beta: float = 1.0) -> Solution:
    """The regularised Nash policy: the one `pi` that is proportional to `ref exp(P(y beats pi) / beta)`.

    `preference[i, j]` is the probability that sequence i beats sequence j. The MDP's rewards play no part: Q and V are
    those of the reward `P(y beats pi)`.
    """
    size, game = len(mdp.sequences), np.asarray(preference, np.float64)
    if game.shape != (size, size) or not (np.allclose(game + game.T, 1) and game.min() >= 0):
        raise UserError(f"preference must be [{size}, {size}] probabilities with P[i, j] + P[j, i] = 1.")
    if not beta >= _MIN_BETA:
        raise UserError(f"A game needs a beta of at least {_MIN_BETA}, not {beta}.")
    # Mirror descent on both players. At this step size it contracts, since |P - 1/2| is at most 1/2.
    share = min(beta**2, 0.5)
    logp = ref = mdp.log_probabilities(mdp.ref_logits)
    while abs((best := log_softmax(ref + game @ np.exp(logp) / beta)) - logp).max() > 1e-9:
        logp = log_softmax(logp + share * (best - logp))
    reward = np.zeros_like(mdp.reward)
    reward[mdp.next_state < 0] = game @ np.exp(logp)
    return solve(dataclasses.replace(mdp, reward=reward), beta=beta)
