"""Text environments. Train in one with `env.fn`, or let a model play it with `jaxrl_lm.play`."""

from jaxrl_lm.envs._arithmetic import Arithmetic, calculator
from jaxrl_lm.envs._instances import Instance, Maker, instances
from jaxrl_lm.envs._interface import Environment, Opening, Outcome, Problem, as_problem
from jaxrl_lm.envs._maze import Maze
from jaxrl_lm.envs._tools import Tools
from jaxrl_lm.envs._transcript import History, Writer, as_messages
from jaxrl_lm.envs._wordle import Wordle

__all__ = ["Arithmetic", "Environment", "Maze", "Tools", "Wordle", "calculator"]
