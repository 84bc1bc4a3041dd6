"""Text environments. Train in one with `env.fn`, or let a model play it with `jaxrl_lm.play`."""

from jaxrl_lm.envs._arithmetic import Arithmetic, calculator
from jaxrl_lm.envs._instances import EnvFactory, EnvWorker, open_workers
from jaxrl_lm.envs._interface import Environment, ResetArgs, ResetResult, StepResult, reset_args
from jaxrl_lm.envs._maze import Maze
from jaxrl_lm.envs._tools import Tools
from jaxrl_lm.envs._transcript import History, Renderer, as_messages
from jaxrl_lm.envs._wordle import Wordle

__all__ = ["Arithmetic", "Environment", "Maze", "Tools", "Wordle", "calculator"]
