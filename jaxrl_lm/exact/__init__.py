"""A token MDP that is small enough to solve exactly, and a check of any loss against its optimum.

`_problem` has the MDP, its optimum and its preference games. `_check` fits a tabular model with a loss.
"""

from jaxrl_lm.exact._check import Report, check
from jaxrl_lm.exact._problem import Solution, TokenMDP, cyclic_preference, random_mdp, solve, solve_game

__all__ = ["Report", "Solution", "TokenMDP", "check", "cyclic_preference", "random_mdp", "solve", "solve_game"]
